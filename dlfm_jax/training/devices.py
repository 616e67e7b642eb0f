"""The backend, the devices and the processes that a run uses.

In a multi-process run, every process reads all the data and makes the same decisions. Only the primary one writes.
"""

__lazy_modules__ = ["dlfm_jax.core.sharding", "jax", "jax.experimental", "jax.extend.backend", "jax.sharding"]

import hashlib
import json
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.backend import register_backend_factory
from jax.sharding import Mesh

from dlfm_jax.config import KERNEL_KINDS, Config, DevicesConfig
from dlfm_jax.core.sharding import AXIS
from dlfm_jax.errors import DlfmError

_LOOPBACK_PREFIXES = ("localhost", "127.", "[::1]")
_HEARTBEAT_TIMEOUT_SECONDS = 30
_COLLECTIVE_ERROR_KEYWORDS = ("gloo", "nccl", "unavailable")


class MeshAssignment(NamedTuple):
    """Where the models of a run train. At most one of the meshes is set, and neither is for a single device.

    Attributes:
        table_mesh: The devices across which each model's tables and batches are sharded.
        member_mesh: The devices across which the members of a group are sharded.
        backend: The implementation of the training step.
    """

    table_mesh: "Mesh | None" = None
    member_mesh: "Mesh | None" = None
    backend: Literal["xla", "numba"] = "xla"


class DeviceSelection(NamedTuple):
    """The hardware that the user asked for. It becomes a `MeshAssignment` once the config is resolved.

    Attributes:
        mesh: The devices, or None for a single one.
        spread: The value of `devices.spread`.
        backend: The value of `train.backend`.
    """

    mesh: "Mesh | None" = None
    spread: str | None = None
    backend: str = "auto"

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Connect to any other processes, and select the devices. For the default config, this does not import JAX.

        Args:
            config: A config with its hardware keys.

        Returns:
            `devices.count` devices. The default is one device, or all of them in a multi-process run.

        Raises:
            DlfmError: If the `devices` keys are inconsistent, JAX has too few devices, or the connection fails.
        """
        _connect_processes(config.devices)
        requested_count = config.devices.count
        if requested_count is None and count_processes() == 1:
            return cls(None, config.devices.spread, config.train.backend)
        devices = jax.devices()
        device_count = len(devices) if requested_count is None or requested_count == "all" else int(requested_count)
        if device_count > len(devices):
            hint = f" For virtual ones, set JAX_NUM_CPU_DEVICES={device_count}." if devices[0].platform == "cpu" else ""
            raise DlfmError(
                f"devices.count={device_count}, but JAX finds {len(devices)} of kind {devices[0].device_kind}.{hint}"
            )
        if jax.process_count() > 1 and device_count < len(devices):
            raise DlfmError(
                f"devices.count={device_count}, but processes that train together use all their {len(devices)} "
                "devices. Drop devices.count."
            )
        mesh = Mesh(np.array(devices[:device_count]), (AXIS,)) if device_count > 1 else None
        return cls(mesh, config.devices.spread, config.train.backend)

    def needs_exclusive_use(self, config: Config) -> bool:
        """Test whether a trial of a sweep occupies all the hardware.

        Args:
            config: The trial's resolved config.

        Returns:
            True for a population, and for a model whose tables are sharded.
        """
        return config.search.is_population or self.spread == "tables"

    def assign_mesh(self, config: Config, *, is_trial: bool = False) -> MeshAssignment:
        """Decide what is sharded across the devices, and select the backend.

        Args:
            config: The resolved config.
            is_trial: Whether the run is a trial of a sweep, which by default shards its trials rather than tables.

        Returns:
            By default, an assignment that shards a population's members, or the tables of any other model.

        Raises:
            DlfmError: If `devices.spread` or `train.backend` does not apply to `config`.
        """
        if is_trial and not self.needs_exclusive_use(config):
            return MeshAssignment(backend=self._select_backend(config))
        if self.spread == "members" and not config.search.is_population:
            raise DlfmError("devices.spread=members needs search.strategy=population. For one model, use tables.")
        backend = self._select_backend(config)
        if config.search.is_population and self.spread != "tables":
            return MeshAssignment(member_mesh=self.mesh, backend=backend)
        return MeshAssignment(table_mesh=self.mesh, backend=backend)

    def _select_backend(self, config: Config) -> Literal["xla", "numba"]:
        """Return the backend for a resolved `config`. `auto` selects Numba on one CPU device, if it has the model."""
        is_supported = config.model.kind in KERNEL_KINDS
        if self.backend != "numba":
            is_on_one_cpu = self.mesh is None and jax.default_backend() == "cpu"
            return "numba" if self.backend == "auto" and is_supported and is_on_one_cpu else "xla"
        if not is_supported:
            raise DlfmError(
                f"train.backend=numba supports model.kind {', '.join(KERNEL_KINDS)}, and this model is "
                f"{config.model.kind}. Use train.backend=auto or xla."
            )
        if self.mesh is not None:
            raise DlfmError(
                f"train.backend=numba trains on the CPU of one process, and this run has {self.mesh.size} devices. "
                "Use train.backend=auto or xla, or leave out the devices keys."
            )
        return "numba"


def count_processes() -> int:
    """Return the number of processes that train together. For a single one, this does not import JAX."""
    return jax.process_count() if "jax" in sys.modules else 1


def is_primary_process() -> bool:
    """Return whether this is process 0, or the only process."""
    return count_processes() == 1 or jax.process_index() == 0


def all_reduce_max(*values: int) -> list[int]:
    """Take the elementwise maximum over all processes. Every process must call this.

    Args:
        *values: This process's int32 values.

    Returns:
        The maximum of each value.
    """
    if jax.process_count() == 1:
        return list(values)
    return _all_gather(np.array(values, np.int32)).max(axis=0).tolist()


def check_processes_agree(values_by_name: Mapping[str, object]) -> None:
    """Compare values across all processes. Every process must call this.

    Args:
        values_by_name: JSON-serializable values. The error message uses their names.

    Raises:
        DlfmError: If a value differs between two processes.
    """
    if jax.process_count() == 1:
        return
    for name, value in values_by_name.items():
        digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
        digests = _all_gather(np.frombuffer(digest, np.int32))
        differs_from_primary = (digests != digests[0]).any(axis=1)
        if differs_from_primary.any():
            raise DlfmError(
                f"Processes 0 and {differs_from_primary.argmax()} differ in their {name}. All need the same settings "
                "and data and, to resume, the same run directory."
            )


@contextmanager
def translate_peer_errors() -> Iterator[None]:
    """Explain the error with which a collective operation fails after another process has died.

    Yields:
        Once.

    Raises:
        ConnectionError: Instead of the error of the collective operation.
    """
    try:
        yield
    except (RuntimeError, ValueError) as error:
        is_collective_error = any(keyword in str(error).lower() for keyword in _COLLECTIVE_ERROR_KEYWORDS)
        if not is_collective_error or count_processes() == 1:
            raise
        raise ConnectionError(
            "Another process of this run has stopped. The last checkpoint, if any, is intact: start again with "
            f"--resume, on any number of devices. The exchange failed with: {str(error).splitlines()[0]}"
        ) from None


def _all_gather(array: np.ndarray) -> np.ndarray:
    """Return the `array` of every process, stacked along a new first axis."""
    return np.asarray(multihost_utils.process_allgather(array))


def _connect_processes(devices_config: DevicesConfig) -> None:
    """Initialize `jax.distributed` from `devices_config`, unless it has no coordinator or the caller has done so."""
    coordinator = devices_config.coordinator
    process_count = devices_config.processes
    process_index = devices_config.process
    if coordinator is None and (process_count is not None or process_index is not None):
        raise DlfmError("devices.processes and devices.process need devices.coordinator, the host:port of process 0.")
    if coordinator is None or jax.distributed.is_initialized():
        return
    if coordinator != "auto" and (process_index is None or process_index >= (process_count or 0)):
        raise DlfmError(
            "devices.coordinator needs devices.processes, and devices.process from 0 to one less. Found "
            f"devices.processes={process_count} and devices.process={process_index}."
        )
    address = None if coordinator == "auto" else coordinator
    try:
        jax.distributed.initialize(
            address,
            process_count,
            process_index,
            coordinator_bind_address=address,  # By default, the coordinator listens on every interface.
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            cluster_detection_method=address and "deactivate",
        )
    except (RuntimeError, ValueError) as error:
        raise DlfmError(f"Cannot join the processes at devices.coordinator={coordinator}: {error}") from None
    with suppress(TypeError, ValueError):  # JAX has replaced the SIGTERM handler. Only the main thread can restore it.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    if coordinator.startswith(_LOOPBACK_PREFIXES):
        _bind_cpu_collectives(coordinator.rpartition(":")[0].strip("[]"))


def _bind_cpu_collectives(host: str) -> None:
    """Bind CPU collectives to `host`. JAX binds them to the hostname's address, and has no public setting for it."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def create_cpu_client() -> object:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(distributed.global_state.client, host))

    register_backend_factory("cpu", create_cpu_client, priority=0, fail_quietly=False)
