"""`InferenceModel`: the weights that prediction needs, arranged as in a model file. This module does not import JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.config import Config
from dlfm_jax.data import Field
from dlfm_jax.layout import Entries, Role, Structure, create_contiguous_entries
from dlfm_jax.storage import keys
from dlfm_jax.storage.tensor_file import Arrays, check_elements, get_checked_array


@dataclass(frozen=True, eq=False)
class InferenceModel:
    """A model without optimizer state, evidence or stale weights.

    Attributes:
        config: The resolved config. An export has only the `data` and `model` sections.
        fields: The encoder.
        tuned_settings: As in `TrainedModel`.
        structure: The fields and blocks.
        entries: The entries, ordered by block. Greenhouse entries do not contribute to the logit.
        weights: One matrix per field, of shape (values, 1 + the field's entries). Column 0 has the linear weights.
        bias: The bias, of shape ().
        coupling: FwFM's matrix of shape (fields, fields), or FmFM's of shape (entries, entries). Elements that the
            model does not read are 0.
    """

    config: Config
    fields: tuple[Field, ...]
    tuned_settings: Mapping[str, float]
    structure: Structure
    entries: Entries
    weights: list[NDArray[np.float32]]
    bias: NDArray[np.float32]
    coupling: NDArray[np.float32] | None

    @classmethod
    def from_arrays(
        cls,
        config: Config,
        fields: tuple[Field, ...],
        tuned_settings: Mapping[str, float],
        structure: Structure,
        arrays: Arrays,
    ) -> Self:
        """Validate and wrap the tensors of a model file or an export.

        Args:
            config: The resolved config.
            fields: The encoder.
            tuned_settings: As in `TrainedModel`.
            structure: The fields and blocks.
            arrays: The tensors, with dense float32 weights.

        Returns:
            The model. It shares memory with `arrays` where possible.

        Raises:
            KeyError: If a tensor is missing.
            ValueError: If a tensor does not match `structure`.
        """
        is_export = keys.EXPORT_BLOCK_LENGTHS in arrays
        entries = _read_exported_entries(arrays, structure) if is_export else read_entries(arrays, structure)

        weights = []
        for field, size in enumerate(structure.sizes):
            key = keys.FIELD_WEIGHTS.format(field=field)
            factor_count = len(entries.find_field_entries(structure, field))
            if is_export and not structure.has_linear_weight(field):  # An export omits an unused linear column.
                factors = get_checked_array(arrays, key, (size, factor_count))
                weights.append(np.pad(factors, [(0, 0), (1, 0)]))
            else:
                weights.append(get_checked_array(arrays, key, (size, 1 + factor_count)))

        coupling = None
        if structure.coupling:  # A model with a coupling matrix has no Greenhouse.
            groups = np.array(structure.shared) if structure.coupling == "fields" else entries.block
            is_read = groups[:, None] != groups[None]
            stored_coupling = get_checked_array(arrays, keys.COUPLING_WEIGHTS, is_read.shape)
            coupling = np.where(is_read, stored_coupling, np.float32(0))

        bias = get_checked_array(arrays, keys.BIAS_WEIGHTS, ())
        return cls(config, fields, tuned_settings, structure, entries, weights, bias, coupling)

    def get_lengths(self) -> NDArray[np.intp]:
        """Count the live entries of each block.

        Returns:
            The block lengths, of shape (blocks,).
        """
        live_blocks = self.entries.block[self.entries.role == Role.LIVE]
        return np.bincount(live_blocks, minlength=len(self.structure.blocks))

    def find_live_columns(self, field: int) -> NDArray[np.intp]:
        """Find the columns of a field's matrix that contribute to the logit.

        Args:
            field: The index of the field.

        Returns:
            Ascending column indices into `weights[field]`, of shape (live columns,).
        """
        entry_indices = self.entries.find_field_entries(self.structure, field)
        is_live = self.entries.role[entry_indices] == Role.LIVE
        return np.flatnonzero(np.r_[self.structure.has_linear_weight(field), is_live])

    def get_exported_arrays(self) -> Arrays:
        """Collect the tensors of an export, which docs/serving.md describes.

        Returns:
            The block lengths and the live weights, in float32, by stored key.
        """
        arrays = {keys.EXPORT_BLOCK_LENGTHS: self.get_lengths().astype(np.int32), keys.BIAS_WEIGHTS: self.bias}
        for field, matrix in enumerate(self.weights):
            columns = self.find_live_columns(field)
            live_weights = matrix if len(columns) == matrix.shape[1] else matrix.take(columns, axis=1)
            arrays[keys.FIELD_WEIGHTS.format(field=field)] = live_weights
        if self.coupling is not None:
            arrays[keys.COUPLING_WEIGHTS] = self.coupling
        return arrays

    def count_nonzero_parameters(self) -> int:
        """Count the parameters that are not zero.

        Returns:
            The number of non-zero weights among those that `Structure.count_parameters` counts.
        """
        count = int(self.structure.bias and self.bias != 0)
        for field, matrix in enumerate(self.weights):
            count += np.count_nonzero(matrix, axis=0)[self.find_live_columns(field)].sum()
        if self.coupling is not None:
            count += int(np.count_nonzero(np.triu(self.coupling)))
        return int(count)


def read_entries(arrays: Arrays, structure: Structure) -> Entries:
    """Read and validate the `entries/` tensors of a model file.

    Args:
        arrays: The tensors of the file.
        structure: The fields and blocks.

    Returns:
        The entries, in stored order.

    Raises:
        KeyError: If a tensor is missing.
        ValueError: If a tensor has an invalid shape, dtype or element.
    """
    shape = (arrays[keys.ENTRY_BLOCK].size,)
    blocks = get_checked_array(arrays, keys.ENTRY_BLOCK, shape, np.int32)
    roles = get_checked_array(arrays, keys.ENTRY_ROLE, shape, np.int32)
    serials = get_checked_array(arrays, keys.ENTRY_SERIAL, shape, np.int32)
    gradient_scales = get_checked_array(arrays, keys.ENTRY_GRADIENT_SCALE, shape)
    next_serial = get_checked_array(arrays, keys.NEXT_SERIAL, (), np.int32)

    block_count = len(structure.blocks)
    check_elements(keys.ENTRY_BLOCK, blocks, (blocks >= 0) & (blocks < block_count), f"a value in [0, {block_count})")
    check_elements(keys.ENTRY_BLOCK, blocks, np.diff(blocks, prepend=0) >= 0, "blocks in ascending order")

    is_known_role = (roles == Role.LIVE) | (roles == Role.GREENHOUSE)
    check_elements(keys.ENTRY_ROLE, roles, is_known_role, "1 (live) or 2 (Greenhouse)")

    is_first_occurrence = np.zeros(shape, bool)
    is_first_occurrence[np.unique(serials, return_index=True)[1]] = True
    is_valid_serial = is_first_occurrence & (serials >= 0) & (serials < next_serial)
    check_elements(keys.ENTRY_SERIAL, serials, is_valid_serial, f"a unique value in [0, {next_serial})")

    is_valid_scale = (gradient_scales > 0) & (gradient_scales <= 1)
    check_elements(keys.ENTRY_GRADIENT_SCALE, gradient_scales, is_valid_scale, "a value in (0, 1]")
    return create_contiguous_entries(structure, blocks, roles, serials, gradient_scales)


def _read_exported_entries(arrays: Arrays, structure: Structure) -> Entries:
    """Return live entries for the block lengths in an export's `arrays`, after validating them against `structure`."""
    lengths = get_checked_array(arrays, keys.EXPORT_BLOCK_LENGTHS, (len(structure.blocks),), np.int32)
    check_elements(keys.EXPORT_BLOCK_LENGTHS, lengths, lengths >= 0, "at least 0")
    # Every entry has a stored column. This bound stops a damaged length from causing a huge allocation.
    column_count = sum(array.shape[-1] for array in arrays.values() if array.ndim == 2 and array.size)
    if lengths.sum() > column_count:
        raise ValueError(f"{keys.EXPORT_BLOCK_LENGTHS} sums to {lengths.sum()}; expected at most {column_count}")
    blocks = np.repeat(np.arange(len(lengths)), lengths)
    roles = np.full_like(blocks, Role.LIVE)
    serials = np.arange(len(blocks))
    return create_contiguous_entries(structure, blocks, roles, serials, np.ones(len(blocks), np.float32))
