"""The kinds of field. A field converts the cells of one column to token ids and values.

Id 0 is always the field's *fallback*, which unseen and rare values share.
"""

from dlfm_jax.data.fields.categories import Categories
from dlfm_jax.data.fields.ids import EncodedColumn
from dlfm_jax.data.fields.matching import Field, map_field_ids
from dlfm_jax.data.fields.numeric import Buckets, Multiplier

__all__ = ["Buckets", "Categories", "EncodedColumn", "Field", "Multiplier", "map_field_ids"]
