import os

import polars as pl
import pytest

from dlfm_jax import DlfmError

from preparation import fit_fields, prepare_log
from small import LOG

ROW_INDEX = pl.int_range(pl.len())
UNIQUE_ID_LOG = LOG.with_columns(request=pl.format("r{}", ROW_INDEX % 5900))


def test_valid_log_has_no_warning_despite_rare_clicks_or_numeric_fields():
    rare_clicks = LOG.with_columns(label=(ROW_INDEX % 1000 == 7))
    numeric_field = LOG.with_columns(price=ROW_INDEX / 7)
    assert [prepare_log(log).warnings for log in (LOG, rare_clicks, numeric_field, LOG.head(10))] == [[]] * 4


@pytest.mark.parametrize("settings", [{}, {"data__min_count": 5}, {"data__hash_bits": 20}], ids=str)
def test_warning_names_column_that_is_unique_to_each_row(settings):
    [warning] = prepare_log(UNIQUE_ID_LOG, **settings).warnings
    assert "'request' is unique" in warning


def test_unique_column_keeps_only_repeated_values_unless_declared_categorical():
    assert len(fit_fields(UNIQUE_ID_LOG)["request"].values) == 100
    assert len(fit_fields(UNIQUE_ID_LOG, data__categorical="request")["request"].values) == 5900


def test_multi_value_field_without_separator_causes_warning():
    log = LOG.with_columns(tags=pl.format("{};{}", "site", "ad"))
    [warning] = prepare_log(log, data__multi="tags").warnings
    assert "data.multi_separator" in warning
    assert prepare_log(log, data__multi="tags", data__multi_separator=";").warnings == []


def test_misaligned_libsvm_positions_are_refused_unless_requested(tmp_path):
    path = tmp_path / "a.svm"
    path.write_text("1 1:1 5:1 9:1\n0 2:1 9:1\n")
    with pytest.raises(DlfmError, match=r"differ in length.*data\.libsvm_fields"):
        prepare_log(path, model__kind="ffm")
    assert "differ in length" in prepare_log(path, model__kind="ffm", data__libsvm_fields="position").warnings[0]
    assert prepare_log(path).warnings == []
    path.write_text("1 1:1 5:1 9:1\n0 2:1 6:1\n")
    assert prepare_log(path, model__kind="ffm").warnings == []


@pytest.fixture
def day_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "days.parquet").mkdir()
    for day, rows in enumerate(LOG[:300].iter_slices(100)):
        rows.write_parquet(tmp_path / f"days.parquet/day{day}.parquet")
    (tmp_path / "symbolic.parquet").symlink_to("days.parquet/day2.parquet")
    os.link("days.parquet/day2.parquet", "hard.parquet")


@pytest.mark.usefixtures("day_directory")
@pytest.mark.parametrize(
    ("train", "key", "held_out"),
    [
        ("days.parquet/*", "test", "days.parquet/day2.parquet"),
        ("days.parquet/*", "test", "days.parquet/*"),
        ("days.parquet", "valid", "./days.parquet/../days.parquet/day2.parquet"),
        ("days.parquet/day*", "valid", "symbolic.parquet"),
        (["days.parquet/day0.parquet", "hard.parquet"], "test", "days.parquet/day2.parquet"),
    ],
)
def test_held_out_file_among_training_files_is_refused(train, key, held_out):
    with pytest.raises(DlfmError, match=rf"parquet is in both data\.train and data\.{key}"):
        prepare_log(None, data__train=train, **{f"data__{key}": held_out})


@pytest.mark.usefixtures("day_directory")
def test_disjoint_files_and_deliberately_equal_files_train():
    assert prepare_log(None, data__train="days.parquet/day[01]*", data__test="hard.parquet").warnings == []
    [warning] = prepare_log(None, data__train="hard.parquet", data__test="hard.parquet").warnings
    assert "data.test equals data.train" in warning
