"""`deadlock`: ranks wait for each other in a cycle.

    ranks 0-2:  AllReduce on A  Broadcast on B
    rank 3:     Broadcast on B  AllReduce on A

The rank that breaks the job's repetition is blamed. If none does, the ranks that the majority waits for are,
here rank 3. With no majority, all are suspects. The logs may also end before each rank's second call.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rayreplay.columns.arrays import by_key
from rayreplay.diagnose.common import conflict
from rayreplay.diagnose.facts import MOST_EXAMINED, JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis
from rayreplay.diagnose.waits import WaitCycle, WaitGraph
from rayreplay.diagnose.wording import SHOWS_GROUPS, verb
from rayreplay.findings import name_ranks
from rayreplay.units import plural


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    for cycle in *_enqueued_cycles(facts), *facts.hang.deadlocks:
        yield _deadlock(facts, cycle)


def _enqueued_cycles(facts: JobFacts) -> Iterator[WaitCycle]:
    """The cycles among calls that every rank enqueued."""
    order = facts.order
    cyclic = order.sequence[facts.matching.cyclic[facts.operations.of_row[order.sequence]]]
    found = [tasks for _, tasks in by_key(order.cycle[cyclic], cyclic)]
    found.sort(key=lambda tasks: order.call[tasks[0]])
    seen = set()
    for number, tasks in enumerate(found):
        comms = frozenset(facts.rows.comm[tasks].tolist())
        if number < MOST_EXAMINED or comms not in seen:
            waits = WaitGraph(facts.matching, tasks)
            yield from (WaitCycle(waits, nodes) for nodes in waits.cycles())
        seen.add(comms)


def _deadlock(facts: JobFacts, cycle: WaitCycle) -> Hypothesis:
    rows, words, waits = facts.rows, facts.words, cycle.waits
    outlier = facts.repetition.outlier(cycle.operations)
    culprits = [outlier.rank] if outlier else cycle.minority
    loop = waits.shortest_loop(next((rank for rank in culprits if rank in cycle.nodes), cycle.ranks[0]))
    details, shown = [], []
    for rank, operation, other in loop[:MOST_LINES]:
        row = next(row for row in facts.operations.rows(operation).tolist() if rows.rank[row] == rank)
        arrives = "never enqueues it" if other in waits.lacking.get(operation, ()) else "enqueues it later"
        details.append(f"rank {rank} waits in {words.call_at(row)}, for rank {other}, which {arrives}")
        shown.append(row)
    if len(loop) > MOST_LINES:
        details.append(f"and so on, back to rank {loop[0][0]}")
    if joinable := _could_be_one_group(facts, cycle):
        details.append(f"If each rank made these calls in one group, they do not deadlock. {SHOWS_GROUPS}")
    carried_on = min(rows.rank_ends[rows.rank[row]] - row for row in shown) - 1
    if carried_on > MOST_LINES and not rows.has_states:
        details.append(
            f"Each of them logged at least {plural(carried_on, 'later call')}, "
            "but a log shows only that a call was enqueued, not that it finished."
        )
    message = _message(facts, cycle)
    if outlier:
        message = (
            f"{words.who(culprits)} leaves ranks waiting for each other in a cycle: {words.instead(outlier)}."
        )
    suspects = [] if culprits else cycle.ranks
    if culprits and not outlier and (partners := _few_partners(facts, cycle)):
        message += f" It would look the same if {name_ranks(partners)} had skipped the latter call."
        if facts.lacks_history or len(partners) < len(culprits):  # one skip is likelier than several calls
            culprits, suspects = [], [*culprits, *partners]
    operations = list(dict.fromkeys([loop[0][1], *cycle.operations]))
    found = conflict(
        facts,
        "deadlock",
        message,
        operations,
        shown=shown,
        culprits=culprits,
        suspects=suspects,
        details=details,
    )
    # Messages are grouped with other calls far more often than collectives are with each other.
    if joinable and rows.p2p[shown].any() and (not outlier or len(cycle.ranks) == 1):
        if len(cycle.ranks) > 1 and _is_a_lone_cycle_in_a_hang(facts):
            return replace(found, culprits=(), suspects=cycle.ranks)
        return replace(found, severity="warning", culprits=(), suspects=culprits or suspects)
    return found


def _is_a_lone_cycle_in_a_hang(facts: JobFacts) -> bool:
    """A job that groups such calls does so in every step, and its logs do not stop short."""
    cycles = np.unique(facts.order.cycle[facts.order.cycle >= 0])
    return len(cycles) == 1 and bool(facts.operations.stalled.any()) and not facts.matching.starts_late


def _could_be_one_group(facts: JobFacts, cycle: WaitCycle) -> bool:
    """Whether every rank enqueued all the cycle's calls, and the log shows no group ending between them."""
    if any(operation in cycle.waits.lacking for operation in cycle.operations):
        return False
    after = [cycle.waits.pending[rank] + 1 for rank in cycle.ranks]
    return bool(facts.order.joinable.take(after, mode="clip").all())


def _message(facts: JobFacts, cycle: WaitCycle) -> str:
    words, waits, culprits, majority = facts.words, cycle.waits, cycle.minority, cycle.majority
    if len(cycle.ranks) == 1:
        return f"{words.who(culprits)} waits for a call of its own that comes in a later group."
    if not culprits:
        return (
            f"{words.who(cycle.ranks)} wait for each other in a cycle. No call has a majority, so the log "
            "does not show which of them is out of order."
        )
    usual, odd = waits.pending[majority[0]], waits.pending[culprits[0]]
    return (
        f"{words.who(culprits)} {verb(culprits, 'depart')} from the others: {name_ranks(majority)} wait in "
        f"{words.call_on(usual)}, while rank {culprits[0]} first enters {words.call_on(odd)}. "
        "They wait for each other in a cycle."
    )


def _few_partners(facts: JobFacts, cycle: WaitCycle) -> list[int]:
    """The ranks that the minority's call waits for, unless they are as many as the majority."""
    if len(cycle.ranks) == 1:
        return []
    operation = facts.operations.of_row[cycle.waits.pending[cycle.minority[0]]]
    partners = sorted(set(cycle.waits.waits_for[cycle.waits.ranks + operation]))
    return partners if len(partners) < len(cycle.majority) else []
