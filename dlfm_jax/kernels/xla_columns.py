"""Gathering the table columns that a traced layout assigns to its slots, in forms that XLA compiles efficiently."""

from dataclasses import fields

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from dlfm_jax.layout import Layout


class ColumnIndices(struct.PyTreeNode):
    """A selection of columns of a matrix, any of which may be absent.

    Attributes:
        indices: The index of each column; an arbitrary index in bounds for an absent one.
        is_present: Whether each column exists.
    """

    indices: Int[Array, " n"]
    is_present: Bool[Array, " n"]


class IndexedLayout(Layout, kw_only=True):
    """A layout with the index tables that are derived from it.

    XLA hoists no computation out of a loop, so a scan over batches computes these once, before it starts.

    Attributes:
        factor_columns: The column of every slot's first factor, then of every slot's second, in the concatenated
            vectors of the private fields.
        column_factors: Its inverse: for each of those columns, the factor that reads it.
        column_serials: For each table, the serial number of the entry in each field's columns: 0 for the linear
            weight, and −1 for an unused column.
        column_scales: For each table, the gradient scale of the same entries, and 1 in other columns. None if
            `gradient_scale` is None.
    """

    factor_columns: ColumnIndices
    column_factors: ColumnIndices
    column_serials: dict[str, Int[Array, "fields width"]]
    column_scales: dict[str, Float[Array, "fields width"]] | None


def index_layout(layout: Layout) -> IndexedLayout:
    """Compute the index tables of a layout.

    Args:
        layout: The model's layout. An `IndexedLayout` is returned unchanged.

    Returns:
        The same layout with its index tables.
    """
    if isinstance(layout, IndexedLayout):
        return layout
    table_names = list(layout.structure.table_fields)
    column_count = len(layout.structure.private_fields) * layout.width
    columns = layout.compute_factor_indices().T.ravel() if column_count else jnp.zeros(0, jnp.int32)
    factors = jnp.full(column_count, len(columns)).at[columns].set(jnp.arange(len(columns)), mode="drop")
    column_scales = None
    if layout.gradient_scale is not None:
        scales = jnp.pad(layout.gradient_scale, (1, 0), constant_values=1)
        slot_numbers = jnp.arange(1, len(scales), dtype=jnp.int32)
        column_scales = {name: scales[layout.arrange_by_column(name, slot_numbers).clip(0)] for name in table_names}
    return IndexedLayout(
        **{field.name: getattr(layout, field.name) for field in fields(layout)},
        factor_columns=_clip_indices(columns, column_count),
        column_factors=_clip_indices(factors, len(columns)),
        column_serials={name: layout.arrange_by_column(name, layout.serial) for name in table_names},
        column_scales=column_scales,
    )


@jax.custom_vjp
def multiply_factors(
    matrix: Float[Array, "rows columns"], factor_columns: ColumnIndices, column_factors: ColumnIndices
) -> Float[Array, "rows slots"]:
    """Multiply the two factors of each slot.

    Args:
        matrix: The concatenated vectors of the private fields.
        factor_columns: `IndexedLayout.factor_columns`.
        column_factors: `IndexedLayout.column_factors`, which only the backward pass reads.

    Returns:
        The product for each row and slot. An absent factor counts as 1.
    """
    return _multiply_factors_forward(matrix, factor_columns, column_factors)[0]


def _multiply_factors_forward(
    matrix: Array, factor_columns: ColumnIndices, column_factors: ColumnIndices
) -> tuple[Array, tuple[Array, ColumnIndices]]:
    """Return the result of `multiply_factors` for `matrix`, and the residuals of its backward pass."""
    factors = _gather_columns(matrix, factor_columns, 1.0).reshape(len(matrix), 2, -1)
    return factors[:, 0] * factors[:, 1], (factors, column_factors)


def _multiply_factors_backward(residuals: tuple[Array, ColumnIndices], cotangent: Array) -> tuple[Array, None, None]:
    """Propagate `cotangent` with a gather, where autodiff would scatter: at most one factor reads each column."""
    factors, column_factors = residuals
    factor_gradients = factors[:, ::-1] * cotangent[:, None]
    return _gather_columns(factor_gradients.reshape(len(factors), -1), column_factors, 0.0), None, None


multiply_factors.defvjp(_multiply_factors_forward, _multiply_factors_backward)


def _clip_indices(indices: Array, length: int) -> ColumnIndices:
    """Clip `indices` to an axis of `length` elements, and mark those that were out of bounds as absent."""
    return ColumnIndices(jnp.minimum(indices, length - 1).astype(np.min_scalar_type(length)), indices < length)


def _gather_columns(matrix: Float[Array, "rows n"], columns: ColumnIndices, fill_value: float) -> Array:
    """Return `matrix[:, columns.indices]`, with `fill_value` in absent columns."""

    def gather_slices() -> Array:
        return matrix.at[:, columns.indices].get(mode="promise_in_bounds")

    def gather_elements() -> Array:
        """On a GPU, `gather_slices` makes XLA transpose the batch's vectors and their gradients."""
        row_starts = jnp.arange(0, matrix.size, matrix.shape[1], dtype=jnp.uint32)
        return matrix.ravel().at[row_starts[:, None] + columns.indices[None]].get(mode="promise_in_bounds")

    def gather_without_fusion() -> Array:
        """On CPU, a fused gather prevents vectorisation. XLA cannot fuse across this condition, which always holds."""
        shape = (len(matrix), len(columns.indices))
        return jax.lax.cond(
            columns.indices[0] < matrix.shape[1], gather_elements, lambda: jnp.zeros(shape, matrix.dtype)
        )

    gathered = jax.lax.platform_dependent(cpu=gather_without_fusion, tpu=gather_slices, default=gather_elements)
    return jnp.where(columns.is_present[None], gathered, fill_value)
