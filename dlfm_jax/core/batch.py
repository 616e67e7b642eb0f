"""The batch format of the pure functions."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Bool, Float, Int


class Batch(struct.PyTreeNode):
    """Rows of (field, id, value) tokens. A token is one occurrence of a field's value in a row.

    Every field has at least one token column. A multi-valued field has several, and a row with fewer values than
    columns is padded with tokens of value 0.

    Attributes:
        ids: Each token's table row within its field. 0, or any id out of range, selects the field's fallback.
        values: 1 for a category, the number or weight otherwise, and 0 for padding. None means all ones, and lets the
            step skip the multiplication.
        labels: 1 for a click and 0 for a non-click. For a row of many impressions, the fraction that was clicked.
        weights: Each row's weight. A row of weight 0 is predicted, but contributes no gradient.
        fields: The field of each token column.
    """

    ids: Int[Any, "*rows tokens"]
    values: Float[Any, "*rows tokens"] | None
    labels: Float[Any, "*rows"]
    weights: Float[Any, "*rows"]
    fields: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def row_count(self) -> int:
        """The length of the first axis. After `stacked`, that is the number of batches."""
        return len(self.labels)

    def get_token_mask(self) -> Bool[Any, "*rows tokens"]:
        """Return a mask that is true for each token that is not padding."""
        return np.ones(self.ids.shape, bool) if self.values is None else self.values != 0

    def take_rows(self, rows: slice | Int[np.ndarray, " n"]) -> Self:
        """Index the first axis of every array.

        Args:
            rows: A slice, or the indices to take.

        Returns:
            A batch of those rows.
        """
        return jax.tree.map(lambda array: array[rows], self)

    def select_fields(self, fields: tuple[int, ...]) -> Self:
        """Keep only the token columns of some fields.

        Args:
            fields: The fields to keep.

        Returns:
            A batch in which each field is renumbered to its index in `fields`.
        """
        columns = np.flatnonzero(np.isin(self.fields, fields))
        renumbered_fields = tuple(fields.index(self.fields[column]) for column in columns)
        column_index = to_slice_if_contiguous(columns)
        ids = self.ids[..., column_index]
        values = None if self.values is None else self.values[..., column_index]
        return self.replace(ids=ids, values=values, fields=renumbered_fields)

    def expand_fields(self, fields: tuple[int, ...], field_count: int) -> Self:
        """Invert `select_fields`, by adding one column of padding for each missing field.

        Args:
            fields: The original index of each of this batch's fields.
            field_count: The number of fields in the result.

        Returns:
            A batch with the original field indices, and its columns sorted by field.
        """
        missing_fields = sorted(set(range(field_count)) - set(fields))
        column_fields = np.array([*(fields[field] for field in self.fields), *missing_fields])
        order = np.argsort(column_fields, kind="stable")
        padding = [(0, 0), (0, len(missing_fields))]
        values = jnp.ones(self.ids.shape, jnp.float32) if self.values is None else self.values
        return self.replace(
            ids=jnp.pad(self.ids, padding)[:, order],
            values=jnp.pad(values, padding)[:, order],
            fields=tuple(column_fields[order].tolist()),
        )

    def pad_rows(self, row_count: int) -> Self:
        """Append rows of weight 0.

        Args:
            row_count: The number of rows in the result. It must be at least the current number.

        Returns:
            The padded batch, or this batch if it already has `row_count` rows.
        """
        if row_count == self.row_count:
            return self
        row_padding = (0, row_count - self.row_count)
        return jax.tree.map(lambda array: np.pad(array, [row_padding] + [(0, 0)] * (array.ndim - 1)), self)

    def stacked(self, batches: int, batch_size: int) -> Self:
        """Reshape the rows into a sequence of batches, as `core.steps` takes them.

        Args:
            batches: The number of batches.
            batch_size: The number of rows in each. Missing rows are padded with weight 0.

        Returns:
            A batch whose arrays have the leading axes (batches, batch_size).
        """
        padded = self.pad_rows(batches * batch_size)
        return jax.tree.map(lambda array: array.reshape(batches, batch_size, *array.shape[1:]), padded)


def to_slice_if_contiguous(indices: Int[np.ndarray, " n"]) -> slice | Int[np.ndarray, " n"]:
    """Convert consecutive indices to a slice, with which NumPy copies several times as fast.

    Args:
        indices: Indices into one axis.

    Returns:
        An equivalent slice if `indices` is a non-empty range with step 1, and otherwise `indices`.
    """
    is_contiguous = len(indices) > 0 and (np.diff(indices) == 1).all()
    return slice(indices[0], indices[-1] + 1) if is_contiguous else indices
