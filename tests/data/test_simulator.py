"""The simulated marketplace."""

import numpy as np
import polars as pl
import pytest

from dlfm_jax import DlfmError
from dlfm_jax.data import Attribute, Effect, Marketplace, simulate


def simulate_frame(row_count=60_000, seed=0, **settings):
    return pl.from_arrow(simulate(row_count, seed, Marketplace(**settings)))


@pytest.mark.parametrize("rate", [0.002, 0.15, 0.6])
def test_clicks_follow_true_probabilities(rate):
    log = simulate_frame(click_rate=rate)
    assert log["true_pctr"].mean() == pytest.approx(rate, rel=0.1)
    for half in log.sort("true_pctr").iter_slices(30_000):
        expected = half["true_pctr"].sum()
        assert abs(half["label"].sum() - expected) < 4 * expected**0.5


def test_seed_determines_log():
    assert simulate_frame(500).equals(simulate_frame(500))
    assert not simulate_frame(500).equals(simulate_frame(500, seed=1))


def test_ad_determines_bid_and_campaign_and_campaign_determines_advertiser():
    log = simulate_frame()
    assert log.n_unique(["ad", "bid", "campaign"]) == log.n_unique("ad")
    assert log.n_unique(["campaign", "advertiser"]) == log.n_unique("campaign")
    assert log["timestamp"].is_sorted()
    assert (log["ad"] == 0).sum() > 50 * (log["ad"] == 100).sum()


def simulate_one_effect(drift):
    user = (Attribute("u", 10, 0), Attribute("uninformative", 5))
    log = simulate_frame(user=user, ad=(Attribute("a", 10, 0),), effects=(Effect(("u", "a"), 3, 1.0),), drift=drift)
    return log.with_columns(logit=(pl.col("true_pctr") / (1 - pl.col("true_pctr"))).log())


def compute_logit_matrix(log):
    return log.group_by("u", "a").agg(pl.col("logit").mean()).sort("u", "a")["logit"].to_numpy().reshape(10, 10)


def test_effect_has_its_rank_and_uninformative_field_has_no_effect():
    log = simulate_one_effect(0)
    assert log.n_unique(["u", "a", "logit"]) == 100
    assert np.linalg.matrix_rank(compute_logit_matrix(log) - compute_logit_matrix(log).mean(axis=0), tol=1e-4) == 3


def test_drift_decorrelates_effects():
    log = simulate_one_effect(1)
    assert (
        abs(
            np.corrcoef(compute_logit_matrix(log.head(3000)).ravel(), compute_logit_matrix(log.tail(3000)).ravel())[
                0, 1
            ]
        )
        < 0.4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"click_rate": 1.5}, "click rate"), ({"days": 0}, "days"), ({"effects": (Effect(("x",), 1, 1),)}, "'x'")],
)
def test_invalid_marketplace_is_rejected(settings, message):
    with pytest.raises(DlfmError, match=message):
        Marketplace(**settings)


def test_ads_are_replaced_within_their_campaigns():
    log = simulate(60_000, 0, Marketplace(days=30, ad_lifetime=5))
    ad, campaign, time = (log[name].to_numpy() for name in ("ad", "campaign", "timestamp"))
    lifetimes = [np.ptp(time[ad == value]) / 86_400 for value in np.unique(ad)]
    assert 4.9 < max(lifetimes) <= 5
    assert len(set(zip(ad % 600, campaign, strict=True))) == 600
