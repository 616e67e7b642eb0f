"""Statistics of encoded rows, and checks for data mistakes that would otherwise spoil a run without an error."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlfm_jax.config import DataConfig
from dlfm_jax.data.encoding import EncodedChunk
from dlfm_jax.data.fields import Categories, Field
from dlfm_jax.data.fields.fitters import FittedField
from dlfm_jax.data.leakage import Leak, LeakageDetector
from dlfm_jax.data.log import Log
from dlfm_jax.data.row_order import GroupOrderCounter
from dlfm_jax.errors import DlfmError

_INITIAL_CHUNK_COUNT = 8
_CHUNK_STRIDE = 32
"""The checks for leakage and sorted groups count the initial chunks, and then one chunk in this many."""


class DatasetStatistics(NamedTuple):
    """The statistics of all the rows of a split.

    Attributes:
        row_count: The number of rows.
        max_token_counts: The maximum number of tokens that each field has in one row.
        total_weight: The sum of the row weights.
        leaks: The fields that leak the label.
        sorted_fields: The result of `GroupOrderCounter.find_sorted_fields`.
    """

    row_count: int
    max_token_counts: list[int]
    total_weight: float
    leaks: list[Leak]
    sorted_fields: list[tuple[int, bool]]

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        """Restore statistics from the cache.

        Args:
            text: The result of `json.dumps` for the statistics.

        Returns:
            The statistics.
        """
        statistics = cls(*json.loads(text))
        return statistics._replace(leaks=[Leak(*leak) for leak in statistics.leaks])


class DatasetAuditor:
    """Accumulates `DatasetStatistics` over encoded chunks of one length, which must arrive in training order.

    Args:
        fields: The fields that encoded the chunks.
        is_training: Whether to check for leakage and for sorted groups.
        is_aggregated: Whether a row has several impressions.
    """

    def __init__(self, fields: Sequence[Field], *, is_training: bool, is_aggregated: bool) -> None:
        self._is_training = is_training
        self._max_token_counts = np.ones(len(fields), np.int64)
        self._row_count = 0
        self._chunk_count = 0
        self._total_weight = 0.0
        self._leakage_detector = LeakageDetector(fields, is_aggregated=is_aggregated)
        self._group_counter = GroupOrderCounter(len(fields))

    def add_chunk(self, rows: EncodedChunk) -> None:
        """Accumulate the next rows.

        Args:
            rows: The encoded rows.
        """
        if self._is_training and (self._chunk_count < _INITIAL_CHUNK_COUNT or not self._chunk_count % _CHUNK_STRIDE):
            self._group_counter.add_rows(rows.ids, rows.labels > 0)
            self._leakage_detector.add_chunk(rows)
        self._chunk_count += 1
        self._row_count += len(rows)
        self._total_weight += float(rows.weights.sum(dtype=np.float64))
        if rows.count_max_extra_tokens() >= self._max_token_counts.min():  # Otherwise no maximum can increase.
            self._max_token_counts = np.maximum(self._max_token_counts, rows.count_max_tokens())

    def compute_statistics(self) -> DatasetStatistics:
        """Return the statistics of the chunks so far."""
        return DatasetStatistics(
            self._row_count,
            self._max_token_counts.tolist(),
            self._total_weight,
            self._leakage_detector.find_leaks(),
            self._group_counter.find_sorted_fields(),
        )


def check_leaks(leaks: Sequence[Leak], listed_names: Collection[str]) -> list[str]:
    """Refuse the fields that leak the label, unless the user chose them.

    Args:
        leaks: The leaking fields.
        listed_names: The fields that the user listed under a role key.

    Returns:
        A warning for each leak that is listed or uncertain.

    Raises:
        DlfmError: If there is any other leak.
    """
    if refused := [leak for leak in leaks if leak.is_certain and leak.field_name not in listed_names]:
        findings = " ".join(f"The column '{leak.field_name}' leaks the label: {leak.evidence}." for leak in refused)
        raise DlfmError(
            f"{findings} A model that uses it has excellent metrics and useless predictions. Put it in data.ignore. "
            "If it is known before the click, list it in data.ad, data.linear_only or data.user to keep it."
        )
    return [
        f"The field '{leak.field_name}' leaks the label: {leak.evidence}. "
        "If it is not known before the click, put it in data.ignore."
        for leak in leaks
    ]


def check_held_out_files(data_config: DataConfig, logs: Mapping[str, Log]) -> list[str]:
    """Refuse a training log that includes a file of the validation or the test log.

    Args:
        data_config: The `data` section.
        logs: The logs by split name.

    Returns:
        A warning for each held-out split whose key names exactly the files of `data.train`, which is deliberate.

    Raises:
        DlfmError: If the logs share a file in any other way, including through a link or another spelling of its path.
    """
    train_paths = {_identify_file(source.path): source.path for source in logs["train"].sources if source.path}
    warnings = []
    for split_name, patterns in (("valid", data_config.valid), ("test", data_config.test)):
        paths = [source.path for source in logs[split_name].sources if source.path] if split_name in logs else []
        shared_paths = [train_paths[identity] for identity in map(_identify_file, paths) if identity in train_paths]
        if not shared_paths:
            continue
        if patterns and patterns == data_config.train and list(map(Path, patterns)) == paths:
            warnings.append(f"data.{split_name} equals data.train, so its metrics are those of the training rows.")
            continue
        others = f", as are {len(shared_paths) - 1:,} other files" if len(shared_paths) > 1 else ""
        raise DlfmError(
            f"{shared_paths[0]} is in both data.train and data.{split_name}{others}. The model would train on the rows "
            f"that it is scored on. Narrow data.train, or replace data.{split_name} by data.split."
        )
    return warnings


def _identify_file(path: Path) -> tuple[int, int | Path]:
    """Return a key that is equal for all paths of one file. A file system without inodes reports 0 for them."""
    status = path.stat()
    return status.st_dev, status.st_ino or path.resolve()


def check_unique_fields(fitted_fields: Sequence[FittedField], row_count: int) -> list[str]:
    """Report categorical fields that identify rows, such as a request id.

    Args:
        fitted_fields: The fields, with their counts.
        row_count: The number of rows to which they were fitted.

    Returns:
        A warning for each field in which nearly every token is distinct.
    """
    return [
        f"The field '{fitted.field.name}' is unique to almost each row, with {fitted.distinct_count:,} values in "
        f"{row_count:,} rows, of which the model keeps {len(fitted.new_value_counts):,}. Nothing can be learned from "
        "it. Put it in data.ignore or, if it is a quantity, in data.numeric."
        for fitted in fitted_fields
        if fitted.is_unique(row_count)
    ]


def check_multi_value_fields(data_config: DataConfig, max_token_counts: Sequence[int]) -> list[str]:
    """Report the fields in `data.multi` that never have several values, which suggests a wrong separator.

    Args:
        data_config: The resolved `data` section.
        max_token_counts: The maximum number of tokens that each field has in one training row.

    Returns:
        A warning for each such field.
    """
    return [
        f"The field '{name}' is in data.multi, but none of its cells has several values. "
        f"Check data.multi_separator, which is {data_config.multi_separator!r}."
        for name, max_token_count in zip(data_config.field_names, max_token_counts, strict=True)
        if name in data_config.multi and max_token_count == 1
    ]


def has_misaligned_positions(fitted_fields: Sequence[FittedField]) -> bool:
    """Test whether a position in a libsvm row does not always mean the same field.

    Args:
        fitted_fields: One field for each position in a row, with its counts.

    Returns:
        Whether the rows differ in length, and some index occurs at two positions.
    """
    if len({fitted.token_count for fitted in fitted_fields if fitted.token_count}) <= 1:
        return False
    vocabularies = [fitted.field.values for fitted in fitted_fields if isinstance(fitted.field, Categories)]
    indices = pa.chunked_array([vocabulary.cast(pa.large_string()) for vocabulary in vocabularies])
    return pc.count_distinct(indices).as_py() < len(indices)
