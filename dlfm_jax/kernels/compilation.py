"""Compiling kernels with Numba, and caching their machine code in the user's cache directory.

Numba's own `cache=True` is not used. It ignores changes in the functions that a kernel calls, needs a writable
directory, and executes a damaged file.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from platformdirs import user_cache_path

from dlfm_jax.atomic_write import replace_atomically

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def compile_kernel[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function that Python calls. It is compiled once for each signature, and releases the GIL.

    The cache key covers the source files in the directory of `function` and in this package.

    Args:
        function: The kernel. It has no reference counts, so it cannot allocate or return arrays: the caller passes
            every buffer.

    Returns:
        The Numba dispatcher.
    """
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    dispatcher._cache = _ChecksummedCache(function)
    return dispatcher


def compile_function[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function that only kernels call.

    Args:
        function: The function, which is compiled and cached as part of each kernel that calls it.

    Returns:
        The Numba dispatcher, which Python must not call.
    """
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def compile_inline[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function that only kernels call, and that LLVM must inline into each caller.

    Args:
        function: The function, which is compiled and cached as part of each kernel that calls it.

    Returns:
        The Numba dispatcher, which Python must not call.
    """
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def get_cache_directory() -> Path:
    """Locate the cached machine code.

    Returns:
        The directory `kernels` in `NUMBA_CACHE_DIR` if that is set, and otherwise in the user's `dlfm-jax` cache.
    """
    return Path(numba.config.CACHE_DIR or user_cache_path("dlfm-jax"), "kernels")


class _ChecksummedCache(NullCache):
    """Stores one file for each signature. A file is renamed into place when complete, so processes need no lock."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def load_overload(self, signature: object, target_context: Any) -> CompileResult | None:
        """Return the cached code for `signature` and `target_context`, or None if its file is unreadable or damaged."""
        path = self._get_path(signature, target_context.codegen())
        with suppress(OSError):
            content = path.read_bytes()
            payload = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == _compute_checksum(path, payload):
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        """Write `result`, the code for `signature`, if the cache directory is writable."""
        path = self._get_path(signature, result.codegen)
        payload = serialize.dumps(result._reduce())
        with suppress(OSError):
            path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            with replace_atomically(path) as temporary_path:
                temporary_path.write_bytes(_compute_checksum(path, payload) + payload)

    def _get_path(self, signature: object, codegen: Any) -> Path:
        """Return the file for `signature`, named by a hash of the sources, the versions and the CPU of `codegen`."""
        directories = (Path(__file__).parent, Path(inspect.getfile(self._function)).parent)
        versions = (sys.version, numba.__version__, numba.config.BOUNDSCHECK, codegen.magic_tuple())
        key = repr((self._function.__module__, signature, versions, *map(_hash_sources, directories)))
        return get_cache_directory() / f"{self._function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """Hash `payload` and the file name in `path`, so that one kernel's file is never loaded as another's."""
    return hashlib.sha256(path.name.encode() + payload).digest()


@cache
def _hash_sources(directory: Path) -> str:
    """Hash the Python files in `directory`."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.glob("*.py")))).hexdigest()
