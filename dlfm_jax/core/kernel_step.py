"""Running `core.steps` on the fused CPU kernel, for a `State` of NumPy arrays."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray

from dlfm_jax.core.kernel_programs import lower_loss, lower_optimizer
from dlfm_jax.core.state import Algorithm, Hyperparameters, State
from dlfm_jax.core.train_step import count_evidence_rows
from dlfm_jax.kernels.index_tables import FieldArrays, build_index_tables, get_address
from dlfm_jax.kernels.prediction import KernelPredictor
from dlfm_jax.kernels.schedule import Schedule
from dlfm_jax.kernels.simd import LANES
from dlfm_jax.kernels.training import KernelModel, train_batches
from dlfm_jax.kernels.update import Optimizer
from dlfm_jax.layout import Structure


def create_predictor(state: State) -> KernelPredictor:
    """Create the kernel's equivalent of `core.compute_logits`.

    Args:
        state: A model of NumPy arrays, whose terms follow from its `Structure` alone.

    Returns:
        A predictor that reads the tables of `state` without copying them.
    """
    _, entries = state.layout.get_entries()
    return KernelPredictor(state.layout.structure, entries, _get_field_arrays(state), state.bias)


class KernelTrainer:
    """Trains one state on the kernel, with a fixed layout and fixed hyperparameters.

    Args:
        algorithm: Supplies the optimizer. The kernel derives the model's terms from its `Structure`.
        hyper: The optimizer's settings.
        state: The model. Its tables are updated in place. Its other arrays are copied, and `get_state` returns them.
        batch_size: The number of rows in a batch.

    Raises:
        ValueError: If a table of `state` is read-only, or does not have the shape and dtype of its layout.
        LoweringError: If the kernel does not support `algorithm.optimizer`.
    """

    def __init__(self, algorithm: Algorithm, hyper: Hyperparameters, state: State, batch_size: int) -> None:
        layout = state.layout
        programs = lower_optimizer(algorithm, hyper)
        self._state = state
        self._slots, entries = layout.get_entries()
        field_arrays = _get_field_arrays(state)
        index_tables = build_index_tables(layout.structure, entries, field_arrays)
        optimizer = Optimizer(
            programs.update,
            programs.initialize,
            planes=_get_plane_addresses(state, field_arrays, plane_count=len(programs.update.outputs)),
            settings=_build_settings(hyper, programs.argument_names, len(field_arrays)),
            seed=int(np.asarray(hyper.seed)),
            version=max(int(layout.next_serial), 1),
        )
        self._model = KernelModel(
            index_tables,
            optimizer,
            *lower_loss(),
            bias_planes=_broadcast_to_lanes(jax.tree.leaves((state.bias, state.bias_optimizer_state))),
            bias_arguments=_broadcast_to_lanes([hyper.bias[name] for name in programs.argument_names]),
            has_bias=layout.structure.bias,
            evidence=np.array([state.evidence.benefit[self._slots], state.evidence.square[self._slots]], np.float32),
            evidence_weight=np.array(state.evidence.weight, np.float32),
            sample_size=count_evidence_rows(layout, batch_size),
        )

    def train(self, schedule: Schedule) -> Float[np.ndarray, " rows"]:
        """Train on a sequence of batches.

        Args:
            schedule: The rows, divided into batches.

        Returns:
            Each row's logit before the update of its batch.
        """
        return train_batches(self._model, schedule)

    def get_state(self) -> State:
        """Return the state after all calls of `train` so far. Its tables are not copied."""
        state = self._state
        sums = np.array([state.evidence.benefit, state.evidence.square])
        sums[:, self._slots] = self._model.evidence
        evidence = state.evidence.replace(benefit=sums[0], square=sums[1], weight=self._model.evidence_weight.copy())
        bias, *leaves = (np.array(plane[0]) for plane in self._model.bias_planes)
        bias_optimizer_state = jax.tree.unflatten(jax.tree.structure(state.bias_optimizer_state), leaves)
        return state.replace(bias=bias, bias_optimizer_state=bias_optimizer_state, evidence=evidence)


def _slice_by_field(structure: Structure, arrays: dict[str, Any]) -> list[Any]:
    """Return each field's rows of `arrays`, which has an array or None for each table."""
    views = {}
    for table_name, fields in structure.table_fields.items():
        array = arrays[table_name]
        starts = structure.get_row_starts(table_name).tolist()
        for field, start, stop in zip(fields, starts, starts[1:], strict=False):
            views[field] = None if array is None else array[start:stop]
    return [views[field] for field in range(len(views))]


def _get_field_arrays(state: State) -> list[FieldArrays]:
    """Return views of each field's weights and row versions in `state`."""
    structure = state.layout.structure
    weights = _slice_by_field(structure, {name: table.weights for name, table in state.tables.items()})
    versions = _slice_by_field(structure, {name: table.row_versions for name, table in state.tables.items()})
    return list(map(FieldArrays, weights, versions))


def _get_plane_addresses(
    state: State, field_arrays: list[FieldArrays], plane_count: int
) -> Int[np.ndarray, "fields planes"]:
    """Return the address of each field's rows in each plane of `state`, whose shapes must match `field_arrays`."""
    table_planes = {
        table_name: jax.tree.leaves((table.weights, table.optimizer_state))
        for table_name, table in state.tables.items()
    }
    addresses = np.empty((len(field_arrays), plane_count), np.int64)
    for plane_index in range(plane_count):
        plane_by_table = {table_name: planes[plane_index] for table_name, planes in table_planes.items()}
        if not all(plane.flags.writeable for plane in plane_by_table.values()):
            raise ValueError("a table is read-only; expected one from the numba backend's `init_state` or `from_host`")
        views = _slice_by_field(state.layout.structure, plane_by_table)
        for field, (view, arrays) in enumerate(zip(views, field_arrays, strict=True)):
            addresses[field, plane_index] = get_address(view, np.float32, arrays.weights.shape)
    return addresses


def _broadcast_to_lanes(numbers: list[ArrayLike]) -> NDArray[np.float32]:
    """Repeat each of the scalar `numbers` in every SIMD lane, giving the shape (numbers, LANES)."""
    return np.array(numbers, np.float32).reshape(-1, 1).repeat(LANES, axis=1)


def _build_settings(hyper: Hyperparameters, argument_names: tuple[str, ...], field_count: int) -> NDArray[np.float32]:
    """Return `Optimizer.settings`, with `hyper.linear` for column 0 and `hyper.factors` for the other columns."""
    settings = np.empty((field_count, 2, 2 + len(argument_names), LANES), np.float32)
    linear_settings = settings[:, :1, :, :1]  # A view of lane 0 of a row's first vector. It is written last.
    for group, destination in ((hyper.factors, settings), (hyper.linear, linear_settings)):
        group_settings = [group.l2, group.noise, *(group.optimizer[name] for name in argument_names)]
        for index, setting in enumerate(group_settings):
            destination[:, :, index] = np.asarray(setting).reshape(-1, 1, 1)
    return settings
