"""Vowpal Wabbit's less common forms, libffm's ids, and fields that a model does not have."""

import re

import pytest

from dlfm_jax import DlfmError
from dlfm_jax.config import DataConfig
from dlfm_jax.data.unknown_fields import check_unknown_fields

from logs import read_cells, read_tokens, write_and_open_log


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("|a x x", [("x", 2)]),
        ("|a x:0.5 y |b x |a:2 x y:-1", [("x", 2.5), ("y", -1)]),
        ("|a x:3e38 x:3e38 x:-3e38", [("x", 0)]),
        ("|a x :0.5 y :2", [("x", 1), (":1", 0.5), ("y", 1), (":2", 2)]),
        ("|a :0.5 |a t:x :p :2", [(":1", 2.5), ("t:x", 1), (":p", 1)]),
        ("|a:3 town:paris town:paris town:2", [("town:paris", 2), ("town", 6)]),
        ("|a t:nancy t:info t:E t:.com t:é:1", [(f"t:{text}", 1) for text in ("nancy", "info", "E", ".com", "é:1")]),
        ("|a x\vy", [("x\vy", 1)]),
    ],
)
def test_vw_sums_repeats_numbers_nameless_features_and_reads_text_values(tmp_path, features, expected):
    log = write_and_open_log(tmp_path, f"1 |a x\n1 {features}\n1 |a x\n", "log.vw")
    assert read_tokens(log, "a") == [[("x", 1)], [(name, pytest.approx(value)) for name, value in expected], [("x", 1)]]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("1 2 0 'r0 ", ["1", "2", "r0"]),
        ("-1 2 -0.0 r0", ["-1", "2", "r0"]),
        ("1 2 5", ["1", "2", "5"]),
        ("1 '", ["1", "1", ""]),
        ("1\t'r0 ", ["1", "1", "r0"]),
        ("\ufeff-1 ", ["-1", "1", ""]),
    ],
)
def test_vw_header_gives_label_weight_and_tag(tmp_path, header, expected):
    log = write_and_open_log(tmp_path, f"1 2 0 'first |u a\n{header}|u a\n", "log.txt")
    assert [read_cells(log, name)[1] for name in ("label", "weight", "tag")] == expected


@pytest.mark.parametrize(
    ("suffix", "line", "message"),
    [
        ("vw", "1 2 0.5 'r0 |a x", "base prediction other than 0"),
        ("vw", "1 2 0 0 |a x", r"is not \[label \[weight \[base"),
        ("vw", "0\t1 |a x", "tab between its numbers"),
        ("vw", "1 2", "has no bar"),
        ("vw", "1 |a town:paris|b x", "'town:paris' is not name:value"),
        *(
            ("vw", f"1 |a x:{value} y", f"'x:{value}' is not name:value")
            for value in ("", "-", ".", "NaN", "-Inf", "Infinity", "1,5", "12:30", ".5x")
        ),
        ("ffm", "1 0:a:50%", "'0:a:50%' is not field:feature:value"),
        ("ffm", "1 0:a:50% 1:b:1", "'0:a:50%' is not"),
        ("ffm", "1 0:a:1%id 1:b:1", "'0:a:1%id' is not"),
        ("ffm", "1 0:a%id", "'0:a%id' is not"),
        ("ffm", "%comment", "'%comment' is not"),
    ],
)
def test_ambiguous_or_unsupported_form_is_rejected_with_its_line(tmp_path, suffix, line, message):
    with pytest.raises(DlfmError, match=f"line 2: .*{message}"):
        len(write_and_open_log(tmp_path, f"1\n{line}\n1\n", f"log.{suffix}"))


@pytest.mark.parametrize(
    ("line", "tag", "tokens"),
    [
        ("1 0:a:0.5%u7", "u7", [("a", 0.5)]),
        ("1 0:a:1 %u7 # comment", "u7", [("a", 1)]),
        ("1 0:a:1 % u7", "u7", [("a", 1)]),
        ("1 0:a%20b:1%u:7#%", "u:7#%", [("a%20b", 1)]),
        ("1%u7", "u7", []),
        ("0:a:1%u7", "u7", [("a", 1)]),
        ("1 0:50%:1 # 5%", "", [("50%", 1)]),
    ],
)
def test_libffm_id_is_tag(tmp_path, line, tag, tokens):
    log = write_and_open_log(tmp_path, f"{line}\n0 0:b:1\n", "log.txt")
    assert read_cells(log, "tag") == [tag, ""]
    assert read_tokens(log, "0") == [tokens, [("b", 1)]]
    assert log.column_names == ["0", "label", *["tag"] * bool(tag)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("log.vw", "1 2 'r |user a |ads b |bid c\n", "the namespace 'ads', unknown to the model.*Did you mean 'ad'"),
        ("log.vw", "1 |AD b\n", "the namespace 'AD', unknown to the model.*Did you mean 'ad'"),
        ("log.ffm", "1 0:a:1 7:b:1\n1 12:c:1%id\n", "the fields '7', '12', unknown"),
        ("log.ffm", "1" + "".join(f" {field}:a:1" for field in range(31)), "'20', and 10 more, unknown"),
    ],
)
def test_warning_names_unknown_fields(tmp_path, name, content, expected):
    data_config = DataConfig(user=["user", "0"], ad=["ad"], ignore=["bid"])
    [warning] = check_unknown_fields(write_and_open_log(tmp_path, content, name), data_config)
    assert re.search(expected, warning)


@pytest.mark.parametrize(("name", "content"), [("log.vw", "1 |user a\n"), ("log.csv", "label,user,id\n1,a,7\n")])
def test_absent_field_and_extra_table_column_give_no_warning(tmp_path, name, content):
    assert check_unknown_fields(write_and_open_log(tmp_path, content, name), DataConfig(user=["user", "ad"])) == []
