"""Decompressing, decoding and splitting a text file into blocks of whole lines."""

__lazy_modules__ = ["dlfm_jax.data.compiled.scanning"]

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.data.compiled.scanning import allocate_text, has_long_line, normalize_lines
from dlfm_jax.data.source import MAX_LINE_LENGTH
from dlfm_jax.errors import DlfmError

BLOCK_SIZE = 1 << 24
"""The number of bytes that are read for each block. Each block becomes one chunk."""
PARQUET_MAGIC = b"PAR1"
"""The first bytes of a Parquet file."""

_COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_ESCAPED_BYTE = re.compile("[\ud800-\udfff]")


class TextBlock(NamedTuple):
    """Whole lines in UTF-8, each ending in a line feed.

    Attributes:
        first_line: The 1-based number of the first line in its file.
        text: The lines, followed by at least the padding of `allocate_text`.
        size: The number of bytes in the lines.
    """

    first_line: int
    text: NDArray[np.uint8]
    size: int

    def decode_text(self, start: int = 0) -> str:
        """Decode the end of the block.

        Args:
            start: The position of the first byte to decode.

        Returns:
            The text from `start` on.
        """
        return self.text[start : self.size].tobytes().decode()

    def get_line_number(self, position: int) -> int:
        """Find the line of a byte.

        Args:
            position: The byte's position in the block.

        Returns:
            The line's number in the file.
        """
        return self.first_line + int(np.count_nonzero(self.text[:position] == ord("\n")))

    def drop_prefix(self, size: int) -> "TextBlock":
        """Remove the first lines.

        Args:
            size: Their total size in bytes.

        Returns:
            A view of the remaining lines.
        """
        return TextBlock(self.get_line_number(size), self.text[size:], self.size - size)

    def append_block(self, next_block: "TextBlock") -> "TextBlock":
        """Concatenate two blocks.

        Args:
            next_block: The block that follows this one in the file.

        Returns:
            A new block with a copy of the lines of both.
        """
        text = np.concatenate([self.text[: self.size], next_block.text])
        return TextBlock(self.first_line, text, self.size + next_block.size)


class TextFile(NamedTuple):
    """A text file. Its lines may end in LF, CR LF or CR, and are read as ending in LF.

    Attributes:
        path: The file, which may be compressed.
        encoding: The name of its encoding.
    """

    path: Path
    encoding: str

    def read_first_lines(self, line_count: int) -> list[str]:
        """Read the start of the file.

        Args:
            line_count: The maximum number of lines.

        Returns:
            The lines, without their line feeds.

        Raises:
            DlfmError: The file is unreadable, or a line is too long or cannot be decoded.
        """
        return [line.removesuffix("\n") for line in islice(self.read_lines(), line_count)]

    def read_lines(self, first_line: int = 1) -> Iterator[str]:
        """Read line by line. This is slow, and serves only headers and error messages.

        Args:
            first_line: The number of the first line to yield.

        Yields:
            Each line, with its line feed.

        Raises:
            DlfmError: The file is unreadable, or a line is too long or cannot be decoded.
        """
        with self._open_stream() as stream, io.TextIOWrapper(stream, self.encoding, "surrogateescape") as text:
            lines = iter(partial(text.readline, MAX_LINE_LENGTH + 1), "")
            for line_number, line in enumerate(lines, 1):
                if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
                    problem = f"the line is longer than {MAX_LINE_LENGTH:,} characters, the limit."
                    raise DlfmError(f"{self.path}, line {line_number}: {problem}")
                if not line.isascii() and (escaped := _ESCAPED_BYTE.search(line)):
                    byte = ord(escaped[0]) & 0xFF
                    raise self._make_encoding_error(f"{self.path}, line {line_number}: the byte 0x{byte:02X}")
                if line_number >= first_line:
                    yield line.removeprefix("\ufeff") if line_number == 1 else line

    def read_blocks(self, first_line: int = 1) -> Iterator[TextBlock]:
        """Read the file in blocks of about `BLOCK_SIZE` bytes.

        Args:
            first_line: The number of the first line to yield.

        Yields:
            Non-empty blocks, transcoded to UTF-8.

        Raises:
            DlfmError: The file is unreadable, or a line is too long or cannot be decoded.
        """
        with self._open_stream() as stream:
            try:
                for block in _split_blocks(pa.transcoding_input_stream(stream, self.encoding, "utf-8")):
                    while block.size and block.first_line < first_line:
                        line_size = next(re.finditer(b"\n", block.text.data)).end()
                        block = block.drop_prefix(line_size)
                    if block.size:
                        yield block
            except (UnicodeError, _InvalidTextError):
                self._raise_first_error()

    @contextmanager
    def _open_stream(self) -> Iterator[pa.NativeFile]:
        """Open the decompressed bytes, and convert read and decoding errors to `DlfmError`."""
        try:
            with open_decompressed(self.path) as stream:
                yield stream
        except UnicodeError:
            raise self._make_encoding_error(str(self.path)) from None
        except OSError as error:
            raise DlfmError(f"{self.path} cannot be read: {error}") from None

    def _raise_first_error(self) -> NoReturn:
        """Read the file again line by line, so that the error has a line number."""
        for _ in self.read_lines():
            pass
        raise self._make_encoding_error(str(self.path))

    def _make_encoding_error(self, subject: str) -> DlfmError:
        """Create the error for `subject`, which is the file or one of its bytes."""
        return DlfmError(
            f"{subject} is not {self.encoding.upper()} text. Save the file as UTF-8, or name its encoding in "
            "data.encoding or --encoding, such as cp1252 or utf-16. A compressed file's name must end in .gz, .bz2 "
            "or .zst."
        )


def get_suffix_compression(path: Path) -> str | None:
    """Look up the compression that a file's last suffix implies.

    Args:
        path: The file, which need not exist.

    Returns:
        Arrow's name for the codec, or None.
    """
    return _COMPRESSION_BY_SUFFIX.get(path.suffix.lower())


def is_compressed(path: Path) -> bool:
    """Test whether a file is compressed as a whole. `x.parquet.gzip` often has only compressed pages, and is not.

    Args:
        path: The file.

    Returns:
        Whether it has a compression suffix and does not start as Parquet.

    Raises:
        OSError: The file cannot be opened.
    """
    with path.open("rb") as file:
        return get_suffix_compression(path) is not None and file.read(len(PARQUET_MAGIC)) != PARQUET_MAGIC


def open_decompressed(path: Path) -> pa.NativeFile:
    """Open a file for reading.

    Args:
        path: The file, which may be compressed.

    Returns:
        A stream of its decompressed bytes.

    Raises:
        OSError: The file cannot be opened.
    """
    return pa.input_stream(str(path), get_suffix_compression(path) if is_compressed(path) else None)


def read_first_bytes(path: Path, size: int) -> bytes:
    """Read the start of a file.

    Args:
        path: The file, which may be compressed.
        size: The maximum number of bytes.

    Returns:
        Its first decompressed bytes.

    Raises:
        DlfmError: The file is unreadable.
    """
    try:
        with open_decompressed(path) as stream:
            return stream.read(size)
    except OSError as error:
        raise DlfmError(f"{path} cannot be read: {error}") from None


class _InvalidTextError(Exception):
    """A block has invalid UTF-8, or a line longer than `MAX_LINE_LENGTH`."""


def _split_blocks(stream: pa.NativeFile) -> Iterator[TextBlock]:
    """Read the UTF-8 `stream` directly into each block's array, after the incomplete last line of the previous one."""
    remainder = np.frombuffer(stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8), np.uint8)
    first_line = 1
    while True:
        text = allocate_text(len(remainder) + BLOCK_SIZE)
        text[: len(remainder)] = remainder
        size = len(remainder) + stream.readinto(text[len(remainder) : len(remainder) + BLOCK_SIZE])
        if size == 0:
            return
        if size == len(remainder):  # The stream has ended, and its last line has no line feed.
            text[size] = ord("\n")
            size += 1
        size, complete_size, line_count, is_ascii = normalize_lines(text, size)
        if has_long_line(text, size, MAX_LINE_LENGTH) or not (is_ascii or _is_utf8(text[:complete_size])):
            raise _InvalidTextError
        remainder = text[complete_size:size].copy()
        yield TextBlock(first_line, text, complete_size)
        first_line += line_count


def _is_utf8(data: NDArray[np.uint8]) -> bool:
    """Return whether `data` is valid UTF-8."""
    offsets = np.array([0, len(data)], np.int64)
    try:
        pa.LargeStringArray.from_buffers(1, pa.py_buffer(offsets), pa.py_buffer(data)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
