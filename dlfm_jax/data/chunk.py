"""`Chunk`: consecutive records of one source, in memory, with the location of each for error messages."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dlfm_jax.data.cells import TEXT, Column, canonicalize_cells, find_empty_cells, replace_decimal_commas
from dlfm_jax.data.source import Source
from dlfm_jax.errors import DlfmError


class Tokens(NamedTuple):
    """The tokens of one field in a chunk. A token is a name with a numeric value.

    Attributes:
        names: The name of each token.
        offsets: Shape (rows + 1,). Row i has the tokens `offsets[i] : offsets[i + 1]`. None if each row has one token.
        values: The value of each token, with shape (tokens,). None if every value is 1.
    """

    names: Column
    offsets: NDArray[np.int64] | None = None
    values: NDArray[np.floating] | None = None


@dataclass(frozen=True, eq=False)
class Chunk:
    """Records with named columns. Columns are converted to text when they are first requested.

    Attributes:
        source: The file or data frame that has the records.
        start: The number of the line or row at which the unfiltered table starts in `source`.
        table: The records.
        record_indices: Each row's index in the unfiltered table, with shape (rows,). None if no row was filtered out.
    """

    source: Source
    start: int
    table: pa.Table
    record_indices: NDArray[np.intp] | None = None
    _cached_columns: dict[str, Column] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return self.table.num_rows

    def filter_rows(self, mask: NDArray[np.bool_]) -> Self:
        """Select rows.

        Args:
            mask: Whether to keep each row, with shape (rows,).

        Returns:
            A chunk of the selected rows, which keep their locations.
        """
        if mask.all():
            return self
        record_indices = np.flatnonzero(mask) if self.record_indices is None else self.record_indices[mask]
        return replace(self, table=self.table.filter(mask), record_indices=record_indices)

    def get_stored_columns(self) -> list[tuple[str, pa.Array]]:
        """List the columns that the records themselves have.

        Returns:
            The name and the array of each column that no partition directory defines.
        """
        return [
            (name, _get_contiguous_array(column))
            for name, column in zip(self._column_names, self.table.columns, strict=True)
            if name not in (self.source.partition_values or ())
        ]

    def find_empty_records(self) -> NDArray[np.bool_]:
        """Find the records in which every cell is null or has only whitespace.

        Returns:
            A mask with shape (rows,). A token format has no such records.
        """
        arrays = [] if self.source.has_tokens else [array for _, array in self.get_stored_columns()]
        is_empty = np.full(len(self), bool(arrays))
        for array in sorted(arrays, key=lambda array: array.nbytes):  # The smallest column usually settles it.
            is_empty &= find_empty_cells(array)
            if not is_empty.any():
                break
        return is_empty

    def is_list_column(self, name: str) -> bool:
        """Test whether a column is stored as lists.

        Args:
            name: The column's name.

        Returns:
            Whether its Arrow type is nested.

        Raises:
            DlfmError: The column is missing or ambiguous.
        """
        return pa.types.is_nested(self._get_array(name).type)

    def get_raw_column(self, name: str) -> Column:
        """Get a column as the source has it, without canonicalisation.

        Args:
            name: The column's name.

        Returns:
            The column as text. A field of a token format has its tokens' names, without their values.

        Raises:
            DlfmError: The column is missing or ambiguous, or its type cannot be converted to text.
        """
        array = self._get_array(name)
        if self.source.has_tokens and _has_token_values(array):
            array = pa.LargeListArray.from_arrays(_get_list_offsets(array), array.flatten().field("name"))
        try:
            return self._convert_to_column(array)
        except pa.ArrowException:
            raise DlfmError(
                f"{self.source.name}: column '{name}' of type {array.type} cannot be read. Convert it to text, numbers "
                "or lists of those, or name it in data.ignore."
            ) from None

    def get_column(self, name: str) -> Column:
        """Get a column with canonical cells, as `canonicalize_cells` defines them.

        Args:
            name: The column's name.

        Returns:
            The column as text. It is cached for later calls.

        Raises:
            DlfmError: The column is missing or ambiguous, or its type cannot be converted to text.
        """
        if name not in self._cached_columns:
            column = self.get_raw_column(name)
            if self.source.has_decimal_commas:
                column = column.map_cells(replace_decimal_commas)
            self._cached_columns[name] = column.map_cells(canonicalize_cells)
        return self._cached_columns[name]

    def get_tokens(self, name: str) -> Tokens:
        """Get a field of a source that has a token format.

        Args:
            name: The field's name.

        Returns:
            Its tokens, with canonical names. If no record of the chunk names the field, every row is empty.
        """
        if name not in self._column_names:
            return Tokens(Column.from_array(pa.array([], TEXT)), np.zeros(len(self) + 1, np.int64))
        if not self.is_list_column(name):
            return Tokens(self.get_column(name))
        lists = self._get_array(name)
        names = lists.flatten()
        values = None
        if _has_token_values(lists):
            names, value_array = names.flatten()
            values = value_array.to_numpy()
        return Tokens(self._convert_to_column(names).map_cells(canonicalize_cells), _get_list_offsets(lists), values)

    def check_cells(self, name: str, is_valid: NDArray[np.bool_], problem: str) -> None:
        """Reject the first row that has an invalid cell.

        Args:
            name: The column's name.
            is_valid: Whether each distinct cell of `get_column(name)` is valid, with shape (cells,).
            problem: The end of the error message, which follows the result of `describe_cell`.

        Raises:
            DlfmError: A cell is invalid.
        """
        if not is_valid.all():
            self.check_rows(name, is_valid[self.get_column(name).codes], problem)

    def check_rows(self, name: str, is_valid: NDArray[np.bool_], problem: str) -> None:
        """Reject the first invalid row.

        Args:
            name: The column whose cell the error message quotes.
            is_valid: Whether each row is valid, with shape (rows,).
            problem: The end of the error message, which follows the result of `describe_cell`.

        Raises:
            DlfmError: A row is invalid.
        """
        if not is_valid.all():
            raise DlfmError(f"{self.describe_cell(name, int(np.argmin(is_valid)))} {problem}")

    def describe_cell(self, name: str, row: int) -> str:
        """Describe a cell for an error message.

        Args:
            name: The column's name.
            row: The row's index in this chunk.

        Returns:
            Text such as `log.csv, line 4, column 'label': '2'`.
        """
        codes, cells = self.get_column(name)
        cell = cells[int(codes[row])].as_py()
        content = repr(cell[:80]) if cell else "an empty cell"
        return f"{self.locate_row(row)}, column '{name}': {content}"

    def locate_row(self, row: int) -> str:
        """Find a row in its source. This reads a text file again, so it is for error messages only.

        Args:
            row: The row's index in this chunk.

        Returns:
            Text such as `log.csv, line 4`.
        """
        record_index = row if self.record_indices is None else int(self.record_indices[row])
        return f"{self.source.name}, {self.source.locate_record(self.start, record_index)}"

    @cached_property
    def _column_names(self) -> list[str]:
        """The table's column names, which Arrow would otherwise build again on each access."""
        return self.table.column_names

    def _convert_to_column(self, array: pa.Array) -> Column:
        """Convert `array` to text, skipping the renumbering if it is a text reader's unfiltered output."""
        if self.source.is_text and self.record_indices is None and pa.types.is_dictionary(array.type):
            return Column.from_tokenizer(array)
        return Column.from_array(array)

    def _get_array(self, name: str) -> pa.Array:
        """Return the column `name` as one array. In a token format, an absent `weight` is 1 and any other is empty."""
        if self.source.has_tokens and name not in self._column_names:
            return pa.repeat("1" if name == "weight" else "", len(self))
        return _get_contiguous_array(self.table[self.source.find_column(name, self._column_names)])


def _get_contiguous_array(column: pa.ChunkedArray) -> pa.Array:
    """Return `column` as one array, without copying it if it has one chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _has_token_values(array: pa.Array) -> bool:
    """Return whether `array` has lists of (name, value) structs."""
    return pa.types.is_large_list(array.type) and pa.types.is_struct(array.type.value_type)


def _get_list_offsets(lists: pa.Array) -> NDArray[np.int64]:
    """Return the offsets of `lists` into `lists.flatten()`."""
    offsets = lists.offsets.to_numpy()
    return offsets - offsets[0]
