"""The CPU kernel computes the step that the JAX functions define."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import jax
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dlfm_jax import core, models, search
from dlfm_jax.core import host_state
from dlfm_jax.core.kernel_step import create_predictor
from dlfm_jax.core.train_step import count_evidence_rows
from dlfm_jax.kernels import training
from dlfm_jax.kernels.memory import allocate_aligned, commit_pages
from dlfm_jax.layout import Role, create_uniform_layout, searchable_layout
from dlfm_jax.storage.packing import pack

import toy
from backends import STEPS, to_token_rows, train_on_kernel

KINDS = [*toy.KINDS, "lr"]
SIZES = (40, 3, 4, 600, 4, 6)
"""The last field is linear-only."""
FIELDS = (0, 0, 0, 1, 2, 3, 3, 4, 5, 5)
MAX_ROWS = 1000
parametrize_layouts = pytest.mark.parametrize(
    ("kind", "has_search"), [(kind, has_search) for kind in KINDS for has_search in (True, False)[kind == "lr" :]]
)


def get_algorithm(kind, optimizer="adagrad"):
    return replace(toy.create_algorithm(kind, optimizer), backend="numba")


def get_hyperparameters(optimizer):
    """Return settings that differ by field, and between linear weights and factors."""
    hyper = toy.create_hyperparameters(optimizer, seed=np.uint32(3_000_000_000))
    by_field = np.linspace(0.5, 1.5, len(SIZES), dtype=np.float32)
    factors = hyper.factors.replace(optimizer=jax.tree.map(lambda value: value * by_field, hyper.factors.optimizer))
    return hyper.replace(
        factors=factors.replace(noise=0.1 * by_field, greenhouse_scale=by_field), linear=hyper.linear.replace(l2=0.01)
    )


def create_batch(row_count, seed, empty_fraction=0.3, zero_weight_fraction=0.1):
    rng = np.random.default_rng(seed)
    shape = (row_count, len(FIELDS))
    ids = (rng.zipf(1.3, shape) % np.take(SIZES, FIELDS)).astype(np.int32)
    # No sum of these values is 0, where rounding would decide whether FTRL has a gradient.
    values = rng.choice([1.0, 0.5, -1.25], shape) * (rng.random(shape) >= empty_fraction)
    weights = rng.choice([1.0, 0.25, 2.0], row_count) * (rng.random(row_count) >= zero_weight_fraction)
    labels = rng.choice([0.0, 1.0, 0.25], row_count)
    return core.Batch(ids, *(array.astype(np.float32) for array in (values, labels, weights)), FIELDS)


def create_layout(kind, has_search):
    structure = toy.create_structure(kind, SIZES[:-1]).with_linear_only(SIZES[-1:])
    return searchable_layout(structure) if has_search else create_uniform_layout(structure)


def move_entries(state):
    removed = toy.find_slots(state, Role.LIVE)[:1]
    greenhouse = toy.find_slots(state, Role.GREENHOUSE)
    if greenhouse:
        return search.replace_entries(state.layout, removed, greenhouse[-1:])
    return search.remove_entries(state.layout, removed)


@cache
def create_state(kind, optimizer, has_search):
    """Return a state with current, partly stale and untrained rows, a free slot, and a scaled gradient."""
    arguments = (get_algorithm(kind, optimizer), get_hyperparameters(optimizer))
    state = host_state.init_state(*arguments, create_layout(kind, has_search))
    state, _ = train_on_kernel(*arguments, state, create_batch(24, seed=0), batch_size=8)
    layout = move_entries(state)
    layout = layout.with_gradient_scales(np.where(np.arange(len(layout.role)) == 1, 0.25, 1))
    state, _ = train_on_kernel(*arguments, host_state.apply_layout(*arguments, state, layout), create_batch(4, seed=1))
    return state


def pad_for_xla(batch, layout):
    """Return `MAX_ROWS` rows, so that XLA compiles once, and the positions of the rows of `batch` among them.

    The added rows have weight 0, and leave the same rows in the sample that gives evidence.
    """
    rows = np.arange(batch.row_count)
    sample_size = count_evidence_rows(layout, batch.row_count)
    positions = np.where(rows < sample_size, rows, rows - sample_size + count_evidence_rows(layout, MAX_ROWS))
    padded = jax.tree.map(lambda array: np.zeros((MAX_ROWS, *array.shape[1:]), array.dtype), batch)
    for target, source in zip(jax.tree.leaves(padded), jax.tree.leaves(batch), strict=True):
        target[positions] = source
    return padded, positions


def assert_states_close(actual, expected):
    """The rounding error of a sum follows its largest summands, so the tolerance is relative to a whole array."""
    actual_arrays = pack(actual)
    for key, array in pack(expected).items():
        tolerance = 2e-5 * max(np.abs(array).max(initial=0), 1) if array.dtype == np.float32 else 0
        np.testing.assert_allclose(actual_arrays[key], array, rtol=0, atol=tolerance, err_msg=key)


@parametrize_layouts
@pytest.mark.parametrize(
    "optimizer", [pytest.param(name, marks=[pytest.mark.slow] * (name != "adagrad")) for name in toy.OPTIMIZER_SETTINGS]
)
@settings(max_examples=20)
@given(st.integers(1, MAX_ROWS), st.integers(0, 1000), st.sampled_from([0, 0.3, 0.9]), st.sampled_from([0, 0.2, 1]))
@example(1, 0, 0, 0)
@example(MAX_ROWS, 0, 0.3, 0.2)
def test_backends_agree_after_step(kind, has_search, optimizer, row_count, seed, empty_fraction, zero_weight_fraction):
    state = create_state(kind, optimizer, has_search)
    batch = create_batch(row_count, seed, empty_fraction, zero_weight_fraction)
    padded, positions = pad_for_xla(batch, state.layout)
    expected, expected_logits = core.step(
        toy.create_algorithm(kind, optimizer), get_hyperparameters(optimizer), state, padded
    )
    actual, logits = train_on_kernel(get_algorithm(kind, optimizer), get_hyperparameters(optimizer), state, batch)
    np.testing.assert_allclose(logits, np.asarray(expected_logits)[positions], atol=5e-6, rtol=5e-6)
    np.testing.assert_array_equal(create_predictor(state).compute_logits(to_token_rows(batch)), logits)
    assert_states_close(actual, expected)


@pytest.mark.parametrize("kind", ["offset", "ffm"])
@pytest.mark.parametrize("term_size", [0.02, 0.2, 2.0])
def test_loss_differences_are_exact_for_small_and_large_terms(kind, term_size):
    state = jax.device_get(toy.randomize_weights(create_state(kind, "adagrad", True)))
    scale = np.float32(term_size ** (1 / 3 if kind == "offset" else 1 / 2) / 0.4)
    tables = {name: table.replace(weights=np.sign(table.weights) * 0.4 * scale) for name, table in state.tables.items()}
    state = state.replace(tables=tables, evidence=jax.tree.map(np.zeros_like, state.evidence))
    batch = create_batch(64, seed=2)
    base, terms = (
        np.asarray(array, np.float64) for array in core.terms(toy.create_algorithm(kind).forward, state, batch)
    )
    role = state.layout.role
    logits = (base + terms[:, role == Role.LIVE].sum(axis=1))[:, None]
    signs = np.select([role == Role.LIVE, role == Role.GREENHOUSE], [-1, 1])
    shifts = signs * terms
    differences = np.logaddexp(0, logits + shifts) - np.logaddexp(0, logits) - batch.labels[:, None] * shifts
    differences *= -signs * batch.weights[:, None]
    evidence = train_on_kernel(get_algorithm(kind), get_hyperparameters("adagrad"), state, batch)[0].evidence
    np.testing.assert_allclose(evidence.benefit, differences.sum(axis=0), rtol=2e-6, atol=2e-5 * term_size)
    np.testing.assert_allclose(evidence.square, (differences**2).sum(axis=0), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("batch_size", [1, 7, 16])
def test_one_call_equals_its_batches_bit_for_bit(batch_size):
    arguments = (get_algorithm("offset"), get_hyperparameters("adagrad"))
    state = create_state("offset", "adagrad", True)
    batch = create_batch(40, seed=3)
    expected, expected_logits = train_on_kernel(*arguments, state, batch, batch_size)
    for start in range(0, batch.row_count, batch_size):
        rows = slice(start, start + batch_size)
        state, logits = train_on_kernel(*arguments, state, batch.take_rows(rows), batch_size)
        np.testing.assert_array_equal(logits, expected_logits[rows])
    jax.tree.map(np.testing.assert_array_equal, pack(state), pack(expected))


@pytest.mark.parametrize("backend", STEPS)
def test_fm_factor_without_nonzero_counterpart_has_no_gradient(backend):
    hyper = toy.create_hyperparameters("ftrl")
    arguments = (get_algorithm("fm", "ftrl"), hyper.replace(factors=hyper.factors.replace(l2=0.0)))
    state = jax.device_get(toy.randomize_weights(host_state.init_state(*arguments, create_layout("fm", False))))
    weights = np.array(state.tables["shared"].weights)
    weights[SIZES[0] :, 1:] = 0
    state = state.replace(tables=state.tables | {"shared": state.tables["shared"].replace(weights=weights)})
    batch = create_batch(50, seed=6)
    batch.values[:, 1:3] = 0
    trained = STEPS[backend](*arguments, state, batch)[0].tables["shared"].weights
    np.testing.assert_array_equal(trained[: SIZES[0], 1:], weights[: SIZES[0], 1:])
    assert trained[SIZES[0] :, 1:].any()


def test_models_without_bias_or_linear_weights_agree():
    structure = replace(models.fm.structure(SIZES[:-1], 2), linear=False, bias=False).with_linear_only(SIZES[-1:])
    arguments = (get_algorithm("fm"), get_hyperparameters("adagrad"))
    state = host_state.init_state(*arguments, create_uniform_layout(structure))
    batch = create_batch(30, seed=4)
    assert_states_close(train_on_kernel(*arguments, state, batch)[0], core.step(*arguments, state, batch)[0])


@pytest.mark.slow
def test_stock_optax_transform_reaches_kernel():
    algorithm = core.Algorithm(models.ffm.forward, optax.adagrad)
    rate = {"learning_rate": 0.1}
    hyper = core.Hyperparameters(rate, core.Group(rate), core.Group(rate, spread=0.3, noise=0.1))
    state = host_state.init_state(algorithm, hyper, create_layout("ffm", True))
    batch = create_batch(30, seed=5)
    assert_states_close(state, core.init(algorithm, hyper, state.layout))
    assert_states_close(
        train_on_kernel(algorithm, hyper, state, batch)[0], core.step(algorithm, hyper, state, batch)[0]
    )


def test_other_models_shapes_and_moves_do_not_recompile():
    create_state("ffm", "adagrad", True)
    signature_count = len(training._train_batches.signatures)
    with toy.record_compilations() as xla_compilations:
        for kind in KINDS:
            create_state.__wrapped__(kind, "adagrad", kind != "lr")
    assert len(training._train_batches.signatures) == signature_count
    assert xla_compilations == []


@pytest.mark.parametrize("kind", toy.KINDS)
def test_host_operations_equal_their_jax_versions(kind):
    arguments = (get_algorithm(kind), get_hyperparameters("adagrad"))
    state = create_state(kind, "adagrad", True)
    layout = move_entries(state)
    assert_states_close(host_state.init_state(*arguments, layout), core.init(*arguments, layout))
    expected = core.apply_layout(*arguments, core.clone_state(state), layout)
    assert_states_close(host_state.apply_layout(*arguments, host_state.clone_state(state), layout), expected)
    decayed = host_state.decay_accumulators(host_state.clone_state(state), np.float32(0.5))
    assert_states_close(decayed, core.decay_accumulators(core.clone_state(state), np.float32(0.5)))
    assert host_state.compute_max_abs_weight(state) == core.compute_max_abs_weight(state)


@pytest.mark.parametrize("plane", [0, 1])
@pytest.mark.parametrize("number", [np.nan, -np.inf])
@patch.object(host_state, "_LARGE_BYTES", 1000)
def test_large_tables_are_copied_and_checked_up_to_last_trained_row(plane, number):
    arguments = (get_algorithm("ffm"), toy.create_hyperparameters())
    state = host_state.init_state(*arguments, create_uniform_layout(models.ffm.structure((9000, 9000), 4)))
    ones = np.ones((2, 2), np.float32)
    batch = core.Batch(np.array([[3, 8999], [5000, 1]], np.int32), ones, ones[0], ones[0], (0, 1))
    trainer_state, _ = train_on_kernel(*arguments, state, batch)
    copy = host_state.clone_state(trainer_state)
    jax.tree.map(np.testing.assert_array_equal, copy, trainer_state)
    table = copy.tables["private"]
    assert np.isfinite(host_state.compute_max_abs_weight(copy))
    jax.tree.leaves((table.weights, table.optimizer_state))[plane][5000, 0] = number
    assert host_state.compute_max_abs_weight(copy) == np.inf


def test_committing_pages_changes_no_value():
    array = allocate_aligned((3000, 3))
    array[::2] = np.arange(3)
    expected = array.copy()
    commit_pages(array)
    np.testing.assert_array_equal(array, expected)
