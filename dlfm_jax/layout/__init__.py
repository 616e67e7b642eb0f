"""Fields, blocks and slots: which table columns hold each entry of a model.

- A *field* is an input feature, such as the browser. It has one table row for each of its *values*.
- An *entry* is one latent dimension. It adds one term to the logit, such as the product of two fields' factors.
- A *block* is the set of entries that combine the same fields. Its *length* is its number of live entries.
- A *slot* is an index into the fixed-size pool that holds the entries of all blocks.
- The *Greenhouse* holds candidate entries, which are trained but do not contribute to the logit (DLFM paper, V-C).

`Structure` is static and fixes every shape. `Layout` is traced and records the entry in each slot, so blocks change
length without recompilation.
"""

__lazy_modules__ = ["dlfm_jax.layout.allocation", "dlfm_jax.layout.slots"]

from dlfm_jax.layout.allocation import (
    add_spare_rows,
    allocate_entries,
    compact_layout,
    create_empty_layout,
    create_fixed_layout,
    create_uniform_layout,
    fill_greenhouse,
    searchable_layout,
)
from dlfm_jax.layout.entries import Entries, create_contiguous_entries
from dlfm_jax.layout.slots import FieldLocation, Layout
from dlfm_jax.layout.structure import Lengths, Role, Structure

__all__ = [
    "Entries",
    "FieldLocation",
    "Layout",
    "Lengths",
    "Role",
    "Structure",
    "add_spare_rows",
    "allocate_entries",
    "compact_layout",
    "create_contiguous_entries",
    "create_empty_layout",
    "create_fixed_layout",
    "create_uniform_layout",
    "fill_greenhouse",
    "searchable_layout",
]
