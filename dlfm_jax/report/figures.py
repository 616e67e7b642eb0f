"""Creating, styling and rendering figures without pyplot, which has global state and may need a display."""

import io
import warnings
from collections.abc import Mapping
from math import ceil
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator, PercentFormatter

from dlfm_jax.errors import escape_control_characters

_WIDTH_INCHES = 8.0
_MAX_LABEL_LENGTH = 32
_LINE_STYLES = ("-", "--", ":", "-.")
_LEGEND_WIDTH_CHARACTERS = 90
_LEGEND_HANDLE_CHARACTERS = 8
_LEGEND_ROW_INCHES = 0.22


def create_figure(panel_count: int = 1, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    """Create a figure with one row of panels.

    Args:
        panel_count: The number of panels.
        height: The figure's height in inches.

    Returns:
        The figure, and its panels from left to right.
    """
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    panels = list(figure.subplots(1, panel_count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    return figure, panels


def format_label(text: str) -> str:
    """Make user-supplied text safe to draw.

    Args:
        text: The name of a field, a run or the like.

    Returns:
        One line of at most 32 characters, shortened in the middle. `$`, which starts math text, is escaped.
    """
    line = " ".join(escape_control_characters(text).split())
    line = line.encode(errors="replace").decode()  # A file name can contain lone surrogates.
    if len(line) > _MAX_LABEL_LENGTH:
        half_length = _MAX_LABEL_LENGTH // 2
        line = f"{line[: half_length - 1]}…{line[-half_length:]}"
    return line.replace("$", r"\$")


def get_line_style(index: int) -> dict[str, Any]:
    """Select one of 40 combinations of a colour and a dash pattern.

    Args:
        index: The line's index among those of its plot.

    Returns:
        The keyword arguments `color` and `linestyle` for `Axes.plot`.
    """
    return {"color": f"C{index % 10}", "linestyle": _LINE_STYLES[index // 10 % len(_LINE_STYLES)]}


def add_legend(figure: Figure, lines: Mapping[str, Any]) -> None:
    """Add a legend below the panels, where it covers no data, and increase the figure's height to fit it.

    Args:
        figure: The figure to modify.
        lines: The matplotlib artists by name. There must be at least one.
    """
    labels = [format_label(name) for name in lines]
    column_width = max(map(len, labels)) + _LEGEND_HANDLE_CHARACTERS
    column_count = max(_LEGEND_WIDTH_CHARACTERS // column_width, 1)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * ceil(len(labels) / column_count))
    figure.legend(list(lines.values()), labels, loc="outside lower center", ncols=column_count, frameon=False)


def configure_row_axis(axes: Axes, y_label: str) -> None:
    """Format the x-axis for row counts.

    Args:
        axes: The panel to modify.
        y_label: The label of the y-axis.
    """
    axes.set(xlabel="Rows", ylabel=y_label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)


def configure_parameter_axis(axes: Axes, y_label: str) -> None:
    """Format the x-axis for parameter counts, on a logarithmic scale.

    Args:
        axes: The panel to modify. Its data must be plotted already.
        y_label: The label of the y-axis.
    """
    axes.set(xlabel="Parameters", ylabel=y_label, xscale="log")
    axes.set_xlim(axes.dataLim.x0 / 1.6, axes.dataLim.x1 * 1.6)  # With this margin there are always two ticks.
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter(sep=""), minor_locator=NullLocator()
    )
    axes.grid(alpha=0.3)


def configure_lift_axis(axes: Axes) -> None:
    """Format the y-axis for lifts: as percentages, with a line at 0.

    Args:
        axes: The panel to modify.
    """
    axes.axhline(0, color="black", linewidth=0.8)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def render_svg(figure: Figure) -> bytes:
    """Render a figure reproducibly. Text stays text, so a browser can draw glyphs that matplotlib's fonts lack.

    Args:
        figure: The figure to render.

    Returns:
        The content of an SVG file.
    """
    with io.BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
        return file.getvalue()
