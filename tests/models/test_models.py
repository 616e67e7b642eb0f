from dataclasses import replace
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dlfm_jax import core, models, search
from dlfm_jax.layout import create_fixed_layout, create_uniform_layout, searchable_layout

import toy


@pytest.mark.parametrize("fields", [toy.SINGLE_VALUED, toy.MULTI_VALUED], ids=["single", "multi"])
@pytest.mark.parametrize("kind", toy.KINDS)
def test_logits_match_reference(kind, fields):
    state = toy.randomize_weights(
        core.init(
            toy.create_algorithm(kind), toy.create_hyperparameters(), searchable_layout(toy.create_structure(kind))
        )
    )
    batch = toy.create_batch(30, fields)
    compute_logit, weights = toy.to_reference_model(kind, state)
    expected = [compute_logit(weights, row).real for row in toy.to_reference_rows(batch)]
    np.testing.assert_allclose(
        core.compute_logits(toy.create_algorithm(kind).forward, state, batch), expected, atol=1e-5
    )


def create_tokens(vectors):
    vectors = jnp.array([vectors], float)
    return models.Tokens(vectors, jnp.ones(vectors.shape[:2]), tuple(range(vectors.shape[1])))


def test_offset_terms_match_worked_example():
    layout = create_uniform_layout(models.offset.structure((1, 1, 1, 1), (2, 3), k_single=1, k_pair=1))
    user = create_tokens([[0.5, 2, 3], [0.25, 5, 7]])
    ad = create_tokens([[1, 1, 2, 3], [2, 10, 20, 30]])
    base, terms = models.offset.forward(layout, user, ad)
    assert base.tolist() == [3.75]
    assert terms.tolist() == [[2 * 11, 5 * 22, 3 * 7 * 33]]


def test_offset_blocks_have_separate_single_and_pair_lengths():
    structure = models.offset.structure((9, 9, 9, 9), (1,), k_single=1, k_pair=7)
    assert dict(zip(structure.blocks, structure.lengths, strict=True)) == {
        **dict.fromkeys([(0,), (2,), (3,)], 1),
        **dict.fromkeys([(0, 2), (0, 3), (2, 3)], 7),
    }


def test_fm_without_linear_terms_matches_worked_example():
    layout = create_uniform_layout(replace(models.fm.structure((1, 1, 1), 1), linear=False))
    base, terms = models.fm.forward(layout, create_tokens([[9, 1], [9, 2], [9, 3]]))
    assert base.tolist() == [0]
    assert terms.tolist() == [[1 * 2 + 1 * 3 + 2 * 3]]


LAYOUTS = {
    "searchable": lambda: searchable_layout(toy.create_structure("offset")),
    "fixed": lambda: create_fixed_layout(models.ffm.structure((2, 2, 2), 4), (4, 8, 4)),
    "pruned": lambda: search.remove_entries(create_fixed_layout(models.ffm.structure((2, 2, 2), 4), (4, 8, 4)), [0, 5]),
    "uneven": lambda: create_fixed_layout(models.ffm.structure((2, 2, 2), 4), (3, 0, 2)),
}


def compute_reference_products(layout, vectors):
    return (
        vectors.reshape(len(vectors), -1)
        .at[:, layout.compute_factor_indices()]
        .get(mode="fill", fill_value=1)
        .prod(axis=2)
    )


def assert_same_value_and_gradient(function, reference_function, layout):
    vectors = np.random.default_rng(0).normal(size=(4, 3, layout.width)).astype(np.float32)
    actual, actual_vjp = jax.vjp(jax.jit(function), vectors)
    expected, expected_vjp = jax.vjp(jax.jit(reference_function), vectors)
    cotangent = np.random.default_rng(1).normal(size=actual.shape).astype(np.float32)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(actual_vjp(cotangent), expected_vjp(cotangent), atol=1e-5)


@pytest.mark.parametrize("name", LAYOUTS)
def test_custom_gradients_equal_autodiff(name):
    layout = LAYOUTS[name]()
    assert_same_value_and_gradient(
        lambda vectors: models.block_products(layout, vectors) + models.linear_term(layout, vectors)[:, None],
        lambda vectors: compute_reference_products(layout, vectors) + vectors[:, :, 0].sum(axis=1, keepdims=True),
        layout,
    )


@pytest.mark.parametrize("branch", ["tpu", "default"])
def test_accelerator_column_gathers_equal_plain_indexing(branch):
    layout = LAYOUTS["searchable"]()
    with patch.object(jax.lax, "platform_dependent", lambda **branches: branches[branch]()):
        assert_same_value_and_gradient(
            lambda vectors: models.block_products(layout, vectors),
            lambda vectors: compute_reference_products(layout, vectors),
            layout,
        )
