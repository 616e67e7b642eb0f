"""Settings that are selected from the data, and the defaults that keep a run safe without them."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import dlfm_jax as dlfm
from dlfm_jax.training import Checkpointed, Selected, Selecting, Trial, holdout, selection, train_trials
from dlfm_jax.training.candidates import Candidate, search_candidates
from dlfm_jax.training.holdout import Score
from dlfm_jax.training.warmup import plan_warmup

from small import LOG, flip_labels

pytestmark = pytest.mark.usefixtures("enable_selection")

SHORT_LOG = LOG.head(2000)
FEW_CYCLES = {"search.cycle": 800}


def create_linear_log(row_count, field_count, value_count, mean_logit=-1.2, test_row_count=4000):
    """Return training rows and later rows whose logit is a sum of one weight for each field's value."""
    rng = np.random.default_rng(0)
    ids = rng.integers(0, value_count, (row_count + test_row_count, field_count))
    weights = rng.normal(0, field_count**-0.5, (field_count, value_count))
    labels = rng.logistic(size=len(ids)) < mean_logit + weights[np.arange(field_count), ids].sum(axis=1)
    fields = {f"f{index}": "v" + pl.Series(ids[:, index]).cast(pl.String) for index in range(field_count)}
    log = pl.DataFrame({"label": labels.astype(np.int8), **fields})
    return log[:row_count], log[row_count:]


def train_run(settings=None, log=SHORT_LOG, **options):
    return dlfm.train(FEW_CYCLES | (settings or {}), log, **options)


def compute_test_metrics(settings, logs, **options):
    return train_run(settings, logs[0], test=logs[1], **options).summary["test"]


def assert_same_model(left, right):
    np.testing.assert_array_equal(dlfm.predict(left, LOG), dlfm.predict(right, LOG))


@pytest.mark.parametrize("settings", [{}, {"data.ad": ["f0", "f1"]}, {"model.kind": "fm"}])
def test_default_matches_logistic_regression_on_linear_log(settings):
    past, future = logs = create_linear_log(3000, 16, 12)
    features, later_features = (log.drop("label").to_dummies().to_numpy() for log in logs)
    # The best penalty is 1 / the variance of the true weights. Scaling the features applies it.
    regression = LogisticRegression().fit(features / 4, past["label"].to_numpy())
    expected_loss = log_loss(future["label"].to_numpy(), regression.predict_proba(later_features / 4))
    assert compute_test_metrics(settings, logs)["logloss"] < 1.01 * expected_loss


def test_selection_keeps_factors_that_help():
    logs = LOG[:5000], LOG[5000:]
    linear_loss = compute_test_metrics({"model.kind": "lr"}, logs)["logloss"]
    assert compute_test_metrics({}, logs)["logloss"] < 0.95 * linear_loss


def test_log_with_few_clicks_gets_one_cautious_candidate():
    logs = create_linear_log(5000, 10, 50, mean_logit=-6, test_row_count=50_000)
    run = train_run({}, logs[0], test=logs[1])
    assert len(run.summary["selection"]["candidates"]) == 1
    assert run.summary["test"]["normalized_entropy"] < 1.02


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.name": "sgd"},
        {"optimizer.name": "ftrl", "model.kind": "fm"},
        {"optimizer.name": "offset_adagrad", "data.ad": "ad"},
        {"search.strategy": "population", "search.past_winners": 1, "search.tune": ["l2"]},
        pytest.param({"model.kind": "fwfm"}, marks=pytest.mark.slow),
        pytest.param({"model.kind": "fmfm"}, marks=pytest.mark.slow),
    ],
)
def test_saved_config_has_selected_settings_and_repeats_model(settings, tmp_path):
    run = train_run(settings, out=tmp_path)
    record = json.loads((tmp_path / "summary.json").read_text())["selection"]
    saved_settings = dlfm.config.flatten_config(dlfm.load_config(tmp_path / "config.yaml"))
    assert record["candidates"][record["selected"]]["settings"].items() <= record["settings"].items()
    assert record["settings"].items() <= saved_settings.items()
    assert run.summary["epochs"] == record["settings"]["train.epochs"] > 1
    repeated_run = dlfm.train(tmp_path / "config.yaml", SHORT_LOG)
    assert "candidates" not in repeated_run.summary["selection"]
    assert_same_model(run.model, repeated_run.model)


def test_keys_that_user_set_are_kept():
    settings = {"optimizer.linear_scale": 0.7, "model.init_spread": 0.02, "model.init_bias": -1, "train.epochs": 1}
    run = train_run(settings)
    assert settings.items() <= dlfm.config.flatten_config(run.model.config).items()
    assert all(settings.keys().isdisjoint(each["settings"]) for each in run.summary["selection"]["candidates"])


def test_learning_rate_or_warm_start_turns_selection_off():
    assert "selection" not in train_run({"optimizer.learning_rate": 0.1}).summary
    source_model = train_run().model
    run = train_run(log=LOG[2000:4000], init_from=source_model)
    assert "selection" not in run.summary
    assert run.model.config.optimizer == source_model.config.optimizer


@pytest.mark.parametrize("max_short_rows", [10_000, 1000], ids=["short", "long"])
def test_progressive_prediction_depends_on_no_label_from_its_row_on(max_short_rows):
    with patch.multiple(selection, _MAX_SHORT_ROWS=max_short_rows, _PREFIX_ROW_RANGE=(1500, 1500)):
        run, flipped_run = (train_run({"train.shuffle": False}, log.head(2000)) for log in (LOG, flip_labels(1100)))
    assert run.summary["selection"]["rows"] == min(max(max_short_rows, 1500), 2000)
    assert run.summary["selection"]["settings"] != flipped_run.summary["selection"]["settings"]
    np.testing.assert_array_equal(run.progressive[:1101], flipped_run.progressive[:1101])


def test_selection_reads_no_validation_or_test_row():
    settings = {"data.split": [0.5, 0.25, 0.25], "train.shuffle": False, "train.epochs": 2}
    run, flipped_run = (train_run(settings, log.head(3000)) for log in (LOG, flip_labels(1500)))
    assert run.summary["selection"] == flipped_run.summary["selection"]
    assert run.summary["valid"]["logloss"] < flipped_run.summary["valid"]["logloss"]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_candidates_of_long_log_allocate_only_values_of_prefix(is_shuffled):
    log = LOG.with_columns(visit=pl.format("v{}|w{}", *[pl.int_range(pl.len()) // 6] * 2))
    with (
        patch.multiple(selection, _MAX_SHORT_ROWS=1000, _PREFIX_ROW_RANGE=(600, 600)),
        patch.object(holdout, "has_diverged", wraps=holdout.has_diverged) as check,
    ):
        run = train_run({"train.shuffle": is_shuffled, "data.multi": "visit"}, log)
    assert run.model.fields[-1].size == 2001
    assert max(call.args[0].state.layout.structure.sizes[-1] for call in check.call_args_list) <= 1201


def test_run_killed_during_or_after_selection_resumes_bit_for_bit(tmp_path):
    copies = []

    def copy_directory(event):
        if isinstance(event, Checkpointed | Selected):
            copies.append(shutil.copytree(tmp_path / "run", tmp_path / f"copy{len(copies)}"))

    settings = {"train.checkpoint_rows": 1600, "train.epochs": 2}
    run = train_run(settings, out=tmp_path / "run", callback=copy_directory)
    assert len(copies) >= 4
    for copy in copies:
        resumed_run = dlfm.train(None, SHORT_LOG, out=copy, resume=True)
        assert resumed_run.summary["selection"] == run.summary["selection"]
        assert resumed_run.history == run.history
        np.testing.assert_array_equal(resumed_run.progressive, run.progressive)
        assert_same_model(resumed_run.model, run.model)


def test_trials_and_classifier_select_as_train_does():
    run = train_run()
    trial = Trial(dlfm.load_config(FEW_CYCLES), {"train": SHORT_LOG})
    outcomes = dict(train_trials([trial, trial._replace(allows_selection=False)]))
    assert_same_model(outcomes[0].model, run.model)
    assert "selection" not in outcomes[1].summary
    classifier = dlfm.DLFMClassifier(shuffle=False, config=FEW_CYCLES).fit(SHORT_LOG.drop("label"), SHORT_LOG["label"])
    assert classifier.summary_["selection"] == run.summary["selection"]


def test_events_and_report_show_candidates_and_choice(tmp_path):
    events = []
    run = train_run({"train.epochs": 2}, callback=events.append)
    record = run.summary["selection"]
    assert sum(event.candidates for event in events if isinstance(event, Selecting)) == len(record["candidates"]) + 1
    [message] = [str(event) for event in events if isinstance(event, Selected)]
    assert f"optimizer.learning_rate={run.model.config.optimizer.learning_rate:g}" in message
    with patch("dlfm_jax.report.page._create_figures", return_value={}):
        page = dlfm.write_report(run, tmp_path / "report.html").read_text("utf-8")
    assert all(f"{candidate['logloss']:.5f}" in page for candidate in record["candidates"])
    assert page.count(">selected") == 1
    assert f"Training ended after epoch {run.summary['epochs']}" in page


@pytest.mark.parametrize(
    ("gain", "noise", "margin", "expected_index"), [(0.01, 0.001, 0, 1), (0.01, 0.01, 0, 0), (0.01, 0.001, 0.02, 0)]
)
def test_incumbent_is_replaced_only_by_clear_gain(gain, noise, margin, expected_index):
    losses = np.full(50, 1 / 50)
    scores = [Score(1, losses), Score(1, losses - gain / 50 + noise * np.resize([1, -1], 50) / 7), Score(1, None)]
    candidates = [Candidate(step=step) for step in (1, 2, 3)]
    _, index = search_candidates(candidates, Candidate._asdict, lambda settings: scores, 0, margin)
    assert index == expected_index


def test_search_walks_from_diverging_default_to_best_step():
    def score_settings(round_settings):
        steps = [settings["step"] for settings in round_settings]
        return [Score(1, None if step >= 1 else np.full(50, 1 + np.log2(step * 16) ** 2)) for step in steps]

    tried, index = search_candidates([Candidate(), Candidate(step=0.25)], Candidate._asdict, score_settings, 3, 0)
    assert tried[index].settings == Candidate(step=1 / 16)._asdict()


@pytest.mark.parametrize("is_warm_start", [False, True])
def test_epochs_without_validation_rows_stop_before_overfitting(is_warm_start):
    past, future = create_linear_log(4000, 8, 200)
    settings = {"optimizer.learning_rate": 0.2}
    source_model = train_run(settings, past[:2000]).model if is_warm_start else None
    single_epoch_loss, loss = (
        compute_test_metrics(settings | {"train.epochs": epochs}, (past[2000:], future), init_from=source_model)[
            "logloss"
        ]
        for epochs in (1, 10)
    )
    assert loss <= single_epoch_loss


def test_epochs_that_help_are_trained():
    assert train_run({"optimizer.learning_rate": 0.02, "train.epochs": 3}).summary["epochs"] == 3


@pytest.mark.parametrize(("kind", "field_count"), [("ffm", 100), ("lr", 250)])
def test_wide_model_with_given_learning_rate_beats_constant(kind, field_count):
    logs = create_linear_log(4000, field_count, 3, test_row_count=2000)
    settings = {"model.kind": kind, "optimizer.learning_rate": 0.05, "search.strategy": "none"}
    assert compute_test_metrics(settings, logs)["normalized_entropy"] < 0.97


def test_warmup_keeps_large_batches_near_small_ones():
    logs = create_linear_log(16_000, 40, 4)
    settings = {"optimizer.learning_rate": 0.05, "search.strategy": "none", "search.cycle": 20_000}
    small_loss, large_loss, unwarmed_loss = (
        compute_test_metrics(settings | variant, logs)["logloss"]
        for variant in (
            {"train.batch_size": 256},
            {"train.batch_size": 4096},
            {"train.batch_size": 4096, "train.warmup_rows": 0},
        )
    )
    assert large_loss < 1.01 * small_loss < unwarmed_loss


def test_warmup_batches_grow_as_square_root_of_rows():
    config = dlfm.load_config({"train.batch_size": 8192, "train.warmup_rows": 1 << 21})
    assert plan_warmup(config.train, [slice(0, 10**7)]) == [(1 << 15, 256), (1 << 19, 1024), (1 << 21, 4096)]


@pytest.mark.slow
def test_backends_end_warmup_at_same_row():
    settings = {
        "optimizer.learning_rate": 0.1,
        "train.batch_size": 512,
        "search.cycle": 2048,
        "train.warmup_rows": 2500,
    }
    numba_run, xla_run = (train_run(settings | {"train.backend": backend}, LOG) for backend in ("numba", "xla"))
    np.testing.assert_allclose(numba_run.progressive, xla_run.progressive, atol=1e-4)
    small_batch_run = train_run(settings | {"train.batch_size": 256, "search.strategy": "none"}, LOG)
    large_batch_run = train_run(settings | {"search.strategy": "none"}, LOG)
    is_equal = np.isclose(small_batch_run.progressive, large_batch_run.progressive, atol=1e-6)
    assert is_equal[: 2560 + 256].all()
    assert not is_equal[2560 + 256 : 2560 + 512].all()
