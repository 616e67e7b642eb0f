"""The grammar of CSV, as a kernel for `Tokenizer`.

A cell is quoted if its first byte after any spaces is a quote. Inside it, two quotes stand for one. Any text between
the closing quote and the separator belongs to the cell.
"""

import numpy as np
from numba import int64, uint64

from dlfm_jax.data.compiled.intrinsics import VECTOR_BYTES, count_trailing_zeros
from dlfm_jax.data.compiled.scanning import LINE_FEED, SPACE, Bytes, find_byte, find_line_start, match_byte
from dlfm_jax.data.compiled.tokenizer import (
    TokenBuffers,
    append_generated_token,
    append_token,
    discard_row,
    finish_row,
    flush_tokens,
    should_continue,
)
from dlfm_jax.kernels.compilation import compile_inline, compile_kernel

ALL_KEYS_USED, ROWS_DISCARDED, WRONG_CELL_COUNT = range(3)
WELL_FORMED, UNCLOSED, MALFORMED = range(3)

_QUOTE = np.uint8(ord('"'))


@compile_kernel
def tokenize_csv(
    text: Bytes, size: int, buffers: TokenBuffers, separator: Bytes, column_count: int, is_filler: Bytes
) -> int:
    """Append each cell as a token whose group is its column's index.

    Args:
        text: Padded bytes, in which each line ends in a line feed.
        size: The number of bytes before the padding.
        buffers: Receives the tokens.
        separator: The bytes between cells.
        column_count: The number of cells in a record.
        is_filler: Shape (256,). A record with another number of cells is discarded if this is set for all its
            bytes.

    Returns:
        `WRONG_CELL_COUNT` at the first such record that cannot be discarded. Otherwise `ROWS_DISCARDED` if any was,
        so that some keys may have no token, or else `ALL_KEYS_USED`.
    """
    position = int64(0)
    status = ALL_KEYS_USED
    while should_continue(buffers, position, size):
        record_start = position
        if text[position] == LINE_FEED:
            position += 1
            continue
        cell_count = int64(0)
        while True:
            start = position
            content_start = _skip_spaces(text, start, separator)
            is_quoted = text[uint64(content_start)] == _QUOTE
            if is_quoted:
                position = min(_find_closing_quote(text, content_start, size), size - 1)
                start = content_start + 1
            end = _find_cell_end(text, position, separator)
            if is_quoted and find_byte(text, start, end, _QUOTE) + 1 != end:
                length = _unquote_cell(text, content_start, end, buffers.scratch)
                append_generated_token(buffers, cell_count, text, int64(0), length)
            else:
                append_token(buffers, cell_count, text, start, end - is_quoted)
            cell_count += 1
            if text[uint64(end)] == LINE_FEED:
                position = end + 1
                break
            position = end + len(separator)
        if cell_count == column_count:
            finish_row(buffers)
            continue
        discard_row(buffers, text)
        status = ROWS_DISCARDED
        for byte_position in range(record_start, position - 1):
            if not is_filler[text[byte_position]]:
                return WRONG_CELL_COUNT
    flush_tokens(buffers, text)
    return status


@compile_kernel
def find_irregular_record(
    text: Bytes, start: int, size: int, separator: Bytes, column_count: int, allows_stray_quotes: bool
) -> tuple[int, int, int, int]:
    """Find the first record whose quotes may be stray.

    Such a record has a quoted cell with a line feed or, if `allows_stray_quotes`, with a separator. It also has bad
    quoting, another number of cells than `column_count`, or first and last lines with enough separators for a record.

    Args:
        text: Padded bytes, in which each line ends in a line feed.
        start: The start of a record, from which to search.
        size: The number of bytes before the padding.
        separator: The bytes between cells.
        column_count: The number of cells in a record.
        allows_stray_quotes: Whether the text may have been written without quoting.

    Returns:
        The record's start, which is `size` if there is none, and then the results of `_scan_record`.
    """
    quote = find_byte(text, start, size, _QUOTE)
    while quote < size:
        last_quote = _find_closing_quote(text, quote, size) if _starts_cell(text, quote, separator) else quote
        search_start = last_quote + 1
        if find_byte(text, quote, last_quote, LINE_FEED) < last_quote or (
            allows_stray_quotes and find_byte(text, quote, last_quote, separator[0]) < last_quote
        ):
            record_start = find_line_start(text, start, quote)
            end, cell_count, status = _scan_record(text, record_start, size, separator)
            last_line_start = find_line_start(text, record_start, end - 1)
            has_full_lines = (
                last_line_start > record_start
                and _count_line_cells(text, record_start, separator) >= column_count
                and _count_line_cells(text, last_line_start, separator) >= column_count
            )
            if status != WELL_FORMED or cell_count != column_count or has_full_lines:
                return record_start, end, cell_count, status
            search_start = end
        quote = find_byte(text, search_start, size, _QUOTE)
    return size, size, 0, WELL_FORMED


@compile_inline
def _scan_record(text: Bytes, position: int, size: int, separator: Bytes) -> tuple[int, int, int]:
    """Return the end of the record at `position`, its number of cells, and the status of its quoting.

    It is `UNCLOSED` if a quoted cell reaches `size`, and `MALFORMED` if text follows one that has a line feed.
    """
    cell_count = int64(0)
    while True:
        cell_count += 1
        quote = _skip_spaces(text, position, separator)
        if text[quote] == _QUOTE:
            position = _find_closing_quote(text, quote, size)
            if position == size:
                return size, cell_count, UNCLOSED
            following = _skip_spaces(text, position + 1, separator)
            has_line_feed = find_byte(text, quote, position, LINE_FEED) < position
            if has_line_feed and _find_cell_end(text, following, separator) != following:
                return following, cell_count, MALFORMED
        end = _find_cell_end(text, position, separator)
        if text[end] == LINE_FEED:
            return end + 1, cell_count, WELL_FORMED
        position = end + len(separator)


@compile_inline
def _count_line_cells(text: Bytes, position: int, separator: Bytes) -> int:
    """Return the number of cells in the line that starts at `position`, ignoring quotes."""
    cell_count = int64(1)
    end = _find_cell_end(text, position, separator)
    while text[end] != LINE_FEED:
        cell_count += 1
        end = _find_cell_end(text, end + len(separator), separator)
    return cell_count


@compile_inline
def _starts_cell(text: Bytes, position: int, separator: Bytes) -> bool:
    """Return whether only skipped spaces lie between the start of a cell and `position`."""
    while position > 0 and text[position - 1] != LINE_FEED:
        if position >= len(separator) and _is_separator(text, position - len(separator), separator):
            return True
        if text[position - 1] != SPACE or separator[0] == SPACE:
            return False
        position -= 1
    return True


@compile_inline
def _skip_spaces(text: Bytes, position: int, separator: Bytes) -> int:
    """Return the first position from `position` on without a space, unless a space may start `separator`."""
    while text[uint64(position)] == SPACE and separator[0] != SPACE:
        position += 1
    return position


@compile_inline
def _is_separator(text: Bytes, position: int, separator: Bytes) -> bool:
    """Return whether `separator` starts at `position`. It has no line feed, so the comparison stays in the line."""
    index = int64(0)
    while index < len(separator) and text[uint64(position + index)] == separator[uint64(index)]:
        index += 1
    return index == len(separator)


@compile_inline
def _find_cell_end(text: Bytes, position: int, separator: Bytes) -> int:
    """Return the position of the next `separator` or line feed."""
    while True:
        mask = match_byte(text, position, separator[0]) | match_byte(text, position, LINE_FEED)
        if mask == 0:
            position += VECTOR_BYTES
            continue
        position += count_trailing_zeros(mask)
        if len(separator) == 1 or text[uint64(position)] == LINE_FEED or _is_separator(text, position, separator):
            return position
        position += 1


@compile_inline
def _find_closing_quote(text: Bytes, opening_quote: int, size: int) -> int:
    """Return the position of the first quote after `opening_quote` that is not doubled, or `size`."""
    quote = find_byte(text, opening_quote + 1, size, _QUOTE)
    while quote < size and text[quote + 1] == _QUOTE:
        quote = find_byte(text, quote + 2, size, _QUOTE)
    return quote


@compile_inline
def _unquote_cell(text: Bytes, opening_quote: int, end: int, output: Bytes) -> int:
    """Write the content of a quoted cell to `output`, and return its length."""
    length = 0
    is_quoted = True
    position = opening_quote + 1
    while position < end:
        byte = text[uint64(position)]
        position += 1
        if is_quoted and byte == _QUOTE:
            is_quoted = text[uint64(position)] == _QUOTE
            if not is_quoted:
                continue
            position += 1
        output[uint64(length)] = byte
        length += 1
    return length
