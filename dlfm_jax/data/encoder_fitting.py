"""Fitting the *encoder*, a model's tuple of fields, in one pass over the training records."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.numpy

from dlfm_jax.config import MACHINE_LOCAL_KEYS, DataConfig, TimeFormat, get_section_keys
from dlfm_jax.data.audit import check_unique_fields, has_misaligned_positions
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.encoding import ColumnRoles, read_labels_and_weights
from dlfm_jax.data.fields import Buckets, Categories, Field, Multiplier
from dlfm_jax.data.fields.counting import Histogram
from dlfm_jax.data.fields.fitters import (
    CategoryFitter,
    DetectingFitter,
    FieldFitter,
    FittedField,
    FixedFitter,
    NumberFitter,
)
from dlfm_jax.data.fields.numeric import contains_only_numbers, is_likely_numeric
from dlfm_jax.data.fields.serialization import decode_json, encode_json, pack_fields, unpack_fields
from dlfm_jax.data.parallel import iterate_in_background, map_in_threads
from dlfm_jax.data.row_order import LabelRunCounter
from dlfm_jax.data.splits import Split
from dlfm_jax.data.times import TimeFormatDetector
from dlfm_jax.data.treatments import (
    SAMPLE_ROWS,
    Treatment,
    get_declared_treatment,
    get_item_separator,
    select_treatments,
)
from dlfm_jax.errors import DlfmError

_MIN_COUNT_CANDIDATES = [factor * 10**exponent for exponent in range(6) for factor in (2, 5, 10)]
_HEADER_KEY = "header"


class TrainedEncoder(NamedTuple):
    """The part of a trained model that determines how a run that starts from it encodes rows.

    Attributes:
        data_config: The model's `data` section.
        fields: Its fields.
        weight_unit: Its divisor of the row weights.
    """

    data_config: DataConfig
    fields: tuple[Field, ...]
    weight_unit: float


class EncoderFit(NamedTuple):
    """The result of `fit_encoder`.

    Attributes:
        fields: The fields, in the order of `DataConfig.field_names`.
        time_format: The format of the time column, if the column needs one.
        sizes_by_min_count: Some higher values of `data.min_count`, each with the field sizes that it would give.
        warnings: Messages about the fields.
        label_dependence: The evidence that the order of the whole log depends on the label, if it is not shuffled.
        is_misaligned: Whether libsvm fields are assigned by position, and a position has several meanings.
    """

    fields: tuple[Field, ...]
    time_format: TimeFormat | None
    sizes_by_min_count: list[tuple[int, list[int]]]
    warnings: list[str]
    label_dependence: str | None
    is_misaligned: bool


def fit_encoder(
    data_config: DataConfig, split: Split, roles: ColumnRoles, source_encoder: TrainedEncoder | None
) -> EncoderFit:
    """Fit a field to each input column, or load the result from the cache.

    Args:
        data_config: The `data` section, with its column roles resolved.
        split: The training records.
        roles: The columns that are read in addition to the fields.
        source_encoder: The encoder of the model that the run starts from, if any. Each of its fields whose treatment
            is unchanged keeps its ids, and gains the new values.

    Returns:
        The fields, and the other results of the pass.

    Raises:
        DlfmError: If a cell or a declared treatment is invalid, or the time format is ambiguous.
    """
    reused_fields = {}
    if source_encoder is not None:
        reused_fields = {
            field.name: field
            for field in source_encoder.fields
            if _is_treatment_unchanged(data_config, source_encoder.data_config, field)
        }
    settings = data_config.model_dump(exclude=get_section_keys(MACHINE_LOCAL_KEYS, "data"))
    cache_key = split.make_cache_key(list(reused_fields.values()), "encoder", settings, roles)
    if (entry := split.log.cache.load_entry(cache_key)) is not None:
        return _deserialize_fit(entry.metadata)
    fit = _fit_fields(data_config, split, roles, reused_fields)
    if cache_key is not None:
        split.log.cache.store_entry(cache_key, (), 0, partial(_serialize_fit, fit))
    return fit


def _fit_fields(
    data_config: DataConfig, split: Split, roles: ColumnRoles, reused_fields: Mapping[str, Field]
) -> EncoderFit:
    """Read `split` once, extending `reused_fields` and fitting the other fields of `data_config` from scratch."""
    run_counter = LabelRunCounter()

    def count_label_runs(chunk: Chunk) -> None:
        run_counter.add_labels(read_labels_and_weights(chunk, roles._replace(weight=None))[0] > 0)

    positioned_chunks = split.iterate_chunks(roles, None if split.shuffle else count_label_runs)
    fitters, chunks = _create_fitters(
        data_config, split, roles, reused_fields, iterate_in_background(chunk for chunk, _ in positioned_chunks)
    )
    time_detector = TimeFormatDetector(roles.time) if roles.time and not roles.time_format else None
    row_count = 0
    for chunk in chunks:
        row_count += len(chunk)
        _add_chunk_in_threads([*fitters, time_detector] if time_detector else [*fitters], chunk)
    # Popping frees each fitter's counts as soon as its field is built.
    fitted_fields = [fitters.pop(0).build_field() for _ in data_config.field_names]

    for index, name in enumerate(data_config.field_names):
        # A reused field keeps every value, because an id that is unique within one run may recur in the next.
        if name not in reused_fields and not get_declared_treatment(data_config, name):
            fitted_fields[index] = fitted_fields[index].drop_unique_values(row_count)
    is_positional = data_config.format == "libsvm" and data_config.libsvm_fields == "position"
    sizes_by_min_count = [
        (min_count, [_compute_field_size(fitted, min_count) for fitted in fitted_fields])
        for min_count in _MIN_COUNT_CANDIDATES
        if min_count > data_config.min_count
    ]
    time_format = time_detector.select_format() if time_detector else roles.time_format
    return EncoderFit(
        tuple(fitted.field for fitted in fitted_fields),
        time_format,
        sizes_by_min_count,
        check_unique_fields(fitted_fields, row_count),
        run_counter.describe_dependence(),
        is_positional and has_misaligned_positions(fitted_fields),
    )


def _add_chunk_in_threads(consumers: list[FieldFitter | TimeFormatDetector], chunk: Chunk) -> None:
    """Pass `chunk` to each of `consumers` concurrently, and wait for all of them."""
    list(map_in_threads(lambda consumer: consumer.add_chunk(chunk), consumers))


def _compute_field_size(fitted: FittedField, min_count: int) -> int:
    """Return the size that the field of `fitted` would have under a higher `min_count`."""
    return fitted.field.size - int(np.count_nonzero(fitted.new_value_counts < min_count))


def _create_fitters(
    data_config: DataConfig,
    split: Split,
    roles: ColumnRoles,
    reused_fields: Mapping[str, Field],
    chunks: Iterator[Chunk],
) -> tuple[list[FieldFitter], Iterator[Chunk]]:
    """Return the fitter of each field, and `chunks` from their start again. The first rows decide the treatments."""
    first_chunks: deque[Chunk] = deque()
    while sum(map(len, first_chunks)) < SAMPLE_ROWS and (chunk := next(chunks, None)) is not None:
        first_chunks.append(chunk)
    source = first_chunks[0].source
    new_names = [name for name in data_config.field_names if name not in reused_fields]
    column_names = [name for name in new_names if not source.has_tokens or name in source.columns]
    sample_chunks: Iterable[Chunk] = first_chunks
    if split.shuffle is not None and sum(map(len, first_chunks)) >= SAMPLE_ROWS:
        sample_chunks = (chunk for chunk, _ in split.select_first_rows(SAMPLE_ROWS).iterate_chunks(roles))
    treatments = select_treatments(data_config, column_names, sample_chunks, roles) if column_names else {}

    def create_fitter(name: str) -> FieldFitter:
        if name in reused_fields:
            return _create_extending_fitter(data_config, reused_fields[name])
        if name in treatments:
            return _create_column_fitter(data_config, name, treatments[name])
        return _create_token_fitter(data_config, name)

    # Popping frees each of the first chunks once it has been counted.
    replayed_chunks = (first_chunks.popleft() for _ in range(len(first_chunks)))
    return list(map(create_fitter, data_config.field_names)), chain(replayed_chunks, chunks)


def _create_token_fitter(data_config: DataConfig, name: str) -> FieldFitter:
    """Create the fitter of the new field `name` of a log in a token format, with the settings of `data_config`."""
    treatment = get_declared_treatment(data_config, name)
    if treatment not in (None, "multi", "weighted"):
        raise DlfmError(
            f"'{name}' holds {data_config.format} tokens, which have their own values. It cannot be {treatment}."
        )
    field = Categories.create_empty(name, data_config.multi_separator, _get_hash_bits(data_config, name))
    return CategoryFitter(replace(field, scales=np.zeros(0, np.float32)), data_config.min_count)


def _create_column_fitter(data_config: DataConfig, name: str, treatment: Treatment | None) -> FieldFitter:
    """Create the fitter of the new field `name` of a table, from `data_config` and its `treatment` if that is known."""
    if name in data_config.edges:
        return FixedFitter(Buckets(name, np.array(data_config.edges[name], np.float64)))
    if treatment is not None:
        return _create_treatment_fitter(data_config, name, treatment)

    def select_fitter(cells: pa.Array, row_count: int) -> CategoryFitter | NumberFitter:
        is_linear_number = name in data_config.linear_only and contains_only_numbers(cells)
        is_numeric = is_linear_number or is_likely_numeric(cells, row_count)
        return _create_treatment_fitter(data_config, name, "numeric" if is_numeric else "categorical")

    return DetectingFitter(name, select_fitter)


def _create_treatment_fitter(data_config: DataConfig, name: str, treatment: Treatment) -> CategoryFitter | NumberFitter:
    """Create the fitter of the new field `name` for a known `treatment`, with the settings of `data_config`."""
    if treatment == "numeric":
        return NumberFitter(name, partial(Buckets.from_histogram, bucket_count=data_config.buckets))
    if treatment == "multiplier":
        return NumberFitter(name, Multiplier.from_histogram)
    if treatment == "log_squared":
        return CategoryFitter(replace(Categories.create_empty(name), log_squared=True), data_config.min_count)
    separator = None if treatment == "categorical" else get_item_separator(data_config, name)
    field = Categories.create_empty(name, separator, _get_hash_bits(data_config, name))
    if treatment == "weighted":
        return CategoryFitter(replace(field, unit=1.0), data_config.min_count, Histogram())
    return CategoryFitter(field, data_config.min_count)


def _create_extending_fitter(data_config: DataConfig, field: Field) -> FieldFitter:
    """Create a fitter that adds new values to a trained `field` under `data_config`. Numeric fields do not change."""
    if not isinstance(field, Categories):
        return FixedFitter(field)
    separator = get_item_separator(data_config, field.name) if field.separator else None
    last_seen = field.last_seen if data_config.forget_after else None
    return CategoryFitter(replace(field, separator=separator, last_seen=last_seen), data_config.min_count)


def _is_treatment_unchanged(data_config: DataConfig, source_config: DataConfig, field: Field) -> bool:
    """Return whether `data_config` encodes `field` in the same way as `source_config`, under which it was fitted."""
    name = field.name
    compatible_treatments = (get_declared_treatment(source_config, name), _get_fitted_treatment(field))
    if get_declared_treatment(data_config, name) not in compatible_treatments:
        return False
    if isinstance(field, Buckets):
        return data_config.edges.get(name, data_config.buckets) == source_config.edges.get(name, source_config.buckets)
    return isinstance(field, Multiplier) or field.log_squared or field.hash_bits == _get_hash_bits(data_config, name)


def _get_fitted_treatment(field: Field) -> Treatment:
    """Return the treatment that would produce `field`."""
    if not isinstance(field, Categories):
        return "numeric" if isinstance(field, Buckets) else "multiplier"
    if field.separator:
        return "weighted" if field.unit else "multi"
    return "log_squared" if field.log_squared else "categorical"


def _get_hash_bits(data_config: DataConfig, name: str) -> int | None:
    """Return the hash width that `data_config` sets for the column `name`, or None if it is not hashed."""
    hash_bits = data_config.hash_bits
    return hash_bits.get(name) if isinstance(hash_bits, dict) else hash_bits


def _serialize_fit(fit: EncoderFit) -> bytes:
    """Convert `fit` to the metadata of a cache entry."""
    descriptions, arrays = pack_fields(fit.fields)
    header = encode_json([descriptions, *fit[1:]])
    return safetensors.numpy.save(arrays | {_HEADER_KEY: header})


def _deserialize_fit(metadata: bytes) -> EncoderFit:
    """Restore the fit that `_serialize_fit` converted to `metadata`."""
    arrays = safetensors.numpy.load(metadata)
    descriptions, *results = decode_json(arrays[_HEADER_KEY])
    return EncoderFit(unpack_fields(descriptions, arrays), *results)
