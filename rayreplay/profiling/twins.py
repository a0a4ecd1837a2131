"""Finds the ranks that do the same work, so that each is compared only with its like.

*Twins* make the same calls in a step and have the same place in a pipeline. A stage that is heavier by
design is then heavier on all of its twins, and none of them stands out.
"""

import numpy as np

from rayreplay.collectives import P2P, Func
from rayreplay.columns.arrays import marked, scramble
from rayreplay.columns.relations import group_rows, number
from rayreplay.columns.tables import array
from rayreplay.profiling.steps import Steps
from rayreplay.profiling.timed_tasks import TimedTasks

_MOST_STAGES = 256


def find_twins(timed: TimedTasks, steps: Steps) -> np.ndarray:
    """A number for each rank, equal on twins."""
    # The messages of an all-to-all vary with the data, and link no stages.
    pattern = array(timed.plan.group_calls, "pattern")
    rows = np.flatnonzero(((steps.of_call >= 0) & ~pattern)[timed.call])
    rank, kind = timed.rank[rows], timed.kind[rows]
    # Rounding drops what a rank does only now and then, such as rank 0 receiving a checkpoint.
    entry, first = group_rows(rank, kind)
    per_step = np.rint(np.bincount(entry) / len(steps)).astype(np.uint64)
    work = np.zeros(timed.size, np.uint64)
    np.add.at(work, rank[first], kind[first] * per_step)
    messages = rows[P2P[timed.func[rows]] & (per_step > 0)[entry]]
    return _split_by_stage(timed, steps, messages, work) if len(messages) else number(work)


def _split_by_stage(timed: TimedTasks, steps: Steps, messages: np.ndarray, work: np.ndarray) -> np.ndarray:
    """Ranks stay twins only if their peers are twins too.

    The ends of a pipeline have one peer, which sets them apart. That sets their neighbours apart in the next
    round, and so on. The two ends differ in whether that peer has a higher rank or a lower one.
    """
    rank, sends = timed.rank[messages], timed.func[messages] == Func.Send
    ends = np.full((2, timed.operation.max() + 1), -1)
    ends[sends.astype(np.intp), timed.operation[messages]] = rank
    receiver, sender = ends[:, (ends >= 0).all(axis=0)]
    link, first = group_rows(sender, receiver)
    first = first[2 * np.bincount(link) >= len(steps)]
    sender, receiver = sender[first], receiver[first]
    own, peer = np.append(sender, receiver), np.append(receiver, sender)
    _, first = group_rows(own, peer)
    one_peer = np.bincount(own[first], minlength=timed.size) == 1
    twins = number(work, (one_peer & marked(own[peer > own], timed.size)).astype(np.int8))
    for _ in range(_MOST_STAGES):
        peers = np.zeros(timed.size, np.uint64)
        np.add.at(peers, sender, scramble(2 * twins[receiver]))
        np.add.at(peers, receiver, scramble(2 * twins[sender] + 1))
        before, twins = twins, number(twins, peers)
        if twins.max() == before.max():
            break
    return twins
