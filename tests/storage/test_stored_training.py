"""Training must continue from every file of format version 1. Release 0.1.0 wrote the files and the expected results.

`models/` has every model under every optimizer, trained on `first.csv`. `checkpoints/` has interrupted runs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import dlfm_jax as dlfm
from dlfm_jax.training import Checkpointed

FIXTURES = Path(__file__).with_name("stored") / "1" / "training"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
VERSION_DEPENDENT_KEYS = {"checksum", "checksums", "layout/pace", "predictions", "request", "run", "scales_gradients"}
XLA_MODELS = ("fwfm", "fmfm")


def parametrize_by_name(section):
    def mark_slow(name):
        return pytest.param(name, marks=[pytest.mark.slow] if name.startswith(XLA_MODELS) else [])

    return pytest.mark.parametrize("name", list(map(mark_slow, EXPECTED[section])))


def read_keys(path):
    with safe_open(path, "numpy") as file:
        return set(file.keys()) - VERSION_DEPENDENT_KEYS, set(
            json.loads(file.metadata()["dlfm"])
        ) - VERSION_DEPENDENT_KEYS


def read_checkpoint_keys(run_directory):
    latest = max(run_directory.glob("dlfm-unfinished/checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    return {path.name: read_keys(path) for path in latest.glob("*.safetensors")}


def assert_predicts(model, expected):
    predictions = dlfm.predict(model, FIXTURES / "second.csv")
    np.testing.assert_allclose(predictions[: len(expected["predictions"])], expected["predictions"], atol=2e-5)


def assert_run_equals(run, expected):
    assert [cycle["lengths"] for cycle in run.history] == expected["lengths"]
    np.testing.assert_allclose([cycle["logloss"] for cycle in run.history], expected["logloss"], atol=2e-5)
    assert_predicts(run.model, expected)


@pytest.fixture(autouse=True)
def enter_fixture_directory(monkeypatch):
    """The stored requests have relative paths."""
    monkeypatch.chdir(FIXTURES)


@parametrize_by_name("models")
def test_training_continues_from_stored_model(name, tmp_path):
    path = FIXTURES / "models" / f"{name}.safetensors"
    assert_predicts(path, EXPECTED["models"][name]["trained"])
    dlfm.save_model(dlfm.load_model(path), tmp_path / "saved.safetensors")
    assert read_keys(tmp_path / "saved.safetensors") == read_keys(path)
    assert_run_equals(dlfm.train({}, "second.csv", init_from=path), EXPECTED["models"][name]["continued"])


@parametrize_by_name("checkpoints")
def test_training_resumes_from_stored_checkpoint(name, tmp_path):
    run = dlfm.train(out=shutil.copytree(FIXTURES / "checkpoints" / name, tmp_path / "run"), resume=True)
    assert run.summary["resumed_from_row"] == EXPECTED["checkpoints"][name]["resumed_from_row"]
    assert_run_equals(run, EXPECTED["checkpoints"][name])


@parametrize_by_name("checkpoints")
def test_new_run_has_reference_history_and_checkpoint_keys(name, tmp_path):
    expected = EXPECTED["checkpoints"][name]
    written_keys = []

    def record_keys(event):
        if isinstance(event, Checkpointed) and event.done == expected["resumed_from_row"]:
            written_keys.append(read_checkpoint_keys(tmp_path))

    settings = expected["settings"] | {"train.checkpoint_rows": 32}
    assert_run_equals(dlfm.train(settings, "first.csv", out=tmp_path, callback=record_keys), expected)
    assert read_checkpoint_keys(FIXTURES / "checkpoints" / name) in written_keys
