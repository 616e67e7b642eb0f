import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import dlfm_jax as dlfm
from dlfm_jax import DlfmError

import scorer
from serving_models import KINDS, create_log, create_model
from stored_files import rewrite_file

ROWS = create_log(40, 1)


@pytest.fixture
def export_path(tmp_path):
    dlfm.export(create_model("offset"), tmp_path / "export.safetensors", "int8")
    return tmp_path / "export.safetensors"


def zero_random_weights(model, fraction):
    rng = np.random.default_rng(0)
    tables = jax.tree.map(
        lambda leaf: leaf * (rng.random(leaf.shape) > fraction) if leaf.ndim == 2 else leaf, model.state.tables
    )
    return model.with_state(model.state.replace(tables=tables))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3), ("int8", 0.1)])
@pytest.mark.parametrize("kind", KINDS)
def test_export_predicts_like_model_and_like_independent_scorer(kind, dtype, tolerance, tmp_path):
    model = zero_random_weights(create_model(kind), 0.5)
    dlfm.export(model, tmp_path / "export", dtype)
    predicted = dlfm.predict(tmp_path / "export", ROWS)
    np.testing.assert_allclose(predicted, dlfm.predict(model, ROWS), atol=tolerance)
    np.testing.assert_allclose(predicted, scorer.predict_records(tmp_path / "export", ROWS.to_dicts()), atol=1e-5)


def test_independent_scorer_agrees_without_linear_weights(tmp_path):
    model = create_model("ffm", "model.linear=false")
    dlfm.export(model, tmp_path / "export")
    np.testing.assert_allclose(
        dlfm.predict(model, ROWS), scorer.predict_records(tmp_path / "export", ROWS.to_dicts()), atol=1e-5
    )


@pytest.mark.parametrize("kind", ["offset", "ffm", "fm", "lr"])
def test_export_contains_only_live_parameters(kind, tmp_path):
    model = create_model(kind)
    sizes = dlfm.export(model, tmp_path / "export")
    arrays = {key: array for key, array in load_file(tmp_path / "export").items() if "/encoder/" not in key}
    assert arrays.pop("blocks/lengths").tolist() == model.state.layout.lengths().tolist()
    assert sum(array.size for array in arrays.values()) == sizes["parameters"] == dlfm.inspect(model)["parameters"]
    assert dlfm.inspect(tmp_path / "export") == dlfm.inspect(model)
    assert b"private" not in (tmp_path / "export").read_bytes()


def test_quantization_and_zeros_reduce_size(tmp_path):
    model = create_model("fm", "model.k=40")
    float32_bytes, float16_bytes, int8_bytes = (
        dlfm.export(model, tmp_path / "export", dtype)["weight_bytes"] for dtype in ("float32", "float16", "int8")
    )
    assert float16_bytes < 0.51 * float32_bytes
    assert int8_bytes < 0.33 * float32_bytes
    assert dlfm.export(zero_random_weights(model, 0.8), tmp_path / "export")["weight_bytes"] < 0.3 * float32_bytes


def test_export_can_be_evaluated_and_exported_but_not_trained(export_path):
    expected_loss = dlfm.evaluate(create_model("offset"), ROWS)["logloss"]
    assert dlfm.evaluate(export_path, ROWS)["logloss"] == pytest.approx(expected_loss, rel=0.02)
    second_path = export_path.with_name("second_export")
    dlfm.export(export_path, second_path)
    np.testing.assert_array_equal(dlfm.predict(dlfm.load_model(second_path), ROWS), dlfm.predict(export_path, ROWS))
    for source in (export_path, dlfm.load_model(export_path)):
        with pytest.raises(DlfmError, match="exported model has only its live weights"):
            dlfm.train(None, ROWS, init_from=source)
    with pytest.raises(DlfmError, match="exported model"):
        dlfm.save_model(dlfm.load_model(export_path), export_path.with_name("saved"))


def test_export_does_not_overwrite_input_or_model_of_run(tmp_path):
    dlfm.save_model(create_model("lr"), tmp_path / "model.safetensors")
    (tmp_path / "summary.json").touch()
    for model, out, message in [
        (tmp_path, "model.safetensors", "one of the inputs"),
        (create_model("lr"), "model.safetensors", "is not an earlier export"),
        (tmp_path, ".", "is a directory"),
    ]:
        with pytest.raises(DlfmError, match=message):
            dlfm.export(model, tmp_path / out)
    assert dlfm.load_model(tmp_path).is_trainable


def test_float16_overflow_is_rejected(tmp_path):
    model = create_model("lr")
    tables = jax.tree.map(lambda leaf: leaf * 10**6 if leaf.ndim == 2 else leaf, model.state.tables)
    model = model.with_state(model.state.replace(tables=tables))
    with pytest.raises(DlfmError, match="too large for float16"):
        dlfm.export(model, tmp_path / "export", "float16")


@pytest.mark.parametrize(
    "damage",
    [
        {"fields/0/weights/scales": None},
        {"fields/0/weights/scales": np.ones(1, np.float32)},
        {"blocks/lengths": np.full(6, 2**30, np.int32)},
        {"blocks/lengths": np.full(6, -1, np.int32)},
        {"blocks/lengths": np.ones(6, np.int32)},
        {"bias/weights": np.array(np.nan, np.float32)},
    ],
    ids=str,
)
def test_damaged_export_is_rejected(export_path, damage):
    rewrite_file(export_path, damage)
    with pytest.raises(DlfmError, match="damaged"):
        dlfm.predict(export_path, ROWS)
