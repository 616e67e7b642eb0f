"""The commands. Each parses its arguments, calls a public function of `dlfm_jax` and prints the result.

`main.py` gives the commands their names. A function's docstring is its `--help` text, and each parameter is documented
by its own `help`.
"""

__lazy_modules__ = ["dlfm_jax.cli.progress", "dlfm_jax.training.output_check"]

import json
import os
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from rich.console import Console
from typer import Argument, Option

import dlfm_jax as dlfm
from dlfm_jax.cli import formatting
from dlfm_jax.cli.console import print_warnings, stderr, stdout
from dlfm_jax.cli.progress import ProgressDisplay
from dlfm_jax.config import Format
from dlfm_jax.errors import DlfmError, escape_control_characters
from dlfm_jax.training.output_check import check_run_output

_ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A run directory, its model file or an exported file.")]
_DataArgument = Annotated[
    list[str], Argument(metavar="DATA", help="Files, globs, directories, or - for standard input.")
]
_OverridesArgument = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Values are YAML.")]
_OutputTableOption = Annotated[Path, Option("--out", help="The CSV or Parquet file to write.")]
_FormatOption = Annotated[Format | None, Option("--format", help="By default, from the file name or as in training.")]
_EncodingOption = Annotated[str | None, Option("--encoding", help="The text encoding. By default, as in training.")]
_ColumnsOption = Annotated[
    str | None, Option("--columns", help="The column names of a file without a header, as in label,user,ad.")
]
_SeparatorOption = Annotated[
    str | None, Option("--separator", help="The column separator. By default, detected or as in training.")
]
_JsonOption = Annotated[bool, Option("--json", help="Print JSON only.")]
_OverwriteRunOption = Annotated[bool, Option("--overwrite", help="Replace an existing run in the directory.")]
_OverwriteFileOption = Annotated[
    bool, Option("--overwrite", help="Replace a file that is not an earlier output of this command.")
]
_SeedOption = Annotated[int, Option("--seed", min=0, help="The seed of the marketplace and its traffic.")]


def run_demo(
    output_directory: Annotated[Path | None, Option("--out", help="A directory for the DLFM run.")] = None,
    row_count: Annotated[int, Option("--rows", min=100, help="The number of rows to simulate.")] = 400_000,
    seed: _SeedOption = 0,
    overwrite: _OverwriteRunOption = False,
) -> None:
    """Compare a uniform model with a DLFM model of half its size, on a simulated log."""
    stderr.print(f"Simulating {row_count:,} impressions, to train a uniform model and then a DLFM model.")
    with ProgressDisplay() as display:
        runs = dlfm.demo(output_directory, rows=row_count, seed=seed, overwrite=overwrite, callback=display)
    stdout.print(formatting.format_allocation(dlfm.inspect(runs["dlfm"].model)), end="\n\n")
    stdout.print(formatting.format_comparison(runs["uniform"].summary, runs["dlfm"].summary))


def train_model(
    output_directory: Annotated[Path, Option("--out", help="The run directory.")],
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[CONFIG.yaml] [KEY=VALUE]...", help="Values are YAML: data.ad=[movie,genres]"),
    ] = None,
    overwrite: _OverwriteRunOption = False,
    resume: Annotated[bool, Option("--resume", help="Continue the run in the directory, if there is one.")] = False,
) -> None:
    """Train a model and write a run directory.

    Example: dlfm train data.train=clicks.csv search.budget=0.5 --out run
    """
    overrides = list(arguments or [])
    has_config_file = overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0]))
    config_path = overrides.pop(0) if has_config_file else None
    config = dlfm.load_config(config_path, overrides)
    # `train` receives the merged config, so it cannot tell that the config file is an input.
    if config_path:
        check_run_output(output_directory, config, config_path, overwrite=overwrite, resume=resume)
    with ProgressDisplay() as display:
        run = dlfm.train(config, out=output_directory, overwrite=overwrite, resume=resume, callback=display)
    for warning in run.summary["warnings"]:
        display.print_warning(warning)
    stdout.print(formatting.format_run_summary(run.summary))
    stdout.print(f"Saved the run to {output_directory}.")


def write_predictions(
    model_path: _ModelArgument,
    data_paths: _DataArgument,
    output_path: _OutputTableOption,
    kept_columns: Annotated[
        list[str] | None, Option("--keep", help="A column to copy to the output. May be repeated.")
    ] = None,
    file_format: _FormatOption = None,
    encoding: _EncodingOption = None,
    column_names: _ColumnsOption = None,
    separator: _SeparatorOption = None,
    overwrite: _OverwriteFileOption = False,
) -> None:
    """Write each row's click probability to the column pctr, in order."""
    with print_warnings() as warnings:
        result = dlfm.predict_file(
            model_path,
            data_paths,
            output_path,
            keep=kept_columns or (),
            file_format=file_format,
            encoding=encoding,
            columns=_parse_column_names(column_names),
            separator=separator,
            overwrite=overwrite,
        )
    stderr.print(f"Wrote {result['rows']:,} predictions to {output_path}.")
    _print_unseen_fractions(stderr, result["unseen"], warnings)


def evaluate_model(
    model_path: _ModelArgument,
    data_paths: _DataArgument,
    section_column: Annotated[str | None, Option("--by", help="The column that groups rows for sAUC.")] = None,
    negative_rate: Annotated[
        float, Option("--negative-rate", help="The fraction of non-clicks that these files kept.")
    ] = 1.0,
    label_threshold: Annotated[
        float | None, Option("--label-threshold", help="Labels at or above it are clicks. By default, as in training.")
    ] = None,
    file_format: _FormatOption = None,
    encoding: _EncodingOption = None,
    column_names: _ColumnsOption = None,
    separator: _SeparatorOption = None,
    as_json: _JsonOption = False,
) -> None:
    """Print LogLoss, AUC, normalised entropy and calibration on labelled data."""
    with print_warnings() as warnings:
        metrics = dlfm.evaluate(
            model_path,
            data_paths,
            by=section_column,
            negative_rate=negative_rate,
            label_threshold=label_threshold,
            file_format=file_format,
            encoding=encoding,
            columns=_parse_column_names(column_names),
            separator=separator,
        )
    if as_json:
        print(json.dumps(metrics))
    else:
        stdout.print(formatting.format_metrics({"": metrics}))
        if "skipped" in metrics:
            stdout.print(f"Records: {formatting.format_skipped_counts(metrics['skipped'])}.")
        _print_unseen_fractions(stdout, metrics["unseen"], warnings)


def _parse_column_names(text: str | None) -> list[str] | None:
    """Parse `text`, the value of `--columns`, as the override `data.columns` is parsed."""
    return None if text is None else dlfm.load_config(None, [f"data.columns={text}"]).data.columns


def _print_unseen_fractions(console: Console, fractions: dict[str, float], warnings: list[str]) -> None:
    """Print `fractions` on `console`. Omit "none" after `warnings`, since an unknown field has no fraction."""
    if any(fractions.values()) or not warnings:
        console.print(formatting.format_unseen_fractions(fractions))


def inspect_model(model_path: _ModelArgument, as_json: _JsonOption = False) -> None:
    """Print a model's size and the length of each block."""
    description = dlfm.inspect(model_path)
    if as_json:
        print(json.dumps(description))
    else:
        stdout.print(formatting.format_allocation(description))


def simulate_log(
    output_path: _OutputTableOption,
    row_count: Annotated[int, Option("--rows", min=1, help="The number of rows to simulate.")] = 100_000,
    seed: _SeedOption = 0,
    click_rate: Annotated[float, Option("--click-rate", help="The mean click probability.")] = 0.15,
    drift: Annotated[
        float, Option("--drift", help="At 0 the effects are constant; at 1 the last day is unrelated to the first.")
    ] = 0.0,
    days: Annotated[int, Option("--days", help="The duration of the log.")] = 14,
    ad_lifetime: Annotated[
        float | None, Option("--ad-lifetime", help="The number of days after which each ad is replaced.")
    ] = None,
    overwrite: _OverwriteFileOption = False,
) -> None:
    """Write a simulated log, with its true probabilities in the column true_pctr."""
    marketplace = dlfm.Marketplace(click_rate=click_rate, drift=drift, days=days, ad_lifetime=ad_lifetime)
    dlfm.data.check_table_output(output_path, dlfm.simulate(1, seed, marketplace).schema, overwrite=overwrite)
    dlfm.data.write_table(dlfm.simulate(row_count, seed, marketplace), output_path, overwrite=overwrite)
    ad_fields = ",".join(attribute.name for attribute in marketplace.ad)
    overrides = [f"data.train={output_path}", f"data.ad=[{ad_fields}]", "data.time=timestamp", "data.ignore=bid"]
    stderr.print(f"Wrote {row_count:,} rows to {output_path}. Train on them with:")
    stderr.print(f"  dlfm train {shlex.join(overrides)} --out run")


def export_model(
    model_path: _ModelArgument,
    output_path: Annotated[Path, Option("--out", help="The file to write.")],
    dtype: Annotated[
        Literal["float32", "float16", "int8"], Option("--dtype", help="The data type of the weights.")
    ] = "float32",
    overwrite: _OverwriteFileOption = False,
) -> None:
    """Write only a model's live weights and encoder, for serving."""
    sizes = dlfm.export(model_path, output_path, dtype, overwrite=overwrite)
    stderr.print(
        f"Wrote {sizes['parameters']:,} parameters in {sizes['weight_bytes']:,} bytes. "
        f"With the encoder, {output_path} has {sizes['file_bytes']:,}."
    )


def rank_ads(
    model_path: _ModelArgument,
    users_path: Annotated[str, Option("--users", help="A file with a row for each user.")],
    ads_path: Annotated[str, Option("--ads", help="A file with a row for each ad, and its bid.")],
    output_path: _OutputTableOption,
    slot_count: Annotated[int, Option("--top", min=1, help="The number of ad slots for each user.")] = 1,
    reserve_price: Annotated[float, Option("--reserve", help="The minimum price of a click.")] = 0.0,
    eligible_path: Annotated[
        str | None, Option("--eligible", help="A file of user_row and ad_row: the only pairs that may win.")
    ] = None,
    history_path: Annotated[
        str | None, Option("--history", help="A file of user_row, ad_row and the fields of the pair.")
    ] = None,
    unshown_assignments: Annotated[
        list[str] | None,
        Option(
            "--unshown",
            metavar="FIELD=VALUE",
            help="A pair's field, and its value for pairs without history. May be repeated.",
        ),
    ] = None,
    encoding: _EncodingOption = None,
    overwrite: _OverwriteFileOption = False,
) -> None:
    """Rank the ads for each user by bid x pCTR, and price them by the generalized second price."""
    unshown_values = {}
    for assignment in unshown_assignments or ():
        field_name, separator, value = assignment.partition("=")
        if not separator:
            raise DlfmError(f"--unshown {assignment} has no value. Write frequency=0, or recency= for an empty cell.")
        unshown_values[field_name.strip()] = value
    with print_warnings():
        result = dlfm.rank_file(
            model_path,
            users_path,
            ads_path,
            output_path,
            slot_count,
            reserve=reserve_price,
            eligible=eligible_path,
            history=history_path,
            unshown=unshown_values,
            encoding=encoding,
            overwrite=overwrite,
        )
    bid_note = "" if result["has_bids"] else " They have no column 'bid', so every bid is 1."
    stderr.print(f"Wrote {result['rows']:,} slots to {output_path}, filled from {result['ads']:,} ads.{bid_note}")


def run_sweep(
    sweep_path: Annotated[Path, Argument(metavar="SWEEP.yaml", help="YAML with base, and grid, random or optuna.")],
    output_directory: Annotated[Path, Option("--out", help="The directory for results.csv and best.yaml.")],
    overrides: _OverridesArgument = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Retrain the finished trials in the directory.")] = False,
    resume: Annotated[bool, Option("--resume", help="Keep the finished trials, which is the default.")] = False,
) -> None:
    """Train a grid, a random search or an Optuna study over any config keys."""

    def print_trial(row: dict[str, Any]) -> None:
        stderr.print(formatting.format_trial(row))

    settings = dlfm.config.parse_overrides(overrides or ())
    sweep = dlfm.sweep(sweep_path, out=output_directory, overrides=settings, overwrite=overwrite, callback=print_trial)
    trial_count = len(sweep.results)
    failure_count = trial_count - sweep.results["error"].null_count
    failure_note = f", of which {failure_count:,} failed" if failure_count else ""
    stdout.print(f"{trial_count:,} trials{failure_note}: {output_directory / 'results.csv'}")
    best_settings = formatting.format_settings(sweep.point) or "the base settings"
    stdout.print(escape_control_characters(f"The best has {best_settings}: {output_directory / 'best.yaml'}"))


def write_report(
    run_directories: Annotated[
        list[Path], Argument(metavar="RUN", help="Run directories. The first is described in full.")
    ],
    output_path: Annotated[Path | None, Option("--out", help="By default, report.html in the first run.")] = None,
    baseline_directory: Annotated[
        Path | None, Option("--baseline", help="The run to measure lifts against. By default, one without search.")
    ] = None,
    overwrite: _OverwriteFileOption = False,
) -> None:
    """Write an HTML page with the runs' losses, lifts, block lengths, moves and calibration."""
    baseline_name = None
    if baseline_directory is None:
        views = dlfm.report.load_run_views(run_directories)
    else:
        views = dlfm.report.load_run_views([*run_directories, baseline_directory])
        baseline_name = next((name for name in views if baseline_directory.samefile(str(views[name].source))), None)
    stdout.print(f"Wrote {dlfm.write_report(views, output_path, baseline=baseline_name, overwrite=overwrite)}.")


def reproduce_experiment(
    experiment_name: Annotated[
        str, Argument(metavar="NAME", help="offline, online, emi, ftrfl, drift, size or an experiment file.")
    ],
    output_directory: Annotated[Path, Option("--out", help="The directory for the tables and the plots.")],
    overrides: _OverridesArgument = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace this experiment's files in the directory.")] = False,
) -> None:
    """Run one of the papers' experiments, on the simulator or on your log.

    For your log, add overrides such as: data.train=clicks.csv data.ad=[ad]
    """

    def print_message(message: str) -> None:
        stderr.print(escape_control_characters(message))

    settings = dlfm.config.parse_overrides(overrides or ())
    result = dlfm.reproduce(
        experiment_name, out=output_directory, overrides=settings, overwrite=overwrite, callback=print_message
    )
    stdout.print(formatting.format_experiment_table(result.caption, result.table))
    stderr.print(f"Wrote the tables and the plots to {output_directory}.")
