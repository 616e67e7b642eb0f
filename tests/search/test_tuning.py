import math

import pytest

from dlfm_jax.search.tuning import SettingVariant, StepSize, adapt_step_sizes, propose_setting_variants

UP = SettingVariant("rate", 2, 1)
DOWN = SettingVariant("rate", 0.5, -1)


def test_settings_are_scaled_up_and_down_within_bounds():
    settings = {"rate": 0.1, "near_bound": 0.8, "at_bound": 1.0, "zero": 0.0, "untuned": 5.0}
    bounds = dict.fromkeys(["rate", "near_bound", "at_bound", "zero"], (0.01, 1.0))
    variants = propose_setting_variants(settings, bounds, {"rate": StepSize(4.0)})
    assert [(variant.key, variant.value) for variant in variants] == [
        ("rate", 0.4),
        ("rate", 0.025),
        ("near_bound", 1.0),
        ("near_bound", 0.4),
        ("at_bound", 0.5),
        ("zero", 0.01),
    ]


@pytest.mark.parametrize(
    ("previous_direction", "gains", "winner", "expected"),
    [
        (0, {UP: 1, DOWN: -1}, UP, (2, 1)),
        (1, {UP: 1, DOWN: -1}, UP, (2**1.5, 1)),
        (1, {UP: -1, DOWN: 1}, DOWN, (2**0.5, -1)),
        (1, {UP: 1, DOWN: -1}, None, (2, 1)),
        (1, {UP: -1, DOWN: -math.inf}, None, (2**0.75, 0)),
    ],
)
def test_step_size_grows_on_repeated_win_and_shrinks_on_reversal_or_loss(previous_direction, gains, winner, expected):
    assert adapt_step_sizes({"rate": StepSize(2, previous_direction)}, gains, winner) == {"rate": expected}


def test_tuning_converges_across_four_orders_of_magnitude_in_15_cycles():
    rate = 1e-4
    step_sizes = {}
    for _ in range(15):
        variants = propose_setting_variants({"rate": rate}, {"rate": (1e-6, 100)}, step_sizes)
        gains = {variant: abs(math.log(rate)) - abs(math.log(variant.value)) for variant in variants}
        winner = max(gains, key=gains.get) if max(gains.values()) > 0 else None
        step_sizes = adapt_step_sizes(step_sizes, gains, winner)
        if winner:
            rate = winner.value
    assert rate == pytest.approx(1, rel=0.15)
