"""Exact groups, from the `ncclGroupStart()` and `ncclGroupEnd()` of CALL lines."""

import numpy as np

from rayreplay.columns.arrays import changes, sort_order
from rayreplay.columns.relations import Rows, latest, number, take
from rayreplay.readers.text.messages import MessageKind, Notes


def assign_groups(calls: Rows, notes: Notes, traced: np.ndarray, *, damaged: bool) -> np.ndarray:
    """Sets `group`, and returns which calls were in a group that was only simulated.

    `traced` lists the processes that printed the CALL line of some call.
    """
    brackets = notes.of(MessageKind.GROUP_START, MessageKind.GROUP_END, MessageKind.GROUP_SIMULATED)
    if brackets["process"].any():
        damaged |= not brackets["process"].all()  # some brackets have lost their prefix
        brackets = take(brackets, brackets["process"] > 0)
    exact = np.isin(calls["process"], np.union1d(traced, brackets["process"]))
    calls["group"] = np.where(exact, calls["position"], -1)
    if not len(brackets["kind"]):
        return np.zeros(len(exact), bool)

    thread = number(brackets["process"], brackets["tid"])
    brackets = take(brackets, sort_order(thread))
    first = changes(np.sort(thread))
    depth, overdrawn = _depths(np.where(brackets["kind"] == MessageKind.GROUP_START, 1, -1), first)
    opens = (depth == 1) & (brackets["kind"] == MessageKind.GROUP_START)
    group = np.cumsum(opens)
    simulated = np.zeros(group[-1] + 1, bool)
    simulated[group[(brackets["kind"] == MessageKind.GROUP_SIMULATED) & (depth == 0) & ~overdrawn]] = True

    keys = ("process", "tid")
    last = latest(
        [calls[key] for key in keys], calls["position"], [brackets[key] for key in keys], brackets["position"]
    )
    inside = (last >= 0) & (depth[last] > 0)
    calls["group"][inside] = brackets["position"][opens][group[last[inside]] - 1]
    if damaged:
        # One lost bracket would shift every group after it. In a whole log, a group left open is a hang.
        unbalanced = overdrawn | (np.append(first[1:], True) & (depth > 0))
        calls["group"][np.isin(calls["process"], brackets["process"][unbalanced])] = -1
    return inside & simulated[group[last]]


def _depths(steps: np.ndarray, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each thread's depth after each bracket, and the ends that close nothing (the log began in a group)."""
    # Each thread starts far below the one before it, so that one running minimum serves them all.
    level = np.cumsum(steps) - np.cumsum(first) * (len(steps) + 1)
    start = (level - steps)[first][np.cumsum(first) - 1]
    floor = np.minimum(np.minimum.accumulate(level), start)
    floor_before = np.where(first, start, np.roll(floor, 1))
    return level - floor, floor < floor_before
