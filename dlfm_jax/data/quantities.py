"""Distinguishing a whole-number quantity, such as a price in cents, from an integer id.

The numbers alone cannot: uniform prices and uniform ids have the same distribution. The labels can. *Neighbouring*
values of a quantity have the same effect on the label, whereas each id has an effect of its own.
"""

__lazy_modules__ = ["jaxtyping"]

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MIN_DISTINCT_COUNT = 101
"""A column with fewer values loses little as categories."""
_GROUP_COUNTS = (8, 32)
"""The numbers of ranges into which the values are grouped: few for a weak trend, and many for a complex one."""
_MIN_Z_SCORE = 5.0
_MIN_RELATIVE_SPREAD = 0.05
"""Times, and the ids that a counter issued during the log, lie in a narrow range far from 0."""
_MAX_POSITION_CORRELATION = 0.5
_MAX_RECORD_COUNT = 30
"""In a random order, n numbers set a new maximum about ln n times."""
_PRIOR_LOGIT_VARIANCE = 0.25
"""The assumed variance of the values' own effects. It limits the weight of a frequent value."""


class _Estimate(NamedTuple):
    """A covariance between labels, and its standard error if the true covariance is 0."""

    covariance: float
    standard_error: float


def is_quantity(
    numbers: Float[np.ndarray, " cells"], codes: Int[np.ndarray, " rows"], labels: Float[np.ndarray, " rows"]
) -> bool:
    """Decide whether a column of whole numbers should be bucketed.

    Args:
        numbers: The finite number in each of the column's cells, which may repeat.
        codes: The index in `numbers` of each row's cell, in file order. Every cell has a row.
        labels: The label of each row, from 0 to 1.

    Returns:
        Whether the column has many values of differing magnitude, does not grow with the row order as sequential ids
        do, and has a significant effect that neighbouring values share. If a value's rows are close together in the
        log, as those of a user or an ad are, the values must also be shown to have almost no effect of their own.
    """
    values, cell_ranks = np.unique(numbers, return_inverse=True)
    label_variance = labels.var()
    if len(values) < MIN_DISTINCT_COUNT or not label_variance:
        return False
    lower_quartile, median, upper_quartile = np.quantile(values, (0.25, 0.5, 0.75))
    if upper_quartile - lower_quartile < _MIN_RELATIVE_SPREAD * abs(median):
        return False
    ranks = cell_ranks[codes]
    counts = np.bincount(ranks)
    weights = counts / (1 + counts * label_variance * _PRIOR_LOGIT_VARIANCE)
    mean_labels = np.bincount(ranks, labels) / counts
    groupings = [((weights.cumsum() - weights) / weights.sum() * count).astype(np.intp) for count in _GROUP_COUNTS]
    shared_effects = [_measure_shared_effect(mean_labels, weights, groups) for groups in groupings]
    if not any(effect.covariance > _MIN_Z_SCORE * effect.standard_error for effect in shared_effects):
        return False
    mean_positions = np.bincount(ranks, np.arange(len(ranks))) / counts
    if _follows_row_order(ranks, mean_positions):
        return False
    if len(counts) == len(ranks):
        return True
    shared_variance = max(effect.covariance for effect in shared_effects)
    groups = groupings[-1]
    group_means = np.bincount(groups, weights * mean_labels)[groups] / np.bincount(groups, weights)[groups]
    own_effect = _measure_own_effect(labels - group_means[ranks], ranks, weights)
    if _has_clustered_rows(ranks, mean_positions):
        return abs(own_effect.covariance) + own_effect.standard_error <= shared_variance / 8
    return own_effect.covariance - 3 * own_effect.standard_error <= shared_variance / 2


def _follows_row_order(ranks: Int[np.ndarray, " rows"], mean_positions: Float[np.ndarray, " values"]) -> bool:
    """Return whether `ranks` keep setting new maxima, or correlate with each value's `mean_positions` in the log."""
    if np.count_nonzero(np.diff(np.maximum.accumulate(ranks))) > _MAX_RECORD_COUNT:
        return True
    (rank_variance, covariance), (_, position_variance) = np.cov(np.arange(len(mean_positions)), mean_positions)
    return bool(covariance**2 > _MAX_POSITION_CORRELATION**2 * rank_variance * position_variance)


def _has_clustered_rows(ranks: Int[np.ndarray, " rows"], mean_positions: Float[np.ndarray, " values"]) -> bool:
    """Return whether rows with equal `ranks` are closer to their `mean_positions` than in a random order."""
    positions = np.arange(len(ranks))
    repeat_count = len(ranks) - len(mean_positions)
    variance_ratio = ((positions - mean_positions[ranks]) ** 2).sum() / repeat_count / positions.var()
    return bool(variance_ratio < 0.95 - 4 / repeat_count**0.5)


def _measure_shared_effect(
    mean_labels: Float[np.ndarray, " values"], weights: Float[np.ndarray, " values"], groups: Int[np.ndarray, " values"]
) -> _Estimate:
    """Correlate the `mean_labels` of all pairs of different values in the same one of `groups`, with their `weights`.

    The standard error treats each value as one observation, so it allows for the effects of ids.
    """
    deviations = weights * (mean_labels - np.average(mean_labels, weights=weights))
    product_sum, square_sum, weight_sum = (
        float(_sum_pair_products(terms, groups).sum()) for terms in (deviations, deviations**2, weights)
    )
    return _Estimate(product_sum / weight_sum, (2 * max(square_sum, 0)) ** 0.5 / weight_sum)


def _measure_own_effect(
    residuals: Float[np.ndarray, " rows"], ranks: Int[np.ndarray, " rows"], weights: Float[np.ndarray, " values"]
) -> _Estimate:
    """Correlate the `residuals` of all pairs of rows with equal `ranks`, and average the values with `weights`."""
    pair_counts = _sum_pair_products(np.ones(len(ranks)), ranks)
    is_repeated = pair_counts > 0
    fractions = weights[is_repeated] / weights[is_repeated].sum()
    covariance = fractions @ (_sum_pair_products(residuals, ranks)[is_repeated] / pair_counts[is_repeated])
    standard_error = residuals.var() * np.sqrt(2 * fractions**2 @ (1 / pair_counts[is_repeated]))
    return _Estimate(float(covariance), float(standard_error))


def _sum_pair_products(terms: Float[np.ndarray, " n"], groups: Int[np.ndarray, " n"]) -> Float[np.ndarray, " groups"]:
    """Return, for each of `groups`, the sum of the products of all ordered pairs of its different `terms`."""
    return np.bincount(groups, terms) ** 2 - np.bincount(groups, terms**2)
