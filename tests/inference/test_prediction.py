import numpy as np
import polars as pl
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.layout import Role

LOG = pl.from_arrow(dlfm.simulate(9000)).select("label", "section", "age", "ad", "bid")
LOG = LOG.with_columns(tags=pl.Series(["a", "a|b|c", "", "b|c"] * 2250))


@pytest.fixture(scope="module")
def model():
    return dlfm.train({"data.ad": ["ad", "bid"], "data.multi": "tags"}, LOG).model


def test_every_input_format_gives_same_probabilities(model, tmp_path):
    LOG.write_csv(tmp_path / "log.csv")
    LOG.with_columns(pl.col("tags").str.split("|")).write_parquet(tmp_path / "log.parquet")
    rearranged = LOG.select(*reversed(LOG.columns), extra=1).drop("label")
    for data in (tmp_path / "log.csv", tmp_path / "log.parquet", LOG.to_pandas().astype({"ad": float}), rearranged):
        np.testing.assert_array_equal(dlfm.predict(model, data), dlfm.predict(model, LOG))


def test_prediction_does_not_depend_on_other_rows(model):
    row_indices = [0, 1, 2, 8191, 8192, 8999]
    single_row_predictions = [dlfm.predict(model, LOG[index])[0] for index in row_indices]
    np.testing.assert_allclose(single_row_predictions, dlfm.predict(model, LOG)[row_indices], rtol=1e-6)


def test_unseen_values_share_fallback_prediction(model):
    rows = pl.concat([LOG.head(1)] * 10).with_columns(age=pl.int_range(10))
    predictions = dlfm.predict(model, rows)
    assert predictions[8] == predictions[9]
    assert predictions[8] not in predictions[:8]


def test_empty_data_gives_no_predictions_and_no_metrics(model):
    assert dlfm.predict(model, LOG.head(0)).shape == (0,)
    with pytest.raises(DlfmError, match="no rows"):
        dlfm.evaluate(model, LOG.head(0))


def test_missing_field_is_named_in_error(model):
    with pytest.raises(DlfmError, match="no column 'age'"):
        dlfm.predict(model, LOG.drop("age"))


def test_evaluate_computes_metrics_of_predictions(model):
    probabilities = dlfm.predict(model, LOG)
    labels = LOG["label"].to_numpy()
    losses = -(labels * np.log(probabilities) + (1 - labels) * np.log(1 - probabilities))
    metrics = dlfm.evaluate(model, LOG, by="age")
    assert metrics["logloss"] == pytest.approx(losses.mean())
    assert 0.5 < metrics["sauc"] != metrics["auc"]


def test_inference_model_has_no_greenhouse_and_same_predictions(model):
    live_model = dlfm.TrainedModel.from_inference_model(model.to_inference_model())
    assert set(live_model.state.layout.role.tolist()) <= {Role.FREE, Role.LIVE}
    assert Role.GREENHOUSE in model.state.layout.role.tolist()
    np.testing.assert_allclose(dlfm.predict(live_model, LOG), dlfm.predict(model, LOG), atol=1e-6)


def test_kernel_and_xla_give_same_predictions(model):
    device_model = model.with_state(dlfm.core.to_devices(model.state))
    assert model.is_on_host
    assert not device_model.is_on_host
    np.testing.assert_allclose(dlfm.predict(device_model, LOG), dlfm.predict(model, LOG), atol=1e-6)
