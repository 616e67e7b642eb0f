"""The shared part of the token formats (libffm, libsvm and Vowpal Wabbit), in which a record names its own fields.

A format's kernel tokenizes a block of lines. Its reader then validates the distinct keys, and builds one column for
each field. `compiled.tokenizer` defines the terms key and group.
"""

__lazy_modules__ = [
    "dlfm_jax.data.compiled.columns",
    "dlfm_jax.data.compiled.scanning",
    "dlfm_jax.data.compiled.token_grammars",
    "dlfm_jax.data.compiled.tokenizer",
]

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.config import MAX_FIELDS, Format
from dlfm_jax.data.compiled.columns import MAX_VALUE, build_columns
from dlfm_jax.data.compiled.scanning import skip_lines
from dlfm_jax.data.compiled.token_grammars import FIRST_FIELD_GROUP, LABEL_GROUP, MALFORMED_GROUP, VALUE_GROUP
from dlfm_jax.data.compiled.tokenizer import Tokenizer, TokenStream
from dlfm_jax.data.formats.text import TextBlock, TextFile
from dlfm_jax.data.numbers import parse_numbers
from dlfm_jax.data.parallel import map_in_threads
from dlfm_jax.data.source import MAX_TOKENS, NumberedTable, Source, make_token_limit_error
from dlfm_jax.errors import DlfmError

type Keys = NDArray[np.intp]
"""Indices into `TokenStream.keys`."""

MAX_BLOCK_LINES = 1 << 17
"""A chunk's memory grows with its rows times its fields, even if its lines are short and name few fields."""

_FEATURELESS_LINE_PATTERN = r"\s*([+-]?[\d.]+\s*(%\S+\s*)?)?(#.*)?"
"""A line with at most a label, an id and a comment, which does not identify its format."""
_MAX_MATCHED_CHARACTERS = 1000


class TokenizedBlock:
    """A block of lines and its tokens.

    Attributes:
        path: The file, for error messages.
        block: The lines.
        stream: Their tokens.
        comment_marker: The character that starts a comment, or None if the format has no comments.
    """

    def __init__(self, path: Path, block: TextBlock, stream: "TokenStream", comment_marker: str | None) -> None:
        self.path = path
        self.block = block
        self.stream = stream
        self.comment_marker = comment_marker

    @cached_property
    def feature_keys(self) -> Keys:
        """The keys of all fields' features, with shape (features,)."""
        return np.flatnonzero(self.stream.key_groups >= FIRST_FIELD_GROUP)

    @cached_property
    def feature_fields(self) -> NDArray[np.integer]:
        """The grammar's number for the field of each of `feature_keys`, with shape (features,)."""
        return self.stream.key_groups[self.feature_keys] - FIRST_FIELD_GROUP

    def get_keys(self, group: np.integer) -> Keys:
        """List the keys of a group.

        Args:
            group: One of the groups in `compiled.token_grammars`.

        Returns:
            Its keys, in order of first appearance.
        """
        return np.flatnonzero(self.stream.key_groups == group)

    def check_words(self, invalid_keys: Keys, word_pattern: bytes, problem: str) -> None:
        """Reject the first word that is malformed, has no finite value, or has an invalid key.

        Args:
            invalid_keys: The keys that the format's reader rejects.
            word_pattern: Matches one word of the format, so that the error message can quote it whole.
            problem: The end of the error message, which follows the word.

        Raises:
            DlfmError: There is such a word.
        """
        non_finite_keys = np.flatnonzero(np.isnan(self._key_values))
        keys = np.concatenate([invalid_keys, self.get_keys(MALFORMED_GROUP), non_finite_keys])
        if not len(keys):
            return
        first_key = keys[self.stream.key_positions[keys].argmin()]
        position = self.stream.key_positions[first_key]
        text = self.block.text[: self.block.size].tobytes()
        line_start = text.rfind(b"\n", 0, position) + 1
        word = next(
            match[0] for match in re.compile(word_pattern).finditer(text, line_start) if match.end() >= position
        )
        raise self.make_error(first_key, word.decode(), problem)

    def make_error(self, key: int | np.integer, text: str, problem: str) -> DlfmError:
        """Create an error for the line in which a key first appears.

        Args:
            key: The key.
            text: The text to quote.
            problem: The end of the error message.

        Returns:
            The error, for the caller to raise.
        """
        return DlfmError(f"{self.locate_key(key)}: {text[:80]!r} {problem}")

    def locate_key(self, key: int | np.integer) -> str:
        """Find the first appearance of a key.

        Args:
            key: The key.

        Returns:
            Text such as `log.ffm, line 4`.
        """
        return f"{self.path}, line {self.block.get_line_number(self.stream.key_positions[key])}"

    def build_columns(
        self,
        header_count: int,
        field_numbers: NDArray[np.integer],
        get_field_name: Callable[[int], str],
        *,
        sum_repeats: bool = False,
    ) -> tuple[list[pa.Array], dict[str, pa.Array]]:
        """Convert the tokens to Arrow arrays.

        Args:
            header_count: The number of tokens, such as the label, that each row has besides its features. Their
                groups are consecutive, from `LABEL_GROUP`.
            field_numbers: The number of the field of each of `feature_keys`, with shape (features,).
            get_field_name: Returns the name for such a number.
            sum_repeats: Whether a feature that a row repeats becomes one token, with the sum of the values.

        Returns:
            The columns of the header tokens, and the columns of the fields that occur, by name.

        Raises:
            DlfmError: A row has more than `MAX_TOKENS` tokens, or the block has more than `MAX_FIELDS` fields.
        """
        self._check_row_lengths(np.diff(self.stream.row_offsets) - header_count)
        is_used = np.bincount(field_numbers) > 0
        used_fields = np.flatnonzero(is_used)
        if len(used_fields) > MAX_FIELDS:
            _, first_indices = np.unique(field_numbers, return_index=True)
            key = self.feature_keys[np.sort(first_indices)[MAX_FIELDS]]
            raise DlfmError(f"{self.locate_key(key)}: the file has more than {MAX_FIELDS} fields, the limit.")
        column_count = header_count + len(used_fields)
        key_columns = np.full(len(self.stream.keys), column_count, np.int32)
        for column in range(header_count):
            key_columns[self.get_keys(LABEL_GROUP + column)] = column
        field_columns = is_used.cumsum() + (header_count - 1)
        key_columns[self.feature_keys] = field_columns[field_numbers]
        values = self._compute_token_values()
        columns = build_columns(self.stream, key_columns, column_count, values, sum_repeats=sum_repeats)
        field_names = map(get_field_name, used_fields.tolist())
        return columns[:header_count], dict(zip(field_names, columns[header_count:], strict=True))

    def _check_row_lengths(self, token_counts: NDArray[np.integer]) -> None:
        """Reject the first row whose entry in `token_counts` exceeds `MAX_TOKENS`."""
        if token_counts.max(initial=0) > MAX_TOKENS:
            row = int(np.argmax(token_counts > MAX_TOKENS))
            lines = self.block.decode_text().split("\n")
            location = _locate_record(lines, self.block.first_line, row, self.comment_marker)
            raise make_token_limit_error(f"{self.path}, {location}", token_counts[row])

    @cached_property
    def _key_values(self) -> NDArray[np.float32]:
        """The number of each key of `VALUE_GROUP`, or NaN unless it is finite. Other keys, and key -1, have 1."""
        values = np.ones(len(self.stream.keys) + 1, np.float32)
        if len(keys := self.get_keys(VALUE_GROUP)):
            with np.errstate(over="ignore"):
                numbers = parse_numbers(self.stream.keys.take(keys))[0].astype(np.float32)
            values[keys] = np.where(np.isfinite(numbers), numbers, np.nan)
        return values

    def _compute_token_values(self) -> NDArray[np.float32]:
        """Return each token's value times its scale, or an empty array if all are written as 1."""
        parsed_values = self.stream.token_values
        if not len(parsed_values):
            return parsed_values
        values = np.pad(parsed_values, (0, len(self.stream.token_keys) - len(parsed_values)), constant_values=1)
        token_indices, value_keys, scale_keys = self.stream.value_keys.T
        with np.errstate(over="ignore"):
            products = values[token_indices] * self._key_values[value_keys] * self._key_values[scale_keys]
        values[token_indices] = products.clip(-MAX_VALUE, MAX_VALUE)
        return values


def create_token_source(
    file: TextFile,
    file_format: Format,
    columns: Sequence[str],
    create_tokenizer: Callable[[], "Tokenizer"],
    parse_tokens: Callable[[TokenizedBlock], dict[str, pa.Array]],
    comment_marker: str | None = None,
) -> Source:
    """Create the source of a file in a token format.

    Args:
        file: The file.
        file_format: Its format.
        columns: The format's columns other than fields, such as `label`.
        create_tokenizer: Called at the start of each pass, so that opening a file does not import Numba.
        parse_tokens: Validates a block, and returns its `columns` and fields by name.
        comment_marker: The character that starts a comment, or None if the format has no comments.

    Returns:
        The source.
    """

    def read_tables() -> Iterator[NumberedTable]:
        tokenizer = create_tokenizer()

        def parse_block(block: TextBlock) -> NumberedTable:
            stream = tokenizer.tokenize_text(block.text, block.size)
            return block.first_line, pa.table(parse_tokens(TokenizedBlock(file.path, block, stream, comment_marker)))

        return map_in_threads(parse_block, _limit_block_lines(file.read_blocks()))

    def locate_record(first_line: int, record_index: int) -> str:
        return _locate_record(file.read_lines(first_line), first_line, record_index, comment_marker)

    return Source(str(file.path), file_format, columns, read_tables, locate_record, file.path, is_text=True)


def matches_first_record(lines: Sequence[str], record_pattern: str) -> bool:
    """Test the first line that has more than a label and a comment.

    Args:
        lines: The first lines of a file.
        record_pattern: A regular expression for a record of one format.

    Returns:
        Whether the start of that line matches it in full.
    """
    record = next((line.strip() for line in lines if not re.fullmatch(_FEATURELESS_LINE_PATTERN, line)), "")
    return re.fullmatch(record_pattern, record[:_MAX_MATCHED_CHARACTERS]) is not None


def _limit_block_lines(blocks: Iterable[TextBlock]) -> Iterator[TextBlock]:
    """Split `blocks` into views of at most `MAX_BLOCK_LINES` lines."""
    for block in blocks:
        while (size := skip_lines(block.text, block.size, MAX_BLOCK_LINES)) < block.size:
            yield block._replace(size=size)
            block = TextBlock(block.first_line + MAX_BLOCK_LINES, block.text[size:], block.size - size)
        yield block


def _locate_record(lines: Iterable[str], first_line: int, record_index: int, comment_marker: str | None) -> str:
    """Return the line of record `record_index` of `lines`. Blank lines and comments are not records."""
    contents = (line.partition(comment_marker)[0] if comment_marker else line for line in lines)
    line_numbers = (number for number, content in enumerate(contents, first_line) if content.encode().strip())
    return f"line {next(islice(line_numbers, record_index, None))}"
