"""Quantization of weight matrices to float16 or int8."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
from numpy.typing import NDArray

ExportDtype = Literal["float32", "float16", "int8"]

_SCALES_SUFFIX = "/scales"
_MAX_INT8 = 127


def quantize_weights(arrays: Mapping[str, NDArray], keys: Iterable[str], dtype: ExportDtype) -> dict[str, NDArray]:
    """Convert selected matrices to `dtype`.

    int8 quantization is symmetric and per column, so a zero stays zero:

        scale[j] = max_i |w[i, j]| / 127
        q[i, j] = round(w[i, j] / scale[j])

    Args:
        arrays: The arrays by key. They are not modified.
        keys: The keys of the float32 matrices to convert, each of shape (rows, columns).
        dtype: The target dtype. A weight that overflows float16 becomes infinite.

    Returns:
        `arrays` with those matrices converted. For int8, each also has `KEY/scales`, of shape (columns,).
    """
    quantized = dict(arrays)
    for key in keys:
        matrix = arrays[key]
        if dtype == "int8":
            scales = np.abs(matrix).max(axis=0, initial=0) / np.float32(_MAX_INT8)
            quantized[key + _SCALES_SUFFIX] = scales
            divisors = np.where(scales > 0, scales, np.float32(1))
            matrix = np.rint(matrix / divisors).clip(-_MAX_INT8, _MAX_INT8)
        with np.errstate(over="ignore"):
            quantized[key] = np.ascontiguousarray(matrix, dtype)
    return quantized


def dequantize_weights(arrays: Mapping[str, NDArray], keys: Iterable[str]) -> dict[str, NDArray]:
    """Convert the matrices that `quantize_weights` returned back to float32.

    Args:
        arrays: The arrays by key. They are not modified.
        keys: The keys of the quantized matrices.

    Returns:
        `arrays` with the int8 and float16 matrices among `keys` in float32, and without their `KEY/scales`.

    Raises:
        KeyError: If a matrix is missing, or an int8 matrix has no scales.
        ValueError: If an int8 matrix does not have one scale per column.
    """
    dequantized = dict(arrays)
    for key in keys:
        matrix = arrays[key]
        if matrix.dtype == np.int8:
            scales = dequantized.pop(key + _SCALES_SUFFIX)
            if scales.shape != matrix.shape[1:]:
                raise ValueError(f"{key}{_SCALES_SUFFIX} has shape {scales.shape}; expected {matrix.shape[1:]}")
            dequantized[key] = matrix * scales
        elif matrix.dtype == np.float16:
            dequantized[key] = matrix.astype(np.float32)
    return dequantized
