"""The offline lift (DLFM paper, VI-A and Figure 5), and the allocation of entries to blocks (VII and Table I)."""

import numpy as np

from dlfm_jax.errors import DlfmError
from dlfm_jax.experiments.papers.results import (
    FRACTION_FORMAT,
    LIFT_FORMAT,
    METRIC_FORMAT,
    Estimate,
    EstimateTable,
    ExperimentResult,
    plot_lifts,
    tabulate_lifts,
)
from dlfm_jax.experiments.papers.runner import ExperimentRunner, compute_last_quarter_lifts, compute_window_mean
from dlfm_jax.report import allocation
from dlfm_jax.report.figures import format_label
from dlfm_jax.report.runs import METRIC_TITLES, RunView, compute_cycle_lifts

CAPTION = (
    "Progressive lifts over the first model in the last quarter of one pass. The paper has +0.38% in LogLoss and "
    "+0.35% in sAUC, a model 25% smaller, and blocks of 0 to 6 times their starting length."
)


def run_offline_experiment(runner: ExperimentRunner) -> ExperimentResult:
    """Compare each arm with the first, trained on the same rows with the same seed.

    Args:
        runner: The runner of the experiment.

    Returns:
        The lifts and sizes of all arms, the lifts over time, and the allocation of the last arm.

    Raises:
        DlfmError: If there is only one arm, or the arms have different cycle boundaries.
    """
    runs_by_name = runner.train_arms()
    (baseline_name, baseline_runs), *other_arms = runs_by_name.items()
    if not other_arms or not all(runs[0].has_same_cycles(baseline_runs[0]) for _, runs in other_arms):
        raise DlfmError("This experiment needs two arms or more, with the same batch size and cycles.")
    metric_titles = {
        metric: title
        for metric, title in METRIC_TITLES.items()
        if np.isfinite(baseline_runs[0].get_series(metric)).any()
    }
    table = {name: _compute_estimates(runs, baseline_runs, metric_titles) for name, runs in runs_by_name.items()}
    curves_by_measure = {}
    for metric, title in metric_titles.items():
        curves_by_measure[f"{title} lift"] = {
            name: [
                compute_cycle_lifts(run, baseline, metric) for run, baseline in zip(runs, baseline_runs, strict=True)
            ]
            for name, runs in other_arms
        }
    row_counts = baseline_runs[0].get_series("rows")
    plots = {"lift": plot_lifts(row_counts, curves_by_measure, f"Over {format_label(baseline_name)}")}
    details = {"lift": tabulate_lifts(row_counts, curves_by_measure)}
    _, last_arm_runs = other_arms[-1]
    if last_arm_runs[0].has_field_blocks:
        plots["allocation"] = allocation(last_arm_runs[0])
        details["allocation"] = _tabulate_allocation(last_arm_runs)
    caption = CAPTION if "sauc" in metric_titles else f"{CAPTION} For sAUC, set data.section."
    return ExperimentResult(caption, table, plots, details)


def _compute_estimates(
    runs: list[RunView], baseline_runs: list[RunView], metric_titles: dict[str, str]
) -> dict[str, Estimate]:
    """Return the table row of one arm's `runs`, with a lift over `baseline_runs` for each of `metric_titles`."""
    estimates = {"LogLoss": Estimate([compute_window_mean(run, "logloss") for run in runs], METRIC_FORMAT)}
    for metric, title in metric_titles.items():
        estimates[f"{title} lift"] = Estimate(compute_last_quarter_lifts(runs, baseline_runs, metric), LIFT_FORMAT)
    parameter_ratios = [
        run.summary["parameters"] / baseline.summary["parameters"]
        for run, baseline in zip(runs, baseline_runs, strict=True)
    ]
    lengths_by_seed = [_compute_relative_lengths(run) for run in runs]
    empty_fractions = [lengths.count(0) / max(len(lengths), 1) for lengths in lengths_by_seed]
    estimates["Parameters"] = Estimate(parameter_ratios, FRACTION_FORMAT)
    estimates["Empty blocks"] = Estimate(empty_fractions, FRACTION_FORMAT)
    estimates["Longest / k"] = Estimate([max(lengths, default=0) for lengths in lengths_by_seed], ".1f")
    return estimates


def _compute_relative_lengths(run: RunView) -> list[float]:
    """Return the final length of each block of `run`, divided by `model.k`."""
    return [block.length / run.config.model.k for block in run.blocks]


def _tabulate_allocation(runs: list[RunView]) -> EstimateTable:
    """Return the relative length of each block, estimated over the seeds of `runs`."""
    lengths_by_block = zip(*map(_compute_relative_lengths, runs), strict=True)
    return {
        " × ".join(block.fields): {"length / k": Estimate(list(lengths), ".2f")}
        for block, lengths in zip(runs[0].blocks, lengths_by_block, strict=True)
    }
