"""Recognising the rows of totals that spreadsheets and ad platforms add to a table.

No single sign is sufficient: Total is also an advertiser, cells may be empty, and a number may equal a sum by chance.
A record is a row of totals if it has two of these:

- A cell such as `Total` or `Grand total`.
- A cell that is empty, text or a number, in a column where no adjacent record's cell is.
- A number that is the sum of the rest of its column. Each such column counts.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

type Record = dict[str, str]
"""The text of a record's cells, by column name."""

SUM_TOLERANCE = 1e-6
"""The relative error of a sum that was computed in float32."""
MIN_NEIGHBORS = 2
"""A table with fewer other records has no row of totals."""

_TOTAL_CAPTION = re.compile(r"(grand |overall |sub)?totals?( ?[:(\-–—].*| (of|for) .*)?|sum:?", re.IGNORECASE)
_EMPTY_CHARACTERS = " -–—"
"""Reports write dashes in the cells that have no total."""
_MIN_SUM_TERMS = 5
"""Without a caption, one of the sums needs this many non-zero terms. The ids 1, 2 and 3 are not a sum."""


def has_total_caption(record: Record) -> bool:
    """Test for a cell such as `Total`.

    Args:
        record: The record.

    Returns:
        Whether it has one.
    """
    return any(map(_TOTAL_CAPTION.fullmatch, record.values()))


def is_totals_row(record: Record, neighbors: Sequence[Record], is_column_sum: Callable[[str, float], bool]) -> bool:
    """Test a record at the start or the end of a table.

    Args:
        record: The record.
        neighbors: Some of the records next to it.
        is_column_sum: Takes a column's name and its number in `record`. Returns whether all the other records add up
            to that number. It is slow, and is called only if `neighbors` allow such a sum.

    Returns:
        Whether `record` is a row of totals.
    """
    if len(neighbors) < MIN_NEIGHBORS:
        return False
    has_caption = has_total_caption(record)
    has_outlier = any(
        all(_classify_cell(neighbor[name]) != _classify_cell(cell) for neighbor in neighbors)
        for name, cell in record.items()
    )
    if has_caption and has_outlier and not any(map(_is_category, record.values())):
        return True
    numbers = {name: _parse_number(cell) for name, cell in record.items()}
    terms = {name: [_parse_number(other[name]) for other in neighbors] for name in record if numbers[name] > 1}
    names = [name for name in terms if max(terms[name]) < numbers[name] >= sum(terms[name]) * (1 - SUM_TOLERANCE)]
    required_count = 1 if has_caption or has_outlier else 2
    if len(names) < required_count:
        return False
    names = [name for name in names if is_column_sum(name, numbers[name])]
    has_many_terms = any(sum(map(bool, terms[name])) >= _MIN_SUM_TERMS for name in names)
    return len(names) >= required_count and (has_caption or has_many_terms)


def _classify_cell(cell: str) -> Literal["empty", "text", "number"]:
    """Return the type of `cell`. Anything without letters, such as 2.5% or a date, counts as a number."""
    if not cell.strip(_EMPTY_CHARACTERS):
        return "empty"
    return "text" if any(map(str.isalpha, cell)) else "number"


def _is_category(cell: str) -> bool:
    """Return whether `cell` is text other than a caption."""
    return _classify_cell(cell) == "text" and not _TOTAL_CAPTION.fullmatch(cell)


def _parse_number(cell: str) -> float:
    """Return the finite number in `cell`, which may have a decimal comma, or else 0."""
    with suppress(ValueError):
        if math.isfinite(number := float(cell.replace(",", "."))):
            return number
    return 0.0
