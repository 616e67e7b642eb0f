"""`Source`, the interface that every format implements, with its options and the limits that every reader enforces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa

from dlfm_jax.config import TOKEN_FORMATS, Format
from dlfm_jax.errors import DlfmError, format_suggestion

MAX_TOKENS = 8192
"""The maximum number of tokens in one row, over all its fields."""
MAX_COLUMNS = 1 << 16
"""The maximum number of columns in a delimited file, whether or not they are fields."""
MAX_LINE_LENGTH = 1 << 22
"""The maximum number of characters in one line, or in one CSV record that spans lines."""

_MAX_LISTED_COLUMNS = 60
_MAX_LISTED_NAME_LENGTH = 60

type IndexFields = Literal["position"] | Mapping[str, Sequence[int]] | None
"""How libsvm indices map to fields: by position in the row, by named (first, last) range, or all to one field."""

type RecordSelection = Literal["all", "indexed", "valid"]
"""The records that a log yields. "valid" omits the empty ones and rows of totals. "indexed" omits only totals at the
end of a file, so that each record keeps its index."""

type PartitionValues = dict[str, str | None]
"""The constant columns that a file's `name=value` parent directories define, by name."""

type NumberedTable = tuple[int, pa.Table]
"""The 1-based number of the line or row at which a table's records start, and the table."""


class SourceOptions(NamedTuple):
    """The options with which a file or a data frame is opened.

    Attributes:
        format: The format of every file. If it is None, each file's format is detected.
        default_format: The format that a model was trained on. It applies to a file whose suffix does not exclude it.
        encoding: The encoding of text files.
        expected_columns: Columns that the log should have. They identify the header line of a CSV file.
        index_fields: The mapping from libsvm indices to fields.
        known_fields: A model's fields. In a token format, they count as present even if no record has them.
        columns: The column names of a delimited file that has no header.
        default_columns: Those that a model was trained with. They apply if `columns` is empty.
        separator: The separator of every delimited file. If it is None, each file's separator is detected.
        default_separator: The separator that a model was trained with, which detection also tries.
        records: The records to read.
    """

    format: Format | None = None
    default_format: Format | None = None
    encoding: str = "utf-8"
    expected_columns: tuple[str, ...] = ()
    index_fields: IndexFields = None
    known_fields: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    default_columns: tuple[str, ...] = ()
    separator: str | None = None
    default_separator: str | None = None
    records: RecordSelection = "all"


def _locate_table_row(start: int, record_index: int) -> str:
    """Return the location of record `record_index` of a table whose first row has the number `start`."""
    return f"row {start + record_index}"


@dataclass(frozen=True)
class Source:
    """One file or data frame, whose columns are known and whose records are read on demand.

    Attributes:
        name: Its name in error messages.
        format: Its format, or None for a plain data frame.
        columns: Its column names. In a token format, they exclude the fields, which only the records name.
        read_tables: Yields all its records from the start, as consecutive tables.
        locate_record: Takes a table's start and a record's index in that table. Returns a location such as "line 7".
        path: The file, or None for a data frame.
        partition_values: The constant columns that the file's `name=value` parent directories define.
        is_text: Whether it is parsed from text. Its dictionary arrays then satisfy `Column.from_tokenizer`, and its
            tables are worth caching between passes.
        has_decimal_commas: Whether 0,5 means 0.5, as in the files that spreadsheets write with semicolons.
        missing_column_advice: Sentences that end the error message for a missing column.
    """

    name: str
    format: Format | None
    columns: Sequence[str]
    read_tables: Callable[[], Iterator[NumberedTable]]
    locate_record: Callable[[int, int], str] = _locate_table_row
    path: Path | None = None
    partition_values: PartitionValues | None = None
    is_text: bool = False
    has_decimal_commas: bool = False
    missing_column_advice: str = ""

    @property
    def has_tokens(self) -> bool:
        """Whether it has a token format, in which any field may be absent and field names are case-sensitive."""
        return self.format in TOKEN_FORMATS

    def match_columns(self, name: str, candidates: Sequence[str]) -> list[str]:
        """Find the candidates that refer to a column.

        Args:
            name: The column's name.
            candidates: The column names to search.

        Returns:
            The exact matches. If there are none and this is not a token format, the case-insensitive matches.
        """
        exact_matches = [candidate for candidate in candidates if candidate == name]
        if exact_matches or self.has_tokens:
            return exact_matches
        return [candidate for candidate in candidates if candidate.casefold() == name.casefold()]

    def find_column(self, name: str, candidates: Sequence[str]) -> str:
        """Find the single candidate that refers to a column.

        Args:
            name: The column's name.
            candidates: This source's column names.

        Returns:
            The name as `candidates` has it.

        Raises:
            DlfmError: No candidate matches, or several do.
        """
        matches = self.match_columns(name, candidates)
        if len(matches) > 1:
            raise DlfmError(f"{self.name} has {len(matches)} columns named '{name}'. Rename or remove the extra ones.")
        if not matches:
            listed_names = [candidate[:_MAX_LISTED_NAME_LENGTH] for candidate in candidates[:_MAX_LISTED_COLUMNS]]
            if len(candidates) > _MAX_LISTED_COLUMNS:
                listed_names.append("...")
            suggestion = format_suggestion(name, candidates)
            raise DlfmError(
                f"{self.name} has no column '{name}'.{suggestion} Its columns: {', '.join(listed_names)}."
                f"{self.missing_column_advice}"
            )
        return matches[0]


def make_token_limit_error(location: str, token_count: int) -> DlfmError:
    """Create the error for a row that has more than `MAX_TOKENS` tokens.

    Args:
        location: The row's file and line.
        token_count: The number of tokens in the row.

    Returns:
        The error, for the caller to raise.
    """
    return DlfmError(f"{location}: the row has {token_count:,} tokens, and the limit is {MAX_TOKENS:,}.")
