from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from dlfm_jax import DlfmError
from dlfm_jax.core import metrics
from dlfm_jax.data import Spool, spool
from dlfm_jax.data.prediction_log import build_prediction_table, summarize_predictions

from logs import encode_columns, fit_categories


def build_table(columns, probabilities, **roles):
    """Return the prediction table of `columns`, whose label is named clicks."""
    field = fit_categories(["a|b|c"], "|")
    rows = encode_columns([field], columns | {"x": columns["clicks"]}, label="clicks", **roles)
    return build_prediction_table(rows, np.array(probabilities))


def compute_metrics(columns, probabilities, **roles):
    """Return the summary of `build_table`, without the row count."""
    summary = summarize_predictions(Spool.from_tables([build_table(columns, probabilities, **roles)]))
    del summary["rows"]
    return summary


def test_stored_column_names_are_fixed():
    columns = {"clicks": [0, 1], "page": ["a", "b"]}
    assert build_table(columns, [0.1, 0.4]).column_names == ["labels", "probabilities", "weights"]
    with_sections = build_table(columns, [0.1, 0.4], section="page")
    assert with_sections.column_names == ["labels", "probabilities", "weights", "sections"]


def test_aggregated_row_has_same_metrics_as_its_impressions():
    aggregated = compute_metrics({"clicks": [3, 2, 0], "shown": [100, 4, 0]}, [0.1, 0.4, 0.9], impressions="shown")
    expected = compute_metrics({"clicks": [1] * 3 + [0] * 97 + [1, 1, 0, 0]}, [0.1] * 100 + [0.4] * 4)
    assert aggregated == pytest.approx(expected)


def test_metrics_correct_for_negative_downsampling():
    roles = {"impressions": "shown", "weight": "w"}
    sampled = compute_metrics({"clicks": [3, 1], "shown": [5, 2], "w": [1, 2]}, [0.1, 0.4], negative_rate=0.1, **roles)
    expected = compute_metrics({"clicks": [3, 1], "shown": [23, 11], "w": [1, 2]}, [0.1, 0.4], **roles)
    assert sampled == pytest.approx(expected)


@pytest.mark.parametrize(
    ("clicks", "impressions", "message"),
    [
        (5, 4, "'clicks': '5' is more than that row's 'shown'"),
        (-1, 4, "'clicks': '-1' is not a count"),
        (0, None, "'shown': an empty cell"),
    ],
)
def test_invalid_count_error_names_cell(clicks, impressions, message):
    with pytest.raises(DlfmError, match=f"row 2, column {message}"):
        compute_metrics({"clicks": [0, clicks], "shown": [9, impressions]}, [0.5, 0.5], impressions="shown")


@pytest.mark.parametrize("section_count", [1, 3, 900])
@pytest.mark.parametrize("distinct_count", [1, 4, 10**9])
def test_metrics_are_exact_when_log_exceeds_memory(section_count, distinct_count):
    rng = np.random.default_rng(0)
    probabilities = (1 + rng.integers(0, distinct_count, 3000)) / distinct_count / 200
    sections = rng.integers(0, section_count, 3000)
    labels = (rng.random(3000) < 100 * probabilities).astype(float)
    weights = rng.random(3000)
    table = pa.table({"labels": labels, "probabilities": probabilities, "weights": weights, "sections": sections})
    with patch.object(spool, "MAX_SORT_BYTES", 4000):
        summary = summarize_predictions(Spool.from_tables([table]))
    expected_sauc = metrics.compute_stratified_auc(metrics.Predictions(labels, probabilities, weights), sections)
    assert summary["auc"] == pytest.approx(roc_auc_score(labels, probabilities, sample_weight=weights), abs=1e-12)
    assert summary["sauc"] == pytest.approx(expected_sauc, abs=1e-12)
