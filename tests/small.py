"""A small log for the tests of whole runs. Tests with the same array shapes share their compiled steps."""

import polars as pl

import dlfm_jax as dlfm
from dlfm_jax.data import Attribute, Effect, Marketplace

MARKET = Marketplace(
    user=(Attribute("user", 40, 0.3), Attribute("site", 6, 0.3)),
    ad=(Attribute("ad", 30, 0.3),),
    effects=(Effect(("ad",), 1, 1.0), Effect(("site",), 1, 0.5), Effect(("user", "ad"), 2, 1.0)),
    click_rate=0.3,
)
TIMED_LOG = pl.from_arrow(dlfm.simulate(6000, 0, MARKET)).drop("bid")
LOG = TIMED_LOG.drop("timestamp")


def train_model(data=LOG, init_from=None, executor=None, **settings):
    """Call `dlfm.train` with keyword `settings`, in which `data__ad` stands for the config key `data.ad`."""
    config = {key.replace("__", "."): value for key, value in settings.items()}
    return dlfm.train(config, data, init_from=init_from, executor=executor)


def get_block_lengths(model):
    """Return the length of each block of `model`, keyed by the set of its field names."""
    return {frozenset(block["fields"]): block["length"] for block in dlfm.inspect(model)["blocks"]}


def flip_labels(start_row):
    """Return `LOG` with the labels inverted from `start_row` on."""
    is_flipped = pl.int_range(pl.len()) >= start_row
    return LOG.with_columns(label=pl.when(is_flipped).then(1 - pl.col("label")).otherwise("label"))


def transform_member(workload, transform):
    """Return `workload` with `transform` applied to the model of its first member, the incumbent."""
    incumbent, *other_members = workload.members
    transformed = incumbent._replace(create_model=lambda: transform(incumbent.create_model()))
    return workload._replace(members=[transformed, *other_members])
