"""OFFSET: the dot product of a user vector and an ad vector (DLFM paper, section II)."""

__lazy_modules__ = ["dlfm_jax.layout", "dlfm_jax.models.tokens"]

from itertools import combinations

from dlfm_jax.layout import Layout, Role, Structure
from dlfm_jax.models.tokens import ForwardOutput, Sides, Tokens, block_products, linear_term


def structure(sizes: tuple[int, ...], ad_fields: tuple[int, ...], k_single: int, k_pair: int) -> Structure:
    """Describe an OFFSET model (DLFM paper, II-A and footnote 2).

    Args:
        sizes: Each field's number of values, including its fallback.
        ad_fields: The indices of the ad fields. All other fields are user fields.
        k_single: The initial length of the block of one user field.
        k_pair: The initial length of the block of a pair of user fields.

    Returns:
        A structure with one block for each user field and each pair of user fields. The ad fields are shared.
    """
    single_blocks = [(field,) for field in range(len(sizes)) if field not in ad_fields]
    pair_blocks = [left + right for left, right in combinations(single_blocks, 2)]
    lengths = (k_single,) * len(single_blocks) + (k_pair,) * len(pair_blocks)
    return Structure(sizes, blocks=(*single_blocks, *pair_blocks), lengths=lengths, shared=tuple(sorted(ad_fields)))


def forward(layout: Layout, private: Tokens, shared: Tokens) -> ForwardOutput:
    """Compute the terms of ν_u · ν_a (DLFM paper, Eq. 1 and II-A).

    The user vector is ν_u = Π_f ṽ_u^f, where ṽ_u^f is the vector of user field f, extended with ones in the blocks
    that do not list f. The ad vector is ν_a = Σ_i v_a^i, over the ad fields i.

    Args:
        layout: The model's layout.
        private: The tokens of the user fields.
        shared: The tokens of the ad fields.

    Returns:
        The linear term, which is optional and not in the paper, and the element of ν_u ⊙ ν_a for each slot.
    """
    user_field_vectors = private.by_field()
    ad_vectors = shared.by_field().sum(axis=1, keepdims=True)
    base = linear_term(layout, user_field_vectors) + linear_term(layout, ad_vectors)
    return base, block_products(layout, user_field_vectors) * ad_vectors[:, 0, 1:]


def sides(layout: Layout, ad_fields: tuple[int, ...], private: Tokens, shared: Tokens) -> Sides:
    """Compute the user vector and the ad vector, as the paper's serving system does (DLFM paper, II-C).

    Args:
        layout: The model's layout, on the host.
        ad_fields: The indices of the ad fields.
        private: The tokens of the user fields.
        shared: The tokens of the ad fields.

    Returns:
        ν_u and ν_a, for the live slots.
    """
    is_live = layout.role == Role.LIVE
    user_vectors = block_products(layout, private.by_field())[:, is_live]
    ad_vectors = shared.by_field().sum(axis=1)[:, 1:][:, is_live]
    return user_vectors, ad_vectors
