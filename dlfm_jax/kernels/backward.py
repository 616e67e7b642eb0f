"""The backward pass over one tile: each entry's loss difference, and the gradient of every cell."""

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.kernels.compilation import compile_function, compile_inline
from dlfm_jax.kernels.forward import compute_term
from dlfm_jax.kernels.index_tables import LIVE, PAIR, TRIPLE, IndexTables
from dlfm_jax.kernels.programs import Program, run_program
from dlfm_jax.kernels.simd import (
    LANES,
    Vector,
    add_halves,
    broadcast,
    is_any_greater,
    load_integers,
    load_vector,
    store_vector,
)

SERIES_ORDER = 6
_SERIES_RADIUS = 0.25
"""For a term within this, the loss's Taylor series is exact to float32 rounding, and needs no exponential."""


@compile_function
def backpropagate_tile(
    loss: Program,
    series: Program,
    tables: IndexTables,
    cells: NDArray[np.float32],
    rows: tuple[Vector, Vector, Vector],
    sampled_weights: Vector,
    is_sampled: bool,
    loss_sums: NDArray[np.float32],
) -> Vector:
    """Replace each cell of a tile by its gradient, and add the tile's loss differences to `loss_sums`.

    Args:
        loss: Maps a logit and a label to the loss and its derivative.
        series: Maps a logit and a label to the first `SERIES_ORDER` derivatives of the loss.
        tables: The model's index tables.
        cells: The cells of the forward pass, of shape (cells, LANES).
        rows: The logits, the labels and the row weights.
        sampled_weights: The row weights, with 0 for rows that are excluded from the loss differences.
        is_sampled: Whether any row is included in the loss differences. It must be true if there is a Greenhouse.
        loss_sums: Of shape (entries, LANES). The first half of each entry's vector sums its weighted loss differences,
            and the second half their squares.

    Returns:
        The gradient of the weighted loss with respect to each row's logit.
    """
    logits, labels, weights = rows
    full_loss, residuals = run_program(loss, (logits, labels), 0, 0)
    derivatives = run_program(series, (logits, labels), 0, 0)
    gradients = weights * residuals
    entry_cells = tables.entry_cells
    limit = broadcast(_SERIES_RADIUS**2)
    for segment in range(len(tables.segments)):
        start, stop, kind, role = load_integers(tables.segments, 4 * segment, 4, 1, 0)
        if not is_sampled:
            for entry in range(start, stop):
                _differentiate_term(kind, entry_cells, entry, cells, gradients)
        elif role == LIVE:
            for entry in range(start, stop):
                term = compute_term(kind, entry_cells, entry, cells)
                _differentiate_term(kind, entry_cells, entry, cells, gradients)
                if is_any_greater(term * term, limit):
                    differences = run_program(loss, (logits - term, labels), 0, 0)[0] - full_loss
                else:
                    differences = _sum_series(derivatives[:-1], broadcast(-0.0) - term)
                _add_difference(loss_sums, entry, sampled_weights * differences)
        else:
            for entry in range(start, stop):
                term = compute_term(kind, entry_cells, entry, cells)
                if is_any_greater(term * term, limit):
                    shifted_loss, shifted_residuals = run_program(loss, (logits + term, labels), 0, 0)
                    differences = shifted_loss - full_loss
                else:
                    differences = _sum_series(derivatives[:-1], term)
                    shifted_residuals = residuals + _sum_series(derivatives[1:], term)
                _differentiate_term(kind, entry_cells, entry, cells, weights * shifted_residuals)
                _add_difference(loss_sums, entry, broadcast(-1.0) * sampled_weights * differences)
    for cell in tables.linear_cells:
        store_vector(cells, cell, gradients)
    for cell in tables.unused_cells:
        store_vector(cells, cell, broadcast(0.0))
    return gradients


@compile_inline
def _sum_series(derivatives: tuple[Vector, ...], shift: Vector) -> Vector:
    """Return f(z + `shift`) − f(z), given the first five `derivatives` of f at z."""
    total = derivatives[4] * broadcast(1 / 120)
    total = total * shift + derivatives[3] * broadcast(1 / 24)
    total = total * shift + derivatives[2] * broadcast(1 / 6)
    total = total * shift + derivatives[1] * broadcast(1 / 2)
    return (total * shift + derivatives[0]) * shift


@compile_inline
def _differentiate_term(kind: int, entry_cells: NDArray, entry: int, cells: NDArray, gradients: Vector) -> None:
    """Replace the `cells` of `entry` by `gradients` times its term's derivatives. No two entries share a cell."""
    first_cell, second_cell, third_cell = load_integers(entry_cells, 3 * entry, 3, 1, 0)
    first = load_vector(cells, first_cell)
    second = load_vector(cells, second_cell)
    if kind == PAIR:
        store_vector(cells, first_cell, gradients * second)
        store_vector(cells, second_cell, gradients * first)
    elif kind == TRIPLE:
        scaled_third = gradients * load_vector(cells, third_cell)
        store_vector(cells, first_cell, scaled_third * second)
        store_vector(cells, second_cell, scaled_third * first)
        store_vector(cells, third_cell, gradients * (first * second))
    else:
        store_vector(cells, first_cell, gradients * first)
        store_vector(cells, second_cell, gradients * broadcast(-0.5))


@compile_inline
def _add_difference(loss_sums: NDArray, entry: int, differences: Vector) -> None:
    """Add `differences` and their squares to the two halves of the vector of `entry` in `loss_sums`."""
    offset = LANES * entry
    store_vector(loss_sums, offset, load_vector(loss_sums, offset) + add_halves(differences, differences * differences))
