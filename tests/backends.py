"""One training step on either backend, for the states and batches of the pure functions."""

import jax
import numpy as np

from dlfm_jax import core
from dlfm_jax.core.host_state import clone_state
from dlfm_jax.core.kernel_step import KernelTrainer
from dlfm_jax.kernels.schedule import build_schedule
from dlfm_jax.kernels.tiles import TokenRows, arrange_tiles


def to_token_rows(batch):
    """Convert `batch` to the kernel's format: the first token of each field, and the other tokens of each row."""
    fields = np.array(batch.fields)
    is_first = np.r_[True, np.diff(fields) > 0]
    extra_count = np.count_nonzero(~is_first)
    return TokenRows(
        batch.ids[:, is_first],
        batch.values[:, is_first],
        np.arange(batch.row_count + 1) * extra_count,
        np.tile(fields[~is_first], batch.row_count),
        batch.ids[:, ~is_first].ravel(),
        batch.values[:, ~is_first].ravel(),
    )


def train_on_kernel(algorithm, hyper, state, batch, batch_size=None):
    """Run `core.step` on the CPU kernel, or `core.steps` if `batch_size` is given. `state` is not modified."""
    batch_size = batch_size or batch.row_count
    trainer = KernelTrainer(algorithm, hyper, clone_state(jax.device_get(state)), batch_size)
    tiles = arrange_tiles(to_token_rows(batch), state.layout.structure, batch_size)
    logits = trainer.train(build_schedule(tiles, batch.labels, batch.weights))
    return trainer.get_state(), logits


STEPS = {"xla": core.step, "numba": train_on_kernel}
