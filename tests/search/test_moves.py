import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax import core, search
from dlfm_jax.layout import Role, searchable_layout
from dlfm_jax.storage.packing import pack, unpack

import toy


def replace_random_entries(layout, rng):
    removed_slots = rng.permutation(np.flatnonzero(layout.role == Role.LIVE))[: rng.integers(3)]
    added_slots = rng.permutation(np.flatnonzero(layout.role == Role.GREENHOUSE))[: rng.integers(1, 3)]
    return search.replace_entries(layout, removed_slots, added_slots)


@given(st.sampled_from(toy.KINDS), st.integers(0, 1000))
def test_entries_never_share_column_or_serial(kind, seed):
    layout = searchable_layout(toy.create_structure(kind))
    rng = np.random.default_rng(seed)
    for _ in range(30):
        layout = replace_random_entries(layout, rng)
        used_slots = np.flatnonzero(layout.role != Role.FREE)
        field_columns = [
            (field, column)
            for slot in used_slots
            for field, column in zip(layout.structure.blocks[layout.block[slot]], layout.columns[slot], strict=False)
        ]
        assert len(set(field_columns)) == len(field_columns)
        assert all(1 <= column < layout.width for _, column in field_columns)
        assert len(set(layout.serial[used_slots])) == len(used_slots)
        assert np.bincount(layout.block[layout.role == Role.GREENHOUSE]).max(initial=0) <= 1


@pytest.mark.parametrize("kind", toy.KINDS)
def test_moves_and_new_hyperparameters_do_not_recompile(kind):
    algorithm = toy.create_algorithm(kind)
    rng = np.random.default_rng(0)
    batches = toy.create_batch(48, toy.MULTI_VALUED).stacked(3, 16)

    def run_cycle(state, seed):
        hyper = toy.create_hyperparameters(noise=0.1 / seed, seed=seed)
        state, _ = core.steps(algorithm, hyper, state, batches)
        return core.apply_layout(algorithm, hyper, state, replace_random_entries(jax.device_get(state.layout), rng))

    state = run_cycle(toy.create_trained_state(kind), 1)
    with toy.record_compilations() as compilations:
        for seed in range(2, 500):
            state = run_cycle(state, seed)
        assert not compilations
        jax.jit(lambda x: x + 1)(1)
        assert compilations
    assert state.layout.next_serial > 300


@pytest.mark.parametrize("kind", toy.KINDS)
def test_new_entry_inherits_nothing_from_reused_columns(kind):
    state = toy.create_trained_state(kind)
    removed_slot = toy.find_slots(state, Role.LIVE)[0]
    added_slot = toy.find_slots(state, Role.GREENHOUSE)[0]
    new_state = toy.apply_move(kind, state, search.replace_entries, [removed_slot], [added_slot])
    [slot] = np.flatnonzero(np.asarray(new_state.layout.serial) >= int(state.layout.next_serial))
    terms = np.asarray(core.terms(toy.create_algorithm(kind).forward, new_state, toy.create_batch(16))[1])
    assert slot == removed_slot
    assert np.ptp(terms[:, slot]) == 0
    assert terms[0, slot] != 0
    assert [float(sums[slot]) for sums in jax.tree.leaves(new_state.evidence)] == [0] * 4


def test_move_on_slot_of_wrong_role_is_rejected():
    layout = searchable_layout(toy.create_structure("ffm"))
    with pytest.raises(ValueError, match=r"\[0\] do not have the role GREENHOUSE, but LIVE"):
        search.add_entries(layout, [0])


@given(st.sampled_from(toy.KINDS), st.lists(st.integers(0, 1000), max_size=6))
def test_moves_change_logits_by_their_terms_and_result_can_be_packed(kind, seeds):
    algorithm = toy.create_algorithm(kind)
    state = toy.create_trained_state(kind)
    batch = toy.create_batch(16)
    for seed in seeds:
        base, terms = core.terms(algorithm.forward, state, batch)
        state = toy.apply_move(kind, state, replace_random_entries, np.random.default_rng(seed))
        expected = base + np.asarray(terms)[:, toy.find_slots(state, Role.LIVE)].sum(axis=1)
        np.testing.assert_allclose(core.compute_logits(algorithm.forward, state, batch), expected, atol=1e-5)
    arrays = pack(state)
    optimizer = algorithm.optimizer(**toy.create_hyperparameters().bias)
    np.testing.assert_equal(pack(unpack(arrays, state.layout.structure, optimizer)), arrays)


def test_end_cycle_decays_evidence_and_resets_age_of_promoted_entry():
    state = toy.create_trained_state("ffm")
    benefits = np.array(state.evidence.benefit)
    slot = len(state.layout.role) - 1
    moves = [search.Move("remove", 0, 0, "", 0, 0), search.Move("add", slot, 9, "", 0, 0)]
    evidence = search.end_cycle(toy.create_algorithm("ffm"), toy.create_hyperparameters(), state, moves, 0.5).evidence
    np.testing.assert_allclose(evidence.benefit[1:], benefits[1:] / 2)
    assert np.flatnonzero(np.asarray(evidence.age) == 0).tolist() == [0, slot]
