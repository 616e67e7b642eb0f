import subprocess
import sys

import numpy as np
import pytest

from dlfm_jax import models, search
from dlfm_jax.layout import Role, create_uniform_layout, searchable_layout

import toy


def test_parameter_counts_match_worked_example():
    linear_and_bias = 10 + 20 + 30 + 1
    ffm = create_uniform_layout(models.ffm.structure((10, 20, 30), 4))
    assert ffm.count_parameters() == 4 * 2 * 60 + linear_and_bias
    fm = create_uniform_layout(models.fm.structure((10, 20, 30), 4))
    assert fm.count_parameters() == 4 * 60 + linear_and_bias
    offset = searchable_layout(models.offset.structure((10, 20, 30), (2,), k_single=1, k_pair=2))
    assert (offset.count_entries(), offset.count_parameters()) == (4, (10 + 20) * 3 + 30 * 4 + linear_and_bias)


@pytest.mark.parametrize("kind", toy.KINDS)
def test_every_block_has_one_greenhouse_entry(kind):
    layout = searchable_layout(toy.create_structure(kind))
    assert sorted(layout.block[layout.role == Role.GREENHOUSE]) == list(range(len(layout.structure.blocks)))
    assert tuple(layout.lengths()) == layout.structure.lengths


@pytest.mark.parametrize(
    "structure",
    [models.ffm.structure((5,) * 8, 4), models.offset.structure((5,) * 8, (7,), 4, 4)],
    ids=["ffm", "offset"],
)
def test_block_can_grow_sixfold_without_shrinking_blocks_with_common_fields(structure):
    layout = searchable_layout(structure)
    block = structure.blocks.index((0, 1))
    unrelated = [i for i, fields in enumerate(structure.blocks) if not {0, 1} & set(fields)]
    for _ in range(20):
        removed_slots = np.flatnonzero((layout.role == Role.LIVE) & np.isin(layout.block, unrelated))[:1]
        added_slots = np.flatnonzero((layout.role == Role.GREENHOUSE) & (layout.block == block))
        layout = search.replace_entries(layout, removed_slots, added_slots)
    assert layout.lengths()[block] == 24


def list_imported_modules(statements):
    code = "; ".join([*statements, "import sys", "print(*sys.modules)"])
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Lazy imports need Python 3.15.")
def test_metrics_and_model_table_do_not_import_jax():
    statements = [
        "from dlfm_jax import core, models",
        "core.metrics.sigmoid(0)",
        "models.BUILTIN_MODELS['ffm'].structure((2, 2), 1)",
    ]
    assert "jax" not in list_imported_modules(statements)


@pytest.mark.slow
def test_numerical_packages_import_no_io_library():
    packages = "core, layout, models, optim, search"
    resolve_lazy_names = f"[getattr(package, name) for package in ({packages}) for name in package.__all__]"
    loaded = list_imported_modules([f"from dlfm_jax import {packages}", resolve_lazy_names])
    assert "jax" in loaded
    assert not {"pyarrow", "polars", "pandas", "pydantic", "typer", "safetensors"} & set(loaded)
