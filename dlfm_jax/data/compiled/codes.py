"""Counting, gathering and rearranging the codes and ids of a chunk.

Each function converts its inputs to read-only contiguous arrays of one type, so that its kernel has one signature.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.data.compiled.arrays import allocate_array
from dlfm_jax.kernels.compilation import compile_kernel
from dlfm_jax.kernels.memory import as_read_only

_TILE_ROWS = 128


class ExtraTokens(NamedTuple):
    """The tokens after the first of their field, ordered by row and then by field. All arrays have shape (tokens,).

    Attributes:
        field: The index of each token's field.
        rank: Its position among that field's tokens in its row, from 1.
        id: Its id.
        value: Its value.
    """

    field: NDArray[np.int16]
    rank: NDArray[np.int16]
    id: NDArray[np.int32]
    value: NDArray[np.float32]

    @classmethod
    def allocate(cls, count: int) -> Self:
        """Allocate the arrays.

        Args:
            count: The number of tokens.

        Returns:
            Uninitialised arrays with shape (count,).
        """
        return cls(*(allocate_array(count, dtype) for dtype in ("i2", "i2", "i4", "f4")))


def count_codes(codes: NDArray[np.integer], code_count: int) -> NDArray[np.int64]:
    """Count the occurrences of each code.

    Args:
        codes: Integers with shape (rows,).
        code_count: An exclusive upper bound of the codes.

    Returns:
        `np.bincount(codes, minlength=code_count)`, with shape (code_count,).

    Raises:
        IndexError: A code is out of range.
    """
    counts = np.zeros(code_count, np.int64)
    _count_codes(as_read_only(codes, np.int32), counts)
    return counts


def gather_words[Scalar: np.generic](table: NDArray[Scalar], codes: NDArray[np.integer]) -> NDArray[Scalar]:
    """Look up each code in a table.

    Args:
        table: 4-byte elements, with shape (code_count,).
        codes: Integers with shape (rows,).

    Returns:
        `table[codes]`, with shape (rows,).

    Raises:
        IndexError: A code is out of range.
    """
    output = allocate_array(len(codes), np.int32)
    _gather_words(as_read_only(table.view(np.int32), np.int32), as_read_only(codes, np.int32), output)
    return output.view(table.dtype)


def renumber_codes(codes: NDArray[np.integer], code_count: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Number the codes that occur in order of first appearance.

    Args:
        codes: Integers with shape (rows,).
        code_count: An exclusive upper bound of the codes.

    Returns:
        The new codes, with shape (rows,), and the old code of each new one, with shape (distinct codes,).

    Raises:
        IndexError: A code is out of range.
    """
    new_codes = np.empty(len(codes), np.int32)
    old_codes = np.empty(min(len(codes), code_count), np.int32)
    used_count = _renumber_codes(as_read_only(codes, np.int32), np.zeros(code_count, np.int32), new_codes, old_codes)
    return new_codes, old_codes[:used_count]


def interleave_columns[Scalar: np.generic](columns: Sequence[NDArray], dtype: type[Scalar]) -> NDArray[Scalar]:
    """Convert columns to row-major order.

    Args:
        columns: Arrays with shape (rows,).
        dtype: The 4-byte type of the result.

    Returns:
        `np.column_stack(columns).ravel()`, with shape (rows * columns,).
    """
    shape = len(columns), len(columns[0])
    matrix = allocate_array(shape[0] * shape[1], dtype)
    np.concatenate(columns, out=matrix)
    output = allocate_array(len(matrix), np.int32)
    _transpose_matrix(matrix.view(np.int32).reshape(shape), output.reshape(shape[::-1]))
    return output.view(dtype)


def split_first_tokens(
    ids: NDArray[np.int32], offsets: NDArray[np.integer], values: NDArray | None, extra_counts: NDArray[np.int64]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Extract each row's first token, and count the others.

    Args:
        ids: The id of each token of one field, with shape (tokens,).
        offsets: Shape (rows + 1,). Row i has the tokens `offsets[i] : offsets[i + 1]`.
        values: The value of each token, with shape (tokens,), or None if all are 1.
        extra_counts: Shape (rows,). Each row's number of other tokens is added to it.

    Returns:
        The id and the value of each row's first token, with shape (rows,). Both are 0 in an empty row.

    Raises:
        IndexError: `offsets` does not divide the tokens among the rows.
    """
    first_ids = np.zeros(len(extra_counts), np.int32)
    first_values = np.zeros(len(extra_counts), np.float32)
    _split_first_tokens(*_as_lists(ids, offsets, values, len(extra_counts)), first_ids, first_values, extra_counts)
    return first_ids, first_values


def append_extra_tokens(
    ids: NDArray[np.int32],
    offsets: NDArray[np.integer],
    values: NDArray | None,
    field: int,
    cursors: NDArray[np.int64],
    output: ExtraTokens,
) -> None:
    """Write the tokens that `split_first_tokens` counted.

    Args:
        ids: The id of each token of one field, with shape (tokens,).
        offsets: Shape (rows + 1,). Row i has the tokens `offsets[i] : offsets[i + 1]`.
        values: The value of each token, with shape (tokens,), or None if all are 1.
        field: The field's index.
        cursors: Each row's next position in `output`, with shape (rows,). It is advanced in place.
        output: Receives the tokens.

    Raises:
        IndexError: `offsets` does not divide the tokens among the rows.
    """
    _append_extra_tokens(*_as_lists(ids, offsets, values, len(cursors)), field, cursors, output)


def _as_lists(
    ids: NDArray, offsets: NDArray, values: NDArray | None, row_count: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Convert the kernels' inputs, and check `offsets`, which they trust. Empty values mean that all are 1."""
    if len(offsets) != row_count + 1 or offsets[0] != 0 or offsets[-1] != len(ids) or (np.diff(offsets) < 0).any():
        raise IndexError(f"offsets do not divide {len(ids)} tokens among {row_count} rows.")
    token_values = np.zeros(0) if values is None else values.reshape(len(ids))
    return as_read_only(ids, np.int32), as_read_only(offsets, np.int64), as_read_only(token_values, np.float32)


@compile_kernel
def _count_codes(codes: NDArray[np.int32], counts: NDArray[np.int64]) -> None:
    """Add the occurrences of `codes` to `counts`."""
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        if code >= len(counts):
            raise IndexError("A code is not below code_count.")
        counts[code] += 1


@compile_kernel
def _gather_words(table: NDArray[np.int32], codes: NDArray[np.int32], output: NDArray[np.int32]) -> None:
    """Write `table[codes]` to `output`."""
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        if code >= len(table):
            raise IndexError("A code is not below len(table).")
        output[row] = table[code]


@compile_kernel
def _renumber_codes(
    codes: NDArray[np.int32], numbers: NDArray[np.int32], new_codes: NDArray[np.int32], old_codes: NDArray[np.int32]
) -> int:
    """`numbers` has each old code's new code plus 1, or 0 until it occurs. Return the number of distinct codes."""
    used_count = 0
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        if code >= len(numbers):
            raise IndexError("A code is not below code_count.")
        if numbers[code] == 0:
            old_codes[used_count] = code
            used_count += 1
            numbers[code] = used_count
        new_codes[row] = numbers[code] - 1
    return used_count


@compile_kernel
def _transpose_matrix(matrix: NDArray[np.int32], output: NDArray[np.int32]) -> None:
    """Write `matrix.T` to `output`, in tiles of `_TILE_ROWS` rows."""
    for start in range(0, len(output), _TILE_ROWS):
        for column in range(len(matrix)):
            for row in range(np.uint64(start), np.uint64(min(start + _TILE_ROWS, len(output)))):
                output[row, column] = matrix[column, row]


@compile_kernel
def _split_first_tokens(
    ids: NDArray[np.int32],
    offsets: NDArray[np.int64],
    values: NDArray[np.float32],
    first_ids: NDArray[np.int32],
    first_values: NDArray[np.float32],
    extra_counts: NDArray[np.int64],
) -> None:
    """The kernel of `split_first_tokens`, which fills `first_ids` and `first_values`."""
    for row in range(len(extra_counts)):
        start = offsets[row]
        if start < offsets[row + 1]:
            first_ids[row] = ids[start]
            first_values[row] = values[start] if len(values) else 1
            extra_counts[row] += offsets[row + 1] - start - 1


@compile_kernel
def _append_extra_tokens(
    ids: NDArray[np.int32],
    offsets: NDArray[np.int64],
    values: NDArray[np.float32],
    field: int,
    cursors: NDArray[np.int64],
    output: ExtraTokens,
) -> None:
    """The kernel of `append_extra_tokens`, which fills `output`."""
    for row in range(len(cursors)):
        start = offsets[row]
        count = max(offsets[row + 1] - start - 1, 0)
        source = np.uint64(start + 1)
        target = np.uint64(cursors[row])
        cursors[row] += count
        for index in range(np.uint64(count)):
            output.field[target + index] = field
            output.rank[target + index] = index + np.uint64(1)
            output.id[target + index] = ids[source + index]
            output.value[target + index] = values[source + index] if len(values) else np.float32(1)
