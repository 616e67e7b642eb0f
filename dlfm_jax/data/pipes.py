"""Reading standard input and other pipes. A log is read several times, so a pipe is first copied to a file."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from dlfm_jax.data.source import NumberedTable, Source
from dlfm_jax.errors import DlfmError

STANDARD_INPUT_PATHS = ("-", "/dev/stdin")

_COPY_BLOCK_SIZE = 1 << 20


def is_pipe(path: Path) -> bool:
    """Test whether a path can be read only once.

    Args:
        path: An input path.

    Returns:
        Whether it is standard input, a named pipe or the result of a shell's process substitution.
    """
    return path.as_posix() in STANDARD_INPUT_PATHS or path.is_fifo()


class PipeCopy:
    """The content of a pipe in a temporary file, which is deleted when this object and its sources are.

    Args:
        pipe_path: A path for which `is_pipe` is true. The pipe is read to its end.

    Attributes:
        name: The pipe's name in messages.
        path: The temporary file, which has the pipe's suffixes.

    Raises:
        DlfmError: Standard input is a terminal, or the pipe cannot be read or copied.
    """

    def __init__(self, pipe_path: Path) -> None:
        is_standard_input = pipe_path.as_posix() in STANDARD_INPUT_PATHS
        self.name = "standard input" if is_standard_input else str(pipe_path)
        if is_standard_input and (not hasattr(sys.stdin, "buffer") or sys.stdin.isatty()):
            raise DlfmError(f"'{pipe_path}' means standard input, but nothing is piped to this process.")
        try:
            directory = tempfile.mkdtemp(prefix="dlfm-pipe-")
            weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
            self.path = Path(directory, pipe_path.name)
            with (
                nullcontext(sys.stdin.buffer) if is_standard_input else pipe_path.open("rb") as pipe,
                self.path.open("wb") as file,
            ):
                shutil.copyfileobj(pipe, file, _COPY_BLOCK_SIZE)
        except OSError as error:
            raise DlfmError(
                f"{self.name} cannot be copied to {tempfile.gettempdir()}: {error}. TMPDIR selects another directory."
            ) from None

    def open_source(self, open_file: Callable[[Path], Source]) -> Source:
        """Open the copy under the pipe's name.

        Args:
            open_file: Opens a regular file.

        Returns:
            A source that keeps the copy alive.

        Raises:
            DlfmError: `open_file` rejects the content.
        """
        with self._rename_in_errors():
            source = open_file(self.path)

        def read_tables() -> Iterator[NumberedTable]:
            with self._rename_in_errors():
                yield from source.read_tables()

        return replace(source, name=self.name, read_tables=read_tables)

    @contextmanager
    def _rename_in_errors(self) -> Iterator[None]:
        """Replace the temporary path by `name` in a `DlfmError`."""
        try:
            yield
        except DlfmError as error:
            raise DlfmError(str(error).replace(str(self.path), self.name)) from None
