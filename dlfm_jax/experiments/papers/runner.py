"""The operations that all experiments share: creating each seed's log, training and tuning models, and scoring runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from dlfm_jax.config import Config, flatten_config, load_config
from dlfm_jax.data import Data, Log, Marketplace, Memo, open_logs
from dlfm_jax.data.simulator import Simulator
from dlfm_jax.errors import DlfmError, format_suggestion
from dlfm_jax.experiments.papers.experiment_config import ExperimentConfig, Settings, Variant
from dlfm_jax.report.runs import METRIC_WEIGHT_KEYS, RunView, convert_ratio_to_lift
from dlfm_jax.storage import TrainedModel
from dlfm_jax.training import Trial, train_trials

type RunsByName = dict[str, list[RunView]]
"""For each model name, one run for each seed."""


class RunSpec(NamedTuple):
    """A model to train.

    Attributes:
        settings: Settings that are applied over the experiment's `base`.
        init_from: The model to warm-start from, if any.
    """

    settings: Settings
    init_from: TrainedModel | None = None


@dataclass(frozen=True, eq=False)
class ExperimentRunner:
    """Trains the models of one experiment.

    On the simulator, each seed has its own ground truth and log. On a real log, all seeds share the data, and the seed
    only sets `train.seed`.

    Attributes:
        config: The experiment.
        is_simulated: Whether the logs come from the simulator.
        frames: In-memory data by split name, if the caller supplied any.
        report_progress: Called with one line of text when a run finishes.
    """

    config: ExperimentConfig
    is_simulated: bool
    frames: Mapping[str, Data]
    report_progress: Callable[[str], None]
    _memo: Memo = field(default_factory=Memo)

    def get_simulator(self, seed: int) -> Simulator:
        """Get the simulator of a seed.

        Args:
            seed: One of the experiment's seeds.

        Returns:
            The simulator, which is created on first use.
        """
        return self._memo.get_or_compute(
            lambda: Simulator(Marketplace(drift=self.config.drift), seed), ("simulator", seed)
        )

    def open_training_log(self, seed: int, model: TrainedModel) -> Log:
        """Open the training log of a seed.

        Args:
            seed: One of the experiment's seeds.
            model: A model that was trained on this log. Its config determines how the log is read.

        Returns:
            The whole log, regardless of the model's `data.window`.
        """
        trial = self._create_trial(seed, RunSpec({}))
        return open_logs(model.config, trial.config.data, trial.frames, model.config.data, self._memo)["train"]

    def train_models(
        self,
        specs: Mapping[str, RunSpec | Sequence[RunSpec]],
        seeds: Sequence[int] | None = None,
        *,
        keep_models: bool = True,
    ) -> RunsByName:
        """Train each model with every seed.

        Args:
            specs: For each model name, one spec for all seeds or a sequence with one spec for each seed.
            seeds: The seeds. The default is the experiment's seeds.
            keep_models: If false, each run keeps only its summary, history and config, which saves memory.

        Returns:
            The runs, in the order of `specs` and `seeds`.

        Raises:
            DlfmError: If a run fails. The message starts with the model's name.
        """
        seeds = seeds or self.config.seeds
        run_keys = list(product(specs, range(len(seeds))))
        trials = []
        for name, seed_index in run_keys:
            spec = specs[name]
            trials.append(
                self._create_trial(seeds[seed_index], spec if isinstance(spec, RunSpec) else spec[seed_index])
            )
        # The shared memo would keep references to the initial models, so warm starts do not use it.
        memo = None if any(trial.init_from for trial in trials) else self._memo
        runs = {}
        with closing(train_trials(trials, memo=memo)) as outcomes:
            for trial_index, outcome in outcomes:
                name, seed_index = run_keys[trial_index]
                if isinstance(outcome, DlfmError):
                    raise DlfmError(f"{name}: {outcome}")
                if isinstance(outcome, Exception):
                    raise outcome
                run = RunView.from_source(outcome)
                runs[name, seed_index] = run if keep_models else replace(run, source=None)
                self.report_progress(f"Trained {name}, seed {seeds[seed_index]}.")
        return {name: [runs[name, seed_index] for seed_index in range(len(seeds))] for name in specs}

    def train_arms(self, shared_settings: Settings | None = None, *, keep_models: bool = True) -> RunsByName:
        """Tune the variants that have tuning multipliers, and then train every variant with every seed.

        Args:
            shared_settings: Settings that are applied over those of every variant.
            keep_models: As in `train_models`.

        Returns:
            The runs by variant name. The first entry is the baseline.

        Raises:
            DlfmError: If a run fails, or a tuned key does not have a float value.
        """
        variants = [
            variant._replace(settings=variant.settings | (shared_settings or {})) for variant in self.config.variants
        ]
        tuned_settings = self._tune_variants([variant for variant in variants if variant.tuning_multipliers])
        specs = {variant.name: RunSpec(variant.settings | tuned_settings.get(variant.name, {})) for variant in variants}
        return self.train_models(specs, keep_models=keep_models)

    def select_changed_fields(self, config: Config, default_indices: Sequence[int]) -> list[str]:
        """Select the user fields that the experiment adds or swaps.

        Args:
            config: The resolved config of a trained model.
            default_indices: Indices into `data.user`, which apply if the experiment file has no `fields`.

        Returns:
            One field name for each of `default_indices`.

        Raises:
            DlfmError: If a name is not a user field, the number of names is wrong, or there is only one user field.
        """
        user_fields = config.data.user or []
        names = self.config.changed_fields
        if not names and len(user_fields) > 1:
            names = [user_fields[index] for index in default_indices]
        for name in names:
            if name not in user_fields:
                suggestion = format_suggestion(name, user_fields)
                raise DlfmError(f"fields: '{name}' is not a user field.{suggestion} They are {', '.join(user_fields)}.")
        if len(set(names)) != len(default_indices) or len(user_fields) < 2:
            raise DlfmError(
                f"This experiment needs two user fields or more, and {len(default_indices)} of them in fields. "
                f"data.user is {user_fields}, and fields is {names}."
            )
        return names

    def _create_trial(self, seed: int, spec: RunSpec) -> Trial:
        """Return the trial of `spec` and `seed`. It selects nothing, since arms are compared progressively."""
        config = load_config(self.config.base | spec.settings | {"train.seed": seed})
        if not self.is_simulated:
            return Trial(config, self.frames, spec.init_from, allows_selection=False)
        log = self._memo.get_or_compute(
            lambda: self.get_simulator(seed).generate_log(self.config.simulated_row_count), ("log", seed)
        )
        return Trial(config, {"train": log}, spec.init_from, allows_selection=False)

    def _tune_variants(self, variants: Sequence[Variant]) -> dict[str, Settings]:
        """Return the best tuned settings of each of `variants` by name, selected with the first seed."""
        tuning_seeds = self.config.seeds[:1]
        untuned_specs = {variant.name: RunSpec(variant.settings) for variant in variants}
        untuned_runs = self.train_models(untuned_specs, tuning_seeds, keep_models=False)
        candidates = {}
        for variant in variants:
            untuned_config = untuned_runs[variant.name][0].config
            for index, settings in enumerate(_generate_candidate_settings(variant, untuned_config), 1):
                candidates[f"{variant.name}, option {index}"] = (variant, settings)
        candidate_specs = {
            name: RunSpec(variant.settings | settings) for name, (variant, settings) in candidates.items()
        }
        candidate_runs = self.train_models(candidate_specs, tuning_seeds, keep_models=False)
        best_losses = {name: _compute_tuning_loss(run) for name, [run] in untuned_runs.items()}
        best_settings: dict[str, Settings] = {name: {} for name in untuned_runs}
        for name, (variant, settings) in candidates.items():
            loss = _compute_tuning_loss(candidate_runs[name][0])
            if loss < best_losses[variant.name]:
                best_losses[variant.name] = loss
                best_settings[variant.name] = settings
        return best_settings


def compute_window_mean(run: RunView, metric: str, start: float = 0.75, stop: float = 1.0) -> float:
    """Average a progressive metric over a window of the first epoch, by default its last quarter.

    Args:
        run: The run.
        metric: "logloss" or "sauc".
        start: The start of the window, as a fraction of the rows.
        stop: The end of the window, as a fraction of the rows.

    Returns:
        The weighted mean over the cycles that end within the window, or NaN if the metric is undefined in all of them.
    """
    row_counts = run.get_series("rows")
    end_fractions = row_counts / row_counts[-1]
    values = run.get_series(metric)
    tolerance = 0.5 / len(end_fractions)  # Cycles are rounded up to whole batches.
    is_selected = (end_fractions > start + tolerance) & (end_fractions <= stop + tolerance) & np.isfinite(values)
    weights = run.get_series(METRIC_WEIGHT_KEYS[metric])[is_selected]
    return float(values[is_selected] @ weights / weights.sum()) if weights.sum() else np.nan


def compute_last_quarter_lifts(
    runs: Sequence[RunView], baseline_runs: Sequence[RunView], metric: str = "logloss"
) -> list[float]:
    """Compare runs with their baselines over the last quarter of the first epoch.

    Args:
        runs: One run for each seed.
        baseline_runs: The baseline's run for each seed.
        metric: "logloss" or "sauc".

    Returns:
        The lift for each seed (DLFM paper, footnotes 9 and 10).
    """
    return [
        convert_ratio_to_lift(compute_window_mean(run, metric) / compute_window_mean(baseline_run, metric), metric)
        for run, baseline_run in zip(runs, baseline_runs, strict=True)
    ]


def _generate_candidate_settings(variant: Variant, untuned_config: Config) -> Iterator[Settings]:
    """Yield the values of `untuned_config` scaled by each combination of `variant`'s multipliers, except all ones."""
    untuned_settings = flatten_config(untuned_config)
    for key in variant.tuning_multipliers:
        if not isinstance(untuned_settings[key], float):
            raise DlfmError(
                f"{key} cannot be tuned by multiples: for {untuned_config.model.kind} it is {untuned_settings[key]}."
            )
    for multipliers in product(*variant.tuning_multipliers.values()):
        if set(multipliers) != {1}:
            yield {
                key: float(f"{untuned_settings[key] * multiplier:.3g}")
                for key, multiplier in zip(variant.tuning_multipliers, multipliers, strict=True)
            }


def _compute_tuning_loss(run: RunView) -> float:
    """Return the LogLoss of `run` on rows that no experiment reports: validation rows, or else the third quarter."""
    if "valid" in run.summary:
        return run.summary["valid"]["logloss"]
    return compute_window_mean(run, "logloss", 0.5, 0.75)
