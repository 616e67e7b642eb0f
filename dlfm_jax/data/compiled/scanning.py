"""Searching text with vector instructions. Every `text` is followed by `VECTOR_BYTES` of padding."""

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from dlfm_jax.data.compiled.arrays import allocate_array
from dlfm_jax.data.compiled.intrinsics import VECTOR_BYTES, count_set_bits, count_trailing_zeros, match_range
from dlfm_jax.kernels.compilation import compile_inline, compile_kernel

type Bytes = NDArray[np.uint8]

TAB, LINE_FEED, CARRIAGE_RETURN, SPACE = np.frombuffer(b"\t\n\r ", np.uint8)


def allocate_text(size: int) -> Bytes:
    """Allocate an array for text and its padding.

    Args:
        size: The number of bytes of text.

    Returns:
        An uninitialised array with shape (size + VECTOR_BYTES,).
    """
    return allocate_array(size + VECTOR_BYTES, np.uint8)


@compile_inline
def match_byte(text: Bytes, position: int, byte: np.uint8) -> int:
    """Compare `VECTOR_BYTES` bytes with one value.

    Args:
        text: Padded bytes.
        position: The first byte to compare.
        byte: The value.

    Returns:
        A mask in which bit i is set if `text[position + i] == byte`.
    """
    return match_range(text, position, byte, byte)


@compile_inline
def find_byte(text: Bytes, start: int, end: int, byte: np.uint8) -> int:
    """Search forwards for a byte.

    Args:
        text: Padded bytes.
        start: The first position to search.
        end: The position after the last one.
        byte: The value to find.

    Returns:
        The position of its first occurrence, or `end` if there is none.
    """
    mask = match_byte(text, start, byte)
    if mask == 0:  # The first iteration is separate, so that the usual case pays nothing for the loop's setup.
        while mask == 0 and start + VECTOR_BYTES < end:
            start += VECTOR_BYTES
            mask = match_byte(text, start, byte)
    return min(start + count_trailing_zeros(mask), end)


@compile_inline
def find_line_start(text: Bytes, start: int, end: int) -> int:
    """Search backwards for a line feed.

    Args:
        text: Padded bytes.
        start: The first position to search.
        end: The position after the last one.

    Returns:
        The position after the last line feed, or `start` if there is none.
    """
    while end > start and text[end - 1] != LINE_FEED:
        end -= 1
    return end


@compile_kernel
def skip_lines(text: Bytes, size: int, line_count: int) -> int:
    """Find the end of the first lines.

    Args:
        text: Padded bytes, in which each line ends in a line feed.
        size: The number of bytes before the padding.
        line_count: The positive number of lines to skip.

    Returns:
        The position after that many lines, or `size` if there are fewer.
    """
    for position in range(0, size, VECTOR_BYTES):
        mask = match_byte(text, position, LINE_FEED)
        if count_set_bits(mask) >= line_count:
            for _ in range(line_count - 1):
                mask &= mask - 1
            return min(position + count_trailing_zeros(mask) + 1, size)
        line_count -= count_set_bits(mask)
    return size


@compile_kernel
def normalize_lines(text: Bytes, size: int) -> tuple[int, int, int, bool]:
    """Replace CR LF and CR by LF, in place.

    Args:
        text: Padded bytes.
        size: The number of bytes before the padding.

    Returns:
        The new size, the size of the complete lines, their count, and whether all the text is ASCII.
    """
    line_count = 0
    carriage_returns = 0
    high_bytes = 0
    for position in range(0, size, VECTOR_BYTES):
        content_mask = (1 << min(size - position, VECTOR_BYTES)) - 1
        line_count += count_set_bits(match_byte(text, position, LINE_FEED) & content_mask)
        carriage_returns |= match_byte(text, position, CARRIAGE_RETURN) & content_mask
        high_bytes |= match_range(text, position, 0x80, 0xFF) & content_mask
    if carriage_returns != 0:
        size, added_count = _replace_carriage_returns(text, size)
        line_count += added_count
    return size, find_line_start(text, int64(0), size), line_count, high_bytes == 0


@compile_inline
def _replace_carriage_returns(text: Bytes, size: int) -> tuple[int, int]:
    """Return the new size and the number of added line feeds. A final CR stays, because an LF may follow it."""
    new_size = 0
    added_count = 0
    for position in range(size):
        byte = text[uint64(position)]
        if byte == CARRIAGE_RETURN and position + 1 < size:
            if text[uint64(position + 1)] == LINE_FEED:
                continue
            byte = LINE_FEED
            added_count += 1
        text[uint64(new_size)] = byte
        new_size += 1
    return new_size, added_count


@compile_kernel
def has_long_line(text: Bytes, size: int, max_characters: int) -> bool:
    """Check the length of each line, complete or not.

    Args:
        text: Padded UTF-8.
        size: The number of bytes before the padding.
        max_characters: The limit.

    Returns:
        Whether a line has more characters.
    """
    start = int64(0)
    while start + max_characters < size:
        next_start = find_line_start(text, start, start + max_characters + 1)
        if next_start == start:
            next_start = find_byte(text, start, size, LINE_FEED) + 1
            character_count = 0
            for position in range(start, next_start - 1):
                character_count += (text[position] & 0xC0) != 0x80 and text[position] != CARRIAGE_RETURN
            if character_count > max_characters or next_start - start > 4 * (max_characters + 1):
                return True
        start = next_start
    return False
