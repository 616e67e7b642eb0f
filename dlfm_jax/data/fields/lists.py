"""Cells that hold lists: splitting them into tokens, and recognising a column of them."""

__lazy_modules__ = ["jaxtyping"]

import re
from collections.abc import Callable, Collection
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from dlfm_jax.data.cells import LIST_SEPARATOR, TEXT, Column, canonicalize_cells, get_bytes, to_numpy_mask
from dlfm_jax.data.chunk import Chunk, Tokens
from dlfm_jax.data.fields.synonyms import MISSING_NAMES
from dlfm_jax.data.numbers import parse_numbers
from dlfm_jax.data.source import MAX_TOKENS

_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\.?\d*(?:e[+-]?\d+)?|None|null|nan"""
_ITEM = rf"(?:np\.\w+\((?:{_LITERAL})\)|{_LITERAL})"
_BRACKETED_LIST_PATTERN = rf"^\[\s*(?:{_ITEM}(?:[,\s]+{_ITEM})*)?\s*\]$"
"""A list as Python, NumPy or JSON writes it. `[deleted]` does not match."""
_ITEM_EXPRESSION = re.compile(rf"(?:np\.\w+\()?({_LITERAL})")
_UNKNOWN_ESCAPE = re.compile(r"""(\\[\\'"bfnrtuxU])|\\(.)""")
"""Its second group is the character of an escape that Python lacks, such as JSON's escaped slash."""

type NameLookup = Callable[[pa.Array], Int[np.ndarray, " names"]]
"""Returns the id of each name in a vocabulary, or 0."""


def split_cells(
    chunk: Chunk, name: str, separator: str, find_ids: NameLookup, missing_names: Collection[str]
) -> Tokens:
    """Split a column into tokens: `a|b|c` and `['a', 'b', 'c']` have three, and an empty cell has none.

    Args:
        chunk: The records.
        name: The column's name.
        separator: The text between a cell's items.
        find_ids: Looks up names in the field's vocabulary. A name that it has keeps its meaning, brackets included.
        missing_names: The names that give no token, unless the vocabulary has them.

    Returns:
        The tokens, without values.

    Raises:
        DlfmError: If a cell has more than `MAX_TOKENS` items.
    """
    codes, cells = chunk.get_column(name)
    if (is_bracketed := _match_bracketed_lists(cells)).any():
        first_items = pc.list_element(pc.split_pattern(cells.filter(is_bracketed), separator, max_splits=1), 0)
        is_bracketed[is_bracketed] = find_ids(first_items) == 0
        cells = _remove_brackets(cells, is_bracketed)
    item_lists = pc.split_pattern(pc.replace_substring(cells, LIST_SEPARATOR, separator), separator)
    items = Column.from_array(item_lists.flatten()).map_cells(canonicalize_cells)
    is_missing = to_numpy_mask(pc.is_in(items.cells, pa.array(missing_names, TEXT)))
    is_missing[is_missing] = find_ids(items.cells.filter(is_missing)) == 0
    is_present = (~is_missing & to_numpy_mask(pc.not_equal(items.cells, "")))[items.codes]
    cell_offsets = np.r_[0, np.cumsum(is_present)][item_lists.offsets.to_numpy()]
    problem = f"holds more than {MAX_TOKENS:,} values, which is the limit."
    chunk.check_cells(name, np.diff(cell_offsets) <= MAX_TOKENS, problem)
    row_lists = pa.LargeListArray.from_arrays(cell_offsets, items.codes[is_present]).take(codes)
    names = Column.from_array(pa.DictionaryArray.from_arrays(row_lists.flatten(), items.cells))
    return Tokens(names, row_lists.offsets.to_numpy())


def split_token_weights(chunk: Chunk, name: str, tokens: Tokens) -> Tokens:
    """Split each `value:weight` token at its last colon. The default weight is 1.

    Args:
        chunk: The records.
        name: The column's name.
        tokens: The result of `split_cells` for that column.

    Returns:
        The tokens, with their weights as values.

    Raises:
        DlfmError: If a weight is not a finite number.
    """
    codes, cells = tokens.names
    names, weight_texts = pc.extract_regex(cells, r"(?s)^(?P<name>.*):\s*(?P<weight>[^:]*)$").flatten()
    cell_weights, _ = parse_numbers(weight_texts.fill_null("1"))
    weights = cell_weights[codes]
    invalid_counts = np.diff(np.r_[0, np.cumsum(~np.isfinite(weights))][tokens.offsets])
    problem = "has a weight that is not a finite number. Write value:weight, as in news:0.7."
    chunk.check_rows(name, invalid_counts == 0, problem)
    return Tokens(Column(codes, pc.coalesce(names, cells)).map_cells(canonicalize_cells), tokens.offsets, weights)


def find_list_items(cells: pa.Array, separator: str, *, is_list_column: bool) -> pa.Array | None:
    """Decide whether a column holds lists.

    Text with `separator` is a list if the cells differ in length and share their items. A composite key such as
    `12|34` always has the same length, and the parts of a title such as `News | Site` seldom recur.

    Args:
        cells: Cells of the column, which may repeat.
        separator: The text between a list's items.
        is_list_column: Whether the column's type is a list.

    Returns:
        The items of the distinct cells, or None if the column does not hold lists.
    """
    content = get_bytes(cells)[0].tobytes()
    if not (is_list_column or b"[" in content or separator.encode() in content):
        return None
    cells = cells.filter(pc.invert(pc.is_in(cells, pa.array(MISSING_NAMES, TEXT)))).unique()
    is_bracketed = _match_bracketed_lists(cells)
    if is_list_column or is_bracketed.mean() > 0.9:
        return pc.split_pattern(_remove_brackets(cells, is_bracketed), LIST_SEPARATOR).flatten()
    item_lists = pc.split_pattern(cells, separator)
    lengths = pc.list_value_length(item_lists).to_numpy()
    items = item_lists.flatten()
    if len(cells) < 4 or np.bincount(lengths).max() > 0.9 * len(cells) or (lengths > 1).mean() < 0.25:
        return None
    recurring_counts = pc.value_counts(items).field("counts").to_numpy()
    return items if recurring_counts[recurring_counts > 1].sum() >= 0.7 * len(items) else None


def _match_bracketed_lists(cells: pa.Array) -> Bool[np.ndarray, " cells"]:
    """Return a writable mask of the `cells` that are lists in brackets."""
    is_bracketed = to_numpy_mask(pc.starts_with(cells, "["))
    if is_bracketed.any():
        is_bracketed = to_numpy_mask(pc.match_substring_regex(cells, _BRACKETED_LIST_PATTERN))
    return is_bracketed


def _remove_brackets(cells: pa.Array, is_bracketed: Bool[np.ndarray, " cells"]) -> pa.Array:
    """Rewrite the `cells` for which `is_bracketed` is true as their items, joined with `LIST_SEPARATOR`."""
    texts = cells.filter(is_bracketed).to_pylist()
    joined_texts = [LIST_SEPARATOR.join(map(_parse_literal, _ITEM_EXPRESSION.findall(text))) for text in texts]
    return pc.replace_with_mask(cells, pa.array(is_bracketed), pa.array(joined_texts, TEXT))


def _parse_literal(literal: str) -> str:
    """Return the text of `literal`, which matches `_LITERAL`. A null has none."""
    if literal[0] not in "'\"":
        return "" if literal.isalpha() else literal.removesuffix(".")
    text = literal[1:-1]
    if "\\" in text:
        with suppress(UnicodeError):
            encoded_text = _UNKNOWN_ESCAPE.sub(r"\1\2", text).encode("latin-1", "backslashreplace")
            # JSON escapes an emoji as two surrogates, which the round trip through UTF-16 joins.
            return encoded_text.decode("unicode_escape").encode("utf-16", "surrogatepass").decode("utf-16")
    return text
