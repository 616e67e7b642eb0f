"""Each file format, and format detection."""

import csv
import gzip
import io
import tarfile
import zipfile
from typing import get_args
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax import DlfmError
from dlfm_jax.config import Format
from dlfm_jax.data import open_log
from dlfm_jax.data.formats import avazu, criteo, text
from dlfm_jax.data.formats.registry import FORMATS
from dlfm_jax.data.numbers import validate_labels
from dlfm_jax.data.source import MAX_LINE_LENGTH

from logs import read_cells, read_tokens, write_and_open_log

CRITEO_RECORD = "\t".join(["1", "5", "", *["0"] * 11, "12e45678", *["00000007"] * 23, "", ""])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


def test_every_configurable_format_has_reader():
    assert set(FORMATS) == set(get_args(Format))


def test_libffm_accepts_unsorted_repeated_and_absent_fields_and_large_ids(directory):
    log = write_and_open_log(directory, "1 10:7:1 2:99999999999999999999:0.5 10:8:2\n\n-1 2:7:1\n+1\n", "a.ffm")
    assert log.column_names == ["2", "10", "label"]
    assert read_cells(log, "label") == ["1", "-1", "+1"]
    assert read_tokens(log, "10") == [[("7", 1), ("8", 2)], [], []]
    assert read_tokens(log, "2") == [[("99999999999999999999", 0.5)], [("7", 1)], []]
    assert read_tokens(write_and_open_log(directory, "0:3:1 1:4:1\n", "a.ffm"), "0") == [[("3", 1)]]


LIBSVM_TEXT = "# a comment line\n1 qid:4 3:1 12:0.25 # first\n0\n0 qid:5 4:1 10:2\n"


def test_libsvm_maps_indices_to_one_field_or_by_position_or_range(directory):
    log = write_and_open_log(directory, LIBSVM_TEXT, "a.libsvm")
    assert (read_cells(log, "label"), read_cells(log, "qid")) == (["1", "0", "0"], ["4", "", "5"])
    assert read_tokens(log, "features") == [[("3", 1), ("12", 0.25)], [], [("4", 1), ("10", 2)]]
    by_position = write_and_open_log(directory, LIBSVM_TEXT, "a.libsvm", index_fields="position")
    by_range = write_and_open_log(directory, LIBSVM_TEXT, "b.libsvm", index_fields={"user": [0, 9], "ad": [10, 12]})
    assert read_tokens(by_position, "1") == read_tokens(by_range, "ad") == [[("12", 0.25)], [], [("10", 2)]]
    with pytest.raises(DlfmError, match="line 2: '12' is an index in none of the ranges"):
        len(write_and_open_log(directory, LIBSVM_TEXT, "a.libsvm", index_fields={"user": [0, 11]}))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("1 ", ("1", "1", "")),
        ("1", ("", "1", "1")),
        ("", ("", "1", "")),
        ("-1 0.5 ", ("-1", "0.5", "")),
        ("1 2", ("1", "1", "2")),
        ("1 2 row7", ("1", "2", "row7")),
        ("1 'row7 ", ("1", "1", "row7")),
        ("'7", ("", "1", "7")),
    ],
)
def test_vw_tag_is_adjacent_to_bar_or_starts_with_apostrophe(directory, header, expected):
    log = write_and_open_log(directory, f"{header}|u a\n", "a.vw")
    assert tuple(read_cells(log, name)[0] for name in ("label", "weight", "tag")) == expected


def test_vw_namespaces_keep_full_names_and_may_be_repeated_scaled_or_empty(directory):
    log = write_and_open_log(
        directory, "1 |user:2 a b:0.25 |url c|user d |U e |empty\n0 | f :3 |tag g |user\n1\n", "a.vw"
    )
    assert log.column_names == ["U", "label", "url", "user", "|", "|tag"]
    assert read_tokens(log, "user") == [[("a", 2), ("b", 0.5), ("d", 1)], [], []]
    assert [read_tokens(log, name)[1] for name in ("|", "|tag", "u")] == [[("f", 1), (":1", 3)], [("g", 1)], []]
    assert read_cells(log, "label") == ["1", "0", "1"]


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("a.ffm", "1 0:1", "'0:1' is not field:feature:value"),
        ("a.ffm", "1 0:1:nan", "'0:1:nan' is not field"),
        ("a.ffm", "1 0:1:1e99", "'0:1:1e99' is not field"),
        ("a.ffm", "1 x:1:1", "'x:1:1' is not field"),
        ("a.ffm", "1 0::1", "'0::1' is not field"),
        ("a.ffm", "2 0:1:1", "'2' is not a label"),
        ("a.ffm", "0:1:1", "an empty cell is not a label"),
        ("a.ffm", " ".join(["1", *(f"{n}:1:1" for n in range(300))]), "more than 256 fields"),
        ("a.svm", "1" + " 3:1" * 8193, "8,193 tokens, and the limit is 8,192"),
        ("a.svm", "1 3:one", "'3:one' is not index:value"),
        ("a.svm", "1 3", "'3' is not index:value"),
        ("a.vw", "1 |a x:inf", "'x:inf' is not name:value"),
        ("a.vw", "1 |a:big x", r"'\|a:big' is not name:value"),
        ("a.vw", "1 2 0.5 |a x", "'1 2 0.5 ' has a base prediction"),
        ("a.vw", "label,user", "'label,user ' is not"),
        ("a.vw", "1 |a " + "x" * MAX_LINE_LENGTH, "longer than 4,194,304 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_record_is_reported_with_its_line(directory, name, line, message):
    with pytest.raises(DlfmError, match=f"{name}, line 3\\b.*{message}"):
        list(validate_labels(write_and_open_log(directory, f"1\n\n{line}\n1\n", name).read_chunks(), "label"))


def test_criteo_file_has_no_header_and_may_omit_label(directory):
    train = write_and_open_log(directory, CRITEO_RECORD + "\n", "train.txt")
    test = write_and_open_log(directory, CRITEO_RECORD[2:] + "\r\n", "test.tsv")
    assert (train.format, train.column_names[0], test.column_names[0]) == ("criteo", "label", "I1")
    for log in (train, test):
        first_row = [read_cells(log, name)[0] for name in ("I1", "I2", "C1", "C2", "C26")]
        assert first_row == ["5", "", "12e45678", "00000007", ""]
    with pytest.raises(DlfmError, match="line 2: 38 cells, but the file has 40 columns"):
        read_cells(write_and_open_log(directory, f"{CRITEO_RECORD}\n{CRITEO_RECORD.rstrip()}\n", "train.txt"), "C1")


@pytest.mark.parametrize(("count", "expected"), [("5", "criteo"), ("5.0", "criteo"), ("0.25", "csv")])
def test_criteo_header_selects_preset_unless_counts_are_preprocessed(directory, count, expected):
    rows = [["id", *criteo.COLUMNS], ["7", "1", count, *CRITEO_RECORD.split("\t")[2:]]]
    log = write_and_open_log(directory, "Day 1\n" + "\n".join(map(",".join, rows)).lower())
    assert (log.format, len(log), read_cells(log, "C1")) == (expected, 1, ["12e45678"])


def test_avazu_keeps_empty_record_for_prediction(directory):
    rows = [avazu.COLUMNS, [""] * 23, ["1", "14102623", *["x"] * 21]]
    content = "\n".join(map(",".join, rows))
    assert read_cells(write_and_open_log(directory, content, records="all"), "weekday") == ["", "6"]
    assert read_cells(write_and_open_log(directory, content), "weekday") == ["6"]


@pytest.mark.parametrize(
    ("name", "member", "message"),
    [
        ("a.zip", "log.csv", "is a zip archive"),
        ("a.csv", "log.csv", "is a zip archive"),
        ("a.xlsx", "[Content_Types].xml", "workbook"),
        ("a.xlsx", "custom.xml", "workbook"),
        ("a.bin", "mimetype", "workbook"),
    ],
)
def test_zip_archive_and_workbook_are_named(directory, name, member, message):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(member, "label,ad\n1,a\n")
    with pytest.raises(DlfmError, match=f"{name} .*{message}"):
        write_and_open_log(directory, content.getvalue(), name, format="csv")


def test_tar_archive_and_xz_file_are_named(directory):
    with tarfile.open(directory / "a.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("log.csv"))
    with pytest.raises(DlfmError, match="is a tar archive"):
        open_log(directory / "a.tar.gz")
    with pytest.raises(DlfmError, match="compressed with xz"):
        write_and_open_log(directory, b"\xfd7zXZ\x00", "a.csv.xz")


def test_avazu_derives_hour_of_day_and_weekday(directory):
    rows = [avazu.COLUMNS, ["18446744073709551615", "14102100", *["x"] * 21], ["1", "14102623", *["x"] * 21]]
    log = write_and_open_log(directory, "\n".join(map(",".join, rows)), "test")
    assert [read_cells(log, name) for name in ("id", "hour_of_day", "weekday")] == [
        ["18446744073709551615", "1"],
        ["0", "23"],
        ["1", "6"],
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("A.FFM.GZ", "1\n", "libffm"),
        ("a.libfm", "1\n", "libsvm"),
        ("a.txt", "1\n0 0:1:1\n", "libffm"),
        ("a.txt", "1 qid:1 2:1\n", "libsvm"),
        ("a.dat", "1 |a b\n", "vw"),
        ("a.txt", "label|user id|ad id\n1|2|3\n", "csv"),
        ("a.txt", "label | user | ad\n1 | 2 | 3\n", "csv"),
        ("a.csv", "Day 1" + ";" * 39 + "\n\n" + CRITEO_RECORD.replace("\t", " ; "), "criteo"),
        ("a.tsv", "\t".join(f"f{n}" for n in range(40)) + "\n" + CRITEO_RECORD, "csv"),
        ("a.csv", "Day 1\nextra," + ",".join(reversed(avazu.COLUMNS)).upper(), "avazu"),
        ("a.csv", "1 0:1:1\n", "csv"),
    ],
    ids=lambda value: value[:12],
)
def test_format_is_detected_from_suffix_or_first_record(directory, name, content, expected):
    if name.endswith(".GZ"):
        content = gzip.compress(content.encode())
    assert write_and_open_log(directory, content, name).format == expected


NAMES = st.text("abcé7_", min_size=1, max_size=3)
RECORDS = st.lists(
    st.lists(st.tuples(st.sampled_from("012"), NAMES, st.sampled_from([1, 0.5, -3, 0])), max_size=6), min_size=1
)
TEXT_LAYOUTS = st.tuples(
    st.sampled_from(["\n", "\r\n", " \n\n"]), st.sampled_from([" ", "\t", "  "]), st.integers(1, 200)
)


@given(RECORDS, TEXT_LAYOUTS, st.sampled_from(["ffm", "vw"]))
def test_tokens_round_trip_for_any_whitespace_and_block_size(directory, records, layout, suffix):
    line_end, whitespace, block_size = layout
    template = {"ffm": "{}:{}:{}", "vw": "|{} {}:{}"}[suffix]
    content = line_end.join(
        whitespace.join(["1", *(template.format(*token) for token in record)]) for record in records
    )
    with patch.object(text, "BLOCK_SIZE", block_size):
        log = write_and_open_log(directory, content, f"a.{suffix}")
        for field in "012":
            expected = [[token[1:] for token in record if token[0] == field] for record in records]
            if suffix == "vw":  # A repeated feature has the sum of its values.
                expected = [
                    [(name, sum(value for other, value in row if other == name)) for name in dict(row)]
                    for row in expected
                ]
            assert read_tokens(log, field) == expected


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 10**20), st.floats(-9, 9, width=32)), max_size=5), min_size=1),
    TEXT_LAYOUTS,
)
def test_libsvm_rows_round_trip(directory, records, layout):
    line_end, whitespace, block_size = layout
    content = line_end.join(
        whitespace.join(["0", *(f"{index}:{value}" for index, value in record)]) for record in records
    )
    with patch.object(text, "BLOCK_SIZE", block_size):
        actual = read_tokens(write_and_open_log(directory, content, "a.svm"), "features")
    assert actual == [[(str(index), value) for index, value in record] for record in records]


CELLS = st.text('ab,;\t" \né', max_size=5)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",\t|"), st.sampled_from([0, 1]), st.integers(1, 60)
)
def test_csv_round_trips_and_errors_have_line_numbers(directory, rows, separator, quoting, block_size):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, quoting=quoting)
    writer.writerow(("label", "a", "b"))
    writer.writerows(("1", *row) for row in rows)
    invalid_line = file.getvalue().count("\n") + 1
    with patch.object(text, "BLOCK_SIZE", block_size):
        log = write_and_open_log(directory, file.getvalue() + separator.join("2xy"))
        actual = list(zip(read_cells(log, "a"), read_cells(log, "b"), strict=True))
        assert actual[:-1] == [(first.strip(), second.strip()) for first, second in rows]
        with pytest.raises(DlfmError, match=f"line {invalid_line}, column 'label': '2'"):
            list(validate_labels(log.read_chunks(), "label"))


@given(st.text("01a:|,\"# \n'.", max_size=40), st.sampled_from(["csv", "ffm", "svm", "vw", "txt"]))
def test_arbitrary_text_is_read_or_rejected_with_file_name(directory, content, suffix):
    try:
        row_count = len(write_and_open_log(directory, content, f"a.{suffix}"))
    except DlfmError as error:
        row_count = 0 if f"a.{suffix}" in str(error) else -1
    assert 0 <= row_count <= content.count("\n") + 1
