"""Counting the keys or the numbers of a stream. Neither result depends on how the stream is chunked."""

__lazy_modules__ = ["jaxtyping"]

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int, Real
from numpy.typing import NDArray

from dlfm_jax.data.fields.key_index import KeyIndex

MAX_HISTOGRAM_SIZE = 1 << 17
"""A histogram is exact for up to this many distinct numbers."""


class KeyCounts(NamedTuple):
    """Keys and their statistics. Each array has the shape (keys,).

    Attributes:
        keys: The keys.
        counts: The number of occurrences of each key.
        max_magnitudes: The maximum |value| of each key's tokens, and at least 1. None if it is not tracked.
    """

    keys: pa.Array
    counts: NDArray[np.number]
    max_magnitudes: NDArray[np.float32] | None = None


class KeyCounter:
    """Exact counts of keys, in order of first appearance. `len` is the number of distinct keys.

    Args:
        key_type: `TEXT` or an integer type.
    """

    def __init__(self, key_type: pa.DataType) -> None:
        self._index = KeyIndex(key_type)
        self._counts = np.zeros(0, np.int64)
        self._max_magnitudes: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self._index)

    def add_counts(self, key_counts: KeyCounts) -> None:
        """Add `key_counts`, whose keys may repeat, to the totals.

        Args:
            key_counts: Keys of the counter's type, with their statistics.
        """
        indices = self._index.insert_keys(key_counts.keys)
        self._counts = _grow_array(self._counts, len(self), 0)
        np.add.at(self._counts, indices, key_counts.counts)
        if key_counts.max_magnitudes is not None and self._max_magnitudes is None:
            self._max_magnitudes = np.ones(0, np.float32)
        if self._max_magnitudes is not None:
            self._max_magnitudes = _grow_array(self._max_magnitudes, len(self), 1)
            if key_counts.max_magnitudes is not None:
                np.maximum.at(self._max_magnitudes, indices, key_counts.max_magnitudes)

    def get_totals(self) -> KeyCounts:
        """Return the counts so far, with each key once."""
        max_magnitudes = None if self._max_magnitudes is None else self._max_magnitudes[: len(self)]
        return KeyCounts(self._index.get_keys(), self._counts[: len(self)], max_magnitudes)


def _grow_array[Scalar: np.generic](array: NDArray[Scalar], min_length: int, fill_value: int) -> NDArray[Scalar]:
    """Pad the 1-D `array` with `fill_value` to at least `min_length`. Growth is geometric, so total time is linear."""
    if min_length <= len(array):
        return array
    return np.concatenate([array, np.full(min_length - len(array) // 2, fill_value, array.dtype)])


class Histogram:
    """The counts of distinct finite numbers.

    Above `MAX_HISTOGRAM_SIZE` distinct numbers, low mantissa bits are cleared until at most that many remain.

    Attributes:
        numbers: The distinct numbers in ascending order, of shape (size,).
        counts: The number of occurrences of each, of shape (size,).
    """

    def __init__(self) -> None:
        self.numbers = np.zeros(0)
        self.counts = np.zeros(0)
        self._cleared_bits = 0

    def add_numbers(self, numbers: Float[np.ndarray, " n"], counts: Real[np.ndarray, " n"] | None = None) -> None:
        """Count more numbers.

        Args:
            numbers: The numbers. Those that are not finite are ignored.
            counts: The number of occurrences of each. The default is 1.
        """
        is_finite = np.isfinite(numbers)
        counts = np.r_[self.counts, is_finite[is_finite] if counts is None else counts[is_finite]]
        numbers = np.r_[self.numbers, numbers[is_finite]]
        order = np.argsort(numbers)
        numbers = numbers[order]
        counts = counts[order]
        while len(numbers):
            truncated = (numbers.view(np.int64) >> self._cleared_bits << self._cleared_bits).view(np.float64)
            run_starts = np.flatnonzero(np.r_[True, truncated[1:] != truncated[:-1]])
            if len(run_starts) <= MAX_HISTOGRAM_SIZE:
                self.numbers = truncated[run_starts] + 0.0  # The addition converts -0.0 to 0.0.
                self.counts = np.add.reduceat(counts, run_starts)
                return
            self._cleared_bits += 1

    def find_quantile_indices(self, fractions: Float[np.ndarray, " *n"] | float) -> Int[np.ndarray, " *n"]:
        """Locate quantiles, rounding each down to a number that occurred.

        Args:
            fractions: The quantile levels, from 0 to 1.

        Returns:
            The index of each quantile in `numbers`.
        """
        ranks = np.floor(fractions * (self.counts.sum() - 1))
        return np.searchsorted(self.counts.cumsum(), ranks, side="right")

    def compute_unit(self) -> float:
        """Compute the divisor that brings the numbers to at most about 1, the scale that the learning rates suit.

        Returns:
            The 99th percentile of the non-zero magnitudes, or 1 if there are none.
        """
        is_nonzero = self.numbers != 0
        if not is_nonzero.any():
            return 1.0
        magnitudes = np.abs(self.numbers[is_nonzero])
        return float(np.quantile(magnitudes, 0.99, weights=self.counts[is_nonzero], method="inverted_cdf"))
