"""A run directory under damage, lost uploads and file systems with few features. Every result must be bit for bit."""

import ast
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.storage.directories import delete_directory
from dlfm_jax.storage.run_lock import own_directory
from dlfm_jax.training import Checkpointed, Progress, Reading, Warned, rollback
from dlfm_jax.training.executor import train_members

from file_systems import POSIX_ATTRIBUTES, POSIX_MODULES, emulate_windows, mount_drive, read_tree, write_tree
from small import LOG, transform_member
from stored_files import flip_bit, rewrite_file

ROWS = LOG[:1280]
SETTINGS = {
    "optimizer.learning_rate": 0.05,
    "search.cycle": 320,
    "train.checkpoint_rows": 320,
    "train.epochs": 1,
    "train.keep_predictions": True,
}
WORKSPACE = "dlfm-unfinished"


def read_results(directory):
    return [(directory / name).read_bytes() for name in ("model.safetensors", "history.jsonl", "progressive.csv")]


def record_run(directory, settings=SETTINGS, event_types=(Reading, Checkpointed), **options):
    """Train in `directory`. Return its files at each event of `event_types` and at the end, and its results."""
    trees = []

    def record_tree(event):
        if isinstance(event, event_types):
            trees.append(read_tree(directory))

    dlfm.train(settings, ROWS, out=directory, callback=record_tree, **options)
    return SimpleNamespace(trees=[*trees, read_tree(directory)], results=read_results(directory))


def resume_run(directory, settings=SETTINGS, **options):
    """Resume the run in `directory`. Return the row that it resumed from, and the text of its notices."""
    events = []
    run = dlfm.train(settings, ROWS, out=directory, resume=True, callback=events.append, **options)
    return run.summary.get("resumed_from_row"), " ".join(str(event) for event in events if isinstance(event, Warned))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """`trees[n]` has the files after checkpoint n, which is at row 320 n."""
    return record_run(tmp_path_factory.mktemp("recorded"))


def get_new_files(recorded, number):
    return sorted(recorded.trees[number].keys() - recorded.trees[number - 1].keys())


@pytest.mark.parametrize(
    "damage",
    [lambda path: flip_bit(path, -9), lambda path: os.truncate(path, 100), Path.unlink],
    ids=["bit", "cut", "gone"],
)
def test_damage_to_any_file_of_checkpoint_falls_back_to_previous_one(recorded, damage, tmp_path):
    names = get_new_files(recorded, 3)
    assert len(names) == 4  # Two models, the progress and a segment of predictions.
    for index, name in enumerate(names):
        directory = write_tree(tmp_path / str(index), recorded.trees[3])
        damage(directory / name)
        row, notices = resume_run(directory)
        assert (row, str(directory / name) in notices) == (640, True)
        assert read_results(directory) == recorded.results


def test_run_without_intact_checkpoint_restarts_with_notice(recorded, tmp_path):
    write_tree(tmp_path, recorded.trees[1])
    flip_bit(tmp_path / WORKSPACE / "checkpoint-1/0.safetensors", -9)
    row, notices = resume_run(tmp_path)
    assert (row, "checkpoint-1/0.safetensors is truncated, damaged" in notices) == (0, True)
    assert read_results(tmp_path) == recorded.results
    assert json.loads((tmp_path / "summary.json").read_text())["warnings"] == []


def test_damaged_checkpoint_is_not_kept_instead_of_intact_one(recorded, tmp_path):
    write_tree(tmp_path, recorded.trees[3])
    flip_bit(tmp_path / WORKSPACE / "checkpoint-3/0.safetensors", -9)
    tree = record_run(tmp_path, event_types=Checkpointed, resume=True).trees[0]
    assert tree.keys() == recorded.trees[3].keys()


def test_invalid_or_newer_checkpoint_is_rejected_and_kept(recorded, tmp_path):
    write_tree(tmp_path, recorded.trees[2])
    for header, message in [({"width": 1}, "damaged or not a dlfm checkpoint"), ({"format_version": 3}, "newer")]:
        rewrite_file(tmp_path / WORKSPACE / "checkpoint-2/0.safetensors", **header)
        files = read_tree(tmp_path / WORKSPACE)
        with pytest.raises(DlfmError, match=rf"0\.safetensors .*{message}"):
            resume_run(tmp_path)
        assert read_tree(tmp_path / WORKSPACE) == files


def test_checkpoint_before_rollback_keeps_its_predictions(tmp_path):
    def corrupt_bias(model):
        is_retry = bool(model.tuned_settings)
        return model if is_retry else model.with_state(model.state.replace(bias=np.float32(np.nan)))

    def train_diverging_members(workload):
        return train_members(transform_member(workload, corrupt_bias) if workload.row_range.start == 640 else workload)

    settings = SETTINGS | {"search.cycle": 160, "train.checkpoint_rows": 600}
    with patch.object(rollback, "_TOKENS_PER_TABLE_ROW", 16):
        recorded = record_run(tmp_path / "run", settings, Progress, executor=train_diverging_members)
        # Checkpoint 2 follows the rollback, and the retry has since predicted rows that checkpoint 1 includes.
        tree = [tree for tree in recorded.trees if f"{WORKSPACE}/checkpoint-1/0.safetensors" in tree][-1]
        directory = write_tree(tmp_path / "copy", tree)
        flip_bit(directory / WORKSPACE / "checkpoint-2/progress.safetensors", -9)
        assert resume_run(directory, settings, executor=train_diverging_members)[0] == 640
    assert "went back to row 481" in (directory / "summary.json").read_text()
    assert read_results(directory) == recorded.results


@pytest.mark.parametrize("replacement", [None, b"", "without digests", "damaged"])
def test_lost_request_is_recovered_from_checkpoint(recorded, replacement, tmp_path):
    name = f"{WORKSPACE}/request.json"
    contents = {
        "without digests": recorded.trees[0][name],
        "damaged": recorded.trees[2][name].replace(b"0.05", b"0.04"),
    }
    files = recorded.trees[2] | {name: contents.get(replacement, replacement)}
    write_tree(tmp_path, {name: content for name, content in files.items() if content is not None})
    with pytest.raises(DlfmError, match="has changed"):
        dlfm.train(None, ROWS[1:], out=tmp_path, resume=True)
    assert resume_run(tmp_path, None)[0] == 640
    assert read_results(tmp_path) == recorded.results


def test_damaged_request_without_checkpoint_is_rejected_by_name(recorded, tmp_path):
    name = f"{WORKSPACE}/request.json"
    write_tree(tmp_path, {name: recorded.trees[0][name].replace(b"0.05", b"0.04")})
    with pytest.raises(DlfmError, match=r"request\.json is truncated, damaged.*--overwrite"):
        resume_run(tmp_path, None)


def test_files_of_overwritten_run_are_never_used(recorded, tmp_path):
    other = record_run(tmp_path / "other", SETTINGS | {"train.seed": 1})
    model_name = f"{WORKSPACE}/checkpoint-2/0.safetensors"
    mixed_trees = {
        "another run": other.trees[4] | recorded.trees[1],
        "another checkpoint": recorded.trees[2] | {model_name: other.trees[2][model_name]},
    }
    for message, tree in mixed_trees.items():
        row, notices = resume_run(write_tree(tmp_path / message, tree))
        assert (row, f"belongs to {message}" in notices) == (320, True)
        assert read_results(tmp_path / message) == recorded.results


def test_run_resumes_on_new_machine_after_lost_and_reordered_uploads(recorded, tmp_path):
    """Each file is as it was at one of the last three checkpoints, or has no content yet."""
    rng = random.Random(0)
    resumed_rows = set()
    for index in range(16):
        recent_trees = recorded.trees[index % 4 : index % 4 + 3]
        files = {}
        for name in sorted(set().union(*recent_trees)):
            content = rng.choices(recent_trees, [1, 1, 6][: len(recent_trees)])[0].get(name)
            if content is not None:
                files[name] = content if rng.random() > 0.05 else b""
        if not files.get(f"{WORKSPACE}/request.json"):  # A rename leaves the file under one of its names.
            files |= {name: content for name, content in recent_trees[-1].items() if name == "request.json"}
        files[".dlfm-owner"] = f"Process {os.getppid()}".encode()
        directory = write_tree(tmp_path / str(index), files)
        with mount_drive(tmp_path, renames_files=True):
            resumed_rows.add(resume_run(directory)[0])
        assert read_results(directory) == recorded.results
    assert len(resumed_rows) >= 4


@pytest.mark.parametrize("name", ["model.safetensors", "config.yaml", "history.jsonl", "progressive.csv"])
def test_finished_run_with_lost_output_is_completed_again(recorded, name, tmp_path):
    write_tree(tmp_path, recorded.trees[-1])
    (tmp_path / name).unlink()
    assert f"{name} is missing or damaged" in resume_run(tmp_path)[1]
    assert (tmp_path / name).read_bytes() == recorded.trees[-1][name]
    assert resume_run(tmp_path)[1] == ""


def test_completing_finished_run_again_loses_no_edit_and_no_other_model(recorded, tmp_path):
    write_tree(tmp_path, recorded.trees[-1] | {"history.jsonl": b"mine"})
    resume_run(tmp_path)
    assert (read_results(tmp_path), (tmp_path / "history.jsonl.replaced").read_bytes()) == (recorded.results, b"mine")
    rewrite_file(tmp_path / "model.safetensors", weight_unit=2.0)
    with pytest.raises(DlfmError, match="not the model that this run wrote"):
        resume_run(tmp_path)


def test_run_stops_when_its_drive_is_unmounted(recorded, tmp_path):
    def unmount_drive(event):
        if isinstance(event, Checkpointed):
            (tmp_path / "drive").rename(tmp_path / "remounted")

    with pytest.raises(OSError, match=r"Cannot write .*drive/run.*--resume"):
        dlfm.train(SETTINGS, ROWS, out=tmp_path / "drive/run", callback=unmount_drive)
    assert resume_run(tmp_path / "remounted/run")[0] == 320
    assert read_results(tmp_path / "remounted/run") == recorded.results


def test_lost_initial_model_is_never_replaced_by_another_start(recorded, tmp_path):
    source = write_tree(tmp_path / "source", recorded.trees[-1])
    model = dlfm.load_model(source)
    for index, init_from in enumerate([model, source]):
        warm = record_run(tmp_path / f"warm{index}", init_from=init_from)
        directory = write_tree(tmp_path / f"copy{index}", warm.trees[0])
        (directory / WORKSPACE / "start.safetensors").unlink()
        rewrite_file(source / "model.safetensors", weight_unit=2.0)
        with pytest.raises(DlfmError, match="model that the run began with"):
            resume_run(directory)
        write_tree(source, recorded.trees[-1])
        resume_run(directory, init_from=init_from)
        assert read_results(directory) == warm.results


@pytest.mark.parametrize("file_system", ["drive", "drive without renames", "windows"])
def test_commands_work_without_posix_features(recorded, file_system, tmp_path):
    root = tmp_path / "mount"
    directory = write_tree(root / "run", recorded.trees[2])
    ROWS.write_csv(root / "log.csv")
    is_windows = file_system == "windows"
    with emulate_windows() if is_windows else mount_drive(root, renames_files=file_system == "drive"):
        with pytest.raises(DlfmError, match="no column"):
            dlfm.train({"data.label": "click"}, ROWS, out=directory, overwrite=True)
        assert resume_run(directory)[0] == 640
        resume_run(directory)
        assert read_results(directory) == recorded.results
        for _ in range(2):  # The second pass replaces every file, and reads the row cache.
            settings = SETTINGS | {"data.cache": str(tmp_path / "cache")}
            dlfm.train(settings, root / "log.csv", out=directory, overwrite=True)
            dlfm.save_model(dlfm.load_model(directory), directory / "model.safetensors")
            dlfm.export(directory, root / "export.safetensors")
            assert dlfm.predict_file(root / "export.safetensors", root / "log.csv", root / "pctr.csv")["rows"] == 1280
    assert {name for name in read_tree(directory) if name != ".dlfm-lock"} == recorded.trees[-1].keys()
    assert list((tmp_path / "cache").iterdir())


def test_package_names_no_posix_only_module_function_or_signal():
    forbidden_names = {
        f"{module.__name__}.{name}" for module, names in POSIX_ATTRIBUTES.items() for name in names.split()
    }
    used_names = set()
    for path in Path(dlfm.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                used_names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                used_names.update([node.module], (f"{node.module}.{alias.name}" for alias in node.names))
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                used_names.add(f"{node.value.id}.{node.attr}")
    assert "signal.SIGTERM" in used_names
    assert used_names & (forbidden_names | set(POSIX_MODULES)) == set()


@pytest.mark.parametrize("is_on_drive", [False, True])
def test_live_process_excludes_others_until_it_is_killed(is_on_drive, tmp_path, monkeypatch):
    code = "import pathlib, sys\nfrom dlfm_jax.storage.run_lock import own_directory\n"
    code += "with own_directory(pathlib.Path(sys.argv[1])):\n    print(flush=True)\n    input()"
    directory = tmp_path / "run"
    if not is_on_drive:  # The lock in the run directory does not need a common temporary directory.
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with (
        subprocess.Popen(
            [sys.executable, "-c", code, directory], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as owner,
        mount_drive(directory, renames_files=True) if is_on_drive else nullcontext(),
    ):
        owner.stdout.readline()
        with pytest.raises(DlfmError, match=f"Process {owner.pid} is still training"):
            dlfm.train(SETTINGS, ROWS, out=directory, overwrite=True)
        owner.kill()
        owner.wait()
        with own_directory(directory):
            pass
    assert list(directory.iterdir()) == []


def test_deleted_files_are_emptied_unless_linked(tmp_path):
    directory = write_tree(tmp_path / "checkpoint", {"plain": b"x", "hard": b"x"})
    (tmp_path / "target").write_bytes(b"x")
    (directory / "soft").symlink_to(tmp_path / "target")
    (tmp_path / "backup").hardlink_to(directory / "hard")
    with (directory / "plain").open("rb") as trashed_file:
        delete_directory(directory)
        assert trashed_file.read() == b""
    assert read_tree(tmp_path) == {"target": b"x", "backup": b"x"}
