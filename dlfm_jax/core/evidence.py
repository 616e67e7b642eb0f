"""The running statistics of each entry's effect on the loss, from which the search selects its moves."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from dlfm_jax.core.losses import Losses
from dlfm_jax.layout import Role

_MIN_DENOMINATOR = 1e-30


class Evidence(struct.PyTreeNode):
    """Sums over rows, for each slot, of d = w·(the loss without its entry − the loss with it), where w is a row weight.

    The paper sums the losses themselves (DLFM paper, V-B and V-C). In float32, their difference would be lost to
    rounding.

    Attributes:
        benefit: Σ d. It has the same meaning for live and Greenhouse entries, so it remains valid after a promotion.
        square: Σ d².
        weight: Σ w.
        age: The number of cycles since the entry was allocated or promoted.
    """

    benefit: Float[Any, " slots"]
    square: Float[Any, " slots"]
    weight: Float[Any, " slots"]
    age: Int[Any, " slots"]

    @classmethod
    def create_empty(cls, slot_count: int) -> Self:
        """Return all-zero evidence for `slot_count` slots."""
        return cls(
            benefit=jnp.zeros(slot_count, jnp.float32),
            square=jnp.zeros(slot_count, jnp.float32),
            weight=jnp.zeros(slot_count, jnp.float32),
            age=jnp.zeros(slot_count, jnp.int32),
        )

    def add_batch(self, losses: Losses, role: Int[Array, " slots"], weights: Float[Array, " rows"]) -> Self:
        """Accumulate a batch, with d = w·(L₋ᵢ − L) for a live slot i and d = w·(L − L₊ⱼ) for a Greenhouse slot j.

        Args:
            losses: The batch's `entry_losses`.
            role: The `Role` of each slot.
            weights: The weight w of each row.

        Returns:
            The updated evidence.
        """
        loss_changes = (losses.shifted - losses.full[:, None]) * weights[:, None]
        return self.replace(
            benefit=self.benefit + jnp.where(role == Role.GREENHOUSE, -1.0, 1.0) * loss_changes.sum(axis=0),
            square=self.square + (loss_changes**2).sum(axis=0),
            weight=self.weight + weights.sum(),
        )

    def advance_cycle(self, decay: float) -> Self:
        """Start the next cycle.

        Args:
            decay: The multiplier of the three sums.

        Returns:
            The decayed evidence, with every `age` incremented.
        """
        return self.replace(
            benefit=self.benefit * decay, square=self.square * decay, weight=self.weight * decay, age=self.age + 1
        )

    def compute_mean_benefits(self) -> Float[np.ndarray, " slots"]:
        """Return Σ d / Σ w in float64: the mean reduction in LogLoss that is due to each entry."""
        return np.asarray(self.benefit, np.float64) / np.maximum(self.weight, _MIN_DENOMINATOR)

    def compute_z_scores(self) -> Float[np.ndarray, " slots"]:
        """Return Σ d / √(Σ d²) in float64: each entry's benefit in standard errors."""
        return np.asarray(self.benefit, np.float64) / np.maximum(np.sqrt(self.square), _MIN_DENOMINATOR)
