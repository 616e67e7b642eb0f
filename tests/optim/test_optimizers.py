from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dlfm_jax import optim

import reference
import toy


def apply_gradients(transform, params, gradients):
    state = transform.init(params)
    for gradient in gradients:
        updates, state = transform.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("name", toy.OPTIMIZER_SETTINGS)
class TestEveryOptimizer:
    def test_updates_match_reference(self, name):
        gradients = np.random.default_rng(0).normal(size=20).astype(np.float32)
        expected = 0.3
        accumulators = defaultdict(float)
        for gradient in gradients:
            expected = reference.UPDATE_RULES[name](
                expected, float(gradient), accumulators, **toy.OPTIMIZER_SETTINGS[name]
            )
        result = apply_gradients(optim.OPTIMIZERS[name](**toy.OPTIMIZER_SETTINGS[name]), jnp.float32(0.3), gradients)
        assert result == pytest.approx(expected, abs=1e-5)

    def test_zero_gradient_does_not_change_weights(self, name):
        transform = optim.OPTIMIZERS[name](**toy.OPTIMIZER_SETTINGS[name])
        params = jnp.array([0.3, -2.0])
        assert apply_gradients(transform, params, [jnp.zeros(2)] * 3).tolist() == params.tolist()

    def test_minimizes_pytree_in_chain_with_traced_hyperparameters(self, name):
        @jax.jit
        def minimize_quadratic(settings):
            transform = optax.chain(optax.clip(5.0), optim.OPTIMIZERS[name](**settings))

            def apply_step(carry, _):
                params, state = carry
                updates, state = transform.update(jax.tree.map(lambda w: 2 * (w - 1), params), state, params)
                return (optax.apply_updates(params, updates), state), None

            params = {"a": jnp.zeros(2), "b": (jnp.full((1, 1), 2.0),)}
            return jax.lax.scan(apply_step, (params, transform.init(params)), length=2000)[0][0]

        for leaf in jax.tree.leaves(minimize_quadratic(toy.OPTIMIZER_SETTINGS[name])):
            np.testing.assert_allclose(leaf, 1, atol=0.01)


def test_adagrad_equals_optax():
    gradients = list(np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32))
    actual = apply_gradients(optim.adagrad(0.1, 0.2), jnp.ones(3), gradients)
    expected = apply_gradients(optax.adagrad(0.1, 0.2, eps=0), jnp.ones(3), gradients)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_offset_adagrad_matches_worked_example():
    result = apply_gradients(optim.offset_adagrad(0.6, alpha=1, beta=0.5), jnp.float32(0), [4.0, -5.0])
    assert result == pytest.approx(-0.6 * 4 / (1 + 2) + 0.6 * 5 / (1 + 3))


def test_ftrl_gives_exact_zeros_under_l1():
    result = apply_gradients(optim.ftrl(1.0, beta=1.0, l1=1.0), jnp.array([0.123, 0.0]), [jnp.array([0.5, 3.0])])
    assert result.tolist() == [0.0, -(3 - 1) / (1 + 3)]


def test_ftrl_update_without_params_raises_value_error():
    with pytest.raises(ValueError, match="current weights"):
        optim.ftrl(0.1).update(jnp.ones(1), optim.ftrl(0.1).init(jnp.ones(1)))


@pytest.mark.parametrize("change", [{"learning_rate": 5.0}, {"beta": 9.0}, {"l1": 0.0}, {"l1": 3.0}, {"l2": 50.0}])
def test_ftrl_weights_are_continuous_when_hyperparameters_change(change):
    settings = {"learning_rate": 0.5, "beta": 0.3, "l1": 0.5, "l2": 0.1}
    params = jnp.array([0.3, -0.2, 0.01])
    transform = optim.ftrl(**settings)
    updates, state = transform.update(jnp.array([-2.0, 3.0, 0.2]), transform.init(params), params)
    params += updates
    assert (params != 0).tolist() == [True, True, False]
    updates, _ = optim.ftrl(**settings | change).update(jnp.full(3, 1e-6), state, params)
    np.testing.assert_allclose(updates, 0, atol=1e-5)
