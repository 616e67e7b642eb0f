"""The default settings on later rows, against a grid of step sizes and against other programs, and their cost.

python benchmarks/defaults.py --movielens DIR --ebnerd DIR --globo DIR --criteo FILE --libffm FFM_TRAIN \\
    --vw "python -m vowpalwabbit" --logs avazu.ffm criteo.ffm --cache results.json
"""

import argparse
import json
import shlex
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from sklearn.metrics import log_loss

import dlfm_jax as dlfm
from dlfm_jax.data import Memo
from dlfm_jax.training import Trial, train_trials

import peers
from commands import SELECTION_START_PATTERN, TRAINING_START_PATTERN, run_dlfm
from marketplaces import create_random_marketplace, get_field_settings
from streams import EBNERD_SETTINGS, MOVIELENS_SETTINGS, SEEDS, SIMULATOR_SETTINGS
from tables import format_median, print_table

STEP_SCALES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)
LINEAR_SCALES = (1 / 4, 1, 4)
SHORT_EPOCH_COUNTS = (1, 4)
SHORT_ROWS = 30_000
SIMULATED_SHAPES = ((12, 50_000, 0.005), (22, 20_000, 0.15))
"""The number of fields, the number of training rows and the click rate of each random marketplace."""
SECTIONS = ("grid", "peers", "extremes", "time")

_GLOBO_SETTINGS = {"data.ad": "article", "data.time": "timestamp"}
_CRITEO_COUNTS = [f"I{number}" for number in range(1, 14)]
_CRITEO_COLUMNS = ["label", *_CRITEO_COUNTS, *(f"C{number}" for number in range(1, 27))]
_NON_FEATURES = ("timestamp", "impression_id")


class Case(NamedTuple):
    """A log in time order, split into training rows and later rows.

    Attributes:
        name: The label in result tables.
        settings: The roles of the columns.
        past: The training rows.
        future: The later rows.
        is_real: Whether the log is not simulated.
    """

    name: str
    settings: dict[str, Any]
    past: pl.DataFrame
    future: pl.DataFrame
    is_real: bool = True

    def train_models(self, variants: list[dict[str, Any]]) -> list[tuple[float, dlfm.Config]]:
        """Train with the settings of each of `variants`. Return each LogLoss on the later rows, with its config."""
        frames = {"train": self.past, "test": self.future}
        trials = [Trial(dlfm.load_config(self.settings | variant), frames) for variant in variants]
        results = {}
        for index, outcome in train_trials(trials, group_size=2, memo=Memo()):
            if isinstance(outcome, Exception):
                raise outcome
            results[index] = outcome.summary["test"]["logloss"], outcome.model.config
        return [results[index] for index in range(len(trials))]

    def measure_mean_loss(self, settings: dict[str, Any]) -> float:
        """Return the LogLoss of `settings` on the later rows, averaged over `SEEDS`."""
        return fmean(loss for loss, _ in self.train_models([settings | {"train.seed": seed} for seed in SEEDS]))


def generate_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    """Yield the Criteo sample, the simulated logs, and each stream in `arguments` as its last rows and whole."""
    if arguments.criteo:
        log = pl.read_csv(arguments.criteo, separator="\t", has_header=False, new_columns=_CRITEO_COLUMNS)
        yield Case("Criteo sample", {"data.log_squared": _CRITEO_COUNTS}, log[:8000], log[8000:])
    log = pl.DataFrame(dlfm.simulate(240_000, 100))
    yield Case("Simulator", SIMULATOR_SETTINGS, log[:200_000], log[200_000:], is_real=False)
    for field_count, row_count, click_rate in SIMULATED_SHAPES:
        marketplace = create_random_marketplace(field_count, click_rate)
        log = pl.DataFrame(dlfm.simulate(2 * row_count, 100, marketplace))
        name = f"Simulated, {field_count} fields, {click_rate:.1%} clicks"
        yield Case(name, get_field_settings(marketplace), log[:row_count], log[row_count:], is_real=False)
    for name, directory, settings in (
        ("EB-NeRD", arguments.ebnerd, EBNERD_SETTINGS),
        ("MovieLens", arguments.movielens, MOVIELENS_SETTINGS),
        ("Globo", arguments.globo, _GLOBO_SETTINGS),
    ):
        if directory:
            past, future = (pl.read_csv(directory / f"{part}.csv", infer_schema=False) for part in ("past", "future"))
            yield Case(f"{name}, short", settings, past.tail(SHORT_ROWS), future.head(SHORT_ROWS // 3))
            yield Case(name, settings, past, future)


def measure_grid(case: Case) -> float:
    """Return the mean LogLoss, with search, of the grid point whose uniform model is best on the later rows."""
    [(_, config)] = case._replace(past=case.past.head(400), future=case.future.head(400)).train_models([{}])
    defaults = config.optimizer.model_dump()  # So few rows select nothing.
    epoch_counts = SHORT_EPOCH_COUNTS if len(case.past) <= 50_000 else (1,)
    variants = [
        {
            "optimizer.learning_rate": defaults["learning_rate"] * step_scale,
            "optimizer.linear_scale": defaults["linear_scale"] * linear_scale,
            "train.epochs": epoch_count,
        }
        for step_scale, linear_scale, epoch_count in product(STEP_SCALES, LINEAR_SCALES, epoch_counts)
    ]
    uniform_settings = {"search.strategy": "none", "search.cycle": len(case.past)}
    losses = [loss for loss, _ in case.train_models([variant | uniform_settings for variant in variants])]
    return case.measure_mean_loss(variants[losses.index(min(losses))])


def list_peers(case: Case, arguments: argparse.Namespace, directory: Path) -> dict[str, Callable[[], float]]:
    """Return a function that measures each available peer on `case`, with its files in `directory`."""
    past, future = (frame.drop(_NON_FEATURES, strict=False) for frame in (case.past, case.future))
    problem = peers.Problem.from_frames(past, future, case.settings.get("data.log_squared", []))
    functions = {
        "Logistic regression": partial(peers.measure_logistic_regression, problem),
        "LightGBM": partial(peers.measure_lightgbm, problem),
    }
    if arguments.libffm:
        functions["libffm"] = partial(peers.measure_libffm, problem, arguments.libffm.resolve(), directory)
    if arguments.vw:
        functions["Vowpal Wabbit"] = partial(peers.measure_vw, problem, shlex.split(arguments.vw), directory)
    return dict(functions)


def load_or_measure(cache_path: Path | None, key: str, measure: Callable[[], float]) -> float:
    """Return the result under `key` in the JSON lines of `cache_path`, or call `measure` and append its result."""
    lines = cache_path.read_text("utf-8").splitlines() if cache_path and cache_path.exists() else []
    results = dict(map(json.loads, lines))
    if key not in results:
        results[key] = measure()
        if cache_path:
            with cache_path.open("a", encoding="utf-8") as file:
                print(json.dumps([key, results[key]]), file=file)
    return results[key]


def compare_accuracy(arguments: argparse.Namespace) -> None:
    """Print the LogLoss of the defaults, and its excess over the grid's best and over each peer."""
    results = []
    for case in generate_cases(arguments):
        with tempfile.TemporaryDirectory() as directory:
            references: dict[str, Callable[[], float]] = {}
            if "grid" in arguments.only:
                references["Best of the grid"] = partial(measure_grid, case)
            if "peers" in arguments.only and case.is_real:
                references |= list_peers(case, arguments, Path(directory))
            loss = case.measure_mean_loss({})
            cells = {"": case.name, "Rows": f"{len(case.past):,}", "Defaults": f"{loss:.4f}"}
            for name, measure in references.items():
                reference_loss = load_or_measure(arguments.cache, f"{case.name}: {name}", measure)
                cells[name] = f"{reference_loss:.4f} ({loss / reference_loss - 1:+.2%})"
        print(cells, flush=True)
        results.append(cells)
    header = list(dict.fromkeys(name for cells in results for name in cells))
    print_table("LogLoss on later rows", header, [[cells.get(name, "") for name in header] for cells in results])


def create_linear_case(field_count: int, row_count: int) -> Case:
    """Return `row_count` training rows of `field_count` fields with 10 values each, whose logit is linear."""
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 10, (row_count + 10_000, field_count))
    weights = rng.normal(0, field_count**-0.5, (field_count, 10))
    labels = rng.logistic(size=len(ids)) < weights[np.arange(field_count), ids].sum(axis=1) - 1.5
    log = pl.DataFrame(ids).with_columns(label=labels.astype(np.int8))
    return Case(f"{field_count} fields, {row_count:,} rows", {}, log[:row_count], log[row_count:], is_real=False)


def measure_extremes() -> None:
    """Print the LogLoss of a wide model, of large batches and of many epochs, with one seed."""
    rows = []
    for case, variants in (
        (create_linear_case(120, 20_000), [{}]),
        (create_linear_case(10, 8000), [{"train.epochs": 1}, {"train.epochs": 10}]),
        (create_linear_case(40, 1_000_000), [{"train.batch_size": 256}, {"train.batch_size": 4096}]),
    ):
        constant_loss = log_loss(case.future["label"], np.full(len(case.future), case.past["label"].mean()))
        for variant in variants:
            [(loss, _)] = case.train_models([variant])
            settings = " ".join(f"`{key}={value}`" for key, value in variant.items())
            rows.append([case.name, settings, f"{loss:.4f}", f"{constant_loss:.4f}"])
    print_table("FFM on linear logs", ["", "Setting", "LogLoss", "Constant"], rows)


def measure_selection_time(log_paths: list[Path], run_count: int) -> None:
    """Print the time from the first candidate to the start of training, as a share of the rest of the command."""
    rows = []
    for log_path in log_paths:
        seconds = []
        shares = []
        for _ in range(run_count):
            with tempfile.TemporaryDirectory() as directory:
                result = run_dlfm("train", f"data.train={log_path.resolve()}", "--out", "run", directory=directory)
            seconds.append(
                result.find_matches(TRAINING_START_PATTERN)[0][0] - result.find_matches(SELECTION_START_PATTERN)[0][0]
            )
            shares.append(seconds[-1] / (result.seconds - seconds[-1]))
        rows.append([log_path.name, format_median(seconds), format_median(shares, ".1%")])
    print_table("Selection and the preliminary model", ["", "Seconds", "Time added"], rows)


def main() -> None:
    """Run the sections that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in ("--movielens", "--ebnerd", "--globo"):
        parser.add_argument(flag, type=Path, help="a directory with past.csv and future.csv")
    parser.add_argument("--criteo", type=Path, help="10,000 rows in Criteo's format")
    parser.add_argument("--libffm", type=Path, help="libffm's ffm-train")
    parser.add_argument("--vw", help="the command line that starts Vowpal Wabbit")
    parser.add_argument("--logs", type=Path, nargs="+", default=[], help="long logs, for timing")
    parser.add_argument("--runs", type=int, default=3, help="the number of timed runs on each")
    parser.add_argument("--cache", type=Path, help="a file that keeps the results of the grid and the peers")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    if {"grid", "peers"} & set(arguments.only):
        compare_accuracy(arguments)
    if "extremes" in arguments.only:
        measure_extremes()
    if "time" in arguments.only:
        measure_selection_time(arguments.logs, arguments.runs)


if __name__ == "__main__":
    main()
