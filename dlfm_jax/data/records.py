"""Leaving out the records of a source that are not data, and counting them."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.numbers import parse_numbers
from dlfm_jax.data.source import RecordSelection
from dlfm_jax.data.totals import MIN_NEIGHBORS, SUM_TOLERANCE, Record, has_total_caption, is_totals_row

_WINDOW_LENGTH = 16
"""The number of records at each end of a source that are compared to find its rows of totals."""


@dataclass
class SkippedRecords:
    """The records that a pass left out of one source.

    Attributes:
        empty_count: The number of records in which every cell is empty.
        totals_locations: The location of each row of totals, such as "line 7".
    """

    empty_count: int = 0
    totals_locations: list[str] = field(default_factory=list)


class _PendingChunk(NamedTuple):
    """A chunk that may have a row of totals.

    Attributes:
        chunk: The unfiltered records.
        content_rows: The indices of those that are not empty.
        is_selected: Whether to keep each record, with shape (rows,).
    """

    chunk: Chunk
    content_rows: NDArray[np.intp]
    is_selected: NDArray[np.bool_]


def select_records(chunks: Iterable[Chunk], selection: RecordSelection, skipped: SkippedRecords) -> Iterator[Chunk]:
    """Filter the records of one source.

    Args:
        chunks: All its records, in non-empty chunks.
        selection: The records to keep.
        skipped: Receives the others.

    Yields:
        Non-empty chunks of the selected records, which keep their locations.
    """
    pending: deque[_PendingChunk] = deque()
    should_check_start = selection == "valid"  # Otherwise, the indices of the later records would change.
    for chunk in chunks:
        if selection == "all" or chunk.source.has_tokens:
            yield chunk
            continue
        has_content = ~chunk.find_empty_records()
        is_selected = has_content if selection == "valid" else np.ones(len(chunk), bool)
        skipped.empty_count += len(chunk) - int(np.count_nonzero(is_selected))
        pending.append(_PendingChunk(chunk, np.flatnonzero(has_content), is_selected))
        while sum(len(later.content_rows) for later in islice(pending, 1, None)) >= _WINDOW_LENGTH:
            if should_check_start:
                _deselect_totals(pending, skipped, at_end=False)
                should_check_start = False
            yield from _filter_chunks([pending.popleft()])
    _deselect_totals(pending, skipped, at_end=True)
    if should_check_start and not skipped.totals_locations:
        _deselect_totals(pending, skipped, at_end=False)
    yield from _filter_chunks(pending)


def _filter_chunks(pending: Iterable[_PendingChunk]) -> Iterator[Chunk]:
    """Yield the selected records of each of `pending` that has any."""
    return (chunk.filter_rows(is_selected) for chunk, _, is_selected in pending if is_selected.any())


def _deselect_totals(pending: Sequence[_PendingChunk], skipped: SkippedRecords, *, at_end: bool) -> None:
    """Move the rows of totals at the end or the start of `pending` to `skipped`. A report may have several."""
    if sum(len(item.content_rows) for item in pending) <= MIN_NEIGHBORS:
        return
    step = -1 if at_end else 1
    rows: list[tuple[_PendingChunk, int]] = []
    records: list[Record] = []
    for item in list(pending)[::step]:
        indices = item.content_rows[::step][: _WINDOW_LENGTH - len(rows)]
        rows += [(item, index) for index in indices.tolist()]
        records += _read_records(item.chunk, indices)
    caption_count = next((index for index, record in enumerate(records) if not has_total_caption(record)), 0)
    is_column_sum = partial(_is_column_sum, [item.chunk for item in pending])
    for count in range(max(caption_count, 1), 0, -1):
        if is_totals_row(records[count - 1], records[count:], is_column_sum):
            for (chunk, _, is_selected), index in rows[:count][::step]:
                is_selected[index] = False
                skipped.totals_locations.append(chunk.source.locate_record(chunk.start, index))
            return


def _read_records(chunk: Chunk, indices: NDArray[np.intp]) -> list[Record]:
    """Return the cells that are text or numbers in the rows `indices` of `chunk`, without its partition columns."""
    columns = {
        name: ["" if cell is None or cell != cell else str(cell).strip() for cell in column.take(indices).to_pylist()]
        for name, column in chunk.get_stored_columns()
        if _has_text_or_numbers(column.type) and chunk.source.columns.count(name) == 1
    }
    return [{name: cells[index] for name, cells in columns.items()} for index in range(len(indices))]


def _has_text_or_numbers(data_type: pa.DataType) -> bool:
    """Return whether a column of `data_type` can have a caption or a sum."""
    if pa.types.is_dictionary(data_type):
        return _has_text_or_numbers(data_type.value_type)
    is_numeric = pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)
    return is_numeric or data_type in (pa.string(), pa.large_string())


def _is_column_sum(chunks: Sequence[Chunk], name: str, number: float) -> bool:
    """Return whether the column `name` adds up to twice `number`. Its source is read only if `chunks` allow that."""
    source = chunks[0].source
    limit = 2 * number * (1 + SUM_TOLERANCE)
    if sum(_sum_column(chunk, name) for chunk in chunks) > limit:
        return False
    total = 0.0
    for start, table in source.read_tables():
        total += _sum_column(Chunk(source, start, table), name)
        if total > limit:
            return False
    return math.isclose(total, 2 * number, rel_tol=SUM_TOLERANCE)


def _sum_column(chunk: Chunk, name: str) -> float:
    """Return the sum of the numbers in the column `name` of `chunk`."""
    column = chunk.get_column(name)
    return float(np.nansum(parse_numbers(column.cells)[0] * column.count_occurrences()))
