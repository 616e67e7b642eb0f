"""The schema of a sweep file, and the generation of its points.

A point assigns a value to each swept config key. A trial is one training run: a point combined with one seed.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from dlfm_jax.config import (
    INPUT_PATH_KEYS,
    Config,
    StrictSchema,
    ensure_list,
    flatten_config,
    flatten_settings,
    load_config,
    read_yaml,
    validate_schema,
)
from dlfm_jax.errors import DlfmError
from dlfm_jax.overwrite import check_not_input
from dlfm_jax.training.trials import DEFAULT_GROUP_SIZE

MAX_TRIALS = 100_000


_OPTUNA_BATCH_SIZE = 4
"""The number of points that Optuna proposes before it receives their losses, so that they can train in one pass."""

Point = dict[str, Any]
"""A value for each swept config key."""

type Objective = Callable[[Sequence[Point]], list[float | None]]
"""Trains a batch of points, and returns the loss of each: lower is better, and None means that the point failed."""

type SweepSource = Mapping[str, Any] | str | os.PathLike[str]
"""The path of a sweep file, or its content as a dictionary."""


class Range(StrictSchema):
    """A uniform or log-uniform distribution over an interval. Each alias is the key in the sweep file.

    Attributes:
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        is_logarithmic: Whether the logarithm of the value is uniform.
        is_integer: Whether values are integers.
    """

    low: float = Field(alias="low")
    high: float = Field(alias="high")
    is_logarithmic: bool = Field(default=False, alias="log")
    is_integer: bool = Field(default=False, alias="integer")

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        """Raise ValueError unless `low` and `high` are valid bounds for this kind of range."""
        bounds = f"low is {self.low:g} and high is {self.high:g}"
        if self.low >= self.high:
            raise ValueError(f"{bounds}; low must be below high")
        if self.is_logarithmic and self.low <= 0:
            raise ValueError(f"{bounds}; low must be above 0 with log")
        if self.is_integer and (self.low % 1 or self.high % 1):
            raise ValueError(f"{bounds}; both must be whole numbers with integer")
        return self

    def compute_quantile(self, fraction: float) -> float:
        """Evaluate the inverse cumulative distribution function.

        Args:
            fraction: A probability in [0, 1].

        Returns:
            The quantile, rounded by `round_value`.
        """
        padding = 0.5 if self.is_integer else 0.0  # Gives the bounds a full rounding interval, like other integers.
        low = self.low - padding
        high = self.high + padding
        if self.is_logarithmic:
            return self.round_value(math.exp(math.log(low) + fraction * math.log(high / low)))
        return self.round_value(low + fraction * (high - low))

    def round_value(self, value: float) -> float:
        """Round a sampled value and clip it to [`low`, `high`].

        Args:
            value: The sampled value.

        Returns:
            An integer if `is_integer`, and otherwise `value` to four significant digits.
        """
        if self.is_integer:
            return round(min(max(value, self.low), self.high))
        rounded_value = float(f"{value:.4g}")
        return min(max(rounded_value, self.low), self.high)


def _parse_distribution(value: Any) -> Range | list[Any]:
    """Return a `Range` if `value` is a mapping, and otherwise a list of choices."""
    return validate_schema(Range, value) if isinstance(value, Mapping) else ensure_list(value)


Choices = Annotated[list[Any], BeforeValidator(ensure_list), Field(min_length=1)]
Distribution = Annotated[Any, BeforeValidator(_parse_distribution)]


class SweepConfig(StrictSchema):
    """The content of a sweep file. Each alias is the key in the file.

    Attributes:
        base: The settings that all trials share, by dotted config key.
        grid: A list of values for each config key. Every combination is a point.
        random: A `Range` or a list of choices for each config key. Each sample is combined with the whole grid.
        optuna: The same as `random`, but sampled by Optuna's TPE sampler.
        sample_count: The number of samples that `random` or `optuna` draws.
        seeds: The values of `train.seed` for each point. If empty, the seed of `base` applies.
        sampler_seed: The seed of the random or Optuna sampler.
        metric: The metric that selects the best point.
        group_size: The maximum number of trials that train concurrently.
        keep_runs: Whether to write a run directory for each trial.
    """

    base: dict[str, Any] = Field(default={}, alias="base")
    grid: dict[str, Choices] = Field(default={}, alias="grid")
    random: dict[str, Distribution] = Field(default={}, alias="random")
    optuna: dict[str, Distribution] = Field(default={}, alias="optuna")
    sample_count: PositiveInt | None = Field(default=None, alias="trials")
    seeds: Annotated[list[int], BeforeValidator(ensure_list)] = Field(default=[], alias="seeds")
    sampler_seed: int = Field(default=0, ge=0, lt=1 << 32, alias="sampler_seed")
    metric: Literal["logloss", "auc", "sauc"] = Field(default="logloss", alias="metric")
    group_size: PositiveInt = Field(default=DEFAULT_GROUP_SIZE, alias="group_size")
    keep_runs: bool = Field(default=False, alias="keep_runs")

    @property
    def swept_keys(self) -> list[str]:
        """The config keys that vary between trials."""
        seed_keys = ["train.seed"] if self.seeds else []
        return [*self.grid, *self.random, *self.optuna, *seed_keys]

    def evaluate_points(self, objective: Objective) -> None:
        """Generate every point of the sweep, and pass the points to `objective`.

        The sequence of points is deterministic, which lets an interrupted sweep resume.

        Args:
            objective: Called once with all grid and random points, or once for each batch of Optuna points.

        Raises:
            DlfmError: If the sweep uses Optuna and Optuna is not installed.
        """
        if self.optuna:
            self._run_optuna_study(objective)
            return
        rng = np.random.default_rng(self.sampler_seed)
        samples = []
        for fractions in rng.random((self.sample_count or 1, len(self.random))).tolist():
            sampled_values = map(_select_quantile, self.random.values(), fractions)
            samples.append(dict(zip(self.random, sampled_values, strict=True)))
        grid_points = [dict(zip(self.grid, values, strict=True)) for values in product(*self.grid.values())]
        objective([grid_point | sample for grid_point in grid_points for sample in samples])

    def _run_optuna_study(self, objective: Objective) -> None:
        """Minimise `objective` over the `optuna` distributions, in batches of `_OPTUNA_BATCH_SIZE` points."""
        try:
            import optuna
        except ImportError:
            raise DlfmError("This sweep needs Optuna. Install it with: pip install optuna") from None
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=self.sampler_seed, constant_liar=True))
        sample_count = self.sample_count or 0
        for start in range(0, sample_count, _OPTUNA_BATCH_SIZE):
            optuna_trials = [study.ask() for _ in range(min(_OPTUNA_BATCH_SIZE, sample_count - start))]
            points = [
                {key: _suggest_value(trial, key, distribution) for key, distribution in self.optuna.items()}
                for trial in optuna_trials
            ]
            for trial, loss in zip(optuna_trials, objective(points), strict=True):
                study.tell(trial, np.inf if loss is None else loss)


def load_sweep(source: SweepSource, overrides: Mapping[str, Any], output_paths: Sequence[Path] = ()) -> SweepConfig:
    """Load and validate a sweep.

    Args:
        source: The path of a sweep file, or its content. If its `base` is a relative path, that path is resolved
            against the sweep file's directory if it exists there, and otherwise against the working directory.
        overrides: Config settings that replace those of `base`.
        output_paths: The files that the sweep will write, none of which may be one of its inputs.

    Returns:
        The sweep, with all config keys in dotted form.

    Raises:
        DlfmError: If a file is unreadable, a key is unknown, a value is invalid, two keys conflict or an input is an
            output.
    """
    if isinstance(source, Mapping):
        directory = Path()
        values = dict(source)
    else:
        directory = Path(source).parent
        values = dict(read_yaml(Path(source)))
    base = values.get("base") or {}
    if isinstance(base, str | os.PathLike):
        base_path = directory / base if (directory / base).exists() else Path(base)
        check_not_input(output_paths, [base_path])
        base = read_yaml(base_path)
    if isinstance(base, Config):
        base = flatten_config(base, exclude_unset=True)
    for section_key in ("grid", "random", "optuna"):
        values[section_key] = _flatten_section(section_key, values.get(section_key) or {})
    values["base"] = _flatten_section("base", base) | flatten_settings(overrides)
    sweep = validate_schema(SweepConfig, values)
    # An invalid shared setting raises here, instead of failing every trial.
    load_config({key: value for key, value in sweep.base.items() if key not in sweep.swept_keys})
    _validate_sweep(sweep)
    sections = (sweep.base, sweep.grid, sweep.random, sweep.optuna)
    check_not_input(output_paths, [source, *(section.get(key) for section in sections for key in INPUT_PATH_KEYS)])
    return sweep


def _flatten_section(section_key: str, section: object) -> dict[str, Any]:
    """Return `section`, the value of the sweep file's `section_key`, by dotted config key."""
    if not isinstance(section, Mapping):
        raise DlfmError(
            f"'{section_key}' is {section!r}, but must map config keys to values, "
            f"as in {section_key}: {{model.k: [2, 4]}}."
        )
    return flatten_settings(section)


def _validate_sweep(sweep: SweepConfig) -> None:
    """Raise DlfmError if the keys of `sweep` conflict, or if it has no trials or more than `MAX_TRIALS`."""
    swept_keys = sweep.swept_keys
    distributions = sweep.random | sweep.optuna
    for key in swept_keys:
        if swept_keys.count(key) > 1:
            raise DlfmError(f"The sweep varies {key} twice. Keep it in one of grid, random, optuna and seeds.")
    for key, distribution in distributions.items():
        if distribution == []:
            raise DlfmError(f"The sweep has no values to choose from for {key}.")
    for key, choices in sweep.grid.items():
        if isinstance(choices[0], Mapping) and "low" in choices[0]:
            raise DlfmError(f"The grid needs a list of values for {key}. A range belongs under random or optuna.")
    if sweep.metric == "sauc" and {"data.section", "train.init_from"}.isdisjoint([*sweep.base, *swept_keys]):
        raise DlfmError("The metric sauc needs data.section, the column that groups the rows.")
    if not swept_keys:
        raise DlfmError("The sweep varies nothing. Give it grid, random, optuna or seeds.")
    if sweep.optuna and (sweep.grid or sweep.random):
        raise DlfmError("optuna cannot be combined with grid or random. Move their keys under it.")
    if distributions and not sweep.sample_count:
        raise DlfmError("trials is missing; random and optuna need it as the number of points to draw.")
    if sweep.sample_count and not distributions:
        raise DlfmError(
            f"trials is {sweep.sample_count}, but the sweep has neither random nor optuna to draw that many points."
        )
    grid_size = math.prod(len(choices) for choices in sweep.grid.values())
    trial_count = grid_size * (sweep.sample_count or 1) * max(len(sweep.seeds), 1)
    if trial_count > MAX_TRIALS:
        raise DlfmError(f"The sweep has {trial_count:,} trials, and the limit is {MAX_TRIALS:,}.")


def _select_quantile(distribution: Range | list[Any], fraction: float) -> Any:
    """Map `fraction`, a uniform sample from [0, 1), to a value of `distribution`."""
    if isinstance(distribution, Range):
        return distribution.compute_quantile(fraction)
    return distribution[int(fraction * len(distribution))]


def _suggest_value(optuna_trial: Any, key: str, distribution: Range | list[Any]) -> Any:
    """Return the value of `distribution` that `optuna_trial` suggests for the config key `key`."""
    if not isinstance(distribution, Range):
        return distribution[optuna_trial.suggest_categorical(key, range(len(distribution)))]
    low = distribution.low
    high = distribution.high
    if distribution.is_integer:
        return optuna_trial.suggest_int(key, int(low), int(high), log=distribution.is_logarithmic)
    return distribution.round_value(optuna_trial.suggest_float(key, low, high, log=distribution.is_logarithmic))
