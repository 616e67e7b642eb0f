"""Detecting *label leakage*: a field, such as the time or the cost of a click, that is known only after the label."""

__lazy_modules__ = ["jaxtyping"]

from collections.abc import Sequence
from math import log
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int

from dlfm_jax.data.cells import TEXT
from dlfm_jax.data.encoding import EncodedChunk
from dlfm_jax.data.fields import Buckets, Categories, Field
from dlfm_jax.data.fields.synonyms import MISSING_NAMES

_PLACEHOLDER_NAMES = (*MISSING_NAMES, "0", "-1", "false", "-")
_MIN_ROWS_PER_VALUE = 5
"""Values that have fewer rows are pooled, since each would predict its few labels by chance."""
_MIN_CERTAIN_ROWS = 1000
"""In a shorter log, an ordinary feature may separate the labels."""

# A *surprisal* is the negative logarithm of the probability that some rows would all have one label by chance.
_SUSPECT_SURPRISAL = 14
_CERTAIN_SURPRISAL = 60
_CERTAIN_VARIED_SURPRISAL = 25
"""This suffices for a field that is constant in non-clicks and has many values in clicks, as no feature does."""


class Leak(NamedTuple):
    """A field that leaks the label.

    Attributes:
        field_name: The field's name.
        evidence: A clause that states the evidence.
        is_certain: Whether there are enough rows to rule out an ordinary feature.
    """

    field_name: str
    evidence: str
    is_certain: bool


class LeakageDetector:
    """Counts the labels of each value of each field.

    Args:
        fields: The fields that encoded the rows.
        is_aggregated: Whether a row has several impressions, so that a large one nearly always has a click.
    """

    def __init__(self, fields: Sequence[Field], *, is_aggregated: bool) -> None:
        self._fields = fields
        self._is_aggregated = is_aggregated
        self._row_counts = np.zeros(2, np.int64)
        # The last row of each array counts the rows in which the field has no token, or the number 0.
        self._counts_by_field = [np.zeros((field.size + 1, 2), np.int32) for field in fields]
        self._last_click_rows = {
            field.name: np.zeros(field.size + 1, np.int64)
            for field in fields
            if isinstance(field, Categories) and field.separator
        }

    def add_chunk(self, rows: EncodedChunk) -> None:
        """Count more rows.

        Args:
            rows: The encoded rows.
        """
        is_click = rows.labels > 0
        extra = rows.extra_tokens
        for index, (field, counts) in enumerate(zip(self._fields, self._counts_by_field, strict=True)):
            ids = rows.ids[:, index]
            if not rows.has_unit_values:
                ids = np.where(rows.values[:, index] == 0, len(counts) - 1, ids)
            np.add.at(counts.ravel(), 2 * ids + is_click, np.int32(1))
            if field.name in self._last_click_rows:
                is_selected = (extra.field_indices == index) & (extra.values != 0)
                row_indices = extra.row_indices[is_selected]
                np.add.at(counts.ravel(), 2 * extra.ids[is_selected] + is_click[row_indices], np.int32(1))
                row_indices = np.r_[np.arange(len(rows)), row_indices]
                row_numbers = (self._row_counts.sum() + row_indices) * is_click[row_indices]
                np.maximum.at(self._last_click_rows[field.name], np.r_[ids, extra.ids[is_selected]], row_numbers)
        self._row_counts += np.bincount(is_click, minlength=2)

    def find_leaks(self) -> list[Leak]:
        """Return the fields that leak the label in the rows so far."""
        if not self._row_counts.all():
            return []
        leaks = []
        for field, counts in zip(self._fields, self._counts_by_field, strict=True):
            leak = self._check_click_only_field(field, counts)
            if not (self._is_aggregated or (leak and leak.is_certain)):
                has_several_tokens = counts.sum() > self._row_counts.sum()
                check_field = self._check_click_only_tokens if has_several_tokens else self._check_separation
                leak = check_field(field, counts) or leak
            if leak is not None:
                leaks.append(leak)
        return leaks

    def _check_click_only_field(self, field: Field, counts: Int[np.ndarray, "ids 2"]) -> Leak | None:
        """Detect a `field` that has only placeholders in non-clicks, and other values in at least 1% of the clicks."""
        is_set = (counts[:, 0] | counts[:, 1]) > 0
        is_set[_list_placeholder_ids(field)] = False
        if not self._is_aggregated:
            is_set[counts[:, 0].argmax()] = False
        return self._check_click_only_ids(field, counts, is_set, 0.01, "it is set")

    def _check_click_only_tokens(self, field: Field, counts: Int[np.ndarray, "ids 2"]) -> Leak | None:
        """Detect values that only clicks have, among the ordinary ones of a multi-value `field`."""
        is_selected = self._is_click_only(counts.T) & (counts[:, 1] * self._click_surprisal >= _SUSPECT_SURPRISAL)
        is_rare = counts.any(axis=1) & (counts.sum(axis=1) < _MIN_ROWS_PER_VALUE)
        if self._is_click_only(counts[is_rare].sum(axis=0)):
            is_selected |= is_rare
        is_selected[-1] = False
        example_id = int((counts[:, 1] * is_selected).argmax())
        subject = "some of its values occur"
        if isinstance(field, Categories) and field.hash_bits is None and example_id:
            subject = f"some of its values, such as {field.values[example_id - 1].as_py()[:80]!r}, occur"
        return self._check_click_only_ids(field, counts, is_selected, 0.2, subject)

    def _check_click_only_ids(
        self,
        field: Field,
        counts: Int[np.ndarray, "ids 2"],
        is_selected: Bool[np.ndarray, " ids"],
        min_click_fraction: float,
        subject: str,
    ) -> Leak | None:
        """Test whether the selected ids of `field` occur only in clicks, and in `min_click_fraction` of those."""
        selected_counts = np.array([(label_counts * is_selected).sum() for label_counts in counts.T])
        if not self._is_click_only(selected_counts):
            return None
        non_click_count, click_count = selected_counts.tolist()
        if field.name in self._last_click_rows:
            # Tokens that share a row count once. Ids whose last click is the same row are assumed always to share it.
            _, groups = np.unique(self._last_click_rows[field.name][is_selected], return_inverse=True)
            group_counts = np.zeros(len(groups), np.int64)
            np.maximum.at(group_counts, groups, counts[is_selected, 1])
            click_count = min(group_counts.sum(), self._row_counts[1])
        surprisal = click_count * self._click_surprisal
        is_frequent = click_count >= max(_MIN_ROWS_PER_VALUE, min_click_fraction * self._row_counts[1])
        if not (is_frequent and surprisal >= _SUSPECT_SURPRISAL):
            return None
        is_varied = is_selected.sum() >= 5 and surprisal >= _CERTAIN_VARIED_SURPRISAL
        evidence = (
            f"{subject} in {click_count:,} of {self._row_counts[1]:,} sampled clicks, and in {non_click_count:,} of "
            f"{self._row_counts[0]:,} non-clicks"
        )
        return Leak(field.name, evidence, bool(is_varied or self._is_certain(surprisal)))

    def _check_separation(self, field: Field, counts: Int[np.ndarray, "ids 2"]) -> Leak | None:
        """Detect a `field` whose values' majority labels make at most 2% of a constant prediction's errors."""
        is_rare = np.add(*counts.T) < _MIN_ROWS_PER_VALUE
        pooled_counts = [(label_counts * is_rare).sum() for label_counts in counts.T]
        error_count = (np.minimum(*counts.T) * ~is_rare).sum() + min(pooled_counts)
        minority_count = self._row_counts.min()
        surprisal = -minority_count * log(minority_count / self._row_counts.sum())
        if minority_count < 10 or error_count > 0.02 * minority_count:
            return None
        evidence = "its value separates nearly every click from every non-click"
        return Leak(field.name, evidence, self._is_certain(surprisal))

    @property
    def _click_surprisal(self) -> float:
        """The negative logarithm of the click rate."""
        return -log(self._row_counts[1] / self._row_counts.sum())

    def _is_click_only(self, label_counts: Int[np.ndarray, "2 *n"]) -> Bool[np.ndarray, " *n"]:
        """Return whether the odds of a click in `label_counts` are at least 100, and 100 times those of the log."""
        non_click_counts, click_counts = label_counts
        return non_click_counts <= 0.01 * click_counts * min(self._row_counts[0] / self._row_counts[1], 1)

    def _is_certain(self, surprisal: float) -> bool:
        """Return whether `surprisal` and the number of rows rule out an ordinary feature."""
        return bool(surprisal >= _CERTAIN_SURPRISAL and self._row_counts.sum() >= _MIN_CERTAIN_ROWS)


def _list_placeholder_ids(field: Field) -> list[int]:
    """List the ids of `field` that stand for zero or for no value. `field.size` stands for the absence of a token."""
    ids = []
    if isinstance(field, Categories):
        ids = field.find_ids(field.compute_keys(pa.array(_PLACEHOLDER_NAMES, TEXT))).tolist()
    elif isinstance(field, Buckets):
        ids = field.find_bucket_ids(np.array([np.nan, 0])).tolist()
    return [*filter(None, ids), field.size]
