import json
import re
from unittest.mock import patch

import jax
import numpy as np
import polars as pl
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.core import metrics
from dlfm_jax.data import Attribute, Marketplace
from dlfm_jax.data.splits import Shuffle
from dlfm_jax.training import CycleEnded, memory

import toy
from small import LOG, MARKET, flip_labels, train_model


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", toy.OPTIMIZER_SETTINGS)
@pytest.mark.parametrize("kind", toy.KINDS)
def test_every_model_converges_with_every_optimizer_at_defaults(kind, optimizer):
    run = train_model(model__kind=kind, optimizer__name=optimizer, data__ad="ad", data__split=[0.8, 0, 0.2])
    assert run.summary["test"]["normalized_entropy"] < 0.97
    assert run.summary["test"]["calibration"] == pytest.approx(1, abs=0.15)


def test_defaults_depend_on_column_roles():
    offset = train_model(data__ad="AD").model.config
    ffm = train_model().model.config
    assert (offset.model.kind, offset.search.strategy, offset.data.ad, offset.data.user) == (
        "offset",
        "greedy",
        ["ad"],
        ["user", "site"],
    )
    assert (ffm.model.kind, ffm.train.epochs, ffm.data.user) == ("ffm", 1, ["user", "site", "ad"])


def test_resolved_config_reproduces_run_exactly():
    first = train_model()
    np.testing.assert_array_equal(dlfm.train(first.model.config, LOG).progressive, first.progressive)
    assert not np.array_equal(train_model(train__seed=1).progressive, first.progressive)


@pytest.mark.parametrize("row", [0, 100, 3001])
def test_progressive_prediction_is_independent_of_its_label_and_later_labels(row):
    before = train_model().progressive
    after = train_model(flip_labels(row)).progressive
    np.testing.assert_array_equal(before[: row + 1], after[: row + 1])
    assert not np.allclose(before[row + 1 :], after[row + 1 :])


def test_progressive_predictions_are_in_file_order_when_shuffled():
    run = train_model(train__shuffle=True)
    assert not np.allclose(run.progressive, train_model().progressive)
    assert np.corrcoef(run.progressive, LOG["true_pctr"])[0, 1] > 0.5


def test_cycle_length_does_not_affect_model_without_search():
    runs = [train_model(search__strategy="none", train__batch_size=16, search__cycle=rows) for rows in (100, 6000)]
    assert [len(run.history) for run in runs] == [54, 1]
    np.testing.assert_allclose(runs[0].progressive, runs[1].progressive, atol=1e-5)


def test_second_run_with_different_traced_values_compiles_nothing():
    train_model(search__budget=0.5)
    with toy.record_compilations() as compilations:
        run = train_model(search__budget=0.4, optimizer__learning_rate=0.07, train__seed=3)
    assert not compilations
    assert any(cycle["moves"] for cycle in run.history)


@pytest.mark.parametrize(
    ("row_count", "settings"),
    [
        (1, {}),
        (5, {"train__batch_size": 4, "data__ad": "ad"}),
        (6000, {"search__ramp_rows": 10**9}),
        (6000, {"model__kind": "fm"}),
    ],
)
def test_saved_model_meets_budget_for_any_row_count(row_count, settings, tmp_path):
    run = train_model(LOG.head(row_count), search__budget=0.3, search__strategy="greedy", **settings)
    dlfm.save_model(run.model, tmp_path / "model")
    size = dlfm.inspect(tmp_path / "model")
    assert size["entries"] <= 0.3 * size["uniform_entries"]
    assert size["nonzero"] <= size["parameters"] <= 0.3 * size["uniform_parameters"]
    assert len(run.progressive) == len(dlfm.predict(tmp_path / "model", LOG.head(row_count))) == row_count


def test_split_keeps_row_order_and_encoder_ignores_held_out_rows():
    log = LOG.with_columns(site=pl.when(pl.int_range(pl.len()) >= 5400).then(99).otherwise("site"))
    run = train_model(log, data__split=[0.8, 0.1, 0.1], data__section="user", data__user=["user", "site", "ad"])
    assert [run.summary[split]["rows"] for split in ("progressive", "valid", "test")] == [4800, 600, 600]
    assert run.summary["test"] == dlfm.evaluate(run.model, log.tail(600))
    assert run.summary["test"]["unseen"] == {"user": 0, "site": 1, "ad": 0}
    assert 0.5 < run.summary["test"]["sauc"] < 1


def test_early_stopping_keeps_best_epoch_and_only_first_epoch_searches():
    run = dlfm.train({"search.budget": 0.75}, LOG.head(2000), valid=LOG.tail(2000))
    losses = run.summary["valid_logloss_by_epoch"]
    best_epoch = run.summary["best_epoch"]
    assert (best_epoch, len(losses)) == (np.argmin(losses) + 1, best_epoch + 2)
    assert dlfm.evaluate(run.model, LOG.tail(2000))["logloss"] == pytest.approx(min(losses), abs=1e-9)
    assert {cycle["epoch"] for cycle in run.history if cycle["moves"]} == {1}
    single_epoch_run = dlfm.train(dlfm.load_config(run.model.config, ["train.epochs=1"]), LOG.head(2000))
    np.testing.assert_array_equal(run.progressive, single_epoch_run.progressive)
    np.testing.assert_array_equal(run.model.state.evidence.benefit, single_epoch_run.model.state.evidence.benefit)


def test_overriding_k_in_resolved_config_changes_initial_lengths():
    config = dlfm.load_config(train_model(data__ad="ad").model.config, ["model.k=2", "model.k_single=1"])
    assert [block["start"] for block in dlfm.inspect(dlfm.train(config, LOG).model)["blocks"]] == [1, 1, 2]


def test_high_progressive_loss_without_divergence_causes_warning():
    run = train_model(optimizer__learning_rate=20, optimizer__max_weight=1e9)
    assert "learning_rate is too high" in run.summary["warnings"][0]
    assert train_model().summary["warnings"] == []


def test_too_many_fields_are_rejected():
    with pytest.raises(DlfmError, match="300 fields, and the limit is 256"):
        train_model({"label": [0, 1], **{f"f{i}": [1, 2] for i in range(300)}})


def test_every_epoch_runs_without_validation():
    losses = {epochs: dlfm.evaluate(train_model(train__epochs=epochs).model, LOG)["logloss"] for epochs in (1, 3)}
    assert losses[3] < losses[1]


def test_row_weights_apply_to_training_and_metrics():
    log = LOG.with_columns(w=1 + 3 * pl.col("label"))
    model = train_model(log, data__weight="w").model
    assert dlfm.predict(model, log).mean() > LOG["label"].mean() + 0.15
    assert dlfm.evaluate(model, log)["calibration"] == pytest.approx(1, abs=0.1)
    assert dlfm.evaluate(model, LOG)["calibration"] > 1.5


@pytest.mark.parametrize("unit", [2.0**-20, 2.0**16])
def test_predictions_are_invariant_to_scale_of_row_weights(unit):
    np.testing.assert_allclose(
        train_model(LOG.with_columns(w=unit), data__weight="w").progressive, train_model().progressive, atol=1e-6
    )


@pytest.mark.filterwarnings("error::FutureWarning")
def test_training_works_with_64_bit_jax():
    settings = {"data__ad": "ad", "data__multi": "site", "model__linear": False, "search__budget": 0.5}
    log = LOG.with_columns(site=pl.format("{}|x", "site"))
    expected = train_model(log, **settings).progressive
    jax.config.update("jax_enable_x64", True)
    try:
        np.testing.assert_allclose(train_model(log, **settings).progressive, expected, atol=1e-4)
    finally:
        jax.config.update("jax_enable_x64", False)


def test_predictions_stay_calibrated_with_many_unseen_ads():
    market = Marketplace(MARKET.user, (Attribute("ad", 20_000, 0.8),), MARKET.effects, click_rate=0.05)
    log = dlfm.simulate(40_000, 0, market)
    run = train_model(log, data__ad="ad", data__user=["user", "site"], data__split=[0.5, 0, 0.5])
    assert run.summary["test"]["unseen"]["ad"] > 0.25
    assert run.summary["test"]["calibration"] == pytest.approx(1, abs=0.12)


def test_single_class_trains_with_warning():
    summary = train_model(LOG.with_columns(label=0)).summary
    assert (summary["warnings"], summary["progressive"]["auc"]) == (["Every training row has the same label."], None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data__label": "click"}, "data.label: The data frame has no column 'click'"),
        ({"data__ad": "label"}, "'label' is in both data.label and data.ad"),
        ({"data__ignore": "sites"}, "Did you mean 'site'"),
        ({"model__kind": "offset"}, "needs data.ad"),
        ({"data__user": ["site"], "model__kind": "ffm"}, "at least two fields"),
        ({"data__ad": ["user", "site", "ad"]}, "at least one user field"),
        ({"data__ad": "ad", "model__k_single": 0, "model__k_pair": 0}, "no entries"),
        ({"model__k_single": 2}, "model.k_single does not apply to ffm"),
        ({"optimizer__l1": 0.1}, "optimizer.l1 does not apply to adagrad"),
        ({"search__strategy": "none", "search__budget": 0.5}, "needs search.strategy=greedy"),
        ({"search__budget": 0.05}, "cannot be met"),
        ({"data__split": [0.99999, 0.00001]}, "leaves no valid rows"),
        ({"model__kind": "lr", "search__strategy": "greedy"}, "lr has no block lengths to search"),
        ({"model__kind": "lr", "model__linear": False}, "no weights"),
        ({"model__kind": "fwfm", "search__budget": 0.5}, "does not apply to fwfm"),
        ({"model__kind": "fmfm", "model__lengths": {"sites": 2}}, "model.lengths names 'sites'"),
        ({"train__epochs": 0}, "would save an untrained model"),
        ({"search__past_winners": 3}, "does not apply to search.strategy=greedy"),
        ({"search__strategy": "population", "search__tune": "learning_rates"}, "Did you mean 'learning_rate'"),
        ({"search__strategy": "population", "search__metric": "sauc"}, "needs data.section"),
        ({"search__cycle": "3h"}, "search.cycle is a length of time, so it needs data.time"),
        ({"search__max_parameters": 50}, "has 80 parameters without any entries"),
        ({"optimizer__name": "sgd", "optimizer__half_life": 100}, "half_life does not apply to sgd"),
        ({"data__hash_bits": {"sites": 4}}, "data.hash_bits: .*Did you mean 'site'"),
        ({"data__multiplier": "site", "data__multi": "site"}, "both data.multiplier and data.multi"),
    ],
)
def test_invalid_config_is_rejected_with_specific_message(settings, message):
    with pytest.raises(DlfmError, match=message):
        train_model(**settings)


def test_model_that_exceeds_memory_is_rejected_before_allocation():
    ids = np.arange(30_000)
    with pytest.raises(DlfmError, match=r"needs [\d,.]+ GiB.*would fit with data.min_count=2 or data.hash_bits="):
        train_model(
            {"label": ids % 2, **{f"f{i}": ids for i in range(12)}},
            data__ad=["f0", "f1", "f2"],
            data__categorical="f*",
            model__k=1024,
            search__budget=8,
        )


def test_run_directory_is_replaced_only_with_overwrite_and_after_success(tmp_path):
    run = dlfm.train({"train.keep_predictions": True, "search.budget": 0.5}, LOG, out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert json.loads(files["summary.json"]) == run.summary
    assert list(map(json.loads, files["history.jsonl"].splitlines())) == run.history
    assert pl.read_csv(files["progressive.csv"])["pctr"].to_list() == run.progressive.tolist()
    assert dlfm.load_config(tmp_path / "config.yaml") == run.model.config
    with pytest.raises(DlfmError, match="--overwrite"):
        dlfm.train({}, LOG, out=tmp_path)
    with pytest.raises(DlfmError, match="no column"):
        dlfm.train({}, LOG.drop("label"), out=tmp_path, overwrite=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files
    dlfm.train({}, LOG, out=tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == files.keys() - {"progressive.csv"}


def test_settings_suggested_by_memory_error_fit_in_memory():
    log = {"label": LOG["label"], "site": LOG["site"], "user": np.random.default_rng(0).zipf(1.1, len(LOG))}
    with patch.object(memory, "get_memory_limits", return_value=memory.MemoryLimits(60_000, None)):
        with pytest.raises(DlfmError, match="would fit with") as raised:
            train_model(log)
        remedies = re.findall(r"data\.\w+=\d+", str(raised.value))
        assert len(remedies) == 2
        for remedy in remedies:
            assert dlfm.train(dlfm.load_config({}, [remedy]), log).summary["estimated_bytes"] <= 60_000


def test_callback_receives_every_history_record():
    events = []
    run = dlfm.train({"data.section": "site", "data.user": ["user", "site", "ad"]}, LOG, callback=events.append)
    assert [event.record for event in events if isinstance(event, CycleEnded)] == run.history
    assert sum(cycle["clicks"] for cycle in run.history) == pytest.approx(LOG["label"].sum())
    rows = slice(run.history[-3]["rows"], run.history[-2]["rows"])
    labels = LOG["label"][rows].to_numpy()
    predictions = metrics.Predictions(labels, run.progressive[rows], np.ones(len(labels)))
    expected = metrics.compute_stratified_auc(predictions, LOG["site"][rows].to_numpy())
    assert run.history[-2]["sauc"] == pytest.approx(expected)


def test_window_selects_training_rows_and_is_not_inherited():
    run = train_model(LOG.vstack(LOG).vstack(LOG[::-1]), data__window=[1 / 3, 2 / 3])
    np.testing.assert_array_equal(run.progressive, train_model().progressive)
    assert train_model(init_from=run.model, train__epochs=0).summary["progressive"]["rows"] == len(LOG)
    with pytest.raises(DlfmError, match="leaves no rows"):
        train_model(data__window=[0.5, 0.50001])


def test_predictions_of_shuffled_window_are_in_file_order():
    log = LOG.with_columns(label=(LOG["ad"] % 2))
    run = train_model(log.vstack(log), data__window=[0.5, 1], data__user=["user", "site", "ad"], train__shuffle=True)
    record_indices = np.sort(Shuffle(2 * len(LOG), 0).compute_record_indices(np.arange(len(LOG), 2 * len(LOG))))
    assert np.mean((run.progressive > 0.5) == log["label"].to_numpy()[record_indices % len(LOG)]) > 0.9
