"""Speed comparisons with libffm and Vowpal Wabbit. The programs run alternately, and each may use every core."""

import os
import re
import string
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.csv

from commands import (
    PROGRESS_PATTERN,
    PROGRESSIVE_LOSS_PATTERN,
    SELECTION_START_PATTERN,
    TEST_LOSS_PATTERN,
    CommandResult,
    compute_training_rate,
    run_command,
    run_dlfm,
)
from tables import format_median, format_ratios, print_table

FFM_OVERRIDES = ("model.kind=ffm", "model.k=4", "search.strategy=none", "train.batch_size=256")
MAX_EPOCHS = 20
TARGET_LOSS = 0.5221
"""libffm's best LogLoss on the MovieLens test rows."""

VW_MODEL_OPTIONS = {"lr": (), "fm": ("--rank", "4", "-q", "aa", "-l", "0.05", "--power_t", "0.5", "--initial_t", "1")}
"""`--rank` is the fastest of Vowpal Wabbit's three factorizations, and the only one that did not diverge."""

_LIBFFM_EPOCH_PATTERN = r"^ +\d+ +(?P<training_loss>[\d.]+) +(?:(?P<validation_loss>[\d.]+) +)?(?P<seconds>[\d.]+)$"
"""libffm's line for one epoch. `seconds` is the cumulative training time."""

_VW_LOSS_PATTERN = r"^average loss = ([0-9.]+)"


class Measurement(NamedTuple):
    """One program's pass over a log, followed by a prediction of the same log.

    Attributes:
        training_seconds: The time from the text file to a saved model.
        rows_per_second: The training throughput on encoded rows.
        loss: The progressive LogLoss.
        prediction_seconds: The time to predict the text file.
        peak_mib: The peak memory of training.
    """

    training_seconds: float
    rows_per_second: float
    loss: float
    prediction_seconds: float
    peak_mib: float


class LibffmEpoch(NamedTuple):
    """One epoch of libffm. The minimum is the first epoch to reach `TARGET_LOSS`, or else that with the lowest loss.

    Attributes:
        clipped_loss: The greater of `loss` and `TARGET_LOSS`.
        seconds: The cumulative training time.
        epoch: The epoch's number, from 1.
        loss: The test LogLoss.
    """

    clipped_loss: float
    seconds: float
    epoch: int
    loss: float


def count_fields(log_path: Path) -> int:
    """Count the fields of a log.

    Args:
        log_path: A libffm file with one token for each field.

    Returns:
        The number of tokens in the first row.
    """
    with log_path.open(encoding="ascii") as lines:
        return len(next(lines).split()) - 1


def copy_first_rows(log_path: Path, output_path: Path, row_count: int) -> Path:
    """Copy the start of a log.

    Args:
        log_path: A text file with one row on each line.
        output_path: The file to write.
        row_count: The maximum number of rows to copy.

    Returns:
        `output_path`.
    """
    with log_path.open("rb") as lines, output_path.open("wb") as output_file:
        output_file.writelines(islice(lines, row_count))
    return output_path


def compare_with_libffm(directory: Path, ffm_train: Path, log_paths: list[Path], run_count: int) -> None:
    """Print the speed of one pass and of a prediction: for libffm, for the same FFM k=4, and for dlfm's defaults.

    Args:
        directory: A directory for temporary files.
        ffm_train: libffm's `ffm-train` program. `ffm-predict` must be in the same directory.
        log_paths: libffm files.
        run_count: The number of repetitions.
    """
    rows = []
    for log_path in log_paths:
        # This warm-up compiles the kernels, if they are not cached.
        _measure_dlfm(directory, copy_first_rows(log_path, directory / "head.ffm", 1000))
        programs = {
            "libffm": partial(_measure_libffm, directory, ffm_train, log_path),
            "dlfm without search": partial(
                _measure_dlfm, directory, log_path, *FFM_OVERRIDES, "optimizer.learning_rate=0.05"
            ),
            "dlfm's defaults": partial(_measure_dlfm, directory, log_path),
        }
        # Shape: (runs, programs, fields of Measurement).
        measurements = np.array([[measure() for measure in programs.values()] for _ in range(run_count)])
        libffm_seconds, libffm_rates, _, libffm_prediction_seconds, _ = measurements[:, 0].T
        for index, name in enumerate(programs):
            seconds, rates, losses, prediction_seconds, peaks_mib = measurements[:, index].T
            rows.append(
                [
                    f"{count_fields(log_path)} fields, {name}",
                    format_median(seconds),
                    format_median(rates / 1000, ",.0f"),
                    format_median(prediction_seconds),
                    f"{np.median(losses):.4f}",
                    f"{max(peaks_mib):,.0f}",
                ]
            )
            if index > 0:
                speedups = [
                    format_ratios(libffm_seconds, seconds),
                    format_ratios(rates, libffm_rates),
                    format_ratios(libffm_prediction_seconds, prediction_seconds),
                ]
                rows.append(["Speed as a multiple", *speedups, "", ""])
    header = ["", "Text to model, seconds", "Encoded, 1,000 rows/s", "Predicting, seconds", "LogLoss", "Peak MiB"]
    print_table("Against libffm", header, rows)


def compare_time_to_accuracy(directory: Path, ffm_train: Path, movielens_directory: Path, run_count: int) -> None:
    """Print the training time until the test LogLoss reaches `TARGET_LOSS`. libffm uses the fastest of six settings.

    Args:
        directory: A directory for temporary files.
        ffm_train: libffm's `ffm-train` program.
        movielens_directory: A directory with train.csv and test.csv.
        run_count: The number of repetitions.
    """
    train_csv = (movielens_directory / "train.csv").resolve()
    test_csv = (movielens_directory / "test.csv").resolve()
    train_ffm, test_ffm = _convert_to_libffm([train_csv, test_csv], directory)

    def train_libffm(l2_penalty: float, learning_rate: float) -> LibffmEpoch:
        options = ("-k", 4, "-t", MAX_EPOCHS, "-s", os.cpu_count(), "-l", l2_penalty, "-r", learning_rate)
        result = run_command(
            ffm_train, *options, "-p", test_ffm, "--auto-stop", train_ffm, "model.ffm", directory=directory
        )
        epochs: list[LibffmEpoch] = []
        for _, match in result.find_matches(_LIBFFM_EPOCH_PATTERN):
            if match["validation_loss"]:  # The line of the epoch at which libffm stops has no time column.
                loss = float(match["validation_loss"])
                epochs.append(LibffmEpoch(max(loss, TARGET_LOSS), float(match["seconds"]), len(epochs) + 1, loss))
        return min(epochs)

    def train_dlfm(epoch_count: int) -> CommandResult:
        data_overrides = (f"data.train={train_csv}", f"data.test={test_csv}", "data.time=timestamp")
        overrides = (*data_overrides, f"train.epochs={epoch_count}", *FFM_OVERRIDES)
        return run_dlfm("train", *overrides, "--out", "run", "--overwrite", directory=directory)

    l2_penalty, learning_rate = min(product((2e-5, 5e-5, 1e-4), (0.2, 0.5)), key=lambda pair: train_libffm(*pair))
    epoch_count = 1
    while epoch_count < MAX_EPOCHS and train_dlfm(epoch_count).parse_number(TEST_LOSS_PATTERN) > TARGET_LOSS:
        epoch_count += 1
    libffm_epochs = []
    dlfm_results = []
    for _ in range(run_count):
        libffm_epochs.append(train_libffm(l2_penalty, learning_rate))
        dlfm_results.append(train_dlfm(epoch_count))
    libffm_seconds = [epoch.seconds for epoch in libffm_epochs]
    dlfm_seconds = [_compute_training_seconds(result) for result in dlfm_results]
    dlfm_loss = dlfm_results[0].parse_number(TEST_LOSS_PATTERN)
    rows = [
        [
            f"libffm `-l {l2_penalty} -r {learning_rate}`",
            format_median([epoch.epoch for epoch in libffm_epochs], ".0f"),
            format_median([epoch.loss for epoch in libffm_epochs], ".4f"),
            format_median(libffm_seconds),
        ],
        ["dlfm", str(epoch_count), f"{dlfm_loss:.4f}", format_median(dlfm_seconds)],
        ["Speed as a multiple", "", "", format_ratios(libffm_seconds, dlfm_seconds)],
    ]
    print_table(f"To a LogLoss of {TARGET_LOSS} on MovieLens", ["", "Epochs", "Test LogLoss", "Seconds"], rows)


def compare_with_vw(directory: Path, vw_command: list[str], log_paths: list[Path], run_count: int) -> None:
    """Print the time of one pass from Vowpal Wabbit's text format to a saved model.

    Args:
        directory: A directory for temporary files.
        vw_command: The command line that starts Vowpal Wabbit.
        log_paths: libffm files, which are converted first.
        run_count: The number of repetitions.
    """
    rows = []
    for log_path, (kind, model_options) in product(log_paths, VW_MODEL_OPTIONS.items()):
        vw_path = _convert_to_vw(log_path, directory / "log.vw", "a" if kind == "fm" else string.ascii_letters)
        hash_bits = 20 if kind == "fm" else 22
        vw_options = ("-d", vw_path, "-f", "model.vw", "-b", hash_bits, "--loss_function", "logistic", *model_options)
        dlfm_arguments = ("train", f"data.train={vw_path}", f"model.kind={kind}", "--out", "run", "--overwrite")
        vw_results = []
        dlfm_results = []
        for _ in range(run_count):
            vw_results.append(run_command(*vw_command, *vw_options, directory=directory))
            dlfm_results.append(run_dlfm(*dlfm_arguments, directory=directory))
        vw_seconds = [result.seconds for result in vw_results]
        dlfm_seconds = [result.seconds for result in dlfm_results]
        vw_loss = vw_results[0].parse_number(_VW_LOSS_PATTERN)
        dlfm_loss = dlfm_results[0].parse_number(PROGRESSIVE_LOSS_PATTERN)
        rows.append(
            [
                f"{count_fields(log_path)} fields, `{kind}`",
                format_median(vw_seconds),
                format_median(dlfm_seconds),
                format_ratios(vw_seconds, dlfm_seconds),
                f"{vw_loss:.4f} / {dlfm_loss:.4f}",
            ]
        )
    header = ["", "Vowpal Wabbit, seconds", "dlfm, seconds", "Speed as a multiple", "LogLoss, in that order"]
    print_table("Against Vowpal Wabbit", header, rows)


def _measure_libffm(directory: Path, ffm_train: Path, log_path: Path) -> Measurement:
    """Train for one pass over `log_path` with `ffm_train` and predict it, with temporary files in `directory`."""
    training = run_command(
        ffm_train, "-k", 4, "-t", 1, "-s", os.cpu_count(), log_path, "model.ffm", directory=directory
    )
    (directory / f"{log_path.name}.bin").unlink()  # libffm's cache of encoded rows.
    prediction = run_command(ffm_train.with_name("ffm-predict"), log_path, "model.ffm", "pctr.txt", directory=directory)
    [(_, epoch_match)] = training.find_matches(_LIBFFM_EPOCH_PATTERN)
    row_count = (directory / "pctr.txt").read_bytes().count(b"\n")
    (directory / "model.ffm").unlink()
    rate = row_count / float(epoch_match["seconds"])
    loss = float(epoch_match["training_loss"])
    return Measurement(training.seconds, rate, loss, prediction.seconds, training.peak_mib)


def _measure_dlfm(directory: Path, log_path: Path, *overrides: str) -> Measurement:
    """Train for one pass over `log_path` with `overrides` and predict it, with temporary files in `directory`."""
    training = run_dlfm(
        "train", f"data.train={log_path}", *overrides, "--out", "run", "--overwrite", directory=directory
    )
    prediction = run_dlfm("predict", "run", log_path, "--out", "pctr.csv", directory=directory)
    loss = training.parse_number(PROGRESSIVE_LOSS_PATTERN)
    return Measurement(training.seconds, compute_training_rate(training), loss, prediction.seconds, training.peak_mib)


def _compute_training_seconds(result: CommandResult) -> float:
    """Return the time from the start of selection to the last progress line in `result`, which excludes encoding."""
    start_time, _ = result.find_matches(SELECTION_START_PATTERN)[0]
    end_time, _ = result.find_matches(PROGRESS_PATTERN)[-1]
    return end_time - start_time


def _convert_to_libffm(csv_paths: list[Path], directory: Path) -> list[Path]:
    """Convert the categorical `csv_paths` to libffm files in `directory` with shared indices; return their paths."""
    feature_indices: dict[tuple[int, object], int] = {}
    output_paths = [directory / f"{csv_path.stem}.ffm" for csv_path in csv_paths]
    for csv_path, output_path in zip(csv_paths, output_paths, strict=True):
        table = pyarrow.csv.read_csv(csv_path)
        columns = [table[name].to_pylist() for name in table.column_names if name not in ("label", "timestamp")]
        with output_path.open("w", encoding="ascii") as output_file:
            for label, *values in zip(table["label"].to_pylist(), *columns, strict=True):
                tokens = [
                    f"{field_index}:{feature_indices.setdefault((field_index, value), len(feature_indices))}:1"
                    for field_index, value in enumerate(values)
                ]
                print(label, *tokens, file=output_file)
    return output_paths


def _convert_to_vw(log_path: Path, output_path: Path, namespaces: str) -> Path:
    """Convert `log_path` to `output_path`. Each field gets one letter of `namespaces`; excess fields share the last."""
    template = " ".join(
        f"|{namespaces[index]} {{}}" if index < len(namespaces) else "{}" for index in range(count_fields(log_path))
    )
    with log_path.open(encoding="ascii") as lines, output_path.open("w", encoding="ascii") as output_file:
        for line in lines:
            label = 1 if line[0] == "1" else -1
            print(label, template.format(*re.findall(r":(\d+):", line)), file=output_file)
    return output_path
