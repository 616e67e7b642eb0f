"""Detecting divergence, and rolling back to a snapshot with a lower learning rate."""

from dataclasses import dataclass, replace
from math import inf
from typing import Self

import jax
import numpy as np

from dlfm_jax.config import require_resolved
from dlfm_jax.core.backends import BACKENDS
from dlfm_jax.core.host_state import commit_in_background
from dlfm_jax.errors import DlfmError
from dlfm_jax.storage import TrainedModel
from dlfm_jax.training.context import EpochContext
from dlfm_jax.training.events import Diverged

MAX_RETRIES = 10
_CYCLES_BEFORE_RESTORE = 2
"""The number of cycles after an isolated divergence at which the earlier learning rate is restored."""
_TOKENS_PER_TABLE_ROW = 64
"""Checking and copying a model reads all its tables, so it is done once for this many tokens per table row."""


def has_diverged(model: TrainedModel) -> bool:
    """Test a model for divergence (DLFM paper, footnote 5).

    Args:
        model: The model to test.

    Returns:
        Whether the magnitude of a weight exceeds `optimizer.max_weight`, or any value is not finite.
    """
    max_abs_weight = np.asarray(BACKENDS[model.backend].compute_max_abs_weight(model.state))
    return not max_abs_weight <= model.config.optimizer.max_weight


@dataclass(frozen=True)
class RollbackState:
    """The latest model of the current epoch that passed the divergence check, and the failures since.

    Attributes:
        snapshot: A copy of that model.
        snapshot_cycle_count: The number of cycles that it had trained.
        failure_count: The number of consecutive divergences.
        failed_cycle_count: The number of cycles up to and including the latest divergence, or 0.
        retry_entropy: The normalized entropy of the latest retry.
        settings_to_restore: The tuned settings from before the divergence, while it is the only one in the epoch.
    """

    snapshot: TrainedModel
    snapshot_cycle_count: int = 0
    failure_count: int = 0
    failed_cycle_count: int = 0
    retry_entropy: float | None = None
    settings_to_restore: dict[str, float] | None = None

    @classmethod
    def from_model(cls, model: TrainedModel, context: EpochContext, *, is_preliminary: bool = False) -> Self:
        """Take the snapshot at the start of an epoch.

        Args:
            model: The incumbent, which is copied.
            context: The epoch.
            is_preliminary: Whether the model trains only on a prefix, so that most of its tables need no memory.

        Returns:
            A state without failures.
        """
        snapshot = model.copy()
        if model.backend == "numba" and not is_preliminary:
            is_overwritten_later = len(context.dataset) > _compute_check_interval(model, context)
            commit_in_background([model.state, snapshot.state] if is_overwritten_later else [model.state])
        return cls(snapshot)

    def check_model(self, model: TrainedModel, context: EpochContext, cycle_count: int) -> tuple[bool, Self]:
        """Check the incumbent at the end of a cycle if a check is due, and take a new snapshot if it passes.

        A check is always due at the end of the epoch and at the cycle of the latest divergence. A retry also fails if
        it did worse than a constant prediction but clearly better than the previous retry, because a learning rate can
        keep the weights within the limit and still be far too high.

        Args:
            model: The incumbent.
            context: The current epoch.
            cycle_count: The number of cycles that `model` has trained in this epoch.

        Returns:
            Whether training may continue, and the next state, which may reuse the buffers of this one.
        """
        unchecked_rows = self._get_rows_since_snapshot(context, cycle_count)
        is_last_cycle = cycle_count == len(context.cycles)
        has_interval_elapsed = unchecked_rows.stop - unchecked_rows.start >= _compute_check_interval(model, context)
        if not (has_interval_elapsed or is_last_cycle or cycle_count == self.failed_cycle_count):
            return True, self
        if has_diverged(model):
            return False, self
        state = self
        if self.failure_count:
            entropy = context.metrics.compute_sums(unchecked_rows).compute_normalized_entropy() or 0.0
            previous_entropy = inf if self.retry_entropy is None else self.retry_entropy
            state = replace(self, retry_entropy=entropy)
            if 1 < entropy < 0.95 * previous_entropy and self.failure_count < MAX_RETRIES:
                return False, state
        if cycle_count >= self.failed_cycle_count:
            state = replace(state, failure_count=0, retry_entropy=None)
        return True, state if is_last_cycle else state._take_snapshot(model, cycle_count)

    def record_failure(self, context: EpochContext, cycle_count: int) -> Self:
        """Lower the snapshot's learning rate after a divergence, and emit `Diverged`.

        The rate is divided by 2 after the first failure, and by 4 after each consecutive one.

        Args:
            context: The current epoch.
            cycle_count: The number of cycles up to and including the one in which the divergence was detected.

        Returns:
            The state from whose `snapshot` training restarts.

        Raises:
            DlfmError: If `MAX_RETRIES` consecutive retries have failed.
        """
        failed_rows = self._get_rows_since_snapshot(context, cycle_count)
        optimizer_config = self.snapshot.optimizer_config
        learning_rate = require_resolved(optimizer_config.learning_rate)
        if self.failure_count == MAX_RETRIES:
            raise DlfmError(
                f"Training diverged between rows {failed_rows.start + 1:,} and {failed_rows.stop:,}, and again at each "
                f"of {MAX_RETRIES} smaller step sizes, down to {learning_rate:.3g}: a weight passed "
                f"optimizer.max_weight={optimizer_config.max_weight:g}, or was not finite. Lower "
                "optimizer.learning_rate or model.init_spread, raise that limit, or look for extreme row weights there."
            )
        is_first_mid_epoch_failure = self.snapshot_cycle_count > 0 and not self.failed_cycle_count
        # A population tunes its own learning rate.
        should_restore = is_first_mid_epoch_failure and not context.config.search.is_population
        learning_rate = float(f"{learning_rate / (4 if self.failure_count else 2):.3g}")
        remedy = f"Training went back to row {failed_rows.start + 1:,}, with optimizer.learning_rate={learning_rate:g}."
        context.emit_warning(Diverged(context.epoch, failed_rows, remedy))
        return replace(
            self,
            snapshot=self.snapshot.with_setting("learning_rate", learning_rate),
            failure_count=self.failure_count + 1,
            failed_cycle_count=cycle_count,
            settings_to_restore=dict(self.snapshot.tuned_settings) if should_restore else None,
        )

    def restore_learning_rate(self, model: TrainedModel, cycle_count: int) -> tuple[TrainedModel, Self]:
        """Restore the earlier learning rate once a divergence in mid-epoch has proved to be an isolated one.

        Args:
            model: The incumbent.
            cycle_count: The number of cycles that it has trained in this epoch.

        Returns:
            The model for the next cycle, and the next state.
        """
        if self.settings_to_restore is None or cycle_count < self.failed_cycle_count + _CYCLES_BEFORE_RESTORE:
            return model, self
        return replace(model, tuned_settings=self.settings_to_restore), replace(self, settings_to_restore=None)

    def _get_rows_since_snapshot(self, context: EpochContext, cycle_count: int) -> slice:
        """Return the rows from the snapshot to the end of the first `cycle_count` cycles."""
        return slice(context.cycles[self.snapshot_cycle_count].start, context.cycles[cycle_count - 1].stop)

    def _take_snapshot(self, model: TrainedModel, cycle_count: int) -> Self:
        """Copy `model`, into the buffers of the previous snapshot if the tables have the same shapes."""
        buffers = self.snapshot.state.tables
        backend = BACKENDS[model.backend]
        if jax.tree.map(np.shape, buffers) == jax.tree.map(np.shape, model.state.tables):
            state = backend.clone_state_into(buffers, model.state)
        else:
            state = backend.clone_state(model.state)
        return replace(self, snapshot=model.with_state(state), snapshot_cycle_count=cycle_count)


def _compute_check_interval(model: TrainedModel, context: EpochContext) -> int:
    """Return the minimum number of rows between two checks of `model`. A population is checked in every cycle."""
    if context.config.search.is_population:
        return 0
    field_sizes = model.state.layout.structure.sizes
    return _TOKENS_PER_TABLE_ROW * sum(field_sizes) // len(field_sizes)
