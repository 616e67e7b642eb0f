"""The stored form of fields: a JSON description and named arrays for each.

The constants below are part of the file format that docs/model-file.md describes.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pydantic
from numpy.typing import NDArray

from dlfm_jax.config import HashBits, StrictSchema
from dlfm_jax.data.cells import TEXT
from dlfm_jax.data.fields import Buckets, Categories, Field, Multiplier

type Description = dict[str, Any]
type Arrays = dict[str, NDArray]

_NAME_KEY = "name"
_KIND_KEY = "kind"
_SEPARATOR_KEY = "separator"
_HASH_BITS_KEY = "hash_bits"
_UNIT_KEY = "unit"
_LOG_SQUARED_KEY = "log_squared"

_ARRAY_PREFIX = "fields/{field_index}/encoder/"
_EDGES_KEY = "edges"
_VALUES_KEY = "values"
_HASHES_KEY = "hashes"
_SCALES_KEY = "scales"
_LAST_SEEN_KEY = "last_seen"


class _DescriptionSchema(StrictSchema):
    """Validates a stored description. The aliases bind the attributes to the stored keys."""

    name: str = pydantic.Field(validation_alias=_NAME_KEY)
    kind: Literal["buckets", "multiplier", "categories"] = pydantic.Field(validation_alias=_KIND_KEY)
    separator: Annotated[str, pydantic.Field(min_length=1)] | None = pydantic.Field(
        None, validation_alias=_SEPARATOR_KEY
    )
    hash_bits: HashBits | None = pydantic.Field(None, validation_alias=_HASH_BITS_KEY)
    unit: pydantic.PositiveFloat | None = pydantic.Field(None, validation_alias=_UNIT_KEY)
    log_squared: bool = pydantic.Field(False, validation_alias=_LOG_SQUARED_KEY)


def encode_json(value: Any) -> NDArray[np.uint8]:
    """Store JSON as an array, for content that may exceed the 100 MB limit of a safetensors header.

    Args:
        value: A value that `json.dumps` accepts.

    Returns:
        The UTF-8 text, of shape (bytes,).
    """
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def decode_json(array: NDArray[np.uint8]) -> Any:
    """Invert `encode_json`.

    Args:
        array: UTF-8 text, of shape (bytes,).

    Returns:
        The value.

    Raises:
        ValueError: If `array` is not valid JSON.
    """
    return json.loads(array.tobytes())


def pack_fields(fields: Sequence[Field]) -> tuple[list[Description], Arrays]:
    """Convert fields to their stored form.

    Args:
        fields: The fields, in the model's order.

    Returns:
        The description of each field, and the arrays of all fields under the keys `fields/i/encoder/NAME`.
    """
    descriptions = []
    arrays = {}
    for field_index, field in enumerate(fields):
        description, field_arrays = _pack_field(field)
        prefix = _ARRAY_PREFIX.format(field_index=field_index)
        descriptions.append(description)
        arrays.update({prefix + key: array for key, array in field_arrays.items()})
    return descriptions, arrays


def unpack_fields(descriptions: Sequence[Description], arrays: Mapping[str, NDArray]) -> tuple[Field, ...]:
    """Invert `pack_fields`, validating the input.

    Args:
        descriptions: The description of each field.
        arrays: The stored arrays. Those that belong to no field's encoder are ignored.

    Returns:
        The fields.

    Raises:
        KeyError: If a required key is missing.
        ValueError: If a description or an array is invalid.
    """
    fields = []
    for field_index, description in enumerate(descriptions):
        prefix = _ARRAY_PREFIX.format(field_index=field_index)
        field_arrays = {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
        fields.append(_unpack_field(_DescriptionSchema.model_validate(description), field_arrays))
    return tuple(fields)


def _pack_field(field: Field) -> tuple[Description, Arrays]:
    """Return the description of `field`, and its arrays under keys without the prefix."""
    if isinstance(field, Buckets):
        return {_NAME_KEY: field.name, _KIND_KEY: "buckets"}, {_EDGES_KEY: field.edges}
    if isinstance(field, Multiplier):
        return {_NAME_KEY: field.name, _KIND_KEY: "multiplier", _UNIT_KEY: field.unit}, {}
    description = {
        _NAME_KEY: field.name,
        _KIND_KEY: "categories",
        _SEPARATOR_KEY: field.separator,
        _HASH_BITS_KEY: field.hash_bits,
        _UNIT_KEY: field.unit,
        _LOG_SQUARED_KEY: field.log_squared,
    }
    arrays: Arrays = {}
    if field.scales is not None:
        arrays[_SCALES_KEY] = field.scales
    if field.last_seen is not None:
        arrays[_LAST_SEEN_KEY] = field.last_seen
    if field.hash_bits is None:
        arrays[_VALUES_KEY] = encode_json(field.values.to_numpy(zero_copy_only=False).tolist())
    else:
        arrays[_HASHES_KEY] = field.values.to_numpy()
    return description, arrays


def _unpack_field(description: _DescriptionSchema, arrays: Arrays) -> Field:
    """Build a field from its `description` and its `arrays`, whose keys have no prefix."""
    name = description.name
    if description.kind == "buckets":
        edges = arrays[_EDGES_KEY]
        if edges.ndim != 1 or not np.isfinite(edges).all() or (np.diff(edges) < 0).any():
            raise ValueError(f"the edges of '{name}' are not ascending numbers")
        return Buckets(name, edges)
    if description.kind == "multiplier":
        if description.unit is None:
            raise KeyError(_UNIT_KEY)
        return Multiplier(name, description.unit)
    values = _unpack_vocabulary(description, arrays)
    for key in (_SCALES_KEY, _LAST_SEEN_KEY):
        if key in arrays and (arrays[key].shape != (len(values),) or np.isnan(arrays[key]).any()):
            raise ValueError(
                f"'{name}' has {len(values)} values, but not as many numbers in {key}: "
                f"its shape is {arrays[key].shape}; expected {(len(values),)}, without NaN"
            )
    scales = arrays.get(_SCALES_KEY)
    if scales is not None and not ((scales >= 1) & np.isfinite(scales)).all():
        raise ValueError(f"a scale of '{name}' is below 1 or not finite")
    return Categories(
        name,
        values,
        separator=description.separator,
        hash_bits=description.hash_bits,
        unit=description.unit,
        log_squared=description.log_squared,
        scales=scales,
        last_seen=arrays.get(_LAST_SEEN_KEY),
    )


def _unpack_vocabulary(description: _DescriptionSchema, arrays: Arrays) -> pa.Array:
    """Return the names or the hashes in `arrays` of the categorical field that has this `description`."""
    if description.hash_bits is None:
        values = pa.array(list(decode_json(arrays[_VALUES_KEY])), TEXT)
    else:
        values = pa.array(arrays[_HASHES_KEY], pa.uint32())
        if int(arrays[_HASHES_KEY].max(initial=0)) >> description.hash_bits:
            raise ValueError(f"a hash of '{description.name}' has over {description.hash_bits} bits")
    if values.null_count or len(values.unique()) < len(values):
        raise ValueError(f"a value of '{description.name}' is missing or repeated")
    return values
