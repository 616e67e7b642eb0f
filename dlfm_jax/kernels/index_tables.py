"""The index tables that describe a model to the kernels, which contain no model-specific code.

A kernel works on a *tile* of `LANES` rows at a time. It sums each field's table rows into *cells*: one vector for each
column, with a lane for each row of the tile. A private field has its own cells. All shared fields add into the same
cells, and so do all linear-only fields. An entry's term is a product of cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.kernels.simd import ELEMENT_BYTES, LANES
from dlfm_jax.layout.entries import Entries
from dlfm_jax.layout.structure import Role, Structure

LIVE = int(Role.LIVE)
PAIR, TRIPLE, SELF_INTERACTION = range(3)
"""The kinds of term, for the cells (a, b, c): a·b; a·b·c; and ½(a² − b), where b sums the squares of a's summands."""
_MAX_CACHED_BYTES = 1 << 14

FIELD = np.dtype(
    [
        ("size", np.int64),  # The number of rows.
        ("width", np.int64),  # The number of leading columns that are in use.
        ("row_bytes", np.int64),
        ("weights", np.int64),  # The address of the weights.
        ("versions", np.int64),  # The address of the row versions, or 0 if no weight is stale.
        ("first_cell", np.int64),
        ("first_square_cell", np.int64),  # Where the squares are summed, or 0 if no term needs them.
        ("newest_serial", np.int64),  # A row whose version is at most this has stale weights.
        ("is_large", np.bool_),  # Whether the rows are too many to stay in the cache, and so are prefetched.
        ("is_first_summand", np.bool_),  # Whether no earlier field has the same cells.
    ],
    align=True,
)


class FieldArrays(NamedTuple):
    """One field's arrays, each C-contiguous with a row for each id.

    Attributes:
        weights: float32 of shape (size, width).
        versions: int32 of shape (size,): the next serial when each row was last updated. None if no weight is stale.
    """

    weights: NDArray[np.float32]
    versions: NDArray[np.int32] | None = None


class IndexTables(NamedTuple):
    """A model, as the kernels read it. It holds the addresses of `FieldArrays`, which the caller must keep alive.

    Attributes:
        fields: A `FIELD` record for each field.
        cell_serials: The serial of each cell's entry: 0 for a linear weight, and −1 for an unused column.
        cell_scales: The factor on each cell's gradient.
        linear_cells: The cells that are added to the logit.
        unused_cells: The cells that nothing reads, whose gradient is 0.
        entry_cells: The three cells of each entry, of shape (entries, 3), as offsets in elements.
        entry_indices: Each entry's index in the `Entries` that the tables were built from.
        segments: (start, stop, kind of term, role) for each run of entries with the same kind and role.
        cell_count: The number of cells.
    """

    fields: NDArray[np.void]
    cell_serials: NDArray[np.int32]
    cell_scales: NDArray[np.float32]
    linear_cells: NDArray[np.uint32]
    unused_cells: NDArray[np.uint32]
    entry_cells: NDArray[np.uint32]
    entry_indices: NDArray[np.uint32]
    segments: NDArray[np.int64]
    cell_count: int


def build_index_tables(structure: Structure, entries: Entries, arrays: Sequence[FieldArrays]) -> IndexTables:
    """Build the index tables of a model whose terms follow from its structure alone.

    A term is the product of its block's private factors and of the sum of the shared ones. In a block without private
    fields it is the interaction of the shared tokens with each other.

    Args:
        structure: The fields and blocks.
        entries: The entries, with the columns that they read.
        arrays: Each field's weights.

    Returns:
        The tables, which hold the addresses of `arrays` but no reference to them.

    Raises:
        ValueError: If an array has another dtype or shape than expected, or an entry is out of range.
    """
    entries.validate(structure)
    private_count = len(structure.private_fields)
    shared_group, square_group, linear_group = range(private_count, private_count + 3)
    field_groups = np.full(len(structure.sizes), linear_group)
    field_groups[list(structure.private_fields)] = np.arange(private_count)
    field_groups[list(structure.shared)] = shared_group

    # An entry has up to two private factors and a shared one. Each factor is a column of a group of cells.
    groups = np.column_stack([structure.block_fields[entries.block], np.full(len(entries.block), shared_group)])
    columns = np.column_stack([entries.private_columns, entries.shared_column]).astype(np.int64)
    is_factor = groups < private_count
    is_factor[:, 2] = bool(structure.shared)
    is_self = ~is_factor[:, 0]
    factor_entries = is_factor.nonzero()[0]
    widths = np.ones(private_count + 3, np.int64)
    np.maximum.at(widths, groups[is_factor], columns[is_factor] + 1)
    widths[square_group] = widths[shared_group] if is_self.any() else 1
    starts = np.cumulative_sum(widths + -widths % LANES, include_initial=True)
    cells = np.where(is_factor, starts[groups] + columns, 0)

    serials = np.full(starts[-1], -1, np.int32)
    serials[starts[:-1]] = 0
    serials[cells[is_factor]] = entries.serial[factor_entries]
    scales = np.ones(starts[-1], np.float32)
    scales[cells[is_factor]] = entries.gradient_scale[factor_entries]
    is_linear = np.zeros(starts[-1], bool)
    is_linear[starts[field_groups if structure.linear else field_groups[list(structure.linear_only)]]] = True
    is_used = is_linear.copy()
    is_used[cells[is_factor]] = True

    cells[:, 1] = np.where(is_factor[:, 1], cells[:, 1], cells[:, 2])
    cells[is_self, :2] = starts[[shared_group, square_group]] + columns[is_self, 2:]
    is_used[cells[is_self, 1]] = True
    kinds = np.where(is_self, SELF_INTERACTION, np.where(is_factor[:, 1] & is_factor[:, 2], TRIPLE, PAIR))
    order = np.lexsort((cells[:, 0], kinds, entries.role))

    fields = _describe_fields(arrays, widths[field_groups])
    fields["first_cell"] = starts[field_groups]
    fields["first_square_cell"][field_groups == shared_group] = starts[square_group] if is_self.any() else 0
    fields["newest_serial"] = np.maximum.reduceat(serials, starts[:-1])[field_groups]
    fields["is_first_summand"][np.unique(field_groups, return_index=True)[1]] = True
    return IndexTables(
        fields,
        cell_serials=serials,
        cell_scales=scales,
        linear_cells=(LANES * np.flatnonzero(is_linear)).astype(np.uint32),
        unused_cells=(LANES * np.flatnonzero(~is_used)).astype(np.uint32),
        entry_cells=(LANES * cells[order]).astype(np.uint32),
        entry_indices=order.astype(np.uint32),
        segments=_find_segments(kinds[order], entries.role[order]),
        cell_count=int(starts[-1]),
    )


def _find_segments(kinds: NDArray[np.integer], roles: NDArray[np.integer]) -> NDArray[np.int64]:
    """Return (start, stop, kind, role) for each run of entries with equal `kinds` and `roles`."""
    is_boundary = np.ones(len(kinds) + 1, bool)
    is_boundary[1:-1] = (kinds[1:] != kinds[:-1]) | (roles[1:] != roles[:-1])
    boundaries = np.flatnonzero(is_boundary)
    starts = boundaries[:-1]
    return np.stack([starts, boundaries[1:], kinds[starts], roles[starts]], axis=1, dtype=np.int64)


def get_address(array: NDArray, dtype: type, shape: tuple[int, ...]) -> int:
    """Check an array that a kernel will access by its address.

    Args:
        array: The array.
        dtype: The expected dtype.
        shape: The expected shape.

    Returns:
        The address of the first element.

    Raises:
        ValueError: If `array` is not C-contiguous, or has another dtype or shape.
    """
    if array.dtype != dtype or array.shape != shape or not array.flags.c_contiguous:
        raise ValueError(
            f"an array has dtype {array.dtype} and shape {array.shape}; "
            f"expected a C-contiguous one of {np.dtype(dtype)} and {shape}"
        )
    return array.ctypes.data


def _describe_fields(arrays: Sequence[FieldArrays], widths: NDArray[np.int64]) -> NDArray[np.void]:
    """Return `FIELD` records with the sizes and addresses of `arrays`, whose first `widths` columns are in use."""
    shapes = np.array([field.weights.shape for field in arrays])
    if shapes.shape != (len(widths), 2) or (widths > shapes[:, 1]).any() or not shapes.all():
        raise ValueError(
            f"the weights have the shapes {shapes.tolist()}; "
            f"expected non-empty matrices with at least {widths.tolist()} columns"
        )
    fields = np.zeros(len(widths), FIELD)
    fields["size"] = shapes[:, 0]
    fields["width"] = np.minimum(widths + -widths % LANES, shapes[:, 1])
    fields["row_bytes"] = shapes[:, 1] * ELEMENT_BYTES
    fields["is_large"] = fields["size"] * fields["row_bytes"] > _MAX_CACHED_BYTES
    fields["weights"] = [get_address(weights, np.float32, weights.shape) for weights, _ in arrays]
    fields["versions"] = [
        0 if versions is None else get_address(versions, np.int32, weights.shape[:1]) for weights, versions in arrays
    ]
    return fields
