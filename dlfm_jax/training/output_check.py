"""The rule of `dlfm_jax.overwrite`, applied to the files of a run directory."""

import json
import os
from functools import partial
from pathlib import Path

from dlfm_jax.config import Config, ConfigSource
from dlfm_jax.overwrite import OutputKind, check_output
from dlfm_jax.storage import keys
from dlfm_jax.storage.model_file import MODEL_FILE_NAME
from dlfm_jax.storage.output_kinds import CONFIG_KIND, MODEL_KIND, PREDICTIONS_KIND
from dlfm_jax.storage.run_directory import SUMMARY_FILE_NAME, RunDirectory


def _starts_with_json_object(expected_keys: set[str], path: Path) -> bool:
    """Test whether the first JSON value in `path` is an object with `expected_keys`."""
    value, _ = json.JSONDecoder().raw_decode(path.read_text("utf-8"))
    return expected_keys <= value.keys()


_KIND_BY_FILE_NAME = {
    MODEL_FILE_NAME: MODEL_KIND,
    "config.yaml": CONFIG_KIND,
    "progressive.csv": PREDICTIONS_KIND,
    SUMMARY_FILE_NAME: OutputKind("a run's summary", partial(_starts_with_json_object, {"uniform_entries"})),
    "history.jsonl": OutputKind("a run's history", partial(_starts_with_json_object, {"cycle", "lengths"})),
    "request.json": OutputKind("a run's request", partial(_starts_with_json_object, {keys.FORMAT_VERSION})),
}


def check_run_output(
    out: str | os.PathLike[str], config: Config, config_source: ConfigSource, *, overwrite: bool, resume: bool
) -> None:
    """Check that finishing a run in a directory would replace neither an input nor, without `overwrite`, a user's file.

    `RunDirectory.check_no_existing_run` also protects an earlier run.

    Args:
        out: The run directory.
        config: The config, whose paths are inputs.
        config_source: The source of `config`, which is an input if it is a path.
        overwrite: As in `train`.
        resume: As in `train`.

    Raises:
        DlfmError: As in `check_output`.
    """
    if not os.path.isdir(os.path.realpath(out)):
        return
    if resume and not overwrite and RunDirectory(Path(out)).is_finished:
        return  # The finished run is loaded, and nothing is written.
    model_path = config.train.init_from
    if model_path and os.path.isdir(model_path):
        model_path = os.path.join(model_path, MODEL_FILE_NAME)
    inputs = [config_source, config.data.train, config.data.valid, config.data.test, model_path]
    for file_name, kind in _KIND_BY_FILE_NAME.items():
        check_output(Path(out, file_name), kind, overwrite=overwrite, inputs=inputs)
