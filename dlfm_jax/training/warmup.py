"""The warm-up, in which batches grow to `train.batch_size`.

A step sums the gradients of its batch, so the largest stable step size is inversely proportional to the batch size. An
adaptive optimizer's step size falls as 1 / √rows. The batch may therefore grow as √rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dlfm_jax.config import TrainConfig, require_resolved
from dlfm_jax.config.defaults import WARMUP_BATCH_SIZE

_GROWTH_FACTOR = 4
"""XLA compiles the step for each batch size, so there are few."""


class WarmupStage(NamedTuple):
    """Consecutive rows that train in smaller batches.

    Attributes:
        stop_row: The first row after the stage.
        batch_size: The number of rows in its batches.
    """

    stop_row: int
    batch_size: int


def plan_warmup(train_config: TrainConfig, cycles: Sequence[slice]) -> list[WarmupStage]:
    """Divide the first `train.warmup_rows` rows of an epoch into stages.

    Args:
        train_config: The resolved `train` section.
        cycles: The rows of each cycle.

    Returns:
        The stages in order. Each ends after whole full-size batches of a cycle, so that all backends agree.
    """
    full_size = require_resolved(train_config.batch_size)
    stages = []
    batch_size = WARMUP_BATCH_SIZE
    while train_config.warmup_rows and batch_size < full_size:
        next_size = min(_GROWTH_FACTOR * batch_size, full_size)
        stop_row = train_config.warmup_rows * next_size**2 // full_size**2
        cycle = next((cycle for cycle in cycles if stop_row < cycle.stop), cycles[-1])
        stages.append(WarmupStage(min(stop_row + (cycle.start - stop_row) % full_size, cycle.stop), batch_size))
        batch_size = next_size
    return stages
