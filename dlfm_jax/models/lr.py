"""Logistic regression, the baseline of both papers."""

__lazy_modules__ = ["dlfm_jax.layout", "dlfm_jax.models.tokens"]

from dlfm_jax.layout import Layout, Structure
from dlfm_jax.models.tokens import ForwardOutput, Sides, Tokens, linear_term


def structure(sizes: tuple[int, ...]) -> Structure:
    """Describe a logistic regression.

    Args:
        sizes: Each field's number of values, including its fallback.

    Returns:
        A structure with no blocks. All fields are shared, and have only the linear column.
    """
    return Structure(sizes, blocks=(), lengths=(), shared=tuple(range(len(sizes))))


def forward(layout: Layout, shared: Tokens) -> ForwardOutput:
    """Compute Σ wᵢxᵢ.

    Args:
        layout: The model's layout.
        shared: The tokens of all fields.

    Returns:
        The linear term, and an empty array of terms.
    """
    vectors = shared.scale_by_values()
    return linear_term(layout, vectors), vectors[:, 0, 1:]


def sides(layout: Layout, ad_fields: tuple[int, ...], shared: Tokens) -> Sides:
    """Split the interactions between user fields and ad fields, of which there are none, into a dot product.

    Args:
        layout: The model's layout, on the host.
        ad_fields: The indices of the ad fields.
        shared: The tokens of all fields.

    Returns:
        Two arrays of shape (rows, 0).
    """
    return shared.vectors[:, 0, :0], shared.vectors[:, 0, :0]
