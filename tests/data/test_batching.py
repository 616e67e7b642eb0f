import numpy as np

from dlfm_jax.data.batching import stack_batches

from logs import encode_columns, fit_categories


def stack_cells(cells):
    """Encode `cells` as a multi-valued field, and stack them into 4 batches of 8 rows."""
    rows = encode_columns([fit_categories(["a|b|c"], "|")], {"x": cells})
    return list(stack_batches(rows, 4, 8, rows.count_max_tokens()))


def test_long_row_widens_only_its_batch_and_is_not_truncated():
    stacks = stack_cells(["a|b"] * 20 + ["c|" * 1700] + ["a"] * 9)
    assert [stack.ids.shape[:2] for stack in stacks] == [(1, 8)] * 4
    assert [stack.ids.shape[2] > 32 for stack in stacks] == [False, False, True, False]
    token_counts = np.concatenate([stack.values.sum(axis=2).ravel() for stack in stacks])
    assert token_counts.tolist() == [2] * 20 + [1700] + [1] * 9 + [0] * 2


def test_rows_of_similar_length_form_one_stack():
    assert [stack.ids.shape for stack in stack_cells(["a|b|c", "", "b"] * 10)] == [(4, 8, 3)]
