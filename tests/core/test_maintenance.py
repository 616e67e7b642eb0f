import jax
import numpy as np
import pytest

from dlfm_jax import core, optim
from dlfm_jax.storage.packing import pack

import toy


def test_max_abs_weight_excludes_bias_and_is_infinite_for_nan_accumulator():
    state = jax.tree.map(np.array, toy.create_trained_state("offset").replace(bias=np.float32(-99)))
    state.tables["shared"].weights[2, 1] = -7
    assert core.compute_max_abs_weight(state) == 7
    state.tables["private"].optimizer_state.squares[0, 0] = np.nan
    assert core.compute_max_abs_weight(state) == np.inf


def test_decay_scales_only_accumulators_and_keeps_them_nonzero():
    state = toy.create_trained_state("offset")
    before = pack(state)
    after = pack(core.decay_accumulators(core.clone_state(state), 0.25))
    for key, array in before.items():
        np.testing.assert_allclose(after[key], array * (0.25 if "optimizer" in key else 1), err_msg=key)
    assert core.decay_accumulators(state, 0.0).bias_optimizer_state.squares > 0


@pytest.mark.parametrize("change", ["decay", "replace_optimizer"])
def test_ftrl_keeps_weights_after_decay_or_optimizer_replacement(change):
    if change == "decay":
        state = core.decay_accumulators(toy.create_trained_state("fm", optimizer="ftrl"), 0.0)
    else:
        state = core.replace_optimizer(toy.create_trained_state("fm"), optim.ftrl(0.1))
    batch = toy.create_batch(16, toy.MULTI_VALUED)
    after, _ = core.step(
        toy.create_algorithm("fm", "ftrl"),
        toy.create_hyperparameters("ftrl"),
        state,
        batch.replace(weights=batch.weights * 1e-6),
    )
    np.testing.assert_allclose(after.tables["shared"].weights, state.tables["shared"].weights, atol=1e-3)
