"""Recognising the tables that `data.write` wrote, for the rule in `dlfm_jax.overwrite`.

Column names alone could match a user's log, so a file must also have the writer's syntax. In delimited text, that is
a header with minimal quoting, followed by rows that quote every text cell and end in a line feed.
"""

__lazy_modules__ = ["dlfm_jax.data.formats.registry", "dlfm_jax.data.formats.text", "pyarrow.parquet"]

import csv
import io
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dlfm_jax.data.formats.registry import get_suffix_format
from dlfm_jax.data.formats.text import get_suffix_compression
from dlfm_jax.overwrite import OutputKind, check_output

_SAMPLE_BYTE_COUNT = 1 << 22
_SAMPLE_ROW_COUNT = 100
_QUOTED_CELL_PATTERN = '"(?:[^"]++|"")*+"'

type SchemaBuilder = Callable[[Sequence[str]], pa.Schema]
"""Returns the schema that an output would have, given the column names of an existing file."""


def create_table_kind(description: str, schema: pa.Schema | SchemaBuilder) -> OutputKind:
    """Describe a kind of table.

    Args:
        description: As in `OutputKind`.
        schema: The schema of every table of this kind or, if the columns vary, a function that builds it.

    Returns:
        The kind.
    """
    build_schema = schema if callable(schema) else lambda names: schema
    return OutputKind(description, partial(_matches_table, build_schema))


def check_table_output(path: Path, schema: pa.Schema, *, overwrite: bool) -> None:
    """Check that `write_table` may write a table, which need not have been computed yet.

    Args:
        path: The file to be written.
        schema: The table's schema.
        overwrite: Whether to allow replacing a file that `write_table` did not write with the same columns.

    Raises:
        DlfmError: As in `check_output`.
    """
    check_output(path, create_table_kind("an earlier output with the same columns", schema), overwrite=overwrite)


def _matches_table(build_schema: SchemaBuilder, path: Path) -> bool:
    """Test whether `path` is a table that `write_tables` wrote with the schema from `build_schema`."""
    matches_file = _matches_parquet if get_suffix_format(path) == "parquet" else _matches_text
    return matches_file(build_schema, path)


def _matches_parquet(build_schema: SchemaBuilder, path: Path) -> bool:
    """Test the footer of `path`. Other libraries have another `created_by`, and pandas adds schema metadata."""
    metadata = pq.read_metadata(path)
    schema = metadata.schema.to_arrow_schema()
    expected_schema = build_schema(schema.names)
    return (
        metadata.created_by.startswith("parquet-cpp-arrow")
        and schema.names == expected_schema.names
        and (schema.pandas_metadata is None or expected_schema.pandas_metadata is not None)
        and list(map(pa.types.is_large_string, schema.types))
        == list(map(pa.types.is_large_string, expected_schema.types))
    )


def _matches_text(build_schema: SchemaBuilder, path: Path) -> bool:
    """Test the header and the first `_SAMPLE_ROW_COUNT` rows of `path`."""
    with pa.input_stream(path, get_suffix_compression(path)) as stream:
        sample = stream.read(_SAMPLE_BYTE_COUNT).decode(errors="replace")
    separator = "\t" if ".tsv" in map(str.lower, path.suffixes) else ","
    names = next(csv.reader(io.StringIO(sample, newline=""), delimiter=separator))
    schema = build_schema(names)
    # The writer prefixes a quote to a name that a spreadsheet would evaluate.
    if [name.lstrip("'") for name in names] != [name.lstrip("'") for name in schema.names]:
        return False
    header = io.StringIO()
    csv.writer(header, delimiter=separator, lineterminator="\n").writerow(names)
    text_pattern = f"(?:{_QUOTED_CELL_PATTERN})?"
    other_pattern = f'(?:{_QUOTED_CELL_PATTERN}|[^{separator}"\r\n]*+)'
    cell_patterns = [
        text_pattern if kind in (pa.string(), pa.large_string()) else other_pattern for kind in schema.types
    ]
    row_pattern = f"(?:{separator.join(cell_patterns)}\n)"
    rows_pattern = re.compile(rf"{row_pattern}{{{_SAMPLE_ROW_COUNT}}}|{row_pattern}*+\Z")
    return sample.startswith(header.getvalue()) and rows_pattern.match(sample, header.tell()) is not None
