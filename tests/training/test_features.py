from pathlib import Path

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

import dlfm_jax as dlfm
from dlfm_jax.storage import builders
from dlfm_jax.storage.packing import pack

import toy
from small import LOG, MARKET, get_block_lengths, train_model

CONFIGS = Path(__file__).parents[2] / "configs"
RNG = np.random.default_rng(0)


def resample_labels(logit_shifts, **columns):
    """Return `LOG` with the additional `columns`, and new labels drawn after adding `logit_shifts` to its logits."""
    logits = np.log(LOG["true_pctr"] / (1 - LOG["true_pctr"])).to_numpy() + logit_shifts
    labels = np.random.default_rng(1).random(len(LOG)) < 1 / (1 + np.exp(-logits))
    return LOG.with_columns(label=labels, **{name: pl.Series(cells) for name, cells in columns.items()})


@pytest.mark.slow
def test_linear_only_field_has_weight_per_bucket_and_no_entries():
    frequency = RNG.poisson(2, len(LOG))
    settings = {"data__linear_only": "frequency", "data__edges": {"frequency": [0, 1, 3]}, "model__linear": False}
    model = train_model(resample_labels(-0.7 * frequency, frequency=frequency), data__ad="ad", **settings).model
    assert dlfm.inspect(model)["fields"][-1] == {
        "name": "frequency",
        "side": "linear",
        "size": 6,
        "treatment": "numeric, in 4 buckets",
    }
    assert "frequency" not in frozenset.union(*get_block_lengths(model))
    assert (np.diff(pack(model.state)["fields/3/weights"][2:, 0]) < 0).all()


@pytest.mark.slow
def test_multiplier_is_invariant_to_unit_and_robust_to_outlier():
    size = RNG.normal(size=len(LOG))
    log = resample_labels(1.5 * size, size=np.r_[size[:100], 50_000, size[101:]])
    small_unit_run = train_model(log.with_columns(size=pl.col("size") * 1e-4), data__multiplier="size")
    large_unit_run = train_model(log.with_columns(size=pl.col("size") * 1e4), data__multiplier="size")
    np.testing.assert_allclose(small_unit_run.progressive, large_unit_run.progressive, atol=1e-4)
    baseline = train_model(log.drop("size"))
    assert small_unit_run.summary["progressive"]["logloss"] < 0.9 * baseline.summary["progressive"]["logloss"]


@pytest.mark.slow
def test_weighted_field_uses_token_weights():
    token_weights = RNG.random(len(LOG)).round(2)
    log = resample_labels(
        6 * (token_weights - 0.5), likes=[f"a:{weight}|b:{1 - weight:.2f}" for weight in token_weights]
    )
    weighted_run = train_model(log, data__weighted="likes")
    unweighted_run = train_model(log.with_columns(likes=pl.lit("a|b")), data__multi="likes")
    unit_weight_run = train_model(log.with_columns(likes=pl.lit("a:1|b:1")), data__weighted="likes")
    np.testing.assert_array_equal(unit_weight_run.progressive, unweighted_run.progressive)
    assert weighted_run.summary["progressive"]["logloss"] < 0.92 * unweighted_run.summary["progressive"]["logloss"]


def test_aggregated_counts_train_to_true_rates():
    impressions = RNG.integers(1, 200, len(LOG))
    log = LOG.with_columns(impressions=impressions, label=RNG.binomial(impressions, LOG["true_pctr"]))
    model = train_model(log, data__impressions="impressions").model
    assert np.corrcoef(dlfm.predict(model, LOG), LOG["true_pctr"])[0, 1] > 0.95
    assert dlfm.evaluate(model, log)["calibration"] == pytest.approx(1, abs=0.03)
    assert dlfm.evaluate(model, LOG)["calibration"] == pytest.approx(1, abs=0.05)


def test_negative_rate_corrects_predictions_and_metrics():
    full_log = pl.from_arrow(dlfm.simulate(40_000, 0, dlfm.Marketplace(MARKET.user, MARKET.ad, MARKET.effects, 0.08)))
    full_log = full_log.select(LOG.columns)
    sampled_log = full_log.filter((pl.col("label") == 1) | (RNG.random(len(full_log)) < 0.1)).head(6000)
    run = dlfm.train({"data.negative_rate": 0.1, "train.epochs": 1}, sampled_log, valid=sampled_log, test=full_log)
    assert dlfm.predict(run.model, full_log).mean() == pytest.approx(0.08, abs=0.01)
    for split_name in ("progressive", "valid", "test"):
        assert run.summary[split_name]["calibration"] == pytest.approx(1, abs=0.12)
    assert run.summary["valid"] == dlfm.evaluate(run.model, sampled_log, negative_rate=0.1)
    assert run.summary["test"] == dlfm.evaluate(run.model, full_log)


def test_hashing_changes_nothing_without_collisions_and_limits_field_size():
    np.testing.assert_array_equal(train_model(data__hash_bits=22).progressive, train_model().progressive)
    assert [field.size for field in train_model(data__hash_bits={"USER": 3}).model.fields] == [9, 7, 31]


def test_entries_only_budget_does_not_limit_parameters():
    model = train_model(search__entries_only=True, search__budget=0.5).model
    assert builders.build_budget(model.config, model.state.layout.used).entries == model.entry_count == 6
    assert model.parameter_count > dlfm.inspect(model)["uniform_parameters"] / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "optimizer"), [("lr", "ftrl"), *zip(["lr", "fwfm", "fmfm", "fwfm"], toy.OPTIMIZER_SETTINGS, strict=True)]
)
def test_baseline_trains_with_hashing_and_round_trips_through_file(kind, optimizer, tmp_path):
    run = train_model(model__kind=kind, optimizer__name=optimizer, data__hash_bits=20, data__split=[0.8, 0, 0.2])
    assert run.summary["test"]["normalized_entropy"] < 0.95
    dlfm.save_model(run.model, tmp_path / "model")
    np.testing.assert_allclose(dlfm.predict(tmp_path / "model", LOG), dlfm.predict(run.model, LOG), atol=1e-6)


@pytest.mark.slow
def test_pca_sets_fmfm_lengths_without_using_later_labels():
    log = LOG.with_columns(site=pl.col("site") % 2)
    run = train_model(log, model__kind="fmfm", model__k=8)
    pca_lengths = run.model.config.model.lengths
    assert pca_lengths["site"] == 1 < pca_lengths["user"] < 8
    assert run.summary["entries"] == sum(pca_lengths.values())
    assert run.summary["uniform_entries"] == 24
    assert get_block_lengths(run.model) == {frozenset({name}): length for name, length in pca_lengths.items()}
    np.testing.assert_array_equal(dlfm.train(run.model.config, log).progressive[3000:], run.progressive[3000:])
    uniform_run = train_model(log, model__kind="fmfm", model__k=8, model__lengths={})
    np.testing.assert_array_equal(run.progressive[:3000], uniform_run.progressive[:3000])


@pytest.mark.slow
def test_ftrfl_config_beats_sgd_config_and_stores_no_zeros(tmp_path):
    ftrfl = dlfm.train(CONFIGS / "ftrfl.yaml", LOG, out=tmp_path / "ftrfl")
    sgd = dlfm.train(CONFIGS / "fm_sgd.yaml", LOG, out=tmp_path / "fm_sgd")
    assert ftrfl.summary["valid"]["normalized_entropy"] < sgd.summary["valid"]["normalized_entropy"] < 1
    assert ftrfl.summary["epochs"] == ftrfl.summary["best_epoch"] + 1
    description = dlfm.inspect(tmp_path / "ftrfl")
    assert description["nonzero"] < description["parameters"] == 20 * 79
    stored_weights = load_file(tmp_path / "ftrfl/model.safetensors")["fields/0/weights/nonzero"]
    assert len(stored_weights) == np.count_nonzero(pack(ftrfl.model.state)["fields/0/weights"])
