"""The unit of work of the training loop, and its implementation for a single model."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import pyarrow as pa

from dlfm_jax import search
from dlfm_jax.config import REGISTERED_STRATEGIES, require_resolved
from dlfm_jax.search.tuning import StepSize
from dlfm_jax.storage import TrainedModel
from dlfm_jax.training.context import EpochContext
from dlfm_jax.training.executor import Member, Workload

INCUMBENT_NAME = "incumbent"
"""The member name of the model that the previous cycle selected."""

_COMPILATION_COST = 250_000_000
"""Compiling a step takes about as long as training this many slots on one row each."""


class SearchState(NamedTuple):
    """The state that one task passes to the next.

    Attributes:
        model: The incumbent.
        past_winners: A population's earlier incumbents, with their member names, from the latest to the oldest.
        step_sizes: A population's step size for each tuned setting, with the setting's key.
    """

    model: TrainedModel
    past_winners: tuple[tuple[str, TrainedModel], ...] = ()
    step_sizes: tuple[tuple[str, StepSize], ...] = ()


class TaskResult(NamedTuple):
    """The result of a task that did not diverge.

    Attributes:
        search_state: The input of the next task.
        moves: The moves that led to the new incumbent. Empty unless the task ended a cycle.
        record: Additional keys for the cycle's history record.
    """

    search_state: SearchState
    moves: list[search.Move]
    record: dict[str, Any] | None = None


class Task(Protocol):
    """Some members to train on a range of rows, and the rule that selects the next incumbent from them.

    The loop calls `create_workload` once, then `add_trained_member` for each member in order. The run then calls
    `compute_result`.

    Attributes:
        row_range: The training rows, which lie within one cycle.
    """

    row_range: slice

    def compute_signature(self) -> Hashable:
        """Return a value that is equal for tasks whose members can share stacks and a compiled step."""

    def create_workload(self) -> Workload:
        """Return the members and their rows. This does not create the members' models."""

    def add_trained_member(self, member_index: int, model: TrainedModel | None) -> None:
        """Receive one result of the executor.

        Args:
            member_index: The member's index in the workload.
            model: Its trained model, or None if one of its predictions was not finite.
        """

    def compute_result(self) -> TaskResult | None:
        """Return the next search state, or None if every member diverged. This consumes the trained models."""


type TaskFactory = Callable[[SearchState, EpochContext, slice, int], Task]
"""Creates the next task from the search state, the context, the rows of the current cycle and its first untrained
row."""


class SingleModelTask:
    """The `Task` that trains only the incumbent: in every strategy but `population`, and in every later epoch.

    It covers at most `context.rows_per_task` rows, so that the run can write a checkpoint within a long cycle.

    Args:
        model: The incumbent, whose state is consumed.
        context: The current epoch.
        cycle: The rows of the current cycle.
        start_row: The first untrained row of `cycle`.
    """

    def __init__(self, model: TrainedModel, context: EpochContext, cycle: slice, start_row: int) -> None:
        self.row_range = slice(start_row, min(start_row + context.rows_per_task, cycle.stop))
        self._initial_model = model
        self._trained_model: TrainedModel | None = None
        self._context = context
        self._cycle = cycle

    def compute_signature(self) -> Hashable:
        """Return the rows and array shapes. They differ from other runs' after a rollback or a compaction."""
        model = self._initial_model
        context = self._context
        leaves, tree_definition = jax.tree.flatten((model.hyperparameters, model.state))
        rows = context.dataset.read_tables, self.row_range.start, self.row_range.stop
        batching = context.rows_per_stack, context.config.train.batch_size
        return rows, batching, model.algorithm, tree_definition, tuple(map(np.shape, leaves))

    def create_workload(self) -> Workload:
        """Return the incumbent as the only member. Its predictions are reported while it trains."""
        model = self._initial_model
        entry_count = model.entry_count
        parameter_count = model.parameter_count
        next_row = self.row_range.start

        def report_predictions(table: pa.Table) -> None:
            nonlocal next_row
            self._context.report_predictions(next_row, table, entry_count, parameter_count)
            next_row += len(table)

        member = Member(INCUMBENT_NAME, lambda: model, report_predictions)
        return Workload([member], self.row_range, partial(self._context.iterate_stacks, self.row_range))

    def add_trained_member(self, member_index: int, model: TrainedModel | None) -> None:
        """Keep the trained `model`. See `Task.add_trained_member`."""
        self._trained_model = model

    def compute_result(self) -> TaskResult | None:
        """Return the trained model, after the strategy's moves if the cycle has ended. None if it is not finite."""
        model = self._trained_model
        self._trained_model = None
        if model is None:
            return None
        if self.row_range.stop < self._cycle.stop:
            return TaskResult(SearchState(model), [])
        if not np.isfinite(model.state.evidence.square).all():
            return None
        moves = self._select_moves(model) if self._context.epoch == 1 else []
        model = self._context.end_cycle(model, self._cycle, moves)
        max_entries = self._context.compute_budget(model, self._cycle.stop).entries
        if not self._should_compact(model, max_entries):
            return TaskResult(SearchState(model), moves)
        model = model.with_state(search.compact_state(model.algorithm, model.hyperparameters, model.state, max_entries))
        shape = {"slots": len(model.state.layout.role), "width": model.state.layout.width}
        return TaskResult(SearchState(model), moves, {"compacted": shape})

    def _select_moves(self, model: TrainedModel) -> list[search.Move]:
        """Run the strategy that `search.strategy` names on the evidence of `model`."""
        config = self._context.config
        row_count = self._cycle.stop
        budget = self._context.compute_budget(model, row_count)
        layout, evidence = jax.device_get((model.state.layout, model.state.evidence))
        strategy_context = search.StrategyContext(
            limit=require_resolved(config.search.moves),
            significance=config.search.significance,
            progress=row_count / len(self._context.dataset),
            rng=np.random.default_rng([config.train.seed, row_count]),
        )
        strategies = {**search.BUILTIN_STRATEGIES, **REGISTERED_STRATEGIES}
        strategy = strategies[require_resolved(config.search.strategy)]
        return search.run_strategy(strategy, layout, evidence, budget, strategy_context)

    def _should_compact(self, model: TrainedModel, max_entries: int) -> bool:
        """Return whether to shrink the tables of `model` to `max_entries` entries.

        That happens only in the cycle in which the budget ramp ends, and only if training the freed slots on the
        remaining rows would take longer than compiling the step again.
        """
        context = self._context
        layout = model.state.layout
        row_count = len(context.dataset)
        ramp_end = max(min(context.ramp_rows, row_count), 1)
        ends_ramp = context.epoch == 1 and self._cycle.start < ramp_end <= self._cycle.stop
        remaining_rows = row_count - self._cycle.stop
        if require_resolved(context.config.train.epochs) > 1:
            remaining_rows += row_count
        freed_slots = len(layout.role) - len(layout.structure.blocks) - max_entries
        return ends_ramp and layout.searchable and freed_slots * remaining_rows >= _COMPILATION_COST
