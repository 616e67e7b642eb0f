"""A mutated model, export or checkpoint either works or raises DlfmError, within limits on memory and time.

The inputs are files of format version 1, which have no checksum to stop a mutation. Set `DLFM_FUZZ_SEEDS` to a range
such as `1000:5000` for a longer search.
"""

import json
import os
import random
import resource
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.storage.checkpoint import load_checkpoint
from dlfm_jax.training.checkpoints import decode_checkpoint
from dlfm_jax.training.devices import MeshAssignment

from stored_files import flip_bit, read_file, rewrite_file, write_file

FIXTURES = Path(__file__).with_name("stored") / "1"
SEEDS = range(*map(int, os.environ.get("DLFM_FUZZ_SEEDS", "0:60").split(":")))
MODELS = [
    (FIXTURES / "offset.safetensors", FIXTURES / "log.csv"),
    (FIXTURES / "offset-int8.safetensors", FIXTURES / "log.csv"),
    (FIXTURES / "fm.safetensors", FIXTURES / "log.libsvm"),
    (FIXTURES / "fm-float16.safetensors", FIXTURES / "log.libsvm"),
    (FIXTURES / "training/models/ffm-ftrl.safetensors", FIXTURES / "training/second.csv"),
    (FIXTURES / "training/models/fmfm-adagrad.safetensors", None),  # Predicting would compile for each shape.
    (FIXTURES / "training/models/fwfm-sgd.safetensors", None),
]
WORKSPACES = sorted(FIXTURES.glob("training/checkpoints/*/dlfm-unfinished"))
JSON_VALUES = [
    None,
    True,
    0,
    1,
    -1,
    2,
    2**31,
    10**9,
    10**30,
    0.5,
    1e308,
    float("nan"),
    "",
    "x",
    "\ud800",
    [],
    {},
    [0],
    [[]],
]
DTYPES = [np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32, np.uint32, np.int64, bool, np.complex64]
NUMBERS = [0, 1, -1, 2, 127, 10**6, 2**31 - 1, -(2**31), 1e38, np.nan, np.inf]
MAX_EXTRA_BYTES = 2 << 30
MAX_CPU_SECONDS = 60


@contextmanager
def limit_resources():
    def raise_timeout(signal_number, frame):
        pytest.fail(f"The case took over {MAX_CPU_SECONDS} s of processor time.")

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MAX_EXTRA_BYTES, limits[1]))
    handler = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def mutate_json(container, rng):
    """Replace or delete one value at any depth of `container`, and describe the change."""
    key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
    value = container[key]
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        return f"{key}/{mutate_json(value, rng)}"
    if rng.random() < 0.1:
        del container[key]
        return f"{key} deleted"
    container[key] = rng.choice(JSON_VALUES)
    return f"{key}={container[key]!r}"


def mutate_array(array, rng):
    match rng.randrange(6):
        case 0:
            return array.astype(rng.choice(DTYPES))
        case 1:
            return array.reshape(rng.choice([(-1,), (-1, 1), (1, -1), (1, 1, -1)]))
        case 2:
            return np.atleast_1d(array)[: rng.choice([0, 1, -1])]
        case 3:
            return np.zeros(rng.choice([(), (0, 10**9), (10**9, 0), (2,)]), array.dtype)
    array = array.copy()
    array.reshape(-1)[rng.choice([slice(None), rng.randrange(max(array.size, 1))]) if array.size else slice(0)] = (
        np.array(rng.choice(NUMBERS)).astype(array.dtype)
    )
    return array


def mutate_file(path, rng):
    """Make one random change to the safetensors file at `path`, and describe it."""
    if rng.random() < 0.2:
        bit_index = rng.randrange(8 * path.stat().st_size)
        flip_bit(path, bit_index)
        return f"bit {bit_index}"
    header, arrays = read_file(path)
    key = "progress" if "progress" in arrays and rng.random() < 0.7 else rng.choice(sorted(arrays))
    if rng.random() < 0.4:
        description = mutate_json(header, rng)
    elif key.endswith(("progress", "/values")) and (content := json.loads(arrays[key].tobytes())):
        description = f"{key}/{mutate_json(content, rng)}"
        arrays[key] = np.frombuffer(json.dumps(content).encode(), np.uint8)
    else:
        with np.errstate(all="ignore"):
            arrays[key] = np.array(mutate_array(arrays[key], rng), order="C")
        description = f"{key} {arrays[key].dtype} {arrays[key].shape} {arrays[key].ravel()[:4]}"
    write_file(path, header, arrays)
    return description


@contextmanager
def allow_rejection(path):
    try:
        yield
    except DlfmError as error:
        if str(path) not in str(error):
            raise


def use_model(path, log_path):
    with allow_rejection(path):
        dlfm.inspect(path)
        with suppress(DlfmError):  # The mutated model may expect other columns.
            assert log_path is None or np.isfinite(dlfm.predict(path, log_path)).all()
    with allow_rejection(path):
        repr(dlfm.load_model(path))


def use_checkpoint(workspace):
    with allow_rejection(workspace):
        if checkpoint := load_checkpoint(workspace):
            decode_checkpoint(checkpoint, MeshAssignment())


def run_case(failures, description, function, *arguments):
    try:
        with limit_resources():
            function(*arguments)
    except Exception as error:
        failures.append(f"{description}: {error!r:.200}")


def test_mutated_model_or_export_works_or_is_rejected(tmp_path):
    failures = []
    for seed in SEEDS:
        rng = random.Random(seed)
        source, log_path = rng.choice(MODELS)
        path = shutil.copyfile(source, tmp_path / "model")
        run_case(failures, f"{seed} {source.name} {mutate_file(path, rng)}", use_model, path, log_path)
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("fm", {"fields/0/optimizer/0/shape": np.zeros((10**9, 0), np.int64)}),
        ("fm-float16", {"unused": np.zeros((0, 10**10), np.int8), "blocks/lengths": np.full(1, 2**31 - 1, np.int32)}),
    ],
    ids=["sparse shape", "block lengths"],
)
def test_empty_tensor_with_huge_shape_causes_no_allocation(name, arrays, tmp_path):
    path = shutil.copyfile(FIXTURES / f"{name}.safetensors", tmp_path / "model")
    rewrite_file(path, arrays)
    with pytest.raises(DlfmError, match="damaged"), limit_resources():
        dlfm.load_model(path)


@pytest.mark.parametrize(
    "values",
    [
        {"row": 7},
        {"cycles": 10**9},
        {"epoch": None},
        {"past": ["x"]},
        {"pilot_of": {"data": {"x": 1}}},
        {"totals": [[0]]},
    ],
    ids=str,
)
def test_invalid_loop_state_is_rejected_by_name(values, tmp_path):
    workspace = shutil.copytree(WORKSPACES[0], tmp_path / "workspace")
    [path] = workspace.glob("*/progress.safetensors")
    progress = json.loads(read_file(path)[1]["progress"].tobytes()) | values
    rewrite_file(path, {"progress": np.frombuffer(json.dumps(progress).encode(), np.uint8)})
    with pytest.raises(DlfmError, match=r"progress\.safetensors is truncated, damaged"):
        load_checkpoint(workspace)


def test_spare_rows_of_wrong_shape_are_rejected(tmp_path):
    workspace = shutil.copytree(FIXTURES / "training/checkpoints/second-epoch/dlfm-unfinished", tmp_path / "workspace")
    rewrite_file(workspace / "checkpoint-7/0.safetensors", {"layout/spare": np.zeros((3, 1), np.int32)})
    with pytest.raises(DlfmError, match="layout/spare has shape"):
        load_checkpoint(workspace)


def test_mutated_checkpoint_loads_or_is_rejected(tmp_path):
    failures = []
    for seed in SEEDS:
        rng = random.Random(seed)
        workspace = shutil.copytree(rng.choice(WORKSPACES), tmp_path / "workspace")
        [path] = workspace.glob(rng.choice(["*/0.safetensors", "*/progress.safetensors"]))
        run_case(failures, f"{seed} {path.name} {mutate_file(path, rng)}", use_checkpoint, workspace)
        shutil.rmtree(workspace)
    assert not failures, "\n".join(failures)
