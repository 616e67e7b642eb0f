"""Operations on a whole state, which run between cycles. Unlike a step, each one reads every table row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from dlfm_jax.core.sharding import replicate_arrays
from dlfm_jax.core.state import State, Table
from dlfm_jax.core.update import MIN_ACCUMULATOR, create_warm_state


@jax.jit
def clone_state(state: State) -> State:
    """Copy a state, typically before passing it to a function that donates its buffers.

    Args:
        state: The state to copy.

    Returns:
        A state that shares no buffer with `state`.
    """
    return jax.tree.map(jnp.copy, state)


@partial(jax.jit, donate_argnames="buffers", keep_unused=True)
def clone_state_into(buffers: dict[str, Table], state: State) -> State:
    """Copy a state into existing memory, which is faster than allocating new tables.

    Args:
        buffers: Tables with the shapes of `state.tables`. They are donated.
        state: The state to copy.

    Returns:
        A state that shares no buffer with `state`.
    """
    return clone_state(state)


@jax.jit
def compute_max_abs_weight(state: State) -> Float[Array, ""]:
    """Compute max |θ|, which training compares with a threshold to detect divergence (DLFM paper, footnote 5).

    Args:
        state: The model.

    Returns:
        The maximum over the tables and the coupling matrix, or infinity if any number in `state` is not finite. The
        bias is excluded from the maximum, because it is large whenever clicks are rare.
    """
    matrices = [table.weights for table in state.tables.values()]
    if state.coupling is not None:
        matrices.append(state.coupling.weights)
    float_leaves = [leaf for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    # 0·x is NaN unless x is finite. Unlike `isfinite`, this does not allocate an array of the table's size.
    is_finite = sum((leaf * 0).sum() for leaf in float_leaves) == 0
    maximum = jnp.array([jnp.maximum(matrix.max(initial=0), -matrix.min(initial=0)) for matrix in matrices]).max()
    return replicate_arrays(state.mesh, jnp.where(is_finite, maximum, jnp.inf))


@partial(jax.jit, donate_argnames="state")
def decay_accumulators(state: State, factor: ArrayLike) -> State:
    """Scale the optimizer's accumulators, so that the step size does not decrease indefinitely.

    Args:
        state: The model. Its buffers are donated.
        factor: The scalar multiplier, in [0, 1].

    Returns:
        The state with the same weights, and `decay_sums` of each accumulator.
    """

    def decay_optimizer_state(weights: Array, optimizer_state: optax.OptState) -> optax.OptState:
        return jax.tree.map(lambda sums: decay_sums(sums, factor), optimizer_state)

    return _map_optimizer_states(state, decay_optimizer_state)


def decay_sums(sums: Float[Any, "*shape"], factor: ArrayLike) -> Float[Any, "*shape"]:
    """Scale accumulators without letting a nonzero one reach zero.

    Args:
        sums: A JAX or NumPy array.
        factor: The scalar multiplier.

    Returns:
        `sums * factor`. Where its magnitude would be at most `MIN_ACCUMULATOR`, `sums` clipped to that magnitude.
    """
    xp = sums.__array_namespace__()
    is_above_minimum = abs(sums) * factor > MIN_ACCUMULATOR
    return xp.where(is_above_minimum, sums * factor, sums.clip(-MIN_ACCUMULATOR, MIN_ACCUMULATOR)).astype(sums.dtype)


def replace_optimizer(state: State, optimizer: optax.GradientTransformation) -> State:
    """Prepare a trained model for a different optimizer.

    Args:
        state: The model.
        optimizer: The new optimizer.

    Returns:
        The state with the same weights, and `create_warm_state` of `optimizer` in place of each optimizer state.
    """
    return _map_optimizer_states(state, lambda weights, _: create_warm_state(optimizer, weights))


def _map_optimizer_states(state: State, function: Callable[[Array, optax.OptState], optax.OptState]) -> State:
    """Replace each optimizer state in `state` with `function(weights, optimizer_state)`."""
    tables = {
        table_name: table.replace(optimizer_state=function(table.weights, table.optimizer_state))
        for table_name, table in state.tables.items()
    }
    coupling = state.coupling
    if coupling is not None:
        coupling = coupling._replace(optimizer_state=function(coupling.weights, coupling.optimizer_state))
    bias_optimizer_state = function(state.bias, state.bias_optimizer_state)
    return state.replace(tables=tables, coupling=coupling, bias_optimizer_state=bias_optimizer_state)
