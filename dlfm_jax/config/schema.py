"""The table of config keys: the type, default, description and tags of each.

The attributes below declare the keys that users write and that model files store, so renaming one changes the file
format. docs/config.md is generated from them. `resolve_defaults` fills in the keys whose default depends on the model
and the data, which are None until then.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic.fields import FieldInfo

from dlfm_jax.config.formats import Format, TimeFormat
from dlfm_jax.config.registry import REGISTERED_MODELS
from dlfm_jax.config.value_types import (
    BlockLength,
    BucketEdges,
    CacheSetting,
    ColumnNames,
    ColumnSeparator,
    CoordinatorAddress,
    DeviceCount,
    Duration,
    EncodingName,
    Fraction,
    FractionRange,
    HashBits,
    IndexRanges,
    ModelKind,
    NameList,
    OptimizerName,
    PathList,
    PathString,
    PositiveBlockLength,
    PositiveFraction,
    RowsOrDuration,
    Separator,
    ShuffleSetting,
    SplitFractions,
    StrategyName,
    TunedKeys,
)


class _Tag(StrEnum):
    """A property of a key that other packages select keys by."""

    PATH = "path"
    """The value can be a file-system path, so an exported model omits it."""
    LOCAL = "machine-local"
    """The key does not affect the result, so it may differ on resuming and between the processes of a run."""
    TRACED = "traced"
    """The key changes no array shape (except a `search.budget` above 1), so one `vmap` can train several values."""
    HARDWARE = "hardware"
    """The key selects the hardware. It changes results only by rounding, and is never stored."""


def _define_key(default: Any, description: str, *tags: _Tag, resolved: str = "") -> Any:
    """Declare a key with `default`, `description` and `tags`. `resolved` describes a default that is computed later."""
    return Field(default, description=description, json_schema_extra={"tags": [*tags], "resolved_default": resolved})


class StrictSchema(BaseModel):
    """A frozen pydantic model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class DataConfig(StrictSchema):
    """The `data` section: the log files, the role of each column and the encoding of each field."""

    train: PathList | None = _define_key(None, "Training files, as paths or globs", _Tag.PATH, _Tag.LOCAL)
    valid: PathList | None = _define_key(None, "Validation files, which enable early stopping", _Tag.PATH, _Tag.LOCAL)
    test: PathList | None = _define_key(None, "Test files", _Tag.PATH, _Tag.LOCAL)
    split: SplitFractions | None = _define_key(
        None, "Consecutive fractions of `data.train` for training, validation and test: `[0.8,0.1,0.1]`, `[0.9,0,0.1]`"
    )
    window: FractionRange | None = _define_key(
        None, "The part of `data.train` to use, after shuffling and before splitting, such as `[0.5,1]`", resolved="all"
    )
    format: Format | None = _define_key(
        None, "`csv`, `parquet`, `libffm`, `libsvm`, `vw`, `criteo` or `avazu`", resolved="detected"
    )
    encoding: EncodingName = _define_key("utf-8", "Encoding of text files")
    columns: ColumnNames | None = _define_key(
        None, "Column names of a delimited file without a header", resolved="from the header"
    )
    separator: ColumnSeparator | None = _define_key(
        None, "Column separator, of one or more characters; `\\t` is a tab", resolved="detected"
    )
    libsvm_fields: IndexRanges | Literal["position"] | None = _define_key(
        None,
        "`position`, or each field's first and last index",
        resolved="one field for FM and LR, else `position`",
    )
    cache: CacheSetting = _define_key(
        True, "Directory that caches encoded rows, or `false`", _Tag.PATH, _Tag.LOCAL, resolved="your cache directory"
    )
    cache_size: NonNegativeFloat = _define_key(20.0, "Maximum cache size in GiB", _Tag.LOCAL)
    label: str = _define_key("label", "Label column")
    label_threshold: float | None = _define_key(None, "Labels at or above it are clicks, as for ratings")
    ad: NameList = _define_key([], "Ad fields")
    user: NameList | None = _define_key(None, "User and context fields", resolved="the remaining columns")
    linear_only: NameList = _define_key([], "Fields with linear weights and no factors")
    ignore: NameList = _define_key([], "Unused columns")
    weight: str | None = _define_key(None, "Column of row weights")
    impressions: str | None = _define_key(None, "Column of impression counts, for aggregated rows")
    negative_rate: Annotated[float, Field(ge=1e-9, le=1)] = _define_key(
        1.0, "Fraction of non-clicks that `data.train` and `data.valid` kept"
    )
    time: str | None = _define_key(None, "Column of times")
    time_format: TimeFormat | None = _define_key(None, "Interpretation of ambiguous times", resolved="detected")
    section: str | None = _define_key(None, "Column that groups rows for sAUC")
    categorical: NameList = _define_key([], "Fields read as categories")
    numeric: NameList = _define_key([], "Fields read as bucketed numbers")
    log_squared: NameList = _define_key([], "Fields read as bucketed counts")
    multiplier: NameList = _define_key([], "Fields whose number multiplies one vector")
    multi: NameList = _define_key([], "Fields with several values in a cell")
    weighted: NameList = _define_key([], "Fields with several weighted values in a cell")
    multi_separator: Separator = _define_key("|", "Separator between a cell's values")
    buckets: Annotated[int, Field(ge=2, le=65536)] = _define_key(32, "Maximum buckets of a numeric field")
    edges: dict[str, BucketEdges] = _define_key(
        {}, "Bucket edges by field, such as `{frequency: [0,1,3]}`", resolved="quantiles"
    )
    hash_bits: HashBits | dict[str, HashBits] | None = _define_key(
        None, "Hash width for all categorical fields, or for some: `{user: 18}`"
    )
    min_count: PositiveInt = _define_key(1, "Values with fewer occurrences use the fallback")
    forget_after: Duration | None = _define_key(None, "Duration after which an absent value is dropped")

    @model_validator(mode="after")
    def _validate_label_keys(self) -> Self:
        """Reject two conflicting interpretations of the label."""
        if self.label_threshold is not None and self.impressions is not None:
            raise ValueError("with data.impressions the label is a click count, so data.label_threshold cannot be set")
        return self

    @property
    def field_names(self) -> list[str]:
        """The model's fields in order: user, ad, then linear-only. `user` must be resolved."""
        return self.factored_fields + self.linear_only

    @property
    def factored_fields(self) -> list[str]:
        """The user and ad fields, which have factors as well as linear weights. `user` must be resolved."""
        return require_resolved(self.user) + self.ad

    def get_field_side(self, field_name: str) -> str:
        """Return the role of a field.

        Args:
            field_name: One of `field_names`.

        Returns:
            `ad`, `linear` or `user`.
        """
        if field_name in self.ad:
            return "ad"
        return "linear" if field_name in self.linear_only else "user"


class ModelConfig(StrictSchema):
    """The `model` section: the model's kind, initial block lengths and initial weights."""

    kind: ModelKind | None = _define_key(
        None,
        "`offset`, `ffm`, `fm`, `lr`, `fwfm`, `fmfm` or a registered name",
        resolved="`offset` with `data.ad`, `fm` or `lr` for one field, else `ffm`",
    )
    k: PositiveBlockLength = _define_key(4, "Initial length of each block")
    k_single: BlockLength | None = _define_key(
        None, "Initial length of OFFSET's one-field blocks", resolved="`model.k`"
    )
    k_pair: BlockLength | None = _define_key(
        None, "Initial length of two-field blocks (OFFSET, FFM)", resolved="`model.k`"
    )
    lengths: dict[str, PositiveBlockLength] | None = _define_key(
        None, "FmFM's length for each field; omitted fields get `model.k`", resolved="by PCA"
    )
    variance: PositiveFraction | None = _define_key(None, "Fraction of variance that FmFM's PCA keeps", resolved="0.95")
    linear: bool = _define_key(True, "Whether there are linear weights")
    bias: bool = _define_key(True, "Whether there is a bias")
    init_bias: float | None = _define_key(
        None, "Initial bias", _Tag.TRACED, resolved="the logit of the first rows' click rate"
    )
    init_mean: float | None = _define_key(None, "Mean of a fallback's initial factors", _Tag.TRACED, resolved="0")
    init_spread: NonNegativeFloat | None = _define_key(
        None, "A fallback's factors start at mean ± spread", _Tag.TRACED, resolved="by model"
    )
    init_noise: NonNegativeFloat | None = _define_key(
        None, "A value's factors start at its fallback's ± noise", _Tag.TRACED, resolved="by model"
    )
    ad_init_scale: NonNegativeFloat | None = _define_key(
        None, "Multiplies mean, spread and noise for OFFSET's ad fields", _Tag.TRACED, resolved="0.05"
    )

    @property
    def family(self) -> str | None:
        """The built-in model whose defaults apply: `kind` itself, or the `like` of a registered model."""
        return REGISTERED_MODELS[self.kind].like if self.kind in REGISTERED_MODELS else self.kind


class OptimizerConfig(StrictSchema):
    """The `optimizer` section: the update rule and its hyperparameters."""

    name: OptimizerName = _define_key("adagrad", "`adagrad`, `offset_adagrad`, `ftrl` or `sgd`")
    learning_rate: PositiveFloat | None = _define_key(
        None, "Step size of the factors. Setting it turns step-size selection off.", _Tag.TRACED, resolved="selected"
    )
    linear_scale: PositiveFloat | None = _define_key(
        None, "Step multiplier for the bias and linear weights", _Tag.TRACED, resolved="by model"
    )
    ad_scale: PositiveFloat | None = _define_key(
        None, "Step multiplier for OFFSET's ad factors", _Tag.TRACED, resolved="by model"
    )
    coupling_scale: PositiveFloat | None = _define_key(
        None,
        "Step multiplier for FwFM's pair weights and FmFM's matrices",
        _Tag.TRACED,
        resolved="2.5 and 6 with AdaGrad, else 1",
    )
    size_exponent: Annotated[float, Field(ge=-1, le=1)] | None = _define_key(
        None,
        "A field's steps are multiplied by min(its values / 100, 100) to this power",
        _Tag.TRACED,
        resolved="0.125; 0 for SGD",
    )
    l1: NonNegativeFloat | None = _define_key(
        None, "FTRL's L1 penalty", _Tag.TRACED, resolved="0 for OFFSET and FFM, else 0.3"
    )
    l2: NonNegativeFloat | None = _define_key(
        None, "L2 penalty for each occurrence of a value, or FTRL's λ₂", _Tag.TRACED, resolved="by model"
    )
    initial_accumulator: Annotated[float, Field(ge=1e-30)] | None = _define_key(
        None,
        "AdaGrad's n₀, divided by the square of `linear_scale` or `ad_scale` where they apply",
        _Tag.TRACED,
        resolved="by model",
    )
    alpha: PositiveFloat | None = _define_key(None, "α of `offset_adagrad`", _Tag.TRACED, resolved="by model")
    beta: PositiveFloat | None = _define_key(None, "β of `offset_adagrad` or `ftrl`", _Tag.TRACED, resolved="by model")
    half_life: RowsOrDuration | None = _define_key(
        None, "Rows or duration in which the accumulators halve", _Tag.TRACED
    )
    max_weight: PositiveFloat = _define_key(20.0, "A model with a larger weight has diverged", _Tag.TRACED)


class SearchConfig(StrictSchema):
    """The `search` section: how block lengths and optimizer settings change during training."""

    strategy: StrategyName | None = _define_key(
        None,
        "`greedy`, `population`, `random`, `none` or a registered name",
        resolved="`greedy` for OFFSET and FFM, else `none`",
    )
    budget: Annotated[float, Field(gt=0, le=8)] = _define_key(
        1.0, "Maximum saved size, relative to the uniform model; up to 8", _Tag.TRACED
    )
    entries_only: bool = _define_key(False, "Whether the budget caps only entries, as in the paper")
    max_parameters: PositiveInt | None = _define_key(None, "An absolute cap, in addition to the budget", _Tag.TRACED)
    cycle: RowsOrDuration | None = _define_key(
        None, "A cycle's duration, or its rows, rounded up to whole batches", resolved="1/40 of the rows"
    )
    ramp_rows: NonNegativeInt | None = _define_key(
        None, "Rows over which the model shrinks to its caps", _Tag.TRACED, resolved="half of the rows"
    )
    moves: PositiveInt | None = _define_key(
        None,
        "Maximum additions, and removals of harmful entries, in a cycle",
        _Tag.TRACED,
        resolved="max(4, entries / 40); 4 for a population",
    )
    step_exponent: Fraction | None = _define_key(
        None,
        "Factors' steps are multiplied by min(initial entries / live entries, 16) to this power",
        _Tag.TRACED,
        resolved="0.25; 0 for FTRL and SGD",
    )
    significance: NonNegativeFloat = _define_key(2.0, "Minimum z-score of a `greedy` move", _Tag.TRACED)
    decay: PositiveFraction = _define_key(0.85, "Fraction of the evidence kept after each cycle", _Tag.TRACED)
    tune: TunedKeys | None = _define_key(
        None,
        "Optimizer keys that a population varies, as a list or with bounds: `{learning_rate: [0.01,1]}`",
        resolved="all that apply",
    )
    tune_only: bool | None = _define_key(
        None, "Whether a population leaves the lengths fixed", resolved="true only for LR, FwFM and FmFM"
    )
    metric: Literal["logloss", "sauc"] | None = _define_key(
        None, "Selects a population's winner: `logloss` or `sauc`", resolved="`logloss`"
    )
    past_winners: Annotated[int, Field(ge=0, le=1000)] | None = _define_key(
        None, "Earlier winners that keep training", resolved="10"
    )
    group_size: PositiveInt | None = _define_key(None, "Maximum members that train at once", resolved="by memory")

    @property
    def is_population(self) -> bool:
        """Whether each cycle trains several members and selects one, instead of training a single model."""
        return self.strategy == "population"

    @property
    def moves_entries(self) -> bool:
        """Whether the resolved strategy adds and removes entries, and therefore needs a Greenhouse."""
        return self.strategy != "none" and not self.tune_only


class TrainConfig(StrictSchema):
    """The `train` section: batches, epochs, checkpoints and the model to start from."""

    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] | None = _define_key(
        None,
        "Rows in a step. On a time-ordered log, smaller batches are more accurate and slower.",
        resolved="256; down to 16 below 256,000 rows",
    )
    warmup_rows: NonNegativeInt | None = _define_key(
        None,
        "Leading rows of each epoch in which batches grow from 256 to `train.batch_size`",
        resolved="(batch size)² / 32, for batches above 256",
    )
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = _define_key(
        0, "Seeds the initial weights and the shuffle. On one CPU machine, runs repeat exactly.", _Tag.TRACED
    )
    epochs: NonNegativeInt | None = _define_key(
        None, "Maximum passes; 0 requires `train.init_from`", resolved="selected; 20 with validation"
    )
    patience: PositiveInt = _define_key(
        2, "Epochs without improvement before training stops and keeps the best", _Tag.TRACED
    )
    shuffle: ShuffleSetting = _define_key(
        "auto", "Whether to shuffle the rows once, before splitting. `auto` does if their order depends on the label."
    )
    keep_predictions: bool = _define_key(False, "Whether to write `progressive.csv`")
    checkpoint_rows: PositiveInt | None = _define_key(None, "Rows between checkpoints", _Tag.LOCAL, resolved="by time")
    init_from: PathString | None = _define_key(None, "Model to start from", _Tag.PATH, _Tag.LOCAL)
    backend: Literal["auto", "numba", "xla"] = _define_key(
        "auto", "Implementation of the step: `numba`, `xla` or `auto`", _Tag.HARDWARE
    )


class DevicesConfig(StrictSchema):
    """The `devices` section: the devices and processes that a run uses."""

    count: DeviceCount = _define_key(
        None, "Number of devices, or `all`", _Tag.HARDWARE, resolved="1; all with several processes"
    )
    spread: Literal["members", "tables"] | None = _define_key(
        None,
        "What is sharded across the devices: `tables` or `members`",
        _Tag.HARDWARE,
        resolved="`members` for a population",
    )
    coordinator: CoordinatorAddress | None = _define_key(None, "`host:port` of process 0, or `auto`", _Tag.HARDWARE)
    processes: PositiveInt | None = _define_key(None, "Number of processes", _Tag.HARDWARE)
    process: NonNegativeInt | None = _define_key(None, "Index of this process", _Tag.HARDWARE)


class Config(StrictSchema):
    """The validated, immutable settings of a run.

    `load_config` creates one. docs/config.md describes each key.

    Attributes:
        data: The log files and their columns.
        model: The model's kind, initial lengths and initial weights.
        optimizer: The update rule.
        search: How lengths and settings change during training.
        train: Batches, epochs and checkpoints.
        devices: The devices and processes.
    """

    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    search: SearchConfig = SearchConfig()
    train: TrainConfig = TrainConfig()
    devices: DevicesConfig = DevicesConfig()

    def dump_stored(self) -> dict[str, Any]:
        """Return the form of the config that files store.

        Returns:
            A dictionary for each section, without the keys that select the hardware.
        """
        return self.model_dump(exclude={"devices": True, "train": get_section_keys(_HARDWARE_KEYS, "train")})

    @property
    def duration_keys(self) -> list[str]:
        """The dotted keys that are set to a duration, and therefore need `data.time`."""
        settings = {
            "search.cycle": self.search.cycle,
            "optimizer.half_life": self.optimizer.half_life,
            "data.forget_after": self.data.forget_after,
        }
        return [key for key, value in settings.items() if isinstance(value, str)]


KEY_DEFINITIONS: dict[str, FieldInfo] = {
    f"{section_name}.{key}": definition
    for section_name, section in Config()
    for key, definition in type(section).model_fields.items()
}
"""The definition of each dotted key, in the order of the schema."""


def _find_tagged_keys(tag: _Tag) -> frozenset[str]:
    """Return the dotted keys that have `tag`."""
    metadata: dict[str, Any] = {key: definition.json_schema_extra for key, definition in KEY_DEFINITIONS.items()}
    return frozenset(key for key in metadata if tag in metadata[key]["tags"])


PATH_KEYS = _find_tagged_keys(_Tag.PATH)
INPUT_PATH_KEYS = PATH_KEYS - {"data.cache"}
MACHINE_LOCAL_KEYS = _find_tagged_keys(_Tag.LOCAL)
TRACED_KEYS = _find_tagged_keys(_Tag.TRACED)
_HARDWARE_KEYS = _find_tagged_keys(_Tag.HARDWARE)


def _accepts_type(annotation: Any, value_type: Any) -> bool:
    """Test whether `annotation` is `value_type`, or a union or an annotated type that contains it."""
    if annotation == value_type:
        return True
    is_container = get_origin(annotation) in (list, dict)
    return not is_container and any(_accepts_type(argument, value_type) for argument in get_args(annotation))


TEXT_KEYS = frozenset(key for key, field in KEY_DEFINITIONS.items() if _accepts_type(field.annotation, str))
"""The keys that accept one string."""

TEXT_LIST_KEYS = frozenset(key for key, field in KEY_DEFINITIONS.items() if _accepts_type(field.annotation, list[str]))
"""The keys that accept one string or a list of strings."""


def get_section_keys(keys: Iterable[str], section_name: str) -> set[str]:
    """Select the keys of one section.

    Args:
        keys: Dotted keys, such as `PATH_KEYS`.
        section_name: A section, such as `data`.

    Returns:
        The keys of that section, without the section's prefix.
    """
    prefix = f"{section_name}."
    return {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}


def is_hardware_key(key: str) -> bool:
    """Test whether a key selects the hardware. Such a key changes results only by rounding.

    Args:
        key: A dotted key.

    Returns:
        True for `train.backend` and the keys of `devices`.
    """
    return key in _HARDWARE_KEYS


def require_resolved[T](value: T | None) -> T:
    """Narrow the type of a setting that is never None in a resolved config.

    Args:
        value: The setting.

    Returns:
        `value`, unchanged.

    Raises:
        ValueError: If `value` is None.
    """
    if value is None:
        raise ValueError("A setting is None, so the config is not resolved. Call dlfm_jax.config.resolve_defaults.")
    return value
