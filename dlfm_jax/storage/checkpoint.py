"""Saving and loading checkpoints, which docs/model-file.md describes.

Nothing here relies on the order in which writes reach the storage. `progress.safetensors` records the checksum of
every other file that a checkpoint needs, so a missing, damaged or outdated file is detected when it is loaded.
"""

__lazy_modules__ = ["dlfm_jax.storage.checkpoint_model", "dlfm_jax.storage.progress_schema"]

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dlfm_jax.atomic_write import translate_write_errors
from dlfm_jax.data.fields.serialization import decode_json, encode_json, pack_fields, unpack_fields
from dlfm_jax.data.spool import Spool
from dlfm_jax.storage import keys
from dlfm_jax.storage.checkpoint_model import read_checkpoint_model, write_checkpoint_model
from dlfm_jax.storage.checksums import DamagedFileError
from dlfm_jax.storage.directories import delete_directory, move_directory
from dlfm_jax.storage.prediction_segments import delete_other_segments, load_segments, load_version_1_log, save_segments
from dlfm_jax.storage.progress_schema import validate_progress
from dlfm_jax.storage.run_request import RunRequest
from dlfm_jax.storage.tensor_file import Arrays, Header, read_header, read_tensors, translate_read_errors, write_tensors
from dlfm_jax.storage.trained_model import TrainedModel

_DIRECTORY_PREFIX = "checkpoint-"
_PARTIAL_DIRECTORY_NAME = "partial"
_PROGRESS_FILE_NAME = "progress.safetensors"
_MODEL_FILE_NAME = "{index}.safetensors"


class Checkpoint(NamedTuple):
    """The saved state of a run.

    Attributes:
        models: One or more models that share an encoder, by name.
        arrays: Additional tensors, by stored key. After loading, it has every tensor of `progress.safetensors`.
        progress: The state of the training loop, as JSON values.
        predictions: The prediction log. Its first `progress[keys.PROGRESS_PREDICTION_COUNT]` rows are stored.
    """

    models: dict[str, TrainedModel]
    arrays: Arrays
    progress: dict[str, Any]
    predictions: Spool


def save_checkpoint(checkpoint: Checkpoint, directory: Path, request: RunRequest) -> None:
    """Write a checkpoint, then delete all earlier ones but the latest.

    The files are written to `partial/`, and moved to `checkpoint-N/` once they are complete.

    Args:
        checkpoint: The checkpoint.
        directory: The directory that contains the run's checkpoints.
        request: The inputs of the run, which identify it.

    Raises:
        WriteError: If a file cannot be written. The previous checkpoints are then unchanged.
    """
    previous_paths = _list_checkpoints(directory)
    number = _parse_checkpoint_number(previous_paths[0]) + 1 if previous_paths else 1
    partial_directory = directory / _PARTIAL_DIRECTORY_NAME
    delete_directory(partial_directory)
    try:
        with translate_write_errors(partial_directory):
            model_checksums = [
                write_checkpoint_model(partial_directory / _MODEL_FILE_NAME.format(index=index), model)
                for index, model in enumerate(checkpoint.models.values())
            ]
            row_count = checkpoint.progress[keys.PROGRESS_PREDICTION_COUNT]
            segment_checksums = save_segments(checkpoint.predictions, row_count, directory, partial_directory)
            field_descriptions, encoder_arrays = pack_fields(next(iter(checkpoint.models.values())).fields)
            header = {
                keys.FIELDS: field_descriptions,
                keys.CHECKPOINT_MODEL_NAMES: list(checkpoint.models),
                keys.CHECKPOINT_MODEL_CHECKSUMS: model_checksums,
                keys.CHECKPOINT_SEGMENT_CHECKSUMS: segment_checksums,
                keys.CHECKPOINT_REQUEST: request.to_json(),
            }
            arrays = encoder_arrays | checkpoint.arrays | {keys.CHECKPOINT_PROGRESS: encode_json(checkpoint.progress)}
            write_tensors(partial_directory / _PROGRESS_FILE_NAME, header, arrays)
            move_directory(partial_directory, directory / f"{_DIRECTORY_PREFIX}{number}")
    finally:
        delete_directory(partial_directory)
    for path in previous_paths[1:]:
        delete_directory(path)
    previous_header = read_header(previous_paths[0] / _PROGRESS_FILE_NAME) if previous_paths else None
    previous_checksums = (previous_header or {}).get(keys.CHECKPOINT_SEGMENT_CHECKSUMS, ())
    delete_other_segments({*segment_checksums, *previous_checksums}, directory)


def load_checkpoint(
    directory: Path, request: RunRequest | None = None, report_damage: Callable[[Path, str], None] | None = None
) -> Checkpoint | None:
    """Load and validate the latest intact checkpoint.

    A checkpoint is skipped only if its files are missing, or differ from those that the run wrote. Any other error
    could be temporary or affect every checkpoint, as an unregistered model does, so it is raised.

    Args:
        directory: The directory that contains the run's checkpoints.
        request: The inputs of the run. A checkpoint of another run is skipped.
        report_damage: Called with the path of each skipped checkpoint, and a message that names the file at fault.

    Returns:
        The checkpoint, with its models' arrays on the host, or None if none is intact.

    Raises:
        DlfmError: If the checkpoint's content is invalid, or comes from a newer release.
        OSError: If an existing file cannot be read.
    """
    for path in _list_checkpoints(directory):
        try:
            return _read_checkpoint(path, request)
        except (DamagedFileError, FileNotFoundError) as error:
            if report_damage:
                report_damage(path, f"{error.filename} is missing" if isinstance(error, OSError) else str(error))
    return None


def read_checkpoint_requests(directory: Path) -> Iterator[RunRequest]:
    """Read the copies of `request.json` in a run's checkpoints.

    Args:
        directory: The directory that contains the run's checkpoints.

    Yields:
        The request of each checkpoint whose copy is intact, latest first.
    """
    for path in _list_checkpoints(directory):
        with suppress(DamagedFileError, FileNotFoundError), translate_read_errors(path, "checkpoint"):
            header, _ = read_tensors(path / _PROGRESS_FILE_NAME, "checkpoint", lambda key: False)
            if header[keys.FORMAT_VERSION] > 1:
                yield RunRequest.from_json(header[keys.CHECKPOINT_REQUEST])


def has_checkpoint(directory: Path) -> bool:
    """Test for a checkpoint, without verifying it.

    Args:
        directory: The directory that contains the run's checkpoints. It need not exist.

    Returns:
        Whether it contains one.
    """
    return any((path / _PROGRESS_FILE_NAME).exists() for path in _list_checkpoints(directory))


def _read_checkpoint(path: Path, request: RunRequest | None) -> Checkpoint:
    """Verify and load the checkpoint in the directory `path`, which the run of `request` must have written."""
    progress_path = path / _PROGRESS_FILE_NAME
    with translate_read_errors(progress_path, "checkpoint"):
        header, arrays = read_tensors(progress_path, "checkpoint")
        if request is not None and not _belongs_to_run(header, request):
            raise DamagedFileError(f"{progress_path} belongs to another run")
        fields = unpack_fields(header[keys.FIELDS], arrays)
        progress = decode_json(arrays[keys.CHECKPOINT_PROGRESS])
        names = header[keys.CHECKPOINT_MODEL_NAMES]
        if header[keys.FORMAT_VERSION] == 1:
            checksums = [None] * len(names)
            predictions = load_version_1_log(progress[keys.PROGRESS_PREDICTION_COUNT], path.parent)
        else:
            checksums = header[keys.CHECKPOINT_MODEL_CHECKSUMS]
            predictions = load_segments(header[keys.CHECKPOINT_SEGMENT_CHECKSUMS], path.parent)
        models = {
            name: read_checkpoint_model(path / _MODEL_FILE_NAME.format(index=index), fields, checksum)
            for index, (name, checksum) in enumerate(zip(names, checksums, strict=True))
        }
        validate_progress(arrays[keys.CHECKPOINT_PROGRESS].tobytes(), models, arrays)
        return Checkpoint(models, arrays, progress, predictions)


def _belongs_to_run(header: Header, request: RunRequest) -> bool:
    """Return whether the run of `request` can have written the `progress.safetensors` that has `header`."""
    if header[keys.FORMAT_VERSION] == 1:
        return request.initial_version == 1
    return RunRequest.from_json(header[keys.CHECKPOINT_REQUEST]) == request


def _list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint directories in `directory`, latest first. A copy such as `checkpoint-3 (1)` is not one."""
    paths = directory.glob(f"{_DIRECTORY_PREFIX}*")
    numbered_paths = [path for path in paths if path.name.removeprefix(_DIRECTORY_PREFIX).isdecimal()]
    return sorted(numbered_paths, key=_parse_checkpoint_number, reverse=True)


def _parse_checkpoint_number(path: Path) -> int:
    """Return N for a `path` that ends in `checkpoint-N`."""
    return int(path.name.removeprefix(_DIRECTORY_PREFIX))
