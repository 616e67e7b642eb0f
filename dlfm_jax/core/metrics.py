"""LogLoss, AUC, sAUC, normalised entropy and calibration (DLFM paper, VI-A).

They are computed in float64 on the host, and this module does not import JAX. An undefined metric, such as the AUC of
rows of a single class, is None. In the equations, y is a label, p is a predicted probability and w is a row weight.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MIN_PROBABILITY = 1e-16
_MAX_ABS_LOGIT = 36
"""Up to this magnitude, σ(z) does not round to 1 in float64."""


class Predictions(NamedTuple):
    """Labelled rows with their predicted probabilities. Each array has the shape (rows,).

    Attributes:
        labels: y, the fraction of the row's weight that was clicked.
        probabilities: p, the predicted click probability.
        weights: w, the row's weight.
    """

    labels: NDArray
    probabilities: NDArray
    weights: NDArray


class MetricSums(NamedTuple):
    """Weighted sums over a set of rows, from which LogLoss, normalised entropy and calibration follow.

    Attributes:
        weight: Σ w.
        clicks: Σ w·y.
        predicted_clicks: Σ w·p.
        loss: Σ w·L, where L = −y·ln p − (1 − y)·ln(1 − p).
    """

    weight: float = 0.0
    clicks: float = 0.0
    predicted_clicks: float = 0.0
    loss: float = 0.0

    @classmethod
    def from_predictions(cls, predictions: Predictions) -> Self:
        """Sum over rows.

        Args:
            predictions: The rows.

        Returns:
            Their sums. The argument of each logarithm is clipped, so the loss is finite.
        """
        labels, probabilities, weights = (np.asarray(column, np.float64) for column in predictions)
        if _is_binary(labels):  # This gives the same numbers with half as many logarithms.
            losses = -np.log(np.maximum(np.abs(1 - labels - probabilities), _MIN_PROBABILITY))
        else:
            log_click = np.log(np.maximum(probabilities, _MIN_PROBABILITY))
            log_non_click = np.log(np.maximum(1 - probabilities, _MIN_PROBABILITY))
            losses = -(labels * log_click + (1 - labels) * log_non_click)
        return cls(*(float(np.sum(weights * term)) for term in (1, labels, probabilities, losses)))

    def add_sums(self, other: "MetricSums") -> "MetricSums":
        """Return the sums over the union of these rows and the disjoint rows of `other`."""
        return MetricSums(*(left + right for left, right in zip(self, other, strict=True)))

    def subtract_sums(self, other: "MetricSums") -> "MetricSums":
        """Return the sums over these rows without the subset that `other` covers."""
        return MetricSums(*(left - right for left, right in zip(self, other, strict=True)))

    def compute_logloss(self) -> float | None:
        """Return Σ w·L / Σ w, or None if the total weight is 0."""
        return divide_or_none(self.loss, self.weight)

    def compute_normalized_entropy(self) -> float | None:
        """Return the LogLoss divided by that of always predicting the rows' click rate, or None for a single class."""
        click_rate = divide_or_none(self.clicks, self.weight)
        if click_rate is None or not 0 < click_rate < 1:
            return None
        negative_entropy = click_rate * np.log(click_rate) + (1 - click_rate) * np.log1p(-click_rate)
        return float(-self.loss / self.weight / negative_entropy)

    def compute_calibration(self) -> float | None:
        """Return the predicted clicks divided by the actual clicks, or None if there are no clicks."""
        return divide_or_none(self.predicted_clicks, self.clicks)


class PairCounts(NamedTuple):
    """The weighted counts that give each section's AUC, `concordant / (clicks * non_clicks)`.

    Each array has the shape (sections,).

    Attributes:
        concordant: The (click, non-click) pairs in which the click has the higher probability. A tie counts as half.
        clicks: Σ w·y.
        non_clicks: Σ w·(1 − y).
    """

    concordant: NDArray[np.float64]
    clicks: NDArray[np.float64]
    non_clicks: NDArray[np.float64]


def sigmoid(logits: ArrayLike) -> NDArray[np.float64]:
    """Compute σ(z) = 1 / (1 + e^−z).

    Args:
        logits: z, of any shape.

    Returns:
        Probabilities of the same shape, strictly between 0 and 1.
    """
    return 1 / (1 + np.exp(-np.asarray(logits, np.float64).clip(-_MAX_ABS_LOGIT, _MAX_ABS_LOGIT)))


def compute_logloss(predictions: Predictions) -> float | None:
    """Compute the weighted mean of −y·ln p − (1 − y)·ln(1 − p).

    Args:
        predictions: The rows.

    Returns:
        The LogLoss, or None if the total weight is 0.
    """
    return MetricSums.from_predictions(predictions).compute_logloss()


def compute_auc(predictions: Predictions) -> float | None:
    """Compute the probability that a random click is ranked above a random non-click. A tie counts as half.

    Args:
        predictions: The rows.

    Returns:
        The AUC, or None unless both classes occur.
    """
    return divide_or_none(*sum_section_aucs(*count_pairs(predictions)))


def compute_stratified_auc(predictions: Predictions, sections: NDArray[np.integer]) -> float | None:
    """Compute sAUC, the mean of the sections' AUCs weighted by their clicks.

    Unlike the paper, this skips sections with a single class, whose AUC is undefined.

    Args:
        predictions: The rows.
        sections: The section id of each row, of shape (rows,).

    Returns:
        The sAUC, or None if no section has both classes.
    """
    return divide_or_none(*sum_section_aucs(*count_pairs(predictions, sections)))


def count_pairs(predictions: Predictions, sections: NDArray[np.integer] | None = None) -> PairCounts:
    """Count the concordant pairs, the clicks and the non-clicks of each section.

    Args:
        predictions: The rows.
        sections: The section id of each row, of shape (rows,). None treats all rows as one section.

    Returns:
        The counts of the sections that occur, in order of section id.
    """
    if not len(predictions.labels):
        return PairCounts(*np.zeros((3, 0)))
    if sections is None:
        if _is_binary(predictions.labels) and (predictions.weights == predictions.weights[0]).all():
            return _count_unweighted_pairs(predictions)
        order = np.argsort(predictions.probabilities)
        is_section_start = np.arange(len(order)) == 0
    else:
        order = np.lexsort((predictions.probabilities, sections))
        is_section_start = np.r_[True, np.diff(sections[order]) != 0]
    labels, probabilities, weights = (np.asarray(column, np.float64)[order] for column in predictions)

    # A group is a run of sorted rows with the same section and the same probability.
    group_starts = np.flatnonzero(is_section_start | np.r_[True, np.diff(probabilities) != 0])
    clicks = np.add.reduceat(weights * labels, group_starts)
    non_clicks = np.add.reduceat(weights * (1 - labels), group_starts)
    group_sections = np.cumsum(is_section_start[group_starts]) - 1
    first_groups = np.flatnonzero(is_section_start[group_starts])
    preceding_non_clicks = np.cumsum(non_clicks) - non_clicks
    concordant = clicks * (preceding_non_clicks - preceding_non_clicks[first_groups][group_sections] + non_clicks / 2)
    return PairCounts(
        *(np.bincount(group_sections, counts).astype(np.float64) for counts in (concordant, clicks, non_clicks))
    )


def sum_section_aucs(
    concordant: NDArray[np.float64], clicks: NDArray[np.float64], non_clicks: NDArray[np.float64]
) -> tuple[float, float]:
    """Compute the numerator and the denominator of sAUC, which can be summed over disjoint sets of sections.

    Args:
        concordant: `PairCounts.concordant`, of shape (sections,).
        clicks: `PairCounts.clicks`, of shape (sections,).
        non_clicks: `PairCounts.non_clicks`, of shape (sections,).

    Returns:
        Σ AUC·clicks and Σ clicks, over the sections that have both classes.
    """
    has_non_clicks = non_clicks > 0
    weighted_auc_sum = np.sum(concordant[has_non_clicks] / non_clicks[has_non_clicks])
    return float(weighted_auc_sum), float(clicks[has_non_clicks].sum())


def divide_or_none(numerator: float, denominator: float) -> float | None:
    """Return `numerator / denominator`, or None unless `denominator` is positive."""
    return float(numerator / denominator) if denominator > 0 else None


def _count_unweighted_pairs(predictions: Predictions) -> PairCounts:
    """Return `count_pairs` for `predictions` with equal weights and binary labels, avoiding the slower `argsort`."""
    click_probabilities = np.sort(predictions.probabilities.compress(predictions.labels == 1))
    non_click_probabilities = np.sort(predictions.probabilities.compress(predictions.labels == 0))
    pairs_without_ties = int(np.searchsorted(non_click_probabilities, click_probabilities, "left").sum())
    pairs_with_ties = int(np.searchsorted(non_click_probabilities, click_probabilities, "right").sum())
    weight = predictions.weights[:1].astype(np.float64)
    return PairCounts(
        concordant=(pairs_without_ties + pairs_with_ties) / 2 * weight**2,
        clicks=len(click_probabilities) * weight,
        non_clicks=len(non_click_probabilities) * weight,
    )


def _is_binary(labels: NDArray) -> bool:
    """Return whether all `labels` are 0 or 1."""
    return bool(((labels == 0) | (labels == 1)).all())
