"""A year of daily incremental training, with ad churn and drift, against retraining on the last 30 days.

python benchmarks/year.py
"""

import sys
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa

import dlfm_jax as dlfm

from tables import print_table

DAY_COUNT = 365
ROWS_PER_DAY = 20_000
WINDOW_DAYS = 30
MARKETPLACE = dlfm.Marketplace(drift=2.0, days=DAY_COUNT + 1, ad_lifetime=21)
EVALUATION_DAYS = [*range(WINDOW_DAYS, DAY_COUNT - WINDOW_DAYS, WINDOW_DAYS), DAY_COUNT]
DAILY_CONFIG = Path(__file__).parents[1] / "configs/daily.yaml"
WITHOUT_EVICTION_OR_DECAY = ["data.forget_after=null", "optimizer.half_life=null"]


class Evaluation(NamedTuple):
    """The evaluation of one day's model.

    Attributes:
        loss: The LogLoss on the following day.
        parameter_count: The size of the model.
    """

    loss: float
    parameter_count: int


def select_days(log: pa.Table, first_day: int, last_day: int) -> pa.Table:
    """Return the rows of `log` from `first_day` to `last_day` inclusive. Days are counted from 1."""
    return log[(first_day - 1) * ROWS_PER_DAY : last_day * ROWS_PER_DAY]


def evaluate_next_day(log: pa.Table, model: dlfm.TrainedModel, day: int) -> Evaluation:
    """Evaluate `model` on the day of `log` that follows `day`."""
    return Evaluation(dlfm.evaluate(model, select_days(log, day + 1, day + 1))["logloss"], model.parameter_count)


def train_incrementally(log: pa.Table, *overrides: str) -> list[Evaluation]:
    """Train with `overrides` on each day of `log`, from the previous day's model. Evaluate on `EVALUATION_DAYS`."""
    config = dlfm.load_config(DAILY_CONFIG, overrides)
    model = None
    evaluations = []
    start_time = time.perf_counter()
    for day in range(1, DAY_COUNT + 1):
        model = dlfm.train(config, select_days(log, day, day), init_from=model).model
        if day in EVALUATION_DAYS:
            evaluations.append(evaluate_next_day(log, model, day))
    print(*overrides, f"{(time.perf_counter() - start_time) / DAY_COUNT:.2f} s a day", file=sys.stderr)
    return evaluations


def train_from_scratch(log: pa.Table, *overrides: str) -> list[Evaluation]:
    """On each of `EVALUATION_DAYS`, train a new model with `overrides` on the last `WINDOW_DAYS` days of `log`."""
    config = dlfm.load_config(DAILY_CONFIG, overrides)
    return [
        evaluate_next_day(log, dlfm.train(config, select_days(log, day - WINDOW_DAYS + 1, day)).model, day)
        for day in EVALUATION_DAYS
    ]


def main() -> None:
    """Print the comparison. Each day's baseline is the better of retraining with and without decay."""
    log = dlfm.simulate((DAY_COUNT + 1) * ROWS_PER_DAY, 0, MARKETPLACE)
    with_decay = train_from_scratch(log)
    without_decay = train_from_scratch(log, *WITHOUT_EVICTION_OR_DECAY, "search.cycle=null")
    baselines = list(map(min, with_decay, without_decay))
    rows = [
        [str(day), f"{baseline.loss:.4f}", f"{baseline.parameter_count:,}"]
        for day, baseline in zip(EVALUATION_DAYS, baselines, strict=True)
    ]
    mean_row = ["Mean", "", ""]
    for evaluations in (train_incrementally(log), train_incrementally(log, *WITHOUT_EVICTION_OR_DECAY)):
        lifts = []
        for row, evaluation, baseline in zip(rows, evaluations, baselines, strict=True):
            lifts.append(1 - evaluation.loss / baseline.loss)
            row += [f"{lifts[-1]:+.2%}", f"{evaluation.parameter_count:,}"]
        mean_row += [f"{fmean(lifts):+.2%}", ""]
    header = ["Day", "Retrained", "Parameters"]
    header += ["Daily, with eviction and decay", "Parameters", "Daily, without", "Parameters"]
    print_table("The next day's LogLoss, and the lift over it", header, [*rows, mean_row])


if __name__ == "__main__":
    main()
