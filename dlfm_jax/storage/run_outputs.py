"""The output files of a finished run: staging them, moving them into the run directory, and verifying them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dlfm_jax.atomic_write import move_file, translate_write_errors, write_text_atomically
from dlfm_jax.config import dump_config
from dlfm_jax.data.write import write_tables
from dlfm_jax.errors import DlfmError
from dlfm_jax.storage.checksums import DamagedFileError, matches_checksum
from dlfm_jax.storage.directories import has_content
from dlfm_jax.storage.model_file import MODEL_FILE_NAME
from dlfm_jax.storage.run import Run
from dlfm_jax.storage.tensor_file import read_checksum, read_tensors

SUMMARY_FILE_NAME = "summary.json"
CONFIG_FILE_NAME = "config.yaml"
HISTORY_FILE_NAME = "history.jsonl"
PROGRESSIVE_FILE_NAME = "progressive.csv"
RUN_FILE_NAMES = (MODEL_FILE_NAME, CONFIG_FILE_NAME, SUMMARY_FILE_NAME, HISTORY_FILE_NAME, PROGRESSIVE_FILE_NAME)
"""The output files of a finished run."""

_BACKUP_SUFFIX = ".replaced"


def stage_outputs(run: Run, staging_directory: Path) -> dict[str, str]:
    """Write the output files other than the model.

    Args:
        run: The finished run.
        staging_directory: The directory to write to, which already has the model file.

    Returns:
        The checksum of each file by name, except `config.yaml`, which users may edit.
    """
    texts = {
        CONFIG_FILE_NAME: dump_config(run.model.config),
        SUMMARY_FILE_NAME: json.dumps(run.summary, indent=2) + "\n",
        HISTORY_FILE_NAME: "".join(json.dumps(record) + "\n" for record in run.history),
    }
    for name, text in texts.items():
        write_text_atomically(staging_directory / name, text)
    names = [MODEL_FILE_NAME, SUMMARY_FILE_NAME, HISTORY_FILE_NAME]
    if run.model.config.train.keep_predictions:
        write_tables(run.predictions.read_tables(), staging_directory / PROGRESSIVE_FILE_NAME)
        names.append(PROGRESSIVE_FILE_NAME)
    return {name: read_checksum(staging_directory / name) for name in names}


def back_up_changed_outputs(staging_directory: Path, directory: Path) -> None:
    """Rename each output file that differs from its staged version, since a user may have edited it.

    Args:
        staging_directory: The directory of `stage_outputs`.
        directory: The run directory.
    """
    for staged_path in staging_directory.iterdir():
        path = directory / staged_path.name
        if has_content(path) and not matches_checksum(path, read_checksum(staged_path)):
            with translate_write_errors(path):
                move_file(path, path.with_name(path.name + _BACKUP_SUFFIX))


def publish_outputs(staging_directory: Path, directory: Path) -> None:
    """Replace the output files of a previous run by the staged ones, with the model last.

    Args:
        staging_directory: The directory of `stage_outputs`.
        directory: The run directory.
    """
    for name in reversed(RUN_FILE_NAMES):
        with translate_write_errors(directory / name):
            if (staging_directory / name).exists():
                move_file(staging_directory / name, directory / name)
            else:
                (directory / name).unlink(missing_ok=True)


def find_lost_outputs(directory: Path, checksums: Mapping[str, str]) -> list[str]:
    """Compare a finished run's files with those that it wrote.

    Args:
        directory: The run directory.
        checksums: The result of `stage_outputs`. It is empty for a run of format version 1.

    Returns:
        The names of the files that are missing or differ.

    Raises:
        DlfmError: If the directory has another, intact model.
    """
    names = [name for name in RUN_FILE_NAMES if name in checksums]
    lost_names = [name for name in names if not matches_checksum(directory / name, checksums[name])]
    if checksums and not has_content(directory / CONFIG_FILE_NAME):
        lost_names.append(CONFIG_FILE_NAME)
    if MODEL_FILE_NAME in lost_names:
        with suppress(DamagedFileError, FileNotFoundError):
            read_tensors(directory / MODEL_FILE_NAME, "model", lambda key: False)
            raise DlfmError(
                f"{directory / MODEL_FILE_NAME} is not the model that this run wrote. Move it away to resume, or pass "
                "--overwrite to start again."
            )
    return lost_names
