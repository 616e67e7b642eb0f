"""The resumable state of a run, its stored form (docs/model-file.md), and when it is saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np

from dlfm_jax.atomic_write import WriteError
from dlfm_jax.config import Config
from dlfm_jax.core import Evidence, to_host
from dlfm_jax.core.backends import BACKENDS
from dlfm_jax.core.metrics import MetricSums
from dlfm_jax.search.tuning import StepSize
from dlfm_jax.storage import TrainedModel, keys
from dlfm_jax.storage.checkpoint import Checkpoint
from dlfm_jax.storage.run_directory import RunDirectory
from dlfm_jax.training.devices import MeshAssignment, all_reduce_max, is_primary_process
from dlfm_jax.training.events import Callback, Checkpointed
from dlfm_jax.training.progressive import ProgressiveMetrics
from dlfm_jax.training.rollback import RollbackState
from dlfm_jax.training.tasks import SearchState

MIN_INTERVAL_SECONDS = 60.0
_INTERVAL_TO_WRITE_TIME_RATIO = 20
"""On a slow disk, the interval grows to this many times the duration of the previous write."""


@dataclass(frozen=True)
class LoopState:
    """The state of a run between two tasks. With its `ProgressiveMetrics`, it is the content of a checkpoint.

    Attributes:
        search_state: The incumbent, and a population's past winners and step sizes.
        inheritance_record: What the model kept of the model in `train.init_from`, after a warm start.
        config_after_pretraining: The config of the run itself, while a preliminary model is the incumbent.
        epoch: The latest epoch that has started, counted from 1.
        row_count: The number of rows trained in that epoch.
        cycle_count: The number of cycles completed in that epoch.
        rollback: The snapshot of the current epoch. None between epochs.
        first_epoch_evidence: The evidence at the end of epoch 1, during a later epoch.
        history: The record of each cycle.
        validation_losses: The validation LogLoss after each epoch.
        best_model: The model after `best_epoch`, if there are validation rows.
        selection_record: The value of `selection` in `summary.json`, if the run selected settings.
    """

    search_state: SearchState
    inheritance_record: dict[str, Any] | None = None
    config_after_pretraining: Config | None = None
    epoch: int = 0
    row_count: int = 0
    cycle_count: int = 0
    rollback: RollbackState | None = None
    first_epoch_evidence: Evidence | None = None
    history: tuple[dict[str, Any], ...] = ()
    validation_losses: tuple[float, ...] = ()
    best_model: TrainedModel | None = None
    selection_record: dict[str, Any] | None = None

    @property
    def model(self) -> TrainedModel:
        """The incumbent."""
        return self.search_state.model

    @property
    def best_epoch(self) -> int:
        """The first epoch with the lowest validation LogLoss, or the latest epoch if there is no validation."""
        return int(np.argmin(self.validation_losses)) + 1 if self.validation_losses else self.epoch


def encode_checkpoint(state: LoopState, metrics: ProgressiveMetrics) -> Checkpoint:
    """Convert the state of a run to a checkpoint. The literal keys and list orders are part of the file format.

    Args:
        state: The loop state.
        metrics: The progressive metrics.

    Returns:
        The models, arrays, JSON values and predictions to save.
    """
    search_state = state.search_state
    models = {"incumbent": search_state.model}
    stored_rollback = None
    if state.rollback is not None:
        models["guard"] = state.rollback.snapshot
        stored_rollback = {
            "cycles": state.rollback.snapshot_cycle_count,
            "failures": state.rollback.failure_count,
            "failed_at": state.rollback.failed_cycle_count,
            "entropy": state.rollback.retry_entropy,
            "second_chance": state.rollback.settings_to_restore,
        }
    if state.best_model is not None:
        models["best"] = state.best_model
    models.update(search_state.past_winners)
    arrays = {}
    if (evidence := state.first_epoch_evidence) is not None:
        arrays = {
            "evidence/benefit": evidence.benefit,
            "evidence/square": evidence.square,
            "evidence/weight": evidence.weight,
            "evidence/age": evidence.age,
        }
    is_first_epoch = state.epoch <= 1
    prediction_count = max(state.row_count, metrics.frozen_row_count) if is_first_epoch else len(metrics.predictions)
    progress = {
        "inherited": state.inheritance_record,
        "epoch": state.epoch,
        "row": state.row_count,
        "cycles": state.cycle_count,
        "history": state.history,
        "losses": state.validation_losses,
        "pilot_of": state.config_after_pretraining and state.config_after_pretraining.dump_stored(),
        "past": [name for name, _ in search_state.past_winners],
        "strides": [[key, [step_size.factor, step_size.direction]] for key, step_size in search_state.step_sizes],
        "guard": stored_rollback,
        keys.PROGRESS_PREDICTION_COUNT: prediction_count,
        "settled": metrics.frozen_row_count,
        "totals": [
            [row_count, [sums.weight, sums.clicks, sums.predicted_clicks, sums.loss]]
            for row_count, sums in metrics.cumulative_sums.items()
            if row_count <= state.row_count
        ],
        "warnings": metrics.warnings,
        "selection": state.selection_record,
    }
    return Checkpoint(models, arrays, progress, metrics.predictions)


def decode_run_config(checkpoint: Checkpoint) -> Config:
    """Read the resolved config of a run.

    Args:
        checkpoint: A checkpoint of the run.

    Returns:
        The run's config, which differs from the incumbent's during FmFM's pretraining.
    """
    stored_config = checkpoint.progress["pilot_of"]
    return Config.model_validate(stored_config) if stored_config else checkpoint.models["incumbent"].config


def decode_checkpoint(checkpoint: Checkpoint, assignment: MeshAssignment) -> tuple[LoopState, ProgressiveMetrics]:
    """Invert `encode_checkpoint`.

    Args:
        checkpoint: A loaded checkpoint. Its models are removed one at a time, to free their host arrays.
        assignment: The backend and devices to move the models to. Under XLA with unsharded tables, past winners stay
            on the host until they train.

    Returns:
        The loop state and the progressive metrics.
    """
    progress = checkpoint.progress
    models = {}
    if assignment.table_mesh is None and assignment.backend == "xla":
        models = {name: checkpoint.models.pop(name) for name in progress["past"]}
    models |= {name: _transfer_model(checkpoint.models.pop(name), assignment) for name in list(checkpoint.models)}
    search_state = SearchState(
        models["incumbent"],
        tuple((name, models[name]) for name in progress["past"]),
        tuple((key, StepSize(factor=factor, direction=direction)) for key, (factor, direction) in progress["strides"]),
    )
    rollback = None
    if stored_rollback := progress["guard"]:
        rollback = RollbackState(
            snapshot=models["guard"],
            snapshot_cycle_count=stored_rollback["cycles"],
            failure_count=stored_rollback["failures"],
            failed_cycle_count=stored_rollback["failed_at"],
            retry_entropy=stored_rollback["entropy"],
            settings_to_restore=stored_rollback["second_chance"],
        )
    evidence = None
    if "evidence/benefit" in checkpoint.arrays:
        evidence = Evidence(
            benefit=checkpoint.arrays["evidence/benefit"],
            square=checkpoint.arrays["evidence/square"],
            weight=checkpoint.arrays["evidence/weight"],
            age=checkpoint.arrays["evidence/age"],
        )
    state = LoopState(
        search_state=search_state,
        inheritance_record=progress["inherited"],
        config_after_pretraining=decode_run_config(checkpoint) if progress["pilot_of"] else None,
        epoch=progress["epoch"],
        row_count=progress["row"],
        cycle_count=progress["cycles"],
        rollback=rollback,
        first_epoch_evidence=evidence,
        history=tuple(progress["history"]),
        validation_losses=tuple(progress["losses"]),
        best_model=models.get("best"),
        selection_record=progress.get("selection"),  # Version 1 lacks the key.
    )
    cumulative_sums = {
        row_count: MetricSums(weight=weight, clicks=clicks, predicted_clicks=predicted_clicks, loss=loss)
        for row_count, (weight, clicks, predicted_clicks, loss) in progress["totals"]
    }
    return state, ProgressiveMetrics(checkpoint.predictions, progress["settled"], cumulative_sums, progress["warnings"])


def _transfer_model(model: TrainedModel, assignment: MeshAssignment) -> TrainedModel:
    """Move `model` from host arrays to the backend and devices of `assignment`."""
    state = BACKENDS[assignment.backend].from_host(model.state, assignment.table_mesh)
    return replace(model, state=state, backend=assignment.backend)


class Checkpointer:
    """Saves checkpoints at intervals, and when SIGINT or SIGTERM asks the run to stop.

    Args:
        directory: The run directory. With None, nothing is saved.
        interval_rows: The number of rows between checkpoints. With None, the interval is `MIN_INTERVAL_SECONDS`.
        callback: Receives `Checkpointed`.
        saved_row_count: The number of rows trained at the latest checkpoint, summed over epochs.
    """

    def __init__(
        self, directory: RunDirectory | None, interval_rows: int | None, callback: Callback, saved_row_count: int = 0
    ) -> None:
        self._directory = directory
        self._interval_rows = interval_rows
        self._callback = callback
        self._saved_row_count = saved_row_count
        self._due_time = time.monotonic() + MIN_INTERVAL_SECONDS
        self._previous_handlers: dict[int, Any] = {}
        self._pending_signal: int | None = None

    def save_if_due(self, state: LoopState, metrics: ProgressiveMetrics, trained_row_count: int) -> None:
        """Save a checkpoint if one is due in any process, and then raise any deferred signal.

        One is also due after a rollback to before the latest checkpoint, so that a resumed run does not repeat
        the divergence. Every process must make the same sequence of calls.

        Args:
            state: The loop state.
            metrics: The progressive metrics.
            trained_row_count: The number of rows trained, summed over epochs.
        """
        if self._interval_rows is None:
            has_interval_elapsed = time.monotonic() >= self._due_time
        else:
            has_interval_elapsed = trained_row_count - self._saved_row_count >= self._interval_rows
        is_due_locally = has_interval_elapsed or trained_row_count < self._saved_row_count
        is_due, signal_number = all_reduce_max(is_due_locally, self._pending_signal or 0)
        if self._directory is None or not (is_due or signal_number):
            return
        start_time = time.monotonic()
        checkpoint = encode_checkpoint(state, metrics)
        if is_primary_process():
            self._directory.save_checkpoint(checkpoint)
        else:
            for model in checkpoint.models.values():  # The primary process gathers this process's shards.
                to_host(model.state)
        # This is also a barrier: no process may stop before the checkpoint is complete.
        [signal_number] = all_reduce_max(self._pending_signal or 0)
        write_seconds = time.monotonic() - start_time
        self._saved_row_count = trained_row_count
        self._due_time = time.monotonic() + max(MIN_INTERVAL_SECONDS, _INTERVAL_TO_WRITE_TIME_RATIO * write_seconds)
        self._callback(Checkpointed(trained_row_count, bool(signal_number)))
        if signal_number:
            # The first process to exit terminates the others, so all must have emitted the event before it does.
            [self._pending_signal] = all_reduce_max(signal_number)
            self._restore_handlers()
            self._raise_pending_signal()

    @contextmanager
    def defer_interrupts(self) -> Iterator[None]:
        """Defer the first SIGINT or SIGTERM until the next checkpoint. A second signal takes effect immediately.

        Yields:
            Once, with the signal handlers installed.

        Raises:
            WriteError: If a file cannot be written. The message explains how to resume.
        """
        if self._directory is not None and threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                signal_number: signal.signal(signal_number, self._defer_signal)
                for signal_number in (signal.SIGINT, signal.SIGTERM)
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None)
            }
        try:
            yield
        except WriteError as error:
            if self._directory is None:
                raise
            advice = f"The last checkpoint in {self._directory.path}, if any, is intact: fix this, and pass --resume."
            raise WriteError(error.errno, error.strerror, f"{error} {advice}") from None
        finally:
            self._restore_handlers()
        self._raise_pending_signal()

    def _defer_signal(self, signal_number: int, frame: FrameType | None) -> None:
        """Handle a signal by recording `signal_number` for `save_if_due`."""
        self._pending_signal = signal_number
        self._restore_handlers()
        with suppress(OSError):  # A buffered stream is not reentrant, and the signal may have interrupted one.
            os.write(2, b"Stopping once a checkpoint is written. A second signal stops at once.\n")

    def _restore_handlers(self) -> None:
        """Reinstall the signal handlers that `defer_interrupts` replaced."""
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def _raise_pending_signal(self) -> None:
        """Raise the deferred signal, if there is one."""
        signal_number = self._pending_signal
        self._pending_signal = None
        if signal_number is not None:
            signal.raise_signal(signal_number)
