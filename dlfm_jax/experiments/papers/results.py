"""The result of an experiment: estimates with confidence intervals over the seeds, as tables and plots.

A lift is the relative improvement of a metric over a baseline's. A positive lift is better.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from dlfm_jax.data.write import build_table
from dlfm_jax.report.figures import add_legend, configure_lift_axis, configure_row_axis, create_figure, get_line_style

NAME_COLUMN = "name"
MEASURE_COLUMN = "measure"
MEAN_COLUMN = "mean"
LOW_COLUMN = "low"
HIGH_COLUMN = "high"
SEED_COLUMN_PREFIX = "seed_"

LIFT_FORMAT = "+.2%"
FRACTION_FORMAT = ".0%"
COUNT_FORMAT = ",.0f"
METRIC_FORMAT = ".4f"
LEARNING_RATE_FORMAT = ".3g"
SEED_COUNT_FORMAT = "seed_count"
"""Not a Python format spec: it prints values of 0 and 1 as a count of seeds, such as "2 of 3"."""

type Curves = Mapping[str, ArrayLike]
"""An array of shape (seeds, points) for each model name."""


def compute_confidence_interval(seed_values: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Compute the 95% Student's t interval of a mean over n seeds: mean ± t(0.975, n - 1) · s / √n.

    Each lift compares two runs of the same seed, so the interval of lifts is a paired interval.

    Args:
        seed_values: An array of shape (seeds, ...).

    Returns:
        The mean and the interval's half-width, each of shape (...). The half-width is NaN for one seed.
    """
    values = np.asarray(seed_values, np.float64)
    mean = values.mean(axis=0)
    seed_count = len(values)
    if seed_count <= 1:
        return mean, mean * np.nan
    return mean, stdtrit(seed_count - 1, 0.975) * values.std(axis=0, ddof=1) / seed_count**0.5


class Estimate(NamedTuple):
    """One measure of one model. `str` formats it as the mean ± the half-width of its confidence interval.

    Attributes:
        by_seed: The value for each seed.
        format_spec: A Python format spec, or `SEED_COUNT_FORMAT`.
    """

    by_seed: list[float]
    format_spec: str

    def __str__(self) -> str:
        if self.format_spec == SEED_COUNT_FORMAT:
            return f"{sum(self.by_seed):.0f} of {len(self.by_seed)}"
        mean, half_width = map(float, compute_confidence_interval(self.by_seed))
        if not np.isfinite(mean):
            return "undefined"
        text = f"{mean:{self.format_spec}}"
        if half_width > 1e-9 * abs(mean):
            text += f" ± {half_width:{self.format_spec.lstrip('+')}}"
        return text


type EstimateTable = dict[str, dict[str, Estimate]]
"""Estimates by model name, and then by measure."""


class ExperimentResult(NamedTuple):
    """The result of `reproduce`.

    Attributes:
        caption: A description of the measurement, and the paper's result.
        table: The main estimates.
        plots: Matplotlib figures by name.
        details: Additional tables by name, such as the data of a plot.
    """

    caption: str
    table: EstimateTable
    plots: dict[str, Figure]
    details: dict[str, EstimateTable]


def convert_to_long_format(table: EstimateTable, seeds: list[int]) -> pa.Table:
    """Convert estimates to the layout of an experiment's CSV files.

    Args:
        table: The estimates.
        seeds: The seed of each element of `Estimate.by_seed`.

    Returns:
        One row for each model and measure, with the mean, the bounds of its interval and the value of each seed.
    """
    rows = []
    for name, estimates in table.items():
        for measure, estimate in estimates.items():
            mean, half_width = map(float, compute_confidence_interval(estimate.by_seed))
            row = {
                NAME_COLUMN: name,
                MEASURE_COLUMN: measure,
                MEAN_COLUMN: mean,
                LOW_COLUMN: mean - half_width,
                HIGH_COLUMN: mean + half_width,
            }
            for seed, value in zip(seeds, estimate.by_seed, strict=True):
                row[f"{SEED_COLUMN_PREFIX}{seed}"] = float(value)
            rows.append(row)
    return build_table(rows)


def draw_confidence_bands(axes: Axes, x_values: ArrayLike, curves: Curves) -> dict[str, object]:
    """Draw the mean of each curve over the seeds, with a shaded confidence interval.

    Args:
        axes: The axes to draw on.
        x_values: The horizontal coordinates, of shape (points,).
        curves: The vertical coordinates of each model.

    Returns:
        The line of each model, for a legend.
    """
    lines: dict[str, object] = {}
    for index, (name, seed_values) in enumerate(curves.items()):
        mean, half_width = compute_confidence_interval(seed_values)
        style = get_line_style(index)
        [lines[name]] = axes.plot(x_values, mean, marker=".", **style)
        axes.fill_between(x_values, mean - half_width, mean + half_width, color=style["color"], alpha=0.15, linewidth=0)
    return lines


def plot_lifts(row_counts: ArrayLike, curves_by_measure: Mapping[str, Curves], title: str) -> Figure:
    """Plot lifts against the number of training rows.

    Args:
        row_counts: The cumulative row count at each point, of shape (points,).
        curves_by_measure: The lifts of each model, for each measure.
        title: The figure's title.

    Returns:
        A figure with one panel for each measure.
    """
    figure, panels = create_figure(len(curves_by_measure))
    for axes, (measure, curves) in zip(panels, curves_by_measure.items(), strict=True):
        lines = draw_confidence_bands(axes, row_counts, curves)
        configure_row_axis(axes, measure)
        configure_lift_axis(axes)
    figure.suptitle(title, fontsize="medium")
    add_legend(figure, lines)
    return figure


def tabulate_lifts(row_counts: ArrayLike, curves_by_measure: Mapping[str, Curves]) -> EstimateTable:
    """Tabulate the data of `plot_lifts`.

    Args:
        row_counts: The cumulative row count at each point, of shape (points,).
        curves_by_measure: The lifts of each model, for each measure.

    Returns:
        An estimate for each model, measure and point.
    """
    table: EstimateTable = {}
    for measure, curves in curves_by_measure.items():
        for name, curve in curves.items():
            lifts_by_point = np.transpose(curve).tolist()
            for row_count, lifts in zip(np.asarray(row_counts).tolist(), lifts_by_point, strict=True):
                table.setdefault(name, {})[f"{measure} to row {row_count:.0f}"] = Estimate(lifts, LIFT_FORMAT)
    return table
