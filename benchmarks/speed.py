"""Speed on CPU: against libffm and Vowpal Wabbit, with and without search, and for each feature.

python benchmarks/speed.py --libffm PATH/ffm-train --logs A.ffm B.ffm --movielens DIRECTORY [--only PART] [--runs 3]
"""

import argparse
import shlex
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import competitors
from commands import (
    PROGRESS_PATTERN,
    PROGRESSIVE_LOSS_PATTERN,
    ROW_COUNT_PATTERN,
    CommandResult,
    compute_training_rate,
    run_command,
    run_dlfm,
)
from feature_timing import time_features
from tables import format_median, format_ratios, print_table

MAX_SEARCH_WORK = 10**9
"""The comparison of strategies truncates each log so that rows × fields² does not exceed this."""

UNIFORM = "search.strategy=none"
FULL_BUDGET = "search.budget=1"
HALF_BUDGET = "search.budget=0.5"
STRATEGIES = (UNIFORM, FULL_BUDGET, HALF_BUDGET)


def compare_strategies(directory: Path, log_paths: list[Path], run_count: int) -> None:
    """Print the speed of OFFSET with each of `STRATEGIES`, over `run_count` runs in `directory` on `log_paths`."""
    columns = [_time_strategies(directory, log_path, run_count) for log_path in log_paths]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table("OFFSET and search", ["", *(log_path.stem for log_path in log_paths)], rows)


def time_demo(run_count: int) -> None:
    """Print the total time of `dlfm demo` and the time to its first progress line, over `run_count` runs."""
    results = [run_dlfm("demo") for _ in range(run_count)]
    first_progress_times = [result.find_matches(PROGRESS_PATTERN)[0][0] for result in results]
    row = [format_median(_get_seconds(results)), format_median(first_progress_times)]
    print_table("`dlfm demo`", ["Seconds", "To the first progress line"], [row])


def time_start_up(directory: Path, run_count: int) -> None:
    """Print the time of importing JAX, of commands that do not import it, and of training with and without compiling.

    Each command runs `run_count` times in `directory`.
    """
    run_dlfm("simulate", "--rows", 1000, "--out", "log.csv", directory=directory)
    train_arguments = ("train", "data.train=log.csv", "data.ignore=[bid,timestamp]", "--out", "run", "--overwrite")
    run_dlfm(*train_arguments, directory=directory)
    commands = {
        "`python -c 'import jax'`": partial(run_command, sys.executable, "-c", "import jax"),
        "`train` with a mistyped key": partial(run_dlfm, *train_arguments, "search.bugdet=1", expected_status=1),
        "`inspect`": partial(run_dlfm, "inspect", "run"),
        "`train` on 1,000 rows": partial(run_dlfm, *train_arguments),
        "The same with no cached kernels": partial(run_dlfm, *train_arguments, is_first_run=True),
    }
    rounds = [[command(directory=directory).seconds for command in commands.values()] for _ in range(run_count)]
    rows = [[name, format_median(seconds, ".2f")] for name, *seconds in zip(commands, *rounds, strict=True)]
    print_table("Start-up", ["", "Seconds"], rows)


def _time_strategies(directory: Path, log_path: Path, run_count: int) -> dict[str, str]:
    """Return the column of `compare_strategies` for `log_path`. The last quarter of its fields are the ad fields."""
    field_count = competitors.count_fields(log_path)
    truncated_path = competitors.copy_first_rows(log_path, directory / "head.ffm", MAX_SEARCH_WORK // field_count**2)
    overrides = [
        f"data.train={truncated_path}",
        f"data.ad={list(range(field_count - field_count // 4, field_count))}",
        "train.batch_size=256",
        # Disables time-based checkpoints, which would occur only in some runs and some quarters.
        f"train.checkpoint_rows={MAX_SEARCH_WORK}",
    ]
    results: dict[str, list[CommandResult]] = {strategy: [] for strategy in STRATEGIES}
    prediction_seconds: dict[str, list[float]] = {strategy: [] for strategy in STRATEGIES}
    for _, strategy in product(range(run_count), STRATEGIES):
        training = run_dlfm("train", *overrides, strategy, "--out", "run", "--overwrite", directory=directory)
        prediction = run_dlfm("predict", "run", truncated_path, "--out", "pctr.csv", directory=directory)
        results[strategy].append(training)
        prediction_seconds[strategy].append(prediction.seconds)
    first_quarter_rates = [compute_training_rate(result, 0, 1) for result in results[HALF_BUDGET]]
    last_quarter_rates = [compute_training_rate(result, -2, -1) for result in results[HALF_BUDGET]]
    uniform_last_quarter_rates = [compute_training_rate(result, -2, -1) for result in results[UNIFORM]]
    return {
        "Rows": f"{results[UNIFORM][0].parse_number(ROW_COUNT_PATTERN):,.0f}",
        "Without search, seconds": _format_time_and_loss(results[UNIFORM]),
        "Greedy, seconds": _format_time_and_loss(results[FULL_BUDGET]),
        "Greedy's time as a multiple": format_ratios(
            _get_seconds(results[FULL_BUDGET]), _get_seconds(results[UNIFORM])
        ),
        "Budget 0.5, seconds": _format_time_and_loss(results[HALF_BUDGET]),
        "Its rows/s in the last quarter": format_median(last_quarter_rates, ",.0f"),
        "As a multiple of its first quarter's": format_ratios(last_quarter_rates, first_quarter_rates),
        "As a multiple of those without search": format_ratios(last_quarter_rates, uniform_last_quarter_rates),
        "Its speed in `predict`, as a multiple": format_ratios(
            prediction_seconds[UNIFORM], prediction_seconds[HALF_BUDGET]
        ),
    }


def _get_seconds(results: list[CommandResult]) -> list[float]:
    """Return the wall-clock time of each of `results`."""
    return [result.seconds for result in results]


def _format_time_and_loss(results: list[CommandResult]) -> str:
    """Return a table cell with the median time of `results` and the progressive LogLoss of the first."""
    return f"{format_median(_get_seconds(results))}, LogLoss {results[0].parse_number(PROGRESSIVE_LOSS_PATTERN):.4f}"


def _resolve_path(path: str) -> Path:
    """Return `path` as an absolute path, because the commands run in another directory."""
    return Path(path).resolve()


def main() -> None:
    """Run the selected benchmarks one at a time. By default, run all whose inputs are available."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libffm", type=_resolve_path, help="ffm-train, with ffm-predict in the same directory")
    parser.add_argument("--logs", type=_resolve_path, nargs="+", help="libffm files with one token for each field")
    parser.add_argument("--movielens", type=Path, help="a directory with train.csv and test.csv")
    parser.add_argument(
        "--vw", type=shlex.split, default=[sys.executable, "-m", "vowpalwabbit"], help="the command of Vowpal Wabbit"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=["libffm", "movielens", "vw", "search", "start-up", "demo", "features"]
    )
    arguments = parser.parse_args()
    ffm_train = arguments.libffm
    log_paths = arguments.logs
    run_count = arguments.runs
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        available_benchmarks = {}
        if ffm_train and log_paths:
            available_benchmarks["libffm"] = partial(
                competitors.compare_with_libffm, directory, ffm_train, log_paths, run_count
            )
        if ffm_train and arguments.movielens:
            available_benchmarks["movielens"] = partial(
                competitors.compare_time_to_accuracy, directory, ffm_train, arguments.movielens, run_count
            )
        if log_paths:
            available_benchmarks["vw"] = partial(
                competitors.compare_with_vw, directory, arguments.vw, log_paths, run_count
            )
            available_benchmarks["search"] = partial(compare_strategies, directory, log_paths, run_count)
        available_benchmarks["start-up"] = partial(time_start_up, directory, run_count)
        available_benchmarks["demo"] = partial(time_demo, run_count)
        available_benchmarks["features"] = partial(time_features, directory)
        for name in arguments.only or available_benchmarks:
            if name not in available_benchmarks:
                parser.error(f"{name} needs more of --libffm, --logs and --movielens")
            available_benchmarks[name]()


if __name__ == "__main__":
    main()
