"""Initialising, training and querying a model. Every function is pure and compiled."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from dlfm_jax.core.batch import Batch
from dlfm_jax.core.coupling import create_initial_matrix
from dlfm_jax.core.evidence import Evidence
from dlfm_jax.core.forward import Parameters, compute_terms, gather_parameters, split_batch_by_table
from dlfm_jax.core.losses import compute_training_loss, entry_losses, sum_live_terms
from dlfm_jax.core.sharding import REPLICATED, SHARDED, replicate_arrays, take_rows
from dlfm_jax.core.state import Algorithm, DenseWeights, Hyperparameters, State
from dlfm_jax.core.tables import allocate_table, find_unique_rows, gather_rows, sum_by_index
from dlfm_jax.core.update import apply_dense_update, apply_sparse_update, create_warm_state, initialize_fallbacks
from dlfm_jax.kernels.xla_columns import index_layout
from dlfm_jax.layout import Layout
from dlfm_jax.models import Forward, ForwardOutput

_EVIDENCE_SAMPLE_DIVISOR = 16
_MIN_EVIDENCE_ROWS = 16


def init(algorithm: Algorithm, hyper: Hyperparameters, layout: Layout, mesh: Mesh | None = None) -> State:
    """Create an untrained model.

    Args:
        algorithm: The model and the optimizer.
        hyper: The optimizer's settings, and the distribution of the initial weights.
        layout: The model's entries.
        mesh: Devices over which to shard the rows of every table. Its only axis is named `devices`.

    Returns:
        A state in which every value reads as its field's fallback.
    """
    return apply_layout(algorithm, hyper, allocate_state(algorithm, hyper, layout, mesh), layout)


@partial(jax.jit, static_argnums=(0, 3))
def allocate_state(algorithm: Algorithm, hyper: Hyperparameters, layout: Layout, mesh: Mesh | None = None) -> State:
    """Allocate a state without initialising its tables. `allocate_state.eval_shape` gives only the shapes.

    Args:
        algorithm: The model and the optimizer.
        hyper: The optimizer's settings.
        layout: The model's entries.
        mesh: Devices over which to shard the rows of every table.

    Returns:
        A state with the shapes of `init`'s, in which every table weight is zero and stale.
    """
    optimizer = algorithm.optimizer(**hyper.bias)
    bias = jnp.zeros((), jnp.float32)
    tables = {
        table_name: allocate_table(layout, table_name, optimizer, mesh) for table_name in layout.structure.table_fields
    }
    state = State(layout, tables, bias, optimizer.init(bias), Evidence.create_empty(len(layout.role)))
    if layout.structure.coupling:
        matrix = create_initial_matrix(layout)
        state = state.replace(coupling=DenseWeights(matrix, create_warm_state(optimizer, matrix)))
    return state


@partial(jax.jit, static_argnums=0, donate_argnames="state")
def apply_layout(algorithm: Algorithm, hyper: Hyperparameters, state: State, layout: Layout) -> State:
    """Apply a change of layout, such as a move of the search.

    Args:
        algorithm: The model and the optimizer.
        hyper: The distribution of the initial weights.
        state: The model. Its buffers are donated.
        layout: The new layout, with the shapes of `state.layout`.

    Returns:
        The state with `layout`. Its new entries have initial weights and no evidence.
    """
    tables = {
        table_name: initialize_fallbacks(algorithm, hyper, layout, table_name, table)
        for table_name, table in state.tables.items()
    }
    is_new = layout.serial >= state.layout.next_serial
    evidence = jax.tree.map(lambda sums: jnp.where(is_new, 0, sums), state.evidence)
    replicated = replicate_arrays(state.mesh, state.replace(layout=layout, tables={}, evidence=evidence))
    return replicated.replace(tables=tables)


@partial(jax.jit, static_argnums=0)
def step(
    algorithm: Algorithm, hyper: Hyperparameters, state: State, batch: Batch
) -> tuple[State, Float[Array, " rows"]]:
    """Train on one batch: θ ← θ + optimizer(∂/∂θ Σ w·(L + Σⱼ L₊ⱼ) + λ·c·θ), where c counts the occurrences of θ.

    Here w is a row's weight, L is its loss, and L₊ⱼ is its loss with Greenhouse entry j added (DLFM paper, V-C). The
    paper updates after each event, and penalises all parameters (II-B). This sums the batch's gradients for each id,
    and reads, penalises and writes only the table rows that occur.

    Args:
        algorithm: The model and the optimizer.
        hyper: The optimizer's settings.
        state: The model.
        batch: The rows to train on.

    Returns:
        The updated state, and each row's logit before the update.
    """
    layout = index_layout(state.layout)
    table_batches = split_batch_by_table(layout, batch)

    # Read each distinct table row once, and expand the rows to one vector for each token.
    tables = {}
    unique = {}
    rows = {}
    vectors = {}
    for table_name, table_batch in table_batches.items():
        tables[table_name], unique[table_name] = find_unique_rows(
            state.tables[table_name], layout, table_name, table_batch
        )
        rows[table_name] = gather_rows(tables[table_name], layout, table_name, unique[table_name].selection)
        vectors[table_name] = take_rows(rows[table_name].weights, unique[table_name].inverse_indices)

    # Differentiate with respect to the tokens' vectors, so that no gradient has the size of a table.
    def compute_objective(parameters: Parameters) -> tuple[Array, tuple[Array, Evidence]]:
        base, slot_terms = compute_terms(algorithm.forward, layout, parameters, table_batches)
        return _compute_loss_and_evidence(state, batch, base, slot_terms)

    gradients, outputs = jax.grad(compute_objective, has_aux=True)(Parameters.from_state(state, vectors))

    # Sum the gradients of tokens with equal ids, and update their rows.
    for table_name, token_gradients in gradients.vectors.items():
        row_gradients = sum_by_index(token_gradients, unique[table_name].inverse_indices, len(rows[table_name].weights))
        row_gradients = replicate_arrays(state.mesh, row_gradients)
        tables[table_name] = apply_sparse_update(
            algorithm,
            hyper,
            layout,
            table_name,
            tables[table_name],
            unique[table_name],
            rows[table_name],
            row_gradients,
        )

    bias = DenseWeights(state.bias, state.bias_optimizer_state)
    bias = apply_dense_update(algorithm, hyper.bias, bias, gradients.bias)
    coupling = state.coupling
    if coupling is not None:
        coupling = apply_dense_update(algorithm, hyper.coupling or hyper.bias, coupling, gradients.coupling)
    (logits, evidence), bias, coupling = replicate_arrays(state.mesh, (outputs, bias, coupling))
    return State(state.layout, tables, bias.weights, bias.optimizer_state, evidence, coupling), logits


@partial(jax.jit, static_argnums=0, donate_argnames="state")
def steps(
    algorithm: Algorithm, hyper: Hyperparameters, state: State, batches: Batch
) -> tuple[State, Float[Array, "batches rows"]]:
    """Apply `step` to a sequence of batches, updating the tables in place.

    Args:
        algorithm: The model and the optimizer.
        hyper: The optimizer's settings.
        state: The model. Its buffers are donated.
        batches: Batches along a first axis, as from `Batch.stacked`.

    Returns:
        The updated state, and each row's logit before the update of its batch.
    """
    return _scan_batches(algorithm, hyper, state, batches)


@partial(jax.jit, static_argnums=(0, 4), donate_argnames="states")
def population_steps(
    algorithm: Algorithm, hypers: Hyperparameters, states: State, batches: Batch, mesh: Mesh | None = None
) -> tuple[State, Float[Array, "members batches rows"]]:
    """Apply `steps` to several members under `vmap`, all on the same batches.

    Args:
        algorithm: The model and the optimizer.
        hypers: The members' settings, stacked along a first axis.
        states: The members, stacked along a first axis. Their buffers are donated.
        batches: Batches along a first axis, as from `Batch.stacked`.
        mesh: Devices over which to shard the members. They exchange only the logits.

    Returns:
        The updated states, and each member's logits.
    """
    train_members = jax.vmap(partial(_scan_batches, algorithm), (0, 0, None))
    if mesh is not None:
        in_specs = (SHARDED, SHARDED, REPLICATED)
        train_members = jax.shard_map(train_members, mesh=mesh, in_specs=in_specs, out_specs=SHARDED, check_vma=False)
    states, member_logits = train_members(hypers, states, batches)
    return states, replicate_arrays(mesh, member_logits)


@partial(jax.jit, static_argnums=0)
def terms(forward: Forward, state: State, batch: Batch) -> ForwardOutput:
    """Decompose each row's logit as z = base + Σ tᵢ, where the sum is over the live slots.

    Args:
        forward: The model.
        state: Its weights and layout.
        batch: The rows.

    Returns:
        The base logit, which includes the bias, and the term t of every slot, live or not.
    """
    table_batches = split_batch_by_table(state.layout, batch)
    output = compute_terms(forward, state.layout, gather_parameters(state, table_batches), table_batches)
    return replicate_arrays(state.mesh, output)


@partial(jax.jit, static_argnums=0)
def compute_logits(forward: Forward, state: State, batch: Batch) -> Float[Array, " rows"]:
    """Predict with the live model, whose pCTR is σ(z) (DLFM paper, Eq. 1).

    Args:
        forward: The model.
        state: Its weights and layout.
        batch: The rows. Their labels and weights are not read.

    Returns:
        Each row's logit z.
    """
    base, slot_terms = terms(forward, state, batch)
    return replicate_arrays(state.mesh, sum_live_terms(base, slot_terms, state.layout.role))


def count_evidence_rows(layout: Layout, batch_size: int) -> int:
    """Count the leading rows of a batch that are added to the evidence.

    A layout without a Greenhouse needs the slots' losses only for the evidence, so it computes them on a sample.

    Args:
        layout: The model's layout.
        batch_size: The number of rows in a batch.

    Returns:
        `batch_size` for a searchable layout. Otherwise a sixteenth of it and at least 16, which may exceed the batch.
    """
    return batch_size if layout.searchable else max(batch_size // _EVIDENCE_SAMPLE_DIVISOR, _MIN_EVIDENCE_ROWS)


def _scan_batches(algorithm: Algorithm, hyper: Hyperparameters, state: State, batches: Batch) -> tuple[State, Array]:
    """Scan `step` over the first axis of `batches`, and return the final state and all logits."""
    layout = index_layout(state.layout)  # It is constant, so it is computed once and kept out of the carry.

    def train_batch(carry: State, batch: Batch) -> tuple[State, Array]:
        new_state, batch_logits = step(algorithm, hyper, carry.replace(layout=layout), batch)
        return new_state.replace(layout=None), batch_logits

    new_state, all_logits = jax.lax.scan(train_batch, state.replace(layout=None), batches)
    return new_state.replace(layout=state.layout), all_logits


def _compute_loss_and_evidence(
    state: State, batch: Batch, base: Array, slot_terms: Array
) -> tuple[Float[Array, ""], tuple[Array, Evidence]]:
    """Return the training loss of `base` and `slot_terms` on `batch`, and the logits and evidence as auxiliaries."""
    role = state.layout.role
    losses = entry_losses(base, slot_terms, role, batch.labels)
    if state.layout.searchable:
        objective = compute_training_loss(losses, role, batch.weights)
    else:
        objective = jnp.sum(batch.weights * losses.full)
    sample = slice(count_evidence_rows(state.layout, batch.row_count))
    sampled_losses = jax.tree.map(lambda leaf: leaf[sample], losses)
    return objective, (losses.logits, state.evidence.add_batch(sampled_losses, role, batch.weights[sample]))
