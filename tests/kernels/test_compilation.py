from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numba
import pytest

from dlfm_jax.kernels.compilation import compile_kernel, get_cache_directory


def double_number(number):
    return 2 * number


def run_new_kernel(argument=21):
    """Return the result, and whether the code came from the cache."""
    kernel = compile_kernel(double_number)
    return kernel(argument), bool(kernel.stats.cache_hits)


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path):
    with patch.object(numba.config, "CACHE_DIR", str(tmp_path / "cache")):
        yield


def test_second_process_loads_cached_code_of_same_signature():
    assert [run_new_kernel(), run_new_kernel(), run_new_kernel(0.25)] == [(42, False), (42, True), (0.5, False)]
    assert get_cache_directory().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:],
    ],
)
def test_damaged_file_is_compiled_again_and_replaced(damage):
    run_new_kernel()
    [path] = get_cache_directory().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [run_new_kernel(), run_new_kernel()] == [(42, False), (42, True)]


def test_file_of_other_signature_is_not_loaded():
    run_new_kernel(0.25)
    [float_path] = get_cache_directory().iterdir()
    run_new_kernel()
    [integer_path] = set(get_cache_directory().iterdir()) - {float_path}
    float_path.replace(integer_path)
    assert run_new_kernel() == (42, False)


def test_unwritable_cache_costs_only_compilation(tmp_path):
    (tmp_path / "cache").write_text("a file in place of the directory")
    assert [run_new_kernel(), run_new_kernel()] == [(42, False)] * 2


def test_concurrent_writers_leave_one_complete_file():
    with ThreadPoolExecutor(4) as threads:
        assert [result for result, _ in threads.map(run_new_kernel, range(4))] == [0, 2, 4, 6]
    assert len(list(get_cache_directory().iterdir())) == 1
    assert run_new_kernel() == (42, True)
