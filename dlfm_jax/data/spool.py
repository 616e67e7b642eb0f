"""`Spool`, a sequence of Arrow tables in a file, and an external sort of its rows."""

import os
import struct
import tempfile
import threading
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import pairwise
from typing import IO, NamedTuple, Self

import mmh3
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.atomic_write import translate_write_errors

MAX_MEMORY_BYTES = 1 << 22
"""A temporary spool moves from memory to the disk when it exceeds this size."""
MAX_SORT_BYTES = 1 << 24
"""A spool of up to this size is sorted in memory."""
_MAX_PARTITIONS = 64

_HEADER = struct.Struct("<QQQI")
"""Precedes each table: its serialised bytes, rows and bytes in memory, and a checksum of those sizes and its data."""

type Checksum = Callable[[bytes, bytes | pa.Buffer], int]
"""Returns 32 bits for a table's sizes, as text, and its serialised data."""


def compute_crc32(sizes: bytes, data: bytes | pa.Buffer) -> int:
    """Compute the checksum that the file format of a checkpoint's prediction log requires.

    Args:
        sizes: The table's sizes, as text.
        data: The serialised table.

    Returns:
        The CRC-32 of both.
    """
    return zlib.crc32(data, zlib.crc32(sizes))


def compute_murmur3(sizes: bytes, data: bytes | pa.Buffer) -> int:
    """Compute a checksum about four times as fast as `compute_crc32`.

    Args:
        sizes: The table's sizes, as text.
        data: The serialised table.

    Returns:
        32 bits of the MurmurHash3 of both.
    """
    hasher = mmh3.mmh3_x64_128(sizes)
    hasher.update(memoryview(data))
    return hasher.uintdigest() & 0xFFFFFFFF


class _Boundary(NamedTuple):
    """The cumulative sizes of all the tables before a position in the file."""

    file_bytes: int = 0
    row_count: int = 0
    memory_bytes: int = 0


class SavedSegment(NamedTuple):
    """Consecutive rows of a spool that have been copied to a permanent file.

    Attributes:
        stop_row: The index after the last row. The first row is the previous segment's `stop_row`, or 0.
        checksum: The checksum of the file.
    """

    stop_row: int
    checksum: str


class Spool:
    """An append-only sequence of tables, which any number of threads can read from any row on.

    `len` is the number of rows. The file is closed by `close()`, or when the spool is garbage-collected.

    Args:
        file: A seekable binary file. The default is a temporary file, which is never reopened and has no checksums.
        max_memory_bytes: The size up to which the temporary file stays in memory.
        checksum: Computes the checksum of each table in `file`.

    Attributes:
        saved_segments: The leading rows that the owner has saved. `truncate_rows` drops the segments that it affects.
    """

    def __init__(
        self,
        file: IO[bytes] | None = None,
        max_memory_bytes: int = MAX_MEMORY_BYTES,
        checksum: Checksum = compute_crc32,
    ) -> None:
        self._checksum = None if file is None else checksum
        self._file = file or tempfile.SpooledTemporaryFile(max_memory_bytes)  # noqa: SIM115
        self.saved_segments: list[SavedSegment] = []
        self._boundaries = [_Boundary()]
        self._read_lock = threading.Lock()
        self.close = weakref.finalize(self, _close_file, self._file)

    @classmethod
    def from_tables(cls, tables: Iterable[pa.Table]) -> Self:
        """Create a temporary spool.

        Args:
            tables: Its content.

        Returns:
            The spool.
        """
        spool = cls()
        for table in tables:
            spool.append(table)
        return spool

    @classmethod
    def from_file(cls, file: IO[bytes], checksum: Checksum = compute_crc32) -> Self:
        """Reopen a spool.

        Args:
            file: The spool's file, positioned at its start. The spool takes ownership of it.
            checksum: The checksum with which the file was written.

        Returns:
            A spool of the tables that precede the first truncated or damaged one.
        """
        spool = cls(file, checksum=checksum)
        file_size = os.fstat(file.fileno()).st_size
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            *sizes, expected_checksum = _HEADER.unpack(header)
            data_size = sizes[0]
            if data_size > file_size or spool._compute_checksum(sizes, file.read(data_size)) != expected_checksum:
                break
            spool._add_boundary(*sizes)
        return spool

    def __len__(self) -> int:
        return self._boundaries[-1].row_count

    @property
    def file_bytes(self) -> int:
        """The size of the tables in the file."""
        return self._boundaries[-1].file_bytes

    @property
    def memory_bytes(self) -> int:
        """The size that the tables would have in memory."""
        return self._boundaries[-1].memory_bytes

    def append(self, table: pa.Table) -> None:
        """Write a table after the last one.

        Args:
            table: The rows to append.

        Raises:
            OSError: If the file cannot be written.
        """
        data = _serialize_table(table)
        sizes = [len(data), len(table), table.nbytes]
        is_temporary = self._checksum is None
        with translate_write_errors(_describe_temporary_file()) if is_temporary else nullcontext():
            self._file.seek(self.file_bytes)
            self._file.write(_HEADER.pack(*sizes, self._compute_checksum(sizes, data)))
            self._file.write(data)
            self._file.flush()
        self._add_boundary(*sizes)

    def read_tables(self, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        """Read a range of rows.

        Args:
            start: The index of the first row.
            stop: The index after the last row. The default is the end of the spool.

        Yields:
            The part of each appended table that is within the range.
        """
        stop = len(self) if stop is None else min(stop, len(self))
        while start < stop:
            end_index = self._find_boundary_after(start)
            table_start, table_end = self._boundaries[end_index - 1 : end_index + 1]
            data_offset = table_start.file_bytes + _HEADER.size
            with self._read_lock:
                self._file.seek(data_offset)
                data = self._file.read(table_end.file_bytes - data_offset)
            table = pa.ipc.open_stream(data).read_all()
            yield table.slice(start - table_start.row_count, stop - start)
            start = table_end.row_count

    def read_all(self) -> pa.Table:
        """Return all rows as one contiguous table. The spool must not be empty."""
        return pa.concat_tables(self.read_tables()).combine_chunks()

    def truncate_rows(self, row_count: int) -> None:
        """Drop the last tables. Their bytes stay in the file until they are overwritten.

        Args:
            row_count: Every table that ends after this many rows is dropped.
        """
        del self._boundaries[self._find_boundary_after(row_count) :]
        while self.saved_segments and self.saved_segments[-1].stop_row > len(self):
            self.saved_segments.pop()

    def _find_boundary_after(self, row_count: int) -> int:
        """Return the index of the first boundary that more than `row_count` rows precede."""
        return bisect_right(self._boundaries, row_count, key=lambda boundary: boundary.row_count)

    def _compute_checksum(self, sizes: list[int], data: bytes | pa.Buffer) -> int:
        """Return the checksum of `sizes` and `data`. The text `[a, b, c]` of `sizes` is part of the file format."""
        return 0 if self._checksum is None else self._checksum(repr(sizes).encode(), data)

    def _add_boundary(self, data_size: int, row_count: int, memory_bytes: int) -> None:
        """Record the end of a table of `data_size` serialised bytes, `row_count` rows and `memory_bytes` in memory."""
        last = self._boundaries[-1]
        file_bytes = last.file_bytes + _HEADER.size + data_size
        self._boundaries.append(_Boundary(file_bytes, last.row_count + row_count, last.memory_bytes + memory_bytes))


def _serialize_table(table: pa.Table) -> pa.Buffer:
    """Return `table` as an IPC stream. It is measured first, because a growing buffer is copied several times."""

    def write_stream(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)

    byte_counter = pa.MockOutputStream()
    write_stream(byte_counter)
    data = pa.allocate_buffer(byte_counter.size())
    write_stream(pa.FixedSizeBufferWriter(data))
    return data


def _describe_temporary_file() -> str:
    """Return how an error message refers to a temporary spool."""
    return f"a temporary file in {tempfile.tempdir or 'the temporary directory'}, which TMPDIR selects"


def _close_file(file: IO[bytes]) -> None:
    """Close `file`. On a full disk the flush fails, but the buffered bytes are no longer needed."""
    with suppress(OSError):
        file.close()


def rechunk_tables(tables: Iterable[pa.Table], row_count: int) -> Iterator[pa.Table]:
    """Regroup rows into tables of one length, so that sums over them do not depend on how a file was chunked.

    Args:
        tables: Tables with one schema.
        row_count: The length of each output table but the last, which may be shorter.

    Yields:
        Contiguous tables with the same rows in the same order.
    """
    pending_tables: list[pa.Table] = []
    pending_count = 0
    for table in tables:
        pending_tables.append(table)
        pending_count += len(table)
        if pending_count >= row_count:
            joined_table = pa.concat_tables(pending_tables)
            pending_count %= row_count
            remainder_start = len(joined_table) - pending_count
            for start in range(0, remainder_start, row_count):
                yield joined_table.slice(start, row_count).combine_chunks()
            pending_tables = [joined_table.slice(remainder_start)] if pending_count else []
    if pending_count:
        yield pa.concat_tables(pending_tables).combine_chunks()


def fits_in_memory(spool: Spool) -> bool:
    """Test whether a spool needs no external sort.

    Args:
        spool: The spool.

    Returns:
        Whether it is small enough to be sorted in memory.
    """
    return spool.memory_bytes <= MAX_SORT_BYTES or len(spool) == 1


def partition_spool(spool: Spool, column: str) -> Iterator[Spool] | None:
    """Partition rows by dividing the range of a key into equal intervals.

    Args:
        spool: A non-empty spool.
        column: The name of the key, a column of non-negative 64-bit integers or floats.

    Returns:
        The non-empty partitions in ascending order of the key, or None if all keys are equal.
    """
    key_arrays = (_get_sort_keys(table, column) for table in spool.read_tables())
    key_ranges = [(int(keys.min()), int(keys.max())) for keys in key_arrays]
    min_key = min(low for low, _ in key_ranges)
    max_key = max(high for _, high in key_ranges)
    if min_key == max_key:
        return None
    partition_count = min(_MAX_PARTITIONS, 2 + 4 * spool.memory_bytes // MAX_SORT_BYTES)
    interval_width = (max_key - min_key) // partition_count + 1
    partitions = [Spool(max_memory_bytes=1 << 16) for _ in range(partition_count)]
    rows_per_table = max(len(spool) * MAX_SORT_BYTES // spool.memory_bytes, 1)
    for table in rechunk_tables(spool.read_tables(), rows_per_table):
        partition_indices = ((_get_sort_keys(table, column) - min_key) // interval_width).astype(np.uint8)
        table = table.take(np.argsort(partition_indices, kind="stable"))
        offsets = np.r_[0, np.bincount(partition_indices).cumsum()]
        for partition, (start, stop) in zip(partitions, pairwise(offsets), strict=False):
            if stop > start:
                partition.append(table.slice(start, stop - start))
    partitions = [partition for partition in partitions if len(partition)]
    # Popping drops the reference, so that each file is deleted as soon as the caller has finished with it.
    return (partitions.pop(0) for _ in range(len(partitions)))


def sort_spool(spool: Spool, column: str) -> Iterator[pa.Table]:
    """Sort rows in bounded memory, by partitioning recursively until each partition fits.

    Args:
        spool: A non-empty spool.
        column: The name of the key, a column of distinct non-negative 64-bit numbers.

    Yields:
        The rows in ascending order of `column`, without that column.
    """
    if fits_in_memory(spool):
        yield spool.read_all().sort_by(column).drop_columns(column)
        return
    partitions = partition_spool(spool, column) or ()
    del spool  # Its file is deleted now, unless the caller holds a reference.
    for partition in partitions:
        yield from sort_spool(partition, column)


def _get_sort_keys(table: pa.Table, column: str) -> NDArray[np.int64]:
    """Return the bits of `table[column]`, of shape (rows,). Non-negative floats sort in the order of their bits."""
    return table[column].to_numpy().view(np.int64)
