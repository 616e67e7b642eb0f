"""The traced description of a model: the entry in each slot, and the table columns that it reads."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from dlfm_jax.layout.entries import Entries
from dlfm_jax.layout.structure import Role, Structure


class FieldLocation(NamedTuple):
    """The table rows and columns that hold a field's weights.

    Attributes:
        table: The name of the table.
        rows: The rows of the field's fallback and values, without its spare rows.
        columns: The linear column, followed by one column for each of `slots`.
        slots: The slots in which the field has a factor.
    """

    table: str
    rows: slice
    columns: Int[np.ndarray, " n+1"]
    slots: Int[np.ndarray, " n"]


class Layout(struct.PyTreeNode):
    """The entry in each slot. The arrays are NumPy arrays on the host, and tracers under `jit`.

    Attributes:
        role: Each slot's `Role`.
        block: The block of each slot's entry.
        columns: The column that the entry reads in each of its block's private fields.
        serial: The entry's serial number. Serial numbers increase in order of allocation, and are never reused.
        gradient_scale: The multiplier of the gradients of the entry's weights. It is below 1 for an entry that a warm
            start adds to a trained model. None means all ones, and lets the step skip the multiplication.
        next_serial: The serial number of the next entry, which equals the number of entries allocated so far.
        spare_rows: For each field, the number of its last rows that are not yet assigned to a value.
        structure: The model's fields and blocks. Its `sizes` include the spare rows.
        width: The number of columns of the private table.
        searchable: Whether the layout has ever had a Greenhouse entry. If not, a step computes far fewer losses.
    """

    role: Int[Any, " slots"]
    block: Int[Any, " slots"]
    columns: Int[Any, "slots 2"]
    serial: Int[Any, " slots"]
    gradient_scale: Float[Any, " slots"] | None
    next_serial: Int[Any, ""]
    spare_rows: Int[Any, " fields"]
    structure: Structure = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    searchable: bool = struct.field(pytree_node=False, default=False)

    @property
    def used(self) -> Structure:
        """`structure` without the spare rows. Parameter counts and budgets are computed from it."""
        spare_rows = np.asarray(self.spare_rows)
        if not spare_rows.any():
            return self.structure
        used_sizes = self.structure.sizes - spare_rows
        return replace(self.structure, sizes=tuple(used_sizes.tolist()))

    def lengths(self) -> Int[np.ndarray, " blocks"]:
        """Return each block's number of live entries."""
        is_live = np.asarray(self.role) == Role.LIVE
        return np.bincount(np.asarray(self.block)[is_live], minlength=len(self.structure.blocks))

    def count_entries(self) -> int:
        """Return the number of live entries."""
        return int(self.lengths().sum())

    def count_parameters(self) -> int:
        """Return the number of live parameters, which excludes padding, the Greenhouse and the optimizer's state."""
        return self.used.count_parameters(self.lengths())

    def get_gradient_scales(self) -> Float[np.ndarray, " slots"]:
        """Return `gradient_scale` as a NumPy array, which is all ones if the attribute is None."""
        if self.gradient_scale is None:
            return np.ones(len(self.role), np.float32)
        return np.asarray(self.gradient_scale)

    def with_gradient_scales(self, scales: Float[np.ndarray, " slots"]) -> Self:
        """Replace the gradient multipliers.

        Args:
            scales: The multiplier of each slot. Those of free slots are ignored.

        Returns:
            The layout with these multipliers. Its `gradient_scale` is None if all of them are 1.
        """
        is_unscaled = (scales == 1) | (self.role == Role.FREE)
        if is_unscaled.all():
            return self.replace(gradient_scale=None)
        return self.replace(gradient_scale=np.where(is_unscaled, 1, scales).astype(np.float32))

    def get_table_shape(self, table_name: str) -> tuple[int, int]:
        """Return the shape of a table's weights.

        Args:
            table_name: A key of `Structure.table_fields`.

        Returns:
            The number of rows, including spare rows, and the number of columns.
        """
        row_count = sum(self.structure.sizes[field] for field in self.structure.table_fields[table_name])
        column_counts = {"private": self.width, "shared": 1 + len(self.role), "linear": 1}
        return row_count, column_counts[table_name]

    def locate_field(self, field: int, slots: Int[np.ndarray, " n"]) -> FieldLocation:
        """Locate a field's weights. The layout must be on the host.

        Args:
            field: The index of the field.
            slots: The slots of interest. Those in which the field has no factor are omitted from the result.

        Returns:
            The field's table, rows and columns. The columns are in the order of `slots`.
        """
        table_name = self.structure.get_table_name(field)
        index_in_table = self.structure.table_fields[table_name].index(field)
        first_row = int(self.structure.get_row_starts(table_name)[index_in_table])
        rows = slice(first_row, first_row + self.structure.sizes[field] - int(self.spare_rows[field]))
        if table_name == "private":
            matches, factor_indices = np.nonzero(self.structure.block_fields[self.block[slots]] == index_in_table)
            field_slots = slots[matches]
            factor_columns = self.columns[field_slots, factor_indices]
        else:
            field_slots = slots if table_name == "shared" else slots[:0]
            factor_columns = 1 + field_slots
        return FieldLocation(table_name, rows, np.r_[0, factor_columns], field_slots)

    def get_entries(self) -> tuple[Int[np.ndarray, " entries"], Entries]:
        """Return the indices of the occupied slots, and their entries."""
        slots = np.flatnonzero(np.asarray(self.role) != Role.FREE)
        entries = Entries(
            block=np.asarray(self.block)[slots],
            role=np.asarray(self.role)[slots],
            serial=np.asarray(self.serial)[slots],
            gradient_scale=self.get_gradient_scales()[slots],
            private_columns=np.asarray(self.columns)[slots],
            shared_column=1 + slots,
        )
        return slots, entries

    def compute_factor_indices(self) -> Int[Array, "slots 2"]:
        """Locate each slot's two factors in the concatenated vectors of the private fields.

        Returns:
            Indices into an axis of length `len(private_fields) * width`. The index of an absent factor, as in a free
            slot or a block with one field, is out of bounds.
        """
        fields = jnp.asarray(self.structure.block_fields)[self.block]
        fields = jnp.where((self.role == Role.FREE)[:, None], len(self.structure.private_fields), fields)
        return fields * self.width + self.columns

    def arrange_by_column(self, table_name: str, slot_values: Int[Any, " slots"]) -> Int[Any, "fields width"]:
        """Scatter one integer per slot to the table columns that the slot reads.

        Args:
            table_name: A key of `Structure.table_fields`.
            slot_values: The integer of each slot, such as its serial number.

        Returns:
            For each field of the table and each column, the integer of the slot that reads it: 0 for the linear
            column, and −1 for an unused one. It is a NumPy array if `slot_values` and the layout are on the host.
        """
        is_on_host = isinstance(slot_values, np.ndarray) and isinstance(self.role, np.ndarray)
        xp = np if is_on_host else jnp
        _, width = self.get_table_shape(table_name)
        shape = (len(self.structure.table_fields[table_name]), width)
        defaults = np.broadcast_to(np.where(np.arange(width) == 0, 0, -1).astype(np.int32), shape)
        slot_values = xp.where(self.role == Role.FREE, -1, slot_values)
        if table_name != "private":
            return xp.broadcast_to(xp.concatenate([defaults[0, :1], slot_values])[:width], shape)
        if not is_on_host:
            flat_defaults = jnp.asarray(defaults.ravel())
            return flat_defaults.at[self.compute_factor_indices()].set(slot_values[:, None], mode="drop").reshape(shape)
        arranged = np.append(defaults, defaults[:1], axis=0)  # The extra row receives the writes of absent factors.
        is_occupied = self.role != Role.FREE
        fields = self.structure.block_fields[self.block[is_occupied]]
        arranged[fields, self.columns[is_occupied]] = slot_values[is_occupied, None]
        return arranged[:-1]
