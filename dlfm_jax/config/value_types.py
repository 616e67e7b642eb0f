"""The pydantic types of config values, and their validators.

A validator's message has no final period. `validate_schema` adds the key before it and the period after it.
"""

from collections import Counter
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainValidator,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
)

from dlfm_jax.config.formats import parse_duration
from dlfm_jax.config.registry import validate_model_kind, validate_strategy_name


def ensure_list(value: Any) -> list[Any]:
    """Convert a setting that accepts one value or several to a list.

    Args:
        value: A list, a tuple or a single value.

    Returns:
        A new list of the items of a list or tuple, and otherwise `[value]`.
    """
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_paths(value: Any) -> list[str]:
    """Convert `value`, which is one path or several, to a list of strings."""
    return [str(path) for path in ensure_list(value)]


def _parse_column_names(value: Any) -> list[Any]:
    """Convert `value`, which is a list of names or one string of comma-separated names, to a list."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else ensure_list(value)


def _validate_column_names(names: list[str]) -> list[str]:
    """Check that `names` has at least one name, and that none is empty or repeated."""
    if not names or not all(names):
        raise ValueError(f"every column needs a name, as in [label,user,ad] (got {names})")
    if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"the name '{repeated_names[0]}' is given twice")
    return names


def _parse_separator(separator: str) -> str:
    """Check that `separator` is not empty, and expand the escape sequence for a tab, which is hard to type."""
    if not separator:
        raise ValueError("it must have at least one character. In a YAML file, quote it, as in '|'")
    return separator.replace("\\t", "\t")


def _validate_column_separator(separator: str) -> str:
    """Check that `separator` has no character with another meaning in delimited text."""
    if not set(separator).isdisjoint('"\r\n'):
        raise ValueError(f"{separator!r} contains a double quote or a line break")
    return separator


def _parse_shuffle_setting(value: Any) -> bool | str:
    """Return `value` as a boolean, unless it is `auto`."""
    try:
        return "auto" if value == "auto" else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"'{value}' is none of true, false, auto") from None


def _parse_tuned_keys(value: Any) -> dict[Any, Any]:
    """Convert `value` to a mapping from key to bounds, in which a key that was only listed has the bounds None."""
    return value if isinstance(value, dict) else dict.fromkeys(ensure_list(value))


def _validate_duration(value: Any) -> str:
    """Return `value` as a string, after checking that it is a duration."""
    parse_duration(str(value))
    return str(value)


def _parse_rows_or_duration(value: Any) -> int | str:
    """Return `value` as an integer if it is a row count, and otherwise as a duration string."""
    digits = str(value).replace("_", "")
    if digits == "0":
        raise ValueError("it must be at least 1 row (got 0)")
    return int(digits) if digits.isdecimal() else _validate_duration(value)


def _validate_ascending(numbers: list[float]) -> list[float]:
    """Check that `numbers` is strictly increasing."""
    if sorted(set(numbers)) != numbers:
        raise ValueError(f"{numbers} must be in ascending order, without repeats")
    return numbers


def _validate_split(fractions: list[float]) -> list[float]:
    """Check that `fractions` sums to 1 and leaves rows for training."""
    if abs(sum(fractions) - 1) > 1e-6 or fractions[0] == 0:
        raise ValueError(f"{fractions} must sum to 1 and start with a fraction above 0, as [0.8,0.1,0.1] does")
    return fractions


def _validate_encoding(name: str) -> str:
    """Check that Python has a text encoding called `name`."""
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"'{name}' is not an encoding. Try utf-8, cp1252 or utf-16") from None
    return name


def _parse_cache_setting(value: Any) -> bool | str:
    """Return `value` as a boolean if it is empty or spells one, and otherwise as a directory path."""
    try:
        return TypeAdapter(bool).validate_python(value or False)
    except ValidationError:
        return str(value)


def _parse_device_count(value: Any) -> int | str | None:
    """Return `value` as a positive integer, unless it is None or `all`."""
    if value is None or value == "all":
        return value
    if not str(value).isdecimal() or not int(value):
        raise ValueError(f"'{value}' is neither a number of devices nor 'all'")
    return int(value)


def _validate_address(address: str) -> str:
    """Check that `address` is `host:port` or `auto`."""
    host, _, port = address.rpartition(":")
    has_valid_port = port.isdecimal() and 0 < int(port) < 1 << 16
    if address != "auto" and not (host and has_valid_port):
        raise ValueError(f"'{address}' is neither host:port, as in 10.0.0.1:8476, nor 'auto'")
    return address


def _validate_index_ranges(ranges: dict[str, list[int]]) -> dict[str, list[int]]:
    """Check that `ranges` maps field names to disjoint, inclusive ranges of libsvm indices."""
    sorted_ranges = sorted(ranges.values())
    is_reversed = any(first > last for first, last in sorted_ranges)
    is_overlapping = any(last >= next_first for (_, last), (next_first, _) in pairwise(sorted_ranges))
    if not ranges or is_reversed or is_overlapping:
        raise ValueError(
            "each field needs [first, last], and no two may overlap, "
            f"as in {{user: [0, 942], ad: [943, 2624]}} (got {ranges})"
        )
    if reserved_names := {"label", "qid"} & ranges.keys():
        raise ValueError(f"'{min(reserved_names)}' names another column")
    return ranges


ModelKind = Annotated[str, AfterValidator(validate_model_kind)]
StrategyName = Annotated[str, AfterValidator(validate_strategy_name)]
OptimizerName = Literal["adagrad", "offset_adagrad", "ftrl", "sgd"]
EncodingName = Annotated[str, AfterValidator(_validate_encoding)]
NameList = Annotated[list[str], BeforeValidator(ensure_list)]
ColumnNames = Annotated[list[str], BeforeValidator(_parse_column_names), AfterValidator(_validate_column_names)]
Separator = Annotated[str, AfterValidator(_parse_separator)]
ColumnSeparator = Annotated[Separator, AfterValidator(_validate_column_separator)]
ShuffleSetting = Annotated[bool | Literal["auto"], PlainValidator(_parse_shuffle_setting)]

PathString = Annotated[str, BeforeValidator(str)]
PathList = Annotated[list[str], BeforeValidator(_parse_paths)]
CacheSetting = Annotated[bool | str, PlainValidator(_parse_cache_setting)]

Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
BlockLength = Annotated[int, Field(ge=0, le=1024)]
PositiveBlockLength = Annotated[BlockLength, Field(ge=1)]
HashBits = Annotated[int, Field(ge=1, le=32)]

SplitFractions = Annotated[list[NonNegativeFloat], Field(min_length=2, max_length=3), AfterValidator(_validate_split)]
FractionRange = Annotated[list[Fraction], Field(min_length=2, max_length=2), AfterValidator(_validate_ascending)]
BucketEdges = Annotated[list[float], BeforeValidator(ensure_list), AfterValidator(_validate_ascending)]
TuningBounds = Annotated[list[PositiveFloat], Field(min_length=2, max_length=2), AfterValidator(_validate_ascending)]
TunedKeys = Annotated[dict[str, TuningBounds | None], BeforeValidator(_parse_tuned_keys)]
IndexRange = Annotated[list[int], Field(min_length=2, max_length=2)]
IndexRanges = Annotated[dict[str, IndexRange], AfterValidator(_validate_index_ranges)]

Duration = Annotated[str, BeforeValidator(_validate_duration)]
RowsOrDuration = Annotated[int | str, PlainValidator(_parse_rows_or_duration)]

DeviceCount = Annotated[int | Literal["all"] | None, PlainValidator(_parse_device_count)]
CoordinatorAddress = Annotated[str, AfterValidator(_validate_address)]
