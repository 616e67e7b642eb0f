"""The rule for existing output files, which every command and function applies before it starts its work.

A file is replaced only if it is an earlier output of the same kind, or with `overwrite`. An input is never replaced.
The kind is recognised from the file's content, so the rule gives the same result on any machine.
"""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dlfm_jax.errors import DlfmError

_STANDARD_INPUT_PATH = "-"
_STANDARD_INPUT_DESCRIPTOR = 0


class OutputKind(NamedTuple):
    """A kind of output file.

    Attributes:
        description: A noun phrase for error messages, such as `an earlier export`.
        matches_file: Tests whether a regular file is of this kind. It may raise if the file has another format.
    """

    description: str
    matches_file: Callable[[Path], bool]


def check_output(path: Path, kind: OutputKind, *, overwrite: bool, inputs: Iterable[object] = ()) -> None:
    """Check that writing a file loses no data. An empty file, a device and a pipe can always be written.

    Args:
        path: The file to be written.
        kind: The kind of the new file.
        overwrite: Whether a file of another kind may be replaced.
        inputs: As in `check_not_input`.

    Raises:
        DlfmError: If `path` is a directory, is below a regular file, is one of `inputs`, or has content of another
            kind while `overwrite` is false.
    """
    resolved_path = _resolve_path(path)
    if resolved_path.is_dir():
        raise DlfmError(f"{path} is a directory. Name the file to write.")
    if blocking_path := next(filter(Path.is_file, resolved_path.parents), None):
        raise DlfmError(f"Cannot write {path}, because {blocking_path} is not a directory.")
    check_not_input([path], inputs)
    if overwrite or not resolved_path.is_file() or not resolved_path.stat().st_size:
        return
    with suppress(Exception):  # The file is arbitrary, and each parser has its own exceptions for a foreign format.
        if kind.matches_file(resolved_path):
            return
    raise DlfmError(
        f"{path} exists and is not {kind.description}. "
        "Choose another path, or pass --overwrite (overwrite=True in Python) to replace it."
    )


def check_not_input(paths: Iterable[Path], inputs: Iterable[object]) -> None:
    """Check that no output file is also an input. Files are compared by identity, so links and spellings match.

    Args:
        paths: The files to be written.
        inputs: Paths, globs, `-` for standard input, and lists of these. A directory stands for every file below it.
            Other values, such as None or a data frame, are ignored.

    Raises:
        DlfmError: If one of `paths` is one of `inputs`.
    """
    existing_files = {path: _resolve_path(path).stat() for path in paths if _resolve_path(path).is_file()}
    for input_status in _iterate_input_statuses(inputs) if existing_files else ():
        for path, output_status in existing_files.items():
            if os.path.samestat(input_status, output_status):
                raise DlfmError(
                    f"{path} is one of the inputs, which are never replaced, even with --overwrite. "
                    "Choose another output path."
                )


def _resolve_path(path: Path) -> Path:
    """Return the file that writing `path` replaces. `missing/../log.csv` does not exist, but it replaces `log.csv`."""
    return Path(os.path.realpath(path))


def _iterate_input_statuses(inputs: Iterable[object]) -> Iterator[os.stat_result]:
    """Yield the status of every existing file that `inputs` names, without opening any."""
    for item in inputs:
        if isinstance(item, list | tuple):
            yield from _iterate_input_statuses(item)
        elif isinstance(item, str | os.PathLike):
            for file in _expand_input(os.fspath(item)):
                with suppress(OSError):  # The reader reports a missing input.
                    yield os.stat(file)


def _expand_input(pattern: str) -> Iterator[str | int]:
    """Yield the paths or the file descriptor of all files that a reader of `pattern` could open."""
    if pattern == _STANDARD_INPUT_PATH:
        yield _STANDARD_INPUT_DESCRIPTOR
    pattern = os.path.expanduser(pattern)
    for match in [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True):
        yield match
        for directory, _, file_names in os.walk(match):
            yield from (os.path.join(directory, name) for name in file_names)
