"""Sharding the first axis of arrays over a mesh of devices, and transferring a state to and from the host.

Without a mesh, each function is the corresponding single-device operation. If the mesh spans several processes, all of
them must make the same calls.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Int, Shaped
from numpy.typing import NDArray

from dlfm_jax.core.state import State

AXIS = "devices"
"""The name of the mesh's only axis."""
SHARDED = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()

_TRANSFER_CHUNK_BYTES = 1 << 26


def to_devices(state: State, mesh: Mesh | None = None) -> State:
    """Transfer a state from the host.

    Args:
        state: A state of NumPy arrays.
        mesh: Devices over which to shard the rows of every table. Its only axis is named `devices`.

    Returns:
        The state on `mesh`, with all other arrays replicated, or on the default device if `mesh` is None.
    """
    if mesh is None:
        return jax.device_put(state)

    def transfer_array(array: NDArray, is_sharded: bool) -> Array:
        if is_sharded:
            array = np.pad(array, [(0, -len(array) % mesh.size)] + [(0, 0)] * (array.ndim - 1))
        sharding = NamedSharding(mesh, SHARDED if is_sharded else REPLICATED)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))

    tables = jax.tree.map(lambda leaf: transfer_array(np.asarray(leaf), is_sharded=np.ndim(leaf) > 0), state.tables)
    replicated = jax.tree.map(lambda leaf: transfer_array(np.asarray(leaf), is_sharded=False), state.replace(tables={}))
    return replicated.replace(tables={table_name: table.replace(mesh=mesh) for table_name, table in tables.items()})


def to_host(state: State) -> State:
    """Transfer a state to the host. No device holds a whole sharded table during the transfer.

    Args:
        state: A state on one device or on a mesh.

    Returns:
        A state of NumPy arrays, without the mesh and its padding rows, so it does not depend on the devices.
    """
    if state.mesh is None:
        return jax.device_get(state)
    tables = {}
    for table_name, table in state.tables.items():
        row_count, _ = state.layout.get_table_shape(table_name)
        tables[table_name] = jax.tree.map(partial(_fetch_array, state.mesh, row_count), table).replace(mesh=None)
    return jax.device_get(state.replace(tables={})).replace(tables=tables)


def take_rows(array: ArrayLike, indices: ArrayLike) -> Array:
    """Gather rows of an unsharded array, without a bounds check.

    Args:
        array: An array of shape (length, ...).
        indices: Row indices of any shape, which must be in [0, length).

    Returns:
        `array[indices]`.
    """
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


@partial(jax.jit, static_argnums=0, inline=True)
def read_rows(mesh: Mesh | None, array: Array, indices: ArrayLike) -> Array:
    """Gather rows of a sharded array, by summing over devices that each return zeros for the others' rows.

    Args:
        mesh: The devices over which `array` is sharded, or None.
        array: An array of shape (length, ...).
        indices: Replicated row indices of any shape. Without a mesh, they must be in [0, length).

    Returns:
        `array[indices]`, replicated.
    """
    if mesh is None:
        return take_rows(array, indices)

    def read_shard(shard: Array, indices: ArrayLike) -> Array:
        local_indices = _localize_indices(shard, indices)
        rows = shard.at[local_indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jax.lax.psum(rows, AXIS)

    return jax.shard_map(read_shard, mesh=mesh, in_specs=(SHARDED, REPLICATED), out_specs=REPLICATED)(array, indices)


def write_rows(
    mesh: Mesh | None, array: Shaped[Array, "length *row"], indices: Int[Array, " n"], rows: Shaped[Array, "n *row"]
) -> Shaped[Array, "length *row"]:
    """Scatter rows to a sharded array. Each device writes its own shard.

    Args:
        mesh: The devices over which `array` is sharded, or None.
        array: The array to update.
        indices: Replicated row indices. Those out of bounds are dropped.
        rows: The replicated new rows.

    Returns:
        `array` with `rows` at `indices`.
    """
    if mesh is None:
        return array.at[indices].set(rows, mode="drop", wrap_negative_indices=False)

    def write_shard(shard: Array, indices: Array, rows: Array) -> Array:
        return write_rows(None, shard, _localize_indices(shard, indices), rows)

    in_specs = (SHARDED, REPLICATED, REPLICATED)
    return jax.shard_map(write_shard, mesh=mesh, in_specs=in_specs, out_specs=SHARDED)(array, indices, rows)


def shard_arrays[Tree](mesh: Mesh | None, tree: Tree) -> Tree:
    """Constrain arrays under `jit` to be sharded along their first axis.

    Args:
        mesh: The devices, or None for no constraint.
        tree: A pytree of arrays. Scalars are replicated.

    Returns:
        The constrained `tree`.
    """
    return jax.tree.map(lambda leaf: _constrain_sharding(mesh, leaf, SHARDED if leaf.ndim else REPLICATED), tree)


def replicate_arrays[Tree](mesh: Mesh | None, tree: Tree) -> Tree:
    """Constrain arrays under `jit` to be replicated on all devices.

    Args:
        mesh: The devices, or None for no constraint.
        tree: A pytree of arrays.

    Returns:
        The constrained `tree`.
    """
    return jax.tree.map(lambda leaf: _constrain_sharding(mesh, leaf, REPLICATED), tree)


def _constrain_sharding(mesh: Mesh | None, array: Array, spec: PartitionSpec) -> Array:
    """Constrain `array` to `spec`, unless `mesh` is None."""
    return array if mesh is None else jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def _localize_indices(shard: Array, indices: ArrayLike) -> Array:
    """Under `shard_map`, convert global row `indices` to indices into this device's `shard`."""
    return jnp.asarray(indices) - jax.lax.axis_index(AXIS) * len(shard)


def _fetch_array(mesh: Mesh, row_count: int, array: Array) -> NDArray:
    """Copy the first `row_count` rows of `array` to the host, in chunks if other processes of `mesh` hold some."""
    if not array.ndim:
        return np.asarray(array)
    if array.is_fully_addressable:
        return np.asarray(array)[:row_count]
    shard_rows = len(array) // mesh.size
    chunk_rows = min(max(_TRANSFER_CHUNK_BYTES * len(array) // array.nbytes, 1), shard_rows)
    host_array = np.empty((row_count, *array.shape[1:]), array.dtype)
    for start in range(0, row_count, chunk_rows):
        indices = np.arange(start, start + chunk_rows, dtype=np.int32)
        host_array[start : start + chunk_rows] = np.asarray(read_rows(mesh, array, indices))[: row_count - start]
    return host_array
