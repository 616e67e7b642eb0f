"""Hyperparameter variants: copies of the incumbent model with one setting scaled (DLFM paper, II-B and V-A).

The paper gives no scale factors. A fixed factor is either slow to cross orders of magnitude or too coarse to converge,
so each setting has its own multiplicative step size, which adapts after every cycle.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MIN_FACTOR = 1.2
_MAX_FACTOR = 4.0


class StepSize(NamedTuple):
    """The multiplicative step by which one setting is varied.

    Attributes:
        factor: The setting is multiplied by it in one variant, and divided by it in another.
        direction: The direction of the setting's last winning variant: 1 for up, -1 for down. It is 0 initially, and
            after a cycle in which neither variant improved on the incumbent.
    """

    factor: float = 2.0
    direction: int = 0


class SettingVariant(NamedTuple):
    """A candidate value for one setting.

    Attributes:
        key: The setting's name in the config's `optimizer` section.
        value: The candidate value.
        direction: 1 if `value` is above the incumbent's, and -1 if it is below.
    """

    key: str
    value: float
    direction: int


def propose_setting_variants(
    settings: Mapping[str, float], bounds: Mapping[str, Sequence[float]], step_sizes: Mapping[str, StepSize]
) -> list[SettingVariant]:
    """Vary each tuned setting by one step up and one step down.

    Values are rounded to three significant digits and clipped to their bounds. So a setting that is outside its bounds,
    such as a penalty of 0, is tried at the nearer bound.

    Args:
        settings: The incumbent's value of each setting.
        bounds: The minimum and maximum of each setting to tune.
        step_sizes: The step size of each setting. A missing one is `StepSize()`.

    Returns:
        Up to two distinct variants for each key of `bounds`. None has the incumbent's value.
    """
    variants = {}
    for key, (minimum, maximum) in bounds.items():
        factor = step_sizes.get(key, StepSize()).factor
        for direction in (1, -1):
            scaled = settings[key] * factor**direction
            value = min(max(float(f"{scaled:.3g}"), minimum), maximum)
            if value != settings[key]:
                variants[key, value] = SettingVariant(key, value, 1 if value > settings[key] else -1)
    return list(variants.values())


def adapt_step_sizes(
    step_sizes: Mapping[str, StepSize], gains: Mapping[SettingVariant, float], winner: SettingVariant | None
) -> dict[str, StepSize]:
    """Update the step sizes from the results of a cycle.

    Each factor is raised to a power, and clipped to [1.2, 4]. The power is:

    - 1.5 if the setting wins again in the direction of its last win,
    - 0.5 if it wins in the opposite direction,
    - 1 if it wins without a previous direction, or improves on the incumbent without winning,
    - 0.75 if neither of its variants improves on the incumbent.

    Args:
        step_sizes: The step sizes that the cycle used.
        gains: Each variant's improvement on the incumbent. Positive is better.
        winner: The variant that won the cycle, or None if another kind of member did.

    Returns:
        The step sizes for the next cycle.
    """
    new_step_sizes = dict(step_sizes)
    for key in dict.fromkeys(variant.key for variant in gains):
        factor, direction = step_sizes.get(key, StepSize())
        if winner is not None and winner.key == key:
            exponent = {1: 1.5, 0: 1.0, -1: 0.5}[direction * winner.direction]
            direction = winner.direction
        elif any(gain > 0 for variant, gain in gains.items() if variant.key == key):
            exponent = 1.0
        else:
            exponent = 0.75
            direction = 0
        new_step_sizes[key] = StepSize(min(max(factor**exponent, _MIN_FACTOR), _MAX_FACTOR), direction)
    return new_step_sizes
