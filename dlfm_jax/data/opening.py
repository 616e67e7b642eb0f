"""Opening the logs of a training run, or a log for a trained model to score, as a config specifies."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from platformdirs import user_cache_path

from dlfm_jax.config import TOKEN_FORMATS, Config, DataConfig, Format, load_config
from dlfm_jax.data.cache import NO_CACHE, Cache, Memo
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.column_roles import list_configured_columns
from dlfm_jax.data.log import Data, Log, get_path_patterns, open_log
from dlfm_jax.data.source import RecordSelection, SourceOptions
from dlfm_jax.data.splits import SPLIT_NAMES
from dlfm_jax.errors import DlfmError, escape_control_characters

_NO_OVERRIDES = DataConfig()


def partition_inputs(train: Data, valid: Data, test: Data) -> tuple[dict[str, list[str] | None], dict[str, Data]]:
    """Separate the data that a caller passed as paths from the data that it passed in memory.

    Args:
        train: Paths, a data frame or None.
        valid: The same, for validation.
        test: The same, for testing.

    Returns:
        The config overrides, such as `data.train`, in which a data frame gives None; and the frames by split name.

    Raises:
        DlfmError: If an argument is an empty list.
    """
    path_settings = {}
    frames = {}
    for split_name, data in zip(SPLIT_NAMES, (train, valid, test), strict=True):
        if data is not None:
            patterns = get_path_patterns(data)
            path_settings[f"data.{split_name}"] = patterns
            if not patterns:
                frames[split_name] = data
    return path_settings, frames


def open_logs(
    config: Config,
    user_data_config: DataConfig,
    frames: Mapping[str, Data],
    trained_data_config: DataConfig | None = None,
    memo: Memo | None = None,
) -> dict[str, Log]:
    """Open the logs of a training run. Only their headers are read.

    Args:
        config: The run's config, including the settings that it inherits from a trained model.
        user_data_config: The settings that the user gave. They supply the paths, and override the cache and the layout.
        frames: Data frames by split name, which take precedence over the paths.
        trained_data_config: The `data` section of the model that the run continues from, if any.
        memo: Shares the opened logs between runs.

    Returns:
        The logs by split name. `train` is always present.

    Raises:
        DlfmError: If there is no training data, or a log cannot be opened.
    """
    paths = {"train": user_data_config.train, "valid": user_data_config.valid, "test": user_data_config.test}
    inputs = {split_name: frames.get(split_name, paths[split_name]) for split_name in SPLIT_NAMES}
    if inputs["train"] is None:
        raise DlfmError("There is no training data. Name a file, as in data.train=clicks.csv.")
    expected_columns = list_configured_columns(config.data)
    options = _build_source_options(config, user_data_config, expected_columns, trained_data_config)
    cache = _create_cache(config.data, user_data_config)
    memo = memo or Memo()
    logs = {}
    for split_name, data in inputs.items():
        if data is not None:
            patterns = get_path_patterns(data)
            frame = None if patterns else data
            open_arguments = (options, cache, config.data.label)
            open_input = partial(open_log, data, *open_arguments, memo)
            logs[split_name] = memo.get_or_compute(open_input, (patterns, open_arguments), frame)
            # The training log's partition columns may be fields, even if a later log is a single partition.
            partition_names = {
                name: None for source in logs[split_name].sources for name in source.partition_values or ()
            }
            options = options._replace(expected_columns=(*options.expected_columns, *partition_names))
    return logs


def open_scoring_log(
    config: Config,
    data: Data,
    file_format: Format | None = None,
    encoding: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    records: RecordSelection = "all",
) -> Log:
    """Open a log that has all of a trained model's fields. It is read once, so nothing is cached.

    Args:
        config: The model's config.
        data: Paths or a data frame.
        file_format: The files' format. By default their names decide, and then the model's training format.
        encoding: The text encoding. The default is the model's.
        columns: The column names of delimited files without a header. The default is the model's.
        separator: The separator of delimited files. By default it is detected, and may be the model's.
        records: The records to read. A row of totals that is left out is logged as a warning.

    Returns:
        The log.

    Raises:
        DlfmError: If the log cannot be opened or lacks a field, or if an option is invalid.
    """
    field_names = config.data.field_names
    log = open_partial_log(
        config, data, field_names, file_format, encoding, columns=columns, separator=separator, records=records
    )
    log.require_columns(field_names)
    return log


def open_partial_log(
    config: Config,
    data: Data,
    expected_columns: Sequence[str],
    file_format: Format | None = None,
    encoding: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    records: RecordSelection = "indexed",
) -> Log:
    """Open a table that may have only some of a trained model's fields, such as its users or its ads.

    Args:
        config: The model's config.
        data: Paths or a data frame.
        expected_columns: The columns that identify a CSV file's header. Their presence is not checked.
        file_format: As in `open_scoring_log`.
        encoding: As in `open_scoring_log`.
        columns: As in `open_scoring_log`.
        separator: As in `open_scoring_log`.
        records: As in `open_scoring_log`.

    Returns:
        The log.

    Raises:
        DlfmError: If the log cannot be opened, or if an option is invalid.
    """
    arguments = {"format": file_format, "encoding": encoding, "columns": columns or None, "separator": separator}
    settings = {f"data.{key}": value for key, value in arguments.items() if value is not None}
    overrides = load_config(settings).data if settings else _NO_OVERRIDES  # Loading the arguments validates them.
    options = _build_source_options(config, overrides, expected_columns, config.data)._replace(records=records)
    if encoding:
        options = options._replace(encoding=overrides.encoding)
    if options.default_format in ("avazu", "criteo") and len(expected_columns) < len(config.data.field_names):
        options = options._replace(default_format=None)  # These formats imply their full set of columns.
    log = open_log(data, options, NO_CACHE, config.data.label)
    log.report_warning = _log_warning
    return log


def iterate_scoring_chunks(config: Config, log: Log) -> Iterator[Chunk]:
    """Read a log, checking that it is meant for a trained model.

    Args:
        config: The model's config.
        log: The result of `open_scoring_log`.

    Yields:
        The chunks of `log`.

    Raises:
        DlfmError: After the last chunk, if a log in a token format had fields but none of the model's. It may lack
            any individual field, so this cannot be checked earlier.
    """
    log_fields: set[str] = set()
    for chunk in log.read_chunks():
        log_fields.update(set(chunk.table.column_names).difference(chunk.source.columns))
        yield chunk
    if log_fields and log_fields.isdisjoint(config.data.field_names):
        log_names = ", ".join(sorted(log_fields)[:20])
        model_names = ", ".join(sorted(config.data.field_names)[:20])
        raise DlfmError(f"{log} has none of the model's fields. It has {log_names}, and the model has {model_names}.")


def _log_warning(message: str) -> None:
    """Send `message`, which may have a user's file name, to the package's logger."""
    logging.getLogger("dlfm_jax").warning("%s", escape_control_characters(message))


def _build_source_options(
    config: Config,
    overrides: DataConfig,
    expected_columns: Sequence[str],
    trained_data_config: DataConfig | None,
) -> SourceOptions:
    """Combine `config`, the layout in `overrides`, `expected_columns` and the fields of `trained_data_config`."""
    known_fields: tuple[str, ...] = ()
    if trained_data_config is not None and trained_data_config.format in TOKEN_FORMATS:
        known_fields = tuple(trained_data_config.field_names)
    # FM and LR can treat all of a libsvm row's features as one field.
    needs_separate_fields = config.data.ad or config.model.family not in (None, "fm", "lr")
    return SourceOptions(
        format=overrides.format,
        default_format=config.data.format,
        encoding=config.data.encoding,
        expected_columns=(*expected_columns, config.data.label),
        index_fields=config.data.libsvm_fields or ("position" if needs_separate_fields else None),
        known_fields=known_fields,
        records="valid",
        columns=tuple(overrides.columns or ()),
        default_columns=tuple(config.data.columns or ()),
        separator=overrides.separator,
        default_separator=config.data.separator,
    )


def _create_cache(data_config: DataConfig, user_data_config: DataConfig) -> Cache:
    """Create the cache that `data_config` specifies, with the keys set in `user_data_config` taking precedence."""
    explicit_keys = user_data_config.model_fields_set
    location = (user_data_config if "cache" in explicit_keys else data_config).cache
    size_in_gib = (user_data_config if "cache_size" in explicit_keys else data_config).cache_size
    if location is False:
        return NO_CACHE
    directory = user_cache_path("dlfm-jax") if location is True else Path(location).expanduser()
    return Cache(directory, int(size_in_gib * 2**30))
