"""libffm's text format: `label field:feature:value ... [%id]`."""

__lazy_modules__ = ["dlfm_jax.data.compiled.token_grammars", "dlfm_jax.data.compiled.tokenizer"]

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from dlfm_jax.data.cells import Column, to_numpy_mask
from dlfm_jax.data.compiled.token_grammars import FIELD_NAME_GROUP, tokenize_libffm
from dlfm_jax.data.compiled.tokenizer import Tokenizer
from dlfm_jax.data.formats.text import TextFile
from dlfm_jax.data.formats.tokens import TokenizedBlock, create_token_source, matches_first_record
from dlfm_jax.data.source import Source, SourceOptions


def open_libffm(path: Path, options: SourceOptions) -> Source:
    """Open a libffm file.

    Args:
        path: The file.
        options: The reader options, of which only `encoding` applies.

    Returns:
        A source whose fields are named by their numbers. A feature's id is text, so its magnitude costs no memory.
        A line's id is the column `tag`.
    """
    return create_token_source(
        TextFile(path, options.encoding),
        "libffm",
        ["label", "tag"],
        lambda: Tokenizer(tokenize_libffm),
        _parse_tokens,
        comment_marker="#",
    )


def is_libffm(lines: Sequence[str]) -> bool:
    """Test for libffm's records.

    Args:
        lines: The first lines of a file.

    Returns:
        Whether the first feature has the form `field:feature:value`.
    """
    return matches_first_record(lines, r"([^\s:,]+\s+)?\d+:[^\s:]+:[^\s:]+([\s%].*)?")


def _parse_tokens(tokens: TokenizedBlock) -> dict[str, pa.Array]:
    """Validate `tokens`, and return the labels, any tags, and the fields' columns."""
    key_texts = tokens.stream.keys
    field_keys = tokens.get_keys(FIELD_NAME_GROUP)
    invalid_keys = field_keys[~to_numpy_mask(pc.ascii_is_decimal(key_texts.take(field_keys)))]
    problem = "is not field:feature:value, with a field's number and a finite value, or one final %id."
    tokens.check_words(invalid_keys, rb"[^\s#]+", problem)
    has_tags = tokens.stream.status > 0
    [labels, *tags], field_columns = tokens.build_columns(
        1 + has_tags, tokens.feature_fields, lambda key: key_texts[key].as_py()
    )
    columns = {"label": labels}
    if has_tags:
        columns["tag"] = Column.from_array(tags[0]).to_arrow()  # If some rows have no id, it is a column of lists.
    return columns | field_columns
