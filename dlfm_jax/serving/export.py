"""Exporting a model for serving. docs/model-file.md describes the format, which `storage.model_file` implements."""

import os
from pathlib import Path
from typing import get_args

from dlfm_jax.compression.quantization import ExportDtype
from dlfm_jax.errors import DlfmError
from dlfm_jax.overwrite import check_output
from dlfm_jax.storage.model_file import ModelSource, get_source_path, load_inference_model, save_export
from dlfm_jax.storage.output_kinds import EXPORT_KIND


def export(
    model: ModelSource, out: str | os.PathLike[str], dtype: ExportDtype = "float32", *, overwrite: bool = False
) -> dict[str, int]:
    """Write a model's live weights and its encoder, without the optimizer state or the Greenhouse.

    The file can be used for prediction, evaluation and ranking, but not for further training.

    Args:
        model: A `TrainedModel`, a model file, a run directory or an exported file.
        out: The file to write.
        dtype: The type of the stored weights: `float32`, `float16` or `int8`.
        overwrite: Whether to replace a file at `out` that is not an earlier export, such as a trained model.

    Returns:
        The number of live `parameters`, the `weight_bytes` that store them, and the total `file_bytes`.

    Raises:
        DlfmError: If `dtype` is unknown, a weight is not finite in `dtype`, or `out` is a directory, is the input file
            or needs `overwrite`.
    """
    if dtype not in get_args(ExportDtype):
        raise DlfmError(f"dtype is '{dtype}'; expected one of {', '.join(get_args(ExportDtype))}.")
    output_path = Path(out)
    check_output(output_path, EXPORT_KIND, overwrite=overwrite, inputs=[get_source_path(model)])
    inference_model = load_inference_model(model)
    weight_bytes = save_export(inference_model, output_path, dtype)
    return {
        "parameters": inference_model.structure.count_parameters(inference_model.get_lengths()),
        "weight_bytes": weight_bytes,
        "file_bytes": output_path.stat().st_size,
    }
