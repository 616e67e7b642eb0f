"""The equations of the models.

Every model computes a logit of the form z = bias + base + Σ tᵢ, with one term tᵢ for each live entry. Its module
defines the three functions that `dlfm_jax.register_model` also takes:

- `structure` lists the model's blocks.
- `forward` computes the base logit and the terms from the tokens of a batch.
- `sides` rewrites the interactions between user fields and ad fields as a dot product, for ranking.
"""

__lazy_modules__ = ["dlfm_jax.models.tokens"]

from dlfm_jax.models import ffm, fm, fmfm, fwfm, lr, offset
from dlfm_jax.models.definitions import BUILTIN_MODELS, ModelDefinition
from dlfm_jax.models.tokens import Forward, ForwardOutput, Sides, Tokens, block_products, linear_term

__all__ = [
    "BUILTIN_MODELS",
    "Forward",
    "ForwardOutput",
    "ModelDefinition",
    "Sides",
    "Tokens",
    "block_products",
    "ffm",
    "fm",
    "fmfm",
    "fwfm",
    "linear_term",
    "lr",
    "offset",
]
