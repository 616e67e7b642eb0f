"""Empty records, rows of totals, and the count of a run's records."""

import io
from unittest.mock import patch

import pandas as pd
import pytest

from dlfm_jax import load_config
from dlfm_jax.data import SourceOptions, count_records, open_log, open_logs, prepare_data, resolve_data_config
from dlfm_jax.data.formats import csv, text

from logs import read_cells, write_and_open_log

HEADER = "site,ad,label,views\n"
RECORDS = "".join(f"s{index % 3},a{index % 5},{index % 2},{10 + index % 4}\n" for index in range(40))
"""Their labels add up to 20, and their views to 460."""


@pytest.mark.parametrize(("records", "expected"), [("all", "_a_b_"), ("indexed", "_a_b_"), ("valid", "ab")])
def test_empty_records_are_kept_or_counted(tmp_path, records, expected):
    content = 'label,ad\n,\n1,a\n\n"", \n0,b\n,\n'
    frame = pd.read_csv(io.StringIO(content))
    for log in (
        write_and_open_log(tmp_path, content, records=records),
        open_log(frame, SourceOptions(records=records)),
    ):
        assert "".join(cell or "_" for cell in read_cells(log, "ad")) == expected
        assert log.skipped_counts == {"empty": 5 - len(expected), "totals": 0}


def test_filtered_record_keeps_its_line(tmp_path):
    [chunk] = write_and_open_log(tmp_path, "label,ad\n,\n1,a\n,\n0,b\n").read_chunks()
    assert chunk.filter_rows(chunk.get_column("ad").codes == 1).locate_row(0).endswith("line 5")


@pytest.mark.parametrize("block_size", [64, 1 << 16])
@pytest.mark.parametrize(
    "totals",
    [
        "Total,,20,460",
        "Grand Total,Grand Total,20,460",
        "Gesamt,EUR,20,460",
        ",,20,460",
        "TOTAL:,,,",
        "Total,40,0.5,11.5",
        "Total: Search,--,7,99\nTotal: Account,--,30,700",
        "Total,,20,460\n,,,\n",
    ],
)
def test_last_rows_of_totals_are_left_out_with_warning(tmp_path, totals, block_size):
    with patch.object(text, "BLOCK_SIZE", block_size):
        log = write_and_open_log(tmp_path, HEADER + RECORDS + totals)
        assert len(read_cells(log, "ad")) == 40
    assert log.warnings[0] == f"{tmp_path / 'log.csv'}, line 42 is a row of totals, so it is left out."
    assert len(open_log(pd.read_csv(tmp_path / "log.csv"), SourceOptions(records="valid"))) == 40


@pytest.mark.parametrize("record", ["Total,a1,1,12", "Total,Total,1,900", "Total,,1,x", "s1,,1,900", "s1,a1,1,460"])
def test_record_with_one_sign_of_totals_is_data(tmp_path, record):
    log = write_and_open_log(tmp_path, HEADER + RECORDS + record)
    assert (len(log), log.warnings) == (41, [])


@pytest.mark.parametrize(("records", "expected"), [("all", (41, 41)), ("indexed", (41, 40)), ("valid", (40, 40))])
def test_totals_are_left_out_only_where_no_index_changes(tmp_path, records, expected):
    contents = (f"{HEADER},,20,460\n{RECORDS}", f"{HEADER}{RECORDS},,20,460\n")
    assert tuple(len(write_and_open_log(tmp_path, content, records=records)) for content in contents) == expected


def test_every_record_is_counted_also_from_cache(tmp_path):
    (tmp_path / "train.csv").write_text(f"{HEADER},,,\n{RECORDS}Total,,20,460\n")
    (tmp_path / "test.csv").write_text(f"{HEADER}{RECORDS},,,\n")
    paths = {f"data.{name}": str(tmp_path / f"{name}.csv") for name in ("train", "test")}
    settings = {"data.cache": str(tmp_path / "cache"), "data.split": [0.8, 0.2], "data.window": [0.25, 1]}
    config = load_config(paths | settings | {"model.kind": "lr"})

    def prepare_and_count():
        logs = open_logs(config, config.data, {})
        return count_records(prepare_data(resolve_data_config(config, logs), logs).splits)

    skipped = {"empty": 2, "totals": 1, "outside_window": 10}
    expected = {"read": 83, "trained": 24, "valid": 6, "test": 40, "skipped": skipped}
    assert prepare_and_count() == expected
    with patch.object(csv, "read_record_blocks", side_effect=AssertionError("the file was parsed")):
        assert prepare_and_count() == expected


def test_small_table_with_chance_sum_keeps_its_last_record():
    assert len(open_log({"id": [1, 2, 3], "geo": ["a", "b", None]}, SourceOptions(records="valid"))) == 3
