"""The upper bound on a model's size (DLFM paper, V-D and V-E)."""

from math import floor
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dlfm_jax.layout import Structure

UNLIMITED = 1 << 62
"""A limit that no model reaches."""


class Budget(NamedTuple):
    """The limits on a model's live entries and parameters.

    The paper limits only the entries (V-E), which lets the search move them to the largest fields and so increase the
    parameter count. For that behaviour, set `parameters` to `UNLIMITED`.

    Attributes:
        entries: The maximum number of live entries.
        parameters: The maximum number of live parameters.
    """

    entries: int
    parameters: int

    @classmethod
    def of(cls, structure: Structure, fraction: float) -> "Budget":
        """Create the budget that is a fraction of the uniform model, whose blocks all have their initial lengths.

        Args:
            structure: The fields and blocks.
            fraction: The factor on the uniform model's entry count and parameter count. It may exceed 1.

        Returns:
            The budget, with both limits rounded down.
        """
        uniform_sizes = (sum(structure.lengths), structure.count_parameters(structure.lengths))
        # 0.29 * 100 is 28.999… in floating point, so round before taking the floor.
        return cls(*(floor(round(fraction * size, 6)) for size in uniform_sizes))

    def allows_lengths(self, structure: Structure, lengths: Int[np.ndarray, " blocks"]) -> bool:
        """Check a model's size against the budget.

        Args:
            structure: The fields and blocks.
            lengths: The number of live entries of each block.

        Returns:
            Whether the model is within both limits.
        """
        return bool(lengths.sum() <= self.entries and structure.count_parameters(lengths) <= self.parameters)

    def count_required_removals(
        self, structure: Structure, lengths: Int[np.ndarray, " blocks"], blocks: Int[np.ndarray, " candidates"]
    ) -> int | None:
        """Count the entries that must be removed to bring a model within the budget.

        Args:
            structure: The fields and blocks.
            lengths: The number of live entries of each block.
            blocks: The block of each entry that may be removed, in order of removal.

        Returns:
            The length of the shortest sufficient prefix of `blocks`, or None if all of `blocks` is not enough.
        """
        entry_counts = lengths.sum() - np.arange(len(blocks) + 1)
        removed_parameters = np.cumsum(np.r_[0, structure.parameters_per_entry[blocks]])
        parameter_counts = structure.count_parameters(lengths) - removed_parameters
        is_allowed = (entry_counts <= self.entries) & (parameter_counts <= self.parameters)
        return int(is_allowed.argmax()) if is_allowed.any() else None

    def prices(self, structure: Structure) -> Float[np.ndarray, " blocks"]:
        """Compute how much of the budget one entry of each block uses.

            price = 1 / entries + (the entry's parameter count) / parameters

        Args:
            structure: The fields and blocks.

        Returns:
            The price of an entry of each block.
        """
        return 1 / max(self.entries, 1) + structure.parameters_per_entry / max(self.parameters, 1)


def compute_ramped_fraction(fraction: float, row_count: int, ramp_rows: int) -> float:
    """Interpolate the budget linearly from the uniform model's size down to its final size.

    Args:
        fraction: The final budget, as a fraction of the uniform model. At 1 or above, it applies from the first row.
        row_count: The number of rows trained on so far.
        ramp_rows: The row count at which `fraction` is reached.

    Returns:
        The fraction that applies after `row_count` rows.
    """
    if fraction >= 1 or row_count >= ramp_rows:
        return fraction
    return 1 - (1 - fraction) * row_count / ramp_rows
