"""Compiling an XLA computation for one CPU core.

XLA partitions each large kernel over all cores, so a step's arrays move between their caches many times. That costs
CPU time, and saves wall time only while the cores would otherwise be idle.
"""

import os
from functools import partial

import jax

jit_single_threaded = partial(
    jax.jit,
    compiler_options={
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        "xla_cpu_enable_concurrency_optimized_scheduler": False,
    },
)
"""`jax.jit` for an outermost call. Its options have no effect on an accelerator."""


def has_spare_cores() -> bool:
    """Return whether the machine has more than two cores. With two, the host-side work needs the second."""
    return (os.cpu_count() or 1) > 2
