"""Conversion between a `State` and the tensors of a model file.

The tensors are arranged by field and block, so they depend on neither slot order nor padding.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Float, Int, Shaped

from dlfm_jax.core import DenseWeights, Evidence, State, Table, to_host
from dlfm_jax.core.batch import to_slice_if_contiguous
from dlfm_jax.layout import Layout, Role, Structure, create_fixed_layout
from dlfm_jax.optim import AdagradState, FtrlState, OffsetAdagradState
from dlfm_jax.storage import keys
from dlfm_jax.storage.inference_model import InferenceModel, read_entries
from dlfm_jax.storage.keys import AccumulatorKey
from dlfm_jax.storage.tensor_file import Arrays, check_elements, get_checked_array

type _Slots = Int[np.ndarray, " entries"]
"""The slot of each stored entry."""


def pack(state: State) -> Arrays:
    """Convert a state to the tensors that docs/model-file.md describes.

    A stale weight reads as its field's fallback weight, so it is stored with that value and with zero accumulators.

    Args:
        state: A state on the host or on devices. It is not modified.

    Returns:
        NumPy arrays in C order, by stored key. Entries are ordered by block, then live before Greenhouse, then by
        serial number.
    """
    state = to_host(state)
    layout = state.layout
    slots = np.lexsort((layout.serial, layout.role, layout.block))
    slots = slots[layout.role[slots] != Role.FREE]
    arrays = {
        keys.ENTRY_BLOCK: layout.block[slots],
        keys.ENTRY_ROLE: layout.role[slots],
        keys.ENTRY_SERIAL: layout.serial[slots],
        keys.ENTRY_GRADIENT_SCALE: layout.get_gradient_scales()[slots],
        keys.NEXT_SERIAL: layout.next_serial,
        keys.EVIDENCE_BENEFIT: state.evidence.benefit[slots],
        keys.EVIDENCE_SQUARE: state.evidence.square[slots],
        keys.EVIDENCE_WEIGHT: state.evidence.weight[slots],
        keys.EVIDENCE_AGE: state.evidence.age[slots],
        keys.BIAS_WEIGHTS: state.bias,
    }
    for key, accumulator in _get_accumulators(state.bias_optimizer_state).items():
        arrays[keys.BIAS_OPTIMIZER_STATE.format(index=key.index)] = accumulator
    for field in range(len(layout.structure.sizes)):
        arrays |= _pack_field(state, field, slots)
    if state.coupling is not None:
        indices = _get_coupling_indices(layout, slots)
        submatrix = np.ix_(indices, indices)
        arrays[keys.COUPLING_WEIGHTS] = state.coupling.weights[submatrix]
        for key, accumulator in _get_accumulators(state.coupling.optimizer_state).items():
            arrays[keys.COUPLING_OPTIMIZER_STATE.format(index=key.index)] = accumulator[submatrix]
    return {key: np.asarray(array, order="C") for key, array in arrays.items()}


def pack_weights(state: State) -> Arrays:
    """Convert a state to tensors as `pack` does, without copying the tables' optimizer state.

    Args:
        state: A state on the host or on devices. It is not modified.

    Returns:
        The result of `pack` without the `fields/i/optimizer/j` tensors.
    """
    tables = {name: table.replace(optimizer_state=()) for name, table in state.tables.items()}
    return pack(state.replace(tables=tables))


def unpack(arrays: Arrays, structure: Structure, optimizer: optax.GradientTransformation) -> State:
    """Validate the tensors that `pack` returned, and rebuild the state.

    Args:
        arrays: The tensors, with dense matrices.
        structure: The fields and blocks of the model.
        optimizer: The optimizer that trained it. Only the structure of its state is used.

    Returns:
        A state on the host. Its layout has the entries in its first slots, and no capacity for more.

    Raises:
        KeyError: If a tensor is missing.
        ValueError: If a tensor has an invalid shape, dtype or element.
    """
    layout = _unpack_layout(arrays, structure)
    slots = np.arange(len(arrays[keys.ENTRY_BLOCK]))
    optimizer_template = jax.eval_shape(optimizer.init, np.float32(0))

    def read_bias_accumulator(key: AccumulatorKey) -> Float[np.ndarray, ""]:
        return get_checked_array(arrays, keys.BIAS_OPTIMIZER_STATE.format(index=key.index), ())

    def read_evidence(key: str, dtype: type[np.number] = np.float32) -> Shaped[np.ndarray, " slots"]:
        return _pad_to_slots(get_checked_array(arrays, key, slots.shape, dtype), layout)

    tables = {name: _unpack_table(arrays, layout, name, slots, optimizer_template) for name in structure.table_fields}
    return State(
        layout=layout,
        tables=tables,
        bias=get_checked_array(arrays, keys.BIAS_WEIGHTS, ()),
        bias_optimizer_state=map_accumulator_keys(read_bias_accumulator, optimizer_template),
        evidence=Evidence(
            benefit=read_evidence(keys.EVIDENCE_BENEFIT),
            square=read_evidence(keys.EVIDENCE_SQUARE),
            weight=read_evidence(keys.EVIDENCE_WEIGHT),
            age=read_evidence(keys.EVIDENCE_AGE, np.int32),
        ),
        coupling=None if structure.coupling is None else _unpack_coupling(arrays, layout, slots, optimizer_template),
    )


def build_live_state(model: InferenceModel) -> State:
    """Build a state that can predict but not train.

    Args:
        model: The source of the weights.

    Returns:
        A state on the host with the live weights of `model`. It has no Greenhouse, row versions or optimizer state.
    """
    structure = model.structure
    lengths = model.get_lengths()
    layout = create_fixed_layout(structure, lengths)
    slots = np.arange(lengths.sum())

    matrices = {name: np.zeros(layout.get_table_shape(name), np.float32) for name in structure.table_fields}
    for field, field_weights in enumerate(model.weights):
        location = layout.locate_field(field, slots)
        target_columns = location.columns if structure.has_linear_weight(field) else location.columns[1:]
        source_columns = to_slice_if_contiguous(model.find_live_columns(field))
        matrix = matrices[location.table]
        matrix[location.rows, to_slice_if_contiguous(target_columns)] = field_weights[:, source_columns]
    tables = {
        name: Table(weights=matrix, row_versions=None, optimizer_state=(), scratch=None)
        for name, matrix in matrices.items()
    }

    coupling = None if model.coupling is None else DenseWeights(_pad_coupling(model.coupling, layout), ())
    evidence_template = jax.eval_shape(lambda: Evidence.create_empty(len(layout.role)))
    evidence = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), evidence_template)
    return State(layout, tables, model.bias, (), evidence, coupling)


def map_accumulator_keys(function: Callable[[AccumulatorKey], Any], optimizer_state: optax.OptState) -> optax.OptState:
    """Build a pytree like an optimizer's state from the stored keys of its arrays.

    An optimizer in `optim.OPTIMIZERS` that has state needs a case here, which fixes its stored keys.

    Args:
        function: Computes a leaf of the result from the key of the corresponding array.
        optimizer_state: An optimizer's state. Only its type and structure are used.

    Returns:
        A pytree with the structure of `optimizer_state`, whose leaves are the results of `function`.
    """
    match optimizer_state:
        case AdagradState():
            return AdagradState(squares=function(keys.ADAGRAD_SQUARES))
        case OffsetAdagradState():
            return OffsetAdagradState(magnitudes=function(keys.OFFSET_ADAGRAD_MAGNITUDES))
        case FtrlState():
            return FtrlState(z=function(keys.FTRL_Z), n=function(keys.FTRL_N))
    # SGD has no state. Any other optax transform reaches here only from a direct call of `pack` or `unpack`: no
    # config can name it, so no file depends on the order of its leaves.
    leaves, tree_structure = jax.tree.flatten(optimizer_state)
    results = [function(AccumulatorKey(index, str(index))) for index in range(len(leaves))]
    return jax.tree.unflatten(tree_structure, results)


def _get_accumulators(optimizer_state: optax.OptState) -> dict[AccumulatorKey, np.ndarray]:
    """Return the arrays of `optimizer_state` by their stored keys."""
    key_tree = map_accumulator_keys(lambda key: key, optimizer_state)
    return dict(zip(jax.tree.leaves(key_tree), jax.tree.leaves(optimizer_state), strict=True))


def _pack_field(state: State, field: int, slots: _Slots) -> Arrays:
    """Return the weights, row versions and accumulators of `field` in `state`, with columns in the order of `slots`."""
    location = state.layout.locate_field(field, slots)
    table = state.tables[location.table]
    column_serials = np.r_[0, state.layout.serial[location.slots]]
    if table.row_versions is None:
        row_versions = np.full(location.rows.stop - location.rows.start, column_serials.max() + 1)
    else:
        row_versions = table.row_versions[location.rows]
    # A weight is stale if its entry was allocated after the last update of its row.
    stale_rows = np.flatnonzero(row_versions <= column_serials.max())
    is_stale = column_serials >= row_versions[stale_rows, None]

    weights = _copy_columns(table.weights[location.rows], location.columns)
    weights[stale_rows] = np.where(is_stale, weights[0], weights[stale_rows])
    arrays = {
        keys.FIELD_WEIGHTS.format(field=field): weights,
        keys.FIELD_ROW_VERSIONS.format(field=field): row_versions,
    }
    for key, table_accumulator in _get_accumulators(table.optimizer_state).items():
        accumulator = _copy_columns(table_accumulator[location.rows], location.columns)
        accumulator[stale_rows] = np.where(is_stale, 0, accumulator[stale_rows])
        arrays[keys.FIELD_OPTIMIZER_STATE.format(field=field, index=key.index)] = accumulator
    return arrays


def _copy_columns(
    matrix: Float[np.ndarray, "values width"], columns: Int[np.ndarray, " columns"]
) -> Float[np.ndarray, "values columns"]:
    """Copy `columns` of `matrix`, of which the first is 0. Slicing is faster than `take` if the rest are contiguous."""
    factor_columns = to_slice_if_contiguous(columns[1:])
    if isinstance(factor_columns, slice):
        return np.hstack([matrix[:, :1], matrix[:, factor_columns]])
    return matrix.take(columns, axis=1)


def _unpack_layout(arrays: Arrays, structure: Structure) -> Layout:
    """Return a layout for `structure` that has the entries of `arrays` in its first slots."""
    entries = read_entries(arrays, structure)
    layout = create_fixed_layout(structure, np.bincount(entries.block, minlength=len(structure.blocks)))
    layout = layout.replace(
        role=_pad_to_slots(entries.role, layout),
        serial=_pad_to_slots(entries.serial, layout),
        next_serial=np.int32(arrays[keys.NEXT_SERIAL]),
        searchable=bool((entries.role == Role.GREENHOUSE).any()),
    )
    return layout.with_gradient_scales(_pad_to_slots(entries.gradient_scale, layout))


def _unpack_table(
    arrays: Arrays, layout: Layout, table_name: str, slots: _Slots, optimizer_template: optax.OptState
) -> Table:
    """Assemble the table `table_name` of `layout` from the tensors of its fields in `arrays`."""
    sizes = layout.structure.sizes
    table_shape = layout.get_table_shape(table_name)
    locations = {field: layout.locate_field(field, slots) for field in layout.structure.table_fields[table_name]}

    def read_matrix(key_template: str, index: int | None = None) -> Float[np.ndarray, "values width"]:
        matrix = np.zeros(table_shape, np.float32)
        for field, location in locations.items():
            key = key_template.format(field=field, index=index)
            field_matrix = get_checked_array(arrays, key, (sizes[field], len(location.columns)))
            matrix[location.rows, 0] = field_matrix[:, 0]
            matrix[location.rows, to_slice_if_contiguous(location.columns[1:])] = field_matrix[:, 1:]
        return matrix

    def read_accumulator(key: AccumulatorKey) -> Float[np.ndarray, "values width"]:
        return read_matrix(keys.FIELD_OPTIMIZER_STATE, key.index)

    row_versions = np.zeros(table_shape[0], np.int32)
    max_version = max(int(layout.next_serial), 1)
    for field, location in locations.items():
        key = keys.FIELD_ROW_VERSIONS.format(field=field)
        versions = get_checked_array(arrays, key, (sizes[field],), np.int32)
        check_elements(key, versions, (versions >= 0) & (versions <= max_version), f"a value in [0, {max_version}]")
        row_versions[location.rows] = versions
    return Table(
        weights=read_matrix(keys.FIELD_WEIGHTS),
        row_versions=row_versions,
        optimizer_state=map_accumulator_keys(read_accumulator, optimizer_template),
        scratch=np.zeros_like(row_versions),
    )


def _unpack_coupling(arrays: Arrays, layout: Layout, slots: _Slots, optimizer_template: optax.OptState) -> DenseWeights:
    """Return the coupling matrix in `arrays` and its optimizer state, padded to the size that `layout` requires."""
    size = len(_get_coupling_indices(layout, slots))

    def read_matrix(key: str) -> Float[np.ndarray, "padded padded"]:
        return _pad_coupling(get_checked_array(arrays, key, (size, size)), layout)

    def read_accumulator(key: AccumulatorKey) -> Float[np.ndarray, "padded padded"]:
        return read_matrix(keys.COUPLING_OPTIMIZER_STATE.format(index=key.index))

    return DenseWeights(read_matrix(keys.COUPLING_WEIGHTS), map_accumulator_keys(read_accumulator, optimizer_template))


def _get_coupling_indices(layout: Layout, slots: _Slots) -> Int[np.ndarray, " size"]:
    """Return the stored rows and columns of the coupling matrix: `layout`'s shared fields (FwFM) or `slots` (FmFM)."""
    return np.arange(len(layout.structure.shared)) if layout.structure.coupling == "fields" else slots


def _pad_coupling(matrix: Float[np.ndarray, "size size"], layout: Layout) -> Float[np.ndarray, "padded padded"]:
    """Pad FmFM's `matrix` with zeros for the free slots of `layout`. FwFM's matrix needs no padding."""
    if layout.structure.coupling == "entries":
        return np.pad(matrix, (0, len(layout.role) - len(matrix)))
    return matrix


def _pad_to_slots(array: Shaped[np.ndarray, " entries"], layout: Layout) -> Shaped[np.ndarray, " slots"]:
    """Append a zero to `array` for each free slot at the end of `layout`."""
    return np.pad(array, (0, len(layout.role) - len(array)))
