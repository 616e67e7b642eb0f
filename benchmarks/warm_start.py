"""Educated model initialisation (EMI, a warm start) against training from scratch, on the simulator.

python benchmarks/warm_start.py [--kind ffm] [--only Add]

A mature model has been trained on the first `MATURE_ROWS` rows. Models are compared on the remaining rows.
"""

import argparse
import sys
from dataclasses import replace
from functools import cache
from math import prod
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64

import dlfm_jax as dlfm
from dlfm_jax.data import Effect

from streams import SEEDS, SIMULATOR_SETTINGS
from tables import print_table

MATURE_ROWS = 3_000_000
COMPARISON_ROWS = 4_000_000
MARGINS = (0.005, 0.001)

_GEOMETRIC_WINDOW_ENDS = (2000 * 1.1 ** np.arange(60)).astype(int).cumsum()
WINDOW_ENDS = np.r_[_GEOMETRIC_WINDOW_ENDS[_GEOMETRIC_WINDOW_ENDS < 0.95 * COMPARISON_ROWS], COMPARISON_ROWS]
"""The end of each window of the comparison rows. Each window is 10% longer than the previous one."""

_STRENGTH_SCALES = {"geo": 0.85, "age": 0.72}
_SCALED_EFFECTS = [
    replace(effect, strength=effect.strength * prod(_STRENGTH_SCALES.get(name, 1) for name in effect.fields))
    for effect in dlfm.Marketplace().effects
]
MARKETPLACE = dlfm.Marketplace(effects=(*_SCALED_EFFECTS, Effect(("browser",), 1, 0.3)))
"""The default marketplace, modified so that `browser`, `geo` and `age` each improve LogLoss by about 1%."""


class ModelSpec(NamedTuple):
    """The settings that differ between the models.

    Attributes:
        omitted_field: A user field that the model does not have.
        budget: The value of `search.budget`.
        max_parameters: The value of `search.max_parameters`.
    """

    omitted_field: str | None = None
    budget: float = 1.0
    max_parameters: int | None = None


CHANGES = {
    "Add `browser`: a main effect": (ModelSpec("browser"), ModelSpec()),
    "Add `geo`: a main effect and an interaction": (ModelSpec("geo"), ModelSpec()),
    "Add `age`: two interactions": (ModelSpec("age"), ModelSpec()),
    "Add `interest`, a strong field": (ModelSpec("interest"), ModelSpec()),
    "Remove `geo`": (ModelSpec(), ModelSpec("geo")),
    "Lower the budget from 1 to 0.5": (ModelSpec(), ModelSpec(budget=0.5)),
    "Cap the parameters at 35,000": (ModelSpec(), ModelSpec(max_parameters=35_000)),
    "Raise the budget from 0.125 to 1": (ModelSpec(budget=0.125), ModelSpec()),
}
"""The source and the target of each change."""


class SeedExperiment:
    """The log of one `seed`, and the cached models of one `kind` that are trained on it."""

    def __init__(self, kind: str, seed: int) -> None:
        log = dlfm.simulate(MATURE_ROWS + COMPARISON_ROWS, seed, MARKETPLACE)
        self._kind = kind
        self._seed = seed
        self._mature_log = log[:MATURE_ROWS]
        self._comparison_log = log[MATURE_ROWS:]
        self._get_mature_model = cache(self._train_mature_model)
        self._get_window_losses = cache(self._compute_window_losses)

    def measure_change(self, source: ModelSpec, target: ModelSpec) -> list[float]:
        """Measure the change from one model to another.

        Args:
            source: The model before the change.
            target: The model after the change.

        Returns:
            The lift of the mature `target` over the mature `source`; then the LogLoss gap to the mature `target` in
            the first window; then the rows needed to stay within each of `MARGINS`. Each gap and row count is given
            first for EMI and then for training from scratch.
        """
        mature_losses = self._get_window_losses(target, target)
        lift = 1 - mature_losses.sum() / self._get_window_losses(source, source).sum()
        gaps_by_method = [self._get_window_losses(target, initial) / mature_losses - 1 for initial in (source, None)]
        first_gaps = [gaps[0] for gaps in gaps_by_method]
        row_counts = [count_recovery_rows(gaps, margin) for margin in MARGINS for gaps in gaps_by_method]
        return [lift, *first_gaps, *row_counts]

    def _create_settings(self, spec: ModelSpec) -> dict[str, object]:
        """Return the config settings of `spec`."""
        return {
            **SIMULATOR_SETTINGS,
            "data.user": [attribute.name for attribute in MARKETPLACE.user if attribute.name != spec.omitted_field],
            "model.kind": self._kind,
            "search.cycle": 25_000,
            "search.ramp_rows": 500_000,
            "search.budget": spec.budget,
            "search.max_parameters": spec.max_parameters,
            "train.seed": self._seed,
        }

    def _train_mature_model(self, spec: ModelSpec) -> dlfm.TrainedModel:
        """Train `spec` on the first `MATURE_ROWS` rows."""
        return dlfm.train(self._create_settings(spec), self._mature_log).model

    def _compute_window_losses(self, target: ModelSpec, source: ModelSpec | None) -> Float64[np.ndarray, " windows"]:
        """Train `target` on the comparison rows, from the mature `source` or else from scratch.

        Return each window's summed progressive LogLoss, in expectation under the true click probabilities.
        """
        print(self._seed, target, "from", source, file=sys.stderr)
        initial_model = None if source is None else self._get_mature_model(source)
        predicted = dlfm.train(self._create_settings(target), self._comparison_log, init_from=initial_model).progressive
        true_probabilities = self._comparison_log["true_pctr"].to_numpy()
        losses = -true_probabilities * np.log(predicted) - (1 - true_probabilities) * np.log1p(-predicted)
        return np.add.reduceat(losses, np.r_[0, WINDOW_ENDS[:-1]])


def count_recovery_rows(gaps: Float64[np.ndarray, " windows"], margin: float) -> float:
    """Return the end of the first window from which all `gaps` are within `margin`, or infinity if there is none."""
    exceeding_indices = np.flatnonzero(gaps > margin)
    window_index = exceeding_indices[-1] + 1 if len(exceeding_indices) else 0
    return float(np.r_[WINDOW_ENDS, np.inf][window_index])


def format_saving(emi_rows: float, scratch_rows: float) -> list[str]:
    """Return cells for `emi_rows`, `scratch_rows` and the saving, which is a lower bound if the latter is infinite."""
    row_counts = [f"{rows:,.0f}" if rows < np.inf else f"over {COMPARISON_ROWS:,}" for rows in (emi_rows, scratch_rows)]
    if emi_rows == np.inf:
        return [*row_counts, ""]
    saving = f"{1 - emi_rows / min(scratch_rows, COMPARISON_ROWS):.1%}"
    return [*row_counts, f"over {saving}" if scratch_rows == np.inf else saving]


def print_results(title: str, results_by_seed: list[dict[str, list[float]]]) -> None:
    """Print the table `title`, with the mean lifts and gaps and the median row counts of `results_by_seed`."""
    header = ["Change", "Its lift", "First gap, EMI", "First gap, scratch"]
    for margin in MARGINS:
        header += [f"Rows to {margin:.1%}, EMI", "Scratch", "Saved"]
    rows = []
    for name in results_by_seed[0]:
        columns = list(zip(*(results[name] for results in results_by_seed), strict=True))
        percentages = [f"{fmean(column):+.2%}" for column in columns[:3]]
        row_counts = [median(column) for column in columns[3:]]
        rows.append([name, *percentages, *format_saving(*row_counts[:2]), *format_saving(*row_counts[2:])])
    print_table(title, header, rows)


def main() -> None:
    """Print the results over all seeds, and then those of each seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", default="offset", choices=["offset", "ffm"])
    parser.add_argument("--only", default="", help="select the changes whose names start with this prefix")
    arguments = parser.parse_args()
    changes = {name: change for name, change in CHANGES.items() if name.startswith(arguments.only)}
    results_by_seed = []
    for seed in SEEDS:
        experiment = SeedExperiment(arguments.kind, seed)
        results_by_seed.append({name: experiment.measure_change(*change) for name, change in changes.items()})
    print_results("All seeds", results_by_seed)
    for seed, results in zip(SEEDS, results_by_seed, strict=True):
        print_results(f"Seed {seed}", [results])


if __name__ == "__main__":
    main()
