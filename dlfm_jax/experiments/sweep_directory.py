"""The output of a sweep: its result columns, its journal of finished trials, `results.csv` and `best.yaml`."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml

from dlfm_jax.atomic_write import sync_file, translate_write_errors, write_text_atomically
from dlfm_jax.data.write import build_table, write_tables
from dlfm_jax.errors import DlfmError
from dlfm_jax.overwrite import OutputKind, check_output
from dlfm_jax.storage import Run
from dlfm_jax.storage.output_kinds import CONFIG_KIND
from dlfm_jax.storage.run_directory import METRIC_SPLIT_LABELS, RunDirectory
from dlfm_jax.storage.run_request import RunRequest

RESULTS_FILE_NAME = "results.csv"
BEST_CONFIG_FILE_NAME = "best.yaml"
JOURNAL_FILE_NAME = "trials.jsonl"
RUNS_DIRECTORY_NAME = "runs"

TRIAL_COLUMN = "trial"
METRIC_COLUMNS = ("logloss", "auc", "sauc")
PARAMETERS_COLUMN = "parameters"
ENTRIES_COLUMN = "entries"
SCORED_ON_COLUMN = "scored_on"
OBJECTIVE_COLUMN = "objective"
SECONDS_COLUMN = "seconds"
WARNINGS_COLUMN = "warnings"
ERROR_COLUMN = "error"
RUN_COLUMN = "run"
RESULT_COLUMNS = (
    *METRIC_COLUMNS,
    PARAMETERS_COLUMN,
    ENTRIES_COLUMN,
    SCORED_ON_COLUMN,
    OBJECTIVE_COLUMN,
    SECONDS_COLUMN,
    WARNINGS_COLUMN,
    ERROR_COLUMN,
)
"""The columns of `results.csv` that follow the swept keys. `RUN_COLUMN` is appended if any trial has it."""

OBJECTIVES_KEY = "objectives"
"""The journal key of a trial's objective under every metric, so that a sweep can resume with another `metric`."""

type ResultRow = dict[str, Any]
"""One trial's row of `results.csv`, by column."""

type TrialRecord = dict[str, Any]
"""One trial's outcome as the journal stores it: result columns, with `OBJECTIVES_KEY` for `OBJECTIVE_COLUMN`."""


def create_trial_record(run: Run) -> TrialRecord:
    """Extract the journal record of a finished trial.

    Args:
        run: The trial's run.

    Returns:
        The record. Its metrics come from the test split, or else the validation split, or else the progressive
        predictions. Its objectives select the best point, so they never come from the test split.
    """
    summary = run.summary
    reported_split = next(split for split in METRIC_SPLIT_LABELS if split in summary)
    selection_metrics = summary.get("valid", summary["progressive"])
    return {
        **{metric: summary[reported_split].get(metric) for metric in METRIC_COLUMNS},
        PARAMETERS_COLUMN: summary["parameters"],
        ENTRIES_COLUMN: summary["entries"],
        SECONDS_COLUMN: summary["seconds"],
        SCORED_ON_COLUMN: METRIC_SPLIT_LABELS[reported_split],
        OBJECTIVES_KEY: {metric: selection_metrics.get(metric) for metric in METRIC_COLUMNS},
        WARNINGS_COLUMN: " ".join(summary["warnings"]) or None,
    }


def build_results_table(rows: Sequence[ResultRow], swept_keys: Sequence[str]) -> pa.Table:
    """Build the content of `results.csv`.

    Args:
        rows: One row for each trial. A missing column becomes null.
        swept_keys: The config keys that the sweep varies.

    Returns:
        A table with the trial index, `swept_keys` and `RESULT_COLUMNS`.
    """
    columns = [TRIAL_COLUMN, *swept_keys, *RESULT_COLUMNS]
    if any(RUN_COLUMN in row for row in rows):
        columns.append(RUN_COLUMN)
    return build_table([{column: row.get(column) for column in columns} for row in rows])


def _is_results_file(path: Path) -> bool:
    """Test whether `path` has the header of `results.csv`, with any swept keys."""
    with path.open(encoding="utf-8") as file:
        header = file.readline()
    return header.startswith(f"{TRIAL_COLUMN},") and ",".join(RESULT_COLUMNS) in header


def _is_journal(path: Path) -> bool:
    """Test whether `path` starts as `append_record` starts it, even if a crash truncated that record."""
    with path.open(encoding="utf-8") as file:
        return re.fullmatch(r'\n(\{("[0-9a-f]*)?)?(\n.*)?', file.read(_JOURNAL_PREFIX_LENGTH), re.DOTALL) is not None


_JOURNAL_PREFIX_LENGTH = 15
"""A newline, a brace, a quote and the digits of a trial hash."""

_KIND_BY_FILE_NAME = {
    RESULTS_FILE_NAME: OutputKind("a sweep's table of results", _is_results_file),
    BEST_CONFIG_FILE_NAME: CONFIG_KIND,
    JOURNAL_FILE_NAME: OutputKind("a sweep's journal", _is_journal),
}


@dataclass(frozen=True)
class SweepDirectory:
    """The output directory of a sweep.

    The journal identifies a trial by a hash of its settings and data, so a modified sweep reuses the finished trials
    that it still contains.

    Attributes:
        path: The directory.
    """

    path: Path

    @property
    def file_paths(self) -> list[Path]:
        """The files that a sweep replaces or appends to."""
        return [self.path / file_name for file_name in _KIND_BY_FILE_NAME]

    def open_journal(self, overwrite: bool) -> dict[str, TrialRecord]:
        """Create the directory and the journal if they are missing, and read the journal.

        Args:
            overwrite: Whether to empty the journal and allow existing result files to be replaced.

        Returns:
            The record of each finished trial, by trial hash.

        Raises:
            DlfmError: If the directory has a result file that no sweep wrote, and `overwrite` is false.
        """
        journal_path = self.path / JOURNAL_FILE_NAME
        if not (overwrite or journal_path.exists()):
            for file_name in (RESULTS_FILE_NAME, BEST_CONFIG_FILE_NAME):
                if (self.path / file_name).exists():
                    raise DlfmError(
                        f"{self.path} contains a {file_name} that no sweep wrote: {JOURNAL_FILE_NAME} is missing. "
                        "Choose another directory, or pass --overwrite."
                    )
        for file_name, kind in _KIND_BY_FILE_NAME.items():
            check_output(self.path / file_name, kind, overwrite=overwrite)
        with translate_write_errors(journal_path):
            self.path.mkdir(parents=True, exist_ok=True)
            journal_path.open("w" if overwrite else "a").close()
        records: dict[str, TrialRecord] = {}
        for line in journal_path.read_bytes().splitlines():
            with suppress(ValueError):  # Skip a line that is empty or that a crash truncated.
                records |= json.loads(line)
        return records

    def append_record(self, trial_hash: str, record: TrialRecord) -> None:
        """Append a finished trial to the journal, and flush the journal to disk.

        Args:
            trial_hash: The trial's identifier.
            record: The trial's outcome.
        """
        journal_path = self.path / JOURNAL_FILE_NAME
        with translate_write_errors(journal_path):
            with journal_path.open("a", encoding="utf-8") as journal:
                # The newline comes first, so that it also terminates a truncated line.
                journal.write("\n" + json.dumps({trial_hash: record}))
            sync_file(journal_path)

    def save_run(self, trial_hash: str, run: Run, request: RunRequest) -> str:
        """Write a trial's run directory.

        Args:
            trial_hash: The trial's identifier, which names the run directory.
            run: The trial's run.
            request: The content of its `request.json`.

        Returns:
            The run directory's path relative to `path`.
        """
        relative_path = f"{RUNS_DIRECTORY_NAME}/{trial_hash}"
        run_directory = RunDirectory(self.path / relative_path)
        with run_directory.start_run(request, None):
            run_directory.stage_model(run.model)
            run_directory.commit_run(run)
        return relative_path

    def write_results(self, results: pa.Table, best_settings: Mapping[str, Any] | None) -> None:
        """Replace `results.csv` and `best.yaml`.

        Args:
            results: The rows of the trials that have finished so far.
            best_settings: The settings of the best point by dotted key, or None to delete `best.yaml`.
        """
        write_tables([results], self.path / RESULTS_FILE_NAME)
        best_config_path = self.path / BEST_CONFIG_FILE_NAME
        if best_settings is None:
            best_config_path.unlink(missing_ok=True)
            return
        sections: dict[str, dict[str, Any]] = {}
        for dotted_key, value in best_settings.items():
            section_name, _, key = dotted_key.partition(".")
            sections.setdefault(section_name, {})[key] = value
        write_text_atomically(best_config_path, yaml.safe_dump(sections, sort_keys=False, allow_unicode=True))
