"""Checking that the `data.negative_rate` which a warm start inherits also holds for its new log."""

import numpy as np

from dlfm_jax.data import EncodedDataset
from dlfm_jax.data.dataset import split_row_range
from dlfm_jax.errors import DlfmError
from dlfm_jax.inference.predictor import Predictor
from dlfm_jax.storage import TrainedModel

_SAMPLE_ROWS = 1 << 16
_ROWS_PER_READ = 1 << 13
_MIN_ODDS_RATIO = 1.1
_MAX_ODDS_RATIO = 3.0
"""Drift seldom changes the odds of a click by this factor between two runs, whereas down-sampling usually does."""
_MIN_Z_SCORE = 4.0


def check_negative_rate(model: TrainedModel, dataset: EncodedDataset) -> None:
    """Compare the clicks in a log's first rows with those that an inherited `data.negative_rate` implies.

    A log that keeps a fraction r of its non-clicks has 1 / r times the odds of a click. A rate below 1 is accepted
    only if the log's odds are closer to that than to the odds of a complete log.

    Args:
        model: The warm-started model, before it has trained on `dataset`.
        dataset: The training rows.

    Raises:
        DlfmError: If the log appears to keep a different fraction of its non-clicks.
    """
    if model.config.train.epochs == 0:
        return
    negative_rate = model.config.data.negative_rate
    row_ranges = split_row_range(slice(0, min(len(dataset), _SAMPLE_ROWS)), _ROWS_PER_READ)
    chunks = list(map(dataset.read_rows, row_ranges))
    probabilities = np.concatenate([rates for _, rates in Predictor(model).predict_all(chunks, lambda rows: rows)])
    weights = np.concatenate([chunk.weights for chunk in chunks]).astype(np.float64)
    click_count = weights @ np.concatenate([chunk.labels for chunk in chunks])

    def compute_excess(odds_ratio: float) -> tuple[float, float]:
        """Return the clicks above those expected at `odds_ratio` times the model's odds, and their standard error."""
        rates = probabilities / (probabilities + (1 - probabilities) * negative_rate / odds_ratio)
        return click_count - weights @ rates, np.sqrt(weights**2 @ (rates * (1 - rates)))

    excess, standard_error = compute_excess(_MAX_ODDS_RATIO)
    has_more_clicks = excess > 0 and compute_excess(1.0)[0] > _MIN_Z_SCORE * standard_error
    min_odds_ratio = np.clip(negative_rate**0.5, 1 / _MAX_ODDS_RATIO, 1 / _MIN_ODDS_RATIO)
    has_fewer_clicks = negative_rate < 1 and compute_excess(min_odds_ratio)[0] < 0
    if has_more_clicks or has_fewer_clicks:
        expected_count = click_count - compute_excess(1.0)[0]
        raise DlfmError(
            f"The model in train.init_from was trained with data.negative_rate={negative_rate:g}, under which it "
            f"expects a click rate of {expected_count / weights.sum():.2%} in this log's first rows. They have "
            f"{click_count / weights.sum():.2%}. Set data.negative_rate to the fraction of non-clicks that this log "
            "kept, which is 1 if it was not down-sampled."
        )
