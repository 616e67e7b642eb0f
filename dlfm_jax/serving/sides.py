"""Splitting a model into a user side and an ad side, so that a logit is one dot product (DLFM paper, II-C).

The logit of a user and an ad is

    bias + u · a + (the user's offset) + (the ad's offset) + (the pair's offset)

where u and a come from the model's `sides` function. An *offset* is the sum of the terms that read only one side's
fields. A user is encoded as [u, 1, offset] and an ad as [a, offset, 1], so their dot product includes both offsets.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from dlfm_jax.core import Batch, State
from dlfm_jax.core.forward import compute_sides, compute_terms, gather_parameters, split_batch_by_table
from dlfm_jax.core.losses import sum_live_terms
from dlfm_jax.data import Categories, Chunk, ColumnRoles, EncodedChunk, Field, Log, encode_chunk, open_log
from dlfm_jax.data.batching import compute_padded_widths, stack_batches
from dlfm_jax.data.dataset import split_row_range
from dlfm_jax.errors import DlfmError
from dlfm_jax.inference.input_audit import InputAudit
from dlfm_jax.kernels.xla_threading import jit_single_threaded
from dlfm_jax.storage import TrainedModel, builders

_BATCH_SIZE = 256
_UNUSED_ROW_VALUES = np.ones(1, np.float32)
"""The labels and row weights of a one-row `Batch`, which the forward pass does not read."""


class FieldSplit(NamedTuple):
    """A partition of a model's field names by the input that supplies them.

    Attributes:
        user: The fields in the table of users.
        ad: The fields in the table of ads.
        pair: The linear-only fields in the history, which describe a (user, ad) pair.
    """

    user: tuple[str, ...]
    ad: tuple[str, ...]
    pair: tuple[str, ...]


def split_fields(model: TrainedModel, ads: Log, pair_fields: tuple[str, ...]) -> FieldSplit:
    """Assign each of a model's fields to the user, the ad or the pair.

    The config assigns the factored fields if it has `data.ad`. Any other field belongs to the ad if `ads` has a column
    for it, and to the user otherwise.

    Args:
        model: The model.
        ads: The table of ads.
        pair_fields: The keys of the ranker's `unshown` argument.

    Returns:
        The partition.

    Raises:
        DlfmError: If one of `pair_fields` is not linear-only, or no field can be assigned to the ad.
    """
    data_config = model.config.data
    for name in pair_fields:
        if name not in data_config.linear_only:
            raise DlfmError(
                f"Only linear-only fields can belong to a pair, and '{name}' is not one. "
                f"The model has {', '.join(data_config.linear_only) or 'none'}."
            )
    if ads.has_tokens and not data_config.ad:
        raise DlfmError(
            f"{ads} is in a token format, which has no column names, and the model has no data.ad. "
            "Train it with data.ad."
        )
    unassigned_fields: list[str] = []
    if not data_config.ad:
        unassigned_fields += data_config.factored_fields
    if not ads.has_tokens:
        unassigned_fields += data_config.linear_only
    inferred_fields = [name for name in unassigned_fields if name not in pair_fields and ads.get_name_if_present(name)]
    ad_fields = (*data_config.ad, *inferred_fields)
    if not ad_fields:
        raise DlfmError(f"{ads} has none of the model's fields, which are {', '.join(data_config.field_names)}.")
    user_fields = tuple(name for name in data_config.field_names if name not in ad_fields + pair_fields)
    return FieldSplit(user_fields, ad_fields, pair_fields)


def check_user_columns(model: TrainedModel, split: FieldSplit, column_names: Collection[str]) -> None:
    """Check that the users' columns confirm the assignments that `split_fields` inferred.

    Args:
        model: The model.
        split: Its fields' partition.
        column_names: The case-folded names of the users' columns.

    Raises:
        DlfmError: If both the users and the ads have an inferred field, or neither has a linear-only field.
    """
    data_config = model.config.data
    for name in split.ad:
        if name not in data_config.ad and name.casefold() in column_names:
            raise DlfmError(
                f"Both the users and the ads have the field '{name}'. Keep it in the one that it describes."
            )
    for name in data_config.linear_only:
        if name in split.user and name.casefold() not in column_names:
            raise DlfmError(
                f"Neither the users nor the ads have the field '{name}'. "
                f"If it describes a (user, ad) pair, {format_unshown_remedy(name)}"
            )


def format_unshown_remedy(name: str) -> str:
    """Tell the user to pass `unshown`. It has no default, as logs write 0, -1 or nothing for a pair without history.

    Args:
        name: The name of the pair field.

    Returns:
        The last clause of an error message.
    """
    return f"give its value for a pair without history, as in --unshown {name}=0 or unshown={{'{name}': 0}}."


@dataclass(frozen=True, eq=False)
class SideEncoder:
    """Maps the records of one side to vectors. The fields of the other sides are treated as empty.

    The pair side has the user's vector layout, of which only the last element, the offset, is used.

    Attributes:
        model: A model with only live entries, from `TrainedModel.from_inference_model`.
        split: Its fields' partition.
        field_names: One of the three parts of `split`.
    """

    model: TrainedModel
    split: FieldSplit
    field_names: tuple[str, ...]

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """The encoder of each of `field_names`."""
        return tuple(self.model.fields[index] for index in self._find_field_indices(self.field_names))

    @cached_property
    def vector_length(self) -> int:
        """The number of elements in a vector, including the offset and the constant 1."""
        batch = _create_record_batch(np.zeros((1, len(self.field_names)), np.int32), None)
        return jax.eval_shape(self._jitted_function, self._device_state, batch).shape[1]

    def embed_log(self, log: Log) -> Iterator[tuple[Chunk, Float32[np.ndarray, "rows length"]]]:
        """Compute the vectors of a log's rows, and then log a warning if it does not match the model.

        Args:
            log: A log with a column for each of `field_names`.

        Yields:
            Each chunk, with the result of `embed_chunk`.

        Raises:
            DlfmError: If a record cannot be read, or a cell is invalid for its field.
        """
        audit = InputAudit(self.fields)
        for chunk in audit.sample_chunks(log.read_chunks()):
            yield chunk, self.embed_chunk(chunk, audit)
        audit.log_warnings(log, self.model.config.data)

    def embed_chunk(self, chunk: Chunk, audit: InputAudit | None = None) -> Float32[np.ndarray, "rows length"]:
        """Compute the vectors of a table's rows.

        Args:
            chunk: Rows with a column for each of `field_names`.
            audit: Receives the counts of the rows' unseen values.

        Returns:
            A vector for each row.

        Raises:
            DlfmError: If a cell is invalid for its field.
        """
        if not self.field_names:
            return np.tile(self.embed_record({}), (len(chunk), 1))
        rows = EncodedChunk(encode_chunk(self.fields, chunk, ColumnRoles()))
        if audit is not None:
            audit.add_counts(rows.count_fallbacks())
        return np.concatenate([self._embed_batch(batch) for batch in _iterate_batches(rows)])[: len(rows)]

    def embed_record(self, record: Mapping[str, object]) -> Float32[np.ndarray, "1 length"]:
        """Compute the vector of one record.

        Values that `encode_cell` accepts bypass the table reader, which makes this several times as fast as
        `embed_chunk`.

        Args:
            record: The value of each of `field_names`.

        Returns:
            The vector, as a matrix of one row.

        Raises:
            DlfmError: If a field is missing from `record`, or its value is invalid.
        """
        tokens = [field.encode_cell(record.get(field.name)) for field in self.fields]
        ids, values = np.array([token or (0, 0) for token in tokens]).reshape(-1, 2).T
        if unencoded_indices := [index for index, token in enumerate(tokens) if token is None]:
            log = open_log({name: [cell] for name, cell in record.items()})
            log.require_columns(self.field_names)
            [chunk] = log.read_chunks()
            unencoded_fields = [self.fields[index] for index in unencoded_indices]
            if any(isinstance(field, Categories) and field.separator for field in unencoded_fields):
                return self.embed_chunk(chunk)  # A multi-valued field may have more than one token.
            row = EncodedChunk(encode_chunk(unencoded_fields, chunk, ColumnRoles()))
            ids[unencoded_indices] = row.ids[0]
            values[unencoded_indices] = row.values[0]
        return self._embed_batch(_create_record_batch(ids[None].astype(np.int32), values[None].astype(np.float32)))

    def _embed_batch(self, batch: Batch) -> Float32[np.ndarray, "rows length"]:
        """Return the vectors of `batch`, whose fields are numbered by their index in `field_names`."""
        return np.asarray(self._jitted_function(self._device_state, batch))

    def _find_field_indices(self, names: tuple[str, ...]) -> tuple[int, ...]:
        """Return the index of each of `names` among the model's fields."""
        return tuple(map(self.model.config.data.field_names.index, names))

    @cached_property
    def _device_state(self) -> State:
        """The model's weights, with a bias of 0: the ranker adds the bias once, not once for each side."""
        return jax.device_put(self.model.state.replace(layout=None, evidence=None, bias=np.float32(0)))

    @cached_property
    def _jitted_function(self) -> Callable[[State, Batch], Array]:
        """Maps `_device_state` and a batch to vectors. The layout is a constant, since it determines their length."""
        layout = jax.device_get(self.model.state.layout)
        forward = self.model.algorithm.forward
        sides = builders.get_sides_function(self.model.config)
        field_indices = self._find_field_indices(self.field_names)
        ad_field_indices = self._find_field_indices(self.split.ad)

        def compute_vectors(state: State, batch: Batch) -> Float32[Array, "rows length"]:
            table_batches = split_batch_by_table(layout, batch.expand_fields(field_indices, len(self.model.fields)))
            parameters = gather_parameters(state.replace(layout=layout), table_batches)
            user_factors, ad_factors = compute_sides(sides, ad_field_indices, layout, parameters, table_batches)
            offsets = sum_live_terms(*compute_terms(forward, layout, parameters, table_batches), layout.role)
            ones = jnp.ones(len(user_factors), jnp.float32)
            if self.field_names == self.split.ad:
                return jnp.column_stack([ad_factors, offsets, ones])
            return jnp.column_stack([user_factors, ones, offsets])

        return jit_single_threaded(compute_vectors)


def _create_record_batch(ids: Int32[np.ndarray, "1 fields"], values: Float32[np.ndarray, "1 fields"] | None) -> Batch:
    """Return a batch of one row, with one token of `ids` and `values` for each field."""
    return Batch(ids, values, _UNUSED_ROW_VALUES, _UNUSED_ROW_VALUES, tuple(range(ids.shape[1])))


def _iterate_batches(rows: EncodedChunk) -> Iterator[Batch]:
    """Yield `rows` in batches that are padded to few distinct shapes, since each shape is compiled."""
    batch_size = 1 if len(rows) == 1 else _BATCH_SIZE
    widths = compute_padded_widths(rows)
    for row_range in split_row_range(slice(0, len(rows)), batch_size):
        for stack in stack_batches(rows.slice_rows(row_range), 1, batch_size, widths):
            yield jax.tree.map(lambda array: array[0], stack)
