"""Resolving the keys of the `data` section that name columns, against the columns of the training log.

A *role* key says what a column is used for. A *treatment* key says how a field's cells are encoded.
"""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any

from dlfm_jax.config import DataConfig
from dlfm_jax.data.formats import criteo
from dlfm_jax.data.log import Log
from dlfm_jax.data.simulator import TRUE_PROBABILITY_COLUMN
from dlfm_jax.errors import DlfmError

_ROLE_KEYS = ("label", "weight", "impressions", "time", "section", "ignore", "linear_only", "ad", "user")
_TREATMENT_KEYS = ("categorical", "numeric", "edges", "log_squared", "multiplier", "multi", "weighted", "hash_bits")
_COLUMN_KEYS = _ROLE_KEYS + _TREATMENT_KEYS
_COMPATIBLE_KEY_PAIRS = [
    *({"section", key} for key in ("ad", "user", "linear_only", "time")),
    *({"ignore", key} for key in ("weight", "impressions", "time", "section")),
    *({"linear_only", key} for key in ("ad", "user")),
    *({"hash_bits", key} for key in ("categorical", "multi", "weighted")),
    {"numeric", "edges"},
    {"multi", "weighted"},
]
_EXCLUSIVE_KEY_PAIRS = [
    pair
    for keys in (_ROLE_KEYS, _TREATMENT_KEYS)
    for pair in combinations(keys, 2)
    if set(pair) not in _COMPATIBLE_KEY_PAIRS
]
"""The pairs of keys that must not name the same column."""
_GLOB_CHARACTERS = frozenset("*?[")
_NON_FIELD_COLUMNS: dict[str | None, tuple[str, ...]] = {
    "avazu": ("id", "hour"),
    "libffm": ("tag",),
    "libsvm": ("qid",),
    "vw": ("weight", "tag"),
}
"""By format, the columns that are not user fields by default."""


def list_configured_columns(data_config: DataConfig) -> list[str]:
    """Return every column name in `data_config`, once for each key that names it.

    Args:
        data_config: The `data` section.
    """
    return _list_columns(data_config, *_COLUMN_KEYS)


def expand_column_globs(data_config: DataConfig, log: Log, inherited_keys: Collection[str]) -> DataConfig:
    """Replace each glob, such as `ad_*`, in the keys that take several columns. A column's name is never a glob.

    Args:
        data_config: The run's `data` section.
        log: The training log.
        inherited_keys: The dotted keys whose values came from a trained model. Their globs are already expanded.

    Returns:
        The section with the matching columns in the log's order. A glob leaves out the label, and the columns that a
        conflicting key names. `user` is expanded last, so its globs also leave out the matches of the other roles.

    Raises:
        DlfmError: If a glob matches no column.
    """
    explicit_keys = [key for key in _COLUMN_KEYS if f"data.{key}" not in inherited_keys]
    for key in explicit_keys:
        value = getattr(data_config, key)
        if not isinstance(value, list | dict):
            continue
        conflicting_keys = set(_list_conflicting_keys(key)).intersection(explicit_keys)
        reserved_names = _casefold_names(_list_columns(data_config, "label", *conflicting_keys))
        matches = {}
        for pattern in value:
            if not _GLOB_CHARACTERS.intersection(pattern) or log.get_name_if_present(pattern):
                matches[pattern] = pattern
                continue
            names = [name for name in log.column_names if fnmatchcase(name.casefold(), pattern.casefold())]
            if not names:
                raise DlfmError(f"data.{key}: no column of {log} matches '{pattern}'.")
            for name in names:
                if name.casefold() not in reserved_names:
                    matches.setdefault(name, pattern)
        expanded = list(matches) if isinstance(value, list) else {name: value[matches[name]] for name in matches}
        data_config = data_config.model_copy(update={key: expanded})
    return data_config


def drop_stale_columns(data_config: DataConfig, log: Log, inherited_keys: Collection[str]) -> DataConfig:
    """Remove the inherited column names that no longer apply.

    Args:
        data_config: The run's `data` section.
        log: The training log.
        inherited_keys: The dotted keys whose values came from a trained model.

    Returns:
        The section without each inherited name that this run lists under a conflicting key, and without the names
        under `ignore` or a treatment key that `log` lacks.
    """
    for key in _COLUMN_KEYS:
        if key == "label" or f"data.{key}" not in inherited_keys:
            continue
        explicit_keys = [other for other in _list_conflicting_keys(key) if f"data.{other}" not in inherited_keys]
        reassigned_names = _casefold_names(_list_columns(data_config, *explicit_keys))
        names = [name for name in _list_columns(data_config, key) if name.casefold() not in reassigned_names]
        if key == "ignore" or key in _TREATMENT_KEYS:
            names = [name for name in names if log.get_name_if_present(name)]
        data_config = _rename_columns(data_config, key, {name: name for name in names})
    return data_config


def apply_format_presets(data_config: DataConfig, log: Log) -> DataConfig:
    """Record the log's format, and apply the roles and treatments that the format implies.

    Args:
        data_config: The run's `data` section. Its own settings take precedence over the presets.
        log: The training log.

    Returns:
        The updated section.
    """
    presets: dict[str, Any] = {"format": log.options.format if log.format in ("csv", "parquet") else log.format}
    match log.format:
        case None:
            presets["format"] = data_config.format
        case "criteo":
            declared_names = _casefold_names(_list_columns(data_config, *_TREATMENT_KEYS))
            presets["log_squared"] = data_config.log_squared + [
                name
                for name in criteo.INTEGER_COLUMNS
                if log.get_name_if_present(name) and name.casefold() not in declared_names
            ]
        case "avazu" if data_config.label == "label" and not log.get_name_if_present("label"):
            presets["label"] = "click"
        case "vw" if data_config.weight is None:
            if "weight" not in _casefold_names(_list_columns(data_config, *_ROLE_KEYS)):
                presets["weight"] = "weight"
        case "libsvm":
            presets["libsvm_fields"] = log.options.index_fields
            presets["section"] = data_config.section or ("qid" if "qid" in log.column_names else None)
    return data_config.model_copy(update=presets)


def assign_roles(data_config: DataConfig, log: Log) -> DataConfig:
    """Validate the configured column names, and decide which columns are fields.

    Args:
        data_config: The run's `data` section. If its `user` is None, every column without a role is a user field.
        log: The training log.

    Returns:
        The section with the log's spelling of each name, and each field in one of `user`, `ad` and `linear_only`.

    Raises:
        DlfmError: If a configured column is missing from `log`, or is listed under two conflicting keys.
    """
    for key in _COLUMN_KEYS:
        try:
            spellings = {name: log.resolve_column_name(name) for name in _list_columns(data_config, key)}
        except DlfmError as error:
            raise DlfmError(f"data.{key}: {error}") from None
        data_config = _rename_columns(data_config, key, spellings)
    for first_key, second_key in _EXCLUSIVE_KEY_PAIRS:
        second_names = _list_columns(data_config, second_key)
        for name in _list_columns(data_config, first_key):
            if name in second_names:
                raise DlfmError(
                    f"The column '{name}' is in both data.{first_key} and data.{second_key}. Keep it in one."
                )
    format_columns = filter(log.get_name_if_present, _NON_FIELD_COLUMNS.get(log.format, ()))
    excluded_names = {
        TRUE_PROBABILITY_COLUMN,
        *map(log.resolve_column_name, format_columns),
        *_list_columns(data_config, *_ROLE_KEYS),
    }
    user_names = data_config.user
    if user_names is None:
        user_names = [name for name in log.column_names if name not in excluded_names]
    factored_names = {
        "user": [name for name in user_names if name not in data_config.linear_only],
        "ad": [name for name in data_config.ad if name not in data_config.linear_only],
    }
    return data_config.model_copy(update=factored_names)


def _list_conflicting_keys(key: str) -> list[str]:
    """Return the keys that must not name a column which `key` names."""
    return [other for pair in _EXCLUSIVE_KEY_PAIRS if key in pair for other in pair if other != key]


def _list_columns(data_config: DataConfig, *keys: str) -> list[str]:
    """Return the column names under `keys` in `data_config`. A value may be a name, a list or a mapping by name."""
    names = []
    for key in keys:
        value = getattr(data_config, key)
        if isinstance(value, str):
            names.append(value)
        elif isinstance(value, list | dict):
            names.extend(value)
    return names


def _casefold_names(names: Iterable[str]) -> set[str]:
    """Return `names` in the form for case-insensitive comparison."""
    return {name.casefold() for name in names}


def _rename_columns(data_config: DataConfig, key: str, new_names: dict[str, str]) -> DataConfig:
    """Map the column names under `key` in `data_config` through `new_names`, dropping those that it lacks."""
    value: Any = getattr(data_config, key)
    if isinstance(value, str):
        value = new_names.get(value)
    elif isinstance(value, list):
        value = list(dict.fromkeys(new_names.values()))
    elif isinstance(value, dict):
        value = {new_name: value[old_name] for old_name, new_name in new_names.items()}
    return data_config.model_copy(update={key: value})
