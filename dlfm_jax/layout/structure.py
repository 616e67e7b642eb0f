"""The static description of a model: its fields and blocks. This module does not import JAX.

Weights are stored in up to three tables, each with one row for each value of its fields:

- A *private* field has columns only for the blocks that list it (OFFSET's user fields, all of FFM's).
- A *shared* field has a factor in every entry, in column `1 + slot` (OFFSET's ad fields, all of FM's).
- A *linear-only* field has no factors (OFFSET's frequency and recency).

Column 0 of every table is the linear weight. Row 0 of a field is its *fallback*, which is read for unknown values.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from math import comb
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

type Lengths = NDArray[np.integer] | tuple[int, ...]
"""The number of entries in each block, of shape (blocks,)."""


class Role(IntEnum):
    """The status of a slot. Model files and checkpoints store these numbers.

    Attributes:
        FREE: The slot holds no entry.
        LIVE: Its entry contributes to the logit.
        GREENHOUSE: Its entry is a candidate, which is trained but does not contribute to the logit.
    """

    FREE = 0
    LIVE = 1
    GREENHOUSE = 2


@dataclass(frozen=True)
class Structure:
    """A model's fields and blocks, and the initial length of each block. A field is identified by its index.

    Attributes:
        sizes: Each field's number of values, including its fallback.
        blocks: The private fields of each block: none, one or two.
        lengths: Each block's initial number of entries.
        shared: The fields that have a factor in every block.
        linear: Whether the private and shared fields have linear weights.
        bias: Whether the logit has a bias.
        linear_only: The fields that have a linear weight and no factors.
        coupling: What indexes the model's symmetric matrix of dense weights: the shared fields (FwFM) or the entries
            (FmFM). None if the model has no such matrix.
    """

    sizes: tuple[int, ...]
    blocks: tuple[tuple[int, ...], ...]
    lengths: tuple[int, ...]
    shared: tuple[int, ...] = ()
    linear: bool = True
    bias: bool = True
    linear_only: tuple[int, ...] = ()
    coupling: Literal["fields", "entries"] | None = None

    @cached_property
    def private_fields(self) -> tuple[int, ...]:
        """The fields that are neither shared nor linear-only."""
        return tuple(field for field in range(len(self.sizes)) if field not in self.shared + self.linear_only)

    @cached_property
    def table_fields(self) -> dict[str, tuple[int, ...]]:
        """The fields of each non-empty table, by table name. Checkpoints store the names."""
        fields_by_table = {"private": self.private_fields, "shared": self.shared, "linear": self.linear_only}
        return {table_name: fields for table_name, fields in fields_by_table.items() if fields}

    @cached_property
    def block_fields(self) -> NDArray[np.int32]:
        """The index in `private_fields` of each block's fields, of shape (blocks, 2).

        A block with fewer than two fields is padded with `len(private_fields)`.
        """
        field_indices = np.full((len(self.blocks), 2), len(self.private_fields), np.int32)
        for block, fields in enumerate(self.blocks):
            field_indices[block, : len(fields)] = [self.private_fields.index(field) for field in fields]
        return field_indices

    @cached_property
    def parameters_per_entry(self) -> NDArray[np.int64]:
        """The number of table weights in one entry of each block, of shape (blocks,)."""
        return np.array([sum(self.sizes[field] for field in fields + self.shared) for fields in self.blocks], np.int64)

    def with_linear_only(self, sizes: tuple[int, ...]) -> Self:
        """Append fields that have a linear weight and no factors (DLFM paper, II-B).

        Args:
            sizes: Each new field's number of values, including its fallback.

        Returns:
            A structure with the same blocks, and the new fields after the existing ones.
        """
        new_fields = tuple(range(len(self.sizes), len(self.sizes) + len(sizes)))
        return replace(self, sizes=self.sizes + sizes, linear_only=self.linear_only + new_fields)

    def get_table_name(self, field: int) -> str:
        """Find the table that stores a field.

        Args:
            field: The index of the field.

        Returns:
            A key of `table_fields`.
        """
        return next(table_name for table_name, fields in self.table_fields.items() if field in fields)

    def get_row_starts(self, table_name: str) -> NDArray[np.int32]:
        """Locate the fields in a table.

        Args:
            table_name: A key of `table_fields`.

        Returns:
            The first row of each of the table's fields, followed by the table's row count. Its shape is (fields + 1,).
        """
        field_sizes = [self.sizes[field] for field in self.table_fields[table_name]]
        return np.cumsum([0, *field_sizes]).astype(np.int32)

    def get_block_names(self, field_names: list[str]) -> list[list[str]]:
        """Name each block by its fields.

        Args:
            field_names: The name of each field.

        Returns:
            The names of each block's private fields. For a block without any, as in FM, those of the shared fields.
        """
        return [[field_names[field] for field in block or self.shared] for block in self.blocks]

    def has_linear_weight(self, field: int) -> bool:
        """Return whether column 0 of the field with index `field` contributes to the logit."""
        return self.linear or field in self.linear_only

    def count_parameters(self, lengths: Lengths) -> int:
        """Count the model's parameters for a choice of block lengths.

        Args:
            lengths: The number of entries in each block.

        Returns:
            The number of factors, coupling weights and linear weights, plus 1 if the model has a bias.
        """
        entry_counts = np.asarray(lengths, np.int64)
        factor_count = int(self.parameters_per_entry @ entry_counts)
        linear_count = sum(size for field, size in enumerate(self.sizes) if self.has_linear_weight(field))
        coupling_count = 0
        if self.coupling == "fields":
            coupling_count = comb(len(self.shared), 2)
        elif self.coupling == "entries":  # One weight for each pair of entries from different blocks.
            coupling_count = int(entry_counts.sum() ** 2 - entry_counts @ entry_counts) // 2
        return factor_count + coupling_count + linear_count + self.bias

    def count_required_columns(self, lengths: Lengths) -> int:
        """Count the factor columns that the private table needs.

        Args:
            lengths: The number of entries in each block.

        Returns:
            The maximum, over the private fields, of the total length of the blocks that list the field.
        """
        column_counts = np.bincount(self.block_fields.ravel(), np.repeat(lengths, 2), len(self.private_fields) + 1)
        return int(column_counts[:-1].max(initial=0))  # The last bin counts the padding of `block_fields`.
