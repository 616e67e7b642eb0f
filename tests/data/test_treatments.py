"""How a column is encoded when the config does not say, and the spellings that encode alike."""

from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

from dlfm_jax import DlfmError
from dlfm_jax.data import Buckets, Categories, encoder_fitting, treatments
from dlfm_jax.data.fields.fitters import CategoryFitter
from dlfm_jax.data.formats import frames
from dlfm_jax.data.unseen_values import check_unseen_values

from logs import encode_columns, fit_categories, fit_field, make_chunk
from preparation import draw_labels, fit_fields, make_log, prepare_log

RNG = np.random.default_rng(5)
ROW_COUNT = 20_000
LOG = make_log(ROW_COUNT)
NORMAL = RNG.normal(size=ROW_COUNT)
POSITIONS = np.arange(ROW_COUNT)
UNIFORM_IDS = RNG.integers(2000, size=ROW_COUNT)
ZIPF_IDS = RNG.zipf(1.2, ROW_COUNT) % 2000
RECENT_IDS = POSITIONS // 12 + RNG.integers(200, size=ROW_COUNT)
SESSION_IDS = RNG.permutation(2000).repeat(10)
ID_EFFECTS = RNG.normal(0, 0.8, 2000)
PRICES = np.exp(7 + NORMAL).astype(int)

QUANTITIES = {
    "price in cents": (PRICES, -0.5 * NORMAL),
    "uniform price": (UNIFORM_IDS + 100, UNIFORM_IDS / 1500),
    "price that ends in 99": (PRICES // 100 * 100 + 99, -0.5 * NORMAL),
    "best in the middle": (PRICES, -0.5 * NORMAL**2),
    "count": (ZIPF_IDS, 0.2 * np.log1p(ZIPF_IDS)),
    "signed balance": ((NORMAL * 1e6).astype(int), 0.5 * NORMAL),
    "often missing": (pl.Series(PRICES).set(pl.Series(POSITIONS % 3 == 0), None), 0.5 * NORMAL),
}
IDS = {
    "sequential": (UNIFORM_IDS, ID_EFFECTS[UNIFORM_IDS]),
    "without effect": (UNIFORM_IDS, 0 * NORMAL),
    "ranked by frequency": (ZIPF_IDS, ID_EFFECTS[ZIPF_IDS]),
    "hashed": (RNG.integers(-(2**31), 2**31, 2000)[ZIPF_IDS], ID_EFFECTS[ZIPF_IDS]),
    "time-ordered under drift": (RECENT_IDS, POSITIONS / 8000),
    "zip code with regional effect": (10_000 + 40 * UNIFORM_IDS, ID_EFFECTS[UNIFORM_IDS] + UNIFORM_IDS / 1500),
    "issued by a counter": (9_700_000 + UNIFORM_IDS, UNIFORM_IDS / 1500),
    "new and returning users": (np.where(POSITIONS % 2, POSITIONS // 2 + 2000, UNIFORM_IDS), POSITIONS % 2),
    "sessions with a cohort effect": (SESSION_IDS, SESSION_IDS / 1000 + ID_EFFECTS[SESSION_IDS] / 2),
    "leading zeros": ([f"{number:05}" for number in UNIFORM_IDS], UNIFORM_IDS / 1500),
    "few values": (UNIFORM_IDS // 40, UNIFORM_IDS / 1500),
}


def make_number_log(numbers, effects):
    return LOG.with_columns(x=pl.Series(numbers), label=draw_labels(effects - 2))


def fit_column(cells, name="x", **settings):
    return fit_fields(LOG[: len(cells)].with_columns(pl.Series(name, cells)), **settings)[name]


def encode_ids(field, cells):
    batch = encode_columns([field], {field.name: cells}).to_batch()
    return [ids[mask].tolist() for ids, mask in zip(batch.ids, batch.get_token_mask(), strict=True)]


@pytest.mark.parametrize("name", QUANTITIES)
def test_whole_number_quantity_gets_same_buckets_as_when_declared(name):
    log = make_number_log(*QUANTITIES[name])
    np.testing.assert_array_equal(fit_fields(log)["x"].edges, fit_fields(log, data__numeric="x")["x"].edges)


@pytest.mark.parametrize("name", IDS)
def test_integer_id_stays_categorical(name):
    assert isinstance(fit_fields(make_number_log(*IDS[name]))["x"], Categories)


def test_only_labels_of_first_training_rows_decide_quantity():
    log = make_number_log(PRICES, np.where(POSITIONS < 6000, 0, NORMAL))
    assert isinstance(fit_fields(log)["x"], Buckets)
    assert isinstance(fit_fields(log, data__categorical="x")["x"], Categories)
    assert isinstance(fit_fields(log, data__split=[0.3, 0, 0.7])["x"], Categories)
    with (
        patch.object(treatments, "SAMPLE_ROWS", 6000),
        patch.object(encoder_fitting, "SAMPLE_ROWS", 6000),
        patch.object(frames, "CHUNK_ROWS", 2500),
    ):
        assert isinstance(fit_fields(log)["x"], Categories)
        assert isinstance(fit_fields(log.sort("label", maintain_order=True))["x"], Buckets)


def test_fractions_in_short_log_are_bucketed_but_repeated_versions_are_not():
    assert isinstance(fit_column(NORMAL[:100].round(2)), Buckets)
    assert isinstance(fit_column([f"{index % 20}.1" for index in range(100)]), Categories)


@pytest.mark.parametrize("hash_bits", [None, 24])
@pytest.mark.parametrize("trained_name", ["", "NULL", "\\N", "NaN", "NA"])
def test_spellings_of_missing_value_share_id(trained_name, hash_bits):
    field = fit_categories(["red", trained_name], hash_bits=hash_bits)
    names = ["", "NULL", "null", "\\N", "NaN", "NA"]
    assert encode_ids(field, [*names, "blue"]) == [[2]] * 6 + [[0]]
    assert field.encode_cell("null") == (2, 1.0)


def test_na_stays_distinct_from_empty_cell_where_it_is_a_value():
    assert encode_ids(fit_categories(["US", "NA"]), ["NA", "", "NULL"]) == [[2], [0], [0]]
    assert encode_ids(fit_categories(["red", "NA", "", "NULL"]), ["NA", "", "NULL"]) == [[2], [3], [3]]
    assert encode_ids(fit_categories(["US|NA", "NULL"], "|"), ["NA", "NULL"]) == [[2], []]
    assert encode_ids(fit_categories(["a|b", "NA"], "|"), ["NA", "\\N", ""]) == [[], [], []]


def test_stored_vocabulary_keeps_separate_ids_for_synonyms_and_brackets():
    names = make_chunk({"x": ["", "NULL", "['a'", "'b']"]}).get_column("x").cells
    assert encode_ids(Categories("x", names), ["", "NULL", "NaN"]) == [[1], [2], [1]]
    assert encode_ids(Categories("x", names, ","), ["['a', 'b']", "NULL"]) == [[3, 4], [2]]


@pytest.mark.parametrize("hash_bits", [None, 24])
def test_booleans_match_ones_and_zeros_only_in_boolean_field(hash_bits):
    assert encode_ids(fit_categories([True, False, None], hash_bits=hash_bits), [1, 0, 2]) == [[1], [2], [0]]
    assert encode_ids(fit_categories([1, 0], hash_bits=hash_bits), ["True", "FALSE"]) == [[1], [2]]
    assert encode_ids(fit_categories([1, 0, 2], hash_bits=hash_bits), ["True"]) == [[0]]
    assert encode_ids(Buckets("x", np.array([0.5])), [True, False]) == [[3], [2]]


def test_warm_start_adds_no_id_for_synonym():
    field = fit_field(CategoryFitter(fit_categories(["true", "false", ""]), 1), ["1", "0", "NULL", "NA"])
    assert field.values.to_pylist() == ["true", "false", ""]
    assert fit_field(CategoryFitter(fit_categories(["US", ""]), 1), ["NA"]).values.to_pylist() == ["US", "", "NA"]


@pytest.mark.parametrize(
    "cells",
    [
        ["['a', 'b']", "[\"it's\", 'a']", "[]", "['b']", None],
        ["['a' 'b']", "[\"it's\"\n 'a']", "[]", "['b' None]", "NULL"],
        ['["a","b"]', '["it\\u0027s","a"]', "[]", '["b"]', ""],
        ["[np.str_('a'), np.str_('b')]", "['it\\'s', 'a']", "[]", "['b']", ""],
        ["a|b", "it's|a", "", "b", "a|b|it's"],
    ],
    ids=["pandas", "NumPy", "JSON", "NumPy scalars", "bars"],
)
def test_lists_written_as_text_give_their_items(cells):
    field = fit_column(cells)
    assert field.values.to_pylist() == ["a", "b", "it's"]
    assert encode_ids(field, cells[:4]) == encode_ids(field, [["a", "b"], ["it's", "a"], [], ["b"]])
    assert fit_column(cells, data__categorical="x").separator is None


@pytest.mark.parametrize(
    "cells",
    [
        [f"{index % 3}|{index % 5}" for index in range(30)],
        [f"Story {index}" + " | Site" * (index % 2) for index in range(30)],
        ["[deleted]", "[removed]", "[unknown]"],
    ],
    ids=["composite key", "title", "word in brackets"],
)
def test_text_that_resembles_lists_stays_whole(cells):
    assert fit_column(cells).separator is None


def test_recbole_header_declares_treatment():
    assert fit_column(["jazz rock", "folk"], "styles:token_seq").values.to_pylist() == ["jazz", "rock", "folk"]
    assert isinstance(fit_column([348, 158], "seconds:float"), Buckets)
    assert isinstance(fit_column(NORMAL[:200], "version:token"), Categories)


@pytest.mark.parametrize("settings", [{}, {"data__multiplier": "x"}], ids=str)
@pytest.mark.parametrize("as_text", [False, True])
def test_lists_of_fractions_are_refused(as_text, settings):
    vectors = NORMAL[:400].reshape(50, 8).tolist()
    with pytest.raises(DlfmError, match=r"'x' holds lists of numbers.*data\.ignore"):
        fit_column(list(map(str, vectors)) if as_text else vectors, **settings)
    assert fit_column([[1.0, 2.0], [3.0]]).values.to_pylist() == ["1", "2", "3"]


def test_globs_select_columns_that_other_keys_do_not_name():
    log = LOG[:50].with_columns(**dict.fromkeys(["Ad_size", "ad_id", "size[0]", "size0"], pl.col("ad")))
    settings = {"data__ad": "ad*", "data__ignore": ["ad_id", "size[0]"], "data__hash_bits": {"size?": 8}}
    data_config = prepare_log(log, data__user="*", **settings).config.data
    assert (data_config.ad, data_config.user) == (["ad", "Ad_size"], ["user", "size0"])
    assert data_config.hash_bits == {"size0": 8}
    with pytest.raises(DlfmError, match=r"data\.ad: no column of .* matches 'item\*'"):
        prepare_log(log, data__ad="item*")


def test_nearly_unseen_field_causes_warning_with_both_spellings():
    fields = [fit_categories(["", "2024-01-31"])]
    chunk = make_chunk({"x": ["31/01/2024"] * 30})
    [warning] = check_unseen_values(fields, {"x": 1.0}, chunk)
    assert "'x' are unseen: training had '2024-01-31', and this data has '31/01/2024'" in warning
    assert check_unseen_values(fields, {"x": 0.5}, chunk) == []
    assert check_unseen_values(fields, {"x": 1.0}, make_chunk({"x": ["new"]})) == []
