"""Numeric fields, `Buckets` and `Multiplier`, and the detection of numeric columns."""

__lazy_modules__ = ["jaxtyping"]

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int32
from numpy.typing import NDArray

from dlfm_jax.data.cells import Column, to_numpy_mask
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.fields.counting import Histogram
from dlfm_jax.data.fields.ids import EncodedColumn, Token, scale_values
from dlfm_jax.data.numbers import parse_numbers

_FORMATTED_AMOUNT_PATTERN = r"^-?\p{Sc}?-?\p{Nd}+([,.\pZ]\p{Nd}{3})*[.,．]\p{Nd}+\pZ?[%\p{Sc}]?$"


@dataclass(frozen=True, eq=False)
class Buckets:
    """A numeric field that is discretised. Id 1 is a missing number, and the buckets have the ids from 2 on.

    Attributes:
        name: The column's name.
        edges: The ascending boundaries, of shape (buckets - 1,). A number on an edge is in the lower bucket.
    """

    name: str
    edges: NDArray[np.float64]

    @classmethod
    def from_histogram(cls, name: str, histogram: Histogram, bucket_count: int) -> Self:
        """Create a field with edges at the quantiles of a column.

        Args:
            name: The column's name.
            histogram: The column's numbers.
            bucket_count: The maximum number of buckets. Equal quantiles are merged.

        Returns:
            The field.
        """
        numbers = histogram.numbers
        if len(numbers) < 2:
            return cls(name, np.zeros(0))
        quantile_indices = histogram.find_quantile_indices(np.arange(1, bucket_count) / bucket_count)
        lower_indices = np.unique(quantile_indices.clip(max=len(numbers) - 2))
        # Edges are midway between adjacent numbers, so that rounding to float32 seldom changes a number's bucket.
        return cls(name, numbers[lower_indices] / 2 + numbers[lower_indices + 1] / 2)

    @property
    def size(self) -> int:
        """The number of ids, including the fallback."""
        return len(self.edges) + 3

    @property
    def treatment(self) -> str:
        """A description, for display, of how the column is encoded."""
        return f"numeric, in {len(self.edges) + 1} buckets"

    def encode_column(self, chunk: Chunk) -> EncodedColumn:
        """Encode this field's column.

        Args:
            chunk: The records.

        Returns:
            One token for each row, with the id of its bucket.

        Raises:
            DlfmError: If a cell is neither a number nor missing.
        """
        column, numbers = read_numeric_column(chunk, self.name)
        return EncodedColumn(column.expand_to_rows(self.find_bucket_ids(numbers)))

    def encode_cell(self, cell: object) -> Token | None:
        """Return the token of `cell` if it is an `int` or a `float`, or None if it needs `encode_column`.

        Args:
            cell: A Python value.
        """
        if type(cell) not in (int, float):
            return None
        return int(self.find_bucket_ids(np.array(cell, np.float64))), 1.0

    def find_bucket_ids(self, numbers: Float[np.ndarray, " *n"]) -> Int32[np.ndarray, " *n"]:
        """Look up numbers.

        Args:
            numbers: The numbers, with NaN for a missing one.

        Returns:
            The id of each.
        """
        return np.where(np.isnan(numbers), 1, 2 + np.searchsorted(self.edges, numbers)).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Multiplier:
    """A numeric field with a single id, 1, whose weights the number multiplies. A missing number counts as 0.

    Attributes:
        name: The column's name.
        unit: The divisor of the numbers.
    """

    name: str
    unit: float

    @classmethod
    def from_histogram(cls, name: str, histogram: Histogram) -> Self:
        """Create a field whose unit suits a column.

        Args:
            name: The column's name.
            histogram: The column's numbers.

        Returns:
            The field.
        """
        return cls(name, histogram.compute_unit())

    @property
    def size(self) -> int:
        """The number of ids, including the fallback."""
        return 2

    @property
    def treatment(self) -> str:
        """A description, for display, of how the column is encoded."""
        return f"numeric, a multiplier in units of {self.unit:.4g}"

    def encode_column(self, chunk: Chunk) -> EncodedColumn:
        """Encode this field's column.

        Args:
            chunk: The records.

        Returns:
            One token for each row, whose value is the scaled number.

        Raises:
            DlfmError: If a cell is neither a number nor missing.
        """
        column, numbers = read_numeric_column(chunk, self.name)
        values = column.expand_to_rows(scale_values(numbers, self.unit))
        return EncodedColumn(np.ones(len(chunk), np.int32), None, values)

    def encode_cell(self, cell: object) -> Token | None:
        """Return the token of `cell` if it is an `int` or a `float`, or None if it needs `encode_column`.

        Args:
            cell: A Python value.
        """
        if type(cell) not in (int, float):
            return None
        return 1, float(scale_values(np.array(cell, np.float64), self.unit))


def read_numeric_column(chunk: Chunk, name: str) -> tuple[Column, Float[np.ndarray, " cells"]]:
    """Parse a column as numbers. True is 1, and false is 0.

    Args:
        chunk: The records.
        name: The column's name.

    Returns:
        The column, and the number in each of its distinct cells, with NaN for a missing one.

    Raises:
        DlfmError: If a cell is neither a number nor missing.
    """
    column = chunk.get_column(name)
    numbers, is_valid = parse_numbers(column.cells)
    if not is_valid.all():
        cells = pc.if_else(pc.equal(column.cells, "true"), "1", column.cells)
        numbers, is_valid = parse_numbers(pc.if_else(pc.equal(cells, "false"), "0", cells))
    problem = "is not a plain number. Correct it, or train with the column in data.categorical."
    chunk.check_cells(name, is_valid, problem)
    return column, numbers


def contains_only_numbers(cells: pa.Array) -> bool:
    """Return whether each of `cells` is a number or missing.

    Args:
        cells: An array of text.
    """
    _, is_valid = parse_numbers(cells)
    return bool(is_valid.all())


def is_likely_numeric(cells: pa.Array, row_count: float = np.inf) -> bool:
    """Decide whether an undeclared column is numeric.

    Formatted amounts such as $1,273.92 count as numbers, and a few other cells are tolerated. Encoding then reports
    those cells, whereas treating the column as categorical would be a silent mistake.

    Args:
        cells: Distinct cells of the column.
        row_count: The number of rows from which they come.

    Returns:
        Whether many cells, and more than 90% of them, are numbers, and some have a fractional part. Many means more
        than 100 or, in a short log, more than both 10 and a quarter of `row_count`.
    """
    min_count = np.clip(row_count / 4, 10, 100)
    if len(cells) <= min_count:
        return False
    if not pc.any(pc.match_substring_regex(cells, r"[.,．]|\d[eE]-")).as_py():  # A fast path for columns of ids.
        return False
    numbers, _ = parse_numbers(cells)
    is_formatted_amount = np.isnan(numbers) & to_numpy_mask(pc.match_substring_regex(cells, _FORMATTED_AMOUNT_PATTERN))
    finite_numbers = numbers[np.isfinite(numbers)]
    if len(finite_numbers) + is_formatted_amount.sum() <= max(min_count, 0.9 * len(cells)):
        return False
    return bool((finite_numbers % 1 != 0).any() or is_formatted_amount.mean() > 0.5)
