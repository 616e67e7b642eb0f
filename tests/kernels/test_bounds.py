"""No index reaches a kernel out of bounds."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import jax
import numpy as np
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.core import host_state
from dlfm_jax.core.kernel_step import KernelTrainer, create_predictor
from dlfm_jax.data import EncodedChunk
from dlfm_jax.kernels.schedule import build_schedule
from dlfm_jax.kernels.tiles import arrange_tiles
from dlfm_jax.layout import searchable_layout
from dlfm_jax.training import Checkpointed

import toy
from backends import to_token_rows
from small import LOG
from stored_files import read_file, write_file


def create_state(sizes=toy.SIZES):
    return host_state.init_state(
        toy.create_algorithm("offset"),
        toy.create_hyperparameters(),
        searchable_layout(toy.create_structure("offset", sizes)),
    )


def set_last_element(array, value):
    array.flat[-1] = value
    return array


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("ids", lambda ids: set_last_element(ids, 4), "field 4 has the id 4; expected 0 to 3"),
        ("ids", lambda ids: set_last_element(ids, -1), "field 4 has the id -1"),
        ("ids", lambda ids: ids[:, 1:], "expected 5 columns"),
        ("values", lambda values: values[1:], "shapes"),
        ("extra_ids", lambda ids: set_last_element(ids, 1 << 30), "field 3 has the id 1073741824"),
        ("extra_fields", lambda fields: set_last_element(fields, 5), "has the field 5; expected 0 to 4"),
        ("extra_fields", lambda fields: set_last_element(fields, -1), "has the field -1; expected 0 to 4"),
        ("extra_values", lambda values: values[1:], "offsets"),
        ("extra_offsets", lambda offsets: set_last_element(offsets, 1), "offsets"),
        ("extra_offsets", lambda offsets: offsets - 1, "offsets"),
        ("extra_offsets", lambda offsets: offsets[:-1], "offsets"),
    ],
)
def test_damaged_rows_are_rejected(name, damage, message):
    rows = to_token_rows(toy.create_batch(11, toy.MULTI_VALUED))
    with pytest.raises(DlfmError, match=message):
        create_predictor(create_state()).compute_logits(rows._replace(**{name: damage(getattr(rows, name))}))


def test_schedule_for_larger_fields_is_rejected():
    batch = toy.create_batch(11)
    tiles = arrange_tiles(to_token_rows(batch), toy.create_structure("offset"), 8)
    trainer = KernelTrainer(toy.create_algorithm("offset"), toy.create_hyperparameters(), create_state((2,) * 5), 8)
    with pytest.raises(DlfmError, match="expected at most"):
        trainer.train(build_schedule(tiles, batch.labels, batch.weights))


@pytest.mark.parametrize(
    "damage",
    [
        lambda array: array[:-1],
        np.asfortranarray,
        lambda array: array.astype(np.float16),
        lambda array: array[:, :1].copy(),
    ],
)
def test_table_of_other_shape_or_dtype_is_rejected(damage):
    state = create_state()
    table = state.tables["private"]
    for damaged in (
        table.replace(weights=damage(table.weights)),
        table.replace(optimizer_state=jax.tree.map(damage, table.optimizer_state)),
    ):
        with pytest.raises(ValueError, match="shape"):
            KernelTrainer(
                toy.create_algorithm("offset"),
                toy.create_hyperparameters(),
                state.replace(tables=state.tables | {"private": damaged}),
                8,
            )


def test_training_rejects_cached_rows_with_invalid_id():
    get_token_rows = EncodedChunk.get_token_rows

    def get_damaged_rows(chunk):
        rows = get_token_rows(chunk)
        return rows._replace(ids=rows.ids + 1000)

    with patch.object(EncodedChunk, "get_token_rows", get_damaged_rows), pytest.raises(DlfmError, match="row cache"):
        dlfm.train({}, LOG)


def rewrite_tensors(path, key, damage):
    header, arrays = read_file(path)
    container = arrays if key in arrays else header["structure"]
    container[key] = damage(container[key])
    write_file(path, header, arrays)


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("layout/block", lambda blocks: blocks + 1000),
        ("layout/block", lambda blocks: blocks - 1),
        ("layout/columns", lambda columns: columns + 1000),
        ("layout/columns", lambda columns: -columns),
        ("layout/columns", np.ones_like),
        ("layout/columns", lambda columns: columns[:-1]),
        ("layout/role", lambda roles: roles + 7),
        ("layout/serial", lambda serials: serials + 1000),
        ("layout/spare", lambda spare_rows: spare_rows + 5),
        ("tables/private/stamps", lambda versions: versions.astype(np.int8)),
        ("tables/private/weights", lambda weights: weights[:-1]),
        ("blocks", lambda blocks: [[0, 9], *blocks[1:]]),
        ("sizes", lambda sizes: sizes[::-1]),
    ],
)
def test_checkpoint_with_invalid_index_is_rejected(key, damage, tmp_path):
    def interrupt_at_checkpoint(event):
        if isinstance(event, Checkpointed):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dlfm.train({"train.checkpoint_rows": 100}, LOG, out=tmp_path, callback=interrupt_at_checkpoint)
    rewrite_tensors(tmp_path / "dlfm-unfinished/checkpoint-1/0.safetensors", key, damage)
    with pytest.raises(DlfmError, match="damaged or not a dlfm checkpoint"):
        dlfm.train(None, LOG, out=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("entries/block", lambda blocks: blocks + 1000),
        ("entries/block", np.zeros_like),
        ("entries/role", lambda roles: -roles),
        ("fields/0/weights", lambda weights: weights[:-1]),
        ("fields/0/weights", lambda weights: weights[:, :-1].copy()),
    ],
)
def test_model_file_with_invalid_index_is_rejected(key, damage, tmp_path):
    dlfm.save_model(dlfm.train({}, LOG[:500]).model, tmp_path / "model")
    rewrite_tensors(tmp_path / "model", key, damage)
    with pytest.raises(DlfmError, match="damaged or not a dlfm model"):
        dlfm.predict(tmp_path / "model", LOG)


@pytest.mark.slow
def test_kernels_stay_within_their_arrays_under_bounds_checking():
    """Numba checks indexed accesses. Vector accesses use the same, checked, indices."""
    code = """
import numpy as np, toy
from backends import to_token_rows
from dlfm_jax.kernels.schedule import build_schedule
from dlfm_jax.kernels.tiles import arrange_tiles
rng = np.random.default_rng(0)
for seed in range(300):
    batch = toy.create_batch(int(rng.integers(0, 70)), [toy.SINGLE_VALUED, toy.MULTI_VALUED][seed % 2], seed)
    size = [6, 1000][seed % 3 == 0]
    batch = batch.replace(ids=rng.integers(0, size, batch.ids.shape))
    tiles = arrange_tiles(to_token_rows(batch), toy.create_structure("ffm", (size,) * 5), int(rng.integers(1, 80)))
    schedule = build_schedule(tiles, batch.labels, batch.weights)
    updates = schedule.updates[: schedule.update_starts[-1]]
    assert schedule.token_sums.max(initial=0) < schedule.sums_count > updates["sums"].max(initial=0)
"""
    python_path = os.pathsep.join([str(Path(toy.__file__).parent), str(Path(dlfm.__file__).parents[1])])
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "PYTHONPATH": python_path}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
