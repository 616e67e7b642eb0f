from functools import cache, partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax import core, models, search
from dlfm_jax.layout import Role, add_spare_rows, create_fixed_layout, create_uniform_layout, searchable_layout
from dlfm_jax.storage.packing import pack

import toy

BATCH = toy.create_batch(16, toy.MULTI_VALUED, seed=7)
IDENTITY_ORIGINS = [search.Origin(field, np.arange(size)) for field, size in enumerate(toy.SIZES)]
assert_close = partial(np.testing.assert_allclose, atol=1e-5)


@cache
def create_source(kind):
    """Return a state with unequal block lengths, stale weights and a reused slot."""
    state = toy.create_trained_state(kind)
    return toy.apply_move(kind, state, search.replace_entries, [0], toy.find_slots(state, Role.GREENHOUSE)[-1:])


def initialize_from(kind, source, layout, origins=IDENTITY_ORIGINS):
    return search.educated_init(toy.create_algorithm(kind), toy.create_hyperparameters(), source, layout, origins)


def describe_entries(state):
    """Return each entry's role and its terms for `BATCH`, by serial."""
    layout = jax.device_get(state.layout)
    _, terms = core.terms(models.ffm.forward, state, BATCH)
    return {layout.serial[slot]: (layout.role[slot], terms[:, slot].tolist()) for slot in np.flatnonzero(layout.role)}


def train_one_step(kind, state):
    return core.step(toy.create_algorithm(kind), toy.create_hyperparameters(), state, BATCH)


@pytest.mark.parametrize("kind", toy.KINDS)
def test_unchanged_structure_predicts_and_trains_like_source(kind):
    source = create_source(kind)
    structure = toy.create_structure(kind)
    lengths = search.allocate(source, structure, IDENTITY_ORIGINS)
    state = initialize_from(kind, source, add_spare_rows(searchable_layout(structure, 0, lengths)))
    actual, actual_logits = train_one_step(kind, state)
    expected, expected_logits = train_one_step(kind, source)
    assert_close(actual_logits, expected_logits)
    jax.tree.map(assert_close, pack(actual), pack(expected))


def test_fields_and_values_can_be_reordered_and_new_values_read_fallback():
    source = create_source("ffm")
    sizes = tuple(size + 1 for size in reversed(toy.SIZES))
    origins = [search.Origin(4 - field, np.r_[0, -1, size - 2 : 0 : -1]) for field, size in enumerate(sizes)]
    structure = models.ffm.structure(sizes, 2)
    layout = create_fixed_layout(structure, search.allocate(source, structure, origins))
    state = initialize_from("ffm", source, layout, origins)
    batch = toy.create_batch(16)
    ids = np.where(batch.ids == 0, 1, np.array(toy.SIZES)[None] + 1 - batch.ids)[:, ::-1].astype(np.int32)
    actual = core.compute_logits(models.ffm.forward, state, batch.replace(ids=ids))
    assert_close(actual, core.compute_logits(models.ffm.forward, source, batch))


def test_shrunk_block_keeps_best_entries_and_moves_next_to_greenhouse():
    source = toy.create_trained_state("ffm")
    benefits = np.r_[np.tile([2, 3, 3, 2], 5), np.ones(10)].astype(np.float32)
    source = source.replace(evidence=source.evidence.replace(benefit=benefits))
    structure = toy.create_structure("ffm")
    lengths = search.allocate(source, structure, IDENTITY_ORIGINS, 1, 0.5)
    entries = describe_entries(initialize_from("ffm", source, searchable_layout(structure, 0, lengths)))
    source_entries = describe_entries(source)
    roles_by_benefit = {3: Role.LIVE, 2: Role.GREENHOUSE}
    assert entries == {serial: (roles_by_benefit[benefits[serial]], source_entries[serial][1]) for serial in range(20)}


def test_grown_block_takes_greenhouse_entry_and_then_new_entries():
    source = toy.create_trained_state("ffm")
    structure = models.ffm.structure(toy.SIZES, 4)
    lengths = search.allocate(source, structure, IDENTITY_ORIGINS)
    state = initialize_from("ffm", source, create_fixed_layout(structure, lengths))
    entries = describe_entries(state)
    assert sorted(entries) == list(range(40))
    expected = {serial: (Role.LIVE, terms) for serial, (_, terms) in describe_entries(source).items()}
    assert {serial: entries[serial] for serial in range(30)} == expected
    assert all(np.any(entries[serial][1]) for serial in range(30, 40))
    assert (np.asarray(state.evidence.weight) > 0).tolist() == (np.asarray(state.layout.serial) < 30).tolist()


def test_gradients_are_scaled_for_entries_added_by_warm_start_but_not_for_later_ones():
    source = toy.create_trained_state("ffm", optimizer="sgd")
    algorithm = toy.create_algorithm("ffm", "sgd")
    hyper = toy.create_hyperparameters("sgd", noise=0.0)
    layout = searchable_layout(toy.create_structure("ffm"), 0, (3,) * 10)
    scaled_state = search.educated_init(algorithm, hyper, source, layout, IDENTITY_ORIGINS)
    unscaled_state = scaled_state.replace(layout=scaled_state.layout.replace(gradient_scale=np.ones(40, np.float32)))

    def compute_update(state):
        new_state, _ = core.step(algorithm, hyper, state, BATCH)
        return pack(new_state)["fields/0/weights"] - pack(scaled_state)["fields/0/weights"]

    expected_scales = np.r_[1, [1, 1, 1, 0.25] * 4][None]
    assert_close(compute_update(scaled_state), compute_update(unscaled_state) * expected_scales)
    new_layout = search.replace_entries(jax.device_get(scaled_state.layout), [0], [30])
    assert new_layout.gradient_scale[0] == 1
    assert new_layout.gradient_scale[30] == 0.25


def test_allocate_gives_new_field_nominal_lengths_and_omits_dropped_field():
    structure = models.ffm.structure((*toy.SIZES[1:], 9), 2)
    lengths = search.allocate(create_source("ffm"), structure, [*IDENTITY_ORIGINS[1:], None], 0.5, 0.5)
    expected = {**dict.fromkeys(structure.blocks, 2), (2, 3): 3, **{(field, 4): 1 for field in range(4)}}
    assert dict(zip(structure.blocks, lengths, strict=True)) == expected


@given(st.lists(st.integers(0, 12), min_size=10, max_size=10), st.floats(0.1, 3))
def test_allocate_keeps_proportions(source_lengths, fraction):
    layout = create_fixed_layout(toy.create_structure("ffm"), tuple(source_lengths))
    source = core.State(layout, {}, 0.0, (), core.Evidence(*np.ones((4, len(layout.role)))))
    lengths = search.allocate(source, layout.structure, IDENTITY_ORIGINS, 1, fraction)
    expected = np.multiply(source_lengths, fraction)
    assert np.abs(lengths - expected).max() < 1
    assert -1 < lengths.sum() - expected.sum() < 1e-3


@pytest.mark.parametrize("kind", ["fwfm", "fmfm"])
def test_coupling_is_copied_by_field(kind):
    def create_layout(sizes):
        if kind == "fwfm":
            return create_uniform_layout(models.fwfm.structure(sizes, 1))
        return create_uniform_layout(models.fmfm.structure(sizes, (1,) * len(sizes)))

    source = core.init(toy.create_algorithm(kind), toy.create_hyperparameters(), create_layout(toy.SIZES))
    tens = np.arange(5, dtype=np.float32) * 10
    source = source.replace(coupling=source.coupling._replace(weights=np.add.outer(tens, tens)))
    origins = [IDENTITY_ORIGINS[3], None, IDENTITY_ORIGINS[1]]
    state = initialize_from(kind, source, create_layout((toy.SIZES[3], 7, toy.SIZES[1])), origins)
    assert np.asarray(state.coupling.weights)[np.triu_indices(3, 1)].tolist() == [1, 40, 1]


def test_origin_with_wrong_row_count_is_rejected():
    origins = [IDENTITY_ORIGINS[1], IDENTITY_ORIGINS[0], *IDENTITY_ORIGINS[2:]]
    with pytest.raises(ValueError, match=r"origins\[0\] .* 3 rows .* a row for each value: 5 rows"):
        initialize_from("ffm", create_source("ffm"), create_uniform_layout(toy.create_structure("ffm")), origins)


@pytest.mark.parametrize("kind", ["offset", "ffm"])
def test_compacted_state_has_fewer_slots_and_trains_identically(kind):
    state = toy.create_trained_state(kind)
    added_slots = toy.find_slots(state, Role.GREENHOUSE)[:1]
    state = toy.apply_move(kind, state, search.replace_entries, toy.find_slots(state, Role.LIVE), added_slots)
    hyper = toy.create_hyperparameters()
    compacted = search.compact_state(toy.create_algorithm(kind), hyper, core.clone_state(state), max_entries=1)
    assert len(compacted.layout.role) < len(state.layout.role)
    expected, expected_logits = train_one_step(kind, state)
    actual, actual_logits = train_one_step(kind, compacted)
    np.testing.assert_allclose(actual_logits, expected_logits, atol=1e-6)
    jax.tree.map(assert_close, pack(actual), pack(expected))
