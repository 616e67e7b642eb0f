"""Arranging the tokens of encoded rows in tiles of `LANES` rows, and checking every id."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from dlfm_jax.errors import DlfmError
from dlfm_jax.kernels.compilation import compile_inline, compile_kernel
from dlfm_jax.kernels.memory import as_read_only
from dlfm_jax.kernels.simd import LANES, broadcast, store_vector
from dlfm_jax.layout.structure import Structure


class TokenRows(NamedTuple):
    """Rows of tokens without padding. A token whose value is 0 is absent.

    Attributes:
        ids: The first token of each field, int32 of shape (rows, fields).
        values: The values of those tokens, float32 of the same shape. With no rows, every value is 1.
        extra_offsets: Row i has the extra tokens `extra_offsets[i]:extra_offsets[i + 1]`. Empty if no row has any.
        extra_fields: The field of each extra token.
        extra_ids: Its id.
        extra_values: Its value.
    """

    ids: NDArray[np.int32]
    values: NDArray[np.float32]
    extra_offsets: NDArray[np.int64]
    extra_fields: NDArray[np.int16]
    extra_ids: NDArray[np.int32]
    extra_values: NDArray[np.float32]


class Tiles(NamedTuple):
    """Batches of rows, split into tiles. A *token vector* has one token of one field for each row of a tile.

    Each tile has as many token vectors for a field as its longest row needs. The other lanes have id 0 and value 0.

    Attributes:
        row_count: The number of rows.
        batch_size: The rows in each batch but the last. Every batch begins a new tile.
        sizes: The number of ids of each field. No id is out of range.
        starts: The first token vector of each tile, and then the number of token vectors.
        fields: The field of each token vector.
        ids: The id of each token, at `LANES * token_vector + lane`.
        values: Its value, normalised if its field is.
    """

    row_count: int
    batch_size: int
    sizes: NDArray[np.int64]
    starts: NDArray[np.uint32]
    fields: NDArray[np.uint32]
    ids: NDArray[np.uint32]
    values: NDArray[np.float32]

    def require_sizes(self, sizes: NDArray[np.int64]) -> None:
        """Check that a model has a table row for every id that these tiles may contain.

        Args:
            sizes: The number of ids of each of the model's fields, of shape (fields,).

        Raises:
            TokenRangeError: If the model has another number of fields, or a smaller field.
        """
        if self.sizes.shape != sizes.shape or (self.sizes > sizes).any():
            raise TokenRangeError(f"the fields have the sizes {self.sizes.tolist()}; expected at most {sizes.tolist()}")


class TokenRangeError(DlfmError):
    """Encoded rows have a field, an id or an offset that is out of range."""

    def __str__(self) -> str:
        return (
            f"The encoded rows do not fit the model: {self.args[0]}. The row cache or the model is damaged. "
            "Delete the cache directory, or set data.cache=false."
        )


def arrange_tiles(rows: TokenRows, structure: Structure, batch_size: int) -> Tiles:
    """Arrange rows in tiles, and check every id.

    A model with private fields divides the sum of a field's n tokens by √n, unless the field is linear-only.

    Args:
        rows: The encoded rows.
        structure: The model's fields and blocks.
        batch_size: The number of rows in each batch but the last.

    Returns:
        The tiles, with normalised values.

    Raises:
        TokenRangeError: If the shapes of `rows` do not agree, or an offset, a field or an id is out of range.
    """
    sizes = np.array(structure.sizes, np.int64)
    rows = _validate_rows(rows, len(sizes))
    row_count = len(rows.ids)
    tile_count = row_count // batch_size * count_tiles(batch_size) + count_tiles(row_count % batch_size)
    capacity = tile_count * len(sizes) + len(rows.extra_ids)
    tiles = Tiles(
        row_count,
        batch_size,
        sizes,
        np.zeros(tile_count + 1, np.uint32),
        np.empty(capacity, np.uint32),
        np.empty(LANES * capacity, np.uint32),
        np.empty(LANES * capacity, np.float32),
    )
    is_normalized = np.full(len(sizes), bool(structure.private_fields))
    is_normalized[list(structure.linear_only)] = False
    invalid_row = _fill_tiles(rows, is_normalized, tiles, np.empty((len(sizes), LANES + 1), np.uint32))
    if invalid_row >= 0:
        raise _describe_invalid_row(rows, invalid_row, sizes)
    return tiles


@register_jitable
def count_tiles(row_count: int) -> int:
    """Count the tiles of a batch. Both Python and kernels can call this.

    Args:
        row_count: The number of rows in the batch.

    Returns:
        ⌈row_count / LANES⌉.
    """
    return (row_count + LANES - 1) // LANES


def _validate_rows(rows: TokenRows, field_count: int) -> TokenRows:
    """Return `rows` in the kernel's dtypes, after checking their shapes, offsets and fields against `field_count`."""
    rows = TokenRows(*map(as_read_only, rows, (np.int32, np.float32, np.int64, np.int16, np.int32, np.float32)))
    if rows.ids.shape[1:] != (field_count,) or rows.values.shape not in (rows.ids.shape, (0, field_count)):
        shapes = f"{rows.ids.shape} and {rows.values.shape}"
        raise TokenRangeError(f"ids and values have the shapes {shapes}; expected {field_count} columns")
    extra_count = min(len(rows.extra_fields), len(rows.extra_ids), len(rows.extra_values))
    offsets = np.r_[0, rows.extra_offsets, extra_count]
    if len(rows.extra_offsets) not in (0, len(rows.ids) + 1) or (offsets[1:] < offsets[:-1]).any():
        raise TokenRangeError(f"the offsets of the extra tokens do not ascend from 0 to at most {extra_count}")
    if rows.extra_fields.view(np.uint16).max(initial=0) >= field_count:
        fields = rows.extra_fields
        invalid_field = fields[(fields < 0) | (fields >= field_count)][0]
        raise TokenRangeError(f"a token has the field {invalid_field}; expected 0 to {field_count - 1}")
    return rows


def _describe_invalid_row(rows: TokenRows, row: int, sizes: NDArray[np.int64]) -> TokenRangeError:
    """Return the error for the first token of row `row` whose id is out of range for the field `sizes`."""
    extra = slice(*rows.extra_offsets[row : row + 2]) if len(rows.extra_offsets) else slice(0)
    fields = np.r_[np.arange(len(sizes)), rows.extra_fields[extra]]
    ids = np.r_[rows.ids[row], rows.extra_ids[extra]]
    token = np.argmax((ids < 0) | (ids >= sizes[fields]))
    return TokenRangeError(f"field {fields[token]} has the id {ids[token]}; expected 0 to {sizes[fields[token]] - 1}")


@compile_kernel
def _fill_tiles(rows: TokenRows, is_normalized: NDArray[np.bool_], tiles: Tiles, counts: NDArray[np.uint32]) -> int:
    """Copy `rows` to `tiles`, and return the index of a row that has an invalid id, or −1.

    `is_normalized` has the shape (fields,), and `counts` is a workspace of shape (fields, LANES + 1).
    """
    has_values = len(rows.values) > 0
    has_extra = len(rows.extra_offsets) > 0
    vector = 0
    first_row: Any = np.int64(0)
    for tile in range(len(tiles.starts) - 1):
        lane_count = min(LANES, tiles.row_count - first_row, tiles.batch_size - first_row % tiles.batch_size)
        is_ragged = has_extra and rows.extra_offsets[first_row + lane_count] > rows.extra_offsets[first_row]
        if is_ragged:
            _count_tokens(rows, first_row, lane_count, counts)
        for field in range(len(tiles.sizes)):
            size = tiles.sizes[field]
            vector_count = 1
            if is_ragged:
                for lane in range(LANES):
                    vector_count = max(vector_count, int(np.int64(counts[field, lane])))
                    counts[field, lane] = LANES * (vector + 1) + lane
                counts[field, LANES] = vector
            for padding in range(vector, vector + vector_count):
                tiles.fields[np.uint32(padding)] = field
                store_vector(tiles.ids, LANES * padding, broadcast(0))
                store_vector(tiles.values, LANES * padding, broadcast(0.0))
            for lane in range(lane_count):
                row = np.uint64(first_row + lane)
                token = np.uint64(LANES * vector + lane)
                value_id = np.uint32(rows.ids[row, field])
                if value_id >= size:
                    return first_row + lane
                tiles.ids[token] = value_id
                tiles.values[token] = rows.values[row, field] if has_values else np.float32(1)
            vector += vector_count
        if is_ragged:
            invalid_row = _add_extra_tokens(rows, first_row, lane_count, tiles, counts)
            if invalid_row >= 0:
                return invalid_row
            _normalize_values(is_normalized, lane_count, tiles, counts)
        tiles.starts[tile + 1] = vector
        first_row += lane_count
    return -1


@compile_inline
def _get_extra_tokens(rows: TokenRows, row: int) -> range:
    """Return the indices of the extra tokens of row `row` of `rows`."""
    return range(np.uint64(rows.extra_offsets[row]), np.uint64(rows.extra_offsets[row + 1]))


@compile_inline
def _count_tokens(rows: TokenRows, first_row: int, lane_count: int, counts: NDArray[np.uint32]) -> None:
    """Set `counts[field, lane]` to the number of tokens in each of the `lane_count` rows from `first_row`."""
    for field in range(len(counts)):
        for lane in range(LANES):
            counts[field, lane] = 1
    for lane in range(lane_count):
        for extra in _get_extra_tokens(rows, first_row + lane):
            counts[np.uint16(rows.extra_fields[extra]), lane] += 1


@compile_inline
def _add_extra_tokens(rows: TokenRows, first_row: int, lane_count: int, tiles: Tiles, counts: NDArray) -> int:
    """Copy the extra tokens of `lane_count` rows from `first_row` to `tiles`. Return a row with an invalid id, or −1.

    `counts[field, lane]` holds the index of the lane's next free token.
    """
    for lane in range(lane_count):
        for extra in _get_extra_tokens(rows, first_row + lane):
            field = np.uint16(rows.extra_fields[extra])
            value_id = np.uint32(rows.extra_ids[extra])
            if value_id >= tiles.sizes[field]:
                return first_row + lane
            token = counts[field, lane]
            counts[field, lane] = token + LANES
            tiles.ids[token] = value_id
            tiles.values[token] = rows.extra_values[extra]
    return -1


@compile_inline
def _normalize_values(is_normalized: NDArray[np.bool_], lane_count: int, tiles: Tiles, counts: NDArray) -> None:
    """Divide the values of each of a row's fields by √(their count), for the fields in `is_normalized`.

    `counts[field]` holds the end of each lane's tokens, and then the field's first token vector.
    """
    for field in range(len(counts)):
        for lane in range(lane_count if is_normalized[field] else 0):
            tokens = range(LANES * np.int64(counts[field, LANES]) + lane, np.int64(counts[field, lane]), LANES)
            present_count = 0
            for token in tokens:
                present_count += tiles.values[token] != 0
            if present_count > 1:
                scale = np.float32(1) / np.sqrt(np.float32(present_count))
                for token in tokens:
                    tiles.values[token] *= scale
