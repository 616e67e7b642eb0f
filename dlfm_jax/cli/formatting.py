"""Results as plain text. Unlike rich's tables, these never wrap or truncate a number."""

__lazy_modules__ = ["dlfm_jax.training"]

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from dlfm_jax.errors import escape_control_characters
from dlfm_jax.training import Selected

_METRIC_TITLES = {
    "logloss": "LogLoss",
    "auc": "AUC",
    "sauc": "sAUC",
    "normalized_entropy": "Norm. entropy",
    "calibration": "Calibration",
}

_RECORD_COUNT_TITLES = {"read": "read", "trained": "trained on", "valid": "for validation", "test": "for testing"}
_SKIP_REASON_TITLES = {"totals": "row of totals", "outside_window": "outside data.window"}

type Record = Mapping[str, Any]


def format_run_summary(summary: Record) -> str:
    """Format the result of training.

    Args:
        summary: A `Run.summary`.

    Returns:
        The metrics of each split, the record counts, any selected settings, best epoch, tuned settings and evicted
        values, and the model's size.
    """
    lines = [format_metrics({split: summary[split] for split in ("progressive", "valid", "test") if split in summary})]
    if "records" in summary:  # A run that version 0.1.0 finished has no counts.
        lines.append(_format_record_counts(summary["records"]))
    if "selection" in summary:
        lines.append(str(Selected(summary["selection"])))
    if summary["epochs"] > 1:
        lines.append(f"Kept epoch {summary['best_epoch']} of {summary['epochs']}.")
    if tuned_settings := [f"optimizer.{key}={value:g}" for key, value in summary["tuned"].items()]:
        lines.append(f"Now at: {', '.join(tuned_settings)}.")
    if evicted_counts := [f"{name} {count:,}" for name, count in summary.get("forgotten", {}).items() if count]:
        lines.append(f"Values forgotten: {', '.join(evicted_counts)}.")
    lines.append(_format_model_size(summary))
    return escape_control_characters("\n".join(lines))


def _format_record_counts(counts: Record) -> str:
    """Format `counts`, the `records` item of a `Run.summary`, as one line."""
    items = [f"{counts[key]:,} {title}" for key, title in _RECORD_COUNT_TITLES.items() if counts.get(key)]
    return f"Records: {', '.join(items)}, {format_skipped_counts(counts['skipped'])}."


def format_skipped_counts(counts_by_reason: Mapping[str, int]) -> str:
    """Format the records that were left out.

    Args:
        counts_by_reason: The `skipped` item of a result.

    Returns:
        A phrase with their total, followed by the count for each reason.
    """
    reasons = [f"{count:,} {_SKIP_REASON_TITLES.get(reason, reason)}" for reason, count in counts_by_reason.items()]
    total = f"{sum(counts_by_reason.values()):,} skipped"
    return f"{total} ({', '.join(reasons)})" if reasons else total


def format_metrics(metrics_by_split: Mapping[str, Record]) -> str:
    """Format metrics as a table.

    Args:
        metrics_by_split: Results of `evaluate`, by row title. The first result determines the columns.

    Returns:
        A table with one row for each result.
    """
    first_metrics = next(iter(metrics_by_split.values()))
    keys = [key for key in _METRIC_TITLES if key in first_metrics]
    rows = [["", "Rows", *(_METRIC_TITLES[key] for key in keys)]]
    for split, metrics in metrics_by_split.items():
        rows.append([split, f"{metrics['rows']:,}", *(_format_metric(metrics[key]) for key in keys)])
    return _format_table(rows)


def format_unseen_fractions(fractions: Mapping[str, float]) -> str:
    """Format the fraction of each field's values that the model has not seen.

    Args:
        fractions: The fractions by field name.

    Returns:
        One line that lists the nonzero fractions.
    """
    items = ", ".join(f"{name} {fraction:.2%}" for name, fraction in fractions.items() if fraction)
    return escape_control_characters(f"Unseen values: {items or 'none'}.")


def format_inheritance(inherited: Record) -> str:
    """Format the differences between a warm-started model and its source.

    Args:
        inherited: The `inherited` item of a `Run.summary`.

    Returns:
        A table of the fields, values and entries that were kept, added and dropped, followed by notes.
    """
    changes = ("kept", "added", "dropped")
    field_names = inherited["fields"]
    rows = [
        ["From the starting model", *changes],
        ["  fields", *(f"{len(field_names[change]):,}" for change in changes)],
        ["  values", *(f"{inherited['values'][change]:,}" for change in changes)],
        ["  entries", *(f"{inherited['entries'][change]:,}" for change in changes)],
    ]
    lines = [_format_table(rows)]
    for change in ("added", "dropped"):
        if field_names[change]:
            lines.append(f"Fields {change}: {', '.join(field_names[change])}.")
    if inherited["optimizer_state"]:
        lines.append("The optimizer's state carries over.")
    else:
        lines.append("The optimizer's state is reset, because optimizer.name has changed.")
    return escape_control_characters("\n".join(lines))


def format_comparison(uniform_summary: Record, dlfm_summary: Record) -> str:
    """Format the demo's comparison of two runs on the same test rows.

    Args:
        uniform_summary: The `Run.summary` of the uniform model.
        dlfm_summary: The `Run.summary` of the DLFM model.

    Returns:
        A table of their sizes and test metrics, followed by the relative size and LogLoss.
    """
    rows = [["Test rows", "Entries", "Parameters", "LogLoss", "AUC", "sAUC"]]
    for name, summary in (("uniform", uniform_summary), ("DLFM", dlfm_summary)):
        metrics = [_format_metric(summary["test"][key]) for key in ("logloss", "auc", "sauc")]
        rows.append([name, f"{summary['entries']:,}", f"{summary['parameters']:,}", *metrics])
    lift = 1 - dlfm_summary["test"]["logloss"] / uniform_summary["test"]["logloss"]
    size_ratio = dlfm_summary["parameters"] / uniform_summary["parameters"]
    direction = "lower" if lift > 0 else "higher"
    conclusion = f"DLFM has {size_ratio:.0%} of the parameters, and its LogLoss is {abs(lift):.2%} {direction}."
    return f"{_format_table(rows)}\n{conclusion}"


def format_allocation(description: Record) -> str:
    """Format a model's block lengths, as in Table I of the DLFM paper.

    Args:
        description: The result of `inspect`.

    Returns:
        A matrix of each block's length divided by its initial length, with one-field blocks on the diagonal, followed
        by the model's size. FmFM has a list of lengths instead, and a model without per-field blocks has only its size.
    """
    kind = description["kind"]
    blocks = description["blocks"]
    size_line = f"{kind}: {_format_model_size(description)}"
    if kind == "fmfm":
        rows = [[escape_control_characters(block["fields"][0]), str(block["length"])] for block in blocks]
        return f"{_format_table([['Field', 'Length'], *rows])}\n{size_line}"
    if len(blocks) < 2 and kind not in ("offset", "ffm"):
        return size_line
    cells = {}
    for block in blocks:
        field_pair = (block["fields"][0], block["fields"][-1])
        cells[field_pair] = f"{block['length'] / block['start']:.2f}" if block["start"] else f"+{block['length']}"
    field_names = list(dict.fromkeys(name for block in blocks for name in block["fields"]))
    rows = [["Length / starting length", *map(str, range(1, len(field_names) + 1))]]
    for number, row_field in enumerate(field_names, 1):
        title = f"{number:2} {escape_control_characters(row_field)}"
        rows.append([title, *(cells.get((row_field, column_field), "") for column_field in field_names)])
    return f"{_format_table(rows)}\n{size_line}"


def format_settings(settings: Record) -> str:
    """Format settings as command-line overrides.

    Args:
        settings: Values by dotted key.

    Returns:
        The `key=value` pairs, separated by spaces.
    """
    return " ".join(f"{key}={value}" for key, value in settings.items())


def format_trial(row: Record) -> str:
    """Format a finished trial of a sweep.

    Args:
        row: The trial's row of `results.csv`, in which the swept keys are the dotted ones.

    Returns:
        One line with the trial's number, its settings, and its LogLoss or error.
    """
    settings = format_settings({key: value for key, value in row.items() if "." in key})
    if "error" in row:
        result = f"failed: {row['error']}"
    else:
        result = f"{row['scored_on']} LogLoss {_format_metric(row['logloss'])}"
    return escape_control_characters(f"trial {row['trial']}  {settings}  {result}")


def format_experiment_table(caption: str, table: Mapping[str, Mapping[str, object]]) -> str:
    """Format the main result of `reproduce`.

    Args:
        caption: The text to print above the table.
        table: The cells, by row title and then by column title.

    Returns:
        The wrapped caption and the table.
    """
    header = ["", *next(iter(table.values()))]
    rows = [[title, *map(str, cells.values())] for title, cells in table.items()]
    return escape_control_characters(f"{textwrap.fill(caption, 120)}\n\n{_format_table([header, *rows])}")


def _format_model_size(sizes: Record) -> str:
    """Format the entry and parameter counts in `sizes`, with their fractions of the uniform model's."""
    if not sizes["uniform_entries"]:
        return f"{sizes['parameters']:,} parameters."
    entry_fraction = sizes["entries"] / sizes["uniform_entries"]
    parameter_fraction = sizes["parameters"] / sizes["uniform_parameters"]
    return (
        f"{sizes['entries']:,} entries ({entry_fraction:.0%}) and "
        f"{sizes['parameters']:,} parameters ({parameter_fraction:.0%}), as shares of the uniform model."
    )


def _format_metric(value: float | None) -> str:
    """Format `value` with five decimals, or as `undefined` if it is None."""
    return "undefined" if value is None else f"{value:.5f}"


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the cells of `rows`: the first column to the left, and the others to the right."""
    title_width, *cell_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([title.ljust(title_width), *map(str.rjust, cells, cell_widths)]) for title, *cells in rows]
    return "\n".join(line.rstrip() for line in lines)
