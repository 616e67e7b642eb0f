import polars as pl
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError

from small import MARKET

FULL_LOG = pl.from_arrow(dlfm.simulate(24_000, 0, MARKET)).drop("bid", "timestamp")
SETTINGS = {"model.kind": "lr", "optimizer.learning_rate": 0.1, "train.epochs": 1}


def sample_log(day, negative_rate):
    rows = FULL_LOG.slice(12_000 * day, 12_000)
    return rows.filter((pl.col("label") == 1) | (pl.int_range(pl.len()) % round(1 / negative_rate) == 0))


@pytest.mark.parametrize(("source_rate", "new_rate"), [(0.2, 1), (0.5, 1), (1, 0.2)])
def test_warm_start_inherits_negative_rate_only_if_new_log_agrees(source_rate, new_rate):
    source = dlfm.train(SETTINGS | {"data.negative_rate": source_rate}, sample_log(0, source_rate)).model
    assert dlfm.train({}, sample_log(1, source_rate), init_from=source).model.config.data.negative_rate == source_rate
    with pytest.raises(DlfmError, match=r"Set data\.negative_rate to the fraction"):
        dlfm.train({}, sample_log(1, new_rate), init_from=source)
    model = dlfm.train({"data.negative_rate": new_rate}, sample_log(1, new_rate), init_from=source).model
    assert dlfm.evaluate(model, FULL_LOG)["calibration"] == pytest.approx(1, abs=0.08)
