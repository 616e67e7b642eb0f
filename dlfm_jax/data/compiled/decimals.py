"""Parsing plain decimal numbers. Arrow parses other notations, with the same results."""

import numpy as np
from numba import uint64

from dlfm_jax.data.compiled.scanning import Bytes
from dlfm_jax.kernels.compilation import compile_inline

_MINUS, _POINT, _ZERO = b"-.0"
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])
"""The powers that a float64 represents exactly."""
_MAX_EXACT_INTEGER = 1 << 53


@compile_inline
def parse_decimal(text: Bytes, start: int, end: int) -> float:
    """Parse the number `text[start:end]`.

    Args:
        text: Padded bytes.
        start: The position of the span's first byte.
        end: The position after the span's last byte.

    Returns:
        Its value, or NaN unless it is a plain decimal that one division rounds correctly.
    """
    is_negative = text[uint64(start)] == _MINUS
    start += is_negative
    mantissa = 0
    point = end
    for position in range(start, end):
        byte = text[uint64(position)]
        if _ZERO <= byte <= _ZERO + 9 and mantissa < _MAX_EXACT_INTEGER:
            mantissa = 10 * mantissa + (byte - _ZERO)
        elif byte == _POINT and point == end:
            point = position
        else:
            return np.nan
    fraction_length = max(end - point - 1, 0)
    if point - start + fraction_length <= 0 or fraction_length >= len(_POWERS_OF_TEN) or mantissa > _MAX_EXACT_INTEGER:
        return np.nan
    magnitude = mantissa / _POWERS_OF_TEN[fraction_length]
    return -magnitude if is_negative else magnitude
