"""`Column`: a column as dictionary-encoded text, with one canonical form for each value whatever its stored type."""

__lazy_modules__ = ["dlfm_jax.data.compiled.codes"]

import re
import unicodedata
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dlfm_jax.data.compiled.codes import count_codes, gather_words, renumber_codes

TEXT = pa.large_string()
"""The Arrow type of all cells."""
LIST_SEPARATOR = "\x1f"
"""Joins the items of a cell that was read as a list."""
CANONICAL_CHARACTERS = frozenset("0123456789abcdefghijklmnopqrstuvwxyz_-:|/")
"""The characters of most ids. Text that has only these characters is already canonical."""

_CANONICAL_BYTES = "".join(CANONICAL_CHARACTERS).encode()
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_UUID_BYTES = 16

type CellTransform = Callable[[pa.Array], pa.Array]
"""Maps an array of `TEXT` to another of the same length."""


class Column(NamedTuple):
    """A dictionary-encoded column, in which row i has the text `cells[codes[i]]`.

    Attributes:
        codes: Each row's index into `cells`, with shape (rows,).
        cells: The dictionary, of type `TEXT`. Its cells are in order of first appearance, and each is used by a row.
    """

    codes: NDArray[np.signedinteger]
    cells: pa.Array

    @classmethod
    def from_array(cls, array: pa.Array) -> "Column":
        """Convert an array of any type to the text that a CSV file would have.

        Args:
            array: One value for each row. The items of a list are joined with `LIST_SEPARATOR`.

        Returns:
            The column, in which null and NaN are the empty string.

        Raises:
            pyarrow.ArrowException: The array's type cannot be converted to text.
        """
        if not len(array):
            return cls(np.zeros(0, np.int32), pa.array([], TEXT))
        if pa.types.is_nested(array.type):
            array = _join_lists(array)
        encoded = array.dictionary_encode()
        null_code = len(encoded.dictionary)
        indices = encoded.indices.cast(pa.int32()).fill_null(null_code) if encoded.null_count else encoded.indices
        codes, used_codes = renumber_codes(indices.to_numpy(), null_code + 1)
        used_values = encoded.dictionary.take(pa.array(used_codes, mask=used_codes == null_code))
        return cls(codes, _convert_to_text(used_values))

    @classmethod
    def from_tokenizer(cls, array: pa.DictionaryArray) -> "Column":
        """Wrap an unfiltered array from a text reader, without renumbering it.

        Args:
            array: An array without nulls, whose dictionary is in order of first appearance and has no unused cell.

        Returns:
            The column, which shares the array's memory.
        """
        return cls(array.indices.to_numpy(), _convert_to_text(array.dictionary))

    def map_cells(self, transform: CellTransform) -> "Column":
        """Transform each distinct cell.

        Args:
            transform: Takes `cells`. It may return the same object to signal that nothing changed.

        Returns:
            The transformed column, in which cells that became equal are merged.
        """
        transformed = transform(self.cells)
        if transformed is self.cells:
            return self
        merged = transformed.dictionary_encode()
        if len(merged.dictionary) == len(self.cells):
            return Column(self.codes, merged.dictionary)
        return Column(self.expand_to_rows(merged.indices.to_numpy()), merged.dictionary)

    def expand_to_rows(self, cell_values: NDArray) -> NDArray:
        """Give each row the value of its cell.

        Args:
            cell_values: An array with shape (cells,).

        Returns:
            `cell_values[codes]`, with shape (rows,).
        """
        return gather_words(cell_values, self.codes) if cell_values.itemsize == 4 else cell_values.take(self.codes)

    def count_occurrences(self) -> NDArray[np.int64]:
        """Count the rows that have each cell.

        Returns:
            The counts, with shape (cells,).
        """
        return count_codes(self.codes, len(self.cells))

    def to_arrow(self) -> pa.DictionaryArray:
        """Convert the column to Arrow.

        Returns:
            A dictionary array whose indices have the narrowest signed type that holds them.
        """
        codes = np.ascontiguousarray(self.codes, np.min_scalar_type(-len(self.cells) - 1))
        return pa.DictionaryArray.from_arrays(codes, self.cells, safe=False)


def canonicalize_cells(cells: pa.Array) -> pa.Array:
    """Rewrite equivalent texts to one form.

    This strips whitespace, composes accents, and rewrites 7.0 and 7e+00 as 7 and True as true. 007 stays distinct.

    Args:
        cells: An array of `TEXT`.

    Returns:
        The canonical cells. It is `cells` itself if they have only `CANONICAL_CHARACTERS`.
    """
    content, _ = get_bytes(cells)
    if not content.tobytes().translate(None, _CANONICAL_BYTES):
        return cells
    cells = _transform_where(cells, pc.invert(pc.string_is_ascii(cells)), _normalize_unicode)
    cells = pc.utf8_trim_whitespace(cells)
    cells = replace_pattern(cells, ".0", r"^([+-]?\d+)\.0+$", r"\1")
    cells = _transform_where(cells, pc.match_substring(cells, "+"), _expand_exponents)
    lowercase = pc.ascii_lower(cells)
    is_boolean = pc.or_(pc.equal(lowercase, "true"), pc.equal(lowercase, "false"))
    return pc.if_else(is_boolean, lowercase, cells)


def replace_decimal_commas(cells: pa.Array) -> pa.Array:
    """Rewrite 0,5 as 0.5.

    Args:
        cells: An array of text.

    Returns:
        The rewritten cells. It is `cells` itself if none has a comma.
    """
    return replace_pattern(cells, ",", r"^(\s*[+-]?\d+),(\d+(?:[eE][+-]?\d+)?\s*)$", r"\1.\2")


def find_empty_cells(array: pa.Array) -> NDArray[np.bool_]:
    """Find the cells that are null or NaN, or have only whitespace.

    Args:
        array: An array of any type.

    Returns:
        A mask with shape (len(array),).
    """
    if pa.types.is_dictionary(array.type):
        is_empty = find_empty_cells(array.dictionary)
        is_empty_row = pa.array(is_empty).take(array.indices).fill_null(True) if is_empty.any() else array.is_null()
        return to_numpy_mask(is_empty_row)
    if array.type in (pa.string(), TEXT):
        return ~to_numpy_mask(pc.not_equal(pc.utf8_trim_whitespace(array), ""))
    return to_numpy_mask(array.is_null(nan_is_null=True))


def get_bytes(array: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """View the content of an array as bytes.

    Args:
        array: An array of `TEXT` or of integers.

    Returns:
        The bytes, and offsets with shape (len(array) + 1,). Element i is `bytes[offsets[i] : offsets[i + 1]]`.

    Raises:
        TypeError: The array has another type.
    """
    buffers = array.buffers()
    if pa.types.is_integer(array.type):
        offsets = np.arange(array.offset, array.offset + len(array) + 1) * array.type.byte_width
    elif array.type == TEXT:
        offsets = np.frombuffer(buffers[1], np.int64, len(array) + 1, 8 * array.offset) if len(array) else np.r_[0]
    else:
        raise TypeError(f"array must have the type {TEXT} or an integer type, not {array.type}.")
    return np.frombuffer(buffers[-1] or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def replace_pattern(cells: pa.Array, required_substring: str, pattern: str, replacement: str) -> pa.Array:
    """Replace a regular expression, which is slow, in only the cells that can match it.

    Args:
        cells: An array of text.
        required_substring: Text that every match contains. Cells without it are skipped.
        pattern: The regular expression, in RE2 syntax.
        replacement: The replacement, which may refer to the pattern's groups.

    Returns:
        The cells after replacement.
    """
    replace_matches = partial(pc.replace_substring_regex, pattern=pattern, replacement=replacement)
    return _transform_where(cells, pc.match_substring(cells, required_substring), replace_matches)


def to_numpy_mask(array: pa.Array) -> NDArray[np.bool_]:
    """Convert Arrow booleans to NumPy.

    Args:
        array: A boolean array.

    Returns:
        A mask with shape (len(array),), in which null is False.
    """
    return array.fill_null(False).to_numpy(zero_copy_only=False)


def _transform_where(cells: pa.Array, mask: pa.Array, transform: CellTransform) -> pa.Array:
    """Apply `transform` to the `cells` for which `mask` is true."""
    if not mask.true_count:
        return cells
    return pc.replace_with_mask(cells, mask, transform(cells.filter(mask)))


def _normalize_unicode(cells: pa.Array) -> pa.Array:
    """Convert `cells` to NFC and their no-break spaces to spaces. Arrow 18's NFC does not compose accents."""
    texts = pc.replace_substring(cells, "\xa0", " ").to_numpy(zero_copy_only=False)
    return pa.array(map(partial(unicodedata.normalize, "NFC"), texts), cells.type)


def _expand_exponents(cells: pa.Array) -> pa.Array:
    """Rewrite `cells` in the notation of `numpy.savetxt` as plain numbers. An id such as 12e45678 has no plus sign."""
    is_scientific = pc.match_substring_regex(cells, r"^-?\d(\.\d+)?[eE]\+(0?\d|1[0-4])$")
    return _transform_where(cells, is_scientific, lambda numbers: _convert_to_text(numbers.cast(pa.float64())))


def _join_lists(lists: pa.Array) -> pa.Array:
    """Join the items of each of `lists`, as text, with `LIST_SEPARATOR`."""
    items = Column.from_array(pc.list_flatten(lists))
    offsets = np.r_[0, np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())]
    text_lists = pa.LargeListArray.from_arrays(offsets, items.cells.take(items.codes))
    return pc.binary_join(text_lists, pa.scalar(LIST_SEPARATOR, TEXT))


def _convert_to_text(values: pa.Array) -> pa.Array:
    """Cast `values` to `TEXT`. Null and NaN become empty, and whole floats and whole seconds lose their fraction."""
    if values.type == pa.binary(_UUID_BYTES):
        return pa.array(["" if value is None else str(uuid.UUID(bytes=value)) for value in values.to_pylist()], TEXT)
    if values.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(values.type):
        return pa.array([_decode_bytes(value or b"") for value in values.to_pylist()], TEXT)
    text = values if values.type == TEXT else values.cast(TEXT)
    if pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_integer = (np.abs(numbers) < 2.0**63) & (numbers == np.floor(numbers))
        integer_text = pa.array(np.where(is_integer, numbers, 0).astype(np.int64)).cast(TEXT)
        text = pc.if_else(is_integer, integer_text, text)
        text = pc.if_else(np.isnan(numbers), None, text)
    elif pa.types.is_temporal(values.type):
        text = pc.replace_substring_regex(text, r"\.0+(\D|$)", r"\1")
    elif pa.types.is_decimal(values.type):
        text = replace_pattern(text, "E", r"^0E.*", "0")  # Arrow writes a zero of scale 9 as 0E-9.
    return text.fill_null("") if text.null_count else text


def _decode_bytes(value: bytes) -> str:
    """Return `value` as text if it is UTF-8 without binary control codes, and otherwise in hexadecimal."""
    with suppress(UnicodeDecodeError):
        if not _CONTROL_BYTE.search(value):
            return value.decode()
    return value.hex()
