"""The stored form of a run's prediction log: immutable files of consecutive rows, which its checkpoints share.

A checkpoint writes only the rows that are new. No file is changed afterwards, so a rollback leaves earlier checkpoints
valid, and a mounted drive uploads each row once.
"""

from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path

from dlfm_jax.atomic_write import move_file, replace_atomically
from dlfm_jax.data.spool import SavedSegment, Spool
from dlfm_jax.storage.checksums import DamagedFileError, compute_checksum

_DIRECTORY_NAME = "predictions"
_VERSION_1_FILE_NAME = "ledger"


def save_segments(predictions: Spool, row_count: int, workspace: Path, partial_directory: Path) -> list[str]:
    """Write the rows of a prediction log that no segment has yet.

    Args:
        predictions: The log. Its `saved_segments` are updated.
        row_count: The number of leading rows to store.
        workspace: The directory that contains the run's checkpoints.
        partial_directory: The directory for a segment until it is complete.

    Returns:
        The checksums of the segments that hold those rows, in order. Each is also the name of its file.
    """
    segments = [segment for segment in predictions.saved_segments if segment.stop_row <= row_count]
    start_row = segments[-1].stop_row if segments else 0
    if start_row < row_count:
        partial_path = partial_directory / _DIRECTORY_NAME
        with replace_atomically(partial_path) as temporary_path, closing(Spool(temporary_path.open("rb+"))) as spool:
            for table in predictions.read_tables(start_row, row_count):
                spool.append(table)
        checksum = compute_checksum(partial_path)
        (workspace / _DIRECTORY_NAME).mkdir(exist_ok=True)
        move_file(partial_path, workspace / _DIRECTORY_NAME / checksum)
        segments.append(SavedSegment(row_count, checksum))
    predictions.saved_segments = segments
    return [segment.checksum for segment in segments]


def load_segments(checksums: Iterable[str], workspace: Path) -> Spool:
    """Verify segments, and copy them to the local disk.

    Args:
        checksums: The result of `save_segments`.
        workspace: The directory that contains the run's checkpoints.

    Returns:
        The prediction log, as a temporary spool.

    Raises:
        DamagedFileError: If a segment does not match its checksum.
        FileNotFoundError: If a segment is missing.
        ValueError: If a checksum is not hexadecimal.
    """
    predictions = Spool()
    for checksum in checksums:
        path = workspace / _DIRECTORY_NAME / f"{int(checksum, 16):032x}"
        if compute_checksum(path) != checksum:
            raise DamagedFileError(f"{path} is truncated or damaged: its content does not match its checksum")
        _append_file(predictions, path)
        predictions.saved_segments.append(SavedSegment(len(predictions), checksum))
    return predictions


def load_version_1_log(row_count: int, workspace: Path) -> Spool:
    """Copy the single file in which format version 1 stored a prediction log.

    Args:
        row_count: The number of rows that the log had at the checkpoint.
        workspace: The directory that contains the run's checkpoints.

    Returns:
        Those rows, as a temporary spool.

    Raises:
        DamagedFileError: If the file has fewer intact rows.
        FileNotFoundError: If it is missing.
    """
    path = workspace / _VERSION_1_FILE_NAME
    predictions = Spool()
    _append_file(predictions, path)
    predictions.truncate_rows(row_count)
    if len(predictions) < row_count:
        raise DamagedFileError(
            f"{path} is truncated or damaged: it has {len(predictions):,} predictions; expected {row_count:,}"
        )
    return predictions


def delete_other_segments(checksums: Collection[str], workspace: Path) -> None:
    """Delete the segments that no checkpoint refers to.

    Args:
        checksums: The segments to keep.
        workspace: The directory that contains the run's checkpoints.
    """
    for path in (workspace / _DIRECTORY_NAME).glob("*"):
        if path.name not in checksums:
            with suppress(OSError):
                path.unlink()


def _append_file(predictions: Spool, path: Path) -> None:
    """Append the intact tables of the spool file `path` to `predictions`."""
    with closing(Spool.from_file(path.open("rb"))) as spool:
        for table in spool.read_tables():
            predictions.append(table)
