"""Large synthetic logs for measuring memory and speed. Accuracy on them does not predict accuracy on real data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from jaxtyping import Int8, Int64, UInt32

CRITEO_ROWS = 45_840_617
CRITEO_FIELD_SIZES = (
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
)
"""The number of distinct values in each of the 26 categorical columns of Criteo's Kaggle data set."""

_CHUNK_ROWS = 500_000
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def write_criteo_log(path: Path, row_count: int) -> None:
    """Write a log in Criteo's format.

    Args:
        path: The output file.
        row_count: The number of rows. `CRITEO_ROWS` rows have about 34M distinct values, of which 1M occur ten times.
    """
    _write_chunks(path, row_count, _generate_criteo_chunk, has_header=False)


def write_fixed_vocabulary_log(path: Path, row_count: int, field_sizes: tuple[int, ...]) -> None:
    """Write a TSV log whose first rows contain every value, so that its vocabulary does not depend on its length.

    Args:
        path: The output file.
        row_count: The number of rows.
        field_sizes: The number of values in each categorical field.
    """
    _write_chunks(path, row_count, partial(_generate_fixed_vocabulary_chunk, field_sizes), has_header=True)


def generate_zipf_log(row_count: int, field_sizes: tuple[int, ...]) -> pa.Table:
    """Generate a log whose values follow Zipf's law.

    Args:
        row_count: The number of rows.
        field_sizes: The number of values in each field.

    Returns:
        A table with the columns `label`, `f0`, `f1` and so on.
    """
    rng = np.random.default_rng(0)
    columns = [_sample_zipf(rng, field_size, row_count) for field_size in field_sizes]
    fields = {f"f{index}": column for index, column in enumerate(columns)}
    return pa.table({"label": _sample_labels(rng, columns), **fields})


def _generate_criteo_chunk(start: int, row_count: int) -> pa.Table:
    """Return `row_count` rows of the Criteo log, beginning at row `start`."""
    rng = np.random.default_rng(start)
    counts = [_sample_zipf(rng, 10 ** (1 + index % 5), row_count) for index in range(13)]
    categorical_columns = []
    for field_size in CRITEO_FIELD_SIZES:
        common_value_count = field_size if field_size < 1_000_000 else field_size // 60
        is_singleton = rng.random(row_count) < (field_size - common_value_count) / CRITEO_ROWS
        singleton_values = common_value_count + start + np.arange(row_count)
        common_values = _sample_zipf(rng, common_value_count, row_count)
        categorical_columns.append(np.where(is_singleton, singleton_values, common_values))
    integer_columns = [pa.array(column, mask=rng.random(row_count) < 0.2) for column in counts]
    labels = _sample_labels(rng, categorical_columns)
    columns = [labels, *integer_columns, *map(_format_hashes, categorical_columns)]
    return pa.table(columns, [str(index) for index in range(len(columns))])


def _generate_fixed_vocabulary_chunk(field_sizes: tuple[int, ...], start: int, row_count: int) -> pa.Table:
    """Return `row_count` rows of the fixed-vocabulary log with `field_sizes`, beginning at row `start`."""
    rng = np.random.default_rng(start)
    row_indices = start + np.arange(row_count)
    columns = [np.where(row_indices < size, row_indices, _sample_zipf(rng, size, row_count)) for size in field_sizes]
    fields = {f"f{index}": column for index, column in enumerate(columns)}
    return pa.table({"label": _sample_labels(rng, columns), "price": rng.lognormal(size=row_count).round(6), **fields})


def _sample_zipf(rng: np.random.Generator, value_count: int, row_count: int) -> Int64[np.ndarray, " rows"]:
    """Draw `row_count` integers below `value_count` from `rng`, with probability about inverse to their rank."""
    return ((value_count + 1) ** rng.random(row_count)).astype(np.int64) - 1


def _hash_values(values: Int64[np.ndarray, " rows"]) -> UInt32[np.ndarray, " rows"]:
    """Return the 32-bit multiplicative hash of each of `values`."""
    return (values.astype(np.uint32) + np.uint32(1)) * np.uint32(0x9E3779B1)


def _sample_labels(rng: np.random.Generator, columns: list[Int64[np.ndarray, " rows"]]) -> Int8[np.ndarray, " rows"]:
    """Draw labels from `rng` under a logistic model with a pseudorandom weight for each value in `columns`."""
    weights = [_hash_values(column + index) / 2**32 - 0.5 for index, column in enumerate(columns)]
    logits = np.sum(weights, axis=0) - 1.2
    return (rng.logistic(size=len(logits)) < logits).astype(np.int8)


def _format_hashes(values: Int64[np.ndarray, " rows"]) -> pa.Array:
    """Return the hash of each of `values` as eight hexadecimal digits."""
    shifts = np.arange(28, -1, -4, dtype=np.int32)
    digits = _HEX_DIGITS[(_hash_values(values)[:, None] >> shifts) & 15]
    return pa.array(digits.view("S8").ravel()).cast(pa.string())


def _write_chunks(
    path: Path, row_count: int, generate_chunk: Callable[[int, int], pa.Table], *, has_header: bool
) -> None:
    """Write `row_count` rows to `path` as TSV, calling `generate_chunk(start, row_count)` for one chunk at a time."""
    with path.open("wb") as file:
        for start in range(0, row_count, _CHUNK_ROWS):
            chunk = generate_chunk(start, min(_CHUNK_ROWS, row_count - start))
            options = pyarrow.csv.WriteOptions(
                include_header=has_header and start == 0, delimiter="\t", quoting_style="none"
            )
            pyarrow.csv.write_csv(chunk, file, options)
