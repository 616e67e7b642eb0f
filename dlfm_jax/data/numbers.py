"""Parsing and validating the columns that hold numbers: labels, counts, row weights and numeric fields."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dlfm_jax.data.cells import to_numpy_mask
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.errors import DlfmError

MAX_AMOUNT = 1e12
"""The largest weight, count or bid."""

_NUMBER_PATTERN = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_MISSING_PATTERN = r"^(|na|n/a|#n/a|nan|null|none|\\n|\?|-)$"
_THRESHOLD_ADVICE = "For ratings, set data.label_threshold to the lowest one that counts as a click."


def parse_numbers(cells: pa.Array) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Parse text as numbers.

    Args:
        cells: An array of text.

    Returns:
        Two arrays with shape (cells,): each cell's number or NaN, and whether the cell is either a number or a common
        marker of a missing value, such as `n/a`.
    """
    with suppress(pa.ArrowInvalid):  # If every cell is a number, a cast is several times as fast as the patterns.
        cells[:16].cast(pa.float64())  # Fail early on a column of other text.
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False), np.ones(len(cells), bool)
    is_number = pc.match_substring_regex(cells, _NUMBER_PATTERN, ignore_case=True)
    is_missing = pc.match_substring_regex(cells, _MISSING_PATTERN, ignore_case=True)
    numbers = pc.if_else(is_number, pc.utf8_ltrim(cells, "+"), None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False), to_numpy_mask(pc.or_(is_number, is_missing))


def read_labels(chunk: Chunk, name: str, threshold: float | None = None) -> NDArray[np.float32]:
    """Read a column of labels written as 0/1, −1/+1 or false/true, or a column of ratings.

    Args:
        chunk: The records.
        name: The label column.
        threshold: The lowest rating that counts as a click, or None if the labels are binary.

    Returns:
        1 for a click and 0 otherwise, with shape (rows,).

    Raises:
        DlfmError: A cell is not a label.
    """
    labels = _parse_labels(chunk, name, threshold)
    is_click = labels >= (1 if threshold is None else threshold)
    return chunk.get_column(name).expand_to_rows(is_click.astype(np.float32))


def validate_labels(chunks: Iterable[Chunk], name: str, threshold: float | None = None) -> Iterator[Chunk]:
    """Check that a stream of chunks has binary labels or, with a threshold, ratings.

    Args:
        chunks: The records.
        name: The label column.
        threshold: The lowest rating that counts as a click, or None if the labels are binary.

    Returns:
        An iterator that yields each chunk once it is checked.

    Raises:
        DlfmError: During iteration, if a cell is not a label. Without `threshold`, also if both −1 and 0 occur, even
            in different chunks. With it, also if all labels are binary and `threshold` would change their class.
    """
    return _validate_binary_labels(chunks, name) if threshold is None else _validate_ratings(chunks, name, threshold)


def read_counts(
    chunk: Chunk, clicks_column: str, impressions_column: str
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Read rows that each aggregate several impressions.

    Args:
        chunk: The records.
        clicks_column: The column of click counts.
        impressions_column: The column of impression counts.

    Returns:
        Each row's click rate (0 without impressions) and its impression count, both with shape (rows,).

    Raises:
        DlfmError: A cell is not a count, or a row has more clicks than impressions.
    """
    clicks = read_amounts(chunk, clicks_column, "count").astype(np.float32)
    impressions = read_amounts(chunk, impressions_column, "count").astype(np.float32)
    chunk.check_rows(clicks_column, clicks <= impressions, f"is more than that row's '{impressions_column}'.")
    click_rates = np.divide(clicks, impressions, out=np.zeros_like(impressions), where=impressions > 0)
    return click_rates, impressions


def read_weights(chunk: Chunk, name: str | None) -> NDArray[np.float32]:
    """Read row weights.

    Args:
        chunk: The records.
        name: The weight column, or None for a weight of 1 in every row.

    Returns:
        The weights, with shape (rows,).

    Raises:
        DlfmError: A cell is not a number from 0 to `MAX_AMOUNT`.
    """
    weights = np.ones(len(chunk)) if name is None else read_amounts(chunk, name, "weight")
    return weights.astype(np.float32)


def read_amounts(chunk: Chunk, name: str, quantity: str) -> NDArray[np.float64]:
    """Read a column of non-negative numbers.

    Args:
        chunk: The records.
        name: The column's name.
        quantity: What the error message calls a valid cell, such as "weight", "count" or "bid".

    Returns:
        The numbers, with shape (rows,).

    Raises:
        DlfmError: A cell is not a number from 0 to `MAX_AMOUNT`.
    """
    column = chunk.get_column(name)
    amounts, _ = parse_numbers(column.cells)
    is_valid = (amounts >= 0) & (amounts <= MAX_AMOUNT)
    chunk.check_cells(name, is_valid, f"is not a {quantity}. Use a number from 0 to 1e12.")
    return column.expand_to_rows(amounts)


def _parse_labels(chunk: Chunk, name: str, threshold: float | None) -> NDArray[np.float64]:
    """Return the number in each distinct cell of the column `name`. Without `threshold`, it must be −1, 0 or 1."""
    cells = chunk.get_column(name).cells
    labels, _ = parse_numbers(
        pc.if_else(pc.equal(cells, "true"), "1", pc.if_else(pc.equal(cells, "false"), "0", cells))
    )
    if threshold is None:
        problem = f"is not a label. Use 0/1, -1/+1 or false/true. {_THRESHOLD_ADVICE}"
        chunk.check_cells(name, np.isin(labels, (-1, 0, 1)), problem)
    else:
        problem = f"is not a finite number, so it cannot be compared with data.label_threshold={threshold:g}."
        chunk.check_cells(name, np.isfinite(labels), problem)
    return labels


def _validate_binary_labels(chunks: Iterable[Chunk], name: str) -> Iterator[Chunk]:
    """Yield `chunks`, and reject the first label in the column `name` that makes a third class."""
    problem = f"makes a third label, beside the earlier ones. Use 0/1 or -1/+1, not both. {_THRESHOLD_ADVICE}"
    negative_label = None
    for chunk in chunks:
        labels = _parse_labels(chunk, name, None)
        if negative_label is None and (labels < 1).any():
            negative_label = labels[np.argmax(labels < 1)]
        chunk.check_cells(name, (labels == 1) | (labels == negative_label), problem)
        yield chunk


def _validate_ratings(chunks: Iterable[Chunk], name: str, threshold: float) -> Iterator[Chunk]:
    """Yield `chunks`, and then reject binary labels in the column `name` if `threshold` merges their two classes.

    A model stores its threshold, so it also applies to a later log whose ratings were already converted to clicks.
    """
    distinct_labels: set[float] = set()
    source_name = ""
    for chunk in chunks:
        labels = _parse_labels(chunk, name, threshold)
        distinct_labels.update(np.unique(labels)[:3].tolist())  # Three suffice to rule out binary labels.
        source_name = chunk.source.name
        yield chunk
    if distinct_labels in ({0, 1}, {-1, 1}) and not min(distinct_labels) < threshold <= 1:
        raise DlfmError(
            f"{source_name}: the column '{name}' has only the labels {min(distinct_labels):g} and 1, and "
            f"data.label_threshold={threshold:g} puts both in one class. If 1 is a click, set data.label_threshold "
            "or --label-threshold to 1."
        )
