"""Time and peak memory as a log grows, and on a log of Criteo's size and shape.

python benchmarks/scale.py DIRECTORY [--only rows|criteo]

The logs are written to DIRECTORY, unless they already exist there. They take 1.3 GB and 12 GB.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import dlfm_jax as dlfm

from commands import CommandResult, run_dlfm
from synthetic import CRITEO_ROWS, write_criteo_log, write_fixed_vocabulary_log
from tables import print_table

ROW_COUNTS = (3_000_000, 30_000_000)
FIELD_SIZES = (7, 24, 60, 300, 2400, 5000, 20_000, 100_000, 400_000)
CRITEO_CONFIG = Path(__file__).parents[1] / "configs/criteo.yaml"


def write_if_missing(path: Path, write_log: Callable[[Path], None]) -> Path:
    """Create `path` atomically with `write_log` unless it exists, and return it."""
    if not path.exists():
        temporary_path = path.with_suffix(".partial")
        write_log(temporary_path)
        temporary_path.rename(path)
    return path


def measure_commands(log_path: Path, run_directory: Path) -> dict[str, CommandResult]:
    """Run each command on `log_path` with its model in `run_directory`, and return the results by table label."""
    run_training = partial(run_dlfm, "train", "--overwrite", "--out", run_directory, f"data.train={log_path}")
    return {
        "`train`, no cache": run_training("data.cache=false"),
        "`train`": run_training(),
        "`predict`": run_dlfm("predict", run_directory, log_path, "--out", run_directory / "pctr.csv"),
        "`evaluate --by`": run_dlfm("evaluate", run_directory, log_path, "--by", "f7"),
    }


def format_growth(short_value: float, long_value: float) -> str:
    """Return a table cell with `short_value`, `long_value` and their ratio."""
    return f"{short_value:,.0f} / {long_value:,.0f} ({long_value / short_value:.2f}×)"


def compare_row_counts(directory: Path) -> None:
    """Print the time and memory for two logs in `directory` with the same vocabulary, one ten times as long."""
    log_paths = [
        write_if_missing(
            directory / f"steady-{row_count}.tsv",
            partial(write_fixed_vocabulary_log, row_count=row_count, field_sizes=FIELD_SIZES),
        )
        for row_count in ROW_COUNTS
    ]
    short_results, long_results = [measure_commands(log_path, directory / "run") for log_path in log_paths]
    rows = []
    for name, short_result in short_results.items():
        seconds = format_growth(short_result.seconds, long_results[name].seconds)
        peak_mib = format_growth(short_result.peak_mib, long_results[name].peak_mib)
        rows.append([name, seconds, peak_mib])
    print_table("3M rows / 30M rows", ["", "Seconds", "Peak MiB"], rows)


def measure_criteo_log(directory: Path) -> None:
    """Print the size, time and memory of the shipped Criteo config on a synthetic log in `directory`."""
    log_path = write_if_missing(directory / "criteo.txt", partial(write_criteo_log, row_count=CRITEO_ROWS))
    run_directory = directory / "criteo"
    result = run_dlfm("train", CRITEO_CONFIG, f"data.train={log_path}", "--out", run_directory, "--overwrite")
    description = dlfm.inspect(run_directory)
    value_count = sum(field["size"] - 1 for field in description["fields"])  # Each size includes the fallback row.
    row = [f"{value:,.0f}" for value in (value_count, description["parameters"], result.seconds, result.peak_mib)]
    print_table("Criteo's shape", ["Values kept", "Parameters", "Seconds", "Peak MiB"], [row])


def main() -> None:
    """Run the selected benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", choices=["rows", "criteo"])
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    if arguments.only in (None, "rows"):
        compare_row_counts(arguments.directory.resolve())
    if arguments.only in (None, "criteo"):
        measure_criteo_log(arguments.directory.resolve())


if __name__ == "__main__":
    main()
