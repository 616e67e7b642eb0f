"""The file of one model in a checkpoint, which docs/model-file.md describes.

Unlike a model file, a checkpoint preserves slot order and padding. Sums in another order would round differently,
and a resumed run would then differ from an uninterrupted one.
"""

from pathlib import Path

import jax
import numpy as np
import optax

from dlfm_jax.config import Config
from dlfm_jax.core import DenseWeights, Evidence, State, allocate_state, to_host
from dlfm_jax.data import Field
from dlfm_jax.layout import Layout, Structure
from dlfm_jax.storage import keys
from dlfm_jax.storage.builders import build_algorithm, build_hyperparameters, build_structure
from dlfm_jax.storage.checksums import DamagedFileError
from dlfm_jax.storage.migration import migrate_checkpoint_model
from dlfm_jax.storage.model_file import pack_settings, unpack_settings
from dlfm_jax.storage.packing import map_accumulator_keys
from dlfm_jax.storage.tensor_file import Arrays, Header, read_tensors, translate_read_errors, write_tensors
from dlfm_jax.storage.trained_model import TrainedModel


def write_checkpoint_model(path: Path, model: TrainedModel) -> str:
    """Write a model's settings, the static fields of its layout and every array of its state.

    Args:
        path: The file to create.
        model: The model.

    Returns:
        The file's checksum.
    """
    layout = model.state.layout
    header = {
        **pack_settings(model),
        keys.CHECKPOINT_STRUCTURE: _pack_structure(layout.structure),
        keys.CHECKPOINT_WIDTH: layout.width,
        keys.CHECKPOINT_SEARCHABLE: layout.searchable,
        keys.CHECKPOINT_SCALES_GRADIENTS: layout.gradient_scale is not None,
    }
    state = to_host(model.state)
    state = state.replace(layout=state.layout.replace(gradient_scale=state.layout.get_gradient_scales()))
    pairs = zip(jax.tree.leaves(_build_key_tree(state)), jax.tree.leaves(state), strict=True)
    return write_tensors(path, header, {key: np.asarray(array, order="C") for key, array in pairs})


def read_checkpoint_model(path: Path, fields: tuple[Field, ...], expected_checksum: str | None) -> TrainedModel:
    """Read and validate a file that `write_checkpoint_model` wrote.

    Args:
        path: The file.
        fields: The model's encoder.
        expected_checksum: The checksum that the checkpoint recorded for the file, or None in format version 1.

    Returns:
        The model, with its arrays on the host.

    Raises:
        DamagedFileError: If the file is not the one that the checkpoint recorded.
        DlfmError: If its content is invalid.
    """
    with translate_read_errors(path, "checkpoint"):
        header, arrays = read_tensors(path, "checkpoint")
        if header.get(keys.CHECKSUM) != expected_checksum:
            raise DamagedFileError(f"{path} belongs to another checkpoint")
        header, arrays = migrate_checkpoint_model(header, arrays)
        settings = unpack_settings(header, fields)
        layout = _unpack_layout(header, arrays)
        _validate_layout(layout, build_structure(settings.config, tuple(field.size for field in fields)))
        state = _unpack_state(arrays, settings.config, layout)
        if not header[keys.CHECKPOINT_SCALES_GRADIENTS]:  # The step is compiled without the multiplication.
            state = state.replace(layout=state.layout.replace(gradient_scale=None))
        return settings.build_model(fields, state)


def _build_key_tree(state: State) -> State:
    """Return a pytree with the structure of `state`, whose leaves are the stored keys of its arrays."""

    def build_accumulator_keys(key_template: str, optimizer_state: optax.OptState, table: str = "") -> optax.OptState:
        return map_accumulator_keys(lambda key: key_template.format(table=table, name=key.name), optimizer_state)

    layout = state.layout.replace(
        role=keys.LAYOUT_ROLE,
        block=keys.LAYOUT_BLOCK,
        columns=keys.LAYOUT_COLUMNS,
        serial=keys.LAYOUT_SERIAL,
        gradient_scale=keys.LAYOUT_GRADIENT_SCALE,
        next_serial=keys.LAYOUT_NEXT_SERIAL,
        spare_rows=keys.LAYOUT_SPARE_ROWS,
    )
    tables = {
        name: table.replace(
            weights=keys.TABLE_WEIGHTS.format(table=name),
            row_versions=keys.TABLE_ROW_VERSIONS.format(table=name),
            optimizer_state=build_accumulator_keys(keys.TABLE_OPTIMIZER_STATE, table.optimizer_state, name),
            scratch=keys.TABLE_SCRATCH.format(table=name),
        )
        for name, table in state.tables.items()
    }
    coupling = None
    if state.coupling is not None:
        coupling = DenseWeights(
            weights=keys.CHECKPOINT_COUPLING_WEIGHTS,
            optimizer_state=build_accumulator_keys(
                keys.CHECKPOINT_COUPLING_OPTIMIZER_STATE, state.coupling.optimizer_state
            ),
        )
    return State(
        layout=layout,
        tables=tables,
        bias=keys.CHECKPOINT_BIAS,
        bias_optimizer_state=build_accumulator_keys(keys.CHECKPOINT_BIAS_OPTIMIZER_STATE, state.bias_optimizer_state),
        evidence=Evidence(
            benefit=keys.EVIDENCE_BENEFIT,
            square=keys.EVIDENCE_SQUARE,
            weight=keys.EVIDENCE_WEIGHT,
            age=keys.EVIDENCE_AGE,
        ),
        coupling=coupling,
    )


def _unpack_state(arrays: Arrays, config: Config, layout: Layout) -> State:
    """Build the state from `arrays`, which must have the keys, shapes and dtypes that `config` and `layout` imply."""
    hyperparameters = build_hyperparameters(config, layout.structure.sizes)
    template = allocate_state.eval_shape(build_algorithm(config), hyperparameters, layout)
    key_tree = _build_key_tree(template)

    def read_array(key: str, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        array = arrays[key]
        if array.shape != expected.shape or array.dtype != expected.dtype:
            raise ValueError(
                f"{key} has shape {array.shape} and dtype {array.dtype}; expected {expected.shape} and {expected.dtype}"
            )
        return array

    state = jax.tree.map(read_array, key_tree, template)
    # Without this check, a version 1 file with a damaged key for its gradient scales would load as unscaled.
    if unexpected_keys := arrays.keys() - set(jax.tree.leaves(key_tree)):
        raise ValueError(f"it has the unexpected tensor '{min(unexpected_keys)}'")
    return state


def _pack_structure(structure: Structure) -> Header:
    """Convert `structure` to a JSON object."""
    return {
        keys.STRUCTURE_SIZES: structure.sizes,
        keys.STRUCTURE_BLOCKS: structure.blocks,
        keys.STRUCTURE_LENGTHS: structure.lengths,
        keys.STRUCTURE_SHARED: structure.shared,
        keys.STRUCTURE_LINEAR: structure.linear,
        keys.STRUCTURE_BIAS: structure.bias,
        keys.STRUCTURE_LINEAR_ONLY: structure.linear_only,
        keys.STRUCTURE_COUPLING: structure.coupling,
    }


def _unpack_structure(stored: Header) -> Structure:
    """Convert the JSON object `stored`, which `_pack_structure` returned, to a structure."""
    return Structure(
        sizes=tuple(stored[keys.STRUCTURE_SIZES]),
        blocks=tuple(map(tuple, stored[keys.STRUCTURE_BLOCKS])),
        lengths=tuple(stored[keys.STRUCTURE_LENGTHS]),
        shared=tuple(stored[keys.STRUCTURE_SHARED]),
        linear=stored[keys.STRUCTURE_LINEAR],
        bias=stored[keys.STRUCTURE_BIAS],
        linear_only=tuple(stored[keys.STRUCTURE_LINEAR_ONLY]),
        coupling=stored[keys.STRUCTURE_COUPLING],
    )


def _unpack_layout(header: Header, arrays: Arrays) -> Layout:
    """Build a layout, not yet validated, from its static fields in `header` and its tensors in `arrays`."""
    return Layout(
        role=arrays[keys.LAYOUT_ROLE],
        block=arrays[keys.LAYOUT_BLOCK],
        columns=arrays[keys.LAYOUT_COLUMNS],
        serial=arrays[keys.LAYOUT_SERIAL],
        gradient_scale=arrays[keys.LAYOUT_GRADIENT_SCALE],
        next_serial=arrays[keys.LAYOUT_NEXT_SERIAL],
        spare_rows=arrays[keys.LAYOUT_SPARE_ROWS],
        structure=_unpack_structure(header[keys.CHECKPOINT_STRUCTURE]),
        width=header[keys.CHECKPOINT_WIDTH],
        searchable=header[keys.CHECKPOINT_SEARCHABLE],
    )


def _validate_layout(layout: Layout, expected_structure: Structure) -> None:
    """Raise ValueError unless `layout` has `expected_structure`, valid indices and distinct columns for each entry."""
    if layout.spare_rows.shape != (len(expected_structure.sizes),):
        raise ValueError(f"{keys.LAYOUT_SPARE_ROWS} has shape {layout.spare_rows.shape}; expected one per field")
    if (layout.spare_rows < 0).any():
        raise ValueError(f"{keys.LAYOUT_SPARE_ROWS} contains {layout.spare_rows.min()}; expected at least 0")
    if layout.used != expected_structure:
        raise ValueError("its fields and blocks differ from those of its config")

    slot_count = len(layout.role)
    slot_arrays = {
        keys.LAYOUT_BLOCK: (layout.block, (slot_count,)),
        keys.LAYOUT_SERIAL: (layout.serial, (slot_count,)),
        keys.LAYOUT_GRADIENT_SCALE: (layout.get_gradient_scales(), (slot_count,)),
        keys.LAYOUT_COLUMNS: (layout.columns, (slot_count, 2)),
    }
    for key, (array, expected_shape) in slot_arrays.items():
        if array.shape != expected_shape:
            raise ValueError(f"{key} has shape {array.shape}; expected {expected_shape}")

    _, entries = layout.get_entries()
    entries.validate(expected_structure)
    if (entries.serial >= layout.next_serial).any():
        raise ValueError(f"{keys.LAYOUT_SERIAL} contains {entries.serial.max()}; expected under {layout.next_serial}")

    field_positions = expected_structure.block_fields[entries.block]
    is_private = field_positions < len(expected_structure.private_fields)
    columns = entries.private_columns[is_private]
    invalid_columns = columns[(columns < 1) | (columns >= layout.width)]
    if len(invalid_columns):
        raise ValueError(f"{keys.LAYOUT_COLUMNS} contains {invalid_columns[0]}; expected 1 to {layout.width - 1}")
    flat_indices = field_positions[is_private].astype(np.int64) * layout.width + columns
    if len(np.unique(flat_indices)) < len(flat_indices):
        raise ValueError(f"{keys.LAYOUT_COLUMNS} assigns a field's column to several entries; expected one per column")
