"""Converting the tokens of a block, which are in row order, to one Arrow array for each column."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.data.compiled.arrays import allocate_array
from dlfm_jax.data.compiled.intrinsics import store_word
from dlfm_jax.data.compiled.scanning import Bytes, allocate_text
from dlfm_jax.data.compiled.tokenizer import TokenStream
from dlfm_jax.kernels.compilation import compile_inline, compile_kernel

type Integers = NDArray[np.int64]

_ALIGNMENT = 16
"""Each column's codes start at a multiple of this many bytes, at least 8 after those of the column before."""
MAX_VALUE = 3e38
"""Products and sums of token values are clipped to this magnitude, which is finite in float32."""


class _Codes(NamedTuple):
    """The codes of all columns in one buffer.

    Attributes:
        data: The buffer.
        widths: The size in bytes of each column's codes.
        starts: The position in `data` of each column's first code.
        ends: The position after its last code so far.
    """

    data: Bytes
    widths: Integers
    starts: Integers
    ends: Integers

    @classmethod
    def allocate(cls, key_counts: Integers, token_counts: Integers) -> "_Codes":
        """Return an empty buffer, in which each column has the narrowest signed type for its number of keys."""
        widths = np.array([np.min_scalar_type(-count - 1).itemsize for count in key_counts.tolist()], np.int64)
        offsets = _compute_offsets((token_counts * widths // _ALIGNMENT + 2) * _ALIGNMENT)
        return cls(allocate_text(offsets[-1]), widths, offsets[:-1], offsets[:-1].copy())

    def build_array(self, column: int, cells: pa.Array) -> pa.DictionaryArray:
        """Return a column's codes, with `cells` as their dictionary."""
        codes = self.data[self.starts[column] : self.ends[column]].view(f"i{self.widths[column]}")
        return pa.DictionaryArray.from_arrays(codes, cells, safe=False)


def build_columns(
    stream: TokenStream,
    key_columns: NDArray[np.integer],
    column_count: int,
    values: NDArray[np.float32],
    *,
    sum_repeats: bool = False,
) -> list[pa.Array]:
    """Group a block's tokens by column.

    Args:
        stream: The tokens.
        key_columns: The column of each key, or `column_count` for a key that no token has. Its shape is (keys,).
        column_count: The number of columns.
        values: The value of each token, with shape (tokens,). It is empty if all are 1.
        sum_repeats: Whether the tokens of a row that have the same key become one, with the sum of their values. This
            overwrites the arrays of `stream`, and `values`.

    Returns:
        A dictionary-encoded array for each column, with cells in order of first appearance. A column that does not
        have exactly one token of value 1 in each row has lists of names, and one with other values has lists of
        (name, value) structs.
    """
    key_counts = np.zeros(column_count + 1, np.int64)
    key_codes = np.empty((len(key_columns), 2), np.int32)
    key_codes[:, 0] = key_columns
    key_order = np.empty(len(key_columns), np.int64)
    _rank_keys(key_codes, key_counts, key_order)
    key_starts = _compute_offsets(key_counts)
    all_cells = stream.keys.take(key_order[: key_starts[column_count]])
    cells = [all_cells.slice(key_starts[column], key_counts[column]) for column in range(column_count)]

    row_count = len(stream.row_offsets) - 1
    if len(stream.token_keys) == row_count * column_count and not len(values):
        codes = _Codes.allocate(key_counts[:-1], np.full(column_count, row_count))
        if _scatter_regular_codes(stream.token_keys, stream.row_offsets, key_codes, codes):
            return list(map(codes.build_array, range(column_count), cells))
    if sum_repeats:
        stream, values = _sum_repeats(stream, values)
    return _build_irregular_columns(stream, key_codes, cells, values)


def _sum_repeats(stream: TokenStream, values: NDArray[np.float32]) -> tuple[TokenStream, NDArray[np.float32]]:
    """Return `stream` and `values` with each key at most once in a row. Empty `values` mean that all are 1."""
    sums = values
    if not len(values):
        sums = allocate_array(len(stream.token_keys), np.float32)
        sums.fill(1)
    token_count = _merge_tokens(stream.token_keys, stream.row_offsets, sums, np.full(len(stream.keys), -1, np.int32))
    if token_count == len(stream.token_keys):
        return stream, values
    return stream._replace(token_keys=stream.token_keys[:token_count]), sums[:token_count]


def _build_irregular_columns(
    stream: TokenStream, key_codes: NDArray[np.int32], cells: list[pa.Array], values: NDArray[np.float32]
) -> list[pa.Array]:
    """Count each column's tokens in one pass, and write them in another."""
    row_count = len(stream.row_offsets) - 1
    token_counts = np.zeros(len(cells), np.int64)
    is_list = np.zeros(len(cells), bool)
    has_values = np.zeros(len(cells), bool)
    _count_tokens(stream.token_keys, stream.row_offsets, values, key_codes, token_counts, is_list, has_values)
    list_columns = np.flatnonzero(is_list | has_values | (token_counts != row_count))

    codes = _Codes.allocate(np.array(list(map(len, cells))), token_counts)
    list_ends = allocate_array(len(list_columns) * row_count, np.int64).reshape(len(list_columns), row_count)
    _scatter_codes(stream.token_keys, stream.row_offsets, key_codes, codes, list_columns, list_ends)
    value_starts = _compute_offsets(token_counts * has_values)
    column_values = allocate_array(value_starts[-1], np.float32)
    if has_values.any():
        _scatter_values(stream.token_keys, values, key_codes, has_values, value_starts.copy(), column_values)

    arrays = list(map(codes.build_array, range(len(cells)), cells))
    for column, ends in zip(list_columns, list_ends, strict=True):
        tokens = arrays[column]
        if has_values[column]:
            token_values = column_values[value_starts[column] : value_starts[column + 1]]
            tokens = pa.StructArray.from_arrays([tokens, token_values], ["name", "value"])
        offsets = np.concatenate([[0], (ends - codes.starts[column]) // codes.widths[column]])
        arrays[column] = pa.LargeListArray.from_arrays(offsets, tokens)
    return arrays


def _compute_offsets(lengths: Integers) -> Integers:
    """Return the start of each of `lengths` when they are concatenated, followed by their total."""
    return np.cumulative_sum(lengths, include_initial=True)


@compile_kernel
def _rank_keys(key_codes: NDArray[np.int32], key_counts: Integers, key_order: Integers) -> None:
    """Given each key's column in `key_codes[:, 0]`, write its code to `key_codes[:, 1]`, and counting-sort the keys."""
    for key in range(len(key_codes)):
        key_counts[key_codes[key, 0]] += 1
    start = 0
    for column in range(len(key_counts)):
        start += key_counts[column]
        key_counts[column] = start - key_counts[column]
    for key in range(len(key_codes)):
        column = key_codes[key, 0]
        key_order[key_counts[column]] = key
        key_counts[column] += 1
    start = 0
    for column in range(len(key_counts)):
        for rank in range(start, key_counts[column]):
            key_codes[key_order[rank], 1] = rank - start
        key_counts[column] -= start
        start += key_counts[column]


@compile_kernel
def _merge_tokens(
    token_keys: NDArray[np.int32],
    row_offsets: NDArray[np.int32],
    values: NDArray[np.float32],
    last_tokens: NDArray[np.int32],
) -> int:
    """Add each repeat's value to its first token in the row, compact the arrays, and return the new token count.

    `last_tokens` has the new index of each key's latest token, and starts as -1.
    """
    token_count = 0
    start = np.uint64(0)
    for row in range(len(row_offsets) - 1):
        row_start = token_count
        end = np.uint64(row_offsets[row + 1])
        for token in range(start, end):
            key = np.uint32(token_keys[token])
            first = last_tokens[key]
            if first >= row_start:
                values[first] = min(max(values[first] + values[token], -MAX_VALUE), MAX_VALUE)
            else:
                last_tokens[key] = token_count
                token_keys[np.uint64(token_count)] = key
                values[np.uint64(token_count)] = values[token]
                token_count += 1
        row_offsets[row + 1] = token_count
        start = end
    return token_count


@compile_kernel
def _count_tokens(
    token_keys: NDArray[np.int32],
    row_offsets: NDArray[np.int32],
    values: NDArray[np.float32],
    key_codes: NDArray[np.int32],
    token_counts: Integers,
    is_list: NDArray[np.bool_],
    has_values: NDArray[np.bool_],
) -> None:
    """Count each column's tokens, and flag it if its token i is not in row i, or has a value other than 1."""
    for row in range(len(row_offsets) - 1):
        for token in range(np.uint64(row_offsets[row]), np.uint64(row_offsets[row + 1])):
            column = np.uint32(key_codes[np.uint32(token_keys[token]), 0])
            if token_counts[column] != row:
                is_list[column] = True
            token_counts[column] += 1
            if len(values) and values[token] != 1:
                has_values[column] = True


@compile_kernel
def _scatter_regular_codes(
    token_keys: NDArray[np.int32], row_offsets: NDArray[np.int32], key_codes: NDArray[np.int32], codes: _Codes
) -> bool:
    """Write the codes while each column's token i is in row i, and return whether that held for all tokens."""
    for row in range(len(row_offsets) - 1):
        for token in range(np.uint64(row_offsets[row]), np.uint64(row_offsets[row + 1])):
            key = np.uint32(token_keys[token])
            column = np.uint32(key_codes[key, 0])
            if codes.ends[column] != codes.starts[column] + row * codes.widths[column]:
                return False
            _append_code(codes, column, key_codes[key, 1])
    return True


@compile_kernel
def _scatter_codes(
    token_keys: NDArray[np.int32],
    row_offsets: NDArray[np.int32],
    key_codes: NDArray[np.int32],
    codes: _Codes,
    list_columns: Integers,
    list_ends: Integers,
) -> None:
    """Write all codes. After each row, copy the `ends` of `list_columns` to `list_ends`."""
    for row in range(len(row_offsets) - 1):
        for token in range(np.uint64(row_offsets[row]), np.uint64(row_offsets[row + 1])):
            key = np.uint32(token_keys[token])
            _append_code(codes, np.uint32(key_codes[key, 0]), key_codes[key, 1])
        for index in range(len(list_columns)):
            list_ends[index, row] = codes.ends[np.uint64(list_columns[index])]


@compile_kernel
def _scatter_values(
    token_keys: NDArray[np.int32],
    values: NDArray[np.float32],
    key_codes: NDArray[np.int32],
    has_values: NDArray[np.bool_],
    cursors: Integers,
    column_values: NDArray[np.float32],
) -> None:
    """Write the values of the columns that have any, each at its column's cursor."""
    for token in range(len(token_keys)):
        column = np.uint32(key_codes[np.uint32(token_keys[token]), 0])
        if has_values[column]:
            column_values[np.uint64(cursors[column])] = values[token]
            cursors[column] += 1


@compile_inline
def _append_code(codes: _Codes, column: np.uint32, code: np.int32) -> None:
    """Append `code` to `column` by storing a whole word. The column's next code overwrites the excess bytes."""
    end = codes.ends[column]
    codes.ends[column] = end + codes.widths[column]
    store_word(codes.data, end, code)
