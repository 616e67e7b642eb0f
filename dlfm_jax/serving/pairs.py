"""The inputs of a ranking request that refer to (user, ad) pairs: the history, and the eligibility."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float32, Int

from dlfm_jax.data import Chunk, Data, Log
from dlfm_jax.data.log import get_path_patterns
from dlfm_jax.data.numbers import parse_numbers
from dlfm_jax.errors import DlfmError
from dlfm_jax.serving.auction import AD_ROW_COLUMN, USER_ROW_COLUMN, AdMask, validate_mask
from dlfm_jax.serving.sides import SideEncoder, format_unshown_remedy

PAIR_COLUMNS = (USER_ROW_COLUMN, AD_ROW_COLUMN)
"""The columns that identify a pair in a table."""

_MAX_USER_COUNT = 1 << 53
"""Row indices are parsed as float64, which is exact up to this."""


class PairTable(NamedTuple):
    """A sparse matrix of users by ads in coordinate format, sorted by user and then by ad.

    Attributes:
        user_rows: The index of each pair's user.
        ad_rows: The index of each pair's ad.
        terms: The amount to add to each pair's logit.
    """

    user_rows: Int[np.ndarray, " pairs"]
    ad_rows: Int[np.ndarray, " pairs"]
    terms: Float32[np.ndarray, " pairs"]

    @classmethod
    def from_log(
        cls, log: Log, ad_count: int, compute_terms: Callable[[Chunk], Float32[np.ndarray, " rows"]] | None = None
    ) -> Self:
        """Read the pairs of a table.

        Args:
            log: A table with `PAIR_COLUMNS`.
            ad_count: The number of ads in the inventory.
            compute_terms: Computes the terms of a chunk's rows. If it is None, every term is 0 and pairs may repeat.

        Returns:
            The pairs.

        Raises:
            DlfmError: If a column is missing, an index is out of range, or a pair that has a term is repeated.
        """
        log.require_columns(PAIR_COLUMNS)
        parts = [(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0, np.float32))]
        for chunk in log.read_chunks():
            terms = compute_terms(chunk) if compute_terms else np.zeros(len(chunk), np.float32)
            user_rows = _read_row_indices(chunk, USER_ROW_COLUMN, _MAX_USER_COUNT)
            parts.append((user_rows, _read_row_indices(chunk, AD_ROW_COLUMN, ad_count), terms))
        user_rows, ad_rows, terms = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.lexsort((ad_rows, user_rows))
        pairs = cls(user_rows[order], ad_rows[order], terms[order])
        if compute_terms and (is_repeated := (np.diff(pairs.user_rows) == 0) & (np.diff(pairs.ad_rows) == 0)).any():
            index = is_repeated.argmax()
            raise DlfmError(
                f"{log} has {USER_ROW_COLUMN} {pairs.user_rows[index]} with {AD_ROW_COLUMN} {pairs.ad_rows[index]} "
                "twice. Give each pair one row."
            )
        return pairs

    def slice_users(self, user_range: slice) -> Self:
        """Select the pairs of consecutive users.

        Args:
            user_range: The users' indices.

        Returns:
            Their pairs, with `user_rows` relative to `user_range.start`.
        """
        pair_range = slice(*self.user_rows.searchsorted([user_range.start, user_range.stop]))
        return type(self)(
            self.user_rows[pair_range] - user_range.start, self.ad_rows[pair_range], self.terms[pair_range]
        )

    def check_user_count(self, user_count: int) -> None:
        """Check the user indices, which is possible only after all users have been read.

        Args:
            user_count: The number of users in the request.

        Raises:
            DlfmError: If a pair's user index is `user_count` or more.
        """
        if len(self.user_rows) and self.user_rows[-1] >= user_count:
            raise DlfmError(
                f"A pair has {USER_ROW_COLUMN} {self.user_rows[-1]}, but the users have {user_count:,} rows, "
                "counted from 0."
            )


class Eligibility(NamedTuple):
    """Which ads may be shown to which users.

    Attributes:
        allowed: The eligible pairs, a mask, or None if all pairs are eligible.
        ad_count: The number of ads in the inventory.
    """

    allowed: PairTable | Bool[np.ndarray, "*users ads"] | None
    ad_count: int

    @classmethod
    def from_argument(cls, eligible: Any, ad_count: int, open_table: Callable[[Data], Log]) -> Self:
        """Parse the `eligible` argument of `Ranker.rank`.

        Args:
            eligible: None, a boolean mask, or a table or paths with `PAIR_COLUMNS`.
            ad_count: The number of ads in the inventory.
            open_table: Opens `eligible` if it is a table or paths.

        Returns:
            The eligibility.

        Raises:
            DlfmError: If the mask or the table is invalid.
        """
        if eligible is None:
            return cls(None, ad_count)
        is_sequence = isinstance(eligible, list | tuple)
        is_path_list = is_sequence and eligible and get_path_patterns(eligible)
        if hasattr(eligible, "dtype") or (is_sequence and not is_path_list):
            mask = np.asarray(eligible)
            return cls(validate_mask(mask, len(mask) if mask.ndim == 2 else 1, ad_count), ad_count)
        return cls(PairTable.from_log(open_table(eligible), ad_count), ad_count)

    def build_mask(self, user_range: slice) -> AdMask | None:
        """Build the mask for consecutive users.

        Args:
            user_range: The users' indices.

        Returns:
            The ads that may be shown to those users, or None for all.

        Raises:
            DlfmError: If `allowed` is a mask with too few rows for `user_range`.
        """
        if isinstance(self.allowed, PairTable):
            pairs = self.allowed.slice_users(user_range)
            mask = np.zeros((user_range.stop - user_range.start, self.ad_count), bool)
            mask[pairs.user_rows, pairs.ad_rows] = True
            return mask
        if self.allowed is None or self.allowed.ndim == 1:
            return self.allowed
        if user_range.stop > len(self.allowed):
            raise DlfmError(
                f"eligible is a mask of {len(self.allowed):,} rows; "
                f"expected one row for each user, of whom there are at least {user_range.stop:,}."
            )
        return self.allowed[user_range]

    def check_user_count(self, user_count: int) -> None:
        """Check that `allowed` refers only to users of the request.

        Args:
            user_count: The number of users in the request.

        Raises:
            DlfmError: If a pair's user is out of range, or a mask has another number of rows.
        """
        if isinstance(self.allowed, PairTable):
            self.allowed.check_user_count(user_count)
        elif self.allowed is not None:
            validate_mask(self.allowed, user_count, self.ad_count)


def read_history(log: Log, pair_encoder: SideEncoder, unshown_offset: np.float32, ad_count: int) -> PairTable:
    """Read a history, and compute the change that it makes to each pair's logit.

    Args:
        log: A table with `PAIR_COLUMNS` and the pair fields.
        pair_encoder: The encoder of the pair fields.
        unshown_offset: The pair fields' contribution to the logit of a pair without history.
        ad_count: The number of ads in the inventory.

    Returns:
        The pairs. Each term is the pair fields' contribution to the logit, minus `unshown_offset`.

    Raises:
        DlfmError: If the linear-only fields in `log` are not exactly the pair fields, there are no pair fields, or a
            pair is out of range or repeated.
    """
    for name in pair_encoder.model.config.data.linear_only:
        if name not in pair_encoder.field_names and log.get_name_if_present(name):
            raise DlfmError(f"The history has the field '{name}', so {format_unshown_remedy(name)}")
    if not pair_encoder.field_names:
        raise DlfmError("The history has none of the model's linear-only fields, so it would change nothing.")
    log.require_columns(pair_encoder.field_names)
    return PairTable.from_log(log, ad_count, lambda chunk: pair_encoder.embed_chunk(chunk)[:, -1] - unshown_offset)


def _read_row_indices(chunk: Chunk, name: str, row_count: int) -> Int[np.ndarray, " rows"]:
    """Parse the column `name` of `chunk` as integers from 0 to `row_count` − 1."""
    column = chunk.get_column(name)
    numbers, _ = parse_numbers(column.cells)
    is_valid = (numbers >= 0) & (numbers < row_count) & (numbers == np.floor(numbers))
    expected = "of at least 0" if row_count == _MAX_USER_COUNT else f"from 0 to {row_count - 1:,}"
    chunk.check_cells(name, is_valid, f"is not a row index; expected an integer {expected}.")
    return column.expand_to_rows(numbers.astype(np.intp))
