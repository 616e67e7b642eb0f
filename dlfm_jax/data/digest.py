"""Hashing the content of a source, for the row cache and for the check that a resumed run has the same data."""

import json
from collections.abc import Iterator
from pathlib import Path

import mmh3
import pyarrow as pa
import pyarrow.compute as pc

from dlfm_jax.data.cells import TEXT, Column
from dlfm_jax.data.formats.text import open_decompressed
from dlfm_jax.data.source import Source
from dlfm_jax.errors import DlfmError

_DIGEST_BLOCK_SIZE = 1 << 22
"""Each read releases the GIL, and a busy thread may then keep it for milliseconds. So reads are few and large."""


def compute_source_digest(source: Source) -> str:
    """Hash the partition values and the content of a source.

    Args:
        source: A file or a table in memory.

    Returns:
        The hash in hexadecimal.

    Raises:
        DlfmError: The file is unreadable.
    """
    hasher = mmh3.mmh3_x64_128(json.dumps(source.partition_values, sort_keys=True).encode())
    for content in _serialize_frame(source) if source.path is None else _read_file_bytes(source.path):
        hasher.update(content)
    return hasher.digest().hex()


def _read_file_bytes(path: Path) -> Iterator[memoryview]:
    """Yield the decompressed content of `path`, as views of one reused buffer."""
    try:
        with open_decompressed(path) as file:
            buffer = memoryview(pa.allocate_buffer(_DIGEST_BLOCK_SIZE))
            while size := file.readinto(buffer):
                yield buffer[:size]
    except OSError as error:
        raise DlfmError(f"{path} cannot be read: {error}") from None


def _serialize_frame(source: Source) -> Iterator[bytes]:
    """Yield the names and the text of the columns of `source`, which do not depend on its memory layout."""
    for _, table in source.read_tables():
        for name, column in zip(table.column_names, table.columns, strict=True):
            yield name.encode()
            if source.has_tokens and name not in source.columns:
                lists = column.combine_chunks()
                yield from (array.to_numpy().tobytes() for array in (lists.offsets, *lists.flatten().flatten()))
                continue
            try:
                codes, cells = Column.from_array(column.combine_chunks())
            except pa.ArrowException:
                continue  # No model can read this column, so its content cannot affect a result.
            yield codes.tobytes()
            joined = pc.binary_join(pa.LargeListArray.from_arrays([0, len(cells)], cells), pa.scalar("\n", TEXT))
            yield joined[0].as_py().encode()
