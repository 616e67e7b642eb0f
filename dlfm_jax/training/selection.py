"""Selecting the step sizes, the regularization and the number of epochs on a prefix of the training rows."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dlfm_jax.config import Config, defaults, flatten_config, load_config, require_resolved
from dlfm_jax.data import EncodedChunk, EncodedDataset, PreparedData, Spool
from dlfm_jax.layout import Layout
from dlfm_jax.storage import TrainedModel, builders
from dlfm_jax.training.candidates import (
    Candidate,
    ScoredCandidate,
    Settings,
    create_cautious_candidate,
    list_initial_candidates,
    search_candidates,
)
from dlfm_jax.training.devices import MeshAssignment
from dlfm_jax.training.events import Callback, Selecting
from dlfm_jax.training.holdout import Score, count_holdout_rows, open_holdout
from dlfm_jax.training.initialization import create_untrained_model
from dlfm_jax.training.memory import ExecutionPlan, count_row_weights, plan_candidates

_MIN_EPOCH_CHECK_ROWS = 500
_MAX_SHORT_ROWS = 150_000
_MAX_SHORT_WEIGHTS = 700_000_000
"""A log is *short* if an epoch has at most `_MAX_SHORT_ROWS` rows, and reads at most this many weights."""
_PREFIX_WEIGHTS = 400_000_000
_PREFIX_ROW_RANGE = (4_000, 80_000)
"""The prefix of a longer log has the rows that read `_PREFIX_WEIGHTS` weights, within this range."""
_MAX_EPOCH_CHECK_ROWS = 2_000_000
_MAX_EPOCHS = 6
_SHORT_ROUND_COUNT = 3
_LONG_ROUND_COUNT = 1
_LONG_MARGIN = 0.005
"""A prefix favors smaller steps and weaker factors than the whole log does, so a small gain on it does not count."""
_CANDIDATE_OVERRIDES = ["search.strategy=none", "search.max_parameters=null", "model.lengths=null"]

type SelectionRecord = dict[str, Any]
"""The value of `selection` in `summary.json`. docs/algorithm.md describes its keys."""


class Selection(NamedTuple):
    """The result of `select_settings`.

    Attributes:
        config: The run's config, with the selected values.
        record: The candidates and the choice, or None if nothing was selected.
    """

    config: Config
    record: SelectionRecord | None = None


def select_settings(
    prepared: PreparedData, assignment: MeshAssignment, explicit_keys: Collection[str], callback: Callback
) -> Selection:
    """Select the settings of a new model, unless the user set `optimizer.learning_rate`.

    Each candidate is a uniform model without search, whose tables have only the values of the prefix. It trains on the
    first 80% of the prefix and is scored frozen on the rest. Validation and test rows are not read.

    Args:
        prepared: The encoded rows, and the config with the default settings.
        assignment: The run's backend. Candidates train on one device of each process.
        explicit_keys: The keys that the user set, which keep their values.
        callback: Receives `Selecting` before each round of candidates.

    Returns:
        The config and the record. On a short log without validation rows, an unset `train.epochs` is selected too.
    """
    config = prepared.config
    dataset = prepared.datasets["train"]
    if "optimizer.learning_rate" in explicit_keys or len(dataset) < defaults.MIN_SELECTION_ROWS:
        return Selection(config)
    uniform_config = load_config(config, _CANDIDATE_OVERRIDES)
    full_layout = _build_layout(uniform_config, tuple(field.size for field in dataset.fields))
    row_weights = count_row_weights(full_layout, _compute_mean_token_counts(dataset))
    is_short = len(dataset) <= min(_MAX_SHORT_ROWS, _MAX_SHORT_WEIGHTS / row_weights)
    row_count = len(dataset) if is_short else int(np.clip(_PREFIX_WEIGHTS / row_weights, *_PREFIX_ROW_RANGE))
    prefix, field_sizes = _renumber_prefix(dataset, row_count)
    selects_epochs = is_short and "train.epochs" not in explicit_keys and "valid" not in prepared.datasets
    max_epochs = _MAX_EPOCHS if selects_epochs else min(require_resolved(config.train.epochs), _MAX_EPOCHS)
    layout = _build_layout(uniform_config, field_sizes)
    plan = plan_candidates(uniform_config, layout, prefix, assignment.backend)

    # With few clicks, the rate of the first rows is far off, and small steps would not correct the bias.
    selects_bias = config.model.bias and config.model.init_bias is None
    shared_settings = {"model.init_bias": _compute_click_logit(prefix)} if selects_bias else {}

    def create_model(settings: Settings) -> TrainedModel:
        return create_untrained_model(
            _apply_settings(uniform_config, settings | shared_settings), dataset, layout, plan.assignment
        )

    with open_holdout(config, prefix, layout.structure, plan) as holdout:

        def score_settings(round_settings: list[Settings]) -> list[Score]:
            callback(Selecting(len(round_settings), len(prefix)))
            return holdout.score_models([partial(create_model, settings) for settings in round_settings], max_epochs)

        initial_candidates = list_initial_candidates(config, is_short=is_short, has_several_epochs=max_epochs > 1)
        round_count = _SHORT_ROUND_COUNT if is_short else _LONG_ROUND_COUNT
        if not holdout.can_compare_models:
            initial_candidates = [create_cautious_candidate(config) if is_short else Candidate()]
            round_count = 0
        candidates, selected_index = search_candidates(
            initial_candidates,
            partial(Candidate.build_settings, config=config, explicit_keys=explicit_keys),
            score_settings,
            round_count,
            margin=0 if is_short else _LONG_MARGIN,
        )
    settings, score = candidates[selected_index]
    settings = settings | shared_settings
    if selects_epochs:
        settings = settings | {"train.epochs": score.epoch_count}
    record = {
        "rows": len(prefix),
        "holdout_rows": count_holdout_rows(len(prefix)),
        "candidates": list(map(_describe_candidate, candidates)),
        "selected": selected_index,
        "settings": settings,
    }
    return Selection(_apply_settings(config, settings), record)


def limit_epochs(
    prepared: PreparedData, assignment: MeshAssignment, warm_start_model: TrainedModel | None, callback: Callback
) -> SelectionRecord | None:
    """Find how many of the requested epochs help, for a run without validation rows to stop it early.

    Args:
        prepared: The encoded rows, and the config with any selected settings.
        assignment: The run's backend and devices.
        warm_start_model: The run's initial model if it is a warm start. It is not modified.
        callback: Receives `Selecting`.

    Returns:
        The value of `selection.epoch_limit` in `summary.json`, or None if the run needs no limit.
    """
    config = prepared.config
    dataset = prepared.datasets["train"]
    max_epochs = require_resolved(config.train.epochs)
    if max_epochs <= 1 or "valid" in prepared.datasets or len(dataset) < _MIN_EPOCH_CHECK_ROWS:
        return None
    create_model: Callable[[], TrainedModel]
    if warm_start_model is None:
        uniform_config = load_config(config, _CANDIDATE_OVERRIDES)
        prefix, field_sizes = _renumber_prefix(dataset, _MAX_EPOCH_CHECK_ROWS)
        layout = _build_layout(uniform_config, field_sizes)
        create_model = partial(create_untrained_model, uniform_config, dataset, layout, assignment)
    else:
        prefix = replace(dataset, row_count=min(len(dataset), _MAX_EPOCH_CHECK_ROWS))
        layout = warm_start_model.state.layout
        create_model = warm_start_model.copy
    callback(Selecting(1, len(prefix)))
    with open_holdout(config, prefix, layout.structure, ExecutionPlan(assignment=assignment)) as holdout:
        [score] = holdout.score_models([create_model], max_epochs)
    return {
        "rows": len(prefix),
        "holdout_rows": count_holdout_rows(len(prefix)),
        "epochs": score.epoch_count,
        "logloss": score.logloss,
    }


def _apply_settings(config: Config, settings: Settings) -> Config:
    """Return `config` with `settings`."""
    return load_config(flatten_config(config) | settings)


def _build_layout(config: Config, field_sizes: tuple[int, ...]) -> Layout:
    """Return the layout of `config` for `field_sizes`."""
    structure = builders.build_structure(config, field_sizes)
    return builders.build_layout(config, structure, structure.lengths)


def _compute_mean_token_counts(dataset: EncodedDataset) -> np.ndarray:
    """Return each field's mean number of tokens in the initial rows of `dataset`, and at least 1."""
    rows = dataset.read_initial_rows()
    return 1 + np.bincount(rows.extra_tokens.field_indices, minlength=len(dataset.fields)) / len(rows)


def _renumber_prefix(dataset: EncodedDataset, row_count: int) -> tuple[EncodedDataset, tuple[int, ...]]:
    """Return the first `row_count` rows of `dataset` with consecutive ids, and each field's number of those ids."""
    prefix = replace(dataset, row_count=min(row_count, len(dataset)))
    starts = np.cumulative_sum([field.size for field in dataset.fields], include_initial=True)[:-1]

    def locate_tokens(chunk: EncodedChunk) -> tuple[np.ndarray, np.ndarray]:
        return chunk.ids + starts, chunk.extra_tokens.ids + starts[chunk.extra_tokens.field_indices]

    is_present = np.zeros(sum(field.size for field in dataset.fields), bool)
    is_present[starts] = True  # The fallbacks.
    for chunk in prefix:
        for indices in locate_tokens(chunk):
            is_present[indices] = True
    masks = np.split(is_present, starts[1:])
    new_ids = np.concatenate([np.cumsum(mask, dtype=np.int32) - 1 for mask in masks])
    spool = Spool.from_tables(chunk.replace_ids(*map(new_ids.take, locate_tokens(chunk))).table for chunk in prefix)
    return replace(prefix, read_tables=spool.read_tables), tuple(int(mask.sum()) for mask in masks)


def _compute_click_logit(prefix: EncodedDataset) -> float:
    """Return the logit of the smoothed click rate of `prefix`, to three decimals."""
    totals = np.full(2, 0.5)
    for chunk in prefix:
        weights = chunk.weights.astype(np.float64)
        totals += (weights * chunk.labels).sum(), (weights * (1 - chunk.labels)).sum()
    return round(float(np.log(totals[0] / totals[1])), 3)


def _describe_candidate(candidate: ScoredCandidate) -> dict[str, Any]:
    """Return the item of `selection.candidates` for `candidate`."""
    return {"settings": candidate.settings, "epochs": candidate.score.epoch_count, "logloss": candidate.score.logloss}
