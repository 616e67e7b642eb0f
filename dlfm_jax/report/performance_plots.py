"""Plots that compare the predictive performance of runs: over time, by predicted probability and by model size."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from dlfm_jax.errors import DlfmError
from dlfm_jax.report.figures import (
    add_legend,
    configure_lift_axis,
    configure_parameter_axis,
    configure_row_axis,
    create_figure,
    format_label,
    get_line_style,
)
from dlfm_jax.report.runs import METRIC_TITLES, Runs, RunView, compute_cycle_lifts, load_run_views
from dlfm_jax.storage.run_directory import METRIC_SPLIT_LABELS

_CALIBRATION_GROUP_COUNT = 20
_MARKERS = "osD^"


def loss_over_time(runs: Runs) -> Figure:
    """Plot the progressive LogLoss of each cycle of the first epoch.

    Args:
        runs: A `Run` or a run directory, a list of them, or a mapping from names to them.

    Returns:
        The figure. If a run was validated more than once, a second panel has the validation LogLoss by epoch.

    Raises:
        DlfmError: If `runs` is empty, or a path does not hold a finished run.
    """
    views = load_run_views(runs)
    has_epoch_panel = any(len(run.summary["valid_logloss_by_epoch"]) > 1 for run in views.values())
    figure, panels = create_figure(2 if has_epoch_panel else 1)
    lines = {}
    for index, (name, run) in enumerate(views.items()):
        style = get_line_style(index)
        [lines[name]] = panels[0].plot(run.get_series("rows"), run.get_series("logloss"), marker=".", **style)
        if has_epoch_panel:
            losses = run.summary["valid_logloss_by_epoch"]
            panels[1].plot(range(1, len(losses) + 1), losses, marker=".", **style)
    configure_row_axis(panels[0], "Progressive LogLoss")
    if has_epoch_panel:
        panels[1].set(xlabel="Epoch", ylabel="Validation LogLoss")
        panels[1].locator_params("x", integer=True)
    add_legend(figure, lines)
    return figure


def lift_over_time(runs: Runs, baseline: str | None = None) -> Figure:
    """Plot each cycle's relative improvement over a baseline, as in the DLFM paper's Figure 5.

    Args:
        runs: A `Run` or a run directory, a list of them, or a mapping from names to them.
        baseline: The name of the baseline run. The default is the first run without search, or else the last run. For
            a single run, or runs on different rows, the default is a predictor of each cycle's click rate.

    Returns:
        The figure, with a panel for LogLoss, and one for sAUC if the baseline is a run and all runs have sections.

    Raises:
        DlfmError: If `runs` is empty, a path does not hold a finished run, or `baseline` is not the name of a run that
            the others can be compared with.
    """
    views = load_run_views(runs)
    baseline = _select_baseline(views, baseline)
    has_sauc = baseline is not None and all(np.isfinite(run.get_series("sauc")).any() for run in views.values())
    metrics = ["logloss", "sauc"] if has_sauc else ["logloss"]
    figure, panels = create_figure(len(metrics))
    lines = {}
    for axes, metric in zip(panels, metrics, strict=True):
        for index, (name, run) in enumerate(views.items()):
            if name == baseline:
                continue
            if baseline:
                lifts = compute_cycle_lifts(run, views[baseline], metric)
            else:
                lifts = 1 - run.get_series(metric) / run.compute_constant_losses()
            [lines[name]] = axes.plot(run.get_series("rows"), lifts, marker=".", **get_line_style(index))
        configure_row_axis(axes, f"{METRIC_TITLES[metric]} lift")
        configure_lift_axis(axes)
    figure.suptitle(f"Over {format_label(baseline) if baseline else 'predicting the click rate'}", fontsize="medium")
    add_legend(figure, lines)
    return figure


def calibration(runs: Runs) -> Figure:
    """Plot the click rate against the mean prediction, for groups of rows with similar predictions.

    Args:
        runs: A `Run` or a run directory, a list of them, or a mapping from names to them.

    Returns:
        The figure. Each run's line is from its test, validation or progressive predictions: the first that it has.

    Raises:
        DlfmError: If `runs` is empty, or a path does not hold a finished run.
    """
    figure, [axes] = create_figure()
    lines = {}
    for index, (name, run) in enumerate(load_run_views(runs).items()):
        predicted_rates, actual_rates = _merge_reliability_bins(run.summary["reliability"][run.scored_on])
        label = f"{name} ({METRIC_SPLIT_LABELS[run.scored_on]})"
        [lines[label]] = axes.plot(predicted_rates, actual_rates, marker=".", **get_line_style(index))
    axes.axline((0, 0), slope=1, color="black", linewidth=0.8, zorder=1)
    axes.set(xlabel="Mean predicted probability", ylabel="Click rate")
    axes.grid(alpha=0.3)
    add_legend(figure, lines)
    return figure


def size_against_loss(runs: Runs) -> Figure:
    """Plot each run's LogLoss against its number of live parameters.

    Args:
        runs: A `Run` or a run directory, a list of them, or a mapping from names to them.

    Returns:
        The figure. The LogLoss is the test, validation or progressive one: the first that all runs have.

    Raises:
        DlfmError: If `runs` is empty, or a path does not hold a finished run.
    """
    views = load_run_views(runs)
    split = next(split for split in METRIC_SPLIT_LABELS if all(split in run.summary for run in views.values()))
    figure, [axes] = create_figure()
    points = {}
    for index, (name, run) in enumerate(views.items()):
        marker = _MARKERS[index // 10 % len(_MARKERS)]
        color = get_line_style(index)["color"]
        [points[name]] = axes.plot(run.summary["parameters"], run.summary[split]["logloss"], marker, color=color)
    configure_parameter_axis(axes, f"LogLoss ({METRIC_SPLIT_LABELS[split]})")
    add_legend(figure, points)
    return figure


def _select_baseline(views: Mapping[str, RunView], baseline: str | None) -> str | None:
    """Return `baseline` or the default among `views`, or None if the default cannot be compared with the others."""
    if baseline is not None and baseline not in views:
        raise DlfmError(f"The baseline '{baseline}' is none of the runs: {', '.join(views)}.")
    names_without_search = (name for name, run in views.items() if run.config.search.strategy == "none")
    name = baseline or next(names_without_search, list(views)[-1])
    if len(views) > 1 and all(run.has_same_cycles(views[name]) for run in views.values()):
        return name
    if baseline is not None:
        raise DlfmError(f"A lift over '{baseline}' needs other runs, all on its rows and with its cycles.")
    return None


def _merge_reliability_bins(
    bins: Mapping[str, Sequence[float]],
) -> tuple[Float[np.ndarray, " groups"], Float[np.ndarray, " groups"]]:
    """Return the predicted and actual click rates of groups of adjacent `bins` that have similar total weights.

    Unmerged, the sampling noise of a bin with few rows would look like miscalibration.
    """
    weights = np.array(bins["weight"])
    quantiles = (weights.cumsum() - weights / 2) * _CALIBRATION_GROUP_COUNT // weights.sum()
    groups = np.unique(quantiles, return_inverse=True)[1]
    group_weights = np.bincount(groups, weights)
    predicted_rates = np.bincount(groups, weights * bins["predicted"]) / group_weights
    actual_rates = np.bincount(groups, weights * bins["actual"]) / group_weights
    return predicted_rates, actual_rates
