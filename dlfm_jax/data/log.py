"""`Log`: a click log of any length, which is read in chunks, in as many passes as needed.

The path of a CSV file's records:

1. `paths` expands globs and directories, and `pipes` copies a pipe to a file.
2. `formats.registry` detects each file's format and calls its reader, here `formats.csv.open_csv`.
3. The reader returns a `Source`, whose `read_tables` parses blocks of text into Arrow tables.
4. `Log.read_chunks` wraps each table in a `Chunk`, from which `records` removes the records that are not data.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby, product
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from dlfm_jax.config import MAX_FIELDS, Format
from dlfm_jax.data.cache import NO_CACHE, Cache, Memo
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.digest import compute_source_digest
from dlfm_jax.data.formats.frames import open_frame
from dlfm_jax.data.formats.registry import apply_preset, open_file
from dlfm_jax.data.formats.sparse import is_sparse, open_sparse
from dlfm_jax.data.paths import InputFile, find_input_files, make_natural_sort_key
from dlfm_jax.data.pipes import PipeCopy, is_pipe
from dlfm_jax.data.records import SkippedRecords, select_records
from dlfm_jax.data.source import Source, SourceOptions
from dlfm_jax.data.spool import Spool
from dlfm_jax.errors import DlfmError

type Data = Any
"""A path, a glob or a list of those; a pandas, polars, Arrow, NumPy or SciPy table, a dict of columns; or (X, y)."""

_DEFAULT_OPTIONS = SourceOptions()
_ORIGIN_KEY = b"origin"
"""The schema metadata key under which a cached table has its source's index and its start."""


class _LogSummary(NamedTuple):
    """What only a complete pass over a log determines.

    Attributes:
        row_count: The number of selected records.
        column_names: The sorted names of their columns.
        empty_count: The number of empty records that were left out.
        totals_rows: The index of the source and the location of each row of totals that was left out.
    """

    row_count: int
    column_names: list[str]
    empty_count: int
    totals_rows: list[tuple[int, str]]


class Log:
    """The concatenated records of several sources.

    The first complete pass keeps parsed text in a temporary file for later passes, if it fits the cache's size limit.
    `len(log)` is the number of records that `options.records` selects, and needs a pass unless the cache has it.

    Attributes:
        sources: The files or the data frame, in order.
        options: The options with which they were opened.
        cache: The cache for results that are computed from this log.
        known_row_count: The number of records, or 0 until a pass has ended.
        report_warning: If it is set, it receives each of `warnings` at the end of the first complete pass.
    """

    def __init__(self, sources: Sequence[Source], options: SourceOptions, cache: Cache) -> None:
        self.sources = sources
        self.options = options
        self.cache = cache
        self.known_row_count = 0
        self.report_warning: Callable[[str], None] | None = None
        self._pass_summary: _LogSummary | None = None
        self._file_signatures = list(map(_get_file_signature, sources))
        self._parsed_tables: Spool | None = None
        self._should_keep_tables = any(source.is_text for source in sources)

    def __len__(self) -> int:
        return self._summary.row_count

    def __str__(self) -> str:
        return ", ".join(source.name for source in self.sources)

    @property
    def format(self) -> Format | None:
        """The format of the first source."""
        return self.sources[0].format

    @property
    def has_tokens(self) -> bool:
        """Whether any source has a token format, so that only a complete pass finds all the fields."""
        return any(source.has_tokens for source in self.sources)

    @cached_property
    def column_names(self) -> list[str]:
        """The union of the sources' columns, each in the letter case of the first source that has it."""
        if self.has_tokens:
            return sorted({*self._summary.column_names, *self.options.known_fields}, key=make_natural_sort_key)
        names = list(self.sources[0].columns)
        for source in self.sources[1:]:
            names += [name for name in source.columns if not source.match_columns(name, names)]
        return names

    @property
    def skipped_counts(self) -> dict[str, int]:
        """The number of records that are left out for each reason. Like `len`, it may need a pass."""
        return {"empty": self._summary.empty_count, "totals": len(self._summary.totals_rows)}

    @property
    def warnings(self) -> list[str]:
        """A message for each row of totals that is left out. Like `len`, it may need a pass."""
        return [
            f"{self.sources[source_index].name}, {location} is a row of totals, so it is left out."
            for source_index, location in self._summary.totals_rows
        ]

    @cached_property
    def digest(self) -> str:
        """A hash of the content, independent of the files' names and compression. `request.json` stores it."""
        source_digests = "".join(map(compute_source_digest, self.sources))
        return hashlib.sha256(source_digests.encode()).hexdigest()

    def make_cache_key(self, *parts: object) -> str | None:
        """Make the cache key of a result that is computed from this log.

        Args:
            *parts: Everything else that the result depends on. Each must be serialisable as JSON.

        Returns:
            The key, or None if the cache has no directory.
        """
        if self.cache.directory is None:
            return None
        schemas = [(source.format, source.columns) for source in self.sources]
        options = self.options
        layout = [options.columns or options.default_columns, options.separator, options.default_separator]
        return json.dumps(
            [self.digest, schemas, options.encoding, options.index_fields, options.records, layout, *parts]
        )

    def get_name_if_present(self, name: str | None) -> str | None:
        """Look for an optional column.

        Args:
            name: The column's name, or None.

        Returns:
            `name` unchanged if any source has that column, and otherwise None.
        """
        if name is None or any(source.match_columns(name, source.columns) for source in self.sources):
            return name
        if self.has_tokens and (name in self.options.known_fields or name in self.column_names):
            return name
        return None

    def resolve_column_name(self, name: str) -> str:
        """Find the exact name of a column.

        Args:
            name: The column's name. Unless the log has a token format, it may be in any letter case.

        Returns:
            The name as `column_names` has it.

        Raises:
            DlfmError: The column is missing or ambiguous.
        """
        first_source = self.sources[0]
        if self.has_tokens:
            return self.get_name_if_present(name) or first_source.find_column(name, self.column_names)
        matching_sources = (source for source in self.sources if source.match_columns(name, source.columns))
        source = next(matching_sources, first_source)
        return source.find_column(name, source.columns)

    def require_columns(self, names: Iterable[str]) -> None:
        """Check for columns before the records are used.

        Args:
            names: The columns. Every source with a header must have each. In a token format, one record suffices.

        Raises:
            DlfmError: A column is missing or ambiguous.
        """
        for name, source in product(names, self.sources):
            if source.has_tokens:
                self.resolve_column_name(name)
            else:
                source.find_column(name, source.columns)

    def read_chunks(self) -> Iterator[Chunk]:
        """Make one pass over the log.

        Yields:
            Non-empty chunks, which have every selected record in order.

        Raises:
            DlfmError: A file is malformed or unreadable, or has changed since it was opened.
        """
        row_count = 0
        names: set[str] = set()
        empty_count = 0
        totals_rows = []
        for source_index, items in groupby(self._read_all_records(), itemgetter(0)):
            source = self.sources[source_index]
            skipped = SkippedRecords()
            for chunk in select_records(map(itemgetter(1), items), self.options.records, skipped):
                row_count += len(chunk)
                names.update(chunk.table.column_names)
                if source.has_tokens and len(names - set(source.columns)) > MAX_FIELDS:
                    raise DlfmError(f"{source.name} has more than {MAX_FIELDS} fields, the limit.")
                yield chunk
            empty_count += skipped.empty_count
            totals_rows += [(source_index, location) for location in skipped.totals_locations]
        is_first_pass = self._pass_summary is None
        self._pass_summary = _LogSummary(row_count, sorted(names), empty_count, totals_rows)
        self.known_row_count = row_count
        if is_first_pass and totals_rows and self.report_warning is not None:
            for warning in self.warnings:
                self.report_warning(warning)

    def release_memory(self) -> None:
        """Discard the parsed text, stop keeping it, and return the unused memory of Arrow's pool to the system."""
        self._parsed_tables = None
        self._should_keep_tables = False
        pa.default_memory_pool().release_unused()

    def _read_all_records(self) -> Iterator[tuple[int, Chunk]]:
        """Yield each source's index with each of its non-empty chunks, from the parsed text if that was kept."""
        if self._parsed_tables is not None:
            for table in self._parsed_tables.read_tables():
                source_index, start = json.loads(table.schema.metadata[_ORIGIN_KEY])
                yield source_index, Chunk(self.sources[source_index], start, table)
            return
        writer = self.cache.create_temporary_writer() if self._should_keep_tables else None
        for source_index, source in enumerate(self.sources):
            for start, table in source.read_tables():
                if _get_file_signature(source) != self._file_signatures[source_index]:
                    raise DlfmError(f"{source.name} changed while it was being read. Run again on a finished file.")
                if not len(table):
                    continue
                if writer is not None:
                    writer.try_append(table.replace_schema_metadata({_ORIGIN_KEY: json.dumps([source_index, start])}))
                yield source_index, Chunk(source, start, table)
        self._parsed_tables = None if writer is None else writer.spool
        self._should_keep_tables = self._parsed_tables is not None

    @cached_property
    def _summary(self) -> _LogSummary:
        """The result of a complete pass, from the cache if possible."""
        return _LogSummary(
            *json.loads(self.cache.get_or_compute(self.make_cache_key("summary"), self._compute_summary))
        )

    def _compute_summary(self) -> bytes:
        """Make a pass unless one has ended, and return its `_LogSummary` as JSON."""
        if self._pass_summary is None:
            for _ in self.read_chunks():
                pass
        return json.dumps(self._pass_summary).encode()


def open_log(
    data: Data,
    options: SourceOptions = _DEFAULT_OPTIONS,
    cache: Cache = NO_CACHE,
    label: str = "label",
    memo: Memo | None = None,
) -> Log:
    """Find a log's files and read their headers. The records are read only when they are needed, except from a pipe.

    Args:
        data: Paths and globs, or a table in memory.
        options: The format, the encoding and the other reader options.
        cache: The cache for results that are computed from the log. A table in memory uses only its size limit.
        label: The name that the label column gets if `data` is a pair (X, y).
        memo: Keeps the content of a pipe for later calls.

    Returns:
        The log.

    Raises:
        DlfmError: A path matches no file, a file has no readable header, or `data` is neither paths nor a table.
    """
    if patterns := get_path_patterns(data):
        files = find_input_files(patterns, options.expected_columns)
        return Log([_open_input_file(file, options, memo or Memo()) for file in files], options, cache)
    if is_sparse(data):
        source = open_sparse(data, label, options.index_fields)
    else:
        source = apply_preset(open_frame(data, label), options)
    return Log([source], options, replace(cache, directory=None))


def get_path_patterns(data: Data) -> list[str] | None:
    """Distinguish paths from a table in memory.

    Args:
        data: Paths and globs, or a table.

    Returns:
        The paths and globs as strings, or None for a table.

    Raises:
        DlfmError: `data` is an empty list.
    """
    items = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in items):
        return None
    if not items:
        raise DlfmError("The list of data files is empty.")
    return list(map(os.fspath, items))


def expand_path_patterns(patterns: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """List the files that `open_log` would read, without opening a pipe.

    Args:
        patterns: Paths, globs and directories.

    Returns:
        The existing files, in the order in which they are read.

    Raises:
        DlfmError: A pattern matches no data file.
    """
    files = find_input_files([os.fspath(pattern) for pattern in patterns]) if patterns else []
    return [file.path for file in files if file.path.exists()]


def _open_input_file(file: InputFile, options: SourceOptions, memo: Memo) -> Source:
    """Open `file` with `options`. If it is a pipe, `memo` keeps its copy."""
    open_path = partial(open_file, options=options, partition_values=file.partition_values)
    if is_pipe(file.path):
        return memo.get_or_compute(partial(PipeCopy, file.path), ("pipe", file.path)).open_source(open_path)
    if not file.path.is_file():
        raise DlfmError(f"{file.path} is not a regular file, a directory or a pipe.")
    return open_path(file.path)


def _get_file_signature(source: Source) -> tuple[int, int] | None:
    """Return the size and the modification time of the file of `source`, or None for a data frame."""
    if source.path is None:
        return None
    status = source.path.stat()
    return status.st_size, status.st_mtime_ns
