"""Allocating the arrays that kernels stream through."""

import mmap
from math import prod
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

from dlfm_jax.kernels.compilation import compile_kernel
from dlfm_jax.kernels.simd import INT32

CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32, *, is_zeroed: bool = True) -> NDArray:
    """Allocate an array that starts at a cache line. The operating system commits a large one's pages on first use.

    Args:
        shape: The array's shape.
        dtype: The array's dtype.
        is_zeroed: Whether the elements are 0, rather than uninitialised.

    Returns:
        A C-contiguous array.
    """
    size = prod(shape) * np.dtype(dtype).itemsize
    buffer = (np.zeros if is_zeroed else np.empty)(size + CACHE_LINE_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % CACHE_LINE_BYTES :][:size].view(dtype).reshape(shape)


def as_read_only(array: Any, dtype: Any) -> NDArray:
    """Normalise a kernel's input, so that Numba compiles the kernel for a single signature.

    Args:
        array: An array, or anything that NumPy converts to one.
        dtype: The dtype of the result.

    Returns:
        A C-contiguous read-only view of `array`, or of a copy if it needs conversion.
    """
    view = np.require(array, dtype, ["C", "A"]).view()
    view.flags.writeable = False
    return view


def is_aligned(array: NDArray) -> bool:
    """Check an array's memory layout.

    Args:
        array: An array of any shape.

    Returns:
        Whether `array` is C-contiguous and starts at a cache line.
    """
    return array.flags.c_contiguous and array.ctypes.data % CACHE_LINE_BYTES == 0


def commit_pages(array: NDArray[np.float32]) -> None:
    """Trigger an array's page faults now, without changing its values.

    Args:
        array: A C-contiguous array of any shape. Another thread may write to it concurrently.
    """
    _touch_elements(array.reshape(-1), mmap.PAGESIZE // array.itemsize)


@compile_kernel
def _touch_elements(array: NDArray[np.float32], stride: int) -> None:
    """Atomically rewrite every `stride`-th element of the one-dimensional `array`."""
    for index in range(0, len(array), stride):
        _rewrite_atomically(array.ctypes.data + index * array.itemsize)


@intrinsic
def _rewrite_atomically(_: Any, address: Any) -> Any:
    """Write to the 4 bytes at `address` without changing them."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # A compare-and-swap of 0 for 0 is a write that LLVM cannot turn into a load.
        builder.cmpxchg(
            builder.inttoptr(arguments[0], INT32.as_pointer()), INT32(0), INT32(0), "monotonic", "monotonic"
        )

    return types.void(types.intp), emit_code
