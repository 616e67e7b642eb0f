"""Other click models, each tuned on the last training rows, trained again on all of them, and scored on later rows."""

import string
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import lightgbm
import numpy as np
import polars as pl
from jaxtyping import Float, Int
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from commands import run_command

_VALIDATION_FRACTION = 0.2
_MAX_EPOCHS = 20
_L2_PENALTIES = (300, 100, 30, 10, 3, 1, 0.3)
_VW_STEPS = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_LIBFFM_LOSS_PATTERN = r"^ +(\d+) +[\d.]+ +([\d.]+) +[\d.]+$"


class Rows(NamedTuple):
    """Encoded rows.

    Attributes:
        labels: 1 for a click, and 0 otherwise.
        ids: Each field's category, numbered from 0. A count x above 2 is in the category ⌊ln(x)²⌋.
        features: `ids` with the counts themselves, for a model that splits on numbers.
    """

    labels: Int[np.ndarray, " rows"]
    ids: Int[np.ndarray, "rows fields"]
    features: Float[np.ndarray, "rows fields"]

    def slice_rows(self, start: int, stop: int | None = None) -> Self:
        """Return the rows from `start` to `stop`."""
        return type(self)(self.labels[start:stop], self.ids[start:stop], self.features[start:stop])


class Problem(NamedTuple):
    """The input of every peer.

    Attributes:
        past: The training rows.
        future: The later rows.
        id_offsets: The first index of each field among all categories, and then their number.
        categorical_indices: The fields that are not counts.
    """

    past: Rows
    future: Rows
    id_offsets: Int[np.ndarray, " fields+1"]
    categorical_indices: list[int]

    @classmethod
    def from_frames(cls, past: pl.DataFrame, future: pl.DataFrame, count_columns: list[str]) -> Self:
        """Encode two tables, which have the column `label` and one column for each field."""
        frame = pl.concat([past, future])
        fields = frame.drop("label")
        counts = pl.col(count_columns).cast(pl.Float64)
        categories = fields.with_columns(pl.when(counts > 2).then((counts.log() ** 2).floor() + 3).otherwise(counts))
        ids = categories.select(pl.all().cast(pl.String).fill_null("").rank("dense").cast(pl.Int32) - 1)
        features = ids.with_columns(fields.select(counts)).to_numpy().astype(np.float32)
        rows = Rows(frame["label"].cast(pl.Int8).to_numpy(), ids.to_numpy(), features)
        categorical_indices = [index for index, name in enumerate(fields.columns) if name not in count_columns]
        id_offsets = np.cumulative_sum(rows.ids.max(axis=0) + 1, include_initial=True)
        return cls(rows.slice_rows(0, len(past)), rows.slice_rows(len(past)), id_offsets, categorical_indices)

    def split_past(self) -> tuple[Rows, Rows]:
        """Return the training rows and the validation rows for tuning."""
        boundary = round(len(self.past.labels) * (1 - _VALIDATION_FRACTION))
        return self.past.slice_rows(0, boundary), self.past.slice_rows(boundary)


def measure_logistic_regression(problem: Problem) -> float:
    """Return the LogLoss of scikit-learn's logistic regression on one-hot fields, with a tuned L2 penalty."""

    def encode_one_hot(rows: Rows) -> sparse.csr_array:
        indices = (rows.ids + problem.id_offsets[:-1]).astype(np.int32)
        row_starts = np.arange(0, indices.size + 1, indices.shape[1], dtype=np.int32)
        shape = (len(indices), problem.id_offsets[-1])
        return sparse.csr_array((np.ones(indices.size), indices.ravel(), row_starts), shape=shape)

    model = LogisticRegression(solver="newton-cg", tol=1e-5, warm_start=True)

    def compute_loss(penalty: float, train: Rows, test: Rows) -> float:
        model.set_params(alpha=penalty).fit(encode_one_hot(train), train.labels)
        return log_loss(test.labels, model.predict_proba(encode_one_hot(test)))

    _, penalty = _find_first_minimum(_L2_PENALTIES, lambda value: compute_loss(value, *problem.split_past()))
    return compute_loss(penalty, problem.past, problem.future)


def measure_lightgbm(problem: Problem) -> float:
    """Return the LogLoss of LightGBM, with tuned numbers of leaves and trees and a tuned penalty on category splits."""

    def create_dataset(rows: Rows, **options: Any) -> lightgbm.Dataset:
        return lightgbm.Dataset(rows.features, rows.labels, categorical_feature=problem.categorical_indices, **options)

    train, valid = problem.split_past()
    train_set = create_dataset(train, params={"verbose": -1})
    valid_set = create_dataset(valid, reference=train_set)
    results = []
    for leaf_count, smoothing in product((7, 63), (10, 100)):
        parameters = {"objective": "binary", "num_leaves": leaf_count, "cat_smooth": smoothing, "cat_l2": smoothing}
        parameters |= {"colsample_bynode": 0.5, "verbose": -1}
        callbacks: list[Any] = [lightgbm.early_stopping(10, verbose=False)]
        booster = lightgbm.train(parameters, train_set, 300, [valid_set], callbacks=callbacks)
        results.append((booster.best_score["valid_0"]["binary_logloss"], booster.best_iteration, parameters))
    _, tree_count, parameters = min(results, key=lambda result: result[0])
    booster = lightgbm.train(parameters, create_dataset(problem.past), tree_count)
    return log_loss(problem.future.labels, booster.predict(problem.future.features))


def measure_libffm(problem: Problem, ffm_train: Path, directory: Path) -> float:
    """Return the LogLoss of libffm with k=4, and a tuned step size, L2 penalty and number of epochs."""
    for name, rows in _name_splits(problem).items():
        indices = pl.DataFrame(rows.ids + problem.id_offsets[:-1])
        tokens = [pl.format(f"{field}:{{}}:1", name).alias(name) for field, name in enumerate(indices.columns)]
        _write_lines(indices.select(pl.Series("label", rows.labels), *tokens), directory / f"{name}.ffm")

    def train_model(train: str, test: str, *options: object) -> list[tuple[float, int]]:
        result = run_command(ffm_train, *options, "-p", f"{test}.ffm", f"{train}.ffm", "model.ffm", directory=directory)
        return [(float(match[2]), int(match[1])) for _, match in result.find_matches(_LIBFFM_LOSS_PATTERN)]

    _, epoch_count, step, penalty = min(
        (
            *min(train_model("train", "valid", "-r", step, "-l", penalty, "-t", _MAX_EPOCHS, "--auto-stop")),
            step,
            penalty,
        )
        for step, penalty in product((0.05, 0.2), (2e-5, 2e-4))
    )
    loss, _ = train_model("past", "future", "-r", step, "-l", penalty, "-t", epoch_count)[-1]
    return loss


def measure_vw(problem: Problem, vw_command: list[str], directory: Path) -> float:
    """Return the LogLoss of Vowpal Wabbit after one pass, with a tuned step size and with or without all pairs."""
    for name, rows in _name_splits(problem).items():
        ids = pl.DataFrame(rows.ids)
        namespaces = zip(string.ascii_letters, ids.columns, strict=False)
        tokens = [pl.format(f"|{letter} v{{}}", name).alias(name) for letter, name in namespaces]
        _write_lines(ids.select(pl.Series("label", 2 * rows.labels - 1), *tokens), directory / f"{name}.vw")

    def compute_loss(train: str, test: str, step: float, pairs: tuple[str, ...]) -> float:
        command = (*vw_command, "--loss_function", "logistic")
        run_command(*command, "-d", f"{train}.vw", "-b", 24, "-l", step, *pairs, "-f", "model.vw", directory=directory)
        result = run_command(*command, "-d", f"{test}.vw", "-t", "-i", "model.vw", directory=directory)
        return result.parse_number(r"^average loss = ([0-9.]+)")

    _, step, pairs = min(
        (*_find_first_minimum(_VW_STEPS, partial(compute_loss, "train", "valid", pairs=pairs)), pairs)
        for pairs in ((), ("-q", "::"))
    )
    return compute_loss("past", "future", step, pairs)


def _name_splits(problem: Problem) -> dict[str, Rows]:
    """Return the four sets of rows of `problem` by the stem of their file."""
    train, valid = problem.split_past()
    return {"train": train, "valid": valid, "past": problem.past, "future": problem.future}


def _write_lines(tokens: pl.DataFrame, path: Path) -> None:
    """Write each row of `tokens` to `path`, with spaces between its cells."""
    tokens.write_csv(path, include_header=False, separator=" ", quote_style="never")


def _find_first_minimum(values: Iterable[float], compute_loss: Callable[[float], float]) -> tuple[float, float]:
    """Try `values` in order until `compute_loss` rises. Return the lowest loss and its value."""
    results: list[tuple[float, float]] = []
    for value in values:
        results.append((compute_loss(value), value))
        if results[-1] > min(results):
            break
    return min(results)
