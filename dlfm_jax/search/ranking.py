"""The order in which strategies remove and add entries (DLFM paper, V-B and V-C)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from dlfm_jax.core import Evidence
from dlfm_jax.layout import Layout, Role
from dlfm_jax.search.budget import Budget
from dlfm_jax.search.moves import Action, Move

MIN_AGE = 1
"""The number of cycle ends for which a new entry is exempt from removal, unless the budget cannot be met otherwise."""


@dataclass(frozen=True, eq=False)
class Ranking:
    """A model's entries, sorted by their benefit divided by their price.

    The paper sorts by the loss alone. Dividing by `Budget.prices` requires more benefit of an entry that has more
    parameters.

    Attributes:
        layout: The model's layout, on the host.
        evidence: The model's evidence, on the host.
        budget: The budget that sets the prices.
    """

    layout: Layout
    evidence: Evidence
    budget: Budget

    @cached_property
    def benefit(self) -> Float[np.ndarray, " slots"]:
        """The mean reduction in LogLoss per row that is due to each slot's entry."""
        return self.evidence.compute_mean_benefits()

    @cached_property
    def z_score(self) -> Float[np.ndarray, " slots"]:
        """Each slot's `benefit` divided by its standard error."""
        return self.evidence.compute_z_scores()

    @cached_property
    def young(self) -> Bool[np.ndarray, " slots"]:
        """Whether each slot's entry was allocated or promoted fewer than `MIN_AGE` cycle ends ago."""
        return self.evidence.age < MIN_AGE

    @cached_property
    def benefit_per_price(self) -> Float[np.ndarray, " slots"]:
        """Each slot's `benefit` divided by the price of an entry of its block."""
        return self.benefit / self.budget.prices(self.layout.used)[self.layout.block]

    def weakest(self) -> Int[np.ndarray, " candidates"]:
        """List the candidates for removal (V-B).

        Returns:
            The live slots in ascending order of `benefit_per_price`, with the `young` ones last.
        """
        order = np.lexsort((self.benefit_per_price, self.young))
        return order[self.layout.role[order] == Role.LIVE]

    def ripest(self) -> Int[np.ndarray, " candidates"]:
        """List the candidates for addition (V-C).

        Returns:
            The Greenhouse slots that have evidence, in descending order of `benefit_per_price`.
        """
        order = np.argsort(-self.benefit_per_price, kind="stable")
        return order[(self.layout.role[order] == Role.GREENHOUSE) & (self.evidence.weight[order] > 0)]

    def moves(self, action: Action, slots: Int[np.ndarray, " moves"], reason: str) -> list[Move]:
        """Create moves that record their entries' benefits and z-scores.

        Args:
            action: `remove` or `add`.
            slots: The slots of the entries.
            reason: The label that the history records for each move.

        Returns:
            One move for each of `slots`, in that order.
        """
        blocks = self.layout.block
        return [
            Move(action, int(slot), int(blocks[slot]), reason, float(self.benefit[slot]), float(self.z_score[slot]))
            for slot in slots
        ]


def prune_entries(layout: Layout, evidence: Evidence, budget: Budget) -> list[Move]:
    """Select the lowest-ranked entries whose removal brings a model within its budget.

    Args:
        layout: The model's layout, on the host.
        evidence: The model's evidence, on the host.
        budget: The limits to meet.

    Returns:
        The removals, with the reason `budget`. The list is empty if the model is within the budget.
    """
    lengths = layout.lengths()
    if budget.allows_lengths(layout.used, lengths):
        return []
    ranking = Ranking(layout, evidence, budget)
    candidates = ranking.weakest()
    removal_count = budget.count_required_removals(layout.used, lengths, layout.block[candidates])
    return ranking.moves("remove", candidates[:removal_count], "budget")
