"""Fitting one field to the chunks of a log, in memory proportional to its vocabulary."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.data.cells import TEXT
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.fields.categories import Categories
from dlfm_jax.data.fields.counting import Histogram, KeyCounter, KeyCounts
from dlfm_jax.data.fields.matching import Field
from dlfm_jax.data.fields.numeric import read_numeric_column
from dlfm_jax.data.fields.synonyms import NULL_NAMES
from dlfm_jax.data.numbers import parse_numbers

_DETECTION_SAMPLE_SIZE = 1 << 16
"""The number of distinct cells, from the start of a column, that decide whether it is numeric."""
_MIN_LONG_LOG_ROWS = 1000


class FittedField(NamedTuple):
    """A field and, if it is categorical, the counts from which it was fitted.

    Attributes:
        field: The field.
        new_value_counts: The number of occurrences of each value that the fit appended, of shape (new_values,).
        distinct_count: The number of distinct values in the log, including those below `min_count`.
        token_count: The number of tokens in the log.
    """

    field: Field
    new_value_counts: NDArray[np.number] = np.zeros(0)
    distinct_count: int = 0
    token_count: int = 0

    def is_unique(self, row_count: int) -> bool:
        """Test whether the field identifies rows, as a request id does.

        Args:
            row_count: The number of rows to which it was fitted.

        Returns:
            Whether 95% of its tokens are distinct. In a short log, where ordinary fields come close, all must be.
        """
        min_fraction = 0.95 if row_count >= _MIN_LONG_LOG_ROWS else 1
        return row_count >= 20 and self.distinct_count >= min_fraction * max(self.token_count, row_count)

    def drop_unique_values(self, row_count: int) -> Self:
        """Remove the new values that occurred once, if the field identifies rows. Their weights would never be used.

        Args:
            row_count: The number of rows to which it was fitted. The field of a short log is left unchanged.

        Returns:
            The smaller field, with its counts.
        """
        if not (isinstance(self.field, Categories) and row_count >= _MIN_LONG_LOG_ROWS and self.is_unique(row_count)):
            return self
        return self.select_new_values(self.field, self.new_value_counts > 1)

    def select_new_values(self, field: Categories, is_kept: NDArray[np.bool_]) -> Self:
        """Remove some of the values that the fit appended.

        Args:
            field: The field, which is categorical.
            is_kept: Whether to keep each new value, of shape (new_values,).

        Returns:
            The smaller field, with its counts.
        """
        mask = np.r_[np.ones(len(field.values) - len(is_kept), bool), is_kept]
        return self._replace(field=field.select_values(mask), new_value_counts=self.new_value_counts[is_kept])


class FieldFitter(Protocol):
    """Accumulates the statistics of one column over all training chunks, and then builds its field."""

    def add_chunk(self, chunk: Chunk) -> None:
        """Accumulate the column's cells in `chunk`.

        Args:
            chunk: The next records.
        """

    def build_field(self) -> FittedField:
        """Return the field for the chunks so far."""


class FixedFitter(NamedTuple):
    """The fitter of a field that does not depend on the data.

    Attributes:
        field: The field.
    """

    field: Field

    def add_chunk(self, chunk: Chunk) -> None:
        """Ignore `chunk`.

        Args:
            chunk: The next records.
        """

    def build_field(self) -> FittedField:
        """Return the field unchanged."""
        return FittedField(self.field)


class CategoryFitter:
    """Extends the vocabulary of a categorical field.

    Args:
        field: An empty field, or the field of a trained model.
        min_count: The number of occurrences that a new value needs.
        weight_histogram: If given, it collects the tokens' weights, which determine the field's `unit`.
    """

    def __init__(self, field: Categories, min_count: int, weight_histogram: Histogram | None = None) -> None:
        self._field = field
        self._min_count = min_count
        self._weight_histogram = weight_histogram
        self._counter = KeyCounter(field.values.type)

    def add_chunk(self, chunk: Chunk) -> None:
        """Count the field's tokens in `chunk`.

        Args:
            chunk: The next records.
        """
        names, _, values = self._field.read_tokens(chunk, NULL_NAMES)
        max_magnitudes = None
        if values is not None and self._weight_histogram is not None:
            self._weight_histogram.add_numbers(values)
        elif values is not None and self._field.scales is not None:
            max_magnitudes = np.ones(len(names.cells), np.float32)
            np.maximum.at(max_magnitudes, names.codes, np.abs(values).clip(max=3e38).astype(np.float32))
        self.add_counts(KeyCounts(names.cells, names.count_occurrences(), max_magnitudes))

    def add_counts(self, name_counts: KeyCounts) -> None:
        """Add `name_counts`, whose keys are token names that have not been hashed.

        Args:
            name_counts: The number of occurrences of each name.
        """
        self._counter.add_counts(name_counts._replace(keys=self._field.compute_keys(name_counts.keys)))

    def build_field(self) -> FittedField:
        """Return the field, extended by the new values that occurred at least `min_count` times."""
        keys, counts, max_magnitudes = self._counter.get_totals()
        is_added = counts >= self._min_count
        if len(self._field.values):
            is_added[is_added] = self._field.find_ids(keys.filter(is_added)) == 0
        scales = None if max_magnitudes is None else max_magnitudes[is_added]
        field = self._field.append_values(keys.filter(is_added), scales)
        if self._weight_histogram is not None:
            field = replace(field, unit=self._weight_histogram.compute_unit())
        fitted = FittedField(field, counts[is_added], len(keys), int(counts.sum()))
        if redundant_ids := field.find_redundant_ids(self._field.size):
            return fitted.select_new_values(field, ~np.isin(np.arange(self._field.size, field.size), redundant_ids))
        return fitted


class NumberFitter:
    """Builds a numeric field from the histogram of a column.

    Args:
        name: The column's name.
        create_field: Called with `name` and the histogram.
    """

    def __init__(self, name: str, create_field: Callable[[str, Histogram], Field]) -> None:
        self._name = name
        self._create_field = create_field
        self._histogram = Histogram()

    def add_chunk(self, chunk: Chunk) -> None:
        """Count the column's numbers in `chunk`.

        Args:
            chunk: The next records.
        """
        column, numbers = read_numeric_column(chunk, self._name)
        self._histogram.add_numbers(numbers, column.count_occurrences())

    def add_counts(self, cell_counts: KeyCounts) -> None:
        """Add `cell_counts`, whose keys are cells. Non-numeric cells are skipped here, and reported by encoding.

        Args:
            cell_counts: The number of occurrences of each cell.
        """
        numbers, _ = parse_numbers(cell_counts.keys)
        self._histogram.add_numbers(numbers, cell_counts.counts)

    def build_field(self) -> FittedField:
        """Return the field for the numbers so far."""
        return FittedField(self._create_field(self._name, self._histogram))


class DetectingFitter:
    """Counts the cells of an undeclared column until there are enough to detect its kind, and then delegates.

    Args:
        name: The column's name.
        select_fitter: Called once with the first distinct cells and the number of rows so far. It returns the fitter to
            delegate to.
    """

    def __init__(self, name: str, select_fitter: Callable[[pa.Array, int], CategoryFitter | NumberFitter]) -> None:
        self._name = name
        self._select_fitter = select_fitter
        self._counter = KeyCounter(TEXT)
        self._delegate: CategoryFitter | NumberFitter | None = None

    def add_chunk(self, chunk: Chunk) -> None:
        """Count the column's cells in `chunk`.

        Args:
            chunk: The next records.
        """
        if self._delegate is not None:
            self._delegate.add_chunk(chunk)
            return
        column = chunk.get_column(self._name)
        self._counter.add_counts(KeyCounts(column.cells, column.count_occurrences()))
        if len(self._counter) >= _DETECTION_SAMPLE_SIZE:
            self._create_delegate()

    def build_field(self) -> FittedField:
        """Return the field of the detected kind."""
        return (self._delegate or self._create_delegate()).build_field()

    def _create_delegate(self) -> CategoryFitter | NumberFitter:
        """Select the delegate, and transfer the counts so far to it."""
        cell_counts = self._counter.get_totals()
        self._counter = KeyCounter(TEXT)  # Frees the hash table.
        self._delegate = self._select_fitter(cell_counts.keys[:_DETECTION_SAMPLE_SIZE], int(cell_counts.counts.sum()))
        self._delegate.add_counts(cell_counts)
        return self._delegate
