"""Whole runs on ratings and on token formats."""

import numpy as np
import polars as pl
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError

from small import LOG, train_model

CLICKS = LOG.head(400).select("label", "user", "site", "ad")
RATINGS = CLICKS.with_columns(label=pl.col("label") * 1.5 + 2.5 + pl.int_range(pl.len()) % 2)
"""Ratings of 4 and 5 for the clicks, and of 2.5 and 3.5 for the other rows."""


def write_lines(path, template):
    path.write_text("".join(template.format(**row) + "\n" for row in CLICKS.iter_rows(named=True)))
    return path


def assert_same_predictions(first_model, second_model):
    np.testing.assert_array_equal(dlfm.predict(first_model, CLICKS), dlfm.predict(second_model, CLICKS))


def test_ratings_equal_clicks_in_training_evaluation_and_warm_start(tmp_path):
    with pytest.raises(DlfmError, match=r"data\.label_threshold"):
        train_model(RATINGS)
    click_model = train_model(CLICKS).model
    dlfm.save_model(train_model(RATINGS, data__label_threshold=4).model, tmp_path / "model.safetensors")
    rating_model = dlfm.load_model(tmp_path / "model.safetensors")
    assert_same_predictions(rating_model, click_model)

    expected_metrics = dlfm.evaluate(click_model, CLICKS)
    assert dlfm.evaluate(rating_model, RATINGS) == expected_metrics
    assert dlfm.evaluate(click_model, RATINGS, label_threshold=4) == expected_metrics
    assert dlfm.evaluate(rating_model, CLICKS, label_threshold=1) == expected_metrics
    with pytest.raises(DlfmError, match="puts both in one class"):
        dlfm.evaluate(rating_model, CLICKS)

    expected_model = train_model(CLICKS, click_model).model
    assert_same_predictions(train_model(RATINGS, rating_model).model, expected_model)
    assert_same_predictions(train_model(CLICKS, rating_model, data__label_threshold=None).model, expected_model)
    with pytest.raises(DlfmError, match="puts both in one class"):
        train_model(CLICKS, rating_model)


def test_vw_repeats_and_nameless_features_predict_as_their_equivalents(tmp_path):
    model = train_model(write_lines(tmp_path / "log.vw", "{label} |u id:u{user} :0.5 |a x{ad} x{ad}")).model
    assert [field.scales.max() for field in model.fields] == [2, 1]
    expected = dlfm.predict(model, tmp_path / "log.vw")
    actual = dlfm.predict(model, write_lines(tmp_path / "next.vw", "|u :0.5 id:u{user} |a x{ad}:2"))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_libffm_id_is_not_field_and_unknown_field_is_reported(tmp_path, caplog):
    log_path = write_lines(tmp_path / "log.ffm", "{label} 0:{user}:1 1:{ad}:1%id{site}")
    next_path = write_lines(tmp_path / "next.ffm", "{label} 0:{user}:1 7:{ad}:1")
    run = dlfm.train({"data.valid": str(next_path)}, log_path)
    assert [field.name for field in run.model.fields] == ["0", "1"]
    assert any("the field '7', unknown" in warning for warning in run.summary["warnings"])
    tags = dlfm.predict_table(run.model, log_path, keep=["tag"])["tag"]
    assert tags.to_pylist() == [f"id{site}" for site in CLICKS["site"]]
    for score_log in (dlfm.predict, dlfm.evaluate):
        caplog.clear()
        score_log(run.model, next_path)
        assert "the field '7', unknown" in caplog.text
