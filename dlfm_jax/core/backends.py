"""The operations on a whole state that differ between the two backends. `Algorithm.backend` selects one.

With `xla`, the state holds JAX arrays and each operation is a compiled function. With `numba`, it holds NumPy arrays,
the fused CPU kernel updates them in place, and XLA compiles nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax.sharding import Mesh
from jax.typing import ArrayLike

from dlfm_jax.core import host_state, maintenance
from dlfm_jax.core.sharding import to_devices
from dlfm_jax.core.state import Algorithm, Hyperparameters, State, Table
from dlfm_jax.core.train_step import apply_layout, init
from dlfm_jax.layout import Layout


class Backend(NamedTuple):
    """The functions of one backend. Each has the contract of the XLA function that its description names.

    Attributes:
        init_state: `core.init`.
        apply_layout: `core.apply_layout`.
        from_host: `core.to_devices`.
        clone_state: `core.clone_state`.
        clone_state_into: `core.clone_state_into`.
        compute_max_abs_weight: `core.compute_max_abs_weight`.
        decay_accumulators: `core.decay_accumulators`.
    """

    init_state: Callable[[Algorithm, Hyperparameters, Layout, Mesh | None], State]
    apply_layout: Callable[[Algorithm, Hyperparameters, State, Layout], State]
    from_host: Callable[[State, Mesh | None], State]
    clone_state: Callable[[State], State]
    clone_state_into: Callable[[dict[str, Table], State], State]
    compute_max_abs_weight: Callable[[State], ArrayLike]
    decay_accumulators: Callable[[State, ArrayLike], State]


BACKENDS = {
    "xla": Backend(
        init_state=init,
        apply_layout=apply_layout,
        from_host=to_devices,
        clone_state=maintenance.clone_state,
        clone_state_into=maintenance.clone_state_into,
        compute_max_abs_weight=maintenance.compute_max_abs_weight,
        decay_accumulators=maintenance.decay_accumulators,
    ),
    "numba": Backend(
        init_state=lambda algorithm, hyper, layout, mesh: host_state.init_state(algorithm, hyper, layout),
        apply_layout=host_state.apply_layout,
        from_host=lambda state, mesh: host_state.adopt_state(state),
        clone_state=host_state.clone_state,
        clone_state_into=lambda buffers, state: host_state.clone_state(state, buffers),
        compute_max_abs_weight=host_state.compute_max_abs_weight,
        decay_accumulators=host_state.decay_accumulators,
    ),
}
"""The backend for each value of `Algorithm.backend`."""
