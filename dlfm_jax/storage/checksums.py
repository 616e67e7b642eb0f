"""Checksums of whole files.

A file that stores its own checksum is hashed with `PLACEHOLDER` in its position. This rule is the same in every format
version from 2 on, so a reader can distinguish a damaged version number from a newer release.
"""

from pathlib import Path

import xxhash

from dlfm_jax.errors import DlfmError

PLACEHOLDER = "0" * 32
_CHUNK_BYTES = 1 << 18
"""Small enough to stay in the processor's cache between the read and the hash."""


class StoredFileError(DlfmError):
    """Raised for a stored file that cannot be used. The message names the file."""


class DamagedFileError(StoredFileError):
    """Raised for a file whose bytes differ from those that were written."""


def compute_checksum(path: Path, embedded_checksum: str = PLACEHOLDER) -> str:
    """Hash a file in constant memory.

    Args:
        path: The file.
        embedded_checksum: A checksum near the start of the file. Its first occurrence is hashed as `PLACEHOLDER`.

    Returns:
        The XXH3-128 hash, as 32 hexadecimal digits.
    """
    with path.open("rb") as file:
        hasher = xxhash.xxh3_128(file.read(_CHUNK_BYTES).replace(embedded_checksum.encode(), PLACEHOLDER.encode(), 1))
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        while byte_count := file.readinto(buffer):
            hasher.update(buffer[:byte_count])
    return hasher.hexdigest()


def matches_checksum(path: Path, checksum: str) -> bool:
    """Test whether a file is unchanged.

    Args:
        path: The file. It need not exist.
        checksum: Its expected checksum, which the file may embed.

    Returns:
        Whether the file exists and has that checksum.
    """
    return path.is_file() and compute_checksum(path, checksum) == checksum


def compute_text_checksum(text: str) -> str:
    """Hash a string.

    Args:
        text: The string.

    Returns:
        The XXH3-128 hash of its UTF-8 encoding, as 32 hexadecimal digits.
    """
    return xxhash.xxh3_128_hexdigest(text.encode())


def embed_checksum(path: Path) -> str:
    """Replace the first `PLACEHOLDER` in a file by the file's checksum.

    Args:
        path: A complete file that has `PLACEHOLDER` near its start.

    Returns:
        The checksum.
    """
    checksum = compute_checksum(path)
    with path.open("rb+") as file:
        file.seek(file.read(_CHUNK_BYTES).index(PLACEHOLDER.encode()))
        file.write(checksum.encode())
    return checksum
