"""The population strategy: from a poor learning rate, against greedy search, and with a member that diverges.

python benchmarks/population.py --movielens DIRECTORY --ebnerd DIRECTORY [--only tuning|greedy|divergence]
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import pyarrow.csv

import dlfm_jax as dlfm
from dlfm_jax.config import dump_config
from dlfm_jax.training import CycleEnded, Event, log_warnings
from dlfm_jax.training.executor import Member, Workload, train_members

from commands import run_dlfm
from streams import SEEDS, Stream, create_simulated_stream, create_stream_parser, load_real_streams
from tables import print_table

GREEDY = "search.strategy=greedy"
POPULATION = "search.strategy=population"
LOW_LEARNING_RATE = "optimizer.learning_rate=0.005"
DIVERGENT_CYCLE = 20
DIVERGENT_LEARNING_RATE = 1e4
"""High enough that a model diverges within one cycle."""


class RunMeasurement(NamedTuple):
    """The result of one `dlfm train` command.

    Attributes:
        loss: The stream LogLoss.
        seconds: The wall-clock time.
        peak_mib: The measured peak memory.
        estimated_mib: The run's own estimate of its memory.
    """

    loss: float
    seconds: float
    peak_mib: float
    estimated_mib: float


@dataclass
class DivergenceInjector:
    """Makes one member of a run diverge in cycle `DIVERGENT_CYCLE`, once.

    Attributes:
        name_prefix: The first member whose name starts with this prefix diverges.
        current_cycle: The cycle that is training, counted from 1.
        has_injected: Whether the member has been modified.
    """

    name_prefix: str
    current_cycle: int = 1
    has_injected: bool = False

    def handle_event(self, event: Event) -> None:
        """Update `current_cycle` from `event`. This is the run's callback."""
        log_warnings(event)
        if isinstance(event, CycleEnded):
            self.current_cycle = event.record["cycle"] + 1

    def train_members(self, workload: Workload) -> Iterator[dlfm.TrainedModel | None]:
        """Train `workload`, with the divergent learning rate for the target member. This is the run's executor."""
        members = []
        for member in workload.members:
            is_target = self.current_cycle == DIVERGENT_CYCLE and member.name.startswith(self.name_prefix)
            if is_target and not self.has_injected:
                self.has_injected = True
                members.append(member._replace(create_model=partial(create_divergent_model, member)))
            else:
                members.append(member)
        return train_members(workload._replace(members=members))


def create_divergent_model(member: Member) -> dlfm.TrainedModel:
    """Return the model of `member` with `DIVERGENT_LEARNING_RATE`."""
    return member.create_model().with_setting("learning_rate", DIVERGENT_LEARNING_RATE)


@cache
def measure_stream_loss(stream: Stream, seed: int, *overrides: str) -> float:
    """Return the stream LogLoss of one pass over `stream` with `seed` and `overrides`."""
    print(stream.name, seed, *overrides, file=sys.stderr)
    return stream.compute_losses_by_third(seed, stream.train_model(seed, *overrides).progressive)[2]


def measure_loss_with_divergence(stream: Stream, seed: int, name_prefix: str, *overrides: str) -> float:
    """Return what `measure_stream_loss` does, but with a divergence in the member that `name_prefix` selects."""
    print(stream.name, seed, *overrides, file=sys.stderr)
    injector = DivergenceInjector(name_prefix)
    config = stream.train_model(seed, *overrides).model.config  # Its learning rate is set, so nothing is selected.
    run = dlfm.train(config, stream.logs[seed], callback=injector.handle_event, executor=injector.train_members)
    if not injector.has_injected:
        raise RuntimeError(f"Cycle {DIVERGENT_CYCLE} had no member whose name starts with '{name_prefix}'.")
    return stream.compute_losses_by_third(seed, run.progressive)[2]


def measure_train_command(stream: Stream, seed: int, *overrides: str) -> RunMeasurement:
    """Run `dlfm train` on `stream` with `seed` and `overrides`, in a separate process."""
    print(stream.name, seed, *overrides, file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        config = stream.create_config(seed, f"data.train={stream.path}", "train.keep_predictions=true", *overrides)
        (directory / "config.yaml").write_text(dump_config(config), "utf-8")
        result = run_dlfm("train", directory / "config.yaml", "--out", directory / "run")
        summary = json.loads((directory / "run/summary.json").read_text("utf-8"))
        probabilities = pyarrow.csv.read_csv(directory / "run/progressive.csv")["pctr"].to_numpy()
    loss = stream.compute_losses_by_third(seed, probabilities)[2]
    return RunMeasurement(loss, result.seconds, result.peak_mib, summary["estimated_bytes"] / 2**20)


def measure_tuning(stream: Stream) -> None:
    """Print how much of the LogLoss gap between a low and the default learning rate tuning recovers on `stream`."""
    cases = {
        "OFFSET": ("model.kind=offset", GREEDY, POPULATION),
        "FFM": ("model.kind=ffm", GREEDY, POPULATION),
        "OFFSET, uniform; tuning only": ("model.kind=offset", "search.strategy=none", "search.tune_only=true"),
    }
    rows = []
    for name, (kind, without_tuning, with_tuning) in cases.items():
        variants = [(without_tuning,), (without_tuning, LOW_LEARNING_RATE), (with_tuning, LOW_LEARNING_RATE)]
        losses = [[measure_stream_loss(stream, seed, kind, *variant) for variant in variants] for seed in SEEDS]
        mean_losses = [f"{fmean(variant_losses):.4f}" for variant_losses in zip(*losses, strict=True)]
        recovered_fractions = [
            f"{(low_rate_loss - tuned_loss) / (low_rate_loss - default_loss):.0%}"
            for default_loss, low_rate_loss, tuned_loss in losses
        ]
        rows.append([name, *mean_losses, ", ".join(recovered_fractions)])
    header = ["", "Defaults", "Learning rate 0.005", "Population from 0.005", "Gap recovered, by seed"]
    print_table("Tuning", header, rows)


def compare_with_greedy(streams: list[Stream]) -> None:
    """Print the lift, time and memory of both strategies at budget 0.5 on `streams`, from alternating runs."""
    rows = []
    for stream, kind in product(streams, ("offset", "ffm")):
        overrides = (f"model.kind={kind}", "search.budget=0.5")
        pairs = [
            [measure_train_command(stream, seed, *overrides, strategy) for strategy in (GREEDY, POPULATION)]
            for seed in SEEDS
        ]
        runs_by_strategy = list(zip(*pairs, strict=True))
        rows.append(
            [
                f"{stream.name}, {kind.upper()}",
                " / ".join(f"{fmean(run.loss for run in runs):.4f}" for runs in runs_by_strategy),
                ", ".join(f"{1 - population_run.loss / greedy_run.loss:+.2%}" for greedy_run, population_run in pairs),
                " / ".join(f"{median(run.seconds for run in runs):,.0f}" for runs in runs_by_strategy),
                " / ".join(f"{median(run.peak_mib for run in runs):,.0f}" for runs in runs_by_strategy),
                " / ".join(f"{median(run.estimated_mib for run in runs):,.0f}" for runs in runs_by_strategy),
            ]
        )
    header = ["", "LogLoss", "Population's lift, by seed", "Seconds", "Peak MiB", "Estimated MiB"]
    print_table("Greedy / population", header, rows)


def measure_divergence(stream: Stream) -> None:
    """Print the relative change in the LogLoss of `stream` that one injected divergence causes."""
    cases = {
        "Population, the incumbent": (POPULATION, "incumbent"),
        "Population, the latest past winner": (POPULATION, "winner"),
        "Greedy, its one model": (GREEDY, "incumbent"),
    }
    rows = []
    for name, (strategy, name_prefix) in cases.items():
        changes = []
        for seed in SEEDS:
            loss = measure_loss_with_divergence(stream, seed, name_prefix, "model.kind=offset", strategy)
            changes.append(loss / measure_stream_loss(stream, seed, "model.kind=offset", strategy) - 1)
        rows.append([name, ", ".join(f"{change:+.3%}" for change in changes)])
    print_table("Divergence", ["Made to diverge", "Change in stream LogLoss, by seed"], rows)


def main() -> None:
    """Run the selected benchmarks whose data is available."""
    parser = create_stream_parser(__doc__)
    parser.add_argument("--only", choices=["tuning", "greedy", "divergence"])
    arguments = parser.parse_args()
    if arguments.only in (None, "greedy") and (streams := load_real_streams(arguments)):
        compare_with_greedy(streams)
    if arguments.only in (None, "tuning"):
        measure_tuning(create_simulated_stream())
    if arguments.only in (None, "divergence"):
        measure_divergence(create_simulated_stream())


if __name__ == "__main__":
    main()
