"""Training. `jobs.create_run` prepares a run, and `loop.train_runs` trains one run or many."""

__lazy_modules__ = [
    "dlfm_jax.training.demonstration",
    "dlfm_jax.training.events",
    "dlfm_jax.training.jobs",
    "dlfm_jax.training.trials",
]

from dlfm_jax.training.demonstration import demo
from dlfm_jax.training.events import (
    Callback,
    Checkpointed,
    CycleEnded,
    Diverged,
    Event,
    Progress,
    Reading,
    Selected,
    Selecting,
    Started,
    Validated,
    Warned,
    log_warnings,
)
from dlfm_jax.training.jobs import train
from dlfm_jax.training.trials import Trial, train_trials

__all__ = [
    "Callback",
    "Checkpointed",
    "CycleEnded",
    "Diverged",
    "Event",
    "Progress",
    "Reading",
    "Selected",
    "Selecting",
    "Started",
    "Trial",
    "Validated",
    "Warned",
    "demo",
    "log_warnings",
    "train",
    "train_trials",
]
