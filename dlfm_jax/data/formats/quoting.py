"""Splitting delimited text into whole records, and telling a quoted cell from a stray quote.

A *stray quote* starts a cell but is part of its text, as in `"cheap flights`. Read as CSV quoting, it would merge all
the records up to the next quote into one cell. A CSV writer never produces it, so it is an error there. Tab-separated
text is often written without quoting, so there the quote is kept as text.
"""

__lazy_modules__ = ["dlfm_jax.data.compiled.csv_grammar", "dlfm_jax.data.compiled.scanning"]

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.data.compiled.csv_grammar import MALFORMED, UNCLOSED, find_irregular_record
from dlfm_jax.data.compiled.scanning import allocate_text
from dlfm_jax.data.formats.text import TextBlock, TextFile
from dlfm_jax.data.source import MAX_LINE_LENGTH
from dlfm_jax.errors import DlfmError

_CSV_SEPARATORS = (",", ";", "|")
"""With these separators, a stray quote is an error."""
_SEPARATOR_PLACEHOLDER = "\udcff"
"""Replaces the separator for the `csv` module, which accepts only one character. Decoded text has no surrogates."""
_NUMBER = re.compile(r"\s*([+-]?(\d+([.,]\d*)?|\.\d+)(e[+-]?\d+)?|true|false)\s*", re.IGNORECASE)
_MIN_CONCLUSIVE_LINES = 8
"""This many lines of one quoted cell do not all have a record's number of separators by chance."""
_MIN_CONCLUSIVE_SEPARATORS = 4
"""The same for the separators in a quoted cell, if its lines have no numbers to compare."""


class Header(NamedTuple):
    """The layout of a delimited file.

    Attributes:
        names: The name of each column, which may be empty.
        separator: The characters between cells.
        skipped_line_count: The number of lines before the first record, including those of any header.
    """

    names: list[str]
    separator: str
    skipped_line_count: int

    @property
    def separator_bytes(self) -> NDArray[np.uint8]:
        """The separator in UTF-8, as the kernels take it."""
        return np.array(list(self.separator.encode()), np.uint8)


def is_number(cell: str) -> bool:
    """Test whether a cell is a number or a boolean, which is usual in a record and unusual in a header.

    Args:
        cell: The cell's text.

    Returns:
        Whether it is.
    """
    return _NUMBER.fullmatch(cell) is not None


def parse_records(lines: Iterable[str], separator: str) -> Iterator[tuple[range, list[str]]]:
    """Parse lines with Python's `csv` module. This is slow, and serves only headers and error messages.

    Args:
        lines: The lines, with their line feeds.
        separator: The characters between cells.

    Yields:
        The indices in `lines` of each record's lines, and its cells. A blank line has no cells.
    """
    reader = csv.reader(
        (line.replace(separator, _SEPARATOR_PLACEHOLDER) for line in lines),
        delimiter=_SEPARATOR_PLACEHOLDER,
        skipinitialspace=not separator.startswith(" "),
    )
    line_index = 0
    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            yield (
                range(line_index, reader.line_num),
                [cell.replace(_SEPARATOR_PLACEHOLDER, separator) for cell in cells],
            )
            line_index = reader.line_num
    finally:
        csv.field_size_limit(previous_limit)


def read_record_blocks(file: TextFile, header: Header, first_line: int) -> Iterator[TextBlock]:
    """Read a file in blocks of whole records. A record that spans the end of a block moves to the next block.

    Args:
        file: The file.
        header: Its layout.
        first_line: The number of a line at which a record starts.

    Yields:
        Non-empty blocks of valid CSV quoting, which have the same line numbers as the file.

    Raises:
        DlfmError: The file is unreadable, or has a stray quote that cannot be kept as text.
    """
    remainder = None
    for next_block in file.read_blocks(first_line):
        block = next_block if remainder is None else remainder.append_block(next_block)
        records, remainder = _resolve_quotes(file, header, block, is_last=False)
        if records.size:
            yield records
    if remainder is not None:
        yield _resolve_quotes(file, header, remainder, is_last=True)[0]


def _resolve_quotes(
    file: TextFile, header: Header, block: TextBlock, *, is_last: bool
) -> tuple[TextBlock, TextBlock | None]:
    """Return the whole records of `block` with their stray quotes escaped, and the incomplete last record, if any."""
    separator = header.separator_bytes
    column_count = len(header.names)
    allows_stray_quotes = header.separator not in _CSV_SEPARATORS
    replacements: list[tuple[int, int, bytes]] = []
    end = 0
    while True:
        start, end, cell_count, status = find_irregular_record(
            block.text, end, block.size, separator, column_count, allows_stray_quotes
        )
        may_close = status == UNCLOSED and not is_last and block.size - start <= MAX_LINE_LENGTH
        if start == block.size or may_close:
            remainder = block.drop_prefix(start) if may_close else None
            return _replace_spans(block._replace(size=start), replacements), remainder
        is_stray = status in (UNCLOSED, MALFORMED) or _are_separate_records(_decode_span(block, start, end), header)
        line_end = start + next(re.finditer(b"\n", block.text[start:].data)).start()
        line = _decode_span(block, start, line_end)
        cells = line.split(header.separator)
        if allows_stray_quotes and len(cells) == column_count and (is_stray or cell_count != column_count):
            replacements.append((start, line_end, header.separator.join(map(_quote_cell, cells)).encode()))
            end = line_end + 1
        elif is_stray:
            raise DlfmError(
                f"{file.path}, line {block.get_line_number(start)}: a quote is not closed where its cell ends: "
                f'{line[:80]!r}. Remove the quote, or write it as "" inside a quoted cell.'
            )


def _are_separate_records(text: str, header: Header) -> bool:
    """Return whether the lines of `text`, which quotes join into one record, are each a record of their own.

    Each must have a cell for every column. Free text can have that many separators by chance, so the lines must also
    have numbers in the same column, or be too many or too wide for that.
    """
    column_count = len(header.names)
    rows = [_split_line(line, header) for line in text.split("\n") if line.strip()]
    full_count = sum(len(cells) == column_count for cells in rows)
    if column_count > 1 and full_count >= max(_MIN_CONCLUSIVE_LINES, len(rows) / 2):
        return True  # Any other line is then reported as a malformed record.
    if not 1 < full_count == len(rows):
        return False
    number_count = max(sum(map(is_number, column)) for column in zip(*rows, strict=True))
    return number_count > 1 if number_count else (len(rows) - 1) * (column_count - 1) >= _MIN_CONCLUSIVE_SEPARATORS


def _split_line(line: str, header: Header) -> list[str]:
    """Split `line` at each separator or, if that gives too many cells, at those outside its closed quotes."""
    cells = line.split(header.separator)
    if len(cells) <= len(header.names):
        return cells
    separator = re.escape(header.separator)
    closed_cell = rf'(^|{separator}) *+"(?:[^"]|"")*+" *(?={separator}|$)'
    return re.sub(closed_cell, r"\1", line).split(header.separator)


def _decode_span(block: TextBlock, start: int, end: int) -> str:
    """Return the text of `block` from the byte `start` to the byte `end`."""
    return block.text[start:end].tobytes().decode()


def _quote_cell(cell: str) -> str:
    """Return `cell` with CSV quoting."""
    return '"' + cell.replace('"', '""') + '"'


def _replace_spans(block: TextBlock, replacements: list[tuple[int, int, bytes]]) -> TextBlock:
    """Return `block` with the bytes of each of `replacements` between its start and its end."""
    if not replacements:
        return block
    parts = []
    position = 0
    for start, end, content in replacements:
        parts += [block.text[position:start], np.frombuffer(content, np.uint8)]
        position = end
    parts.append(block.text[position : block.size])
    size = sum(map(len, parts))
    text = allocate_text(size)
    np.concatenate(parts, out=text[:size])
    return TextBlock(block.first_line, text, size)
