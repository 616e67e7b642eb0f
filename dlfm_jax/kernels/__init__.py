"""The low-level code of the two backends.

The `xla_*` modules hold the workarounds for the XLA compiler. The others are the fused CPU kernels, which Numba
compiles. Those take NumPy arrays, and only `lowering` imports JAX.
"""
