import shlex

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.cli import app
from dlfm_jax.data.simulator import Simulator
from dlfm_jax.experiments.papers import EXPERIMENTS
from dlfm_jax.experiments.papers.experiment_config import load_experiment_config
from dlfm_jax.experiments.papers.recovery import count_recovery_cycles, swap_field_names
from dlfm_jax.experiments.papers.results import compute_confidence_interval

from small import LOG, train_model

SMALL_OVERRIDES = {"data.ad": "ad", "seeds": [0], "train.batch_size": 64}


def compute_means(result):
    """Return the mean over the seeds of each estimate in `result.table`."""
    return {
        name: {measure: np.mean(estimate.by_seed) for measure, estimate in estimates.items()}
        for name, estimates in result.table.items()
    }


def compute_last_quarter_loss(settings):
    """Train on `LOG` with `settings`, and return the mean LogLoss of the last 10 of its 40 cycles."""
    return np.mean([cycle["logloss"] for cycle in dlfm.train(settings, LOG).history[30:]])


def test_confidence_interval_uses_student_t_distribution():
    assert compute_confidence_interval([1, 2, 3]) == pytest.approx((2, 4.302653 / 3**0.5))
    _, half_width = compute_confidence_interval([1])
    assert np.isnan(half_width)


@pytest.mark.parametrize(
    ("lifts", "expected_cycle_count"),
    [
        ([0] * 6, 0),
        ([-9, -9, 0, 0, 0, 0, 0], 2),
        ([0, 0, 0, 0, -9, 0, 0, 0, 0], 5),
        ([0, 0, 0, -9], None),
        ([-3, 0, 0, 0], 0),
    ],
)
def test_recovery_requires_staying_within_margin(lifts, expected_cycle_count):
    assert count_recovery_cycles(np.array(lifts, float), 1) == expected_cycle_count


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_simulator_overrides_apply_only_without_log(name):
    config, is_simulated = load_experiment_config(name, {"rows": "5000", "model.k": "2"}, has_frame=False)
    assert is_simulated
    assert config.experiment_name == name
    assert config.simulated_row_count == 5000
    assert config.seeds == [0, 1, 2]
    assert config.base["data.ad"][0] == "ad"
    assert config.base["model.k"] == "2"

    config, is_simulated = load_experiment_config(name, {"data.train": "log.csv"}, has_frame=False)
    assert not is_simulated
    assert config.changed_fields == []
    assert config.base.get("data.ad") is None


def test_experiment_file_keys_are_stable():
    config, _ = load_experiment_config("offline", {}, has_frame=False)
    values = config.model_dump(by_alias=True)
    assert " ".join(values) == "experiment seeds rows drift base arms fields margin days requests candidates judge"
    assert " ".join(values["arms"]["uniform"]) == "settings later each tune"


def test_simulator_reproduces_log_probabilities_in_any_row_order():
    simulator = Simulator(dlfm.Marketplace(drift=1), 3)
    log = simulator.generate_log(100)
    reversed_values = {name: log[name].to_numpy()[::-1] for name in simulator.fields}
    reversed_probabilities = simulator.compute_probabilities(reversed_values, np.arange(100)[::-1] / 100)
    assert reversed_probabilities[::-1].tolist() == log["true_pctr"].to_pylist()
    assert simulator.generate_log(100) == log


def test_swapping_field_names_equals_swapping_columns():
    model = train_model().model
    np.testing.assert_array_equal(
        dlfm.predict(swap_field_names(model, "user", "site"), LOG),
        dlfm.predict(model, LOG.rename({"user": "site", "site": "user"})),
    )


@pytest.mark.slow
def test_reproduce_command_writes_lifts_that_match_separate_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOG.rename({"user": "=user"}).write_csv("log.csv")
    command = shlex.split("reproduce offline data.train=log.csv data.ad=ad train.batch_size=50 seeds=[0,1] --out out")
    assert "DLFM, budget 0.75" in CliRunner().invoke(app, command, catch_exceptions=False).stdout
    settings = {"data.ad": "ad", "train.batch_size": 50, "train.seed": 1}
    search_loss = compute_last_quarter_loss(settings | {"search.budget": 0.75})
    baseline_loss = compute_last_quarter_loss(settings | {"search.strategy": "none"})
    row = pl.read_csv("out/offline.csv").row(
        by_predicate=(pl.col("name") == "DLFM, budget 0.75") & (pl.col("measure") == "LogLoss lift"), named=True
    )
    assert list(row) == ["name", "measure", "mean", "low", "high", "seed_0", "seed_1"]
    assert row["seed_1"] == pytest.approx(1 - search_loss / baseline_loss)
    assert row["high"] - row["mean"] == pytest.approx(12.7062 * abs(row["seed_0"] - row["seed_1"]) / 2, rel=1e-4)
    assert pl.read_csv("out/offline-allocation.csv")["name"].to_list() == ["'=user", "site", "'=user × site"]
    assert (tmp_path / "out/offline-lift.svg").stat().st_size > 1000
    written_config, _ = load_experiment_config("out/offline.yaml", {}, has_frame=False)
    assert written_config.seeds == [0, 1]
    assert "already contains" in CliRunner().invoke(app, command).stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_simulated", [True, False])
def test_online_ctr_is_higher_at_default_than_at_negligible_learning_rate(is_simulated):
    overrides = SMALL_OVERRIDES | {
        "arms": {"slow": {"settings": {"optimizer.learning_rate": 1e-6}}, "default": {}},
        "days": 2,
        "requests": 500,
        "search.strategy": "none",
        "judge": {"search.strategy": "none"},
    }
    if is_simulated:
        overrides |= {"rows": 30_000, "data.ad": "advertiser", "data.user": "age"}
    result = dlfm.reproduce("online", None if is_simulated else LOG, overrides=overrides)
    assert compute_means(result)["default"]["CTR lift"] > 0.01
    assert "SIMULATED" in result.caption


@pytest.mark.slow
def test_emi_has_higher_first_cycle_lift_than_training_from_scratch():
    means = compute_means(dlfm.reproduce("emi", LOG, overrides=SMALL_OVERRIDES))
    assert means["from scratch"]["First cycle"] + 0.03 < means["EMI"]["First cycle"]


@pytest.mark.slow
def test_drift_increases_loss():
    arms = {"DLFM": {}, "frozen": {"later": {"search.strategy": "none"}}}
    means = compute_means(dlfm.reproduce("drift", LOG, overrides=SMALL_OVERRIDES | {"arms": arms}))
    assert means["DLFM"]["First cycle"] == pytest.approx(means["frozen"]["First cycle"], abs=1e-4)
    assert means["DLFM"]["First cycle"] < -0.01


@pytest.mark.slow
def test_ftrl_produces_zero_weights_and_sgd_does_not():
    means = compute_means(dlfm.reproduce("ftrfl", LOG, overrides=SMALL_OVERRIDES | {"train.epochs": 3, "model.k": 4}))
    assert means["SGD"]["Zeros"] == 0 < means["FTRL"]["Zeros"]
    assert min(means["FTRL"][f"AUC, day {day}"] for day in (1, 2, 3)) > 0.6


@pytest.mark.slow
def test_size_experiment_tunes_baseline_and_reports_each_budget():
    arms = {
        "uniform": {
            "settings": {"search.strategy": "none", "optimizer.learning_rate": 0.002},
            "tune": {"optimizer.learning_rate": [0.1, 100]},
        },
        "random": {"settings": {"search.strategy": "random"}, "each": {"search.budget": [1, 0.5]}},
    }
    means = compute_means(dlfm.reproduce("size", LOG, overrides=SMALL_OVERRIDES | {"arms": arms}))
    assert means["uniform"]["Step"] == 0.2
    assert (
        means["random, budget 0.5"]["Parameters"]
        <= means["uniform"]["Parameters"] / 2
        < means["random, budget 1"]["Parameters"]
    )


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("ofline", {}, "Did you mean 'offline'"),
        ("offline", {"row": 5}, "Did you mean 'rows'"),
        ("offline", {"model.kk": 5}, "Did you mean 'model.k'"),
        ("offline", {"seeds": [1, 1]}, "repeats a seed"),
        ("offline", {"data.ad": "nowhere"}, "no column 'nowhere'"),
    ],
)
def test_invalid_experiment_is_rejected_with_cause(name, overrides, message):
    with pytest.raises(DlfmError, match=message):
        dlfm.reproduce(name, LOG, overrides=overrides)
