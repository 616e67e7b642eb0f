"""Writing tables as CSV or Parquet."""

__lazy_modules__ = ["dlfm_jax.data.formats.registry", "dlfm_jax.data.formats.text", "pyarrow.parquet"]

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from dlfm_jax.atomic_write import replace_atomically
from dlfm_jax.data.formats.registry import get_suffix_format
from dlfm_jax.data.formats.text import get_suffix_compression
from dlfm_jax.data.table_kinds import check_table_output

_FORMULA_PATTERN = r"^\s*[=+\-@]"
"""Text that a spreadsheet would evaluate, unless it matches `_LITERAL_PATTERN`."""
_LITERAL_PATTERN = r"^\s*([+\-]([\d.,]+([eE][+\-]?\d+)?%?|[\w\-]*=+)|[+\-]+)\s*$"
"""A signed number, padded Base64 or signs alone. The last two are not valid formulas, and so remain text."""


def build_table(rows: Sequence[Mapping[str, object]]) -> pa.Table:
    """Convert rows of Python values to a table.

    Args:
        rows: One or more mappings with the same keys.

    Returns:
        The table. A column that is neither all numbers nor all booleans is text, with its non-strings as JSON.
    """
    return pa.table({name: _build_array([row[name] for row in rows]) for name in rows[0]})


def write_table(table: pa.Table, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a table atomically, as Parquet or as delimited text.

    In delimited text, a cell that a spreadsheet would evaluate as a formula gets a leading `'`.

    Args:
        table: The table.
        path: The output file. A Parquet suffix selects Parquet, `.tsv` selects tabs, and any other selects CSV.
            Text is compressed if the name ends in `.gz`, `.bz2` or `.zst`.
        overwrite: Whether to replace a file that this function did not write with the same columns.

    Raises:
        DlfmError: `path` is a directory, or needs `overwrite`.
        OSError: The file cannot be written.
    """
    check_table_output(Path(path), table.schema, overwrite=overwrite)
    write_tables([table], Path(path))


def write_tables(tables: Iterable[pa.Table], path: Path) -> None:
    """Write a stream of tables to one file, without holding them all in memory.

    Args:
        tables: One or more tables with the same schema.
        path: The output file, as for `write_table`.

    Raises:
        OSError: The file cannot be written.
    """
    remaining_tables = iter(tables)
    first_table = next(remaining_tables)
    write_file = _write_parquet if get_suffix_format(path) == "parquet" else _write_csv
    with replace_atomically(path) as temporary_path:
        write_file(first_table.schema, chain([first_table], remaining_tables), temporary_path)


def _build_array(values: list[object]) -> pa.Array:
    """Convert `values` to an array of booleans or numbers if all are such, and otherwise to text."""
    value_types = {type(value) for value in values if value is not None}
    is_numeric = all(issubclass(value_type, int | float) and value_type is not bool for value_type in value_types)
    if value_types and (value_types == {bool} or is_numeric):
        return pa.array(values)
    texts = (
        value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)
        for value in values
    )
    return pa.array(texts, pa.large_string())


def _write_parquet(schema: pa.Schema, tables: Iterable[pa.Table], path: Path) -> None:
    """Write `tables`, which have `schema`, to the Parquet file `path`."""
    with pq.ParquetWriter(path, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_csv(schema: pa.Schema, tables: Iterable[pa.Table], path: Path) -> None:
    """Write `tables`, which have `schema`, to `path` as delimited text."""
    names = _escape_formulas(pa.array(schema.names)).to_pylist()
    separator = "\t" if ".tsv" in map(str.lower, path.suffixes) else ","
    header = io.StringIO()  # Arrow's own header would quote every name.
    csv.writer(header, delimiter=separator, lineterminator="\n").writerow(names)
    options = arrow_csv.WriteOptions(include_header=False, delimiter=separator)
    with path.open("wb") as file, pa.output_stream(file, get_suffix_compression(path)) as stream:
        stream.write(header.getvalue().encode())
        for table in tables:
            arrow_csv.write_csv(pa.table(list(map(_escape_formulas, table.columns)), names), stream, options)


def _escape_formulas(cells: pa.Array) -> pa.Array:
    """Prefix `'` to each of `cells` that is text which a spreadsheet would evaluate."""
    value_type = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if value_type not in (pa.string(), pa.large_string(), pa.string_view()):
        return cells
    cells = cells.cast(pa.large_string())
    is_formula = pc.match_substring_regex(cells, _FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return cells
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(cells, _LITERAL_PATTERN))
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
