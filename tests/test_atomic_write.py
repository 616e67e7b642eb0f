"""A write that fails or is killed leaves the earlier file whole, and its error names the file."""

import errno
import re
import subprocess
import sys

import pyarrow as pa
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.atomic_write import replace_atomically, write_text_atomically
from dlfm_jax.data import Spool, write_table

from file_systems import limit_file_size, make_read_only, read_tree
from small import LOG

ROWS = LOG[:1280]
SETTINGS = {"optimizer.learning_rate": 0.05, "search.cycle": 320, "train.epochs": 1}
WRITERS = {
    "saved.safetensors": lambda run, path: dlfm.save_model(run.model, path),
    "export.safetensors": lambda run, path: dlfm.export(run.model, path),
    "pctr.csv": lambda run, path: dlfm.predict_file(run.model, ROWS, path),
    "pctr.csv.gz": lambda run, path: dlfm.predict_file(run.model, ROWS, path),
    "pctr.parquet": lambda run, path: dlfm.predict_file(run.model, ROWS, path),
    "log.tsv": lambda run, path: write_table(ROWS.to_arrow(), path),
}


@pytest.fixture(scope="module")
def run():
    return dlfm.train(SETTINGS, ROWS)


@pytest.mark.parametrize("name", WRITERS)
def test_full_or_read_only_disk_leaves_earlier_file_and_is_reported_by_name(run, name, tmp_path):
    path = tmp_path / name
    WRITERS[name](run, path)
    files = read_tree(tmp_path)
    for failure, cause in [
        (limit_file_size(100), "too large"),
        (limit_file_size(len(files[name]) - 1), "too large"),
        (make_read_only(tmp_path), "Read-only"),
    ]:
        with pytest.raises(OSError, match=f"^Cannot write {re.escape(str(path))}: .*{cause}"), failure:
            WRITERS[name](run, path)
        assert read_tree(tmp_path) == files


def test_failed_overwrite_leaves_finished_run_and_can_be_resumed(tmp_path):
    dlfm.train(SETTINGS, ROWS, out=tmp_path)
    files = read_tree(tmp_path)
    settings = SETTINGS | {"train.seed": 1}
    for failure in (make_read_only(tmp_path), limit_file_size(100)):
        with pytest.raises(DlfmError, match="Cannot write a run to"), failure:
            dlfm.train(settings, ROWS, out=tmp_path, overwrite=True)
        assert read_tree(tmp_path) == files
    with pytest.raises(OSError, match=r"Cannot write .*model\.safetensors: .*--resume"), limit_file_size(2000):
        dlfm.train(settings, ROWS, out=tmp_path, overwrite=True)
    assert files.items() <= read_tree(tmp_path).items()
    assert dlfm.train(None, ROWS, out=tmp_path, resume=True).model.config.train.seed == 1
    with make_read_only(tmp_path):
        assert dlfm.train(out=tmp_path, resume=True).model.config.train.seed == 1


def test_full_temporary_directory_is_reported_as_such(tmp_path):
    with (
        pytest.raises(OSError, match=r"^Cannot write a temporary file in .*TMPDIR"),
        replace_atomically(tmp_path / "output"),
        limit_file_size(100),
    ):
        Spool(max_memory_bytes=1).append(pa.table({"x": range(1000)}))


def test_read_error_during_write_is_not_reported_as_write_error(tmp_path):
    with pytest.raises(FileNotFoundError) as raised, replace_atomically(tmp_path / "output"):
        (tmp_path / "input").read_bytes()
    assert (raised.value.errno, list(tmp_path.iterdir())) == (errno.ENOENT, [])


def test_process_killed_during_write_leaves_earlier_file(tmp_path):
    path = tmp_path / "output"
    write_text_atomically(path, "earlier")
    code = "import os, pathlib, sys\nfrom dlfm_jax.atomic_write import replace_atomically\n"
    code += "with replace_atomically(pathlib.Path(sys.argv[1])) as path:\n    path.write_text('ha')\n    os._exit(9)"
    assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode == 9
    assert path.read_text() == "earlier"
