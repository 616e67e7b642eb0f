"""The display of training progress on standard error."""

import time
from types import TracebackType
from typing import Self

import rich.progress

from dlfm_jax.cli.console import stderr
from dlfm_jax.cli.formatting import format_inheritance
from dlfm_jax.errors import escape_control_characters
from dlfm_jax.training import Checkpointed, Diverged, Event, Progress, Reading, Selecting, Started, Validated, Warned

_STATUS_LINES_PER_EPOCH = 4


class ProgressDisplay:
    """A training callback that shows a progress bar on a terminal, and a few status lines on any other stream.

    Use it as a context manager, which stops the bar on exit. One display can follow several consecutive runs.
    """

    def __init__(self) -> None:
        self._progress_bar = rich.progress.Progress(
            rich.progress.BarColumn(20),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=stderr,
            disable=not stderr.is_terminal,
            refresh_per_second=4,
        )
        self._printed_field_lines: list[str] = []
        self._printed_warnings: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop_bar()

    def __call__(self, event: Event) -> None:
        """Display a training event.

        Args:
            event: The event. `CycleEnded` and periodic checkpoints print nothing, and the summary reports `Selected`.
        """
        match event:
            case Reading():
                stderr.print(escape_control_characters(f"Reading {event.logs[:200]}."))
            case Checkpointed(stopping=True):
                self._stop_bar()
                stderr.print(f"Stopped with a checkpoint after {event.done:,} rows. Pass --resume to continue.")
            case Selecting():
                stderr.print(str(event))
            case Started():
                self._print_run_header(event)
                self._start_bar(event)
            case Progress():
                self._update_bar(event)
            case Diverged() | Warned():
                self.print_warning(str(event))
            case Validated():
                stderr.print(f"epoch {event.epoch}  validation LogLoss {event.logloss:.5f}")

    def print_warning(self, message: str) -> None:
        """Print a warning, unless it has been printed already.

        Args:
            message: The text of the warning.
        """
        if message not in self._printed_warnings:
            stderr.print(escape_control_characters(f"Warning: {message}"))
        self._printed_warnings.add(message)

    def _print_run_header(self, event: Started) -> None:
        """Describe the model and the data of `event`. Omit the fields if the previous run had the same ones."""
        config = event.config
        search = "fixed lengths" if config.search.strategy == "none" else f"{config.search.strategy} search"
        if config.search.moves_entries:
            search += f", budget {config.search.budget:g}"
        stderr.print(
            f"Training {config.model.kind} ({search}) on {event.rows:,} rows, "
            f"in batches of {config.train.batch_size}, with {event.backend}."
        )
        name_width = max(len(field.name) for field in event.fields)
        field_lines = [
            f"  {field.name:{name_width}}  {config.data.get_field_side(field.name):6}  {field.treatment}"
            for field in event.fields
        ]
        if field_lines != self._printed_field_lines:
            stderr.print(escape_control_characters("\n".join(field_lines)))
            self._printed_field_lines = field_lines
        if event.inherited is not None:
            stderr.print(format_inheritance(event.inherited))
        if config.search.is_population:
            stderr.print(f"The population needs about {event.estimated_bytes / 2**20:,.0f} MiB.")
        if event.done:
            stderr.print(f"Resuming after {event.done:,} rows.")

    def _start_bar(self, event: Started) -> None:
        """Reset the counters, and add a bar for the run of `event`."""
        self._rows_per_epoch = event.rows
        self._resumed_row_count = event.done
        self._next_status_line = 0
        self._start_time = time.perf_counter()
        self._task_id = self._progress_bar.add_task("compiling", total=event.rows)
        self._progress_bar.start()

    def _update_bar(self, event: Progress) -> None:
        """Advance the bar to `event`. Without a terminal, print a status line if one is due."""
        trained_row_count = (event.epoch - 1) * self._rows_per_epoch + event.rows
        elapsed_seconds = time.perf_counter() - self._start_time
        rows_per_second = max(trained_row_count - self._resumed_row_count, 0) / elapsed_seconds
        loss = "undefined" if event.logloss is None else f"{event.logloss:.4f}"
        size = f"{event.entries:,} entries  {event.parameters:,} parameters"
        status = f"epoch {event.epoch}  {rows_per_second:,.0f} rows/s  loss {loss}  {size}"
        self._progress_bar.update(self._task_id, completed=event.rows, description=status)
        status_line = trained_row_count * _STATUS_LINES_PER_EPOCH // self._rows_per_epoch
        if not stderr.is_terminal and status_line >= self._next_status_line:
            stderr.print(f"{event.rows / self._rows_per_epoch:4.0%}  {status}")
            self._next_status_line = status_line + 1

    def _stop_bar(self) -> None:
        """Stop refreshing the bar, if one is shown."""
        if stderr.is_terminal:
            self._progress_bar.stop()
