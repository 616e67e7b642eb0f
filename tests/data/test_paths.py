"""Directories, globs, Hive partitions and pipes."""

import gc
import gzip
import io
import os
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dlfm_jax import DlfmError, load_config
from dlfm_jax.data import Memo, SourceOptions, open_log, open_logs

from logs import read_cells

SITES = ["a b/c", None, "007", "x=y"]


@pytest.fixture
def partitioned_directory(tmp_path):
    pq.write_to_dataset(pa.table({"site": SITES, "label": [0, 1, 2, 3]}), tmp_path / "log", ["site"])
    (tmp_path / "log/_SUCCESS").touch()
    (tmp_path / "log/_temporary").mkdir()
    pq.write_table(pa.table({"label": [9]}), tmp_path / "log/_temporary/part-0.parquet")
    return tmp_path / "log"


def pipe_to_standard_input(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.parquet", "site=*/*", None])
def test_hive_partitions_are_decoded(partitioned_directory, pattern):
    files = list(partitioned_directory.glob("site=*/*"))
    log = open_log(files if pattern is None else partitioned_directory / pattern)
    rows = sorted(zip(read_cells(log, "label"), read_cells(log, "site"), strict=True))
    assert rows == [(str(index), site or "") for index, site in enumerate(SITES)]


def test_single_partition_has_its_column_only_if_expected(partitioned_directory):
    assert open_log(partitioned_directory / "site=007").column_names == ["label"]
    paths = {"train": partitioned_directory / "site=[ax]*", "test": partitioned_directory / "site=007"}
    config = load_config({f"data.{name}": str(path) for name, path in paths.items()})
    assert read_cells(open_logs(config, config.data, {})["test"], "site") == ["007"]


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize("suffix", ["", ".csv", ".csv.gz"])
def test_spark_directory_of_text_parts_is_read(tmp_path, pattern, suffix):
    (tmp_path / "day=1").mkdir()
    for number, content in [(10, b"label,ad\n0,b\n"), (2, b"label,ad\n1,a\n"), (3, b"")]:
        (tmp_path / f"day=1/part-{number}{suffix}").write_bytes(gzip.compress(content) if "gz" in suffix else content)
    for name in ("_SUCCESS", "_committed_1", "day=1/.part-2.crc"):
        (tmp_path / name).write_text("{}")
    log = open_log(tmp_path / pattern)
    assert (read_cells(log, "ad"), read_cells(log, "day")) == (["a", "b"], ["1", "1"])


def test_parquet_part_needs_no_suffix(tmp_path):
    pq.write_table(pa.table({"ad": ["a"]}), tmp_path / "000000_0")
    assert read_cells(open_log(tmp_path), "ad") == ["a"]


def test_glob_keeps_data_file_whose_name_starts_with_underscore(tmp_path):
    (tmp_path / "_extra.csv").write_text("ad\na\n")
    assert len(open_log(tmp_path / "*.csv")) == 1
    with pytest.raises(DlfmError, match="has no data files"):
        open_log(tmp_path)


@pytest.mark.parametrize("pattern", ["", "*", "**/*.parquet", "site=007"])
@pytest.mark.parametrize(
    ("metadata_path", "name"),
    [("_delta_log/0.json", "Delta"), (".hoodie/0.commit", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_versioned_table_is_rejected_by_name(partitioned_directory, pattern, metadata_path, name):
    (partitioned_directory / metadata_path).parent.mkdir()
    (partitioned_directory / metadata_path).write_text("{}")
    with pytest.raises(DlfmError, match=name):
        open_log(partitioned_directory / pattern)


@pytest.mark.parametrize("path", ["-", "/dev/stdin"])
@pytest.mark.parametrize(
    ("file_format", "content"),
    [("csv", b"label,ad\n1,a\n0,b"), ("vw", b"1 |a b\n0 |a c"), ("libffm", b"1 0:1:1\n0"), ("libsvm", b"1 1:1\n0")],
)
def test_standard_input_can_be_read_repeatedly(monkeypatch, path, file_format, content):
    pipe_to_standard_input(monkeypatch, content)
    log = open_log(path)
    assert (log.format, str(log)) == (file_format, "standard input")
    assert read_cells(log, "label") == read_cells(log, "label") == ["1", "0"]


def test_memo_keeps_pipe_until_it_is_released(monkeypatch):
    pipe_to_standard_input(monkeypatch, b"label\n1\n")
    memo = Memo()
    logs = [open_log("-", SourceOptions(records=records), memo=memo) for records in ("all", "valid")]
    assert list(map(len, logs)) == [1, 1]
    copy_path = logs[0].sources[0].path
    del logs, memo
    gc.collect()
    assert not copy_path.parent.exists()


def test_error_names_standard_input_and_line(monkeypatch):
    pipe_to_standard_input(monkeypatch, b"label,ad\n1,a\n0\n")
    with pytest.raises(DlfmError, match=r"^standard input, line 3"):
        len(open_log("-"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_read_with_its_suffixes(tmp_path):
    path = tmp_path / "log.csv.gz"
    os.mkfifo(path)
    writer = threading.Thread(target=path.write_bytes, args=[gzip.compress(b"ad\na\n")], daemon=True)
    writer.start()
    assert read_cells(open_log(path), "ad") == ["a"]
    writer.join()
