"""Choosing how each column is encoded: as the config or a typed header declares, or as the first rows suggest."""

__lazy_modules__ = ["jaxtyping"]

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from dlfm_jax.config import DataConfig
from dlfm_jax.data.cells import Column, get_bytes
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.encoding import ColumnRoles, read_labels_and_weights
from dlfm_jax.data.fields.lists import find_list_items
from dlfm_jax.data.fields.numeric import is_likely_numeric
from dlfm_jax.data.numbers import parse_numbers
from dlfm_jax.data.parallel import map_in_threads
from dlfm_jax.data.quantities import MIN_DISTINCT_COUNT, is_quantity
from dlfm_jax.errors import DlfmError

type Treatment = Literal["categorical", "multi", "weighted", "log_squared", "numeric", "multiplier"]
"""How a column is encoded, named after the key of the `data` section that declares it."""

SAMPLE_ROWS = 1 << 17
"""The number of rows, from the start of training, that decide the treatments."""

_SEQUENCE_SUFFIX = ":token_seq"
_TREATMENTS_BY_SUFFIX: dict[str, Treatment] = {":token": "categorical", _SEQUENCE_SUFFIX: "multi", ":float": "numeric"}
"""The types in the headers of RecBole's atomic files."""
_FLOAT_SEQUENCE_SUFFIX = ":float_seq"
_MAX_QUANTITY = 1e15
"""Larger whole numbers are hashes, and are not exact as floats."""


def get_declared_treatment(data_config: DataConfig, name: str) -> Treatment | None:
    """Look up a column in the treatment keys.

    Args:
        data_config: The `data` section.
        name: The column's name.

    Returns:
        The treatment of the first key that lists it, if any.
    """
    names_by_treatment: dict[Treatment, list[str]] = {
        "weighted": data_config.weighted,
        "multi": data_config.multi,
        "multiplier": data_config.multiplier,
        "log_squared": data_config.log_squared,
        "numeric": [*data_config.numeric, *data_config.edges],
        "categorical": data_config.categorical,
    }
    return next((treatment for treatment, names in names_by_treatment.items() if name in names), None)


def get_item_separator(data_config: DataConfig, name: str) -> str:
    """Get the text between the items of a multi-value column.

    Args:
        data_config: The `data` section.
        name: The column's name.

    Returns:
        `data.multi_separator`, whose default is replaced by a space for RecBole's `name:token_seq`.
    """
    has_default_separator = data_config.multi_separator == DataConfig().multi_separator
    return " " if has_default_separator and name.endswith(_SEQUENCE_SUFFIX) else data_config.multi_separator


def select_treatments(
    data_config: DataConfig, names: Sequence[str], chunks: Iterable[Chunk], roles: ColumnRoles
) -> dict[str, Treatment | None]:
    """Choose the treatments of columns of a table.

    Args:
        data_config: The `data` section.
        names: The columns.
        chunks: Training records in file order, of which the first `SAMPLE_ROWS` are read.
        roles: Names the label.

    Returns:
        Each column's treatment, or None if it depends only on whether the column has fractional numbers.

    Raises:
        DlfmError: If a column holds lists of fractional numbers, or lists that are declared as numbers.
    """
    sample = []
    row_count = 0
    for chunk in chunks:
        sample.append((chunk, min(len(chunk), SAMPLE_ROWS - row_count)))
        row_count += len(chunk)
        if row_count >= SAMPLE_ROWS:
            break
    labels = np.concatenate(
        [read_labels_and_weights(chunk, roles)[0][:length] for chunk, length in sample], dtype=np.float64
    )

    def select_treatment(name: str) -> Treatment | None:
        declared_treatment = get_declared_treatment(data_config, name)
        if declared_treatment in ("categorical", "multi", "weighted"):
            return declared_treatment
        column = _concatenate_columns([(chunk.get_column(name), length) for chunk, length in sample])
        is_list_column = sample[0][0].is_list_column(name)
        items = find_list_items(column.cells, data_config.multi_separator, is_list_column=is_list_column)
        has_fractions = items is not None and is_likely_numeric(items.unique(), len(items))
        if has_fractions or (declared_treatment and is_list_column) or name.endswith(_FLOAT_SEQUENCE_SUFFIX):
            raise DlfmError(
                f"The column '{name}' holds lists of numbers, and a numeric field has one number in each row. Give "
                "each element its own column, or put the column in data.ignore. If the numbers are ids, put it in "
                "data.multi."
            )
        if treatment := declared_treatment or _TREATMENTS_BY_SUFFIX.get(name[name.rfind(":") :]):
            return treatment
        if items is not None:
            return "multi"
        if isinstance(data_config.hash_bits, dict) and name in data_config.hash_bits:
            return "categorical"
        return "numeric" if _holds_quantity(column, labels) else None

    return dict(zip(names, map_in_threads(select_treatment, names), strict=True))


def _concatenate_columns(prefixes: Sequence[tuple[Column, int]]) -> Column:
    """Join the first rows of each (column, row count) of `prefixes`. The cells of the result may repeat."""
    code_arrays = []
    cell_arrays = []
    cell_count = 0
    for (codes, cells), row_count in prefixes:
        code_arrays.append(codes[:row_count].astype(np.int32) + cell_count)
        cell_arrays.append(cells[: int(codes[:row_count].max()) + 1])
        cell_count += len(cell_arrays[-1])
    return Column(np.concatenate(code_arrays), pa.concat_arrays(cell_arrays))


def _holds_quantity(column: Column, labels: Float[np.ndarray, " rows"]) -> bool:
    """Return whether `column` has only whole numbers, without leading zeros, that `labels` show to be a quantity."""
    cells = column.cells
    if len(cells) < MIN_DISTINCT_COUNT or not parse_numbers(cells[:16])[1].all():
        return False
    numbers, is_valid = parse_numbers(cells)
    is_present = ~np.isnan(numbers)
    present_numbers = numbers[is_present]
    if not (is_valid.all() and (np.abs(present_numbers) < _MAX_QUANTITY).all() and (present_numbers % 1 == 0).all()):
        return False
    content, offsets = get_bytes(cells)
    if (content[offsets[:-1][is_present & (numbers != 0)]] == ord("0")).any():
        return False
    if is_present.all():
        return is_quantity(numbers, column.codes, labels)
    has_number = column.expand_to_rows(is_present)
    codes = column.expand_to_rows(is_present.cumsum() - 1)[has_number]
    return bool(has_number.any()) and is_quantity(present_numbers, codes, labels[has_number])
