"""The grammars of libffm, libsvm and Vowpal Wabbit, as kernels for `Tokenizer`.

Every row starts with a token in `LABEL_GROUP`. A feature's name is in the group `FIRST_FIELD_GROUP + n`, where n is the
key of its field's name, or in libsvm its position. `TAG_GROUP` has libffm's ids and libsvm's qids. Of a key in
`MALFORMED_GROUP`, only the position is used.
"""

import numpy as np
from numba import float32, int64, uint64

from dlfm_jax.data.compiled.decimals import parse_decimal
from dlfm_jax.data.compiled.intrinsics import VECTOR_BYTES, count_trailing_zeros, load_word, match_range
from dlfm_jax.data.compiled.scanning import CARRIAGE_RETURN, LINE_FEED, SPACE, TAB, Bytes, find_byte, match_byte
from dlfm_jax.data.compiled.tokenizer import (
    TokenBuffers,
    append_generated_token,
    append_token,
    finish_row,
    flush_tokens,
    intern_text,
    set_token_value,
    should_continue,
)
from dlfm_jax.kernels.compilation import compile_inline, compile_kernel

VALUE_GROUP, MALFORMED_GROUP, FIELD_NAME_GROUP, LABEL_GROUP, TAG_GROUP, FIRST_FIELD_GROUP = map(int64, range(6))

type Factor = tuple[float, int]
"""A value or a scale: a float32 and -1, or else 1 and the key of text that the kernel did not parse."""

_NO_KEY = int64(-1)
_UNIT_FACTOR = float32(1), _NO_KEY
_BAR, _COLON, _COMMENT, _PERCENT, _PLUS, _MINUS, _POINT, _ZERO, _ONE, _NINE = np.frombuffer(b"|:#%+-.019", np.uint8)
_LOWERCASE_BITS, _NAN, _INF, _INFINITY = (
    int64(int.from_bytes(word, "little")) for word in (b" " * 8, b"nan", b"inf", b"infinity")
)
_QUERY_PREFIX = tuple(b"qid:")


@compile_kernel
def tokenize_libffm(text: Bytes, size: int, buffers: TokenBuffers) -> int:
    """Tokenize lines of `[label] field:feature:value ... [%id] [# comment]`.

    Args:
        text: Padded bytes, in which each line ends in a line feed.
        size: The number of bytes before the padding.
        buffers: Receives the tokens.

    Returns:
        The number of rows that have an id.
    """
    position = int64(0)
    tag_count = 0
    while should_continue(buffers, position, size):
        start = _skip_whitespace(text, position)
        if not _ends_record(text, start):
            record_start = start
            marker = _find_tag_marker(text, start, size)
            start = _read_label(buffers, text, start, marker)
            while start < marker and not _ends_record(text, start):
                word_end = _find_word_end(text, start, _COMMENT)
                end = min(word_end, marker)
                field_end, name_end = _find_two_colons(text, start, end)
                if field_end + 1 < name_end < end:
                    field = intern_text(buffers, FIELD_NAME_GROUP, text, start, field_end)
                    append_token(buffers, FIRST_FIELD_GROUP + field, text, field_end + 1, name_end)
                    _set_value(buffers, _read_factor(buffers, text, name_end, end), _UNIT_FACTOR)
                else:
                    intern_text(buffers, MALFORMED_GROUP, text, start, end)
                start = _skip_whitespace(text, word_end)
            if text[uint64(marker)] == _PERCENT:
                tag_count += 1
                _read_tag(buffers, text, record_start, marker)
            finish_row(buffers)
        position = find_byte(text, start, size, LINE_FEED) + 1
    flush_tokens(buffers, text)
    return tag_count


@compile_kernel
def tokenize_libsvm(text: Bytes, size: int, buffers: TokenBuffers, by_position: bool) -> int:
    """Tokenize lines of `[label] [qid:n] index:value ... [# comment]`.

    A row's second token is its qid, which may be empty.

    Args:
        text: Padded bytes, in which each line ends in a line feed.
        size: The number of bytes before the padding.
        buffers: Receives the tokens.
        by_position: Whether a feature's field is its position in the row. Otherwise all features are in field 0.

    Returns:
        The number of rows that have a qid.
    """
    position = int64(0)
    query_count = 0
    while should_continue(buffers, position, size):
        start = _skip_whitespace(text, position)
        if not _ends_record(text, start):
            start = _read_label(buffers, text, start, size)
            end = start
            if _starts_query(text, start):
                query_count += 1
                end = _find_word_end(text, start, _COMMENT)
                start += len(_QUERY_PREFIX)
            append_token(buffers, TAG_GROUP, text, start, find_byte(text, start, end, _COLON))
            start = _skip_whitespace(text, end)
            group = FIRST_FIELD_GROUP
            while not _ends_record(text, start):
                end = _find_word_end(text, start, _COMMENT)
                name_end = find_byte(text, start, end, _COLON)
                if start < name_end < end:
                    append_token(buffers, group, text, start, name_end)
                    _set_value(buffers, _read_factor(buffers, text, name_end, end), _UNIT_FACTOR)
                else:
                    intern_text(buffers, MALFORMED_GROUP, text, start, end)
                group += by_position
                start = _skip_whitespace(text, end)
            finish_row(buffers)
        position = find_byte(text, start, size, LINE_FEED) + 1
    flush_tokens(buffers, text)
    return query_count


@compile_kernel
def tokenize_vw(text: Bytes, size: int, buffers: TokenBuffers) -> int:
    """Tokenize lines of `header|namespace[:scale] [name][:value] ...`.

    The label token is the whole header, with the bar or line feed that ends it. A field's name starts with its bar.
    As in Vowpal Wabbit, only spaces and tabs separate words, `name:text` is one name with the unscaled value 1, and
    the nameless features after each bar are numbered.

    Args:
        text: Padded bytes, in which each line ends in a line feed.
        size: The number of bytes before the padding.
        buffers: Receives the tokens.

    Returns:
        0.
    """
    position = int64(0)
    while should_continue(buffers, position, size):
        start = _skip_whitespace(text, position)
        line_end = find_byte(text, start, size, LINE_FEED)
        position = line_end + 1
        if start == line_end:
            continue
        header_end = find_byte(text, start, line_end, _BAR)
        append_token(buffers, LABEL_GROUP, text, start, header_end + 1)
        start = header_end
        group = FIRST_FIELD_GROUP
        scale = _UNIT_FACTOR
        nameless_count = int64(0)
        while start < line_end:
            end = _find_word_end(text, start + 1, _BAR, LINE_FEED)
            name_end = find_byte(text, start, end, _COLON)
            if text[uint64(start)] == _BAR:
                group = FIRST_FIELD_GROUP + intern_text(buffers, FIELD_NAME_GROUP, text, start, name_end)
                scale = _read_factor(buffers, text, name_end, end)
                nameless_count = int64(0)
            elif name_end < end and _is_text_value(text, name_end + 1, end):
                append_token(buffers, group, text, start, end)
                if text[uint64(end)] == _BAR:  # Vowpal Wabbit would read the next namespace as part of the text.
                    intern_text(buffers, MALFORMED_GROUP, text, name_end, name_end + 1)
            else:
                if start < name_end:
                    append_token(buffers, group, text, start, name_end)
                else:
                    nameless_count += 1
                    _append_nameless(buffers, group, text, start, nameless_count)
                _set_value(buffers, _read_factor(buffers, text, name_end, end), scale)
            start = _skip_whitespace(text, end, LINE_FEED)
        finish_row(buffers)
    flush_tokens(buffers, text)
    return 0


@compile_inline
def _skip_whitespace(text: Bytes, position: int, last_control: np.uint8 = CARRIAGE_RETURN) -> int:
    """Return the position of the next word or line feed. Whitespace is a space, or a tab up to `last_control`."""
    while True:
        byte = text[uint64(position)]
        if byte != SPACE and (byte > last_control or byte < TAB or byte == LINE_FEED):
            return position
        position += 1


@compile_inline
def _find_word_end(text: Bytes, position: int, delimiter: np.uint8, last_control: np.uint8 = CARRIAGE_RETURN) -> int:
    """Return the position of the next `delimiter`, or of whitespace as `_skip_whitespace` defines it."""
    mask = _match_word_end(text, position, delimiter, last_control)
    while mask == 0:
        position += VECTOR_BYTES
        mask = _match_word_end(text, position, delimiter, last_control)
    return position + count_trailing_zeros(mask)


@compile_inline
def _match_word_end(text: Bytes, position: int, delimiter: np.uint8, last_control: np.uint8) -> int:
    """Return a mask of the whitespace and `delimiter` bytes in the vector at `position`."""
    whitespace = match_byte(text, position, SPACE) | match_range(text, position, TAB, last_control)
    return whitespace | match_byte(text, position, delimiter)


@compile_inline
def _find_two_colons(text: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return the positions of the first two colons in `text[start:end]`. A missing one is at `end` or beyond."""
    if end - start > VECTOR_BYTES:
        first = find_byte(text, start, end, _COLON)
        return first, find_byte(text, first + 1, end, _COLON)
    mask = match_byte(text, start, _COLON)
    return start + count_trailing_zeros(mask), start + count_trailing_zeros(mask & (mask - 1))


@compile_inline
def _ends_record(text: Bytes, position: int) -> bool:
    """Return whether `text[position]` ends the line or starts a comment."""
    byte = text[uint64(position)]
    return (byte == LINE_FEED) | (byte == _COMMENT)


@compile_inline
def _starts_query(text: Bytes, position: int) -> bool:
    """Return whether `text` has `qid:` at `position`."""
    for byte in _QUERY_PREFIX:
        if text[position] != byte:
            return False
        position += 1
    return True


@compile_inline
def _read_label(buffers: TokenBuffers, text: Bytes, start: int, limit: int) -> int:
    """Append the word at `start`, up to `limit`, as the label, unless it has a colon. Return the next word's start."""
    end = min(_find_word_end(text, start, _COMMENT), limit)
    if find_byte(text, start, end, _COLON) < end:
        end = start
    append_token(buffers, LABEL_GROUP, text, start, end)
    return _skip_whitespace(text, end)


@compile_inline
def _find_tag_marker(text: Bytes, start: int, size: int) -> int:
    """Return the position of the first `%` from `start` outside a feature name, or else of a line feed or comment."""
    line_end = find_byte(text, start, size, LINE_FEED)
    if find_byte(text, start, line_end, _PERCENT) == line_end:
        return line_end
    while not _ends_record(text, start):
        end = _find_word_end(text, start, _COMMENT)
        field_end, name_end = _find_two_colons(text, start, end)
        marker = find_byte(text, start, end, _PERCENT)
        if field_end < marker < name_end < end:
            marker = find_byte(text, name_end, end, _PERCENT)
        if marker < end:
            return marker
        start = _skip_whitespace(text, end)
    return start


@compile_inline
def _read_tag(buffers: TokenBuffers, text: Bytes, record_start: int, marker: int) -> None:
    """Append the id that follows the percent sign at `marker`. It must be the record's last word, but not its first."""
    start = _skip_whitespace(text, marker + 1)
    end = _find_word_end(text, start, SPACE)
    is_feature = start > marker + 1 and find_byte(text, start, end, _COLON) < end  # As in `0:a:50% 1:b:1`.
    is_last_word = not _ends_record(text, start) and _ends_record(text, _skip_whitespace(text, end))
    if marker == record_start or is_feature or not is_last_word:
        intern_text(buffers, MALFORMED_GROUP, text, marker, marker + 1)
    append_token(buffers, TAG_GROUP, text, start, end)


@compile_inline
def _is_text_value(text: Bytes, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is text: not NaN or infinity, and with a non-digit after any sign and point."""
    start += (text[uint64(start)] == _PLUS) | (text[uint64(start)] == _MINUS)
    first = start + (text[uint64(start)] == _POINT)
    if first >= end or _ZERO <= text[uint64(first)] <= _NINE:
        return False
    word = load_word(text, start) | _LOWERCASE_BITS
    if end - start == 3:
        return word & 0xFFFFFF != _NAN and word & 0xFFFFFF != _INF
    return end - start != 8 or word != _INFINITY


@compile_inline
def _read_factor(buffers: TokenBuffers, text: Bytes, name_end: int, end: int) -> Factor:
    """Return the number that follows a colon at `name_end`, or 1 if the word ends there."""
    if name_end == end or (name_end + 2 == end and text[uint64(name_end + 1)] == _ONE):
        return _UNIT_FACTOR
    number = parse_decimal(text, name_end + 1, end)
    if np.isnan(number):
        return float32(1), intern_text(buffers, VALUE_GROUP, text, name_end + 1, end)
    return float32(number), _NO_KEY


@compile_inline
def _append_nameless(buffers: TokenBuffers, group: int, text: Bytes, word_start: int, number: int) -> None:
    """Append a feature named `:number`. The name is written at `word_start` in the scratch buffer, to locate errors."""
    end = word_start + 1
    remaining = number
    while remaining > 0:
        end += 1
        remaining //= 10
    buffers.scratch[word_start] = _COLON
    for position in range(end - 1, word_start, -1):
        buffers.scratch[position] = _ZERO + number % 10
        number //= 10
    append_generated_token(buffers, group, text, word_start, end)


@compile_inline
def _set_value(buffers: TokenBuffers, value: Factor, scale: Factor) -> None:
    """Set the last token's value to `value` times `scale`, unless that is known to be 1."""
    number = value[0] * scale[0]
    if number != 1 or max(value[1], scale[1]) != _NO_KEY:
        set_token_value(buffers, number, value[1], scale[1])
