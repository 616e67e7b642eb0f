"""The table of built-in models."""

__lazy_modules__ = ["dlfm_jax.layout", "dlfm_jax.models.tokens"]

from collections.abc import Callable
from typing import NamedTuple

from dlfm_jax.layout import Structure
from dlfm_jax.models import ffm, fm, fmfm, fwfm, lr, offset
from dlfm_jax.models.tokens import Forward, Sides


class ModelDefinition(NamedTuple):
    """The functions that define a model. The annotations are quoted so that creating the class does not import JAX.

    Attributes:
        structure: Builds the model's `Structure` from the field sizes and the model's own length parameters.
        forward: Computes the base logit and the term of each slot.
        sides: Computes the user vectors and ad vectors for ranking. None if the model cannot rank.
    """

    structure: "Callable[..., Structure]"
    forward: "Forward"
    sides: "Callable[..., Sides] | None" = None


BUILTIN_MODELS = {
    "offset": ModelDefinition(offset.structure, offset.forward, offset.sides),
    "ffm": ModelDefinition(ffm.structure, ffm.forward, ffm.sides),
    "fm": ModelDefinition(fm.structure, fm.forward, fm.sides),
    "lr": ModelDefinition(lr.structure, lr.forward, lr.sides),
    "fwfm": ModelDefinition(fwfm.structure, fwfm.forward, fwfm.sides),
    "fmfm": ModelDefinition(fmfm.structure, fmfm.forward, fmfm.sides),
}
"""The model for each built-in value of the config key `model.kind`. Model files store these names."""
