"""The immutable store of the ads' vectors and bids."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Float32, Float64, Int
from numpy.typing import ArrayLike

from dlfm_jax.errors import DlfmError

PAGE_SIZE = 120_000
"""The number of ads in a page.

An update copies whole pages, and a request makes one BLAS call for each page. With a power of two, the rows of a page
would map to the same cache sets.
"""


@dataclass(frozen=True, eq=False)
class Inventory:
    """The ads that a `Ranker` ranks. An update returns a new inventory, which shares the unchanged pages with this one.

    Attributes:
        pages: The vectors from `SideEncoder`, with a column for each ad, which is the layout that BLAS multiplies
            fastest. Every page but the last has `PAGE_SIZE` ads.
        bids: The bid of each ad.
    """

    pages: tuple[Float32[np.ndarray, "length page_ads"], ...] = ()
    bids: Float64[np.ndarray, " ads"] = field(default_factory=lambda: np.zeros(0))

    @cached_property
    def log_bids(self) -> Float32[np.ndarray, " ads"]:
        """The natural logarithms of `bids`, with −∞ for a bid of 0."""
        with np.errstate(divide="ignore"):
            return np.log(self.bids).astype(np.float32)

    def validate_rows(self, rows: ArrayLike, expected_count: int | None = None) -> Int[np.ndarray, " rows"]:
        """Convert row indices to an array, and check them.

        Args:
            rows: The index of one ad, or those of several.
            expected_count: If not None, `rows` must have exactly this many indices, all distinct.

        Returns:
            `rows` as an array.

        Raises:
            DlfmError: If an index is not an integer in range, or the indices do not match `expected_count`.
        """
        indices = np.atleast_1d(rows)
        ad_count = len(self.bids)
        if indices.size and (indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= ad_count):
            raise DlfmError(f"rows is {indices}; expected integers from 0 to {ad_count - 1}.")
        if expected_count is not None and (
            indices.shape != (expected_count,) or len(np.unique(indices)) < expected_count
        ):
            raise DlfmError(f"rows is {indices}; expected {expected_count:,} different rows, one for each ad or bid.")
        return indices.astype(np.intp)

    def append_ads(self, vectors: Float32[np.ndarray, "new length"], bids: Float64[np.ndarray, " new"]) -> Self:
        """Add ads after the last row.

        Args:
            vectors: The new ads' vectors.
            bids: Their bids.

        Returns:
            The new inventory.
        """
        full_page_count, last_page_size = divmod(len(self.bids), PAGE_SIZE)
        columns = np.empty((vectors.shape[1], last_page_size + len(vectors)), np.float32)
        np.concatenate([*self.pages[full_page_count:], vectors.T], axis=1, out=columns)
        starts = range(0, columns.shape[1], PAGE_SIZE)
        new_pages = (np.ascontiguousarray(columns[:, start : start + PAGE_SIZE]) for start in starts)
        return replace(self, pages=(*self.pages[:full_page_count], *new_pages), bids=np.r_[self.bids, bids])

    def replace_vectors(self, rows: Int[np.ndarray, " rows"], vectors: Float32[np.ndarray, "rows length"]) -> Self:
        """Replace the vectors of existing ads.

        Args:
            rows: Indices from `validate_rows`.
            vectors: The new vector for each of `rows`.

        Returns:
            The new inventory.
        """
        pages = list(self.pages)
        page_indices, columns = np.divmod(rows, PAGE_SIZE)
        for page_index in np.unique(page_indices):
            is_in_page = page_indices == page_index
            pages[page_index] = pages[page_index].copy()
            pages[page_index][:, columns[is_in_page]] = vectors[is_in_page].T
        return replace(self, pages=tuple(pages))

    def replace_bids(self, rows: Int[np.ndarray, " rows"], bids: Float64[np.ndarray, "*rows"]) -> Self:
        """Replace the bids of existing ads.

        Args:
            rows: Indices from `validate_rows`.
            bids: The new bid for each of `rows`, or one for all.

        Returns:
            The new inventory.
        """
        new_bids = self.bids.copy()
        new_bids[rows] = bids
        return replace(self, bids=new_bids)

    def compute_logits(self, user_vectors: Float32[np.ndarray, "users length"]) -> Float32[np.ndarray, "users ads"]:
        """Score every ad for each user.

        Args:
            user_vectors: The users' vectors from `SideEncoder`.

        Returns:
            The dot products of the users' and the ads' vectors, which include both sides' offsets.
        """
        logits = np.empty((len(user_vectors), len(self.bids)), np.float32)
        for index, page in enumerate(self.pages):
            np.matmul(user_vectors, page, out=logits[:, index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
        return logits
