"""Computing logits with XLA, for models that the CPU kernel does not support and for weights on a device."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float

from dlfm_jax import core
from dlfm_jax.data import EncodedChunk
from dlfm_jax.data.batching import compute_padded_widths, stack_batches
from dlfm_jax.data.dataset import split_row_range
from dlfm_jax.data.parallel import map_in_threads
from dlfm_jax.kernels.xla_threading import jit_single_threaded
from dlfm_jax.models import Forward

_CPU_WEIGHTS_PER_BATCH = 1 << 16
"""A batch that gathers at most this many weights fits in the CPU cache."""
_CPU_MIN_BATCH_SIZE = 8
_CPU_MAX_BATCH_SIZE = 256
_CPU_ROWS_PER_CALL = 1 << 12
_ACCELERATOR_BATCH_SIZE = 1024
_ACCELERATOR_ROWS_PER_CALL = 1 << 14


class XlaPredictor:
    """Computes logits with `core.compute_logits`.

    Every batch is padded to the same size, so a row's logit does not depend on the number of other rows.

    Args:
        forward: The model's forward function.
        state: The model's state. Unless it is sharded, it is moved to the default device.
    """

    def __init__(self, forward: Forward, state: core.State) -> None:
        layout = state.layout
        self._forward = forward
        self._state = state if state.mesh else core.to_devices(state)
        self._max_token_counts = np.ones(len(layout.structure.sizes), np.int64)
        self._rows_per_call = _ACCELERATOR_ROWS_PER_CALL
        self._batch_size = _ACCELERATOR_BATCH_SIZE
        if jax.default_backend() == "cpu":
            table_fields = layout.structure.table_fields.items()
            weights_per_row = sum(len(fields) * layout.get_table_shape(name)[1] for name, fields in table_fields)
            batch_size = min(max(_CPU_WEIGHTS_PER_BATCH // weights_per_row, _CPU_MIN_BATCH_SIZE), _CPU_MAX_BATCH_SIZE)
            self._batch_size = 1 << (batch_size.bit_length() - 1)  # Round down to a power of 2.
            self._rows_per_call = _CPU_ROWS_PER_CALL

    def compute_logits(self, chunk: EncodedChunk) -> Float[np.ndarray, " rows"]:
        """Compute the logits of encoded rows.

        Args:
            chunk: The rows.

        Returns:
            The float32 logit of each row.
        """
        # The padded token counts never shrink, which limits recompilation.
        self._max_token_counts = np.maximum(self._max_token_counts, compute_padded_widths(chunk))
        batch_count = self._rows_per_call // self._batch_size
        stacks = (
            stack
            for row_range in split_row_range(slice(0, len(chunk)), self._rows_per_call)
            for stack in stack_batches(
                chunk.slice_rows(row_range), batch_count, self._batch_size, self._max_token_counts
            )
        )

        def compute_stack_logits(stack: core.Batch) -> Float[np.ndarray, "batches batch_size"]:
            return np.asarray(_compute_stacked_logits(self._forward, self._state, stack))

        logits = map(compute_stack_logits, stacks) if self._state.mesh else map_in_threads(compute_stack_logits, stacks)
        return np.concatenate(list(logits), axis=None)[: len(chunk)]


@partial(jit_single_threaded, static_argnums=0)  # Several threads call it concurrently.
def _compute_stacked_logits(
    forward: Forward, state: core.State, stack: core.Batch
) -> Float[Array, "batches batch_size"]:
    """Apply `forward` with the weights of `state` to each batch along the leading axis of `stack`."""
    return jax.lax.map(partial(core.compute_logits, forward, state), stack)
