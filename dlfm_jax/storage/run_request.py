"""`request.json`: the inputs of a run, which suffice to restart it."""

import glob
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from dlfm_jax.atomic_write import write_text_atomically
from dlfm_jax.config import INPUT_PATH_KEYS, MACHINE_LOCAL_KEYS, Config, flatten_config, load_config
from dlfm_jax.errors import DlfmError
from dlfm_jax.storage import keys
from dlfm_jax.storage.checksums import DamagedFileError, compute_text_checksum
from dlfm_jax.storage.migration import migrate_request
from dlfm_jax.storage.tensor_file import read_header, translate_read_errors, verify_header

INITIAL_MODEL_FILE_NAME = "start.safetensors"


def get_portable_settings(config: Config) -> dict[str, object]:
    """Select the settings that determine a run's result on any machine.

    Args:
        config: A config.

    Returns:
        Its values by dotted key, without the machine-local keys such as paths.
    """
    return {key: value for key, value in flatten_config(config).items() if key not in MACHINE_LOCAL_KEYS}


@dataclass(frozen=True)
class RunRequest:
    """The inputs of a run.

    Attributes:
        config: The user's settings, without defaults filled in.
        working_directory: The directory that relative paths in `config` start from.
        data_digests: A hash of the content of each split's log, by split name. It is empty until the logs are opened.
        initial_version: The format version of the release that started the run.
        initial_model_checksum: The checksum of the model that the run starts from, once it has been copied.
        output_checksums: The checksums of a finished run's output files, by name. Equality ignores them.
    """

    config: Config
    working_directory: str = field(default_factory=os.getcwd)
    data_digests: Mapping[str, str] = field(default_factory=dict)
    initial_version: int = keys.CURRENT_VERSION
    initial_model_checksum: str | None = None
    output_checksums: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def allows_selection(self) -> bool:
        """Whether unset settings may be selected from the data. In a run of version 1, they take fixed defaults."""
        return self.initial_version > 1

    @classmethod
    def read_json(cls, path: Path) -> Self:
        """Read a request that `write_json` wrote.

        Args:
            path: The JSON file.

        Returns:
            The request.

        Raises:
            DamagedFileError: If the file is not JSON, or does not match its checksum.
            DlfmError: If it is invalid, or comes from a newer release.
        """
        with translate_read_errors(path, "checkpoint", DamagedFileError):
            stored = json.loads(path.read_text("utf-8"))
            verify_header(path, stored, lambda _: _compute_json_checksum(stored))
        with translate_read_errors(path, "checkpoint"):
            return cls.from_json(migrate_request(stored, read_header(path.with_name(INITIAL_MODEL_FILE_NAME))))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_json`.

        Args:
            stored: A JSON object of the current format version.

        Returns:
            The request.
        """
        return cls(
            config=load_config(dict(stored[keys.REQUEST_SETTINGS])),
            working_directory=os.fspath(stored[keys.REQUEST_WORKING_DIRECTORY]),
            data_digests=dict(stored[keys.REQUEST_DATA_DIGESTS]),
            initial_version=int(stored[keys.REQUEST_INITIAL_VERSION]),
            initial_model_checksum=stored[keys.REQUEST_INITIAL_MODEL_CHECKSUM],
            output_checksums=dict(stored[keys.REQUEST_OUTPUT_CHECKSUMS]),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the request as a JSON object."""
        return {
            keys.REQUEST_SETTINGS: flatten_config(self.config, exclude_unset=True),
            keys.REQUEST_WORKING_DIRECTORY: self.working_directory,
            keys.REQUEST_DATA_DIGESTS: self.data_digests,
            keys.REQUEST_INITIAL_VERSION: self.initial_version,
            keys.REQUEST_INITIAL_MODEL_CHECKSUM: self.initial_model_checksum,
            keys.REQUEST_OUTPUT_CHECKSUMS: self.output_checksums,
        }

    def write_json(self, path: Path) -> None:
        """Write the request atomically.

        Args:
            path: The JSON file to create or replace.
        """
        stored = {keys.FORMAT_VERSION: keys.CURRENT_VERSION, **self.to_json()}
        stored[keys.CHECKSUM] = _compute_json_checksum(stored)
        write_text_atomically(path, json.dumps(stored, indent=2) + "\n")

    def build_resume_config(self, overrides: Config) -> Config:
        """Build the config with which to resume the run on this machine.

        Args:
            overrides: The settings of the resuming call. They may change machine-local keys, such as paths and the
                cache, which do not affect the result. They may repeat any other key, but not change it.

        Returns:
            The stored settings, with their paths resolved and `overrides` applied.

        Raises:
            DlfmError: If `overrides` changes a key that is not machine-local.
        """
        original_values = flatten_config(self.config)
        override_settings = {
            key: value for key, value in flatten_config(overrides, exclude_unset=True).items() if value is not None
        }
        for key, value in override_settings.items():
            if key not in MACHINE_LOCAL_KEYS and value != original_values[key]:
                original = "without it" if original_values[key] is None else f"with {original_values[key]}"
                raise DlfmError(
                    f"Cannot resume with {key}={value}: the run began {original}. "
                    "To start again, use --overwrite instead."
                )

        settings = flatten_config(self.config, exclude_unset=True)
        for key in INPUT_PATH_KEYS:
            paths = settings.get(key)
            if isinstance(paths, list):
                settings[key] = list(map(self._resolve_path, paths))
            elif paths:
                settings[key] = self._resolve_path(paths)
        return load_config(settings | override_settings)

    def check_data_digests(self, data_digests: Mapping[str, str]) -> None:
        """Check that the logs are those that the run started with. A request without digests accepts any logs.

        Args:
            data_digests: A hash of the content of each split's log, by split name.

        Raises:
            DlfmError: If a split is missing, is new or has other content.
        """
        if not self.data_digests:
            return
        for split_name in sorted({*self.data_digests, *data_digests}):
            if split_name not in data_digests:
                raise DlfmError(f"Cannot resume: the run began with {split_name} rows. Give the same ones again.")
            if data_digests[split_name] != self.data_digests.get(split_name):
                raise DlfmError(
                    f"Cannot resume: the content of data.{split_name} has changed since the run began. "
                    "Give the same data, or start again with --overwrite instead."
                )

    def _resolve_path(self, path: str) -> str:
        """Join `path` to `working_directory`, or return it unchanged if the joined path or pattern matches nothing."""
        joined_path = os.path.join(self.working_directory, os.path.expanduser(path))
        return joined_path if os.path.exists(joined_path) or glob.glob(joined_path, recursive=True) else path


def _compute_json_checksum(stored: Mapping[str, Any]) -> str:
    """Hash the values of `stored` other than its checksum. The line endings of its file do not affect the result."""
    return compute_text_checksum(json.dumps({key: value for key, value in stored.items() if key != keys.CHECKSUM}))
