"""The arguments of the training step: the static `Algorithm`, the traced `Hyperparameters` and the trained `State`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import optax
from flax import struct
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from dlfm_jax.core.evidence import Evidence
from dlfm_jax.layout import Layout
from dlfm_jax.models import Forward


@dataclass(frozen=True)
class Algorithm:
    """The static arguments of training. Changing one recompiles the step.

    Attributes:
        forward: The model's forward function, such as `models.ffm.forward`.
        optimizer: Builds an element-wise optax transform from keyword arguments, as `optim.adagrad` does.
        backend: The key in `core.backends.BACKENDS` of the operations that `dlfm_jax.search` applies to the state.
    """

    forward: Forward
    optimizer: Callable[..., optax.GradientTransformation]
    backend: Literal["xla", "numba"] = "xla"


class Group(struct.PyTreeNode):
    """The hyperparameters of the linear weights or of the factors. Each is a scalar, or an array of shape (fields,).

    Attributes:
        optimizer: The keyword arguments of `Algorithm.optimizer`.
        l2: λ. Each occurrence of a value adds λ/2·θ², times the row's weight, to the loss.
        mean: The mean of a fallback's initial weights.
        spread: A fallback's weights are initialised to `mean` ± `spread`. Only the sign is random, so that no entry
            starts with an advantage in magnitude.
        noise: A value's weights are initialised to its fallback's ± `noise`.
        greenhouse_scale: The multiplier of `spread` for entries that are allocated in the Greenhouse.
    """

    optimizer: dict[str, ArrayLike]
    l2: ArrayLike = 0.0
    mean: ArrayLike = 0.0
    spread: ArrayLike = 0.0
    noise: ArrayLike = 0.0
    greenhouse_scale: ArrayLike = 1.0


class Hyperparameters(struct.PyTreeNode):
    """The traced arguments of training. Changing their values does not recompile the step.

    Attributes:
        bias: The keyword arguments of `Algorithm.optimizer` for the bias.
        linear: The hyperparameters of the linear weights.
        factors: The hyperparameters of the factors.
        seed: The seed of the initial weights' signs.
        coupling: The keyword arguments of `Algorithm.optimizer` for the coupling matrix. None means those of `bias`.
    """

    bias: dict[str, ArrayLike]
    linear: Group
    factors: Group
    seed: ArrayLike = 0
    coupling: dict[str, ArrayLike] | None = None


class Table(struct.PyTreeNode):
    """An embedding table, with one row for each value of its fields.

    Attributes:
        weights: The stored weights. Some may be stale: see `dlfm_jax.core.tables`.
        row_versions: For each row, `max(Layout.next_serial, 1)` at its last update, or 0 if it was never updated.
            It may be None in a table that is used only for prediction and has no stale weights.
        optimizer_state: The optimizer's state for `weights`.
        scratch: A work buffer for deduplicating the ids of a batch.
        mesh: The devices over which the rows are sharded, or None. With a mesh, the rows are padded to a multiple of
            the device count.
    """

    weights: Float[Any, "values width"]
    row_versions: Int[Any, " values"]
    optimizer_state: optax.OptState
    scratch: Int[Any, " values"]
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)


class DenseWeights(NamedTuple):
    """Weights that every row of a batch reads.

    Attributes:
        weights: The weights.
        optimizer_state: The optimizer's state for `weights`.
    """

    weights: Float[Any, "..."]
    optimizer_state: optax.OptState


class State(struct.PyTreeNode):
    """Everything that training changes.

    Attributes:
        layout: The entry in each slot.
        tables: The embedding tables, with the keys of `Structure.table_fields`.
        bias: The bias. If `Structure.bias` is false, it is a constant that receives no gradient.
        bias_optimizer_state: The optimizer's state for `bias`.
        evidence: The statistics of each entry's effect on the loss.
        coupling: The coupling matrix of FwFM or FmFM, or None.
    """

    layout: Layout
    tables: dict[str, Table]
    bias: Float[Any, ""]
    bias_optimizer_state: optax.OptState
    evidence: Evidence
    coupling: DenseWeights | None = None

    @property
    def mesh(self) -> Mesh | None:
        """The devices over which the tables, and the rows of each batch, are sharded. None for a single device."""
        return next(iter(self.tables.values())).mesh
