"""The core that every text grammar shares: a kernel interns each token's text, and appends its key to a row.

A grammar's kernel validates nothing. It interns whatever it finds, in groups of its choice, and the reader checks
each distinct key afterwards.

A key is the index of one distinct string in one group. A group is a number that keeps equal strings with different
meanings apart, such as those in different columns.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numba import boolean, int64, uint64
from numpy.typing import NDArray

from dlfm_jax.data.compiled.hash_table import (
    SPAN_BATCH_SIZE,
    SPAN_END,
    SPAN_GROUP,
    SPAN_START,
    SPAN_WIDTH,
    HashTable,
    find_short_key,
    is_full,
    look_up_spans,
)
from dlfm_jax.data.compiled.scanning import Bytes, allocate_text
from dlfm_jax.kernels.compilation import compile_inline

_MAX_LOAD = 0.4
_MAX_GENERATED_BYTES = 16
"""The most bytes that a grammar may add to a key, beyond those that it consumes from the text."""
_TOKEN_COUNT, _INTERNED_COUNT, _ROW_COUNT, _VALUE_COUNT, _DEFERRED_COUNT = range(5)


class TokenBuffers(NamedTuple):
    """What a grammar's kernel writes.

    A grammar appends at most one token and one row for each byte of text, and one value for every two bytes. It
    interns each byte once, apart from `_MAX_GENERATED_BYTES` for each key. Nothing checks these bounds at run time.

    Attributes:
        table: The keys.
        token_keys: See `TokenStream`.
        row_offsets: See `TokenStream`.
        token_values: See `TokenStream`.
        value_keys: See `TokenStream`.
        counts: The numbers of tokens, interned tokens, rows, token values and rows of `value_keys`.
        pending_spans: The tokens that are not yet interned. They are interned in batches.
        single_span: The input of the lookup in `intern_text`.
        single_key: The output of that lookup.
        scratch: Space for a token whose text a grammar generates.
    """

    table: HashTable
    token_keys: NDArray[np.int32]
    row_offsets: NDArray[np.int32]
    token_values: NDArray[np.float32]
    value_keys: NDArray[np.int32]
    counts: NDArray[np.int64]
    pending_spans: NDArray[np.int64]
    single_span: NDArray[np.int64]
    single_key: NDArray[np.int32]
    scratch: Bytes


class TokenStream(NamedTuple):
    """The tokens of a block. The arrays are valid until the thread tokenizes its next block.

    Attributes:
        keys: The text of each key, in order of first appearance within its group.
        key_groups: The group of each key.
        key_positions: The position in the text at which each key first appears.
        token_keys: The key of each token.
        row_offsets: Row i has the tokens `row_offsets[i] : row_offsets[i + 1]`.
        token_values: The values of the first tokens. The others have the value 1.
        value_keys: For each token whose value lacks a factor that the kernel did not parse: its index and two keys,
            of which one may be -1.
        status: What the kernel returned.
    """

    keys: pa.Array
    key_groups: NDArray[np.int32]
    key_positions: NDArray[np.int32]
    token_keys: NDArray[np.int32]
    row_offsets: NDArray[np.int32]
    token_values: NDArray[np.float32]
    value_keys: NDArray[np.int32]
    status: int


class Tokenizer(threading.local):
    """Runs a grammar's kernel, with buffers that each thread reuses for all its blocks.

    Args:
        kernel: Called as `kernel(text, size, buffers, *options)`. It returns `TokenStream.status`.
        *options: The kernel's other arguments.
    """

    def __init__(self, kernel: Callable[..., int], *options: object) -> None:
        self._kernel = kernel
        self._options = options
        self._allocate_buffers(0, 0)

    def tokenize_text(self, text: Bytes, size: int) -> TokenStream:
        """Tokenize a block. If the hash table fills up, repeat with a larger one.

        Args:
            text: Padded bytes, in which each line ends in a line feed.
            size: The number of bytes before the padding.

        Returns:
            The tokens, which are valid until this thread's next call.
        """
        if size > self._max_size:
            self._allocate_buffers(size + size // 8, max(self._max_keys, size // 128, 1 << 12))
        while True:
            buffers = self._buffers
            buffers.table.clear()
            buffers.counts.fill(0)
            status = self._kernel(text, size, buffers, *self._options)
            keys = buffers.table.get_keys()
            if len(keys) < self._max_keys:
                break
            self._allocate_buffers(self._max_size, 2 * self._max_keys)
        return TokenStream(
            keys,
            buffers.table.origins[: len(keys), 0].copy(),
            buffers.table.origins[: len(keys), 1],
            buffers.token_keys[: buffers.counts[_TOKEN_COUNT]],
            buffers.row_offsets[: buffers.counts[_ROW_COUNT] + 1],
            buffers.token_values[: buffers.counts[_VALUE_COUNT]],
            buffers.value_keys[: buffers.counts[_DEFERRED_COUNT]],
            status,
        )

    def _allocate_buffers(self, max_size: int, max_keys: int) -> None:
        """Size the buffers for the worst case of `max_size` bytes. Pages that are never written take no memory."""
        self._max_size = max_size
        self._max_keys = max_keys
        self._buffers = TokenBuffers(
            table=HashTable.allocate(
                max_keys, max_size + _MAX_GENERATED_BYTES * max_keys, _MAX_LOAD, with_origins=True
            ),
            token_keys=np.empty(max_size, np.int32),
            row_offsets=np.zeros(max_size + 1, np.int32),
            token_values=np.empty(max_size, np.float32),
            value_keys=np.empty((max_size // 2, 3), np.int32),
            counts=np.zeros(5, np.int64),
            pending_spans=np.empty(SPAN_BATCH_SIZE * SPAN_WIDTH, np.int64),
            single_span=np.empty(SPAN_WIDTH, np.int64),
            single_key=np.empty(1, np.int32),
            scratch=allocate_text(max_size + _MAX_GENERATED_BYTES),
        )


@compile_inline
def intern_text(buffers: TokenBuffers, group: int, text: Bytes, start: int, end: int) -> int:
    """Intern `text[start:end]` at once, without appending a token.

    Args:
        buffers: The tokenizer's buffers.
        group: The key's group.
        text: Padded bytes.
        start: The position of the span's first byte.
        end: The position after the span's last byte.

    Returns:
        Its key, or -1 if the table is full.
    """
    key = find_short_key(buffers.table, group, text, start, end)
    if key < 0:
        _write_span(buffers.single_span, int64(0), group, start, end)
        look_up_spans(buffers.table, text, buffers.single_span, boolean(True), buffers.single_key)
        key = buffers.single_key[0]
    return key


@compile_inline
def append_token(buffers: TokenBuffers, group: int, text: Bytes, start: int, end: int) -> None:
    """Append the token `text[start:end]` to the current row.

    Args:
        buffers: The tokenizer's buffers.
        group: The group of its key.
        text: Padded bytes. Call `flush_tokens` before passing another array.
        start: The position of the span's first byte.
        end: The position after the span's last byte.
    """
    token_count = buffers.counts[_TOKEN_COUNT]
    pending_count = token_count - buffers.counts[_INTERNED_COUNT]
    buffers.counts[_TOKEN_COUNT] = token_count + 1
    _write_span(buffers.pending_spans, pending_count * SPAN_WIDTH, group, start, end)
    if pending_count + 1 == SPAN_BATCH_SIZE:
        flush_tokens(buffers, text)


@compile_inline
def append_generated_token(buffers: TokenBuffers, group: int, text: Bytes, start: int, end: int) -> None:
    """Append the token `buffers.scratch[start:end]` to the current row.

    Args:
        buffers: The tokenizer's buffers.
        group: The group of its key.
        text: The bytes of the pending tokens, which are interned first.
        start: The position of the span's first byte.
        end: The position after the span's last byte.
    """
    flush_tokens(buffers, text)
    append_token(buffers, group, buffers.scratch, start, end)
    flush_tokens(buffers, buffers.scratch)


@compile_inline
def flush_tokens(buffers: TokenBuffers, text: Bytes) -> None:
    """Intern the pending tokens.

    Args:
        buffers: The tokenizer's buffers.
        text: The bytes that their spans refer to.
    """
    keys = buffers.token_keys[buffers.counts[_INTERNED_COUNT] : buffers.counts[_TOKEN_COUNT]]
    buffers.counts[_INTERNED_COUNT] = buffers.counts[_TOKEN_COUNT]
    look_up_spans(buffers.table, text, buffers.pending_spans, boolean(True), keys)


@compile_inline
def set_token_value(buffers: TokenBuffers, number: float, value_key: int, scale_key: int) -> None:
    """Set the last token's value to the product of up to three factors.

    Args:
        buffers: The tokenizer's buffers.
        number: The factor that the kernel parsed.
        value_key: The key of a value that it did not parse, or -1.
        scale_key: The key of a scale that it did not parse, or -1.
    """
    token = buffers.counts[_TOKEN_COUNT] - 1
    position = buffers.counts[_VALUE_COUNT]
    while position < token:
        buffers.token_values[uint64(position)] = 1
        position += 1
    buffers.token_values[uint64(token)] = number
    buffers.counts[_VALUE_COUNT] = token + 1
    if max(value_key, scale_key) >= 0:
        row = buffers.counts[_DEFERRED_COUNT]
        buffers.value_keys[row, 0] = token
        buffers.value_keys[row, 1] = value_key
        buffers.value_keys[row, 2] = scale_key
        buffers.counts[_DEFERRED_COUNT] = row + 1


@compile_inline
def finish_row(buffers: TokenBuffers) -> None:
    """End the current row.

    Args:
        buffers: The tokenizer's buffers.
    """
    buffers.counts[_ROW_COUNT] += 1
    buffers.row_offsets[buffers.counts[_ROW_COUNT]] = buffers.counts[_TOKEN_COUNT]


@compile_inline
def discard_row(buffers: TokenBuffers, text: Bytes) -> None:
    """Remove the current row's tokens. Their keys stay in the table.

    Args:
        buffers: The tokenizer's buffers.
        text: The bytes of the pending tokens.
    """
    flush_tokens(buffers, text)
    buffers.counts[_TOKEN_COUNT] = buffers.row_offsets[buffers.counts[_ROW_COUNT]]
    buffers.counts[_INTERNED_COUNT] = buffers.counts[_TOKEN_COUNT]


@compile_inline
def should_continue(buffers: TokenBuffers, position: int, size: int) -> bool:
    """Test whether a kernel should read another line.

    Args:
        buffers: The tokenizer's buffers.
        position: The start of that line.
        size: The size of the text.

    Returns:
        Whether the line exists and the table has capacity for more keys.
    """
    return position < size and not is_full(buffers.table)


@compile_inline
def _write_span(spans: NDArray[np.int64], span: int, group: int, start: int, end: int) -> None:
    """Write `group`, `start` and `end` to `spans`, at the offset `span`."""
    spans[uint64(span + SPAN_GROUP)] = group
    spans[uint64(span + SPAN_START)] = start
    spans[uint64(span + SPAN_END)] = end
