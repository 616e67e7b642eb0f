"""Creating layouts and allocating entries in them. Every function runs on the host, with NumPy arrays."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from dlfm_jax.layout.slots import Layout
from dlfm_jax.layout.structure import Lengths, Role, Structure

_MAX_GROWTH_FACTOR = 6
"""Spare columns let any one block reach this multiple of the longest initial length (DLFM paper, Table I)."""
_SIMD_WIDTH = 8
"""Tables wider than half of this are padded to a multiple of it, so that their rows are whole SIMD vectors."""


def create_uniform_layout(structure: Structure) -> Layout:
    """Create the layout of the uniform model, in which every block has its initial length.

    Args:
        structure: The model's fields and blocks.

    Returns:
        A layout with no Greenhouse and no spare capacity.
    """
    return create_fixed_layout(structure, structure.lengths)


def create_fixed_layout(structure: Structure, lengths: Lengths) -> Layout:
    """Create a layout for training without search.

    Args:
        structure: The model's fields and blocks.
        lengths: The number of live entries in each block.

    Returns:
        A layout with no Greenhouse and no spare capacity.
    """
    # XLA cannot gather from an empty array, so a model whose blocks are all empty still has one free slot.
    slot_count = max(int(sum(lengths)), 1 if structure.blocks else 0)
    return _create_live_layout(structure, lengths, slot_count, 1 + structure.count_required_columns(lengths))


def searchable_layout(structure: Structure, max_entries: int = 0, lengths: Lengths | None = None) -> Layout:
    """Create a layout in which the search can change the block lengths.

    Args:
        structure: The model's fields and blocks.
        max_entries: The number of live entries to reserve slots for, if that exceeds the uniform model's.
        lengths: The number of live entries in each block. Defaults to `structure.lengths`.

    Returns:
        A layout with one Greenhouse entry in each block, and spare columns for blocks to grow into.
    """
    if lengths is None:
        lengths = structure.lengths
    uniform_entry_count = sum(structure.lengths)
    entry_capacity = max(uniform_entry_count, max_entries, int(sum(lengths)))
    uniform_columns = structure.count_required_columns(structure.lengths)
    scaled_columns = -(-uniform_columns * entry_capacity // uniform_entry_count)  # Ceiling division.
    live_columns = min(scaled_columns + _count_growth_columns(structure), entry_capacity)
    greenhouse_columns = structure.count_required_columns((1,) * len(structure.blocks))
    width = 1 + max(live_columns + greenhouse_columns, structure.count_required_columns(np.add(lengths, 1)))
    return fill_greenhouse(_create_live_layout(structure, lengths, entry_capacity + len(structure.blocks), width))


def compact_layout(layout: Layout, max_entries: int) -> Layout:
    """Recreate a searchable layout with a smaller pool of slots.

    Args:
        layout: The layout whose block lengths and spare rows are kept.
        max_entries: The number of live entries to reserve slots for, if that exceeds the current number.

    Returns:
        A layout with newly allocated entries and a full Greenhouse. It is no wider than `layout`.
    """
    structure = layout.structure
    lengths = layout.lengths()
    width = min(1 + structure.count_required_columns(lengths + 1) + _count_growth_columns(structure), layout.width)
    slot_count = max(max_entries, int(lengths.sum())) + len(structure.blocks)
    compacted = fill_greenhouse(_create_live_layout(structure, lengths, slot_count, width))
    return compacted.replace(spare_rows=layout.spare_rows)


def create_empty_layout(structure: Structure, slot_count: int, width: int) -> Layout:
    """Create a layout in which every slot is free.

    Args:
        structure: The model's fields and blocks.
        slot_count: The minimum number of slots.
        width: The minimum number of columns of the private table.

    Returns:
        The layout. Both sizes are rounded up so that table rows are whole SIMD vectors.
    """
    if structure.shared:  # The shared table has the linear column and one column for each slot.
        slot_count = _pad_width(1 + slot_count) - 1
    zeros = np.zeros(slot_count, np.int32)
    return Layout(
        role=zeros,
        block=zeros,
        columns=np.zeros((slot_count, 2), np.int32),
        serial=zeros,
        gradient_scale=None,
        next_serial=np.int32(0),
        spare_rows=np.zeros(len(structure.sizes), np.int32),
        structure=structure,
        width=_pad_width(width),
    )


def allocate_entries(layout: Layout, blocks: Int[np.ndarray, " n"], role: Role) -> Layout:
    """Allocate new entries, each in the first free slot and the first free column of each of its private fields.

    Args:
        layout: The current layout. It is not modified.
        blocks: The block of each new entry. An entry for which no slot or no column is free is skipped.
        role: The role of the new entries.

    Returns:
        The layout with the new entries, which have increasing serial numbers and a gradient scale of 1.
    """
    roles = np.array(layout.role)
    slot_blocks = np.array(layout.block)
    columns = np.array(layout.columns)
    serials = np.array(layout.serial)
    next_serial = int(layout.next_serial)
    block_fields = layout.structure.block_fields

    is_occupied = roles != Role.FREE
    is_column_used = np.zeros((len(layout.structure.private_fields) + 1, layout.width), bool)
    is_column_used[block_fields[slot_blocks[is_occupied]], columns[is_occupied]] = True
    is_column_used[:, 0] = True  # The linear weight.
    free_slots = list(np.flatnonzero(~is_occupied)[::-1])

    for block in blocks:
        is_column_used[-1] = False  # The last row corresponds to the padding of `block_fields`, and never fills up.
        fields = block_fields[block]
        if not free_slots or is_column_used[fields].all(axis=1).any():
            continue
        slot = free_slots.pop()
        roles[slot] = role
        slot_blocks[slot] = block
        serials[slot] = next_serial
        columns[slot] = is_column_used[fields].argmin(axis=1)
        is_column_used[fields, columns[slot]] = True
        next_serial += 1

    gradient_scale = layout.gradient_scale
    if gradient_scale is not None:
        gradient_scale = np.where(serials >= layout.next_serial, np.float32(1), gradient_scale)
    return layout.replace(
        role=roles,
        block=slot_blocks,
        columns=columns,
        serial=serials,
        gradient_scale=gradient_scale,
        next_serial=np.int32(next_serial),
        searchable=layout.searchable or bool((roles == Role.GREENHOUSE).any()),
    )


def fill_greenhouse(layout: Layout) -> Layout:
    """Allocate a Greenhouse entry for each block that has none (DLFM paper, V-C).

    Args:
        layout: The current layout.

    Returns:
        The layout with the new entries. A block for which no slot or no column is free gets none.
    """
    blocks_with_candidate = layout.block[layout.role == Role.GREENHOUSE]
    blocks_without_candidate = np.setdiff1d(np.arange(len(layout.structure.blocks)), blocks_with_candidate)
    return allocate_entries(layout, blocks_without_candidate, Role.GREENHOUSE)


def add_spare_rows(layout: Layout) -> Layout:
    """Round up each field's row count by at most 25%, so that a growing vocabulary seldom changes a table's shape.

    Args:
        layout: The current layout. Its existing spare rows are disregarded.

    Returns:
        The layout with the rounded `structure.sizes` and the matching `spare_rows`.
    """
    used_sizes = layout.used.sizes
    padded_sizes = []
    for size in used_sizes:
        granularity = 1 << max(size.bit_length() - 3, 0)
        padded_sizes.append(size + -size % granularity)
    return layout.replace(
        structure=replace(layout.structure, sizes=tuple(padded_sizes)),
        spare_rows=np.subtract(padded_sizes, used_sizes, dtype=np.int32),
    )


def _create_live_layout(structure: Structure, lengths: Lengths, slot_count: int, width: int) -> Layout:
    """Return a layout of at least `slot_count` slots and `width` columns, with `lengths` live entries per block."""
    blocks = np.repeat(np.arange(len(structure.blocks)), np.asarray(lengths, int))
    return allocate_entries(create_empty_layout(structure, slot_count, width), blocks, Role.LIVE)


def _count_growth_columns(structure: Structure) -> int:
    """Return the spare columns that the longest block of `structure` needs to grow by `_MAX_GROWTH_FACTOR`."""
    return (_MAX_GROWTH_FACTOR - 1) * max(structure.lengths)


def _pad_width(width: int) -> int:
    """Round `width` up to a multiple of `_SIMD_WIDTH`, unless it is at most half of that."""
    return width if width <= _SIMD_WIDTH // 2 else width + -width % _SIMD_WIDTH
