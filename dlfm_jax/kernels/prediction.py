"""The prediction kernel."""

from collections.abc import Sequence
from typing import SupportsFloat

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.kernels.compilation import compile_kernel
from dlfm_jax.kernels.forward import ForwardBuffers, allocate_forward_buffers, gather_tile, sum_live_terms
from dlfm_jax.kernels.index_tables import FieldArrays, IndexTables, build_index_tables
from dlfm_jax.kernels.simd import LANES, broadcast, store_vector
from dlfm_jax.kernels.tiles import Tiles, TokenRows, arrange_tiles
from dlfm_jax.layout.entries import Entries
from dlfm_jax.layout.structure import Role, Structure


class KernelPredictor:
    """Computes a model's logits. It never writes to the model, so any number of threads may call it.

    Args:
        structure: The fields and blocks.
        entries: The entries. Those in the Greenhouse are ignored.
        arrays: Each field's weights, which are not copied.
        bias: The bias.

    Raises:
        ValueError: If an array has another dtype or shape than expected, or an entry is out of range.
    """

    def __init__(
        self, structure: Structure, entries: Entries, arrays: Sequence[FieldArrays], bias: SupportsFloat
    ) -> None:
        live_entries = Entries(*(array[entries.role == Role.LIVE] for array in entries))
        self._structure = structure
        self._arrays = arrays
        self._tables = build_index_tables(structure, live_entries, arrays)
        self._bias = float(bias)

    def compute_logits(self, rows: TokenRows) -> NDArray[np.float32]:
        """Run the forward pass.

        Args:
            rows: The encoded rows.

        Returns:
            The logits, of shape (rows,). Each is independent of the other rows, bit for bit.

        Raises:
            TokenRangeError: If `rows` has a field, an id or an offset that is out of range.
        """
        tiles = arrange_tiles(rows, self._structure, LANES)
        tiles.require_sizes(self._tables.fields["size"])
        logits = np.empty(tiles.row_count + LANES, np.float32)
        _predict_tiles(self._tables, self._bias, tiles, allocate_forward_buffers(self._tables), logits)
        return logits[: tiles.row_count]


@compile_kernel
def _predict_tiles(tables: IndexTables, bias: float, tiles: Tiles, buffers: ForwardBuffers, logits: NDArray) -> None:
    """Write the logits of `tiles` to `logits`, which has `LANES` elements of padding after the last row."""
    for tile in range(len(tiles.starts) - 1):
        gather_tile(tables, tiles, tile, buffers)
        store_vector(logits, LANES * tile, sum_live_terms(tables, buffers.cells) + broadcast(bias))
