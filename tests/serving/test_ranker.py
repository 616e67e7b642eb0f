from functools import cache
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.data import Categories, ColumnRoles, EncodedChunk, encode_chunk
from dlfm_jax.serving import inventory
from dlfm_jax.serving import ranker as ranker_module

import logs
import toy
from serving_models import AD_FIELDS, KINDS, USER_FIELDS, create_log, create_model

USERS = create_log(7, 1).select(USER_FIELDS)
ADS = create_log(30, 9).select(*AD_FIELDS, "bid")
UNSHOWN = {"frequency": 0, "recency": None}
HISTORY = pl.DataFrame(
    {"user_row": [6, 0, 0], "ad_row": [29, 4, 3], "frequency": [5, 1, 2], "recency": [0.5, 20, None]}
)


@pytest.fixture(scope="module", autouse=True)
def use_small_pages_and_batches():
    with patch.object(inventory, "PAGE_SIZE", 8), patch.object(ranker_module, "_LOGITS_PER_BATCH", 100):
        yield


@cache
def create_ranker(kind="offset"):
    return dlfm.Ranker(create_model(kind), ADS, unshown=UNSHOWN)


def predict_all_pairs(model, history=HISTORY[:0], ads=ADS):
    rows = USERS.with_row_index("user_row").join(ads.with_row_index("ad_row"), how="cross")
    rows = rows.cast({"user_row": int, "ad_row": int}).join(history, ["user_row", "ad_row"], "left")
    rows = rows.sort("user_row", "ad_row").with_columns(pl.col("frequency").fill_null(0))
    return dlfm.predict(model, rows).reshape(len(USERS), len(ads))


@pytest.mark.parametrize("kind", KINDS)
def test_probabilities_equal_predict(kind):
    np.testing.assert_allclose(
        create_ranker(kind).pctr(USERS, HISTORY), predict_all_pairs(create_model(kind), HISTORY), atol=2e-6
    )
    np.testing.assert_allclose(create_ranker(kind).pctr(USERS), predict_all_pairs(create_model(kind)), atol=2e-6)


@pytest.mark.parametrize("kind", ["offset", "ffm"])
def test_probabilities_of_uniform_model_equal_predict(kind):
    model = create_model(kind, "search.strategy=none")
    ranker = dlfm.Ranker(model, ADS, unshown=UNSHOWN)
    np.testing.assert_allclose(ranker.pctr(USERS), predict_all_pairs(model), atol=2e-6)


def test_all_users_score_equally_if_ads_have_every_field():
    model = create_model("ffm", "data.ad=[]", "data.user=[ad,size]", "data.numeric=[]")
    ads = ADS.with_columns(**UNSHOWN)
    expected = np.tile(dlfm.predict(model, ads), (len(USERS), 1))
    np.testing.assert_allclose(dlfm.Ranker(model, ads).pctr(USERS), expected, atol=2e-6)


def test_sides_are_inferred_from_columns_if_model_has_no_ad_fields():
    model = create_model("ffm", "data.ad=[]", "data.user=[city,ad,age,size,likes]", "model.linear=false")
    ranker = dlfm.Ranker(model, ADS.with_columns(recency=None))
    np.testing.assert_allclose(ranker.pctr(USERS.with_columns(frequency=0)), predict_all_pairs(model), atol=2e-6)
    with pytest.raises(DlfmError, match="Both the users and the ads have the field 'size'"):
        ranker.pctr(USERS.with_columns(frequency=0, size=1))


def test_single_user_scores_as_in_batch():
    for user, expected in zip(USERS.to_dicts(), create_ranker().pctr(USERS), strict=True):
        np.testing.assert_allclose(create_ranker().pctr(user)[0], expected, atol=1e-6)
    single_valued_model = create_model("offset", "data.user=[city,age]", "data.weighted=[]")
    ranker = dlfm.Ranker(single_valued_model, ADS, unshown=UNSHOWN)
    for user in ({"city": "rome", "age": 30}, {"City": " Köln", "age": "30.5"}, {"city": 7.0, "age": None}):
        table = {key: [cell] for key, cell in user.items()}
        np.testing.assert_allclose(ranker.pctr(user), ranker.pctr(table), atol=1e-6)


@pytest.mark.parametrize(
    "cell", [7, -7, "7", "007", "7.0", "Köln", " rome", "", "True", True, "2.50", 2.5, float("nan"), 10**20]
)
def test_encode_cell_agrees_with_table_reader(cell):
    vocabulary = ["7", "007", "Köln", "rome", "", "true", "2.50", "-7"]
    fields = [
        logs.fit_categories(vocabulary),
        logs.fit_categories(vocabulary, hash_bits=9),
        *create_model("lr").fields[1:5:3],
    ]
    tokens = [(field, token) for field in fields if (token := field.encode_cell(cell))]
    for field, token in tokens:
        row = EncodedChunk(encode_chunk([field], logs.make_chunk({field.name: [cell]}), ColumnRoles()))
        assert token == (row.ids[0, 0], row.values[0, 0])
    assert tokens or cell in ("7.0", " rome", "True", True)
    assert all(isinstance(field, Categories) for field, _ in tokens) or not isinstance(cell, str)


def test_rank_equals_auction_on_pctr():
    mask = np.random.default_rng(0).random((7, 30)) < 0.4
    mask[2] = False
    users, ads = np.nonzero(mask)
    for eligible, equivalent_mask in [
        (None, None),
        (mask[0], mask[0]),
        (mask, mask),
        ({"user_row": users, "ad_row": ads}, mask),
    ]:
        ranked = create_ranker().rank(USERS, 3, reserve=0.3, eligible=eligible, history=HISTORY)
        expected = dlfm.auction(create_ranker().pctr(USERS, HISTORY), ADS["bid"], 3, 0.3, equivalent_mask)
        assert ranked.to_pydict() == {name: column.tolist() for name, column in expected._asdict().items()}
    assert set(ranked["user_row"].to_pylist()) == {0, 1, 3, 4, 5, 6}


def test_inventory_updates_do_not_recompile_or_modify_original():
    original_pctr = create_ranker().pctr(USERS)
    new_ads = create_log(11, 5).select(ADS.columns)
    with toy.record_compilations() as compilations:
        updated = create_ranker().with_ads(new_ads[:9]).with_ads(new_ads[9:], rows=[17, 2]).with_ads(new_ads[:0])
        updated = updated.with_bids([5, 6], [900, 800]).without(5)
        winners = updated.rank(USERS)["ad_row"].to_pylist()
        updated_pctr = updated.pctr(USERS)
    assert not compilations
    assert winners == [6] * 7
    ads = pl.concat([ADS[:2], new_ads[10], ADS[3:17], new_ads[9], ADS[18:], new_ads[:9]])
    np.testing.assert_allclose(updated_pctr, predict_all_pairs(create_model("offset"), ads=ads), atol=2e-6)
    np.testing.assert_array_equal(create_ranker().pctr(USERS), original_pctr)
    assert create_ranker().inventory.bids.tolist() == ADS["bid"].to_list()


def test_empty_inputs_fill_no_slots():
    assert create_ranker().rank(USERS[:0]).shape == create_ranker().without(range(30)).rank(USERS).shape == (0, 6)
    assert dlfm.Ranker(create_model("lr"), ADS[:0], unshown=UNSHOWN).rank(USERS).shape == (0, 6)


def test_ads_without_bids_are_ranked_by_pctr():
    ranked = dlfm.Ranker(create_model("lr"), ADS.drop("bid"), unshown=UNSHOWN).rank(USERS)
    assert ranked["score"].to_pylist() == pytest.approx(create_ranker("lr").pctr(USERS).max(axis=1))


@pytest.mark.parametrize(
    ("call_ranker", "message"),
    [
        (lambda ranker: ranker.rank(USERS.drop("age")), "no column 'age'"),
        (lambda ranker: ranker.rank({"city": "rome", "likes": ""}), "no column 'age'"),
        (lambda ranker: ranker.rank(USERS, 0), "slots"),
        (lambda ranker: ranker.rank(USERS, eligible=np.ones((6, 30), bool)), "mask"),
        (lambda ranker: ranker.rank(USERS, eligible=np.ones((8, 30), bool)), "mask"),
        (lambda ranker: ranker.rank(USERS, eligible=[3, 4]), "booleans"),
        (lambda ranker: ranker.rank(USERS, eligible={"user_row": [7], "ad_row": [0]}), "user_row 7"),
        (lambda ranker: ranker.rank(USERS[:6], history=HISTORY), "user_row 6"),
        (
            lambda ranker: ranker.rank(USERS, history=HISTORY.with_columns(ad_row=30)),
            "row 1, column 'ad_row': '30' is not a row",
        ),
        (lambda ranker: ranker.rank(USERS, history=HISTORY.with_columns(ad_row=1)), "user_row 0 with ad_row 1 twice"),
        (lambda ranker: ranker.rank(USERS, history=HISTORY.drop("recency")), "no column 'recency'"),
        (lambda ranker: ranker.with_ads(ADS.with_columns(bid=-1)), "row 1, column 'bid': '-1' is not a bid"),
        (lambda ranker: ranker.with_ads(ADS.with_columns(bid=None)), "an empty cell is not a bid"),
        (lambda ranker: ranker.with_ads(ADS.rename({"bid": "maxBid"})), "has the column 'maxBid' but none named 'bid'"),
        (lambda ranker: ranker.with_ads(ADS.drop("bid")), "Either all ads"),
        (lambda ranker: ranker.with_ads(ADS[:2], rows=[1, 1]), "different rows"),
        (lambda ranker: ranker.with_bids([-1], 2), "from 0 to 29"),
        (lambda ranker: dlfm.Ranker(ranker.model, ADS).rank(USERS), "--unshown frequency=0"),
        (
            lambda ranker: dlfm.Ranker(ranker.model, ADS).rank(USERS, history=HISTORY),
            "value for a pair without history",
        ),
        (lambda ranker: dlfm.Ranker(ranker.model, ADS, unshown={"age": 0}), "'age' is not one"),
    ],
)
def test_invalid_input_is_reported(call_ranker, message):
    with pytest.raises(DlfmError, match=message):
        call_ranker(create_ranker())
