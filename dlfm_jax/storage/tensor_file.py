"""Reading, validating and writing safetensors files: named arrays with a JSON header, and no executable code."""

import errno
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dlfm_jax.atomic_write import replace_atomically
from dlfm_jax.storage import keys
from dlfm_jax.storage.checksums import PLACEHOLDER, DamagedFileError, StoredFileError, compute_checksum, embed_checksum

type Arrays = dict[str, NDArray]
"""The tensors of a file, by stored key."""

type Header = dict[str, Any]
"""The JSON header of a file, by stored key."""


type FileKind = Literal["model", "export", "checkpoint"]

_PARSING_ERRORS = (SafetensorError, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def write_tensors(path: Path, header: Header, arrays: Arrays) -> str:
    """Write a safetensors file atomically.

    Args:
        path: The file to create or replace.
        header: The JSON header, to which the checksum and the format version are added.
        arrays: The tensors, in C order.

    Returns:
        The file's checksum.

    Raises:
        OSError: If the file cannot be written. An existing file at `path` is then unchanged.
    """
    header = {keys.CHECKSUM: PLACEHOLDER, keys.FORMAT_VERSION: keys.CURRENT_VERSION, **header}
    with replace_atomically(path) as temporary_path:
        # Some versions of safetensors create a file that only its owner can read, so restore the default mode.
        default_mode = temporary_path.stat().st_mode
        try:
            save_file(arrays, temporary_path, {keys.METADATA: json.dumps(header)})
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error), str(temporary_path)) from None
        with suppress(OSError):  # Not every file system has modes.
            temporary_path.chmod(default_mode)
        return embed_checksum(temporary_path)


def read_tensors(
    path: Path, file_kind: FileKind, key_filter: Callable[[str], bool] | None = None
) -> tuple[Header, Arrays]:
    """Verify and read a file that `write_tensors` wrote. Call it inside `translate_read_errors`.

    Args:
        path: The file.
        file_kind: What it is expected to contain, for the error message.
        key_filter: Returns whether to load the tensor with a given key. By default, all are loaded. The checksum
            covers the other tensors too.

    Returns:
        The header and the selected tensors.

    Raises:
        DamagedFileError: If the file is not a safetensors file with a header, or does not match its checksum.
        DlfmError: If a newer release wrote it.
        OSError: If it cannot be read.
    """
    path.open("rb").close()  # safetensors reports every failure to open a file as a missing file.
    with translate_read_errors(path, file_kind, DamagedFileError), safe_open(path, "numpy") as file:
        header = _parse_header(file.metadata())
        verify_header(path, header, lambda checksum: compute_checksum(path, checksum))
        return header, {key: file.get_tensor(key) for key in filter(key_filter, file.keys())}


def read_header(path: Path) -> Header | None:
    """Read the header of a file, without verifying its checksum.

    Args:
        path: Any path.

    Returns:
        The header, or None unless `path` is a readable file that has one.
    """
    with suppress(OSError, *_PARSING_ERRORS):
        if path.is_file():
            with safe_open(path, "numpy") as file:
                return _parse_header(file.metadata())
    return None


def read_checksum(path: Path) -> str:
    """Get the checksum that identifies a file.

    Args:
        path: Any file.

    Returns:
        The checksum in its header, unverified, or else that of its content. In both cases, the file is unchanged for
        as long as `compute_checksum(path, checksum)` equals it.
    """
    return (read_header(path) or {}).get(keys.CHECKSUM) or compute_checksum(path)


def identify_file(path: Path) -> FileKind | None:
    """Determine from its header what a file contains.

    Args:
        path: Any path.

    Returns:
        The kind of the file, or None if this library did not write it or its header is unreadable.
    """
    header = read_header(path)
    if header is None:
        return None
    if keys.CHECKPOINT_MODEL_NAMES in header or keys.CHECKPOINT_STRUCTURE in header:
        return "checkpoint"
    return "export" if keys.EXPORT_DTYPE in header else "model"


def verify_header(path: Path, header: Header, compute_actual_checksum: Callable[[str], str]) -> None:
    """Check the checksum and the format version of a file. Only version 1 may lack a checksum.

    Args:
        path: The file, for the error message.
        header: Its header.
        compute_actual_checksum: Takes the stored checksum, and returns that of the file's content.

    Raises:
        KeyError: If `header` lacks the format version or a required checksum.
        ValueError: If the checksums differ, or the version is not a positive integer.
        DlfmError: If a newer release wrote the file.
    """
    version = header[keys.FORMAT_VERSION]
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}; expected a positive integer")
    is_newer = version > keys.CURRENT_VERSION
    if keys.CHECKSUM in header or 1 < version <= keys.CURRENT_VERSION:
        checksum = header[keys.CHECKSUM]
        if compute_actual_checksum(checksum) != checksum:
            note = f", and its format version, {version}, would be that of a newer release" if is_newer else ""
            raise ValueError(f"its content does not match its checksum{note}")
    if is_newer:
        raise StoredFileError(
            f"{path} comes from a newer release (format version {version}; this release reads up to "
            f"{keys.CURRENT_VERSION}). Upgrade dlfm-jax."
        )


def _parse_header(metadata: dict[str, str] | None) -> Header:
    """Return the JSON object in the safetensors `metadata`."""
    return dict(json.loads((metadata or {})[keys.METADATA]).items())


@contextmanager
def translate_read_errors(
    path: Path, file_kind: str, error_type: type[StoredFileError] = StoredFileError
) -> Iterator[None]:
    """Report any parsing or validation error inside the `with` block as a damaged file.

    Args:
        path: The file or directory that the block reads.
        file_kind: What it is expected to contain: `model`, `checkpoint` or `run`.
        error_type: The exception to raise.

    Raises:
        DlfmError: With `path` and the original error's message. For a KeyError, it names the missing key.
    """
    try:
        yield
    except StoredFileError:
        raise
    except _PARSING_ERRORS as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise error_type(f"{path} is truncated, damaged or not a dlfm {file_kind}: {cause}") from None


def get_checked_array(arrays: Arrays, key: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray:
    """Look up a tensor and validate it.

    Args:
        arrays: The tensors of a file.
        key: The key to look up.
        shape: The expected shape.
        dtype: The expected dtype.

    Returns:
        `arrays[key]`.

    Raises:
        KeyError: If `key` is missing.
        ValueError: If the tensor has another shape or dtype, or an element that is not finite.
    """
    array = arrays[key]
    if array.shape != shape:
        raise ValueError(f"{key} has shape {array.shape}; expected {shape}")
    if array.dtype != dtype:
        raise ValueError(f"{key} has dtype {array.dtype}; expected {np.dtype(dtype)}")
    if not is_finite(array):
        raise ValueError(f"{key} is not finite")
    return array


def check_elements(key: str, array: NDArray, is_valid: NDArray[np.bool_], expected: str) -> None:
    """Reject a vector that has an invalid element.

    Args:
        key: The vector's key, for the error message.
        array: The vector, of shape (elements,).
        is_valid: Whether each element is valid, of shape (elements,).
        expected: A description of the valid values.

    Raises:
        ValueError: With the index and the value of the first invalid element.
    """
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(f"{key}[{index}] is {array[index]}; expected {expected}")


def is_finite(array: NDArray) -> bool:
    """Test for NaN and infinity without allocating an array of the same size.

    Args:
        array: A numeric array of any shape.

    Returns:
        Whether every element is finite.
    """
    return bool(np.isfinite([array.min(initial=0), array.max(initial=0)]).all())
