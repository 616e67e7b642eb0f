"""The union of the kinds of field, and the mapping of ids between two versions of a field."""

__lazy_modules__ = ["jaxtyping"]

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Int

from dlfm_jax.data.fields.categories import Categories
from dlfm_jax.data.fields.numeric import Buckets, Multiplier

Field = Categories | Buckets | Multiplier


def map_field_ids(field: Field, source_field: Field) -> Int[np.ndarray, " size"] | None:
    """Find each value of a field in an earlier version of that field.

    Args:
        field: The current version.
        source_field: The earlier version.

    Returns:
        For each id of `field`, the id of the same value in `source_field`, or -1 if it is absent. None if the
        two versions are incompatible: they differ in kind, hashing, count bucketing or bucket edges.
    """
    if isinstance(field, Categories) and isinstance(source_field, Categories):
        if (field.hash_bits, field.log_squared) != (source_field.hash_bits, source_field.log_squared):
            return None
        source_ids = pc.index_in(field.values, source_field.values).fill_null(-2).to_numpy() + 1
        return np.r_[0, source_ids]
    if isinstance(field, Buckets) and isinstance(source_field, Buckets):
        return np.arange(field.size) if np.array_equal(field.edges, source_field.edges) else None
    if isinstance(field, Multiplier) and isinstance(source_field, Multiplier):
        return np.arange(field.size)
    return None
