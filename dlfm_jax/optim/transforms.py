"""The built-in optimizers, and the table of their names. In the equations, θ is a weight and g is its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike


def sgd(learning_rate: ArrayLike) -> optax.GradientTransformation:
    """Create stochastic gradient descent, the baseline of the FTRFL paper.

        θ ← θ − η·g

    Args:
        learning_rate: η. Unlike in `optax.sgd`, it may be an array with one step size for each coordinate.

    Returns:
        A stateless transform.
    """

    def compute_updates(gradients: optax.Updates, params: optax.Params | None) -> optax.Updates:
        return jax.tree.map(lambda g: -g * learning_rate, gradients)

    return optax.stateless(compute_updates)


class AdagradState(NamedTuple):
    """The state of `adagrad`.

    Attributes:
        squares: Σg² for each coordinate, with the structure and shapes of the parameters.
    """

    squares: optax.Updates


def adagrad(learning_rate: ArrayLike, initial_accumulator: ArrayLike = 0.1) -> optax.GradientTransformation:
    """Create AdaGrad (Duchi, Hazan and Singer).

        θ ← θ − η·g / √(n₀ + Σg²)

    The sum includes the current gradient. Unlike `optax.adagrad`, this keeps n₀ out of the state, so that a tuner can
    change it during training.

    Args:
        learning_rate: η.
        initial_accumulator: n₀, which must be positive.

    Returns:
        A transform whose state is an `AdagradState`.
    """

    def init_state(params: optax.Params) -> AdagradState:
        return AdagradState(jax.tree.map(jnp.zeros_like, params))

    def compute_updates(
        gradients: optax.Updates, state: AdagradState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, AdagradState]:
        squares = jax.tree.map(lambda n, g: n + g**2, state.squares, gradients)
        updates = jax.tree.map(
            lambda n, g: -g * learning_rate * jax.lax.rsqrt(n + initial_accumulator), squares, gradients
        )
        return updates, AdagradState(squares)

    return optax.GradientTransformation(init_state, compute_updates)


class OffsetAdagradState(NamedTuple):
    """The state of `offset_adagrad`.

    Attributes:
        magnitudes: Σ|g| for each coordinate, with the structure and shapes of the parameters.
    """

    magnitudes: optax.Updates


def offset_adagrad(
    learning_rate: ArrayLike, alpha: ArrayLike = 1.0, beta: ArrayLike = 0.5
) -> optax.GradientTransformation:
    """Create OFFSET's variant of AdaGrad (DLFM paper, II-B).

        θ ← θ − η₀·g / (α + (Σ|g|)^β)

    The sum includes the current gradient.

    Args:
        learning_rate: η₀.
        alpha: α, which bounds the first steps.
        beta: β, the exponent at which the step size decays.

    Returns:
        A transform whose state is an `OffsetAdagradState`.
    """

    def init_state(params: optax.Params) -> OffsetAdagradState:
        return OffsetAdagradState(jax.tree.map(jnp.zeros_like, params))

    def compute_updates(
        gradients: optax.Updates, state: OffsetAdagradState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, OffsetAdagradState]:
        magnitudes = jax.tree.map(lambda m, g: m + jnp.abs(g), state.magnitudes, gradients)
        updates = jax.tree.map(lambda m, g: -g * learning_rate / (m**beta + alpha), magnitudes, gradients)
        return updates, OffsetAdagradState(magnitudes)

    return optax.GradientTransformation(init_state, compute_updates)


class FtrlState(NamedTuple):
    """The state of `ftrl`. Both attributes have the structure and shapes of the parameters.

    Attributes:
        z: The adjusted sum of gradients of each coordinate whose weight is zero, and 0 for the others.
        n: Σg² for each coordinate.
    """

    z: optax.Updates
    n: optax.Updates


def ftrl(
    learning_rate: ArrayLike, beta: ArrayLike = 1.0, l1: ArrayLike = 0.0, l2: ArrayLike = 0.0
) -> optax.GradientTransformation:
    """Create per-coordinate FTRL-Proximal, with the step size α / (β + √n) (FTRFL paper, II-B and Eq. 4).

        z ← z + g − θ·(√(n + g²) − √n) / α
        n ← n + g²
        θ ← −sign(z)·max(|z| − λ₁, 0) / ((β + √n) / α + λ₂)

    It departs from these equations in two ways:

    - θ is unchanged while g is 0. Deriving θ from z = 0 would erase the random initial values of the factors, whose
      gradients would then stay 0.
    - If θ has been updated and is not 0, z is recovered from θ by inverting the last equation. This gives the same z
      under constant hyperparameters, and keeps θ continuous when they change or n is decayed.

    Args:
        learning_rate: α.
        beta: β, which bounds the first steps.
        l1: λ₁. A weight is exactly 0 while |z| ≤ λ₁.
        l2: λ₂.

    Returns:
        A transform whose state is an `FtrlState`. Its `update` raises ValueError if `params` is omitted.
    """

    def init_state(params: optax.Params) -> FtrlState:
        return FtrlState(z=jax.tree.map(jnp.zeros_like, params), n=jax.tree.map(jnp.zeros_like, params))

    def compute_denominator(n: Array) -> Array:
        return (jnp.sqrt(n) + beta) / learning_rate + l2

    def update_z(stored_z: Array, n: Array, g: Array, weight: Array) -> Array:
        is_recoverable = (weight != 0) & (n > 0)
        recovered_z = -weight * compute_denominator(n) - jnp.sign(weight) * l1
        z = jnp.where(is_recoverable, recovered_z, stored_z.clip(jnp.negative(l1), l1))
        return z + g - weight * (jnp.sqrt(n + g**2) - jnp.sqrt(n)) / learning_rate

    def update_weight(z: Array, n: Array, g: Array, weight: Array) -> Array:
        return jnp.where(g == 0, weight, -jnp.sign(z) * jnp.maximum(jnp.abs(z) - l1, 0.0) / compute_denominator(n))

    def compute_updates(
        gradients: optax.Updates, state: FtrlState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, FtrlState]:
        if params is None:
            raise ValueError(
                "params is None, but FTRL needs the current weights: call update(gradients, state, params)."
            )
        z = jax.tree.map(update_z, state.z, state.n, gradients, params)
        n = jax.tree.map(lambda n, g: n + g**2, state.n, gradients)
        new_params = jax.tree.map(update_weight, z, n, gradients, params)
        stored_z = jax.tree.map(lambda z, weight: jnp.where(weight == 0, z, 0.0), z, new_params)
        return jax.tree.map(jnp.subtract, new_params, params), FtrlState(z=stored_z, n=n)

    return optax.GradientTransformation(init_state, compute_updates)


OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adagrad": adagrad,
    "offset_adagrad": offset_adagrad,
    "ftrl": ftrl,
    "sgd": sgd,
}
"""The optimizer for each value of the config key `optimizer.name`. Model files store these names."""
