"""Building the arguments of the pure functions in `layout`, `core` and `search` from a resolved config."""

__lazy_modules__ = [
    "dlfm_jax.core",
    "dlfm_jax.layout",
    "dlfm_jax.models",
    "dlfm_jax.optim",
    "dlfm_jax.search.budget",
    "jax",
    "jax.typing",
]

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from dlfm_jax.config import REGISTERED_MODELS, Config, OptimizerConfig, RegisteredModel, require_resolved
from dlfm_jax.core import Algorithm, Group, Hyperparameters
from dlfm_jax.errors import DlfmError
from dlfm_jax.layout import Layout, Lengths, Structure, create_fixed_layout, searchable_layout
from dlfm_jax.models import BUILTIN_MODELS, ModelDefinition, Sides
from dlfm_jax.optim import OPTIMIZERS
from dlfm_jax.search.budget import UNLIMITED, Budget, compute_ramped_fraction

_FIELD_SIZE_RANGE = (1, 10_000)
_REFERENCE_FIELD_SIZE = 100
_MIN_ENTRY_FRACTION = 1 / 16

# The scales of the initial factors of a Greenhouse entry in OFFSET. With ad factors near 0, which is how the live
# entries start, the entry would be slow to fit a new interaction.
_GREENHOUSE_AD_SCALE = 20.0
_GREENHOUSE_USER_SCALE = 0.2


def build_algorithm(config: Config) -> Algorithm:
    """Look up the functions that `model.kind` and `optimizer.name` select.

    Args:
        config: A config with `model.kind` resolved.

    Returns:
        The model's forward function and the optimizer, for the XLA backend.
    """
    return Algorithm(_get_model_definition(config).forward, OPTIMIZERS[config.optimizer.name])


def get_sides_function(config: Config) -> Callable[..., Sides]:
    """Look up the function that splits the model's logit into a user vector and an ad vector, for ranking.

    Args:
        config: A config with `model.kind` resolved.

    Returns:
        The model's `sides` function.

    Raises:
        DlfmError: If the model was registered without one.
    """
    sides = _get_model_definition(config).sides
    if sides is None:
        raise DlfmError(f"The model '{config.model.kind}' cannot rank, since it was registered without `sides`.")
    return sides


def build_structure(config: Config, field_sizes: tuple[int, ...]) -> Structure:
    """Build the model's fields and blocks.

    Args:
        config: A config with `model.kind` and `data.user` resolved.
        field_sizes: The number of values of each of `config.data.field_names`, including its fallback.

    Returns:
        The structure, with every block at its initial length.
    """
    model = config.model
    field_names = config.data.field_names
    factored_count = len(field_sizes) - len(config.data.linear_only)
    factored_sizes = field_sizes[:factored_count]
    ad_fields = tuple(map(field_names.index, config.data.ad))
    k_single = model.k if model.k_single is None else model.k_single
    k_pair = model.k if model.k_pair is None else model.k_pair

    create_structure: Callable[..., Structure] = _get_model_definition(config).structure
    match model.kind:
        case "offset":
            structure = create_structure(factored_sizes, ad_fields, k_single, k_pair)
        case "ffm":
            structure = create_structure(factored_sizes, k_pair)
        case "fmfm":
            configured_lengths = model.lengths or {}
            lengths = tuple(configured_lengths.get(name, model.k) for name in field_names[:factored_count])
            structure = create_structure(factored_sizes, lengths)
        case "lr":
            structure = create_structure(factored_sizes)
        case "fm" | "fwfm":
            structure = create_structure(factored_sizes, model.k)
        case _:  # A model from `register_model`.
            structure = create_structure(factored_sizes, ad_fields, model.k)
    structure = replace(structure, linear=model.linear, bias=model.bias)
    return structure.with_linear_only(field_sizes[factored_count:])


def count_initial_entries(config: Config) -> int:
    """Count the entries of the model before any search. The count does not depend on the field sizes.

    Args:
        config: A config with `model.kind` and `data.user` resolved.

    Returns:
        The sum of the initial block lengths.
    """
    field_sizes = (1,) * len(config.data.field_names)
    return sum(build_structure(config, field_sizes).lengths)


def build_layout(config: Config, structure: Structure, lengths: Lengths) -> Layout:
    """Allocate the slots of a model.

    Args:
        config: A resolved config.
        structure: The fields and blocks.
        lengths: The number of live entries of each block, of shape (blocks,).

    Returns:
        The layout. It has a Greenhouse and free slots only if `search.strategy` adds and removes entries.
    """
    if config.search.moves_entries:
        return searchable_layout(structure, build_budget(config, structure).entries, lengths)
    return create_fixed_layout(structure, lengths)


def build_budget(config: Config, structure: Structure, row_count: int = 0, ramp_rows: int = 0) -> Budget:
    """Compute the limits on entries and parameters from `search.budget` and `search.max_parameters`.

    Args:
        config: A resolved config.
        structure: The fields and blocks.
        row_count: The number of rows trained on so far.
        ramp_rows: The number of rows over which the limits move from the initial size to their final values.

    Returns:
        The limits after `row_count` rows. With the default arguments, the final limits.
    """
    search = config.search
    budget = Budget.of(structure, compute_ramped_fraction(search.budget, row_count, ramp_rows))
    max_parameters = UNLIMITED if search.entries_only else budget.parameters
    if search.max_parameters is not None:
        uniform_parameters = structure.count_parameters(structure.lengths)
        fraction = compute_ramped_fraction(search.max_parameters / uniform_parameters, row_count, ramp_rows)
        max_parameters = min(max_parameters, round(uniform_parameters * fraction))
    return Budget(budget.entries, max_parameters)


def build_hyperparameters(config: Config, field_sizes: tuple[int, ...], entry_fraction: float = 1.0) -> Hyperparameters:
    """Compute the optimizer arguments, regularization and initial distribution of each field's weights.

    Two multipliers raise the learning rate. A field with many values has few rows per value, so its weights get
    (size / 100) ^ `optimizer.size_exponent`. In a model that has lost entries, fewer factors move the logit, so they
    get `entry_fraction` ^ −`search.step_exponent`.

    Args:
        config: A resolved config.
        field_sizes: The number of values of each of `config.data.field_names`, including its fallback.
        entry_fraction: The number of live entries, divided by the initial number.

    Returns:
        The hyperparameters in float32. Those that differ between fields have shape (fields,).
    """
    model = config.model
    optimizer = config.optimizer
    is_ad_field = np.array([name in config.data.ad for name in config.data.field_names])

    relative_sizes = np.clip(field_sizes, *_FIELD_SIZE_RANGE) / _REFERENCE_FIELD_SIZE
    size_multipliers = relative_sizes ** require_resolved(optimizer.size_exponent)
    entry_multiplier = max(entry_fraction, _MIN_ENTRY_FRACTION) ** -require_resolved(config.search.step_exponent)
    linear_scale = optimizer.linear_scale or 1
    factor_scales = np.where(is_ad_field, optimizer.ad_scale or 1, 1)
    init_scales = np.where(is_ad_field, 1 if model.ad_init_scale is None else model.ad_init_scale, 1)
    l2 = 0.0 if optimizer.name == "ftrl" else require_resolved(optimizer.l2)  # FTRL applies l2 in its own update.

    greenhouse_scale: float | NDArray = 1.0
    if model.family == "offset":
        greenhouse_scale = np.where(is_ad_field, _GREENHOUSE_AD_SCALE, _GREENHOUSE_USER_SCALE)
    coupling_arguments = None
    if optimizer.coupling_scale is not None:
        coupling_arguments = _build_optimizer_arguments(optimizer, 1.0, optimizer.coupling_scale)

    hyperparameters = Hyperparameters(
        bias=_build_optimizer_arguments(optimizer, linear_scale, 1.0),
        linear=Group(_build_optimizer_arguments(optimizer, linear_scale, size_multipliers), l2),
        factors=Group(
            _build_optimizer_arguments(optimizer, factor_scales, size_multipliers * entry_multiplier),
            l2,
            mean=init_scales * (model.init_mean or 0),
            spread=init_scales * (model.init_spread or 0),
            noise=init_scales * (model.init_noise or 0),
            greenhouse_scale=greenhouse_scale,
        ),
        coupling=coupling_arguments,
    )
    return jax.tree.map(np.float32, hyperparameters).replace(seed=np.uint32(config.train.seed))


def _get_model_definition(config: Config) -> RegisteredModel | ModelDefinition:
    """Return the functions of the registered or built-in model that `config.model.kind` names."""
    kind = require_resolved(config.model.kind)
    return REGISTERED_MODELS[kind] if kind in REGISTERED_MODELS else BUILTIN_MODELS[kind]


def _build_optimizer_arguments(
    optimizer: OptimizerConfig, weight_scale: float | NDArray, rate_multiplier: float | NDArray
) -> dict[str, ArrayLike]:
    """Return the keyword arguments of `optimizer` for weights that are `weight_scale` times the default magnitude.

    The gradients of such weights are 1 / `weight_scale` times as large, so AdaGrad's initial accumulator is scaled
    to match. `rate_multiplier` multiplies only the learning rate.
    """
    learning_rate = require_resolved(optimizer.learning_rate) * weight_scale * rate_multiplier
    arguments: dict[str, Any] = {"learning_rate": learning_rate}
    match optimizer.name:
        case "adagrad":
            arguments["initial_accumulator"] = require_resolved(optimizer.initial_accumulator) / weight_scale**2
        case "offset_adagrad":
            arguments |= {"alpha": optimizer.alpha, "beta": optimizer.beta}
        case "ftrl":
            arguments |= {"beta": optimizer.beta, "l1": optimizer.l1, "l2": optimizer.l2}
    return arguments
