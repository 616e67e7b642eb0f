"""The training state, the losses and the training step, as pure functions over frozen pytrees.

`train_step.step` is the entry point for reading. It takes a `Batch` through these modules:

1. `tables` deduplicates the batch's ids and gathers their table rows.
2. `forward` passes the rows to the model, which returns one term of the logit for each slot.
3. `losses` computes the loss, and the loss with each entry removed or added. `evidence` accumulates the differences.
4. `update` applies the optimizer to the gathered rows, and `tables` writes them back.

`kernel_step` runs the same step on the fused CPU kernel. The imports below are lazy, so that `metrics` can be used
without importing JAX. No module may therefore have the name of an exported function.
"""

__lazy_modules__ = [
    "dlfm_jax.core.batch",
    "dlfm_jax.core.evidence",
    "dlfm_jax.core.losses",
    "dlfm_jax.core.maintenance",
    "dlfm_jax.core.sharding",
    "dlfm_jax.core.state",
    "dlfm_jax.core.train_step",
]

from dlfm_jax.core import metrics
from dlfm_jax.core.batch import Batch
from dlfm_jax.core.evidence import Evidence
from dlfm_jax.core.losses import Losses, compute_training_loss, entry_losses, log_loss
from dlfm_jax.core.maintenance import (
    clone_state,
    clone_state_into,
    compute_max_abs_weight,
    decay_accumulators,
    replace_optimizer,
)
from dlfm_jax.core.sharding import to_devices, to_host
from dlfm_jax.core.state import Algorithm, DenseWeights, Group, Hyperparameters, State, Table
from dlfm_jax.core.train_step import (
    allocate_state,
    apply_layout,
    compute_logits,
    init,
    population_steps,
    step,
    steps,
    terms,
)

__all__ = [
    "Algorithm",
    "Batch",
    "DenseWeights",
    "Evidence",
    "Group",
    "Hyperparameters",
    "Losses",
    "State",
    "Table",
    "allocate_state",
    "apply_layout",
    "clone_state",
    "clone_state_into",
    "compute_logits",
    "compute_max_abs_weight",
    "compute_training_loss",
    "decay_accumulators",
    "entry_losses",
    "init",
    "log_loss",
    "metrics",
    "population_steps",
    "replace_optimizer",
    "step",
    "steps",
    "terms",
    "to_devices",
    "to_host",
]
