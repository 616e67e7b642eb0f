"""Compact encodings of weight matrices: quantization and sparse storage."""

from dlfm_jax.compression.quantization import ExportDtype, dequantize_weights, quantize_weights
from dlfm_jax.compression.sparse import decode_sparse, encode_sparse

__all__ = ["ExportDtype", "decode_sparse", "dequantize_weights", "encode_sparse", "quantize_weights"]
