"""Initialising weights, and applying the optimizer to them.

At its first update, a stale weight starts from its field's fallback plus noise, and the fallback also receives its
gradient. Fallbacks thus train on first occurrences, and predict well for values that were never seen.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt32

from dlfm_jax.core.sharding import take_rows
from dlfm_jax.core.state import Algorithm, DenseWeights, Group, Hyperparameters, Table
from dlfm_jax.core.tables import (
    GatheredRows,
    Selection,
    UniqueRows,
    gather_rows,
    scatter_rows,
    select_fallbacks,
    sum_by_index,
)
from dlfm_jax.kernels.xla_columns import index_layout
from dlfm_jax.layout import Layout, Role

MIN_ACCUMULATOR = 1e-20
"""An accumulator this small changes no update, but tells FTRL that its weight is not a random initial value."""


def initialize_fallbacks(
    algorithm: Algorithm, hyper: Hyperparameters, layout: Layout, table_name: str, table: Table
) -> Table:
    """Initialise the fallbacks' stale weights, which are those of new entries, to mean ± spread.

    Args:
        algorithm: Supplies the optimizer.
        hyper: The distribution of the initial weights, and its seed.
        layout: The layout that has the new entries.
        table_name: A key of `Structure.table_fields`.
        table: The table `table_name`.

    Returns:
        The updated table. Its other rows are unchanged, and read the new weights as their fallback.
    """
    rows = gather_rows(table, layout, table_name, select_fallbacks(layout, table_name))
    settings = _broadcast_settings(hyper, layout, table_name, rows.selection)
    is_greenhouse = layout.arrange_by_column(table_name, layout.role) == Role.GREENHOUSE
    spread = settings.spread * jnp.where(is_greenhouse, settings.greenhouse_scale, 1.0)
    initial_weights = _draw_row_signs(hyper.seed, layout, table_name, rows) * spread + settings.mean
    rows = _reset_stale_weights(rows, initial_weights, algorithm.optimizer(**settings.optimizer))
    return scatter_rows(table, layout, rows, jnp.ones(len(rows.weights), bool))


def apply_sparse_update(
    algorithm: Algorithm,
    hyper: Hyperparameters,
    layout: Layout,
    table_name: str,
    table: Table,
    unique: UniqueRows,
    rows: GatheredRows,
    loss_gradients: Float[Array, "n width"],
) -> Table:
    """Apply the optimizer to the rows that occur in a batch, and to every fallback (DLFM paper, II-B).

    The optimizer receives g = s·(∂L/∂θ + λ·c·θ) for a weight θ, where s is its entry's gradient scale and c is its
    row's weighted number of occurrences. A fallback also receives the g of the stale weights of its field.

    Args:
        algorithm: Supplies the optimizer.
        hyper: The optimizer's settings, λ and the noise of initial values.
        layout: The model's layout.
        table_name: A key of `Structure.table_fields`.
        table: The table `table_name`.
        unique: The batch's rows.
        rows: The contents of `unique.selection`.
        loss_gradients: ∂L/∂θ for `rows.weights`, summed over the batch.

    Returns:
        The updated table.
    """
    fields = unique.selection.fields
    field_count = len(unique.fallback_indices)
    is_fallback = np.isin(np.arange(len(fields)), unique.fallback_indices)
    # Comparing with 0 would share the array of zeros that the occurrences are added to, and XLA would copy it.
    occurs = unique.occurrences >= np.finfo(np.float32).tiny
    settings = _broadcast_settings(hyper, layout, table_name, unique.selection)
    optimizer = algorithm.optimizer(**settings.optimizer)

    gradients = loss_gradients + settings.l2 * unique.occurrences[:, None] * rows.weights
    column_scales = index_layout(layout).column_scales
    if column_scales is not None:
        gradients *= take_rows(column_scales[table_name], fields)

    # Add the gradients of stale weights to their fallback's. Most rows have none, and are skipped by an index out of
    # bounds.
    has_stale_weights = occurs & (rows.versions < layout.next_serial.clip(1))
    fallback_fields = jnp.where(has_stale_weights, fields, field_count)
    fallback_gradients = sum_by_index(jnp.where(rows.is_stale, gradients, 0.0), fallback_fields, field_count)
    gradients += jnp.where(is_fallback[:, None], take_rows(fallback_gradients, fields), 0.0)

    initial_weights = rows.weights + settings.noise * _draw_row_signs(hyper.seed, layout, table_name, rows)
    rows = _reset_stale_weights(rows, initial_weights, optimizer)
    updates, optimizer_state = optimizer.update(gradients, rows.optimizer_state, rows.weights)
    rows = rows._replace(weights=rows.weights + updates, optimizer_state=optimizer_state)
    return scatter_rows(table, layout, rows, occurs | is_fallback)


def apply_dense_update(
    algorithm: Algorithm, settings: dict[str, ArrayLike], dense: DenseWeights, gradient: Float[Array, "..."]
) -> DenseWeights:
    """Apply the optimizer to the bias or the coupling matrix, which have no L2 term.

    Args:
        algorithm: Supplies the optimizer.
        settings: The optimizer's keyword arguments.
        dense: The weights and their optimizer state.
        gradient: ∂L/∂θ, with the shape of `dense.weights`.

    Returns:
        The updated weights and optimizer state.
    """
    updates, optimizer_state = algorithm.optimizer(**settings).update(gradient, dense.optimizer_state, dense.weights)
    return DenseWeights(dense.weights + updates, optimizer_state)


def create_warm_state(optimizer: optax.GradientTransformation, weights: Float[Array, "..."]) -> optax.OptState:
    """Create an optimizer state for weights that are not random initial values, and which FTRL must not reset.

    Args:
        optimizer: The optimizer.
        weights: The weights.

    Returns:
        `optimizer.init(weights)`, with `MIN_ACCUMULATOR` added to every floating-point leaf.
    """
    return jax.tree.map(
        lambda leaf: leaf + MIN_ACCUMULATOR if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf,
        optimizer.init(weights),
    )


def draw_signs(
    seed: Int[Any, "..."], field: Int[Any, "..."], value: Int[Any, "..."], serial: Int[Any, "..."]
) -> Float[Any, "..."]:
    """Compute the pseudo-random signs of initial weights as a hash, which does not depend on a table's shape.

    The arguments broadcast against each other, and may be JAX or NumPy arrays.

    Args:
        seed: The seed of the run.
        field: The index of the field in the model.
        value: The id of the value within its field.
        serial: The serial number of the entry.

    Returns:
        1 or −1 for each element.
    """
    key = np.uint32(0)
    for number in (seed, field, value, serial):
        key = _mix_bits(key, number)
    return (key >> 31).astype(np.float32) * 2 - 1


def _mix_bits(key: UInt32[Any, "..."], number: Int[Any, "..."]) -> UInt32[Any, "..."]:
    """Combine `number` with `key` by MurmurHash3's finaliser, which is cheap enough to run in every step."""
    bits = key + (number.astype(np.uint32) + 1) * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def _reset_stale_weights(
    rows: GatheredRows, initial_weights: Array, optimizer: optax.GradientTransformation
) -> GatheredRows:
    """Give the stale weights of `rows` their `initial_weights` and a new optimizer state."""

    def reset_leaf(initial: Array, stored: Array) -> Array:
        return jnp.where(rows.is_stale, initial, stored) if stored.ndim else stored

    weights = reset_leaf(initial_weights, rows.weights)
    optimizer_state = jax.tree.map(reset_leaf, optimizer.init(weights), rows.optimizer_state)
    return rows._replace(weights=weights, optimizer_state=optimizer_state)


def _broadcast_settings(hyper: Hyperparameters, layout: Layout, table_name: str, selection: Selection) -> Group:
    """Return the settings of each weight of `selection`: `hyper.linear` in column 0, `hyper.factors` elsewhere."""
    model_fields = _get_model_fields(layout, table_name, selection)
    is_linear = np.arange(layout.get_table_shape(table_name)[1])[None] == 0

    def select_by_row(setting: Array) -> Array:
        return take_rows(setting, model_fields)[:, None] if jnp.ndim(setting) else setting

    return jax.tree.map(
        lambda linear, factor: jnp.where(is_linear, select_by_row(linear), select_by_row(factor)),
        hyper.linear,
        hyper.factors,
    )


def _get_model_fields(layout: Layout, table_name: str, selection: Selection) -> Int[np.ndarray, " n"]:
    """Return the field of each row of `selection` as an index in the model, rather than in its table."""
    return np.array(layout.structure.table_fields[table_name], np.int32)[selection.fields]


def _draw_row_signs(seed: ArrayLike, layout: Layout, table_name: str, rows: GatheredRows) -> Float[Array, "n width"]:
    """Return `draw_signs` with `seed` for every weight of `rows`."""
    model_fields = jnp.asarray(_get_model_fields(layout, table_name, rows.selection))
    ids = rows.selection.indices - layout.structure.get_row_starts(table_name)[rows.selection.fields]
    return draw_signs(jnp.asarray(seed), model_fields[:, None], ids[:, None], rows.serials)
