"""The entry point `train`, and the creation of a new or resumed run from a config, data and a run directory."""

__lazy_modules__ = [
    "dlfm_jax.training.checkpoints",
    "dlfm_jax.training.executor",
    "dlfm_jax.training.initial_state",
    "dlfm_jax.training.loop",
    "dlfm_jax.training.negative_rate",
    "dlfm_jax.training.run",
    "dlfm_jax.training.tasks",
]

import os
import time
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path

from dlfm_jax.config import (
    Config,
    ConfigSource,
    collect_explicit_keys,
    drop_hardware_keys,
    flatten_config,
    inherit_config,
    load_config,
    resolve_defaults,
    validate_entry_count,
)
from dlfm_jax.data import (
    Data,
    Log,
    Memo,
    PreparedData,
    TrainedEncoder,
    open_logs,
    partition_inputs,
    prepare_data,
    prepare_resumed_data,
    resolve_data_config,
)
from dlfm_jax.errors import DlfmError
from dlfm_jax.storage import ModelSource, Run, TrainedModel, builders, load_model
from dlfm_jax.storage.model_file import require_trainable_model, resolve_model_path
from dlfm_jax.storage.run_directory import ReadOnlyRunDirectory, RunDirectory
from dlfm_jax.storage.run_request import RunRequest, get_portable_settings
from dlfm_jax.training.checkpoints import decode_checkpoint, decode_run_config
from dlfm_jax.training.devices import (
    DeviceSelection,
    check_processes_agree,
    count_processes,
    is_primary_process,
    translate_peer_errors,
)
from dlfm_jax.training.events import Callback, Reading, Warned, log_warnings
from dlfm_jax.training.executor import Executor, train_members
from dlfm_jax.training.initial_state import create_initial_state
from dlfm_jax.training.loop import train_run
from dlfm_jax.training.negative_rate import check_negative_rate
from dlfm_jax.training.output_check import check_run_output
from dlfm_jax.training.run import TrainingRun
from dlfm_jax.training.tasks import TaskFactory

_PRELOADED_MODULES = ("numba", "dlfm_jax.training.loop")
"""Slow imports that overlap with reading the logs, in the order of their first use."""


def train(
    config: ConfigSource = None,
    data: Data = None,
    *,
    valid: Data = None,
    test: Data = None,
    init_from: ModelSource | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    callback: Callback = log_warnings,
    executor: Executor | None = None,
) -> Run:
    """Train a model.

    Args:
        config: A `Config`, the path of a YAML file, or a dictionary such as `{"search.budget": 0.5}`.
        data: A data frame or paths. It overrides `data.train`.
        valid: The same for `data.valid`.
        test: The same for `data.test`.
        init_from: A model or its path, to warm-start from. It overrides `train.init_from`, and is not modified.
        out: The run directory, which receives the checkpoints and the results. None writes nothing.
        overwrite: Whether to replace a run, or other files with a run's names, in `out`. An input is never replaced.
        resume: Whether to continue the run in `out`, if there is one. Data frames must be passed again.
        callback: Called with each event of `dlfm_jax.training`.
        executor: A replacement for `training.executor.train_members`, with which a test can observe or perturb the
            models that train.

    Returns:
        The model, its summary, the history of its cycles and its progressive predictions.

    Raises:
        DlfmError: If the config, the data or the content of `out` is invalid, if the model does not fit in memory, or
            if training diverges at every retry.
        OSError: If the disk fills up, or another process of a multi-process run stops.
    """
    overrides, frames = partition_inputs(data, valid, test)
    source_model = require_trainable_model(init_from) if isinstance(init_from, TrainedModel) else None
    warm_start_override = {} if init_from is None else {"train.init_from": None if source_model else init_from}
    config_source = config
    config = load_config(config_source)
    settings = flatten_config(drop_hardware_keys(config), exclude_unset=True)
    user_config = load_config(settings | overrides | warm_start_override)
    if resume and out is None:
        raise DlfmError("resume=True needs out=, the directory of the run.")
    job = Job(RunRequest(user_config), user_config, frames, DeviceSelection.from_config(config), callback)
    with translate_peer_errors():
        if out is None:
            return _train_and_commit(job, create_run(job, _load_source_model(job, source_model)), executor)
        check_run_output(out, user_config, config_source, overwrite=overwrite, resume=resume)
        directory = RunDirectory(Path(out)) if is_primary_process() else ReadOnlyRunDirectory(Path(out))
        job = replace(job, directory=directory)
        if resume and (directory.is_unfinished or (directory.is_finished and not overwrite)):
            return _resume_job(job, directory, source_model, executor)
        if resume and not job.has_training_data:
            raise DlfmError(
                f"{directory.path} holds no run to resume. Repeat the whole command, and it will start from the "
                "beginning."
            )
        if not overwrite:
            directory.check_no_existing_run()
        with directory.start_run(job.request, source_model):
            return _train_and_commit(job, create_run(job, _load_source_model(job, source_model)), executor)


@dataclass(frozen=True)
class Job:
    """The inputs of one run.

    Attributes:
        request: The settings that the run started with, and the digests of its data once they are known.
        local_config: Those settings with this machine's paths. It differs from `request.config` only after a resume.
        frames: The data frames that replace paths, by split name.
        devices: The requested backend and devices.
        callback: Receives the events.
        directory: The run directory, if any.
        memo: Shares opened logs and encoded rows between the trials of a sweep.
        is_trial: Whether the run is a trial of a sweep.
        allows_selection: Whether unset settings may be selected from the data.
        process_count: The number of processes. It is read here, before a background thread starts to import JAX.
        start_time: The value of `time.perf_counter` when the job was created.
    """

    request: RunRequest
    local_config: Config
    frames: Mapping[str, Data]
    devices: DeviceSelection
    callback: Callback = log_warnings
    directory: RunDirectory | None = None
    memo: Memo | None = None
    is_trial: bool = False
    allows_selection: bool = True
    process_count: int = field(default_factory=count_processes)
    start_time: float = field(default_factory=time.perf_counter)

    @property
    def has_training_data(self) -> bool:
        """Whether the job has data frames or a value for `data.train`."""
        return bool(self.frames or self.local_config.data.train)

    def emit_notice(self, message: str) -> None:
        """Pass a warning to `callback` without recording it in the summary, which a resume must not change.

        Args:
            message: The text of the warning.
        """
        self.callback(Warned(message))


def create_run(
    job: Job, source_model: TrainedModel | None = None, task_factory: TaskFactory | None = None
) -> TrainingRun:
    """Read and encode the data, resolve the config, and create the initial model.

    Args:
        job: The inputs.
        source_model: The trainable model to warm-start from, if any.
        task_factory: A replacement for `training.run.create_task`, which selects the members that train.

    Returns:
        A run that is ready for `loop.train_runs`.

    Raises:
        DlfmError: If the config or the data is invalid, or the model does not fit in memory.
    """
    user_config = job.request.config
    config = user_config
    source_keys: tuple[str, ...] = ()
    inherited_keys: set[str] = set()
    if source_model is not None:
        source_keys = source_model.explicit_keys
        config, inherited_keys = inherit_config(user_config, source_model.config, source_keys, job.frames.keys())
    with ThreadPoolExecutor(1) as pool:  # Reading does not need JAX, and mostly runs without the GIL.
        pool.map(import_module, _PRELOADED_MODULES)
        logs = _open_verified_logs(job, config, source_model)
        prepared = prepare_training_data(config, logs, source_model, inherited_keys, job.memo)
    assignment = job.devices.assign_mesh(prepared.config, is_trial=job.is_trial)
    explicit_keys = collect_explicit_keys(user_config, source_keys, inherited_keys)
    allows_selection = job.allows_selection and job.request.allows_selection
    if not job.request.allows_selection:  # A run of format version 1 has no warm-up either.
        prepared = replace(prepared, config=load_config(prepared.config, ["train.warmup_rows=null"]))
    state, metrics = create_initial_state(
        prepared, source_model, assignment, explicit_keys, job.callback, allows_selection=allows_selection
    )
    if "data.negative_rate" in inherited_keys:
        check_negative_rate(state.model, prepared.datasets["train"])
    checkpoint_rows = job.local_config.train.checkpoint_rows
    return TrainingRun(prepared, state, metrics, assignment, job.callback, job.directory, checkpoint_rows, task_factory)


def prepare_training_data(
    config: Config,
    logs: Mapping[str, Log],
    source_model: TrainedModel | None = None,
    inherited_keys: Collection[str] = frozenset(),
    memo: Memo | None = None,
) -> PreparedData:
    """Split and encode logs, and resolve the defaults that depend on the data.

    Args:
        config: The user's config, with any inherited settings.
        logs: The open logs, by split name.
        source_model: The model to warm-start from, whose encoder is extended.
        inherited_keys: The keys of `config` that came from `source_model`.
        memo: Shares the encoded rows between calls whose settings encode them identically.

    Returns:
        The encoded rows, with a fully resolved config.

    Raises:
        DlfmError: If the config does not match the logs, or a row is invalid.
    """
    user_data_config = config.data
    config = resolve_data_config(config, logs, inherited_keys)
    entry_count = builders.count_initial_entries(config)
    validate_entry_count(config, entry_count)  # Fail before the slow encoding.
    source_encoder = None
    if source_model is not None:
        source_encoder = TrainedEncoder(source_model.config.data, source_model.fields, source_model.weight_unit)
    prepared = prepare_data(config, logs, source_encoder, memo, user_data_config)
    statistics = prepared.compute_training_statistics()
    config = resolve_defaults(
        prepared.config,
        entry_count=entry_count,
        row_count=statistics.row_count,
        click_rate=statistics.click_rate,
        row_width=statistics.row_width,
        has_validation=statistics.has_validation,
        is_warm_start=source_model is not None,
    )
    return replace(prepared, config=config)


def _resume_job(job: Job, directory: RunDirectory, source_model: TrainedModel | None, executor: Executor | None) -> Run:
    """Continue the run in `directory` from its latest checkpoint or its start, or load it if it has finished."""
    should_verify_data = job.has_training_data
    request = directory.read_request()
    job = replace(job, request=request, local_config=request.build_resume_config(job.local_config))
    if directory.is_finished and directory.verify_outputs(job.emit_notice):
        result = directory.load_finished_run()
        if should_verify_data:
            _open_verified_logs(job, result.model.config, result.model)
        return result
    with directory.acquire_ownership():
        run = _restore_run(job, directory) or create_run(job, _load_source_model(job, source_model))
        return _train_and_commit(job, run, executor, is_resumed=True)


def _restore_run(job: Job, directory: RunDirectory) -> TrainingRun | None:
    """Return the run at the latest checkpoint in `directory`, or None if there is no checkpoint."""
    checkpoint = directory.load_checkpoint(job.emit_notice)
    if checkpoint is None:
        return None
    config = decode_run_config(checkpoint)
    assignment = job.devices.assign_mesh(config)
    state, metrics = decode_checkpoint(checkpoint, assignment)
    logs = _open_verified_logs(job, config, state.model)
    prepared = prepare_resumed_data(config, logs, state.model.fields, state.model.weight_unit)
    checkpoint_rows = job.local_config.train.checkpoint_rows
    return TrainingRun(prepared, state, metrics, assignment, job.callback, directory, checkpoint_rows)


def _train_and_commit(job: Job, run: TrainingRun, executor: Executor | None, *, is_resumed: bool = False) -> Run:
    """Train `run` to completion with `executor`, and write the result to `job.directory` if there is one."""
    initial_row_count = run.trained_row_count
    check_processes_agree({"checkpoints": initial_row_count})
    if job.directory is not None:
        job.directory.delete_previous_workspace()
    with run.checkpointer.defer_interrupts():
        result = train_run(run, executor or train_members)
        if is_resumed:
            result.summary["resumed_from_row"] = initial_row_count
        result.summary["seconds"] = round(time.perf_counter() - job.start_time, 2)
        if job.directory is not None:
            job.directory.commit_run(result)
    return result


def _load_source_model(job: Job, source_model: TrainedModel | None) -> TrainedModel | None:
    """Return the model to warm-start from: the run directory's copy, the file `train.init_from`, or `source_model`.

    The file is copied into the run directory, so that the directory is sufficient to restart the run.
    """
    path = job.local_config.train.init_from
    is_copy_required = path is None and source_model is None
    if job.directory and (copied_model := job.directory.load_initial_model(is_required=is_copy_required)):
        return copied_model
    if path is None:
        return source_model
    loaded_model = require_trainable_model(load_model(path))
    if job.directory:
        job.directory.copy_initial_model(resolve_model_path(path))
    return loaded_model


def _open_verified_logs(job: Job, config: Config, model: TrainedModel | None) -> dict[str, Log]:
    """Open the logs as `config` and `model` read them. They must match those of other processes and of the request."""
    trained_data_config = None if model is None else model.config.data
    logs = open_logs(config, job.local_config.data, job.frames, trained_data_config, job.memo)
    job.callback(Reading(", ".join(map(str, logs.values()))))
    if job.process_count > 1:
        # These change no result, but they determine the sequence of collective operations.
        collective_settings = config.train.checkpoint_rows, job.devices.spread, job.directory is None
        check_processes_agree(
            {
                "data": [log.digest for log in logs.values()],
                "settings": [get_portable_settings(config), collective_settings],
            }
        )
    if job.directory is not None:
        digests = {split_name: log.digest for split_name, log in logs.items()}
        job.request.check_data_digests(digests)
        if not job.request.data_digests:
            job.directory.write_request(replace(job.request, data_digests=digests))
    return logs
