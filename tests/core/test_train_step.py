from functools import partial

import jax
import numpy as np
import optax
import pytest

from dlfm_jax import core, models, optim, search
from dlfm_jax.core.tables import find_unique_rows
from dlfm_jax.layout import Role, create_uniform_layout, searchable_layout
from dlfm_jax.storage.packing import pack

import reference
import toy
from backends import STEPS

parametrize_models = pytest.mark.parametrize("kind", toy.KINDS)
parametrize_kernel_models = pytest.mark.parametrize("kind", [*toy.KINDS, "lr"])
parametrize_backends = pytest.mark.parametrize("backend", STEPS)


def assert_training_matches_reference(kind, optimizer, state, batches, unseen=(), backend="xla"):
    compute_logit, weights = toy.to_reference_model(kind, state)
    rule = partial(reference.UPDATE_RULES[optimizer], **toy.OPTIMIZER_SETTINGS[optimizer])
    trainer = reference.Trainer(compute_logit, weights, rule, toy.L2, unseen)
    algorithm = toy.create_algorithm(kind, optimizer)
    hyper = toy.create_hyperparameters(optimizer, noise=0.0)
    for batch in batches:
        state, logits = STEPS[backend](algorithm, hyper, state, batch)
        expected = trainer.train_batch(toy.to_reference_rows(batch), batch.labels.tolist(), batch.weights.tolist())
        np.testing.assert_allclose(logits, expected, atol=5e-5)
    assert not trainer.unseen
    assert toy.to_reference_model(kind, state)[1] == pytest.approx(trainer.weights, abs=5e-5)


def create_untrained_state(kind, optimizer="adagrad", sizes=toy.SIZES):
    create_layout = create_uniform_layout if kind == "lr" else searchable_layout
    layout = create_layout(toy.create_structure(kind, sizes))
    return core.init(toy.create_algorithm(kind, optimizer), toy.create_hyperparameters(optimizer, noise=0.0), layout)


@parametrize_backends
@parametrize_kernel_models
@pytest.mark.parametrize("optimizer", toy.OPTIMIZER_SETTINGS)
def test_single_row_steps_match_reference(kind, optimizer, backend):
    batches = [toy.create_batch(1, toy.SINGLE_VALUED, seed) for seed in range(15)]
    state = toy.randomize_weights(create_untrained_state(kind, optimizer))
    assert_training_matches_reference(kind, optimizer, state, batches, backend=backend)


@parametrize_backends
@parametrize_kernel_models
@pytest.mark.parametrize("optimizer", toy.OPTIMIZER_SETTINGS)
def test_step_sums_gradients_of_each_id(kind, optimizer, backend):
    batches = [toy.create_batch(16, toy.MULTI_VALUED, seed) for seed in range(3)]
    state = toy.randomize_weights(create_untrained_state(kind, optimizer))
    assert_training_matches_reference(kind, optimizer, state, batches, backend=backend)


@parametrize_backends
@parametrize_kernel_models
def test_new_values_start_from_fallback_and_add_to_its_gradient(kind, backend):
    unseen = [(field, value) for field, size in enumerate(toy.SIZES) for value in range(1, size)]
    batches = [toy.create_batch(1, toy.SINGLE_VALUED, seed) for seed in range(6)]
    batches += [toy.create_batch(16, toy.MULTI_VALUED, seed) for seed in (0, 1)]
    assert_training_matches_reference(kind, "adagrad", create_untrained_state(kind), batches, unseen, backend)


@parametrize_models
def test_step_updates_only_table_rows_in_batch(kind):
    before = toy.randomize_weights(create_untrained_state(kind))
    batch = toy.create_batch(16, toy.MULTI_VALUED)
    after, _ = core.step(
        toy.create_algorithm(kind), toy.create_hyperparameters(), before, batch.replace(ids=np.ones_like(batch.ids))
    )
    for field in range(len(toy.SIZES)):
        changed = (pack(before)[f"fields/{field}/weights"] != pack(after)[f"fields/{field}/weights"]).any(axis=1)
        assert np.flatnonzero(changed).tolist() == [1]


@parametrize_models
def test_padding_changes_neither_predictions_nor_training(kind):
    unpadded = toy.create_batch(7, toy.SINGLE_VALUED, seed=9)
    padded = toy.create_batch(16, toy.MULTI_VALUED, seed=1)
    padded.values[:7] = 0
    padded.weights[:] = 0
    columns = [toy.MULTI_VALUED.index(field) for field in toy.SINGLE_VALUED]
    padded.ids[:7, columns] = unpadded.ids
    padded.values[:7, columns] = unpadded.values
    padded.labels[:7] = unpadded.labels
    padded.weights[:7] = unpadded.weights
    train_batch = partial(core.step, toy.create_algorithm(kind), toy.create_hyperparameters())
    expected_state, expected_logits = train_batch(create_untrained_state(kind), unpadded)
    padded_state, padded_logits = train_batch(create_untrained_state(kind), padded)
    np.testing.assert_allclose(padded_logits[:7], expected_logits, atol=1e-6)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), pack(expected_state), pack(padded_state))


@parametrize_models
def test_batch_boundaries_change_no_prediction(kind):
    predict_logits = partial(core.compute_logits, toy.create_algorithm(kind).forward, toy.create_trained_state(kind))
    batch = toy.create_batch(30, toy.MULTI_VALUED)
    single_row_logits = np.concatenate([predict_logits(batch.take_rows(slice(row, row + 1))) for row in range(30)])
    np.testing.assert_allclose(single_row_logits, predict_logits(batch), atol=1e-6)


@parametrize_models
def test_steps_equal_repeated_step_and_return_logits_before_update(kind):
    algorithm = toy.create_algorithm(kind)
    batch = toy.create_batch(48, toy.MULTI_VALUED)
    state = create_untrained_state(kind)
    scanned, scanned_logits = core.steps(
        algorithm, toy.create_hyperparameters(), create_untrained_state(kind), batch.stacked(3, 16)
    )
    for index in range(3):
        rows = batch.take_rows(slice(16 * index, 16 * index + 16))
        np.testing.assert_allclose(
            scanned_logits[index], core.compute_logits(algorithm.forward, state, rows), atol=1e-5
        )
        state, _ = core.step(algorithm, toy.create_hyperparameters(), state, rows)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), pack(state), pack(scanned))


@pytest.mark.slow
def test_jit_equals_eager():
    arguments = (
        toy.create_algorithm("offset"),
        toy.create_hyperparameters(),
        toy.create_trained_state("offset"),
        toy.create_batch(16, toy.MULTI_VALUED),
    )
    with jax.disable_jit():
        eager, _ = core.step(*arguments)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), pack(eager), pack(core.step(*arguments)[0]))


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [*((kind, "adagrad") for kind in toy.KINDS), ("offset", "offset_adagrad"), ("fm", "ftrl"), ("ffm", "sgd")],
)
def test_temporary_memory_does_not_grow_with_table_size(kind, optimizer):
    algorithm = toy.create_algorithm(kind, optimizer)
    hyper = toy.create_hyperparameters(optimizer)

    def measure_temporary_bytes(size):
        layout = searchable_layout(toy.create_structure(kind, (size,) * len(toy.SIZES)))
        state = core.allocate_state.eval_shape(algorithm, hyper, layout)
        lowered = core.steps.lower(algorithm, hyper, state, toy.create_batch(64).stacked(4, 16))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert 0 < measure_temporary_bytes(1_000_000) <= measure_temporary_bytes(10_000) * 1.01


@pytest.mark.parametrize("row_count", [1, 16])
def test_step_does_not_copy_single_field_table(row_count):
    algorithm = toy.create_algorithm("offset")
    hyper = toy.create_hyperparameters()
    structure = models.offset.structure((100_000,) * 2, (1,), 4, 4).with_linear_only((100_000,))
    state = core.allocate_state.eval_shape(algorithm, hyper, searchable_layout(structure))
    lowered = core.steps.lower(
        algorithm, hyper, state, toy.create_batch(4 * row_count, (0, 1, 2)).stacked(4, row_count)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 100_000


@parametrize_models
def test_logits_do_not_depend_on_table_size(kind):
    def train_and_predict(sizes):
        state = create_untrained_state(kind, sizes=sizes)
        batches = toy.create_batch(48, toy.MULTI_VALUED).stacked(3, 16)
        _, logits = core.steps(toy.create_algorithm(kind), toy.create_hyperparameters(), state, batches)
        return logits

    np.testing.assert_allclose(
        train_and_predict(toy.SIZES), train_and_predict(tuple(size + 50 for size in toy.SIZES)), atol=1e-5
    )


def test_out_of_range_id_reads_fallback():
    predict_logits = partial(core.compute_logits, toy.create_algorithm("ffm").forward, toy.create_trained_state("ffm"))
    batch = toy.create_batch(3)
    ids = np.array([[0] * 5, [-1] * 5, toy.SIZES], np.int32)
    assert len(set(predict_logits(batch.replace(ids=ids)).tolist())) == 1


def test_batch_with_missing_field_raises_value_error():
    with pytest.raises(ValueError, match="each of the model's 5 fields"):
        core.compute_logits(
            toy.create_algorithm("ffm").forward,
            create_untrained_state("ffm"),
            toy.create_batch(3).select_fields((0, 1)),
        )


def test_hyperparameters_apply_per_field():
    hyper = toy.create_hyperparameters("sgd")
    rates = {"learning_rate": np.array([0, 0.1, 0, 0, 0.1], np.float32)}
    hyper = hyper.replace(factors=hyper.factors.replace(optimizer=rates))
    before = toy.randomize_weights(create_untrained_state("offset", "sgd"))
    after, _ = core.step(toy.create_algorithm("offset", "sgd"), hyper, before, toy.create_batch(16))
    changed = [
        (pack(before)[key] != pack(after)[key])[:, 1:].any() for key in (f"fields/{f}/weights" for f in range(5))
    ]
    assert changed == [False, True, False, False, True]


def test_optax_adagrad_trains_like_builtin_adagrad():
    def train_and_predict(optimizer):
        algorithm = core.Algorithm(toy.create_algorithm("ffm").forward, optimizer)
        settings = {"learning_rate": 0.1}
        hyper = core.Hyperparameters(settings, core.Group(settings), core.Group(settings, spread=0.3))
        state = core.init(algorithm, hyper, create_uniform_layout(toy.create_structure("ffm")))
        return core.steps(algorithm, hyper, state, toy.create_batch(64).stacked(4, 16))[1]

    np.testing.assert_allclose(train_and_predict(optax.adagrad), train_and_predict(optim.adagrad), atol=1e-4)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_members_with_different_seeds_train_under_vmap():
    algorithm = toy.create_algorithm("ffm")
    layout = create_uniform_layout(toy.create_structure("ffm"))
    batch = toy.create_batch(32).stacked(2, 16)

    def train_member(seed):
        hyper = toy.create_hyperparameters(seed=seed)
        return core.steps(algorithm, hyper, core.init(algorithm, hyper, layout), batch)[1]

    vmapped_logits = jax.vmap(train_member)(np.arange(2))
    np.testing.assert_allclose(vmapped_logits, [train_member(0), train_member(1)], atol=1e-5)
    assert np.abs(vmapped_logits[0] - vmapped_logits[1]).max() > 0.01


def test_values_of_none_equal_values_of_one():
    state = toy.create_trained_state("offset")
    batch = toy.create_batch(16)
    train_batch = partial(core.step, toy.create_algorithm("offset"), toy.create_hyperparameters(), state)
    expected_state, expected_logits = train_batch(batch)
    actual_state, actual_logits = train_batch(batch.replace(values=None))
    np.testing.assert_allclose(actual_logits, expected_logits, atol=1e-6)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), pack(expected_state), pack(actual_state))


@pytest.mark.parametrize("kind", ["offset", "ffm"])
def test_step_without_greenhouse_matches_reference_and_samples_leading_rows_for_evidence(kind):
    layout = create_uniform_layout(toy.create_structure(kind))
    state = toy.randomize_weights(core.init(toy.create_algorithm(kind), toy.create_hyperparameters(), layout))
    batch = toy.create_batch(40, toy.MULTI_VALUED)
    assert_training_matches_reference(kind, "adagrad", state, [batch])
    evidence = core.step(toy.create_algorithm(kind), toy.create_hyperparameters(noise=0.0), state, batch)[0].evidence
    sample = batch.take_rows(slice(16))
    base, terms = core.terms(toy.create_algorithm(kind).forward, state, sample)
    losses = core.entry_losses(base, terms, state.layout.role, sample.labels)
    expected = state.evidence.add_batch(losses, state.layout.role, sample.weights)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), evidence, expected)


@pytest.mark.parametrize("row_count", [1, 2, 16])
def test_tokens_share_an_inverse_index_exactly_when_they_share_a_table_row(row_count):
    sizes = (5, 3, 400, 6, 400)
    state = create_untrained_state("ffm", sizes=sizes)
    batch = toy.create_batch(row_count, toy.MULTI_VALUED)
    _, unique = find_unique_rows(state.tables["private"], state.layout, "private", batch)
    token_rows = batch.ids + state.layout.structure.get_row_starts("private")[None, list(toy.MULTI_VALUED)]
    np.testing.assert_array_equal(unique.selection.indices[unique.inverse_indices], token_rows)
    assert len(np.unique(unique.inverse_indices)) == len(np.unique(token_rows))
    assert len(unique.occurrences) == np.minimum(sizes, 1 + row_count * np.bincount(toy.MULTI_VALUED)).sum()


@pytest.mark.parametrize("optimizer", ["adagrad", "ftrl"])
def test_direct_and_deduplicated_fields_train_to_equal_weights(optimizer):
    algorithm = toy.create_algorithm("ffm", optimizer)
    hyper = toy.create_hyperparameters(optimizer)
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.3, (16 * 32, len(toy.SINGLE_VALUED))).clip(max=33).astype(np.int32) - 1
    weights = rng.choice([0.0, 1.0, 2.0], len(ids)).astype(np.float32)
    batches = toy.create_batch(len(ids)).replace(ids=ids, weights=weights).stacked(16, 32)

    def train_model(field_size):
        """Halfway, new entries leave the rows of two fields partly stale."""
        state = core.init(algorithm, hyper, searchable_layout(toy.create_structure("ffm", (field_size,) * 5)))
        state, _ = core.steps(algorithm, hyper, state, batches.take_rows(slice(8)))
        layout = search.replace_entries(jax.device_get(state.layout), [0], toy.find_slots(state, Role.GREENHOUSE)[:1])
        state = core.apply_layout(algorithm, hyper, state, layout)
        return pack(core.steps(algorithm, hyper, state, batches.take_rows(slice(8, 16)))[0])

    deduplicated = train_model(34)
    for key, expected in train_model(33).items():
        actual = deduplicated[key][: len(expected)] if expected.ndim else deduplicated[key]
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=2e-6)


def test_population_steps_do_not_copy_tables():
    state = create_untrained_state("offset", sizes=(20_000,) * len(toy.SIZES))
    hypers, states = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), (toy.create_hyperparameters(), state))
    batches = toy.create_batch(48, toy.MULTI_VALUED).stacked(3, 16)
    lowered = core.population_steps.lower(toy.create_algorithm("offset"), hypers, states, batches)
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 20
