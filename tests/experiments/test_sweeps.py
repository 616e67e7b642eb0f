import shlex
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
from typer.testing import CliRunner

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.cli import app
from dlfm_jax.experiments import sweeps
from dlfm_jax.experiments.sweep_config import Range, load_sweep

from small import LOG

LEARNING_RATE_SWEEP = {"grid": {"optimizer.learning_rate": [0.001, 0.2, 0.01]}}
INVERTED_LOG = LOG.with_columns(label=1 - pl.col("label"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to an empty directory, and write `LOG` there as log.csv."""
    monkeypatch.chdir(tmp_path)
    LOG.write_csv("log.csv")


def run_counted_sweep(source, data="log.csv", **options):
    """Run the sweep `source` on `data` in the directory `out`. Return its result and the number of trained trials."""
    with patch.object(sweeps, "train_trials", wraps=sweeps.train_trials) as train_trials:
        result = dlfm.sweep(source, data, out="out", **options)
    return result, sum(len(call.args[0]) for call in train_trials.call_args_list)


def compute_point_loss(point):
    """Return a loss for `point` that has its minimum at optimizer.l2=0.3."""
    return abs(point.get("optimizer.l2", 0) - 0.3)


def collect_points(source):
    """Return the points that the sweep `source` generates for `compute_point_loss`."""
    points = []

    def evaluate_batch(batch):
        points.extend(batch)
        return [compute_point_loss(point) for point in batch]

    load_sweep(source, {}).evaluate_points(evaluate_batch)
    return points


def test_sweep_command_writes_all_trials_and_reproducible_best_config():
    Path("base.yaml").write_text("data: {train: log.csv}\n")
    Path("sweep.yaml").write_text(
        "base: base.yaml\ngrid:\n  optimizer.learning_rate: [0.001, 0.2, -1]\nseeds: [0, 1]\n"
    )
    result = CliRunner().invoke(app, shlex.split("sweep sweep.yaml --out out"), catch_exceptions=False)
    assert result.exit_code == 0
    assert result.stdout.startswith("6 trials, of which 2 failed:")
    results = pl.read_csv("out/results.csv")
    assert " ".join(results.columns) == (
        "trial optimizer.learning_rate train.seed logloss auc sauc parameters entries scored_on objective seconds "
        "warnings error"
    )
    assert results.select("optimizer.learning_rate", "train.seed").rows() == [
        (learning_rate, seed) for learning_rate in (0.001, 0.2, -1) for seed in (0, 1)
    ]
    assert "greater than 0" in results["error"][4]
    summary = dlfm.train("out/best.yaml").summary
    expected = (summary["progressive"]["logloss"], summary["progressive"]["auc"], summary["parameters"], "progressive")
    assert results.select("logloss", "auc", "parameters", "scored_on").row(2) == expected


def test_sweep_file_keys_are_stable():
    values = load_sweep(LEARNING_RATE_SWEEP, {}).model_dump(by_alias=True)
    assert " ".join(values) == "base grid random optuna trials seeds sampler_seed metric group_size keep_runs"


def test_resumed_sweep_trains_only_unfinished_or_changed_trials():
    def raise_interrupt(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dlfm.sweep(LEARNING_RATE_SWEEP | {"group_size": 1}, "log.csv", out="out", callback=raise_interrupt)
    assert len(pl.read_csv("out/results.csv")) == 1
    with open("out/trials.jsonl", "a") as journal:
        journal.write('\n{"truncated li')

    resumed_result, trained_count = run_counted_sweep(LEARNING_RATE_SWEEP)
    assert trained_count == 2
    assert resumed_result.point == {"optimizer.learning_rate": 0.2}

    auc_result, trained_count = run_counted_sweep(LEARNING_RATE_SWEEP | {"metric": "auc"})
    assert trained_count == 0
    assert auc_result.results["objective"] == resumed_result.results["auc"]

    _, trained_count = run_counted_sweep({"grid": {"optimizer.learning_rate": ["0.20", 0.3, 0.3]}})
    assert trained_count == 1

    _, trained_count = run_counted_sweep(LEARNING_RATE_SWEEP, overwrite=True)
    assert trained_count == 3

    INVERTED_LOG.write_csv("log.csv")
    _, trained_count = run_counted_sweep(LEARNING_RATE_SWEEP)
    assert trained_count == 3


def test_best_point_is_not_selected_on_test_rows():
    result = dlfm.sweep(LEARNING_RATE_SWEEP, LOG, test=INVERTED_LOG)
    results = pl.from_arrow(result.results)
    assert set(results["scored_on"]) == {"test"}
    assert results["logloss"].arg_min() == 0
    assert results["objective"].arg_min() == 1
    assert result.best.optimizer.learning_rate == 0.2


def test_results_escape_formulas_and_keep_runs_writes_run_directories():
    LOG.rename({"site": "=cmd()"}).write_csv("log.csv")
    grid = {"data.section": ["=cmd()", None], "data.user": [["user", "=cmd()", "ad"]]}
    dlfm.sweep({"grid": grid, "keep_runs": True}, "log.csv", out="out")
    results = pl.read_csv("out/results.csv")
    assert results["data.section"].to_list() == ["'=cmd()", None]
    assert results["data.user"][0] == '["user", "=cmd()", "ad"]'
    assert dlfm.inspect(Path("out", results["run"][1]))["parameters"] == results["parameters"][1]


def test_random_points_stay_in_range_and_do_not_depend_on_trial_count():
    distributions = {
        "optimizer.l2": {"low": "1e-4", "high": 1, "log": "true"},
        "model.k": {"low": 2, "high": 4, "integer": True},
        "model.kind": ["fm", "ffm"],
    }
    sweep = {"random": distributions, "trials": 200}
    points = collect_points(sweep)
    assert points[:5] == collect_points(sweep | {"trials": 5})
    assert points[:5] != collect_points(sweep | {"trials": 5, "sampler_seed": 1})
    assert {point["model.k"] for point in points} == {2, 3, 4}
    assert {point["model.kind"] for point in points} == {"fm", "ffm"}
    assert 80 < sum(1e-4 <= point["optimizer.l2"] < 0.01 for point in points) < 120
    bounds = [Range(low=0.12345, high=0.56789).compute_quantile(fraction) for fraction in (0, 1)]
    assert bounds == pytest.approx([0.12345, 0.56789], abs=1e-4)


def test_optuna_converges_towards_best_point():
    distributions = {"optimizer.l2": {"low": 0, "high": 1}, "model.kind": ["fm", "ffm"]}
    losses = [compute_point_loss(point) for point in collect_points({"optuna": distributions, "trials": 42})]
    assert len(losses) == 42
    assert sum(losses[-10:]) < 0.7 * sum(losses[:10])


def test_optuna_study_resumes():
    study = {"optuna": {"optimizer.learning_rate": {"low": 0.001, "high": 0.5, "log": True}}, "trials": 14}
    first_result, _ = run_counted_sweep(study, LOG)
    extended_result, trained_count = run_counted_sweep(study | {"trials": 15}, LOG)
    assert trained_count == 1
    assert extended_result.results[:14] == first_result.results


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"grids": {}}, "Did you mean 'grid'"),
        ({"grid": {"optimizer.learning_rat": [1]}}, "Did you mean 'optimizer.learning_rate'"),
        ({"grid": [1, 2]}, "must map config keys"),
        ({"grid": {"model.k": []}}, "at least 1 item"),
        ({"grid": {"model.k": {"low": 1, "high": 4}}}, "random"),
        ({}, "varies nothing"),
        ({"grid": {"train.seed": [0]}, "seeds": [1]}, "twice"),
        ({"random": {"model.k": [1]}}, "trials"),
        ({"random": {"optimizer.l2": {"low": 0, "high": 1, "log": True}}, "trials": 2}, "above 0 with log"),
        (LEARNING_RATE_SWEEP | {"optuna": {"model.k": [1]}, "trials": 2}, "cannot be combined"),
        ({"random": {"model.k": [1]}, "trials": 10**9}, "the limit is 100,000"),
        (LEARNING_RATE_SWEEP | {"base": {"model.k": 0}}, "model.k"),
        (LEARNING_RATE_SWEEP | {"base": {"data.label": "click"}}, "No point of the sweep succeeded.*no column 'click'"),
        (LEARNING_RATE_SWEEP | {"metric": "sauc"}, "sauc needs data.section"),
    ],
)
def test_invalid_sweep_is_rejected_with_cause(sweep, message):
    with pytest.raises(DlfmError, match=message):
        dlfm.sweep(sweep, LOG)


def test_sweep_does_not_overwrite_unrelated_results_file():
    Path("results.csv").write_text("unrelated")
    with pytest.raises(DlfmError, match="that no sweep wrote"):
        dlfm.sweep(LEARNING_RATE_SWEEP, LOG, out=".")
    assert Path("results.csv").read_text() == "unrelated"
