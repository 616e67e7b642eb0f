"""An open-addressing hash table that numbers byte strings in order of first insertion."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numba import int64, uint64
from numpy.typing import NDArray

from dlfm_jax.data.compiled.intrinsics import load_word, prefetch_element, store_word
from dlfm_jax.data.compiled.scanning import Bytes, allocate_text
from dlfm_jax.kernels.compilation import compile_inline, compile_kernel

_MULTIPLIER = uint64(0x9E3779B97F4A7C15)
_LOW_BITS = int64(0xFFFFFFFF)
_BYTE_MASKS = np.array([(1 << 8 * length) - 1 for length in range(9)], np.uint64).view(np.int64)

SPAN_BATCH_SIZE = 128
"""`look_up_spans` overlaps the cache misses of about this many keys."""
SPAN_GROUP, SPAN_START, SPAN_END, _SPAN_WORD, _SPAN_SLOT, SPAN_WIDTH = range(6)


class HashTable(NamedTuple):
    """A table of fixed capacity. A key is a string within a group, which is a number below 2**27.

    Attributes:
        slots: Two words for each slot. The first is the string itself if it has at most 8 bytes, and otherwise its
            hash. The second has the group and the length above the key's index, and is 0 in an empty slot.
        offsets: Key i is `data[offsets[i] : offsets[i + 1]]`.
        data: The keys' bytes.
        origins: The group of each key, and its start in the text that it first came from. It may have no rows.
        key_count: One element: the number of keys.
    """

    slots: NDArray[np.int64]
    offsets: NDArray[np.int64]
    data: Bytes
    origins: NDArray[np.int32]
    key_count: NDArray[np.int64]

    @classmethod
    def allocate(cls, max_keys: int, max_bytes: int, max_load: float, *, with_origins: bool) -> Self:
        """Allocate a table.

        Args:
            max_keys: The capacity in keys.
            max_bytes: The capacity for the bytes of all keys.
            max_load: The fraction of the slots that `max_keys` keys occupy.
            with_origins: Whether to record `origins`.

        Returns:
            An empty table.
        """
        return cls(
            slots=np.zeros(2 * (int(max_keys / max_load) + 1), np.int64),
            offsets=np.zeros(max_keys + 1, np.int64),
            data=allocate_text(max_bytes),
            origins=np.empty((max_keys if with_origins else 0, 2), np.int32),
            key_count=np.zeros(1, np.int64),
        )

    def clear(self) -> None:
        """Remove all keys."""
        self.slots.fill(0)
        self.key_count.fill(0)

    def get_keys(self) -> pa.LargeStringArray:
        """View the keys without copying them.

        Returns:
            The keys, in order of insertion.
        """
        buffers = map(pa.py_buffer, (self.offsets, self.data))
        return pa.LargeStringArray.from_buffers(int(self.key_count[0]), *buffers)


@compile_inline
def is_full(table: HashTable) -> bool:
    """Test whether a table can take no more keys.

    Args:
        table: The table.

    Returns:
        Whether it has `max_keys` keys.
    """
    return table.key_count[0] == len(table.offsets) - 1


@compile_inline
def find_short_key(table: HashTable, group: int, text: Bytes, start: int, end: int) -> int:
    """Look up the key `text[start:end]` without probing.

    Args:
        table: The table.
        group: The key's group.
        text: Padded bytes.
        start: The position of the span's first byte.
        end: The position after the span's last byte.

    Returns:
        The key's index if it has at most 8 bytes and is in its first slot, and otherwise -1.
    """
    length = end - start
    word = _load_prefix(text, start, length)
    tag = _make_tag(group, length)
    slot = _get_first_slot(table, word, tag)
    entry = table.slots[uint64(slot + 1)]
    if length <= 8 and entry >> 32 == tag and table.slots[uint64(slot)] == word:
        return entry & _LOW_BITS
    return -1


@compile_kernel
def look_up_spans(table: HashTable, text: Bytes, spans: NDArray[np.int64], insert: bool, indices: NDArray) -> None:
    """Look up a batch of keys.

    Args:
        table: The table.
        text: Padded bytes that contain the keys.
        spans: Shape (at least keys * SPAN_WIDTH,). Each key's group, start and end, and space for intermediate
            results.
        insert: Whether to insert absent keys.
        indices: Shape (keys,). Receives each key's index, or -1 if it is absent and is not inserted.
    """
    for row in range(len(indices)):
        span = row * SPAN_WIDTH
        start = spans[uint64(span + SPAN_START)]
        length = spans[uint64(span + SPAN_END)] - start
        word = _load_prefix(text, start, length) if length <= 8 else _hash_text(text, start, length)
        tag = _make_tag(spans[uint64(span + SPAN_GROUP)], length)
        slot = _get_first_slot(table, word, tag)
        prefetch_element(table.slots, slot)
        spans[uint64(span + _SPAN_WORD)] = word
        spans[uint64(span + _SPAN_SLOT)] = slot
    for row in range(len(indices)):
        span = row * SPAN_WIDTH
        group = spans[uint64(span + SPAN_GROUP)]
        start = spans[uint64(span + SPAN_START)]
        length = spans[uint64(span + SPAN_END)] - start
        word = spans[uint64(span + _SPAN_WORD)]
        slot = spans[uint64(span + _SPAN_SLOT)]
        tag = _make_tag(group, length)
        while True:
            entry = table.slots[uint64(slot + 1)]
            index = entry & _LOW_BITS
            if entry >> 32 == tag and table.slots[uint64(slot)] == word:
                if length <= 8 or _has_key_at(table, index, text, start, length):
                    break
            elif entry == 0:
                index = -1
                if insert and not is_full(table):
                    index = _append_key(table, group, text, start, length)
                    table.slots[uint64(slot)] = word
                    table.slots[uint64(slot + 1)] = tag << 32 | index
                break
            slot = slot + 2 if slot + 2 < len(table.slots) else 0
        indices[row] = index


@compile_kernel
def look_up_strings(
    table: HashTable, text: Bytes, offsets: NDArray[np.int64], insert: bool, spans: NDArray[np.int64], indices: NDArray
) -> None:
    """Look up any number of consecutive keys, in group 0.

    Args:
        table: The table.
        text: Padded bytes that contain the keys.
        offsets: Shape (keys + 1,). Key i is `text[offsets[i] : offsets[i + 1]]`.
        insert: Whether to insert absent keys.
        spans: A zeroed buffer with shape (SPAN_BATCH_SIZE * SPAN_WIDTH,).
        indices: Shape (keys,). Receives each key's index, or -1 if it is absent and is not inserted.
    """
    for first_row in range(0, len(indices), SPAN_BATCH_SIZE):
        batch = indices[first_row : first_row + SPAN_BATCH_SIZE]
        for row in range(len(batch)):
            spans[row * SPAN_WIDTH + SPAN_START] = offsets[first_row + row]
            spans[row * SPAN_WIDTH + SPAN_END] = offsets[first_row + row + 1]
        look_up_spans(table, text, spans, insert, batch)


@compile_inline
def _append_key(table: HashTable, group: int, text: Bytes, start: int, length: int) -> int:
    """Store a new key's bytes and origin, and return its index."""
    index = table.key_count[0]
    table.key_count[0] = index + 1
    if len(table.origins):
        table.origins[uint64(index), 0] = group
        table.origins[uint64(index), 1] = start
    offset = table.offsets[uint64(index)]
    table.offsets[uint64(index + 1)] = offset + length
    store_word(table.data, offset, load_word(text, start))
    while length > 8:
        length -= 8
        store_word(table.data, offset + length, load_word(text, start + length))
    return index


@compile_inline
def _make_tag(group: int, length: int) -> int:
    """Pack `group` and `length` into a non-zero number. All lengths above 8 are equivalent."""
    return (group << 4) + min(length, 9) + 1


@compile_inline
def _get_first_slot(table: HashTable, word: int, tag: int) -> int:
    """Return the position in `slots` at which the search for a key starts."""
    hashed = _multiply_unsigned(word ^ _multiply_unsigned(tag)) >> 32 & _LOW_BITS
    return (hashed * (len(table.slots) >> 1) >> 32) * 2


@compile_inline
def _hash_text(text: Bytes, start: int, length: int) -> int:
    """Return a hash of more than 8 bytes."""
    hashed = length
    while length > 8:
        length -= 8
        hashed = _mix_bits(hashed ^ load_word(text, start + length))
    return _mix_bits(hashed ^ load_word(text, start))


@compile_inline
def _has_key_at(table: HashTable, index: int, text: Bytes, start: int, length: int) -> bool:
    """Return whether key `index` equals the `length` bytes at `start`, for a `length` above 8."""
    offset = table.offsets[uint64(index)]
    if table.offsets[uint64(index + 1)] - offset != length:
        return False
    while length > 8:
        length -= 8
        if load_word(table.data, offset + length) != load_word(text, start + length):
            return False
    return load_word(table.data, offset) == load_word(text, start)


@compile_inline
def _load_prefix(text: Bytes, start: int, length: int) -> int:
    """Return the first `min(length, 8)` bytes of `text` from `start` as a zero-padded word."""
    return load_word(text, start) & _BYTE_MASKS[uint64(min(length, 8))]


@compile_inline
def _mix_bits(word: int) -> int:
    """Return a hash of `word`."""
    product = _multiply_unsigned(word)
    return product ^ (product >> 32 & _LOW_BITS)


@compile_inline
def _multiply_unsigned(word: int) -> int:
    """Multiply as unsigned integers, because signed overflow is undefined in Numba."""
    return int64(uint64(word) * _MULTIPLIER)
