"""Training models on the start of a prefix of the training rows, and scoring them frozen on its end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from math import ceil
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from dlfm_jax.config import Config, load_config, require_resolved
from dlfm_jax.data import EncodedChunk, EncodedDataset, Spool
from dlfm_jax.data.dataset import split_row_range
from dlfm_jax.inference.predictor import Predictor
from dlfm_jax.layout import Structure
from dlfm_jax.storage import TrainedModel
from dlfm_jax.training.context import EpochContext, Stack
from dlfm_jax.training.devices import all_reduce_max
from dlfm_jax.training.events import ignore_event
from dlfm_jax.training.executor import Member, Workload, train_members
from dlfm_jax.training.memory import ExecutionPlan
from dlfm_jax.training.progressive import ProgressiveMetrics
from dlfm_jax.training.rollback import has_diverged

_HOLDOUT_DIVISOR = 5
_BLOCK_COUNT = 50
"""Neighboring rows are correlated, so a standard error is computed from the sums over this many runs of rows."""
_EPOCH_SIGNIFICANCE = 1.0
"""The number of standard errors by which several epochs must beat one."""
_MIN_LABEL_COUNT = 10
"""With fewer clicks or non-clicks in the holdout rows, the standard errors are too low and chance decides."""
_ROWS_PER_READ = 1 << 14
_MAX_CACHED_TOKENS = 1 << 22
_MIN_PROBABILITY = 1e-15

type BlockLosses = Float[np.ndarray, " blocks"]
"""The contribution of each block of holdout rows to their mean LogLoss."""


class Score(NamedTuple):
    """The result of one model on the holdout rows.

    Attributes:
        epoch_count: The best number of epochs.
        block_losses: The losses after that many epochs, or None if the model diverged in the first.
    """

    epoch_count: int
    block_losses: BlockLosses | None

    @property
    def logloss(self) -> float | None:
        """The mean LogLoss, or None if the model diverged."""
        return None if self.block_losses is None else float(self.block_losses.sum())

    def compute_gain(self, reference: Self, significance: float) -> float:
        """Compute a lower confidence bound of the paired difference from another score.

        Args:
            reference: The other score, on the same rows.
            significance: The number of standard errors to subtract.

        Returns:
            The decrease in LogLoss from `reference`, less that many standard errors, or ±∞ if a model diverged.
        """
        if self.block_losses is None or reference.block_losses is None:
            return -np.inf if self.block_losses is None else np.inf
        gains = reference.block_losses - self.block_losses
        return float(gains.sum() - significance * gains.std(ddof=1) * np.sqrt(len(gains)))


def count_holdout_rows(row_count: int) -> int:
    """Return how many of the last rows of a prefix of `row_count` rows are scored and not trained on."""
    return row_count // _HOLDOUT_DIVISOR


@dataclass(frozen=True)
class Holdout:
    """A prefix of the training rows, split into rows to train on and the later *holdout rows*. See `open_holdout`.

    Attributes:
        prefix: The rows of both parts.
        train_rows: The first part.
        load_stacks: Returns the first part as stacks.
        plan: How many models train at once, and where.
    """

    prefix: EncodedDataset
    train_rows: slice
    load_stacks: Callable[[], Iterable[Stack]]
    plan: ExecutionPlan

    @cached_property
    def can_compare_models(self) -> bool:
        """Whether enough holdout rows have clicks, and enough have non-clicks, for their losses to rank models."""
        counts = np.zeros(2, np.int64)
        for _, chunk in self._read_holdout_rows():
            labels = chunk.labels[chunk.weights > 0]
            counts += (labels > 0).sum(), (labels < 1).sum()
        return bool(counts.min() >= _MIN_LABEL_COUNT)

    def score_models(self, model_factories: Sequence[Callable[[], TrainedModel]], max_epochs: int) -> list[Score]:
        """Train each model until an epoch does not lower its holdout LogLoss.

        Args:
            model_factories: Each creates a model, which training consumes. Only one group of models exists at a time.
            max_epochs: The maximum number of epochs. It is 1 unless `can_compare_models`.

        Returns:
            Each model's score after its last epoch that improved on the previous one and clearly beat the first.
        """
        max_epochs = max_epochs if self.can_compare_models else 1
        groups = batched(model_factories, self.plan.group_size, strict=False)
        return [score for group in groups for score in self._score_group(group, max_epochs)]

    def _score_group(self, model_factories: Sequence[Callable[[], TrainedModel]], max_epochs: int) -> list[Score]:
        """Compute the result of `score_models` for models that train at the same time."""
        active_factories = dict(enumerate(model_factories))
        histories: list[list[Score]] = [[] for _ in model_factories]
        for epoch in range(1, max_epochs + 1):
            members = [Member(str(index), create, lambda table: None) for index, create in active_factories.items()]
            models = train_members(Workload(members, self.train_rows, self.load_stacks, self.plan))
            trained_models = dict(zip(active_factories, models, strict=True))
            active_factories = {}
            for index, model in trained_models.items():
                score = Score(epoch, None if model is None or has_diverged(model) else self._compute_losses(model))
                previous_score = histories[index][-1] if histories[index] else Score(0, None)
                [has_improved] = all_reduce_max(score.compute_gain(previous_score, 0) > 0)
                if has_improved and model is not None:
                    histories[index].append(score)
                    active_factories[index] = partial(model.with_state, model.state)
        return list(map(_select_epoch, histories))

    def _compute_losses(self, model: TrainedModel) -> BlockLosses:
        """Score the frozen `model` on the holdout rows."""
        row_count = count_holdout_rows(len(self.prefix))
        block_losses = np.zeros(_BLOCK_COUNT)
        total_weight = 0.0
        for (start, chunk), probabilities in Predictor(model).predict_all(self._read_holdout_rows(), itemgetter(1)):
            labels, _, weights = chunk.attach_predictions(probabilities)
            probabilities = probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
            losses = -weights * (labels * np.log(probabilities) + (1 - labels) * np.log1p(-probabilities))
            blocks = np.arange(start, start + len(chunk)) * _BLOCK_COUNT // row_count
            block_losses += np.bincount(blocks, losses, _BLOCK_COUNT)
            total_weight += float(weights.sum(dtype=np.float64))
        return block_losses / (total_weight or 1)

    def _read_holdout_rows(self) -> Iterator[tuple[int, EncodedChunk]]:
        """Yield the holdout rows in chunks, each after the index of its first row among them."""
        for row_range in split_row_range(slice(self.train_rows.stop, len(self.prefix)), _ROWS_PER_READ):
            yield row_range.start - self.train_rows.stop, self.prefix.read_rows(row_range)


@contextmanager
def open_holdout(
    config: Config, prefix: EncodedDataset, structure: Structure, plan: ExecutionPlan
) -> Iterator[Holdout]:
    """Split a prefix of the training rows. Its stacks are built only once if they are small.

    Args:
        config: The resolved config, which gives the batches.
        prefix: The first training rows.
        structure: The fields and blocks of the models to score.
        plan: How many of them train at once, and where.

    Yields:
        The split, once.
    """
    train_rows = slice(0, len(prefix) - count_holdout_rows(len(prefix)))
    batch_size = require_resolved(config.train.batch_size)
    cycle_length = ceil(train_rows.stop / batch_size) * batch_size
    config = load_config(config, [f"search.cycle={cycle_length}", "optimizer.half_life=null"])
    dataset = replace(prefix, row_count=train_rows.stop)
    metrics = ProgressiveMetrics(Spool())
    with closing(EpochContext.for_first_epoch(config, dataset, structure, plan, metrics, ignore_event, 0)) as context:
        load_stacks: Callable[[], Iterable[Stack]] = partial(context.iterate_stacks, train_rows)
        if train_rows.stop * prefix.max_token_counts.sum() <= _MAX_CACHED_TOKENS:
            load_stacks = list(load_stacks()).copy
        yield Holdout(prefix, train_rows, load_stacks, plan)


def _select_epoch(history: Sequence[Score]) -> Score:
    """Return the last score of `history` that clearly beats the first, or else the first. It is empty on divergence."""
    if not history:
        return Score(1, None)
    indices = [index for index, score in enumerate(history) if score.compute_gain(history[0], _EPOCH_SIGNIFICANCE) > 0]
    [index] = all_reduce_max(max(indices, default=0))
    return history[index]
