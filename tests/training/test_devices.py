import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.training import Checkpointed, memory
from dlfm_jax.training.devices import MeshAssignment
from dlfm_jax.training.jobs import prepare_training_data

from small import LOG, TIMED_LOG, get_block_lengths, train_model

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
POPULATION_SETTINGS = {"search__strategy": "population", "search__past_winners": 2, "search__cycle": 1504}


def assert_runs_match(run, expected, log=LOG):
    assert get_block_lengths(run.model) == get_block_lengths(expected.model)
    np.testing.assert_allclose(run.progressive, expected.progressive, atol=1e-4)
    np.testing.assert_allclose(dlfm.predict(run.model, log), dlfm.predict(expected.model, log), atol=1e-4)


def get_shard_fraction(model):
    """Return the fraction of the private table of `model` that one device holds."""
    weights = jnp.asarray(model.state.tables["private"].weights)
    return weights.addressable_shards[0].data.size / weights.size


@pytest.mark.slow
def test_three_devices_match_one_and_resume_on_two_or_one(tmp_path):
    def copy_first_checkpoint(event):
        if isinstance(event, Checkpointed) and not (tmp_path / "1").exists():
            for name in "12":
                shutil.copytree(tmp_path / "run", tmp_path / name)

    settings = {"search.budget": 0.5, "train.checkpoint_rows": 2000}
    expected = train_model(search__budget=0.5)
    run = dlfm.train(settings | {"devices.count": 3}, LOG, out=tmp_path / "run", callback=copy_first_checkpoint)
    assert_runs_match(run, expected)
    assert get_shard_fraction(run.model) == 1 / 3
    np.testing.assert_allclose(dlfm.predict(tmp_path / "run", LOG), dlfm.predict(expected.model, LOG), atol=1e-4)
    assert "devices" not in (tmp_path / "run/config.yaml").read_text()
    for device_count, overrides in ((1, {}), (2, {"devices.count": 2})):
        resumed = dlfm.train(overrides, LOG, out=tmp_path / str(device_count), resume=True)
        assert resumed.summary["resumed_from_row"] == 2080
        assert get_shard_fraction(resumed.model) == 1 / device_count
        assert_runs_match(resumed, expected)


@pytest.mark.slow
def test_increment_with_eviction_and_validation_stays_sharded():
    first_model = train_model(TIMED_LOG[:3000], data__time="timestamp", data__forget_after="1d").model
    settings = {"init_from": first_model, "data__split": [0.8, 0.2], "train__epochs": 2}
    run = train_model(TIMED_LOG[3000:], devices__count=2, **settings)
    expected = train_model(TIMED_LOG[3000:], **settings)
    assert_runs_match(run, expected, TIMED_LOG)
    assert get_shard_fraction(run.model) == 1 / 2
    assert run.summary["valid"]["logloss"] == pytest.approx(expected.summary["valid"]["logloss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("spread", "shard_fraction"), [(None, 1), ("tables", 1 / 4)])
def test_population_on_all_devices_matches_one_device(spread, shard_fraction):
    run = train_model(devices__count="all", devices__spread=spread, **POPULATION_SETTINGS)
    expected = train_model(**POPULATION_SETTINGS)
    assert [cycle["winner"] for cycle in run.history] == [cycle["winner"] for cycle in expected.history]
    assert_runs_match(run, expected)
    assert get_shard_fraction(run.model) == shard_fraction


def test_tables_too_large_for_one_accelerator_fit_on_four():
    model = train_model().model
    dataset = prepare_training_data(model.config, {"train": dlfm.data.open_log(LOG)}).datasets["train"]
    layout = model.state.layout.replace(structure=dlfm.models.ffm.structure((10**6,) * 3, 4))
    limits = memory.MemoryLimits(host_bytes=1 << 40, device_bytes=1 << 29)
    with pytest.raises(DlfmError, match="Training this model needs"):
        memory.plan_memory(model.config, layout, dataset, limits)
    assignment = MeshAssignment(table_mesh=jax.sharding.Mesh(np.array(jax.devices()[:4]), ("devices",)))
    assert memory.plan_memory(model.config, layout, dataset, limits, assignment=assignment).estimated_bytes < 1 << 29


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"count": 99}, "devices.count=99, but JAX finds"),
        ({"count": 0}, "neither a number of devices nor 'all'"),
        ({"count": 2, "spread": "members"}, "needs search.strategy=population"),
        ({"process": 1}, "need devices.coordinator"),
        ({"coordinator": "localhost"}, "neither host:port"),
        ({"coordinator": "127.0.0.1:8476", "processes": 2, "process": 2}, "devices.process from 0 to one less"),
    ],
)
def test_invalid_device_settings_are_rejected(settings, message):
    with pytest.raises(DlfmError, match=message):
        dlfm.train({"devices": settings}, LOG)
