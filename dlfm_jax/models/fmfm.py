"""Field-matrixed factorization machines (FmFM, or FM²; the DLFM paper's reference 27)."""

__lazy_modules__ = ["dlfm_jax.layout", "dlfm_jax.models.tokens", "jax.numpy", "jaxtyping"]

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dlfm_jax.layout import Layout, Role, Structure
from dlfm_jax.models.tokens import ForwardOutput, Sides, Tokens, block_products, linear_term


def structure(sizes: tuple[int, ...], lengths: tuple[int, ...]) -> Structure:
    """Describe an FmFM.

    Args:
        sizes: Each field's number of values, including its fallback.
        lengths: Each field's number of factors.

    Returns:
        A structure with one block for each field, and a coupling matrix M_fg for each pair of fields.
    """
    blocks = tuple((field,) for field in range(len(sizes)))
    return Structure(sizes, blocks, lengths, coupling="entries")


def forward(layout: Layout, private: Tokens, coupling: Float[Array, "slots slots"]) -> ForwardOutput:
    """Compute the terms of Σ_{f<g} v_fᵀ M_fg v_g (DLFM paper, III).

    Args:
        layout: The model's layout.
        private: The tokens of all fields.
        coupling: The symmetric matrix whose blocks are the M_fg.

    Returns:
        The base logit, and for each slot the amount by which the logit decreases if its entry is removed. The terms
        count each product twice, so the base is the linear term minus half of their sum.
    """
    vectors = private.by_field()
    factors = jnp.where((layout.role == Role.LIVE)[None], block_products(layout, vectors), 0.0)
    terms = factors * jnp.matmul(factors, coupling, precision="highest")
    return linear_term(layout, vectors) - terms.sum(axis=1) / 2, terms


def sides(layout: Layout, ad_fields: tuple[int, ...], private: Tokens, coupling: Float[Array, "slots slots"]) -> Sides:
    """Split the interactions between user fields and ad fields into a dot product.

    Args:
        layout: The model's layout, on the host.
        ad_fields: The indices of the ad fields.
        private: The tokens of all fields.
        coupling: The symmetric matrix whose blocks are the M_fg.

    Returns:
        Σ_f v_fᵀ M_fg over the user fields f, and v_g. Both are concatenated over the ad fields g.
    """
    factors = block_products(layout, private.by_field())
    is_ad = np.isin(layout.block, ad_fields)
    is_live = layout.role == Role.LIVE
    user_mask = is_live & ~is_ad
    ad_mask = is_live & is_ad
    user_vectors = jnp.matmul(factors[:, user_mask], coupling[np.ix_(user_mask, ad_mask)], precision="highest")
    return user_vectors, factors[:, ad_mask]


def compute_pca_length(
    vectors: Float[np.ndarray, "values k"], counts: Float[np.ndarray, " values"], variance: float
) -> int:
    """Choose a field's number of factors by principal component analysis (DLFM paper, III).

    Args:
        vectors: The trained vector of each of the field's values.
        counts: Each value's number of occurrences. They weight the covariance, because the vector of a rare value is
            mostly its random initial value.
        variance: The fraction of the total variance to retain.

    Returns:
        The smallest number of principal components that retain `variance`, and at least 1.
    """
    if np.count_nonzero(counts) < 2:
        return 1
    covariance = np.atleast_2d(np.cov(vectors, rowvar=False, ddof=0, aweights=counts))
    descending_eigenvalues = np.linalg.eigvalsh(covariance)[::-1].clip(0)
    explained_variance = np.cumsum(descending_eigenvalues)
    return 1 + int(np.searchsorted(explained_variance, variance * explained_variance[-1]))
