"""The training kernel: `core.step` over many batches, fused into one pass over each tile of rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.kernels.backward import backpropagate_tile
from dlfm_jax.kernels.compilation import compile_inline, compile_kernel
from dlfm_jax.kernels.forward import ForwardBuffers, allocate_forward_buffers, gather_tile, sum_live_terms
from dlfm_jax.kernels.index_tables import IndexTables
from dlfm_jax.kernels.memory import allocate_aligned
from dlfm_jax.kernels.programs import Program, count_outputs, run_program
from dlfm_jax.kernels.schedule import Schedule
from dlfm_jax.kernels.simd import (
    LANES,
    Vector,
    broadcast,
    load_bounded,
    load_integers,
    load_vector,
    store_bounded,
    store_vector,
)
from dlfm_jax.kernels.tiles import count_tiles
from dlfm_jax.kernels.update import Optimizer, scatter_tile, update_rows


class KernelModel(NamedTuple):
    """The arrays and programs that the training kernel reads and updates.

    Attributes:
        tables: The index tables. Every field has row versions.
        optimizer: The optimizer of the table rows.
        loss: Maps a logit and a label to the loss and its derivative.
        series: Maps a logit and a label to the first `SERIES_ORDER` derivatives of the loss.
        bias_planes: float32 of shape (planes, LANES): the bias, then its optimizer state, in every lane.
        bias_arguments: float32 of shape (arguments, LANES): the arguments of the bias's optimizer.
        has_bias: Whether the bias has a gradient.
        evidence: float32 of shape (2, entries), in the order of `Entries`: the summed benefits, and their squares.
        evidence_weight: float32 of any length. The weight of each sampled row is added to every element.
        sample_size: The number of leading rows of each batch that give evidence.
    """

    tables: IndexTables
    optimizer: Optimizer
    loss: Program
    series: Program
    bias_planes: NDArray[np.float32]
    bias_arguments: NDArray[np.float32]
    has_bias: bool
    evidence: NDArray[np.float32]
    evidence_weight: NDArray[np.float32]
    sample_size: int


class _Workspace(NamedTuple):
    """The buffers of one call of `train_batches`."""

    forward: ForwardBuffers
    gradient_sums: NDArray[np.float32]
    loss_sums: NDArray[np.float32]
    lanes: NDArray[np.float32]
    bias_addresses: NDArray[np.int64]


def train_batches(model: KernelModel, schedule: Schedule) -> NDArray[np.float32]:
    """Apply one training step for each batch of a schedule.

    Args:
        model: The model, whose weights, optimizer state and evidence are updated in place.
        schedule: The batches.

    Returns:
        Each row's logit before the update of its batch, of shape (rows,).

    Raises:
        TokenRangeError: If the schedule is for larger fields than the model has.
    """
    tables = model.tables
    schedule.tiles.require_sizes(tables.fields["size"])
    forward = allocate_forward_buffers(tables)
    workspace = _Workspace(
        forward,
        gradient_sums=allocate_aligned((schedule.sums_count, forward.rows.shape[1])),
        loss_sums=allocate_aligned((len(tables.entry_cells), LANES)),
        lanes=np.zeros(LANES, np.float32),
        bias_addresses=np.array([plane.ctypes.data for plane in model.bias_planes], np.int64),
    )
    logits = np.empty(schedule.tiles.row_count + LANES, np.float32)
    _train_batches(model, schedule, workspace, logits)
    return logits[: schedule.tiles.row_count]


@compile_kernel
def _train_batches(model: KernelModel, schedule: Schedule, workspace: _Workspace, logits: NDArray[np.float32]) -> None:
    """Train `model` on `schedule`, and write to `logits`, which has `LANES` elements of padding after the last row."""
    tables = model.tables
    tiles = schedule.tiles
    cells = workspace.forward.cells
    tile: Any = np.int64(0)  # For a literal 0, Numba would compile every callee a second time.
    for start in range(0, tiles.row_count, tiles.batch_size):
        bias_gradients = broadcast(0.0)
        sampled_weight = broadcast(0.0)
        for row in range(0, LANES * count_tiles(min(tiles.batch_size, tiles.row_count - start)), LANES):
            gather_tile(tables, tiles, tile, workspace.forward)
            tile_logits = sum_live_terms(tables, cells) + load_vector(model.bias_planes, 0)
            store_vector(logits, start + row, tile_logits)
            weights = load_vector(schedule.weights, LANES * tile)
            rows = (tile_logits, load_vector(schedule.labels, LANES * tile), weights)
            sample_count = model.sample_size - row
            sampled_weights = load_bounded(
                (np.int64(schedule.weights.ctypes.data),), LANES * tile, LANES * tile + max(sample_count, 0)
            )[0]
            sampled_weight += sampled_weights
            bias_gradients += backpropagate_tile(
                model.loss, model.series, tables, cells, rows, sampled_weights, sample_count > 0, workspace.loss_sums
            )
            scatter_tile(tables, schedule, tile, workspace.forward, workspace.gradient_sums)
            update_rows(tables, model.optimizer, schedule, tile, workspace.gradient_sums)
            tile += 1
        _update_bias(model, workspace, _sum_lanes(bias_gradients, workspace) if model.has_bias else np.float32(0))
        _add_evidence(model, workspace.loss_sums, _sum_lanes(sampled_weight, workspace))


@compile_inline
def _sum_lanes(vector: Vector, workspace: _Workspace) -> np.float32:
    """Sum the lanes of `vector` in a fixed order, through `workspace.lanes`."""
    store_vector(workspace.lanes, 0, vector)
    return _sum_half(workspace.lanes, 0) + _sum_half(workspace.lanes, LANES // 2)


@compile_inline
def _sum_half(numbers: NDArray[np.float32], start: int) -> np.float32:
    """Sum `numbers[start : start + 4]` pairwise."""
    return (numbers[start] + numbers[start + 1]) + (numbers[start + 2] + numbers[start + 3])


@compile_inline
def _update_bias(model: KernelModel, workspace: _Workspace, gradient: np.float32) -> None:
    """Apply the optimizer to the bias of `model`, for the batch's `gradient`."""
    addresses = load_integers(workspace.bias_addresses, 0, count_outputs(model.optimizer.update), 1, 0)
    inputs = load_bounded(addresses, 0, LANES) + (broadcast(gradient),)
    store_bounded(addresses, 0, LANES, run_program(model.optimizer.update, inputs, model.bias_arguments, 0))


@compile_inline
def _add_evidence(model: KernelModel, loss_sums: NDArray[np.float32], sampled_weight: np.float32) -> None:
    """Add a batch's `loss_sums` and `sampled_weight` to the evidence of `model`, and clear `loss_sums`."""
    for entry in range(len(loss_sums)):
        position = model.tables.entry_indices[entry]
        model.evidence[0, position] += _sum_half(loss_sums[entry], 0)
        model.evidence[1, position] += _sum_half(loss_sums[entry], LANES // 2)
        store_vector(loss_sums, LANES * entry, broadcast(0.0))
    for slot in range(len(model.evidence_weight)):
        model.evidence_weight[slot] += sampled_weight
