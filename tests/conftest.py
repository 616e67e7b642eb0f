import os
import sys

import jax
import pytest
from hypothesis import settings

from dlfm_jax.config import defaults

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")

_MIN_SELECTION_ROWS = defaults.MIN_SELECTION_ROWS
defaults.MIN_SELECTION_ROWS = sys.maxsize  # A test trains no candidates, unless it requests `enable_selection`.


@pytest.fixture
def enable_selection(monkeypatch):
    """Select step sizes from the data, as users' runs do."""
    monkeypatch.setattr(defaults, "MIN_SELECTION_ROWS", _MIN_SELECTION_ROWS)


@pytest.fixture(scope="session", autouse=True)
def isolate_row_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_configure(config):
    """Compiled kernels are shared by the workers, the commands that tests start, and later test runs."""
    if hasattr(config, "cache"):
        os.environ.setdefault("NUMBA_CACHE_DIR", str(config.cache.mkdir("numba")))
