"""The size of exported models, and the latency of ranking.

python benchmarks/serving.py --movielens DIRECTORY --ebnerd DIRECTORY [--only ranking|export|features]
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

import dlfm_jax as dlfm
from dlfm_jax.data import write_table

from commands import run_dlfm
from streams import SIMULATOR_SETTINGS, Stream, create_simulated_stream, create_stream_parser, load_real_streams
from tables import format_median, print_table

AD_COUNTS = (1_000, 100_000)
TOP_COUNT = 10
ROUND_COUNT = 5
REQUESTS_PER_ROUND = 200
TRAINING_ROWS = 1_000_000
REQUEST_ROWS = 100_000
SIZE_OVERRIDES = {
    "uniform": ("search.strategy=none", "search.budget=1"),
    "budget 0.5": ("search.strategy=greedy", "search.budget=0.5"),
}
_DEFAULT_MARKETPLACE = dlfm.Marketplace()
_AD_ID_ATTRIBUTE = replace(_DEFAULT_MARKETPLACE.ad[0], size=max(AD_COUNTS), skew=0.8)
MARKETPLACE = replace(_DEFAULT_MARKETPLACE, ad=(_AD_ID_ATTRIBUTE, *_DEFAULT_MARKETPLACE.ad[1:]))
USER_FIELDS = [attribute.name for attribute in MARKETPLACE.user]


@cache
def get_log() -> pa.Table:
    """Return the simulated log: `TRAINING_ROWS` rows for training, followed by the rows that serve as requests."""
    return dlfm.simulate(TRAINING_ROWS + REQUEST_ROWS, 0, MARKETPLACE)


@cache
def train_serving_model(kind: str, size_name: str) -> dlfm.TrainedModel:
    """Train the model `kind` with `SIZE_OVERRIDES[size_name]`, and keep only its live weights, as a server does."""
    config = dlfm.load_config(SIMULATOR_SETTINGS | {"model.kind": kind}, SIZE_OVERRIDES[size_name])
    model = dlfm.train(config, get_log()[:TRAINING_ROWS]).model
    return dlfm.TrainedModel.from_inference_model(model.to_inference_model())


def create_ads(ad_count: int) -> pa.Table:
    """Return the ads 0 to `ad_count` - 1 with random bids. Some of them do not occur in the training rows."""
    rng = np.random.default_rng(0)
    other_fields = {attribute.name: rng.integers(0, attribute.size, ad_count) for attribute in MARKETPLACE.ad[1:]}
    return pa.table({"ad": np.arange(ad_count), **other_fields, "bid": rng.lognormal(-0.7, 0.5, ad_count).round(2)})


def measure_latencies(handle_request: Callable[..., object], requests: Sequence[object]) -> list[float]:
    """Return the milliseconds that `handle_request` takes for each of `requests`, after one warm-up call."""
    time.sleep(0.2)  # Lets the spin-waiting threads of the previous measurement stop.
    handle_request(requests[0])
    timestamps = [time.perf_counter()]
    for request in requests:
        handle_request(request)
        timestamps.append(time.perf_counter())
    return (1000 * np.diff(timestamps)).tolist()


def rank_with_numpy(
    ad_vectors: Float[np.ndarray, "length ads"], user_vector: Float[np.ndarray, " length"]
) -> Int[np.ndarray, " top"]:
    """Return the indices of the `ad_vectors` that have the highest dot products with `user_vector`.

    This baseline uses the faster of the two memory layouts, and omits encoding, the sigmoid, bids and prices.
    """
    scores = user_vector @ ad_vectors
    top_indices = np.argpartition(scores, -TOP_COUNT)[-TOP_COUNT:]
    return top_indices[np.argsort(-scores[top_indices])]


def time_ranking_round(ranker: dlfm.Ranker, ads: pa.Table, round_index: int) -> dict[str, list[float]]:
    """Return the latencies of `ranker` and of two baselines by method, for `ads` and the users of `round_index`."""
    first_row = TRAINING_ROWS + round_index * REQUESTS_PER_ROUND
    users = get_log().slice(first_row, REQUESTS_PER_ROUND).select(USER_FIELDS).to_pylist()
    ad_vectors = np.hstack(ranker.inventory.pages)[:-1]  # The last row only adds the user's offset.
    user_ad_tables = [
        pa.table({**{name: np.full(len(ads), user[name]) for name in USER_FIELDS}, **ads.to_pydict()})
        for user in users[:3]
    ]
    user_vectors = list(ad_vectors.T[:REQUESTS_PER_ROUND].copy())
    return {
        "rank": measure_latencies(partial(ranker.rank, top=TOP_COUNT), users),
        "numpy": measure_latencies(partial(rank_with_numpy, ad_vectors), user_vectors),
        "predict": measure_latencies(partial(dlfm.predict, ranker.model), user_ad_tables),
    }


def measure_ranking() -> None:
    """Print the latency of ranking one user, with a new user in each request. The methods alternate in rounds."""
    rows = []
    for kind, ad_count in product(("offset", "ffm", "fm"), AD_COUNTS):
        ads = create_ads(ad_count)
        rankers = {size_name: dlfm.Ranker(train_serving_model(kind, size_name), ads) for size_name in SIZE_OVERRIDES}
        latencies: dict[tuple[str, str], list[list[float]]] = {}
        for round_index, (size_name, ranker) in product(range(ROUND_COUNT), rankers.items()):
            for method, round_latencies in time_ranking_round(ranker, ads, round_index).items():
                latencies.setdefault((size_name, method), []).append(round_latencies)
        round_medians = {key: np.median(rounds, axis=1) for key, rounds in latencies.items()}
        for size_name, ranker in rankers.items():
            rank_medians = round_medians[size_name, "rank"]
            speedups_over_uniform = round_medians["uniform", "rank"] / rank_medians
            rows.append(
                [
                    f"{kind.upper()}, {size_name}",
                    f"{ad_count:,} × {len(ranker.inventory.pages[0]) - 2}",
                    "{:.2f} / {:.2f}".format(*np.percentile(latencies[size_name, "rank"], [50, 99])),
                    "{:.2f} / {:.2f}".format(*np.percentile(latencies[size_name, "numpy"], [50, 99])),
                    format_median(rank_medians / round_medians[size_name, "numpy"], ".2f"),
                    format_median(round_medians[size_name, "predict"] / rank_medians, ".0f"),
                    "" if size_name == "uniform" else format_median(speedups_over_uniform, ".2f"),
                ]
            )
    header = ["", "Ads × length", "`rank`, ms", "Bare NumPy, ms", "Its time, as a multiple of NumPy's"]
    print_table("Ranking", [*header, "Its speed, of `predict`'s", "Of the uniform model's"], rows)


def time_ranker_operations(directory: Path) -> None:
    """Print the time of the other `Ranker` operations for OFFSET at budget 0.5, with temporary files in `directory`."""
    model = train_serving_model("offset", "budget 0.5")
    columns = []
    for ad_count in AD_COUNTS:
        ads = create_ads(ad_count)
        users = get_log().slice(TRAINING_ROWS, 10_000).select(USER_FIELDS)
        ranker = dlfm.Ranker(model, ads)
        is_eligible = np.arange(ad_count) % 2 == 0
        operations = {
            "Making a ranker, with compiling": partial(dlfm.Ranker, model, ads),
            "One user, as a table": partial(ranker.rank, users[:1], TOP_COUNT),
            "One user, with a mask and a reserve": partial(
                ranker.rank, users[:1].to_pylist()[0], TOP_COUNT, eligible=is_eligible, reserve=0.2
            ),
            "1,000 users": partial(ranker.rank, users[:1000], TOP_COUNT),
            "Adding 100 ads": partial(ranker.with_ads, ads[:100]),
            "Changing 100 bids": partial(ranker.with_bids, np.arange(100), 1.0),
        }
        column = {
            name: median(measure_latencies(lambda function: function(), [operation] * 5))
            for name, operation in operations.items()
        }
        dlfm.export(model, directory / "served.safetensors")
        write_table(users, directory / "users.csv")
        write_table(ads, directory / "ads.csv")
        options = ("--users", "users.csv", "--ads", "ads.csv", "--top", TOP_COUNT, "--out", "ranked.csv")
        result = run_dlfm("rank", "served.safetensors", *options, directory=directory)
        columns.append(column | {"`dlfm rank` for 10,000 users": 1000 * result.seconds})
    rows = [[name, *(f"{column[name]:,.2f}" for column in columns)] for name in columns[0]]
    print_table("Milliseconds", ["", *(f"{ad_count:,} ads" for ad_count in AD_COUNTS)], rows)


def measure_exports(directory: Path, streams: list[Stream]) -> None:
    """Export models trained on the first 90% of `streams` to `directory`. Print their size and LogLoss on the rest."""
    cases = {
        "OFFSET, budget 0.5": ("model.kind=offset", *SIZE_OVERRIDES["budget 0.5"]),
        "FFM, budget 0.5": ("model.kind=ffm", *SIZE_OVERRIDES["budget 0.5"]),
        "FM k=20, FTRL": ("model.kind=fm", "model.k=20", "optimizer.name=ftrl"),
    }
    export_path = directory / "served.safetensors"
    rows = []
    for stream, (name, overrides) in product(streams, cases.items()):
        log = stream.logs[0]
        training_row_count = len(log) * 9 // 10
        model = dlfm.train(stream.create_config(0, *overrides), log[:training_row_count]).model
        sizes = {}
        losses = {}
        for dtype in ("float32", "float16", "int8"):
            sizes[dtype] = dlfm.export(model, export_path, dtype)["weight_bytes"]
            losses[dtype] = dlfm.evaluate(export_path, log[training_row_count:])["logloss"]
        uniform_config = stream.create_config(0, *overrides, *SIZE_OVERRIDES["uniform"], "optimizer.name=adagrad")
        uniform_export = dlfm.export(dlfm.train(uniform_config, log[:training_row_count]).model, export_path)
        rows.append(
            [
                f"{stream.name}, {name}",
                f"{sizes['float32']:,}",
                f"{sizes['float32'] / uniform_export['weight_bytes']:.1%}",
                *(
                    f"{sizes[dtype] / sizes['float32']:.1%}, {losses[dtype] / losses['float32'] - 1:+.4%}"
                    for dtype in ("float16", "int8")
                ),
            ]
        )
    print_table("Exports", ["", "float32, bytes", "Of the uniform model's", "float16", "int8"], rows)


def main() -> None:
    """Run the selected benchmarks, one at a time."""
    parser = create_stream_parser(__doc__)
    parser.add_argument("--only", choices=["ranking", "export", "features"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.only in (None, "ranking"):
            measure_ranking()
        if arguments.only in (None, "features"):
            time_ranker_operations(Path(directory))
        if arguments.only in (None, "export"):
            measure_exports(Path(directory), [*load_real_streams(arguments), create_simulated_stream()])


if __name__ == "__main__":
    main()
