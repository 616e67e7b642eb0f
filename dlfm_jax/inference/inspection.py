"""Describing a model's size, fields and block lengths."""

from typing import Any

import numpy as np

from dlfm_jax.config import Config, load_config
from dlfm_jax.layout import Lengths, Structure
from dlfm_jax.storage.builders import build_structure
from dlfm_jax.storage.model_file import ModelSource, load_inference_model


def inspect(model: ModelSource) -> dict[str, Any]:
    """Describe a model's size, fields and block lengths.

    Args:
        model: A model, or the path of a model file, a run directory or an export.

    Returns:
        A dictionary of JSON values:

        - `kind`: the value of `model.kind`.
        - `entries`, `parameters`: the live size. `nonzero` counts the parameters that are not zero.
        - `uniform_entries`, `uniform_parameters`: the size with every block at its initial length.
        - `tuned`: the optimizer settings that changed during training.
        - `fields`: each field's `name`, `side`, `size` and `treatment`.
        - `blocks`: each block's `fields`, current `length` and initial length `start`.

    Raises:
        DlfmError: If the model file is missing or damaged.
    """
    inference_model = load_inference_model(model)
    config = inference_model.config
    structure = inference_model.structure
    lengths = inference_model.get_lengths()
    block_names = structure.get_block_names(config.data.field_names)
    return {
        "kind": config.model.kind,
        **describe_size(config, structure, lengths),
        "nonzero": inference_model.count_nonzero_parameters(),
        "tuned": dict(inference_model.tuned_settings),
        "fields": [
            {
                "name": field.name,
                "side": config.data.get_field_side(field.name),
                "size": field.size,
                "treatment": field.treatment,
            }
            for field in inference_model.fields
        ],
        "blocks": [
            {"fields": field_names, "length": length, "start": initial_length}
            for field_names, length, initial_length in zip(
                block_names, lengths.tolist(), structure.lengths, strict=True
            )
        ],
    }


def describe_size(config: Config, structure: Structure, lengths: Lengths) -> dict[str, int]:
    """Count the entries and parameters of a model and of its uniform baseline.

    Args:
        config: The model's resolved config.
        structure: Its fields and blocks.
        lengths: The number of live entries of each block, of shape (blocks,).

    Returns:
        `entries` and `parameters` for `lengths`, and `uniform_entries` and `uniform_parameters` for the initial
        lengths. For FmFM the baseline ignores `model.lengths`, and gives every field the length `model.k`.
    """
    uniform_structure = build_structure(load_config(config, ["model.lengths=null"]), structure.sizes)
    return {
        "entries": int(np.sum(lengths)),
        "parameters": structure.count_parameters(lengths),
        "uniform_entries": sum(uniform_structure.lengths),
        "uniform_parameters": uniform_structure.count_parameters(uniform_structure.lengths),
    }
