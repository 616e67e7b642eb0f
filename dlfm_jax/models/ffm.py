"""Field-aware factorization machines (DLFM paper, section VIII)."""

__lazy_modules__ = ["dlfm_jax.layout", "dlfm_jax.models.tokens"]

from itertools import combinations

import numpy as np

from dlfm_jax.layout import Layout, Role, Structure
from dlfm_jax.models.tokens import ForwardOutput, Sides, Tokens, block_products, linear_term


def structure(sizes: tuple[int, ...], k: int) -> Structure:
    """Describe an FFM.

    Args:
        sizes: Each field's number of values, including its fallback.
        k: The initial length of every block.

    Returns:
        A structure with one block for each pair of fields. All fields are private.
    """
    field_pairs = tuple(combinations(range(len(sizes)), 2))
    return Structure(sizes, blocks=field_pairs, lengths=(k,) * len(field_pairs))


def forward(layout: Layout, private: Tokens) -> ForwardOutput:
    """Compute the terms of Σ_{i<j} w(x)_{i,j} · w(x)_{j,i} (DLFM paper, Eq. 3).

    w(x)_{i,j} is the vector of field i for its interaction with field j. Unlike in libffm, two values of one field do
    not interact.

    Args:
        layout: The model's layout.
        private: The tokens of all fields.

    Returns:
        The linear term, and the product of each slot's two factors.
    """
    vectors = private.by_field()
    return linear_term(layout, vectors), block_products(layout, vectors)


def sides(layout: Layout, ad_fields: tuple[int, ...], private: Tokens) -> Sides:
    """Split the interactions between user fields and ad fields into a dot product.

    Args:
        layout: The model's layout, on the host.
        ad_fields: The indices of the ad fields.
        private: The tokens of all fields.

    Returns:
        The user factor and the ad factor of each live entry whose block has one field of each side.
    """
    vectors = private.by_field()
    factor_fields = layout.structure.block_fields[layout.block]
    is_ad = np.isin(factor_fields, ad_fields)
    has_both_sides = (layout.role == Role.LIVE) & (is_ad[:, 0] != is_ad[:, 1])
    user_mask = has_both_sides[:, None] & ~is_ad
    ad_mask = has_both_sides[:, None] & is_ad
    user_vectors = vectors[:, factor_fields[user_mask], layout.columns[user_mask]]
    ad_vectors = vectors[:, factor_fields[ad_mask], layout.columns[ad_mask]]
    return user_vectors, ad_vectors
