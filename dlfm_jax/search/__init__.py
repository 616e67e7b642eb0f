"""Structure search: the size budget, the moves that add and remove entries, their strategies, and warm starts."""

from dlfm_jax.search import tuning
from dlfm_jax.search.budget import UNLIMITED, Budget, compute_ramped_fraction
from dlfm_jax.search.moves import Action, Move, add_entries, apply_moves, end_cycle, remove_entries, replace_entries
from dlfm_jax.search.ranking import Ranking, prune_entries
from dlfm_jax.search.strategies import (
    BUILTIN_STRATEGIES,
    Strategy,
    StrategyContext,
    greedy,
    propose_structural_variants,
    run_strategy,
    select_random_moves,
)
from dlfm_jax.search.warm_start import NEW_ENTRY_GRADIENT_SCALE, Origin, allocate, compact_state, educated_init

__all__ = [
    "BUILTIN_STRATEGIES",
    "NEW_ENTRY_GRADIENT_SCALE",
    "UNLIMITED",
    "Action",
    "Budget",
    "Move",
    "Origin",
    "Ranking",
    "Strategy",
    "StrategyContext",
    "add_entries",
    "allocate",
    "apply_moves",
    "compact_state",
    "compute_ramped_fraction",
    "educated_init",
    "end_cycle",
    "greedy",
    "propose_structural_variants",
    "prune_entries",
    "remove_entries",
    "replace_entries",
    "run_strategy",
    "select_random_moves",
    "tuning",
]
