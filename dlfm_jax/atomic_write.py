"""Atomic file writes: a failure never leaves a partial file."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV)
"""How a mounted file system reports an operation that it does not implement."""
_WRITE_ERRNOS = (errno.EDQUOT, errno.EFBIG, errno.ENOSPC, errno.EROFS)
"""The errors that reading cannot cause."""


class WriteError(OSError):
    """An `OSError` whose message names the file that could not be written. `errno` and `strerror` are the cause's.

    Args:
        error_number: The value of `errno`.
        cause: The value of `strerror`.
        message: The result of `str`.
    """

    def __init__(self, error_number: int | None, cause: str | None, message: str = "") -> None:
        super().__init__(error_number, cause)
        self.message = message

    def __str__(self) -> str:
        return self.message


@contextmanager
def translate_write_errors(target: Path | str) -> Iterator[None]:
    """Name the target of a write in any `OSError` of the `with` block.

    Args:
        target: The path that the block writes, or a description of it.

    Raises:
        WriteError: Instead of any other `OSError`.
    """
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise _create_write_error(target, error) from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Write a file under a temporary name, and rename it if the `with` block succeeds.

    Args:
        path: The file to create or replace. Missing parent directories are created.

    Yields:
        The path to write to, which the block must close. It is `path` itself if that exists and is not a regular file.

    Raises:
        WriteError: If the file cannot be written. An existing file at `path` is then unchanged.
    """
    if path.exists() and not path.is_file():
        yield path  # A device or a pipe, such as /dev/stdout, must not be replaced.
        return
    resolved_path = path.resolve()
    temporary_path = resolved_path.with_name(f".{secrets.token_hex(4)}.{resolved_path.name}")
    try:
        with translate_write_errors(path):
            resolved_path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.open("xb").close()
        try:
            yield temporary_path
        except OSError as error:  # The block may also read files, or write others.
            is_about_file = error.errno in _WRITE_ERRNOS or error.filename == str(temporary_path)
            if isinstance(error, WriteError) or not is_about_file:
                raise
            raise _create_write_error(path, error) from None
        with translate_write_errors(path):
            sync_file(temporary_path)
            move_file(temporary_path, resolved_path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text_atomically(path: Path, text: str) -> None:
    """Create or replace a text file, with the same bytes on every platform.

    Args:
        path: The file.
        text: Its content, which is encoded as UTF-8.

    Raises:
        WriteError: If the file cannot be written. An existing file at `path` is then unchanged.
    """
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def move_file(source: Path, destination: Path) -> None:
    """Rename a closed file. On a file system without renames it is copied instead, which is not atomic.

    Args:
        source: The file.
        destination: The path to create or replace, in an existing directory.
    """
    try:
        source.replace(destination)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        shutil.copyfile(source, destination)
        source.unlink()


def sync_file(path: Path) -> None:
    """Flush a file to the disk, if its file system can, so that a power failure does not leave it renamed but empty.

    Args:
        path: An existing, writable file.
    """
    with path.open("rb+") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise


def _create_write_error(target: Path | str, error: OSError) -> WriteError:
    """Return the error that reports `error` as a failure to write `target`."""
    cause = error.strerror or str(error)
    return WriteError(error.errno, cause, f"Cannot write {target}: {cause}.")
