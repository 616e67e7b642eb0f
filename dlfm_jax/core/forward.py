"""Evaluating a model on a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
from jaxtyping import Array, Float

from dlfm_jax.core.batch import Batch
from dlfm_jax.core.coupling import symmetrize_matrix
from dlfm_jax.core.sharding import shard_arrays
from dlfm_jax.core.state import State
from dlfm_jax.core.tables import gather_weights, select_tokens
from dlfm_jax.layout import Layout
from dlfm_jax.models import Forward, ForwardOutput, Sides, Tokens


class Parameters(NamedTuple):
    """The weights that a batch reads. With a mesh, each device holds the vectors of a shard of the batch's rows.

    Attributes:
        vectors: For each table, the table row of each token.
        bias: The bias.
        coupling: The coupling matrix, or None in a model without one.
    """

    vectors: dict[str, Float[Array, "rows tokens width"]]
    bias: Float[Array, ""]
    coupling: Float[Any, "m m"]

    @classmethod
    def from_state(cls, state: State, vectors: dict[str, Array]) -> Self:
        """Combine gathered table rows with the dense weights of a state.

        Args:
            state: Supplies the bias, the coupling matrix and the mesh.
            vectors: For each table, the row of each token, of shape (rows, tokens, width).

        Returns:
            The parameters, with `vectors` sharded over the mesh.
        """
        matrix = None if state.coupling is None else state.coupling.weights
        return cls(shard_arrays(state.mesh, vectors), state.bias, matrix)


def split_batch_by_table(layout: Layout, batch: Batch) -> dict[str, Batch]:
    """Split the token columns of `batch` by the table that `layout` assigns to each field.

    Args:
        layout: The model's layout.
        batch: Tokens of all of the model's fields.

    Returns:
        A dict from table name to `Batch`. Each batch numbers its fields by their index in the table.

    Raises:
        ValueError: If `batch.fields` omits a field of the model, or does not match the columns of `batch.ids`.
    """
    field_count = len(layout.structure.sizes)
    if set(batch.fields) != set(range(field_count)) or batch.ids.shape[-1] != len(batch.fields):
        raise ValueError(
            f"A batch needs a field for each token column, and a column for each of the model's {field_count} fields. "
            f"It has ids of shape {batch.ids.shape} and fields {batch.fields}."
        )
    return {table_name: batch.select_fields(fields) for table_name, fields in layout.structure.table_fields.items()}


def gather_parameters(state: State, table_batches: dict[str, Batch]) -> Parameters:
    """Read the weights of every token, for prediction. Unlike the training step, this does not deduplicate ids.

    Args:
        state: The model.
        table_batches: The result of `split_batch_by_table`.

    Returns:
        The weights that the batch reads.
    """
    vectors = {}
    for table_name, batch in table_batches.items():
        selection = select_tokens(state.layout, table_name, batch)
        weights = gather_weights(state.tables[table_name], state.layout, table_name, selection)
        vectors[table_name] = weights.reshape(*batch.ids.shape, -1)
    return Parameters.from_state(state, vectors)


def compute_terms(
    forward: Forward, layout: Layout, parameters: Parameters, table_batches: dict[str, Batch]
) -> ForwardOutput:
    """Evaluate a model's forward function.

    Args:
        forward: The model.
        layout: The model's layout.
        parameters: The weights of the tokens in `table_batches`.
        table_batches: The result of `split_batch_by_table`.

    Returns:
        The output of `forward`, with the bias and the linear-only fields added to its base logit.
    """
    base, terms = forward(layout, **_build_model_arguments(layout, parameters, table_batches))
    base += parameters.bias if layout.structure.bias else jax.lax.stop_gradient(parameters.bias)
    if "linear" in table_batches:
        base += _build_tokens("linear", parameters, table_batches).scale_by_values().sum(axis=(1, 2))
    return base, terms


def compute_sides(
    sides: Callable[..., Sides],
    ad_fields: tuple[int, ...],
    layout: Layout,
    parameters: Parameters,
    table_batches: dict[str, Batch],
) -> Sides:
    """Evaluate a model's `sides` function.

    Args:
        sides: The function.
        ad_fields: The indices of the ad fields.
        layout: The model's layout, on the host.
        parameters: The weights of the tokens in `table_batches`.
        table_batches: The result of `split_batch_by_table`.

    Returns:
        The user vector and the ad vector of each row.
    """
    return sides(layout, ad_fields, **_build_model_arguments(layout, parameters, table_batches))


def _build_model_arguments(
    layout: Layout, parameters: Parameters, table_batches: dict[str, Batch]
) -> dict[str, Tokens | Array]:
    """Return whichever of the keyword arguments `private`, `shared` and `coupling` the model of `layout` takes."""
    arguments: dict[str, Tokens | Array] = {
        table_name: _build_tokens(table_name, parameters, table_batches)
        for table_name in table_batches
        if table_name != "linear"
    }
    if parameters.coupling is not None:
        arguments["coupling"] = symmetrize_matrix(layout, parameters.coupling)
    return arguments


def _build_tokens(table_name: str, parameters: Parameters, table_batches: dict[str, Batch]) -> Tokens:
    """Pair the vectors of the table `table_name` in `parameters` with the values and fields of its batch."""
    batch = table_batches[table_name]
    return Tokens(parameters.vectors[table_name], batch.values, batch.fields)
