"""Ranking an inventory of ads for users (DLFM paper, II-C)."""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from jaxtyping import Float32, Float64
from numpy.typing import ArrayLike

from dlfm_jax.core.metrics import sigmoid
from dlfm_jax.data import Data, Log, open_partial_log
from dlfm_jax.data.dataset import split_row_range
from dlfm_jax.data.numbers import read_amounts
from dlfm_jax.data.source import RecordSelection
from dlfm_jax.data.spool import rechunk_tables
from dlfm_jax.data.table_kinds import create_table_kind
from dlfm_jax.data.write import write_tables
from dlfm_jax.errors import DlfmError
from dlfm_jax.overwrite import check_output
from dlfm_jax.serving.auction import (
    RANKING_COLUMNS,
    apply_reserve,
    check_auction_settings,
    run_auction,
    select_candidates,
    validate_bids,
)
from dlfm_jax.serving.inventory import Inventory
from dlfm_jax.serving.pairs import PAIR_COLUMNS, Eligibility, read_history
from dlfm_jax.serving.sides import SideEncoder, check_user_columns, split_fields
from dlfm_jax.storage import ModelSource, TrainedModel
from dlfm_jax.storage.model_file import get_source_path, load_inference_model

BID_COLUMN = "bid"
"""The column of bids in a table of ads."""

_LOGITS_PER_BATCH = 1 << 21
_ROWS_PER_WRITE = 1 << 16
_RANKING_SCHEMA = pa.schema(zip(RANKING_COLUMNS, [pa.int64()] * 3 + [pa.float64()] * 3, strict=True))
_EMPTY_RANKING = _RANKING_SCHEMA.empty_table()
_RANKING_KIND = create_table_kind("an earlier ranking", _RANKING_SCHEMA)


class Ranker:
    """Ranks a fixed set of ads for any users.

    Each ad's vector is computed once, so a request costs one matrix product. A ranker is immutable and thread-safe:
    `with_ads`, `with_bids` and `without` return a new one.

        ranker = Ranker(model, {"ad": [0, 1, 2], "bid": [0.5, 0.8, 0.3]})
        winners = ranker.rank({"section": 3, "age": 1}, top=2)

    Args:
        model: A `TrainedModel`, a model file, a run directory or an exported file.
        ads: A table or paths with the ad fields and the column `bid`. Without that column every bid is 1.
        unshown: For each linear-only field that describes a (user, ad) pair, its value for a pair without history, as
            in `{"frequency": 0, "recency": None}`.
        encoding: The encoding of text files. The default is that of the training data.

    Attributes:
        model: The model, with only its live entries.
        field_split: The partition of its fields between the user, the ad and the pair.
        has_bids: Whether `ads` had the column `bid`.
        inventory: The ads' vectors and bids.

    Raises:
        DlfmError: If the model cannot be loaded, `ads` lacks a field or has an invalid bid, or a key of `unshown` is
            not a linear-only field.
    """

    def __init__(
        self, model: ModelSource, ads: Data, *, unshown: Mapping[str, object] | None = None, encoding: str | None = None
    ) -> None:
        self.model = TrainedModel.from_inference_model(load_inference_model(model))
        self._encoding = encoding
        data_config = self.model.config.data
        log = self._open_log(ads, data_config.ad or data_config.factored_fields[1:])
        self.field_split = split_fields(self.model, log, tuple(unshown or ()))
        self._user_encoder = SideEncoder(self.model, self.field_split, self.field_split.user)
        self._ad_encoder = SideEncoder(self.model, self.field_split, self.field_split.ad)
        self._pair_encoder = SideEncoder(self.model, self.field_split, self.field_split.pair)
        self._unshown_offset = self._pair_encoder.embed_record(unshown)[0, -1] if unshown else np.float32(0)
        self._constant_offset = np.float32(float(self.model.state.bias) + self.model.logit_shift + self._unshown_offset)
        self.has_bids = _has_bid_column(log)
        self.inventory = Inventory()
        for vectors, bids in self._read_ads(log):
            self.inventory = self.inventory.append_ads(vectors, bids)

    def __len__(self) -> int:
        return len(self.inventory.bids)

    def rank(
        self, users: Data, top: int = 1, *, reserve: float = 0.0, eligible: Any = None, history: Data = None
    ) -> pa.Table:
        """Run the auction for each user.

        Args:
            users: One user as a dictionary of values, or a table or paths with a row for each user.
            top: The number of slots for each user.
            reserve: The minimum price of a click.
            eligible: The ads that may win: a boolean NumPy mask of shape (ads,) or (users, ads), or a table or paths
                with the columns `user_row` and `ad_row`. The default is all.
            history: A table or paths with `user_row`, `ad_row` and the fields in `unshown`.

        Returns:
            A row for each filled slot, sorted by user and rank, with the columns `user_row` and `ad_row` (from 0),
            `rank` (from 1), `pctr`, `score` and `price`.

        Raises:
            DlfmError: If `top` or `reserve` is out of range, or an input lacks a column or has an invalid value.
        """
        tables = list(self.iterate_rankings(users, top, reserve=reserve, eligible=eligible, history=history))
        return tables[1] if len(tables) == 2 else pa.concat_tables(tables)

    def iterate_rankings(
        self, users: Data, top: int = 1, *, reserve: float = 0.0, eligible: Any = None, history: Data = None
    ) -> Iterator[pa.Table]:
        """Compute `rank` for one batch of users at a time, in bounded memory.

        Args:
            users: As in `rank`.
            top: As in `rank`.
            reserve: As in `rank`.
            eligible: As in `rank`.
            history: As in `rank`.

        Yields:
            An empty table, which gives the schema even if there are no users, and then a table for each batch.

        Raises:
            DlfmError: As in `rank`.
        """
        check_auction_settings(top, reserve)
        open_pairs = partial(self._open_log, expected_columns=PAIR_COLUMNS, records="valid")
        eligibility = Eligibility.from_argument(eligible, len(self), open_pairs)
        yield _EMPTY_RANKING
        bids = self.inventory.bids
        user_count = 0
        for user_range, logits in self._iterate_logits(users, history):
            user_count = user_range.stop
            mask = apply_reserve(bids, reserve, eligibility.build_mask(user_range))
            candidates = select_candidates(logits, self.inventory.log_bids, top, mask)
            candidate_mask = None if mask is None else mask[..., candidates]
            result = run_auction(sigmoid(logits[:, candidates]), bids[candidates], top, reserve, candidate_mask)
            user_rows = result.user_row + user_range.start
            columns = [user_rows, candidates[result.ad_row], result.rank, result.pctr, result.score, result.price]
            yield pa.Table.from_arrays(columns, schema=_RANKING_SCHEMA)
        eligibility.check_user_count(user_count)

    def pctr(self, users: Data, history: Data = None) -> Float64[np.ndarray, "users ads"]:
        """Predict the click probability of every ad for each user.

        Args:
            users: As in `rank`.
            history: As in `rank`.

        Returns:
            The probabilities, which equal those of `predict` on the joined rows up to float32 rounding.

        Raises:
            DlfmError: If an input lacks a column or has an invalid value.
        """
        batches = (sigmoid(logits) for _, logits in self._iterate_logits(users, history))
        return np.concatenate([np.zeros((0, len(self))), *batches])

    def with_ads(self, ads: Data, rows: ArrayLike | None = None) -> Self:
        """Add or replace ads.

        Args:
            ads: A table or paths with the same columns as the ranker's first ads.
            rows: For each of `ads`, the index of the ad that it replaces. By default `ads` are appended.

        Returns:
            A new ranker.

        Raises:
            DlfmError: If `ads` lacks a field or has an invalid bid, only some of the ads would have bids, or `rows`
                does not have a distinct valid index for each of `ads`.
        """
        log = self._open_log(ads, self.field_split.ad)
        if _has_bid_column(log) != self.has_bids:
            raise DlfmError(
                f"Either all ads have the column '{BID_COLUMN}' or none do, and {log} differs from the rest."
            )
        parts = [(np.zeros((0, self._ad_encoder.vector_length), np.float32), np.zeros(0)), *self._read_ads(log)]
        vectors, bids = map(np.concatenate, zip(*parts, strict=True))
        if rows is None:
            return self._with_inventory(self.inventory.append_ads(vectors, bids))
        indices = self.inventory.validate_rows(rows, len(bids))
        return self._with_inventory(self.inventory.replace_vectors(indices, vectors).replace_bids(indices, bids))

    def with_bids(self, rows: ArrayLike, bids: ArrayLike) -> Self:
        """Change bids.

        Args:
            rows: The indices of the ads.
            bids: A new bid for each of `rows`, or one for all.

        Returns:
            A new ranker.

        Raises:
            DlfmError: If an index or a bid is invalid, or `bid` is a field of the model.
        """
        if any(name.casefold() == BID_COLUMN for name in self.field_split.ad):
            raise DlfmError(f"'{BID_COLUMN}' is a field of the model, so a new bid changes the pCTR too. Use with_ads.")
        bid_array = validate_bids(bids)
        indices = self.inventory.validate_rows(rows, bid_array.size if bid_array.ndim else None)
        return self._with_inventory(self.inventory.replace_bids(indices, bid_array))

    def without(self, rows: ArrayLike) -> Self:
        """Exclude ads from the auction by setting their bids to 0. Every ad keeps its index.

        Args:
            rows: The indices of the ads.

        Returns:
            A new ranker.

        Raises:
            DlfmError: If an index is invalid.
        """
        return self._with_inventory(self.inventory.replace_bids(self.inventory.validate_rows(rows), np.zeros(())))

    def _with_inventory(self, inventory: Inventory) -> Self:
        """Return a ranker for `inventory` that shares this one's model and compiled functions."""
        ranker = copy.copy(self)
        ranker.inventory = inventory
        return ranker

    def _open_log(self, data: Data, expected_columns: Sequence[str], records: RecordSelection = "indexed") -> Log:
        """Open the `records` of `data`, which should have `expected_columns`, with the model's reading options."""
        return open_partial_log(self.model.config, data, expected_columns, encoding=self._encoding, records=records)

    def _read_ads(self, log: Log) -> Iterator[tuple[Float32[np.ndarray, "ads length"], Float64[np.ndarray, " ads"]]]:
        """Yield the vectors and the bids of each chunk of `log`. An empty record keeps its index, and bids 0."""
        log.require_columns([*self.field_split.ad, BID_COLUMN] if self.has_bids else self.field_split.ad)
        for chunk, vectors in self._ad_encoder.embed_log(log):
            has_content = ~chunk.find_empty_records()
            bids = has_content.astype(np.float64)
            if self.has_bids:
                bids[has_content] = read_amounts(chunk.filter_rows(has_content), BID_COLUMN, "bid")
            yield vectors, bids

    def _read_users(self, users: Data) -> Iterator[Float32[np.ndarray, "users length"]]:
        """Yield the vectors of each chunk of `users`. A mapping with a scalar value is one user, not a table."""
        if isinstance(users, Mapping) and any(cell is None or np.isscalar(cell) for cell in users.values()):
            check_user_columns(self.model, self.field_split, {str(name).casefold() for name in users})
            yield self._user_encoder.embed_record(users)
            return
        log = self._open_log(users, self.field_split.user)
        if not log.has_tokens:
            check_user_columns(self.model, self.field_split, {name.casefold() for name in log.column_names})
        log.require_columns(self.field_split.user)
        yield from (vectors for _, vectors in self._user_encoder.embed_log(log))

    def _iterate_logits(self, users: Data, history: Data) -> Iterator[tuple[slice, Float32[np.ndarray, "users ads"]]]:
        """Yield the indices and the logits of each batch of `users`, including the terms from `history`."""
        history_pairs = None
        if history is not None:
            log = self._open_log(history, PAIR_COLUMNS, records="valid")
            history_pairs = read_history(log, self._pair_encoder, self._unshown_offset, len(self))
        batch_size = max(_LOGITS_PER_BATCH // max(len(self), 1), 1)
        user_count = 0
        for chunk_vectors in self._read_users(users):
            for row_range in split_row_range(slice(0, len(chunk_vectors)), batch_size):
                vectors = chunk_vectors[row_range].copy()
                vectors[:, -1] += self._constant_offset
                logits = self.inventory.compute_logits(vectors)
                user_range = slice(user_count, user_count + len(vectors))
                user_count = user_range.stop
                if history_pairs is not None:
                    pairs = history_pairs.slice_users(user_range)
                    logits[pairs.user_rows, pairs.ad_rows] += pairs.terms
                yield user_range, logits
        if history_pairs is not None:
            history_pairs.check_user_count(user_count)


def rank_file(
    model: ModelSource,
    users: Data,
    ads: Data,
    out: str | os.PathLike[str],
    top: int = 1,
    *,
    reserve: float = 0.0,
    eligible: Any = None,
    history: Data = None,
    unshown: Mapping[str, object] | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the result of `Ranker.rank` to a file, without holding all of it in memory.

    Args:
        model: A `TrainedModel`, a model file, a run directory or an exported file.
        users: A table or paths with a row for each user.
        ads: A table or paths with the ad fields and the column `bid`. Without that column every bid is 1.
        out: The CSV or Parquet file to write.
        top: The number of slots for each user.
        reserve: The minimum price of a click.
        eligible: The ads that may win, as in `Ranker.rank`.
        history: A table or paths with `user_row`, `ad_row` and the fields in `unshown`.
        unshown: The pair fields' values for a pair without history, as in `Ranker`.
        encoding: The encoding of text files. The default is that of the training data.
        overwrite: Whether to replace a file at `out` that is not an earlier ranking.

    Returns:
        The number of `rows` written, the number of `ads`, and `has_bids`: whether the ads had the column `bid`.

    Raises:
        DlfmError: If `out` is an input or needs `overwrite`, or `Ranker` or `Ranker.rank` rejects an argument.
    """
    inputs = [get_source_path(model), users, ads, eligible, history]
    check_output(Path(out), _RANKING_KIND, overwrite=overwrite, inputs=inputs)
    ranker = Ranker(model, ads, unshown=unshown, encoding=encoding)
    row_count = 0

    def iterate_tables() -> Iterator[pa.Table]:
        nonlocal row_count
        yield _EMPTY_RANKING
        rankings = ranker.iterate_rankings(users, top, reserve=reserve, eligible=eligible, history=history)
        for table in rechunk_tables(rankings, _ROWS_PER_WRITE):
            row_count += len(table)
            yield table

    write_tables(iterate_tables(), Path(out))
    return {"rows": row_count, "ads": len(ranker), "has_bids": ranker.has_bids}


def _has_bid_column(ads: Log) -> bool:
    """Return whether `ads` has bids. A similar name, such as `maxBid`, is an error, so that bids are never ignored."""
    if ads.has_tokens:
        return False
    if ads.get_name_if_present(BID_COLUMN):
        return True
    for name in ads.column_names:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()  # Split camel case.
        if re.search(r"(^|[^a-z])bids?($|[^a-z])", words):
            raise DlfmError(
                f"{ads} has the column '{name}' but none named '{BID_COLUMN}'. Rename it, or add bids of 1."
            )
    return False
