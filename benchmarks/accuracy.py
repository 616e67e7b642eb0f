"""Accuracy against size, on two real streams and on the simulator. Prints the tables of docs/benchmarks.md.

python benchmarks/accuracy.py --movielens DIRECTORY --ebnerd DIRECTORY
"""

import sys
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

import dlfm_jax as dlfm

from streams import (
    MOVIELENS_SETTINGS,
    SEEDS,
    Stream,
    create_simulated_stream,
    create_stream_parser,
    load_real_streams,
    train_without_selection,
)
from tables import print_table

KINDS = ("offset", "ffm")
BUDGETS = (1.0, 0.5, 0.25)
LEARNING_RATE_SCALES = (0.7, 1.0, 1.4, 2.0)
ACCUMULATOR_SCALES = (1.0, 8.0)


class StreamResult(NamedTuple):
    """The result of one configuration on a stream.

    Attributes:
        tuning_losses: The progressive LogLoss of the middle third, for each seed.
        stream_losses: The progressive LogLoss of the last third, for each seed.
        parameter_count: The mean over the seeds.
        config: The resolved config of the last seed.
    """

    tuning_losses: list[float]
    stream_losses: list[float]
    parameter_count: float
    config: dlfm.Config


@cache
def measure_model(stream: Stream, kind: str, *overrides: str) -> StreamResult:
    """Train the model `kind` with `overrides` for one pass over `stream`, once for each seed."""
    print(stream.name, kind, *overrides, file=sys.stderr)
    tuning_losses = []
    stream_losses = []
    parameter_counts = []
    for seed in SEEDS:
        run = stream.train_model(seed, f"model.kind={kind}", *overrides)
        _, tuning_loss, stream_loss = stream.compute_losses_by_third(seed, run.progressive)
        tuning_losses.append(tuning_loss)
        stream_losses.append(stream_loss)
        parameter_counts.append(run.summary["parameters"])
    return StreamResult(tuning_losses, stream_losses, fmean(parameter_counts), run.model.config)


def measure_uniform_model(stream: Stream, kind: str, k: int = 4, *overrides: str) -> StreamResult:
    """Measure the model `kind` on `stream` without search, with blocks of length `k`."""
    return measure_model(stream, kind, "search.strategy=none", f"model.k={k}", *overrides)


def measure_greedy_search(stream: Stream, kind: str, budget: float) -> StreamResult:
    """Measure the model `kind` on `stream` with greedy search from k=4 to `budget`."""
    return measure_model(stream, kind, f"search.budget={budget}")


def tune_uniform_model(stream: Stream, kind: str) -> StreamResult:
    """Return the k=2 model of `kind` whose learning rate and accumulator are best on the middle third of `stream`."""
    defaults = measure_uniform_model(stream, kind, 2).config.optimizer.model_dump()
    candidates = [
        measure_uniform_model(
            stream,
            kind,
            2,
            f"optimizer.learning_rate={defaults['learning_rate'] * learning_rate_scale:.3g}",
            f"optimizer.initial_accumulator={defaults['initial_accumulator'] * accumulator_scale:.3g}",
        )
        for learning_rate_scale, accumulator_scale in product(LEARNING_RATE_SCALES, ACCUMULATOR_SCALES)
    ]
    return min(candidates, key=lambda result: fmean(result.tuning_losses))


def compute_lift(result: StreamResult, baseline: StreamResult) -> float:
    """Return the LogLoss lift of `result` over `baseline` (DLFM paper, footnote 9). Positive is better."""
    return 1 - fmean(result.stream_losses) / fmean(baseline.stream_losses)


def compare_budgets(streams: list[Stream]) -> None:
    """Print the LogLoss and size of each budget relative to the uniform k=4 model, on each of `streams`."""
    loss_rows = []
    size_rows = []
    for stream, kind in product(streams, KINDS):
        name = f"{stream.name}, {kind.upper()}"
        baseline = measure_uniform_model(stream, kind)
        results = [measure_uniform_model(stream, kind, 2)]
        results += [measure_greedy_search(stream, kind, budget) for budget in BUDGETS]
        baseline_loss = f"{fmean(baseline.stream_losses):.4f} ± {np.std(baseline.stream_losses, ddof=1):.4f}"
        losses = [f"{fmean(result.stream_losses):.4f} ({compute_lift(result, baseline):+.2%})" for result in results]
        loss_rows.append([name, baseline_loss, *losses])
        sizes = [f"{result.parameter_count / baseline.parameter_count:.0%}" for result in results]
        size_rows.append([name, f"{baseline.parameter_count:,.0f}", *sizes])
    header = ["", "Uniform k=4", "Uniform k=2", *(f"Budget {budget:g}" for budget in BUDGETS)]
    print_table("Stream LogLoss, and lift over uniform k=4", header, loss_rows)
    print_table("Parameters", header, size_rows)


def compare_at_half_size(streams: list[Stream]) -> None:
    """Print the lift of budget 0.5 over the untuned and the tuned uniform model of equal size, on each of `streams`."""
    rows = []
    all_lifts = []
    for stream, kind in product(streams, KINDS):
        result = measure_greedy_search(stream, kind, 0.5)
        tuned_result = tune_uniform_model(stream, kind)
        lifts = [compute_lift(result, measure_uniform_model(stream, kind, 2)), compute_lift(result, tuned_result)]
        all_lifts.append(lifts)
        optimizer = tuned_result.config.optimizer
        rows.append(
            [
                f"{stream.name}, {kind.upper()}",
                *(f"{lift:+.2%}" for lift in lifts),
                f"{fmean(tuned_result.stream_losses):.4f}",
                f"{optimizer.learning_rate}, {optimizer.initial_accumulator}",
            ]
        )
    rows.append(["Mean", *(f"{lift:+.2%}" for lift in np.mean(all_lifts, axis=0)), "", ""])
    header = ["", "Over k=2", "Over tuned k=2", "Tuned k=2", "Its learning rate and accumulator"]
    print_table("The lift of budget 0.5", header, rows)


def evaluate_test_split(movielens_directory: Path) -> None:
    """Print test metrics on the random split in `movielens_directory`, after up to 20 epochs with early stopping."""
    path_settings = {f"data.{split}": str(movielens_directory / f"{split}.csv") for split in ("train", "valid", "test")}
    variants = {"uniform": "search.strategy=none", "budget 1": "search.budget=1", "budget 0.5": "search.budget=0.5"}
    rows = []
    for kind, (name, override) in product(KINDS, variants.items()):
        settings = MOVIELENS_SETTINGS | path_settings | {"model.kind": kind, "train.epochs": 20}
        configs = [dlfm.load_config(settings, [override, f"train.seed={seed}"]) for seed in SEEDS]
        summaries = [train_without_selection(config, {}).summary for config in configs]
        metrics = [f"{fmean(summary['test'][metric] for summary in summaries):.4f}" for metric in ("logloss", "auc")]
        best_epochs = ", ".join(str(summary["best_epoch"]) for summary in summaries)
        rows.append([f"{kind.upper()}, {name}", *metrics, best_epochs])
    print_table("MovieLens test split", ["", "LogLoss", "AUC", "Best epochs"], rows)


def main() -> None:
    """Run the benchmarks whose data is available."""
    arguments = create_stream_parser(__doc__).parse_args()
    streams = load_real_streams(arguments)
    compare_budgets([*streams, create_simulated_stream()])
    if arguments.movielens:
        evaluate_test_split(arguments.movielens)
    if streams:
        compare_at_half_size(streams)


if __name__ == "__main__":
    main()
