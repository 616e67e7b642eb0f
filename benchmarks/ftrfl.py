"""FM with FTRL against FM with SGD, and the baseline models that the papers name.

python benchmarks/ftrfl.py --movielens DIRECTORY --ebnerd DIRECTORY [--plot docs/figures/sparsity.svg]
"""

from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import dlfm_jax as dlfm
from dlfm_jax.storage.packing import pack

from streams import SEEDS, Stream, create_stream_parser, load_real_streams
from tables import print_table

FM = ("model.kind=fm", "model.k=20")
FTRL = "optimizer.name=ftrl"
SGD = "optimizer.name=sgd"
L1_PENALTIES = (0, 0.03, 0.1, 0.3, 0.6, 1, 2, 4)
SGD_LEARNING_RATES = (0.0003, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.01)
CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"


class StreamResult(NamedTuple):
    """The result of one configuration on a stream.

    Attributes:
        loss: The mean stream LogLoss over the seeds.
        sparsity: The mean of `compute_sparsity`.
        parameter_count: The mean number of parameters.
        has_diverged: Whether any seed's learning rate was lowered after a divergence.
    """

    loss: float
    sparsity: float
    parameter_count: float
    has_diverged: bool


@cache
def measure_model(stream: Stream, *overrides: str) -> StreamResult:
    """Train with `overrides` for one pass over `stream`, once for each seed."""
    runs = [stream.train_model(seed, *overrides) for seed in SEEDS]
    losses = [stream.compute_losses_by_third(seed, run.progressive)[2] for seed, run in zip(SEEDS, runs, strict=True)]
    return StreamResult(
        loss=fmean(losses),
        sparsity=fmean(compute_sparsity(run.model) for run in runs),
        parameter_count=fmean(run.summary["parameters"] for run in runs),
        has_diverged=any(run.model.tuned_settings for run in runs),
    )


def compute_sparsity(model: dlfm.TrainedModel) -> float:
    """Return the fraction of zeros in the weights of `model`, without fallback rows or an unused linear column."""
    arrays = pack(model.state)
    first_column = 0 if model.config.model.linear else 1
    weights = [arrays[f"fields/{index}/weights"][1:, first_column:].ravel() for index in range(len(model.fields))]
    return float(np.mean(np.concatenate(weights) == 0))


def compare_with_sgd(stream: Stream) -> None:
    """Print FTRL against SGD on `stream`. SGD's learning rate is selected on the scored rows, which favours SGD."""
    rows = []
    for name, overrides in {"FM": (), "Pairs alone": ("model.linear=false", "model.bias=false")}.items():
        sgd_results = {
            rate: measure_model(stream, *FM, *overrides, SGD, f"optimizer.learning_rate={rate}")
            for rate in SGD_LEARNING_RATES
        }
        best_rate, sgd_result = min(sgd_results.items(), key=lambda item: item[1].loss)
        ftrl_result = measure_model(stream, *FM, *overrides, FTRL)
        rate_cell = f"{best_rate}, lowered after diverging" if sgd_result.has_diverged else str(best_rate)
        rows.append(
            [name, f"{ftrl_result.loss:.4f}", f"{ftrl_result.sparsity:.0%}", f"{sgd_result.loss:.4f}", rate_cell]
        )
    print_table(f"FM k=20 on {stream.name}", ["", "FTRL", "Its zeros", "SGD", "Its best learning rate"], rows)


def evaluate_shipped_configs(stream: Stream) -> None:
    """Print the results of the paper's set-up on `stream`, with early stopping on the last fifth of the rows."""
    column_overrides = [f"{key}={value}" for key, value in stream.column_settings.items()]
    rows = []
    for file_name in ("ftrfl.yaml", "fm_sgd.yaml"):
        run = dlfm.train(dlfm.load_config(CONFIG_DIRECTORY / file_name, column_overrides), stream.logs[0])
        metrics = [f"{run.summary['valid'][metric]:.4f}" for metric in ("logloss", "auc")]
        rows.append([f"`{file_name}`", *metrics, str(run.summary["best_epoch"]), f"{compute_sparsity(run.model):.0%}"])
    print_table(f"The configs on {stream.name}", ["", "Validation LogLoss", "AUC", "Best epoch", "Zeros"], rows)


def plot_sparsity(stream: Stream, output_path: Path) -> None:
    """Plot the LogLoss on `stream` against sparsity for each of `L1_PENALTIES`, and save it to `output_path`."""
    results = [measure_model(stream, *FM, FTRL, f"optimizer.l1={l1}") for l1 in L1_PENALTIES]
    sgd_loss = min(
        measure_model(stream, *FM, SGD, f"optimizer.learning_rate={rate}").loss for rate in SGD_LEARNING_RATES
    )
    zero_percentages = [100 * result.sparsity for result in results]
    losses = [result.loss for result in results]
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(zero_percentages, losses, "o-", label="FTRL, by λ₁")
    for l1, zero_percentage, loss in zip(L1_PENALTIES, zero_percentages, losses, strict=True):
        axes.annotate(f"{l1:g}", (zero_percentage, loss), (-6, 7), textcoords="offset points", ha="center")
    axes.axhline(sgd_loss, color="tab:red", linestyle="--", label="SGD at its best step, with no zeros")
    axes.set(
        xlabel="Weights of seen values that are zero (%)", ylabel="Stream LogLoss", title=f"FM k=20, {stream.name}"
    )
    axes.legend(loc="center left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(output_path, metadata={"Date": None, "Creator": None})


def compare_baselines(streams: list[Stream]) -> None:
    """Print each baseline model on `streams` at the default k=4, and at k=16, where FmFM's PCA removes more."""
    models: dict[str, tuple[str, ...]] = {"LR": ("model.kind=lr",)}
    for k, name in product((4, 16), ("FM", "FwFM", "FmFM")):
        models[f"{name} k={k}"] = (f"model.kind={name.lower()}", f"model.k={k}")
    rows = []
    for name, overrides in models.items():
        row = [name]
        for stream in streams:
            result = measure_model(stream, *overrides)
            row += [f"{result.loss:.4f}", f"{result.parameter_count:,.0f}"]
        rows.append(row)
    print_table("Baselines", ["", *(title for stream in streams for title in (stream.name, "Parameters"))], rows)


def main() -> None:
    """Run the benchmarks whose data is available."""
    parser = create_stream_parser(__doc__)
    parser.add_argument("--plot", type=Path, help="the output file for the plot of LogLoss against sparsity")
    arguments = parser.parse_args()
    streams = load_real_streams(arguments)
    if arguments.ebnerd:
        ebnerd_stream = streams[-1]
        compare_with_sgd(ebnerd_stream)
        evaluate_shipped_configs(ebnerd_stream)
        if arguments.plot:
            plot_sparsity(ebnerd_stream, arguments.plot)
    if streams:
        compare_baselines(streams)


if __name__ == "__main__":
    main()
