import pickle
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import dlfm_jax as dlfm
from dlfm_jax import DlfmError

from stored_files import rewrite_file


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    return {
        "label": rng.integers(0, 2, 600),
        "city": rng.choice(["Köln", "東京", 'a"b', ""], 600),
        "tags": rng.choice(["a|b", "b", ""], 600),
        "price": rng.random(600),
        "likes": rng.choice(["a:0.5|b:2", "c:1", ""], 600),
        "size": rng.normal(0, 50, 600),
        "frequency": rng.poisson(2, 600),
        "day": np.repeat(["2024-01-01", "2024-01-02"], 300),
        "ad": rng.integers(0, 9, 600),
    }


@pytest.fixture(scope="module")
def model(data):
    column_types = {"multi": "tags", "weighted": "likes", "multiplier": "size", "hash_bits": {"ad": 22}}
    roles = {"ad": "ad", "linear_only": "frequency", "time": "day", "negative_rate": 0.5, "forget_after": "2d"}
    config = {"data": column_types | roles, "optimizer.half_life": "1d", "search.budget": 0.6}
    return dlfm.train(config, data).model.with_setting("learning_rate", 0.01)


@pytest.fixture
def path(model, tmp_path):
    dlfm.save_model(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_loaded_model_equals_saved_model(model, data, path):
    loaded = dlfm.load_model(path.parent)
    assert loaded.config == model.config
    assert loaded.tuned_settings == {"learning_rate": 0.01}
    assert loaded.explicit_keys == model.explicit_keys
    assert loaded.last_decay_time == 1_704_153_600
    assert dlfm.inspect(loaded) == dlfm.inspect(model)
    np.testing.assert_allclose(dlfm.predict(loaded, data), dlfm.predict(model, data), atol=1e-6)
    dlfm.save_model(loaded, path.with_name("resaved"))
    assert path.with_name("resaved").read_bytes() == path.read_bytes()


def test_file_from_newer_release_is_rejected(path):
    rewrite_file(path, format_version=3)
    with pytest.raises(DlfmError, match="newer release"):
        dlfm.load_model(path)


@pytest.mark.parametrize("length", [0, 100, -1])
def test_truncated_file_is_rejected(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DlfmError, match="truncated"):
        dlfm.load_model(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"fields/0/weights": np.zeros((1, 1), np.float32)}, "fields/0/weights has shape"),
        ({"bias/weights": np.array(np.nan, np.float32)}, "not finite"),
        ({"fields/0/encoder/last_seen": np.zeros(1)}, "4 values, but not as many numbers in last_seen"),
        ({"fields/0/stamps": np.full(5, 10**6, np.int32)}, r"fields/0/stamps\[0\] is 1000000; expected a value in"),
        ({"fields/0/stamps": np.ones(5, np.float32)}, "fields/0/stamps has dtype float32; expected int32"),
        ({"entries/planted": np.array(1, np.int32)}, r"entries/serial\[\d+\] is \d+; expected a unique value"),
        ({"fields/0/encoder/values": np.frombuffer(b'["a", "b", "c", "a"]', np.uint8)}, "missing or repeated"),
        ({"fields/2/encoder/edges": np.array([2.0, 1.0])}, "not ascending"),
        ({"fields/5/encoder/hashes": np.full(9, 2**30, np.uint32)}, "over 22 bits"),
        ({"entries/role": None}, "lacks 'entries/role'"),
    ],
)
def test_damaged_tensor_is_rejected(path, arrays, message):
    rewrite_file(path, arrays)
    with pytest.raises(DlfmError, match=message):
        dlfm.load_model(path)


@pytest.mark.parametrize("key", ["entries/block", "entries/role", "entries/serial"])
@pytest.mark.parametrize("index", [-1, 10**6])
def test_index_out_of_range_is_rejected(path, key, index):
    stored = load_file(path)[key]
    rewrite_file(path, {key: np.r_[stored[:-1], np.int32(index)]})
    with pytest.raises(DlfmError, match="damaged"):
        dlfm.load_model(path)


@pytest.mark.parametrize(
    "header",
    [
        {"config": {"model": {"kind": "os.system"}}},
        {"fields": [7]},
        {"weight_unit": 0},
        {"tuned": {"x": 1}},
        {"format_version": "1"},
    ],
    ids=str,
)
def test_damaged_header_is_rejected(path, header):
    rewrite_file(path, **header)
    with pytest.raises(DlfmError, match="damaged"):
        dlfm.load_model(path)


def test_missing_tensor_is_reported_by_key(path):
    original_bytes = path.read_bytes()
    required_keys = [key for key in load_file(path) if "/encoder/" not in key]
    for key in required_keys:
        path.write_bytes(original_bytes)
        rewrite_file(path, {key: None})
        with pytest.raises(DlfmError, match=f"it lacks '{key.removesuffix('/mask')}'"):
            dlfm.load_model(path)


def test_pickle_file_is_not_executed(path):
    class Payload:
        def __reduce__(self):
            return open, (path.with_name("executed"), "w")

    path.write_bytes(pickle.dumps(Payload()))
    with pytest.raises(DlfmError, match="not a dlfm model"):
        dlfm.load_model(path)
    assert not path.with_name("executed").exists()


def test_non_finite_model_is_not_saved(model, path):
    original_bytes = path.read_bytes()
    with pytest.raises(DlfmError, match="not finite"):
        dlfm.save_model(replace(model, state=model.state.replace(bias=np.float32(np.inf))), path)
    assert path.read_bytes() == original_bytes
