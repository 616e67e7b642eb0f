"""The optimizer, the initial values and the loss as programs of the CPU kernel, lowered from their JAX definitions."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float
from numpy.polynomial import Polynomial

from dlfm_jax.core.losses import log_loss
from dlfm_jax.core.state import Algorithm, Hyperparameters
from dlfm_jax.core.update import draw_signs
from dlfm_jax.kernels.backward import SERIES_ORDER
from dlfm_jax.kernels.lowering import LoweringError, evaluate_polynomial, lower_function
from dlfm_jax.kernels.programs import Program


class OptimizerPrograms(NamedTuple):
    """A lowered optimizer.

    Attributes:
        argument_names: The keyword arguments that build the transform, in the order in which the programs take them.
        update: `kernels.update.Optimizer.update`.
        initialize: `kernels.update.Optimizer.initialize`.
        initial_state: The value of each leaf of a new optimizer state.
    """

    argument_names: tuple[str, ...]
    update: Program
    initialize: Program
    initial_state: tuple[float, ...]


def lower_optimizer(algorithm: Algorithm, hyper: Hyperparameters) -> OptimizerPrograms:
    """Lower an optimizer to programs of the CPU kernel. The result is cached.

    Args:
        algorithm: Supplies the optimizer.
        hyper: Supplies the names of its keyword arguments. Their values are not read.

    Returns:
        The programs, which take those arguments as inputs.

    Raises:
        LoweringError: If the transform is not an element-wise function of float32 numbers with a constant initial
            state, or uses a primitive that the kernel lacks.
    """
    return _lower_optimizer(algorithm.optimizer, tuple(sorted(hyper.bias)))


@cache
def _lower_optimizer(
    optimizer: Callable[..., optax.GradientTransformation], argument_names: tuple[str, ...]
) -> OptimizerPrograms:
    """Lower `optimizer` as a function of its keyword arguments `argument_names`."""

    def build_transform(arguments: tuple[Array, ...]) -> optax.GradientTransformation:
        return optimizer(**dict(zip(argument_names, arguments, strict=True)))

    def initialize_planes(mean: Array, spread: Array, *inputs: Array) -> Any:
        """Map a mean, a spread, the four arguments of `draw_signs` and the optimizer's to a weight and its state."""
        weight = mean + spread * draw_signs(*inputs[:4])
        return weight, build_transform(inputs[4:]).init(weight)

    def update_planes(weight: Array, *inputs: Array) -> Any:
        """Map a weight, its state's leaves, its gradient and the optimizer's arguments to the new weight and state."""
        transform = build_transform(inputs[leaf_count + 1 :])
        state = jax.tree.unflatten(jax.tree.structure(transform.init(weight)), inputs[:leaf_count])
        update, state = transform.update(inputs[leaf_count], state, weight)
        return weight + update, state

    argument_dtypes = [np.float32] * len(argument_names)
    initialize_program = lower_function(initialize_planes, [np.float32] * 2 + [np.uint32] * 4 + argument_dtypes)
    leaves = [initialize_program.instructions[index] for index in initialize_program.outputs[1:]]
    if any(leaf.primitive != "constant" for leaf in leaves):
        raise LoweringError("the optimizer's initial state is not a constant")
    leaf_count = len(leaves)
    update_program = lower_function(update_planes, [np.float32] * (leaf_count + 2) + argument_dtypes)
    initial_state = tuple(leaf.number for leaf in leaves)
    return OptimizerPrograms(argument_names, update_program, initialize_program, initial_state)


@cache
def lower_loss() -> tuple[Program, Program]:
    """Return the programs `loss` and `series` of `kernels.training.KernelModel`, lowered from `log_loss`."""
    dtypes = [np.float32] * 2
    return lower_function(jax.value_and_grad(log_loss), dtypes), lower_function(compute_loss_derivatives, dtypes)


def compute_loss_derivatives(logit: Float[Array, ""], label: Float[Array, ""]) -> list[Float[Array, ""]]:
    """Differentiate `log_loss` repeatedly with respect to the logit.

    The first derivative is σ(z) − y. Each later one is a polynomial in σ(z), since σ′ = σ·(1 − σ).

    Args:
        logit: z.
        label: y.

    Returns:
        The first `SERIES_ORDER` derivatives.
    """
    derivatives = [jax.grad(log_loss)(logit, label)]
    probability = derivatives[0] + label
    polynomial = Polynomial([0, 1])
    for _ in range(SERIES_ORDER - 1):
        polynomial = polynomial.deriv() * Polynomial([0, 1, -1])
        derivatives.append(evaluate_polynomial(polynomial.coef.tolist(), probability))
    return derivatives
