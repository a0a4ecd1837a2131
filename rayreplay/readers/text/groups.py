"""Exact groups, from the `ncclGroupStart()` and `ncclGroupEnd()` of CALL lines. These are called brackets."""

import numpy as np

from rayreplay.columns.arrays import changes, sort_order
from rayreplay.columns.relations import latest, number
from rayreplay.readers.text.messages import MessageKind, MessageTable
from rayreplay.readers.text.records import CallRecords


def find_groups(
    calls: CallRecords, messages: MessageTable, logs_groups: np.ndarray, *, damaged: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each call's group or -1, and which calls are in a group that `ncclGroupSimulateEnd` closed.

    `logs_groups` lists the processes that print CALL lines. A call of theirs that is outside all brackets is
    known to be a group by itself.
    """
    brackets = messages.of(MessageKind.GROUP_START, MessageKind.GROUP_END, MessageKind.GROUP_SIMULATED)
    if brackets.process.any():
        damaged |= not brackets.process.all()  # some brackets have lost their prefix
        brackets = brackets.take(brackets.process > 0)
    group = np.where(np.isin(calls.process, np.union1d(logs_groups, brackets.process)), calls.position, -1)
    if not len(brackets):
        return group, np.zeros(len(calls), bool)

    thread = number(brackets.process, brackets.tid)
    brackets = brackets.take(sort_order(thread))
    first = changes(np.sort(thread))
    depth, unmatched = _depths(np.where(brackets.kind == MessageKind.GROUP_START, 1, -1), first)
    opens = (depth == 1) & (brackets.kind == MessageKind.GROUP_START)
    outermost = np.cumsum(opens)
    simulated = np.zeros(outermost[-1] + 1, bool)
    simulated[outermost[(brackets.kind == MessageKind.GROUP_SIMULATED) & (depth == 0) & ~unmatched]] = True

    threads = [brackets.process, brackets.tid]
    last = latest([calls.process, calls.tid], calls.position, threads, brackets.position)
    inside = (last >= 0) & (depth[last] > 0)
    group[inside] = brackets.position[opens][outermost[last[inside]] - 1]
    if damaged:
        # One lost bracket would shift every group after it, so a process whose brackets do not balance gets
        # no groups. In an undamaged log, a group that is left open is real: the job hung in it.
        unbalanced = unmatched | (np.append(first[1:], True) & (depth > 0))
        group[np.isin(calls.process, brackets.process[unbalanced])] = -1
    return group, inside & simulated[outermost[last]]


def _depths(steps: np.ndarray, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The depth of nesting after each bracket, and which ends close nothing, as when a log begins in a group.

    A step is 1 for a start and -1 for an end, and `first` marks each thread's first bracket.
    `End Start Start End` has the depths 0 1 2 1, and its first End closes nothing.
    """
    # Subtract a large offset at each new thread, so that the running minimum starts afresh there.
    level = np.cumsum(steps) - np.cumsum(first) * (len(steps) + 1)
    start = (level - steps)[first][np.cumsum(first) - 1]
    floor = np.minimum(np.minimum.accumulate(level), start)
    floor_before = np.where(first, start, np.roll(floor, 1))
    return level - floor, floor < floor_before
