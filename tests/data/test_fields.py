from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlfm_jax import DlfmError
from dlfm_jax.data import Buckets, Categories, Multiplier
from dlfm_jax.data.fields import counting, map_field_ids
from dlfm_jax.data.fields.fitters import CategoryFitter
from dlfm_jax.data.fields.numeric import is_likely_numeric
from dlfm_jax.data.fields.serialization import pack_fields, unpack_fields
from dlfm_jax.data.formats import frames

from logs import encode_columns, fit_categories, fit_field, fit_numeric, make_chunk


def get_distinct_cells(cells):
    return make_chunk({"x": cells}).get_column("x").cells


def encode_ids(field, cells):
    """Return the ids of each row's tokens, without padding."""
    batch = encode_columns([field], {"x": cells}).to_batch()
    return [ids[mask].tolist() for ids, mask in zip(batch.ids, batch.get_token_mask(), strict=True)]


def encode_values(field, cells):
    """Return the values of each row's tokens, padded with zeros."""
    return encode_columns([field], {"x": cells}).to_batch().values.tolist()


def test_ids_follow_first_appearance_and_unseen_values_use_fallback():
    field = fit_categories(["7", "007", "", "7"], None, 1)
    assert encode_ids(field, ["007", "new", "7.0", None]) == [[2], [0], [1], [3]]
    assert encode_ids(field, [7.0, 8.0]) == encode_ids(field, [7, 8]) == [[1], [0]]
    assert encode_columns([field], {"x": ["7", "new", "new", "other"]}).count_fallbacks().tolist() == [[3], [4]]


def test_trailing_zeros_distinguish_values_only_if_both_spellings_were_seen():
    assert encode_ids(fit_categories(["1.10", "1.1", "2.50"], None, 1), ["1.10", "1.1", "2.5"]) == [[1], [2], [3]]


@pytest.mark.parametrize("hash_bits", [None, 24])
@pytest.mark.parametrize("other_count", [0, 100, 1000])
def test_lookup_does_not_depend_on_vocabulary_size(other_count, hash_bits):
    field = Categories.create_empty("x", hash_bits=hash_bits)
    names = ["2.50", "b", *(f"x{n}" for n in range(other_count)), "a"]
    field = field.append_values(field.compute_keys(get_distinct_cells(names)), None)
    assert encode_ids(field, ["a", "new", "2.5", "b", "2.500"]) == [[other_count + 3], [0], [1], [2], [1]]


def test_values_below_min_count_use_fallback():
    field = fit_categories(["a|b", "c", "a|b", "d|c", "e"], "|", 2)
    assert field.values.to_pylist() == ["a", "b", "c"]
    assert encode_ids(fit_categories(["a"], None, 2), ["a"]) == [[0]]


def test_multi_valued_field_encodes_text_and_lists_identically():
    field = fit_categories(["1|2", "3"], "|", 1)
    expected = [[3, 1, 0], [], [], [2]]
    assert (
        encode_ids(field, ["3 | 1|9", "", None, "2|"])
        == encode_ids(field, [[3, 1, 9], [], None, [2, None]])
        == expected
    )
    assert encode_ids(field, ["", ""]) == [[], []]


@given(st.lists(st.lists(st.sampled_from("abcdef"), max_size=9), min_size=1, max_size=12))
def test_multi_valued_cells_round_trip_through_encoding(rows):
    cells = ["|".join(row) for row in rows]
    field = fit_categories(cells, "|", 1)
    assert [[field.values[i - 1].as_py() for i in row] for row in encode_ids(field, cells)] == rows


def test_cell_with_too_many_values_is_rejected():
    with pytest.raises(DlfmError, match=r"row 2.*more than 8,192 values"):
        encode_ids(fit_categories(["a"], "|", 1), ["a", "a|" * 9000])


def test_buckets_split_at_quantiles_and_missing_numbers_have_separate_id():
    field = fit_numeric(np.arange(100.0), partial(Buckets.from_histogram, bucket_count=4))
    assert field.edges.tolist() == [24.5, 49.5, 74.5]
    assert encode_ids(field, ["-1e9", "30", "+60.5", "inf", "", "NA"]) == [[2], [3], [4], [5], [1], [1]]
    with pytest.raises(DlfmError, match="row 2, column 'x': 'ten' is not a plain number"):
        encode_ids(field, ["1", "ten"])


@pytest.mark.parametrize(
    ("cells", "edges"), [([5] * 9, []), ([None] * 9, []), ([0] * 99 + [1], [0.5]), ([0] + [1] * 99, [0.5])]
)
def test_buckets_merge_when_few_numbers_are_distinct(cells, edges):
    assert fit_numeric(cells, partial(Buckets.from_histogram, bucket_count=8)).edges.tolist() == edges


def test_numeric_detection_requires_many_numbers_with_fractions():
    fractions = [str(n / 4) for n in range(101)]
    assert is_likely_numeric(get_distinct_cells([*fractions, "", "NA"]))
    assert not is_likely_numeric(get_distinct_cells(fractions[:100]))
    assert not is_likely_numeric(get_distinct_cells(list(range(500))))
    assert not is_likely_numeric(get_distinct_cells([f"10.0.{n}.1" for n in range(200)]))
    assert not is_likely_numeric(get_distinct_cells([*fractions, *(f"word{n}" for n in range(50))]))


@pytest.mark.parametrize(
    "cells",
    [
        [*(str(n / 4) for n in range(200)), "#DIV/0!"],
        *([template.format(n) for n in range(200)] for template in ("${}.5", "1,{:03}.5", "{},5")),
    ],
    ids=["spreadsheet error", "currency", "thousands", "decimal comma"],
)
def test_malformed_numbers_are_rejected_instead_of_treated_as_categories(cells):
    assert is_likely_numeric(get_distinct_cells(cells))
    with pytest.raises(DlfmError, match="is not a plain number"):
        fit_numeric(cells, partial(Buckets.from_histogram, bucket_count=4))


def test_hashes_match_published_murmur3_values():
    words = ["test", "Hello, world!", "The quick brown fox jumps over the lazy dog", ""]
    field = fit_categories(words, None, 1, hash_bits=32)
    assert field.values.to_pylist() == [0xBA6BD213, 0xC0363E43, 0x2E4FF723, 0]
    assert fit_categories(words, None, 1, hash_bits=8).values.to_pylist() == [0x13, 0x43, 0x23, 0]


def test_hashed_field_has_one_id_for_each_hash_that_occurred():
    assert fit_categories(list(range(5000)), None, 1, hash_bits=4).size == 17
    field = fit_categories(["7|2.50", "b"], "|", 1, hash_bits=22)
    assert encode_ids(field, ["2.5|7.0", "new|b"]) == [[2, 1], [0, 3]]


def test_new_values_are_appended_and_existing_ones_match_by_name():
    source_field = fit_categories(["a", "2.50", "c"], None, 1)
    extended_field = fit_field(CategoryFitter(source_field, 2), ["d", "2.5", "a", "d", "e"])
    assert extended_field.values.to_pylist() == ["a", "2.50", "c", "d"]
    assert map_field_ids(extended_field.select_values(np.array([False, True, True, True])), source_field).tolist() == [
        0,
        2,
        3,
        -1,
    ]
    assert map_field_ids(fit_categories(["a"], None, 1, hash_bits=8), source_field) is None


def test_weighted_values_split_at_last_colon():
    field = fit_categories(["a:2|12:30:1", "7.0 : 2e0"], "|", 1, weighted=True)
    assert (field.values.to_pylist(), field.unit) == (["a", "12:30", "7"], 2)
    assert encode_ids(field, ["7:-1|a", "", "new:3"]) == [[3, 1], [], [0]]
    assert encode_values(field, ["7:-1|a", "", "new:50000"]) == [[-0.5, 0.5], [0, 0], [4, 0]]


@pytest.mark.parametrize("cell", ["a:high", "a:", "a:1|b:nan", "a:inf", "a:0,5"])
def test_non_numeric_weight_error_names_cell(cell):
    with pytest.raises(DlfmError, match=r"row 2, column 'x'.*Write value:weight"):
        fit_categories(["a:1", cell], "|", 1, weighted=True)


def test_multiplier_unit_is_robust_to_outlier():
    field = fit_numeric([0] * 900 + [10] * 50 + [-20] * 149 + [50_000], Multiplier.from_histogram)
    assert encode_values(field, ["10", "-20", "50000", "-inf", "", "NA"]) == [[0.5], [-1], [4], [-4], [0], [0]]
    assert fit_numeric(["0", ""], Multiplier.from_histogram).unit == 1


def test_counts_above_two_are_bucketed_by_squared_logarithm():
    cells = ["", "-1", "0", "1", "2", "3", "4", "5", "1382", "1400.0", "NA"]
    field = fit_field(CategoryFitter(replace(Categories.create_empty("x"), log_squared=True), 1), cells)
    assert field.values.to_pylist() == ["", "-1", "0", "1", "2", "log1", "log2", "log52"]
    assert encode_ids(field, cells) == [[1], [2], [3], [4], [5], [6], [6], [7], [8], [8], [1]]
    with pytest.raises(DlfmError, match=r"row 2, column 'x': '2.5' is not a whole number"):
        encode_ids(field, ["1", "2.5"])


def test_row_with_too_many_tokens_across_fields_is_rejected():
    fields = [replace(fit_categories(["a"], "|"), name=name) for name in "xy"]
    with pytest.raises(DlfmError, match="row 2: the row has 10,000 tokens, and the limit is 8,192"):
        encode_columns(fields, {name: ["a", "a|" * 5000] for name in "xy"})


@given(
    st.lists(st.sampled_from(["a", "b", " a", "7", "7.0", "007", ""]), min_size=1), st.integers(1, 3), st.integers(1, 5)
)
def test_vocabulary_matches_reference_count_for_any_chunk_size(cells, min_count, chunk_rows):
    names = [{" a": "a", "7.0": "7"}.get(cell, cell) for cell in cells]
    expected_values = [name for name in dict.fromkeys(names) if names.count(name) >= min_count]
    with patch.object(frames, "CHUNK_ROWS", chunk_rows):
        field = fit_categories(cells, min_count=min_count)
        assert field.values.to_pylist() == expected_values
        assert encode_ids(field, cells) == [
            [expected_values.index(name) + 1 if name in expected_values else 0] for name in names
        ]


@given(st.integers(0, 1000), st.integers(1, 500))
def test_overfull_histogram_is_bounded_accurate_and_independent_of_chunking(seed, chunk_size):
    numbers = np.random.default_rng(seed).normal(5, 1, 2000)
    unchunked = counting.Histogram()
    chunked = counting.Histogram()
    with patch.object(counting, "MAX_HISTOGRAM_SIZE", 256):
        unchunked.add_numbers(numbers)
        for start in range(0, 2000, chunk_size):
            chunked.add_numbers(numbers[start : start + chunk_size])
    np.testing.assert_array_equal([unchunked.numbers, unchunked.counts], [chunked.numbers, chunked.counts])
    assert len(unchunked.numbers) <= 256
    fractions = np.array([0.1, 0.5, 0.9])
    quantiles = unchunked.numbers[unchunked.find_quantile_indices(fractions)]
    np.testing.assert_allclose(quantiles, np.quantile(numbers, fractions), atol=0.07)


def test_stored_keys_are_fixed_and_fields_round_trip():
    fields = [
        replace(fit_categories(["a:2"], "|", weighted=True), scales=np.float32([3]), last_seen=np.array([5.0])),
        fit_categories(["a"], hash_bits=8),
        Buckets("price", np.array([0.5])),
        Multiplier("age", 4.0),
    ]
    descriptions, arrays = pack_fields(fields)
    assert descriptions == [
        {"name": "x", "kind": "categories", "separator": "|", "hash_bits": None, "unit": 2.0, "log_squared": False},
        {"name": "x", "kind": "categories", "separator": None, "hash_bits": 8, "unit": None, "log_squared": False},
        {"name": "price", "kind": "buckets"},
        {"name": "age", "kind": "multiplier", "unit": 4.0},
    ]
    assert set(arrays) == {
        "fields/0/encoder/values",
        "fields/0/encoder/scales",
        "fields/0/encoder/last_seen",
        "fields/1/encoder/hashes",
        "fields/2/encoder/edges",
    }
    np.testing.assert_equal(pack_fields(unpack_fields(descriptions, arrays)), (descriptions, arrays))
