from unittest.mock import patch

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax.data import spool
from dlfm_jax.data.splits import Shuffle


@given(st.integers(1, 3000), st.integers(0, 2**32 - 1))
def test_shuffle_is_permutation_whose_inverse_matches_external_sort(row_count, seed):
    shuffle = Shuffle(row_count, seed)
    indices = np.arange(row_count)
    positions = shuffle.compute_positions(indices)
    assert sorted(positions) == list(indices)
    with patch.object(spool, "MAX_SORT_BYTES", 8000):
        unsorted = spool.Spool.from_tables([pa.table({"x": indices, "position": positions})])
        sorted_table = pa.concat_tables(spool.sort_spool(unsorted, "position"))
    assert sorted_table["x"].to_pylist() == shuffle.compute_record_indices(indices).tolist()


def test_shuffle_is_uncorrelated_with_file_order_adjacent_rows_and_other_seeds():
    indices = np.arange(100_000)
    positions = Shuffle(len(indices), 0).compute_positions(indices)
    other_seed_positions = Shuffle(len(indices), 1).compute_positions(indices)
    correlations = np.corrcoef([indices, positions, np.roll(positions, 1), other_seed_positions])
    assert np.abs(correlations - np.eye(4)).max() < 0.015
