"""The time-ordered logs that the benchmarks share, and the scoring of one pass over such a log."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float

import dlfm_jax as dlfm
from dlfm_jax.core.metrics import Predictions, compute_logloss
from dlfm_jax.data import open_log
from dlfm_jax.data.numbers import read_labels
from dlfm_jax.training import Trial, train_trials

SEEDS = (0, 1, 2)
SIMULATED_ROWS = 1_000_000

MOVIELENS_SETTINGS = {
    "data.ad": ["movie", "release_year", "genres"],
    "data.categorical": "genres",
    "data.time": "timestamp",
}
EBNERD_SETTINGS = {"data.ad": ["item_id", "item_age"], "data.time": "timestamp", "data.ignore": "impression_id"}
SIMULATOR_SETTINGS = {"data.ad": ["ad", "campaign", "advertiser"], "data.time": "timestamp", "data.ignore": "bid"}


def train_without_selection(config: dlfm.Config, frames: dict[str, pa.Table]) -> dlfm.Run:
    """Train with the fixed default step sizes, so that compared models share them.

    Args:
        config: The run's config.
        frames: Tables by split name, which replace the paths in `config`.

    Returns:
        The run.
    """
    [(_, outcome)] = train_trials([Trial(config, frames, None, allows_selection=False)])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@dataclass(frozen=True, eq=False)
class Stream:
    """A log in time order. Its stream LogLoss is the progressive LogLoss of its last third.

    Attributes:
        name: The label in result tables.
        logs: The rows for each of `SEEDS`.
        column_settings: The config settings that give the roles of the columns.
        path: The file that the rows were read from, if any.
    """

    name: str
    logs: list[pa.Table]
    column_settings: dict[str, Any]
    path: Path | None = None

    def create_config(self, seed: int, *overrides: str) -> dlfm.Config:
        """Create the config of one pass at batch size 256.

        Args:
            seed: The value of `train.seed`.
            *overrides: Further settings as `key=value`.

        Returns:
            The config.
        """
        return dlfm.load_config(
            self.column_settings | {"train.batch_size": 256, "train.epochs": 1, "train.seed": seed}, overrides
        )

    def train_model(self, seed: int, *overrides: str) -> dlfm.Run:
        """Train with the config of `create_config`, without selection.

        Args:
            seed: One of `SEEDS`.
            *overrides: Further settings as `key=value`.

        Returns:
            The run.
        """
        return train_without_selection(self.create_config(seed, *overrides), {"train": self.logs[seed]})

    def compute_losses_by_third(self, seed: int, probabilities: Float[np.ndarray, " rows"]) -> list[float]:
        """Score the progressive predictions of one pass.

        Args:
            seed: One of `SEEDS`.
            probabilities: The prediction for each row of that seed's log.

        Returns:
            The LogLoss of each third of the log.
        """
        all_labels = np.concatenate([read_labels(chunk, "label") for chunk in open_log(self.logs[seed]).read_chunks()])
        thirds = zip(np.array_split(all_labels, 3), np.array_split(probabilities, 3), strict=True)
        return [
            compute_logloss(Predictions(labels, predicted, np.ones(len(labels)))) or 0.0 for labels, predicted in thirds
        ]


def create_simulated_stream() -> Stream:
    """Simulate a stream.

    Returns:
        A stream with an independent log of `SIMULATED_ROWS` rows for each seed.
    """
    return Stream("Simulator", [dlfm.simulate(SIMULATED_ROWS, seed) for seed in SEEDS], SIMULATOR_SETTINGS)


def create_stream_parser(description: str | None) -> argparse.ArgumentParser:
    """Create the argument parser of a benchmark that uses the real streams.

    Args:
        description: The text for `--help`.

    Returns:
        A parser with the flags `--movielens` and `--ebnerd`.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--movielens", type=Path, help="a directory with stream.csv, train.csv, valid.csv and test.csv")
    parser.add_argument("--ebnerd", type=Path, help="a directory with stream.csv")
    return parser


def load_real_streams(arguments: argparse.Namespace) -> list[Stream]:
    """Read the real streams into memory.

    Args:
        arguments: The arguments from the parser of `create_stream_parser`.

    Returns:
        A stream for each directory in `arguments`, MovieLens first. All seeds share one table.
    """
    sources = [("MovieLens", arguments.movielens, MOVIELENS_SETTINGS), ("EB-NeRD", arguments.ebnerd, EBNERD_SETTINGS)]
    streams = []
    for name, directory, column_settings in sources:
        if directory:
            path = directory / "stream.csv"
            tables = (chunk.table for chunk in open_log(path).read_chunks())
            log = pa.concat_tables(tables, promote_options="permissive")
            streams.append(Stream(name, [log] * len(SEEDS), column_settings, path))
    return streams
