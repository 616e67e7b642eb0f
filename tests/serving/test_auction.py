import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax import DlfmError, auction
from dlfm_jax.core.metrics import sigmoid
from dlfm_jax.serving.auction import select_candidates


@pytest.mark.parametrize(
    ("pctr", "bids", "options", "expected"),
    [
        ([0.1, 0.2, 0.05], [3, 1, 2], {}, [(0, 2.0)]),  # The paper's pCTR₂ / pCTR₁ · bid₂.
        ([0.1, 0.2, 0.05], [3, 1, 2], {"slots": 5}, [(0, 2.0), (1, 0.5), (2, 0.0)]),
        ([0.1, 0.2, 0.05], [3, 1, 2], {"slots": 5, "reserve": 1.5}, [(0, 1.5), (2, 1.5)]),
        ([0.1, 0.2, 0.05], [3, 1, 2], {"eligible": [True, False, True]}, [(0, 1.0)]),
        ([0.25, 0.5], [2, 1], {"slots": 2}, [(0, 2.0), (1, 0.0)]),
        ([0.3], [2], {}, [(0, 0.0)]),
        ([0.3], [2], {"reserve": 2}, [(0, 2.0)]),
        ([0.3], [2], {"reserve": 2.01}, []),
        ([0.3, 0.0], [0, 5], {}, []),
        ([0.3], [2], {"eligible": [False]}, []),
        ([], [], {}, []),
    ],
)
def test_winners_and_prices_match_worked_examples(pctr, bids, options, expected):
    result = auction(pctr, bids, **options)
    assert list(zip(result.ad_row.tolist(), result.price.round(9).tolist(), strict=True)) == expected


@st.composite
def generate_auction_arguments(draw):
    """Draw from few distinct numbers, which causes ties, for enough ads to use the score thresholds."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    shape = draw(st.tuples(st.integers(1, 4), st.integers(1, 300)))
    bid_shape = draw(st.sampled_from([shape, shape[1:]]))
    bids = rng.choice(draw(st.lists(st.floats(0, 100), min_size=1, max_size=30)), bid_shape)
    pctr = rng.choice(draw(st.lists(st.floats(0, 1), min_size=1, max_size=30)), shape)
    slots = draw(st.integers(1, 12))
    reserve = draw(st.sampled_from([0.0, 0.1, bids.flat[0]]))
    eligible = rng.random(shape) < draw(st.sampled_from([0.02, 0.7, 1]))
    return pctr, bids, slots, reserve, eligible


@given(generate_auction_arguments())
def test_price_is_between_reserve_and_bid(arguments):
    pctr, bids, _, reserve, _ = arguments
    result = auction(*arguments)
    assert (result.price <= np.broadcast_to(bids, pctr.shape)[result.user_row, result.ad_row]).all()
    assert (result.price >= reserve).all()


@given(generate_auction_arguments())
def test_auction_matches_naive_implementation(arguments):
    pctr, bids, slots, reserve, eligible = arguments
    expected = []
    for user, (probabilities, user_bids) in enumerate(zip(pctr, np.broadcast_to(bids, pctr.shape), strict=True)):
        scores = [probability * bid for probability, bid in zip(probabilities, user_bids, strict=True)]
        ads = [
            ad
            for ad, score in enumerate(scores)
            if eligible[user, ad] and user_bids[ad] >= reserve and score >= 2.3e-308
        ]
        ads.sort(key=lambda ad: -scores[ad])
        for rank, ad in enumerate(ads[:slots], 1):
            next_score = scores[ads[rank]] if rank < len(ads) else 0
            expected.append(
                (user, ad, rank, probabilities[ad], scores[ad], max(next_score / probabilities[ad], reserve))
            )
    np.testing.assert_allclose(np.column_stack(auction(*arguments)), np.reshape(expected, (-1, 6)), rtol=1e-12)


@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([-60, -5, 0, 5]), st.sampled_from([0, 0.1, 3]))
def test_candidates_include_every_winner_and_next_ad(seed, slots, mean_logit, spread):
    rng = np.random.default_rng(seed)
    logits = rng.normal(mean_logit, spread, (2, 2000)).astype(np.float32)
    bids = rng.lognormal(0, 1, 2000).round(1) + 0.1
    eligible = rng.random((2, 2000)) < rng.choice([0.002, 0.5])
    candidates = select_candidates(logits, np.log(bids).astype(np.float32), slots, eligible)
    assert set(auction(sigmoid(logits), bids, slots + 1, eligible=eligible).ad_row) <= set(candidates)
    assert len(candidates) < 500


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.1], [-1]), "-1.0 is not a bid"),
        (([0.1], [np.nan]), "nan is not a bid"),
        (([0.1], [np.inf]), "inf is not a bid"),
        (([0.1], ["text"]), "must be numbers"),
        (([0.1], [1, 2]), "bids of shape"),
        (([1.5], [1]), "probabilities"),
        (([[[0.1]]], [1]), r"pctr has shape \(1, 1, 1\)"),
        (([0.1], [1], 0), "slots"),
        (([0.1], [1], 1, np.nan), "reserve"),
        (([0.1, 0.2], [1, 1], 1, 0, [0, 1]), "booleans"),
    ],
)
def test_invalid_argument_is_reported(arguments, message):
    with pytest.raises(DlfmError, match=message):
        auction(*arguments)
