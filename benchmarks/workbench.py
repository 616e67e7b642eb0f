"""A sweep against separate commands, and the report, the export and the classifier on small and large inputs.

python benchmarks/workbench.py [--only sweep|features] [--runs 3]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import pyarrow.csv
import yaml

import dlfm_jax as dlfm
from dlfm_jax.data import write_table

from commands import run_dlfm
from marketplaces import create_random_marketplace, get_field_settings
from streams import SIMULATOR_SETTINGS
from tables import format_median, format_ratios, print_table

SWEEP_ROWS = 200_000
GRIDS: dict[str, dict[str, list[float]]] = {
    "4 learning rates × 4 accumulators": {
        "optimizer.learning_rate": [0.05, 0.1, 0.2, 0.4],
        "optimizer.initial_accumulator": [0.001, 0.003, 0.01, 0.03],
    },
    "4 learning rates × 4 values of k": {"optimizer.learning_rate": [0.05, 0.1, 0.2, 0.4], "model.k": [1, 2, 4, 8]},
}
LOG_SHAPES = ((1_000, 3), (1_000, 40), (2_000_000, 3), (100_000, 40))
"""The row count and field count of each log."""


def time_dlfm_command(directory: Path, *arguments: str) -> float:
    """Return the seconds of `dlfm` with `arguments` in `directory`. Unlike `run_dlfm`, this keeps the user's caches."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dlfm_jax", *arguments], cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - start_time


def train_separately(directory: Path, grid: dict[str, list[float]]) -> tuple[float, list[float]]:
    """Run `dlfm train` in `directory` for each point of `grid`. Return the total seconds and each point's LogLoss."""
    seconds = 0.0
    losses = []
    for values in product(*grid.values()):
        overrides = [f"{key}={value}" for key, value in zip(grid, values, strict=True)]
        seconds += time_dlfm_command(directory, "train", "base.yaml", *overrides, "--out", "run", "--overwrite")
        summary = json.loads((directory / "run/summary.json").read_bytes())
        losses.append(summary["progressive"]["logloss"])
    return seconds, losses


def time_sweeps(directory: Path, run_count: int) -> None:
    """Print the time of each grid as one sweep and as separate commands, over `run_count` runs in `directory`.

    The model is OFFSET with greedy search. Both methods read the rows from the cache, and must give the same losses.
    """
    write_table(dlfm.simulate(SWEEP_ROWS), directory / "log.csv")
    base_settings = SIMULATOR_SETTINGS | {"data.train": "log.csv", "data.cache": "cache"}
    (directory / "base.yaml").write_text(yaml.safe_dump(base_settings), "utf-8")
    time_dlfm_command(directory, "train", "base.yaml", "--out", "run")  # Fills the row cache.
    rows = []
    for name, grid in GRIDS.items():
        sweep_text = yaml.safe_dump({"base": "base.yaml", "grid": grid}, sort_keys=False)
        (directory / "sweep.yaml").write_text(sweep_text, "utf-8")
        sweep_seconds = []
        separate_seconds = []
        for _ in range(run_count):
            sweep_seconds.append(time_dlfm_command(directory, "sweep", "sweep.yaml", "--out", "sweep", "--overwrite"))
            seconds, separate_losses = train_separately(directory, grid)
            separate_seconds.append(seconds)
        sweep_losses = pyarrow.csv.read_csv(directory / "sweep/results.csv")["logloss"].to_pylist()
        rows.append(
            [
                name,
                format_median(separate_seconds),
                format_median(sweep_seconds),
                format_ratios(separate_seconds, sweep_seconds),
                "yes" if separate_losses == sweep_losses else "no",
            ]
        )
    print_table("Sweeps", ["", "16 commands, seconds", "One sweep", "Speed as a multiple", "The same losses"], rows)


def time_features(directory: Path) -> None:
    """Print the time of one run of each feature for OFFSET at budget 0.5, with temporary files in `directory`."""
    columns = []
    for row_count, field_count in LOG_SHAPES:
        marketplace = create_random_marketplace(field_count, 0.1)
        log = dlfm.simulate(row_count, 0, marketplace)
        field_settings = get_field_settings(marketplace)
        features = log.select([*field_settings["data.user"], *field_settings["data.ad"]]).to_pandas()
        classifier = dlfm.DLFMClassifier(ad_fields=field_settings["data.ad"], budget=0.5)
        dlfm.train(field_settings | {"search.budget": 0.5}, log, out=directory / "reported", overwrite=True)
        report_result = run_dlfm("report", directory / "reported")
        export_result = run_dlfm("export", "reported", "--out", "served", "--dtype", "int8", directory=directory)
        column = {"`dlfm report`": report_result.seconds, "`dlfm export --dtype int8`": export_result.seconds}
        operations: dict[str, Callable[[], object]] = {
            "`DLFMClassifier.fit`": partial(classifier.fit, features, log["label"]),
            "`DLFMClassifier.partial_fit`": partial(classifier.partial_fit, features, log["label"]),
            "`DLFMClassifier.predict_proba`": partial(classifier.predict_proba, features),
        }
        for name, operation in operations.items():
            start_time = time.perf_counter()
            operation()
            column[name] = time.perf_counter() - start_time
        columns.append(column)
    rows = [[name, *(f"{column[name]:.1f}" for column in columns)] for name in columns[0]]
    print_table("Seconds", ["", *(f"{row_count:,} × {field_count}" for row_count, field_count in LOG_SHAPES)], rows)


def main() -> None:
    """Run the selected benchmarks, one at a time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sweep", "features"])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.only in (None, "sweep"):
            time_sweeps(Path(directory), arguments.runs)
        if arguments.only in (None, "features"):
            time_features(Path(directory))


if __name__ == "__main__":
    main()
