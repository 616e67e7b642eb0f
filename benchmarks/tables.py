"""Formatting of benchmark results as the Markdown tables of docs/benchmarks.md."""

from collections.abc import Iterable
from statistics import median


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    """Print a Markdown table to standard output.

    Args:
        title: The line above the table.
        header: The column titles.
        rows: The cells of each row.
    """
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows)]
    print(f"\n{title}\n", *lines, sep="\n", flush=True)


def format_median(values: Iterable[float], format_spec: str = ".1f") -> str:
    """Format repeated measurements.

    Args:
        values: One or more measurements.
        format_spec: The format of each number.

    Returns:
        "median (minimum–maximum)", or only the value if there is one.
    """
    sorted_values = sorted(values)
    text = f"{median(sorted_values):{format_spec}}"
    if len(sorted_values) > 1:
        text += f" ({sorted_values[0]:{format_spec}}–{sorted_values[-1]:{format_spec}})"
    return text


def format_ratios(numerators: Iterable[float], denominators: Iterable[float]) -> str:
    """Format the ratios of paired measurements, such as those of consecutive runs.

    Args:
        numerators: The first measurement of each pair.
        denominators: The second measurement of each pair.

    Returns:
        The result of `format_median` for the ratios.
    """
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    return format_median(ratios, ".2f")
