"""Padding rows with varying token counts into stacks of batches for the XLA backend.

Each padded shape is compiled separately, so there are few shapes. One long row widens only its own batch.
"""

__lazy_modules__ = ["dlfm_jax.core.batch", "jaxtyping"]

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from dlfm_jax.core.batch import Batch
from dlfm_jax.data.encoding import EncodedChunk

_MIN_SAVED_COLUMNS = 16
"""A narrower shape is worth compiling only if it saves this many token columns."""
_MAX_STACK_TOKENS = 1 << 22
"""The maximum number of padded tokens in a stack of several batches."""


def stack_batches(
    rows: EncodedChunk, batch_count: int, batch_size: int, max_token_counts: Int[np.ndarray, " fields"]
) -> Iterator[Batch]:
    """Pad `rows` and stack them into batches.

    Args:
        rows: At most `batch_count * batch_size` rows.
        batch_count: The number of batches in a full stack.
        batch_size: The number of rows in a batch.
        max_token_counts: The maximum number of tokens that each field has in any row of the log.

    Yields:
        One stack of `batch_count` batches or, if that would be too large or add much padding, stacks of one batch.
    """
    width_levels = _list_width_levels(max_token_counts)
    max_ranks = np.zeros(-(-len(rows) // batch_size), np.int16)
    if len(width_levels) > 1:
        np.maximum.at(max_ranks, rows.extra_tokens.row_indices // batch_size, rows.extra_tokens.ranks)
    batch_widths = width_levels[np.searchsorted(width_levels.max(axis=1), max_ranks, side="right")]
    column_counts = batch_widths.sum(axis=1)
    has_similar_widths = column_counts.max() <= 1.5 * column_counts.mean()
    if has_similar_widths and batch_count * batch_size * column_counts.max() <= _MAX_STACK_TOKENS:
        yield rows.to_batch(batch_widths[column_counts.argmax()]).stacked(batch_count, batch_size)
        return
    for start, widths in zip(range(0, len(rows), batch_size), batch_widths, strict=True):
        yield rows.slice_rows(slice(start, start + batch_size)).to_batch(widths).stacked(1, batch_size)


def compute_padded_widths(rows: EncodedChunk) -> Int[np.ndarray, " fields"]:
    """Compute a substitute for `max_token_counts`, for a log that has not been read to its end.

    Args:
        rows: The rows to be padded.

    Returns:
        The maximum token count of each field in `rows`, rounded up to a power of two.
    """
    return 1 << np.ceil(np.log2(rows.count_max_tokens())).astype(np.int64)


def _list_width_levels(max_token_counts: Int[np.ndarray, " fields"]) -> Int[np.ndarray, "levels fields"]:
    """List the allowed widths of the fields, from the narrowest level up to `max_token_counts`.

    Each lower level caps the widths at a power of two, and has about half the columns of the level above it.
    """
    levels = [max_token_counts]
    for exponent in reversed(range(int(max_token_counts.max()).bit_length())):
        capped_widths = np.minimum(max_token_counts, 1 << exponent)
        wider_column_count = levels[-1].sum()
        if capped_widths.sum() <= min(0.6 * wider_column_count, wider_column_count - _MIN_SAVED_COLUMNS):
            levels.append(capped_widths)
    return np.array(levels[::-1])
