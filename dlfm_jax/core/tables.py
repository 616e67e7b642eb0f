"""Finding, reading and writing the table rows of a batch.

One rule covers both new values and new entries. A weight is *stale* if its row has not been updated since its
column's entry was allocated, that is, if the entry's serial number is at least the row's version. A stale weight reads
as its field's fallback. Allocating an entry therefore writes one row for each field, never a whole table.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from dlfm_jax.core.batch import Batch
from dlfm_jax.core.sharding import read_rows, shard_arrays, take_rows, write_rows
from dlfm_jax.core.state import Table
from dlfm_jax.kernels.xla_columns import index_layout
from dlfm_jax.layout import Layout


class Selection(NamedTuple):
    """A list of rows of a table.

    Attributes:
        indices: The index of each row in the table.
        fields: The index of each row's field among the table's fields.
    """

    indices: Int[Any, " n"]
    fields: Int[np.ndarray, " n"]


class UniqueRows(NamedTuple):
    """The table rows that a batch reads, deduplicated into arrays of a static length.

    Attributes:
        selection: The rows. It also lists rows that no token reads, some of them duplicates.
        inverse_indices: For each token, the index of its row in `selection`. Tokens with equal ids have equal indices.
        fallback_indices: For each field, the index of its fallback in `selection`.
        occurrences: For each row, the sum of `Batch.weights` over the tokens that read it, without padding.
    """

    selection: Selection
    inverse_indices: Int[Array, "rows tokens"]
    fallback_indices: Int[np.ndarray, " fields"]
    occurrences: Float[Array, " n"]


class GatheredRows(NamedTuple):
    """The contents of the selected rows of a table.

    Attributes:
        selection: The rows.
        serials: The serial number of the entry in each column: 0 for the linear weight, and −1 for an unused column.
        versions: Each row's `Table.row_versions`.
        is_stale: Whether each weight is stale.
        weights: The weights, with each stale one replaced by the fallback's.
        optimizer_state: The optimizer's state, as stored.
    """

    selection: Selection
    serials: Int[Array, "n width"]
    versions: Int[Array, " n"]
    is_stale: Bool[Array, "n width"]
    weights: Float[Array, "n width"]
    optimizer_state: optax.OptState


def allocate_table(
    layout: Layout, table_name: str, optimizer: optax.GradientTransformation, mesh: Mesh | None
) -> Table:
    """Allocate one table of a state.

    Args:
        layout: The model's layout.
        table_name: A key of `Structure.table_fields`.
        optimizer: Creates the optimizer's state.
        mesh: Devices over which to shard the rows, or None.

    Returns:
        A table in which every weight is zero and stale.
    """
    row_count, width = layout.get_table_shape(table_name)
    padding = -row_count % (mesh.size if mesh else 1)
    weights = jnp.zeros((row_count + padding, width), jnp.float32)
    zeros = jnp.zeros(len(weights), jnp.int32)
    table = Table(weights, row_versions=zeros, optimizer_state=optimizer.init(weights), scratch=zeros, mesh=mesh)
    return shard_arrays(mesh, table)


def select_fallbacks(layout: Layout, table_name: str) -> Selection:
    """Select the fallback rows of a table.

    Args:
        layout: The model's layout.
        table_name: A key of `Structure.table_fields`.

    Returns:
        One row for each of the table's fields.
    """
    starts = layout.structure.get_row_starts(table_name)[:-1]
    return Selection(jnp.asarray(starts), np.arange(len(starts)))


def select_tokens(layout: Layout, table_name: str, batch: Batch) -> Selection:
    """Select the table rows of a batch, without deduplication.

    Args:
        layout: The model's layout.
        table_name: A key of `Structure.table_fields`.
        batch: The tokens of the table's fields only.

    Returns:
        One row for each token, in row-major order. An id out of range selects its field's fallback.
    """
    starts = layout.structure.get_row_starts(table_name)
    fields = np.array(batch.fields, np.int32)
    indices = _replace_unknown_ids(batch, np.diff(starts)) + starts[fields][None]
    return Selection(indices.ravel(), np.tile(fields, batch.row_count))


def find_unique_rows(table: Table, layout: Layout, table_name: str, batch: Batch) -> tuple[Table, UniqueRows]:
    """Deduplicate the ids of a batch, without sorting and with static shapes.

    The selection has two parts. The first is static and is indexed directly by id. It lists every fallback, and all
    rows of each field that has no more values than the batch has tokens of it. The second lists the tokens of the
    other fields. Each of those writes its position to its row of `Table.scratch`, and the position that remains there
    represents all tokens with that id.

    Args:
        table: The table `table_name`.
        layout: The model's layout.
        table_name: A key of `Structure.table_fields`.
        batch: The tokens of the table's fields only.

    Returns:
        `table` with its new `scratch`, and the unique rows.
    """
    starts = layout.structure.get_row_starts(table_name)
    sizes = np.diff(starts)
    fields = np.array(batch.fields, np.int32)
    ids = _replace_unknown_ids(batch, sizes)
    token_rows = ids + starts[fields][None]

    # The first part: rows that are indexed directly by id.
    is_direct = sizes <= 1 + batch.row_count * np.bincount(fields)
    direct_counts = np.where(is_direct, sizes, 1)
    direct_starts = (np.cumsum(direct_counts) - direct_counts).astype(np.int32)
    direct_fields = np.repeat(np.arange(len(sizes), dtype=np.int32), direct_counts)
    direct_rows = np.arange(len(direct_fields), dtype=np.int32) + (starts[:-1] - direct_starts)[direct_fields]

    # The second part: one row for each token of the other fields.
    indirect_columns = np.flatnonzero(~is_direct[fields])
    indirect_tokens = np.arange(batch.row_count)[:, None] * len(fields) + indirect_columns[None]
    indirect_rows = take_rows(token_rows.ravel(), indirect_tokens.ravel())
    positions = len(direct_rows) + jnp.arange(len(indirect_rows), dtype=jnp.int32)
    scratch = write_rows(table.mesh, table.scratch, indirect_rows, positions)

    selection = Selection(
        jnp.concatenate([direct_rows, indirect_rows]),
        np.concatenate([direct_fields, np.tile(fields[indirect_columns], batch.row_count)]),
    )
    is_direct_token = ids < direct_counts[fields][None]
    direct_indices = ids + direct_starts[fields][None]
    inverse_indices = jnp.where(is_direct_token, direct_indices, read_rows(table.mesh, scratch, token_rows))
    token_weights = jnp.where(batch.get_token_mask(), batch.weights[:, None], 0.0)
    occurrences = sum_by_index(token_weights, inverse_indices, len(selection.fields))
    return table.replace(scratch=scratch), UniqueRows(selection, inverse_indices, direct_starts, occurrences)


def sum_by_index(values: Float[Array, "..."], indices: Int[Array, "..."], length: int) -> Float[Array, "length ..."]:
    """Compute a segment sum.

    Args:
        values: The summands, of shape (*indices.shape, ...).
        indices: The segment of each summand. Those out of bounds are dropped.
        length: The number of segments.

    Returns:
        An array whose element i is the sum of the `values` with index i.
    """
    sums = jnp.zeros((length, *values.shape[indices.ndim :]), values.dtype)
    return sums.at[indices].add(values, mode="drop", wrap_negative_indices=False)


def gather_rows(table: Table, layout: Layout, table_name: str, selection: Selection) -> GatheredRows:
    """Read rows of a table with their optimizer state, and resolve their stale weights.

    Args:
        table: The table `table_name`.
        layout: The model's layout.
        table_name: A key of `Structure.table_fields`.
        selection: The rows to read.

    Returns:
        Their contents. Scalars in the optimizer's state, such as step counts, are passed through.
    """
    serials = take_rows(index_layout(layout).column_serials[table_name], selection.fields)
    versions, stored_weights, optimizer_state = jax.tree.map(
        lambda leaf: read_rows(table.mesh, leaf, selection.indices) if leaf.ndim else leaf,
        (table.row_versions, table.weights, table.optimizer_state),
    )
    # The padding reads row 0 twice. XLA turns a gather of one row into a slice, and copies the table to delay it.
    fallback_rows = np.pad(layout.structure.get_row_starts(table_name)[:-1], (0, 1))
    fallbacks = read_rows(table.mesh, table.weights, fallback_rows)
    is_stale = serials >= versions[:, None]
    weights = jnp.where(is_stale, take_rows(fallbacks, selection.fields), stored_weights)
    return GatheredRows(selection, serials, versions, is_stale, weights, optimizer_state)


def gather_weights(table: Table, layout: Layout, table_name: str, selection: Selection) -> Float[Array, "n width"]:
    """Read only the weights of rows of a table.

    Args:
        table: The table `table_name`. Its `row_versions` may be None, in which case no weight is stale.
        layout: The model's layout.
        table_name: A key of `Structure.table_fields`.
        selection: The rows to read.

    Returns:
        The weights, with each stale one replaced by the fallback's.
    """
    if table.row_versions is None:
        return read_rows(table.mesh, table.weights, selection.indices)
    return gather_rows(table, layout, table_name, selection).weights


def scatter_rows(table: Table, layout: Layout, rows: GatheredRows, mask: Bool[Array, " n"]) -> Table:
    """Write rows back to a table.

    Args:
        table: The table that `rows` were gathered from.
        layout: The model's layout.
        rows: The new weights and optimizer state.
        mask: Which of `rows` to write.

    Returns:
        The updated table. No weight of a written row is stale.
    """
    indices = jnp.where(mask, rows.selection.indices, len(table.weights))
    # `rows.versions` is never the larger. Unless the write depends on the read, XLA copies all of `table.row_versions`.
    versions = jnp.maximum(layout.next_serial.clip(1), rows.versions)

    def write_leaf(array: Array, update: Array) -> Array:
        return write_rows(table.mesh, array, indices, update) if array.ndim else update

    return table.replace(
        weights=write_leaf(table.weights, rows.weights),
        row_versions=write_leaf(table.row_versions, versions),
        optimizer_state=jax.tree.map(write_leaf, table.optimizer_state, rows.optimizer_state),
    )


def _replace_unknown_ids(batch: Batch, sizes: Int[np.ndarray, " fields"]) -> Int[Array, "rows tokens"]:
    """Return `batch.ids`, with 0 (the fallback) for each id outside [0, its field's size)."""
    is_known = (batch.ids >= 0) & (batch.ids < sizes[np.array(batch.fields)][None])
    return jnp.where(is_known, batch.ids, 0).astype(jnp.int32)
