"""Scheduling the trials of a sweep, which share their encoded data, compiled steps and passes over the rows.

A *cohort* is a set of trials that differ only in traced values, so that their tasks can be merged. A *group* is a set
of trials that are in memory at the same time. Each cohort of a group runs the training loop on its own thread.
"""

import threading
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from math import ceil
from queue import SimpleQueue
from typing import NamedTuple

import jax

from dlfm_jax.config import TRACED_KEYS, Config, drop_hardware_keys, flatten_config
from dlfm_jax.data import Data, Memo
from dlfm_jax.errors import DlfmError
from dlfm_jax.storage import Run, TrainedModel, load_model
from dlfm_jax.storage.model_file import require_trainable_model
from dlfm_jax.storage.run_request import RunRequest
from dlfm_jax.training.devices import DeviceSelection, MeshAssignment
from dlfm_jax.training.events import Callback, Event
from dlfm_jax.training.executor import Executor, train_members
from dlfm_jax.training.jobs import Job, create_run
from dlfm_jax.training.loop import train_runs
from dlfm_jax.training.memory import ExecutionPlan, get_memory_limits, plan_memory
from dlfm_jax.training.run import TrainingRun

DEFAULT_GROUP_SIZE = 16
_MAX_MEMORY_FRACTION = 0.6
"""The fraction of memory that a group's estimates may add up to. Stacking the models for a `vmap` adds a third."""

type _TrialOutcome = tuple[int, Run | Exception]


class Trial(NamedTuple):
    """The inputs of one run of a sweep.

    Attributes:
        config: The run's config.
        frames: Data frames that replace the paths in `data.train`, `data.valid` and `data.test`, by split name.
        init_from: A model to warm-start from. It overrides `train.init_from`.
        allows_selection: Whether unset settings are selected from the data. Otherwise they take the fixed defaults.
    """

    config: Config
    frames: Mapping[str, Data] = {}
    init_from: TrainedModel | None = None
    allows_selection: bool = True


class _PendingTrial(NamedTuple):
    """A trial whose run has been created, and which waits for its group to fill."""

    trial_index: int
    cohort_key: str
    run: TrainingRun
    estimated_bytes: int
    shared_plan: ExecutionPlan
    is_exclusive: bool


def train_trials(
    trials: Sequence[Trial],
    group_size: int = DEFAULT_GROUP_SIZE,
    memo: Memo | None = None,
    *,
    executor: Executor = train_members,
) -> Generator[_TrialOutcome]:
    """Train many independent runs. Each result equals that of `train` for the same trial.

    The trials of a cohort train on each stack together: on threads on a CPU, and as one `vmap` on an accelerator or on
    several devices. Closing the generator cancels the trials that are in progress.

    Args:
        trials: The runs to train.
        group_size: The maximum number of trials in memory at once. Groups are smaller if memory requires it.
        memo: Shares encoded rows with other calls. By default they are shared only within this call.
        executor: Trains the members of the trials' tasks.

    Yields:
        The index of each trial as it ends, with its result or with the exception that stopped it.
    """
    memo = memo or Memo()
    limits = get_memory_limits()
    max_bytes = _MAX_MEMORY_FRACTION * (limits.device_bytes or limits.host_bytes)
    has_accelerator = limits.device_bytes is not None
    cancellation = threading.Event()

    def raise_if_cancelled(event: Event) -> None:
        if cancellation.is_set():
            raise CancelledError

    cohorts: dict[str, list[int]] = {}
    for index, trial in enumerate(trials):
        cohorts.setdefault(_compute_cohort_key(trial), []).append(index)
    group: list[_PendingTrial] = []
    for cohort_key, indices in cohorts.items():
        for index in indices:
            try:
                pending = _prepare_trial(trials[index], index, cohort_key, memo, raise_if_cancelled, has_accelerator)
            except Exception as error:
                yield index, error
                continue
            if group and not _can_join_group(pending, group, max_bytes):
                yield from _train_group(group, executor, cancellation)
            group.append(pending)
            del pending  # Otherwise its models would outlive its group.
            if len(group) == group_size:
                yield from _train_group(group, executor, cancellation)
    if group:
        yield from _train_group(group, executor, cancellation)


def _compute_cohort_key(trial: Trial) -> str:
    """Return a key that is equal for trials with the same rows and array shapes as `trial`."""
    static_values = [value for key, value in flatten_config(trial.config).items() if key not in TRACED_KEYS]
    return repr([static_values, id(trial.init_from), *map(id, trial.frames.values())])


def _prepare_trial(
    trial: Trial, index: int, cohort_key: str, memo: Memo, callback: Callback, has_accelerator: bool
) -> _PendingTrial:
    """Create the run of `trial`, and determine how it can share the hardware with other trials."""
    if trial.config.devices.coordinator or jax.process_count() > 1:
        raise DlfmError("Trials train together in one process. Give each host a sweep of its own.")
    config = drop_hardware_keys(trial.config)
    source_model = trial.init_from
    if source_model is None and (path := config.train.init_from):
        source_model = memo.get_or_compute(partial(load_model, path), ("model", path))
    devices = DeviceSelection.from_config(trial.config)
    job = Job(
        RunRequest(config),
        config,
        trial.frames,
        devices,
        callback,
        memo=memo,
        is_trial=True,
        allows_selection=trial.allows_selection,
    )
    run = create_run(job, None if source_model is None else require_trainable_model(source_model))
    model = run.state.model
    plan = plan_memory(model.config, model.state.layout, run.prepared.datasets["train"], assignment=run.assignment)
    backend = run.assignment.backend
    shared_plan = ExecutionPlan(
        is_vectorized=backend == "xla" and (has_accelerator or devices.mesh is not None),
        assignment=MeshAssignment(member_mesh=devices.mesh, backend=backend),
    )
    is_exclusive = devices.needs_exclusive_use(run.prepared.config)
    cohort_key += repr(run.prepared.splits["train"].shuffle)  # The row order is known only after reading.
    return _PendingTrial(index, cohort_key, run, plan.estimated_bytes, shared_plan, is_exclusive)


def _can_join_group(pending: _PendingTrial, group: Sequence[_PendingTrial], max_bytes: float) -> bool:
    """Return whether `pending` can train at the same time as the non-empty `group`, within `max_bytes`."""
    if pending.is_exclusive or group[0].is_exclusive:
        return False
    if pending.shared_plan.is_vectorized and pending.cohort_key != group[0].cohort_key:
        return False
    return sum(trial.estimated_bytes for trial in (*group, pending)) <= max_bytes


def _train_group(
    group: list[_PendingTrial], executor: Executor, cancellation: threading.Event
) -> Generator[_TrialOutcome]:
    """Train the trials of `group`, and yield each outcome. If that is interrupted, set `cancellation`.

    This empties `group`, so that each model is freed once the caller has released its result.
    """
    trial_count = len(group)
    plans = {trial.cohort_key: trial.shared_plan for trial in group}
    cohorts = {key: {trial.trial_index: trial.run for trial in group if trial.cohort_key == key} for key in plans}
    group.clear()
    outcomes: SimpleQueue[_TrialOutcome | BaseException] = SimpleQueue()
    start_time = time.perf_counter()

    def train_cohort(runs: dict[int, TrainingRun], plan: ExecutionPlan) -> None:
        device_count = plan.assignment.member_mesh.size if plan.assignment.member_mesh else 1
        plan = plan._replace(group_size=ceil(len(runs) / device_count) * device_count)
        try:
            for index, outcome in train_runs(runs, executor, plan):
                if isinstance(outcome, Run):
                    outcome.summary["seconds"] = round(time.perf_counter() - start_time, 2)
                outcomes.put((index, outcome))
        except BaseException as error:  # Otherwise the consumer would wait forever.
            outcomes.put(error)

    def receive_outcome() -> _TrialOutcome:
        outcome = outcomes.get()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    with ThreadPoolExecutor(len(cohorts)) as pool:
        try:
            for cohort_key, runs in cohorts.items():
                pool.submit(train_cohort, runs, plans[cohort_key])
            for _ in range(trial_count):
                yield receive_outcome()
        except BaseException:
            cancellation.set()
            raise
