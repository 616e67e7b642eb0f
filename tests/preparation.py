"""Test helpers that prepare a log for training without training on it."""

import numpy as np
import polars as pl

import dlfm_jax as dlfm
from dlfm_jax.data import open_logs, prepare_data, resolve_data_config


def prepare_log(log, memo=None, **settings):
    """Encode `log`, a data frame or None, with keyword `settings`, in which `data__ad` stands for `data.ad`."""
    config = dlfm.load_config({"train.shuffle": "auto"} | {key.replace("__", "."): settings[key] for key in settings})
    logs = open_logs(config, config.data, {} if log is None else {"train": log}, memo=memo)
    return prepare_data(resolve_data_config(config, logs), logs, None, memo, config.data)


def fit_fields(log, **settings):
    """Return the fields that `prepare_log` fits, by name."""
    return {field.name: field for field in prepare_log(log, **settings).datasets["train"].fields}


def draw_labels(logits, seed=0):
    """Draw a label for each of `logits`."""
    return (np.random.default_rng([seed, 1]).logistic(size=len(logits)) < logits).astype(int)


def make_log(row_count=20_000, base_logit=-2.5, ad_count=100, seed=0):
    """Return a log in random order, with the columns `user`, `ad` and `label`."""
    rng = np.random.default_rng(seed)
    ads = rng.integers(ad_count, size=row_count)
    labels = draw_labels(base_logit + rng.normal(0, 0.5, ad_count)[ads], seed)
    return pl.DataFrame({"user": rng.integers(50, size=row_count), "ad": ads, "label": labels})
