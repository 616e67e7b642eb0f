"""A growable hash index over the distinct keys of Arrow arrays."""

__lazy_modules__ = ["dlfm_jax.data.compiled.hash_table", "dlfm_jax.data.compiled.scanning", "jaxtyping"]

import numpy as np
import pyarrow as pa
from jaxtyping import Int, Int32, UInt8

from dlfm_jax.data.cells import TEXT, get_bytes
from dlfm_jax.data.compiled.hash_table import SPAN_BATCH_SIZE, SPAN_WIDTH, HashTable, look_up_strings
from dlfm_jax.data.compiled.scanning import allocate_text

_MAX_LOAD_FACTOR = 0.7


class KeyIndex:
    """Distinct keys, numbered from 0 in order of first insertion. Threads may call `find_keys` concurrently.

    Args:
        key_type: `TEXT` or an integer type. Keys are never null.
    """

    def __init__(self, key_type: pa.DataType) -> None:
        self._key_type = key_type
        self._table = HashTable.allocate(0, 0, _MAX_LOAD_FACTOR, with_origins=False)
        self._byte_capacity = 0

    def __len__(self) -> int:
        return int(self._table.key_count[0])

    def insert_keys(self, keys: pa.Array) -> Int32[np.ndarray, " keys"]:
        """Insert the keys that are not yet in the index.

        Args:
            keys: An array of the index's key type. It may contain duplicates.

        Returns:
            The index of each element of `keys`.
        """
        data, offsets = get_bytes(keys)
        self._reserve_capacity(len(keys), len(data))
        return self._look_up(data, offsets, insert=True)

    def find_keys(self, keys: pa.Array) -> Int32[np.ndarray, " keys"]:
        """Look up keys without inserting them.

        Args:
            keys: An array of the index's key type.

        Returns:
            The index of each element of `keys`, or -1 if it is absent.
        """
        return self._look_up(*get_bytes(keys), insert=False)

    def get_keys(self) -> pa.Array:
        """Return the keys in index order."""
        if self._key_type == TEXT:
            return self._table.get_keys()
        return pa.Array.from_buffers(self._key_type, len(self), [None, pa.py_buffer(self._table.data)])

    def _reserve_capacity(self, key_count: int, byte_count: int) -> None:
        """Rebuild the table if it lacks the capacity for `key_count` more keys and `byte_count` more bytes."""
        used_bytes = int(self._table.offsets[len(self)])
        if len(self) + key_count < len(self._table.offsets) and used_bytes + byte_count <= self._byte_capacity:
            return
        data, offsets = get_bytes(self.get_keys())
        key_capacity = 3 * len(self) // 2 + key_count
        self._byte_capacity = 2 * used_bytes + byte_count
        self._table = HashTable.allocate(key_capacity, self._byte_capacity, _MAX_LOAD_FACTOR, with_origins=False)
        self._look_up(data, offsets, insert=True)

    def _look_up(
        self, data: UInt8[np.ndarray, " bytes"], offsets: Int[np.ndarray, " keys+1"], *, insert: bool
    ) -> Int32[np.ndarray, " keys"]:
        """Return the index of each key `data[offsets[i]:offsets[i + 1]]`, adding absent keys if `insert`."""
        padded_data = allocate_text(len(data))
        padded_data[: len(data)] = data
        span_buffer = np.zeros(SPAN_BATCH_SIZE * SPAN_WIDTH, np.int64)
        indices = np.empty(len(offsets) - 1, np.int32)
        look_up_strings(self._table, padded_data, offsets, insert, span_buffer, indices)
        return indices
