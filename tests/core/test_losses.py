from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dlfm_jax import core, search
from dlfm_jax.layout import Role, create_uniform_layout

import reference
import toy

parametrize_models = pytest.mark.parametrize("kind", toy.KINDS)
BATCH = toy.create_batch(16, toy.MULTI_VALUED, seed=99)


def compute_losses(kind, state):
    base, terms = core.terms(toy.create_algorithm(kind).forward, state, BATCH)
    return core.entry_losses(base, terms, state.layout.role, BATCH.labels)


def compute_slot_terms(kind, state, slot):
    _, terms = core.terms(toy.create_algorithm(kind).forward, state, BATCH)
    return terms[:, slot]


def test_log_loss_and_gradient_match_optax_at_extreme_logits():
    logits = jnp.array([-1e4, -30, -1, 0, 0.5, 30, 1e4] * 2)
    labels = jnp.repeat(jnp.array([0.0, 1.0]), 7)
    actual = jax.vmap(jax.value_and_grad(core.log_loss, (0, 1)))(logits, labels)
    expected = jax.vmap(jax.value_and_grad(optax.sigmoid_binary_cross_entropy, (0, 1)))(logits, labels)
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-7, rtol=1e-6), actual, expected)


@parametrize_models
def test_leave_one_out_loss_equals_loss_after_removing_entry(kind):
    state = toy.create_trained_state(kind)
    shifted = compute_losses(kind, state).shifted
    for slot in toy.find_slots(state, Role.LIVE):
        pruned = toy.apply_move(kind, state, search.remove_entries, [slot])
        compute_logit, weights = toy.to_reference_model(kind, pruned)
        rows = zip(toy.to_reference_rows(BATCH), BATCH.labels, strict=True)
        expected = [reference.compute_log_loss(compute_logit(weights, row).real, label) for row, label in rows]
        np.testing.assert_allclose(shifted[:, slot], expected, atol=1e-5)


@parametrize_models
def test_greenhouse_loss_equals_loss_after_promoting_entry(kind):
    state = toy.create_trained_state(kind)
    before = compute_losses(kind, state)
    for slot in toy.find_slots(state, Role.GREENHOUSE):
        terms = compute_slot_terms(kind, state, slot)
        promoted = toy.apply_move(kind, state, search.add_entries, [slot])
        after = compute_losses(kind, promoted)
        np.testing.assert_array_equal(compute_slot_terms(kind, promoted, slot), terms)
        np.testing.assert_allclose(after.logits, before.logits + terms, atol=1e-6)
        np.testing.assert_allclose(after.full, before.shifted[:, slot], atol=1e-6)
        assert np.abs(after.logits - before.logits).max() > 1e-3


@parametrize_models
def test_greenhouse_does_not_change_live_weights(kind):
    with_greenhouse = toy.create_trained_state(kind, batch_count=10)
    without_greenhouse = toy.create_trained_state(kind, create_uniform_layout, batch_count=10)
    _, actual = toy.to_reference_model(kind, with_greenhouse)
    _, expected = toy.to_reference_model(kind, without_greenhouse)
    assert actual == pytest.approx(expected, abs=1e-5)


@parametrize_models
def test_greenhouse_entry_trains_as_if_it_alone_were_promoted(kind):
    algorithm = toy.create_algorithm(kind)
    state = toy.create_trained_state(kind)
    slot = toy.find_slots(state, Role.GREENHOUSE)[-1]
    promoted = toy.apply_move(kind, state, search.add_entries, [slot])
    trained_in_greenhouse, _ = core.step(algorithm, toy.create_hyperparameters(), state, BATCH)
    trained_live, _ = core.step(algorithm, toy.create_hyperparameters(), promoted, BATCH)
    terms = compute_slot_terms(kind, trained_in_greenhouse, slot)
    np.testing.assert_allclose(terms, compute_slot_terms(kind, trained_live, slot), atol=1e-6)
    assert np.abs(terms - compute_slot_terms(kind, state, slot)).max() > 1e-3


def test_non_finite_greenhouse_and_free_terms_do_not_affect_live_model():
    role = jnp.array([Role.LIVE, Role.GREENHOUSE, Role.FREE])
    labels = jnp.ones(1)

    def compute_loss(terms):
        return core.compute_training_loss(core.entry_losses(jnp.zeros(1), terms, role, labels), role, jnp.ones(1))

    terms = jnp.array([[0.0, jnp.inf, jnp.nan]])
    assert core.entry_losses(jnp.zeros(1), terms, role, labels).full[0] == pytest.approx(np.log(2))
    assert jax.grad(compute_loss)(terms)[0, 0] == -0.5


@parametrize_models
def test_evidence_sums_the_weighted_benefit_of_each_entry(kind):
    state = toy.create_trained_state(kind)
    losses = compute_losses(kind, state)
    after = core.step(toy.create_algorithm(kind), toy.create_hyperparameters(), state, BATCH)[0].evidence
    change = np.asarray(losses.shifted - losses.full[:, None]) * BATCH.weights[:, None]
    benefit = np.where(np.asarray(state.layout.role) == Role.LIVE, change, -change)
    np.testing.assert_allclose(after.benefit - state.evidence.benefit, benefit.sum(axis=0), atol=1e-4)
    np.testing.assert_allclose(after.square - state.evidence.square, (benefit**2).sum(axis=0), atol=1e-4)
    np.testing.assert_allclose(after.weight - state.evidence.weight, BATCH.weights.sum())


def test_log_loss_and_derivative_are_accurate_to_float32_precision():
    logits = np.linspace(-30, 30, 6001, dtype=np.float32)
    losses, derivatives = jax.vmap(jax.value_and_grad(core.log_loss), (0, None))(logits, 0.0)
    np.testing.assert_allclose(losses, np.logaddexp(0, logits.astype(np.float64)), rtol=1e-6)
    np.testing.assert_allclose(derivatives, 1 / (1 + np.exp(-logits.astype(np.float64))), rtol=1e-6)
