"""Saving and loading model files and exports, which docs/model-file.md describes."""

__lazy_modules__ = ["dlfm_jax.storage.packing"]

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pydantic

from dlfm_jax.compression import ExportDtype, decode_sparse, dequantize_weights, encode_sparse, quantize_weights
from dlfm_jax.config import (
    PATH_KEYS,
    Config,
    OptimizerConfig,
    StrictSchema,
    get_section_keys,
    resolve_model_kind,
    validate_entry_count,
)
from dlfm_jax.data import Categories, Field
from dlfm_jax.data.fields.serialization import pack_fields, unpack_fields
from dlfm_jax.errors import DlfmError
from dlfm_jax.layout import Structure
from dlfm_jax.overwrite import check_output
from dlfm_jax.storage import keys
from dlfm_jax.storage.builders import build_algorithm, build_hyperparameters, build_structure, count_initial_entries
from dlfm_jax.storage.inference_model import InferenceModel
from dlfm_jax.storage.output_kinds import MODEL_KIND
from dlfm_jax.storage.packing import pack, unpack
from dlfm_jax.storage.tensor_file import (
    Arrays,
    Header,
    is_finite,
    read_tensors,
    translate_read_errors,
    write_tensors,
)
from dlfm_jax.storage.trained_model import TrainedModel

if TYPE_CHECKING:
    from dlfm_jax.core import State

MODEL_FILE_NAME = "model.safetensors"

type ModelSource = TrainedModel | str | os.PathLike[str]
"""A model in memory, or the path of a model file, a run directory or an export."""

_EXPORTED_CONFIG_SECTIONS = {"data", "model"}
_EXPORT_HEADER_DEFAULTS: Header = {
    keys.TUNED_SETTINGS: {},
    keys.EXPLICIT_KEYS: (),
    keys.WEIGHT_UNIT: 1.0,
    keys.LAST_DECAY_TIME: None,
}
"""The header keys that an export omits, because only training needs them."""


class ModelSettings(StrictSchema):
    """The attributes of a `TrainedModel` that a file header stores, other than its fields.

    Attributes:
        config: The resolved config.
        tuned_settings: As in `TrainedModel`.
        explicit_keys: As in `TrainedModel`.
        weight_unit: As in `TrainedModel`.
        last_decay_time: As in `TrainedModel`.
    """

    config: Config = pydantic.Field(validation_alias=keys.CONFIG)
    tuned_settings: dict[str, float] = pydantic.Field(validation_alias=keys.TUNED_SETTINGS)
    explicit_keys: tuple[str, ...] = pydantic.Field(validation_alias=keys.EXPLICIT_KEYS)
    weight_unit: pydantic.PositiveFloat = pydantic.Field(validation_alias=keys.WEIGHT_UNIT)
    last_decay_time: float | None = pydantic.Field(validation_alias=keys.LAST_DECAY_TIME)

    def build_model(self, fields: tuple[Field, ...], state: "State") -> TrainedModel:
        """Combine these settings with the rest of a model.

        Args:
            fields: The encoder.
            state: The state.

        Returns:
            The model.
        """
        return TrainedModel(
            config=self.config,
            fields=fields,
            state=state,
            tuned_settings=self.tuned_settings,
            explicit_keys=self.explicit_keys,
            weight_unit=self.weight_unit,
            last_decay_time=self.last_decay_time,
        )


class _ModelFile(NamedTuple):
    """The decoded content of a model file or an export. `arrays` has dense float32 weights, not yet validated."""

    settings: ModelSettings
    fields: tuple[Field, ...]
    structure: Structure
    arrays: Arrays
    is_export: bool

    def to_inference_model(self) -> InferenceModel:
        """Validate and wrap the tensors that prediction needs."""
        return InferenceModel.from_arrays(
            self.settings.config, self.fields, self.settings.tuned_settings, self.structure, self.arrays
        )


def save_model(model: TrainedModel, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a model file, from which training can continue.

    Args:
        model: The model.
        path: The file to create. An existing file is replaced only once the new one is complete.
        overwrite: Whether to replace a file that is not a model file.

    Raises:
        DlfmError: If `model` was loaded from an export or has a weight that is not finite, or if `path` is a file of
            another kind and `overwrite` is false.
        OSError: If the file cannot be written.
    """
    path = Path(path)
    check_output(path, MODEL_KIND, overwrite=overwrite)
    arrays = pack(require_trainable_model(model).state)
    if not all(map(is_finite, arrays.values())):
        raise DlfmError(
            "The model has weights that are not finite, so it was not saved. Lower optimizer.learning_rate."
        )
    arrays = encode_sparse(arrays)
    field_descriptions, encoder_arrays = pack_fields(model.fields)
    header = {keys.FIELDS: field_descriptions, **pack_settings(model)}
    write_tensors(path, header, arrays | encoder_arrays)


def save_export(model: InferenceModel, path: Path, dtype: ExportDtype) -> int:
    """Write an export: the live weights, the encoder, and the `data` and `model` settings without paths.

    Args:
        model: The model.
        path: The file to create. An existing file is replaced only once the new one is complete.
        dtype: The dtype of the stored weight matrices.

    Returns:
        The size in bytes of the stored tensors, excluding the encoder's.

    Raises:
        DlfmError: If a weight is not finite in `dtype`.
        OSError: If the file cannot be written.
    """
    arrays = quantize_weights(model.get_exported_arrays(), _list_matrix_keys(model.structure), dtype)
    if not all(map(is_finite, arrays.values())):
        raise DlfmError(f"The model has weights that are too large for {dtype}, or not finite.")
    arrays = encode_sparse(arrays)

    fields = [replace(field, last_seen=None) if isinstance(field, Categories) else field for field in model.fields]
    field_descriptions, encoder_arrays = pack_fields(fields)
    path_keys = {"data": get_section_keys(PATH_KEYS, "data")}
    header = {
        keys.EXPORT_DTYPE: dtype,
        keys.FIELDS: field_descriptions,
        keys.CONFIG: model.config.model_dump(include=_EXPORTED_CONFIG_SECTIONS, exclude=path_keys),
    }
    write_tensors(path, header, arrays | encoder_arrays)
    return sum(array.nbytes for array in arrays.values())


def load_model(source: ModelSource) -> TrainedModel:
    """Load a model. Every shape, dtype and index is validated, and no code from the file is run.

    Args:
        source: The path of a model file, a run directory or an export. A `TrainedModel` is returned unchanged.

    Returns:
        The model, with its arrays on the host. A model loaded from an export can predict but not train.

    Raises:
        DlfmError: If the file is missing or damaged, or comes from a newer release.
    """
    if isinstance(source, TrainedModel):
        return source
    path = resolve_model_path(source)
    with translate_read_errors(path, "model"):
        file = _read_model_file(path)
        if file.is_export:
            return TrainedModel.from_inference_model(file.to_inference_model())
        config = file.settings.config
        optimizer_arguments = build_hyperparameters(config, file.structure.sizes).bias
        optimizer = build_algorithm(config).optimizer(**optimizer_arguments)
        return file.settings.build_model(file.fields, unpack(file.arrays, file.structure, optimizer))


def load_inference_model(source: ModelSource) -> InferenceModel:
    """Load only the data that prediction needs. For a file, this is faster than `load_model` and does not import JAX.

    Args:
        source: A model, or the path of a model file, a run directory or an export.

    Returns:
        The model without optimizer state, evidence or stale weights.

    Raises:
        DlfmError: If the file is missing or damaged, or comes from a newer release.
    """
    if isinstance(source, TrainedModel):
        return source.to_inference_model()
    path = resolve_model_path(source)
    with translate_read_errors(path, "model"):
        return _read_model_file(path, keys.is_inference_key).to_inference_model()


def require_trainable_model(model: TrainedModel) -> TrainedModel:
    """Check that training can continue from a model.

    Args:
        model: The model.

    Returns:
        `model`.

    Raises:
        DlfmError: If it has only its live weights, as a model loaded from an export does.
    """
    if not model.is_trainable:
        raise DlfmError(
            "An exported model has only its live weights, so it can neither be trained nor saved as a model file. "
            "Use the run directory that it came from."
        )
    return model


def resolve_model_path(source: str | os.PathLike[str]) -> Path:
    """Find the model file that a path refers to.

    Args:
        source: The path of a file or of a run directory.

    Returns:
        The path of the file, or of `model.safetensors` in the directory.

    Raises:
        DlfmError: If that file does not exist.
    """
    path = Path(source)
    if path.is_dir():
        path /= MODEL_FILE_NAME
    if not path.is_file():
        raise DlfmError(f"There is no model at {path}.")
    return path


def get_source_path(source: ModelSource) -> Path | None:
    """Find the file that a model is loaded from, if any.

    Args:
        source: A model, or the path of a file or of a run directory.

    Returns:
        The result of `resolve_model_path`, or None for a model in memory.

    Raises:
        DlfmError: If the file does not exist.
    """
    return None if isinstance(source, TrainedModel) else resolve_model_path(source)


def pack_settings(model: TrainedModel) -> Header:
    """Convert a model's `ModelSettings` attributes to JSON values.

    Args:
        model: The model.

    Returns:
        The header entries that `unpack_settings` reads.
    """
    return {
        keys.CONFIG: model.config.dump_stored(),
        keys.TUNED_SETTINGS: dict(model.tuned_settings),
        keys.EXPLICIT_KEYS: model.explicit_keys,
        keys.WEIGHT_UNIT: model.weight_unit,
        keys.LAST_DECAY_TIME: model.last_decay_time,
    }


def unpack_settings(header: Header, fields: tuple[Field, ...]) -> ModelSettings:
    """Read and validate the header entries that `pack_settings` wrote.

    Args:
        header: The header of a model file, or of a model in a checkpoint.
        fields: The encoder that is stored with it.

    Returns:
        The settings.

    Raises:
        KeyError: If a header key is missing.
        ValueError: If a value is invalid, or the config names other fields than `fields`.
        DlfmError: If the config describes an invalid model.
    """
    stored_keys = (keys.CONFIG, keys.TUNED_SETTINGS, keys.EXPLICIT_KEYS, keys.WEIGHT_UNIT, keys.LAST_DECAY_TIME)
    settings = ModelSettings.model_validate({key: header[key] for key in stored_keys})
    field_names = [field.name for field in fields]
    if field_names != settings.config.data.field_names:
        raise ValueError(f"its fields are {field_names}; expected its config's, {settings.config.data.field_names}")
    config = resolve_model_kind(settings.config)
    validate_entry_count(config, count_initial_entries(config))
    OptimizerConfig.model_validate(settings.tuned_settings)
    return settings


def _read_model_file(path: Path, key_filter: Callable[[str], bool] | None = None) -> _ModelFile:
    """Read and decode the model file or export at `path`, skipping the tensors that `key_filter` rejects."""
    header, arrays = read_tensors(path, "model", key_filter)
    fields = unpack_fields(header[keys.FIELDS], arrays)
    is_export = keys.EXPORT_DTYPE in header
    if is_export:
        header = _EXPORT_HEADER_DEFAULTS | header
    settings = unpack_settings(header, fields)
    structure = build_structure(settings.config, tuple(field.size for field in fields))
    arrays = decode_sparse(arrays)
    if is_export:
        arrays = dequantize_weights(arrays, _list_matrix_keys(structure))
    return _ModelFile(settings, fields, structure, arrays, is_export)


def _list_matrix_keys(structure: Structure) -> list[str]:
    """Return the keys of the weight matrices that an export of `structure` quantizes."""
    matrix_keys = [keys.FIELD_WEIGHTS.format(field=field) for field in range(len(structure.sizes))]
    if structure.coupling:
        matrix_keys.append(keys.COUPLING_WEIGHTS)
    return matrix_keys
