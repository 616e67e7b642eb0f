"""Recognising model files, exports, predictions and dumped configs, for the rule in `dlfm_jax.overwrite`."""

__lazy_modules__ = ["yaml"]

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import yaml

from dlfm_jax.config import Config
from dlfm_jax.data.table_kinds import create_table_kind
from dlfm_jax.overwrite import OutputKind
from dlfm_jax.storage import keys
from dlfm_jax.storage.tensor_file import identify_file

_MAX_CONFIG_BYTE_COUNT = 1 << 24


def _build_prediction_schema(names: Sequence[str]) -> pa.Schema:
    """Return the schema of predictions that keep all but the last of `names`. Kept columns are always text."""
    return pa.schema([*((name, pa.large_string()) for name in names[:-1]), (keys.PCTR_COLUMN, pa.float64())])


def _is_dumped_config(path: Path) -> bool:
    """Test whether `path` has config sections exactly as PyYAML dumps them, so without a user's comments or layout."""
    if path.stat().st_size > _MAX_CONFIG_BYTE_COUNT:
        return False
    text = path.read_text("utf-8")
    sections = yaml.safe_load(text)
    is_config = sections.keys() <= Config.model_fields.keys()
    return is_config and text == yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)


MODEL_KIND = OutputKind("an earlier model file", lambda path: identify_file(path) == "model")
EXPORT_KIND = OutputKind("an earlier export", lambda path: identify_file(path) == "export")
PREDICTIONS_KIND = create_table_kind("an earlier file of predictions", _build_prediction_schema)
CONFIG_KIND = OutputKind("a config that dlfm wrote", _is_dumped_config)
