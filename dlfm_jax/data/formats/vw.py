"""Vowpal Wabbit's text format: `[label [weight [base]]] [tag]|namespace[:scale] name[:value] ...`.

`benchmarks/vw_parser.py` compares this reader with that program's parser.
"""

__lazy_modules__ = ["dlfm_jax.data.compiled.token_grammars", "dlfm_jax.data.compiled.tokenizer"]

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dlfm_jax.data.cells import Column, get_bytes, to_numpy_mask
from dlfm_jax.data.compiled.token_grammars import LABEL_GROUP, tokenize_vw
from dlfm_jax.data.compiled.tokenizer import Tokenizer
from dlfm_jax.data.formats.text import TextFile
from dlfm_jax.data.formats.tokens import TokenizedBlock, create_token_source, matches_first_record
from dlfm_jax.data.numbers import parse_numbers
from dlfm_jax.data.source import Source, SourceOptions

_HEADER_COLUMNS = ("label", "weight", "tag")
_NUMBER_PATTERN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_HEADER_PATTERN = (
    rf"(?i)^\s*(?:(?P<label>{_NUMBER_PATTERN}|true|false)\s+"
    rf"(?:(?P<weight>{_NUMBER_PATTERN})\s+(?:(?P<base>{_NUMBER_PATTERN})\s+)?)?)?"
    r"(?:'(?P<tag>\S*)\s*)?$"
)
_AMBIGUOUS_HEADERS = (
    (
        b"\t",
        r"^[^\t]*\t\s*[^\s'|][^ ]* ",
        "has a tab between its numbers, and Vowpal Wabbit would ignore the text before the tab. Use spaces.",
    ),
    (
        b"\n",
        r"^[^']*\S\n$",
        "has no bar, so Vowpal Wabbit would read its last number as a tag. End the line with ' |'.",
    ),
)
"""The headers with a weight in which Vowpal Wabbit finds other numbers: a required byte, a pattern and the error."""
_BASE_PROBLEM = (
    "has a base prediction other than 0, and an offset to the logit is not supported. Remove the third number, or "
    "make it a feature, as in '|base logit:0.5'."
)
_FEATURE_PROBLEM = (
    "is not name:value. A value is a finite number. A feature's value may also be text that does not start as a "
    "number does, with a space before the next bar."
)
_END_OF_STRING = 1 << 30
"""An index beyond the end of any header."""


def open_vw(path: Path, options: SourceOptions) -> Source:
    """Open a Vowpal Wabbit file.

    Args:
        path: The file.
        options: The reader options, of which only `encoding` applies.

    Returns:
        A source with one field for each namespace. The unnamed namespace is the field `|`, and a namespace named
        `label`, `weight` or `tag` keeps its bar, as in `|tag`.
    """
    return create_token_source(
        TextFile(path, options.encoding), "vw", _HEADER_COLUMNS, lambda: Tokenizer(tokenize_vw), _parse_tokens
    )


def is_vw(lines: Sequence[str]) -> bool:
    """Test for Vowpal Wabbit's records.

    Args:
        lines: The first lines of a file.

    Returns:
        Whether the first record with features has a header followed by a bar.
    """
    return matches_first_record(lines, r"(([+-]?[\d.]+\s+){1,3}[^\s|]*\s*|'\S*\s*|)\|\S*\s.*")


def _parse_tokens(tokens: TokenizedBlock) -> dict[str, pa.Array]:
    """Validate `tokens`, and return the header columns and the namespaces' columns."""

    def get_field_name(key: int) -> str:
        namespace = tokens.stream.keys[key].as_py()
        return namespace if namespace[1:] in ("", *_HEADER_COLUMNS) else namespace[1:]

    tokens.check_words(np.zeros(0, np.intp), rb"\|[^ \t\n|]*|[^ \t\n|]+", _FEATURE_PROBLEM)
    header_cells = _parse_headers(tokens)
    [headers], field_columns = tokens.build_columns(1, tokens.feature_fields, get_field_name, sum_repeats=True)
    columns = {name: pa.DictionaryArray.from_arrays(headers.indices, cells) for name, cells in header_cells.items()}
    return columns | field_columns


def _parse_headers(tokens: TokenizedBlock) -> dict[str, pa.Array]:
    """Return the label of each distinct header in `tokens`, and the weights and tags if any header has one.

    A header is the text before a record's first bar. A word that is adjacent to the bar, or starts with an
    apostrophe, is the tag. Each header's key ends in its bar or, in a record without features, its line feed.
    """
    keys = tokens.get_keys(LABEL_GROUP)
    key_texts = pc.utf8_ltrim(tokens.stream.keys.take(keys), "\ufeff")  # Concatenated files have several.
    space_terminated = pc.utf8_replace_slice(pc.ascii_rtrim_whitespace(key_texts), _END_OF_STRING, _END_OF_STRING, " ")
    headers = pc.if_else(pc.ends_with(key_texts, "|"), pc.ascii_rtrim(key_texts, "|"), space_terminated)

    def reject_headers(is_invalid: NDArray[np.bool_], problem: str) -> None:
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            raise tokens.make_error(keys[index], headers[index].as_py(), problem)

    with_marked_tags = pc.replace_substring_regex(headers, r"(^|\s)([^\s']\S*)$", r"\1'\2")
    matches = pc.extract_regex(with_marked_tags, _HEADER_PATTERN)
    reject_headers(to_numpy_mask(matches.is_null()), "is not [label [weight [base]]] [tag], before a bar.")
    labels, weights, bases, tags = matches.flatten()
    has_weight = to_numpy_mask(pc.not_equal(weights, ""))
    cells = {"label": labels}
    if has_weight.any():
        content = get_bytes(key_texts)[0].tobytes()
        for required_byte, pattern, problem in _AMBIGUOUS_HEADERS:
            if required_byte in content:
                reject_headers(has_weight & to_numpy_mask(pc.match_substring_regex(key_texts, pattern)), problem)
        base_column = Column.from_array(bases)
        reject_headers(base_column.expand_to_rows(np.abs(parse_numbers(base_column.cells)[0]) > 0), _BASE_PROBLEM)
        cells["weight"] = pc.if_else(has_weight, weights, "1")
    if to_numpy_mask(pc.not_equal(tags, "")).any():
        cells["tag"] = tags
    return cells
