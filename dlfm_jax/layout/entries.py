"""A model's entries as dense arrays, without the pool of slots. This module does not import JAX."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.layout.structure import Role, Structure

_MAX_INDEX = 2**31 - 1


class Entries(NamedTuple):
    """The entries of a model. Each array has the shape (entries,) unless stated otherwise.

    Attributes:
        block: The index of the entry's block.
        role: `Role.LIVE` or `Role.GREENHOUSE`.
        serial: The entry's serial number.
        gradient_scale: The multiplier of the gradients of its weights.
        private_columns: The column that it reads in each of its block's private fields, of shape (entries, 2).
        shared_column: The column that it reads in every shared field.
    """

    block: NDArray[np.integer]
    role: NDArray[np.integer]
    serial: NDArray[np.integer]
    gradient_scale: NDArray[np.float32]
    private_columns: NDArray[np.integer]
    shared_column: NDArray[np.integer]

    def validate(self, structure: Structure) -> None:
        """Check that every index is in range.

        Args:
            structure: The structure whose blocks the entries belong to.

        Raises:
            ValueError: If a block or role does not exist, or a serial number or column is negative or exceeds int32.
        """
        valid_ranges = {
            "block": (self.block, 0, len(structure.blocks) - 1),
            "role": (self.role, Role.LIVE.value, Role.GREENHOUSE.value),
            "serial": (self.serial, 0, _MAX_INDEX),
            "private column": (self.private_columns, 0, _MAX_INDEX),
            "shared column": (self.shared_column, 0, _MAX_INDEX),
        }
        for name, (array, minimum, maximum) in valid_ranges.items():
            invalid_values = array[(array < minimum) | (array > maximum)]
            if len(invalid_values):
                raise ValueError(f"an entry's {name} is {invalid_values[0]}; expected {minimum} to {maximum}")

    def find_field_entries(self, structure: Structure, field: int) -> NDArray[np.intp]:
        """Find the entries in which a field has a factor.

        Args:
            structure: The structure whose blocks the entries belong to.
            field: The index of the field.

        Returns:
            The indices of those entries, in ascending order.
        """
        if field not in structure.private_fields:
            return np.arange(len(self.block) if field in structure.shared else 0)
        is_field = structure.block_fields[self.block] == structure.private_fields.index(field)
        return np.flatnonzero(is_field.any(axis=1))


def create_contiguous_entries(
    structure: Structure, blocks: NDArray, roles: NDArray, serials: NDArray, gradient_scales: NDArray
) -> Entries:
    """Create entries whose factors occupy consecutive columns of each field from column 1, as in a model file.

    Args:
        structure: The structure whose blocks the entries belong to.
        blocks: Each entry's block, of shape (entries,).
        roles: Each entry's `Role`, of shape (entries,).
        serials: Each entry's serial number, of shape (entries,).
        gradient_scales: Each entry's gradient multiplier, of shape (entries,).

    Returns:
        The entries, in the same order.
    """
    factor_fields = structure.block_fields[blocks].ravel()
    order = np.argsort(factor_fields, kind="stable")
    sorted_fields = factor_fields[order]
    rank_within_field = np.arange(len(order)) - np.searchsorted(sorted_fields, sorted_fields)
    private_columns = np.empty_like(order)
    private_columns[order] = 1 + rank_within_field
    shared_column = 1 + np.arange(len(blocks))
    return Entries(blocks, roles, serials, gradient_scales, private_columns.reshape(-1, 2), shared_column)
