"""The lock that keeps two live runs out of one run directory.

The operating system releases it when its process ends, so nothing that a killed run or another machine left in the
directory can block a run.
"""

__lazy_modules__ = ["filelock"]

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from dlfm_jax.errors import DlfmError
from dlfm_jax.storage.checksums import compute_text_checksum

_LOCK_FILE_NAME = ".dlfm-lock"
_OWNER_FILE_NAME = ".dlfm-owner"
"""Holds the owner's process id, only for the error message of another run."""


@contextmanager
def own_directory(directory: Path) -> Iterator[None]:
    """Create a run directory if it is missing, and hold its lock for the `with` block.

    The lock has two files, and each is skipped if its file system cannot lock it. One is in `directory`, where every
    user and container finds it. The other is on the local disk, for a `directory` on a mount without locks.

    Args:
        directory: The run directory.

    Raises:
        DlfmError: If another process or thread holds the lock, or `directory` is not writable.
    """
    path_checksum = compute_text_checksum(ascii(os.path.normcase(directory.resolve())))
    owner_path = directory / _OWNER_FILE_NAME
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            for path in (Path(tempfile.gettempdir(), f"dlfm-jax-{path_checksum}.lock"), directory / _LOCK_FILE_NAME):
                stack.enter_context(_hold_lock(path))
            stack.callback(_delete_file, owner_path)
            owner_path.write_text(f"Process {os.getpid()}", "ascii")
        except filelock.Timeout:
            owner = ""
            with suppress(OSError):
                owner = owner_path.read_text("ascii", "replace")
            raise DlfmError(
                f"{owner or 'Another process'} is still training in {directory}. Stop it first, or choose another "
                "directory."
            ) from None
        except OSError as error:
            raise DlfmError(f"Cannot write a run to {directory}: {error.strerror}.") from None
        yield


@contextmanager
def _hold_lock(path: Path) -> Iterator[None]:
    """Lock `path` for the `with` block if its file system can. Raise `filelock.Timeout` if it is already locked."""
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise
    except OSError:
        pass
    try:
        yield
    finally:
        _delete_file(path)  # Windows refuses while the file is locked, but there the release deletes it.
        lock.release()


def _delete_file(path: Path) -> None:
    """Delete `path` if that is possible."""
    with suppress(OSError):
        path.unlink()
