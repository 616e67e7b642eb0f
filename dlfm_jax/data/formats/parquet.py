"""Parquet files."""

__lazy_modules__ = ["pyarrow.parquet"]

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dlfm_jax.data.formats.frames import CHUNK_ROWS, normalize_table
from dlfm_jax.data.formats.text import is_compressed, open_decompressed
from dlfm_jax.data.source import NumberedTable, Source
from dlfm_jax.errors import DlfmError


def open_parquet(path: Path) -> Source:
    """Open a Parquet file.

    Args:
        path: The file, which may be compressed as a whole.

    Returns:
        Its source.

    Raises:
        DlfmError: The file is unreadable or is not Parquet.
    """

    def read_tables() -> Iterator[NumberedTable]:
        with _open_parquet_file(path) as file:
            first_row = 1
            for batch in file.iter_batches(CHUNK_ROWS):
                yield first_row, normalize_table(pa.Table.from_batches([batch]))
                first_row += len(batch)

    with _open_parquet_file(path) as file:
        column_names = normalize_table(pa.Table.from_batches([], file.schema_arrow)).column_names
    return Source(str(path), "parquet", column_names, read_tables, path=path, partition_values={})


@contextmanager
def _open_parquet_file(path: Path) -> Iterator["pq.ParquetFile"]:
    """Open `path` with Arrow. Parquet needs random access, so a compressed file is first copied to a temporary one."""
    try:
        with tempfile.SpooledTemporaryFile(1 << 24) as decompressed_file:
            needs_copy = is_compressed(path)
            if needs_copy:
                shutil.copyfileobj(open_decompressed(path), decompressed_file)
            content = decompressed_file if needs_copy else str(path)
            with pq.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False) as parquet_file:
                yield parquet_file
    except (pa.ArrowException, OSError) as error:
        raise DlfmError(f"{path} cannot be read as parquet: {error}") from None
