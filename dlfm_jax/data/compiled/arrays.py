"""Allocating the arrays that kernels write."""

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray


def allocate_array(length: int | np.integer, dtype: DTypeLike) -> NDArray:
    """Allocate from Arrow's pool, which reuses large buffers and so avoids page faults.

    Args:
        length: The number of elements.
        dtype: Their type.

    Returns:
        An uninitialised array with shape (length,).
    """
    return np.frombuffer(pa.allocate_buffer(int(length) * np.dtype(dtype).itemsize), dtype)
