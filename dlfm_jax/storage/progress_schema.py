"""Validation of the loop state in a checkpoint's `progress.safetensors`, which `training.checkpoints` encodes.

The attribute names below are the stored keys.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveFloat

from dlfm_jax.config import Config, OptimizerConfig
from dlfm_jax.storage import keys
from dlfm_jax.storage.tensor_file import Arrays, get_checked_array
from dlfm_jax.storage.trained_model import TrainedModel

_EVIDENCE_DTYPES = {
    keys.EVIDENCE_BENEFIT: np.float32,
    keys.EVIDENCE_SQUARE: np.float32,
    keys.EVIDENCE_WEIGHT: np.float32,
    keys.EVIDENCE_AGE: np.int32,
}


class _StoredRollback(BaseModel):
    """The stored form of `training.rollback.RollbackState`."""

    cycles: NonNegativeInt
    failures: NonNegativeInt
    failed_at: NonNegativeInt
    entropy: float | None
    second_chance: dict[str, float] | None


class _StoredProgress(BaseModel):
    """The stored form of `training.checkpoints.LoopState` and of the progressive metrics."""

    inherited: dict[str, Any] | None
    epoch: NonNegativeInt
    row: NonNegativeInt
    cycles: NonNegativeInt
    history: list[dict[str, Any]]
    losses: list[float]
    pilot_of: dict[str, Any] | None
    past: list[str]
    strides: list[tuple[str, tuple[PositiveFloat, int]]]
    guard: _StoredRollback | None
    recorded: NonNegativeInt
    settled: NonNegativeInt
    totals: list[tuple[NonNegativeInt, tuple[float, float, float, float]]]
    warnings: list[str]
    selection: dict[str, Any] | None = None


def validate_progress(text: bytes, models: Mapping[str, TrainedModel], arrays: Arrays) -> None:
    """Check the types of the loop state, and that its parts agree.

    Args:
        text: The loop state as JSON.
        models: The checkpoint's models, by name.
        arrays: The tensors of `progress.safetensors`.

    Raises:
        KeyError: If a model or a tensor that the loop state needs is missing.
        ValueError: If a value is invalid.
    """
    progress = _StoredProgress.model_validate_json(text, strict=True)
    for name in ["incumbent", *progress.past, *(["guard"] if progress.guard else [])]:
        if name not in models:
            raise KeyError(name)
    if progress.pilot_of is not None:
        Config.model_validate(progress.pilot_of)
    OptimizerConfig.model_validate((progress.guard and progress.guard.second_chance) or {})
    if progress.row not in dict(progress.totals):
        raise ValueError(f"its totals lack the current row, {progress.row}")
    snapshot_cycle_count = progress.guard.cycles if progress.guard else 0
    if not snapshot_cycle_count <= progress.cycles <= len(progress.history):
        raise ValueError(f"cycles is {progress.cycles}; expected {snapshot_cycle_count} to {len(progress.history)}")
    if arrays.keys() & _EVIDENCE_DTYPES.keys():
        for key, dtype in _EVIDENCE_DTYPES.items():
            get_checked_array(arrays, key, models["incumbent"].state.layout.role.shape, dtype)
