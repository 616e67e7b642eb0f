"""Every release must read the files of every earlier format version. Never regenerate the fixtures in `stored/`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dlfm_jax as dlfm

FIXTURES = Path(__file__).with_name("stored")
VERSIONS = sorted(path.name for path in FIXTURES.iterdir())
LOG_NAMES = {"offset": "log.csv", "fm": "log.libsvm"}


@pytest.mark.parametrize("name", LOG_NAMES)
@pytest.mark.parametrize("version", VERSIONS)
def test_stored_model_gives_recorded_predictions(version, name):
    directory = FIXTURES / version
    expected = json.loads((directory / "predictions.json").read_text())[name]
    np.testing.assert_allclose(
        dlfm.predict(directory / f"{name}.safetensors", directory / LOG_NAMES[name]), expected, atol=1e-6
    )


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("offset", "int8", 2e-3), ("fm", "float16", 1e-4)])
@pytest.mark.parametrize("version", VERSIONS)
def test_stored_export_gives_recorded_predictions(version, name, dtype, tolerance):
    directory = FIXTURES / version
    expected = json.loads((directory / "predictions.json").read_text())[name]
    predictions = dlfm.predict(directory / f"{name}-{dtype}.safetensors", directory / LOG_NAMES[name])
    np.testing.assert_allclose(predictions, expected, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_stored_checkpoint_resumes_to_recorded_model(version, tmp_path):
    directory = FIXTURES / version
    run_directory = shutil.copytree(directory / "run", tmp_path / "run")
    run = dlfm.train(None, directory / "log.libsvm", out=run_directory, resume=True)
    expected = json.loads((directory / "predictions.json").read_text())["fm"]
    assert run.summary["resumed_from_row"] == 32
    np.testing.assert_allclose(dlfm.predict(run.model, directory / "log.libsvm"), expected, atol=1e-5)
