"""The `numba` backend's operations on a whole state, in NumPy. Tests compare each with its JAX version.

Ids are numbered in order of first appearance, so the rows that have been trained are a prefix of each field. The other
rows are stale. These functions skip them, and the operating system commits no memory for them.

A *plane* is a table's weights, or one leaf of their optimizer state.
"""

import threading
from collections.abc import Iterator
from itertools import pairwise

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray

from dlfm_jax.core import train_step
from dlfm_jax.core.kernel_programs import lower_optimizer
from dlfm_jax.core.maintenance import decay_sums
from dlfm_jax.core.state import Algorithm, Hyperparameters, State, Table
from dlfm_jax.core.update import draw_signs
from dlfm_jax.kernels.memory import allocate_aligned, commit_pages, is_aligned
from dlfm_jax.layout import Layout, Role

_LARGE_BYTES = 1 << 24
"""A plane up to this size is copied and checked whole, and comes from memory that the allocator has committed."""
_ELEMENTS_PER_CHUNK = 1 << 16
"""Several passes over a chunk of this size read it from memory only once."""


def allocate_state(algorithm: Algorithm, hyper: Hyperparameters, layout: Layout) -> State:
    """Allocate a state in aligned host memory, with the shapes of `core.allocate_state`.

    Args:
        algorithm: The model and the optimizer.
        hyper: The optimizer's settings.
        layout: The model's entries.

    Returns:
        A state of zeros, in which every table weight is stale.
    """
    shapes = train_step.allocate_state.eval_shape(algorithm, hyper, layout).replace(layout=None)
    return jax.tree.map(lambda leaf: allocate_aligned(leaf.shape, leaf.dtype), shapes).replace(layout=layout)


def init_state(algorithm: Algorithm, hyper: Hyperparameters, layout: Layout) -> State:
    """Create an untrained model, as `core.init` does.

    Args:
        algorithm: The model and the optimizer.
        hyper: The optimizer's settings, and the distribution of the initial weights.
        layout: The model's entries.

    Returns:
        A state that the kernel can update in place.

    Raises:
        LoweringError: If the kernel does not support `algorithm.optimizer`.
    """
    state = allocate_state(algorithm, hyper, layout)
    initial_state = lower_optimizer(algorithm, hyper).initial_state
    for leaf, value in zip(jax.tree.leaves(state.bias_optimizer_state), initial_state, strict=True):
        leaf[...] = value
    return apply_layout(algorithm, hyper, state, layout)


def apply_layout(algorithm: Algorithm, hyper: Hyperparameters, state: State, layout: Layout) -> State:
    """Apply a change of layout, as `core.apply_layout` does.

    Args:
        algorithm: The model and the optimizer.
        hyper: The optimizer's settings, and the distribution of the initial weights.
        state: The model. The fallback rows of its tables are written in place.
        layout: The new layout, with the shapes of `state.layout`.

    Returns:
        The state with `layout`. Its new entries have initial weights and no evidence.
    """
    initial_state = lower_optimizer(algorithm, hyper).initial_state
    for table_name, fields in layout.structure.table_fields.items():
        table = state.tables[table_name]
        fallback_rows = layout.structure.get_row_starts(table_name)[:-1]
        serials = layout.arrange_by_column(table_name, layout.serial)
        roles = layout.arrange_by_column(table_name, layout.role)
        field_indices, columns = np.nonzero(serials >= table.row_versions[fallback_rows, None])
        weights = _compute_initial_weights(
            hyper,
            fields=np.take(fields, field_indices),
            serials=serials[field_indices, columns],
            is_linear=columns == 0,
            is_greenhouse=roles[field_indices, columns] == Role.GREENHOUSE,
        )
        rows = fallback_rows[field_indices]
        table.weights[rows, columns] = weights
        for plane, initial_value in zip(jax.tree.leaves(table.optimizer_state), initial_state, strict=True):
            plane[rows, columns] = initial_value
        table.row_versions[fallback_rows] = max(layout.next_serial, 1)
    is_new = layout.serial >= state.layout.next_serial
    evidence = jax.tree.map(lambda sums: np.where(is_new, 0, sums), state.evidence)
    return state.replace(layout=layout, evidence=evidence)


def adopt_state(state: State) -> State:
    """Prepare a state for in-place updates by the kernel.

    Args:
        state: A state of NumPy arrays.

    Returns:
        `state` itself if all arrays of its tables are writeable and aligned, and otherwise a copy.
    """
    is_usable = all(plane.flags.writeable and is_aligned(plane) for plane in jax.tree.leaves(state.tables))
    return state if is_usable else clone_state(state)


def clone_state(state: State, buffers: dict[str, Table] | None = None) -> State:
    """Copy a state.

    Args:
        state: The state to copy.
        buffers: Tables with the shapes of `state.tables`, to overwrite. By default, new ones are allocated.

    Returns:
        A state whose tables are aligned and share no memory with those of `state`.
    """

    def allocate_like(array: NDArray) -> NDArray:
        return allocate_aligned(array.shape, array.dtype, is_zeroed=array.ndim == 1 or array.nbytes > _LARGE_BYTES)

    tables = buffers or jax.tree.map(allocate_like, state.tables)
    for table_name, rows in _find_trained_rows(state):
        for target, source in zip(_get_planes(tables[table_name]), _get_planes(state.tables[table_name]), strict=True):
            target[rows] = source[rows]
    for table_name, table in state.tables.items():
        tables[table_name].row_versions[:] = table.row_versions
    return jax.tree.map(np.array, state.replace(tables={})).replace(tables=tables)


def commit_in_background(states: list[State]) -> None:
    """Trigger the page faults of large tables on a new thread, so that training does not wait for them.

    Args:
        states: The states whose tables are committed, in this order.
    """
    tables = [table for state in states for table in state.tables.values()]
    planes = [plane for table in tables for plane in _get_planes(table) if plane.nbytes > _LARGE_BYTES]

    def commit_planes() -> None:
        for plane in planes:
            commit_pages(plane)

    if planes:
        threading.Thread(target=commit_planes).start()


def compute_max_abs_weight(state: State) -> float:
    """Compute max |θ|, as `core.compute_max_abs_weight` does.

    Args:
        state: The model.

    Returns:
        The maximum over the tables, or infinity if any number in `state` is not finite.
    """
    magnitudes = [np.float32(0)]
    other_numbers = jax.tree.leaves((state.bias, state.bias_optimizer_state, state.evidence))
    for table_weights, *accumulators in _iterate_chunks(state):
        magnitudes += [table_weights.max(), -table_weights.min()]
        other_numbers += [extreme for chunk in accumulators for extreme in (chunk.max(), chunk.min())]
    is_finite = np.isfinite(np.concatenate([magnitudes, *other_numbers], axis=None)).all()
    return float(max(magnitudes)) if is_finite else np.inf


def decay_accumulators(state: State, factor: ArrayLike) -> State:
    """Scale the optimizer's accumulators, as `core.decay_accumulators` does.

    Args:
        state: The model. Its tables are written in place.
        factor: The scalar multiplier, in [0, 1].

    Returns:
        The state with the scaled accumulators.
    """
    for _, *accumulators in _iterate_chunks(state):
        for chunk in accumulators:
            chunk[:] = decay_sums(chunk, factor)
    bias_optimizer_state = jax.tree.map(lambda sums: decay_sums(sums, factor), state.bias_optimizer_state)
    return state.replace(bias_optimizer_state=bias_optimizer_state)


def _compute_initial_weights(
    hyper: Hyperparameters,
    fields: Int[np.ndarray, " n"],
    serials: Int[np.ndarray, " n"],
    is_linear: Bool[np.ndarray, " n"],
    is_greenhouse: Bool[np.ndarray, " n"],
) -> Float[np.ndarray, " n"]:
    """Return mean ± spread from `hyper` for n fallback weights, given the `fields` and entry `serials` of each."""

    def select_by_field(setting: ArrayLike) -> NDArray[np.float32]:
        values = np.asarray(setting, np.float32)
        return values[fields] if values.ndim else values

    def select_by_weight(linear_setting: ArrayLike, factor_setting: ArrayLike) -> NDArray[np.float32]:
        return np.where(is_linear, select_by_field(linear_setting), select_by_field(factor_setting))

    mean = select_by_weight(hyper.linear.mean, hyper.factors.mean)
    spread = select_by_weight(hyper.linear.spread, hyper.factors.spread)
    greenhouse_scale = select_by_weight(hyper.linear.greenhouse_scale, hyper.factors.greenhouse_scale)
    spread = np.where(is_greenhouse, spread * greenhouse_scale, spread)
    signs = draw_signs(np.full_like(fields, hyper.seed), fields, np.zeros_like(fields), serials)
    return signs * spread + mean


def _get_planes(table: Table) -> list[NDArray[np.float32]]:
    """Return the weights of `table`, followed by the leaves of their optimizer state."""
    return jax.tree.leaves((table.weights, table.optimizer_state))


def _find_trained_rows(state: State) -> Iterator[tuple[str, slice]]:
    """Yield (table name, row range) pairs for `state`. Every row outside these ranges is stale."""
    for table_name, table in state.tables.items():
        if table.weights.nbytes <= _LARGE_BYTES:
            yield table_name, slice(0, len(table.weights))
            continue
        starts = state.layout.structure.get_row_starts(table_name).tolist()
        for start, stop in pairwise(starts):
            trailing_stale_rows = int(np.argmax(table.row_versions[start:stop][::-1] > 0))
            yield table_name, slice(start, stop - trailing_stale_rows)


def _iterate_chunks(state: State) -> Iterator[list[NDArray[np.float32]]]:
    """Yield each chunk of the trained rows of `state`, as one view for each plane of its table."""
    for table_name, rows in _find_trained_rows(state):
        planes = [plane[rows] for plane in _get_planes(state.tables[table_name])]
        row_count = max(_ELEMENTS_PER_CHUNK // planes[0].shape[1], 1)
        for start in range(0, len(planes[0]), row_count):
            yield [plane[start : start + row_count] for plane in planes]
