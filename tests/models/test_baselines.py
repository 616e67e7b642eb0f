from dataclasses import replace
from itertools import combinations

import jax
import numpy as np
import pytest

from dlfm_jax import core, models, search
from dlfm_jax.core.coupling import create_initial_matrix
from dlfm_jax.layout import create_uniform_layout
from dlfm_jax.storage.packing import pack, unpack

import toy

LENGTHS = (2, 1, 3, 2, 1)
STRUCTURES = {
    "lr": models.lr.structure(toy.SIZES),
    "fwfm": models.fwfm.structure(toy.SIZES, 2),
    "fmfm": models.fmfm.structure(toy.SIZES, LENGTHS),
}
BATCH = toy.create_batch(16, toy.MULTI_VALUED)
parametrize_baselines = pytest.mark.parametrize("kind", STRUCTURES)


def create_random_state(kind):
    layout = create_uniform_layout(STRUCTURES[kind])
    state = core.init(toy.create_algorithm(kind, "sgd"), toy.create_hyperparameters("sgd"), layout)
    state = toy.randomize_weights(state)
    if state.coupling is None:
        return state
    noise = np.random.default_rng(1).normal(0, 0.5, state.coupling.weights.shape).astype(np.float32)
    return state.replace(coupling=state.coupling._replace(weights=noise + noise.T))


def compute_reference_logits(kind, arrays):
    """Return the logit of each row of `BATCH` from the packed `arrays`, by the papers' equations in float64."""
    offsets = np.cumsum((0, *LENGTHS))
    logits = []
    for row in toy.to_reference_rows(BATCH):
        vectors = []
        for field in range(len(toy.SIZES)):
            table = arrays[f"fields/{field}/weights"].astype(float)
            tokens = [x * table[value] for token_field, value, x in row if token_field == field]
            vectors.append(sum(tokens, table[0] * 0) / (1 if kind == "lr" else max(len(tokens), 1) ** 0.5))
        logits.append(arrays["bias/weights"] + sum(vector[0] for vector in vectors))
        for f, g in combinations(range(len(vectors)) if kind != "lr" else (), 2):
            matrix = arrays["coupling/weights"]
            left = vectors[f][1:]
            right = vectors[g][1:]
            if kind == "fwfm":
                logits[-1] += matrix[f, g] * left @ right
            else:
                logits[-1] += left @ matrix[offsets[f] : offsets[f + 1], offsets[g] : offsets[g + 1]] @ right
    return np.array(logits)


@parametrize_baselines
def test_logits_match_reference(kind):
    state = create_random_state(kind)
    np.testing.assert_allclose(
        core.compute_logits(toy.create_algorithm(kind).forward, state, BATCH),
        compute_reference_logits(kind, pack(state)),
        atol=1e-5,
    )


@pytest.mark.parametrize("kind", ["fwfm", "fmfm"])
def test_coupling_update_matches_finite_difference_and_is_symmetric(kind):
    before = create_random_state(kind)
    after, _ = core.step(toy.create_algorithm(kind, "sgd"), toy.create_hyperparameters("sgd"), before, BATCH)
    change = np.asarray(after.coupling.weights - before.coupling.weights)

    def compute_loss(perturbation):
        matrix = pack(before)["coupling/weights"].astype(float)
        matrix[0, 3] += perturbation
        logits = compute_reference_logits(kind, pack(before) | {"coupling/weights": matrix})
        return BATCH.weights @ (np.logaddexp(0, logits) - BATCH.labels * logits)

    derivative = (compute_loss(1e-4) - compute_loss(-1e-4)) / 2e-4
    assert change[0, 3] == pytest.approx(-toy.OPTIMIZER_SETTINGS["sgd"]["learning_rate"] * derivative / 2, rel=1e-2)
    np.testing.assert_array_equal(change, change.T)
    assert not change.diagonal().any()


@pytest.mark.parametrize(
    "structure", [STRUCTURES["fwfm"], models.fmfm.structure(toy.SIZES, (2,) * 5)], ids=["fwfm", "fmfm"]
)
def test_initial_coupling_is_equivalent_to_fm(structure):
    off_diagonal = 1 - np.eye(5)
    expected = off_diagonal if structure.coupling == "fields" else np.kron(off_diagonal, np.eye(2))
    np.testing.assert_array_equal(create_initial_matrix(create_uniform_layout(structure)), expected)


def test_fmfm_term_equals_logit_change_on_removing_entry():
    state = create_random_state("fmfm")
    forward = models.fmfm.forward
    pruned = state.replace(layout=search.remove_entries(jax.device_get(state.layout), [3]))
    logit_change = core.compute_logits(forward, state, BATCH) - core.compute_logits(forward, pruned, BATCH)
    np.testing.assert_allclose(core.terms(forward, state, BATCH)[1][:, 3], logit_change, atol=1e-5)


@pytest.mark.parametrize(("kind", "parameter_count"), [("lr", 23), ("fwfm", 23 + 44 + 10), ("fmfm", 23 + 41 + 31)])
def test_parameters_are_counted_and_stored(kind, parameter_count):
    state = create_random_state(kind)
    assert state.layout.count_parameters() == toy.count_live_weights(state) == parameter_count
    restored = unpack(pack(state), STRUCTURES[kind], toy.create_algorithm(kind, "sgd").optimizer(0.1))
    jax.tree.map(np.testing.assert_array_equal, pack(restored), pack(state))


def test_lr_trained_value_differs_from_fallback_and_unseen_value_does_not():
    algorithm = toy.create_algorithm("lr", "sgd")
    batch = BATCH.replace(ids=np.ones_like(BATCH.ids))
    state = core.init(algorithm, toy.create_hyperparameters("sgd"), create_uniform_layout(STRUCTURES["lr"]))
    for _ in range(2):
        state, _ = core.step(algorithm, toy.create_hyperparameters("sgd"), state, batch)
    fallback, trained, unseen = pack(state)["fields/1/weights"][:, 0]
    assert unseen == fallback != trained


def test_linear_only_field_contributes_when_linear_terms_are_disabled():
    structure = replace(models.ffm.structure(toy.SIZES[:4], 2), linear=False).with_linear_only(toy.SIZES[4:])
    assert structure.count_parameters((0,) * 6) == 1 + toy.SIZES[4]
    state = toy.randomize_weights(
        core.init(toy.create_algorithm("ffm"), toy.create_hyperparameters(), create_uniform_layout(structure))
    )
    without_field = BATCH.replace(values=BATCH.values * (np.array(BATCH.fields) != 4)[None])
    added = core.compute_logits(models.ffm.forward, state, BATCH) - core.compute_logits(
        models.ffm.forward, state, without_field
    )
    np.testing.assert_allclose(
        added, pack(state)["fields/4/weights"][BATCH.ids[:, -1], 0] * BATCH.values[:, -1], atol=1e-6
    )


def test_pca_length_equals_rank_of_occurring_values():
    rng = np.random.default_rng(0)
    vectors = np.r_[rng.normal(size=(50, 3)) @ np.linalg.qr(rng.normal(size=(8, 3)))[0].T + 5, rng.normal(size=(50, 8))]
    assert models.fmfm.compute_pca_length(vectors, np.r_[np.ones(50), np.zeros(50)], 0.95) == 3
    assert models.fmfm.compute_pca_length(vectors[50:], np.ones(50), 0.99) == 8
    assert models.fmfm.compute_pca_length(vectors, np.eye(100)[0], 0.95) == 1
    assert models.fmfm.compute_pca_length(vectors[:, :1], np.ones(100), 1) == 1
