"""Recovery of accuracy after a field is added (DLFM paper, IX, Figure 7 and Table II), or after concept drift.

A mature model is one that has been trained on the first half of the log. Models are compared on the second half.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Float64

from dlfm_jax.experiments.papers.results import (
    COUNT_FORMAT,
    LIFT_FORMAT,
    SEED_COUNT_FORMAT,
    Estimate,
    ExperimentResult,
    plot_lifts,
    tabulate_lifts,
)
from dlfm_jax.experiments.papers.runner import ExperimentRunner, RunsByName, RunSpec, compute_last_quarter_lifts
from dlfm_jax.report.runs import RunView, compute_cycle_lifts
from dlfm_jax.storage import TrainedModel

FIRST_HALF = {"data.window": [0, 0.5]}
SECOND_HALF = {"data.window": [0.5, 1]}

_SMOOTHING_CYCLE_COUNT = 4
"""The width of the moving average that detects recovery. The lift of a single cycle is too noisy."""


def run_emi_experiment(runner: ExperimentRunner) -> ExperimentResult:
    """Add a user field at mid-log, by educated model initialisation (EMI, a warm start) and by training from scratch.

    All models use the settings of the first arm. The baseline is a mature model that has always had the field.

    Args:
        runner: The runner of the experiment.

    Returns:
        The lifts of both methods over the baseline, and the rows that each needs to recover.

    Raises:
        DlfmError: If the experiment's `fields` does not name exactly one of at least two user fields.
    """
    settings = runner.config.variants[0].settings
    mature_runs = runner.train_models({"mature": RunSpec(settings | FIRST_HALF)})["mature"]
    [added_field] = runner.select_changed_fields(mature_runs[0].config, [-1])
    user_fields = mature_runs[0].config.data.user or []
    reduced_name = f"without {added_field}"
    reduced_settings = settings | FIRST_HALF | {"data.user": [name for name in user_fields if name != added_field]}
    reduced_runs = runner.train_models({reduced_name: RunSpec(reduced_settings)})[reduced_name]
    second_half_settings = settings | SECOND_HALF | {"data.user": user_fields}
    specs = {
        "mature": [RunSpec(second_half_settings, run.model) for run in mature_runs],
        "EMI": [RunSpec(second_half_settings, run.model) for run in reduced_runs],
        "from scratch": [RunSpec(second_half_settings) for _ in mature_runs],
    }
    caption = (
        f"The field '{added_field}' is added at mid-log. In the paper, EMI starts at -0.8% and catches up in 4 days; "
        "from scratch that is -6% and 45 days."
    )
    title = "Over the mature model with all fields"
    return _compare_with_baseline(runner.train_models(specs), runner.config.margin, caption, title)


def run_drift_experiment(runner: ExperimentRunner) -> ExperimentResult:
    """Swap the columns of two user fields at mid-log, which invalidates the trained weights of both fields.

    Each arm continues from its own mature model. The baseline is the first arm, continued without the swap. The papers
    have no such experiment.

    Args:
        runner: The runner of the experiment.

    Returns:
        The lift of each arm over the baseline, and the rows that it needs to recover.

    Raises:
        DlfmError: If the experiment's `fields` does not name exactly two user fields.
    """
    mature_runs = runner.train_arms(FIRST_HALF)
    variants = runner.config.variants
    baseline_runs = mature_runs[variants[0].name]
    first_field, second_field = runner.select_changed_fields(baseline_runs[0].config, [0, -1])
    second_half_settings = SECOND_HALF | {"data.user": baseline_runs[0].config.data.user}
    specs = {"no drift": [RunSpec(variants[0].settings | second_half_settings, run.model) for run in baseline_runs]}
    for variant in variants:
        settings = variant.settings | second_half_settings | runner.config.arms[variant.arm_name].post_drift_settings
        specs[variant.name] = [
            RunSpec(settings, swap_field_names(run.model, first_field, second_field))
            for run in mature_runs[variant.name]
        ]
    caption = (
        f"The fields '{first_field}' and '{second_field}' swap their columns at mid-log. "
        "The papers have no such experiment."
    )
    title = "Over the first model without drift"
    return _compare_with_baseline(runner.train_models(specs), runner.config.margin, caption, title)


def swap_field_names(model: TrainedModel, first_name: str, second_name: str) -> TrainedModel:
    """Swap the names of two user fields in a model, which is equivalent to swapping their columns in the log.

    Args:
        model: The model. It is not modified.
        first_name: The name of one user field.
        second_name: The name of another user field.

    Returns:
        A model that shares the state of `model`.
    """
    new_names = {first_name: second_name, second_name: first_name}
    fields = tuple(replace(field, name=new_names.get(field.name, field.name)) for field in model.fields)
    user_field_count = len(model.config.data.user or [])
    data_config = model.config.data.model_copy(update={"user": [field.name for field in fields[:user_field_count]]})
    return replace(model, fields=fields, config=model.config.model_copy(update={"data": data_config}))


def count_recovery_cycles(lifts: Float64[np.ndarray, " cycles"], margin: float) -> int | None:
    """Count the cycles that a model needs to recover.

    Args:
        lifts: The model's lift over the baseline in each cycle. NaN counts as 0.
        margin: The largest tolerated negative lift, as a positive number.

    Returns:
        The index of the first cycle from which the moving average of `lifts` stays at or above `-margin`, or None if
        its last value is below that.
    """
    width = min(_SMOOTHING_CYCLE_COUNT, len(lifts))
    moving_average = np.convolve(np.nan_to_num(lifts), np.ones(width) / width, "valid")
    is_below_margin = moving_average < -margin
    if is_below_margin[-1]:
        return None
    return int(np.flatnonzero(is_below_margin)[-1]) + 1 if is_below_margin.any() else 0


def _compare_with_baseline(runs_by_name: RunsByName, margin: float, caption: str, title: str) -> ExperimentResult:
    """Compare each model of `runs_by_name` with the first, and append the recovery `margin` to `caption`."""
    (_, baseline_runs), *other_models = runs_by_name.items()
    row_counts = baseline_runs[0].get_series("rows")
    curves = {}
    table = {}
    for name, runs in other_models:
        curves[name] = [
            compute_cycle_lifts(run, baseline, "logloss") for run, baseline in zip(runs, baseline_runs, strict=True)
        ]
        table[name] = _compute_estimates(runs, baseline_runs, curves[name], margin)
    caption += (
        f" A model has caught up once its LogLoss over {_SMOOTHING_CYCLE_COUNT} cycles stays within {margin:.1%} of "
        f"the baseline's; one that never does counts all {row_counts[-1]:,.0f} rows."
    )
    curves_by_measure = {"LogLoss lift": curves}
    plots = {"lift": plot_lifts(row_counts, curves_by_measure, title)}
    return ExperimentResult(caption, table, plots, {"lift": tabulate_lifts(row_counts, curves_by_measure)})


def _compute_estimates(
    runs: list[RunView],
    baseline_runs: list[RunView],
    lifts_by_seed: list[Float64[np.ndarray, " cycles"]],
    margin: float,
) -> dict[str, Estimate]:
    """Return the table row of `runs`, given their `lifts_by_seed` over `baseline_runs` and the recovery `margin`."""
    cycle_boundaries = np.r_[0, runs[0].get_series("rows")]
    cycle_counts = [count_recovery_cycles(lifts, margin) for lifts in lifts_by_seed]
    row_counts = [cycle_boundaries[-1 if cycle_count is None else cycle_count] for cycle_count in cycle_counts]
    return {
        "First cycle": Estimate([lifts[0] for lifts in lifts_by_seed], LIFT_FORMAT),
        "Last quarter": Estimate(compute_last_quarter_lifts(runs, baseline_runs), LIFT_FORMAT),
        "Rows to catch up": Estimate(row_counts, COUNT_FORMAT),
        "Seeds that do": Estimate([float(cycle_count is not None) for cycle_count in cycle_counts], SEED_COUNT_FORMAT),
    }
