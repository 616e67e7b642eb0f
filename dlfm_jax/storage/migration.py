"""Conversion of what format version 1 stored to the current version, with its meaning unchanged.

Version 1 stored resolved configs in full, and a config key that it lacks is inactive at its default, so those configs
need no conversion. `request.json` stores only the keys that a user set, so it depends on the defaults of its release.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.storage import keys

_SHUFFLE_KEY = "train.shuffle"


def migrate_request(stored: dict[str, Any], initial_model_header: dict[str, Any] | None) -> dict[str, Any]:
    """Convert the content of a `request.json` to the current version.

    Args:
        stored: The parsed file, of any supported version.
        initial_model_header: The header of the run directory's copy of the model to start from, if there is one.

    Returns:
        The content with every key of the current version. A run of version 1 selects no settings from its data.
    """
    if stored[keys.FORMAT_VERSION] > 1:
        return stored
    settings = stored[keys.REQUEST_SETTINGS]
    # In version 1, an unset `train.shuffle` was that of the initial model, or else false.
    if initial_model_header is not None:
        settings = {_SHUFFLE_KEY: initial_model_header[keys.CONFIG]["train"]["shuffle"]} | settings
    elif not settings.get("train.init_from"):
        settings = {_SHUFFLE_KEY: False} | settings
    return stored | {
        keys.REQUEST_SETTINGS: settings,
        keys.REQUEST_INITIAL_VERSION: 1,
        keys.REQUEST_INITIAL_MODEL_CHECKSUM: None,
        keys.REQUEST_OUTPUT_CHECKSUMS: {},
    }


def migrate_checkpoint_model(
    header: dict[str, Any], arrays: dict[str, NDArray]
) -> tuple[dict[str, Any], dict[str, NDArray]]:
    """Convert a model of a checkpoint to the current version.

    Args:
        header: The header of the model's file, of any supported version.
        arrays: Its tensors.

    Returns:
        The header and the tensors. Version 1 omitted the gradient scales of a layout that has none.
    """
    if header[keys.FORMAT_VERSION] > 1:
        return header, arrays
    unit_scales = np.ones(arrays[keys.LAYOUT_ROLE].size, np.float32)
    return (
        header | {keys.CHECKPOINT_SCALES_GRADIENTS: keys.LAYOUT_GRADIENT_SCALE in arrays},
        {keys.LAYOUT_GRADIENT_SCALE: unit_scales} | arrays,
    )
