"""The table of file formats, and detecting a file's format.

To add a format:

1. Write a module in this package with a function `(path, options) -> Source`. `parquet.py` is a short example, and
   `libffm.py` is one of a format in which each record names its own fields.
2. Add its name to `Format` in `dlfm_jax.config`, and to `TOKEN_FORMATS` if its records name their own fields.
3. Add a row to `FORMATS`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from dlfm_jax.config import Format
from dlfm_jax.data.formats import avazu, criteo, csv, libffm, libsvm, parquet, vw
from dlfm_jax.data.formats.header import HEADER_SEARCH_LINES
from dlfm_jax.data.formats.text import PARQUET_MAGIC, TextFile, get_suffix_compression, read_first_bytes
from dlfm_jax.data.source import NumberedTable, PartitionValues, Source, SourceOptions
from dlfm_jax.errors import DlfmError


class FormatReader(NamedTuple):
    """How to recognise and open one format.

    Attributes:
        open_source: Opens a file, given its path and the options.
        suffixes: The lowercase file name suffixes that select the format.
        matches_lines: Tests whether a file's first lines are in the format. None if only a suffix or an option
            selects it.
        adapt_table: Set only for a preset: a format that defines a set of columns, which a CSV file, a Parquet file
            or a data frame may equally hold. Converts the source of such a table to the format.
    """

    open_source: Callable[[Path, SourceOptions], Source]
    suffixes: tuple[str, ...] = ()
    matches_lines: Callable[[Sequence[str]], bool] | None = None
    adapt_table: Callable[[Source], Source] | None = None


FORMATS: dict[Format, FormatReader] = {
    "csv": FormatReader(csv.open_csv, (".csv", ".tsv")),
    "parquet": FormatReader(lambda path, _: parquet.open_parquet(path), (".parquet", ".pq", ".parq")),
    "criteo": FormatReader(criteo.open_criteo, (), criteo.is_criteo, criteo.mark_as_criteo),
    "avazu": FormatReader(avazu.open_avazu, (), avazu.is_avazu, avazu.add_calendar_columns),
    "libffm": FormatReader(libffm.open_libffm, (".ffm", ".libffm"), libffm.is_libffm),
    "libsvm": FormatReader(libsvm.open_libsvm, (".libsvm", ".svm", ".svmlight", ".libfm"), libsvm.is_libsvm),
    "vw": FormatReader(vw.open_vw, (".vw",), vw.is_vw),
}
"""Every format, by its name in `data.format`. `matches_lines` is tried in this order."""

_SIGNATURE_SIZE = 1024
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".ods")
_WORKBOOK = "an Excel or OpenDocument workbook. Save the sheet as CSV, or pass it as a data frame in Python"
_UNSUPPORTED_SIGNATURES = {
    rb"PK\x03\x04.{26}(\[Content_Types\]\.xml|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0": _WORKBOOK,
    rb"PK(\x03\x04|\x05\x06)": "a zip archive. Extract the data file, or pipe it from `unzip -p`",
    rb".{257}ustar[ \x00]{1,2}[\x000]": "a tar archive. Extract the data file, or pipe it from `tar -xOf`",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Extract the data file",
    rb"\xfd7zXZ": "compressed with xz. Decompress it, or pipe it from `xz -dc`",
    rb"ARROW1\x00|Obj\x01|ORC[\x00-\x08\x0b-\x1f]": "an Arrow, Avro or ORC file. Convert it to Parquet or CSV",
}
"""Patterns for the first bytes of files that no reader supports, each with the end of its error message."""


def open_file(path: Path, options: SourceOptions, partition_values: PartitionValues) -> Source:
    """Open a file with the reader of its format.

    Args:
        path: A regular file.
        options: The reader options.
        partition_values: Constant columns to append, unless the file has a token format or a column of that name.

    Returns:
        The file's source.

    Raises:
        DlfmError: The file is an archive or a workbook, or it or its header cannot be read.
    """
    first_bytes = read_first_bytes(path, _SIGNATURE_SIZE)
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, first_bytes, re.DOTALL):
            raise DlfmError(f"{path} is {_WORKBOOK if path.suffix.lower() in _WORKBOOK_SUFFIXES else description}.")
    suffix_format = get_suffix_format(path) or ("parquet" if first_bytes.startswith(PARQUET_MAGIC) else None)
    reader = FORMATS[_detect_format(path, suffix_format, options)]
    is_parquet_preset = reader.adapt_table and suffix_format == "parquet"
    source = parquet.open_parquet(path) if is_parquet_preset else reader.open_source(path, options)
    if partition_values and not source.has_tokens:
        source = _append_partitions(source, partition_values)
    return reader.adapt_table(source) if reader.adapt_table else source


def apply_preset(source: Source, options: SourceOptions) -> Source:
    """Convert a table to the preset that the options select, if they select one.

    Args:
        source: A data frame.
        options: The options, whose `format` or else `default_format` may name a preset.

    Returns:
        The converted source, or `source` itself.
    """
    file_format = options.format or options.default_format
    if file_format and (adapt_table := FORMATS[file_format].adapt_table):
        return adapt_table(source)
    return source


def get_suffix_format(path: Path) -> Format | None:
    """Look up a file's suffix, ignoring letter case and any compression suffix.

    Args:
        path: The file, which need not exist.

    Returns:
        The format that has the suffix, or None.
    """
    uncompressed_path = path.with_suffix("") if get_suffix_compression(path) else path
    suffix = uncompressed_path.suffix.lower()
    return next((name for name, reader in FORMATS.items() if suffix in reader.suffixes), None)


def _detect_format(path: Path, suffix_format: Format | None, options: SourceOptions) -> Format:
    """Return the first of these formats that applies to the file `path`, whose name implies `suffix_format`.

    1. `options.format`.
    2. `options.default_format`, if the suffix is unknown, or if it is a preset and the file is CSV or Parquet.
    3. The format of the suffix, unless that is CSV.
    4. CSV, if `options` has column names.
    5. The first format that matches the file's first lines. With a CSV suffix or a separator, only presets are tried.
    6. CSV.
    """
    if options.format:
        return options.format
    if options.default_format:
        is_preset = FORMATS[options.default_format].adapt_table is not None
        if suffix_format is None or (is_preset and suffix_format in ("csv", "parquet")):
            return options.default_format
    if suffix_format is not None and suffix_format != "csv":
        return suffix_format
    if options.columns or options.default_columns:
        return "csv"
    is_delimited = suffix_format == "csv" or options.separator or options.default_separator
    lines = TextFile(path, options.encoding).read_first_lines(HEADER_SEARCH_LINES)
    for name, reader in FORMATS.items():
        is_candidate = not is_delimited or reader.adapt_table is not None
        if is_candidate and reader.matches_lines and reader.matches_lines(lines):
            return name
    return "csv"


def _append_partitions(source: Source, partition_values: PartitionValues) -> Source:
    """Return `source` with a constant column for each of `partition_values` that it lacks."""
    added_names = [name for name in partition_values if not source.match_columns(name, source.columns)]

    def read_tables() -> Iterator[NumberedTable]:
        for start, table in source.read_tables():
            for name in added_names:
                table = table.append_column(name, pa.repeat(partition_values[name] or "", len(table)))
            yield start, table

    columns = [*source.columns, *added_names]
    return replace(source, columns=columns, read_tables=read_tables, partition_values=partition_values)
