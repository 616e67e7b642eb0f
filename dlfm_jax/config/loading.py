"""Building a `Config` from YAML, dictionaries and `key=value` overrides, and converting it back."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from dlfm_jax.config.schema import KEY_DEFINITIONS, TEXT_KEYS, TEXT_LIST_KEYS, Config, StrictSchema, is_hardware_key
from dlfm_jax.errors import DlfmError, format_suggestion

type ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None
"""A config, the path of a YAML file, or a dictionary with nested or dotted keys."""

CONFIG_KEYS = tuple(KEY_DEFINITIONS)
"""Every dotted key, in the order of the schema."""

_YAML_SCALAR_PATTERN = re.compile(r"""|\s*(null|Null|NULL|".*"|'.*')\s*""", re.DOTALL)
"""The values of a text key that an override parses as YAML: the empty string, null and quoted strings."""


def load_config(source: ConfigSource = None, overrides: Iterable[str] = ()) -> Config:
    """Load and validate a config.

    Args:
        source: A `Config`, the path of a YAML file, a dictionary with nested or dotted keys, or None for the defaults.
            A null value selects the key's default.
        overrides: Strings such as `data.ad=[movie,genres]`, which take precedence over `source`.

    Returns:
        The config. Keys whose default depends on the model and the data are still None.

    Raises:
        DlfmError: If the file cannot be read, a key is unknown or a value is invalid.
    """
    if isinstance(source, Config):
        source = source.model_dump(exclude_unset=True)
    elif isinstance(source, str | os.PathLike):
        source = read_yaml(Path(source))
    settings = flatten_settings(source or {}) | flatten_settings(parse_overrides(overrides))
    sections: dict[str, dict[str, Any]] = {}
    for dotted_key, value in settings.items():
        section_name, key = dotted_key.split(".")
        # A null is passed on as the default value, so that the key counts as set and is not inherited.
        sections.setdefault(section_name, {})[key] = KEY_DEFINITIONS[dotted_key].default if value is None else value
    return validate_schema(Config, sections)


def dump_config(config: Config) -> str:
    """Serialise a config as YAML.

    Args:
        config: The config.

    Returns:
        The YAML text, without the keys that select the hardware.
    """
    return yaml.safe_dump(config.dump_stored(), sort_keys=False, allow_unicode=True)


def flatten_config(config: Config, *, exclude_unset: bool = False) -> dict[str, Any]:
    """List a config's values by dotted key.

    Args:
        config: The config.
        exclude_unset: Whether to include only the keys that were set, including those set to null.

    Returns:
        A dictionary such as `{"search.budget": 0.5}`.
    """
    sections = config.model_dump(exclude_unset=exclude_unset)
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def drop_hardware_keys(config: Config) -> Config:
    """Unset the keys that select the hardware.

    Args:
        config: The config.

    Returns:
        A copy of `config` in which `train.backend` and the keys of `devices` are unset.
    """
    settings = flatten_config(config, exclude_unset=True)
    return load_config({key: value for key, value in settings.items() if not is_hardware_key(key)})


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert nested or dotted settings to dotted keys, without validating their values.

    Args:
        settings: A mapping such as `{"search": {"budget": 0.5}, "model.k": 8}`.

    Returns:
        The values by dotted key.

    Raises:
        DlfmError: If a key is not a config key.
    """
    flat_settings = dict(_iterate_dotted_items(settings))
    for key in flat_settings:
        if key not in CONFIG_KEYS:
            suffix = "." + key.rpartition(".")[2]
            same_name_keys = [candidate for candidate in CONFIG_KEYS if candidate.endswith(suffix)]
            hint = f" Did you mean '{same_name_keys[0]}'?" if same_name_keys else format_suggestion(key, CONFIG_KEYS)
            raise DlfmError(f"Unknown config key '{key}'.{hint}")
    return flat_settings


def _iterate_dotted_items(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of `settings` with their dotted keys, each preceded by `prefix`. Skip empty sections."""
    for key, value in settings.items():
        dotted_key = f"{prefix}{key}"
        if isinstance(value, Mapping) and dotted_key not in CONFIG_KEYS:
            yield from _iterate_dotted_items(value, f"{dotted_key}.")
        elif value is not None or key not in Config.model_fields:
            yield dotted_key, value


def validate_schema[S: StrictSchema](schema: type[S], values: Mapping[str, Any]) -> S:
    """Validate values against a schema, and translate pydantic's errors.

    Args:
        schema: The schema class.
        values: The values by top-level key.

    Returns:
        An instance of `schema`.

    Raises:
        DlfmError: If a key is unknown, or with one line for each invalid value.
    """
    valid_keys = [field.alias or name for name, field in schema.model_fields.items()]
    for key in values:
        if key not in valid_keys:
            hint = format_suggestion(str(key), valid_keys)
            raise DlfmError(f"Unknown key '{key}'.{hint} The keys are {', '.join(valid_keys)}.")
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise DlfmError("\n".join(map(_format_validation_error, error.errors()))) from None


def _format_validation_error(error: Mapping[str, Any]) -> str:
    """Format `error`, an item of `ValidationError.errors()`, as one line that starts with the dotted key."""
    key = ".".join(map(str, error["loc"][:2]))
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}."
    return f"{key}: {error['msg']} (got {error['input']!r})."


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Parse command-line overrides, without checking their keys.

    Args:
        overrides: Strings of the form `key=value`, where the value is YAML. A key that accepts text takes its value
            verbatim, unless the value is empty, `null`, quoted, or a bracketed list for a key that accepts lists.

    Returns:
        The values by key. Scalars other than null remain strings.

    Raises:
        DlfmError: If an override has no `=`, or its value is not valid YAML.
    """
    settings = {}
    for override in overrides:
        key, separator, value = override.partition("=")
        if not separator:
            raise DlfmError(f"'{override}' is not an override. Write key=value, as in search.budget=0.5.")
        settings[key.strip()] = _parse_override_value(key.strip(), value)
    return settings


def _parse_override_value(key: str, text: str) -> Any:
    """Parse `text`, the value of `key` in an override. Only a separator keeps the spaces around other characters."""
    is_text = key in TEXT_KEYS or (key in TEXT_LIST_KEYS and not re.match(r"\s*\[.", text, re.DOTALL))
    if not is_text or _YAML_SCALAR_PATTERN.fullmatch(text):
        return _parse_yaml(text, f"The value of {key}")
    return text if key.endswith("separator") else text.strip() or text


def read_yaml(path: Path) -> Mapping[str, Any]:
    """Read a config, sweep or experiment file, without checking its keys.

    Args:
        path: The YAML file.

    Returns:
        The top-level mapping, which is empty for an empty file. Scalars other than null remain strings.

    Raises:
        DlfmError: If the file cannot be read, is not valid YAML, repeats a key or is not a mapping.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise DlfmError(f"Cannot read the config file {path}: {error}") from None
    settings = _parse_yaml(text, str(path))
    if settings is not None and not isinstance(settings, dict):
        raise DlfmError(
            f"{path} is not a config: it has no sections such as 'data:'. For a log, write data.train={path}."
        )
    return settings or {}


class _StringScalarLoader(yaml.SafeLoader):
    """Leaves scalars as strings for the schema to convert, so that columns named `no` or `007` keep their names."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject a key that `node` repeats, where PyYAML would keep only the last value."""
        seen_keys = []
        for key, _ in node.value:
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen_keys.append(key.value)
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str, source_name: str) -> Any:
    """Parse `text`. An error message refers to it as `source_name`."""
    try:
        return yaml.load(text, _StringScalarLoader)
    except yaml.YAMLError as error:
        raise DlfmError(f"{source_name} is not valid YAML: {error}") from None
