from dlfm_jax import models, search


def test_budget_is_rounded_down_without_floating_point_error():
    assert search.Budget.of(models.fm.structure((1, 1), 100), 0.29) == (29, 58)


def test_ramp_is_linear_and_applies_only_below_1():
    fractions = [search.compute_ramped_fraction(0.5, row_count, 100) for row_count in (0, 50, 100, 500)]
    assert fractions == [1, 0.75, 0.5, 0.5]
    assert search.compute_ramped_fraction(2, 0, 100) == 2
