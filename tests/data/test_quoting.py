"""Stray quotes and quoted cells in delimited text."""

from unittest.mock import patch

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax import DlfmError
from dlfm_jax.data.formats import text

from logs import read_cells, write_and_open_log

UNQUOTED_CELLS = st.sampled_from(["shoes", '"cheap flights', 'laptop 15"', 'a "b" c', '"', "é"])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("quoting")


@given(
    st.lists(st.tuples(UNQUOTED_CELLS, UNQUOTED_CELLS), min_size=1, max_size=12),
    st.sampled_from(["\t", "::"]),
    st.integers(1, 300),
)
def test_unquoted_text_keeps_every_record_and_quote(directory, rows, separator, block_size):
    lines = [separator.join(cells) for cells in [("query", "label", "title"), *((a, "1", b) for a, b in rows)]]
    with patch.object(text, "BLOCK_SIZE", block_size):
        log = write_and_open_log(directory, "\n".join(lines), separator=separator)
        assert list(zip(read_cells(log, "query"), read_cells(log, "title"), strict=True)) == rows
        *_, chunk = log.read_chunks()
        assert chunk.locate_row(len(chunk) - 1).endswith(f"line {len(lines)}")


@pytest.mark.parametrize("gap", [0, 1, 800])
@pytest.mark.parametrize("template", ["1,{},7", "{},x,0", "a,b,c,d,{}"])
def test_stray_quotes_are_text_in_tsv_and_an_error_in_csv(directory, template, gap):
    queries = ["hats", '"cheap flights', *["shoes"] * gap, 'laptop 15"', "hats"]
    names = ["query" if cell == "{}" else f"c{index}" for index, cell in enumerate(template.split(","))]
    content = "\n".join([",".join(names), *map(template.format, queries)])
    assert read_cells(write_and_open_log(directory, content.replace(",", "\t")), "query") == queries
    with pytest.raises(DlfmError, match="line 3: a quote is not closed"):
        len(write_and_open_log(directory, content))


def test_stray_quote_is_found_beside_quoted_cell(directory):
    with pytest.raises(DlfmError, match="line 2: a quote is not closed"):
        len(write_and_open_log(directory, 'label,city,query\n1,"Rome, Italy","cheap\n0,Oslo,15"\n'))


@pytest.mark.parametrize("separator", [",", "\t"])
def test_quoting_as_pandas_writes_it_round_trips(directory, separator):
    cells = ['"cheap flights', 'laptop 15"', "a\nb", f"a{separator}b", f"Main St\nRome{separator} IT{separator} 7"]
    frame = pd.DataFrame({"label": 1, "first": cells, "last": cells})
    frame = pd.concat([frame, frame.assign(first="a")])
    log = write_and_open_log(directory, frame.to_csv(sep=separator, index=False))
    assert [read_cells(log, name) for name in ("first", "last")] == [list(frame["first"]), list(frame["last"])]


def test_malformed_record_between_stray_quotes_is_reported(directory):
    content = 'label\tquery\n1\t"cheap\n' + "0\tshoes\n" * 9 + '1\n0\t15"\n'
    with pytest.raises(DlfmError, match="line 12: 1 cells"):
        len(write_and_open_log(directory, content))
