"""The text format of libsvm and libFM: `label [qid:n] index:value ... [# comment]`."""

__lazy_modules__ = ["dlfm_jax.data.compiled.token_grammars", "dlfm_jax.data.compiled.tokenizer"]

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dlfm_jax.config import MAX_FIELDS
from dlfm_jax.data.cells import to_numpy_mask
from dlfm_jax.data.compiled.token_grammars import tokenize_libsvm
from dlfm_jax.data.compiled.tokenizer import Tokenizer
from dlfm_jax.data.formats.text import TextFile
from dlfm_jax.data.formats.tokens import TokenizedBlock, create_token_source, matches_first_record
from dlfm_jax.data.numbers import parse_numbers
from dlfm_jax.data.source import IndexFields, Source, SourceOptions
from dlfm_jax.errors import DlfmError

_SINGLE_FIELD_NAME = "features"


def open_libsvm(path: Path, options: SourceOptions) -> Source:
    """Open a libsvm file.

    Args:
        path: The file.
        options: The reader options, of which `encoding` and `index_fields` apply.

    Returns:
        Its source. The format has no fields, so `options.index_fields` defines them; None gives one, `features`.
    """
    return create_token_source(
        TextFile(path, options.encoding),
        "libsvm",
        ["label", "qid"],
        lambda: Tokenizer(tokenize_libsvm, options.index_fields == "position"),
        partial(_parse_tokens, options.index_fields),
        comment_marker="#",
    )


def is_libsvm(lines: Sequence[str]) -> bool:
    """Test for libsvm's records.

    Args:
        lines: The first lines of a file.

    Returns:
        Whether the first feature has the form `index:value` or `qid:n`.
    """
    return matches_first_record(lines, r"([^\s:,]+\s+)?(qid|\d+):[^\s:]+(\s.*)?")


def _parse_tokens(index_fields: IndexFields, tokens: TokenizedBlock) -> dict[str, pa.Array]:
    """Validate `tokens`, and return the labels, any qids, and the columns of the fields that `index_fields` defines."""
    indices = tokens.stream.keys.take(tokens.feature_keys)
    invalid_keys = tokens.feature_keys[~to_numpy_mask(pc.ascii_is_decimal(indices))]
    tokens.check_words(invalid_keys, rb"[^\s#]+", "is not index:value, with a whole index and a finite value.")
    field_numbers = tokens.feature_fields
    if index_fields is None:
        field_names = [_SINGLE_FIELD_NAME]
    elif isinstance(index_fields, str):
        _check_positions(tokens)
        field_names = list(map(str, range(MAX_FIELDS)))
    else:
        field_numbers = _find_ranges(tokens, indices, index_fields)
        field_names = list(index_fields)
    [labels, query_ids], field_columns = tokens.build_columns(2, field_numbers, field_names.__getitem__)
    columns = {"label": labels}
    query_count = tokens.stream.status
    if query_count:
        columns["qid"] = query_ids
    return columns | field_columns


def _check_positions(tokens: TokenizedBlock) -> None:
    """Reject `tokens` if one field for each position in a row would exceed `MAX_FIELDS`."""
    if len(excess_keys := tokens.feature_keys[tokens.feature_fields >= MAX_FIELDS]):
        raise DlfmError(
            f"{tokens.locate_key(excess_keys[0])}: a field for each position would make over {MAX_FIELDS}, the limit. "
            "Give ranges in data.libsvm_fields, or use fm."
        )


def _find_ranges(tokens: TokenizedBlock, indices: pa.Array, ranges: Mapping[str, Sequence[int]]) -> NDArray[np.int32]:
    """Return, for each of `indices`, the position in `ranges` of the range that contains it."""
    numbers, _ = parse_numbers(indices)
    field_numbers = np.full(len(numbers), -1, np.int32)
    for field_number, (first, last) in enumerate(ranges.values()):
        field_numbers[(first <= numbers) & (numbers <= last)] = field_number
    if len(unmatched_keys := tokens.feature_keys[field_numbers < 0]):
        index = tokens.stream.keys[unmatched_keys[0]].as_py()
        raise tokens.make_error(unmatched_keys[0], index, "is an index in none of the ranges of data.libsvm_fields.")
    return field_numbers
