import numpy as np
import polars as pl
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError

from small import LOG, TIMED_LOG, train_model

DAY = 86_400
TIMESTAMPS = TIMED_LOG["timestamp"]


def train_timed_model(data=TIMED_LOG, init_from=None, **settings):
    return train_model(data, init_from, data__time="timestamp", **settings)


def get_bias_accumulator(run):
    return float(run.model.state.bias_optimizer_state.squares)


def test_timed_cycles_end_at_multiples_of_duration():
    cycle_ends = [cycle["rows"] for cycle in train_timed_model(search__cycle="2d").history]
    assert cycle_ends == [*(np.flatnonzero(np.diff(TIMESTAMPS // (2 * DAY))) + 1), 6000]


def test_cycle_shorter_than_batch_merges_into_next():
    log = TIMED_LOG.with_columns(timestamp=pl.int_range(pl.len()) // 5 * DAY)
    assert [cycle["rows"] for cycle in train_timed_model(log.head(50), search__cycle="1d").history] == [20, 40, 50]


def test_few_late_rows_are_accepted_and_unsorted_log_is_rejected():
    is_late = pl.int_range(pl.len()) % 100 == 50
    log = TIMED_LOG.with_columns(timestamp=pl.when(is_late).then(0).otherwise("timestamp"))
    expected_cycle_count = len(train_timed_model(search__cycle="2d").history)
    assert len(train_timed_model(log, search__cycle="2d").history) == expected_cycle_count
    with pytest.raises(DlfmError, match="needs rows in time order"):
        train_timed_model(TIMED_LOG.reverse(), search__cycle="2d")


def test_accumulators_decay_by_rows_or_by_time():
    retained_fraction = (1 - 0.5**4) / (4 * np.log(2))  # For constant gradients over four half-lives.
    expected = retained_fraction * get_bias_accumulator(train_model())
    assert get_bias_accumulator(train_model(optimizer__half_life=1500)) == pytest.approx(expected, rel=0.25)
    assert get_bias_accumulator(train_timed_model(optimizer__half_life="3.5d")) == pytest.approx(expected, rel=0.25)


@pytest.mark.slow
def test_accumulators_decay_between_increments():
    first_run = train_timed_model(TIMED_LOG.with_columns(timestamp=0), optimizer__half_life="1d")
    immediate_run = train_timed_model(TIMED_LOG.head(16).with_columns(timestamp=0), first_run.model)
    delayed_run = train_timed_model(TIMED_LOG.head(16).with_columns(timestamp=3 * DAY), first_run.model)
    assert get_bias_accumulator(delayed_run) == pytest.approx(get_bias_accumulator(immediate_run) / 8)


@pytest.mark.slow
def test_evicted_values_use_fallback_and_others_are_unchanged():
    is_expired = (pl.col("timestamp") < TIMESTAMPS[0] + 3 * DAY) & (pl.col("ad") < 5)
    log = TIMED_LOG.with_columns(ad=pl.when(is_expired).then(pl.col("ad") + 100).otherwise("ad"))
    is_outlier = pl.int_range(pl.len()) == (log["ad"] == 9).arg_max()
    log = log.with_columns(timestamp=pl.when(is_outlier).then(4e9).otherwise("timestamp"))
    settings = {"search__strategy": "none", "data__split": [0.9, 0, 0.1]}
    baseline = train_timed_model(log, data__forget_after="13d", **settings)
    run = train_timed_model(log, data__forget_after="7d", **settings)
    assert baseline.summary["forgotten"]["ad"] == 0
    assert run.summary["forgotten"] == {"user": 0, "site": 0, "ad": 5}
    assert run.summary["parameters"] == baseline.summary["parameters"] - 5 * 9
    np.testing.assert_array_equal(run.progressive, baseline.progressive)
    assert run.summary["test"]["logloss"] == pytest.approx(baseline.summary["test"]["logloss"], abs=1e-6)
    evicted_predictions = dlfm.predict(run.model, LOG.with_columns(ad=100))
    unseen_predictions = dlfm.predict(run.model, LOG.with_columns(ad=999))
    np.testing.assert_array_equal(evicted_predictions, unseen_predictions)


@pytest.mark.slow
def test_daily_increments_reach_steady_size_within_max_parameters():
    model = None
    ad_field_sizes = []
    for day in range(6):
        log = TIMED_LOG.head(2000).with_columns(ad=pl.col("ad") + 30 * day, timestamp=day * DAY)
        run = train_timed_model(log, model, data__forget_after="2d", search__max_parameters=700)
        model = run.model
        ad_field_sizes.append(model.fields[2].size)
        assert dlfm.inspect(model)["parameters"] <= 700
    assert ad_field_sizes == [31, 61, 91, 91, 91, 91]


def test_max_parameters_applies_without_search():
    summary = train_model(search__strategy="none", search__max_parameters=400).summary
    assert 400 - 72 < summary["parameters"] <= 400
