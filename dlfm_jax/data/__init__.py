"""Reading, encoding and simulating click logs.

A record becomes an encoded row in these steps:

1. `opening` and `log` open the files and read them as `Chunk`s of records.
2. `preparation` runs the remaining steps, starting with the role of each column (`column_roles`).
3. `splits` selects the training, validation and test records.
4. `encoder_fitting` fits one `Field` to each input column.
5. `encoding` converts each `Chunk` to an `EncodedChunk`. An `EncodedDataset` reads these back from the `cache`.
"""

__lazy_modules__ = [
    "dlfm_jax.data.accounting",
    "dlfm_jax.data.cache",
    "dlfm_jax.data.chunk",
    "dlfm_jax.data.dataset",
    "dlfm_jax.data.encoder_fitting",
    "dlfm_jax.data.encoding",
    "dlfm_jax.data.fields",
    "dlfm_jax.data.log",
    "dlfm_jax.data.opening",
    "dlfm_jax.data.preparation",
    "dlfm_jax.data.simulator",
    "dlfm_jax.data.source",
    "dlfm_jax.data.splits",
    "dlfm_jax.data.spool",
    "dlfm_jax.data.table_kinds",
    "dlfm_jax.data.write",
]

from dlfm_jax.data.accounting import count_records
from dlfm_jax.data.cache import Memo
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.dataset import EncodedDataset
from dlfm_jax.data.encoder_fitting import TrainedEncoder
from dlfm_jax.data.encoding import ColumnRoles, EncodedChunk, encode_chunk
from dlfm_jax.data.fields import Buckets, Categories, Field, Multiplier
from dlfm_jax.data.log import Data, Log, open_log
from dlfm_jax.data.opening import (
    iterate_scoring_chunks,
    open_logs,
    open_partial_log,
    open_scoring_log,
    partition_inputs,
)
from dlfm_jax.data.preparation import PreparedData, prepare_data, prepare_resumed_data, resolve_data_config
from dlfm_jax.data.simulator import Attribute, Effect, Marketplace, simulate
from dlfm_jax.data.source import SourceOptions
from dlfm_jax.data.splits import SPLIT_NAMES
from dlfm_jax.data.spool import Spool
from dlfm_jax.data.table_kinds import check_table_output
from dlfm_jax.data.write import write_table

__all__ = [
    "SPLIT_NAMES",
    "Attribute",
    "Buckets",
    "Categories",
    "Chunk",
    "ColumnRoles",
    "Data",
    "Effect",
    "EncodedChunk",
    "EncodedDataset",
    "Field",
    "Log",
    "Marketplace",
    "Memo",
    "Multiplier",
    "PreparedData",
    "SourceOptions",
    "Spool",
    "TrainedEncoder",
    "check_table_output",
    "count_records",
    "encode_chunk",
    "iterate_scoring_chunks",
    "open_log",
    "open_logs",
    "open_partial_log",
    "open_scoring_log",
    "partition_inputs",
    "prepare_data",
    "prepare_resumed_data",
    "resolve_data_config",
    "simulate",
    "write_table",
]
