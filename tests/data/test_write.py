"""Writing tables."""

import csv

import pyarrow as pa
import pytest

from dlfm_jax.atomic_write import replace_atomically
from dlfm_jax.data import SourceOptions, open_log, write_table

from logs import read_cells


@pytest.mark.parametrize("text_type", [pa.large_string(), pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_spreadsheet_formulas_are_escaped(tmp_path, text_type):
    formulas = ["=1+1", "@SUM(A1)", "-2+3*cmd|' /C calc'!A0", " =A1", "+A1", "-2-3", "-name", "@name", "\t+A1"]
    literals = ["-7", "-aB_9==", "a=b", "+1.5e-3", "-12,34", "-"]
    write_table(pa.table({"=name": pa.array(formulas + literals, text_type)}), tmp_path / "out.csv")
    with open(tmp_path / "out.csv") as file:
        assert [cell for [cell] in csv.reader(file)] == ["'" + cell for cell in ["=name", *formulas]] + literals


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz", "new/directory/out.parquet"])
def test_written_table_round_trips(tmp_path, name):
    write_table(pa.table({"a,b": ["x\ty"], "p": [0.1234567890123456]}), tmp_path / name)
    log = open_log(tmp_path / name, SourceOptions(expected_columns=("p",)))
    assert {name: read_cells(log, name) for name in log.column_names} == {
        "a,b": ["x\ty"],
        "p": ["0.1234567890123456"],
    }


def test_failed_write_keeps_old_file_and_removes_temporary_file(tmp_path):
    def fail_during_write():
        with replace_atomically(tmp_path / "out") as temporary_path:
            temporary_path.write_text("half")
            raise OSError("disk full")

    (tmp_path / "out").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        fail_during_write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
