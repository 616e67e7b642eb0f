"""The encoded form of a chunk of records: `encode_chunk` writes it, and `EncodedChunk` reads it.

A *token* is one value of one field in a row: an id, and a number that multiplies its weights. The encoded form is an
Arrow table with one row for each record, and these columns:

- `label`, `weight`: float32.
- `ids`: the id of the first token of each field, as a fixed-size list of int32.
- `values`: the values of those tokens. An empty list, or an absent column, means that all are 1.
- `more`: the row's *extra tokens*, which follow the first of their field. Absent if no field is multi-valued.
- `section`, `time`: present if `ColumnRoles` names a column for them.
"""

__lazy_modules__ = ["dlfm_jax.core.batch", "dlfm_jax.data.compiled.codes", "dlfm_jax.kernels.tiles", "jaxtyping"]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import mmh3
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Float32, Int, Int32
from numpy.typing import NDArray

from dlfm_jax.config import TimeFormat
from dlfm_jax.core.batch import Batch
from dlfm_jax.core.metrics import Predictions
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.compiled.codes import ExtraTokens, append_extra_tokens, interleave_columns, split_first_tokens
from dlfm_jax.data.fields import Categories, EncodedColumn, Field, Multiplier
from dlfm_jax.data.numbers import read_counts, read_labels, read_weights
from dlfm_jax.data.source import MAX_TOKENS, make_token_limit_error
from dlfm_jax.data.times import read_times
from dlfm_jax.kernels.tiles import TokenRows

_LABEL_COLUMN = "label"
_WEIGHT_COLUMN = "weight"
_IDS_COLUMN = "ids"
_VALUES_COLUMN = "values"
_EXTRA_TOKENS_COLUMN = "more"
_SECTION_COLUMN = "section"
_TIME_COLUMN = "time"


class ColumnRoles(NamedTuple):
    """The names of the input columns that are read in addition to the fields.

    Attributes:
        label: The labels or, with `impressions`, the click counts. If None, every label is 0.
        weight: The row weights. If None, every weight is 1.
        impressions: The number of impressions that each row aggregates.
        section: The column that groups rows for sAUC.
        time: The timestamps.
        time_format: The format of the timestamps, if it is ambiguous.
        label_threshold: The lowest rating that counts as a click. If None, the labels are binary.
    """

    label: str | None = None
    weight: str | None = None
    impressions: str | None = None
    section: str | None = None
    time: str | None = None
    time_format: TimeFormat | None = None
    label_threshold: float | None = None


def encode_chunk(fields: Sequence[Field], chunk: Chunk, roles: ColumnRoles) -> pa.Table:
    """Encode the records of `chunk`.

    Args:
        fields: The fitted fields, in the model's order.
        chunk: The records.
        roles: The columns to read in addition to the fields.

    Returns:
        One row for each record, in the format that the module's docstring describes.

    Raises:
        DlfmError: If a column is missing, a cell is invalid or a row has more than `MAX_TOKENS` tokens.
    """
    labels, weights = read_labels_and_weights(chunk, roles)
    columns = {_LABEL_COLUMN: labels, _WEIGHT_COLUMN: weights, **_encode_tokens(fields, chunk)}
    if roles.section is not None:
        columns[_SECTION_COLUMN] = _hash_sections(chunk, roles.section)
    if roles.time is not None:
        columns[_TIME_COLUMN] = read_times(chunk, roles.time, roles.time_format)
    return pa.table(columns)


def read_labels_and_weights(
    chunk: Chunk, roles: ColumnRoles
) -> tuple[Float32[np.ndarray, " rows"], Float32[np.ndarray, " rows"]]:
    """Read the outcome of each record.

    Args:
        chunk: The records.
        roles: The columns of labels, weights and impressions.

    Returns:
        The fraction of each row's impressions that were clicked, and its weight times its impression count.

    Raises:
        DlfmError: If a column is missing or a cell is invalid.
    """
    weights = read_weights(chunk, roles.weight)
    if roles.label is None:
        return np.zeros(len(chunk), np.float32), weights
    if roles.impressions is None:
        return read_labels(chunk, roles.label, roles.label_threshold), weights
    labels, impression_counts = read_counts(chunk, roles.label, roles.impressions)
    return labels, weights * impression_counts


def _encode_tokens(fields: Sequence[Field], chunk: Chunk) -> dict[str, pa.Array]:
    """Return the column of ids for `chunk` and, if `fields` can have them, those of values and extra tokens."""
    encoded_columns = [field.encode_column(chunk) for field in fields]
    extra_counts = np.zeros(len(chunk), np.int64)
    first_tokens = [
        (ids, values) if offsets is None else split_first_tokens(ids, offsets, values, extra_counts)
        for ids, offsets, values in encoded_columns
    ]
    first_ids = interleave_columns([ids for ids, _ in first_tokens], np.int32)
    columns = {_IDS_COLUMN: pa.FixedSizeListArray.from_arrays(first_ids, len(fields))}
    is_ragged = any(isinstance(field, Categories) and field.separator for field in fields)
    if is_ragged or any(isinstance(field, Multiplier) for field in fields):
        columns[_VALUES_COLUMN] = _build_values([values for _, values in first_tokens], len(chunk))
    if is_ragged:
        columns[_EXTRA_TOKENS_COLUMN] = _build_extra_tokens(encoded_columns, extra_counts, chunk)
    return columns


def _build_values(field_values: Sequence[Float32[np.ndarray, " rows"] | None], row_count: int) -> pa.Array:
    """Return `row_count` lists of one value for each field. They are empty if all of `field_values` are None."""
    if all(values is None for values in field_values):
        return pa.LargeListArray.from_arrays(np.zeros(row_count + 1, np.int64), np.zeros(0, np.float32))
    ones = np.ones(row_count, np.float32)
    flat_values = interleave_columns([ones if values is None else values for values in field_values], np.float32)
    return pa.LargeListArray.from_arrays(np.arange(row_count + 1) * len(field_values), flat_values)


def _build_extra_tokens(
    encoded_columns: Sequence[EncodedColumn], extra_counts: Int[np.ndarray, " rows"], chunk: Chunk
) -> pa.Array:
    """Return, for each row of `chunk`, the list of its `extra_counts` extra tokens in `encoded_columns`."""
    token_counts = extra_counts + len(encoded_columns)
    if token_counts.max(initial=0) > MAX_TOKENS:
        row_index = int(np.argmax(token_counts > MAX_TOKENS))
        raise make_token_limit_error(chunk.locate_row(row_index), token_counts[row_index])
    row_offsets = np.cumulative_sum(extra_counts, include_initial=True)
    tokens = ExtraTokens.allocate(row_offsets[-1])
    cursors = row_offsets[:-1].copy()
    for field_index, (ids, offsets, values) in enumerate(encoded_columns):
        if offsets is not None:
            append_extra_tokens(ids, offsets, values, field_index, cursors, tokens)
    return pa.LargeListArray.from_arrays(row_offsets, pa.StructArray.from_arrays(tokens, ExtraTokens._fields))


def _hash_sections(chunk: Chunk, column_name: str) -> Int[np.ndarray, " rows"]:
    """Hash the cells of `column_name` to 63 bits. A vocabulary could need an item for every few rows."""
    codes, cells = chunk.get_column(column_name)
    hashes = [mmh3.hash64(cell, signed=False)[0] >> 1 for cell in cells.to_numpy(zero_copy_only=False)]
    return np.array(hashes, np.int64)[codes]


class ExtraTokenArrays(NamedTuple):
    """The extra tokens of a chunk, ordered by row and then by field. Each array has the shape (extra_tokens,).

    Attributes:
        row_indices: The row of each token.
        field_indices: Its field.
        ranks: Its index among the tokens of that field in that row, so at least 1.
        ids: Its id.
        values: Its value.
    """

    row_indices: NDArray[np.intp]
    field_indices: NDArray[np.int16]
    ranks: NDArray[np.int16]
    ids: NDArray[np.int32]
    values: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class EncodedChunk:
    """Encoded rows in memory, with NumPy views of their columns.

    Attributes:
        table: The rows, as `encode_chunk` returns them.
        negative_rate: The fraction of non-clicks that the log kept.
        weight_unit: The divisor of the row weights.
    """

    table: pa.Table
    negative_rate: float = 1.0
    weight_unit: float = 1.0

    def __len__(self) -> int:
        return self.table.num_rows

    @cached_property
    def labels(self) -> Float32[np.ndarray, " rows"]:
        """The fraction of each row's impressions that were clicked."""
        return self.table[_LABEL_COLUMN].to_numpy()

    @cached_property
    def weights(self) -> Float32[np.ndarray, " rows"]:
        """Each row's weight times its impression count, divided by `weight_unit`."""
        return self.table[_WEIGHT_COLUMN].to_numpy() / np.float32(self.weight_unit)

    @property
    def sections(self) -> Int[np.ndarray, " rows"] | None:
        """The hash of each row's section, or None if no section column was encoded."""
        return self.table[_SECTION_COLUMN].to_numpy() if _SECTION_COLUMN in self.table.column_names else None

    @property
    def times(self) -> Float[np.ndarray, " rows"]:
        """Each row's time in seconds. The time column must have been encoded."""
        return self.table[_TIME_COLUMN].to_numpy()

    @cached_property
    def ids(self) -> Int32[np.ndarray, "rows fields"]:
        """The id of the first token of each field."""
        id_lists = self._get_contiguous_column(_IDS_COLUMN)
        return id_lists.flatten().to_numpy().reshape(len(self), id_lists.type.list_size)

    @cached_property
    def values(self) -> Float32[np.ndarray, "rows fields"]:
        """The value of the first token of each field, or 0 where the field is empty."""
        values = np.ones(self.ids.shape, np.float32)
        if len(self._stored_values):
            has_stored_values = np.diff(self._get_contiguous_column(_VALUES_COLUMN).offsets.to_numpy()) > 0
            values[has_stored_values] = self._stored_values.reshape(-1, self.ids.shape[1])
        return values

    @cached_property
    def has_unit_values(self) -> bool:
        """Whether every element of `values` is 1, as in most logs."""
        return bool((self._stored_values == 1).all())

    @cached_property
    def extra_tokens(self) -> ExtraTokenArrays:
        """The tokens that follow the first of their field."""
        if _EXTRA_TOKENS_COLUMN not in self.table.column_names:
            return ExtraTokenArrays(*(np.zeros(0, dtype) for dtype in ("i8", "i2", "i2", "i4", "f4")))
        token_lists = self._get_contiguous_column(_EXTRA_TOKENS_COLUMN)
        row_indices = np.repeat(np.arange(len(self)), np.diff(token_lists.offsets.to_numpy()))
        return ExtraTokenArrays(row_indices, *(array.to_numpy() for array in token_lists.flatten().flatten()))

    def slice_rows(self, row_range: slice) -> Self:
        """Return the consecutive rows in `row_range`, without copying them.

        Args:
            row_range: A slice of this chunk's rows.
        """
        return replace(self, table=self.table[row_range])

    def replace_ids(self, ids: Int32[np.ndarray, "rows fields"], extra_ids: Int32[np.ndarray, " extra_tokens"]) -> Self:
        """Return the same rows with other ids.

        Args:
            ids: The replacement for `ids`.
            extra_ids: The replacement for `extra_tokens.ids`.

        Returns:
            A chunk that shares its other columns with this one.
        """
        columns = dict(zip(self.table.column_names, self.table.columns, strict=True))
        columns[_IDS_COLUMN] = pa.FixedSizeListArray.from_arrays(ids.ravel(), ids.shape[1])
        if _EXTRA_TOKENS_COLUMN in columns:
            offsets = self._get_contiguous_column(_EXTRA_TOKENS_COLUMN).offsets.to_numpy()
            tokens = pa.StructArray.from_arrays(self.extra_tokens._replace(ids=extra_ids)[1:], ExtraTokens._fields)
            columns[_EXTRA_TOKENS_COLUMN] = pa.LargeListArray.from_arrays(offsets - offsets[0], tokens)
        return replace(self, table=pa.table(columns))

    def get_field_tokens(self, field_index: int) -> tuple[Int[np.ndarray, " tokens"], Int32[np.ndarray, " tokens"]]:
        """Collect all the tokens of one field.

        Args:
            field_index: The index of the field.

        Returns:
            The row index and the id of each token.
        """
        extra = self.extra_tokens
        is_in_field = extra.field_indices == field_index
        has_first_token = (self.values[:, field_index] != 0) | (self.ids[:, field_index] != 0)
        row_indices = np.r_[np.flatnonzero(has_first_token), extra.row_indices[is_in_field]]
        ids = np.r_[self.ids[has_first_token, field_index], extra.ids[is_in_field]]
        return row_indices, ids

    def count_max_tokens(self) -> Int[np.ndarray, " fields"]:
        """Return the maximum number of tokens that each field has in one row, and at least 1."""
        max_ranks = np.zeros(self.ids.shape[1], np.int16)
        np.maximum.at(max_ranks, self.extra_tokens.field_indices, self.extra_tokens.ranks)
        return max_ranks.astype(np.int64) + 1

    def count_max_extra_tokens(self) -> int:
        """Return the maximum number of extra tokens in one row. This reads only the list offsets."""
        if _EXTRA_TOKENS_COLUMN not in self.table.column_names:
            return 0
        return pc.max(pc.list_value_length(self.table[_EXTRA_TOKENS_COLUMN])).as_py()

    def count_fallbacks(self) -> Int[np.ndarray, "2 fields"]:
        """Count the tokens that have the fallback id, 0.

        Returns:
            For each field, the number of fallback tokens in row 0 and the number of all tokens in row 1.
        """
        field_count = self.ids.shape[1]
        is_fallback = self.ids == 0
        is_empty = np.zeros_like(is_fallback) if self.has_unit_values else self.values == 0
        extra = self.extra_tokens
        is_extra_present = extra.values != 0
        fallback_fields = np.r_[
            np.flatnonzero(is_fallback & ~is_empty) % field_count,
            extra.field_indices[is_extra_present & (extra.ids == 0)],
        ]
        fallback_counts = np.bincount(fallback_fields, minlength=field_count)
        empty_counts = np.bincount(np.flatnonzero(is_empty) % field_count, minlength=field_count)
        extra_counts = np.bincount(extra.field_indices[is_extra_present], minlength=field_count)
        return np.array([fallback_counts, len(self) - empty_counts + extra_counts])

    def attach_predictions(self, probabilities: Float[np.ndarray, " rows"]) -> Predictions:
        """Pair the rows with their predictions, for computing metrics.

        Args:
            probabilities: The predicted click probability of each row.

        Returns:
            The labels, `probabilities` and the weights, with each non-click counted `1 / negative_rate` times.
        """
        if self.negative_rate == 1:
            return Predictions(self.labels, probabilities, self.weights)
        multiplicities = self.labels + (1 - self.labels.astype(np.float64)) / self.negative_rate
        return Predictions(self.labels / multiplicities, probabilities, self.weights * multiplicities)

    def to_batch(self, widths: Int[np.ndarray, " fields"] | None = None) -> Batch:
        """Convert the rows to the padded format that the JAX functions take.

        Args:
            widths: The number of token columns for each field, at least `count_max_tokens()`, which is the default.

        Returns:
            A batch of NumPy arrays, in which padding has the value 0.
        """
        widths = self.count_max_tokens() if widths is None else widths
        column_fields = tuple(np.repeat(np.arange(len(widths)), widths).tolist())
        if len(column_fields) == len(widths):
            first_values = None if self.has_unit_values else self.values
            return Batch(self.ids, first_values, self.labels, self.weights, column_fields)
        first_columns = widths.cumsum() - widths
        ids = np.zeros((len(self), len(column_fields)), np.int32)
        values = np.zeros(ids.shape, np.float32)
        ids[:, first_columns] = self.ids
        values[:, first_columns] = self.values
        extra = self.extra_tokens
        extra_columns = first_columns[extra.field_indices] + extra.ranks
        ids[extra.row_indices, extra_columns] = extra.ids
        values[extra.row_indices, extra_columns] = extra.values
        return Batch(ids, values, self.labels, self.weights, column_fields)

    def get_token_rows(self) -> TokenRows:
        """Return the tokens in the unpadded format that the CPU kernel takes."""
        values = np.zeros((0, self.ids.shape[1]), np.float32) if self.has_unit_values else self.values
        if _EXTRA_TOKENS_COLUMN not in self.table.column_names:
            return TokenRows(self.ids, values, *(np.zeros(0, dtype) for dtype in ("i8", "i2", "i4", "f4")))
        token_lists = self._get_contiguous_column(_EXTRA_TOKENS_COLUMN)
        offsets = token_lists.offsets.to_numpy()
        extra_fields, _, extra_ids, extra_values = (array.to_numpy() for array in token_lists.flatten().flatten())
        return TokenRows(self.ids, values, offsets - offsets[0], extra_fields, extra_ids, extra_values)

    @cached_property
    def _stored_values(self) -> Float32[np.ndarray, " values"]:
        """The concatenated lists of the column of values."""
        if _VALUES_COLUMN not in self.table.column_names:
            return np.zeros(0, np.float32)
        return self._get_contiguous_column(_VALUES_COLUMN).flatten().to_numpy()

    def _get_contiguous_column(self, name: str) -> pa.Array:
        """Return the column `name` as one array, copying it only if it has several Arrow chunks."""
        column = self.table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
