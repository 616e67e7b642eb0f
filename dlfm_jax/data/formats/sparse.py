"""SciPy's sparse matrices, which are read like the libsvm file that has the same indices and values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.config import MAX_FIELDS
from dlfm_jax.data.formats.frames import CHUNK_ROWS, convert_labels, normalize_table
from dlfm_jax.data.source import IndexFields, NumberedTable, Source
from dlfm_jax.errors import DlfmError

_NAME = "The sparse matrix"
_SINGLE_FIELD_NAME = "features"


def is_sparse(data: Any) -> bool:
    """Test for a sparse matrix, without importing SciPy.

    Args:
        data: A table in memory, or a pair of such a table and its labels.

    Returns:
        Whether the table is a sparse matrix.
    """
    return hasattr(data[0] if isinstance(data, tuple) and len(data) == 2 else data, "tocsr")


def open_sparse(data: Any, label: str, index_fields: IndexFields) -> Source:
    """Open a sparse matrix.

    Args:
        data: A matrix with shape (rows, columns), or a pair of such a matrix and its labels.
        label: The name of the column that a pair's labels become.
        index_fields: The mapping from column indices to fields.

    Returns:
        A source in the format "libsvm", with one token for each non-zero element.

    Raises:
        DlfmError: The matrix does not have two axes, or the labels do not match its rows.
    """
    features, labels = data if isinstance(data, tuple) else (data, None)
    if features.ndim != 2 or features.dtype.kind not in "biuf":
        raise DlfmError(f"{_NAME} has shape {features.shape} and type {features.dtype}; expected two axes of numbers.")
    matrix = features.tocsr()
    label_columns = {} if labels is None else {label: convert_labels(labels, matrix.shape[0])}

    def read_tables() -> Iterator[NumberedTable]:
        for offset in range(0, matrix.shape[0], CHUNK_ROWS):
            rows = matrix[offset : offset + CHUNK_ROWS].astype(np.float32)
            rows.sum_duplicates()
            rows.eliminate_zeros()
            columns = {name: column.slice(offset, CHUNK_ROWS) for name, column in label_columns.items()}
            yield offset + 1, normalize_table(pa.table(columns | _build_fields(rows, offset + 1, index_fields)))

    return Source(_NAME, "libsvm", list(label_columns), read_tables)


def _build_fields(rows: Any, first_row: int, index_fields: IndexFields) -> dict[str, pa.Array]:
    """Return each field's lists of tokens in the canonical CSR matrix `rows`, whose first row has that number."""
    row_indices = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))

    def check_elements(is_valid: NDArray[np.bool_], problem: str) -> None:
        if not is_valid.all():
            index = np.argmin(is_valid)
            raise DlfmError(f"{_NAME}, row {first_row + row_indices[index]}, index {rows.indices[index]}: {problem}")

    check_elements(np.isfinite(rows.data), "the value is not finite.")
    if index_fields is None:
        field_names = [_SINGLE_FIELD_NAME]
        field_indices = np.zeros(rows.nnz, np.int64)
    elif isinstance(index_fields, str):
        field_names = list(map(str, range(MAX_FIELDS)))
        field_indices = np.arange(rows.nnz) - rows.indptr[row_indices]
        problem = (
            f"a field for each position would make over {MAX_FIELDS}. Give ranges in data.libsvm_fields, or use fm."
        )
        check_elements(field_indices < MAX_FIELDS, problem)
    else:
        field_names = list(index_fields)
        field_indices = np.full(rows.nnz, -1)
        for field_index, (first, last) in enumerate(index_fields.values()):
            field_indices[(first <= rows.indices) & (rows.indices <= last)] = field_index
        check_elements(field_indices >= 0, "the index is in none of the ranges of data.libsvm_fields.")
    fields = {}
    for field_index in np.unique(field_indices):
        is_in_field = field_indices == field_index
        offsets = np.searchsorted(row_indices[is_in_field], np.arange(rows.shape[0] + 1))
        names = rows.indices[is_in_field].astype(np.int64)
        tokens = pa.StructArray.from_arrays([names, rows.data[is_in_field]], ["name", "value"])
        fields[field_names[field_index]] = pa.LargeListArray.from_arrays(offsets, tokens)
    return fields
