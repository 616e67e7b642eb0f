"""Field-weighted factorization machines (FwFM; the DLFM paper's reference 25)."""

__lazy_modules__ = ["dlfm_jax.layout", "dlfm_jax.models.tokens", "jax.numpy", "jaxtyping"]

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dlfm_jax.layout import Layout, Role, Structure
from dlfm_jax.models import fm
from dlfm_jax.models.tokens import ForwardOutput, Sides, Tokens, linear_term


def structure(sizes: tuple[int, ...], k: int) -> Structure:
    """Describe an FwFM.

    Args:
        sizes: Each field's number of values, including its fallback.
        k: The initial number of factors.

    Returns:
        The structure of an FM, with a coupling weight r_fg for each pair of fields.
    """
    return replace(fm.structure(sizes, k), coupling="fields")


def forward(layout: Layout, shared: Tokens, coupling: Float[Array, "fields fields"]) -> ForwardOutput:
    """Compute the terms of Σ_{f<g} r_fg ⟨v_f, v_g⟩ (DLFM paper, III).

    Args:
        layout: The model's layout.
        shared: The tokens of all fields.
        coupling: The symmetric matrix of the r_fg, with a zero diagonal.

    Returns:
        The linear term, and Σ_{f<g} r_fg v_f v_g for each factor.
    """
    vectors = shared.by_field()
    factors = vectors[:, :, 1:]
    coupled_factors = jnp.einsum("fg,ngk->nfk", coupling, factors, precision="highest")
    return linear_term(layout, vectors), (factors * coupled_factors).sum(axis=1) / 2


def sides(layout: Layout, ad_fields: tuple[int, ...], shared: Tokens, coupling: Float[Array, "fields fields"]) -> Sides:
    """Split the interactions between user fields and ad fields into a dot product.

    Args:
        layout: The model's layout, on the host.
        ad_fields: The indices of the ad fields.
        shared: The tokens of all fields.
        coupling: The symmetric matrix of the r_fg.

    Returns:
        Σ_f r_fg v_f over the user fields f, and v_g. Both are concatenated over the ad fields g.
    """
    factors = shared.by_field()[:, :, 1:][:, :, layout.role == Role.LIVE]
    is_ad = np.isin(range(len(coupling)), ad_fields)
    user_vectors = jnp.einsum("gf,nfk->ngk", coupling[np.ix_(is_ad, ~is_ad)], factors[:, ~is_ad], precision="highest")
    row_count = len(factors)
    return user_vectors.reshape(row_count, -1), factors[:, is_ad].reshape(row_count, -1)
