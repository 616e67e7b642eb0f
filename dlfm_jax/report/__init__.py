"""Plots of training runs, each a function that returns a matplotlib figure, and the HTML report that combines them."""

from dlfm_jax.report.page import write_report
from dlfm_jax.report.performance_plots import calibration, lift_over_time, loss_over_time, size_against_loss
from dlfm_jax.report.runs import RunView, load_run_views
from dlfm_jax.report.structure_plots import allocation, block_lengths, field_values, pair_values

__all__ = [
    "RunView",
    "allocation",
    "block_lengths",
    "calibration",
    "field_values",
    "lift_over_time",
    "load_run_views",
    "loss_over_time",
    "pair_values",
    "size_against_loss",
    "write_report",
]
