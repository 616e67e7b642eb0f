"""Tables in memory: pandas, polars, Arrow, NumPy, or a dict of columns."""

from collections.abc import Iterator, Mapping
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from dlfm_jax.data.cells import TEXT
from dlfm_jax.data.source import NumberedTable, Source
from dlfm_jax.errors import DlfmError

CHUNK_ROWS = 1 << 17
"""The maximum number of rows in a chunk of a data frame or a Parquet file."""

_SUPPORTED_TYPE_BY_ID = {
    pa.string_view().id: TEXT,
    pa.binary_view().id: pa.large_binary(),
    pa.null().id: TEXT,
    pa.float16().id: pa.float32(),
}


def open_frame(data: Any, label: str) -> Source:
    """Open a table in memory.

    Args:
        data: Anything that `convert_to_table` accepts, or a pair of such a table and its labels.
        label: The name of the column that a pair's labels become. They replace any column of that name.

    Returns:
        Its source.

    Raises:
        DlfmError: `data` is not a table, or its columns differ in length.
    """
    try:
        if isinstance(data, tuple) and len(data) == 2:
            features, labels = data
            table = convert_to_table(features)
            if label in table.column_names:
                table = table.drop_columns([label])
            table = table.append_column(label, convert_labels(labels, len(table)))
        else:
            table = convert_to_table(data)
    except DlfmError:
        raise
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise DlfmError(f"The data is neither a path nor a table with columns of one length: {error}") from None

    def read_tables() -> Iterator[NumberedTable]:
        for offset in range(0, len(table), CHUNK_ROWS):
            yield offset + 1, normalize_table(table.slice(offset, CHUNK_ROWS))

    return Source("The data frame", None, normalize_table(table.slice(0, 0)).column_names, read_tables)


def convert_labels(labels: Any, row_count: int) -> pa.Array:
    """Convert the labels of a pair (X, y) to Arrow.

    Args:
        labels: y, with shape (rows,) or (rows, 1).
        row_count: The number of rows of X.

    Returns:
        The labels.

    Raises:
        DlfmError: There is not one label for each row.
    """
    array = _convert_to_array(np.ravel(labels))
    if len(array) != row_count:
        raise DlfmError(f"X has {row_count:,} rows and y has {len(array):,} labels; expected columns of one length.")
    return array


def convert_to_table(data: Any) -> pa.Table:
    """Convert a table to Arrow.

    Args:
        data: A pandas, polars (eager or lazy) or Arrow table, a dict of columns, a structured NumPy array, or a
            matrix with shape (rows, columns), whose columns get the names 0, 1 and so on.

    Returns:
        The table, in which a column of mixed types is text.

    Raises:
        ValueError: An array has the wrong number of axes, or the columns differ in length.
        TypeError: `data` is not a table.
    """
    if isinstance(data, np.ndarray):
        if data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        elif data.ndim == 2:
            data = dict(enumerate(data.T))
        else:
            raise ValueError(f"an array needs named fields or two axes, and this one has shape {data.shape}")
    if hasattr(data, "collect"):
        data = data.collect()
    try:
        return pa.table(data)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        if not (isinstance(data, Mapping) or hasattr(data, "items")):
            raise
        columns = list(data.items())
        return pa.table([_convert_to_array(column) for _, column in columns], [str(name) for name, _ in columns])


def normalize_table(table: pa.Table) -> pa.Table:
    """Remove the differences between the tables that different libraries produce.

    Args:
        table: Any table.

    Returns:
        The table without pandas' unnamed index, without whitespace around its column names, and without the types
        that few Arrow functions accept, such as views, extensions, float16 and null. The member `age` of a struct
        column `user` becomes the column `user.age`.
    """
    names = []
    columns = []
    for name, column in zip(map(str.strip, table.column_names), table.columns, strict=True):
        if not name.startswith("__index_level_"):
            for member_name, member in _flatten_column(name, column):
                names.append(member_name)
                columns.append(member)
    return pa.table(columns, names)


def _flatten_column(name: str, column: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """Yield `column` under `name` with a supported type or, if it has structs, each of their members."""
    if _is_canonical_extension(column.type):
        column = pa.chunked_array([array.storage for array in column.chunks], column.type.storage_type)
    if pa.types.is_struct(column.type):
        for member_field, member in zip(column.type, column.flatten(), strict=True):
            yield from _flatten_column(f"{name}.{member_field.name}", member)
    else:
        yield name, _cast_to_supported_type(column)


def _is_canonical_extension(data_type: pa.DataType) -> bool:
    """Return whether Arrow itself defines `data_type` as an extension, such as UUID, whose storage is its value."""
    return isinstance(data_type, pa.BaseExtensionType) and data_type.extension_name.startswith("arrow.")


def _convert_to_array(column: Any) -> pa.Array:
    """Convert `column` to Arrow. If it mixes types, such as 7 and "n/a", the result is text."""
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if _is_missing(cell) else str(cell) for cell in column], TEXT)


def _is_missing(cell: Any) -> bool:
    """Return whether `cell` is None, NaN or one of pandas' missing values."""
    return not isinstance(cell, str | int | UUID) and not pa.scalar(cell, from_pandas=True).is_valid


def _cast_to_supported_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `column`, or its dictionary of string views, to a type that Arrow's compute functions accept."""
    if pa.types.is_dictionary(column.type) and column.type.value_type == pa.string_view():
        arrays = [pa.DictionaryArray.from_arrays(array.indices, array.dictionary.cast(TEXT)) for array in column.chunks]
        return pa.chunked_array(arrays, pa.dictionary(column.type.index_type, TEXT))
    return column.cast(_get_supported_type(column.type))


def _get_supported_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type`, or the nearest type that can be dictionary-encoded and converted to text."""
    if pa.types.is_large_list(data_type):
        return pa.large_list(_get_supported_type(data_type.value_type))
    if pa.types.is_list(data_type):
        return pa.list_(_get_supported_type(data_type.value_type))
    if _is_canonical_extension(data_type):
        return data_type.storage_type
    if pa.types.is_decimal(data_type) and data_type.bit_width < 128:
        return pa.decimal128(data_type.precision, data_type.scale)
    return _SUPPORTED_TYPE_BY_ID.get(data_type.id, data_type)
