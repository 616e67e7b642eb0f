"""The output of every kind of field: token ids, and token values on a common scale."""

__lazy_modules__ = ["jaxtyping"]

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32
from numpy.typing import NDArray

MAX_TOKEN_VALUE = 4.0
"""Values are clipped to this magnitude. One outlier's gradient would otherwise stall AdaGrad for its row's weights."""

type Token = tuple[int, float]
"""An id and its value."""


class EncodedColumn(NamedTuple):
    """The tokens of one field in a chunk.

    Attributes:
        ids: The id of each token, of shape (tokens,).
        offsets: Row i has the tokens `offsets[i]:offsets[i + 1]`. If None, each row has exactly one.
        values: The value of each token, of shape (tokens,). If None, every value is 1.
    """

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64] | None = None
    values: NDArray[np.float32] | None = None


def scale_values(
    numbers: Float[np.ndarray, " *tokens"], unit: float | Float[np.ndarray, " *tokens"]
) -> Float32[np.ndarray, " *tokens"]:
    """Convert numbers to token values.

    Args:
        numbers: The numbers, with NaN for a missing one.
        unit: The positive divisor of all numbers, or of each.

    Returns:
        `numbers / unit` clipped to ±`MAX_TOKEN_VALUE`, with 0 for a missing number.
    """
    bound = MAX_TOKEN_VALUE * np.asarray(unit, np.float64)
    return (np.nan_to_num(numbers).clip(-bound, bound) / unit).astype(np.float32)
