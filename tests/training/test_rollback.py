from unittest.mock import patch

import numpy as np
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError, core
from dlfm_jax.training import Diverged, rollback
from dlfm_jax.training.executor import train_members

from small import LOG, train_model, transform_member


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train__epochs": 2, "search__strategy": "none"},
        {"search__strategy": "population", "search__cycle": 400},
        {"optimizer__name": "sgd", "model__kind": "lr"},
    ],
    ids=["greedy", "none", "population", "sgd"],
)
def test_excessive_learning_rate_is_lowered_until_model_converges(settings):
    run = train_model(optimizer__learning_rate=1000, **settings)
    assert "went back to row 1, with optimizer.learning_rate=500." in run.summary["warnings"][0]
    assert core.compute_max_abs_weight(run.model.state) <= 20
    assert dlfm.evaluate(run.model, LOG)["normalized_entropy"] < 1
    first_epoch_rows = [cycle["rows"] for cycle in run.history if cycle["epoch"] == 1]
    assert first_epoch_rows == sorted({cycle["rows"] for cycle in run.history})


def test_rollback_to_first_row_equals_run_with_lowered_learning_rate():
    recovered = train_model(optimizer__learning_rate=1000, optimizer__max_weight=5)
    expected = train_model(optimizer__learning_rate=recovered.summary["tuned"]["learning_rate"])
    assert all("went back to row 1," in warning for warning in recovered.summary["warnings"])
    np.testing.assert_array_equal(recovered.progressive, expected.progressive)


def train_with_scaled_weights(factor, *start_rows):
    """Train a model whose weights are multiplied by `factor` the first time that it reaches each of `start_rows`."""
    pending_rows = set(start_rows)

    def scale_weights(model):
        table = model.state.tables["private"]
        return model.with_state(model.state.replace(tables={"private": table.replace(weights=table.weights * factor)}))

    def train_perturbed_members(workload):
        if workload.row_range.start in pending_rows:
            pending_rows.remove(workload.row_range.start)
            workload = transform_member(workload, scale_weights)
        return train_members(workload)

    with patch.object(rollback, "_TOKENS_PER_TABLE_ROW", 16):
        return train_model(executor=train_perturbed_members)


@pytest.mark.parametrize("factor", [1e3, np.nan])
def test_isolated_divergence_retrains_from_snapshot_and_restores_learning_rate(factor):
    baseline = train_model()
    run = train_with_scaled_weights(factor, 3200)
    [warning] = run.summary["warnings"]
    assert "went back to row 2,881" in warning
    halved = {"learning_rate": baseline.model.optimizer_config.learning_rate / 2}
    assert [cycle["tuned"] for cycle in run.history[17:]] == [{}, *[halved] * 4, *[{}] * 16]
    np.testing.assert_array_equal(run.progressive[:2880], baseline.progressive[:2880])
    assert run.summary["progressive"]["logloss"] == pytest.approx(baseline.summary["progressive"]["logloss"], rel=0.01)


def test_learning_rate_is_not_restored_after_second_divergence():
    model = train_with_scaled_weights(1e3, 1600, 3200).model
    assert model.optimizer_config.learning_rate == model.config.optimizer.learning_rate / 2


def test_divergence_at_every_retry_raises_and_saves_nothing(tmp_path):
    events = []
    with pytest.raises(DlfmError, match=r"again at each of 10 smaller step sizes.*max_weight=20.*init_spread"):
        dlfm.train({"model.init_spread": 50}, LOG, out=tmp_path, callback=events.append)
    assert sum(isinstance(event, Diverged) for event in events) == rollback.MAX_RETRIES
    assert not list(tmp_path.iterdir())
