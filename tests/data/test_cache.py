import ast
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import dlfm_jax
from dlfm_jax.data import cache as cache_module
from dlfm_jax.data.cache import HASHED_SUBPACKAGES, Cache

from file_systems import emulate_windows, limit_file_size
from stored_files import flip_bit

PACKAGE_DIRECTORY = Path(dlfm_jax.__file__).parent
TABLE = pa.table({"x": np.random.default_rng(0).random(1000)})
MODULES_WITHOUT_EFFECT_ON_CACHE = {"atomic_write", "errors", "overwrite", "core.batch", "core.metrics", "kernels.tiles"}
"""These write output files, format errors, or consume rows that have already been encoded."""


def store_tables(cache, key, table_count=1):
    """Store `table_count` copies of `TABLE`, with `key` as the metadata."""
    return cache.store_entry(key, [TABLE] * table_count, len(TABLE) * table_count, key.encode)


def find_module_path(module_name):
    """Return the source file of a dotted name relative to the package, or None if it is not a module."""
    base_path = PACKAGE_DIRECTORY.joinpath(*module_name.split("."))
    return next((path for path in (base_path.with_suffix(".py"), base_path / "__init__.py") if path.is_file()), None)


def list_imported_modules(path):
    """Return the package's modules that the file `path` imports at its top level, without the package's name."""
    module_names = set()
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.Import):
            module_names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "dlfm_jax":
            for alias in node.names:
                submodule_name = f"{node.module}.{alias.name}"
                is_submodule = find_module_path(submodule_name.removeprefix("dlfm_jax."))
                module_names.add(submodule_name if is_submodule else node.module)
    return {name.removeprefix("dlfm_jax.") for name in module_names if name.startswith("dlfm_jax.")}


def test_source_hash_covers_every_module_that_determines_cached_content():
    reachable_modules = {"data"}
    pending_modules = ["data"]
    while pending_modules:
        imported_modules = list_imported_modules(find_module_path(pending_modules.pop()))
        new_modules = imported_modules - reachable_modules - MODULES_WITHOUT_EFFECT_ON_CACHE
        reachable_modules |= new_modules
        pending_modules += new_modules
    assert {"config", "data.fields.serialization", "data.formats.csv", "kernels.simd"} <= reachable_modules
    assert [name for name in reachable_modules if name.partition(".")[0] not in HASHED_SUBPACKAGES] == []


@pytest.mark.parametrize(
    ("module_name", "is_invalidated"),
    [
        ("data.encoding", True),
        ("data.fields.serialization", True),
        ("data.compiled.tokenizer", True),
        ("config", True),
        ("kernels.simd", True),
        ("models.ffm", False),
    ],
)
def test_source_edit_invalidates_entries_only_if_it_can_change_them(tmp_path, monkeypatch, module_name, is_invalidated):
    package_copy = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "edited", ignore=shutil.ignore_patterns("__pycache__"))
    with (package_copy / find_module_path(module_name).relative_to(PACKAGE_DIRECTORY)).open("a") as file:
        file.write("EDITED = True\n")
    cache = Cache(tmp_path / "cache", 10**6)
    store_tables(cache, "a")
    monkeypatch.setattr(cache_module, "_PACKAGE_DIRECTORY", package_copy)
    assert (cache.load_entry("a") is None) == is_invalidated


def test_cache_evicts_least_recently_used_entries_and_no_other_files(tmp_path):
    cache = Cache(tmp_path, 30_000)
    user_file = tmp_path / "user.csv"
    user_file.write_bytes(b"x" * 50_000)
    open_entries = [store_tables(cache, key) for key in "abc"]
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0) if path == user_file else (1, 1))
    assert cache.load_entry("a").metadata == b"a"
    store_tables(cache, "d", 2)
    assert [key for key in "abcd" if cache.load_entry(key)] == ["a", "d"]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 30_000 + user_file.stat().st_size
    assert open_entries[1].spool.read_all().equals(TABLE)


def test_oversized_entry_evicts_nothing_and_leaves_no_file(tmp_path):
    cache = Cache(tmp_path, 30_000)
    store_tables(cache, "a")
    assert store_tables(cache, "large", 10) == (None, b"large")
    assert len(list(tmp_path.iterdir())) == 1
    assert cache.load_entry("a").metadata == b"a"


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-1], lambda data: b"", lambda data: data[:900] + b"?" + data[901:]],
    ids=["truncated", "empty", "changed byte"],
)
def test_corrupt_entry_is_cache_miss(tmp_path, corrupt):
    store_tables(Cache(tmp_path, 10**6), "a", 2)
    [path] = tmp_path.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert Cache(tmp_path, 10**6).load_entry("a") is None


def test_unwritable_directory_falls_back_to_temporary_file(tmp_path):
    (tmp_path / "file").touch()
    assert store_tables(Cache(tmp_path / "file/cache", 10**6), "a").spool.read_all().equals(TABLE)


def test_concurrent_stores_and_evictions_return_complete_entries(tmp_path):
    cache = Cache(tmp_path, 60_000)

    def check_entry(index):
        key = str(index % 5)
        entry = cache.load_entry(key) or store_tables(cache, key, 3)
        return entry.metadata == key.encode() and entry.spool.read_all().equals(pa.concat_tables([TABLE] * 3))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(check_entry, range(60)))


def test_damaged_entry_is_replaced_by_rebuilt_one(tmp_path):
    cache = Cache(tmp_path, 10**6)
    store_tables(cache, "a")
    [damaged_path] = tmp_path.iterdir()
    flip_bit(damaged_path, 8000)
    assert cache.load_entry("a") is None
    store_tables(cache, "a")
    assert cache.load_entry("a").spool.read_all().equals(TABLE)
    assert len(list(tmp_path.iterdir())) == 1


def test_cache_neither_renames_nor_needs_to_delete_open_files(tmp_path):
    cache = Cache(tmp_path, 20_000)
    with emulate_windows():
        open_entries = [store_tables(cache, key) for key in "abc"]
        assert store_tables(cache, "large", 10).spool is None
        assert [cache.load_entry(key).metadata for key in "abc"] == [entry.metadata for entry in open_entries]
    assert len(list(tmp_path.iterdir())) == 3


def test_full_disk_stores_no_entry_and_raises_nothing(tmp_path):
    with limit_file_size(10_000):
        entry = store_tables(Cache(tmp_path, 10**6), "a", 3)
    assert (entry, list(tmp_path.iterdir())) == ((None, b"a"), [])
