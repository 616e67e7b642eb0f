import threading
from unittest.mock import Mock, patch

import numpy as np
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError, core
from dlfm_jax.data import splits
from dlfm_jax.training import Trial, run, train_trials, trials
from dlfm_jax.training.executor import train_members
from dlfm_jax.training.memory import MemoryLimits

import toy
from small import LOG

SETTINGS = [
    {"optimizer.learning_rate": 0.05},
    {"optimizer.learning_rate": 0.3, "train.seed": 1},
    {"search.budget": 0.5},
    {"optimizer.learning_rate": 500},
]


def create_trials(settings_by_trial):
    return [Trial(dlfm.load_config(settings), {"train": LOG}) for settings in settings_by_trial]


def collect_outcomes(settings_by_trial, executor=train_members):
    outcomes = dict(train_trials(create_trials(settings_by_trial), executor=executor))
    return [outcomes[index] for index in range(len(settings_by_trial))]


def spy_on(module, name):
    return patch.object(module, name, wraps=getattr(module, name))


def get_member_counts(executor):
    return [len(call.args[0].members) for call in executor.call_args_list]


@pytest.fixture(scope="module")
def separate_runs():
    return [dlfm.train(settings, LOG) for settings in SETTINGS]


def test_trials_that_differ_in_traced_values_share_one_pass_and_equal_separate_runs(separate_runs):
    executor = Mock(wraps=train_members)
    with toy.record_compilations() as compilations, spy_on(splits, "encode_chunk") as encode_chunk:
        results = collect_outcomes(SETTINGS, executor)
    assert (len(compilations), encode_chunk.call_count) == (0, 1)
    member_counts = get_member_counts(executor)
    assert (member_counts[0], sum(count >= 3 for count in member_counts)) == (4, len(separate_runs[0].history))
    assert "diverged" in results[3].summary["warnings"][0]
    for result, expected in zip(results, separate_runs, strict=True):
        assert result.history == expected.history
        np.testing.assert_array_equal(result.progressive, expected.progressive)


@pytest.mark.slow
@pytest.mark.parametrize(("device_count", "device_bytes"), [(2, None), (1, 1 << 34)])
def test_trials_are_one_vmap_on_several_devices_or_accelerator(separate_runs, device_count, device_bytes):
    hardware_settings = {"devices.count": device_count, "train.backend": "xla"}
    with (
        patch.object(trials, "get_memory_limits", return_value=MemoryLimits(1 << 34, device_bytes)),
        spy_on(core, "population_steps") as population_steps,
    ):
        results = collect_outcomes([settings | hardware_settings for settings in SETTINGS[:3]])
    assert getattr(population_steps.call_args.kwargs["mesh"], "size", 1) == device_count
    for result, expected in zip(results, separate_runs, strict=False):
        np.testing.assert_allclose(result.progressive, expected.progressive, atol=1e-4)


def test_groups_fit_in_memory(separate_runs):
    host_bytes = int(2.5 * separate_runs[0].summary["estimated_bytes"] / trials._MAX_MEMORY_FRACTION)
    executor = Mock(wraps=train_members)
    with patch.object(trials, "get_memory_limits", return_value=MemoryLimits(host_bytes, None)):
        results = collect_outcomes(SETTINGS[:3], executor)
    cycle_count = len(separate_runs[0].history)
    assert get_member_counts(executor) == [2] * cycle_count + [1] * cycle_count
    assert [result.history for result in results] == [expected.history for expected in separate_runs[:3]]


def test_trials_of_one_cohort_are_validated_concurrently():
    validation_settings = {"data.split": [0.8, 0.2], "train.epochs": 1}
    barrier = threading.Barrier(2, timeout=30)
    compute_mean_loss = run.compute_mean_loss

    def compute_loss_at_barrier(model, dataset):
        barrier.wait()
        return compute_mean_loss(model, dataset)

    with patch.object(run, "compute_mean_loss", compute_loss_at_barrier):
        results = collect_outcomes([settings | validation_settings for settings in SETTINGS[:2]])
    assert [len(result.summary["valid_logloss_by_epoch"]) for result in results] == [1, 1]


def test_trial_that_fails_before_or_during_training_does_not_affect_others(separate_runs):
    invalid, diverged, succeeded = collect_outcomes(
        [{"data.ad": "nowhere"}, {"optimizer.max_weight": 1e-9}, SETTINGS[0]]
    )
    assert isinstance(invalid, DlfmError)
    assert "diverged" in str(diverged)
    assert succeeded.history == separate_runs[0].history


def test_executor_error_reaches_every_merged_trial_and_leaks_no_thread():
    thread_count = threading.active_count()
    errors = collect_outcomes(SETTINGS[:2], Mock(side_effect=MemoryError("out of memory")))
    assert [str(error) for error in errors] == ["out of memory"] * 2
    assert threading.active_count() == thread_count


def test_closing_generator_cancels_trials_and_leaks_no_thread():
    thread_count = threading.active_count()
    outcomes = train_trials(create_trials([{}, {"train.epochs": 1_000_000}]))
    assert next(outcomes)[0] == 0
    outcomes.close()
    assert threading.active_count() == thread_count
