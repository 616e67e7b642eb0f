"""The prediction log: a `Spool` of predictions with their labels, and its exact metrics in bounded memory.

A checkpoint stores the prediction log in a file, so the column names below are part of the file format.
"""

__lazy_modules__ = ["jaxtyping"]

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from dlfm_jax.core import metrics
from dlfm_jax.core.metrics import MetricSums, PairCounts, Predictions
from dlfm_jax.data.encoding import EncodedChunk
from dlfm_jax.data.spool import Spool, fits_in_memory, partition_spool, rechunk_tables

LABELS_COLUMN = "labels"
PROBABILITIES_COLUMN = "probabilities"
WEIGHTS_COLUMN = "weights"
SECTIONS_COLUMN = "sections"
"""Present only if the rows have sections."""

_ROWS_PER_SUM = 1 << 17
_BINS_PER_LOGIT = 4
_BINS_PER_SIDE = 60
"""The number of reliability bins on each side of the bin that starts at logit 0."""


def build_prediction_table(rows: EncodedChunk, probabilities: Float[np.ndarray, " rows"]) -> pa.Table:
    """Build a table to append to a prediction log.

    Args:
        rows: The rows that were predicted.
        probabilities: The predicted click probability of each row.

    Returns:
        The labels, probabilities, weights and any sections, corrected for `rows.negative_rate`.
    """
    predictions = rows.attach_predictions(probabilities)
    columns = {
        LABELS_COLUMN: predictions.labels,
        PROBABILITIES_COLUMN: predictions.probabilities,
        WEIGHTS_COLUMN: predictions.weights,
    }
    if (sections := rows.sections) is not None:
        columns[SECTIONS_COLUMN] = sections
    return pa.table(columns)


def read_scored_rows(table: pa.Table) -> Predictions:
    """Convert logged predictions to the arrays that `core.metrics` takes.

    Args:
        table: A table of a prediction log.

    Returns:
        Its labels, probabilities and weights.
    """
    return Predictions(
        labels=table[LABELS_COLUMN].to_numpy(),
        probabilities=table[PROBABILITIES_COLUMN].to_numpy(),
        weights=table[WEIGHTS_COLUMN].to_numpy(),
    )


def compute_totals(tables: Iterable[pa.Table]) -> MetricSums:
    """Compute the sums from which LogLoss and calibration follow.

    Args:
        tables: Tables of a prediction log.

    Returns:
        The sums over all rows. Their rounding does not depend on the lengths of `tables`.
    """
    totals = MetricSums()
    for table in rechunk_tables(tables, _ROWS_PER_SUM):
        totals = totals.add_sums(MetricSums.from_predictions(read_scored_rows(table)))
    return totals


def summarize_predictions(predictions: Spool) -> dict[str, float | None]:
    """Compute every metric of a prediction log.

    Args:
        predictions: A non-empty prediction log.

    Returns:
        `rows`, `logloss`, `auc`, `normalized_entropy`, `calibration` and, if the rows have sections, `sauc`.
        An undefined metric is None.
    """
    totals = compute_totals(predictions.read_tables())
    concordant, clicks, non_clicks = _count_pairs(predictions)
    summary = {
        "rows": len(predictions),
        "logloss": totals.compute_logloss(),
        "auc": metrics.divide_or_none(concordant, clicks * non_clicks),
        "normalized_entropy": totals.compute_normalized_entropy(),
        "calibration": totals.compute_calibration(),
    }
    if SECTIONS_COLUMN in next(predictions.read_tables()).column_names:
        summary["sauc"] = compute_stratified_auc(predictions)
    return summary


def compute_reliability(predictions: Spool) -> dict[str, list[float]]:
    """Compute the points of a reliability diagram, with bins that are a quarter of a logit wide.

    Args:
        predictions: A prediction log.

    Returns:
        For each non-empty bin in ascending order: its total `weight`, and its `predicted` and `actual` click rates.
    """
    bin_count = 2 * _BINS_PER_SIDE + 1
    sums = np.zeros((3, bin_count))
    for table in rechunk_tables(predictions.read_tables(), _ROWS_PER_SUM):
        labels, probabilities, weights = read_scored_rows(table)
        with np.errstate(divide="ignore"):
            logits = np.log(probabilities / (1 - probabilities), dtype=np.float32)
        bins = (_BINS_PER_LOGIT * logits + _BINS_PER_SIDE).clip(0, bin_count - 1).astype(np.intp)
        sums += [np.bincount(bins, term, bin_count) for term in (weights, weights * probabilities, weights * labels)]
    bin_weights, predicted_clicks, clicks = sums[:, sums[0] > 0]
    return {
        "weight": bin_weights.tolist(),
        "predicted": (predicted_clicks / bin_weights).tolist(),
        "actual": (clicks / bin_weights).tolist(),
    }


def compute_stratified_auc(predictions: Spool) -> float | None:
    """Compute `core.metrics.compute_stratified_auc` for a prediction log of any length.

    Args:
        predictions: A non-empty prediction log with sections.

    Returns:
        The sAUC, or None if no section has both clicks and non-clicks.
    """
    partial_sums = [metrics.sum_section_aucs(*counts) for counts in _count_pairs_by_section(predictions)]
    return metrics.divide_or_none(*np.sum(partial_sums, axis=0))


def _count_pairs_by_section(predictions: Spool) -> Iterator[PairCounts]:
    """Yield the pair counts of the sections in `predictions`, for as many sections at a time as fit in memory."""
    if fits_in_memory(predictions):
        table = predictions.read_all()
        yield metrics.count_pairs(read_scored_rows(table), table[SECTIONS_COLUMN].to_numpy())
    elif (partitions := partition_spool(predictions, SECTIONS_COLUMN)) is None:  # There is only one section.
        yield PairCounts(*np.array(_count_pairs(predictions))[:, None])
    else:
        for partition in partitions:
            yield from _count_pairs_by_section(partition)


def _count_pairs(predictions: Spool) -> tuple[float, float, float]:
    """Return the concordant pairs, clicks and non-clicks of `predictions`, taken as one section."""
    if fits_in_memory(predictions):
        (concordant,), (clicks,), (non_clicks,) = metrics.count_pairs(read_scored_rows(predictions.read_all()))
        return concordant, clicks, non_clicks
    partitions = partition_spool(predictions, PROBABILITIES_COLUMN)
    if partitions is None:  # Every pair is a tie, which counts as half.
        totals = compute_totals(predictions.read_tables())
        non_clicks = totals.weight - totals.clicks
        return totals.clicks * non_clicks / 2, totals.clicks, non_clicks
    concordant = 0.0
    clicks = 0.0
    non_clicks = 0.0
    for partition_concordant, partition_clicks, partition_non_clicks in map(_count_pairs, partitions):
        # Each click of this partition has a higher probability than every non-click of the earlier partitions.
        concordant = concordant + partition_concordant + partition_clicks * non_clicks
        clicks += partition_clicks
        non_clicks += partition_non_clicks
    return concordant, clicks, non_clicks
