"""The forward pass over one tile: from token vectors to cells, and from cells to logits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.kernels.compilation import compile_function, compile_inline
from dlfm_jax.kernels.index_tables import LIVE, PAIR, TRIPLE, IndexTables
from dlfm_jax.kernels.memory import CACHE_LINE_BYTES, allocate_aligned
from dlfm_jax.kernels.simd import (
    ELEMENT_BYTES,
    LANES,
    Vector,
    as_int32_pointer,
    broadcast,
    load_bounded,
    load_integers,
    load_transposed,
    load_vector,
    prefetch_address,
    select_at_least,
    store_vector,
)
from dlfm_jax.kernels.tiles import Tiles

_PREFETCH_DISTANCE = 3


class ForwardBuffers(NamedTuple):
    """The workspace of one thread.

    Attributes:
        cells: The cells of one tile, of shape (cells, LANES).
        rows: For each lane, the current weights of a table row that has stale ones, of shape (LANES, width).
        addresses: For each lane, the address of its current weights, of shape (LANES,).
    """

    cells: NDArray[np.float32]
    rows: NDArray[np.float32]
    addresses: NDArray[np.int64]


def allocate_forward_buffers(tables: IndexTables) -> ForwardBuffers:
    """Allocate one thread's workspace.

    Args:
        tables: The model's index tables.

    Returns:
        Buffers that are large enough for any tile of the model.
    """
    width = -(-int(tables.fields["width"].max()) // LANES) * LANES
    return ForwardBuffers(
        allocate_aligned((tables.cell_count, LANES)), allocate_aligned((LANES, width)), np.empty(LANES, np.int64)
    )


@compile_inline
def prefetch_rows(addresses: tuple[int, ...], start: int, width: int) -> None:
    """Start loading table rows into the cache.

    Args:
        addresses: The address of each row.
        start: The index in `addresses` of the first row to load.
        width: The number of elements to load from each row.
    """
    last_byte = ELEMENT_BYTES * width - 1
    for line in range(last_byte // CACHE_LINE_BYTES + 1):
        for index in range(start, len(addresses)):
            prefetch_address(addresses[index] + CACHE_LINE_BYTES * line)
    for index in range(start, len(addresses)):
        prefetch_address(addresses[index] + last_byte)


@compile_inline
def read_weights(tables: IndexTables, field: np.void, address: int, version: int, column: int) -> Vector:
    """Load `LANES` weights of one table row.

    Args:
        tables: The model's index tables.
        field: The row's `FIELD` record.
        address: The address of the row.
        version: The row's version.
        column: The first column to load.

    Returns:
        The weights, with each stale one replaced by the fallback's.
    """
    stored, fallback = load_bounded((address, field["weights"]), column, field["width"])
    serials = load_vector(tables.cell_serials, field["first_cell"] + column)
    return select_at_least(serials, broadcast(version), fallback, stored)


@compile_function
def gather_tile(tables: IndexTables, tiles: Tiles, tile: int, buffers: ForwardBuffers) -> None:
    """Set the cells to the sums of x·v over a tile's tokens, and to the sums of (x·v)² where a term needs them.

    Here x is a token's value, and v is its table row.

    Args:
        tables: The model's index tables.
        tiles: The tokens.
        tile: The index of the tile.
        buffers: The thread's workspace, whose `cells` receive the result.
    """
    cells = buffers.cells
    zero = broadcast(0.0)
    last_vector = np.int64(tiles.starts[len(tiles.starts) - 1]) - 1
    previous_index = -1
    for vector in range(np.int64(tiles.starts[tile]), np.int64(tiles.starts[tile + 1])):
        _prefetch_token_vector(tables, tiles, np.minimum(vector + _PREFETCH_DISTANCE, last_vector))
        index = tiles.fields[np.uint64(vector)]
        field = tables.fields[index]
        is_first = field["is_first_summand"] and index != previous_index
        previous_index = index
        width = field["width"]
        first_cell = field["first_cell"]
        first_square_cell = field["first_square_cell"]
        addresses = locate_weights(tables, tiles, vector, buffers)
        values = load_vector(tiles.values, LANES * vector)
        if is_first and not first_square_cell:
            for column in range(0, width, LANES):
                columns = load_transposed(addresses, column, width)
                for offset in range(LANES):
                    store_vector(cells, LANES * (first_cell + column + offset), values * columns[offset])
            continue
        for column in range(0, width, LANES):
            columns = load_transposed(addresses, column, width)
            for offset in range(LANES):
                scaled = values * columns[offset]
                cell = LANES * (first_cell + column + offset)
                store_vector(cells, cell, (zero if is_first else load_vector(cells, cell)) + scaled)
                if first_square_cell:
                    cell = LANES * (first_square_cell + column + offset)
                    store_vector(cells, cell, (zero if is_first else load_vector(cells, cell)) + scaled * scaled)


@compile_inline
def _prefetch_token_vector(tables: IndexTables, tiles: Tiles, vector: int) -> None:
    """Prefetch the table rows and row versions of token vector `vector` of `tiles`, if its field is large."""
    field = tables.fields[tiles.fields[np.uint64(vector)]]
    if field["is_large"]:
        prefetch_rows(
            load_integers(tiles.ids, LANES * vector, LANES, field["row_bytes"], field["weights"]), 0, field["width"]
        )
        if field["versions"]:
            addresses = load_integers(tiles.ids, LANES * vector, LANES, ELEMENT_BYTES, field["versions"])
            for lane in range(LANES):
                prefetch_address(addresses[lane])


@compile_inline
def locate_weights(tables: IndexTables, tiles: Tiles, vector: int, buffers: ForwardBuffers) -> tuple[int, ...]:
    """Find the current weights of each token in a token vector.

    Args:
        tables: The model's index tables.
        tiles: The tokens.
        vector: The index of the token vector.
        buffers: The thread's workspace. A row that has stale weights is resolved into `buffers.rows`.

    Returns:
        `LANES` addresses, which are valid until the next call with the same `buffers`.
    """
    field = tables.fields[tiles.fields[np.uint64(vector)]]
    ids = load_integers(tiles.ids, LANES * vector, LANES, 1, 0)
    is_stale = False
    if field["versions"]:
        for lane in range(LANES):
            is_stale |= as_int32_pointer(field["versions"])[ids[lane]] <= field["newest_serial"]
    if not is_stale:
        return load_integers(tiles.ids, LANES * vector, LANES, field["row_bytes"], field["weights"])
    for lane in range(LANES):
        value_id = tiles.ids[np.uint64(LANES * vector + lane)]
        version = as_int32_pointer(field["versions"])[value_id]
        address = field["weights"] + (value_id if version > 0 else 0) * field["row_bytes"]
        if 0 < version <= field["newest_serial"]:
            copy = np.int64(buffers.rows.ctypes.data) + lane * buffers.rows.strides[0]
            for column in range(0, field["width"], LANES):
                store_vector(copy, column, read_weights(tables, field, address, version, column))
            address = copy
        buffers.addresses[lane] = address
    return load_integers(buffers.addresses, 0, LANES, 1, 0)


@compile_inline
def compute_term(kind: int, entry_cells: NDArray, entry: int, cells: NDArray) -> Vector:
    """Compute one entry's contribution to the logits of a tile.

    Args:
        kind: `PAIR`, `TRIPLE` or `SELF_INTERACTION`.
        entry_cells: `IndexTables.entry_cells`, of shape (entries, 3).
        entry: The index of the entry in `entry_cells`.
        cells: The tile's cells, of shape (cells, LANES).

    Returns:
        The term for each row of the tile.
    """
    first_cell, second_cell, third_cell = load_integers(entry_cells, 3 * entry, 3, 1, 0)
    first = load_vector(cells, first_cell)
    second = load_vector(cells, second_cell)
    if kind == PAIR:
        return first * second
    if kind == TRIPLE:
        return first * second * load_vector(cells, third_cell)
    return broadcast(0.5) * (first * first - second)


@compile_function
def sum_live_terms(tables: IndexTables, cells: NDArray) -> Vector:
    """Sum the linear weights and the live entries' terms.

    Args:
        tables: The model's index tables.
        cells: The tile's cells, of shape (cells, LANES).

    Returns:
        The logit of each row of the tile, without the bias.
    """
    # Rotating four partial sums hides the latency of an addition.
    first = second = third = fourth = broadcast(0.0)
    for cell in tables.linear_cells:
        first, second, third, fourth = second, third, fourth, first + load_vector(cells, cell)
    for segment in range(len(tables.segments)):
        start, stop, kind, role = load_integers(tables.segments, 4 * segment, 4, 1, 0)
        if role == LIVE:
            for entry in range(start, stop):
                term = compute_term(kind, tables.entry_cells, entry, cells)
                first, second, third, fourth = second, third, fourth, first + term
    return (first + second) + (third + fourth)
