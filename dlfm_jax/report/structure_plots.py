"""Plots of one run's model structure: the lengths of its blocks, and their benefits."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import Normalize, PowerNorm, TwoSlopeNorm
from matplotlib.figure import Figure

from dlfm_jax.errors import DlfmError
from dlfm_jax.report.figures import add_legend, configure_row_axis, create_figure, format_label, get_line_style
from dlfm_jax.report.runs import RunSource, RunView

_HIGHLIGHTED_BLOCK_COUNT = 8
_MAX_ANNOTATED_FIELDS = 18
"""A heat map of more fields has cells too small for their numbers."""
_SIZE_LINES = (("entries", "uniform_entries", "-"), ("parameters", "uniform_parameters", "--"))
"""The history key, the summary key of its denominator, and the line style of each measure of a model's size."""


def allocation(run: RunSource) -> Figure:
    """Plot each block's final length divided by its initial length, as in the DLFM paper's Table I.

    Args:
        run: A `Run` or a run directory.

    Returns:
        A heat map of fields by fields. The block of a single field is on the diagonal.

    Raises:
        DlfmError: If `run` is not a finished run, or its model has no blocks for fields or pairs of fields.
    """
    view = _load_run_with_field_blocks(run)
    ratios = [block.length / (block.initial_length or view.config.model.k) for block in view.blocks]
    norm = TwoSlopeNorm(vcenter=1, vmin=0, vmax=max(2, *ratios))
    return _plot_heat_map(view, ratios, "Length / starting length", "RdBu", norm, "{:.3g}")


def pair_values(run: RunSource) -> Figure:
    """Plot each block's benefit: the increase in LogLoss per row without one live entry, summed over its entries.

    Args:
        run: A `Run` or a run directory.

    Returns:
        A heat map of fields by fields. The block of a single field is on the diagonal.

    Raises:
        DlfmError: If `run` is not a finished run, or its model has no blocks for fields or pairs of fields.
    """
    view = _load_run_with_field_blocks(run)
    benefits = [1000 * block.benefit for block in view.blocks]
    norm = PowerNorm(gamma=0.5, vmin=0, vmax=max(*benefits, 1e-9))
    return _plot_heat_map(view, benefits, "LogLoss saved × 1,000", "Blues", norm, "{:z.1f}")


def field_values(run: RunSource) -> Figure:
    """Plot the benefits of `pair_values`, summed over the blocks of each field.

    Args:
        run: A `Run` or a run directory.

    Returns:
        A bar chart, with the highest benefit at the top.

    Raises:
        DlfmError: If `run` is not a finished run, or its model has no blocks for fields or pairs of fields.
    """
    benefits: dict[str, float] = {}
    for block in _load_run_with_field_blocks(run).blocks:
        benefits |= {name: benefits.get(name, 0) + 1000 * block.benefit for name in block.fields}
    names = sorted(benefits, key=benefits.__getitem__)
    figure, [axes] = create_figure(height=0.9 + 0.2 * len(names))
    axes.barh(range(len(names)), [benefits[name] for name in names], tick_label=list(map(format_label, names)))
    axes.set(xlabel="LogLoss saved by the field's blocks × 1,000", ylim=(-0.7, len(names) - 0.3))
    axes.grid(axis="x", alpha=0.3)
    return figure


def block_lengths(run: RunSource) -> Figure:
    """Plot the block lengths and the model's size over the first epoch.

    Args:
        run: A `Run` or a run directory.

    Returns:
        A figure of two panels. The left has the eight blocks that end longest in colour, and the others in grey. The
        right has the entry and parameter counts, relative to the uniform model's.

    Raises:
        DlfmError: If `run` is not a finished run.
    """
    view = RunView.from_source(run)
    figure, (length_axes, size_axes) = create_figure(2)
    rows = view.get_series("rows")
    lengths = view.get_series("lengths").reshape(len(rows), len(view.blocks))
    lines = {}
    if lengths.size:
        length_axes.plot(rows, np.unique(lengths, axis=1), color="0.85", linewidth=0.7)
        longest_first = np.lexsort(([-block.benefit for block in view.blocks], -lengths[-1]))
        for index, block in enumerate(longest_first[:_HIGHLIGHTED_BLOCK_COUNT]):
            name = " × ".join(view.blocks[block].fields) if view.has_field_blocks else "all fields"
            [lines[name]] = length_axes.plot(rows, lengths[:, block], **get_line_style(index))
    for key, uniform_key, line_style in _SIZE_LINES:
        percentages = 100 * view.get_series(key) / max(view.summary[uniform_key], 1)
        [lines[f"({key})"]] = size_axes.plot(rows, percentages, line_style, color="black")
    configure_row_axis(length_axes, "Block length")
    configure_row_axis(size_axes, "Size, % of the uniform model's")
    length_axes.locator_params("y", integer=True)
    size_axes.set_ylim(bottom=0)
    add_legend(figure, lines)
    return figure


def _load_run_with_field_blocks(run: RunSource) -> RunView:
    """Return the view of `run`, or raise `DlfmError` if its blocks do not belong to fields."""
    view = RunView.from_source(run)
    if not view.has_field_blocks:
        raise DlfmError(
            f"model.kind={view.config.model.kind} has no blocks that belong to fields or pairs of them. "
            "This plot needs a model that does, such as offset or ffm."
        )
    return view


def _plot_heat_map(
    run: RunView, values: Sequence[float], title: str, colormap: str, norm: Normalize, number_format: str
) -> Figure:
    """Plot `values`, one for each block of `run`, in the upper triangle of a matrix of fields by fields."""
    block_fields = {name for block in run.blocks for name in block.fields}
    names = [name for name in run.config.data.factored_fields if name in block_fields]
    indices = {name: index for index, name in enumerate(names)}
    field_count = len(names)
    matrix = np.full((field_count, field_count), np.nan)
    for block, value in zip(run.blocks, values, strict=True):
        matrix[indices[block.fields[0]], indices[block.fields[-1]]] = value

    figure, [axes] = create_figure(height=min(2.2 + 0.33 * field_count, 7.2))
    figure.set_size_inches(figure.get_size_inches() * max(field_count / 50, 1))
    image = axes.imshow(matrix, colormap, norm, aspect="auto", interpolation="none")
    is_annotated = field_count <= _MAX_ANNOTATED_FIELDS
    labels = [format_label(name) for name in names]
    rotation = 45 if is_annotated else 90
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelsize=9 if is_annotated else 7)
    axes.set_xticks(range(field_count), labels, rotation=rotation, ha="left", va="center", rotation_mode="anchor")
    axes.set_yticks(range(field_count), labels)
    axes.spines[:].set_visible(False)
    if is_annotated:
        for row, column in np.argwhere(np.isfinite(matrix)):
            value = matrix[row, column]
            color = "white" if np.mean(image.to_rgba(value)[:3]) < 0.5 else "black"
            axes.text(column, row, number_format.format(value), ha="center", va="center", color=color, fontsize=8)
    figure.colorbar(image, label=title, shrink=0.8)
    return figure
