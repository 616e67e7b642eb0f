"""Untrained models of each kind, with every kind of field, for the tests of `dlfm_jax.serving`."""

from functools import cache

import jax
import numpy as np
import polars as pl

import dlfm_jax as dlfm
from dlfm_jax import core, search
from dlfm_jax.data import open_logs
from dlfm_jax.layout import Role
from dlfm_jax.storage import builders
from dlfm_jax.training.jobs import prepare_training_data

SEARCHABLE_KINDS = ["offset", "ffm", "fm"]
KINDS = [*SEARCHABLE_KINDS, "lr", "fwfm", "fmfm"]
USER_FIELDS = ["city", "age", "likes"]
AD_FIELDS = ["ad", "size"]
PAIR_FIELDS = ["frequency", "recency"]
DATA_SETTINGS = {
    "train": "/private/clicks.csv",
    "user": USER_FIELDS,
    "ad": AD_FIELDS,
    "linear_only": PAIR_FIELDS,
    "numeric": "age",
    "weighted": "likes",
    "multiplier": "size",
    "hash_bits": {"ad": 12},
    "negative_rate": 0.25,
}


def create_log(row_count, seed):
    """Return random rows. Each `seed` has some values that the others do not."""
    rng = np.random.default_rng(seed)
    columns = {
        "label": rng.integers(0, 2, row_count),
        "city": rng.choice(["Köln", "rome", "7", "", f"new{seed}"], row_count),
        "age": rng.uniform(10, 80, row_count),
        "likes": rng.choice(["a:0.5|b:2", "c:1", "", f"a:1|new{seed}:1|c:3"], row_count),
        "ad": rng.integers(0, 60 + seed, row_count),
        "size": rng.normal(0, 50, row_count),
        "frequency": rng.poisson(2, row_count),
        "recency": np.where(rng.random(row_count) < 0.3, np.nan, rng.exponential(9, row_count)),
        "bid": rng.uniform(0.1, 2, row_count).round(2),
    }
    return pl.DataFrame(columns)


@cache
def create_model(kind, *overrides):
    """Return a model with random weights, some stale. A searchable `kind` has a Greenhouse and unequal blocks."""
    strategy = "greedy" if kind in SEARCHABLE_KINDS else "none"
    config = dlfm.load_config({"data": DATA_SETTINGS, "model.kind": kind, "search.strategy": strategy}, overrides)
    prepared = prepare_training_data(config, open_logs(config, config.data, {"train": create_log(300, 0)}))
    config = prepared.config
    fields = prepared.datasets["train"].fields
    structure = builders.build_structure(config, tuple(field.size for field in fields))
    layout = builders.build_layout(config, structure, structure.lengths)
    if layout.searchable:
        layout = search.replace_entries(layout, [0, 1], np.flatnonzero(layout.role == Role.GREENHOUSE)[-1:])

    hyper = builders.build_hyperparameters(config, structure.sizes)
    shapes = core.allocate_state.eval_shape(builders.build_algorithm(config), hyper, layout)
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype), shapes)
    tables = {}
    for name, table in state.tables.items():
        row_versions = np.full(len(table.row_versions), max(layout.next_serial, 1), np.int32)
        row_versions[6::7] = 1
        tables[name] = table.replace(row_versions=row_versions)
    return dlfm.TrainedModel(config, fields, state.replace(layout=layout, tables=tables))
