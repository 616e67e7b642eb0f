"""The generalized second-price auction (DLFM paper, II-C), as pure functions of NumPy arrays."""

__lazy_modules__ = ["jaxtyping"]

from math import isqrt
from numbers import Integral
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Float64, Int
from numpy.typing import ArrayLike, NDArray

from dlfm_jax.data.numbers import MAX_AMOUNT
from dlfm_jax.errors import DlfmError

USER_ROW_COLUMN = "user_row"
AD_ROW_COLUMN = "ad_row"
RANKING_COLUMNS = (USER_ROW_COLUMN, AD_ROW_COLUMN, "rank", "pctr", "score", "price")
"""The columns that `Ranker.rank` returns and `dlfm rank` writes. `AuctionResult` describes them."""

_MIN_SCORE = float(np.finfo(np.float64).tiny)
"""A smaller score counts as 0."""
_MIN_LOGIT = -36
_MIN_LOG_SCORE = -1000
"""Below the logarithm of every positive score, and above −∞, which marks an ad that is excluded."""
_LOG_SCORE_MARGIN = 0.7
"""ln 2, plus an allowance for rounding."""

type AdMask = Bool[np.ndarray, "*users ads"]
"""Which ads take part in an auction: either one row that applies to all users, or a row for each."""


class AuctionResult(NamedTuple):
    """The winners, sorted by user and then by rank. Each array has one element for each filled slot.

    Attributes:
        user_row: The index of the user, from 0.
        ad_row: The index of the winning ad, from 0.
        rank: The slot's position, from 1.
        pctr: The predicted click probability.
        score: The bid times `pctr`.
        price: The price of a click.
    """

    user_row: NDArray[np.int64]
    ad_row: NDArray[np.int64]
    rank: NDArray[np.int64]
    pctr: NDArray[np.float64]
    score: NDArray[np.float64]
    price: NDArray[np.float64]


def auction(
    pctr: ArrayLike, bids: ArrayLike, slots: int = 1, reserve: float = 0.0, eligible: ArrayLike | None = None
) -> AuctionResult:
    """Rank the ads for each user by score = bid × pCTR, and charge each winner the lowest bid that keeps its rank.

        price_i = max(score_{i+1} / pCTR_i, reserve)

    A tie goes to the ad with the lower index, which then pays its bid. A winner with no ad below it pays the reserve.
    An ad is excluded if its score is 0 or its bid is below the reserve, so slots may stay empty.

    Args:
        pctr: The click probabilities, of shape (users, ads), or (ads,) for one user.
        bids: The bids, of shape (ads,) or (users, ads).
        slots: The maximum number of winners for each user.
        reserve: The minimum price of a click.
        eligible: A boolean mask of the ads that may take part, of shape (ads,) or (users, ads). The default is all.

    Returns:
        The winners and their prices.

    Raises:
        DlfmError: If an argument has the wrong shape or type, or a value is out of range.
    """
    probabilities = np.atleast_2d(np.asarray(pctr, np.float64))
    if probabilities.ndim != 2:
        raise DlfmError(
            f"pctr has shape {probabilities.shape}; expected probabilities of shape (ads,) or (users, ads)."
        )
    if not (is_valid := (probabilities >= 0) & (probabilities <= 1)).all():
        raise DlfmError(f"pctr contains {probabilities[~is_valid][0]}; expected probabilities from 0 to 1.")
    bid_array = validate_bids(bids)
    if bid_array.shape not in (probabilities.shape, probabilities.shape[1:]):
        raise DlfmError(
            f"There are bids of shape {bid_array.shape} for pctr of shape {probabilities.shape}; "
            f"expected {probabilities.shape[1:]} or {probabilities.shape}."
        )
    check_auction_settings(slots, reserve)
    mask = None if eligible is None else validate_mask(eligible, *probabilities.shape)
    return run_auction(probabilities, bid_array, slots, reserve, mask)


def run_auction(
    pctr: Float64[np.ndarray, "users ads"],
    bids: Float64[np.ndarray, "*users ads"],
    slot_count: int,
    reserve: float,
    eligible: AdMask | None,
) -> AuctionResult:
    """Compute `auction` without validating the arguments.

    Args:
        pctr: The click probabilities.
        bids: The bids.
        slot_count: The maximum number of winners for each user.
        reserve: The minimum price of a click.
        eligible: The ads that may take part, or None for all.

    Returns:
        The winners and their prices.
    """
    eligible = apply_reserve(bids, reserve, eligible)
    all_scores = pctr * (bids if eligible is None else bids * eligible)
    # Sort only the ads that can win a slot or set the last winner's price.
    users, ads = np.nonzero(all_scores >= _estimate_thresholds(all_scores, slot_count + 1, _MIN_SCORE))
    order = np.lexsort((-all_scores[users, ads], users))
    users = users[order]
    ads = ads[order]
    scores = all_scores[users, ads]
    probabilities = pctr[users, ads]

    next_scores = np.zeros(len(scores))
    next_scores[:-1] = scores[1:] * (users[1:] == users[:-1])
    prices = np.maximum(next_scores / probabilities, reserve)
    prices = np.minimum(prices, bids[ads] if bids.ndim == 1 else bids[users, ads])  # Only rounding can exceed the bid.
    ranks = np.arange(1, len(users) + 1) - users.searchsorted(users)
    is_winner = ranks <= slot_count
    return AuctionResult(*(column[is_winner] for column in (users, ads, ranks, probabilities, scores, prices)))


def apply_reserve(bids: Float64[np.ndarray, "*users ads"], reserve: float, eligible: AdMask | None) -> AdMask | None:
    """Exclude the ads whose bids are below the reserve.

    Args:
        bids: The bids.
        reserve: The minimum price of a click.
        eligible: The ads that may take part, or None for all.

    Returns:
        The ads that remain, or None for all.
    """
    if not reserve:
        return eligible
    meets_reserve = bids >= reserve
    return meets_reserve if eligible is None else meets_reserve & eligible


def select_candidates(
    logits: Float32[np.ndarray, "users ads"],
    log_bids: Float32[np.ndarray, " ads"],
    slot_count: int,
    eligible: AdMask | None,
) -> Int[np.ndarray, " candidates"]:
    """Find the ads that can affect an auction's result, without computing a sigmoid for each ad.

    For a logit z, the bound min(z, 0) + ln(bid) is at least ln(score), and exceeds it by at most ln 2.

    Args:
        logits: The logits of the click probabilities.
        log_bids: The natural logarithms of the bids.
        slot_count: The maximum number of winners for each user.
        eligible: The ads that may take part, or None for all.

    Returns:
        The ascending indices of a superset of the ads that win a slot or set a price for any user.
    """
    bounds = logits.clip(_MIN_LOGIT, 0)
    bounds += log_bids
    if eligible is not None:
        bounds = np.where(eligible, bounds, np.float32(-np.inf))
    thresholds = _estimate_thresholds(bounds, slot_count + 1, _MIN_LOG_SCORE) - _LOG_SCORE_MARGIN
    return np.flatnonzero((bounds >= thresholds).any(axis=0))


def validate_bids(bids: ArrayLike) -> Float64[np.ndarray, "..."]:
    """Convert bids to an array, and check their range.

    Args:
        bids: A number, or an array of any shape.

    Returns:
        A copy of `bids`.

    Raises:
        DlfmError: If a bid is not a number from 0 to `MAX_AMOUNT`.
    """
    try:
        bid_array = np.array(bids, np.float64)
    except (TypeError, ValueError) as error:
        raise DlfmError(f"Bids must be numbers: {error}") from None
    if not (is_valid := (bid_array >= 0) & (bid_array <= MAX_AMOUNT)).all():
        raise DlfmError(f"{bid_array[~is_valid][0]} is not a bid. Use a number from 0 to 1e12.")
    return bid_array


def check_auction_settings(slot_count: int, reserve: float) -> None:
    """Check the scalar arguments of an auction.

    Args:
        slot_count: The maximum number of winners for each user.
        reserve: The minimum price of a click.

    Raises:
        DlfmError: If `slot_count` is not a positive integer, or `reserve` is not from 0 to `MAX_AMOUNT`.
    """
    if not isinstance(slot_count, Integral) or slot_count < 1:
        raise DlfmError(f"The number of slots must be an integer of at least 1, not {slot_count!r}.")
    if not 0 <= reserve <= MAX_AMOUNT:
        raise DlfmError(f"The reserve must be a price from 0 to 1e12, not {reserve}.")


def validate_mask(eligible: ArrayLike, user_count: int, ad_count: int) -> AdMask:
    """Convert an eligibility mask to an array, and check its dtype and shape.

    Args:
        eligible: The mask. Integers are rejected, because the caller may have meant them as row indices.
        user_count: The number of users.
        ad_count: The number of ads.

    Returns:
        `eligible` as an array.

    Raises:
        DlfmError: If `eligible` is not boolean, or its shape is neither (ad_count,) nor (user_count, ad_count).
    """
    mask = np.asarray(eligible)
    if mask.dtype != bool or mask.shape not in ((ad_count,), (user_count, ad_count)):
        raise DlfmError(
            f"eligible has dtype {mask.dtype} and shape {mask.shape}; "
            f"expected a mask of booleans of shape {(ad_count,)} or {(user_count, ad_count)}."
        )
    return mask


def _estimate_thresholds(
    scores: Float[np.ndarray, "users ads"], count: int, minimum: float
) -> Float[np.ndarray, "users 1"] | float:
    """Return for each user a lower bound on the `count`-th highest of `scores`, or `minimum` if that is greater.

    The bound is the `count`-th highest of the maxima of disjoint groups of ads, which takes one pass over `scores`.
    """
    user_count, ad_count = scores.shape
    group_count = max(isqrt(ad_count * count), count)
    if ad_count <= 2 * group_count:
        return minimum
    group_size = ad_count // group_count
    maxima = scores[:, : group_size * group_count].reshape(user_count, group_size, group_count).max(axis=1)
    return np.maximum(np.partition(maxima, -count)[:, -count, None], minimum)
