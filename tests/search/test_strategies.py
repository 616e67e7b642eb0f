import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax import DlfmError, core, models, register_model, register_strategy, search
from dlfm_jax.layout import Role, searchable_layout

import toy

# Slots 0 to 2 are live and 3 to 5 are the Greenhouse, for the blocks (0, 1), (0, 2) and (1, 2).
LAYOUT = searchable_layout(models.ffm.structure((10, 10, 100), 1))
UNIFORM_BUDGET = search.Budget.of(LAYOUT.structure, 1.0)
LOOSE_BUDGET = search.Budget(9, search.UNLIMITED)


def summarize_moves(moves):
    return [(move.action, move.slot) for move in moves]


def apply_to_layout(layout, moves):
    removed_slots = [move.slot for move in moves if move.action == "remove"]
    added_slots = [move.slot for move in moves if move.action == "add"]
    return search.replace_entries(layout, removed_slots, added_slots)


def run_greedy(z_scores, budget=UNIFORM_BUDGET, ages=(5,) * 6, **settings):
    evidence = core.Evidence(np.array(z_scores, float), np.ones(6), np.full(6, 100.0), np.array(ages))
    return summarize_moves(search.greedy(LAYOUT, evidence, budget, **settings))


def propose_variants(budget, limit=2, evidence_weight=100.0):
    benefits = np.array([1.0, 30, 20, 1, 90, 80])
    evidence = core.Evidence(benefits, np.ones(6), np.full(6, evidence_weight), np.full(6, 5))
    variants = search.propose_structural_variants(LAYOUT, evidence, budget, limit)
    return {name: summarize_moves(moves) for name, moves in variants.items()}


def create_context(progress=0.2, seed=0):
    return search.StrategyContext(3, 2.0, progress, np.random.default_rng(seed))


def add_all_entries(layout, evidence, budget, context):
    ranking = search.Ranking(layout, evidence, budget)
    return ranking.moves("add", ranking.ripest(), "all")


@pytest.fixture(scope="module")
def layout_and_evidence():
    state = toy.create_trained_state("ffm")
    return jax.device_get((state.layout, state.evidence))


def test_greedy_makes_no_move_below_significance():
    assert run_greedy([-1.9, 0, 1, 1.9, 1.9, 1.9]) == []


def test_greedy_removes_harmful_entries_up_to_limit():
    assert run_greedy([-3, -4, 5, 0, 0, 0], limit=1) == [("remove", 0)]


def test_greedy_replaces_only_entry_of_lower_benefit():
    assert run_greedy([9, 1, 9, 3, 0, 0]) == [("remove", 1), ("add", 3)]
    assert run_greedy([9, 4, 9, 3, 0, 0]) == []


def test_greedy_requires_more_benefit_of_entry_with_more_parameters():
    assert run_greedy([1, 3, 9, 0, 0, 3.5]) == []
    assert run_greedy([1, 3, 9, 0, 0, 4.5]) == [("remove", 0), ("remove", 1), ("add", 5)]


def test_greedy_removes_young_entry_only_to_meet_budget():
    assert run_greedy([-9, 9, 9, 3, 0, 0], ages=(0, 5, 5, 5, 5, 5)) == []
    assert len(run_greedy([9] * 3 + [0] * 3, search.Budget(0, 1000), ages=(0,) * 6)) == 3


@given(st.sampled_from(toy.KINDS), st.floats(0.35, 2), st.integers(0, 1000))
def test_greedy_always_meets_budget(kind, fraction, seed):
    budget = search.Budget.of(toy.create_structure(kind), fraction)
    layout = searchable_layout(toy.create_structure(kind), budget.entries)
    rng = np.random.default_rng(seed)
    ones = np.ones(len(layout.role))
    for _ in range(5):
        evidence = core.Evidence(rng.normal(1, 3, len(ones)), ones, ones, rng.integers(0, 3, len(ones)))
        layout = apply_to_layout(layout, search.greedy(layout, evidence, budget))
        assert layout.count_entries() <= budget.entries
        assert layout.count_parameters() <= budget.parameters


def test_structural_variants_include_limit_of_each_kind():
    assert propose_variants(LOOSE_BUDGET) == {
        "remove 1": [("remove", 0)],
        "remove 2": [("remove", 0), ("remove", 2)],
        "add 1": [("add", 4)],
        "add 2": [("add", 4), ("add", 5)],
        "replace 1": [("remove", 0), ("add", 4)],
        "replace 2": [("remove", 0), ("remove", 2), ("add", 4), ("add", 5)],
    }


def test_structural_variants_that_exceed_either_limit_are_omitted():
    entry_budget = search.Budget(3, search.UNLIMITED)
    assert list(propose_variants(entry_budget)) == ["remove 1", "remove 2", "replace 1", "replace 2"]
    assert list(propose_variants(UNIFORM_BUDGET)) == ["remove 1", "remove 2"]


def test_structural_variants_use_only_entries_with_evidence():
    assert len(propose_variants(LOOSE_BUDGET, limit=50)) == 9
    assert propose_variants(LOOSE_BUDGET, evidence_weight=0.0) == {}


@pytest.mark.parametrize("fraction", [0.3, 1])
@pytest.mark.parametrize("strategy", [*search.BUILTIN_STRATEGIES.values(), add_all_entries])
def test_run_strategy_enforces_budget(layout_and_evidence, strategy, fraction):
    layout, evidence = layout_and_evidence
    budget = search.Budget.of(layout.used, fraction)
    moves = search.run_strategy(strategy, layout, evidence, budget, create_context())
    assert budget.allows_lengths(layout.used, apply_to_layout(layout, moves).lengths())


def test_random_moves_ignore_evidence_and_stop_adding_at_half_epoch(layout_and_evidence):
    layout, evidence = layout_and_evidence
    budget = search.Budget.of(layout.used, 1)
    moved_slots = {
        move.slot
        for seed in range(60)
        for move in search.select_random_moves(layout, evidence, budget, create_context(seed=seed))
    }
    assert moved_slots == set(np.flatnonzero(layout.role != Role.FREE))
    assert search.select_random_moves(layout, evidence, budget, create_context(progress=0.5)) == []


def test_builtin_names_cannot_be_registered():
    with pytest.raises(DlfmError, match="another name"):
        register_strategy("population", add_all_entries)
    with pytest.raises(DlfmError, match="a name of its own"):
        register_model("ffm", None, None, like="ffm")
