"""The full, leave-one-entry-out and Greenhouse LogLoss, in one pass (DLFM paper, V-B and V-C)."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.polynomial import Chebyshev, Polynomial

from dlfm_jax.layout import Role

_LOG1P_INTERPOLANT = Chebyshev.interpolate(lambda x: np.log1p(x) / x, deg=8, domain=[0, 1])
_LOG1P_COEFFICIENTS = _LOG1P_INTERPOLANT.convert(kind=Polynomial).coef[::-1].tolist()
"""The coefficients of a polynomial that approximates ln(1 + x) / x on [0, 1], in order of descending degree."""


class Losses(NamedTuple):
    """Each row's logit and losses.

    Attributes:
        logits: The live model's logit z.
        full: Its loss L.
        shifted: For a live slot i, the loss L₋ᵢ without its entry. For a Greenhouse slot j, the loss L₊ⱼ with its
            entry added. For a free slot, L.
    """

    logits: Float[Array, " rows"]
    full: Float[Array, " rows"]
    shifted: Float[Array, "rows slots"]


@jax.custom_jvp
def log_loss(logits: Float[Array, "*shape"], labels: Float[Array, "*#shape"]) -> Float[Array, "*shape"]:
    """Compute L = −y·ln σ(z) − (1 − y)·ln(1 − σ(z)), as max(z, 0) − y·z + ln(1 + e^−|z|) (DLFM paper, II-B).

    Search evaluates it for every slot of every row. ln(1 + x) is therefore a polynomial, which vectorises on CPU and
    is exact to float32 rounding, and the derivative reuses the exponential.

    Args:
        logits: z.
        labels: y, in [0, 1].

    Returns:
        L for each element, finite for any finite z.
    """
    odds = jnp.exp(-jnp.abs(logits))
    piecewise_linear_part = jnp.maximum(logits, 0) - logits * labels
    log1p_ratio = reduce(lambda total, coefficient: total * odds + coefficient, _LOG1P_COEFFICIENTS)  # Horner's rule.
    return piecewise_linear_part + odds * log1p_ratio


@log_loss.defjvp
def _differentiate_log_loss(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return `log_loss` at `primals`, and its derivative (σ(z) − y)·dz − z·dy for the `tangents` (dz, dy)."""
    logits, labels = primals
    logit_tangents, label_tangents = tangents
    odds = jnp.exp(-jnp.abs(logits))
    probabilities = jnp.where(logits > 0, 1.0, odds) / (1 + odds)
    return log_loss(logits, labels), (probabilities - labels) * logit_tangents - logits * label_tangents


def sum_live_terms(
    base: Float[Array, " rows"], terms: Float[Array, "rows slots"], role: Int[Array, " slots"]
) -> Float[Array, " rows"]:
    """Compute the logit z = base + Σ tᵢ, over the live slots i.

    Args:
        base: The part of z that belongs to no entry.
        terms: The term t of each slot. Those of other slots are ignored, even if they are not finite.
        role: The `Role` of each slot.

    Returns:
        The logit of each row.
    """
    return base + jnp.where((role == Role.LIVE)[None], terms, 0.0).sum(axis=1)


@jax.jit
def entry_losses(
    base: Float[Array, " rows"],
    terms: Float[Array, "rows slots"],
    role: Int[Array, " slots"],
    labels: Float[Array, " rows"],
) -> Losses:
    """Compute L = L(z), L₋ᵢ = L(z − tᵢ) for each live slot i, and L₊ⱼ = L(z + tⱼ) for each Greenhouse slot j.

    Args:
        base: The part of the logit z that belongs to no entry.
        terms: The term t of each slot.
        role: The `Role` of each slot.
        labels: The label of each row.

    Returns:
        The logits and the losses. Gradients reach the live model only through `full`, and a Greenhouse entry only
        through its own column of `shifted`.
    """
    logits = sum_live_terms(base, terms, role)
    removal_shifts = jnp.where((role == Role.LIVE)[None], -jax.lax.stop_gradient(terms), 0.0)
    shifts = jnp.where((role == Role.GREENHOUSE)[None], terms, removal_shifts)
    full_losses = log_loss(logits, labels)
    compute_row_losses = jax.vmap(lambda logit, row_shifts, label: log_loss(logit + row_shifts, label))
    shifted_losses = compute_row_losses(jax.lax.stop_gradient(logits), shifts, labels)
    return Losses(logits, full_losses, shifted_losses)


def compute_training_loss(
    losses: Losses, role: Int[Array, " slots"], weights: Float[Array, " rows"]
) -> Float[Array, ""]:
    """Compute the objective Σ w·(L + Σⱼ L₊ⱼ), over the rows and the Greenhouse slots j (V-C).

    Args:
        losses: The result of `entry_losses`.
        role: The `Role` of each slot.
        weights: The weight w of each row.

    Returns:
        A scalar. Its gradient trains the live model as if there were no Greenhouse, and each Greenhouse entry as if it
        alone had been added.
    """
    greenhouse_losses = jnp.where((role == Role.GREENHOUSE)[None], losses.shifted, 0.0).sum(axis=1)
    return jnp.sum(weights * (losses.full + greenhouse_losses))
