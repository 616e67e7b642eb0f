"""The fixed inputs of an epoch: its cycles, its rows as stacks of batches, and the budget at each row."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from math import ceil
from typing import NamedTuple, Self

import jax
import numpy as np
import pyarrow as pa

from dlfm_jax import core, search
from dlfm_jax.config import Config, parse_duration, require_resolved
from dlfm_jax.core.backends import BACKENDS
from dlfm_jax.data import EncodedChunk, EncodedDataset
from dlfm_jax.data.batching import stack_batches
from dlfm_jax.data.dataset import split_row_range
from dlfm_jax.errors import DlfmError
from dlfm_jax.kernels.schedule import Schedule, build_schedule
from dlfm_jax.kernels.tiles import arrange_tiles
from dlfm_jax.layout import Structure
from dlfm_jax.storage import TrainedModel, builders
from dlfm_jax.training.events import Callback, Diverged, Progress, Warned
from dlfm_jax.training.memory import ExecutionPlan
from dlfm_jax.training.progressive import ProgressiveMetrics
from dlfm_jax.training.warmup import WarmupStage, plan_warmup

_ROWS_PER_STACK = 1 << 14
_LARGE_STACK_FACTOR = 4
"""Stacks are this many times as large where the fixed cost of a call matters: on an accelerator, for large batches
under XLA, and for models of at most `_SMALL_MODEL_ENTRIES` entries on the kernel."""
_SMALL_MODEL_ENTRIES = 64
_MAX_STACKS_PER_TASK = 8
_READ_AHEAD_DEPTH = 2
_MAX_LATE_FRACTION = 0.1
"""The largest fraction of rows whose time may be more than one cycle before an earlier row's."""


class Stack(NamedTuple):
    """Consecutive rows in the form that a backend trains on.

    Attributes:
        rows: The encoded rows.
        batches: The same rows as stacked batches for `core.steps`, or as one schedule for the CPU kernel.
    """

    rows: EncodedChunk
    batches: list[core.Batch] | list[Schedule]


class _ReadAhead:
    """Reads row ranges of `dataset` on one background thread, with a separate cursor."""

    def __init__(self, dataset: EncodedDataset) -> None:
        self._dataset = replace(dataset)
        self._pool = ThreadPoolExecutor(1)
        self._pending: dict[slice, Future[Stack]] = {}

    def fetch_stack(
        self, row_range: slice, upcoming_ranges: Iterable[slice], build_stack: Callable[[EncodedChunk, int], Stack]
    ) -> Stack:
        """Return `build_stack` of the rows in `row_range`, and start on the first of `upcoming_ranges`."""

        def read_stack(stack_range: slice) -> Stack:
            return build_stack(self._dataset.read_rows(stack_range), stack_range.start)

        self._pending = {
            stack_range: self._pending.get(stack_range) or self._pool.submit(read_stack, stack_range)
            for stack_range in (row_range, *islice(upcoming_ranges, _READ_AHEAD_DEPTH))
        }
        return self._pending.pop(row_range).result()

    def close(self) -> None:
        """Discard the pending stacks, and stop the thread."""
        self._pending = {}
        self._pool.shutdown(cancel_futures=True)


@dataclass(frozen=True, eq=False)
class EpochContext:
    """Everything about one pass over the training rows that does not change during the pass.

    Attributes:
        config: The resolved config.
        dataset: The training rows.
        structure: The fields and blocks of the model.
        plan: The devices, the backend and the grouping of a population's members.
        metrics: Accumulates the progressive predictions and the warnings.
        callback: Receives the events.
        ramp_rows: The number of rows over which the budget shrinks or grows to its final value.
        cycles: The rows of each cycle.
        cycle_end_times: The latest time in each cycle, keyed by `cycle.stop`, if `optimizer.half_life` is a duration.
        epoch: The epoch, counted from 1. Only the first one searches, because in later epochs the model has already
            trained on the rows that would provide the evidence.
    """

    config: Config
    dataset: EncodedDataset
    structure: Structure
    plan: ExecutionPlan
    metrics: ProgressiveMetrics
    callback: Callback
    ramp_rows: int
    cycles: list[slice]
    cycle_end_times: dict[int, float]
    _read_ahead: _ReadAhead
    epoch: int = 1

    @classmethod
    def for_first_epoch(
        cls,
        config: Config,
        dataset: EncodedDataset,
        structure: Structure,
        plan: ExecutionPlan,
        metrics: ProgressiveMetrics,
        callback: Callback,
        ramp_rows: int,
    ) -> Self:
        """Create the context of epoch 1. The arguments are the attributes of the same names.

        Returns:
            A context that the caller must `close`. Contexts derived with `dataclasses.replace` share its thread.

        Raises:
            DlfmError: If `search.cycle` is a duration and the rows are not in time order.
        """
        cycles = split_into_cycles(config, dataset)
        timed_cycles = cycles if isinstance(config.optimizer.half_life, str) else []
        end_times = dict(
            zip((cycle.stop for cycle in timed_cycles), dataset.compute_end_times(timed_cycles), strict=True)
        )
        return cls(
            config, dataset, structure, plan, metrics, callback, ramp_rows, cycles, end_times, _ReadAhead(dataset)
        )

    @property
    def rows_per_stack(self) -> int:
        """The maximum number of rows in a stack."""
        return self._batches_per_stack * require_resolved(self.config.train.batch_size)

    @property
    def rows_per_task(self) -> int:
        """The maximum number of rows in a single model's task. Checkpoints are possible only between tasks.

        Within a task, the host works ahead of the backend.
        """
        stacks_per_checkpoint = (self.config.train.checkpoint_rows or len(self.dataset)) // self.rows_per_stack
        return self.rows_per_stack * min(max(stacks_per_checkpoint, 1), _MAX_STACKS_PER_TASK)

    @cached_property
    def _batches_per_stack(self) -> int:
        """One number for the whole epoch, so that the step compiles once. Uneven cycles take several small stacks."""
        batch_size = require_resolved(self.config.train.batch_size)
        cycle_lengths = [cycle.stop - cycle.start for cycle in self.cycles]
        cycle_length = self.config.search.cycle
        if self.plan.assignment.backend == "numba":
            cycle_length = max(cycle_lengths)  # The kernel takes any number of rows, so nothing is padded.
            has_low_overhead = sum(self.structure.lengths) > _SMALL_MODEL_ENTRIES
        else:
            has_low_overhead = jax.default_backend() == "cpu" and batch_size <= 1024
        max_rows = _ROWS_PER_STACK * (1 if has_low_overhead else _LARGE_STACK_FACTOR)
        if isinstance(cycle_length, int) and cycle_length <= len(self.dataset):
            stacks_per_cycle = ceil(cycle_length / max_rows)
            return ceil(cycle_length / stacks_per_cycle / batch_size)
        max_batches = int(min(np.median(cycle_lengths) / 2, max_rows) / batch_size)
        return 1 << max(max_batches.bit_length() - 1, 0)

    @cached_property
    def _warmup_stages(self) -> list[WarmupStage]:
        """The stages of `train.warmup_rows`."""
        return plan_warmup(self.config.train, self.cycles)

    def build_stack(self, rows: EncodedChunk, start_row: int | None = None) -> Stack:
        """Convert encoded rows to the input of the plan's backend.

        Args:
            rows: At most `rows_per_stack` rows.
            start_row: The index of the first of them in the epoch. None means that the warm-up has ended.

        Returns:
            The rows with their batches.
        """
        batch_size = require_resolved(self.config.train.batch_size)
        if start_row is not None:
            batch_size = next((size for stop_row, size in self._warmup_stages if start_row < stop_row), batch_size)
        if self.plan.assignment.backend == "numba":
            tiles = arrange_tiles(rows.get_token_rows(), self.structure, batch_size)
            return Stack(rows, [build_schedule(tiles, rows.labels, rows.weights)])
        batches = stack_batches(rows, ceil(self.rows_per_stack / batch_size), batch_size, self.dataset.max_token_counts)
        return Stack(rows, list(batches))

    def iterate_stacks(self, row_range: slice) -> Iterator[Stack]:
        """Read training rows as stacks, while a background thread prepares the stacks that follow.

        Args:
            row_range: Any number of consecutive rows of one cycle.

        Yields:
            Stacks of at most `rows_per_stack` rows, in order.
        """
        for stack_range in self._split_into_stacks(row_range):
            upcoming_ranges = self._iterate_stack_ranges(stack_range.stop)
            yield self._read_ahead.fetch_stack(stack_range, upcoming_ranges, self.build_stack)

    def _iterate_stack_ranges(self, start_row: int) -> Iterator[slice]:
        """Yield the rows of each stack from `start_row` to the end of the epoch."""
        first_index = bisect_right(self.cycles, start_row, key=lambda cycle: cycle.stop)
        for cycle_index in range(first_index, len(self.cycles)):
            cycle = self.cycles[cycle_index]
            yield from self._split_into_stacks(slice(max(start_row, cycle.start), cycle.stop))

    def _split_into_stacks(self, row_range: slice) -> Iterator[slice]:
        """Yield the rows of each stack of `row_range`. No stack crosses the end of a warm-up stage."""
        boundaries = [stop_row for stop_row, _ in self._warmup_stages if row_range.start < stop_row < row_range.stop]
        for start, stop in pairwise([row_range.start, *boundaries, row_range.stop]):
            yield from split_row_range(slice(start, stop), self.rows_per_stack)

    def close(self) -> None:
        """Stop the thread that prepares stacks."""
        self._read_ahead.close()

    def report_predictions(self, start_row: int, table: pa.Table, entry_count: int, parameter_count: int) -> None:
        """Add progressive predictions to `metrics`, and emit `Progress`.

        Args:
            start_row: The index of the first predicted row.
            table: The predictions, with the columns of a prediction log.
            entry_count: The number of live entries of the model that made them.
            parameter_count: Its number of parameters.
        """
        logloss = self.metrics.add_predictions(self.epoch, start_row, table).compute_logloss()
        self.callback(Progress(self.epoch, start_row + len(table), logloss, entry_count, parameter_count))

    def emit_warning(self, event: Diverged | Warned) -> None:
        """Pass a warning to the callback, and record its text for the summary.

        Args:
            event: The warning.
        """
        self.metrics.warnings.append(str(event))
        self.callback(event)

    def compute_budget(self, model: TrainedModel, row_count: int) -> search.Budget:
        """Compute the size limits at a point of the budget ramp, which ends with the first epoch at the latest.

        Args:
            model: The model to limit.
            row_count: The number of rows trained so far.

        Returns:
            The maximum numbers of entries and parameters.
        """
        ramp_rows = min(self.ramp_rows, len(self.dataset))
        return builders.build_budget(self.config, model.state.layout.used, row_count, ramp_rows)

    def end_cycle(self, model: TrainedModel, cycle: slice, moves: list[search.Move]) -> TrainedModel:
        """Apply moves, and decay the evidence by `search.decay` and the accumulators by `optimizer.half_life`.

        Args:
            model: The model that has trained on `cycle`. Its state is consumed.
            cycle: The rows of the cycle.
            moves: The entries to remove and add.

        Returns:
            The model for the next cycle.
        """
        row_count = cycle.stop - cycle.start
        cycle_length = self.config.search.cycle
        decay = self.config.search.decay ** (row_count / cycle_length if isinstance(cycle_length, int) else 1)
        model = model.with_state(search.end_cycle(model.algorithm, model.hyperparameters, model.state, moves, decay))
        half_life = self.config.optimizer.half_life
        if half_life is None:
            return model
        if isinstance(half_life, int):
            half_life_count = row_count / half_life
        else:
            end_time = self.cycle_end_times[cycle.stop]
            previous_time = end_time if model.last_decay_time is None else model.last_decay_time
            half_life_count = max(end_time - previous_time, 0) / parse_duration(half_life)
            model = replace(model, last_decay_time=max(end_time, previous_time))
        factor = np.float32(0.5**half_life_count)
        return model.with_state(BACKENDS[model.backend].decay_accumulators(model.state, factor))


def split_into_cycles(config: Config, dataset: EncodedDataset) -> list[slice]:
    """Split an epoch into the cycles of `search.cycle`, which is a row count or a duration (DLFM paper, V-A).

    Timed cycles end at multiples of the duration since 1970, so cycles of `3h` end at 03:00 UTC, 06:00 and so on. A
    timed cycle with less than one batch of rows is merged with the next. A population's last cycle selects the saved
    model, so it is merged with the previous cycle if it has under half as many rows.

    Args:
        config: The resolved config.
        dataset: The training rows.

    Returns:
        The rows of each cycle.

    Raises:
        DlfmError: If `search.cycle` is a duration and the rows are not in time order.
    """
    cycle_length = require_resolved(config.search.cycle)
    if isinstance(cycle_length, int):
        start_rows = list(range(0, len(dataset), cycle_length))
    else:
        start_rows = _find_timed_cycle_starts(config, dataset, parse_duration(cycle_length))
    is_last_short = len(start_rows) > 1 and 2 * (len(dataset) - start_rows[-1]) < start_rows[-1] - start_rows[-2]
    if is_last_short and config.search.is_population:
        start_rows.pop()
    return [slice(start, stop) for start, stop in pairwise([*start_rows, len(dataset)])]


def _find_timed_cycle_starts(config: Config, dataset: EncodedDataset, cycle_seconds: float) -> list[int]:
    """Return the first row of each cycle of `cycle_seconds`. A row with an earlier time joins the current cycle."""
    start_rows = [0]
    chunk_start = 0
    latest_period = -np.inf
    late_count = 0
    first_late_row = 0
    for chunk in dataset:
        row_periods = chunk.times // cycle_seconds
        latest_periods = np.maximum.accumulate(np.r_[latest_period, row_periods])
        for start_row in (chunk_start + np.flatnonzero(np.diff(latest_periods))).tolist():
            if start_row - start_rows[-1] >= require_resolved(config.train.batch_size):
                start_rows.append(start_row)
        is_late = latest_periods[1:] - row_periods > 1
        if not late_count:
            first_late_row = chunk_start + int(is_late.argmax())
        late_count += int(is_late.sum())
        latest_period = latest_periods[-1]
        chunk_start += len(chunk)
    if late_count > _MAX_LATE_FRACTION * len(dataset):
        raise DlfmError(
            f"search.cycle={config.search.cycle} needs rows in time order, but {late_count / len(dataset):.0%} of them "
            f"have a '{config.data.time}' over a cycle before an earlier row's, first training row "
            f"{first_late_row + 1:,}. Sort the log and set train.shuffle=false, or count cycles in rows."
        )
    return start_rows
