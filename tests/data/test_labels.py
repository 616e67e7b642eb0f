"""Binary labels, and ratings under `data.label_threshold`."""

import pytest

from dlfm_jax import DlfmError
from dlfm_jax.data.numbers import read_labels, validate_labels

from logs import make_chunk


def validate_chunks(label_lists, threshold):
    return list(validate_labels([make_chunk({"y": labels}) for labels in label_lists], "y", threshold))


@pytest.mark.parametrize(
    ("cells", "threshold", "expected"),
    [
        (["1", "+1", "1.", "1e0", "True", "0", "-0", "0E-9", "FALSE", "-1"], None, [1] * 5 + [0] * 5),
        (["5", "4.0", "3.5", "1", "-2"], 4, [1, 1, 0, 0, 0]),
        ([3.7, 3.6], 3.7, [1, 0]),
        (["-1", "0", "1"], 0, [0, 1, 1]),
        ([True, False], 1, [1, 0]),
    ],
)
def test_label_at_or_above_threshold_is_click(cells, threshold, expected):
    assert read_labels(make_chunk({"y": cells}), "y", threshold).tolist() == expected


@pytest.mark.parametrize("labels", [[1, 5], [0.5], [-1, 0, 1]])
def test_error_for_ratings_names_label_threshold(labels):
    with pytest.raises(DlfmError, match=r"column 'y'.*set data\.label_threshold"):
        validate_chunks([labels], None)


@pytest.mark.parametrize("cell", ["", "NA", "inf", "good"])
def test_rating_must_be_finite_number(cell):
    with pytest.raises(DlfmError, match=r"row 2, column 'y'.*data\.label_threshold=4"):
        validate_chunks([["5", cell]], 4)


@pytest.mark.parametrize(("label_lists", "threshold"), [([[0], [1]], 4), ([[-1, 1]], 1.5), ([[False, True]], 0)])
def test_threshold_that_merges_binary_labels_is_rejected(label_lists, threshold):
    with pytest.raises(DlfmError, match="puts both in one class"):
        validate_chunks(label_lists, threshold)


@pytest.mark.parametrize(("label_lists", "threshold"), [([[0, 1], [5]], 4), ([[0, 1]], 1), ([[-1, 1]], 0), ([[1]], 4)])
def test_threshold_accepts_ratings_and_binary_labels_that_it_separates(label_lists, threshold):
    assert len(validate_chunks(label_lists, threshold)) == len(label_lists)
