"""The training, validation and test splits: selecting their records from the logs, and encoding them once."""

__lazy_modules__ = ["jaxtyping"]

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int, UInt64
from numpy.typing import NDArray

from dlfm_jax.config import Config
from dlfm_jax.data.audit import DatasetAuditor, DatasetStatistics
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.dataset import EncodedDataset, TableReader
from dlfm_jax.data.encoding import ColumnRoles, EncodedChunk, encode_chunk
from dlfm_jax.data.fields import Field
from dlfm_jax.data.fields.serialization import pack_fields
from dlfm_jax.data.log import Log
from dlfm_jax.data.numbers import validate_labels
from dlfm_jax.data.parallel import iterate_in_background, map_in_threads
from dlfm_jax.data.spool import Spool, rechunk_tables, sort_spool
from dlfm_jax.errors import DlfmError

SPLIT_NAMES = ("train", "valid", "test")

_ROWS_PER_TABLE = 1 << 14
_POSITION_COLUMN = "position"
_FEISTEL_ROUNDS = 6

type PositionedChunk = tuple[Chunk, NDArray[np.int64]]
"""Records, and the position of each in the shuffled log, of shape (rows,)."""


class Shuffle(NamedTuple):
    """A pseudorandom permutation of `range(row_count)` that is computed on demand, so it takes no memory.

    It is a Feistel network with cycle walking: a result that is out of range goes through the network again.

    Attributes:
        row_count: The number of records.
        seed: Selects the permutation.
    """

    row_count: int
    seed: int

    def compute_positions(self, record_indices: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Return the position in the shuffled order of each of `record_indices`, which are in file order.

        Args:
            record_indices: Indices below `row_count`.
        """
        return self._permute_indices(record_indices, range(_FEISTEL_ROUNDS))

    def compute_record_indices(self, positions: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Return the index of the record at each of `positions`. This inverts `compute_positions`.

        Args:
            positions: Positions below `row_count`.
        """
        return self._permute_indices(positions, range(_FEISTEL_ROUNDS)[::-1])

    def _permute_indices(self, indices: Int[np.ndarray, " n"], rounds: range) -> Int[np.ndarray, " n"]:
        """Apply `rounds` to each of `indices` until the result is less than `row_count`."""
        results = self._apply_rounds(indices.astype(np.uint64), rounds)
        out_of_range = np.flatnonzero(results >= self.row_count)
        while len(out_of_range):
            results[out_of_range] = self._apply_rounds(results[out_of_range], rounds)
            out_of_range = out_of_range[results[out_of_range] >= self.row_count]
        return results.astype(np.int64)

    def _apply_rounds(self, numbers: UInt64[np.ndarray, " n"], rounds: range) -> UInt64[np.ndarray, " n"]:
        """XOR one half of `numbers` with a hash of the other in each of `rounds`. Each round is its own inverse."""
        bit_count = max(self.row_count - 1, 15).bit_length()
        widths = (bit_count // 2, bit_count - bit_count // 2)
        halves = [numbers & ((1 << widths[0]) - 1), numbers >> widths[0]]
        for round_index in rounds:
            side = round_index % 2
            round_key = (self.seed * _FEISTEL_ROUNDS + round_index + 1) << 28
            halves[side] ^= _mix_bits(halves[1 - side] + round_key) >> (64 - widths[side])
        return np.bitwise_or(halves[0], halves[1] << widths[0])


def _mix_bits(numbers: UInt64[np.ndarray, " n"]) -> UInt64[np.ndarray, " n"]:
    """Hash `numbers` with the multiplication steps of SplitMix64's finaliser, which determine the high bits."""
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    return (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)


@dataclass(frozen=True)
class Split:
    """A subset of the records of a log.

    Attributes:
        name: One of `SPLIT_NAMES`.
        log: The log.
        span: The positions of the selected records, or None for all records.
        shuffle: Assigns each record its position. If None, the position is the record's index in the log.
    """

    name: str
    log: Log
    span: range | None = None
    shuffle: Shuffle | None = None

    def iterate_chunks(
        self, roles: ColumnRoles, observe_chunk: Callable[[Chunk], None] | None = None
    ) -> Iterator[PositionedChunk]:
        """Read the selected records in file order.

        Args:
            roles: If it has a label and no impressions, the labels of all records that are read are validated.
            observe_chunk: If given, it is called with every chunk of the log, including those of the other splits.

        Yields:
            Non-empty chunks, each with the positions of its records.

        Raises:
            DlfmError: If the log is empty, or a label is invalid.
        """
        chunks = self.log.read_chunks()
        if roles.label and not roles.impressions:
            chunks = validate_labels(chunks, roles.label, roles.label_threshold)
        record_count = 0
        for chunk in chunks:
            if observe_chunk is not None:
                observe_chunk(chunk)
            positions = np.arange(record_count, record_count + len(chunk))
            record_count += len(chunk)
            if self.shuffle is not None:
                positions = self.shuffle.compute_positions(positions)
            if self.span is None:
                yield chunk, positions
                continue
            is_selected = (self.span.start <= positions) & (positions < self.span.stop)
            if is_selected.any():
                yield chunk.filter_rows(is_selected), positions[is_selected]
            elif self.shuffle is None and observe_chunk is None and record_count > self.span.stop:
                return
        if not record_count:
            raise DlfmError(f"data.{self.name} has no rows: {self.log}.")

    def select_first_rows(self, row_count: int) -> "Split":
        """Restrict the split to the records that train first.

        Args:
            row_count: The maximum number of records.

        Returns:
            The smaller split.
        """
        return replace(self, span=(self.span or range(len(self.log)))[:row_count])

    def make_cache_key(self, fields: Sequence[Field], *options: object) -> str | None:
        """Make the cache key of a result that is computed from the selected records.

        Args:
            fields: The fields on which the result depends.
            *options: Its other inputs, which must be JSON-serialisable.

        Returns:
            The key, or None if the log is not cached.
        """
        if self.log.cache.directory is None:
            return None
        descriptions, arrays = pack_fields(fields)
        array_hashes = {key: hashlib.sha256(array.tobytes()).hexdigest() for key, array in arrays.items()}
        selection = (self.name == "train", repr(self.span), self.shuffle)
        return self.log.make_cache_key(*selection, descriptions, array_hashes, *options)

    def encode_rows(self, fields: tuple[Field, ...], roles: ColumnRoles) -> tuple[EncodedDataset, DatasetStatistics]:
        """Encode all the selected records into the cache, unless they are there already.

        The pass is made even if the rows do not fit in the cache, so that an invalid record is reported before
        training starts.

        Args:
            fields: The fitted fields.
            roles: The columns to read in addition to the fields.

        Returns:
            The rows and their statistics. Only the training split is reordered by `shuffle`.

        Raises:
            DlfmError: If the log is empty, or a record is invalid.
        """
        read_tables = self._create_table_reader(fields, roles)
        cache_key = self.make_cache_key(fields, "rows", roles)
        entry = self.log.cache.load_entry(cache_key)
        if entry is None:
            auditor = DatasetAuditor(fields, is_training=self.name == "train", is_aggregated=bool(roles.impressions))

            def audit_table(table: pa.Table) -> pa.Table:
                auditor.add_chunk(EncodedChunk(table))
                return table

            entry = self.log.cache.store_entry(
                cache_key,
                iterate_in_background(map(audit_table, read_tables(0))),
                expected_row_count=len(self.span) if self.span else self.log.known_row_count,
                get_metadata=lambda: json.dumps(auditor.compute_statistics()).encode(),
            )
        if entry.spool is not None:
            read_tables = entry.spool.read_tables
        statistics = DatasetStatistics.from_json(entry.metadata)
        dataset = EncodedDataset(fields, read_tables, statistics.row_count, np.array(statistics.max_token_counts))
        return dataset, statistics

    def _create_table_reader(self, fields: Sequence[Field], roles: ColumnRoles) -> TableReader:
        """Return a reader that encodes the records with `fields` and `roles`, without using the cache."""
        is_reordered = self.shuffle is not None and self.name == "train"

        def encode_table(positioned_chunk: PositionedChunk) -> pa.Table:
            chunk, positions = positioned_chunk
            table = encode_chunk(fields, chunk, roles)
            return table.append_column(_POSITION_COLUMN, pa.array(positions)) if is_reordered else table

        def encode_in_file_order() -> Iterator[pa.Table]:
            return map_in_threads(encode_table, self.iterate_chunks(roles))

        @cache
        def encode_in_shuffled_order() -> Spool:
            sorted_tables = sort_spool(Spool.from_tables(encode_in_file_order()), _POSITION_COLUMN)
            return Spool.from_tables(rechunk_tables(sorted_tables, _ROWS_PER_TABLE))

        def read_tables(start: int) -> Iterator[pa.Table]:
            if is_reordered:
                return encode_in_shuffled_order().read_tables(start)
            return _skip_rows(rechunk_tables(encode_in_file_order(), _ROWS_PER_TABLE), start)

        return read_tables


def _skip_rows(tables: Iterator[pa.Table], row_count: int) -> Iterator[pa.Table]:
    """Yield `tables` without their first `row_count` rows."""
    for table in tables:
        if row_count < len(table):
            yield table.slice(max(row_count, 0))
        row_count -= len(table)


def create_splits(config: Config, logs: Mapping[str, Log]) -> dict[str, Split]:
    """Apply `train.shuffle`, `data.window` and `data.split` to the training log, in that order.

    Args:
        config: The run's config. `train.shuffle=auto` keeps the file order.
        logs: The logs by split name. A validation or test log is used whole.

    Returns:
        The splits by name. `train` is always present.

    Raises:
        DlfmError: If the window or a split would be empty, or if a split has both a fraction and a log of its own.
    """
    log = logs["train"]
    window = config.data.window
    shuffle = Shuffle(len(log), config.train.seed) if config.train.shuffle is True else None
    separate_splits = {name: Split(name, logs[name]) for name in logs if name != "train"}
    if (config.data.split is None and window is None) or not len(log):
        return {"train": Split("train", log, None, shuffle), **separate_splits}

    window_start, window_stop = (round(fraction * len(log)) for fraction in window or (0, 1))
    window_length = window_stop - window_start
    if not window_length:
        raise DlfmError(f"data.window={window} leaves no rows out of {len(log)}.")
    fractions = config.data.split or [1.0]
    offsets = np.round(np.cumsum([0, *fractions]) / sum(fractions) * window_length)
    bounds = (window_start + offsets).astype(int).tolist()
    splits = {}
    for index, fraction in enumerate(fractions):
        if not fraction:
            continue
        name = SPLIT_NAMES[index]
        span = range(bounds[index], bounds[index + 1])
        if not span:
            raise DlfmError(f"data.split={fractions} leaves no {name} rows out of {window_length}.")
        if name in separate_splits:
            raise DlfmError(f"Both data.split and data.{name} give {name} rows. Keep one, or make that share 0.")
        splits[name] = Split(name, log, span, shuffle)
    return splits | separate_splits
