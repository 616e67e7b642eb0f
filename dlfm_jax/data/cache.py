"""Caching results that are computed from a log: `Cache` on the disk between runs, and `Memo` within one process.

A cache entry is one file, which counts as complete if its checksums match and it ends in its metadata. Each writer has
a file of its own, so no locks are needed, and no file is renamed while it is open, which Windows refuses. A run that
has opened an entry can continue reading it after another run has evicted it, or has failed to.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from dlfm_jax.data.spool import MAX_MEMORY_BYTES, Spool, compute_murmur3

_ENTRY_SUFFIX = ".dlfm-cache"
_METADATA_COLUMN = "metadata"
"""The only column of an entry's last table, which has one row."""

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
HASHED_SUBPACKAGES = ("config", "data", "kernels")
"""The subpackages whose code determines cached content. The compiled readers use primitives from `kernels`."""


class CacheEntry(NamedTuple):
    """The content of the cache under one key.

    Attributes:
        spool: The tables, or None if they did not fit.
        metadata: Bytes that were stored with the tables.
    """

    spool: Spool | None
    metadata: bytes


class CacheWriter:
    """Appends tables to a spool until the spool exceeds its size limit or a write fails.

    Args:
        spool: An empty spool.
        is_within_limit: Called with the spool after each table. If it returns False, the spool is dropped.

    Attributes:
        spool: All the tables so far, or None if the spool has been dropped.
    """

    def __init__(self, spool: Spool, is_within_limit: Callable[[Spool], bool]) -> None:
        self.spool: Spool | None = spool
        self._is_within_limit = is_within_limit

    def try_append(self, table: pa.Table) -> None:
        """Append a table, or discard the spool if that fails or exceeds the limit.

        Args:
            table: The rows to append.
        """
        if self.spool is None:
            return
        with suppress(OSError):
            self.spool.append(table)
            if self._is_within_limit(self.spool):
                return
        self.discard_spool()

    def discard_spool(self) -> None:
        """Close the spool's file, so that it can be deleted, and set `spool` to None."""
        if self.spool is not None:
            self.spool.close()
            self.spool = None


@dataclass(frozen=True)
class Cache:
    """A directory of entries with least-recently-used eviction. A key of None disables caching for one call.

    Attributes:
        directory: The directory. If None, tables are kept in temporary files only while they are in use.
        max_bytes: The maximum total size of the entries, and the maximum size of each temporary file.
    """

    directory: Path | None
    max_bytes: int

    def create_temporary_writer(self) -> CacheWriter:
        """Return a writer to an unnamed file, which is deleted with its spool."""

        def is_within_limit(spool: Spool) -> bool:
            return spool.file_bytes <= MAX_MEMORY_BYTES or self._allows_size(spool.file_bytes, tempfile.gettempdir())

        return CacheWriter(Spool(), is_within_limit)

    def get_or_compute(self, key: str | None, compute: Callable[[], bytes]) -> bytes:
        """Look up an entry that has only metadata.

        Args:
            key: The entry's key.
            compute: Called on a cache miss. Its result is stored under `key`.

        Returns:
            The cached or computed bytes.
        """
        if key is None:
            return compute()
        if (entry := self.load_entry(key)) is not None:
            return entry.metadata
        metadata = compute()
        return self.store_entry(key, (), 0, lambda: metadata).metadata

    def load_entry(self, key: str | None) -> CacheEntry | None:
        """Open an entry, and mark it as recently used.

        Args:
            key: The entry's key.

        Returns:
            The entry, or None if it is missing or damaged.
        """
        if self.directory is None or key is None:
            return None
        paths = _list_entry_paths(self.directory, key)
        return next((entry for entry in map(_open_entry, paths) if entry is not None), None)

    def store_entry(
        self, key: str | None, tables: Iterable[pa.Table], expected_row_count: int, get_metadata: Callable[[], bytes]
    ) -> CacheEntry:
        """Store tables if they fit, evicting other entries as needed.

        Args:
            key: The entry's key.
            tables: The tables. They are consumed to the end, even if they do not fit.
            expected_row_count: Their total number of rows, or 0 if unknown. It predicts the entry's final size.
            get_metadata: Called once `tables` is exhausted.

        Returns:
            The new entry.
        """
        writer, path = self._create_writer(key, expected_row_count)
        is_committed = False
        try:
            for table in tables:
                writer.try_append(table)
                if path is not None and writer.spool is None:
                    _delete_entry(path)
            metadata = get_metadata()
            if path is not None and key is not None:
                is_committed = _commit_entry(writer, metadata, path, key)
            return CacheEntry(writer.spool, metadata)
        finally:
            if path is not None and not is_committed:
                writer.discard_spool()
                _delete_entry(path)

    def _create_writer(self, key: str | None, expected_row_count: int) -> tuple[CacheWriter, Path | None]:
        """Return a writer for `key` and its file's path, or a temporary writer if the directory is not writable."""
        with suppress(OSError):
            if self.directory is not None and key is not None:
                self.directory.mkdir(0o700, parents=True, exist_ok=True)
                descriptor, file_name = tempfile.mkstemp(_ENTRY_SUFFIX, _compute_entry_prefix(key), self.directory)
                path = self.directory / Path(file_name).name
                spool = Spool(os.fdopen(descriptor, "rb+"), checksum=compute_murmur3)
                return CacheWriter(spool, partial(self._evict_to_fit, path, expected_row_count)), path
        return self.create_temporary_writer(), None

    def _evict_to_fit(self, partial_path: Path, expected_row_count: int, spool: Spool) -> bool:
        """Evict the least recently used entries until `spool`, whose file is `partial_path`, fits.

        Return False and evict nothing if `spool` would exceed the limit once it has `expected_row_count` rows.
        """
        projected_bytes = spool.file_bytes * max(expected_row_count / len(spool), 1)
        if projected_bytes > self.max_bytes or not self._allows_size(spool.file_bytes, partial_path.parent):
            return False
        other_entries = []
        for path in partial_path.parent.glob(f"*{_ENTRY_SUFFIX}"):
            if path != partial_path:
                with suppress(OSError):
                    other_entries.append((path.stat(), path))
        total_bytes = spool.file_bytes
        for file_status, path in sorted(other_entries, key=lambda entry: -entry[0].st_mtime_ns):
            total_bytes += file_status.st_size
            if total_bytes > self.max_bytes:
                _delete_entry(path)
        return True

    def _allows_size(self, written_bytes: int, directory: str | Path) -> bool:
        """Return whether a file in `directory` may keep its `written_bytes`.

        It may not exceed the space that remains free, which leaves half for checkpoints and other programs.
        """
        return written_bytes <= min(self.max_bytes, shutil.disk_usage(directory).free)


NO_CACHE = Cache(None, 0)


def _open_entry(path: Path) -> CacheEntry | None:
    """Open the entry in `path` and mark it as recently used, or return None if it is incomplete or damaged."""
    try:
        spool = Spool.from_file(path.open("rb"), compute_murmur3)
    except OSError:
        return None
    last_table = next(spool.read_tables(max(len(spool) - 1, 0)), None)
    if last_table is None or last_table.column_names != [_METADATA_COLUMN]:
        spool.close()
        return None
    with suppress(OSError):
        os.utime(path)
    spool.truncate_rows(len(spool) - 1)
    return CacheEntry(spool, last_table[_METADATA_COLUMN][0].as_py())


def _commit_entry(writer: CacheWriter, metadata: bytes, path: Path, key: str) -> bool:
    """Append `metadata` to `path`, the file of `writer`, and delete the other files of `key`. Return whether it fit."""
    writer.try_append(pa.table({_METADATA_COLUMN: pa.array([metadata], pa.large_binary())}))
    if writer.spool is None:
        return False
    writer.spool.truncate_rows(len(writer.spool) - 1)
    if path.exists():  # Otherwise another run has completed the same entry first, or has evicted this one.
        for other_path in _list_entry_paths(path.parent, key):
            if other_path != path:
                _delete_entry(other_path)
    return True


def _delete_entry(path: Path) -> None:
    """Delete the entry in `path`, unless it is gone or another run has it open on Windows."""
    with suppress(OSError):
        path.unlink()


def _list_entry_paths(directory: Path, key: str) -> list[Path]:
    """Return the files in `directory` that writers have created for `key`."""
    return sorted(directory.glob(f"{_compute_entry_prefix(key)}*{_ENTRY_SUFFIX}"))


def _compute_entry_prefix(key: str) -> str:
    """Return the start of the file names of the entries for `key` and the current source code."""
    return hashlib.sha256(_hash_source_code(_PACKAGE_DIRECTORY) + key.encode()).hexdigest()[:40] + "-"


@cache
def _hash_source_code(package_directory: Path) -> bytes:
    """Hash `HASHED_SUBPACKAGES` of `package_directory`, so that a release or an edit never reads a stale entry."""
    paths = sorted(path for name in HASHED_SUBPACKAGES for path in (package_directory / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


class Memo:
    """An in-memory cache through which runs on the same data share opened logs and encoded rows."""

    def __init__(self) -> None:
        self._results: dict[tuple[object, ...], tuple[Any, tuple[object, ...]]] = {}

    def get_or_compute[Result](self, compute: Callable[[], Result], description: object, *objects: object) -> Result:
        """Look up a result, computing it on the first call with these inputs.

        Args:
            compute: Computes the result.
            description: The inputs that are compared by `repr`.
            *objects: The inputs that are compared by identity. The memo keeps them alive, so no `id` is reused.

        Returns:
            The result.
        """
        key = (repr(description), *map(id, objects))
        if key not in self._results:
            self._results[key] = (compute(), objects)
        return self._results[key][0]
