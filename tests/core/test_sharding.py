from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from dlfm_jax import core, search
from dlfm_jax.core.sharding import AXIS
from dlfm_jax.layout import Role, create_uniform_layout, searchable_layout
from dlfm_jax.storage.packing import pack

import toy

MESH = Mesh(np.array(jax.devices("cpu")[:3]), (AXIS,))
assert_close = partial(jax.tree.map, partial(np.testing.assert_allclose, atol=2e-5, rtol=2e-6))


def get_shard_fractions(state):
    return {leaf.addressable_shards[0].data.size / leaf.size for leaf in jax.tree.leaves(state.tables)}


@pytest.mark.parametrize(
    ("kind", "optimizer", "create_layout"),
    [
        ("offset", "adagrad", searchable_layout),
        pytest.param("ffm", "sgd", create_uniform_layout, marks=pytest.mark.slow),
        pytest.param("fm", "ftrl", searchable_layout, marks=pytest.mark.slow),
    ],
)
def test_three_devices_match_one_in_training_moves_and_prediction(kind, optimizer, create_layout):
    algorithm = toy.create_algorithm(kind, optimizer)
    hyper = toy.create_hyperparameters(optimizer)
    batch = toy.create_batch(48, toy.MULTI_VALUED)

    def train_and_predict(mesh):
        state = core.init(algorithm, hyper, create_layout(toy.create_structure(kind)), mesh)
        state, training_logits = core.steps(algorithm, hyper, state, batch.stacked(3, 16))
        new_layout = search.replace_entries(
            jax.device_get(state.layout), [0], toy.find_slots(state, Role.GREENHOUSE)[:1]
        )
        state = core.decay_accumulators(core.apply_layout(algorithm, hyper, state, new_layout), 0.5)
        return state, (
            pack(state),
            training_logits,
            core.compute_logits(algorithm.forward, state, batch),
            core.compute_max_abs_weight(state),
        )

    _, expected = train_and_predict(None)
    sharded, actual = train_and_predict(MESH)
    assert_close(actual, expected)
    assert get_shard_fractions(sharded) == {1 / 3}


def test_state_round_trips_between_host_and_mesh():
    state = core.to_host(toy.create_trained_state("offset"))
    sharded = core.to_devices(state, MESH)
    assert get_shard_fractions(sharded) == {1 / 3}
    jax.tree.map(np.testing.assert_array_equal, core.to_host(sharded), state)


def test_device_memory_is_limited_to_its_shard():
    algorithm = toy.create_algorithm("offset")
    hyper = toy.create_hyperparameters()
    layout = searchable_layout(toy.create_structure("offset", (30_000,) * 5))
    compiled_init = jax.jit(core.init, static_argnums=(0, 3)).lower(algorithm, hyper, layout, MESH).compile()
    state = compiled_init(hyper, layout)
    total_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    step_memory = (
        core.steps.lower(algorithm, hyper, state, toy.create_batch(64).stacked(4, 16)).compile().memory_analysis()
    )
    assert step_memory.argument_size_in_bytes < 0.34 * total_bytes
    assert step_memory.temp_size_in_bytes < 0.01 * total_bytes
    init_memory = compiled_init.memory_analysis()
    assert max(init_memory.output_size_in_bytes, init_memory.temp_size_in_bytes) < 0.34 * total_bytes
