"""A model's inputs, which are the gathered vectors of a batch, and the operations that models share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from dlfm_jax.kernels.xla_columns import index_layout, multiply_factors
from dlfm_jax.layout import Layout

type ForwardOutput = tuple[Float[Array, " rows"], Float[Array, "rows slots"]]
"""The base logit (the linear term, without the bias) and one term for each slot."""

type Forward = Callable[..., ForwardOutput]
"""A model: `forward(layout, private=..., shared=..., coupling=...)`, with the keywords that its structure has."""

type Sides = tuple[Float[Array, "rows n"], Float[Array, "rows n"]]
"""A user vector and an ad vector, whose dot product is the part of the logit that depends on both sides.

A model's `sides` is called as `sides(layout, ad_fields, ...)`, with the keywords of `forward` and a layout on the host.
"""


class Tokens(struct.PyTreeNode):
    """The tokens of a batch that belong to one table. A token is one occurrence of a field's value in a row.

    Attributes:
        vectors: Each token's table row.
        values: Each token's value x; 0 marks padding. None means all ones.
        fields: The index of each token's field among the table's fields.
    """

    vectors: Float[Array, "rows tokens width"]
    values: Float[Array, "rows tokens"] | None
    fields: tuple[int, ...] = struct.field(pytree_node=False)

    def scale_by_values(self) -> Float[Array, "rows tokens width"]:
        """Return x·v for each token, where x is its value and v is its vector."""
        return self.vectors if self.values is None else self.vectors * self.values[:, :, None]

    def by_field(self) -> Float[Array, "rows fields width"]:
        """Combine the tokens of each field into one vector, Σ xᵢvᵢ / √n over its n tokens (DLFM paper, II-B).

        Returns:
            The vector of each row and field, with the linear weight in column 0. It is zero for a field with no token.
        """
        fields = np.array(self.fields)
        if np.array_equal(fields, np.arange(len(fields))):  # Every field has exactly one token.
            return self.scale_by_values()
        row_count, _, width = self.vectors.shape
        field_count = fields.max() + 1
        indices = np.arange(row_count)[:, None] * field_count + fields[None]
        sums = jnp.zeros((row_count * field_count, width), self.vectors.dtype)
        sums = sums.at[indices].add(self.scale_by_values())
        token_counts = jnp.zeros_like(sums[:, 0]).at[indices].add(1.0 if self.values is None else self.values != 0)
        normalized_sums = sums * jax.lax.rsqrt(jnp.maximum(token_counts, 1.0))[:, None]
        return normalized_sums.reshape(row_count, field_count, -1)


def linear_term(layout: Layout, vectors: Float[Array, "rows n width"]) -> Float[Array, " rows"]:
    """Compute the linear term Σ wᵢxᵢ.

    Args:
        layout: The model's layout.
        vectors: The result of `Tokens.by_field` or `Tokens.scale_by_values`, whose column 0 holds wᵢxᵢ.

    Returns:
        The sum for each row, or zero in a model without linear weights.
    """
    return vectors[:, :, 0].sum(axis=1) if layout.structure.linear else jnp.zeros_like(vectors[:, 0, 0])


def block_products(layout: Layout, vectors: Float[Array, "rows fields width"]) -> Float[Array, "rows slots"]:
    """Compute Π_f v_f for each slot, over the private fields f of its block (DLFM paper, II-A).

    Args:
        layout: Gives each slot's block, and its column in each of the block's fields.
        vectors: The vector of each private field, as from `Tokens.by_field`.

    Returns:
        The product for each row and slot. A block of one field gives that field's factor.
    """
    indexed = index_layout(layout)
    return multiply_factors(vectors.reshape(len(vectors), -1), indexed.factor_columns, indexed.column_factors)


@jax.custom_jvp
def sum_token_pairs(factors: Float[Array, "rows tokens k"]) -> Float[Array, "rows k"]:
    """Compute Σ_{i<j} vᵢ·vⱼ = ½((Σ vᵢ)² − Σ vᵢ²) over the tokens (FTRFL paper, II-A).

    The derivative with respect to vᵢ is computed as Σ v − vᵢ, which is exactly 0 if all other tokens' factors are.
    Autodiff would leave a rounding error there, and on a tiny nonzero gradient FTRL replaces a factor's random initial
    value with 0.

    Args:
        factors: The factors v of each token, already multiplied by its value.

    Returns:
        The sum for each row and each of the k factors.
    """
    return (factors.sum(axis=1) ** 2 - (factors**2).sum(axis=1)) / 2


@sum_token_pairs.defjvp
def _differentiate_token_pairs(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Return `sum_token_pairs` at `primals`, and its derivative in the direction `tangents`."""
    [factors] = primals
    [factor_tangents] = tangents
    total = factors.sum(axis=1)[:, None]
    # XLA may fuse x·v into the subtraction without rounding it, so the exact zero is selected explicitly.
    sum_of_others = jnp.where(total == factors, 0.0, total - factors)
    return sum_token_pairs(factors), (factor_tangents * sum_of_others).sum(axis=1)
