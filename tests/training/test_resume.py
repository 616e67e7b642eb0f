import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.storage import tensor_file
from dlfm_jax.training import Checkpointed, Progress, Reading, checkpoints, context, rollback, tasks
from dlfm_jax.training.executor import train_members

from small import LOG, TIMED_LOG, transform_member

CHECKPOINT_SETTINGS = {"train.checkpoint_rows": 1500, "train.keep_predictions": True}
PROCESS_DEPENDENT_KEYS = ("seconds", "resumed_from_row", "estimated_bytes")


def read_results(directory):
    files = {
        name: (directory / name).read_bytes() for name in ("model.safetensors", "history.jsonl", "progressive.csv")
    }
    return files, json.loads((directory / "summary.json").read_text()) | dict.fromkeys(PROCESS_DEPENDENT_KEYS)


def create_copying_callback(directory, event_type=Checkpointed):
    """Return a callback that copies `directory` at each `event_type`, as SIGKILL would leave it, and the copies."""
    copies = []

    def copy_directory(event):
        if isinstance(event, event_type):
            copies.append(shutil.copytree(directory, directory.with_name(f"copy{len(copies)}")))

    return copy_directory, copies


def train_until_interrupted(directory, config=CHECKPOINT_SETTINGS, data=LOG, event_type=Checkpointed):
    def raise_interrupt(event):
        if isinstance(event, event_type):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dlfm.train(config, data, out=directory, callback=raise_interrupt)


@pytest.fixture(scope="module")
def expected_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    dlfm.train(CHECKPOINT_SETTINGS, LOG, out=directory)
    return read_results(directory)


def mark_slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"search.budget": 0.5}, id="greedy"),
        pytest.param(
            {"data.split": [0.6, 0.2, 0.2], "train.shuffle": True, "train.checkpoint_rows": 3600}, id="epochs"
        ),
        mark_slow({"search.strategy": "population", "search.cycle": 400, "search.past_winners": 2}, id="population"),
        mark_slow({"search.strategy": "none", "optimizer.name": "sgd", "search.cycle": 6000}, id="sgd, in mid-cycle"),
        mark_slow({"model.kind": "fm", "optimizer.name": "ftrl", "data.negative_rate": 0.5}, id="ftrl"),
        mark_slow({"data.ad": "ad", "optimizer.name": "offset_adagrad", "optimizer.half_life": "2d"}, id="offset"),
        mark_slow({"model.kind": "fmfm"}, id="pretraining"),
    ],
)
def test_run_resumed_from_any_checkpoint_equals_uninterrupted_run_bit_for_bit(settings, tmp_path):
    callback, copies = create_copying_callback(tmp_path / "run")
    with patch.multiple(context, _ROWS_PER_STACK=1000, _LARGE_STACK_FACTOR=1):
        dlfm.train(
            CHECKPOINT_SETTINGS | {"data.time": "timestamp"} | settings,
            TIMED_LOG,
            out=tmp_path / "run",
            callback=callback,
        )
        resumed_rows = [
            dlfm.train(None, TIMED_LOG, out=copy, resume=True).summary["resumed_from_row"] for copy in copies
        ]
    assert len(set(resumed_rows)) >= 3
    assert [read_results(copy) for copy in copies] == [read_results(tmp_path / "run")] * len(copies)


def test_run_killed_before_during_or_after_rollback_resumes_bit_for_bit(tmp_path):
    def corrupt_bias(model):
        is_retry = bool(model.tuned_settings)
        return model if is_retry else model.with_state(model.state.replace(bias=np.float32(np.nan)))

    def train_diverging_members(workload):
        return train_members(transform_member(workload, corrupt_bias) if workload.row_range.start == 640 else workload)

    callback, copies = create_copying_callback(tmp_path / "run", Progress)
    settings = CHECKPOINT_SETTINGS | {"search.cycle": 160, "train.checkpoint_rows": 600}
    with patch.object(rollback, "_TOKENS_PER_TABLE_ROW", 16):
        run = dlfm.train(
            settings, LOG[:1280], out=tmp_path / "run", callback=callback, executor=train_diverging_members
        )
        for copy in copies:
            dlfm.train(
                None, LOG[:1280], out=copy, resume=True, callback=lambda event: None, executor=train_diverging_members
            )
    assert "went back to row 481" in run.summary["warnings"][0]
    assert [read_results(copy) for copy in copies] == [read_results(tmp_path / "run")] * len(copies)


def test_run_killed_at_any_rename_resumes_bit_for_bit(expected_results, tmp_path):
    copies = []

    def copy_before(move):
        def copy_and_move(path, target):
            if tmp_path / "run" in path.parents:
                copies.append(shutil.copytree(tmp_path / "run", tmp_path / f"copy{len(copies)}"))
            return move(path, target)

        return copy_and_move

    with (
        patch.object(Path, "replace", copy_before(Path.replace)),
        patch.object(Path, "rename", copy_before(Path.rename)),
    ):
        dlfm.train(CHECKPOINT_SETTINGS, LOG, out=tmp_path / "run")
    assert len(copies) > 15
    for copy in [*copies, tmp_path / "run"]:
        dlfm.train(CHECKPOINT_SETTINGS, LOG, out=copy, resume=True)
        assert read_results(copy) == expected_results
        assert not [path for path in copy.iterdir() if path.is_dir()]


@pytest.mark.slow
@pytest.mark.parametrize("event_type", [Reading, Checkpointed])
def test_resume_needs_only_run_directory_and_same_data_content(event_type, tmp_path):
    LOG.write_csv(tmp_path / "log.csv")
    dlfm.train({}, LOG[:3000], out=tmp_path / "source")
    settings = CHECKPOINT_SETTINGS | {"train.init_from": tmp_path / "source"}
    dlfm.train(settings, tmp_path / "log.csv", out=tmp_path / "uninterrupted")
    train_until_interrupted(tmp_path / "run", settings, tmp_path / "log.csv", event_type)
    shutil.rmtree(tmp_path / "source")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    (tmp_path / "log.csv").rename(tmp_path / "elsewhere.txt")
    dlfm.train({"data.cache": False}, tmp_path / "elsewhere.txt", out=moved, resume=True)
    assert read_results(moved) == read_results(tmp_path / "uninterrupted")


def test_changed_data_or_settings_are_rejected_and_checkpoint_is_kept(expected_results, tmp_path):
    train_until_interrupted(tmp_path)
    changed = LOG.with_columns(site=pl.when(pl.int_range(pl.len()) == 5999).then(9).otherwise("site"))
    attempts = [
        ({}, changed, {"resume": True}, "content of data.train has changed"),
        ({"model.k": 2}, LOG, {"resume": True}, "with model.k=2: the run began with 4"),
        ({}, LOG, {}, "holds an interrupted run. Pass --resume"),
        ({"data.label": "click"}, LOG, {"overwrite": True}, "no column 'click'"),
    ]
    for config, data, options, message in attempts:
        with pytest.raises(DlfmError, match=message):
            dlfm.train(config, data, out=tmp_path, **options)
    assert dlfm.train(None, LOG.to_pandas(), out=tmp_path, resume=True).summary["resumed_from_row"] == 1600
    assert read_results(tmp_path) == expected_results


def test_resume_loads_finished_run_and_starts_run_in_empty_directory(expected_results, tmp_path):
    with pytest.raises(DlfmError, match="holds no run to resume"):
        dlfm.train(out=tmp_path, resume=True)
    first = dlfm.train(CHECKPOINT_SETTINGS, LOG, out=tmp_path, resume=True)
    again = dlfm.train(out=tmp_path, resume=True)
    assert (again.summary, again.history, read_results(tmp_path)) == (first.summary, first.history, expected_results)
    np.testing.assert_array_equal(again.progressive, first.progressive)
    with pytest.raises(DlfmError, match="has changed"):
        dlfm.train(CHECKPOINT_SETTINGS, LOG[1:], out=tmp_path, resume=True)


def test_full_disk_leaves_last_checkpoint_intact(expected_results, tmp_path):
    calls = count()
    save_file = tensor_file.save_file

    def save_until_disk_full(arrays, path, metadata):
        if next(calls) < 4:
            return save_file(arrays, path, metadata)
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        patch.object(tensor_file, "save_file", save_until_disk_full),
        pytest.raises(OSError, match=r"No space left.*--resume"),
    ):
        dlfm.train(CHECKPOINT_SETTINGS, LOG, out=tmp_path)
    assert dlfm.train(None, LOG, out=tmp_path, resume=True).summary["resumed_from_row"] == 1600
    assert read_results(tmp_path) == expected_results


def test_checkpoint_interval_is_timed_by_default(tmp_path):
    events = []
    with patch.object(checkpoints, "MIN_INTERVAL_SECONDS", 0):
        dlfm.train({}, LOG, out=tmp_path, callback=events.append)
    assert Checkpointed(160, stopping=False) in events


def test_run_directory_in_use_is_rejected(tmp_path):
    def start_second_run(event):
        with pytest.raises(DlfmError, match=f"Process {os.getpid()} is still training"):
            dlfm.train(None, LOG, out=tmp_path, resume=True)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dlfm.train({}, LOG, out=tmp_path, callback=start_second_run)


@pytest.mark.slow
@pytest.mark.usefixtures("enable_selection")
def test_command_resumes_after_sigint_sigterm_and_sigkill(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A child process inherits an ignored SIGINT.
    pl.concat([LOG] * 40).write_csv(tmp_path / "log.csv")
    settings = [f"data.train={tmp_path / 'log.csv'}", "train.batch_size=16", "train.keep_predictions=true"]
    dlfm.train(dlfm.load_config(None, settings), out=tmp_path / "uninterrupted")
    command = [sys.executable, "-m", "dlfm_jax", "train", "--out", tmp_path / "run"]

    def run_until_signal(arguments, signal_number, trigger_text):
        with subprocess.Popen([*command, *arguments], stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if trigger_text in line)
            process.send_signal(signal_number)
            return process.stderr.read(), process.wait()

    assert run_until_signal(settings, signal.SIGKILL, "Reading")[1] == -signal.SIGKILL
    for signal_number, expected_code in ((signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)):
        stderr, exit_code = run_until_signal(["--resume"], signal_number, "rows/s")
        assert (exit_code, "Stopped with a checkpoint" in stderr, "Traceback" in stderr) == (expected_code, True, False)
    assert run_until_signal(["--resume", "train.checkpoint_rows=1"], signal.SIGKILL, "50%")[1] == -signal.SIGKILL
    assert dlfm.train(out=tmp_path / "run", resume=True).summary["resumed_from_row"] > 0
    assert read_results(tmp_path / "run") == read_results(tmp_path / "uninterrupted")


def test_model_is_compacted_at_end_of_ramp_and_resumes_before_or_after(tmp_path):
    settings = CHECKPOINT_SETTINGS | {"search.budget": 0.5}
    callback, copies = create_copying_callback(tmp_path / "run")
    with patch.object(tasks, "_COMPILATION_COST", 1):
        run = dlfm.train(settings, LOG, out=tmp_path / "run", callback=callback)
        for copy in copies:
            dlfm.train(None, LOG, out=copy, resume=True)
    compactions = [(cycle["rows"], cycle["compacted"]["slots"]) for cycle in run.history if "compacted" in cycle]
    assert compactions == [(3040, 9)]
    assert [read_results(copy) for copy in copies] == [read_results(tmp_path / "run")] * 3
    np.testing.assert_allclose(run.progressive, dlfm.train(settings, LOG).progressive, atol=1e-4)
