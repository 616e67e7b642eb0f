"""The demonstration: a uniform model compared with a DLFM model of half its size."""

import os
from functools import partial
from pathlib import Path

from dlfm_jax.data import Marketplace, simulate
from dlfm_jax.storage import Run
from dlfm_jax.storage.run_directory import RunDirectory
from dlfm_jax.training.events import Callback, ignore_event
from dlfm_jax.training.jobs import train

_LEARNING_RATE = 0.2
"""Both models get the same step size, so that they differ only in the search."""


def demo(
    out: str | os.PathLike[str] | None = None,
    *,
    rows: int = 400_000,
    seed: int = 0,
    overwrite: bool = False,
    callback: Callback = ignore_event,
) -> dict[str, Run]:
    """Train OFFSET twice on the first 90% of a simulated log, and test it on the rest.

    Args:
        out: The run directory of the DLFM model. The uniform model is written to `out/uniform`. None writes nothing.
        rows: The number of rows to simulate.
        seed: The seed of the simulation and of both models.
        overwrite: Whether to replace runs that are already in `out`.
        callback: Called with each event of both runs.

    Returns:
        The runs `uniform`, without search, and `dlfm`, with `search.budget=0.5`.

    Raises:
        DlfmError: If `out` already holds a run and `overwrite` is false.
    """
    if out is not None and not overwrite:
        RunDirectory(Path(out)).check_no_existing_run()
    log = simulate(rows, seed)
    settings = {
        "data.ad": [attribute.name for attribute in Marketplace().ad],
        "data.user": [attribute.name for attribute in Marketplace().user],
        "data.section": "section",
        "data.split": [0.9, 0, 0.1],
        "optimizer.learning_rate": _LEARNING_RATE,
        "train.seed": seed,
    }
    train_on_log = partial(train, data=log, overwrite=overwrite, callback=callback)
    uniform_directory = None if out is None else Path(out, "uniform")
    return {
        "uniform": train_on_log(settings | {"search.strategy": "none"}, out=uniform_directory),
        "dlfm": train_on_log(settings | {"search.budget": 0.5}, out=out),
    }
