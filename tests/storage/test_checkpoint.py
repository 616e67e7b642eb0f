import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from dlfm_jax import Config, DlfmError
from dlfm_jax.storage.checkpoint import load_checkpoint, save_checkpoint
from dlfm_jax.storage.run_request import RunRequest

from stored_files import read_file, write_file

CHECKPOINTS = Path(__file__).with_name("stored") / "1" / "training" / "checkpoints"
OPTIONAL_KEY = "layout/pace"


def raise_damage(path, message):
    raise DlfmError(message)


def omit_key(mapping, omitted_key):
    return {key: value for key, value in mapping.items() if key != omitted_key}


def copy_workspace(name, directory):
    """Copy the stored checkpoint `name` into `directory`, and return the copy and the path of its first model."""
    workspace = shutil.copytree(CHECKPOINTS / name / "dlfm-unfinished", directory / "workspace")
    [model_path] = workspace.glob("checkpoint-*/0.safetensors")
    return workspace, model_path


@pytest.mark.parametrize("name", sorted(path.name for path in CHECKPOINTS.iterdir()))
def test_saving_loaded_checkpoint_writes_same_tensors_under_same_keys(name, tmp_path):
    workspace = CHECKPOINTS / name / "dlfm-unfinished"
    save_checkpoint(load_checkpoint(workspace), tmp_path, RunRequest(Config()))
    for path in workspace.glob("checkpoint-*/*.safetensors"):
        actual = load_file(tmp_path / "checkpoint-1" / path.name)
        expected = load_file(path)
        assert actual.keys() == expected.keys() | ({OPTIONAL_KEY} if path.stem.isdigit() else set())
        assert [key for key in expected if actual[key].tobytes() != expected[key].tobytes()] == []


@pytest.mark.parametrize("name", ["fmfm-pretraining", "second-epoch", "warm-start"])
def test_missing_tensor_is_reported_by_key(name, tmp_path):
    workspace, model_path = copy_workspace(name, tmp_path)
    header, arrays = read_file(model_path)
    for key in omit_key(arrays, OPTIONAL_KEY):
        write_file(model_path, header, omit_key(arrays, key))
        with pytest.raises(DlfmError, match=f"it lacks '{key}'"):
            load_checkpoint(workspace)


def test_missing_header_key_is_reported(tmp_path):
    workspace, model_path = copy_workspace("rollback", tmp_path)
    header, arrays = read_file(model_path)
    damaged_headers = {key: omit_key(header, key) for key in omit_key(header, "run")}  # `run` is written, never read.
    damaged_headers |= {key: header | {"structure": omit_key(header["structure"], key)} for key in header["structure"]}
    for key, damaged_header in damaged_headers.items():
        write_file(model_path, damaged_header, arrays)
        with pytest.raises(DlfmError, match=f"it lacks '{key}'"):
            load_checkpoint(workspace, report_damage=raise_damage)


def test_optional_tensor_under_unknown_key_is_rejected(tmp_path):
    workspace, model_path = copy_workspace("warm-start", tmp_path)
    header, arrays = read_file(model_path)
    arrays["layout/gradient_scale"] = arrays.pop(OPTIONAL_KEY)
    write_file(model_path, header, arrays)
    with pytest.raises(DlfmError, match="unexpected tensor 'layout/gradient_scale'"):
        load_checkpoint(workspace)
