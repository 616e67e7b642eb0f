"""The defaults that depend on the model and the data. docs/config.md describes the rules.

A config is resolved in two steps. `resolve_model_kind` needs only the field names, so it runs before the rows are
encoded. `resolve_defaults` needs statistics of the encoded rows.
"""

from collections.abc import Collection, Mapping
from math import ceil, comb

from dlfm_jax.config.formats import MAX_FIELDS, TOKEN_FORMATS
from dlfm_jax.config.registry import SEARCHABLE_KINDS
from dlfm_jax.config.schema import (
    Config,
    DataConfig,
    ModelConfig,
    OptimizerConfig,
    SearchConfig,
    StrictSchema,
    require_resolved,
)
from dlfm_jax.errors import DlfmError, format_suggestion

MAX_ENTRIES = 200_000
DEFAULT_CYCLE_COUNT = 40
MIN_SELECTION_ROWS = 500
"""A shorter log has too few rows to compare candidates, so it keeps the default settings."""
WARMUP_BATCH_SIZE = 256
"""Larger batches start with a warm-up from this size."""
_WARMUP_DIVISOR = 32
"""At the default step sizes, batches of b rows are stable after b² divided by this many rows."""

MODEL_DEFAULTS: dict[str, dict[str, float | None]] = {
    "offset": {
        "k_single": None,
        "k_pair": None,
        "init_mean": 0.0,
        "init_spread": 0.18,
        "init_noise": 0.04,
        "ad_init_scale": 0.05,
    },
    "ffm": {"k_pair": None, "init_mean": 0.0, "init_spread": 0.06, "init_noise": 0.03},
    "fm": {"init_mean": 0.0, "init_spread": 0.045, "init_noise": 0.01},
    "fwfm": {"init_mean": 0.0, "init_spread": 0.03, "init_noise": 0.01},
    "fmfm": {"init_mean": 0.0, "init_spread": 0.045, "init_noise": 0.01, "variance": 0.95, "lengths": None},
    "lr": {},
}
"""The optional keys that apply to each model. Lengths stay None, so that a saved config follows a new `model.k`."""

_OPTIMIZER_DEFAULTS = {
    "offset": {
        "adagrad": {"learning_rate": 0.2, "initial_accumulator": 0.001, "linear_scale": 0.12, "ad_scale": 0.11},
        "offset_adagrad": {"learning_rate": 0.6, "alpha": 0.05, "beta": 0.75, "linear_scale": 0.05, "ad_scale": 0.05},
        "ftrl": {"learning_rate": 0.3, "beta": 0.05, "l1": 0.0, "linear_scale": 0.1, "ad_scale": 0.08},
        "sgd": {"learning_rate": 0.05, "linear_scale": 0.04, "ad_scale": 0.05},
    },
    "ffm": {
        "adagrad": {"learning_rate": 0.09, "initial_accumulator": 0.025, "l2": 0.003, "linear_scale": 0.2},
        "offset_adagrad": {"learning_rate": 0.15, "alpha": 0.3, "beta": 0.75, "l2": 0.003, "linear_scale": 0.2},
        "ftrl": {"learning_rate": 0.11, "beta": 0.2, "l1": 0.0, "linear_scale": 0.2},
        "sgd": {"learning_rate": 0.005, "l2": 0.003, "linear_scale": 0.5},
    },
    "fm": {
        "adagrad": {"learning_rate": 0.09, "initial_accumulator": 0.5, "l2": 0.001, "linear_scale": 1.0},
        "offset_adagrad": {"learning_rate": 0.08, "alpha": 1.0, "beta": 0.75, "l2": 0.001, "linear_scale": 0.5},
        "ftrl": {"learning_rate": 0.1, "beta": 0.3, "l1": 0.3, "linear_scale": 0.5},
        "sgd": {"learning_rate": 0.002, "l2": 0.001, "linear_scale": 1.0},
    },
    "lr": {
        "adagrad": {"learning_rate": 0.15, "initial_accumulator": 0.7},
        "offset_adagrad": {"learning_rate": 0.1, "alpha": 0.4, "beta": 0.5},
        "ftrl": {"learning_rate": 0.25, "beta": 1.0, "l1": 0.3},
        "sgd": {"learning_rate": 0.005},
    },
}
_COUPLED_ADAGRAD_OVERRIDES = {
    "fwfm": {"coupling_scale": 2.5, "initial_accumulator": 0.06, "l2": 0.0025, "linear_scale": 0.75},
    "fmfm": {"coupling_scale": 6.0, "initial_accumulator": 0.15, "linear_scale": 0.5},
}
"""FwFM and FmFM take FM's defaults, with these changes under AdaGrad."""

_REFERENCE_PRODUCT_COUNT = 270
"""The defaults were tuned on models with up to this many products in the logit. Larger models take smaller steps."""
_REFERENCE_FIELD_COUNT = 10
"""Models with fewer fields take larger steps."""
_MAX_FULL_SCALE_ENTRIES = 3000
"""The initial factors of a larger OFFSET or FFM shrink, because the sum of their products is noise in the logit."""
_REFERENCE_BATCH_SIZE = 256
"""The batch size for which SGD's step sizes are given."""
_RARE_LABEL_RATE = 0.04
"""Below this rate of the rarer label, gradients are so small that the default L2 penalty shrinks in proportion."""
_EARLY_STOPPING_MULTIPLIERS = {"learning_rate": 0.75, "initial_accumulator": 10.0, "l2": 2.0}
"""Rows that recur until validation stops the run are easily overfitted, which a prefix of a long log does not show."""

TUNING_BOUNDS = {
    "learning_rate": [1e-6, 10.0],
    "linear_scale": [1e-3, 100.0],
    "ad_scale": [1e-3, 10.0],
    "coupling_scale": [1e-3, 100.0],
    "initial_accumulator": [1e-6, 100.0],
    "alpha": [1e-3, 100.0],
    "beta": [0.1, 1.0],
    "l1": [1e-3, 100.0],
    "l2": [1e-4, 1.0],
}
"""The optimizer keys that a population can tune, with their default bounds."""
FTRL_TUNING_BOUNDS = {"beta": [1e-3, 100.0], "l2": [0.1, 1000.0]}
"""The bounds that differ under FTRL."""


def resolve_model_kind(config: Config) -> Config:
    """Set `model.kind` if it is unset, and check that the fields and the `model` section suit it.

    Args:
        config: A config whose `data.user` is resolved.

    Returns:
        A copy of `config` with `model.kind` set.

    Raises:
        DlfmError: If the model has too few or too many fields, or a key of `model` does not apply to it.
    """
    data = config.data
    model = config.model
    if model.family:
        family = model.family
    elif data.ad:
        family = "offset"
    elif len(data.factored_fields) == 1:  # One field has no pairs, unless a row has several of its values.
        family = "fm" if _has_single_multi_value_field(data) else "lr"
    else:
        family = "ffm"
    _validate_field_counts(data, family)
    _reject_inapplicable_keys("model", model, ["kind", "init_bias", *MODEL_DEFAULTS[family]], family)
    if family == "lr" and not model.linear:
        raise DlfmError("model.linear=false would leave lr with no weights.")
    if unknown_fields := (model.lengths or {}).keys() - set(data.factored_fields):
        raise DlfmError(f"model.lengths names '{min(unknown_fields)}', which is neither a user field nor an ad field.")
    return config.model_copy(update={"model": _fill_unset_keys(model, {"kind": family})})


def _has_single_multi_value_field(data: DataConfig) -> bool:
    """Return whether `data` has exactly one factored field, with several tokens in a row for FM to multiply."""
    is_multi_value = data.format in TOKEN_FORMATS or set(data.factored_fields) <= {*data.multi, *data.weighted}
    return len(data.factored_fields) == 1 and is_multi_value


def _validate_field_counts(data: DataConfig, family: str) -> None:
    """Raise `DlfmError` if `data` has too few fields for a model of `family`, or more than `MAX_FIELDS`."""
    if family == "offset" and not (data.ad and data.user):
        raise DlfmError("OFFSET needs data.ad, as in data.ad=[ad,campaign], and at least one user field beside those.")
    allows_single_field = family == "lr" or (family == "fm" and _has_single_multi_value_field(data))
    if len(data.factored_fields) < (1 if allows_single_field else 2):
        minimum = "one field" if family == "lr" else "two fields"
        raise DlfmError(
            f"This model needs at least {minimum} in data.user and data.ad, and it has {data.factored_fields}."
        )
    field_count = len(data.field_names)
    if field_count > MAX_FIELDS:
        raise DlfmError(
            f"The data has {field_count:,} fields, and the limit is {MAX_FIELDS}. Choose some in data.user."
        )


def validate_entry_count(config: Config, entry_count: int) -> None:
    """Check the size of the uniform model.

    Args:
        config: A config from `resolve_model_kind`.
        entry_count: The number of entries of its uniform model.

    Raises:
        DlfmError: If `entry_count` exceeds `MAX_ENTRIES`, or is 0 for a model other than LR.
    """
    if not entry_count and config.model.family != "lr":
        raise DlfmError("The model has no entries. Raise model.k_single or model.k_pair.")
    if entry_count > MAX_ENTRIES:
        raise DlfmError(
            f"The model would have {entry_count:,} entries, and the limit is {MAX_ENTRIES:,}. Lower model.k."
        )


def resolve_defaults(
    config: Config,
    *,
    entry_count: int,
    row_count: int,
    click_rate: float,
    row_width: float = 0.0,
    has_validation: bool,
    is_warm_start: bool = False,
) -> Config:
    """Fill in the defaults of the `train`, `model`, `optimizer` and `search` sections.

    Args:
        config: A config from `resolve_model_kind`.
        entry_count: The number of entries of its uniform model.
        row_count: The number of training rows.
        click_rate: An estimate of their click rate.
        row_width: The sum of |value| over the tokens of a typical row. FM and LR treat each token as a feature, so they
            use this as the number of fields if it is larger.
        has_validation: Whether the run has validation rows.
        is_warm_start: Whether the run starts from a trained model.

    Returns:
        The resolved config. Keys that do not apply to its model, optimizer or strategy remain None.

    Raises:
        DlfmError: If `entry_count` is out of range, or a key does not apply to the optimizer or the strategy.
    """
    validate_entry_count(config, entry_count)
    if config.train.epochs == 0 and not is_warm_start:
        raise DlfmError("train.epochs=0 would save an untrained model. It is for changing one from train.init_from.")
    # A power of two that gives a short log at least 1,000 steps, as far as the limits allow.
    batch_size = min(256, max(16, 1 << (row_count // 2000).bit_length()))
    train = _fill_unset_keys(config.train, {"batch_size": batch_size, "epochs": 20 if has_validation else 1})
    batch_size = require_resolved(train.batch_size)
    if batch_size > WARMUP_BATCH_SIZE and not is_warm_start:
        train = _fill_unset_keys(train, {"warmup_rows": batch_size**2 // _WARMUP_DIVISOR})
    feature_count = len(config.data.factored_fields)
    if config.model.family in ("fm", "lr"):
        feature_count = max(feature_count, round(row_width) - len(config.data.linear_only))
    config = config.model_copy(update={"model": _resolve_model(config, entry_count, feature_count), "train": train})
    optimizer = _resolve_optimizer(config, entry_count, feature_count, click_rate, has_validation=has_validation)
    config = config.model_copy(update={"optimizer": optimizer})
    search = _resolve_search(config, entry_count, row_count, is_warm_start=is_warm_start)
    return config.model_copy(update={"search": search})


def _resolve_model(config: Config, entry_count: int, feature_count: int) -> ModelConfig:
    """Resolve the initial weights of `config`, for `entry_count` entries and rows of `feature_count` features."""
    defaults = dict(MODEL_DEFAULTS[require_resolved(config.model.family)])
    if config.model.family == "fm":
        # All values of a field start at its fallback, so the spreads of its tokens in one row add up.
        spread = require_resolved(defaults["init_spread"]) * len(config.data.factored_fields) / feature_count
        defaults["init_spread"] = round_to_three_digits(spread)
    elif config.model.family in ("offset", "ffm") and entry_count > _MAX_FULL_SCALE_ENTRIES:
        scale = (_MAX_FULL_SCALE_ENTRIES / entry_count) ** 0.5
        for key in ("init_spread", "init_noise"):
            defaults[key] = round_to_three_digits(scale * require_resolved(defaults[key]))
    return _fill_unset_keys(config.model, defaults)


def get_base_optimizer_defaults(family: str, optimizer_name: str) -> dict[str, float]:
    """Return an optimizer's defaults before they are scaled for the model's size and the data.

    Args:
        family: A built-in model kind.
        optimizer_name: A value of `optimizer.name`.

    Returns:
        The default of each numeric key of the `optimizer` section that applies to this combination.
    """
    defaults = {"l2": 0.0, "size_exponent": 0.0 if optimizer_name == "sgd" else 0.125}
    if family not in _COUPLED_ADAGRAD_OVERRIDES:
        return defaults | _OPTIMIZER_DEFAULTS[family][optimizer_name]
    overrides = _COUPLED_ADAGRAD_OVERRIDES[family] if optimizer_name == "adagrad" else {}
    return defaults | {"coupling_scale": 1.0} | _OPTIMIZER_DEFAULTS["fm"][optimizer_name] | overrides


def _resolve_optimizer(
    config: Config, entry_count: int, feature_count: int, click_rate: float, *, has_validation: bool
) -> OptimizerConfig:
    """Scale the base defaults for `entry_count`, `feature_count` and `click_rate`. `config.train` must be resolved."""
    family = require_resolved(config.model.family)
    name = config.optimizer.name
    defaults = get_base_optimizer_defaults(family, name)
    applicable_keys = list(defaults) if name == "sgd" else [*defaults, "half_life"]
    _reject_inapplicable_keys("optimizer", config.optimizer, applicable_keys, f"{name} on {family}")

    size_multipliers = _compute_size_multipliers(config, entry_count, feature_count)
    # A field's fallback receives the gradient of each new token in a row, and its update moves all of them.
    field_fraction = max(_REFERENCE_FIELD_COUNT, len(config.data.factored_fields)) / feature_count
    long_row_multipliers = {"learning_rate": min(1, field_fraction) ** 0.5}
    rare_label_multipliers = {"l2": min(1, min(click_rate, 1 - click_rate) / _RARE_LABEL_RATE)}
    stops_early = has_validation and require_resolved(config.train.epochs) > 1
    epoch_multipliers = _EARLY_STOPPING_MULTIPLIERS if stops_early else {}
    for multipliers in (size_multipliers, long_row_multipliers, rare_label_multipliers, epoch_multipliers):
        defaults = {key: value * multipliers.get(key, 1) for key, value in defaults.items()}
    return _fill_unset_keys(config.optimizer, {key: round_to_three_digits(value) for key, value in defaults.items()})


def _compute_size_multipliers(config: Config, entry_count: int, feature_count: int) -> dict[str, float]:
    """Return the multipliers of the optimizer's defaults for a model of `entry_count` and `feature_count`.

    One step moves all products of the logit at once, so a model with many overshoots and one with few converges slowly.
    LR takes the multipliers of an FFM with the same fields.
    """
    match config.model.family:
        case "offset" | "ffm":
            product_count = entry_count
        case "lr":
            product_count = ModelConfig().k * comb(len(config.data.factored_fields), 2)
        case _:
            product_count = config.model.k * comb(feature_count, 2)
    size_ratio = max(1, product_count / _REFERENCE_PRODUCT_COUNT)
    few_fields_multiplier = max(1, _REFERENCE_FIELD_COUNT / feature_count) ** 0.5
    match config.optimizer.name:
        case "adagrad":
            step_multiplier = few_fields_multiplier * size_ratio**-0.25
        case "sgd":
            # SGD does not normalise the gradients that a batch sums, so its step must follow the batch size too.
            batch_ratio = _REFERENCE_BATCH_SIZE / require_resolved(config.train.batch_size)
            step_multiplier = min(batch_ratio, batch_ratio**0.5) / size_ratio
        case _:
            step_multiplier = few_fields_multiplier * size_ratio**-0.5
    return {"learning_rate": step_multiplier, "initial_accumulator": size_ratio}


def _resolve_search(config: Config, entry_count: int, row_count: int, *, is_warm_start: bool) -> SearchConfig:
    """Resolve `config.search` for `entry_count` entries and `row_count` rows. The other sections must be resolved."""
    family = config.model.family
    if config.search.tune_only:
        default_strategy = "population"
    elif family in ("offset", "ffm"):
        default_strategy = "greedy"
    else:
        default_strategy = "none"
    search = _fill_unset_keys(config.search, {"strategy": default_strategy})
    defaults = {
        "max_parameters": None,
        "cycle": ceil(row_count / DEFAULT_CYCLE_COUNT),
        "ramp_rows": row_count // 2,
        "moves": 4 if search.is_population else max(4, entry_count // 40),
        # Larger steps could make SGD diverge, and FTRL's defaults were tuned at a constant step size.
        "step_exponent": 0.0 if config.optimizer.name in ("ftrl", "sgd") else 0.25,
    }
    population_defaults = {
        "tune_only": family not in SEARCHABLE_KINDS,
        "metric": "logloss",
        "past_winners": 10,
        "group_size": None,
        "tune": None,
    }
    applicable_defaults = {**defaults, **population_defaults} if search.is_population else defaults
    _reject_inapplicable_keys(
        "search", search, ["strategy", *applicable_defaults], f"search.strategy={search.strategy}"
    )
    search = _fill_unset_keys(search, applicable_defaults)
    _validate_search(config, search, is_warm_start=is_warm_start)
    if search.is_population:
        search = search.model_copy(update={"tune": _resolve_tuning_bounds(config)})
    if isinstance(search.cycle, int):
        batch_size = require_resolved(config.train.batch_size)
        search = search.model_copy(update={"cycle": ceil(search.cycle / batch_size) * batch_size})
    return search


def _validate_search(config: Config, search: SearchConfig, *, is_warm_start: bool) -> None:
    """Raise `DlfmError` if the resolved `search` cannot run on the model and the data of `config`."""
    family = config.model.family
    is_searchable = family in SEARCHABLE_KINDS
    if search.moves_entries and not is_searchable:
        raise DlfmError(f"{family} has no block lengths to search. Use search.strategy=none, or search.tune_only=true.")
    # A warm start meets its budget when it is initialised, so it needs no search.
    if search.budget < 1 and not search.moves_entries and not is_warm_start:
        if is_searchable:
            problem = "needs search.strategy=greedy or a population that searches"
        else:
            problem = f"does not apply to {family}"
        raise DlfmError(f"search.budget={search.budget} {problem}. For a smaller uniform model, lower model.k.")
    if search.metric == "sauc" and config.data.section is None:
        raise DlfmError("search.metric=sauc needs data.section, the column that groups the rows.")


def _resolve_tuning_bounds(config: Config) -> dict[str, list[float]]:
    """Return the optimizer keys that `config` tunes, each with the user's bounds or else the default ones."""
    settings = config.optimizer.model_dump()
    default_bounds = {key: bounds for key, bounds in TUNING_BOUNDS.items() if settings[key] is not None}
    if config.optimizer.name == "ftrl":
        default_bounds |= FTRL_TUNING_BOUNDS
    else:
        default_bounds.pop("l1", None)  # The other optimizers accept l1=0, but ignore it.
    if config.search.tune is None:
        return default_bounds
    user_bounds = {key.removeprefix("optimizer."): bounds for key, bounds in config.search.tune.items()}
    for key in user_bounds:
        if key not in default_bounds:
            hint = format_suggestion(key, default_bounds)
            raise DlfmError(f"search.tune: '{key}' is not one of {', '.join(default_bounds)}.{hint}")
    return {key: bounds or default_bounds[key] for key, bounds in user_bounds.items()}


def _fill_unset_keys[S: StrictSchema](section: S, defaults: Mapping[str, object]) -> S:
    """Return a copy of `section` in which the keys that are None take their values from `defaults`."""
    settings = dict(section)
    return section.model_copy(update={key: value for key, value in defaults.items() if settings[key] is None})


def _reject_inapplicable_keys(
    section_name: str, section: StrictSchema, applicable_keys: Collection[str], subject: str
) -> None:
    """Raise `DlfmError` if `section` has a nonzero optional key outside `applicable_keys`, which `subject` ignores."""
    for key, value in section:
        is_optional = type(section).model_fields[key].default is None
        if value and is_optional and key not in applicable_keys:
            raise DlfmError(f"{section_name}.{key} does not apply to {subject}. Leave it out.")


def round_to_three_digits(value: float) -> float:
    """Round `value` to three significant digits, which keeps the saved config readable."""
    return float(f"{value:.3g}")
