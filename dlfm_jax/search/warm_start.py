"""Educated Model Initialisation (DLFM paper, IX): initialising a model from one with other fields or another size.

`allocate` computes the new block lengths, and `educated_init` copies the source model into a layout of those lengths.
Neither modifies the source. If the fields and the size are unchanged, so is every prediction.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int, Shaped

from dlfm_jax import core
from dlfm_jax.core import Algorithm, DenseWeights, Hyperparameters, State, Table
from dlfm_jax.core.backends import BACKENDS
from dlfm_jax.core.coupling import create_initial_matrix
from dlfm_jax.core.host_state import allocate_state
from dlfm_jax.core.update import MIN_ACCUMULATOR
from dlfm_jax.layout import Layout, Role, Structure, compact_layout

NEW_ENTRY_GRADIENT_SCALE = 0.25
"""The factor on the gradients of entries that a warm start adds.

A trained model has small residuals, and with unscaled gradients new entries add more noise than they remove. Under
AdaGrad the factor equals an initial accumulator 16 times as large, so only their first steps are smaller.
"""

_WEIGHTS_PER_COPY = 1 << 16
"""Copying whole rows, in chunks that fit the CPU cache, is several times as fast as indexing on both axes."""


class Origin(NamedTuple):
    """The correspondence between a field of the new model and a field of the source model.

    Attributes:
        field: The index of the source's field.
        rows: For each id of the new field, the id in the source's field, or -1 for a new value. The first is 0, the
            fallback's id.
    """

    field: int
    rows: Int[np.ndarray, " ids"]


type Origins = Sequence[Origin | None]
"""An `Origin` for each field of the new model, or None for a field that the source does not have."""


def allocate(
    source: State, structure: Structure, origins: Origins, source_fraction: float = 1.0, fraction: float = 1.0
) -> Int[np.ndarray, " blocks"]:
    """Compute the new model's block lengths, in the proportions that the source's search reached.

    A block's *nominal length* is its initial length times its model's budget fraction. A block that the source also
    has keeps its ratio of actual to nominal length. Any other block gets its nominal length. The lengths are rounded
    down, and the remaining entries go to the largest remainders, with ties broken by the benefit of the next entry.

    Args:
        source: The trained model.
        structure: The new model's fields and blocks.
        origins: The source's field for each field of `structure`.
        source_fraction: The source's budget, as a fraction of its uniform model.
        fraction: The new model's budget, as a fraction of its uniform model.

    Returns:
        The length of each block of `structure`.
    """
    layout, evidence = jax.device_get((source.layout, source.evidence))
    benefits = evidence.compute_mean_benefits()
    source_lengths = layout.lengths()
    target_lengths = np.multiply(structure.lengths, fraction, dtype=float)
    next_benefits = np.zeros(len(structure.blocks))
    for block, source_block in _match_blocks(layout.structure, structure, origins).items():
        nominal_length = layout.structure.lengths[source_block] * source_fraction
        if nominal_length:
            target_lengths[block] = source_lengths[source_block] * target_lengths[block] / nominal_length
        else:
            target_lengths[block] += source_lengths[source_block]
        excess_slots = _sort_block_slots(layout, benefits, source_block)[int(target_lengths[block]) :]
        if len(excess_slots):
            next_benefits[block] = benefits[excess_slots[0]]

    target_lengths = target_lengths.round(6)
    lengths = target_lengths.astype(np.int64)
    remaining_count = int(target_lengths.sum().round(3)) - lengths.sum()
    remainders = (target_lengths % 1).round(6)
    lengths[np.lexsort((-next_benefits, -remainders))[:remaining_count]] += 1
    return lengths


def educated_init(
    algorithm: Algorithm,
    hyper: Hyperparameters,
    source: State,
    layout: Layout,
    origins: Origins,
    mesh: Mesh | None = None,
) -> State:
    """Initialise a model from a trained one.

    Each block keeps its entries of highest benefit, with their weights, optimizer state and evidence. A block that
    becomes longer takes its Greenhouse entry first, and then new entries. New entries, values and fields are
    initialised as in any model, except that new entries' gradients are scaled by `NEW_ENTRY_GRADIENT_SCALE`.

    Args:
        algorithm: The model, the optimizer and the backend.
        hyper: The new model's hyperparameters.
        source: The trained model, which is not modified.
        layout: The new model's layout, usually with the lengths from `allocate`.
        origins: The source's field for each field of `layout`.
        mesh: The devices to shard the tables over, as in `core.init`.

    Returns:
        The new model's state.

    Raises:
        ValueError: If an origin names a field of another table, has the wrong number of rows, or does not start with 0.
    """
    state = _copy_state(algorithm, hyper, core.to_host(source), layout, origins)
    return _initialize_new_entries(algorithm, hyper, state, mesh)


def compact_state(algorithm: Algorithm, hyper: Hyperparameters, state: State, max_entries: int) -> State:
    """Move a model to a layout with fewer slots, which makes each step cheaper and changes no prediction.

    Args:
        algorithm: The model, the optimizer and the backend.
        hyper: The hyperparameters, which determine the initial weights of new Greenhouse entries.
        state: A model with a Greenhouse. It is consumed: do not use it afterwards.
        max_entries: The number of live entries that the new layout must hold, in addition to its Greenhouse.

    Returns:
        The state in the new layout.
    """
    old_layout = jax.device_get(state.layout)
    origins = [Origin(field, np.arange(size)) for field, size in enumerate(old_layout.used.sizes)]
    compacted = _copy_state(algorithm, hyper, core.to_host(state), compact_layout(old_layout, max_entries), origins)
    for array in jax.tree.leaves(state.tables):  # Free the device's old tables before transferring the new ones.
        if isinstance(array, jax.Array):
            array.delete()
    # This is not a warm start, so the gradients of new Greenhouse entries are not scaled down.
    is_copied = compacted.layout.serial < old_layout.next_serial
    layout = compacted.layout.with_gradient_scales(np.where(is_copied, compacted.layout.get_gradient_scales(), 1))
    return _initialize_new_entries(algorithm, hyper, compacted.replace(layout=layout), state.mesh)


def _initialize_new_entries(algorithm: Algorithm, hyper: Hyperparameters, state: State, mesh: Mesh | None) -> State:
    """Transfer the host `state` to the backend and `mesh`, and initialise the entries that were not copied."""
    backend = BACKENDS[algorithm.backend]
    return backend.apply_layout(algorithm, hyper, backend.from_host(state, mesh), state.layout)


def _copy_state(algorithm: Algorithm, hyper: Hyperparameters, source: State, layout: Layout, origins: Origins) -> State:
    """Return a host state for `layout` with all that `origins` maps from `source`. Its other weights are stale."""
    source_slots = _match_slots(source, layout, origins)
    layout = _assign_serials(source.layout, layout, source_slots)
    tables = allocate_state(algorithm, hyper, layout).tables
    for field, origin in enumerate(origins):
        if origin is not None:
            _copy_field(source, origin, tables, layout, field, source_slots)
    evidence = jax.tree.map(lambda sums: _take_or_zero(sums, source_slots), source.evidence)
    coupling = None
    if source.coupling is not None:
        coupling = _copy_coupling(source.layout, source.coupling, layout, origins, source_slots)
    return State(layout, tables, source.bias, source.bias_optimizer_state, evidence, coupling)


def _match_blocks(source: Structure, structure: Structure, origins: Origins) -> dict[int, int]:
    """Map each block of `structure` to the block of `source` that has the same fields under `origins`, if any."""
    source_blocks = {frozenset(fields): block for block, fields in enumerate(source.blocks)}
    source_fields = [-1 if origin is None else origin.field for origin in origins]
    keys = (frozenset(source_fields[field] for field in fields) for fields in structure.blocks)
    return {block: source_blocks[key] for block, key in enumerate(keys) if key in source_blocks}


def _sort_block_slots(layout: Layout, benefits: Float[np.ndarray, " slots"], block: int) -> Int[np.ndarray, " entries"]:
    """Return the live slots of `block` in descending order of `benefits` (V-B), followed by its Greenhouse slot."""
    slots = np.flatnonzero((layout.block == block) & (layout.role != Role.FREE))
    return slots[np.lexsort((-benefits[slots], layout.role[slots]))]


def _match_slots(source: State, layout: Layout, origins: Origins) -> Int[np.ndarray, " slots"]:
    """Return the slot of `source` that each slot of `layout` copies, or -1.

    The best of a block's entries that do not fit its live slots goes to its Greenhouse slot.
    """
    source_slots = np.full(len(layout.role), -1)
    benefits = source.evidence.compute_mean_benefits()
    for block, source_block in _match_blocks(source.layout.structure, layout.structure, origins).items():
        candidates = _sort_block_slots(source.layout, benefits, source_block)
        for role in (Role.LIVE, Role.GREENHOUSE):
            slots = np.flatnonzero((layout.block == block) & (layout.role == role))[: len(candidates)]
            source_slots[slots] = candidates[: len(slots)]
            unassigned = candidates[len(slots) :]
            candidates = unassigned[np.argsort(-benefits[unassigned], kind="stable")]
    return source_slots


def _assign_serials(source: Layout, layout: Layout, source_slots: Int[np.ndarray, " slots"]) -> Layout:
    """Return `layout` with the serials and gradient scales of `source` at `source_slots`, and new ones elsewhere."""
    is_copied = source_slots >= 0
    is_new = ~is_copied & (layout.role != Role.FREE)
    new_serials = source.next_serial + np.cumsum(is_new) - 1
    serials = np.where(is_copied, _take_or_zero(source.serial, source_slots), new_serials)
    layout = layout.replace(serial=serials.astype(np.int32), next_serial=np.int32(source.next_serial + is_new.sum()))
    source_scales = _take_or_zero(source.get_gradient_scales(), source_slots)
    return layout.with_gradient_scales(np.where(is_copied, source_scales, NEW_ENTRY_GRADIENT_SCALE))


def _take_or_zero(array: Shaped[np.ndarray, " n"], indices: Int[np.ndarray, " m"]) -> Shaped[np.ndarray, " m"]:
    """Return `array[indices]`, with 0 where an index is -1."""
    return np.append(array, array.dtype.type(0))[indices]


def _copy_field(
    source: State,
    origin: Origin,
    tables: dict[str, Table],
    layout: Layout,
    field: int,
    source_slots: Int[np.ndarray, " slots"],
) -> None:
    """Copy the rows that `origin` maps and the columns that `source_slots` maps from `source` to `field` in `tables`.

    The row versions are copied unchanged, which marks the other columns of those rows as stale.
    """
    location = layout.locate_field(field, np.flatnonzero(source_slots >= 0))
    source_location = source.layout.locate_field(origin.field, source_slots[location.slots])
    row_count = location.rows.stop - location.rows.start
    if location.table != source_location.table or len(origin.rows) != row_count or origin.rows[0] != 0:
        raise ValueError(
            f"origins[{field}] has the table '{source_location.table}' and {len(origin.rows)} rows that start with "
            f"{np.asarray(origin.rows[:1]).tolist()}; expected the table '{location.table}' and a row for each value: "
            f"{row_count} rows that start with the fallback, [0]."
        )
    copied_ids = np.flatnonzero(origin.rows >= 0)
    rows = location.rows.start + copied_ids
    source_rows = source_location.rows.start + origin.rows[copied_ids]
    table = tables[location.table]
    source_table = source.tables[source_location.table]
    table.row_versions[rows] = source_table.row_versions[source_rows]

    source_columns = np.full(table.weights.shape[1], -1)
    source_columns[location.columns] = source_location.columns
    chunk_length = max(_WEIGHTS_PER_COPY // len(source_columns), 1)
    arrays = jax.tree.leaves((table.weights, table.optimizer_state))
    source_arrays = jax.tree.leaves((source_table.weights, source_table.optimizer_state))
    for array, source_array in zip(arrays, source_arrays, strict=True):
        if not array.ndim:
            array[...] = source_array
            continue
        for start in range(0, len(rows), chunk_length):
            chunk = slice(start, start + chunk_length)
            values = source_array[source_rows[chunk]].take(source_columns, axis=1)
            values[:, source_columns < 0] = 0
            array[rows[chunk]] = values


def _copy_coupling(
    source_layout: Layout,
    source_coupling: DenseWeights,
    layout: Layout,
    origins: Origins,
    source_slots: Int[np.ndarray, " slots"],
) -> DenseWeights:
    """Return the coupling for `layout`, from `source_coupling` where it has both the row and the column."""
    source_indices = source_slots
    if layout.structure.coupling == "fields":
        shared_origins = (origins[field] for field in layout.structure.shared)
        source_indices = np.array(
            [-1 if origin is None else source_layout.structure.shared.index(origin.field) for origin in shared_origins]
        )
    is_copied = np.outer(source_indices >= 0, source_indices >= 0)
    source_cells = np.ix_(source_indices, source_indices)
    weights = np.where(is_copied, source_coupling.weights[source_cells], create_initial_matrix(layout))
    optimizer_state = jax.tree.map(
        lambda sums: np.where(is_copied, sums[source_cells], MIN_ACCUMULATOR), source_coupling.optimizer_state
    )
    return DenseWeights(weights, optimizer_state)
