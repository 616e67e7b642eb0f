import weakref
from dataclasses import replace

import numpy as np
import pytest

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.data import EncodedDataset
from dlfm_jax.storage.run_request import RunRequest
from dlfm_jax.training.devices import DeviceSelection
from dlfm_jax.training.executor import train_members
from dlfm_jax.training.jobs import Job, create_run
from dlfm_jax.training.loop import train_run
from dlfm_jax.training.memory import ExecutionPlan, MemoryLimits, plan_memory
from dlfm_jax.training.population import PopulationMember, PopulationTask, create_population_members
from dlfm_jax.training.run import create_task

import toy
from small import LOG, flip_labels, get_block_lengths, train_model


def train_population(data=LOG, **settings):
    return train_model(data, **{"search__strategy": "population", "search__cycle": 400, **settings})


def train_with_task_factory(task_factory, *overrides, backend="auto"):
    config = dlfm.load_config({"search.strategy": "population", "search.cycle": 400}, overrides)
    job = Job(RunRequest(config), config, {"train": LOG}, DeviceSelection(backend=backend))
    return train_run(create_run(job, task_factory=task_factory))


def get_member_kinds(history):
    return {name.replace("=", " ").split()[0] for cycle in history for name in cycle["members"]}


@pytest.fixture(scope="module")
def run():
    return train_population(search__past_winners=3)


def test_every_kind_of_member_trains_and_lowest_loss_wins(run):
    tuned_keys = {"learning_rate", "linear_scale", "initial_accumulator", "l2"}
    assert get_member_kinds(run.history) == {"incumbent", "winner", "remove", "add", "replace", *tuned_keys}
    for cycle in run.history:
        assert cycle["members"][cycle["winner"]] == min(cycle["members"].values())
    assert run.summary["tuned"] == run.history[-1]["tuned"] != {}
    assert run.model.config.optimizer == train_model().model.config.optimizer


def test_past_winners_keep_their_lengths_and_settings(run):
    past_winner_counts = [sum(name.startswith("winner") for name in cycle["members"]) for cycle in run.history]
    assert max(past_winner_counts) == 3
    cycles_won_by_past_winner = [
        cycle for cycle in run.history if cycle["winner"].startswith("winner") and cycle["winner"] != "winner 0"
    ]
    assert cycles_won_by_past_winner
    for cycle in cycles_won_by_past_winner:
        earlier_cycle = run.history[int(cycle["winner"].split()[1]) - 1]
        assert (cycle["lengths"], cycle["tuned"]) == (earlier_cycle["lengths"], earlier_cycle["tuned"])


def test_progressive_predictions_come_from_incumbent_and_ignore_later_labels(run):
    assert all(cycle["logloss"] == pytest.approx(cycle["members"]["incumbent"]) for cycle in run.history[1:])
    flipped_run = train_population(flip_labels(2100), search__past_winners=3)
    np.testing.assert_array_equal(flipped_run.progressive[:2101], run.progressive[:2101])


def test_group_size_changes_no_result_and_compiles_nothing(run):
    with toy.record_compilations() as compilations:
        sequential_run = train_population(search__past_winners=3, search__group_size=1)
    assert not compilations
    assert sequential_run.history == run.history
    np.testing.assert_array_equal(sequential_run.progressive, run.progressive)


def test_variants_are_created_lazily_and_freed_after_scoring():
    variant_weights = []
    live_counts = []

    def track_member(member):
        def create_model():
            model = member.create_model()
            live_counts.append(sum(reference() is not None for reference in variant_weights))
            if not member.name.startswith(("incumbent", "winner")):
                variant_weights.append(weakref.ref(model.state.tables["private"].weights))
            return model

        return member._replace(create_model=create_model)

    def train_tracked_members(workload):
        variant_weights.clear()
        return train_members(workload._replace(members=list(map(track_member, workload.members))))

    run = train_population(LOG.head(1200), executor=train_tracked_members, search__group_size=1, train__backend="numba")
    assert len(run.history[-1]["members"]) > 10
    assert 1 <= max(live_counts) <= 2  # The best variant so far, and the latest one.


@pytest.mark.slow
def test_vectorized_groups_with_offloading_give_same_result(run):
    plan = ExecutionPlan(group_size=5, is_vectorized=True, offloads_past_winners=True)

    def create_vectorized_task(search_state, context, cycle, start_row):
        return create_task(search_state, replace(context, plan=plan), cycle, start_row)

    vectorized_run = train_with_task_factory(create_vectorized_task, "search.past_winners=3", backend="xla")
    assert [cycle["winner"] for cycle in vectorized_run.history] == [cycle["winner"] for cycle in run.history]
    np.testing.assert_allclose(vectorized_run.progressive, run.progressive, atol=1e-4)


def test_budget_prunes_every_member():
    entry_counts = []

    def record_entry_counts(workload):
        entry_counts.append([])
        for model in train_members(workload):
            entry_counts[-1].append(model.entry_count)
            yield model

    summary = train_population(executor=record_entry_counts, search__budget=0.5).summary
    for counts, max_entries in zip(entry_counts, [12, 11, 10, 9, 8, 8, 7, *[6] * 8], strict=True):
        assert max(counts) <= max_entries
    assert summary["parameters"] <= summary["uniform_parameters"] / 2


@pytest.mark.slow
def test_tune_only_recovers_from_low_learning_rate_and_moves_no_entry():
    settings = {"search__cycle": 400, "data__split": [0.8, 0, 0.2], "optimizer__learning_rate": 0.005}
    untuned = train_model(search__strategy="none", **settings)
    default = train_model(search__strategy="none", **settings | {"optimizer__learning_rate": None})
    tuned = train_model(search__tune_only=True, search__tune={"learning_rate": [0.001, 0.3]}, **settings)
    default_loss, untuned_loss, tuned_loss = (run.summary["test"]["logloss"] for run in (default, untuned, tuned))
    assert (untuned_loss - tuned_loss) / (untuned_loss - default_loss) > 0.6
    assert get_member_kinds(tuned.history) == {"incumbent", "winner", "learning_rate"}
    assert max(cycle["tuned"]["learning_rate"] for cycle in tuned.history) == 0.3
    assert set(get_block_lengths(tuned.model).values()) == {4}


def test_members_can_be_selected_by_sauc():
    history = train_population(
        search__metric="sauc", data__section="site", data__user=["user", "site", "ad"], search__tune=[]
    ).history
    assert all(cycle["members"][cycle["winner"]] == max(cycle["members"].values()) for cycle in history)
    assert history[-1]["members"]["incumbent"] > 0.65
    assert history[-1]["tuned"] == {}


def test_short_last_cycle_is_merged_with_previous_cycle():
    assert [cycle["rows"] for cycle in train_population(LOG.head(820)).history] == [400, 820]


def test_later_epochs_train_only_winner():
    history = train_population(train__epochs=2).history
    assert {cycle["epoch"] for cycle in history if "members" in cycle} == {1}
    assert history[-1]["tuned"] == history[14]["tuned"]


def test_diverged_member_is_dropped_and_changes_no_prediction(run):
    def create_task_with_unstable_member(search_state, context, cycle, start_row):
        members = create_population_members(search_state, context, cycle)
        members.append(PopulationMember("unstable", search_state.model.with_setting("learning_rate", 1e3).copy))
        return PopulationTask(members, search_state, context, cycle)

    perturbed_run = train_with_task_factory(create_task_with_unstable_member, "search.past_winners=3")
    assert {cycle["members"]["unstable"] for cycle in perturbed_run.history} == {None}
    np.testing.assert_array_equal(perturbed_run.progressive, run.progressive)


def test_latest_past_winner_provides_predictions_when_incumbent_diverges():
    def create_task_with_unstable_incumbent(search_state, context, cycle, start_row):
        if cycle.start == 4000:
            search_state = search_state._replace(model=search_state.model.with_setting("learning_rate", 1e3))
        return create_task(search_state, context, cycle, start_row)

    run = train_with_task_factory(create_task_with_unstable_incumbent)
    incumbent_loss, latest_winner_loss, *_ = run.history[10]["members"].values()
    assert (incumbent_loss, latest_winner_loss) == (None, pytest.approx(run.history[10]["logloss"]))
    assert "diverged between rows 4,001 and 4,400. It was dropped" in run.summary["warnings"][0]
    assert run.summary["progressive"]["normalized_entropy"] < 0.95


def test_population_is_planned_within_memory_or_rejected(run):
    config = dlfm.load_config(run.model.config, ["search.past_winners=10"])
    dataset = EncodedDataset(run.model.fields, None, len(LOG), np.ones(3, int))

    def plan_for_device(device_bytes):
        return plan_memory(config, run.model.state.layout, dataset, MemoryLimits(1 << 40, device_bytes))

    unconstrained = plan_for_device(1 << 40)
    assert (unconstrained.group_size, unconstrained.offloads_past_winners) == (1 + 10 + 8 + 12, False)
    limits = [unconstrained.estimated_bytes // divisor for divisor in (2, 4, 9)]
    plans = {limit: plan_for_device(limit) for limit in limits}
    assert all(plan.estimated_bytes <= limit and plan.group_size < 16 for limit, plan in plans.items())
    assert [plan.offloads_past_winners for plan in plans.values()] == [False, False, True]
    with pytest.raises(DlfmError, match=r"needs .* GiB.*search.past_winners"):
        plan_for_device(1000)
