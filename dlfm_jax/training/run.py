"""The control flow of one run: pretraining, epochs, cycles, rollback, validation and the summary."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from math import inf
from typing import Any

import jax
import numpy as np

from dlfm_jax import core, search
from dlfm_jax.config import TrainConfig, require_resolved
from dlfm_jax.data import EncodedDataset, PreparedData, Spool, count_records, prediction_log
from dlfm_jax.inference.inspection import describe_size
from dlfm_jax.inference.prediction import compute_mean_loss, evaluate_chunks
from dlfm_jax.inference.predictor import Predictor
from dlfm_jax.storage import Run, TrainedModel
from dlfm_jax.storage.run_directory import RunDirectory
from dlfm_jax.training.checkpoints import Checkpointer, LoopState
from dlfm_jax.training.context import EpochContext
from dlfm_jax.training.devices import MeshAssignment
from dlfm_jax.training.events import Callback, CycleEnded, Started, Validated, Warned, ignore_event
from dlfm_jax.training.eviction import evict_expired_values
from dlfm_jax.training.initial_state import needs_pca
from dlfm_jax.training.initialization import create_initial_model, prune_to_budget, resolve_pca_lengths
from dlfm_jax.training.memory import plan_memory
from dlfm_jax.training.population import PopulationTask, create_population_members
from dlfm_jax.training.progressive import ProgressiveMetrics
from dlfm_jax.training.rollback import RollbackState
from dlfm_jax.training.tasks import SearchState, SingleModelTask, Task, TaskFactory, TaskResult

_MAX_PLAUSIBLE_ENTROPY = 1.25
"""A higher progressive normalized entropy causes a warning."""


def create_task(search_state: SearchState, context: EpochContext, cycle: slice, start_row: int) -> Task:
    """Create the next task of a run. This is the default `TaskFactory`.

    Args:
        search_state: The result of the previous task.
        context: The current epoch.
        cycle: The rows of the current cycle.
        start_row: The first untrained row of `cycle`.

    Returns:
        A `PopulationTask` in the first epoch of the population strategy, and otherwise a `SingleModelTask`.
    """
    if context.epoch == 1 and context.config.search.is_population:
        return PopulationTask(create_population_members(search_state, context, cycle), search_state, context, cycle)
    return SingleModelTask(search_state.model, context, cycle, start_row)


class TrainingRun:
    """A run in progress. It does everything but train its tasks, which `loop.train_runs` does between `advance` calls.

    Only this object holds the loop state, so a model is freed as soon as the state no longer refers to it.

    Args:
        prepared: The resolved config and the encoded rows.
        state: The loop state of a new run, or of a checkpoint.
        metrics: The progressive metrics that belong to `state`.
        assignment: The backend and the devices.
        callback: Receives the events.
        directory: Receives the checkpoints and the model file. With None, nothing is written.
        checkpoint_rows: The number of rows between checkpoints, or None to save by time.
        task_factory: Creates each task, and thereby selects the members that train.

    Attributes:
        prepared: As above.
        state: The loop state after the latest applied task.
        assignment: As above.
        checkpointer: Saves `state` between tasks.
    """

    def __init__(
        self,
        prepared: PreparedData,
        state: LoopState,
        metrics: ProgressiveMetrics,
        assignment: MeshAssignment,
        callback: Callback,
        directory: RunDirectory | None = None,
        checkpoint_rows: int | None = None,
        task_factory: TaskFactory | None = None,
    ) -> None:
        self.prepared = prepared
        self.state = state
        self.assignment = assignment
        self.checkpointer = Checkpointer(directory, checkpoint_rows, callback, self.trained_row_count)
        self._metrics = metrics
        self._callback = callback
        self._directory = directory
        self._task_factory = task_factory or create_task
        self._task: Task | None = None
        self._tasks = self._generate_tasks()

    @property
    def trained_row_count(self) -> int:
        """The number of rows trained so far, summed over epochs."""
        return max(self.state.epoch - 1, 0) * len(self.prepared.datasets["train"]) + self.state.row_count

    @property
    def task(self) -> Task:
        """The task that must be trained before the next call of `advance`."""
        assert self._task is not None, "the run has no task before advance() is called, or after it has ended"
        return self._task

    def advance(self) -> Run | None:
        """Apply the result of the trained `task`, if there is one, and continue until the next task or the end.

        Returns:
            The result of the run if it has ended. Otherwise None, and `task` is the next task.

        Raises:
            DlfmError: If the model does not fit in memory, or still diverges after the last rollback.
        """
        self._task = None
        try:
            self._task = next(self._tasks)
        except StopIteration as stop:
            return stop.value
        return None

    def close(self) -> None:
        """Abandon the run, and stop its background thread."""
        self._task = None
        self._tasks.close()

    def _generate_tasks(self) -> Generator[Task, None, Run]:
        """Yield every remaining task of the run, and return its result."""
        for warning in self._metrics.warnings:
            self._callback(Warned(warning))
        if self.state.config_after_pretraining is not None:
            yield from self._generate_pretraining_tasks()
        dataset = self.prepared.datasets["train"]
        context = self._create_context(dataset, self._callback)
        self._callback(
            Started(
                config=context.config,
                fields=dataset.fields,
                rows=len(dataset),
                estimated_bytes=context.plan.estimated_bytes,
                inherited=self.state.inheritance_record,
                done=self.trained_row_count,
                backend=self.assignment.backend,
            )
        )
        yield from self._generate_epoch_tasks(context, self.prepared.datasets.get("valid"))
        return self._build_result(context)

    def _generate_pretraining_tasks(self) -> Generator[Task]:
        """Train the preliminary model, freeze its predictions, and replace it by the run's own untrained model.

        It trains on the prefix that selection read and, for FmFM's PCA, on at least the first half of the rows.
        """
        config = require_resolved(self.state.config_after_pretraining)
        dataset = self.prepared.datasets["train"]
        record = self.state.selection_record
        row_count = max((record or {}).get("rows", 0), (len(dataset) + 1) // 2 if needs_pca(config) else 0)
        prefix = replace(dataset, row_count=row_count)
        yield from self._generate_epoch_tasks(self._create_context(prefix, ignore_event), None)
        if needs_pca(config):
            config = resolve_pca_lengths(config, self.state.model, prefix)
        self.prepared = replace(self.prepared, config=config)
        self._metrics.frozen_row_count = row_count
        model = create_initial_model(self.prepared, self.assignment, self.state.model.explicit_keys)
        self.state = LoopState(SearchState(model), selection_record=record)

    def _generate_epoch_tasks(self, context: EpochContext, validation_set: EncodedDataset | None) -> Generator[Task]:
        """Yield the tasks of the remaining epochs of `context`. A checkpoint is possible after each task and epoch."""
        with closing(context):
            while not self._is_training_complete(context.config.train):
                if self.state.rollback is None:
                    self._begin_epoch(context)
                if context.epoch != self.state.epoch:
                    context = replace(context, epoch=self.state.epoch)
                if self.state.cycle_count < len(context.cycles):
                    cycle = context.cycles[self.state.cycle_count]
                    task = self._task_factory(self.state.search_state, context, cycle, self.state.row_count)
                    yield task
                    self._apply_result(task.compute_result(), task.row_range.stop, context)
                    del task  # It refers to the previous models.
                else:
                    self._end_epoch(context, validation_set)
                self.checkpointer.save_if_due(self.state, self._metrics, self.trained_row_count)

    def _create_context(self, dataset: EncodedDataset, callback: Callback) -> EpochContext:
        """Return the context for training the incumbent on `dataset`. A warm start has no budget ramp."""
        config = self.state.model.config
        layout = self.state.model.state.layout
        ramp_rows = 0 if self.state.inheritance_record else require_resolved(config.search.ramp_rows)
        plan = plan_memory(config, layout, dataset, assignment=self.assignment)
        return EpochContext.for_first_epoch(config, dataset, layout.structure, plan, self._metrics, callback, ramp_rows)

    def _is_training_complete(self, train_config: TrainConfig) -> bool:
        """Return whether the last epoch has ended, or `train_config.patience` epochs have not improved validation."""
        state = self.state
        should_stop_early = state.epoch - state.best_epoch >= train_config.patience
        epoch_limit = (state.selection_record or {}).get("epoch_limit", {}).get("epochs", inf)
        max_epochs = min(require_resolved(train_config.epochs), epoch_limit)
        return state.rollback is None and (should_stop_early or state.epoch >= max_epochs)

    def _begin_epoch(self, context: EpochContext) -> None:
        """Reset the counters and take the first snapshot. Training consumes the incumbent, so the best is copied."""
        state = self.state
        model = state.model.copy() if state.model is state.best_model else state.model
        evidence = jax.tree.map(np.array, model.state.evidence) if state.epoch else None
        self.state = replace(
            state,
            search_state=SearchState(model),
            epoch=state.epoch + 1,
            row_count=0,
            cycle_count=0,
            rollback=RollbackState.from_model(
                model, context, is_preliminary=state.config_after_pretraining is not None
            ),
            first_epoch_evidence=evidence,
        )

    def _end_epoch(self, context: EpochContext, validation_set: EncodedDataset | None) -> None:
        """Restore the first epoch's evidence, and evaluate the incumbent on `validation_set` if there is one."""
        model = self.state.model
        if self.state.first_epoch_evidence is not None:
            model = model.with_state(model.state.replace(evidence=self.state.first_epoch_evidence))
        self.state = replace(self.state, search_state=SearchState(model), rollback=None, first_epoch_evidence=None)
        if validation_set is None:
            return
        logloss = compute_mean_loss(model, validation_set)
        self.state = replace(self.state, validation_losses=(*self.state.validation_losses, logloss))
        context.callback(Validated(self.state.epoch, logloss))
        if self.state.best_epoch == self.state.epoch:
            self.state = replace(self.state, best_model=model)

    def _apply_result(self, result: TaskResult | None, stop_row: int, context: EpochContext) -> None:
        """Update the loop state with the `result` of a task that ended at `stop_row`, or roll back if it diverged."""
        state = self.state
        cycle = context.cycles[state.cycle_count]
        if result is not None and stop_row < cycle.stop:
            self.state = replace(state, search_state=result.search_state, row_count=stop_row)
            return
        rollback = require_resolved(state.rollback)
        cycle_count = state.cycle_count + 1
        is_accepted = False
        if result is not None:
            is_accepted, rollback = rollback.check_model(result.search_state.model, context, cycle_count)
        if result is None or not is_accepted:
            self._restore_snapshot(rollback.record_failure(context, cycle_count), context)
            return
        model, rollback = rollback.restore_learning_rate(result.search_state.model, cycle_count)
        record = {
            "epoch": context.epoch,
            "cycle": cycle_count,
            "rows": cycle.stop,
            **self._metrics.summarize_cycle(context.epoch, cycle),
            **(result.record or {}),
            **_describe_allocation(model, result.moves),
        }
        context.callback(CycleEnded(record))
        self.state = replace(
            state,
            search_state=result.search_state._replace(model=model),
            row_count=cycle.stop,
            cycle_count=cycle_count,
            rollback=rollback,
            history=(*state.history, record),
        )

    def _restore_snapshot(self, rollback: RollbackState, context: EpochContext) -> None:
        """Continue from a copy of `rollback.snapshot`, and discard the history of the cycles after it."""
        state = self.state
        discarded_cycle_count = state.cycle_count - rollback.snapshot_cycle_count
        self.state = replace(
            state,
            search_state=SearchState(rollback.snapshot.copy()),
            row_count=context.cycles[rollback.snapshot_cycle_count].start,
            cycle_count=rollback.snapshot_cycle_count,
            rollback=rollback,
            history=state.history[: len(state.history) - discarded_cycle_count],
        )

    def _build_result(self, context: EpochContext) -> Run:
        """Select the final model, and evaluate it while another thread writes its file."""
        model, evicted_counts = self._select_final_model(context.dataset)
        # Gathering is a collective operation. Afterwards each process can use the model without the others.
        local_model = model.with_state(core.to_host(model.state)) if jax.process_count() > 1 else model
        train_split = self.prepared.splits["train"]
        with ThreadPoolExecutor(1) as pool:
            staging = None if self._directory is None else pool.submit(self._directory.stage_model, local_model)
            summary = self._build_summary(context, model, evicted_counts)
            first_position = train_split.span.start if train_split.span else 0
            predictions = self._metrics.sort_into_file_order(train_split.shuffle, first_position)
        if staging is not None:
            staging.result()
        # Under "xla", the pure functions accept a state of any array type, and do not modify NumPy arrays.
        return Run(replace(local_model, backend="xla"), summary, list(self.state.history), predictions)

    def _select_final_model(self, dataset: EncodedDataset) -> tuple[TrainedModel, dict[str, int] | None]:
        """Return the model to save and, with `data.forget_after`, the number of values evicted from each field."""
        self.state = replace(self.state, search_state=SearchState(self.state.best_model or self.state.model))
        model = self.state.model
        if not self.state.epoch:  # With train.epochs=0, no task has predicted the rows or enforced the budget.
            self._metrics.predictions = Spool.from_tables(Predictor(model).generate_log_tables(dataset))
            model = prune_to_budget(model)
        if not model.config.data.forget_after:
            return model, None
        reduced_model = evict_expired_values(model, dataset)
        field_pairs = zip(model.fields, reduced_model.fields, strict=True)
        return reduced_model, {after.name: before.size - after.size for before, after in field_pairs}

    def _build_summary(
        self, context: EpochContext, model: TrainedModel, evicted_counts: dict[str, int] | None
    ) -> dict[str, Any]:
        """Evaluate `model` on the held-out splits, and return the content of `summary.json`."""
        summary: dict[str, Any] = {"progressive": prediction_log.summarize_predictions(self._metrics.predictions)}
        prediction_logs = {"progressive": self._metrics.predictions}
        for split_name in self.prepared.splits:
            if split_name != "train":
                dataset = self.prepared.encode_held_out(split_name, model.fields)
                summary[split_name], prediction_logs[split_name] = evaluate_chunks(model, dataset)
        is_preliminary = self._metrics.frozen_row_count >= len(context.dataset) > 1
        if warning := _diagnose_entropy(summary["progressive"]["normalized_entropy"], is_preliminary=is_preliminary):
            context.emit_warning(Warned(warning))
        summary["records"] = count_records(self.prepared.splits)
        summary["epochs"] = self.state.epoch
        summary["best_epoch"] = self.state.best_epoch
        summary["valid_logloss_by_epoch"] = list(self.state.validation_losses)
        summary |= describe_size(model.config, model.state.layout.used, model.state.layout.lengths())
        if self.state.inheritance_record is not None:
            summary["inherited"] = self.state.inheritance_record
        if self.state.selection_record is not None:
            summary["selection"] = self.state.selection_record
        if evicted_counts is not None:
            summary["forgotten"] = evicted_counts
        summary["tuned"] = dict(model.tuned_settings)
        summary["estimated_bytes"] = context.plan.estimated_bytes
        summary["warnings"] = self._metrics.warnings
        summary["reliability"] = {
            name: prediction_log.compute_reliability(predictions) for name, predictions in prediction_logs.items()
        }
        return summary


def _describe_allocation(model: TrainedModel, moves: Sequence[search.Move]) -> dict[str, Any]:
    """Return the history keys for a cycle's `moves`, and for the size and tuned settings of `model` after them."""
    layout = model.state.layout
    block_names = model.block_names
    return {
        "entries": layout.count_entries(),
        "parameters": layout.count_parameters(),
        "moves": [
            {
                "action": move.action,
                "fields": block_names[move.block],
                "reason": move.reason,
                "benefit": move.benefit,
                "z": move.z,
            }
            for move in moves
        ],
        "lengths": layout.lengths().tolist(),
        "tuned": dict(model.tuned_settings),
    }


def _diagnose_entropy(normalized_entropy: float | None, *, is_preliminary: bool) -> str | None:
    """Return a warning if the progressive `normalized_entropy` is undefined, or high and the saved model's own."""
    if normalized_entropy is None:
        return "Every training row has the same label."
    if normalized_entropy > _MAX_PLAUSIBLE_ENTROPY and not is_preliminary:
        return (
            f"The progressive LogLoss is {normalized_entropy:.1f} times that of predicting the click rate. "
            "Either there are too few clicks to learn from, or optimizer.learning_rate is too high."
        )
    return None
