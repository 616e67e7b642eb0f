from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.config import collect_explicit_keys, inherit_config
from dlfm_jax.data import open_logs
from dlfm_jax.storage.packing import pack
from dlfm_jax.training.devices import MeshAssignment
from dlfm_jax.training.initialization import create_warm_start_model
from dlfm_jax.training.jobs import prepare_training_data

import toy
from small import LOG, get_block_lengths, train_model

NEW_ADS_LOG = LOG.with_columns(ad=pl.col("ad") + 10)


@pytest.fixture(scope="module")
def source():
    return train_model(data__ad="ad", search__budget=0.75, train__seed=5).model


class WarmStart(NamedTuple):
    model: dlfm.TrainedModel
    inherited: dict


def prepare_increment(source, data, **settings):
    """Return the prepared `data` and the explicit keys of a run that starts from the model `source`."""
    user_config = dlfm.load_config({key.replace("__", "."): value for key, value in settings.items()})
    config, inherited_keys = inherit_config(user_config, source.config, source.explicit_keys)
    logs = open_logs(config, user_config.data, {"train": data}, source.config.data)
    prepared = prepare_training_data(config, logs, source, inherited_keys)
    return prepared, collect_explicit_keys(user_config, source.explicit_keys, inherited_keys)


def create_warm_start(source, data=LOG, **settings):
    """Return the initial model of a run on `data`, and the record of what it inherited from `source`."""
    prepared, explicit_keys = prepare_increment(source, data, **settings)
    return WarmStart(*create_warm_start_model(prepared, source, MeshAssignment(), explicit_keys))


def sort_ad_accumulators(model):
    return np.sort(pack(model.state)["fields/2/optimizer/0"][:31])


def test_warm_start_preserves_predictions_and_optimizer_state(source):
    model, inherited = create_warm_start(source, NEW_ADS_LOG.reverse().select(reversed(NEW_ADS_LOG.columns)))
    np.testing.assert_allclose(dlfm.predict(model, NEW_ADS_LOG), dlfm.predict(source, NEW_ADS_LOG), atol=1e-6)
    np.testing.assert_array_equal(sort_ad_accumulators(model), sort_ad_accumulators(source))
    assert inherited == {
        "fields": {"kept": ["site", "user", "ad"], "added": [], "dropped": []},
        "values": {"kept": 76, "added": 10, "dropped": 0},
        "entries": {"kept": source.entry_count, "added": 0, "dropped": 0},
        "optimizer_state": True,
    }


def test_run_inherits_unset_keys_and_initial_predictions_from_saved_model(source, tmp_path):
    dlfm.save_model(source, tmp_path / "model.safetensors")
    run = train_model(NEW_ADS_LOG, train__init_from=tmp_path)
    assert run.model.config == dlfm.load_config(source.config, [f"train.init_from={tmp_path}"])
    np.testing.assert_allclose(run.progressive[:16], dlfm.predict(source, NEW_ADS_LOG.head(16)), atol=1e-6)
    assert all(cycle["entries"] <= 9 for cycle in run.history)
    assert dlfm.evaluate(run.model, NEW_ADS_LOG)["logloss"] < dlfm.evaluate(source, NEW_ADS_LOG)["logloss"] - 0.02


@pytest.mark.slow
def test_two_increments_equal_one_pass():
    settings = {"search__strategy": "none", "optimizer__size_exponent": 0, "model__bias": False}
    single_run = train_model(**settings)
    first_run = train_model(LOG.head(3200), **settings)
    second_run = train_model(LOG.slice(3200), first_run.model)
    np.testing.assert_allclose(second_run.progressive, single_run.progressive[3200:], atol=1e-5)


def test_weight_unit_is_inherited():
    first_model = train_model(LOG.with_columns(w=4), data__ad="ad", data__weight="w").model
    prepared, _ = prepare_increment(first_model, LOG.with_columns(w=2))
    [chunk] = prepared.datasets["train"]
    assert set(chunk.weights.tolist()) == {0.5}


def test_slowly_growing_vocabulary_does_not_recompile(source):
    model = train_model(LOG.with_columns(user=pl.col("user") + 1), source).model
    with toy.record_compilations() as compilations:
        model = train_model(LOG.with_columns(user=pl.col("user") + 3), model).model
    assert not compilations
    assert dlfm.inspect(model)["uniform_parameters"] == 1 + 82 + 4 * (44 + 7 + 51 + 3 * 31)


def test_zero_epochs_return_initial_model_and_are_not_inherited(source):
    run = train_model(LOG, source, train__epochs=0)
    np.testing.assert_allclose(dlfm.predict(run.model, LOG), dlfm.predict(source, LOG), atol=1e-6)
    np.testing.assert_array_equal(run.progressive, dlfm.predict(run.model, LOG))
    assert create_warm_start(run.model).model.config.train.epochs == 1
    assert train_model(LOG, source, train__epochs=0, search__max_parameters=300).summary["parameters"] <= 300


def test_new_column_becomes_field_unless_fields_are_explicit(source):
    changed_log = LOG.with_columns(parity=pl.col("user") % 2).drop("site")
    model, inherited = create_warm_start(source, changed_log)
    assert inherited["fields"] == {"kept": ["user", "ad"], "added": ["parity"], "dropped": ["site"]}
    assert get_block_lengths(model) == {
        frozenset({"user"}): get_block_lengths(source)[frozenset({"user"})],
        frozenset({"parity"}): 3,
        frozenset({"user", "parity"}): 3,
    }
    explicit_model = create_warm_start(source, data__user=["user", "site"]).model
    model = create_warm_start(explicit_model, changed_log.with_columns(site=0)).model
    assert [field.name for field in model.fields] == ["user", "site", "ad"]
    with pytest.raises(DlfmError, match="no column 'site'"):
        create_warm_start(explicit_model, changed_log)


def test_new_column_role_overrides_inherited_role(source):
    model_with_site = create_warm_start(source, data__user=["user", "site"]).model
    model_without_site = create_warm_start(model_with_site, data__ignore="site").model
    assert model_without_site.config.data.user == ["user"]
    assert create_warm_start(model_without_site, LOG.drop("site")).model.config.data.ignore == []
    assert create_warm_start(model_without_site, data__user=["user", "site"]).inherited["fields"]["added"] == ["site"]


@pytest.mark.parametrize(
    "settings", [{"data__hash_bits": {"site": 8}}, {"data__numeric": "site"}, {"data__linear_only": "site"}]
)
def test_field_with_changed_encoding_or_role_is_reinitialized(source, settings):
    fields = create_warm_start(source, **settings).inherited["fields"]
    assert fields == {"kept": ["user", "ad"], "added": ["site"], "dropped": ["site"]}


@pytest.mark.parametrize(("settings", "ratio"), [({"model__k": 8}, 2), ({"search__budget": 0.25}, 1 / 3)])
def test_resizing_preserves_length_proportions(source, settings, ratio):
    source_lengths = get_block_lengths(source)
    new_lengths = get_block_lengths(create_warm_start(source, **settings).model)
    assert all(abs(new_lengths[block] - ratio * source_lengths[block]) < 1 for block in source_lengths)
    assert sum(new_lengths.values()) == int(ratio * sum(source_lengths.values()))


def test_changing_negative_rate_or_optimizer_preserves_predictions(source):
    model, inherited = create_warm_start(source, data__negative_rate=0.1, optimizer__name="ftrl")
    np.testing.assert_allclose(dlfm.predict(model, LOG), dlfm.predict(source, LOG), atol=1e-6)
    assert model.config.optimizer.initial_accumulator is None
    assert inherited["optimizer_state"] is False


def test_tuned_settings_are_inherited_unless_key_changes(source):
    tuned_model = source.with_setting("learning_rate", 0.07).with_setting("l2", 0.01)
    model = create_warm_start(tuned_model, optimizer__learning_rate=source.config.optimizer.learning_rate).model
    assert model.tuned_settings == tuned_model.tuned_settings
    assert create_warm_start(tuned_model, optimizer__learning_rate=0.5).model.tuned_settings == {"l2": 0.01}


def test_default_epoch_count_follows_validation_split(source):
    config = dlfm.load_config(source.config, ["train.epochs=20", "data.split=[0.8,0.2]"])
    model = dlfm.TrainedModel(config, source.fields, source.state, explicit_keys=("data.split",))
    assert create_warm_start(model).model.config.train.epochs == 20
    assert create_warm_start(model, data__split=None).model.config.train.epochs == 1


def test_changing_strategy_drops_its_inherited_keys(source):
    model = create_warm_start(source, search__tune_only=True).model
    assert model.config.search.strategy == "population"
    assert create_warm_start(model, search__strategy="greedy").model.config.search.tune is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__kind": "ffm"}, "is offset, and model.kind is ffm"),
        ({"data__hash_bits": 10}, "No field carries over .* user, site, ad"),
    ],
)
def test_incompatible_source_model_is_rejected(source, settings, message):
    with pytest.raises(DlfmError, match=message):
        create_warm_start(source, **settings)
