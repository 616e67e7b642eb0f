"""The same rows train the same model, whatever their format and whether or not they are cached."""

import gzip
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.data import cache, spool
from dlfm_jax.data.formats import avazu, csv, text

from small import LOG

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
ROWS = LOG.select("label", "user", "site", "ad")
LINE_TEMPLATES = {
    "ffm": "{} 0:{}:1 1:{}:1 2:{}:1",
    "libsvm": "{} {}:1 100{}:1.0 200{}:1",
    "vw": "{} |a {} |b {} |c {}",
}


def format_lines(template, rows=ROWS):
    return [template.format(*row) + "\n" for row in rows.iter_rows()]


@pytest.fixture(scope="module")
def reference_run():
    return dlfm.train({}, ROWS)


@pytest.fixture
def csv_path(tmp_path):
    (tmp_path / "data").mkdir()
    ROWS.write_csv(tmp_path / "data/log.csv")
    return tmp_path / "data/log.csv"


@pytest.mark.parametrize("suffix", LINE_TEMPLATES)
def test_gzipped_token_files_train_same_model_as_table(reference_run, tmp_path, suffix):
    lines = format_lines(LINE_TEMPLATES[suffix])
    for day, day_lines in ((2, lines[:2500]), (10, lines[2500:])):
        (tmp_path / f"day{day}.{suffix}.gz").write_bytes(gzip.compress("".join(day_lines).encode()))
    run = dlfm.train({"model.kind": "ffm"}, tmp_path / "day*")
    np.testing.assert_array_equal(run.progressive, reference_run.progressive)
    assert run.summary["warnings"] == []

    dlfm.save_model(run.model, tmp_path / "model")
    (tmp_path / "unlabelled.txt").write_text("\n".join(line[2:] for line in lines[:5]))
    expected = dlfm.predict(reference_run.model, ROWS[:5])
    np.testing.assert_allclose(dlfm.predict(tmp_path / "model", tmp_path / "unlabelled.txt"), expected, 1e-6)

    (tmp_path / "other.vw").write_text("1 |x a\n")
    with pytest.raises(DlfmError, match="none of the model's fields"):
        dlfm.predict(run.model, tmp_path / "other.vw")
    with pytest.raises(DlfmError, match="no column 'user'"):
        dlfm.predict(reference_run.model, tmp_path / "day*")


def test_numpy_arrays_train_same_model_as_table(reference_run):
    matrix = ROWS.to_numpy().astype(float)
    np.testing.assert_array_equal(dlfm.train({}, (matrix[:, 1:], matrix[:, 0])).progressive, reference_run.progressive)


@pytest.mark.parametrize("labels", [("-1", "+1"), ("0.0", "1.0"), ("FALSE", "true")], ids="/".join)
def test_spreadsheet_export_trains_same_model_as_table(reference_run, tmp_path, labels):
    rows = ROWS.with_columns(pl.col("label").replace_strict([0, 1], labels))
    records = "".join(format_lines('{}; {}.0 ;"{}";{} ', rows)).rstrip()
    path = tmp_path / "LOG.CSV"
    path.write_text("Clicks, 2024\n\nLabel; USER;Site;Ad\n;;;\n" + records, "utf-16", newline="\r\n")
    with patch.object(text, "BLOCK_SIZE", 10_000):
        run = dlfm.train({"data.encoding": "utf-16"}, path)
    np.testing.assert_array_equal(run.progressive, reference_run.progressive)
    assert dlfm.evaluate(run.model, path)["logloss"] == dlfm.evaluate(reference_run.model, ROWS)["logloss"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_run_is_identical_with_cold_warm_disabled_or_full_cache(csv_path, tmp_path, shuffle):
    settings = {
        "data.split": [0.8, 0.1, 0.1],
        "train.epochs": 2,
        "train.shuffle": shuffle,
        "data.cache": tmp_path / "cache",
    }
    cold_run = dlfm.train(settings, csv_path)
    with patch.object(csv, "_parse_block", side_effect=AssertionError("parsed again")):
        warm_run = dlfm.train(settings, csv_path)
    with (
        patch.object(cache, "MAX_MEMORY_BYTES", 0),
        patch.object(text, "BLOCK_SIZE", 9000),
        patch.object(spool, "MAX_SORT_BYTES", 9000),
    ):
        uncached_run = dlfm.train(settings | {"data.cache": False}, csv_path)
        full_cache_run = dlfm.train(settings | {"data.cache": tmp_path / "full", "data.cache_size": 0}, csv_path)
    for run in (warm_run, uncached_run, full_cache_run):
        np.testing.assert_array_equal(run.progressive, cold_run.progressive)
        assert run.summary["test"] == cold_run.summary["test"]
    assert list(csv_path.parent.iterdir()) == [csv_path]
    assert list((tmp_path / "full").iterdir()) == []


def test_cache_misses_after_settings_change_or_content_change_with_same_size_and_mtime(csv_path, reference_run):
    first_run = dlfm.train({}, csv_path)
    original_status = csv_path.stat()
    flipped_rows = ROWS.with_columns(label=1 - pl.col("label"))
    flipped_rows.write_csv(csv_path)
    os.utime(csv_path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    np.testing.assert_array_equal(first_run.progressive, reference_run.progressive)
    np.testing.assert_array_equal(dlfm.train({}, csv_path).progressive, dlfm.train({}, flipped_rows).progressive)
    assert dlfm.train({"data.hash_bits": 20}, csv_path).model.fields[0].hash_bits == 20


def test_shuffled_split_uses_each_row_once():
    log = ROWS.with_columns(site=pl.int_range(pl.len()) // 1000, w=pl.int_range(pl.len()))
    summary = dlfm.train({"train.shuffle": True, "data.split": [0.8, 0, 0.2], "data.ignore": "w"}, log).summary
    assert summary["progressive"]["rows"] == 4800
    assert summary["test"]["rows"] == 1200
    assert summary["test"]["unseen"]["site"] == 0


def test_invalid_held_out_row_raises_before_training(csv_path):
    csv_path.write_text(csv_path.read_text() + "\nyes,1,1,1\n")
    events = []
    with pytest.raises(DlfmError, match=r"log.csv, line 6003, column 'label': 'yes'"):
        dlfm.train({"data.split": [0.9, 0, 0.1], "train.shuffle": True}, csv_path, callback=events.append)
    assert [type(event).__name__ for event in events] == ["Reading"]


def test_vw_weights_are_applied_and_tags_are_passed_through(tmp_path):
    rows = ROWS.with_columns(w=1 + pl.col("site"), tag=pl.format("r{}", pl.int_range(pl.len())))
    path = tmp_path / "a.vw"
    path.write_text("".join(format_lines("{0} {4} {5}|a {1} |b {2} |c {3}", rows)))
    run = dlfm.train({}, path)
    np.testing.assert_array_equal(run.progressive, dlfm.train({"data.weight": "w"}, rows.drop("tag")).progressive)
    assert dlfm.predict_table(run.model, path, keep=["tag"])["tag"].to_pylist() == rows["tag"].to_list()


@pytest.mark.slow
def test_libsvm_defaults_to_fm_and_trains_despite_huge_values_zeros_and_long_rows(tmp_path):
    lines = [
        f"{line[:-1]} 9000:{50_000 + index}\n" for index, line in enumerate(format_lines(LINE_TEMPLATES["libsvm"]))
    ]
    long_line = "1 " + " ".join(f"{10_000 + index}:1" for index in range(1700)) + "\n"
    lines[100:103] = ["1\n", "0 1:0 2:0\n", long_line]
    (tmp_path / "a.svm").write_text("".join(lines))
    run = dlfm.train({}, tmp_path / "a.svm", out=tmp_path / "run")
    assert run.model.config.model.kind == "fm"
    assert run.model.fields[0].size == 1 + 76 + 1 + 1700
    assert dlfm.evaluate(tmp_path / "run", tmp_path / "a.svm")["normalized_entropy"] < 0.92


@pytest.mark.slow
def test_warm_start_keeps_missing_token_field_and_adds_new_one(tmp_path):
    (tmp_path / "1.vw").write_text("".join(format_lines(LINE_TEMPLATES["vw"])))
    (tmp_path / "2.vw").write_text("".join(format_lines("{} |a {} |d {} |c new{}")))
    run = dlfm.train({}, tmp_path / "2.vw", init_from=dlfm.train({}, tmp_path / "1.vw").model)
    assert run.summary["inherited"]["fields"] == {"kept": ["a", "b", "c"], "added": ["d"], "dropped": []}
    assert run.summary["inherited"]["values"] == {"kept": 76, "added": 36, "dropped": 0}


@pytest.mark.slow
def test_criteo_avazu_and_movielens_configs_train_and_score_their_test_files(tmp_path):
    criteo_template = "\t".join(["{0}", "{1}", "", *["{2}"] * 11, "{3:08x}", *["12e45678"] * 24, ""])
    criteo_lines = format_lines(criteo_template, ROWS[:600])
    avazu_header = ",".join(avazu.COLUMNS)
    avazu_template = ",".join(["1844674407370955{1:04}", "1410210{2}", "{3}", *["x"] * 20, "{0}"])
    avazu_lines = format_lines(avazu_template, ROWS[:600])
    movielens_lines = format_lines("{1},{3},1999,Drama|War,5,{0}", ROWS[:600])
    movielens_text = "user,movie,release_year,genres,timestamp,label\n" + "".join(movielens_lines)
    texts_by_config = {
        "criteo": ("".join(criteo_lines), "".join(line[2:] for line in criteo_lines)),
        "avazu": (
            f"{avazu_header},click\n" + "".join(avazu_lines),
            f"{avazu_header}\n" + "".join(line[:-3] + "\n" for line in avazu_lines),
        ),
        "movielens": (movielens_text, movielens_text),
    }
    vocabularies = {}
    for name, (train_text, test_text) in texts_by_config.items():
        (tmp_path / "train").write_text(train_text)
        (tmp_path / "test").write_text(test_text)
        model = dlfm.train(CONFIG_DIRECTORY / f"{name}.yaml", tmp_path / "train").model
        np.testing.assert_array_equal(dlfm.predict(model, tmp_path / "test"), dlfm.predict(model, tmp_path / "train"))
        vocabularies[name] = {field.name: field.values.to_pylist() for field in model.fields}
    assert len(vocabularies["criteo"]) == 39
    assert vocabularies["criteo"]["C2"] == ["12e45678"]
    assert vocabularies["criteo"]["C26"] == [""]
    assert set(vocabularies["criteo"]["I3"]) == {"0", "1", "2", "log1", "log2"}
    assert set(vocabularies["avazu"]) ^ set(avazu.COLUMNS) == {"id", "hour", "hour_of_day", "weekday"}
    assert vocabularies["avazu"]["weekday"] == ["1"]
    assert vocabularies["movielens"]["genres"] == ["Drama", "War"]
