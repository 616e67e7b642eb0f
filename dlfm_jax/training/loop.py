"""The training loop, which serves a single model, a population and a sweep.

A run is a sequence of tasks. A task trains one or more members (models) on one range of rows:

- `train` is one run whose tasks have one member.
- A population is one run whose tasks have many members.
- A sweep is many runs. Tasks with equal signatures are merged, so that their rows are read once.
"""

from collections.abc import Generator, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from dlfm_jax.storage import Run
from dlfm_jax.training.executor import Executor, train_members
from dlfm_jax.training.memory import SEQUENTIAL_PLAN, ExecutionPlan
from dlfm_jax.training.run import TrainingRun
from dlfm_jax.training.tasks import Task


def train_runs(
    runs: dict[int, TrainingRun], executor: Executor = train_members, shared_plan: ExecutionPlan = SEQUENTIAL_PLAN
) -> Generator[tuple[int, Run | Exception]]:
    """Train `runs` to completion.

    Each iteration advances every run to its next task, and then trains those tasks. Several runs advance on one thread
    each, so their search, rollback and validation are parallel. A single run advances on the calling thread.

    Args:
        runs: The runs, by index. Each is removed when it ends, so that its models can be freed.
        executor: Trains the members of the tasks.
        shared_plan: The plan for tasks that are merged. A task that is not merged follows its own plan.

    Yields:
        The index of each run as it ends, with its result or the exception that stopped it. An exception stops only
        the run that raised it or, if `executor` raised it, the runs whose tasks were merged.
    """
    try:
        with ThreadPoolExecutor(len(runs) or 1) as pool:
            map_runs = pool.map if len(runs) > 1 else map
            while runs:
                for index, outcome in zip(list(runs), map_runs(_advance_run, list(runs.values())), strict=True):
                    if outcome is not None:
                        del runs[index]
                        yield index, outcome
                for indices in _group_by_signature(runs):
                    try:
                        _train_tasks([runs[index].task for index in indices], executor, shared_plan)
                    except Exception as error:
                        for index in indices:
                            runs.pop(index).close()
                            yield index, error
    finally:
        for run in runs.values():
            run.close()


def train_run(run: TrainingRun, executor: Executor = train_members) -> Run:
    """Train a single run on the calling thread.

    Args:
        run: A new or resumed run.
        executor: Trains the members of its tasks.

    Returns:
        The model, summary, history and progressive predictions.

    Raises:
        DlfmError: If training still diverges after the last rollback. Any other exception of `run` propagates too.
    """
    [(_, outcome)] = train_runs({0: run}, executor)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _advance_run(run: TrainingRun) -> Run | Exception | None:
    """Return the result of `run.advance()`, or the exception that it raises."""
    try:
        return run.advance()
    except Exception as error:
        return error


def _group_by_signature(runs: Mapping[int, TrainingRun]) -> list[list[int]]:
    """Partition the indices of `runs` into groups whose current tasks can be merged."""
    if len(runs) == 1:
        return [list(runs)]
    groups: dict[Hashable, list[int]] = {}
    for index, run in runs.items():
        groups.setdefault(run.task.compute_signature(), []).append(index)
    return list(groups.values())


def _train_tasks(tasks: Sequence[Task], executor: Executor, shared_plan: ExecutionPlan) -> None:
    """Train the members of `tasks` as one workload, and pass each result to its task as soon as it is available."""
    workloads = [task.create_workload() for task in tasks]
    merged_workload = workloads[0]
    if len(workloads) > 1:
        members = [member for workload in workloads for member in workload.members]
        merged_workload = merged_workload._replace(members=members, plan=shared_plan)
    recipients = [
        (task, member_index)
        for task, workload in zip(tasks, workloads, strict=True)
        for member_index in range(len(workload.members))
    ]
    for (task, member_index), model in zip(recipients, executor(merged_workload), strict=True):
        task.add_trained_member(member_index, model)
