"""Operations on directories, done one file at a time, in ways that Windows and mounted cloud drives support."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from dlfm_jax.atomic_write import move_file


def has_content(path: Path) -> bool:
    """Test for a file that has been uploaded. A drive may list a file before it has its content.

    Args:
        path: Any path.

    Returns:
        Whether it is a file that is not empty.
    """
    return path.is_file() and path.stat().st_size > 0


def move_directory(source: Path, destination: Path) -> None:
    """Move every file of a directory in order of its path, and delete the directory.

    Args:
        source: The directory. If it does not exist, nothing is moved.
        destination: The directory to move the files into. It is created as needed.
    """
    for path in sorted(source.rglob("*")):
        if path.is_file():
            target_path = destination / path.relative_to(source)
            target_path.parent.mkdir(parents=True, exist_ok=True)
            move_file(path, target_path)
    shutil.rmtree(source, ignore_errors=True)


def delete_directory(directory: Path) -> None:
    """Delete a directory as far as possible, and release its space.

    Google Drive moves a deleted file to its trash, where it still counts against the quota, so each file is emptied
    first. The content behind a link is left unchanged.

    Args:
        directory: The directory. It need not exist.
    """
    if directory.is_symlink():
        directory.unlink()
        return
    for parent, _, file_names in directory.walk():
        for path in map(parent.joinpath, file_names):
            with suppress(OSError):
                file_status = path.lstat()
                if stat.S_ISREG(file_status.st_mode) and file_status.st_nlink == 1:
                    os.truncate(path, 0)
    shutil.rmtree(directory, ignore_errors=True)
