"""Irregular tables, from training to predictions and rankings."""

import io
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import dlfm_jax as dlfm

SETTINGS = {"model.kind": "lr", "optimizer.learning_rate": 0.1, "train.epochs": 1, "data.cache": False}
RECORDS = "".join(f"{index % 3}::{20 + index}::u{index % 4}::a{index % 5}\n" for index in range(60))


@pytest.fixture(scope="module")
def run():
    """A run on standard input, which has no header, an empty record and a row of totals."""
    layout = {"data.columns": ["label", "views", "user", "ad"], "data.separator": "::"}
    with pytest.MonkeyPatch.context() as monkeypatch:
        content = f"::::::\n{RECORDS}60::2970::Total::\n"
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        return dlfm.train(SETTINGS | layout | {"data.impressions": "views", "data.ad": "ad"}, "-")


def test_summary_accounts_for_every_record(run):
    skipped = {"empty": 1, "totals": 1}
    assert run.summary["records"] == {"read": 62, "trained": 60, "valid": 0, "test": 0, "skipped": skipped}
    assert "standard input, line 62 is a row of totals, so it is left out." in run.summary["warnings"]


def test_predict_writes_one_row_for_each_record_and_evaluate_skips(run, tmp_path, caplog):
    path = tmp_path / "log.dat"
    path.write_text(f"{RECORDS}::::::\n{RECORDS}120::5940::Total::\n")
    probabilities = dlfm.predict(run.model, path)
    assert len(probabilities) == 122
    np.testing.assert_array_equal(probabilities[:60], probabilities[61:121])
    assert dlfm.evaluate(run.model, path)["rows"] == 120
    assert "line 122 is a row of totals" in caplog.text


def test_rank_keeps_indices_and_leaves_out_totals(run, tmp_path, caplog):
    (tmp_path / "users.csv").write_text("user,visits\nu0,4\n,\nu1,5\nTotal,9\n")
    (tmp_path / "ads.csv").write_text("ad,bid\na0,0.001\n,\na1,100\n")
    ranking = dlfm.Ranker(run.model, tmp_path / "ads.csv").rank(tmp_path / "users.csv")
    assert ranking.select(["user_row", "ad_row"]).to_pydict() == {"user_row": [0, 1, 2], "ad_row": [2, 2, 2]}
    assert "users.csv, line 5 is a row of totals" in caplog.text


def test_kept_column_is_unchanged_text(run, tmp_path):
    (tmp_path / "log.csv").write_text("id;user;ad\n12,34;u0;a0\n007;u0;a0\n+A1;u0;a0\n-2-3;u0;a0\n")
    dlfm.predict_file(run.model, tmp_path / "log.csv", tmp_path / "out.csv", keep=["id"])
    assert list(pd.read_csv(tmp_path / "out.csv", dtype=str)["id"]) == ["12,34", "007", "'+A1", "'-2-3"]


def test_sparse_matrix_trains_and_predicts():
    features = sparse.random_array((400, 20), density=0.3, format="csr", random_state=0)
    labels = features[:, [0]].toarray().ravel() > 0
    model = dlfm.train(SETTINGS | {"train.batch_size": 8}, (features, labels)).model
    probabilities = dlfm.predict(model, features)
    assert probabilities[labels].mean() > probabilities[~labels].mean() + 0.05
