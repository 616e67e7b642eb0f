"""FM with FTRL against FM with SGD: AUC by day, convergence and sparsity (FTRFL paper, III and Table I)."""

from itertools import pairwise

import numpy as np
from jaxtyping import Float64
from matplotlib.figure import Figure

from dlfm_jax.config import load_config
from dlfm_jax.data import prepare_resumed_data
from dlfm_jax.errors import DlfmError
from dlfm_jax.experiments.papers.results import (
    FRACTION_FORMAT,
    LEARNING_RATE_FORMAT,
    LIFT_FORMAT,
    METRIC_FORMAT,
    Estimate,
    EstimateTable,
    ExperimentResult,
    draw_confidence_bands,
)
from dlfm_jax.experiments.papers.runner import ExperimentRunner, RunsByName
from dlfm_jax.inference import inspect
from dlfm_jax.inference.prediction import evaluate_chunks
from dlfm_jax.report.figures import add_legend, create_figure, get_line_style
from dlfm_jax.report.runs import RunView

TRAINING_DAY_COUNT = 11
TEST_DAY_COUNT = 3
DAY_COUNT = TRAINING_DAY_COUNT + TEST_DAY_COUNT
CAPTION = (
    f"The log is split into {DAY_COUNT} days with equal row counts; the last {TEST_DAY_COUNT} are for testing. "
    "The paper has AUCs of 0.98 for FTRL and 0.91 for SGD, on private data with the time of the click, "
    "after 5 and 20 epochs."
)


def run_ftrfl_experiment(runner: ExperimentRunner) -> ExperimentResult:
    """Train each arm with early stopping, and compare its AUC on the test days with that of the first arm.

    Args:
        runner: The runner of the experiment.

    Returns:
        The daily AUC, best epoch, sparsity and learning rate of each arm, and a plot of AUC and convergence.

    Raises:
        DlfmError: If `data.split` is not set.
    """
    if not runner.config.base.get("data.split"):
        raise DlfmError("This experiment needs data.split, which gives it validation rows.")
    test_boundaries = (np.arange(TRAINING_DAY_COUNT, DAY_COUNT + 1) / DAY_COUNT).tolist()
    runs_by_name = runner.train_arms({"data.window": [0, test_boundaries[0]]})
    aucs_by_name = {}
    for name, runs in runs_by_name.items():
        aucs_by_seed = [
            [_compute_window_auc(runner, seed, run, window) for window in pairwise(test_boundaries)]
            for seed, run in zip(runner.config.seeds, runs, strict=True)
        ]
        aucs_by_name[name] = np.array(aucs_by_seed, float)
    baseline_aucs = next(iter(aucs_by_name.values()))
    table: EstimateTable = {}
    for name, runs in runs_by_name.items():
        aucs = aucs_by_name[name]
        sizes = [inspect(run.model) for run in runs]
        table[name] = {
            **{f"AUC, day {day}": Estimate(day_aucs.tolist(), METRIC_FORMAT) for day, day_aucs in enumerate(aucs.T, 1)},
            "AUC lift": Estimate((aucs / baseline_aucs - 1).mean(axis=1).tolist(), LIFT_FORMAT),
            "Best epoch": Estimate([run.summary["best_epoch"] for run in runs], ".1f"),
            "Zeros": Estimate([1 - size["nonzero"] / size["parameters"] for size in sizes], FRACTION_FORMAT),
            "Step": Estimate([run.config.optimizer.learning_rate or 0 for run in runs], LEARNING_RATE_FORMAT),
        }
    return ExperimentResult(CAPTION, table, {"curves": _plot_curves(runs_by_name, aucs_by_name)}, {})


def _compute_window_auc(runner: ExperimentRunner, seed: int, run: RunView, window: tuple[float, float]) -> float | None:
    """Return the AUC of the model of `run` on `window` of the log of `seed`, or None if it is undefined."""
    model = run.model
    config = load_config(run.config, [f"data.window={list(window)}", "data.split=null"])
    logs = {"train": runner.open_training_log(seed, model)}
    dataset = prepare_resumed_data(config, logs, model.fields, model.weight_unit).datasets["train"]
    metrics, _ = evaluate_chunks(model, dataset)
    return metrics["auc"]


def _plot_curves(runs_by_name: RunsByName, aucs_by_name: dict[str, Float64[np.ndarray, "seeds days"]]) -> Figure:
    """Plot `aucs_by_name` by test day, and the validation LogLoss of `runs_by_name` by epoch."""
    figure, (auc_axes, loss_axes) = create_figure(2)
    lines = draw_confidence_bands(auc_axes, range(1, TEST_DAY_COUNT + 1), aucs_by_name)
    for index, runs in enumerate(runs_by_name.values()):
        for run in runs:
            losses = run.summary["valid_logloss_by_epoch"]
            loss_axes.plot(range(1, len(losses) + 1), losses, marker=".", **get_line_style(index))
    auc_axes.set(xlabel="Test day", ylabel="AUC")
    loss_axes.set(xlabel="Epoch", ylabel="Validation LogLoss of each seed")
    for axes in (auc_axes, loss_axes):
        axes.locator_params("x", integer=True)
    add_legend(figure, lines)
    return figure
