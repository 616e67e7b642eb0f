"""The `dlfm` program: its table of commands, its error handling and its process settings.

JAX is imported only when a command needs it, so that `--help` and config errors are fast.
"""

__lazy_modules__ = ["importlib.metadata"]

import atexit
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version as get_package_version
from typing import Annotated

import typer
from typer import Option

from dlfm_jax.cli import commands
from dlfm_jax.cli.console import stderr
from dlfm_jax.errors import DlfmError, escape_control_characters

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": commands.run_demo,
    "train": commands.train_model,
    "predict": commands.write_predictions,
    "evaluate": commands.evaluate_model,
    "inspect": commands.inspect_model,
    "simulate": commands.simulate_log,
    "export": commands.export_model,
    "rank": commands.rank_ads,
    "sweep": commands.run_sweep,
    "report": commands.write_report,
    "reproduce": commands.reproduce_experiment,
}

_GIL_SWITCH_INTERVAL_SECONDS = 0.0002
"""A thread that returns from a kernel waits this long for the GIL. The default is 25 times as long."""

_DISTRIBUTED_EXIT_TIMEOUT_SECONDS = 3
"""At exit, JAX would otherwise wait minutes for processes that have died or are still training."""

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command_name, command_function in _COMMANDS.items():
    app.command(command_name)(command_function)


def _print_version(is_requested: bool) -> None:
    """Print the package version and exit, if `is_requested`."""
    if is_requested:
        print(get_package_version("dlfm-jax"))
        raise typer.Exit


@app.callback(help="Dynamic Length Factorization Machines: click prediction that learns its own shape.")
def _install_error_handler(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run the command of `context` inside `_report_errors`. The callback of `version` handles that flag."""
    context.with_resource(_report_errors())


@contextmanager
def _report_errors() -> Iterator[None]:
    """Print a `DlfmError` or an `OSError` as a message without a traceback, and exit with status 1."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (DlfmError, OSError) as error:
        stderr.print(escape_control_characters(f"Error: {error}"))
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            exit_timer = threading.Timer(_DISTRIBUTED_EXIT_TIMEOUT_SECONDS, os._exit, [1])
            exit_timer.daemon = True
            exit_timer.start()
        raise SystemExit(1) from None


class _PandasImportBlocker:
    """An import hook that blocks pandas. No command takes a data frame, but Arrow would import it to check lists."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        """Raise `ModuleNotFoundError` if `name` is pandas, and otherwise defer to the next finder."""
        if name == "pandas":
            raise ModuleNotFoundError(f"The dlfm command does not load {name}.", name=name)


def run_program() -> None:
    """Run `app` as the main program, with interpreter settings that would not suit a library caller's process."""
    # Importing JAX allocates many objects and little garbage, so collecting during import or at exit wastes time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    sys.meta_path.insert(0, _PandasImportBlocker())
    app(prog_name="dlfm")
