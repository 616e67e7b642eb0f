"""The output streams. Markup is disabled on both, so that field names are printed verbatim."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from dlfm_jax.errors import escape_control_characters

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class _WarningPrinter(logging.Handler):
    """Prints each distinct logged warning on standard error, and keeps it in `messages`."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message of `record`, unless it has been printed already."""
        if (message := record.getMessage()) not in self.messages:
            self.messages.append(message)
            stderr.print(escape_control_characters(f"Warning: {message}"))


@contextmanager
def print_warnings() -> Iterator[list[str]]:
    """Print the warnings that the package logs inside the `with` block, on standard error.

    Yields:
        A list to which each printed message is appended.
    """
    logger = logging.getLogger("dlfm_jax")
    printer = _WarningPrinter()
    logger.addHandler(printer)
    try:
        yield printer.messages
    finally:
        logger.removeHandler(printer)
