import numpy as np
import pytest

from dlfm_jax.compression import dequantize_weights, quantize_weights

MATRIX = np.array([[1.27, 0, -254], [0.5, 0, 0], [-0.004, 0, 3.2]], np.float32)


def test_int8_has_one_scale_per_column_and_preserves_zeros():
    quantized = quantize_weights({"w": MATRIX}, ["w"], "int8")
    assert quantized["w"].tolist() == [[127, 0, -127], [50, 0, 0], [0, 0, 2]]
    np.testing.assert_allclose(quantized["w/scales"], [0.01, 0, 2])
    restored = dequantize_weights(quantized, ["w"])
    assert list(restored) == ["w"]
    np.testing.assert_allclose(restored["w"], [[1.27, 0, -254], [0.5, 0, 0], [0, 0, 4]], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_only_selected_keys_are_converted(dtype):
    quantized = quantize_weights({"selected": MATRIX, "other": MATRIX}, ["selected"], dtype)
    assert quantized["selected"].dtype == dtype
    assert quantized["other"] is MATRIX
    assert dequantize_weights(quantized, ["selected"])["selected"].dtype == np.float32
