from functools import partial

import jax
import numpy as np
import optax
import pytest

from dlfm_jax import core, search
from dlfm_jax.layout import Role
from dlfm_jax.optim import OPTIMIZERS
from dlfm_jax.storage.keys import AccumulatorKey
from dlfm_jax.storage.packing import map_accumulator_keys, pack, unpack

import toy

ACCUMULATOR_KEYS = {
    "adagrad": [AccumulatorKey(0, "squares")],
    "offset_adagrad": [AccumulatorKey(0, "magnitudes")],
    "ftrl": [AccumulatorKey(0, "z"), AccumulatorKey(1, "n")],
    "sgd": [],
}


def list_accumulator_keys(optimizer):
    return jax.tree.leaves(map_accumulator_keys(lambda key: key, optimizer.init(np.float32(0))))


@pytest.mark.parametrize("optimizer", ["adagrad", "ftrl", "sgd"])
@pytest.mark.parametrize("kind", toy.KINDS)
def test_unpacked_state_trains_like_original(kind, optimizer):
    algorithm = toy.create_algorithm(kind, optimizer)
    hyperparameters = toy.create_hyperparameters(optimizer)
    state = toy.create_trained_state(kind, optimizer=optimizer)
    layout = search.replace_entries(jax.device_get(state.layout), [0], toy.find_slots(state, Role.GREENHOUSE)[-1:])
    state = core.apply_layout(algorithm, hyperparameters, state, layout)

    restored = unpack(pack(state), layout.structure, algorithm.optimizer(**hyperparameters.bias))
    jax.tree.map(np.testing.assert_array_equal, pack(restored), pack(state))

    batch = toy.create_batch(16, toy.MULTI_VALUED)
    actual, _ = core.step(algorithm, hyperparameters, restored, batch)
    expected, _ = core.step(algorithm, hyperparameters, state, batch)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), pack(actual), pack(expected))


@pytest.mark.parametrize("kind", toy.KINDS)
def test_parameter_count_equals_live_weight_count(kind):
    state = toy.apply_move(kind, toy.create_trained_state(kind), search.remove_entries, [1])
    assert toy.count_live_weights(state) == jax.device_get(state.layout).count_parameters()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_builtin_optimizer_has_explicit_accumulator_keys(name):
    assert set(list_accumulator_keys(OPTIMIZERS[name](learning_rate=0.1))) == set(ACCUMULATOR_KEYS[name])


def test_other_optimizer_has_positional_accumulator_keys():
    assert list_accumulator_keys(optax.adadelta(0.1)) == [AccumulatorKey(0, "0"), AccumulatorKey(1, "1")]
