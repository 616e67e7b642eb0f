"""Numba kernels that tokenize text, intern strings and rearrange columns.

Other modules list these in `__lazy_modules__`, so Numba is imported only when records are read. Integer constants are
NumPy scalars, because Numba compiles a function again for each Python literal that it is called with.
"""
