import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax.compression import decode_sparse, encode_sparse


def create_matrix(row_count, column_count, zero_fraction):
    rng = np.random.default_rng(0)
    shape = (row_count, column_count)
    return (rng.normal(size=shape) * (rng.random(shape) >= zero_fraction)).astype(np.float32)


def count_bytes(arrays):
    return sum(array.nbytes for array in arrays.values())


@given(st.integers(0, 90), st.integers(0, 9), st.floats(0, 1))
def test_encoding_round_trips_and_never_increases_size(row_count, column_count, zero_fraction):
    matrix = create_matrix(row_count, column_count, zero_fraction)
    encoded = encode_sparse({"w": matrix})
    np.testing.assert_array_equal(decode_sparse(encoded)["w"], matrix, strict=True)
    assert count_bytes(encoded) <= matrix.nbytes


def test_zero_takes_one_bit():
    matrix = create_matrix(1000, 8, 0.9)
    mask_bytes = 1000
    shape_bytes = 16
    assert count_bytes(encode_sparse({"w": matrix})) == 4 * np.count_nonzero(matrix) + mask_bytes + shape_bytes


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"w/nonzero": np.ones(1, np.float32)}, r"w/nonzero has shape \(1,\); expected"),
        ({"w/shape": np.array([10**9, 8])}, "reshape"),
    ],
)
def test_inconsistent_tensors_are_rejected(damage, message):
    with pytest.raises(ValueError, match=message):
        decode_sparse(encode_sparse({"w": create_matrix(100, 8, 0.5)}) | damage)
