"""The settings that selection tries, and the order in which it tries them.

A candidate is a set of multipliers of the default settings. The first round tries a fixed list, from a flexible model
to logistic regression. Each later round varies the step sizes of the best candidate so far.
"""

from collections.abc import Callable, Collection, Sequence
from operator import mul
from typing import NamedTuple, Self

import numpy as np

from dlfm_jax.config import Config, flatten_config, require_resolved
from dlfm_jax.config.defaults import get_base_optimizer_defaults, round_to_three_digits
from dlfm_jax.training.devices import all_reduce_max
from dlfm_jax.training.holdout import Score

type Settings = dict[str, float]
"""Values by dotted config key."""

_SIGNIFICANCE = 1.5
"""The number of standard errors by which a candidate must beat the incumbent."""
_LINEAR_STEP_FRACTION = 0.2
"""The linear step size of the cautious candidate, as a fraction of the default step size of `model.kind=lr`."""


class Candidate(NamedTuple):
    """Multipliers of the default settings.

    Attributes:
        step: Multiplies every step size.
        linear_step: Multiplies the step size of the bias and the linear weights.
        factor_scale: Multiplies the initial factors and their step size. Near 0, the model is a logistic regression.
        ad_step: Multiplies the step size of OFFSET's ad factors.
        accumulator: Multiplies AdaGrad's initial accumulator, which slows the weights of rare values.
        size_exponent: Multiplies `optimizer.size_exponent`. With 0, rare values get no larger steps.
        l2: Multiplies `optimizer.l2`.
    """

    step: float = 1.0
    linear_step: float = 1.0
    factor_scale: float = 1.0
    ad_step: float = 1.0
    accumulator: float = 1.0
    size_exponent: float = 1.0
    l2: float = 1.0

    def multiply(self, other: Self) -> Self:
        """Return the product of this candidate's multipliers and those of `other`."""
        return type(self)(*map(mul, self, other))

    def build_settings(self, config: Config, explicit_keys: Collection[str]) -> Settings:
        """Apply the multipliers.

        Args:
            config: The resolved config, with the default settings.
            explicit_keys: The keys that the user set.

        Returns:
            The value of each selectable key that applies to `config` and is not in `explicit_keys`.
        """
        multipliers = {
            "optimizer.learning_rate": self.step * self.factor_scale,
            "optimizer.linear_scale": self.linear_step / self.factor_scale,
            "optimizer.ad_scale": self.ad_step,
            # The linear weights divide n₀ by `linear_scale`², so this keeps theirs independent of `factor_scale`.
            "optimizer.initial_accumulator": self.accumulator / self.factor_scale**2,
            "optimizer.size_exponent": self.size_exponent,
            "optimizer.l2": self.l2,
            "model.init_spread": self.factor_scale,
            "model.init_noise": self.factor_scale,
        }
        defaults = flatten_config(config)
        return {
            key: round_to_three_digits(defaults[key] * multiplier)
            for key, multiplier in multipliers.items()
            if defaults[key] and key not in explicit_keys
        }


class ScoredCandidate(NamedTuple):
    """A candidate that has been tried.

    Attributes:
        settings: Its values.
        score: Its result on the holdout rows.
    """

    settings: Settings
    score: Score


_STEP_CHANGES = (Candidate(step=2), Candidate(step=0.5), Candidate(linear_step=2.5), Candidate(linear_step=0.4))


def create_cautious_candidate(config: Config) -> Candidate:
    """Create a candidate with weak factors, and the linear part of a well-regularized logistic regression.

    Args:
        config: The resolved config.

    Returns:
        The candidate. On a short log it is rarely far from the best, whereas the default settings can overfit.
    """
    family = require_resolved(config.model.family)
    if family == "lr":
        return Candidate(step=1 / 3, size_exponent=0)
    defaults = get_base_optimizer_defaults(family, config.optimizer.name)
    lr_defaults = get_base_optimizer_defaults("lr", config.optimizer.name)
    linear_scale = defaults["linear_scale"]
    accumulator = 1.0
    if "initial_accumulator" in defaults:
        accumulator = lr_defaults["initial_accumulator"] * linear_scale**2 / defaults["initial_accumulator"]
    return Candidate(
        linear_step=_LINEAR_STEP_FRACTION * lr_defaults["learning_rate"] / (defaults["learning_rate"] * linear_scale),
        factor_scale=0.6 if family == "offset" else 0.3,  # OFFSET's terms multiply three factors.
        accumulator=accumulator,
        size_exponent=0,
    )


def list_initial_candidates(config: Config, *, is_short: bool, has_several_epochs: bool) -> list[Candidate]:
    """List the candidates of the first round.

    Args:
        config: The resolved config.
        is_short: Whether the prefix is the whole log.
        has_several_epochs: Whether a candidate may train for several epochs.

    Returns:
        The candidates. The first is the incumbent, which wins unless another is clearly better. It is the default
        settings or, for several epochs on a short log, the cautious candidate.
    """
    default = Candidate()
    cautious = create_cautious_candidate(config)
    if config.model.family == "lr":
        others = [Candidate(step=1 / 9, size_exponent=0)]
    else:
        others = [cautious._replace(factor_scale=0.1, linear_step=cautious.linear_step * 4 / 3), Candidate(step=0.4)]
        if is_short or has_several_epochs:
            others += [Candidate(accumulator=10, size_exponent=0), Candidate(step=0.16, size_exponent=0)]
            others.append(Candidate(ad_step=1 / 3, size_exponent=0) if config.optimizer.ad_scale else Candidate(l2=10))
    # A search that must remove entries needs the first epoch to reveal which are useful.
    must_remove_entries = config.search.budget < 1 or config.search.max_parameters is not None
    if is_short and has_several_epochs and not must_remove_entries:
        return [cautious, default, *others]
    return [default, cautious, *others]


def search_candidates(
    initial_candidates: Sequence[Candidate],
    build_settings: Callable[[Candidate], Settings],
    score_settings: Callable[[list[Settings]], list[Score]],
    round_count: int,
    margin: float,
) -> tuple[list[ScoredCandidate], int]:
    """Find the best candidate by a coordinate search.

    Args:
        initial_candidates: The result of `list_initial_candidates`.
        build_settings: Converts a candidate to config values. Equal values are scored only once.
        score_settings: Scores the new settings of a round.
        round_count: The maximum number of rounds after the first. They stop when the incumbent does not change.
        margin: The fraction of the incumbent's LogLoss by which a candidate must beat it, beyond the noise.

    Returns:
        Every distinct candidate in the order of its trial, and the index of the selected one.
    """
    tried_settings: list[Settings] = []
    scores: list[Score] = []
    candidates = list(initial_candidates)
    for round_index in range(round_count + 1):
        round_settings = list(map(build_settings, candidates))
        for settings in round_settings:
            if settings not in tried_settings:
                tried_settings.append(settings)
        scores += score_settings(tried_settings[len(scores) :])
        round_scores = [scores[tried_settings.index(settings)] for settings in round_settings]
        [winner_index] = all_reduce_max(_find_winner(round_scores, margin))  # Processes may round differently.
        incumbent = candidates[winner_index]
        if round_index and not winner_index:
            break
        candidates = [incumbent, *map(incumbent.multiply, _STEP_CHANGES)]
    return list(map(ScoredCandidate, tried_settings, scores)), tried_settings.index(build_settings(incumbent))


def _find_winner(scores: Sequence[Score], margin: float) -> int:
    """Return the index of the best of `scores`. The first is the incumbent's, and is favored by `margin`."""
    incumbent, *challengers = scores
    if incumbent.logloss is None:
        return int(np.argmin([np.inf if score.logloss is None else score.logloss for score in scores]))
    gains = [score.compute_gain(incumbent, _SIGNIFICANCE) for score in challengers]
    return int(np.argmax([margin * incumbent.logloss, *gains]))
