import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from dlfm_jax.core import metrics


def create_predictions(labels, probabilities, weights=None):
    return metrics.Predictions(np.array(labels), np.array(probabilities), np.array(weights or [1.0] * len(labels)))


def test_metrics_match_worked_example():
    loss = -np.log([0.8, 0.6, 0.2, 0.9]).mean()
    rows = create_predictions([1, 0, 1, 0], [0.8, 0.4, 0.2, 0.1])
    sums = metrics.MetricSums.from_predictions(rows)
    assert [
        metrics.compute_logloss(rows),
        metrics.compute_auc(rows),
        sums.compute_normalized_entropy(),
        sums.compute_calibration(),
    ] == pytest.approx([loss, 0.75, loss / np.log(2), 1.5 / 2])


def test_sauc_weights_sections_by_clicks_and_skips_single_class_sections():
    rows = create_predictions([1, 1, 0, 1, 0, 1, 1, 0], [0.9, 0.8, 0.1, 0.1, 0.9, 0.5, 0.5, 0.5])
    assert metrics.compute_stratified_auc(rows, np.array([7, 7, 7, 2, 2, 3, 3, 4])) == pytest.approx(
        (2 * 1 + 1 * 0) / 3
    )


def test_undefined_metrics_are_none():
    rows = create_predictions([0, 0], [0.1, 0.2])
    sums = metrics.MetricSums.from_predictions(rows)
    sauc = metrics.compute_stratified_auc(rows, np.array([0, 1]))
    assert [metrics.compute_auc(rows), sums.compute_normalized_entropy(), sums.compute_calibration(), sauc] == [
        None
    ] * 4
    assert sums.compute_logloss() == pytest.approx(-np.log([0.9, 0.8]).mean())


ROW = st.tuples(st.integers(0, 1), st.sampled_from([1e-9, 2e-9, 0.003, 0.5, 0.99]), st.sampled_from([0.5, 1.0, 30.0]))


@given(st.lists(ROW, max_size=30))
def test_weights_and_ties_agree_with_scikit_learn(rows):
    labels, probabilities, weights = zip((0, 0.5, 1.0), (1, 0.5, 1.0), *rows, strict=True)
    predictions = create_predictions(labels, probabilities, weights)
    assert metrics.compute_auc(predictions) == pytest.approx(
        roc_auc_score(labels, probabilities, sample_weight=weights)
    )
    assert metrics.compute_logloss(predictions) == pytest.approx(log_loss(labels, probabilities, sample_weight=weights))


@given(st.lists(ROW, max_size=30), st.sampled_from([1.0, 0.3]))
def test_rows_of_equal_weight_agree_with_scikit_learn(rows, weight):
    labels, probabilities, _ = zip((0, 0.5, 1.0), (1, 0.5, 1.0), *rows, strict=True)
    predictions = create_predictions(labels, probabilities, [weight] * len(labels))
    assert metrics.compute_auc(predictions) == pytest.approx(roc_auc_score(labels, probabilities))
    one_section = metrics.count_pairs(predictions, np.zeros(len(labels), int))
    np.testing.assert_allclose(metrics.count_pairs(predictions), one_section)
