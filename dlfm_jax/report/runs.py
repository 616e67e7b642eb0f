"""Read access to a finished run, in memory or in a directory, and the per-cycle metrics that plots derive from it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from dlfm_jax.config import Config, load_config, require_resolved
from dlfm_jax.core.metrics import divide_or_none
from dlfm_jax.errors import DlfmError
from dlfm_jax.layout import Role
from dlfm_jax.storage import ModelSource, Run, TrainedModel, load_model
from dlfm_jax.storage.run_directory import METRIC_SPLIT_LABELS, SUMMARY_FILE_NAME, RunDirectory

type Record = dict[str, Any]
"""The content of `summary.json`, or of one line of `history.jsonl`."""

METRIC_TITLES = {"logloss": "LogLoss", "sauc": "sAUC"}
"""The display name of each metric that the history has for every cycle."""
METRIC_WEIGHT_KEYS = {"logloss": "weight", "sauc": "clicks"}
"""For each metric, the history key that weights a cycle in the mean over several cycles."""


class BlockSummary(NamedTuple):
    """One block of a trained model.

    Attributes:
        fields: The names of the block's fields.
        length: The number of its live entries.
        initial_length: Its length in the uniform model.
        benefit: The sum over its live entries of their mean reduction in LogLoss per row.
    """

    fields: list[str]
    length: int
    initial_length: int
    benefit: float


@dataclass(frozen=True, eq=False)
class RunView:
    """A finished run, whose model is loaded only if a plot needs it.

    Attributes:
        summary: The run's summary.
        history: The record of each cycle.
        config: The resolved config.
        source: The model or the run directory. If it is None, the properties that read the model are unavailable.
    """

    summary: Record
    history: list[Record]
    config: Config
    source: ModelSource | None

    @classmethod
    def from_source(cls, run: "RunSource") -> "RunView":
        """Create the view of a run.

        Args:
            run: A `Run`, a run directory, or a view, which is returned as it is.

        Returns:
            The view.

        Raises:
            DlfmError: If `run` is a path that does not hold a finished run.
        """
        if isinstance(run, RunView):
            return run
        if isinstance(run, Run):
            return cls(run.summary, run.history, run.model.config, run.model)
        directory = RunDirectory(Path(run))
        if not (directory.path / SUMMARY_FILE_NAME).is_file():
            if directory.is_unfinished:
                raise DlfmError(f"{run} is unfinished. Pass --resume to dlfm train.")
            raise DlfmError(f"{run} is not a run directory: it has no {SUMMARY_FILE_NAME}.")
        summary, history = directory.read_summary_and_history()
        return cls(summary, history, load_config(directory.path / "config.yaml"), directory.path)

    @cached_property
    def model(self) -> TrainedModel:
        """The run's final model."""
        return load_model(require_resolved(self.source))

    @cached_property
    def blocks(self) -> list[BlockSummary]:
        """The model's blocks, in the order of the history's `lengths`."""
        layout, evidence = jax.device_get((self.model.state.layout, self.model.state.evidence))
        is_live = layout.role == Role.LIVE
        initial_lengths = layout.structure.lengths
        benefits = np.bincount(layout.block[is_live], evidence.compute_mean_benefits()[is_live], len(initial_lengths))
        lengths = layout.lengths().tolist()
        return list(map(BlockSummary, self.model.block_names, lengths, initial_lengths, benefits.tolist()))

    @property
    def has_field_blocks(self) -> bool:
        """Whether the model's blocks belong to fields or pairs of fields, unlike the single block of FM."""
        return any(self.model.state.layout.structure.blocks)

    @property
    def scored_on(self) -> str:
        """The first of the keys `test`, `valid` and `progressive` that the summary has."""
        return next(split for split in METRIC_SPLIT_LABELS if split in self.summary)

    @cached_property
    def cycles(self) -> list[Record]:
        """The records of the first epoch. A short, and so noisy, last cycle is merged into the previous one."""
        cycles = [cycle for cycle in self.history if cycle["epoch"] == 1]
        row_counts = np.diff([0, *(cycle["rows"] for cycle in cycles)])
        if len(cycles) > 1 and 2 * row_counts[-1] < row_counts[-2]:
            return [*cycles[:-2], _merge_cycles(cycles[-2:])]
        return cycles

    def get_series(self, key: str) -> Float[np.ndarray, "cycles ..."]:
        """Collect one key of the history over the first epoch.

        Args:
            key: A history key with numeric values, such as `logloss`.

        Returns:
            Its value in each of `cycles`, or NaN where it is missing or None.
        """
        return np.array([cycle.get(key) for cycle in self.cycles], np.float64)

    def has_same_cycles(self, other: Self) -> bool:
        """Check that two runs can be compared cycle by cycle.

        Args:
            other: The other run.

        Returns:
            Whether their cycles end at the same rows and have the same numbers of clicks.
        """
        series = [self.get_series("rows"), self.get_series("clicks")]
        other_series = [other.get_series("rows"), other.get_series("clicks")]
        return np.shape(series) == np.shape(other_series) and np.allclose(series, other_series, rtol=1e-6, atol=1e-6)

    def compute_constant_losses(self) -> Float[np.ndarray, " cycles"]:
        """Compute the loss of a constant predictor.

        Returns:
            For each of `cycles`, the LogLoss of predicting that cycle's click rate for every row.
        """
        with np.errstate(all="ignore"):
            click_rates = self.get_series("clicks") / self.get_series("weight")
            return -click_rates * np.log(click_rates) - (1 - click_rates) * np.log1p(-click_rates)


type RunSource = Run | RunView | str | os.PathLike[str]
"""A run, its view or its directory."""
type Runs = RunSource | Sequence[RunSource] | Mapping[str, RunSource]
"""One run, a list of runs, or a mapping from names to runs."""


def load_run_views(runs: Runs) -> dict[str, RunView]:
    """Name and open runs.

    Args:
        runs: One run, a list of runs, or a mapping from names to runs. Without a mapping, a directory is named by its
            path relative to the common parent of all the directories, and the Nth run, if in memory, is named `run N`.

    Returns:
        The views by name, in the order of `runs`.

    Raises:
        DlfmError: If `runs` is empty, or a path does not hold a finished run.
    """
    if not isinstance(runs, Mapping):
        sources: list[Any] = list(runs) if isinstance(runs, list | tuple) else [runs]
        parents = [os.path.dirname(os.path.abspath(run)) for run in sources if isinstance(run, str | os.PathLike)]
        has_common_root = len({Path(parent).drive for parent in parents}) == 1
        format_path = partial(os.path.relpath, start=os.path.commonpath(parents)) if has_common_root else os.fspath
        runs = {
            format_path(run) if isinstance(run, str | os.PathLike) else f"run {number}": run
            for number, run in enumerate(sources, 1)
        }
    if not runs:
        raise DlfmError("There are no runs to show: runs is empty. Pass at least one run or run directory.")
    return {str(name): RunView.from_source(run) for name, run in runs.items()}


def convert_ratio_to_lift(ratio: Any, metric: str) -> Any:
    """Convert a ratio of metrics to a relative improvement (DLFM paper, footnotes 9 and 10).

    Args:
        ratio: A model's metric divided by its baseline's, as a number or an array.
        metric: `logloss` or `sauc`.

    Returns:
        1 − `ratio` for LogLoss, and `ratio` − 1 for sAUC, so that a positive lift is always an improvement.
    """
    return 1 - ratio if metric == "logloss" else ratio - 1


def compute_cycle_lifts(run: RunView, baseline: RunView, metric: str) -> Float[np.ndarray, " cycles"]:
    """Compute a run's lift over a baseline in each cycle of the first epoch.

    Args:
        run: The run to measure.
        baseline: A run with the same cycles.
        metric: `logloss` or `sauc`.

    Returns:
        The lifts, with NaN where either run's metric is undefined.
    """
    with np.errstate(all="ignore"):
        return convert_ratio_to_lift(run.get_series(metric) / baseline.get_series(metric), metric)


def _merge_cycles(cycles: Sequence[Record]) -> Record:
    """Return the last of `cycles`, with the total weights and the weighted mean metrics of all of them."""
    merged = dict(cycles[-1])
    for metric, weight_key in METRIC_WEIGHT_KEYS.items():
        merged[weight_key] = sum(cycle[weight_key] for cycle in cycles)
        scored_cycles = [cycle for cycle in cycles if cycle.get(metric) is not None]
        weighted_sum = sum(cycle[metric] * cycle[weight_key] for cycle in scored_cycles)
        merged[metric] = divide_or_none(weighted_sum, sum(cycle[weight_key] for cycle in scored_cycles))
    return merged
