"""The compiled tokenizers and the hash table, against plain Python."""

import csv
import io
import math
import os
import re
import subprocess
import sys
from collections import defaultdict
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlfm_jax import DlfmError
from dlfm_jax.data.cells import TEXT, Column
from dlfm_jax.data.fields.key_index import KeyIndex
from dlfm_jax.data.formats import text
from dlfm_jax.data.source import MAX_LINE_LENGTH

from logs import write_and_open_log

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


class InvalidWordError(Exception):
    pass


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tokenizers")


def parse_value(word, value_text):
    with np.errstate(over="ignore"):
        value = np.float32(float(value_text) if NUMBER.fullmatch(value_text) else math.nan)
    if not np.isfinite(value):
        raise InvalidWordError(word)
    return value


def split_record(line):
    words = line.partition("#")[0].split()
    return words if not words or ":" not in words[0] else ["", *words]


def parse_libffm_line(line):
    words = split_record(line)
    if not words:
        return None
    tokens = []
    for word in words[1:]:
        if not (match := re.fullmatch(r"(\d+):([^:]+):(.*)", word)):
            raise InvalidWordError(word)
        tokens.append((match[1], match[2], parse_value(word, match[3])))
    return words[0], tokens


def parse_libsvm_line(line):
    words = split_record(line)
    if not words:
        return None
    features = words[2:] if words[1:] and words[1].startswith("qid:") else words[1:]
    tokens = []
    for position, word in enumerate(features):
        if not (match := re.fullmatch(r"(\d+):(.*)", word)):
            raise InvalidWordError(word)
        tokens.append((str(position), match[1], parse_value(word, match[2])))
    return words[0], tokens


def parse_vw_line(line):
    if not line.strip():
        return None
    header, *namespaces = line.split("|")
    sums = defaultdict(np.float32)
    for index, namespace in enumerate(namespaces, 1):
        first_word, *words = re.findall(r"[^ \t]+", f"|{namespace}")
        field, colon, value_text = first_word[1:].partition(":")
        scale = parse_value(first_word, value_text if colon else "1")
        nameless_numbers = count(1)
        for position, word in enumerate(words, 1):
            name, colon, value_text = word.partition(":")
            with np.errstate(over="ignore"):
                if value_text.startswith("paris"):
                    if position == len(words) and namespace.endswith(word) and index < len(namespaces):
                        raise InvalidWordError(word)
                    name = word
                    value = 1
                else:
                    value = (parse_value(word, value_text if colon else "1") * scale).clip(-3e38, 3e38)
                key = field or "|", name or f":{next(nameless_numbers)}"
                sums[key] = (sums[key] + value).clip(-3e38, 3e38)
    return header.strip(), [(*key, value) for key, value in sums.items()]


def read_records(log):
    """Return each row's label, and its raw (name, value) pairs by field."""
    records = []
    for chunk in log.read_chunks():
        for row in chunk.table.to_pylist():
            fields = {}
            for field, cell in row.items():
                tokens = cell if isinstance(cell, list) else [cell]
                if tokens and field not in chunk.source.columns:
                    fields[field] = [
                        tuple(token.values()) if isinstance(token, dict) else (token, 1) for token in tokens
                    ]
            records.append((row["label"], fields))
    return records


def group_by_field(tokens):
    fields = defaultdict(list)
    for field, name, value in tokens:
        fields[field].append((name, float(value)))
    return fields


NAMES = st.sampled_from(["a", "é", "7", "007", "a\0", "8" * 8, "9" * 9, "x" * 40 + "a", "x" * 40 + "b"])
INDICES = st.sampled_from(["0", "1", "01", "12345678", "123456789", "5" * 40])
VALUES = st.one_of(
    st.sampled_from(["1", "1", "1.0", "-0", "+2", ".5", "5.", "1e30", "9007199254740993", "0." + "0" * 22 + "1"]),
    st.floats(-1e6, 1e6).map(repr),
    st.decimals(-100, 100, places=6).map(str),
)
INVALID_WORDS = st.sampled_from([":", "1:", "1::1", "x:1:1", "1:1:1:1", "1:-", "1:.", "1:1:1.2.3", "1:1e99", "1:1:nan"])
WORDS = {
    "ffm": st.builds("{}:{}:{}".format, INDICES, NAMES, VALUES) | st.just("#note"),
    "svm": st.builds("{}:{}".format, INDICES, VALUES) | st.just("#note"),
    "vw": st.one_of(
        NAMES,
        st.builds("{}:{}".format, NAMES | st.just(""), VALUES | st.sampled_from(["paris", "paris:2"])),
        st.builds("{}|{}".format, st.sampled_from(["", "a"]), NAMES | st.just("")),
        st.builds("|{}:{}".format, NAMES, VALUES),
    ),
}
HEADERS = {"ffm": ["1", "-1", ""], "svm": ["1", "", "0 qid:7", "qid:8"], "vw": ["1 |a", "-1 |", "|b"]}
PARSERS = {"ffm": parse_libffm_line, "svm": parse_libsvm_line, "vw": parse_vw_line}
BLOCK_SIZES = st.sampled_from([1, 7, 64, 1 << 16])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])


@st.composite
def draw_lines(draw, suffix):
    records = draw(st.lists(st.lists(WORDS[suffix], max_size=6), min_size=1, max_size=6))
    if draw(st.integers(0, 3)) == 0:
        draw(st.sampled_from(records)).append(draw(INVALID_WORDS))
    space = draw(st.sampled_from([" ", "\t", " \t" if suffix == "vw" else " \v", " " * 40]))
    return [space.join([draw(st.sampled_from(HEADERS[suffix])), *words]) for words in records]


@pytest.mark.parametrize("suffix", PARSERS)
@given(st.data(), LINE_ENDS, BLOCK_SIZES)
def test_tokenizer_equals_reference_parser(directory, suffix, data, line_end, block_size):
    lines = data.draw(draw_lines(suffix))
    log = write_and_open_log(directory, line_end.join(lines), f"log.{suffix}", index_fields="position")
    expected = []
    with patch.object(text, "BLOCK_SIZE", block_size):
        for number, line in enumerate(lines, 1):
            try:
                record = PARSERS[suffix](line)
            except InvalidWordError as error:
                with pytest.raises(DlfmError, match=re.escape(f"line {number}: {error.args[0]!r} is not")):
                    read_records(log)
                return
            if record is not None:
                expected.append((record[0], group_by_field(record[1])))
        assert read_records(log) == expected


CELLS = st.sampled_from(
    ["", "a", " a ", '""', '"a,b"', ' "a" ', '"a""b"', '"a\nb"', '"\n,\n"', '5" x', '"a"b"', "é" * 20]
)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=8), LINE_ENDS, BLOCK_SIZES)
def test_csv_tokenizer_equals_csv_module(directory, rows, line_end, block_size):
    content = "".join(f"{first},{second}\n" for first, second in rows)
    records = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(content), skipinitialspace=True)]
    log = write_and_open_log(directory, f"label,x\n{content}".replace("\n", line_end))
    with patch.object(text, "BLOCK_SIZE", block_size):
        actual = [
            [cell.strip() for cell in row.values()] for chunk in log.read_chunks() for row in chunk.table.to_pylist()
        ]
    assert actual == list(filter(any, records))


def test_blank_csv_record_with_other_separators_does_not_shift_line_numbers(directory):
    [chunk] = write_and_open_log(directory, "label;x\n,,\n1;a\n").read_chunks()
    assert chunk.locate_row(0).endswith("line 3")


@pytest.mark.parametrize(
    ("suffix", "header", "template"),
    [("ffm", "", "1 0:{}:1"), ("svm", "", "1 {}:1"), ("vw", "", "1 |0 {}"), ("csv", "label,0\n", "1,{}")],
)
def test_hash_table_grows_for_block_of_distinct_tokens(directory, suffix, header, template):
    names = list(map(str, range(20_000)))
    content = header + "".join(template.format(name) + "\n" for name in names)
    [chunk] = write_and_open_log(directory, content, f"log.{suffix}", index_fields="position").read_chunks()
    codes, cells = chunk.get_column("0")
    assert cells.to_pylist() == names
    np.testing.assert_array_equal(codes, np.arange(len(names)))


def test_line_limit_counts_characters(directory):
    prefix = "1 |a "
    line = prefix + "é" * (MAX_LINE_LENGTH - len(prefix))
    assert len(write_and_open_log(directory, f"1\r\n{line}\r\n", "log.vw")) == 2
    with pytest.raises(DlfmError, match="line 2: the line is longer"):
        len(write_and_open_log(directory, f"1\r\n{line}é\r\n", "log.vw"))


@pytest.mark.parametrize(("encoding", "byte"), [("utf-8", 0xE9), ("cp1252", 0x81)])
def test_undecodable_byte_is_reported_with_its_line(directory, encoding, byte):
    log = write_and_open_log(directory, b"1 |a b\n" * 99 + b"1 |a " + bytes([byte]), "log.vw", encoding=encoding)
    with pytest.raises(DlfmError, match=f"line 100: the byte 0x{byte:X} is not {encoding.upper()}"):
        len(log)


@settings(max_examples=150)
@given(
    st.text("01a:|,\"#. \n\r'-é\0", max_size=60), st.integers(1, 40), st.sampled_from(["csv", *PARSERS]), BLOCK_SIZES
)
def test_arbitrary_text_is_read_or_rejected(directory, content, repeat_count, suffix, block_size):
    header = "label,x\n" if suffix == "csv" else ""
    with patch.object(text, "BLOCK_SIZE", 16 * block_size):
        try:
            for chunk in write_and_open_log(directory, header + content * repeat_count, f"log.{suffix}").read_chunks():
                chunk.table.validate(full=True)
        except DlfmError as error:
            assert f"log.{suffix}" in str(error)  # noqa: PT017


KEY_BATCHES = st.one_of(
    st.tuples(st.just(TEXT), st.lists(st.lists(NAMES | st.text(max_size=20), max_size=200), max_size=4)),
    st.tuples(st.just(pa.uint32()), st.lists(st.lists(st.integers(0, 2**32 - 1), max_size=200), max_size=4)),
)


@given(KEY_BATCHES)
def test_key_index_equals_dict(typed_batches):
    key_type, batches = typed_batches
    index = KeyIndex(key_type)
    expected = {}
    for batch in batches:
        keys = pa.array(batch[:1] + batch, key_type)[1:]
        assert index.find_keys(keys).tolist() == [expected.get(key, -1) for key in batch]
        assert index.insert_keys(keys).tolist() == [expected.setdefault(key, len(expected)) for key in batch]
    assert index.get_keys().to_pylist() == list(expected)


@pytest.mark.parametrize("code", [-1, 2])
def test_code_out_of_range_raises(code):
    column = Column(np.array([0, code], np.int8), pa.array(["a", "b"], TEXT))
    with pytest.raises(IndexError):
        column.count_occurrences()
    with pytest.raises(IndexError):
        column.expand_to_rows(np.zeros(2, np.int32))


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 15), reason="Lazy imports need Python 3.15.")
def test_opening_log_does_not_import_numba(directory):
    path = directory / "lazy.ffm"
    path.write_text("1 0:1:1\n")
    code = "import sys; from dlfm_jax.data import open_log; open_log(sys.argv[1]); sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, path], check=True)


@pytest.mark.slow
def test_kernels_pass_bounds_checks():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-n0",
        "-q",
        "-k",
        "arbitrary or grows or key_index or mutated_file or overflow",
        "-p",
        "no:cacheprovider",
        __file__,
        Path(__file__).with_name("test_fuzz.py"),
    ]
    result = subprocess.run(command, env=os.environ | {"NUMBA_BOUNDSCHECK": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
