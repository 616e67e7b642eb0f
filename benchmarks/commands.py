"""Running a command in a subprocess, measuring its time and peak memory, and parsing the output of `dlfm train`."""

import os
import re
import subprocess
import sys
import tempfile
import time
from subprocess import PIPE
from typing import Any, NamedTuple

from dlfm_jax.kernels.compilation import get_cache_directory

SELECTION_START_PATTERN = r"^Trying"
TRAINING_START_PATTERN = r"^Training"
ROW_COUNT_PATTERN = r"on ([\d,]+) rows"
PROGRESS_PATTERN = r"rows/s"
FIRST_EPOCH_PERCENT_PATTERN = r"(\d+)% +epoch 1 "
PROGRESSIVE_LOSS_PATTERN = r"^progressive +[\d,]+ +([\d.]+)"
TEST_LOSS_PATTERN = r"^test +[\d,]+ +([\d.]+)"

# Linux initialises a child's peak memory to its parent's, so a small intermediate process starts the command.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


class CommandResult(NamedTuple):
    """The measurements and output of one command.

    Attributes:
        seconds: The wall-clock time.
        peak_mib: The peak resident memory in MiB.
        lines: Each line of stdout and stderr, after its time in seconds since the command started.
    """

    seconds: float
    peak_mib: float
    lines: list[tuple[float, str]]

    def find_matches(self, pattern: str) -> list[tuple[float, re.Match[str]]]:
        """Search every line of the output.

        Args:
            pattern: A regular expression.

        Returns:
            The time and the match of each matching line.
        """
        return [(line_time, match) for line_time, line in self.lines if (match := re.search(pattern, line))]

    def parse_number(self, pattern: str) -> float:
        """Extract a number from the output.

        Args:
            pattern: A regular expression whose first group is a number, optionally with thousands separators.

        Returns:
            The number in the last matching line.

        Raises:
            IndexError: If no line matches.
        """
        _, match = self.find_matches(pattern)[-1]
        return float(match[1].replace(",", ""))


def run_command(
    *arguments: object,
    directory: str | os.PathLike[str] | None = None,
    is_first_run: bool = False,
    expected_status: int = 0,
) -> CommandResult:
    """Run a program once, with an empty row cache.

    Args:
        *arguments: The program and its arguments.
        directory: The working directory.
        is_first_run: Whether the cache of compiled kernels is empty too.
        expected_status: The expected exit status.

    Returns:
        The measurements and the output.

    Raises:
        RuntimeError: If the exit status differs from `expected_status`. The message is the program's output.
    """
    command_line = [sys.executable, "-c", _LAUNCHER_SCRIPT, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as cache_directory:
        kernel_cache_directory = cache_directory if is_first_run else str(get_cache_directory().parent)
        environment = os.environ | {"XDG_CACHE_HOME": cache_directory, "NUMBA_CACHE_DIR": kernel_cache_directory}
        start_time = time.perf_counter()
        with subprocess.Popen(
            command_line, cwd=directory, env=environment, stdout=PIPE, stderr=PIPE, text=True
        ) as process:
            lines = [(time.perf_counter() - start_time, line) for line in process.stderr or ()]
            peak_kib, _ = process.communicate()
        seconds = time.perf_counter() - start_time
    if process.returncode != expected_status:
        raise RuntimeError("".join(line for _, line in lines))
    return CommandResult(seconds, int(peak_kib) / 2**10, lines)


def run_dlfm(*arguments: object, **options: Any) -> CommandResult:
    """Run the `dlfm` program with `run_command`.

    Args:
        *arguments: The command and its arguments.
        **options: The keyword arguments of `run_command`.

    Returns:
        The measurements and the output.
    """
    return run_command(sys.executable, "-m", "dlfm_jax", *arguments, **options)


def compute_training_rate(result: CommandResult, first_index: int = 0, last_index: int = -1) -> float:
    """Compute the throughput between two progress lines of the first epoch.

    Args:
        result: The result of `dlfm train`, which prints a progress line at the start and after each quarter.
        first_index: The index of the earlier progress line.
        last_index: The index of the later progress line.

    Returns:
        Rows per second.
    """
    progress_lines = result.find_matches(FIRST_EPOCH_PERCENT_PATTERN)
    start_time, start_match = progress_lines[first_index]
    end_time, end_match = progress_lines[last_index]
    percent_trained = int(end_match[1]) - int(start_match[1])
    return result.parse_number(ROW_COUNT_PATTERN) * percent_trained / 100 / (end_time - start_time)
