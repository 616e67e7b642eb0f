"""Detecting a row order that depends on the label, in constant memory.

Drift and bursts change the click rate, but leave the labels mixed. Sorting and appending produce *runs*, consecutive
rows of one label, that the rest of the log cannot explain, or groups of rows in which one label always comes first.
"""

__lazy_modules__ = ["jaxtyping"]

from math import isqrt, log
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

_LABEL_NOUNS = ("non-clicks", "clicks")
_MAX_COUNTED_RUN_LENGTH = 1 << 14
_KEPT_RUN_COUNT = 64
"""The number of runs that are kept from each end of the log."""
_NEIGHBOR_RUN_COUNT = 8
_LONG_RUN_LENGTH = 256
"""A run of this length fills a batch, so it harms the model wherever it is."""

_MIN_SORTED_GROUP_COUNT = 6
_CHANGES_PER_CHUNK = 512
_GROUP_SAMPLE_STRIDE = 61
_LONG_GROUP_LAG = 64


class _RunLimit(NamedTuple):
    """What a run at an end of the log must exceed to be evidence of sorting or appending.

    Attributes:
        length_ratio: Its length, relative to the log's other long runs of that label.
        surprisal: The negative logarithm of its probability in a random order. Half suffices for a run that holds 5%
            of its label's rows, as a few clicks do in a log with a low click rate.
    """

    length_ratio: int
    surprisal: float


_LOW_RUN_LIMIT = _RunLimit(3, 35.0)
"""For the rarer label at the end of the log, where a run does the most harm."""
_HIGH_RUN_LIMIT = _RunLimit(8, 100.0)
"""For the other runs. A fall in the rate of the rarer label lengthens those of the commoner one in proportion."""


class LabelRunCounter:
    """Accumulates the runs of a log's labels. The result does not depend on how the log is chunked."""

    def __init__(self) -> None:
        self._row_counts = np.zeros(2, np.int64)
        self._length_histograms = np.zeros((2, _MAX_COUNTED_RUN_LENGTH + 1), np.int64)
        self._first_runs = np.zeros((0, 2), np.int64)
        self._last_runs = np.zeros((0, 2), np.int64)

    def add_labels(self, is_click: Bool[np.ndarray, " rows"]) -> None:
        """Accumulate the next rows.

        Args:
            is_click: The label of each of at least one row, in file order.
        """
        starts = np.r_[0, np.flatnonzero(is_click[1:] != is_click[:-1]) + 1]
        runs = np.column_stack([is_click[starts], np.diff(starts, append=len(is_click))])
        click_count = np.count_nonzero(is_click)
        self._row_counts += (len(is_click) - click_count, click_count)
        if len(self._last_runs) and self._last_runs[-1, 0] == runs[0, 0]:
            # The last run continues, so it is counted again with its new length.
            if self._length_histograms.sum() <= _KEPT_RUN_COUNT:
                self._first_runs = self._first_runs[:-1]
            self._count_runs(self._last_runs[-1:], -1)
            runs[0, 1] += self._last_runs[-1, 1]
            self._last_runs = self._last_runs[:-1]
        self._count_runs(runs, 1)
        self._first_runs = np.r_[self._first_runs, runs[:_KEPT_RUN_COUNT]][:_KEPT_RUN_COUNT]
        self._last_runs = np.r_[self._last_runs, runs[-_KEPT_RUN_COUNT:]][-_KEPT_RUN_COUNT:]

    def describe_dependence(self) -> str | None:
        """Test whether the order of the rows so far depends on their labels.

        Returns:
            A clause that states the evidence, or None if there is none.
        """
        if not self._row_counts.all():
            return None
        minority_label = int(self._row_counts[1] <= self._row_counts[0])
        return (
            self._describe_segregation(minority_label)
            or self._describe_outer_run(self._last_runs[::-1], "end", minority_label, _LOW_RUN_LIMIT)
            or self._describe_outer_run(self._first_runs, "start", minority_label, _HIGH_RUN_LIMIT)
            or self._describe_outer_run(self._last_runs[::-1], "end", 1 - minority_label, _HIGH_RUN_LIMIT)
            or self._describe_long_runs(minority_label)
        )

    def _count_runs(self, runs: Int[np.ndarray, "runs 2"], increment: int) -> None:
        """Add `increment` to the histograms for each (label, length) of `runs`."""
        indices = runs[:, 0] * (_MAX_COUNTED_RUN_LENGTH + 1) + np.minimum(runs[:, 1], _MAX_COUNTED_RUN_LENGTH)
        self._length_histograms += increment * np.bincount(indices, minlength=self._length_histograms.size).reshape(
            2, -1
        )

    def _find_reference_length(self, label: int) -> int:
        """Return the longest of the n runs of `label`, leaving out the √n longest, which may all have been appended."""
        longer_counts = self._length_histograms[label, ::-1].cumsum()
        index = int(np.searchsorted(longer_counts, isqrt(longer_counts[-1]), side="right"))
        return max(_MAX_COUNTED_RUN_LENGTH - index, 0)

    def _describe_segregation(self, minority_label: int) -> str | None:
        """Describe labels that seldom change, as after sorting the log or each of its parts.

        Short bursts of `minority_label` do that too. Unlike them, sorting also puts that label at an end of the log.
        """
        run_counts = self._length_histograms.sum(axis=1)
        change_count = run_counts.sum() - 1
        expected_count = 2 * self._row_counts.prod(dtype=np.float64) / self._row_counts.sum()
        is_at_end = minority_label in (self._first_runs[0, 0], self._last_runs[-1, 0])
        has_long_runs = self._row_counts[minority_label] >= run_counts[minority_label] * _LONG_RUN_LENGTH / 4
        if change_count >= expected_count / 10 or not (is_at_end or has_long_runs):
            return None
        return (
            f"the rows look sorted by label, with {change_count + 1:,} runs of equal labels where a mixed order would "
            f"have about {expected_count + 1:,.0f}"
        )

    def _describe_outer_run(
        self, runs: Int[np.ndarray, "runs 2"], end_name: str, label: int, limit: _RunLimit
    ) -> str | None:
        """Describe a run of `label` that exceeds `limit`, and is no further from the end `end_name` than it is long.

        `runs` are ordered from that end inwards. Comparison with the neighbouring runs allows for a local burst.
        """
        labels, lengths = runs.T
        distances = lengths.cumsum() - lengths
        row_surprisal = -log(self._row_counts[label] / self._row_counts.sum())
        for index in np.flatnonzero((labels == label) & (distances <= lengths)):
            neighbor_lengths = lengths[index + 2 :: 2][:_NEIGHBOR_RUN_COUNT]
            reference_length = neighbor_lengths.max(initial=self._find_reference_length(label))
            length = lengths[index]
            min_surprisal = limit.surprisal / (2 if length >= 0.05 * self._row_counts[label] else 1)
            if length >= limit.length_ratio * reference_length and length * row_surprisal >= min_surprisal:
                return f"the log has {length:,} consecutive {_LABEL_NOUNS[label]} at its {end_name}"
        return None

    def _describe_long_runs(self, label: int) -> str | None:
        """Describe exceptionally long runs, anywhere in the log, that hold at least 5% of the rows of `label`."""
        min_length = max(_LONG_RUN_LENGTH, _HIGH_RUN_LIMIT.length_ratio * self._find_reference_length(label))
        histogram = self._length_histograms[label, : min(min_length, _MAX_COUNTED_RUN_LENGTH)]
        row_count = self._row_counts[label] - histogram @ np.arange(len(histogram))
        if row_count < 0.05 * self._row_counts[label]:
            return None
        return f"{row_count:,} {_LABEL_NOUNS[label]} are in runs of {len(histogram):,} or more consecutive rows"


class GroupOrderCounter:
    """Finds the fields by which the rows are grouped, with each group sorted by label.

    Within a group in any other order, the label changes to a click about as often as it changes back.

    Args:
        field_count: The number of fields.
    """

    def __init__(self, field_count: int) -> None:
        self._change_counts = np.zeros((2, field_count), np.int64)
        self._equal_counts = np.zeros((2, field_count), np.int64)
        self._sample_count = 0

    def add_rows(self, ids: Int[np.ndarray, "rows fields"], is_click: Bool[np.ndarray, " rows"]) -> None:
        """Accumulate a sample of consecutive rows.

        Args:
            ids: The id of each field's first token.
            is_click: The labels.
        """
        indices = np.flatnonzero(is_click[1:] != is_click[:-1])[:_CHANGES_PER_CHUNK]
        is_within_group = ids[indices] == ids[indices + 1]
        self._change_counts[0] += is_within_group[~is_click[indices]].sum(axis=0)
        self._change_counts[1] += is_within_group[is_click[indices]].sum(axis=0)
        indices = np.arange(0, len(ids) - _LONG_GROUP_LAG, _GROUP_SAMPLE_STRIDE)
        self._equal_counts += [(ids[indices] == ids[indices + lag]).sum(axis=0) for lag in (1, _LONG_GROUP_LAG)]
        self._sample_count += len(indices)

    def find_sorted_fields(self) -> list[tuple[int, bool]]:
        """Test each field.

        Returns:
            The index of each field whose groups are sorted by label, and whether these groups are long. Short groups,
            such as impressions that list the clicked ad first, train within one batch, where the order has no effect.
        """
        minor_counts, major_counts = np.sort(self._change_counts, axis=0)
        adjacent_fractions, distant_fractions = self._equal_counts / max(self._sample_count, 1)
        is_sorted = (major_counts >= _MIN_SORTED_GROUP_COUNT) & (minor_counts <= major_counts / 20)
        indices = np.flatnonzero(is_sorted & (adjacent_fractions >= 0.8)).tolist()
        return [(index, bool(distant_fractions[index] >= 1 / 3)) for index in indices]
