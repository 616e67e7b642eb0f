"""Training a list of members on the same rows: one at a time, on threads, or as one `vmap`."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jax.sharding import Mesh, NamedSharding
from numpy.typing import ArrayLike, NDArray

from dlfm_jax import core
from dlfm_jax.config import require_resolved
from dlfm_jax.core import metrics, sharding
from dlfm_jax.core.kernel_step import KernelTrainer
from dlfm_jax.data import EncodedChunk
from dlfm_jax.data.prediction_log import build_prediction_table
from dlfm_jax.kernels.xla_threading import has_spare_cores, jit_single_threaded
from dlfm_jax.storage import TrainedModel
from dlfm_jax.training.context import Stack
from dlfm_jax.training.memory import SEQUENTIAL_PLAN, ExecutionPlan


class Member(NamedTuple):
    """One model to train.

    Attributes:
        name: The member's name in the history, such as `incumbent`.
        create_model: Returns the model, whose state training may consume. It is called only when the member's group
            starts, so a population never holds all its members in memory.
        on_predictions: Called with the prediction log table of each stack, in row order, possibly on another thread.
            The calls stop at the first stack with a non-finite prediction.
    """

    name: str
    create_model: Callable[[], TrainedModel]
    on_predictions: Callable[[pa.Table], None]


class Workload(NamedTuple):
    """The input of an executor.

    Attributes:
        members: The models to train.
        row_range: The training rows, which lie within one cycle.
        load_stacks: Returns those rows as stacks. It is called once for each group of members.
        plan: How many members form a group, and how a group is parallelized.
    """

    members: Sequence[Member]
    row_range: slice
    load_stacks: Callable[[], Iterable[Stack]]
    plan: ExecutionPlan = SEQUENTIAL_PLAN


type Executor = Callable[[Workload], Iterator[TrainedModel | None]]
"""A function with the contract of `train_members`."""

type _StepsFunction = Callable[[core.State, core.Batch], tuple[core.State, jax.Array]]
type _MemberArrays = tuple[core.Hyperparameters, core.State]

_single_threaded_steps = jit_single_threaded(core.steps, static_argnums=0, donate_argnames="state")


def train_members(workload: Workload) -> Iterator[TrainedModel | None]:
    """Train every member on the rows of `workload`, in groups of `workload.plan.group_size`.

    A group starts only when the results of the previous group have been consumed. No member's result depends on
    which other members are in its group.

    Args:
        workload: The members, the rows and the plan.

    Yields:
        Each member's trained model, in order, or None if one of its predictions was not finite.
    """
    plan = workload.plan
    for start in range(0, len(workload.members), plan.group_size):
        group = workload.members[start : start + plan.group_size]
        if plan.is_vectorized:
            yield from _train_vectorized(group, workload.load_stacks(), plan)
        elif len(group) > 1:
            yield from _train_in_threads(group, workload.load_stacks(), plan)
        else:
            yield _train_single_member(group[0], workload.load_stacks())


class _Trainer(Protocol):
    """Owns a state while one backend trains it."""

    def train(self, batches: Any, /) -> ArrayLike:
        """Train on one element of `Stack.batches`, and return the logits from before each batch's update."""

    def get_state(self) -> core.State:
        """Return the state after the batches so far."""


class _XlaTrainer:
    """A `_Trainer` for a compiled function such as `core.steps`. It consumes `state`."""

    def __init__(self, steps_function: _StepsFunction, state: core.State) -> None:
        self._steps_function = steps_function
        self._state = state

    def train(self, batches: core.Batch) -> jax.Array:
        """Dispatch the steps for stacked `batches`, and return their logits without waiting for them."""
        self._state, logits = self._steps_function(self._state, batches)
        return logits

    def get_state(self) -> core.State:
        """Return the state after the batches so far."""
        return self._state


class _PredictionRecorder:
    """Converts the logits of `member` to prediction log tables, until a logit is not finite."""

    def __init__(self, member: Member, logit_shift: float) -> None:
        self._on_predictions = member.on_predictions
        self._logit_shift = logit_shift
        self.is_finite = True

    def record_logits(self, rows: EncodedChunk, logits: ArrayLike) -> None:
        """Pass the predictions for `rows` to the member. `logits` may end with those of padding rows."""
        shifted_logits = np.asarray(logits, np.float64).ravel()[: len(rows)] + self._logit_shift
        self.is_finite = self.is_finite and bool(np.isfinite(shifted_logits).all())
        if self.is_finite:
            self._on_predictions(build_prediction_table(rows, metrics.sigmoid(shifted_logits)))


def _train_single_member(member: Member, stacks: Iterable[Stack]) -> TrainedModel | None:
    """Train `member` on `stacks`, and stop at the first non-finite prediction."""
    model = member.create_model()
    trainer = _create_trainer(model)
    recorder = _PredictionRecorder(member, model.logit_shift)
    with ThreadPoolExecutor(1) as pool:
        # XLA dispatches asynchronously. The kernel blocks, so it needs a thread to overlap with this one.
        for rows, logits in _pipeline_stacks(trainer, stacks, pool if model.backend == "numba" else None):
            recorder.record_logits(rows, logits)
            if not recorder.is_finite:
                return None
    return model.with_state(trainer.get_state())


def _train_in_threads(
    members: Sequence[Member], stacks: Iterable[Stack], plan: ExecutionPlan
) -> Iterator[TrainedModel | None]:
    """Train `members` on one thread for each core. On CPU, XLA parallelizes a `vmap` poorly."""

    def train_on_stack(stack: Stack, trainer: _Trainer, recorder: _PredictionRecorder) -> None:
        recorder.record_logits(stack.rows, _concatenate_logits(_train_stack(trainer, stack)))

    with _create_thread_pool(len(members)) as pool:
        map_members = pool.map if plan.assignment.backend == "numba" else map
        models = list(map_members(lambda member: member.create_model(), members))
        trainers = [_create_trainer(model) for model in models]
        recorders = _create_recorders(members, models)
        pending_calls: Iterable[None] = ()
        for stack in stacks:  # The next stack is prepared while the members train on this one.
            list(pending_calls)
            pending_calls = pool.map(partial(train_on_stack, stack), trainers, recorders)
        list(pending_calls)
    return (
        model.with_state(trainer.get_state()) if recorder.is_finite else None
        for model, trainer, recorder in zip(models, trainers, recorders, strict=True)
    )


def _train_vectorized(
    members: Sequence[Member], stacks: Iterable[Stack], plan: ExecutionPlan
) -> Iterator[TrainedModel | None]:
    """Train `members` as one `vmap`, sharded over `plan.assignment.member_mesh` if there is one."""
    mesh = plan.assignment.member_mesh
    models, (hyperparameters, states) = _stack_members(members, plan.group_size, mesh)
    recorders = _create_recorders(members, models)
    trainer = _XlaTrainer(partial(core.population_steps, models[0].algorithm, hyperparameters, mesh=mesh), states)
    with _create_thread_pool(len(members)) as pool:
        for rows, logits in _pipeline_stacks(trainer, stacks):
            calls = [
                pool.submit(recorder.record_logits, rows, logits[index]) for index, recorder in enumerate(recorders)
            ]
            for call in calls:
                call.result()
    states = trainer.get_state()
    for index, (model, recorder) in enumerate(zip(models, recorders, strict=True)):
        replicated_state = _extract_member_state(mesh, states, np.array([index], np.int32))
        state = jax.tree.map(lambda leaf: leaf.addressable_data(0), replicated_state)
        yield model.with_state(state) if recorder.is_finite else None


def _stack_members(
    members: Sequence[Member], group_size: int, mesh: Mesh | None
) -> tuple[list[TrainedModel], _MemberArrays]:
    """Return the models of `members` without their tables, and their arrays stacked along a new first axis.

    Each model moves to its device of `mesh` as soon as it is created. Copies of the last model pad the axis to
    `group_size`, so that all groups share one compiled step.
    """
    devices = np.repeat(mesh.devices, group_size // mesh.size) if mesh else [None] * group_size
    models = []
    arrays_by_device: dict[jax.Device | None, list[_MemberArrays]] = {}
    for index, device in enumerate(devices):
        if index < len(members):
            model = members[index].create_model()
            models.append(model.with_state(model.state.replace(tables={})))
        if device is None or device.process_index == jax.process_index():
            arrays_by_device.setdefault(device, []).append(jax.device_put((model.hyperparameters, model.state), device))
    shards = [_stack_arrays(arrays_by_device.pop(device)) for device in list(arrays_by_device)]
    if mesh is None:
        return models, shards[0]

    def join_shards(*leaves: jax.Array) -> jax.Array:
        shape = (group_size, *leaves[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, sharding.SHARDED), list(leaves))

    return models, jax.tree.map(join_shards, *shards)


@jax.jit
def _stack_arrays(member_arrays: list[_MemberArrays]) -> _MemberArrays:
    """Stack the corresponding leaves of `member_arrays`."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *member_arrays)


@partial(jax.jit, static_argnums=0)
def _extract_member_state(mesh: Mesh | None, states: core.State, indices: jax.Array) -> core.State:
    """Return member `indices[0]` of the stacked `states`, replicated on every device of `mesh`."""
    state = jax.tree.map(lambda leaf: sharding.read_rows(mesh, leaf, indices)[0], states)
    return sharding.replicate_arrays(mesh, state)


def _create_thread_pool(member_count: int) -> ThreadPoolExecutor:
    """Return a pool with one thread for each core, and at most `member_count` threads."""
    return ThreadPoolExecutor(min(member_count, os.process_cpu_count() or 1))


def _create_recorders(members: Sequence[Member], models: Sequence[TrainedModel]) -> list[_PredictionRecorder]:
    """Return a recorder for each of `members`, with the logit shift of the corresponding one of `models`."""
    return [_PredictionRecorder(member, model.logit_shift) for member, model in zip(members, models, strict=True)]


def _create_trainer(model: TrainedModel) -> _Trainer:
    """Return the trainer of `model.backend`, which consumes the state of `model`."""
    if model.backend == "numba":
        batch_size = require_resolved(model.config.train.batch_size)
        return KernelTrainer(model.algorithm, model.hyperparameters, model.state, batch_size)
    steps_function = core.steps if has_spare_cores() else _single_threaded_steps
    return _XlaTrainer(partial(steps_function, model.algorithm, model.hyperparameters), model.state)


def _train_stack(trainer: _Trainer, stack: Stack) -> list[ArrayLike]:
    """Train on `stack`, and return the logits of each element of `stack.batches`."""
    return [trainer.train(batches) for batches in stack.batches]


def _concatenate_logits(parts: list[ArrayLike]) -> NDArray[np.float32]:
    """Wait for the `parts` that `_train_stack` returned, and join them. Any padding rows come last."""
    return np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts, axis=-2)


def _pipeline_stacks(
    trainer: _Trainer, stacks: Iterable[Stack], pool: ThreadPoolExecutor | None = None
) -> Iterator[tuple[EncodedChunk, NDArray[np.float32]]]:
    """Train on `stacks`, on the one thread of `pool` if there is one, and yield each stack's rows and logits.

    A stack is yielded after the next one has been dispatched, so the backend works while the caller handles it.
    """
    pending: deque[tuple[EncodedChunk, Future[list[ArrayLike]]]] = deque()

    def receive_logits() -> tuple[EncodedChunk, NDArray[np.float32]]:
        rows, future = pending.popleft()
        return rows, _concatenate_logits(future.result())

    for stack in stacks:
        if pool is not None:
            future = pool.submit(_train_stack, trainer, stack)
        else:
            future = Future()
            future.set_result(_train_stack(trainer, stack))
        pending.append((stack.rows, future))
        if len(pending) > 1:
            yield receive_logits()
    yield receive_logits()
