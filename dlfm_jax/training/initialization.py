"""The model that a run starts with: untrained, or warm-started from another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from dlfm_jax import core, search
from dlfm_jax.config import Config, inherit_tuned_settings, require_resolved
from dlfm_jax.core.backends import BACKENDS
from dlfm_jax.data import EncodedDataset, PreparedData
from dlfm_jax.data.fields import map_field_ids
from dlfm_jax.errors import DlfmError
from dlfm_jax.layout import Layout, Role, Structure, add_spare_rows
from dlfm_jax.models import fmfm
from dlfm_jax.storage import TrainedModel, builders
from dlfm_jax.storage.packing import pack
from dlfm_jax.training.devices import MeshAssignment
from dlfm_jax.training.memory import plan_memory


def create_initial_model(
    prepared: PreparedData, assignment: MeshAssignment, explicit_keys: tuple[str, ...] = ()
) -> TrainedModel:
    """Create the untrained model that a config describes.

    Args:
        prepared: The resolved config and the encoded rows.
        assignment: The backend and devices that hold the model.
        explicit_keys: The config keys that the user set.

    Returns:
        A model with the initial block lengths.

    Raises:
        DlfmError: If no model can meet the budget, or the model does not fit in memory.
    """
    layout = plan_initial_layout(prepared, assignment)
    return create_untrained_model(prepared.config, prepared.datasets["train"], layout, assignment, explicit_keys)


def plan_initial_layout(prepared: PreparedData, assignment: MeshAssignment) -> Layout:
    """Build the layout of the untrained model, and check that it can train. This allocates no table.

    Args:
        prepared: The resolved config and the encoded rows.
        assignment: The backend and devices that will hold the model.

    Returns:
        A layout with the initial block lengths.

    Raises:
        DlfmError: If no model can meet the budget, or the model does not fit in memory.
    """
    config = prepared.config
    dataset = prepared.datasets["train"]
    structure = _build_feasible_structure(prepared)
    layout = builders.build_layout(config, structure, structure.lengths)
    plan_memory(config, layout, dataset, sizes_by_min_count=prepared.sizes_by_min_count, assignment=assignment)
    return layout


def create_untrained_model(
    config: Config,
    dataset: EncodedDataset,
    layout: Layout,
    assignment: MeshAssignment,
    explicit_keys: tuple[str, ...] = (),
) -> TrainedModel:
    """Allocate and initialize a model.

    Args:
        config: The resolved config.
        dataset: The training rows.
        layout: The model's layout. Its tables may be smaller than the fields of `dataset`, for renumbered rows.
        assignment: The backend and devices that hold the model.
        explicit_keys: The config keys that the user set.

    Returns:
        A model whose bias is `model.init_bias`, or else the logit of the first rows' click rate.
    """
    algorithm = replace(builders.build_algorithm(config), backend=assignment.backend)
    hyperparameters = builders.build_hyperparameters(config, tuple(field.size for field in dataset.fields))
    state = BACKENDS[assignment.backend].init_state(algorithm, hyperparameters, layout, assignment.table_mesh)
    bias = config.model.init_bias
    if bias is None:
        click_rate = dataset.compute_initial_click_rates()[-1] if layout.structure.bias else 0.5
        bias = np.log(click_rate / (1 - click_rate))
    state = state.replace(bias=np.float32(bias))
    return _build_model(config, dataset, state, assignment, explicit_keys)


def create_warm_start_model(
    prepared: PreparedData, source_model: TrainedModel, assignment: MeshAssignment, explicit_keys: tuple[str, ...] = ()
) -> tuple[TrainedModel, dict[str, Any]]:
    """Create a model by educated initialization (DLFM paper, IX). Fields and values are matched by name.

    Args:
        prepared: The resolved config and the encoded rows.
        source_model: The model to copy weights from. It is not modified.
        assignment: The backend and devices that hold the new model.
        explicit_keys: The config keys that the user set.

    Returns:
        The model, and the value of `inherited` in `summary.json`.

    Raises:
        DlfmError: If no field matches, no model can meet the budget, or the model does not fit in memory.
    """
    config = prepared.config
    dataset = prepared.datasets["train"]
    structure = _build_feasible_structure(prepared)
    origins = _match_fields(dataset, structure, source_model)
    source_budget = source_model.config.search.budget
    lengths = search.allocate(source_model.state, structure, origins, source_budget, config.search.budget)
    layout = add_spare_rows(builders.build_layout(config, structure, lengths))
    plan_memory(config, layout, dataset, sizes_by_min_count=prepared.sizes_by_min_count, assignment=assignment)
    algorithm = replace(builders.build_algorithm(config), backend=assignment.backend)
    hyperparameters = builders.build_hyperparameters(config, structure.sizes)
    source_state = _convert_source_state(source_model, config, hyperparameters)
    state = search.educated_init(algorithm, hyperparameters, source_state, layout, origins, assignment.table_mesh)
    model = replace(
        _build_model(config, dataset, state, assignment, explicit_keys),
        tuned_settings=inherit_tuned_settings(config, source_model.config, source_model.tuned_settings),
        last_decay_time=source_model.last_decay_time if isinstance(config.optimizer.half_life, str) else None,
    )
    return model, _describe_inheritance(source_model, model, origins)


def resolve_pca_lengths(config: Config, pretrained_model: TrainedModel, dataset: EncodedDataset) -> Config:
    """Choose FmFM's per-field lengths by PCA of each field's vectors, weighted by the frequency of each value.

    Args:
        config: The run's config. `model.variance` is the fraction of variance to keep.
        pretrained_model: An FmFM model of uniform length.
        dataset: The rows that `pretrained_model` has trained on.

    Returns:
        `config` with `model.lengths` set.
    """
    arrays = pack(pretrained_model.state)
    value_counts = [np.zeros(field.size) for field in pretrained_model.fields]
    for chunk in dataset:
        for field_index, counts in enumerate(value_counts):
            _, ids = chunk.get_field_tokens(field_index)
            np.add.at(counts, ids, 1.0)
    variance = require_resolved(config.model.variance)
    lengths = {}
    for field_index, name in enumerate(config.data.factored_fields):
        vectors = arrays[f"fields/{field_index}/weights"][:, 1:]  # Column 0 is the linear weight.
        lengths[name] = fmfm.compute_pca_length(vectors, value_counts[field_index], variance)
    return config.model_copy(update={"model": config.model.model_copy(update={"lengths": lengths})})


def prune_to_budget(model: TrainedModel) -> TrainedModel:
    """Remove the least beneficial entries of a model until it meets its final budget.

    Args:
        model: The model, whose state is consumed.

    Returns:
        The pruned model.
    """
    layout, evidence = jax.device_get((model.state.layout, model.state.evidence))
    moves = search.prune_entries(layout, evidence, builders.build_budget(model.config, layout.used))
    return model.with_state(search.apply_moves(model.algorithm, model.hyperparameters, model.state, moves))


def _build_model(
    config: Config,
    dataset: EncodedDataset,
    state: core.State,
    assignment: MeshAssignment,
    explicit_keys: tuple[str, ...],
) -> TrainedModel:
    """Combine `state` with `config` and the encoder of `dataset`."""
    return TrainedModel(
        config,
        dataset.fields,
        state,
        explicit_keys=explicit_keys,
        weight_unit=dataset.weight_unit,
        backend=assignment.backend,
    )


def _build_feasible_structure(prepared: PreparedData) -> Structure:
    """Return the structure for `prepared`. Raise DlfmError if it exceeds the budget even without entries."""
    config = prepared.config
    structure = builders.build_structure(config, tuple(field.size for field in prepared.datasets["train"].fields))
    min_parameters = structure.count_parameters((0,) * len(structure.blocks))
    max_parameters = config.search.max_parameters
    if max_parameters is not None and max_parameters < min_parameters:
        raise DlfmError(
            f"search.max_parameters={max_parameters} cannot be met: the model has {min_parameters:,} parameters "
            "without any entries. Raise it, or keep fewer values with data.min_count, data.hash_bits or "
            "data.forget_after."
        )
    if builders.build_budget(config, structure).parameters < min_parameters:
        min_fraction = min_parameters / structure.count_parameters(structure.lengths)
        raise DlfmError(
            f"search.budget={config.search.budget} cannot be met: the bias and linear terms alone are "
            f"{min_fraction:.1%} of the uniform model. Raise the budget, or set model.linear=false."
        )
    return structure


def _match_fields(
    dataset: EncodedDataset, structure: Structure, source_model: TrainedModel
) -> list[search.Origin | None]:
    """Return the origin in `source_model` of each field of `dataset`.

    It is None for a field that is new, is encoded differently, or belongs to a different table in `structure`.
    """
    source_indices = {field.name: index for index, field in enumerate(source_model.fields)}
    source_structure = source_model.state.layout.structure
    origins: list[search.Origin | None] = []
    for field_index, field in enumerate(dataset.fields):
        source_index = source_indices.get(field.name)
        table_name = structure.get_table_name(field_index)
        if source_index is None or source_structure.get_table_name(source_index) != table_name:
            origins.append(None)
            continue
        source_ids = map_field_ids(field, source_model.fields[source_index])
        origins.append(None if source_ids is None else search.Origin(source_index, source_ids))
    if not any(origins):
        source_names = ", ".join(source_indices)
        raise DlfmError(f"No field carries over from the model in train.init_from, whose fields are {source_names}.")
    return origins


def _convert_source_state(
    source_model: TrainedModel, config: Config, hyperparameters: core.Hyperparameters
) -> core.State:
    """Return the state of `source_model` for the optimizer of `config`.

    The bias is shifted by the change in `data.negative_rate`, so that the predictions stay the same.
    """
    state = source_model.state
    if config.optimizer.name != source_model.config.optimizer.name:
        state = core.replace_optimizer(state, builders.build_algorithm(config).optimizer(**hyperparameters.bias))
    bias_shift = np.log(source_model.config.data.negative_rate / config.data.negative_rate)
    return state.replace(bias=np.float32(jax.device_get(state.bias) + bias_shift))


def _describe_inheritance(
    source_model: TrainedModel, model: TrainedModel, origins: Sequence[search.Origin | None]
) -> dict[str, Any]:
    """List the fields, and count the values and live entries, that `model` kept of `source_model`, added or dropped."""

    def count_changes(kept_count: int, source_count: int, new_count: int) -> dict[str, int]:
        return {"kept": kept_count, "added": new_count - kept_count, "dropped": source_count - kept_count}

    kept_fields = {
        field.name: origin for field, origin in zip(model.fields, origins, strict=True) if origin is not None
    }
    kept_value_count = sum(int((origin.rows > 0).sum()) for origin in kept_fields.values())
    source_value_count = sum(field.size - 1 for field in source_model.fields)
    value_count = sum(field.size - 1 for field in model.fields)
    source_layout, layout = jax.device_get((source_model.state.layout, model.state.layout))
    source_serials = source_layout.serial[source_layout.role == Role.LIVE]
    serials = layout.serial[layout.role == Role.LIVE]
    return {
        "fields": {
            "kept": list(kept_fields),
            "added": [field.name for field in model.fields if field.name not in kept_fields],
            "dropped": [field.name for field in source_model.fields if field.name not in kept_fields],
        },
        "values": count_changes(kept_value_count, source_value_count, value_count),
        "entries": count_changes(len(np.intersect1d(source_serials, serials)), len(source_serials), len(serials)),
        "optimizer_state": model.config.optimizer.name == source_model.config.optimizer.name,
    }
