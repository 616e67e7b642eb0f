"""Training speed and test LogLoss on the device that JAX finds, on synthetic logs of 22 and 39 fields.

python benchmarks/accelerator.py [--rows 20000000] [--fields 22 39] [--kind ffm offset] [--batch-sizes 256 4096 16384]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import jax
import jax.numpy as jnp

import dlfm_jax as dlfm
from dlfm_jax import core
from dlfm_jax.data import open_logs
from dlfm_jax.training import Event, Progress
from dlfm_jax.training.devices import MeshAssignment
from dlfm_jax.training.initialization import create_initial_model
from dlfm_jax.training.jobs import prepare_training_data

from synthetic import generate_zipf_log
from tables import print_table

FIELD_SIZES = {
    22: (4, 4, 5, 7, 7, 8, 9, 25, 25, 30, 60, 70, 170, 300, 100_000, 600_000, 6000, 430, 2400, 3500, 4400, 5000),
    39: (
        *(50, 100, 120, 50, 220, 150, 80, 60, 90, 10, 30, 40, 60, 1400, 550, 180_000, 130_000, 300, 18, 12_000),
        *(600, 3, 50_000, 5200, 170_000, 3200, 27, 11_000, 160_000, 10, 4700, 2000, 4, 170_000, 17, 15, 55_000),
        *(85, 42_000),
    ),
}
AD_FIELD_COUNT = 5
TEST_ROWS = 200_000
STACK_COUNT = 6
BATCHES_PER_STACK = 64
MEMBER_COUNT = 16
MEMBER_BATCH_SIZE = 256

type StepFunction = Callable[[core.State, core.Batch], tuple[core.State, jax.Array]]


def write_log(directory: Path, row_count: int, field_count: int) -> dict[str, object]:
    """Write a training file of `row_count` rows and a test file to `directory`, and return their config keys."""
    table = generate_zipf_log(row_count + TEST_ROWS, FIELD_SIZES[field_count])
    dlfm.data.write_table(table[:row_count], directory / "train.parquet")
    dlfm.data.write_table(table[row_count:], directory / "test.parquet")
    return {
        "data.train": directory / "train.parquet",
        "data.test": directory / "test.parquet",
        "data.cache": directory / "cache",
    }


def create_config(
    log_settings: dict[str, object], field_count: int, kind: str, strategy: str, batch_size: int
) -> dlfm.Config:
    """Return the config of a k=4 model on the files in `log_settings`. The last fields are the ad fields of OFFSET."""
    settings = {"model.kind": kind, "model.k": 4, "search.strategy": strategy, "train.batch_size": batch_size}
    if kind == "offset":
        settings["data.ad"] = [f"f{field}" for field in range(field_count - AD_FIELD_COUNT, field_count)]
    return dlfm.load_config(log_settings | settings)


def load_stacks(config: dlfm.Config) -> tuple[dlfm.TrainedModel, list[core.Batch]]:
    """Return an untrained model of `config`, and its first rows as `STACK_COUNT` stacks of batches on the device."""
    prepared = prepare_training_data(config, open_logs(config, config.data, {}, None))
    dataset = prepared.datasets["train"]
    batch_size = config.train.batch_size or 0
    batch_count = min(BATCHES_PER_STACK, len(dataset) // (STACK_COUNT * batch_size))
    stack_size = batch_count * batch_size
    stacks = [
        dataset.read_rows(slice(start, start + stack_size)).to_batch().stacked(batch_count, batch_size)
        for start in range(0, STACK_COUNT * stack_size, stack_size)
    ]
    return create_initial_model(prepared, MeshAssignment()), jax.device_put(stacks)


def measure_rate(train_steps: StepFunction, state: core.State, stacks: list[core.Batch]) -> float:
    """Return the median rows/s of `train_steps` from `state` over `stacks`, except the first, which compiles."""
    rates = []
    for stack in stacks:
        start_time = time.perf_counter()
        state, _ = jax.block_until_ready(train_steps(state, stack))
        rates.append(stack.labels.size / (time.perf_counter() - start_time))
    return median(rates[1:])


def measure_step(config: dlfm.Config) -> float:
    """Return the rows/s of `core.steps` for `config`, on batches that are already on the device."""
    model, stacks = load_stacks(config)
    train_steps = partial(core.steps, model.algorithm, jax.device_put(model.hyperparameters))
    return measure_rate(train_steps, model.state, stacks)


def measure_members(config: dlfm.Config) -> float:
    """Return the time of `MEMBER_COUNT` members of `config` under one `vmap`, relative to that of one model."""
    model, stacks = load_stacks(config)
    hyperparameters, states = jax.tree.map(
        lambda leaf: jnp.stack([leaf] * MEMBER_COUNT), (model.hyperparameters, model.state)
    )
    train_steps = partial(core.population_steps, model.algorithm, hyperparameters)
    return measure_step(config) / measure_rate(train_steps, states, stacks)


def measure_run(config: dlfm.Config) -> tuple[float, float, float]:
    """Train `config` from the row cache. Return the rows/s after compiling, total seconds and test LogLoss."""
    reports: list[tuple[float, int]] = []

    def record_progress(event: Event) -> None:
        if isinstance(event, Progress):
            reports.append((time.perf_counter(), event.rows))

    start_time = time.perf_counter()
    run = dlfm.train(config, callback=record_progress)
    seconds = time.perf_counter() - start_time
    first_time, first_rows = reports[len(reports) // 8]
    last_time, last_rows = reports[-1]
    return (last_rows - first_rows) / (last_time - first_time), seconds, run.summary["test"]["logloss"]


def report_model(log_settings: dict[str, object], field_count: int, kind: str, arguments: argparse.Namespace) -> None:
    """Print the table of the model `kind` on the files in `log_settings`, for the options in `arguments`."""
    rows = []
    for strategy, batch_size in product(arguments.strategies, arguments.batch_sizes):
        config = create_config(log_settings, field_count, kind, strategy, batch_size)
        step_rate = measure_step(config)
        run_rate, seconds, log_loss = measure_run(config)
        rates = [f"{rate / 1e6:.2f}" for rate in (step_rate, run_rate)]
        rows.append([strategy, f"{batch_size:,}", *rates, f"{seconds:.1f}", f"{log_loss:.4f}"])
    title = f"{kind}, {field_count} fields, {arguments.rows:,} rows, on {jax.devices()[0].device_kind}"
    header = ["Search", "Batch size", "Step, M rows/s", "From the cache, M rows/s", "Whole run, s", "Test LogLoss"]
    print_table(title, header, rows)


def main() -> None:
    """Print a table for each log and model, and the cost of vectorised members for the first of each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--fields", type=int, nargs="+", choices=FIELD_SIZES, default=list(FIELD_SIZES))
    parser.add_argument("--kind", nargs="+", choices=["ffm", "offset"], default=["ffm", "offset"])
    parser.add_argument("--strategies", nargs="+", default=["none", "greedy"])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[256, 4096, 16384])
    arguments = parser.parse_args()
    for field_count in arguments.fields:
        with tempfile.TemporaryDirectory() as directory:
            log_settings = write_log(Path(directory), arguments.rows, field_count)
            for kind in arguments.kind:
                report_model(log_settings, field_count, kind, arguments)
            if field_count == arguments.fields[0]:
                config = create_config(log_settings, field_count, arguments.kind[0], "none", MEMBER_BATCH_SIZE)
                time_ratio = measure_members(config)
                members = f"{MEMBER_COUNT} members at batch size {MEMBER_BATCH_SIZE}"
                print(f"\n{members} take {time_ratio:.2f} times as long as one")


if __name__ == "__main__":
    main()
