"""The events that training passes to a callback."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from dlfm_jax.config import Config
from dlfm_jax.data import Field


class Reading(NamedTuple):
    """The logs are open, and are about to be read and encoded.

    Attributes:
        logs: The names of the logs, separated by commas.
    """

    logs: str


class Selecting(NamedTuple):
    """A round of candidate settings is about to train.

    Attributes:
        candidates: The number of candidates in the round.
        rows: The number of leading training rows that train and score them.
    """

    candidates: int
    rows: int

    def __str__(self) -> str:
        return f"Trying {_format_count(self.candidates)} on the first {self.rows:,} rows."


class Selected(NamedTuple):
    """Settings have been selected from the data.

    Attributes:
        record: The value of `selection` in `summary.json`.
    """

    record: dict[str, Any]

    def __str__(self) -> str:
        sentences = []
        if candidates := self.record.get("candidates"):
            settings = " ".join(f"{key}={value:g}" for key, value in self.record["settings"].items())
            holdout = f"{self.record['holdout_rows']:,} held-out training rows"
            sentences.append(f"Selected from {_format_count(len(candidates))}, by LogLoss on {holdout}: {settings}.")
        if limit := self.record.get("epoch_limit"):
            sentences.append(
                f"Training ends after epoch {limit['epochs']}, the last within train.epochs to lower the LogLoss of "
                f"{limit['holdout_rows']:,} held-out training rows."
            )
        return " ".join(sentences)


class Started(NamedTuple):
    """The data is encoded and the model is allocated. The first batch is next.

    Attributes:
        config: The config, with every default resolved.
        fields: The encoder of each field.
        rows: The number of training rows in one epoch.
        estimated_bytes: The estimated peak memory of the models and the training step.
        inherited: What the model kept of `train.init_from`, as in `summary.json`. None without a warm start.
        done: The number of rows trained before a resume, summed over epochs.
        backend: `numba` or `xla`.
    """

    config: Config
    fields: tuple[Field, ...]
    rows: int
    estimated_bytes: int
    inherited: dict[str, Any] | None
    done: int = 0
    backend: str = "xla"


class Warned(NamedTuple):
    """The data or the config probably contains a mistake. Training continues unchanged.

    Attributes:
        message: The text of the warning.
    """

    message: str

    def __str__(self) -> str:
        return self.message


class Progress(NamedTuple):
    """More rows have been trained.

    Attributes:
        epoch: The current epoch, counted from 1.
        rows: The number of rows trained in this epoch.
        logloss: Their mean LogLoss, with each row scored before it was trained on. None if their total weight is 0.
        entries: The model's number of live entries.
        parameters: The model's number of parameters.
    """

    epoch: int
    rows: int
    logloss: float | None
    entries: int
    parameters: int


class Diverged(NamedTuple):
    """The model diverged, and training recovers.

    Attributes:
        epoch: The current epoch, counted from 1.
        rows: The range of rows in which the model diverged.
        remedy: A sentence that describes the recovery.
    """

    epoch: int
    rows: slice
    remedy: str

    def __str__(self) -> str:
        epoch = f" of epoch {self.epoch}" if self.epoch > 1 else ""
        return f"The model diverged between rows {self.rows.start + 1:,} and {self.rows.stop:,}{epoch}. {self.remedy}"


class CycleEnded(NamedTuple):
    """A cycle has ended. A cycle that is trained again after a rollback emits this event again.

    Attributes:
        record: The cycle's line of `history.jsonl`.
    """

    record: dict[str, Any]


class Validated(NamedTuple):
    """The model has been evaluated on the validation rows.

    Attributes:
        epoch: The epoch that has just ended, counted from 1.
        logloss: The mean LogLoss of the validation rows.
    """

    epoch: int
    logloss: float


class Checkpointed(NamedTuple):
    """A checkpoint has been written to disk.

    Attributes:
        done: The number of rows trained, summed over epochs.
        stopping: Whether SIGINT or SIGTERM caused the checkpoint, so that the run stops next.
    """

    done: int
    stopping: bool


Event = Reading | Selecting | Selected | Started | Warned | Progress | Diverged | CycleEnded | Validated | Checkpointed
type Callback = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Do nothing. This is the callback of a silent run.

    Args:
        event: Any event.
    """


def log_warnings(event: Event) -> None:
    """Send warnings to the logger `dlfm_jax`, which by default prints them on standard error.

    Args:
        event: Any event. Only `Warned` and `Diverged` are logged.
    """
    if isinstance(event, Warned | Diverged):
        logging.getLogger("dlfm_jax").warning("%s", event)


def _format_count(candidate_count: int) -> str:
    """Return `candidate_count` with its noun."""
    return f"{candidate_count} candidate{'' if candidate_count == 1 else 's'}"
