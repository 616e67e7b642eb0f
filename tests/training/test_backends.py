import json
import shutil
import subprocess
import sys
from unittest.mock import patch

import jax
import numpy as np
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError, core, search
from dlfm_jax.training import Checkpointed, Started, context

import toy
from small import LOG

requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="`auto` selects XLA on an accelerator")


def get_backends(events):
    return [event.backend for event in events if isinstance(event, Started)]


@requires_cpu
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data.ad": "ad"},
        {"model.kind": "fm"},
        {"model.kind": "lr"},
        {"search.strategy": "population", "search.cycle": 2000},
    ],
)
def test_default_run_uses_kernel_and_compiles_nothing_with_xla(settings):
    events = []
    with toy.record_compilations() as xla_compilations:
        run = dlfm.train(settings | {"data.split": [0.8, 0.1, 0.1], "train.epochs": 2}, LOG, callback=events.append)
    assert (get_backends(events), run.model.is_on_host, xla_compilations) == (["numba"], True, [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.kind": "fwfm"}, "supports model.kind offset, ffm, fm, lr, and this model is fwfm"),
        ({"devices.count": 2}, "has 2 devices"),
    ],
)
def test_numba_backend_rejects_unsupported_model_or_devices(settings, message):
    with pytest.raises(DlfmError, match=message):
        dlfm.train(settings | {"train.backend": "numba"}, LOG)


@pytest.mark.parametrize(("initial_backend", "resumed_backend"), [("numba", "xla"), ("xla", "numba")])
def test_checkpoint_of_one_backend_resumes_on_other(initial_backend, resumed_backend, tmp_path):
    events = []

    def copy_checkpoint(event):
        events.append(event)
        if isinstance(event, Checkpointed) and not (tmp_path / "copy").exists():
            shutil.copytree(tmp_path / "run", tmp_path / "copy")

    settings = {"search.budget": 0.5, "train.checkpoint_rows": 2500, "train.backend": initial_backend}
    uninterrupted = dlfm.train(settings, LOG, out=tmp_path / "run", callback=copy_checkpoint)
    resumed = dlfm.train(
        {"train.backend": resumed_backend}, LOG, out=tmp_path / "copy", resume=True, callback=events.append
    )
    assert (get_backends(events), resumed.summary["resumed_from_row"]) == ([initial_backend, resumed_backend], 2560)
    assert [cycle["lengths"] for cycle in resumed.history] == [cycle["lengths"] for cycle in uninterrupted.history]
    np.testing.assert_allclose(resumed.progressive, uninterrupted.progressive, atol=1e-4)
    for name in ("config.yaml", "request.json", "model.safetensors"):
        assert b"backend" not in (tmp_path / "run" / name).read_bytes()


def test_seed_determines_run_bit_for_bit_for_any_stack_size():
    def train_with_seed(seed):
        run = dlfm.train({"train.seed": seed, "search.cycle": 2000, "train.backend": "numba"}, LOG)
        return run.progressive.tobytes(), json.dumps([cycle["moves"] for cycle in run.history])

    expected = train_with_seed(1)
    with patch.object(context, "_ROWS_PER_STACK", 300):
        assert train_with_seed(1) == expected
    assert train_with_seed(2) != expected


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
@pytest.mark.parametrize(
    ("arguments", "unused_modules"),
    [
        (["train", "search.bugdet=1", "--out", "other"], ["jax", "numba", "numpy", "pyarrow"]),
        (["inspect", "run"], ["jax", "numba", "pandas"]),
        (["export", "run", "--out", "export"], ["jax", "numba", "pandas"]),
        (["predict", "run", "log.csv", "--out", "pctr.csv"], ["jax", "pandas"]),
        (["evaluate", "run", "log.csv"], ["jax", "pandas"]),
    ],
)
def test_command_does_not_import_unused_modules(arguments, unused_modules, tmp_path):
    LOG[:500].write_csv(tmp_path / "log.csv")
    dlfm.train({}, tmp_path / "log.csv", out=tmp_path / "run")
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import dlfm_jax.__main__"
    result = subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Did you mean" in result.stderr) == ((1, True) if "train" in arguments else (0, False))
    assert set(unused_modules).isdisjoint(result.stdout.splitlines()[-1].split())


def test_pure_functions_continue_from_model_trained_on_kernel():
    model = dlfm.train({"train.backend": "numba"}, LOG[:1000]).model
    predictions = dlfm.predict(model, LOG[:50])
    batch = core.Batch(np.ones((1, 4, 3), np.int32), None, *np.ones((2, 1, 4), np.float32), fields=(0, 1, 2))
    state, _ = core.steps(model.algorithm, model.hyperparameters, model.state, batch)
    layout, evidence = jax.device_get((state.layout, state.evidence))
    moves = search.prune_entries(layout, evidence, search.Budget.of(layout.used, 0.5))
    state = search.end_cycle(model.algorithm, model.hyperparameters, state, moves, 0.9)
    assert state.layout.count_entries() < model.entry_count
    np.testing.assert_array_equal(dlfm.predict(model, LOG[:50]), predictions)
