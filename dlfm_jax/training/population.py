"""A cycle of the population strategy (DLFM paper, V-A and V-D): many members train, and the best one continues."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pyarrow as pa

from dlfm_jax import core, search
from dlfm_jax.config import require_resolved
from dlfm_jax.data import Spool, prediction_log
from dlfm_jax.data.dataset import split_row_range
from dlfm_jax.search import tuning
from dlfm_jax.storage import TrainedModel
from dlfm_jax.training.context import EpochContext, Stack
from dlfm_jax.training.events import Diverged
from dlfm_jax.training.executor import Member, Workload
from dlfm_jax.training.rollback import has_diverged
from dlfm_jax.training.tasks import INCUMBENT_NAME, SearchState, TaskResult

_MAX_CACHED_ROWS = 1 << 17
"""The stacks of a cycle with at most this many rows are prepared once for all groups of members."""


class PopulationMember(NamedTuple):
    """A candidate for the next incumbent.

    Attributes:
        name: The member's name in the history.
        create_model: Returns the model, whose state training may consume.
        moves: The moves by which a structural variant differs from the incumbent.
        setting_variant: The optimizer setting by which a tuning variant differs from the incumbent.
    """

    name: str
    create_model: Callable[[], TrainedModel]
    moves: Sequence[search.Move] = ()
    setting_variant: tuning.SettingVariant | None = None


def create_population_members(search_state: SearchState, context: EpochContext, cycle: slice) -> list[PopulationMember]:
    """List the members of one cycle, without creating their models.

    Args:
        search_state: The result of the previous cycle. Training the members consumes its past winners' states.
        context: The current epoch.
        cycle: The rows of the cycle.

    Returns:
        The incumbent, the past winners from the latest to the oldest, the structural variants and the tuning variants.
    """
    incumbent = search_state.model
    search_config = context.config.search
    members = [PopulationMember(INCUMBENT_NAME, partial(_copy_with_moves, incumbent, ()))]
    for name, past_winner in search_state.past_winners:
        members.append(PopulationMember(name, partial(past_winner.with_state, past_winner.state)))
    if search_config.moves_entries:
        layout, evidence = jax.device_get((incumbent.state.layout, incumbent.state.evidence))
        budget = context.compute_budget(incumbent, cycle.start)
        variants = search.propose_structural_variants(layout, evidence, budget, require_resolved(search_config.moves))
        for name, moves in variants.items():
            members.append(PopulationMember(name, partial(_copy_with_moves, incumbent, moves), moves))
    bounds = {key: require_resolved(limits) for key, limits in require_resolved(search_config.tune).items()}
    settings = incumbent.optimizer_config.model_dump()
    for variant in tuning.propose_setting_variants(settings, bounds, dict(search_state.step_sizes)):
        create_model = partial(_copy_with_moves, incumbent.with_setting(variant.key, variant.value), ())
        members.append(PopulationMember(f"{variant.key}={variant.value:g}", create_model, setting_variant=variant))
    return members


class PopulationTask:
    """The `Task` that trains `members` on a whole cycle, and selects the one with the best progressive metric.

    A member that diverges is dropped, and a tie goes to the earlier member. The run's progressive predictions are
    those of the first member that does not diverge, normally the incumbent. That order is fixed before the cycle, so
    the predictions do not depend on the labels through the selection.

    Only the incumbent, the past winners and the best member so far stay in memory after they are scored.

    Args:
        members: The candidates, as `create_population_members` lists them.
        search_state: The result of the previous cycle.
        context: The current epoch.
        cycle: The rows of the cycle.
    """

    def __init__(
        self, members: Sequence[PopulationMember], search_state: SearchState, context: EpochContext, cycle: slice
    ) -> None:
        self.row_range = cycle
        self._members = members
        self._context = context
        self._step_sizes = dict(search_state.step_sizes)
        self._winner_names = {INCUMBENT_NAME, *dict(search_state.past_winners)}
        self._predictions: dict[int, Spool] = {}
        self._scores: dict[str, float] = {}
        self._retained_models: dict[str, TrainedModel] = {}

    def compute_signature(self) -> Hashable:
        """Return a unique value. A population uses the whole machine, so it is never merged with another task."""
        return self

    def create_workload(self) -> Workload:
        """Return all members. The log is read once, however many groups they form."""
        context = self._context
        row_ranges = split_row_range(self.row_range, context.rows_per_stack)
        cycle_rows = Spool.from_tables(context.dataset.read_rows(row_range).table for row_range in row_ranges)

        def iterate_stacks() -> Iterator[Stack]:
            return (context.build_stack(context.dataset.wrap_table(table)) for table in cycle_rows.read_tables())

        load_stacks = list(iterate_stacks()).copy if len(cycle_rows) <= _MAX_CACHED_ROWS else iterate_stacks
        self._predictions = {index: Spool() for index in range(len(self._members))}
        members = [
            Member(member.name, member.create_model, partial(self._store_predictions, index))
            for index, member in enumerate(self._members)
        ]
        return Workload(members, self.row_range, load_stacks, context.plan)

    def add_trained_member(self, member_index: int, model: TrainedModel | None) -> None:
        """Score `model`, and free the models that can no longer be needed. See `Task.add_trained_member`."""
        predictions = self._predictions.pop(member_index)
        if model is None or has_diverged(model):
            return
        if not self._scores:
            self._report_predictions(predictions, model)
        member_name = self._members[member_index].name
        self._scores[member_name] = self._compute_score(predictions)
        self._retained_models[member_name] = model
        retained_names = {*self._winner_names, self._find_best_name()}
        self._retained_models = {
            name: self._offload_model(retained_model)
            for name, retained_model in self._retained_models.items()
            if name in retained_names
        }

    def compute_result(self) -> TaskResult | None:
        """Return the best member as the incumbent, with the past winners. None if every member diverged."""
        if not self._scores:
            return None
        best_name = self._find_best_name()
        if INCUMBENT_NAME not in self._scores:
            remedy = f"It was dropped, and the member '{best_name}' carries on."
            self._context.emit_warning(Diverged(self._context.epoch, self.row_range, remedy))
        winner = next(member for member in self._members if member.name == best_name)
        model, pruning_moves = self._end_cycle(self._retained_models.pop(best_name))
        search_state = SearchState(model, self._collect_past_winners(), self._adapt_step_sizes(winner))
        metric_by_member = {
            member.name: abs(self._scores[member.name]) if member.name in self._scores else None
            for member in self._members
        }
        record = {"winner": best_name, "members": metric_by_member}
        return TaskResult(search_state, [*winner.moves, *pruning_moves], record)

    def _store_predictions(self, member_index: int, table: pa.Table) -> None:
        """Append `table` to the predictions of member `member_index`."""
        self._predictions[member_index].append(table)

    def _report_predictions(self, predictions: Spool, model: TrainedModel) -> None:
        """Report the `predictions` of `model` as the run's progressive predictions, one stack at a time."""
        entry_count = model.entry_count
        parameter_count = model.parameter_count
        row_ranges = split_row_range(self.row_range, self._context.rows_per_stack)
        for row_range, table in zip(row_ranges, predictions.read_tables(), strict=True):
            self._context.report_predictions(row_range.start, table, entry_count, parameter_count)

    def _compute_score(self, predictions: Spool) -> float:
        """Return the sAUC or negated LogLoss of `predictions`, so that higher is better. 0 where it is undefined."""
        if self._context.config.search.metric == "sauc":
            return prediction_log.compute_stratified_auc(predictions) or 0.0
        return -(prediction_log.compute_totals(predictions.read_tables()).compute_logloss() or 0.0)

    def _find_best_name(self) -> str:
        """Return the name of the first member with the highest score so far."""
        return max(self._scores, key=self._scores.__getitem__)

    def _end_cycle(self, model: TrainedModel) -> tuple[TrainedModel, list[search.Move]]:
        """Prune `model` to the budget by its own evidence, end its cycle, and return it with the pruning moves."""
        layout, evidence = jax.device_get((model.state.layout, model.state.evidence))
        moves = search.prune_entries(layout, evidence, self._context.compute_budget(model, self.row_range.stop))
        return self._context.end_cycle(model, self.row_range, moves), moves

    def _offload_model(self, model: TrainedModel) -> TrainedModel:
        """Move the state of `model` to host memory, if the plan requires that."""
        return model.with_state(core.to_host(model.state)) if self._context.plan.offloads_past_winners else model

    def _collect_past_winners(self) -> tuple[tuple[str, TrainedModel], ...]:
        """End the cycle of the latest `search.past_winners` retained models, and return them. The rest are freed."""
        max_count = require_resolved(self._context.config.search.past_winners)
        cycle_index = self._context.cycles.index(self.row_range)
        past_winners = []
        for name, model in list(self._retained_models.items())[:max_count]:
            pruned_model, _ = self._end_cycle(model)
            past_name = f"winner {cycle_index}" if name == INCUMBENT_NAME else name
            past_winners.append((past_name, self._offload_model(pruned_model)))
            del pruned_model  # If it was offloaded, free the device copy before the next model is pruned.
        self._retained_models = {}
        return tuple(past_winners)

    def _adapt_step_sizes(self, winner: PopulationMember) -> tuple[tuple[str, tuning.StepSize], ...]:
        """Return the next step sizes, from `winner` and each tuning variant's gain over the incumbent."""
        baseline = self._scores.get(INCUMBENT_NAME, -np.inf)
        gains = {
            member.setting_variant: self._scores[member.name] - baseline if member.name in self._scores else -np.inf
            for member in self._members
            if member.setting_variant
        }
        return tuple(tuning.adapt_step_sizes(self._step_sizes, gains, winner.setting_variant).items())


def _copy_with_moves(model: TrainedModel, moves: Sequence[search.Move]) -> TrainedModel:
    """Return a copy of `model` with `moves` applied."""
    return model.with_state(search.apply_moves(model.algorithm, model.hyperparameters, model.copy().state, moves))
