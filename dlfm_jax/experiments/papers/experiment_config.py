"""The schema of an experiment file, such as those in configs/experiments/."""

import os
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from dlfm_jax.config import (
    NameList,
    StrictSchema,
    ensure_list,
    flatten_settings,
    load_config,
    read_yaml,
    validate_schema,
)
from dlfm_jax.errors import DlfmError, format_suggestion

SIMULATED_KEY = "simulated"
"""The key of the overrides that apply only when the experiment runs on the simulator."""

# The wheel installs the repository's configs/experiments as dlfm_jax/experiments/configs; see pyproject.toml.
_INSTALLED_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
_REPOSITORY_CONFIG_DIRECTORY = Path(__file__).parents[3] / "configs/experiments"

Settings = dict[str, Any]
"""Config values by key."""

Seed = Annotated[int, Field(ge=0, lt=1 << 32)]
SeedList = Annotated[list[Seed], BeforeValidator(ensure_list), Field(min_length=1)]


class Arm(StrictSchema):
    """One of the models that an experiment compares. Each alias is the key in the experiment file.

    Attributes:
        settings: Settings that are applied over the experiment's `base`.
        post_drift_settings: Settings that apply only after the drift, in the `drift` experiment.
        grid: A list of values for each config key. Every combination is one `Variant`.
        tuning_multipliers: Candidate multipliers of each config key's untuned value. The best combination is used.
    """

    settings: Settings = Field(default={}, alias="settings")
    post_drift_settings: Settings = Field(default={}, alias="later")
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default={}, alias="each")
    tuning_multipliers: dict[str, list[PositiveFloat]] = Field(default={}, alias="tune")


class Variant(NamedTuple):
    """An arm at one point of its grid.

    Attributes:
        name: The label in tables and plots, such as "DLFM, budget 0.75".
        arm_name: The arm's key in `ExperimentConfig.arms`.
        settings: The arm's settings and the grid point, by dotted key.
        tuning_multipliers: The arm's tuning multipliers, by dotted key.
    """

    name: str
    arm_name: str
    settings: Settings
    tuning_multipliers: dict[str, list[float]]


class ExperimentConfig(StrictSchema):
    """The content of an experiment file. Each alias is the key in the file.

    Attributes:
        experiment_name: A key of `EXPERIMENTS`.
        seeds: The seeds that each model is trained with.
        simulated_row_count: The length of the simulated log.
        drift: The simulator's `Marketplace.drift`.
        base: The settings that all models share.
        arms: The models to compare, by name. The first is the baseline.
        changed_fields: The user field that `emi` adds, or the two that `drift` swaps.
        margin: For `emi` and `drift`, the relative LogLoss gap within which a model counts as recovered.
        day_count: For `online`, the number of simulated days.
        request_count: For `online`, the approximate number of requests on each day.
        candidate_count: For `online`, the mean number of eligible ads for a request.
        reference_settings: For `online` on a real log, the settings of the model whose predictions substitute for the
            true click probabilities.
    """

    experiment_name: str = Field(alias="experiment")
    seeds: SeedList = Field(default=[0, 1, 2], alias="seeds")
    simulated_row_count: int = Field(default=1_000_000, ge=1000, alias="rows")
    drift: NonNegativeFloat = Field(default=0.0, alias="drift")
    base: Settings = Field(default={}, alias="base")
    arms: dict[str, Arm] = Field(min_length=1, alias="arms")
    changed_fields: NameList = Field(default=[], alias="fields")
    margin: PositiveFloat = Field(default=0.005, alias="margin")
    day_count: PositiveInt = Field(default=7, alias="days")
    request_count: PositiveInt = Field(default=10_000, alias="requests")
    candidate_count: PositiveInt = Field(default=50, alias="candidates")
    reference_settings: Settings = Field(default={}, alias="judge")

    @property
    def variants(self) -> list[Variant]:
        """Every arm at every point of its grid. The first variant is the baseline."""
        variants = []
        for arm_name, arm in self.arms.items():
            for values in product(*arm.grid.values()):
                point = dict(zip(arm.grid, values, strict=True))
                labels = [f"{key.partition('.')[2]} {value}" for key, value in point.items()]
                name = ", ".join([arm_name, *labels])
                settings = flatten_settings(arm.settings) | flatten_settings(point)
                variants.append(Variant(name, arm_name, settings, flatten_settings(arm.tuning_multipliers)))
        return variants


def load_experiment_config(
    source: str | os.PathLike[str], overrides: Mapping[str, Any], *, has_frame: bool
) -> tuple[ExperimentConfig, bool]:
    """Load and validate an experiment file.

    Args:
        source: The name of a shipped experiment, or the path of an experiment file.
        overrides: Values for keys of the experiment file, or for dotted config keys.
        has_frame: Whether the caller supplies the training data as a data frame.

    Returns:
        The config, and whether the experiment runs on the simulator: it does without a frame or `data.train`.

    Raises:
        DlfmError: If `source` does not exist, a key or value is invalid, or a seed is repeated.
    """
    directory = _INSTALLED_CONFIG_DIRECTORY if _INSTALLED_CONFIG_DIRECTORY.is_dir() else _REPOSITORY_CONFIG_DIRECTORY
    shipped_names = sorted(path.stem for path in directory.glob("*.yaml"))
    path = directory / f"{source}.yaml" if source in shipped_names else Path(source)
    if not path.is_file():
        suggestion = format_suggestion(str(source), shipped_names)
        raise DlfmError(f"'{source}' is neither a file nor one of {', '.join(shipped_names)}.{suggestion}")
    values = dict(read_yaml(path))
    simulator_overrides = values.pop(SIMULATED_KEY, None) or {}
    config = _apply_overrides(validate_schema(ExperimentConfig, values), overrides)
    is_simulated = not (has_frame or config.base.get("data.train"))
    if is_simulated:
        config = _apply_overrides(config, simulator_overrides)
        config = _apply_overrides(config, overrides)  # The caller's overrides take precedence.
    for variant in config.variants:
        load_config(config.base | variant.settings)  # Reject invalid settings before any training starts.
    if len(set(config.seeds)) < len(config.seeds):
        raise DlfmError(f"seeds={config.seeds} repeats a seed, which would make the intervals too narrow.")
    return config, is_simulated


def _apply_overrides(config: ExperimentConfig, overrides: Mapping[str, Any]) -> ExperimentConfig:
    """Return `config` with `overrides`. A dotted key is a training config key, and is merged into `base`."""
    experiment_overrides = {key: value for key, value in overrides.items() if "." not in key}
    base_overrides = flatten_settings({key: value for key, value in overrides.items() if "." in key})
    config = validate_schema(ExperimentConfig, config.model_dump(by_alias=True) | experiment_overrides)
    return config.model_copy(update={"base": flatten_settings(config.base) | base_overrides})
