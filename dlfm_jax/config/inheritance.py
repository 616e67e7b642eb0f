"""The config of a warm start: a run inherits the keys that it leaves unset from its source model."""

from collections.abc import Collection, Mapping
from typing import Any

from dlfm_jax.config.loading import CONFIG_KEYS, flatten_config, load_config
from dlfm_jax.config.schema import INPUT_PATH_KEYS, Config
from dlfm_jax.errors import DlfmError

_DATA_DEPENDENT_KEYS = {"data.user", "train.epochs", "train.shuffle"}
"""These are inherited only if a user set them. Otherwise they are resolved again, for the new data."""

_OPTIMIZER_DEPENDENT_KEYS = {
    *(key for key in CONFIG_KEYS if key.startswith("optimizer.")),
    "search.step_exponent",
    "search.tune",
}
_STRATEGY_DEPENDENT_KEYS = {
    "search.strategy",
    "search.moves",
    "search.tune",
    "search.tune_only",
    "search.metric",
    "search.past_winners",
    "search.group_size",
}


def inherit_config(
    config: Config,
    source_config: Config,
    source_explicit_keys: Collection[str],
    in_memory_splits: Collection[str] = (),
) -> tuple[Config, set[str]]:
    """Fill the unset keys of a config from the model that the run starts from.

    Args:
        config: The user's config.
        source_config: The resolved config of the source model.
        source_explicit_keys: The dotted keys of `source_config` that a user set.
        in_memory_splits: The splits (`train`, `valid`, `test`) that are passed as data frames instead of paths.

    Returns:
        The merged config, and the dotted keys that it inherited.

    Raises:
        DlfmError: If `config` sets a `model.kind` other than the source's.
    """
    source_kind = source_config.model.kind
    if config.model.kind not in (None, source_kind):
        raise DlfmError(
            f"The model in train.init_from is {source_kind}, and model.kind is {config.model.kind}. "
            "A model can only start from one of its own kind."
        )
    user_settings = flatten_config(config, exclude_unset=True)
    user_settings.pop("model.kind", None)

    excluded_keys = {*user_settings, *INPUT_PATH_KEYS, "data.window"}
    excluded_keys |= _DATA_DEPENDENT_KEYS.difference(source_explicit_keys)
    excluded_keys |= _find_obsolete_keys(user_settings, source_config)
    if any(split in in_memory_splits or user_settings.get(f"data.{split}") for split in ("valid", "test")):
        excluded_keys.add("data.split")
    if isinstance(source_config.data.cache, str):
        excluded_keys.add("data.cache")
    if source_config.train.epochs == 0:
        excluded_keys.add("train.epochs")

    inherited = {key: value for key, value in flatten_config(source_config).items() if key not in excluded_keys}
    if (lengths := inherited.get("model.lengths")) and "model.k" in user_settings:
        ratio = config.model.k / source_config.model.k
        inherited["model.lengths"] = {name: max(round(length * ratio), 1) for name, length in lengths.items()}
    return load_config(inherited | user_settings), set(inherited)


def _find_obsolete_keys(user_settings: Mapping[str, Any], source_config: Config) -> set[str]:
    """Return the keys of `source_config` that belong to an optimizer or a strategy that `user_settings` replaces."""
    source_settings = flatten_config(source_config)
    changed_keys = {key for key, value in user_settings.items() if value != source_settings[key]}
    becomes_population = user_settings.get("search.tune_only") and not source_config.search.is_population
    obsolete_keys: set[str] = set()
    if "optimizer.name" in changed_keys:
        obsolete_keys |= _OPTIMIZER_DEPENDENT_KEYS
    if "search.strategy" in changed_keys or becomes_population:
        obsolete_keys |= _STRATEGY_DEPENDENT_KEYS
    return obsolete_keys


def collect_explicit_keys(
    config: Config, source_explicit_keys: Collection[str], inherited_keys: Collection[str]
) -> tuple[str, ...]:
    """List the keys that a user set, in this run or in the runs that it continues.

    Args:
        config: The user's config, before inheritance.
        source_explicit_keys: The explicit keys of the source model, or nothing if the run has none.
        inherited_keys: The keys that `inherit_config` took from the source model.

    Returns:
        The dotted keys, sorted. A key that was set to null is not explicit, and nor is `train.shuffle=auto`.
    """
    user_settings = flatten_config(config, exclude_unset=True)
    explicit_keys = {key for key, value in user_settings.items() if value is not None}
    if config.train.shuffle == "auto":
        explicit_keys.discard("train.shuffle")
    explicit_keys.update(key for key in source_explicit_keys if key in inherited_keys)
    return tuple(sorted(explicit_keys))


def inherit_tuned_settings(
    config: Config, source_config: Config, source_tuned: Mapping[str, float]
) -> dict[str, float]:
    """Select the tuned optimizer settings of the source model that still apply.

    Args:
        config: The resolved config of the new run.
        source_config: The resolved config of the source model.
        source_tuned: The source's tuned values, by key of the `optimizer` section.

    Returns:
        The items of `source_tuned` whose key is equal in both configs. Nothing, if the optimizers differ.
    """
    if config.optimizer.name != source_config.optimizer.name:
        return {}
    settings = config.optimizer.model_dump()
    source_settings = source_config.optimizer.model_dump()
    return {key: value for key, value in source_tuned.items() if settings[key] == source_settings[key]}
