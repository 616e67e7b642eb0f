"""Factorization machines (FTRFL paper, section II-A)."""

__lazy_modules__ = ["dlfm_jax.layout", "dlfm_jax.models.tokens"]

import numpy as np

from dlfm_jax.layout import Layout, Role, Structure
from dlfm_jax.models.tokens import ForwardOutput, Sides, Tokens, linear_term, sum_token_pairs


def structure(sizes: tuple[int, ...], k: int) -> Structure:
    """Describe an FM.

    Args:
        sizes: Each field's number of values, including its fallback.
        k: The initial number of factors.

    Returns:
        A structure with a single block of `k` entries. All fields are shared.
    """
    return Structure(sizes, blocks=((),), lengths=(k,), shared=tuple(range(len(sizes))))


def forward(layout: Layout, shared: Tokens) -> ForwardOutput:
    """Compute the terms of Σ_{i<j} ⟨v_i, v_j⟩ x_i x_j (FTRFL paper, Eq. 1).

    Every token is a separate feature, so two values of one field interact.

    Args:
        layout: The model's layout.
        shared: The tokens of all fields.

    Returns:
        The linear term, and ½((Σ v·x)² − Σ (v·x)²) for each factor.
    """
    vectors = shared.scale_by_values()
    return linear_term(layout, vectors), sum_token_pairs(vectors[:, :, 1:])


def sides(layout: Layout, ad_fields: tuple[int, ...], shared: Tokens) -> Sides:
    """Split the interactions between user fields and ad fields into a dot product.

    Args:
        layout: The model's layout, on the host.
        ad_fields: The indices of the ad fields.
        shared: The tokens of all fields.

    Returns:
        Σ v·x over the tokens of the user fields, and over those of the ad fields, for the live slots.
    """
    factors = shared.scale_by_values()[:, :, 1:][:, :, layout.role == Role.LIVE]
    is_ad = np.isin(shared.fields, ad_fields)
    return factors[:, ~is_ad].sum(axis=1), factors[:, is_ad].sum(axis=1)
