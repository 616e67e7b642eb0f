"""Headers, `data.columns` and separators."""

import pytest

from dlfm_jax import DlfmError

from logs import read_cells, write_and_open_log

COLUMNS = ("label", "user", "ad")
RECORDS = "1,27,a\n0,25,b\n0,27,a\n1,25,ad\n"


def read_rows(log):
    return list(zip(*(read_cells(log, name) for name in log.column_names), strict=True))


@pytest.mark.parametrize(
    ("content", "expected_columns"),
    [
        (RECORDS, ("0",)),
        (RECORDS, ("1",)),
        ("0\t1\t27\n0\t2\t25\n1\t1\t27\n", ("0", "1")),
        ("0,1,2\n1,1,2\n0,0,1\n", ("0",)),
        ("0,news,shoes\n1,sport,hats\n", ("0",)),
        ("true,a\nfalse,b\n", ("true",)),
    ],
)
def test_record_never_becomes_header(tmp_path, content, expected_columns):
    with pytest.raises(DlfmError, match=r"has no header line.*data.columns"):
        write_and_open_log(tmp_path, content, expected_columns=expected_columns)


def test_records_above_header_are_not_dropped_as_titles(tmp_path):
    with pytest.raises(DlfmError, match="line 5 looks like the header, but records precede it"):
        write_and_open_log(tmp_path, f"{RECORDS}label,user,ad\n{RECORDS}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RECORDS, "Line 1 looks like data, so the header is missing: .*data.columns"),
        ("yes,news\nno,sport\n", "If the header is missing, .*data.columns"),
        ("user::label\n7::1\n", "Line 1 has no known separator: .*data.separator"),
        ("7::1::3\n8::0::3\n", "data.separator.*data.columns"),
    ],
)
def test_missing_column_error_names_key(tmp_path, content, message):
    with pytest.raises(DlfmError, match=message):
        write_and_open_log(tmp_path, content, "log.dat").require_columns(["label"])


@pytest.mark.parametrize(
    ("header", "expected_columns"), [("0,1,2", ("0",)), ("label,2023,2024", ("label",)), ("7,9,id", ("7", "9"))]
)
def test_numbers_may_be_column_names(tmp_path, header, expected_columns):
    log = write_and_open_log(tmp_path, f"{header}\n{RECORDS}", expected_columns=expected_columns)
    assert (log.column_names, len(log)) == (header.split(","), 4)


@pytest.mark.parametrize("option", ["columns", "default_columns"])
@pytest.mark.parametrize("header", ["", "\n", "Title\nLabel,User,Ad\n"])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_column_names_apply_only_without_header(tmp_path, option, header, separator):
    content = (header + RECORDS).replace(",", separator)
    log = write_and_open_log(tmp_path, content, "log.txt", **{option: COLUMNS})
    assert [name.lower() for name in log.column_names] == list(COLUMNS)
    assert read_rows(log) == [tuple(line.split(",")) for line in RECORDS.split()]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("\n27,a\n25,b\n", {"default_columns": COLUMNS}, "line 2: 2 cells, but the model's data.columns has 3 names"),
        ("1::27::a\n", {"columns": COLUMNS}, "1 cells, but data.columns has 3 names.*data.separator"),
        ("1;0,5\n0;1,5\n", {"columns": ("label", "price")}, "either ',' or ';'.*data.separator"),
        (f"y,viewer,banner\n{RECORDS}", {"default_columns": COLUMNS}, "starts with a header that lacks the names"),
    ],
)
def test_file_that_does_not_fit_column_names_is_rejected(tmp_path, content, options, message):
    with pytest.raises(DlfmError, match=message):
        write_and_open_log(tmp_path, content, **options)


@pytest.mark.parametrize("separator", ["::", " ", "\x01", "¦", "|~|", ", ", " | "])
@pytest.mark.parametrize("option", ["separator", "default_separator"])
def test_separator_may_be_any_text(tmp_path, separator, option):
    rows = [COLUMNS, ("1", "a:b§", f'"x{separator}y"'), ("0", '"c\nd"', "e~"), ("2", "f", "g")]
    log = write_and_open_log(tmp_path, "\n".join(map(separator.join, rows)), "log.dat", **{option: separator})
    assert read_rows(log) == [("1", "a:b§", f"x{separator}y"), ("0", "c\nd", "e~"), ("2", "f", "g")]
    assert next(log.read_chunks()).locate_row(2).endswith("line 5")


@pytest.mark.parametrize("names", [("label", "ad\nname", "x"), ("ad\nname", "x", "label"), ("label", "x", "a\n\nb")])
def test_header_may_have_quoted_line_feed(tmp_path, names):
    header = ",".join(f'"{name}"' for name in names)
    log = write_and_open_log(tmp_path, f"Title\n{header}\n{RECORDS}".replace("\n", "\r\n"))
    assert (log.column_names, len(log)) == (list(names), 4)


def test_stray_quote_in_header_does_not_merge_records(tmp_path):
    log = write_and_open_log(tmp_path, 'label\t"size\n1\ta\n0\t15"\n1\tb\n')
    assert read_cells(log, '"size') == ["a", '15"', "b"]


def test_too_many_columns_are_rejected_on_opening(tmp_path):
    with pytest.raises(DlfmError, match="65,537 columns, and the limit is 65,536"):
        write_and_open_log(tmp_path, "label" + ",x" * 65_536)
