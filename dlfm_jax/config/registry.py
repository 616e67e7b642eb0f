"""The names of the built-in models and strategies, and the registry of those that users add.

A config or a model file can name a registered model or strategy, but loading one never imports code.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from dlfm_jax.errors import DlfmError, format_suggestion

if TYPE_CHECKING:
    from dlfm_jax.layout import Structure
    from dlfm_jax.models import Forward, Sides
    from dlfm_jax.search import Strategy

BUILTIN_KINDS = ("offset", "ffm", "fm", "lr", "fwfm", "fmfm")
"""The values of `model.kind` that need no registration."""

KERNEL_KINDS = ("offset", "ffm", "fm", "lr")
"""The models whose terms follow from their `Structure` alone, which the CPU kernel requires."""

SEARCHABLE_KINDS = ("offset", "ffm", "fm")
"""The models whose block lengths can be searched. A registered model takes the defaults of one of them."""

_BUILTIN_STRATEGY_NAMES = ("none", "greedy", "random", "population")


class RegisteredModel(NamedTuple):
    """A model that was added with `register_model`.

    Attributes:
        structure: Returns the model's blocks, given the field sizes, the indices of the ad fields and `model.k`.
        forward: Computes the terms of the logit.
        like: The built-in model whose defaults it takes.
        sides: Computes the user and ad vectors, or None if the model cannot rank.
    """

    structure: "Callable[[tuple[int, ...], tuple[int, ...], int], Structure]"
    forward: "Forward"
    like: str
    sides: "Callable[..., Sides] | None"


REGISTERED_MODELS: dict[str, RegisteredModel] = {}
REGISTERED_STRATEGIES: "dict[str, Strategy]" = {}


def register_model(
    name: str,
    structure: "Callable[[tuple[int, ...], tuple[int, ...], int], Structure]",
    forward: "Forward",
    *,
    like: Literal["offset", "ffm", "fm"],
    sides: "Callable[..., Sides] | None" = None,
) -> None:
    """Make `model.kind=name` available in this process.

    Args:
        name: The model's name in configs and model files.
        structure: Called as `structure(sizes, ad_fields, k)` with the field sizes, the indices of the ad fields and
            `model.k`. Returns the model's blocks.
        forward: Called as `forward(layout, private=..., shared=...)`. Computes the terms of the logit.
        like: The built-in model whose defaults it takes.
        sides: Computes the user and ad vectors. `Ranker` requires it.

    Raises:
        DlfmError: If `name` is a built-in model, or `like` is not `offset`, `ffm` or `fm`.
    """
    if name in BUILTIN_KINDS:
        raise DlfmError(f"name='{name}' is a built-in model. A new model needs a name of its own.")
    if like not in SEARCHABLE_KINDS:
        raise DlfmError(f"like={like!r} is not supported; expected one of {', '.join(SEARCHABLE_KINDS)}.")
    REGISTERED_MODELS[name] = RegisteredModel(structure, forward, like, sides)


def register_strategy(name: str, strategy: "Strategy") -> None:
    """Make `search.strategy=name` available in this process.

    Args:
        name: The strategy's name in configs and model files.
        strategy: Called as `strategy(layout, evidence, budget, context)` at the end of each cycle. Returns the moves.

    Raises:
        DlfmError: If `name` is a built-in strategy.
    """
    if name in _BUILTIN_STRATEGY_NAMES:
        raise DlfmError(f"name='{name}' is a built-in strategy. Choose another name.")
    REGISTERED_STRATEGIES[name] = strategy


def validate_model_kind(name: str) -> str:
    """Check a value of `model.kind`.

    Args:
        name: The value.

    Returns:
        `name`, unchanged.

    Raises:
        ValueError: If `name` is neither a built-in nor a registered model.
    """
    return _validate_name(name, [*BUILTIN_KINDS, *REGISTERED_MODELS], "register_model")


def validate_strategy_name(name: str) -> str:
    """Check a value of `search.strategy`.

    Args:
        name: The value.

    Returns:
        `name`, unchanged.

    Raises:
        ValueError: If `name` is neither a built-in nor a registered strategy.
    """
    return _validate_name(name, [*_BUILTIN_STRATEGY_NAMES, *REGISTERED_STRATEGIES], "register_strategy")


def _validate_name(name: str, valid_names: list[str], register_function: str) -> str:
    """Return `name` if it is in `valid_names`, or raise an error that suggests a name or `register_function`."""
    if name in valid_names:
        return name
    hint = format_suggestion(name, valid_names) or f" For one of your own, call dlfm_jax.{register_function} first."
    # `validate_schema` appends the final period.
    raise ValueError(f"'{name}' is none of {', '.join(valid_names)}.{hint}".removesuffix("."))
