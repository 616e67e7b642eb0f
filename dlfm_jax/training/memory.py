"""Estimating, before anything is allocated, whether a run fits in memory and how many members can train at once."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import numpy as np
import psutil

from dlfm_jax import core
from dlfm_jax.config import Config, require_resolved
from dlfm_jax.data import Categories, EncodedDataset
from dlfm_jax.errors import DlfmError
from dlfm_jax.layout import Layout
from dlfm_jax.storage import builders
from dlfm_jax.training.devices import MeshAssignment, all_reduce_max

_STATE_COPIES = 3
"""The incumbent, the rollback snapshot, and either the best epoch's model or the arrays of the model file."""
_STEP_ARRAY_COUNTS = {"xla": 6, "numba": 1}
"""The approximate number of float32 arrays of shape (rows, fields, width) that a step holds at once."""
_FLOAT32_BYTES = 4
_MEMBERS_PER_CORE = 2
_MAX_CANDIDATE_GROUP_SIZE = 8
_SINGLE_DEVICE = MeshAssignment()
_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


class ExecutionPlan(NamedTuple):
    """How the members of a task are grouped and where they train.

    Attributes:
        estimated_bytes: The estimated peak for models and steps, on each accelerator. It excludes Python, JAX and the
            log.
        group_size: The number of members that train at once.
        is_vectorized: Whether a group is one `vmap`, which suits accelerators, or runs on threads, which suits CPUs.
        offloads_past_winners: Whether past winners are kept in host memory between cycles.
        assignment: The backend and the devices.
    """

    estimated_bytes: int = 0
    group_size: int = 1
    is_vectorized: bool = False
    offloads_past_winners: bool = False
    assignment: MeshAssignment = _SINGLE_DEVICE


SEQUENTIAL_PLAN = ExecutionPlan()
"""Trains one member at a time, on the backend and devices that already hold its model."""


class MemoryLimits(NamedTuple):
    """The memory of a machine.

    Attributes:
        host_bytes: The host's memory.
        device_bytes: The memory of one accelerator, or None without an accelerator.
    """

    host_bytes: int
    device_bytes: int | None


class _Shortfall(NamedTuple):
    """The size of a demand that exceeds host or device memory, and the size of that memory."""

    required_bytes: int
    available_bytes: int


def get_memory_limits() -> MemoryLimits:
    """Query the memory of this machine.

    Returns:
        The limits. That of the host is the container's limit where that is lower than the physical memory.
    """
    host_bytes = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        host_bytes = min(host_bytes, int(_CGROUP_LIMIT_PATH.read_text("ascii")))
    device_statistics = jax.local_devices()[0].memory_stats() or {}
    return MemoryLimits(host_bytes, device_statistics.get("bytes_limit"))


def plan_memory(
    config: Config,
    layout: Layout,
    dataset: EncodedDataset,
    limits: MemoryLimits | None = None,
    sizes_by_min_count: Sequence[tuple[int, Sequence[int]]] = (),
    assignment: MeshAssignment = _SINGLE_DEVICE,
) -> ExecutionPlan:
    """Plan the training of a model within the memory limits (DLFM paper, V-E).

    Args:
        config: The resolved config.
        layout: The layout of the model.
        dataset: The training rows. Only their fields and token counts are used.
        limits: The available memory. The default is this machine's.
        sizes_by_min_count: The field sizes under increasing values of `data.min_count`, for the error message.
        assignment: The backend and the devices.

    Returns:
        The plan. For a population, it has the largest groups that fit, balanced in size.

    Raises:
        DlfmError: If no plan fits. The message suggests settings that do.
    """
    limits = limits or get_memory_limits()
    if assignment.backend == "numba":
        limits = limits._replace(device_bytes=None)
    plan, shortfall = _estimate_plan(config, layout, dataset, limits, assignment)
    if shortfall is None:
        return plan
    remedies = []
    for key, options in (("data.min_count", sizes_by_min_count), ("data.hash_bits", _iterate_hashed_sizes(dataset))):
        for value, field_sizes in options:
            resized_layout = layout.replace(structure=replace(layout.structure, sizes=tuple(field_sizes)))
            _, remaining_shortfall = _estimate_plan(config, resized_layout, dataset, limits, assignment)
            if remaining_shortfall is None:
                remedies.append(f"{key}={value}")
                break
    largest_field = max(dataset.fields, key=lambda field: field.size)
    advice = f"It would fit with {' or '.join(remedies)}. Or lower" if remedies else "Lower"
    population_key = "search.past_winners, " if config.search.is_population else ""
    raise DlfmError(
        f"Training this model needs {shortfall.required_bytes / 2**30:,.1f} GiB with optimizer state, spare columns "
        f"and copies, and the machine has {shortfall.available_bytes / 2**30:,.1f} GiB. The largest field, "
        f"'{largest_field.name}', has {largest_field.size - 1:,} values. {advice} {population_key}model.k or "
        "train.batch_size, or ignore fields."
    )


def plan_candidates(
    config: Config, layout: Layout, dataset: EncodedDataset, backend: Literal["xla", "numba"]
) -> ExecutionPlan:
    """Plan the training of the candidates of `training.selection`, on one device.

    Args:
        config: The resolved config of a candidate.
        layout: Its layout.
        dataset: The training rows. Only their token counts are used.
        backend: The run's backend.

    Returns:
        A plan with one thread for each core or, on an accelerator, one `vmap`, as far as the memory allows.
    """
    limits = get_memory_limits()
    assignment = MeshAssignment(backend=backend)
    is_vectorized = backend == "xla" and limits.device_bytes is not None
    available_bytes = (is_vectorized and limits.device_bytes) or limits.host_bytes
    member_bytes = _estimate_plan(config, layout, dataset, limits, assignment)[0].estimated_bytes
    max_group_size = _MAX_CANDIDATE_GROUP_SIZE if is_vectorized else os.process_cpu_count() or 1
    group_size = max(min(max_group_size, _MAX_CANDIDATE_GROUP_SIZE, available_bytes // (2 * member_bytes)), 1)
    group_size = -all_reduce_max(-group_size)[0]  # All processes must form the same groups.
    return ExecutionPlan(group_size * member_bytes, group_size, is_vectorized, assignment=assignment)


def count_row_weights(layout: Layout, token_counts: np.ndarray) -> int:
    """Count the weights that one row reads, which is about proportional to its training time.

    Args:
        layout: The layout of the model.
        token_counts: The row's number of tokens in each field, of shape (fields,).

    Returns:
        The sum of the table widths over the tokens.
    """
    return sum(
        int(token_counts[list(field_indices)].sum()) * layout.get_table_shape(table_name)[1]
        for table_name, field_indices in layout.structure.table_fields.items()
    )


def _estimate_plan(
    config: Config, layout: Layout, dataset: EncodedDataset, limits: MemoryLimits, assignment: MeshAssignment
) -> tuple[ExecutionPlan, _Shortfall | None]:
    """Return the plan for `layout`, and the first of `limits` that it exceeds, if any."""
    hyperparameters = builders.build_hyperparameters(config, layout.structure.sizes)
    state_shapes = core.allocate_state.eval_shape(builders.build_algorithm(config), hyperparameters, layout)
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state_shapes))
    weights_per_row = count_row_weights(layout, dataset.max_token_counts)
    weights_per_batch = require_resolved(config.train.batch_size) * weights_per_row
    step_bytes = _STEP_ARRAY_COUNTS[assignment.backend] * _FLOAT32_BYTES * weights_per_batch
    shard_bytes = state_bytes
    host_bytes = 0
    if assignment.table_mesh is not None:
        shard_bytes //= assignment.table_mesh.size if limits.device_bytes else jax.process_count()
        host_bytes += 2 * state_bytes
    if config.search.is_population:
        plan = _plan_population(config, shard_bytes, step_bytes, limits, assignment)
    else:
        plan = ExecutionPlan(_STATE_COPIES * shard_bytes + step_bytes, assignment=assignment)
    if plan.offloads_past_winners:
        host_bytes += 2 * (config.search.past_winners or 0) * state_bytes
    if host_bytes > limits.host_bytes:
        return plan, _Shortfall(host_bytes, limits.host_bytes)
    available_bytes = limits.device_bytes or limits.host_bytes
    return plan, _Shortfall(plan.estimated_bytes, available_bytes) if plan.estimated_bytes > available_bytes else None


def _plan_population(
    config: Config, state_bytes: int, step_bytes: int, limits: MemoryLimits, assignment: MeshAssignment
) -> ExecutionPlan:
    """Choose the group size for members of `state_bytes`, whose training step needs `step_bytes`.

    The past winners and the best member so far are resident for a whole cycle. Other members exist only in a group.
    """
    search_config = config.search
    available_bytes = limits.device_bytes or limits.host_bytes
    has_accelerator = limits.device_bytes is not None
    device_count = assignment.member_mesh.size if assignment.member_mesh else 1
    is_vectorized = device_count > 1 or (has_accelerator and assignment.table_mesh is None)

    past_winner_count = require_resolved(search_config.past_winners)
    member_count = 1 + past_winner_count + 2 * len(require_resolved(search_config.tune))
    if search_config.moves_entries:
        member_count += 3 * require_resolved(search_config.moves)

    # Stacking copies a member's state, whereas a thread trains it in place.
    model_bytes = 2 * state_bytes if is_vectorized else state_bytes
    member_bytes = model_bytes + step_bytes
    resident_bytes = (_STATE_COPIES + 1) * state_bytes
    past_winner_bytes = past_winner_count * model_bytes
    should_offload = (
        is_vectorized and has_accelerator and resident_bytes + past_winner_bytes + member_bytes > available_bytes
    )
    if not should_offload:
        resident_bytes += past_winner_bytes

    default_group_size = member_count if is_vectorized else _MEMBERS_PER_CORE * (os.process_cpu_count() or 1)
    max_group_size = min(search_config.group_size or default_group_size, member_count)
    max_per_device = 1 if assignment.table_mesh else ceil(max_group_size / device_count)  # Sharded tables: no groups.
    # The CPU devices of one process share its memory.
    devices_per_memory = 1 if limits.device_bytes else ceil(device_count / jax.process_count())
    capacity_per_device = (available_bytes - resident_bytes) // (member_bytes * devices_per_memory)
    local_limit = max(1, min(max_per_device, capacity_per_device))
    global_limit = -all_reduce_max(-local_limit)[0]  # All processes must form the same groups.
    group_count = ceil(member_count / (global_limit * device_count))
    members_per_device = ceil(member_count / group_count / device_count)
    return ExecutionPlan(
        estimated_bytes=resident_bytes + members_per_device * devices_per_memory * member_bytes,
        group_size=members_per_device * device_count,
        is_vectorized=is_vectorized,
        offloads_past_winners=should_offload,
        assignment=assignment,
    )


def _iterate_hashed_sizes(dataset: EncodedDataset) -> Iterator[tuple[int, list[int]]]:
    """Yield decreasing values of `data.hash_bits`, each with an upper bound on the field sizes of `dataset`."""
    max_bits = max(field.size for field in dataset.fields).bit_length() - 1
    for hash_bits in range(max_bits, 0, -1):
        hashed_size = 1 + (1 << hash_bits)
        field_sizes = [
            min(field.size, hashed_size) if isinstance(field, Categories) and not field.log_squared else field.size
            for field in dataset.fields
        ]
        yield hash_bits, field_sizes
