"""The time of each feature through the command line and through Python, on simulated logs that were not tuned on."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa

import dlfm_jax as dlfm
from dlfm_jax.training import Event, Progress

from commands import run_dlfm
from marketplaces import create_random_marketplace, get_field_settings
from tables import print_table

LOG_SHAPES = ((1000, 3), (1000, 40), (2_000_000, 3), (2_000_000, 40))
"""The row count and field count of each log."""

POPULATION_FEATURE = "A population"
FEATURE_OVERRIDES = {
    "OFFSET, budget 0.5": ["search.budget=0.5"],
    "An increment with eviction and decay": [
        "train.init_from={first_run}",
        *("data.time=timestamp", "data.forget_after=7d", "optimizer.half_life=7d", "search.cycle=12h"),
    ],
    POPULATION_FEATURE: ["search.strategy=population", "search.budget=0.5"],
    "FM k=20, FTRL, hashed": ["model.kind=fm", "model.k=20", "optimizer.name=ftrl", "data.hash_bits=22"],
    "LR, shuffled and split": ["model.kind=lr", "train.shuffle=true", "data.split=[0.8,0.1,0.1]", "train.epochs=1"],
    "FwFM": ["model.kind=fwfm"],
    "FmFM, with PCA pretraining": ["model.kind=fmfm"],
}
BATCH_SIZE_LOG_SHAPES = ((2_000_000, 3), (100_000, 40))
BATCH_SIZES = (16, 256, 4096)


def time_features(directory: Path) -> None:
    """Print the time of each feature, and the throughput at each batch size.

    Args:
        directory: A directory for temporary files.
    """
    columns = [_time_log_shape(directory, row_count, field_count) for row_count, field_count in LOG_SHAPES]
    header = ["", *(f"{row_count:,} × {field_count}" for row_count, field_count in LOG_SHAPES)]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table("Seconds through the command / through Python", header, rows)
    rows = [
        _compare_batch_sizes(kind, row_count, field_count)
        for row_count, field_count in BATCH_SIZE_LOG_SHAPES
        for kind in ("offset", "ffm", "fm")
    ]
    print_table("1,000 rows/s (LogLoss) by batch size", ["", *(f"{size:,}" for size in BATCH_SIZES)], rows)


def _time_log_shape(directory: Path, row_count: int, field_count: int) -> dict[str, str]:
    """Return the table column for a log of `row_count` rows and `field_count` fields, with files in `directory`.

    The command reads a CSV file, and Python reads an Arrow table. Later features use the first feature's model.
    """
    marketplace = create_random_marketplace(field_count, 0.1)
    log = dlfm.simulate(row_count, 0, marketplace)
    log_path = directory / "log.csv"
    dlfm.data.write_table(log, log_path)
    first_run = directory / "first"
    field_overrides = [f"{key}={json.dumps(names)}" for key, names in get_field_settings(marketplace).items()]
    column = {}
    for index, (name, templates) in enumerate(FEATURE_OVERRIDES.items()):
        if name == POPULATION_FEATURE and (row_count, field_count) == LOG_SHAPES[-1]:  # This case takes hours.
            column[name] = ""
            continue
        overrides = [*field_overrides, *(template.format(first_run=first_run) for template in templates)]
        run_directory = first_run if index == 0 else directory / "run"
        train_model = partial(dlfm.train, dlfm.load_config(None, overrides), log, callback=lambda event: None)
        column[name] = _time_both_interfaces(
            train_model, "train", f"data.train={log_path}", *overrides, "--out", run_directory, "--overwrite"
        )
    column["`predict`"] = _time_both_interfaces(
        partial(dlfm.predict, first_run, log), "predict", first_run, log_path, "--out", directory / "pctr.csv"
    )
    column["`evaluate`"] = _time_both_interfaces(
        partial(dlfm.evaluate, first_run, log), "evaluate", first_run, log_path
    )
    column["`inspect`"] = _time_both_interfaces(partial(dlfm.inspect, first_run), "inspect", first_run)
    return column


def _time_both_interfaces(function: Callable[[], object], *arguments: object) -> str:
    """Time `function` and then the `dlfm` command with `arguments`. Return "command seconds / Python seconds"."""
    start_time = time.perf_counter()
    function()
    python_seconds = time.perf_counter() - start_time
    return f"{run_dlfm(*arguments).seconds:.1f} / {python_seconds:.1f}"


def _compare_batch_sizes(kind: str, row_count: int, field_count: int) -> list[str]:
    """Return the table row of the model `kind` on a log of `row_count` rows and `field_count` fields."""
    marketplace = create_random_marketplace(field_count, 0.1)
    log = dlfm.simulate(row_count, 0, marketplace)
    settings = get_field_settings(marketplace) | {"model.kind": kind}
    row = [f"`{kind}`, {field_count} fields"]
    for batch_size in BATCH_SIZES:
        rate, loss = _measure_training_rate(dlfm.load_config(settings, [f"train.batch_size={batch_size}"]), log)
        row.append(f"{rate / 1000:,.0f} ({loss:.4f})")
    return row


def _measure_training_rate(config: dlfm.Config, log: pa.Table) -> tuple[float, float]:
    """Train `config` on `log`. Return the rows/s after the first eighth, to exclude compilation, and the LogLoss."""
    reports: list[tuple[float, int]] = []

    def record_progress(event: Event) -> None:
        if isinstance(event, Progress):
            reports.append((time.perf_counter(), event.rows))

    loss = dlfm.train(config, log, callback=record_progress).summary["progressive"]["logloss"]
    first_time, first_rows = reports[len(reports) // 8]
    last_time, last_rows = reports[-1]
    return (last_rows - first_rows) / (last_time - first_time), loss
