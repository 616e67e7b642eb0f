"""Running a sweep: training its trials, reusing finished ones, and selecting the best point."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa

from dlfm_jax.config import Config, flatten_config, is_hardware_key, load_config
from dlfm_jax.data import Data, Memo, open_logs, partition_inputs
from dlfm_jax.errors import DlfmError
from dlfm_jax.experiments.sweep_config import Point, SweepConfig, SweepSource, load_sweep
from dlfm_jax.experiments.sweep_directory import (
    ERROR_COLUMN,
    OBJECTIVE_COLUMN,
    OBJECTIVES_KEY,
    RUN_COLUMN,
    TRIAL_COLUMN,
    ResultRow,
    SweepDirectory,
    TrialRecord,
    build_results_table,
    create_trial_record,
)
from dlfm_jax.storage import Run
from dlfm_jax.storage.model_file import resolve_model_path
from dlfm_jax.storage.run_request import RunRequest, get_portable_settings
from dlfm_jax.training import Trial, train_trials

_WRITE_INTERVAL_SECONDS = 5.0
"""The minimum time between two updates of `results.csv` while the sweep runs."""


class SweepResult(NamedTuple):
    """The result of `sweep`.

    Attributes:
        results: The content of `results.csv`, with one row for each trial.
        best: The config of the best point.
        point: The values of the swept keys at the best point.
    """

    results: pa.Table
    best: Config
    point: Point


def sweep(
    source: SweepSource,
    data: Data = None,
    *,
    valid: Data = None,
    test: Data = None,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    callback: Callable[[ResultRow], None] | None = None,
) -> SweepResult:
    """Train every trial of a grid search, a random search or an Optuna study, and select the best point.

    A trial that fails has its error recorded in the results, and the other trials continue. The best point has the
    best mean metric over its seeds, on the validation rows if there are any and otherwise on the progressive
    predictions.

    Args:
        source: The path of a sweep file, or its content as a dictionary.
        data: A data frame or paths, which replace `data.train`.
        valid: The same for `data.valid`.
        test: The same for `data.test`.
        out: The output directory. Trials that have already finished there are not trained again.
        overrides: Settings that replace those of the sweep's `base`.
        overwrite: Whether to discard the finished trials in `out` and train them again.
        callback: Called with each trial's row of the results when the trial finishes.

    Returns:
        The results of all trials, the best config and the best point.

    Raises:
        DlfmError: If the sweep is invalid, `out` contains result files that no sweep wrote, or no point succeeds.
    """
    path_settings, frames = partition_inputs(data, valid, test)
    directory = None if out is None else SweepDirectory(Path(out))
    output_paths = directory.file_paths if directory else ()
    sweep_config = load_sweep(source, {**(overrides or {}), **path_settings}, output_paths)
    if sweep_config.keep_runs and out is None:
        raise DlfmError("keep_runs needs out=, the directory to write the runs to.")
    finished_records = directory.open_journal(overwrite) if directory else {}
    runner = _SweepRunner(sweep_config, frames, directory, callback, finished_records)
    try:
        sweep_config.evaluate_points(runner.train_points)
    finally:
        runner.write_results()
    best_point = runner.select_best_point()
    if best_point is None:
        errors = [row[ERROR_COLUMN] for row in runner.rows if row.get(ERROR_COLUMN)]
        cause = errors[0] if errors else f"its {sweep_config.metric} is undefined."
        raise DlfmError(f"No point of the sweep succeeded. The first one failed because: {cause}")
    results = build_results_table(runner.rows, sweep_config.swept_keys)
    return SweepResult(results, load_config(sweep_config.base | best_point), best_point)


class _PendingTrial(NamedTuple):
    """A config that has yet to train, and the result rows of all trials that have this config."""

    config: Config
    rows: list[ResultRow]


@dataclass
class _SweepRunner:
    """The mutable state of one call of `sweep`.

    Attributes:
        sweep_config: The sweep.
        frames: In-memory data by split name.
        directory: The output directory, if any.
        callback: Called with each completed row.
        finished_records: The record of each successful trial by trial hash, including those read from the journal.
        memo: Shares opened logs and encoded rows between trials.
        rows: The result row of each trial so far. A row lacks `OBJECTIVE_COLUMN` until its trial finishes.
        point_rows: Each point so far, with the result row of each of its seeds.
        last_write_time: The `time.monotonic` value at the latest `write_results`.
    """

    sweep_config: SweepConfig
    frames: Mapping[str, Data]
    directory: SweepDirectory | None
    callback: Callable[[ResultRow], None] | None
    finished_records: dict[str, TrialRecord]
    memo: Memo = field(default_factory=Memo)
    rows: list[ResultRow] = field(default_factory=list)
    point_rows: list[tuple[Point, list[ResultRow]]] = field(default_factory=list)
    last_write_time: float = field(default_factory=time.monotonic)

    def train_points(self, points: Sequence[Point]) -> list[float | None]:
        """Train each of `points` with every seed, and return the loss of each. This is the sweep's `Objective`."""
        pending_trials: dict[str, _PendingTrial] = {}
        for point in points:
            seeded_points = [point | {"train.seed": seed} for seed in self.sweep_config.seeds] or [point]
            rows = [self._add_trial(seeded_point, pending_trials) for seeded_point in seeded_points]
            self.point_rows.append((point, rows))
        trial_hashes = list(pending_trials)
        trials = [Trial(pending_trial.config, self.frames) for pending_trial in pending_trials.values()]
        with closing(train_trials(trials, self.sweep_config.group_size, self.memo)) as outcomes:
            for trial_index, outcome in outcomes:
                trial_hash = trial_hashes[trial_index]
                config, rows = pending_trials[trial_hash]
                if isinstance(outcome, Exception):
                    self._complete_rows(rows, _create_error_record(outcome))
                else:
                    self._complete_rows(rows, self._record_run(trial_hash, config, outcome))
        return [self._compute_point_loss(rows) for _, rows in self.point_rows[-len(points) :]]

    def select_best_point(self) -> Point | None:
        """Return the earliest point with the lowest loss, with its validated values, or None if none has a loss."""
        losses = [self._compute_point_loss(rows) for _, rows in self.point_rows]
        candidates = [(loss, index) for index, loss in enumerate(losses) if loss is not None]
        if not candidates:
            return None
        _, best_index = min(candidates)
        point, rows = self.point_rows[best_index]
        return {key: rows[0][key] for key in point}

    def write_results(self) -> None:
        """Write the completed rows and the best config so far to `directory`, if there is one."""
        completed_rows = [row for row in self.rows if OBJECTIVE_COLUMN in row]
        if self.directory and completed_rows:
            best_point = self.select_best_point()
            best_settings = None
            if best_point is not None:
                best_settings = flatten_config(load_config(self.sweep_config.base | best_point), exclude_unset=True)
            results = build_results_table(completed_rows, self.sweep_config.swept_keys)
            self.directory.write_results(results, best_settings)
        self.last_write_time = time.monotonic()

    def _add_trial(self, swept_values: Point, pending_trials: dict[str, _PendingTrial]) -> ResultRow:
        """Append and return the row for `swept_values`, and add it to `pending_trials` unless its outcome is known."""
        row = {TRIAL_COLUMN: len(self.rows), **swept_values}
        self.rows.append(row)
        try:
            config = load_config(self.sweep_config.base | swept_values)
            # Report validated values, because YAML scalars are loaded as strings.
            row |= {key: value for key, value in flatten_config(config).items() if swept_values.get(key) is not None}
            trial_hash = self._compute_trial_hash(config)
        except (DlfmError, OSError) as error:
            self._complete_rows([row], _create_error_record(error))
            return row
        record = self.finished_records.get(trial_hash)
        if record is not None and (RUN_COLUMN in record or not self.sweep_config.keep_runs):
            self._complete_rows([row], record)
        else:
            pending_trials.setdefault(trial_hash, _PendingTrial(config, [])).rows.append(row)
        return row

    def _compute_trial_hash(self, config: Config) -> str:
        """Hash everything that determines the result of training `config`: version, settings, initial model, data."""
        logs = open_logs(config, config.data, self.frames, None, self.memo)
        settings = {key: value for key, value in get_portable_settings(config).items() if not is_hardware_key(key)}
        model_path = config.train.init_from
        model_digest = model_path
        explicit_keys = []
        if model_path:
            model_digest = self.memo.get_or_compute(partial(_compute_model_digest, model_path), ("digest", model_path))
            # An omitted key is inherited from the initial model, so it differs from a key set to its default.
            explicit_keys = sorted(flatten_config(config, exclude_unset=True))
        data_digests = {split_name: log.digest for split_name, log in logs.items()}
        hashed_values = [version("dlfm-jax"), settings, explicit_keys, model_digest, data_digests]
        return hashlib.sha256(json.dumps(hashed_values, sort_keys=True).encode()).hexdigest()[:12]

    def _record_run(self, trial_hash: str, config: Config, run: Run) -> TrialRecord:
        """Store and return the record of `run` under `trial_hash`. With `keep_runs`, also save `run` and `config`."""
        record = create_trial_record(run)
        self.finished_records[trial_hash] = record
        if self.directory:
            if self.sweep_config.keep_runs:
                record[RUN_COLUMN] = self.directory.save_run(trial_hash, run, RunRequest(config))
            self.directory.append_record(trial_hash, record)
        return record

    def _complete_rows(self, rows: list[ResultRow], record: TrialRecord) -> None:
        """Copy `record` into each of `rows`, call the callback, and write the results if an update is due."""
        for row in rows:
            row |= record
            objectives = row.pop(OBJECTIVES_KEY, {})
            row[OBJECTIVE_COLUMN] = objectives.get(self.sweep_config.metric)
            if self.callback:
                self.callback(row)
        if time.monotonic() > self.last_write_time + _WRITE_INTERVAL_SECONDS:
            self.write_results()

    def _compute_point_loss(self, rows: list[ResultRow]) -> float | None:
        """Return the mean objective of a point's `rows`, negated if higher is better, or None if any row has none."""
        if any(row.get(OBJECTIVE_COLUMN) is None for row in rows):
            return None
        mean_objective = fmean(row[OBJECTIVE_COLUMN] for row in rows)
        return mean_objective if self.sweep_config.metric == "logloss" else -mean_objective


def _create_error_record(error: Exception) -> TrialRecord:
    """Return the record of a trial that raised `error`."""
    message = str(error) if isinstance(error, DlfmError) else f"{type(error).__name__}: {error}"
    return {ERROR_COLUMN: message}


def _compute_model_digest(model_path: str) -> str:
    """Return the SHA-256 digest of the model file at `model_path`, which may be a run directory."""
    with resolve_model_path(model_path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
