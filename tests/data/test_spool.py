from itertools import pairwise

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax.data.spool import Spool, rechunk_tables


@given(st.lists(st.integers(1, 9), max_size=8), st.integers(0, 40), st.integers(0, 40), st.integers(1, 9))
def test_spool_returns_any_row_range_in_tables_of_any_length(input_lengths, start, stop, output_length):
    offsets = np.cumsum([0, *input_lengths])
    spool = Spool.from_tables(pa.table({"x": np.arange(*bounds)}) for bounds in pairwise(offsets))
    tables = list(rechunk_tables(spool.read_tables(start, stop), output_length))
    assert [number for table in tables for number in table["x"].to_pylist()] == list(range(offsets[-1]))[start:stop]
    assert {len(table) for table in tables[:-1]} <= {output_length}
