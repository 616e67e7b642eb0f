"""Removal, addition and replacement of entries (DLFM paper, V-D).

The `*_entries` functions map one `Layout` to another on the host. They change no shape and move no weight: a promoted
entry keeps its slot and its columns. Pass their result to `core.apply_layout`, or let `apply_moves` do both steps.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from dlfm_jax.core import Algorithm, Hyperparameters, State
from dlfm_jax.core.backends import BACKENDS
from dlfm_jax.layout import Layout, Role, fill_greenhouse

type Action = Literal["remove", "add"]


class Move(NamedTuple):
    """A strategy's decision to remove or add one entry.

    Attributes:
        action: `remove` frees a live entry's slot, and `add` promotes a Greenhouse entry to a live one.
        slot: The entry's slot.
        block: The entry's block.
        reason: The label that the history records for the move, such as `budget`.
        benefit: The mean reduction in LogLoss per row that is due to the entry.
        z: The benefit divided by its standard error.
    """

    action: Action
    slot: int
    block: int
    reason: str
    benefit: float
    z: float


def end_cycle(algorithm: Algorithm, hyper: Hyperparameters, state: State, moves: Sequence[Move], decay: float) -> State:
    """Decay the evidence, increment every entry's age, and apply a cycle's moves.

    Args:
        algorithm: The model, the optimizer and the backend.
        hyper: The hyperparameters, which determine the initial weights of new Greenhouse entries.
        state: The state at the end of the cycle. It is consumed: do not use it afterwards.
        moves: The moves that a strategy selected.
        decay: The factor on the sums in `state.evidence`.

    Returns:
        The state for the next cycle.

    Raises:
        ValueError: If a move removes an entry that is not live, or adds one that is not in the Greenhouse.
    """
    evidence = jax.device_get(state.evidence).advance_cycle(decay)
    return apply_moves(algorithm, hyper, state.replace(evidence=evidence), moves)


def apply_moves(algorithm: Algorithm, hyper: Hyperparameters, state: State, moves: Sequence[Move]) -> State:
    """Remove and add entries, and refill the Greenhouse if the model has one.

    An added entry keeps its evidence, and its age is reset to 0.

    Args:
        algorithm: The model, the optimizer and the backend.
        hyper: The hyperparameters, which determine the initial weights of new Greenhouse entries.
        state: The state to change. It is consumed: do not use it afterwards.
        moves: The entries to remove and add.

    Returns:
        The state with the new layout.

    Raises:
        ValueError: If a move removes an entry that is not live, or adds one that is not in the Greenhouse.
    """
    if not moves:
        return state
    layout, evidence = jax.device_get((state.layout, state.evidence))
    removed_slots = [move.slot for move in moves if move.action == "remove"]
    added_slots = [move.slot for move in moves if move.action == "add"]
    is_added = np.isin(range(len(layout.role)), added_slots)
    evidence = evidence.replace(age=np.where(is_added, 0, evidence.age))
    if (layout.role == Role.GREENHOUSE).any():
        layout = replace_entries(layout, removed_slots, added_slots)
    else:
        layout = remove_entries(layout, removed_slots)
    return BACKENDS[algorithm.backend].apply_layout(algorithm, hyper, state.replace(evidence=evidence), layout)


def remove_entries(layout: Layout, slots: Sequence[int]) -> Layout:
    """Free the slots of live entries.

    Args:
        layout: A layout on the host.
        slots: The slots of the entries to remove.

    Returns:
        The layout without those entries.

    Raises:
        ValueError: If one of `slots` does not hold a live entry.
    """
    return _change_role(layout, slots, Role.LIVE, Role.FREE)


def add_entries(layout: Layout, slots: Sequence[int]) -> Layout:
    """Promote Greenhouse entries, and allocate a new one for each block that lacks one and has capacity.

    Args:
        layout: A layout on the host.
        slots: The slots of the entries to promote.

    Returns:
        The layout in which those entries are live.

    Raises:
        ValueError: If one of `slots` does not hold a Greenhouse entry.
    """
    return fill_greenhouse(_change_role(layout, slots, Role.GREENHOUSE, Role.LIVE))


def replace_entries(layout: Layout, removed_slots: Sequence[int], added_slots: Sequence[int]) -> Layout:
    """Apply `remove_entries` and then `add_entries`, so that new Greenhouse entries can reuse the freed slots.

    Args:
        layout: A layout on the host.
        removed_slots: The slots of the live entries to remove.
        added_slots: The slots of the Greenhouse entries to promote.

    Returns:
        The layout after both changes.

    Raises:
        ValueError: If a slot has another role than its argument requires.
    """
    return add_entries(remove_entries(layout, removed_slots), added_slots)


def _change_role(layout: Layout, slots: Sequence[int], expected_role: Role, new_role: Role) -> Layout:
    """Return `layout` with `new_role` in `slots`, all of which must have `expected_role`."""
    roles = np.array(layout.role)
    indices = np.asarray(slots, int)
    if invalid_slots := indices[roles[indices] != expected_role].tolist():
        actual_roles = ", ".join(Role(role).name for role in roles[invalid_slots])
        raise ValueError(f"Slots {invalid_slots} do not have the role {expected_role.name}, but {actual_roles}.")
    roles[indices] = new_role
    return layout.replace(role=roles)
