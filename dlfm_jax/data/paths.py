"""Finding the files that paths, globs and directories name, with their Hive partitions."""

__lazy_modules__ = ["pyarrow.dataset"]

import glob
import os
import re
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds

from dlfm_jax.data.formats.registry import get_suffix_format
from dlfm_jax.data.formats.text import read_first_bytes
from dlfm_jax.data.pipes import STANDARD_INPUT_PATHS
from dlfm_jax.data.source import PartitionValues
from dlfm_jax.errors import DlfmError

_WILDCARD = re.compile(r"[*?[]")
_TABLE_FORMAT_BY_METADATA = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
"""Table formats whose directories keep the Parquet files of overwritten and deleted rows."""


class InputFile(NamedTuple):
    """A file or a pipe to read.

    Attributes:
        path: Its path.
        partition_values: The constant columns that its `name=value` parent directories define.
    """

    path: Path
    partition_values: PartitionValues


def find_input_files(patterns: Sequence[str], expected_columns: Collection[str] = ()) -> list[InputFile]:
    """Expand `~`, globs and directories. A pattern that names an existing path is not treated as a glob.

    Args:
        patterns: Paths and globs.
        expected_columns: The columns that the log should have. A `name=value` directory that the patterns spell out
            for all their files defines a column only if it is one of these.

    Returns:
        The files, in the order of `patterns`. Those of one pattern are in natural order: day2 precedes day10.

    Raises:
        DlfmError: A pattern matches no data file, or the files belong to a Delta Lake, Hudi or Iceberg table.
    """
    paths = []
    roots = []
    for pattern in map(os.path.expanduser, patterns):
        root, matches = _expand_pattern(pattern)
        paths += matches
        roots.append(root)
    if paths != [Path(os.path.expanduser(patterns[0]))]:
        _check_no_table_format(paths)
    root_parts = zip(*(Path(os.path.abspath(root)).parts for root in roots), strict=False)
    common_parts = list(takewhile(lambda parts: len(set(parts)) == 1, root_parts))
    expected_names = {name.casefold() for name in expected_columns}
    return [InputFile(path, _parse_partitions(path, len(common_parts), expected_names)) for path in paths]


def make_natural_sort_key(name: str) -> tuple[str, str]:
    """Make a key that orders the numbers in names by value, so that day2 precedes day10.

    Args:
        name: A file name or a column name.

    Returns:
        Its key.
    """
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _expand_pattern(pattern: str) -> tuple[Path, list[Path]]:
    """Return the innermost directory that `pattern` spells out, and the data files that `pattern` names."""
    path = Path(pattern)
    if pattern in STANDARD_INPUT_PATHS or (path.exists() and not path.is_dir()):
        return path.parent, [path]
    if path.is_dir():
        root = path
        matches = [path]
    else:
        root = Path(*takewhile(lambda part: not _WILDCARD.search(part), path.parts))
        matches = list(map(Path, glob.glob(pattern, recursive=True)))
        if not matches:
            raise DlfmError(f"No file matches '{pattern}'.")
        if not any(part.startswith("_") for part in path.relative_to(root).parts):
            matches = [match for match in matches if not _is_job_metadata(match, root)]
    files = {file for match in matches for file in (_list_directory(match) if match.is_dir() else [match])}
    # Spark writes an empty text file for an empty partition.
    files = {file for file in files if not _is_empty_text(file)} or files
    if not files:
        raise DlfmError(f"'{pattern}' has no data files. Names that start with _ or . are not read.")
    return root, sorted(files, key=lambda file: make_natural_sort_key(str(file)))


def _list_directory(directory: Path) -> list[Path]:
    """Return the files under `directory`, except those with a name or a parent that starts with `_` or `.`."""
    try:
        # With a schema, Arrow opens no file, so the format does not matter.
        return list(map(Path, ds.dataset(str(directory), pa.schema([])).files))
    except (pa.ArrowException, OSError) as error:
        raise DlfmError(f"{directory} cannot be read: {error}") from None


def _is_job_metadata(path: Path, root: Path) -> bool:
    """Return whether `path`, which a glob matched under `root`, is like `_SUCCESS` or `_temporary/x.csv`."""
    parts = path.relative_to(root).parts
    return any(part.startswith("_") for part in (parts[:-1] if get_suffix_format(path) else parts))


def _is_empty_text(path: Path) -> bool:
    """Return whether `path` is a regular file that has no content and no Parquet suffix."""
    return get_suffix_format(path) != "parquet" and path.is_file() and not read_first_bytes(path, 1)


def _check_no_table_format(paths: Sequence[Path]) -> None:
    """Reject `paths` if one is a Parquet file under a directory with the metadata of a table format."""
    parents = {Path(os.path.abspath(path.parent)) for path in paths if get_suffix_format(path) == "parquet"}
    for directory in sorted({ancestor for parent in parents for ancestor in (parent, *parent.parents)}):
        for metadata_pattern, table_format in _TABLE_FORMAT_BY_METADATA.items():
            if any(directory.glob(metadata_pattern)):
                raise DlfmError(
                    f"{directory} is a table in the {table_format} format, whose files include overwritten and "
                    "deleted rows. Export its current version to plain Parquet, or pass it as an Arrow table in Python."
                )


def _parse_partitions(path: Path, root_length: int, expected_names: Collection[str]) -> PartitionValues:
    """Decode the `name=value` parents of `path`. Its first `root_length` parts count only for `expected_names`."""
    segments = {}
    for index, part in enumerate(Path(os.path.abspath(path)).parent.parts):
        name = unquote(part.partition("=")[0])
        if name and "=" in part and (index >= root_length or name.casefold() in expected_names):
            segments[name] = part
    if not segments:
        return {}
    # The values stay text, so that 007 is read alike whatever the other partitions are.
    partitioning = ds.HivePartitioning(pa.schema(dict.fromkeys(segments, pa.string())))
    try:
        return ds.get_partition_keys(partitioning.parse("/".join([*segments.values(), ""])))
    except pa.ArrowException as error:
        raise DlfmError(f"{path} has a partition directory that cannot be decoded: {error}") from None
