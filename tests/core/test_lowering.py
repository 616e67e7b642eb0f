"""The step of every model and optimizer lowers for TPU and CUDA. These tests need neither device."""

import re

import jax
import numpy as np
import pytest
from jax import export

from dlfm_jax import core, load_config
from dlfm_jax.config import resolve_defaults, resolve_model_kind
from dlfm_jax.storage import builders

SIZES = (5000, 3000, 4000)
ONES = np.ones((2, 4096), np.float32)
BATCHES = core.Batch(np.zeros((2, 4096, 4), np.int32), np.ones((2, 4096, 4), np.float32), ONES, ONES, (0, 1, 1, 2))
KINDS = ["offset", "ffm", "fm", "lr", "fwfm", "fmfm"]
OPTIMIZERS = ["adagrad", "offset_adagrad", "ftrl", "sgd"]


def build_model(kind, strategy, optimizer):
    settings = {"model.kind": kind, "search.strategy": strategy, "optimizer.name": optimizer}
    config = resolve_model_kind(load_config(settings | {"data.user": ["a", "b"], "data.ad": "c"}))
    entry_count = builders.count_initial_entries(config)
    config = resolve_defaults(config, entry_count=entry_count, row_count=10**6, click_rate=0.1, has_validation=False)
    structure = builders.build_structure(config, SIZES)
    algorithm = builders.build_algorithm(config)
    hyper = builders.build_hyperparameters(config, SIZES)
    layout = builders.build_layout(config, structure, structure.lengths)
    return algorithm, hyper, core.allocate_state.eval_shape(algorithm, hyper, layout)


def assert_lowers_to_one_loop(function, arguments, logits_shape):
    exported = export.export(function, platforms=["tpu", "cuda"])(*arguments)
    module = exported.mlir_module()
    assert exported.out_avals[-1].shape == logits_shape
    assert module.count("stablehlo.while") == 1
    assert "callback" not in "".join(re.findall(r"custom_call @\w+", module))
    assert all("HIGHEST" in line for line in module.splitlines() if "dot_general" in line and "stablehlo" in line)


@pytest.mark.parametrize(
    ("kind", "strategy", "optimizer"),
    [
        *((kind, "none", optimizer) for kind in KINDS for optimizer in OPTIMIZERS),
        ("offset", "greedy", "offset_adagrad"),
        ("ffm", "greedy", "adagrad"),
        ("fm", "greedy", "ftrl"),
    ],
)
def test_steps_lower_for_tpu_and_cuda_as_one_loop_at_full_precision(kind, strategy, optimizer):
    assert_lowers_to_one_loop(core.steps, (*build_model(kind, strategy, optimizer), BATCHES), (2, 4096))


def test_population_steps_lower_for_tpu_and_cuda_as_one_loop():
    algorithm, *member = build_model("offset", "greedy", "adagrad")
    members = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((3, *leaf.shape), leaf.dtype), member)
    assert_lowers_to_one_loop(core.population_steps, (algorithm, *members, BATCHES), (3, 2, 4096))


def test_loop_body_does_not_rebuild_index_tables():
    """The 7 scatters write the scratch, occurrences, gradients, fallbacks, weights, row versions and accumulators."""
    algorithm, hyper, state = build_model("ffm", "greedy", "adagrad")
    batches = core.Batch(np.zeros((2, 4096, 3), np.int32), None, ONES, ONES, (0, 1, 2))
    equations = core.steps.trace(algorithm, hyper, state, batches).jaxpr.eqns
    [scan] = (equation for equation in equations if equation.primitive.name == "scan")
    assert len(re.findall(r"= scatter", str(scan.params["jaxpr"]))) == 7
