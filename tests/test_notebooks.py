"""Each notebook runs in a Jupyter kernel, at a small size. A directory of the test replaces Colab's `/content`."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

pytestmark = pytest.mark.slow
NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "colab"
NOTEBOOK_NAMES = sorted(path.stem for path in NOTEBOOK_DIRECTORY.glob("*.ipynb"))
ROW_COUNT = 12_000
JAX_ENVIRONMENT = {
    "JAX_NUMPY_RANK_PROMOTION": "raise",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # At this size, most of the time is compilation.
}

ASSERTIONS = {
    "quick_start": 'assert runs["DLFM"].summary["parameters"] <= runs["uniform"].summary["parameters"] / 2',
    "your_csv": """
assert prediction_summary["rows"] == ROW_COUNT
assert (run_directory / "report.html").exists()""",
    "pure_functions": "assert lengths[0, 1] > 2",
    "emi": """
losses = {name: run.summary["progressive"]["logloss"] for name, run in runs.items()}
assert losses["EMI"] < losses["cold start"], losses""",
    "sweep": 'assert results["logloss"].count() == results["logloss"].nunique() == 16',
}

MOCK_COLAB = """
import sys
from unittest.mock import Mock

sys.modules["google.colab"] = Mock()
"""

EXIT_AFTER_CHECKPOINT = """
import os

import dlfm_jax

original_train = dlfm_jax.train


def exit_after_checkpoint(event):
    if isinstance(event, dlfm_jax.training.Checkpointed):
        os._exit(1)


dlfm_jax.train = lambda *args, callback, **kwargs: original_train(*args, callback=exit_after_checkpoint, **kwargs)
"""


@contextmanager
def start_kernel():
    """Yield the client of a new kernel, which listens on the loopback interface."""
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=600, shutdown_kernel="immediate")
    client.km = AsyncKernelManager(ip="127.0.0.1")
    with client.setup_kernel(env=os.environ | JAX_ENVIRONMENT, cleanup_kc=True):
        yield client


@pytest.fixture(scope="module")
def kernel():
    """One kernel for most tests, which saves importing JAX for each notebook."""
    with start_kernel() as client:
        yield client


def read_code_cells(name):
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def execute_cells(client, working_directory, sources):
    """Run `sources` in an empty namespace, and return their outputs."""
    working_directory.mkdir(exist_ok=True)
    reset_source = f"%reset -f\n__import__('os').chdir({str(working_directory)!r})"
    client.nb.cells = [nbformat.v4.new_code_cell(source) for source in (reset_source, *sources)]
    for index, cell in enumerate(client.nb.cells):
        client.execute_cell(cell, index)
    return [output for cell in client.nb.cells for output in cell.outputs]


def read_small_notebook(name, content_directory):
    sources = (re.sub(r"(?m)^ROW_COUNT = .*", f"ROW_COUNT = {ROW_COUNT}", source) for source in read_code_cells(name))
    return [source.replace("/content", content_directory.as_posix()) for source in sources]


def read_installation_cell(source_value):
    return read_code_cells("quick_start")[0].replace('SOURCE = ""', f"SOURCE = {source_value!r}")


@pytest.mark.parametrize("name", sorted(set(NOTEBOOK_NAMES) - {"long_run"}))
def test_notebook_runs(name, kernel, tmp_path):
    outputs = execute_cells(kernel, tmp_path, [*read_small_notebook(name, tmp_path), ASSERTIONS[name]])
    assert any("image/png" in output.get("data", {}) for output in outputs) == (name != "pure_functions")


def test_long_run_resumes_from_drive_in_another_kernel(kernel, tmp_path):
    sources = [MOCK_COLAB, *read_small_notebook("long_run", tmp_path)]
    with start_kernel() as first_kernel, pytest.raises(DeadKernelError):
        execute_cells(first_kernel, tmp_path / "first_runtime", [EXIT_AFTER_CHECKPOINT, *sources])
    assertions = """
del sys.modules["google.colab"]
assert [call[0] for call in drive.method_calls] == ["mount", "flush_and_unmount"]
assert run.summary["resumed_from_row"] >= ROW_COUNT // 5
assert run.summary["test"] == dlfm.train(config, LOG_PATH).summary["test"]"""
    execute_cells(kernel, tmp_path / "second_runtime", [*sources, assertions])
    assert (tmp_path / "drive/MyDrive/runs/long_run/simulated/served.safetensors").exists()


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_only_first_line_is_marked_and_unset_source_is_explained(name, kernel, tmp_path):
    sources = read_code_cells(name)
    assert sources[0].startswith('SOURCE = ""  # EDIT THIS LINE')
    assert "".join(sources).count("EDIT") == 1
    hide_package = "import sys, dlfm_jax; sys.modules['hidden'] = dlfm_jax; sys.modules['dlfm_jax'] = None"
    with pytest.raises(CellExecutionError) as error:
        execute_cells(kernel, tmp_path, [hide_package, sources[0]])
    execute_cells(kernel, tmp_path, ["import sys; sys.modules['dlfm_jax'] = sys.modules.pop('hidden')"])
    assert error.value.evalue.startswith("SOURCE is not set. In the first line")


def test_source_is_installed_and_failures_stop_the_notebook(kernel, tmp_path):
    # `python -m pip` finds this module in the working directory, so nothing is installed.
    (tmp_path / "pip.py").write_text("import sys\nopen('arguments', 'w').write(sys.argv[-1])")
    (tmp_path / "my clone").mkdir()
    execute_cells(kernel, tmp_path, [read_installation_cell("my clone")])
    assert (tmp_path / "my clone").samefile((tmp_path / "arguments").read_text())
    (tmp_path / "pip.py").write_text("raise SystemExit('invalid wheel')")
    for source_value, message in [("my clone", "invalid wheel"), ("dlfm-jax", "which does not exist")]:
        with pytest.raises(CellExecutionError) as error:
            execute_cells(kernel, tmp_path, [read_installation_cell(source_value)])
        assert message in error.value.evalue
