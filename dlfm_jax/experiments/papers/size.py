"""LogLoss against parameter count, for each model and search strategy. The papers have no such experiment."""

import numpy as np
from matplotlib.figure import Figure

from dlfm_jax.experiments.papers.experiment_config import ExperimentConfig
from dlfm_jax.experiments.papers.results import (
    COUNT_FORMAT,
    LEARNING_RATE_FORMAT,
    LIFT_FORMAT,
    METRIC_FORMAT,
    Estimate,
    EstimateTable,
    ExperimentResult,
    compute_confidence_interval,
)
from dlfm_jax.experiments.papers.runner import ExperimentRunner, compute_last_quarter_lifts, compute_window_mean
from dlfm_jax.report.figures import (
    add_legend,
    configure_lift_axis,
    configure_parameter_axis,
    create_figure,
    format_label,
    get_line_style,
)

CAPTION = (
    "Progressive LogLoss in the last quarter of one pass, and the lift over the first model. "
    "Arms that are tuned chose their settings on the third quarter, with the first seed."
)


def run_size_experiment(runner: ExperimentRunner) -> ExperimentResult:
    """Train every arm at each size in its grid, and compare all of them with the first.

    Args:
        runner: The runner of the experiment.

    Returns:
        The parameter count, LogLoss, lift and learning rate of each variant, and a plot of lift against size.
    """
    runs_by_name = runner.train_arms(keep_models=False)
    baseline_runs = next(iter(runs_by_name.values()))
    table = {
        name: {
            "Parameters": Estimate([run.summary["parameters"] for run in runs], COUNT_FORMAT),
            "LogLoss": Estimate([compute_window_mean(run, "logloss") for run in runs], METRIC_FORMAT),
            "Lift": Estimate(compute_last_quarter_lifts(runs, baseline_runs), LIFT_FORMAT),
            "Step": Estimate([run.config.optimizer.learning_rate or 0 for run in runs], LEARNING_RATE_FORMAT),
        }
        for name, runs in runs_by_name.items()
    }
    return ExperimentResult(CAPTION, table, {"curves": _plot_lift_against_size(runner.config, table)}, {})


def _plot_lift_against_size(config: ExperimentConfig, table: EstimateTable) -> Figure:
    """Plot the lifts in `table` against the parameter counts, with one line for each arm of `config`."""
    figure, [axes] = create_figure(height=4)
    lines = {}
    for index, arm_name in enumerate(config.arms):
        rows = [table[variant.name] for variant in config.variants if variant.arm_name == arm_name]
        points = sorted(
            (np.mean(row["Parameters"].by_seed), *compute_confidence_interval(row["Lift"].by_seed)) for row in rows
        )
        parameter_counts, lifts, half_widths = np.transpose(points)
        lines[arm_name] = axes.errorbar(
            parameter_counts, lifts, half_widths, marker="o", markersize=4, elinewidth=0.7, **get_line_style(index)
        )
    baseline_name = next(iter(table))
    configure_parameter_axis(axes, f"LogLoss lift over {format_label(baseline_name)}")
    configure_lift_axis(axes)
    add_legend(figure, lines)
    return figure
