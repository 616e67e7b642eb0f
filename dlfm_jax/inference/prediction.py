"""Prediction and evaluation on files and data frames, one chunk at a time.

A warning that the data does not match the model goes to the logger `dlfm_jax`.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dlfm_jax.config import Format, require_resolved
from dlfm_jax.data import (
    Chunk,
    ColumnRoles,
    Data,
    EncodedChunk,
    Log,
    Spool,
    encode_chunk,
    iterate_scoring_chunks,
    open_scoring_log,
)
from dlfm_jax.data.cells import LIST_SEPARATOR, TEXT
from dlfm_jax.data.numbers import validate_labels
from dlfm_jax.data.parallel import map_in_threads
from dlfm_jax.data.prediction_log import compute_totals, summarize_predictions
from dlfm_jax.data.write import write_tables
from dlfm_jax.errors import DlfmError
from dlfm_jax.inference.predictor import Predictor
from dlfm_jax.overwrite import check_output
from dlfm_jax.storage.inference_model import InferenceModel
from dlfm_jax.storage.keys import PCTR_COLUMN
from dlfm_jax.storage.model_file import ModelSource, get_source_path, load_inference_model
from dlfm_jax.storage.output_kinds import PREDICTIONS_KIND
from dlfm_jax.storage.trained_model import TrainedModel


def predict(
    model: ModelSource,
    data: Data,
    *,
    file_format: Format | None = None,
    encoding: str | None = None,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
) -> NDArray[np.float64]:
    """Predict the click probability of each row.

    Args:
        model: A model, or the path of a model file, a run directory or an export.
        data: A data frame or paths, with a column for each of the model's fields. It needs no label.
        file_format: The format of the files, if it cannot be detected.
        encoding: The text encoding of the files. By default, the model's `data.encoding`.
        columns: The column names of delimited files without a header. By default, the model's `data.columns`.
        separator: The column separator of delimited files. By default, it is detected or is the model's.

    Returns:
        The probabilities in row order, of shape (rows,).

    Raises:
        DlfmError: If the model or the data cannot be read, or a field's column is missing.
    """
    table = predict_table(model, data, file_format=file_format, encoding=encoding, columns=columns, separator=separator)
    return table[PCTR_COLUMN].to_numpy().copy()


def predict_table(
    model: ModelSource,
    data: Data,
    *,
    keep: Sequence[str] = (),
    file_format: Format | None = None,
    encoding: str | None = None,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
) -> pa.Table:
    """Predict the click probability of each row, and return it beside selected input columns.

    Args:
        model: A model, or the path of a model file, a run directory or an export.
        data: A data frame or paths, with a column for each of the model's fields. It needs no label.
        keep: The names of the input columns to copy to the result.
        file_format: The format of the files, if it cannot be detected.
        encoding: The text encoding of the files. By default, the model's `data.encoding`.
        columns: The column names of delimited files without a header. By default, the model's `data.columns`.
        separator: The column separator of delimited files. By default, it is detected or is the model's.

    Returns:
        An Arrow table with the `keep` columns, as unmodified text, followed by `pctr`.

    Raises:
        DlfmError: If the model or the data cannot be read, a column is missing, or `keep` contains `pctr`.
    """
    loaded_model = _load_for_prediction(model)
    log = open_scoring_log(loaded_model.config, data, file_format, encoding, columns=columns, separator=separator)
    return pa.concat_tables(_generate_predictions(loaded_model, log, keep, Predictor(loaded_model)))


def predict_file(
    model: ModelSource,
    data: Data,
    out: str | os.PathLike[str],
    *,
    keep: Sequence[str] = (),
    file_format: Format | None = None,
    encoding: str | None = None,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the result of `predict_table` to a file, without holding it in memory.

    Args:
        model: A model, or the path of a model file, a run directory or an export.
        data: A data frame or paths, with a column for each of the model's fields. It needs no label.
        out: The CSV or Parquet file to write.
        keep: The names of the input columns to copy to the file.
        file_format: The format of the input files, if it cannot be detected.
        encoding: The text encoding of the input files. By default, the model's `data.encoding`.
        columns: The column names of delimited files without a header. By default, the model's `data.columns`.
        separator: The column separator of delimited files. By default, it is detected or is the model's.
        overwrite: Whether to replace a file at `out` that is not an earlier file of predictions.

    Returns:
        `rows`, the row count, and `unseen`, the fraction of each field's values that the model has not seen.

    Raises:
        DlfmError: For the same inputs as `predict_table`, and if `out` is an input or needs `overwrite`.
    """
    output_path = Path(out)
    check_output(output_path, PREDICTIONS_KIND, overwrite=overwrite, inputs=[get_source_path(model), data])
    loaded_model = _load_for_prediction(model)
    log = open_scoring_log(loaded_model.config, data, file_format, encoding, columns=columns, separator=separator)
    predictor = Predictor(loaded_model)
    write_tables(_generate_predictions(loaded_model, log, keep, predictor), output_path)
    return {"rows": predictor.row_count, "unseen": predictor.audit.get_unseen_fractions()}


def evaluate(
    model: ModelSource,
    data: Data,
    *,
    by: str | None = None,
    negative_rate: float = 1.0,
    label_threshold: float | None = None,
    file_format: Format | None = None,
    encoding: str | None = None,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
) -> dict[str, Any]:
    """Compute a model's metrics on labeled data.

    The model's `data.section`, `data.weight` and `data.impressions` apply if the data has those columns.

    Args:
        model: A model, or the path of a model file, a run directory or an export.
        data: A data frame or paths, with the label and a column for each of the model's fields.
        by: The column whose values define the sections for stratified AUC. By default, `data.section`.
        negative_rate: The fraction of the non-clicks that down-sampling kept in `data`.
        label_threshold: Labels at or above it are clicks. By default, the model's `data.label_threshold`.
        file_format: The format of the files, if it cannot be detected.
        encoding: The text encoding of the files. By default, the model's `data.encoding`.
        columns: The column names of delimited files without a header. By default, the model's `data.columns`.
        separator: The column separator of delimited files. By default, it is detected or is the model's.

    Returns:
        `rows`, `logloss`, `auc`, `normalized_entropy` and `calibration`; `sauc` if there are sections; and `unseen`,
        the fraction of each field's values that the model has not seen. If any records were left out, `skipped`
        has their count by reason: `empty` or `totals`.

    Raises:
        DlfmError: If the model or the data cannot be read, a column is missing, the data has no rows,
            `negative_rate` is not in (0, 1], or `label_threshold` is not finite or the labels are click counts.
    """
    if not 0 < negative_rate <= 1:
        raise DlfmError(f"negative_rate is {negative_rate}; expected a fraction above 0 and at most 1.")
    if label_threshold is not None and not math.isfinite(label_threshold):
        raise DlfmError(f"label_threshold is {label_threshold}; expected a finite number.")
    loaded_model = _load_for_prediction(model)
    data_config = loaded_model.config.data
    log = open_scoring_log(
        loaded_model.config, data, file_format, encoding, columns=columns, separator=separator, records="valid"
    )
    log.require_columns([data_config.label, by] if by else [data_config.label])
    roles = ColumnRoles(
        label=data_config.label,
        weight=log.get_name_if_present(data_config.weight),
        impressions=log.get_name_if_present(data_config.impressions),
        section=log.get_name_if_present(by or data_config.section),
        label_threshold=data_config.label_threshold if label_threshold is None else label_threshold,
    )
    if roles.impressions and roles.label_threshold is not None:
        raise DlfmError(f"With the column '{roles.impressions}' the label is a click count, so omit label_threshold.")
    predictor = Predictor(loaded_model)
    chunks = predictor.audit.sample_chunks(iterate_scoring_chunks(loaded_model.config, log))
    if not roles.impressions:  # With impressions, the label is a click count.
        chunks = validate_labels(chunks, data_config.label, roles.label_threshold)
    tables = map_in_threads(partial(encode_chunk, loaded_model.fields, roles=roles), chunks)
    metrics, _ = _compute_metrics(predictor, (EncodedChunk(table, negative_rate) for table in tables))
    predictor.audit.log_warnings(log, data_config)
    skipped_counts = {reason: count for reason, count in log.skipped_counts.items() if count}
    return metrics | {"skipped": skipped_counts} if skipped_counts else metrics


def evaluate_chunks(
    model: TrainedModel | InferenceModel, chunks: Iterable[EncodedChunk]
) -> tuple[dict[str, Any], Spool]:
    """Compute a model's metrics on rows that are already encoded.

    Args:
        model: The model.
        chunks: Labeled rows, encoded with `model.fields`.

    Returns:
        The metrics, as `evaluate` returns them, and the prediction log of the rows.

    Raises:
        DlfmError: If there are no rows.
    """
    return _compute_metrics(Predictor(model), chunks)


def compute_mean_loss(model: TrainedModel | InferenceModel, chunks: Iterable[EncodedChunk]) -> float:
    """Compute only the LogLoss, which unlike `evaluate_chunks` needs no stored predictions.

    Args:
        model: The model.
        chunks: Labeled rows with a positive total weight, encoded with `model.fields`.

    Returns:
        The weighted mean LogLoss.
    """
    sums = compute_totals(Predictor(model).generate_log_tables(chunks))
    return require_resolved(sums.compute_logloss())


def _compute_metrics(predictor: Predictor, chunks: Iterable[EncodedChunk]) -> tuple[dict[str, Any], Spool]:
    """Return the result of `evaluate_chunks` for `chunks`, using `predictor`."""
    predictions = Spool.from_tables(predictor.generate_log_tables(chunks))
    if not len(predictions):
        raise DlfmError("The data has no rows to evaluate.")
    return {**summarize_predictions(predictions), "unseen": predictor.audit.get_unseen_fractions()}, predictions


def _generate_predictions(
    model: TrainedModel | InferenceModel, log: Log, kept_names: Sequence[str], predictor: Predictor
) -> Iterator[pa.Table]:
    """Yield, for each chunk of `log`, its `kept_names` columns and the probabilities from `predictor`."""
    if PCTR_COLUMN in kept_names:
        raise DlfmError(f"Cannot keep a column named '{PCTR_COLUMN}': the predictions have that name.")
    log.require_columns(kept_names)
    # An empty first table provides the schema, even if the log has no rows.
    yield pa.table({**dict.fromkeys(kept_names, pa.array([], TEXT)), PCTR_COLUMN: np.zeros(0)})

    def encode_features(chunk: Chunk) -> EncodedChunk:
        return EncodedChunk(encode_chunk(model.fields, chunk, ColumnRoles()))

    multi_separator = model.config.data.multi_separator
    chunks = predictor.audit.sample_chunks(iterate_scoring_chunks(model.config, log))
    for chunk, probabilities in predictor.predict_all(chunks, encode_features):
        kept_columns = {}
        for name in kept_names:
            codes, cells = chunk.get_raw_column(name)
            kept_columns[name] = pc.replace_substring(cells, LIST_SEPARATOR, multi_separator).take(codes)
        yield pa.table({**kept_columns, PCTR_COLUMN: probabilities})
    predictor.audit.log_warnings(log, model.config.data)


def _load_for_prediction(source: ModelSource) -> TrainedModel | InferenceModel:
    """Load `source` if it is a path. A model in memory is used directly, which avoids a copy of its weights."""
    return source if isinstance(source, TrainedModel) else load_inference_model(source)
