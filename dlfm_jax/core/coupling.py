"""The coupling matrix: the symmetric dense weights of FwFM, over fields, and of FmFM, over entries."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from dlfm_jax.layout import Layout, Role


def create_initial_matrix(layout: Layout) -> Float[Array, "n n"]:
    """Create the coupling matrix with which the model equals an FM.

    Args:
        layout: The layout of a model that has a coupling matrix.

    Returns:
        Over fields, r_fg = 1 for f ≠ g. Over entries, the identity for each M_fg.
    """
    if layout.structure.coupling == "fields":
        return _compute_parameter_mask(layout).astype(jnp.float32)
    columns = layout.columns[:, 0]
    return (_compute_parameter_mask(layout) & (columns[:, None] == columns[None])).astype(jnp.float32)


def symmetrize_matrix(layout: Layout, weights: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Compute the matrix that a model reads. Both triangles of W receive equal gradients, so W stays symmetric.

    Args:
        layout: The layout of a model that has a coupling matrix.
        weights: The stored matrix W.

    Returns:
        (W + Wᵀ) / 2, with zeros for the elements that are not parameters.
    """
    return jnp.where(_compute_parameter_mask(layout), (weights + weights.T) / 2, 0.0)


def _compute_parameter_mask(layout: Layout) -> Bool[Array, "n n"]:
    """Return which elements of the matrix of `layout` are parameters: those that couple two different fields."""
    if layout.structure.coupling == "fields":
        return ~jnp.eye(len(layout.structure.shared), dtype=bool)
    is_live = jnp.asarray(layout.role == Role.LIVE)
    return is_live[:, None] & is_live[None] & (layout.block[:, None] != layout.block[None])
