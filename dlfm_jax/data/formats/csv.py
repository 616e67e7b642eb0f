"""Delimited text: CSV and TSV.

`header` finds the layout, and `quoting` reads blocks of whole records. A compiled kernel tokenizes each block, which
becomes a table of dictionary-encoded text.
"""

__lazy_modules__ = [
    "dlfm_jax.data.compiled.columns",
    "dlfm_jax.data.compiled.csv_grammar",
    "dlfm_jax.data.compiled.tokenizer",
]

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from dlfm_jax.data.cells import Column
from dlfm_jax.data.compiled.columns import build_columns
from dlfm_jax.data.compiled.csv_grammar import ROWS_DISCARDED, WRONG_CELL_COUNT, tokenize_csv
from dlfm_jax.data.compiled.tokenizer import Tokenizer
from dlfm_jax.data.formats.header import SEPARATORS, describe_header_problem, find_header
from dlfm_jax.data.formats.quoting import Header, parse_records, read_record_blocks
from dlfm_jax.data.formats.text import TextBlock, TextFile
from dlfm_jax.data.parallel import map_in_threads
from dlfm_jax.data.source import NumberedTable, Source, SourceOptions
from dlfm_jax.errors import DlfmError

_FILLER_CHARACTERS = SEPARATORS + ' "'
"""A line with the wrong number of cells is blank, and not a record, if it has only these characters."""
_IS_FILLER_BYTE = np.isin(np.arange(256), list(_FILLER_CHARACTERS.encode()))


def open_csv(path: Path, options: SourceOptions) -> Source:
    """Open a delimited file.

    Args:
        path: The file.
        options: The reader options, of which the encoding, the columns and the separators apply.

    Returns:
        Its source.

    Raises:
        DlfmError: The file is empty or unreadable, or has neither a header nor column names in `options`.
    """
    file = TextFile(path, options.encoding)
    header = find_header(file, options)
    advice = describe_header_problem(header, options.expected_columns) if header.skipped_line_count else ""
    return replace(create_csv_source(file, header), missing_column_advice=advice)


def create_csv_source(file: TextFile, header: Header) -> Source:
    """Create the source of a delimited file whose layout is known.

    Args:
        file: The file.
        header: Its layout.

    Returns:
        A source in which every cell is text. Blank lines and unnamed columns are dropped.
    """

    def read_tables() -> Iterator[NumberedTable]:
        tokenizer = Tokenizer(tokenize_csv, header.separator_bytes, len(header.names), _IS_FILLER_BYTE)
        blocks = read_record_blocks(file, header, header.skipped_line_count + 1)
        return map_in_threads(partial(_parse_block, file, header, tokenizer), blocks)

    def locate_record(first_line: int, record_index: int) -> str:
        line_numbers = (
            line_number
            for block in read_record_blocks(file, header, first_line)
            for line_number, cells in _parse_block_slowly(header, block)
            if len(cells) == len(header.names)
        )
        return f"line {next(islice(line_numbers, record_index, None))}"

    return Source(
        str(file.path),
        "csv",
        [name for name in header.names if name],
        read_tables,
        locate_record,
        file.path,
        is_text=True,
        has_decimal_commas=header.separator == ";",
    )


def _parse_block(file: TextFile, header: Header, tokenizer: "Tokenizer", block: TextBlock) -> NumberedTable:
    """Convert the whole records in `block` to a table with the named columns of `header`."""
    stream = tokenizer.tokenize_text(block.text, block.size)
    if stream.status == WRONG_CELL_COUNT:
        raise _make_cell_count_error(file, header, block)
    column_count = len(header.names)
    columns = build_columns(stream, stream.key_groups.clip(max=column_count), column_count, np.zeros(0, np.float32))
    if stream.status == ROWS_DISCARDED:
        # Encode again, so that no dictionary keeps a cell of a blank line.
        columns = [Column.from_array(column).to_arrow() for column in columns]
    table = pa.table(columns, header.names)
    return block.first_line, table.select([index for index, name in enumerate(header.names) if name])


def _parse_block_slowly(header: Header, block: TextBlock) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each record of `block`, for an error message."""
    for line_range, cells in parse_records(StringIO(block.decode_text()), header.separator):
        yield block.first_line + line_range.start, cells


def _make_cell_count_error(file: TextFile, header: Header, block: TextBlock) -> DlfmError:
    """Create the error for the first record of `block` whose cell count differs from that of `header`."""
    for line_number, cells in _parse_block_slowly(header, block):
        if len(cells) != len(header.names) and "".join(cells).strip(_FILLER_CHARACTERS):
            problem = f"{len(cells)} cells, but the file has {len(header.names)} columns"
            return DlfmError(f"{file.path}, line {line_number}: {problem}: {header.separator.join(cells)[:80]!r}.")
    return DlfmError(f"{file.path} is not valid CSV: a record does not have {len(header.names)} cells.")
