"""The directory that stores a run. docs/training.md and docs/model-file.md list the files."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from dlfm_jax.atomic_write import move_file, replace_atomically, translate_write_errors
from dlfm_jax.data.spool import Spool
from dlfm_jax.errors import DlfmError
from dlfm_jax.storage.checkpoint import (
    Checkpoint,
    has_checkpoint,
    load_checkpoint,
    read_checkpoint_requests,
    save_checkpoint,
)
from dlfm_jax.storage.checksums import DamagedFileError, matches_checksum
from dlfm_jax.storage.directories import delete_directory, has_content, move_directory
from dlfm_jax.storage.model_file import MODEL_FILE_NAME, load_model, save_model
from dlfm_jax.storage.run import Run
from dlfm_jax.storage.run_lock import own_directory
from dlfm_jax.storage.run_outputs import (
    HISTORY_FILE_NAME,
    PROGRESSIVE_FILE_NAME,
    RUN_FILE_NAMES,
    SUMMARY_FILE_NAME,
    back_up_changed_outputs,
    find_lost_outputs,
    publish_outputs,
    stage_outputs,
)
from dlfm_jax.storage.run_request import INITIAL_MODEL_FILE_NAME, RunRequest
from dlfm_jax.storage.tensor_file import read_checksum, translate_read_errors
from dlfm_jax.storage.trained_model import TrainedModel

_REQUEST_FILE_NAME = "request.json"
_WORKSPACE_NAME = "dlfm-unfinished"
_PREVIOUS_WORKSPACE_NAME = "dlfm-unfinished.old"
_STAGING_DIRECTORY_NAME = "finished"

METRIC_SPLIT_LABELS = {"test": "test", "valid": "validation", "progressive": "progressive"}
"""The keys of `Run.summary` that hold metrics, with their display labels. The most independent of training is first."""


@dataclass(frozen=True)
class RunDirectory:
    """The output directory of a run.

    An unfinished run writes only to `workspace`. `commit_run` moves the output files up into `path`, and then
    `request.json`: that last rename marks the run as finished. A mounted drive may lose any recent write, so
    `request.json` records the checksums of the files that it depends on.

    Attributes:
        path: The directory. It need not exist.
    """

    path: Path
    _skipped_checkpoints: list[Path] = field(default_factory=list, compare=False, repr=False)

    @property
    def workspace(self) -> Path:
        """The subdirectory for an unfinished run's request, checkpoints, prediction log and initial model."""
        return self.path / _WORKSPACE_NAME

    @property
    def is_unfinished(self) -> bool:
        """Whether a run has started in this directory and has not finished."""
        if has_content(self.workspace / _REQUEST_FILE_NAME):
            return True
        return not has_content(self.path / _REQUEST_FILE_NAME) and has_checkpoint(self.workspace)

    @property
    def is_finished(self) -> bool:
        """Whether the last run that started in this directory has finished."""
        return not self.is_unfinished and (self.path / _REQUEST_FILE_NAME).exists()

    def check_no_existing_run(self) -> None:
        """Check that a new run would overwrite nothing.

        Raises:
            DlfmError: If the directory has an interrupted run, or a file that a run writes.
        """
        if self.is_unfinished:
            raise DlfmError(f"{self.path} holds an interrupted run. Pass --resume, or --overwrite to start again.")
        if existing := [name for name in (*RUN_FILE_NAMES, _REQUEST_FILE_NAME) if (self.path / name).exists()]:
            raise DlfmError(
                f"{self.path} already holds {', '.join(existing)}. Choose another directory, or pass --overwrite."
            )

    @contextmanager
    def start_run(self, request: RunRequest, initial_model: TrainedModel | None) -> Iterator[None]:
        """Create a new workspace, and own it for the `with` block.

        An existing workspace is moved, not deleted. If the block raises DlfmError before the first checkpoint, as
        it does for an invalid config, the previous workspace is restored.

        Args:
            request: The inputs of the run.
            initial_model: The model to start from, if it is in memory. It is saved, since `request` has no path for it.

        Raises:
            DlfmError: If another process owns the directory, or it is not writable.
        """
        previous_workspace = self.path / _PREVIOUS_WORKSPACE_NAME
        with own_directory(self.path):
            is_previous_moved = False
            try:
                try:
                    delete_directory(previous_workspace)
                    move_directory(self.workspace, previous_workspace)
                    is_previous_moved = True
                    if initial_model is not None:
                        path = self.workspace / INITIAL_MODEL_FILE_NAME
                        save_model(initial_model, path)
                        request = replace(request, initial_model_checksum=read_checksum(path))
                    request.write_json(self.workspace / _REQUEST_FILE_NAME)
                except OSError as error:
                    raise DlfmError(f"Cannot write a run to {self.path}: {error.strerror}.") from None
                yield
            except DlfmError:
                if is_previous_moved and has_checkpoint(self.workspace):
                    raise
                if is_previous_moved:
                    delete_directory(self.workspace)
                with suppress(OSError):
                    move_directory(previous_workspace, self.workspace)
                raise

    def acquire_ownership(self) -> AbstractContextManager[None]:
        """Keep other runs out of the directory.

        Returns:
            A context manager. Entering it raises DlfmError if another run owns the directory, or it is not writable.
        """
        return own_directory(self.path)

    def delete_previous_workspace(self) -> None:
        """Delete what `start_run` moved and `load_checkpoint` skipped. Call it once the run has started training."""
        for path in (self.path / _PREVIOUS_WORKSPACE_NAME, *self._skipped_checkpoints):
            delete_directory(path)

    def read_request(self) -> RunRequest:
        """Read `request.json`, or a checkpoint's copy if that file is missing, damaged or outdated.

        Returns:
            The request of the last run that started in this directory.

        Raises:
            DlfmError: If there is no intact copy, or it comes from a newer release.
        """
        path = (self.path if self.is_finished else self.workspace) / _REQUEST_FILE_NAME
        copies = read_checkpoint_requests(self.workspace)
        try:
            request = RunRequest.read_json(path)
        except (DamagedFileError, FileNotFoundError) as error:
            for copy in copies:
                return copy
            cause = f"{path} is missing" if isinstance(error, OSError) else error
            raise DlfmError(f"{cause}. Pass --overwrite instead of --resume to start again.") from None
        if request.data_digests:
            return request
        return next((copy for copy in copies if copy.config == request.config), request)

    def write_request(self, request: RunRequest) -> None:
        """Update `request.json` in the workspace.

        Args:
            request: The request of the run in progress. The recorded checksum of its initial model is kept.
        """
        checksum = request.initial_model_checksum or self.read_request().initial_model_checksum
        replace(request, initial_model_checksum=checksum).write_json(self.workspace / _REQUEST_FILE_NAME)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint to the workspace.

        Args:
            checkpoint: The checkpoint.
        """
        self._create_workspace()
        save_checkpoint(checkpoint, self.workspace, self.read_request())

    def load_checkpoint(self, emit_notice: Callable[[str], None]) -> Checkpoint | None:
        """Load the latest intact checkpoint of the run.

        Args:
            emit_notice: Called with a message for each later checkpoint, which is skipped.

        Returns:
            The checkpoint, or None if the run must start from the beginning.

        Raises:
            DlfmError: If the checkpoint's content is invalid, or comes from a newer release.
        """

        def report_damage(path: Path, message: str) -> None:
            self._skipped_checkpoints.append(path)
            emit_notice(f"{message}. The run resumes from the checkpoint before {path.name}, or else from its start.")

        return load_checkpoint(self.workspace, self.read_request(), report_damage)

    def load_initial_model(self, *, is_required: bool = False) -> TrainedModel | None:
        """Load the workspace's copy of the model that the run starts from.

        Args:
            is_required: Whether the caller has no other source of that model.

        Returns:
            The model, or None if there is no intact copy.

        Raises:
            DlfmError: If the run starts from a model, the copy is missing or damaged, and `is_required` is true.
        """
        path = self.workspace / INITIAL_MODEL_FILE_NAME
        request = self.read_request()
        if request.initial_model_checksum is None:
            return load_model(path) if request.initial_version == 1 and path.exists() else None
        if matches_checksum(path, request.initial_model_checksum):
            return load_model(path)
        if is_required:
            raise DlfmError(f"{path} is missing or damaged. Pass the model that the run began with as init_from again.")
        return None

    def copy_initial_model(self, path: Path) -> None:
        """Copy the model that the run starts from into the workspace, so that a restart does not need the original.

        Args:
            path: The model file.

        Raises:
            DlfmError: If the run began with another model.
        """
        request = self.read_request()
        checksum = read_checksum(path)
        if request.initial_model_checksum not in (None, checksum):
            raise DlfmError(
                f"Cannot resume: {path} is not the model that the run began with. Give that one as train.init_from, "
                "or start again with --overwrite instead."
            )
        with replace_atomically(self.workspace / INITIAL_MODEL_FILE_NAME) as temporary_path:
            shutil.copyfile(path, temporary_path)
        self.write_request(replace(request, initial_model_checksum=checksum))

    def stage_model(self, model: TrainedModel) -> None:
        """Save a model in the workspace, for `commit_run` to move.

        Args:
            model: The final model of the run.
        """
        staging_directory = self.workspace / _STAGING_DIRECTORY_NAME
        self._create_workspace()
        delete_directory(staging_directory)
        save_model(model, staging_directory / MODEL_FILE_NAME)

    def commit_run(self, run: Run) -> None:
        """Write the remaining output files, mark the run as finished and delete the workspace.

        The files of a previous run are replaced only once all the new files are complete.

        Args:
            run: The run, whose model `stage_model` has saved.
        """
        staging_directory = self.workspace / _STAGING_DIRECTORY_NAME
        checksums = stage_outputs(run, staging_directory)
        if self.is_finished:
            back_up_changed_outputs(staging_directory, self.path)
        self.write_request(replace(self.read_request(), output_checksums=checksums))
        publish_outputs(staging_directory, self.path)
        with translate_write_errors(self.path / _REQUEST_FILE_NAME):
            move_file(self.workspace / _REQUEST_FILE_NAME, self.path / _REQUEST_FILE_NAME)
        delete_directory(self.workspace)

    def verify_outputs(self, emit_notice: Callable[[str], None]) -> bool:
        """Check that a finished run's files are those that `commit_run` wrote. Users may edit `config.yaml`.

        Args:
            emit_notice: Called with a message if a file is missing or differs.

        Returns:
            Whether they are. If not, the run must be completed again.

        Raises:
            DlfmError: If the directory has another, intact model, which completing the run would replace.
        """
        lost_names = find_lost_outputs(self.path, self.read_request().output_checksums)
        if lost_names:
            emit_notice(f"{self.path / lost_names[0]} is missing or damaged, so the run is completed again.")
        return not lost_names

    def load_finished_run(self) -> Run:
        """Load the run that `commit_run` wrote, and delete the workspace if an interruption left it behind.

        Returns:
            The run. Its `predictions` are empty unless `train.keep_predictions` was set.

        Raises:
            DlfmError: If the model, the summary or the history is damaged.
        """
        delete_directory(self.workspace)
        predictions = Spool()
        if (progressive_path := self.path / PROGRESSIVE_FILE_NAME).exists():
            with translate_read_errors(progressive_path, "run"), pyarrow.csv.open_csv(progressive_path) as batches:
                predictions = Spool.from_tables(pa.Table.from_batches([batch]) for batch in batches)
        model = load_model(self.path)
        summary, history = self.read_summary_and_history()
        return Run(model, summary, history, predictions)

    def read_summary_and_history(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Read `summary.json` and `history.jsonl` of a finished run.

        Returns:
            The values of `Run.summary` and `Run.history`.

        Raises:
            DlfmError: If either file is not valid JSON.
        """
        with translate_read_errors(self.path, "run"):
            summary_text = (self.path / SUMMARY_FILE_NAME).read_text("utf-8")
            history_text = (self.path / HISTORY_FILE_NAME).read_text("utf-8")
            return json.loads(summary_text), list(map(json.loads, history_text.splitlines()))

    def _create_workspace(self) -> None:
        """Create the workspace but not its parents: after a drive is unmounted, they would be on a temporary disk."""
        with translate_write_errors(self.workspace):
            self.workspace.mkdir(exist_ok=True)


class ReadOnlyRunDirectory(RunDirectory):
    """The run directory for the secondary processes of a multi-process run, which read it only to resume."""

    def check_no_existing_run(self) -> None:
        """Do nothing: the primary process may already have started this run."""

    @contextmanager
    def start_run(self, request: RunRequest, initial_model: TrainedModel | None) -> Iterator[None]:
        """Do nothing: the primary process creates the workspace."""
        yield

    def acquire_ownership(self) -> AbstractContextManager[None]:
        """Do nothing: the primary process owns the workspace."""
        return nullcontext()

    def delete_previous_workspace(self) -> None:
        """Do nothing."""

    def write_request(self, request: RunRequest) -> None:
        """Do nothing."""

    def load_initial_model(self, *, is_required: bool = False) -> None:
        """Return None: the copy may belong to a previous run that the primary process is about to overwrite."""

    def copy_initial_model(self, path: Path) -> None:
        """Do nothing."""

    def stage_model(self, model: TrainedModel) -> None:
        """Do nothing."""

    def commit_run(self, run: Run) -> None:
        """Do nothing."""
