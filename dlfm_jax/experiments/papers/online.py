"""A simulated online test with second-price auctions (DLFM paper, VI-B and Figure 6).

The models train on the first half of the log. On each following day, they serve the same requests and then train on
that day's logged rows. Unlike in the paper's test, the ads that they select do not affect the log.

CTR is the mean click probability of the selected ads, and CPM is the expected revenue of 1,000 requests.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from jaxtyping import Float64

from dlfm_jax.data import ColumnRoles, Log
from dlfm_jax.data.cells import TEXT
from dlfm_jax.data.simulator import Simulator
from dlfm_jax.data.splits import Split
from dlfm_jax.errors import DlfmError
from dlfm_jax.experiments.papers.results import (
    LIFT_FORMAT,
    METRIC_FORMAT,
    Estimate,
    EstimateTable,
    ExperimentResult,
    plot_lifts,
    tabulate_lifts,
)
from dlfm_jax.experiments.papers.runner import ExperimentRunner, RunSpec
from dlfm_jax.inference import predict
from dlfm_jax.report.figures import format_label
from dlfm_jax.serving import BID_COLUMN, Ranker
from dlfm_jax.serving.auction import AD_ROW_COLUMN, USER_ROW_COLUMN
from dlfm_jax.storage import TrainedModel

CAPTION_TEMPLATE = (
    "SIMULATED: no ad was shown to anyone. Clicks are the expected ones by {click_model}. "
    "The paper's real test has +2.15% in CTR and +1.46% in CPM."
)

_MEASURE_FORMATS = {"CTR": METRIC_FORMAT, "CPM": ".1f"}
"""The format of each measure, in the order in which `_simulate_day` returns them."""

_REFERENCE_MODEL_NAME = "the judge"
"""The name of the reference model in progress messages, after its key in the experiment file."""

type ClickModel = Callable[[pa.Table, float], Float64[np.ndarray, " rows"]]
"""Maps (user, ad) rows and the elapsed fraction of the log to the click probabilities that score the auctions."""


def run_online_experiment(runner: ExperimentRunner) -> ExperimentResult:
    """Compare the CTR and CPM of each arm with those of the first.

    Args:
        runner: The runner of the experiment.

    Returns:
        The mean CTR and CPM of each arm with their lifts, and the lifts by day.

    Raises:
        DlfmError: If there is only one arm, `data.ad` is empty, or the log has a token format such as libffm.
    """
    seeds = runner.config.seeds
    day_boundaries = np.linspace(0.5, 1, runner.config.day_count + 1).tolist()
    runs_by_name = runner.train_arms({"data.window": [0, 0.5]})
    baseline_name, *other_names = runs_by_name
    first_model = runs_by_name[baseline_name][0].model
    if not other_names or not first_model.config.data.ad or runner.open_training_log(seeds[0], first_model).has_tokens:
        raise DlfmError("The online test needs two arms or more, data.ad, and a log that is a table.")
    click_models = _create_click_models(runner)
    daily_measures = []
    for window in pairwise(day_boundaries):
        measures_by_seed = []
        for seed_index, seed in enumerate(seeds):
            models = [runs[seed_index].model for runs in runs_by_name.values()]
            measures_by_seed.append(_simulate_day(runner, seed, models, click_models[seed_index], window))
        daily_measures.append(measures_by_seed)
        if window[1] < 1:
            settings = {variant.name: variant.settings | {"data.window": window} for variant in runner.config.variants}
            runs_by_name = runner.train_models(
                {name: [RunSpec(settings[name], run.model) for run in runs] for name, runs in runs_by_name.items()}
            )

    table: EstimateTable = {name: {} for name in runs_by_name}
    curves_by_measure = {}
    values_by_measure = np.transpose(daily_measures, (3, 2, 1, 0))  # Shape: (measures, arms, seeds, days).
    for (measure, format_spec), values in zip(_MEASURE_FORMATS.items(), values_by_measure, strict=True):
        curves_by_measure[f"{measure} lift"] = dict(zip(other_names, values[1:] / values[0] - 1, strict=True))
        means = values.mean(axis=2)
        for name, arm_means in zip(runs_by_name, means, strict=True):
            table[name][measure] = Estimate(arm_means.tolist(), format_spec)
            table[name][f"{measure} lift"] = Estimate((arm_means / means[0] - 1).tolist(), LIFT_FORMAT)
    row_counts = np.array(day_boundaries[1:]) * len(runner.open_training_log(seeds[0], first_model))
    if runner.is_simulated:
        caption = CAPTION_TEMPLATE.format(click_model="the true probabilities")
    else:
        caption = CAPTION_TEMPLATE.format(click_model="a larger model trained on the whole log, which may be wrong")
    figure = plot_lifts(row_counts, curves_by_measure, f"Simulated online test, over {format_label(baseline_name)}")
    return ExperimentResult(caption, table, {"lift": figure}, {"lift": tabulate_lifts(row_counts, curves_by_measure)})


def _create_click_models(runner: ExperimentRunner) -> list[ClickModel]:
    """Return a click model for each seed of `runner`: its simulator, or a reference model trained on the whole log."""
    if runner.is_simulated:
        return [partial(_compute_true_probabilities, runner.get_simulator(seed)) for seed in runner.config.seeds]
    runs_by_name = runner.train_models({_REFERENCE_MODEL_NAME: RunSpec(runner.config.reference_settings)})
    return [partial(_predict_probabilities, run.model) for run in runs_by_name[_REFERENCE_MODEL_NAME]]


def _compute_true_probabilities(
    simulator: Simulator, rows: pa.Table, elapsed_fraction: float
) -> Float64[np.ndarray, " rows"]:
    """Return the click probabilities of `rows` in `simulator`, at `elapsed_fraction` of the log."""
    values = {name: rows[name].cast(pa.int64()).to_numpy() for name in simulator.fields}
    return simulator.compute_probabilities(values, np.full(len(rows), elapsed_fraction))


def _predict_probabilities(
    model: TrainedModel, rows: pa.Table, elapsed_fraction: float
) -> Float64[np.ndarray, " rows"]:
    """Return the predictions of `model` for `rows`, which do not depend on `elapsed_fraction`."""
    return predict(model, rows)


def _simulate_day(
    runner: ExperimentRunner,
    seed: int,
    models: list[TrainedModel],
    click_model: ClickModel,
    window: tuple[float, float],
) -> list[tuple[float, float]]:
    """Return the CTR and CPM of each of `models` under `click_model`, on requests from `window` of the log of `seed`.

    The inventory is the distinct ads of the sampled requests. Each request has a random subset of eligible ads.
    """
    log = runner.open_training_log(seed, models[0])
    data_config = models[0].config.data
    rng = np.random.default_rng([seed, int(1e6 * window[0])])
    column_names = set(data_config.field_names)
    ad_fields = list(data_config.ad)
    if runner.is_simulated:  # The true probabilities depend on every simulated field, including unused ones.
        simulator = runner.get_simulator(seed)
        column_names.update(simulator.fields)
        ad_fields += [attribute.name for attribute in simulator.marketplace.ad]
    ad_fields = list(dict.fromkeys(ad_fields))
    if bid_column := log.get_name_if_present(BID_COLUMN):
        column_names.add(bid_column)
    requests = _sample_rows(log, sorted(column_names), window, runner.config.request_count)
    ads = _build_inventory(requests, ad_fields, rng)
    is_eligible = rng.random((len(requests), len(ads)), np.float32) < runner.config.candidate_count / len(ads)
    measures = []
    for model in models:
        winners = Ranker(model, ads).rank(requests, eligible=is_eligible)
        impressions = requests.take(winners[USER_ROW_COLUMN]).drop_columns(ad_fields)
        for name in ad_fields:
            impressions = impressions.append_column(name, ads[name].take(winners[AD_ROW_COLUMN]))
        click_probabilities = click_model(impressions, sum(window) / 2)
        ctr = float(click_probabilities.mean())
        cpm = 1000 * float(np.mean(click_probabilities * winners["price"].to_numpy()))
        measures.append((ctr, cpm))
    return measures


def _sample_rows(log: Log, column_names: list[str], window: tuple[float, float], row_count: int) -> pa.Table:
    """Return about `row_count` evenly spaced rows from `window` of `log`, with `column_names` as strings."""
    row_range = range(round(window[0] * len(log)), round(window[1] * len(log)))
    stride = max(len(row_range) // row_count, 1)
    tables = []
    for chunk, positions in Split("train", log, row_range).iterate_chunks(ColumnRoles()):
        row_indices = np.flatnonzero((positions - row_range.start) % stride == 0)
        columns = {name: chunk.get_column(name).to_arrow().take(row_indices).cast(TEXT) for name in column_names}
        tables.append(pa.table(columns))
    return pa.concat_tables(tables)


def _build_inventory(rows: pa.Table, ad_fields: list[str], rng: np.random.Generator) -> pa.Table:
    """Return the distinct `ad_fields` of `rows`, each with its first bid, or else a log-normal bid from `rng`."""
    index_column = ""  # The empty name cannot collide with a field's.
    indexed_rows = rows.select(ad_fields).append_column(index_column, pa.array(np.arange(len(rows))))
    first_indices = indexed_rows.group_by(ad_fields, use_threads=False).aggregate([(index_column, "min")]).columns[-1]
    ads = rows.take(first_indices).select(ad_fields)
    if BID_COLUMN in rows.column_names:
        bids = rows[BID_COLUMN].take(first_indices)
    else:
        bids = pa.array(rng.lognormal(-0.7, 0.5, len(ads)))
    return ads if BID_COLUMN in ad_fields else ads.append_column(BID_COLUMN, bids)
