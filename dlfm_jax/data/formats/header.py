"""Finding the header and the separator of a delimited file, or applying `data.columns` to one without a header."""

from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

from dlfm_jax.data.formats.quoting import Header, is_number, parse_records
from dlfm_jax.data.formats.text import TextFile
from dlfm_jax.data.source import MAX_COLUMNS, SourceOptions
from dlfm_jax.errors import DlfmError

HEADER_SEARCH_LINES = 50
"""How many lines at the start of a file are searched for its header and its format."""
SEPARATORS = ",\t;|"
"""The separators that need no `data.separator`."""

_COLUMNS_ADVICE = "name the columns in data.columns or --columns, as in data.columns=[label,user,ad]"
_SEPARATOR_ADVICE = "name the separator in data.separator or --separator, as in data.separator='::'"
_MAX_SEARCH_CHARACTERS = 1 << 20
_MIN_NUMBERED_COLUMNS = 3
"""A header of the numbers 0, 1, 2 and so on needs this many to differ from a record."""


class _Candidate(NamedTuple):
    """One of a file's first lines, read as a header.

    Attributes:
        header: The layout that it implies.
        rows_above: The cells of the earlier lines that have as many cells.
        rows_below: Those of the later lines.
    """

    header: Header
    rows_above: list[list[str]]
    rows_below: list[list[str]]

    def find_recurring_cells(self, cells: Sequence[str]) -> list[str]:
        """Return the non-empty `cells` that are also in the same column of `rows_below`."""
        return [cell for index, cell in enumerate(cells) if cell and any(row[index] == cell for row in self.rows_below)]


def find_header(file: TextFile, options: SourceOptions) -> Header:
    """Determine the column names and the separator.

    The header is the line with the most expected names, so titles may precede it. Ties prefer several named columns,
    then the earliest line, then a model's separator, then the most columns.

    Args:
        file: The file. Each of its first `HEADER_SEARCH_LINES` lines is tried with each separator.
        options: The reader options. `columns`, or else `default_columns`, applies if the file has no header.

    Returns:
        The layout.

    Raises:
        DlfmError: The file is empty or unreadable, its header is missing, or it does not match the given columns.
    """
    lines = _read_search_lines(file)
    separators = [options.separator] if options.separator else [options.default_separator, *SEPARATORS]
    headers = [
        header
        for separator in dict.fromkeys(filter(None, separators))
        for line_index in range(len(lines))
        if any((header := _parse_header(lines, line_index, separator)).names)
    ]
    column_names = options.columns or options.default_columns
    if not headers:
        if column_names:
            return Header(list(column_names), options.separator or options.default_separator or SEPARATORS[0], 0)
        raise DlfmError(f"{file.path} is empty: it needs a header line that names the columns.")
    expected_names = {name.casefold() for name in (*options.expected_columns, *column_names)}

    def score_header(header: Header) -> tuple[int, ...]:
        matches = expected_names.intersection(map(str.casefold, header.names))
        has_several_names = sum(map(bool, header.names)) > 1
        first_line = header.skipped_line_count - "".join(header.names).count("\n")
        is_default = has_several_names and header.separator == options.default_separator
        word_count = sum(not is_number(name) for name in matches)
        return word_count, len(matches), has_several_names, -first_line, is_default, len(header.names)

    candidate = _create_candidate(max(headers, key=score_header), headers)
    if len(candidate.header.names) > MAX_COLUMNS:
        raise DlfmError(f"{file.path} has {len(candidate.header.names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    # A record could have one name as a value. With a model's columns, an ads file may have only one of them.
    min_match_count = min(max(len(options.columns), 1), 2)
    if column_names and not _has_known_names(candidate, expected_names, min_match_count):
        return _apply_column_names(file, headers, column_names, is_inherited=not options.columns)
    _check_header(file, candidate, expected_names)
    return candidate.header


def describe_header_problem(header: Header, expected_columns: Collection[str]) -> str:
    """Explain why a file may lack a column.

    Args:
        header: The file's layout.
        expected_columns: The columns that the file should have.

    Returns:
        Sentences for the end of the error message. They are empty if the header has any of `expected_columns`.
    """
    if not {name.casefold() for name in expected_columns}.isdisjoint(map(str.casefold, header.names)):
        return ""
    line = f"Line {header.skipped_line_count}"
    if len(header.names) == 1:
        return f" {line} has no known separator: {_SEPARATOR_ADVICE}. If the header is missing, {_COLUMNS_ADVICE}."
    if any(map(is_number, header.names)):
        return f" {line} looks like data, so the header is missing: {_COLUMNS_ADVICE}."
    return f" If the header is missing, {_COLUMNS_ADVICE}."


def _read_search_lines(file: TextFile) -> list[str]:
    """Return the first lines of `file` with their line feeds. There are fewer if they are very long."""
    lines = []
    character_count = 0
    for line in islice(file.read_lines(), HEADER_SEARCH_LINES):
        lines.append(line)
        character_count += len(line)
        if character_count > _MAX_SEARCH_CHARACTERS:
            break
    return lines


def _parse_header(lines: Sequence[str], line_index: int, separator: str) -> Header:
    """Parse the record that starts at `line_index` of `lines`. A stray quote does not extend it over later records."""
    line_range, cells = next(parse_records(lines[line_index:], separator))
    record_lines = lines[line_index : line_index + len(line_range)]
    end_lines = (record_lines[0], record_lines[-1])
    if len(record_lines) > 1 and all(line.count(separator) >= len(cells) - 1 for line in end_lines):
        record_lines = record_lines[:1]
        cells = record_lines[0].split(separator)
    return Header([cell.strip() for cell in cells], separator, line_index + len(record_lines))


def _create_candidate(header: Header, headers: Sequence[Header]) -> _Candidate:
    """Return `header` with the other `headers` that have its separator and its number of cells."""
    rows = [other for other in headers if (other.separator, len(other.names)) == (header.separator, len(header.names))]
    return _Candidate(
        header,
        [row.names for row in rows if row.skipped_line_count < header.skipped_line_count],
        [row.names for row in rows if row.skipped_line_count > header.skipped_line_count],
    )


def _has_known_names(candidate: _Candidate, known_names: set[str], min_match_count: int) -> bool:
    """Return whether `candidate` is a header with `min_match_count` of `known_names`, and not a record."""
    names = [name.casefold() for name in candidate.header.names]
    matches = {name for name in names if name in known_names and not is_number(name)}
    return (
        len(matches) >= min_match_count
        and all(name in known_names for name in names if is_number(name))
        and matches.isdisjoint(map(str.casefold, candidate.find_recurring_cells(candidate.header.names)))
    )


def _check_header(file: TextFile, candidate: _Candidate, expected_names: set[str]) -> None:
    """Reject `candidate` if it is a record that has one of `expected_names` as a value, or if records precede it."""
    names = [name for name in candidate.header.names if name]
    matches = expected_names.intersection(map(str.casefold, names))
    line = f"{file.path}, line {candidate.header.skipped_line_count}"
    if matches and all(map(is_number, matches)):
        numbers = list(filter(is_number, names))
        is_numbered = len(numbers) >= _MIN_NUMBERED_COLUMNS and numbers == list(map(str, range(len(numbers))))
        recurring_names = set(candidate.find_recurring_cells(candidate.header.names))
        is_expected = len(matches) == len(numbers) > 1 and recurring_names.issubset(numbers)
        if recurring_names.issuperset(numbers) or not (is_numbered or is_expected):
            raise DlfmError(
                f"{file.path} has no header line: its first lines look like data. Add one, or {_COLUMNS_ADVICE}."
            )
    for cells in candidate.rows_above:
        recurring_cells = candidate.find_recurring_cells(cells)
        is_full = 2 * sum(map(bool, cells)) > len(cells)
        if is_full and (len(recurring_cells) > 1 or any(map(is_number, recurring_cells))):
            raise DlfmError(
                f"{line} looks like the header, but records precede it. Move the header to the first line. If the "
                f"header is missing, {_COLUMNS_ADVICE}."
            )


def _apply_column_names(
    file: TextFile, headers: Sequence[Header], names: Sequence[str], *, is_inherited: bool
) -> Header:
    """Return the layout of a `file` without a header, whose first lines parse as `headers`, with these `names`."""
    origin = "the model's data.columns" if is_inherited else "data.columns"
    fitting_rows = [header for header in headers if len(header.names) == len(names)]
    separators = [header.separator for header in fitting_rows]
    if not separators:
        first_row = min(headers, key=lambda header: (header.skipped_line_count, -len(header.names)))
        advice = _SEPARATOR_ADVICE if len(first_row.names) == 1 else _COLUMNS_ADVICE
        raise DlfmError(
            f"{file.path}, line {first_row.skipped_line_count}: {len(first_row.names)} cells, but {origin} has "
            f"{len(names)} names, and no header has those names. To read this file, {advice}."
        )
    separator, *others = sorted(dict.fromkeys(separators), key=separators.count, reverse=True)
    if len(names) > 1 and others and separators.count(others[0]) == separators.count(separator):
        raise DlfmError(
            f"{file.path} has {len(names)} columns with either {separator!r} or {others[0]!r} between them: "
            f"{_SEPARATOR_ADVICE}."
        )
    first_cells, *rows = (header.names for header in fitting_rows if header.separator == separator)
    has_only_words = all(cell and not is_number(cell) for cell in first_cells)
    if is_inherited and has_only_words and any(all(map(is_number, column)) for column in zip(*rows, strict=True)):
        raise DlfmError(
            f"{file.path} starts with a header that lacks the names in {origin}: {', '.join(names)}. Rename its "
            f"columns or, if that line is a record, {_COLUMNS_ADVICE}."
        )
    return Header(list(names), separator, 0)
