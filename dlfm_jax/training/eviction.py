"""Evicting the categorical values that have not occurred within `data.forget_after`."""

from dataclasses import replace

import jax
import numpy as np
from numpy.typing import NDArray

from dlfm_jax import search
from dlfm_jax.config import parse_duration, require_resolved
from dlfm_jax.data import Categories, EncodedDataset, Field
from dlfm_jax.data.fields import map_field_ids
from dlfm_jax.storage import TrainedModel
from dlfm_jax.training.initialization import prune_to_budget


def evict_expired_values(model: TrainedModel, dataset: EncodedDataset) -> TrainedModel:
    """Remove the values whose latest occurrence is more than `data.forget_after` before the end of `dataset`.

    An evicted value is encoded as its field's fallback from then on. The budget is a fraction of a size that has now
    shrunk, so entries may be pruned too.

    Args:
        model: A model whose config sets `data.forget_after`.
        dataset: The rows that `model` has just trained on.

    Returns:
        The model with the remaining values. Its tables keep their shapes, with the evicted rows as spare rows.
    """
    [end_time] = dataset.compute_end_times([slice(0, len(dataset))])
    max_age = parse_duration(require_resolved(model.config.data.forget_after))
    fields = tuple(
        _select_recent_values(field, latest_times, end_time, max_age)
        for field, latest_times in zip(model.fields, _find_latest_times(dataset), strict=True)
    )
    origins = [
        search.Origin(index, require_resolved(map_field_ids(field, model.fields[index])))
        for index, field in enumerate(fields)
    ]
    layout = jax.device_get(model.state.layout)
    spare_rows = np.subtract(layout.structure.sizes, [field.size for field in fields], dtype=np.int32)
    layout = layout.replace(spare_rows=spare_rows)
    state = search.educated_init(model.algorithm, model.hyperparameters, model.state, layout, origins, model.state.mesh)
    return prune_to_budget(replace(model, fields=fields, state=state))


def _find_latest_times(dataset: EncodedDataset) -> list[NDArray[np.float64]]:
    """Return, for each field, the latest time of each value in `dataset`, or -inf. The fallback is omitted."""
    latest_times = [np.full(field.size, -np.inf) for field in dataset.fields]
    for chunk in dataset:
        for field_index, times in enumerate(latest_times):
            row_indices, ids = chunk.get_field_tokens(field_index)
            np.maximum.at(times, ids, chunk.times[row_indices])
    return [times[1:] for times in latest_times]


def _select_recent_values(field: Field, latest_times: NDArray[np.float64], end_time: float, max_age: float) -> Field:
    """Update `field.last_seen` with `latest_times`, and keep the values at most `max_age` seconds before `end_time`."""
    if not isinstance(field, Categories):
        return field
    previous_times = field.last_seen
    if previous_times is None:  # A value from before the model recorded times counts as seen at `end_time`.
        previous_times = np.where(np.isfinite(latest_times), latest_times, end_time)
    last_seen = np.maximum(previous_times, latest_times)
    return replace(field, last_seen=last_seen).select_values(end_time - last_seen <= max_age)
