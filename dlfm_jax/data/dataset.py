"""All the encoded rows of a split, of which only a few are in memory at a time."""

__lazy_modules__ = ["jaxtyping"]

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from jaxtyping import Float
from numpy.typing import NDArray

from dlfm_jax.data.encoding import EncodedChunk
from dlfm_jax.data.fields import Field
from dlfm_jax.data.fields.counting import Histogram

_MAX_INITIAL_ROWS = 1024
_TIME_ROWS_PER_READ = 1 << 17

type TableReader = Callable[[int], Iterator[pa.Table]]
"""Yields the encoded rows from the given row index on."""


class _Cursor:
    """Continues from the previous read where possible, because seeking can mean parsing the log again."""

    def __init__(self) -> None:
        self._tables: Iterator[pa.Table] = iter(())
        self._buffer: list[pa.Table] = []
        self._buffer_start = -1

    def read_rows(self, read_tables: TableReader, row_range: slice) -> pa.Table:
        """Return the rows in `row_range`. Call `read_tables` only if the buffer does not reach its start."""
        if not 0 <= self._buffer_start <= row_range.start <= self._buffer_stop:
            self._tables = read_tables(row_range.start)
            self._buffer = []
            self._buffer_start = row_range.start
        while self._buffer_stop < row_range.stop:
            self._buffer.append(next(self._tables))
        remaining_rows = pa.concat_tables(self._buffer).slice(row_range.start - self._buffer_start)
        self._buffer = [remaining_rows]
        self._buffer_start = row_range.start
        return remaining_rows.slice(0, row_range.stop - row_range.start).combine_chunks()

    @property
    def _buffer_stop(self) -> int:
        """The index of the first row after the buffer."""
        return self._buffer_start + sum(map(len, self._buffer))


@dataclass(frozen=True, eq=False)
class EncodedDataset:
    """Encoded rows that can be read any number of times. Sequential reads are the fastest.

    Iteration yields the rows as `EncodedChunk`s. `dataclasses.replace` returns a copy with its own read position.

    Attributes:
        fields: The fields that encoded the rows.
        read_tables: Reads the rows from the cache, or encodes them again if they are not cached.
        row_count: The number of rows.
        max_token_counts: The maximum number of tokens that each field has in one row, of shape (fields,).
        negative_rate: The fraction of non-clicks that the log kept.
        weight_unit: The divisor of the row weights.
    """

    fields: tuple[Field, ...]
    read_tables: TableReader
    row_count: int
    max_token_counts: NDArray[np.int64]
    negative_rate: float = 1.0
    weight_unit: float = 1.0
    _cursor: _Cursor = field(default_factory=_Cursor, init=False, repr=False)

    def __len__(self) -> int:
        return self.row_count

    def __iter__(self) -> Iterator[EncodedChunk]:
        remaining_count = self.row_count
        for table in self.read_tables(0):
            yield self.wrap_table(table.slice(0, remaining_count))
            remaining_count -= len(table)
            if remaining_count <= 0:
                return

    def read_rows(self, row_range: slice) -> EncodedChunk:
        """Read consecutive rows. This moves the read position, so it is not thread-safe.

        Args:
            row_range: The rows, with an explicit start and a stop of at most `row_count`.

        Returns:
            Those rows.
        """
        return self.wrap_table(self._cursor.read_rows(self.read_tables, row_range))

    def read_initial_rows(self) -> EncodedChunk:
        """Return the *initial rows*: the first 5% of the rows, at least 1 and at most 1,024."""
        return self.read_rows(slice(0, min(_MAX_INITIAL_ROWS, max(len(self) // 20, 1))))

    def compute_initial_click_rates(self) -> Float[np.ndarray, " initial_rows+1"]:
        """Compute the running click rate of the initial rows, (0.5 + Σ w·y) / (1 + Σ w).

        A new model's bias starts at the last rate. With a bias of 0, a log with few clicks would start with
        gradients so large that AdaGrad's steps stayed small for the rest of the run.

        Returns:
            The rate before each initial row, and the rate after the last.
        """
        rows = self.read_initial_rows()
        weights = rows.weights.astype(np.float64)
        rates = np.cumsum(np.r_[0.5, weights * rows.labels]) / np.cumsum(np.r_[1.0, weights])
        return rates.clip(1e-6, 1 - 1e-6)

    def compute_initial_predictions(self) -> Float[np.ndarray, " initial_rows"]:
        """Compute progressive predictions for the initial rows, whose labels have leaked into the model's bias.

        Returns:
            The running click rate before each row, corrected for `negative_rate`.
        """
        rates = self.compute_initial_click_rates()[:-1]
        return rates / (rates + (1 - rates) / self.negative_rate)

    def compute_end_times(self, row_ranges: Sequence[slice]) -> list[float]:
        """Estimate the time at the end of each range of rows.

        Args:
            row_ranges: Non-empty ranges of rows.

        Returns:
            The 99th percentile of each range's times, in seconds. Unlike the maximum, it ignores a few wrong dates.
        """
        end_times = []
        for row_range in row_ranges:
            histogram = Histogram()
            for subrange in split_row_range(row_range, _TIME_ROWS_PER_READ):
                histogram.add_numbers(self.read_rows(subrange).times)
            end_times.append(float(histogram.numbers[histogram.find_quantile_indices(0.99)]))
        return end_times

    def wrap_table(self, table: pa.Table) -> EncodedChunk:
        """Return the encoded rows in `table` as a chunk with this dataset's `negative_rate` and `weight_unit`.

        Args:
            table: Rows as `encode_chunk` returns them.
        """
        return EncodedChunk(table, self.negative_rate, self.weight_unit)


def split_row_range(row_range: slice, length: int) -> Iterator[slice]:
    """Split a range of rows into consecutive ranges.

    Args:
        row_range: A range with an explicit start and stop.
        length: The number of rows in each range but the last, which may be shorter.

    Returns:
        An iterator over the ranges.
    """
    starts = range(row_range.start, row_range.stop, length)
    return (slice(start, min(start + length, row_range.stop)) for start in starts)
