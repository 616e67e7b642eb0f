"""The Criteo preset: a label, 13 integers and 26 hexadecimal ids, originally tab-separated and without a header."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dlfm_jax.data.formats.csv import create_csv_source, open_csv
from dlfm_jax.data.formats.header import HEADER_SEARCH_LINES, SEPARATORS
from dlfm_jax.data.formats.quoting import Header
from dlfm_jax.data.formats.text import TextFile
from dlfm_jax.data.source import Source, SourceOptions
from dlfm_jax.errors import DlfmError

INTEGER_COLUMNS = [f"I{number}" for number in range(1, 14)]
COLUMNS = ["label", *INTEGER_COLUMNS, *(f"C{number}" for number in range(1, 27))]

_VALID_CELL_COUNTS = (len(COLUMNS), len(COLUMNS) - 1)
_HEXADECIMAL_ID = re.compile(r"\b[0-9a-f]{8}\b")
_COUNT = re.compile(r"[+-]?\d+([.,]0*)?|(?i:|na|nan|null|none|\\n)")
_MIN_HEXADECIMAL_IDS = 8
"""How many ids a record needs to be detected as Criteo's."""


def open_criteo(path: Path, options: SourceOptions) -> Source:
    """Open a Criteo file. With 39 columns it has no label. If it has a header, as copies often do, that is used.

    Args:
        path: The file.
        options: The reader options, as for `open_csv`.

    Returns:
        Its source, for `mark_as_criteo`.

    Raises:
        DlfmError: The file is empty or unreadable, or its first record does not have 39 or 40 cells.
    """
    file = TextFile(path, options.encoding)
    lines = file.read_first_lines(HEADER_SEARCH_LINES)
    line_index = _find_first_record(lines)
    if options.columns or line_index is None or re.search(r"\bC26\b", lines[line_index], re.IGNORECASE):
        return open_csv(path, options._replace(expected_columns=tuple(COLUMNS)))
    separator, cell_count = _count_cells(lines[line_index], options.separator)
    if cell_count not in _VALID_CELL_COUNTS:
        raise DlfmError(
            f"{path}, line {line_index + 1}: {cell_count} cells, but Criteo has 40, or 39 without the label."
        )
    return create_csv_source(file, Header(COLUMNS[-cell_count:], separator, line_index))


def is_criteo(lines: Sequence[str]) -> bool:
    """Test for Criteo's records.

    Args:
        lines: The first lines of a file.

    Returns:
        Whether the first line after any titles is a Criteo record, or a header with Criteo's names above counts. In a
        preprocessed copy, `I1` to `I13` have fractions, and that is a plain table.
    """
    line_index = _find_first_record(lines)
    if line_index is None:
        return False
    separator, cell_count = _count_cells(lines[line_index])
    if cell_count in _VALID_CELL_COUNTS and len(_HEXADECIMAL_ID.findall(lines[line_index])) >= _MIN_HEXADECIMAL_IDS:
        return True
    names, *rows = ([cell.strip('" ') for cell in line.upper().split(separator)] for line in lines[line_index:])
    if not set(names).issuperset(COLUMNS[1:]):
        return False
    count_indices = list(map(names.index, INTEGER_COLUMNS))
    return all(_COUNT.fullmatch(row[index]) for row in rows if len(row) == len(names) for index in count_indices)


def mark_as_criteo(source: Source) -> Source:
    """Declare that a table has Criteo's columns, which selects their default treatment.

    Args:
        source: A CSV file, a Parquet file or a data frame.

    Returns:
        The same records, in the format "criteo".
    """
    return replace(source, format="criteo")


def _find_first_record(lines: Sequence[str]) -> int | None:
    """Return the index of the first of `lines` that is neither blank nor a title, or None."""
    for line_index, line in enumerate(lines):
        separator, _ = _count_cells(line)
        cells = list(filter(None, (cell.strip('" ') for cell in line.split(separator))))
        if len(cells) >= len(INTEGER_COLUMNS) or _HEXADECIMAL_ID.search(line) or (cells and cells[0].isdecimal()):
            return line_index
    return None


def _count_cells(line: str, separator: str | None = None) -> tuple[str, int]:
    """Return `separator` or else the most frequent one in `line`, and the number of cells that it delimits."""
    separator = separator or max(SEPARATORS, key=line.count)
    return separator, line.count(separator) + 1
