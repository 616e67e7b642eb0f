"""From a config and its logs to encoded training, validation and test rows.

A new run calls `resolve_data_config` and then `prepare_data`. A resumed run calls `prepare_resumed_data`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dlfm_jax.config import Config, DataConfig, resolve_model_kind
from dlfm_jax.data.audit import DatasetStatistics, check_held_out_files, check_leaks, check_multi_value_fields
from dlfm_jax.data.cache import Memo
from dlfm_jax.data.column_roles import apply_format_presets, assign_roles, drop_stale_columns, expand_column_globs
from dlfm_jax.data.dataset import EncodedDataset
from dlfm_jax.data.encoder_fitting import TrainedEncoder, fit_encoder
from dlfm_jax.data.encoding import ColumnRoles
from dlfm_jax.data.fields import Field
from dlfm_jax.data.leakage import Leak
from dlfm_jax.data.log import Log
from dlfm_jax.data.splits import Split, create_splits
from dlfm_jax.data.unknown_fields import check_unknown_fields
from dlfm_jax.errors import DlfmError


class TrainingStatistics(NamedTuple):
    """The properties of the data on which the config's defaults depend.

    Attributes:
        row_count: The number of training rows.
        click_rate: The smoothed click rate of the initial training rows.
        row_width: The mean, over those rows, of the sum of |value| over a row's tokens.
        has_validation: Whether there are validation rows.
    """

    row_count: int
    click_rate: float
    row_width: float
    has_validation: bool


@dataclass(frozen=True)
class PreparedData:
    """A run's config and its encoded rows.

    Attributes:
        config: The config. Its `data` section and `model.kind` are resolved; the caller resolves the other defaults.
        splits: The records of `train`, and of `valid` and `test` if there are any.
        datasets: The encoded rows, under the same names.
        warnings: Messages about the training rows.
        sizes_by_min_count: Some higher values of `data.min_count`, each with the field sizes that it would give.
    """

    config: Config
    splits: dict[str, Split]
    datasets: dict[str, EncodedDataset]
    warnings: Sequence[str] = ()
    sizes_by_min_count: Sequence[tuple[int, Sequence[int]]] = ()

    def compute_training_statistics(self) -> TrainingStatistics:
        """Return the statistics that `config.resolve_defaults` takes. This reads only the initial training rows."""
        dataset = self.datasets["train"]
        click_rate = float(dataset.compute_initial_click_rates()[-1])
        rows = dataset.read_initial_rows()
        token_values = np.r_[rows.values.ravel(), rows.extra_tokens.values]
        row_width = float(np.abs(token_values).sum(dtype=np.float64)) / len(rows)
        return TrainingStatistics(len(dataset), click_rate, row_width, "valid" in self.datasets)

    def encode_held_out(self, split_name: str, fields: tuple[Field, ...]) -> EncodedDataset:
        """Return a split's rows for a model whose fields may have lost values during training.

        Args:
            split_name: `valid` or `test`.
            fields: The model's current fields.

        Returns:
            The existing dataset if `fields` encoded it, and otherwise a new one.
        """
        if fields is self.datasets[split_name].fields:
            return self.datasets[split_name]
        dataset, _ = _encode_split(self.config, self.splits[split_name], fields)
        return dataset


class _Encoding(NamedTuple):
    """The rows in one order, and the findings whose consequences depend on what the user set.

    Attributes:
        prepared: The rows, which runs may share.
        label_dependence: The evidence that their order depends on the label, or None.
        leaks: The fields that leak the label.
        is_misaligned: As in `EncoderFit`.
    """

    prepared: PreparedData
    label_dependence: str | None
    leaks: list[Leak]
    is_misaligned: bool


def resolve_data_config(config: Config, logs: Mapping[str, Log], inherited_keys: Collection[str] = ()) -> Config:
    """Resolve the column roles and the model's kind, so that mistakes in them are reported before encoding.

    Only a log in a token format is read, because its records name its fields.

    Args:
        config: The run's config.
        logs: The result of `open_logs`.
        inherited_keys: The dotted keys whose values came from a trained model.

    Returns:
        The config with `data.field_names` and `model.kind` resolved.

    Raises:
        DlfmError: If a column is missing or has conflicting roles, if a duration is set without `data.time`, or if
            the fields do not suit the model.
    """
    train_log = logs["train"]
    if train_log.has_tokens and not len(train_log):
        raise DlfmError(f"data.train has no rows: {train_log}.")
    data_config = expand_column_globs(config.data, train_log, inherited_keys)
    data_config = drop_stale_columns(data_config, train_log, inherited_keys)
    data_config = apply_format_presets(data_config, train_log)
    data_config = assign_roles(data_config, train_log)
    for log in logs.values():
        required_fields = [] if log.has_tokens and train_log.has_tokens else data_config.field_names
        log.require_columns([data_config.label, *required_fields])
    model_config = config.model
    if model_config.lengths and "model.lengths" in inherited_keys:
        lengths = {name: length for name, length in model_config.lengths.items() if name in data_config.factored_fields}
        model_config = model_config.model_copy(update={"lengths": lengths})
    if config.duration_keys and data_config.time is None:
        raise DlfmError(f"{config.duration_keys[0]} is a length of time, so it needs data.time, the column of times.")
    return resolve_model_kind(config.model_copy(update={"data": data_config, "model": model_config}))


def prepare_data(
    config: Config,
    logs: Mapping[str, Log],
    source_encoder: TrainedEncoder | None = None,
    memo: Memo | None = None,
    unresolved_config: DataConfig | None = None,
) -> PreparedData:
    """Split the logs, fit the encoder to the training records, and encode every split.

    Args:
        config: The result of `resolve_data_config`.
        logs: The result of `open_logs`.
        source_encoder: The encoder of the model that the run starts from, if any.
        memo: Shares the encoded rows between runs whose settings encode them identically.
        unresolved_config: The `data` section before `resolve_data_config`, which shows what the user chose.

    Returns:
        The rows, and `config` with any detected `data.time_format`, and with `train.shuffle` true or false.

    Raises:
        DlfmError: If a split is empty or has no weight, a record is invalid, a training file is also held out, or a
            column that the user did not choose leaks the label.
    """
    shared_memo = memo or Memo()
    source_settings = source_encoder and (source_encoder.data_config, source_encoder.weight_unit)

    def encode_logs(*, shuffle: bool) -> _Encoding:
        ordered_config = config.model_copy(update={"train": config.train.model_copy(update={"shuffle": shuffle})})
        return shared_memo.get_or_compute(
            partial(_fit_and_encode, ordered_config, logs, source_encoder),
            (config.data, bool(config.duration_keys), config.train.seed if shuffle else None, source_settings),
            source_encoder and source_encoder.fields,
            *logs.values(),
        )

    warnings = check_held_out_files(config.data, logs)
    # The order is examined during the passes that encode it, so an ordinary log is not read an extra time.
    encoding = encode_logs(shuffle=config.train.shuffle is True)
    if encoding.label_dependence is not None:
        warnings.append(_explain_row_order(config, encoding.label_dependence))
        if config.train.shuffle == "auto":
            encoding = encode_logs(shuffle=True)
    for log in logs.values():
        log.release_memory()
    warnings += _check_field_choices(encoding, unresolved_config or config.data)
    shared = encoding.prepared
    train_config = config.train.model_copy(update={"shuffle": shared.config.train.shuffle})
    return replace(
        shared,
        config=config.model_copy(update={"data": shared.config.data, "train": train_config}),
        # Each run gets copies of the datasets, which have their own read positions.
        datasets={name: replace(dataset) for name, dataset in shared.datasets.items()},
        warnings=[*warnings, *shared.warnings],
    )


def prepare_resumed_data(
    config: Config, logs: Mapping[str, Log], fields: tuple[Field, ...], weight_unit: float
) -> PreparedData:
    """Split and encode the logs of a run that already has a model.

    Args:
        config: The run's resolved config.
        logs: The result of `open_logs`.
        fields: The model's fields.
        weight_unit: The model's divisor of the row weights.

    Returns:
        The rows, without warnings.

    Raises:
        DlfmError: If a split is empty or has no weight, or a record is invalid.
    """
    splits = create_splits(config, logs)
    datasets, _ = _encode_splits(config, splits, fields)
    for log in logs.values():
        log.release_memory()
    datasets["train"] = replace(datasets["train"], weight_unit=weight_unit)
    return PreparedData(config, splits, datasets)


def _fit_and_encode(config: Config, logs: Mapping[str, Log], source_encoder: TrainedEncoder | None) -> _Encoding:
    """Fit an encoder that extends `source_encoder`, and encode `logs` in the order that `config` specifies."""
    splits = create_splits(config, logs)
    fit = fit_encoder(config.data, splits["train"], _select_column_roles(config, splits["train"]), source_encoder)
    data_config = config.data.model_copy(update={"time_format": fit.time_format})
    config = config.model_copy(update={"data": data_config})
    held_out_logs = [log for name, log in logs.items() if name != "train"]
    warnings = fit.warnings + [warning for log in held_out_logs for warning in check_unknown_fields(log, data_config)]
    datasets, statistics = _encode_splits(config, splits, fit.fields)
    weight_unit = _select_weight_unit(data_config, statistics, source_encoder)
    datasets["train"] = replace(datasets["train"], weight_unit=weight_unit)
    warnings = [warning for log in logs.values() for warning in log.warnings] + warnings
    warnings += check_multi_value_fields(data_config, statistics.max_token_counts)
    prepared = PreparedData(config, splits, datasets, warnings, fit.sizes_by_min_count)
    label_dependence = (
        None if config.train.shuffle else fit.label_dependence or _describe_groups(data_config, statistics)
    )
    return _Encoding(prepared, label_dependence, statistics.leaks, fit.is_misaligned)


def _describe_groups(data_config: DataConfig, statistics: DatasetStatistics) -> str | None:
    """Describe a sort by field and label, if the groups in `statistics` are long or are ads of `data_config`."""
    for field_index, has_long_groups in statistics.sorted_fields:
        name = data_config.field_names[field_index]
        if has_long_groups or name in data_config.ad:
            return f"the rows are grouped by '{name}', and each group is sorted by label"
    return None


def _explain_row_order(config: Config, evidence: str) -> str:
    """Return the warning for an order that `evidence` shows to depend on the label, or refuse `config` for it."""
    finding = f"The row order depends on the label: {evidence}."
    if config.train.shuffle is False:
        return f"{finding} With train.shuffle=false, the model will favour the label of the last rows."
    if isinstance(config.search.cycle, str):
        raise DlfmError(
            f"{finding} The rows cannot be shuffled, because search.cycle={config.search.cycle} needs time order. "
            f"Sort the log by '{config.data.time}', count search.cycle in rows, or set train.shuffle=false."
        )
    selection_keys = [f"data.{key}" for key in ("window", "split") if getattr(config.data, key) is not None]
    selection = f" before applying {' and '.join(selection_keys)}" if selection_keys else ""
    return (
        f"{finding} The rows are therefore shuffled{selection}. If the log has times, sorting it by them gives a "
        "better model. train.shuffle=false keeps the order."
    )


def _check_field_choices(encoding: _Encoding, unresolved_config: DataConfig) -> list[str]:
    """Refuse the faulty fields of `encoding` that came from a default, and warn about those in `unresolved_config`."""
    data_config = encoding.prepared.config.data
    listed_names = (
        data_config.ad + data_config.linear_only if unresolved_config.user is None else data_config.field_names
    )
    warnings = check_leaks(encoding.leaks, listed_names)
    if encoding.is_misaligned:
        message = (
            "The libsvm rows differ in length, and some indices occur at several positions, so a position does not "
            "identify a field. Give ranges of indices in data.libsvm_fields, or use model.kind=fm."
        )
        if unresolved_config.libsvm_fields is None:
            raise DlfmError(f"{message} data.libsvm_fields=position uses the positions regardless.")
        warnings.append(message)
    return warnings


def _select_column_roles(config: Config, split: Split) -> ColumnRoles:
    """Return the roles to read from `split`. Times are read only for training, and only if `config` has a duration."""
    data_config = config.data
    return ColumnRoles(
        label=data_config.label,
        weight=split.log.get_name_if_present(data_config.weight),
        impressions=split.log.get_name_if_present(data_config.impressions),
        section=data_config.section,
        time=data_config.time if config.duration_keys and split.name == "train" else None,
        time_format=data_config.time_format,
        label_threshold=data_config.label_threshold,
    )


def _encode_splits(
    config: Config, splits: Mapping[str, Split], fields: tuple[Field, ...]
) -> tuple[dict[str, EncodedDataset], DatasetStatistics]:
    """Encode all `splits` with `fields`, and return their datasets and the statistics of the training split."""
    datasets = {}
    statistics = {}
    for name, split in splits.items():
        datasets[name], statistics[name] = _encode_split(config, split, fields)
    return datasets, statistics["train"]


def _encode_split(config: Config, split: Split, fields: tuple[Field, ...]) -> tuple[EncodedDataset, DatasetStatistics]:
    """Encode `split` with `fields`. A separate test log is assumed not to be down-sampled, whatever `config` says."""
    roles = _select_column_roles(config, split)
    dataset, statistics = split.encode_rows(fields, roles)
    if not statistics.total_weight:
        raise DlfmError(f"Every {split.name} row has weight 0 in the column '{roles.weight or roles.impressions}'.")
    is_separate_test_log = split.name == "test" and split.span is None
    return replace(dataset, negative_rate=1.0 if is_separate_test_log else config.data.negative_rate), statistics


def _select_weight_unit(
    data_config: DataConfig, statistics: DatasetStatistics, source_encoder: TrainedEncoder | None
) -> float:
    """Return the mean row weight in `statistics`, because the learning rates suit weights of about 1.

    The unit of `source_encoder` is kept if `data_config` takes the weights from the same columns.
    """
    if source_encoder is not None:
        source_config = source_encoder.data_config
        if (data_config.weight, data_config.impressions) == (source_config.weight, source_config.impressions):
            return source_encoder.weight_unit
    return statistics.total_weight / statistics.row_count
