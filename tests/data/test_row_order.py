import json

import numpy as np
import polars as pl
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.data import Memo
from dlfm_jax.data.row_order import LabelRunCounter
from dlfm_jax.training import Checkpointed

from preparation import draw_labels, make_log, prepare_log
from small import LOG as SMALL_LOG

LOG = make_log()
RARE_CLICK_LOG = make_log(base_logit=-6)
ROW_INDEX = pl.int_range(pl.len())
POSITIONS = np.arange(len(LOG))


def append_late_clicks(log, fraction):
    is_late = (pl.col("label") == 1) & (pl.col("label").cum_sum() % round(1 / fraction) == 0)
    return log.sort(is_late, maintain_order=True)


def replace_logits(logits):
    return LOG.with_columns(label=draw_labels(logits))


DEPENDENT_LOGS = {
    "late clicks": append_late_clicks(LOG, 0.2),
    "few late clicks": append_late_clicks(LOG, 0.01),
    "late clicks at a low click rate": append_late_clicks(RARE_CLICK_LOG, 0.1),
    "late clicks at a high click rate": append_late_clicks(make_log(base_logit=0.5), 0.05),
    "late clicks and one more row": append_late_clicks(LOG, 0.05).vstack(LOG.filter(label=0)[:1]),
    "late clicks after each day": pl.concat(append_late_clicks(day, 0.1) for day in LOG.iter_slices(2000)),
    "late clicks before the last day": append_late_clicks(LOG[:18_000], 0.25).vstack(LOG[18_000:]),
    "appended non-clicks": LOG.vstack(LOG.filter(label=0)[:3000]),
    "sorted by label": LOG.sort("label"),
    "clicks first": RARE_CLICK_LOG.sort("label", descending=True),
    "clicks first in each day": LOG.sort(ROW_INDEX // 500, -pl.col("label")),
    "sorted by ad and label": LOG.sort("ad", "label"),
    "sorted by ad and label at a low click rate": RARE_CLICK_LOG.sort("ad", -pl.col("label")),
    "sorted by many ads and label": make_log(ad_count=1500).sort("ad", "label"),
}
INDEPENDENT_LOGS = {
    "random": LOG,
    "low click rate": RARE_CLICK_LOG,
    "rising": replace_logits(np.linspace(-5, 2, len(LOG))),
    "falling": replace_logits(np.linspace(0, -5, len(LOG))),
    "bursts": replace_logits(np.where(POSITIONS % 2500 >= 2200, 1.0, -4.0)),
    "final burst": replace_logits(np.where(POSITIONS >= 19_600, 1.0, -4.0)),
    "bots": replace_logits(np.where(POSITIONS % 2000 // 40 == 20, 30.0, -3.0)),
    "outage": replace_logits(np.where(POSITIONS // 4000 == 2, -30.0, -2.0)),
    "grouped by user": replace_logits(np.random.default_rng(1).normal(0, 1.5, 100).repeat(200)).with_columns(
        user=POSITIONS // 200
    ),
    "clicked ad first in each impression": LOG.with_columns(user=POSITIONS // 20, label=POSITIONS % 20 == 0),
    "sorted by ad": LOG.sort("ad", maintain_order=True),
    "ten rows": LOG[:10].sort("label"),
}


@pytest.mark.parametrize("name", DEPENDENT_LOGS)
def test_order_that_depends_on_label_is_shuffled_with_notice(name):
    prepared = prepare_log(DEPENDENT_LOGS[name], data__ad="ad")
    assert prepared.config.train.shuffle is True
    assert prepared.splits["train"].shuffle is not None
    [warning] = prepared.warnings
    assert "therefore shuffled" in warning


@pytest.mark.parametrize("name", INDEPENDENT_LOGS)
def test_order_that_does_not_depend_on_label_is_kept(name):
    prepared = prepare_log(INDEPENDENT_LOGS[name], data__ad="ad")
    assert (prepared.config.train.shuffle, prepared.splits["train"].shuffle, prepared.warnings) == (False, None, [])


@given(st.lists(st.integers(1, 60), min_size=1, max_size=150), st.integers(1, 200))
def test_run_counts_do_not_depend_on_chunk_size(run_lengths, chunk_size):
    labels = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)
    chunked = LabelRunCounter()
    for start in range(0, len(labels), max(chunk_size, len(labels) // 100)):
        chunked.add_labels(labels[start : start + max(chunk_size, len(labels) // 100)])
    unchunked = LabelRunCounter()
    unchunked.add_labels(labels)
    np.testing.assert_equal(vars(chunked), vars(unchunked))


def test_files_with_clicks_first_are_shuffled_with_cold_or_warm_cache(tmp_path):
    for day, rows in enumerate(LOG.iter_slices(5000)):
        rows.sort("label", descending=True).write_csv(tmp_path / f"day{day}.csv")
    for _ in range(2):
        assert prepare_log(None, data__train=str(tmp_path / "*.csv")).config.train.shuffle is True


@pytest.mark.parametrize("selection", [{"data__split": [0.8, 0.1, 0.1]}, {"data__window": [0, 0.5]}], ids=str)
def test_late_clicks_outside_training_rows_select_same_rows_as_explicit_shuffle(selection):
    log = DEPENDENT_LOGS["late clicks"]
    prepared = prepare_log(log, **selection)
    expected = prepare_log(log, train__shuffle=True, **selection)
    assert "before applying data." in prepared.warnings[0]
    assert expected.warnings == []
    for name, dataset in expected.datasets.items():
        assert prepared.datasets[name].read_rows(slice(0, 2000)).table == dataset.read_rows(slice(0, 2000)).table


def test_explicit_false_keeps_order_with_warning():
    prepared = prepare_log(LOG.sort("label"), train__shuffle=False)
    assert prepared.splits["train"].shuffle is None
    [warning] = prepared.warnings
    assert "sorted by label" in warning


def test_cycle_duration_is_refused_instead_of_shuffled():
    log = append_late_clicks(LOG.with_columns(time=1_700_000_000 + 10 * ROW_INDEX), 0.2)
    with pytest.raises(DlfmError, match=r"search.cycle=1d needs time order. Sort the log by 'time'"):
        prepare_log(log, data__time="time", search__cycle="1d")
    assert prepare_log(log, data__time="time", data__forget_after="1d").config.train.shuffle is True


@pytest.mark.parametrize(("log", "is_shared"), [(LOG, True), (LOG.sort("label"), False)], ids=["ordinary", "sorted"])
def test_seeds_share_encoded_rows_unless_shuffled(log, is_shared):
    memo = Memo()
    first, second = (prepare_log(log, memo, train__seed=seed).datasets["train"] for seed in (1, 2))
    assert (first.read_tables is second.read_tables) == is_shared


def test_outcome_is_logged_and_saved_and_warm_start_decides_again(tmp_path, caplog):
    settings = {"train.shuffle": "auto", "optimizer.learning_rate": 0.1, "train.epochs": 1}
    run = dlfm.train(settings, SMALL_LOG.sort("label"), out=tmp_path)
    assert caplog.messages == json.loads((tmp_path / "summary.json").read_text())["warnings"] != []
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]["shuffle"] is True
    assert dlfm.evaluate(run.model, SMALL_LOG)["normalized_entropy"] < 0.95
    assert dlfm.train({}, SMALL_LOG, init_from=tmp_path).model.config.train.shuffle is False


def test_resumed_run_keeps_automatic_shuffle(tmp_path):
    def raise_interrupt(event):
        if isinstance(event, Checkpointed):
            raise KeyboardInterrupt

    settings = {"train.checkpoint_rows": 1500}
    log = append_late_clicks(SMALL_LOG, 0.2)
    with pytest.raises(KeyboardInterrupt):
        dlfm.train(settings, log, out=tmp_path, callback=raise_interrupt)
    resumed_run = dlfm.train(None, log, out=tmp_path, resume=True)
    assert resumed_run.summary["resumed_from_row"] > 0
    assert "therefore shuffled" in resumed_run.summary["warnings"][0]
    np.testing.assert_array_equal(resumed_run.progressive, dlfm.train({"train.shuffle": True}, log).progressive)
