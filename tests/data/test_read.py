"""Opening CSV files, Parquet files and data frames, and reading their cells."""

import gzip
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

from dlfm_jax import DlfmError
from dlfm_jax.data import SourceOptions, open_log
from dlfm_jax.data.numbers import read_labels, read_weights, validate_labels

from logs import make_chunk, read_cells, read_tokens, write_and_open_log

CLEAN_CSV = 'label,ad,price\n1,7,0.5\n0,007,\n1,"a,b",2\n'
EXPECTED_COLUMNS = {"label": ["1", "0", "1"], "ad": ["7", "007", "a,b"], "price": ["0.5", "", "2"]}


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN_CSV,
    "no final newline": CLEAN_CSV.rstrip(),
    "blank lines": "\n\n" + CLEAN_CSV.replace("\n", "\n\n  \n,,\n"),
    "title": "Clicks, by day\nExported,,\n\n" + CLEAN_CSV,
    "tabs": "label\tad\tprice\n1\t7\t0.5\n0\t007\t\n1\ta,b\t2\n",
    "semicolons": "sep=;\nlabel;ad;price\n1;7;0,5\n0;007;\n1;a,b;2\n",
    "quotes": '"label","ad","price"\n"1","7","0.5"\n"0","007",""\n"1","a,b","2"\n',
    "spaces": 'label , ad, price \n 1, 7 ,0.5 \n0,007, \n1,"a,b",2\n',
    "spaces and quotes": 'label, "ad", "price"\n1, "7" , 0.5\n0, "007", ""\n1, "a,b", "2"\n',
    "letter case": CLEAN_CSV.replace("label,ad,price", "Label,AD,Price"),
    "whole floats": 'label,ad,price\n1.0,7.0,0.5\n0.0,007,\n1.0,"a,b",2.00\n',
    "exponents": 'label,ad,price\n1.000e+00,7.000e+00,0.5\n0E+00,007,\n1e+00,"a,b",2.0e+00\n',
    "unnamed columns": ',label,ad,price,\n0,1,7,0.5,\n1,0,007,,\n2,1,"a,b",2,\n',
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_equals_clean_file(tmp_path, variant):
    log = write_and_open_log(tmp_path, CSV_VARIANTS[variant])
    assert [name.lower() for name in log.column_names] == list(EXPECTED_COLUMNS)
    assert {name: read_cells(log, name) for name in EXPECTED_COLUMNS} == EXPECTED_COLUMNS


def test_gzip_suffix_is_case_insensitive(tmp_path):
    log = write_and_open_log(tmp_path, gzip.compress(CLEAN_CSV.encode()), "LOG.CSV.GZ")
    assert read_cells(log, "ad") == EXPECTED_COLUMNS["ad"]


def test_quoted_cell_may_span_lines(tmp_path):
    assert read_cells(write_and_open_log(tmp_path, 'label,ad\n1,"a\nb"\n0,5" screen\n'), "ad") == ["a\nb", '5" screen']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("label,ad\n1,a\n\n0\n", "line 4: 1 cells, but the file has 2 columns"),
        ("label,ad\n1,a,b\n", "line 2: 3 cells"),
        ('label,ad\n1,"a\n0,b\n1,c\n', "line 2: a quote is not closed"),
        ('label,ad\n1,"a\n0,b\n1,"c"\n', "line 2: a quote is not closed"),
        ("label,ad\n1,café\n".encode("latin-1"), "not UTF-8"),
        (b"label,ad\n" + b"1,a\n" * 9999 + b"1,\xe9\n", "line 10001: the byte 0xE9 is not UTF-8"),
        ("label,ad\n1,a\n".encode("utf-16"), "not UTF-8"),
        ("label,ad,ad\n1,a,b\n", "2 columns named 'ad'"),
        ("label,ads\n1,a\n", "no column 'ad'. Did you mean 'ads'"),
    ],
    ids=range(10),
)
def test_malformed_file_is_rejected_with_cause(tmp_path, content, message):
    with pytest.raises(DlfmError, match=message):
        read_cells(write_and_open_log(tmp_path, content), "ad")


@pytest.mark.parametrize("create_frame", [dict, pa.table, pd.DataFrame, pl.DataFrame])
def test_typed_values_are_converted_to_canonical_text(create_frame):
    data = {
        "int": [7, None, 2**40],
        "float": [7.0, float("nan"), 1e15],
        "bool": [True, False, None],
        "text": ["7.0", None, "True"],
    }
    log = open_log(create_frame(data))
    assert {name: read_cells(log, name) for name in log.column_names} == {
        "int": ["7", "", str(2**40)],
        "float": ["7", "", str(10**15)],
        "bool": ["true", "false", ""],
        "text": ["7", "", "true"],
    }


def test_categorical_and_null_columns_are_read_and_pandas_index_is_dropped(tmp_path):
    frame = pd.DataFrame({"ad": pd.Categorical(["b", None, "a"]), "none": [None] * 3}, index=[5, 3, 9])
    frame.to_parquet(tmp_path / "log.PARQUET")
    polars_frame = pl.DataFrame({"ad": ["b", None, "a"], "none": [None] * 3}, {"ad": pl.Categorical, "none": pl.Null})
    for log in (open_log(frame), open_log(polars_frame), open_log(tmp_path / "log.PARQUET")):
        assert {name: read_cells(log, name) for name in log.column_names} == {"ad": ["b", "", "a"], "none": [""] * 3}


def test_glob_matches_columns_by_name_and_sorts_files_naturally(tmp_path):
    (tmp_path / "day10.csv").write_text("ad,label\nlast,1\n")
    (tmp_path / "day1.csv").write_text("label,ad\n")
    pq.write_table(pa.table({"label": [0], "Ad": [7]}), tmp_path / "day2.parquet")
    assert read_cells(open_log(tmp_path / "day*"), "ad") == ["7", "last"]
    with pytest.raises(DlfmError, match="No file matches"):
        open_log(tmp_path / "week*")


@pytest.mark.parametrize(
    "labels", [["0", "1"], ["-1", "+1"], ["0.0", "1.0"], ["FALSE", "True"], [False, True], [-1.0, 1.0]]
)
def test_all_label_notations_are_accepted(labels):
    assert read_labels(make_chunk({"y": labels}), "y").tolist() == [0, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,1\n\n2,1", r"log.csv, line 4, column 'label': '2' is not a label"),
        ("0,1\n1,1\n-1,1", "line 4, column 'label': '-1' makes a third label"),
        (",1", "line 2, column 'label': an empty cell is not a label"),
        ("1,1\n1,-2", "line 3, column 'w': '-2' is not a weight"),
        ("1,nan", "line 2, column 'w': 'nan' is not a weight"),
    ],
)
def test_invalid_cell_is_reported_with_its_line(tmp_path, rows, message):
    log = write_and_open_log(tmp_path, "label,w\n" + rows)
    with pytest.raises(DlfmError, match=message):
        [read_weights(chunk, "w") for chunk in validate_labels(log.read_chunks(), "label")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_text_is_decoded_with_configured_encoding(tmp_path, encoding):
    log = write_and_open_log(tmp_path, "label,città\r\n1,café €\r\n".encode(encoding), encoding=encoding)
    assert read_cells(log, "città") == ["café €"]


def test_equivalent_unicode_text_is_one_value():
    texts = ["K\u00f6ln Süd", "Ko\u0308ln\xa0Süd\xa0", "12e45678", "1+1"]
    assert read_cells(open_log({"x": texts}), "x") == ["K\u00f6ln Süd", "K\u00f6ln Süd", "12e45678", "1+1"]


def test_header_and_blank_lines_are_not_rows(tmp_path):
    assert len(write_and_open_log(tmp_path, "label,ad\n\n\n")) == len(write_and_open_log(tmp_path, "label,ad")) == 0


def test_truncated_gzip_file_is_rejected(tmp_path):
    compressed = gzip.compress(("label,ad\n" + "".join(f"1,{n}\n" for n in range(50_000))).encode())
    with pytest.raises(DlfmError, match="cannot be read"):
        read_cells(write_and_open_log(tmp_path, compressed[:-100], "log.csv.gz"), "ad")


def test_file_modified_after_opening_is_rejected(tmp_path):
    log = write_and_open_log(tmp_path, CLEAN_CSV)
    (tmp_path / "log.csv").write_text(CLEAN_CSV + "1,9,9\n")
    with pytest.raises(DlfmError, match="changed while it was being read"):
        read_cells(log, "ad")


def test_numpy_arrays_are_read_as_tables():
    structured = np.array([(1, b"a", 7.0), (0, b"b", np.nan)], [("label", "i1"), ("site", "S1"), ("ad", "f4")])
    assert [read_cells(open_log(structured), name) for name in structured.dtype.names] == [
        ["1", "0"],
        ["a", "b"],
        ["7", ""],
    ]
    for matrix in (
        np.array([[7.0, 1], [8, 2]]),
        np.array([["7", 1], [8, 2.0]], object),
        pd.DataFrame([[7, 1], [8, 2]]),
    ):
        log = open_log((matrix, np.array([True, False])))
        assert {name: read_cells(log, name) for name in log.column_names} == {
            "0": ["7", "8"],
            "1": ["1", "2"],
            "label": ["true", "false"],
        }
    with pytest.raises(DlfmError, match="two axes"):
        open_log(np.zeros(3))
    with pytest.raises(DlfmError, match="one length"):
        open_log((np.zeros((3, 2)), [1, 0]))


def test_mixed_type_column_and_lazy_frame_are_read():
    mixed = pd.DataFrame({"ad": [7, "007", None, 7.0, pd.NA, 2**70]})
    assert read_cells(open_log(mixed), "ad") == ["7", "007", "", "7", "", str(2**70)]
    assert read_cells(open_log(pl.LazyFrame({"ad": [7]})), "ad") == ["7"]


def test_partitioned_and_compressed_parquet_are_read(tmp_path):
    table = pa.table({"day": [10, 2], "ad": ["late", "early"]})
    pq.write_to_dataset(table, tmp_path / "log.parquet", ["day"])
    (tmp_path / "log.parquet/_SUCCESS").touch()
    assert [read_cells(open_log(tmp_path / "log.parquet"), name) for name in ("day", "ad")] == [
        ["2", "10"],
        ["early", "late"],
    ]
    pq.write_table(table, tmp_path / "pages.parquet.gzip", compression="gzip")
    (tmp_path / "file.parquet.gz").write_bytes(gzip.compress((tmp_path / "pages.parquet.gzip").read_bytes()))
    assert read_cells(open_log(tmp_path / "*.parquet.gz*"), "ad") == ["late", "early"] * 2


def test_labels_minus_one_and_zero_are_rejected_across_files(tmp_path):
    (tmp_path / "a.csv").write_text("label,ad\n1,a\n-1,b\n")
    (tmp_path / "b.csv").write_text("label,ad\n1,a\n0,b\n")
    with pytest.raises(DlfmError, match=r"b.csv, line 3, column 'label': '0' makes a third label"):
        list(validate_labels(open_log(tmp_path / "*.csv").read_chunks(), "label"))


def test_raw_column_keeps_decimal_comma(tmp_path):
    [chunk] = write_and_open_log(tmp_path, "label;id\n1;12,34\n0;12.34\n").read_chunks()
    assert chunk.get_raw_column("id").to_arrow().to_pylist() == ["12,34", "12.34"]
    assert chunk.get_column("id").to_arrow().to_pylist() == ["12.34", "12.34"]


def test_decimal_uuid_binary_and_struct_columns_are_read(tmp_path):
    identifiers = [uuid.UUID(int=1), uuid.UUID(int=2**128 - 1)]
    uuid_bytes = pa.array([identifier.bytes for identifier in identifiers], pa.binary(16))
    table = pa.table(
        {
            "label": pa.array([Decimal(0), Decimal(1)], pa.decimal128(38, 9)),
            "uuid": pa.ExtensionArray.from_storage(pa.uuid(), uuid_bytes),
            "binary": [b"\xff\x00", "café".encode()],
            "user": [{"age": 30, "home": {"city": "Oslo"}}, None],
        }
    )
    pq.write_table(table, tmp_path / "log.parquet")
    expected = {
        "label": ["0", "1"],
        "uuid": list(map(str, identifiers)),
        "binary": ["ff00", "café"],
        "user.age": ["30", ""],
        "user.home.city": ["Oslo", ""],
    }
    for log in (open_log(table), open_log(tmp_path / "log.parquet")):
        assert {name: read_cells(log, name) for name in log.column_names} == expected
    polars_log = open_log(pl.from_arrow(table.drop_columns("uuid")))
    assert all(read_cells(polars_log, name) == expected[name] for name in expected if name != "uuid")
    assert read_cells(open_log(pd.DataFrame({"uuid": identifiers})), "uuid") == expected["uuid"]


@pytest.mark.parametrize(
    "column", [pa.array([[{"a": 1}]]), pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))], ids=["structs", "map"]
)
def test_unsupported_type_is_rejected_only_when_its_column_is_read(column):
    log = open_log(pa.table({"label": [1], "events": column}))
    assert read_cells(log, "label") == ["1"]
    with pytest.raises(DlfmError, match=r"column 'events' of type .* data.ignore"):
        read_cells(log, "events")


@pytest.mark.parametrize("index_fields", [None, "position", {"user": [0, 1], "ad": [2, 3]}], ids=str)
@pytest.mark.parametrize("create_matrix", [sparse.csr_matrix, sparse.coo_array])
def test_sparse_matrix_equals_libsvm_file(tmp_path, create_matrix, index_fields):
    matrix = create_matrix(np.array([[0, 1, 0, 0.5], [0, 0, 0, 0], [2, 0, -1, 0]]))
    expected = write_and_open_log(tmp_path, "1 1:1 3:0.5\n0\n1 0:2 2:-1\n", "log.svm", index_fields=index_fields)
    log = open_log((matrix, [1, 0, 1]), SourceOptions(index_fields=index_fields))
    assert (log.column_names, read_cells(log, "label")) == (expected.column_names, ["1", "0", "1"])
    assert all(read_tokens(log, name) == read_tokens(expected, name) for name in log.column_names if name != "label")


def test_sparse_matrix_is_validated_and_its_values_are_hashed():
    matrix = sparse.csr_array(np.eye(2))
    assert open_log(matrix).digest == open_log(matrix.tocoo()).digest != open_log(2 * matrix).digest
    with pytest.raises(DlfmError, match="2 rows and y has 3 labels"):
        open_log((matrix, [0, 1, 0]))
    with pytest.raises(DlfmError, match="row 1, index 0: the value is not finite"):
        len(open_log(matrix * np.inf))
