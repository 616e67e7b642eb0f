"""A run that format version 1 started keeps the defaults of its release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dlfm_jax as dlfm
from dlfm_jax.storage.run_request import RunRequest
from dlfm_jax.training import Checkpointed

from small import LOG
from stored_files import flip_bit, read_file, rewrite_file

FIXTURES = Path(__file__).with_name("stored") / "1" / "training"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())["checkpoints"]


@pytest.fixture(autouse=True)
def enter_fixture_directory(monkeypatch):
    """The stored requests have relative paths."""
    monkeypatch.chdir(FIXTURES)


def assert_matches_release(run, name):
    assert [cycle["lengths"] for cycle in run.history] == EXPECTED[name]["lengths"]
    np.testing.assert_allclose([cycle["logloss"] for cycle in run.history], EXPECTED[name]["logloss"], atol=2e-5)


@pytest.mark.parametrize(
    ("settings", "expected_shuffle"),
    [({}, False), ({"train.shuffle": True}, True), ({"train.init_from": "model"}, "inherited")],
    ids=str,
)
def test_request_keeps_its_meaning_when_it_is_read_and_written_again(settings, expected_shuffle, tmp_path):
    path = tmp_path / "request.json"
    path.write_text(json.dumps({"format_version": 1, "settings": settings, "directory": ".", "digests": {}}))
    RunRequest.read_json(path).write_json(path)
    request = RunRequest.read_json(path)
    assert request.config.train.model_dump(exclude_unset=True).get("shuffle", "inherited") == expected_shuffle
    assert not request.allows_selection
    assert RunRequest(request.config).allows_selection


@pytest.mark.parametrize("shuffle", [False, True])
def test_warm_start_keeps_row_order_of_its_initial_model(shuffle, tmp_path):
    workspace = shutil.copytree(FIXTURES / "checkpoints/warm-start/dlfm-unfinished", tmp_path / "workspace")
    config = read_file(workspace / "start.safetensors")[0]["config"]
    config["train"]["shuffle"] = shuffle
    rewrite_file(workspace / "start.safetensors", config=config)
    assert RunRequest.read_json(workspace / "request.json").config.train.shuffle is shuffle


@pytest.mark.parametrize("name", ["second-epoch", "warm-start"])
def test_run_without_checkpoint_restarts_as_its_release_trained_it(name, tmp_path):
    directory = shutil.copytree(FIXTURES / "checkpoints" / name, tmp_path / "run")
    shutil.rmtree(next(directory.glob("*/checkpoint-*")))
    assert_matches_release(dlfm.train(out=directory, resume=True), name)


@pytest.mark.usefixtures("enable_selection")
def test_restarted_run_selects_nothing_and_keeps_row_order(tmp_path):
    rows = LOG[:640].sort("label")
    settings = {"train.batch_size": 320}
    path = tmp_path / "dlfm-unfinished/request.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"format_version": 1, "settings": settings, "directory": ".", "digests": {}}))
    run = dlfm.train(None, rows, out=tmp_path, resume=True)
    assert "selection" not in run.summary
    assert (run.model.config.train.shuffle, run.model.config.train.warmup_rows) == (False, None)
    assert "selection" in dlfm.train({}, rows).summary


def test_run_falls_back_from_new_checkpoint_to_that_of_version_1(tmp_path):
    def interrupt_at_checkpoint(event):
        if isinstance(event, Checkpointed):
            raise KeyboardInterrupt

    directory = shutil.copytree(FIXTURES / "checkpoints/warm-start", tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        dlfm.train(out=directory, resume=True, callback=interrupt_at_checkpoint)
    intact_directory = shutil.copytree(directory, tmp_path / "intact")
    flip_bit(directory / "dlfm-unfinished/checkpoint-4/0.safetensors", -9)
    runs = [dlfm.train(out=path, resume=True) for path in (directory, intact_directory)]
    assert runs[0].summary["resumed_from_row"] == EXPECTED["warm-start"]["resumed_from_row"]
    assert runs[1].summary["resumed_from_row"] > runs[0].summary["resumed_from_row"]
    for run in runs:
        assert_matches_release(run, "warm-start")
    np.testing.assert_array_equal(runs[0].progressive, runs[1].progressive)


def test_truncated_prediction_log_restarts_run_with_notice(tmp_path):
    directory = shutil.copytree(FIXTURES / "checkpoints/warm-start", tmp_path / "run")
    (directory / "dlfm-unfinished/ledger").write_bytes(b"")
    events = []
    run = dlfm.train(out=directory, resume=True, callback=events.append)
    assert (run.summary["resumed_from_row"], "ledger is truncated" in str(events[0])) == (0, True)
    assert_matches_release(run, "warm-start")
