"""Summing the gradients of each id over a batch, and applying the optimizer to its table row."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.kernels.compilation import compile_function, compile_inline
from dlfm_jax.kernels.forward import ForwardBuffers, locate_weights, prefetch_rows, read_weights
from dlfm_jax.kernels.index_tables import IndexTables
from dlfm_jax.kernels.programs import Program, count_outputs, run_program
from dlfm_jax.kernels.schedule import Schedule
from dlfm_jax.kernels.simd import (
    LANES,
    Vector,
    as_int32_pointer,
    broadcast,
    broadcast_lanes,
    load_bounded,
    load_integers,
    load_transposed,
    load_vector,
    multiply_unfused,
    select_at_least,
    store_bounded,
    store_vector,
)

L2, NOISE, OPTIMIZER_ARGUMENTS = range(3)
"""The positions in the third axis of `Optimizer.settings`."""
_PREFETCH_DISTANCE = 6


class Optimizer(NamedTuple):
    """The optimizer of a model's table rows. A *plane* is a field's weights, or one leaf of their optimizer state.

    Attributes:
        update: Maps the planes, the gradient and the optimizer's arguments to the new planes.
        initialize: Maps a mean, a spread, a seed, a field, an id, a serial and those arguments to initial planes.
        planes: The address of each plane, of shape (fields, planes).
        settings: float32 of shape (fields, 2, settings, LANES): those of a row's first vector, then of its others.
        seed: The seed of the initial values.
        version: The version that an updated row gets.
    """

    update: Program
    initialize: Program
    planes: NDArray[np.int64]
    settings: NDArray[np.float32]
    seed: int
    version: int


@compile_function
def scatter_tile(tables: IndexTables, schedule: Schedule, tile: int, buffers: ForwardBuffers, sums: NDArray) -> None:
    """Add the gradient of each token of a tile to the gradient sums of its id.

    Args:
        tables: The model's index tables.
        schedule: The tokens, and the row of `sums` for each.
        tile: The index of the tile.
        buffers: The thread's workspace, whose cells must hold their gradients.
        sums: The gradient sums, of shape (schedule.sums_count, width).
    """
    tiles = schedule.tiles
    sums_address = np.int64(sums.ctypes.data)
    cells = buffers.cells
    stop = np.int64(tiles.starts[tile + 1])
    for vector in range(np.int64(tiles.starts[tile]), stop):
        field = tables.fields[tiles.fields[np.uint64(vector)]]
        width = field["width"]
        targets = load_integers(schedule.token_sums, LANES * vector, LANES, sums.strides[0], sums_address)
        values = broadcast_lanes(load_vector(tiles.values, LANES * vector))
        first_cell = field["first_cell"]
        first_square_cell = field["first_square_cell"]
        if not first_square_cell:
            for column in range(0, width, LANES):
                gradients = _load_cells(cells, first_cell + column)
                for lane in range(LANES):
                    _add_vector(targets[lane], column, values[lane] * gradients[lane])
            continue
        addresses = locate_weights(tables, tiles, vector, buffers)
        for column in range(0, width, LANES):
            gradients = _load_cells(cells, first_cell + column)
            square_gradients = _load_cells(cells, first_square_cell + column)
            weights = load_bounded(addresses, column, width)
            for lane in range(LANES):
                # If all other tokens' factors are 0, the gradient must be exactly 0. On any other gradient, FTRL
                # discards the initial weight.
                self_gradient = multiply_unfused(values[lane] * weights[lane] * broadcast(2.0), square_gradients[lane])
                _add_vector(targets[lane], column, values[lane] * (gradients[lane] + self_gradient))


@compile_inline
def _load_cells(cells: NDArray, first_cell: int) -> tuple[Vector, ...]:
    """Return the `LANES` consecutive `cells` from `first_cell`, transposed to a vector for each row of the tile."""
    return load_transposed(cells, LANES * first_cell, LANES * (first_cell + 1))


@compile_inline
def _add_vector(address: int | np.int64, offset: int, vector: Vector) -> None:
    """Add `vector` to the vector at `offset` from `address`."""
    store_vector(address, offset, load_vector(address, offset) + vector)


@compile_function
def update_rows(tables: IndexTables, optimizer: Optimizer, schedule: Schedule, tile: int, sums: NDArray) -> None:
    """Apply the optimizer to the table rows that are due after a tile, and clear their gradient sums.

    Args:
        tables: The model's index tables. Every field must have row versions.
        optimizer: The optimizer, and the addresses of the weights and the state that it updates.
        schedule: The updates that follow each tile.
        tile: The index of the tile.
        sums: The gradient sums, of shape (schedule.sums_count, width).
    """
    plane_count = count_outputs(optimizer.update)
    settings_length = LANES * optimizer.settings.shape[2]
    last_position = np.int64(schedule.update_starts[len(schedule.update_starts) - 1]) - 1
    for position in range(np.int64(schedule.update_starts[tile]), np.int64(schedule.update_starts[tile + 1])):
        upcoming = schedule.updates[np.uint64(np.minimum(position + _PREFETCH_DISTANCE, last_position))]
        upcoming_field = tables.fields[upcoming["field"]]
        offset = upcoming["id"] * upcoming_field["row_bytes"]
        if plane_count > 1:
            addresses = load_integers(optimizer.planes, upcoming["field"] * plane_count, plane_count, 1, offset)
            prefetch_rows(addresses, 1, upcoming_field["width"])

        update = schedule.updates[np.uint64(position)]
        index = np.int64(update["field"])
        field = tables.fields[update["field"]]
        occurrences = update["occurrences"]
        if update["id"] and not occurrences > 0:
            continue
        addresses = load_integers(
            optimizer.planes, index * plane_count, plane_count, 1, update["id"] * field["row_bytes"]
        )
        gradient_sums = np.int64(sums.ctypes.data) + update["sums"] * sums.strides[0]
        versions = as_int32_pointer(field["versions"])
        if versions[update["id"]] <= field["newest_serial"]:
            _initialize_stale_weights(tables, optimizer, update, addresses, gradient_sums, sums)
            occurrences = np.float32(0)
        versions[update["id"]] = optimizer.version
        width = field["width"]
        first_cell = field["first_cell"]
        settings = 2 * index * settings_length
        for column in range(0, width, LANES):
            planes = load_bounded(addresses, column, width)
            penalties = load_vector(optimizer.settings, settings + LANES * L2) * broadcast(occurrences)
            gradients = load_vector(gradient_sums, column) + penalties * planes[0]
            gradients *= load_vector(tables.cell_scales, first_cell + column)
            arguments = settings + LANES * OPTIMIZER_ARGUMENTS
            planes = run_program(optimizer.update, planes + (gradients,), optimizer.settings, arguments)
            store_bounded(addresses, column, width, planes)
            store_vector(gradient_sums, column, broadcast(0.0))
            settings = (2 * index + 1) * settings_length


@compile_inline
def _initialize_stale_weights(
    tables: IndexTables,
    optimizer: Optimizer,
    update: np.void,
    addresses: tuple[int, ...],
    gradient_sums: int,
    sums: NDArray,
) -> None:
    """Initialise the stale weights of the row of `update`, whose planes are at `addresses`.

    They become the fallback's weights plus noise, and their gradients are added to the fallback's row of `sums`. The L2
    term is that of the weights as they were read, so it is added to `gradient_sums` here.
    """
    index = np.int64(update["field"])
    field = tables.fields[update["field"]]
    version = as_int32_pointer(field["versions"])[update["id"]]
    fallback_sums = np.int64(sums.ctypes.data) + index * sums.strides[0]
    keys = (broadcast(optimizer.seed), broadcast(index), broadcast(update["id"]))
    for column in range(0, field["width"], LANES):
        settings = LANES * optimizer.settings.shape[2] * (2 * index + (column > 0))
        weights = read_weights(tables, field, addresses[0], version, column)
        penalties = load_vector(optimizer.settings, settings + LANES * L2) * broadcast(update["occurrences"])
        gradients = load_vector(gradient_sums, column) + penalties * weights
        store_vector(gradient_sums, column, gradients)
        serials = load_vector(tables.cell_serials, field["first_cell"] + column)
        stale_gradients = select_at_least(serials, broadcast(version), gradients, broadcast(0.0))
        _add_vector(fallback_sums, column, stale_gradients)
        inputs = (weights, load_vector(optimizer.settings, settings + LANES * NOISE)) + keys + (serials,)
        initial_planes = run_program(
            optimizer.initialize, inputs, optimizer.settings, settings + LANES * OPTIMIZER_ARGUMENTS
        )
        planes = select_at_least(
            serials, broadcast(version), initial_planes, load_bounded(addresses, column, field["width"])
        )
        store_bounded(addresses, column, field["width"], planes)
