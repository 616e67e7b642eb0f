"""The search strategies: pure functions that select the moves at the end of a cycle.

Every `layout` and `evidence` argument in this module is on the host.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dlfm_jax.core import Evidence
from dlfm_jax.layout import Layout, Role
from dlfm_jax.search.budget import Budget
from dlfm_jax.search.moves import Action, Move
from dlfm_jax.search.ranking import Ranking, prune_entries


class StrategyContext(NamedTuple):
    """The settings and the training progress that a strategy receives as its fourth argument.

    Attributes:
        limit: The config key `search.moves`: the maximum number of moves of one kind.
        significance: The config key `search.significance`: the z-score threshold.
        progress: The fraction of the epoch's rows that have been trained on.
        rng: A generator seeded by the run's seed and the cycle, so that a resumed run draws the same numbers.
    """

    limit: int
    significance: float
    progress: float
    rng: np.random.Generator


type Strategy = Callable[[Layout, Evidence, Budget, StrategyContext], list[Move]]
"""A function that selects a cycle's moves. It need not meet the budget, which `run_strategy` enforces."""


def run_strategy(
    strategy: Strategy, layout: Layout, evidence: Evidence, budget: Budget, context: StrategyContext
) -> list[Move]:
    """Call a strategy, and enforce the budget on its result.

    Args:
        strategy: A built-in or registered strategy.
        layout: The model's layout.
        evidence: The model's evidence.
        budget: The limits to meet.
        context: The strategy's fourth argument.

    Returns:
        The strategy's moves, followed by the removals that the budget requires after them. An addition that one of
        those removals would undo is omitted together with that removal.
    """
    moves = strategy(layout, evidence, budget, context)
    roles = np.array(layout.role)
    for move in moves:
        roles[move.slot] = Role.LIVE if move.action == "add" else Role.FREE
    removals = prune_entries(layout.replace(role=roles), evidence, budget)
    cancelled_slots = {move.slot for move in moves} & {move.slot for move in removals}
    return [move for move in moves + removals if move.slot not in cancelled_slots]


def greedy(layout: Layout, evidence: Evidence, budget: Budget, limit: int = 4, significance: float = 2.0) -> list[Move]:
    """Select one cycle's moves from the evidence of a single model.

    The paper trains a copy of the model for each candidate set of moves (V-D). This strategy trains no copy. It sorts
    the entries by benefit per price, and then:

    1. Removes up to `limit` entries that significantly increase the loss.
    2. Removes the lowest-ranked entries until the model is within the budget.
    3. Adds up to `limit` Greenhouse entries that significantly reduce the loss. If one exceeds the budget, it replaces
       the lowest-ranked entries, provided that their total benefit is less than its own.

    Args:
        layout: The model's layout, on the host.
        evidence: The model's evidence, on the host.
        budget: The limits to meet.
        limit: The maximum number of removals in step 1, and of additions in step 3.
        significance: The absolute z-score above which a change in the loss is significant.

    Returns:
        The moves, with the reasons `harmful` (step 1), `budget` (step 2), and `replaced` and `beneficial` (step 3).
    """
    ranking = Ranking(layout, evidence, budget)
    structure = layout.used
    lengths = layout.lengths()
    live_slots = ranking.weakest()
    moves: list[Move] = []

    def append_moves(action: Action, slots: Int[np.ndarray, " moves"], reason: str) -> None:
        """Record `action` for `slots`, and update `live_slots` and `lengths` to match."""
        nonlocal live_slots
        live_slots = live_slots[~np.isin(live_slots, slots)]
        np.add.at(lengths, layout.block[slots], 1 if action == "add" else -1)
        moves.extend(ranking.moves(action, slots, reason))

    is_harmful = (ranking.z_score[live_slots] < -significance) & ~ranking.young[live_slots]
    append_moves("remove", live_slots[is_harmful][:limit], "harmful")

    removal_count = budget.count_required_removals(structure, lengths, layout.block[live_slots])
    append_moves("remove", live_slots[:removal_count], "budget")

    greenhouse_slots = ranking.ripest()
    for slot in greenhouse_slots[ranking.z_score[greenhouse_slots] > significance]:
        if sum(move.action == "add" for move in moves) == limit:
            break
        new_lengths = lengths.copy()
        new_lengths[layout.block[slot]] += 1
        removable_slots = live_slots[~ranking.young[live_slots]]
        removal_count = budget.count_required_removals(structure, new_lengths, layout.block[removable_slots])
        if removal_count is None:
            continue
        replaced_slots = removable_slots[:removal_count]
        if ranking.benefit[replaced_slots].sum() < ranking.benefit[slot]:
            append_moves("remove", replaced_slots, "replaced")
            append_moves("add", np.array([slot]), "beneficial")
    return moves


def select_random_moves(layout: Layout, evidence: Evidence, budget: Budget, context: StrategyContext) -> list[Move]:
    """Select moves at random, as the experimental control for `greedy`.

    Entries are added only in the first half of the epoch, so that the model can converge in the second.

    Args:
        layout: The model's layout.
        evidence: The model's evidence, which is recorded in the moves.
        budget: The limits to meet.
        context: The number of additions, the progress and the random generator.

    Returns:
        The removals that the budget requires, followed by up to `context.limit` additions.
    """
    ranking = Ranking(layout, evidence, budget)
    addition_count = context.limit if context.progress < 0.5 else 0
    added_slots = context.rng.permutation(ranking.ripest())[:addition_count]
    lengths = layout.lengths()
    np.add.at(lengths, layout.block[added_slots], 1)
    live_slots = context.rng.permutation(ranking.weakest())
    removal_count = budget.count_required_removals(layout.used, lengths, layout.block[live_slots])
    return ranking.moves("remove", live_slots[:removal_count], "random") + ranking.moves("add", added_slots, "random")


def propose_structural_variants(
    layout: Layout, evidence: Evidence, budget: Budget, limit: int = 4
) -> dict[str, list[Move]]:
    """List the structural variants that the population strategy trains (DLFM paper, V-D).

    For each ℓ from 1 to `limit`:

    - `remove ℓ` removes the ℓ lowest-ranked live entries,
    - `add ℓ` promotes the ℓ highest-ranked Greenhouse entries,
    - `replace ℓ` does both.

    Args:
        layout: The incumbent model's layout.
        evidence: The incumbent model's evidence. Entries without any are neither removed nor added.
        budget: Variants that would exceed it are omitted.
        limit: The paper's N.

    Returns:
        The moves of up to 3N variants, by name. Each move has the reason `won`, as only the winner's are recorded.
    """
    ranking = Ranking(layout, evidence, budget)
    live_slots = ranking.weakest()
    live_slots = live_slots[evidence.weight[live_slots] > 0]
    greenhouse_slots = ranking.ripest()
    variants = {}
    for kind in ("remove", "add", "replace"):
        for count in range(1, limit + 1):
            removal_count = 0 if kind == "add" else count
            addition_count = 0 if kind == "remove" else count
            if removal_count > len(live_slots) or addition_count > len(greenhouse_slots):
                break
            removed_slots = live_slots[:removal_count]
            added_slots = greenhouse_slots[:addition_count]
            lengths = layout.lengths()
            np.subtract.at(lengths, layout.block[removed_slots], 1)
            np.add.at(lengths, layout.block[added_slots], 1)
            if budget.allows_lengths(layout.used, lengths):
                moves = ranking.moves("remove", removed_slots, "won") + ranking.moves("add", added_slots, "won")
                variants[f"{kind} {count}"] = moves
    return variants


BUILTIN_STRATEGIES: Mapping[str, Strategy] = MappingProxyType(
    {
        "none": lambda layout, evidence, budget, context: [],
        "greedy": lambda layout, evidence, budget, context: greedy(
            layout, evidence, budget, context.limit, context.significance
        ),
        "random": select_random_moves,
    }
)
"""The strategies that train one model, by their value of `search.strategy`. `population` is in `dlfm_jax.training`."""
