"""Categorical fields: single- or multi-valued, optionally weighted, and looked up by name or by hash."""

__lazy_modules__ = ["jaxtyping"]

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import mmh3
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float32, Int32
from numpy.typing import NDArray

from dlfm_jax.data.cells import (
    CANONICAL_CHARACTERS,
    TEXT,
    get_bytes,
    replace_pattern,
    to_numpy_mask,
)
from dlfm_jax.data.chunk import Chunk, Tokens
from dlfm_jax.data.fields.ids import EncodedColumn, Token, scale_values
from dlfm_jax.data.fields.key_index import KeyIndex
from dlfm_jax.data.fields.lists import split_cells, split_token_weights
from dlfm_jax.data.fields.synonyms import (
    MISSING_NAMES,
    SYNONYM_NAMES,
    list_missing_names,
    list_redundant_names,
    map_synonyms,
)
from dlfm_jax.data.numbers import parse_numbers

_COUNT_BUCKET_PREFIX = "log"
"""Distinguishes the name of a count bucket from that of a small count. Model files store these names."""


@dataclass(frozen=True, eq=False)
class Categories:
    """A field with a vocabulary of values, which have the ids from 1 on in order of first appearance.

    Attributes:
        name: The column's name.
        values: The vocabulary: the names or, in a hashed field, the hashes that occurred. Only these have weights.
        separator: If set, a cell holds any number of values. If None, an empty cell is itself a value.
        hash_bits: If set, names share an id when this many low bits of their MurmurHash3 are equal.
        unit: In a field of `value:weight` tokens, the divisor of the weights.
        log_squared: Whether the cells are counts, of which each v > 2 is replaced by the bucket ⌊(ln v)²⌋.
        scales: In a field of libffm, libsvm or Vowpal Wabbit tokens, the divisor of each feature's values, of shape
            (values,).
        last_seen: With `data.forget_after`, the time in seconds at which each value last occurred, of shape (values,).
    """

    name: str
    values: pa.Array
    separator: str | None = None
    hash_bits: int | None = None
    unit: float | None = None
    log_squared: bool = False
    scales: NDArray[np.float32] | None = None
    last_seen: NDArray[np.float64] | None = None

    @classmethod
    def create_empty(cls, name: str, separator: str | None = None, hash_bits: int | None = None) -> Self:
        """Return a field with the given `name`, `separator` and `hash_bits`, and an empty vocabulary.

        Args:
            name: The column's name.
            separator: The text between a cell's values, or None for one value.
            hash_bits: The width of the hashes, or None to store names.
        """
        return cls(name, pa.array([], TEXT if hash_bits is None else pa.uint32()), separator, hash_bits)

    def append_values(self, keys: pa.Array, scales: Float32[np.ndarray, " keys"] | None) -> Self:
        """Extend the vocabulary. Existing values keep their ids.

        Args:
            keys: The new values, as `compute_keys` returns them.
            scales: The scale of each, or None for ones. It is ignored if the field has no `scales`.

        Returns:
            The extended field.
        """
        new_scales = np.ones(len(keys), np.float32) if scales is None else scales
        return replace(
            self,
            values=pa.concat_arrays([self.values, keys]),
            scales=None if self.scales is None else np.r_[self.scales, new_scales],
            last_seen=None if self.last_seen is None else np.r_[self.last_seen, np.full(len(keys), -np.inf)],
        )

    def select_values(self, mask: Bool[np.ndarray, " values"]) -> Self:
        """Return the field with only the values for which `mask` is true, renumbered in the same order.

        Args:
            mask: Whether to keep each value.
        """
        scales = None if self.scales is None else self.scales[mask]
        last_seen = None if self.last_seen is None else self.last_seen[mask]
        return replace(self, values=self.values.filter(pa.array(mask)), scales=scales, last_seen=last_seen)

    @property
    def size(self) -> int:
        """The number of ids, including the fallback."""
        return len(self.values) + 1

    @property
    def treatment(self) -> str:
        """A description, for display, of how the column is encoded."""
        if self.hash_bits is not None:
            noun = f"hashes of {self.hash_bits} bits"
        elif self.log_squared:
            noun = "buckets of counts"
        else:
            noun = "categories" if self.scales is None else "features"
        clauses = [f"{len(self.values):,} {noun}"]
        if self.separator and self.scales is None:
            clauses.append("several in a row")
        if self.unit is not None:
            clauses.append(f"with weights in units of {self.unit:.4g}")
        if self.scales is not None and (scaled_count := np.count_nonzero(self.scales > 1)):
            clauses.append(f"{scaled_count:,} scaled down")
        return ", ".join(clauses)

    def encode_column(self, chunk: Chunk) -> EncodedColumn:
        """Encode this field's column.

        Args:
            chunk: The records.

        Returns:
            The tokens of each row. A name that is not in the vocabulary has id 0.

        Raises:
            DlfmError: If `read_tokens` rejects a cell.
        """
        names, offsets, values = self.read_tokens(chunk)
        ids = names.expand_to_rows(self.find_name_ids(names.cells))
        if values is None and self.scales is not None and self._has_scaled_values:
            values = np.ones(len(ids))
        if values is None:
            return EncodedColumn(ids, offsets)
        unit = (self.unit or 1) if self.scales is None else self._scales_by_id[ids]
        return EncodedColumn(ids, offsets, scale_values(values, unit))

    def encode_cell(self, cell: object) -> Token | None:
        """Encode one cell without Arrow's overhead.

        Args:
            cell: A Python value.

        Returns:
            Its token, or None if it may need normalising or splitting, and therefore `encode_column`.
        """
        if type(cell) not in (str, int) or self.separator or self.log_squared:
            return None
        text = str(cell)
        if not (CANONICAL_CHARACTERS.issuperset(text) or text in self._ids_by_key):
            return None
        key = text if self.hash_bits is None else mmh3.hash(text) & self._hash_mask
        return self._ids_by_key.get(key) or self._synonym_ids.get(text, 0), 1.0

    def read_tokens(self, chunk: Chunk, missing_names: Collection[str] = MISSING_NAMES) -> Tokens:
        """Split this field's column into tokens, without looking them up.

        Args:
            chunk: The records.
            missing_names: The items of a multi-value cell that give no token, unless the vocabulary has them.

        Returns:
            The names and the unscaled values of each row's tokens.

        Raises:
            DlfmError: If a cell has too many values, a non-numeric weight, or a count that is not an integer.
        """
        if self.separator is None:
            return _bucket_counts(chunk, self.name) if self.log_squared else Tokens(chunk.get_column(self.name))
        if chunk.source.has_tokens:
            return chunk.get_tokens(self.name)
        tokens = split_cells(chunk, self.name, self.separator, self.find_name_ids, missing_names)
        return tokens if self.unit is None and self.scales is None else split_token_weights(chunk, self.name, tokens)

    def find_name_ids(self, names: pa.Array) -> Int32[np.ndarray, " names"]:
        """Look up token names. `NULL` matches an empty cell and `true` matches 1, as `fields.synonyms` describes.

        Args:
            names: An array of `TEXT`.

        Returns:
            The id of each name, or 0 if the vocabulary has neither it nor a synonym.
        """
        ids = self.find_ids(self.compute_keys(names))
        if ids.all() or not self._synonym_ids:
            return ids
        indices = pc.index_in(names, pa.array(list(self._synonym_ids), TEXT)).fill_null(-1).to_numpy()
        return ids + np.array([*self._synonym_ids.values(), 0], np.int32)[indices]

    def find_redundant_ids(self, old_size: int) -> list[int]:
        """Find the new values that need no id, because they are synonyms of earlier ones or stand for no token.

        Args:
            old_size: The first id of a value that has no trained weights.

        Returns:
            Their ids. A hashed field has none, since a hash may belong to several names.
        """
        if self.hash_bits is not None or self.scales is not None:
            return []
        ids_by_name = self._find_synonym_name_ids()
        if self.separator is None:
            names = list_redundant_names(ids_by_name, self.values, old_size)
        else:
            names = list_missing_names(self.values) if "NA" in ids_by_name else []
        return [ids_by_name[name] for name in names if ids_by_name.get(name, 0) >= old_size]

    def compute_keys(self, names: pa.Array) -> pa.Array:
        """Convert token names to the type of the vocabulary.

        Args:
            names: An array of `TEXT`.

        Returns:
            `names` or, in a hashed field, the low `hash_bits` bits of MurmurHash3_x86_32 of their UTF-8, with seed 0.
        """
        if self.hash_bits is None:
            return names
        texts = _strip_trailing_zeros(names).to_numpy(zero_copy_only=False)
        hashes = np.fromiter(map(mmh3.hash, texts), np.int32, len(texts)).view(np.uint32)
        return pa.array(hashes & np.uint32(self._hash_mask))

    def find_ids(self, keys: pa.Array) -> Int32[np.ndarray, " keys"]:
        """Look up keys in the vocabulary. Without an exact match, trailing zeros are ignored, so 2.5 matches 2.50.

        Args:
            keys: The result of `compute_keys`.

        Returns:
            The id of each key, or 0 if it is absent.
        """
        index, ids_by_index = self._key_index
        ids = ids_by_index.take(index.find_keys(keys))
        if self.hash_bits is None and not ids.all() and (get_bytes(keys)[0] == ord(".")).any():
            needs_retry = (ids == 0) & to_numpy_mask(pc.match_substring(keys, "."))
            stripped_keys = _strip_trailing_zeros(keys.filter(needs_retry))
            ids[needs_retry] = ids_by_index.take(index.find_keys(stripped_keys))
        return ids

    @property
    def _hash_mask(self) -> int:
        """The mask of the low `hash_bits` bits."""
        return (1 << (self.hash_bits or 0)) - 1

    def _find_synonym_name_ids(self) -> dict[str, int]:
        """Return the id of each of `SYNONYM_NAMES` that is in the vocabulary, without building `_key_index`."""
        indices = pc.index_in(self.values, self.compute_keys(pa.array(SYNONYM_NAMES, TEXT)))
        value_indices = np.flatnonzero(to_numpy_mask(indices.is_valid()))
        name_indices = indices.drop_null().to_pylist()
        return {SYNONYM_NAMES[index]: int(value) + 1 for index, value in zip(name_indices, value_indices, strict=True)}

    @cached_property
    def _synonym_ids(self) -> dict[str, int]:
        """The ids of the names that are absent from the vocabulary, but have a synonym in it."""
        return {} if self.separator else map_synonyms(self._find_synonym_name_ids(), self.values)

    @cached_property
    def _key_index(self) -> tuple[KeyIndex, Int32[np.ndarray, " keys+1"]]:
        """An index of `_list_spellings`, and the id for each of its keys. The last id, for index -1, is 0."""
        spellings, spelling_ids = self._list_spellings()
        index = KeyIndex(spellings.type)
        indices = index.insert_keys(spellings)
        ids_by_index = np.zeros(len(index) + 1, np.int32)
        ids_by_index[indices[::-1]] = spelling_ids[::-1]
        return index, ids_by_index

    @cached_property
    def _ids_by_key(self) -> dict[str | int, int]:
        """The same mapping as `_key_index`, for `encode_cell`."""
        spellings, ids = self._list_spellings()
        keys = spellings.to_numpy(zero_copy_only=False).tolist()
        return dict(zip(reversed(keys), ids[::-1].tolist(), strict=True))

    def _list_spellings(self) -> tuple[pa.Array, Int32[np.ndarray, " spellings"]]:
        """Return the values followed by their forms without trailing zeros, and their ids. The first match wins."""
        ids = np.arange(1, self.size, dtype=np.int32)
        stripped_values = self.values if self.hash_bits is not None else _strip_trailing_zeros(self.values)
        if stripped_values is self.values:
            return self.values, ids
        is_changed = to_numpy_mask(pc.not_equal(stripped_values, self.values))
        spellings = pa.concat_arrays([self.values, stripped_values.filter(is_changed)])
        return spellings, np.concatenate([ids, ids[is_changed]])

    @cached_property
    def _scales_by_id(self) -> Float32[np.ndarray, " size"]:
        """`scales`, preceded by 1 for the fallback."""
        return np.r_[np.float32(1), [] if self.scales is None else self.scales].astype(np.float32)

    @cached_property
    def _has_scaled_values(self) -> bool:
        """Whether any scale is above 1."""
        return bool((self._scales_by_id > 1).any())


def _strip_trailing_zeros(names: pa.Array) -> pa.Array:
    """Remove the trailing zeros of the decimal fractions among `names`: 2.50 becomes 2.5."""
    return replace_pattern(names, ".", r"^(-?\d+\.\d*[1-9])0+$", r"\1")


def _bucket_counts(chunk: Chunk, name: str) -> Tokens:
    """Map each count v > 2 in the column `name` of `chunk` to ⌊(ln v)²⌋. Smaller and missing counts stay distinct."""
    column = chunk.get_column(name)
    counts, is_valid = parse_numbers(column.cells)
    is_missing = np.isnan(counts)
    is_integer = np.isfinite(counts) & (counts == np.floor(counts))
    problem = "is not a whole number. Correct it, or train with the column in data.numeric."
    chunk.check_cells(name, is_valid & (is_missing | is_integer), problem)
    buckets = pa.array((np.log(np.fmax(counts, 1)) ** 2).astype(np.int64)).cast(TEXT)
    bucket_names = pc.utf8_replace_slice(buckets, 0, 0, _COUNT_BUCKET_PREFIX)
    names = column.map_cells(lambda cells: pc.if_else(counts > 2, bucket_names, pc.if_else(is_missing, "", cells)))
    return Tokens(names)
