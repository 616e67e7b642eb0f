"""The HTML report: a single file that has no external resources and no scripts. `page.html` is its template."""

import os
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from dlfm_jax.atomic_write import replace_atomically
from dlfm_jax.config import dump_config
from dlfm_jax.errors import DlfmError, escape_control_characters
from dlfm_jax.overwrite import OutputKind, check_output
from dlfm_jax.report import performance_plots, structure_plots
from dlfm_jax.report.figures import render_svg
from dlfm_jax.report.runs import Runs, RunView, load_run_views
from dlfm_jax.storage.run_directory import METRIC_SPLIT_LABELS, RUN_FILE_NAMES

REPORT_FILE_NAME = "report.html"

_HEAD_BYTE_COUNT = 1 << 14
_TITLE_SUFFIX = " · dlfm report</title>".encode()


def _is_report(path: Path) -> bool:
    """Test whether `path` has the title that `page.html` gives a report."""
    with path.open("rb") as file:
        return _TITLE_SUFFIX in file.read(_HEAD_BYTE_COUNT)


_REPORT_KIND = OutputKind("an earlier report", _is_report)


def write_report(
    runs: Runs, out: str | os.PathLike[str] | None = None, *, baseline: str | None = None, overwrite: bool = False
) -> Path:
    """Write an HTML page that compares runs, and shows the first run's blocks, moves and config.

    Args:
        runs: A `Run` or a run directory, a list of them, or a mapping from names to them.
        out: The HTML file to write. The default is `report.html` in the first run's directory.
        baseline: The name of the run that lifts are measured against. The default is that of `report.lift_over_time`.
        overwrite: Whether to replace a file at `out` that is not an earlier report.

    Returns:
        The path of the file.

    Raises:
        DlfmError: If a path does not hold a finished run, `baseline` is not a comparable run, `out` does not end in
            `.html` or `.htm` or needs `overwrite`, or `out` is None and the first run has no directory.
    """
    views = load_run_views(runs)
    title, first_run = next(iter(views.items()))
    output_path = _resolve_output_path(first_run, out)
    directories = [view.source for view in views.values() if isinstance(view.source, Path)]
    inputs = [directory / name for directory in directories for name in RUN_FILE_NAMES]
    check_output(output_path, _REPORT_KIND, overwrite=overwrite, inputs=inputs)
    figures = _create_figures(views, first_run, baseline)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    html = environment.get_template("page.html").render(
        title=title,
        runs=views,
        first_run=first_run,
        split_labels=METRIC_SPLIT_LABELS,
        images={name: b64encode(render_svg(figure)).decode() for name, figure in figures.items()},
        config=dump_config(first_run.config),
    )
    with replace_atomically(output_path) as temporary_path:
        temporary_path.write_text(html, "utf-8", errors="replace")
    return output_path


def _create_figures(views: Mapping[str, RunView], first_run: RunView, baseline: str | None) -> dict[str, Figure]:
    """Return the plots that apply to `views` and `first_run`, by their names in the template."""
    figures = {
        "loss": performance_plots.loss_over_time(views),
        "lift": performance_plots.lift_over_time(views, baseline),
        "calibration": performance_plots.calibration(views),
    }
    if len(views) > 1:
        figures["size"] = performance_plots.size_against_loss(views)
    if first_run.has_field_blocks:
        figures["allocation"] = structure_plots.allocation(first_run)
        figures["fields"] = structure_plots.field_values(first_run)
        figures["pairs"] = structure_plots.pair_values(first_run)
    if first_run.blocks:
        figures["lengths"] = structure_plots.block_lengths(first_run)
    return figures


def _resolve_output_path(first_run: RunView, out: str | os.PathLike[str] | None) -> Path:
    """Return `out` after checking its suffix, or the default path in the directory of `first_run`."""
    if out is not None:
        if Path(out).suffix.lower() not in (".html", ".htm"):
            raise DlfmError(f"The report is an HTML file, but out is {out}; expected the suffix .html or .htm.")
        return Path(out)
    if not isinstance(first_run.source, Path):
        raise DlfmError("The first run has no directory to hold the report. Give out=, the file to write.")
    return first_run.source / REPORT_FILE_NAME
