"""Lossless encoding of a sparse matrix as a bit mask and its non-zero elements."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

_MASK_SUFFIX = "/mask"
_NONZERO_SUFFIX = "/nonzero"
_SHAPE_SUFFIX = "/shape"

_MIN_ZERO_FRACTION = 0.1
_OVERHEAD_BYTES = 256
"""An allowance for the shape tensor and the additional header entries of an encoded matrix."""


def encode_sparse(arrays: Mapping[str, NDArray]) -> dict[str, NDArray]:
    """Encode each matrix in which over 10% of the elements are zero, if the zeros take more bytes than a mask.

    Args:
        arrays: The arrays by key. They are not modified.

    Returns:
        `arrays` with each sparse matrix `KEY` replaced by `KEY/shape`, `KEY/nonzero` and `KEY/mask`. The mask has
        one bit per element in row-major order, highest bit first, set where the element is not zero.
    """
    encoded = {}
    for key, array in arrays.items():
        break_even_zero_count = (array.size / 8 + _OVERHEAD_BYTES) / array.itemsize
        min_zero_count = max(_MIN_ZERO_FRACTION * array.size, break_even_zero_count)
        if array.ndim == 2 and array.size - np.count_nonzero(array) > min_zero_count:
            mask = array != 0
            encoded[key + _MASK_SUFFIX] = np.packbits(mask)
            encoded[key + _NONZERO_SUFFIX] = array[mask]
            encoded[key + _SHAPE_SUFFIX] = np.array(array.shape, np.int64)
        else:
            encoded[key] = array
    return encoded


def decode_sparse(arrays: Mapping[str, NDArray]) -> dict[str, NDArray]:
    """Restore the dense matrices that `encode_sparse` encoded.

    Args:
        arrays: The arrays by key. They are not modified.

    Returns:
        `arrays` with the three tensors of each encoded matrix replaced by the matrix.

    Raises:
        KeyError: If a mask has no `KEY/nonzero` or `KEY/shape`.
        ValueError: If the sizes of a matrix's three tensors are inconsistent.
    """
    decoded = dict(arrays)
    encoded_keys = [key.removesuffix(_MASK_SUFFIX) for key in arrays if key.endswith(_MASK_SUFFIX)]
    for key in encoded_keys:
        packed_mask = decoded.pop(key + _MASK_SUFFIX)
        nonzero = decoded.pop(key + _NONZERO_SUFFIX)
        shape = decoded.pop(key + _SHAPE_SUFFIX)
        if shape.shape != (2,):
            raise ValueError(f"{key}{_SHAPE_SUFFIX} has shape {shape.shape}; expected (2,)")
        row_count, column_count = shape.tolist()
        bits = np.unpackbits(packed_mask)[: row_count * column_count]
        mask = bits.view(bool).reshape(row_count, column_count)
        if nonzero.shape != (mask.sum(),):
            raise ValueError(
                f"{key}{_NONZERO_SUFFIX} has shape {nonzero.shape}; expected ({mask.sum()},), one element per mask bit"
            )
        matrix = np.zeros(mask.shape, nonzero.dtype)
        matrix[mask] = nonzero
        decoded[key] = matrix
    return decoded
