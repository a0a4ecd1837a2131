"""`stopped-rank`: a rank's log ends before a call that other ranks wait in, and nothing holds it up.

    ranks 0-2:  AllReduce  Broadcast
    rank 3:     AllReduce

Rank 3 crashed, ran out of data or is stuck outside the library. Ranks that may be waiting for each other
are only suspects. If the input merely ends, as an excerpt does, this is a warning.
"""

from collections.abc import Iterator
from dataclasses import replace

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.common import call_too_many, never_made
from rayreplay.diagnose.doubts import AFTER_FAULT
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.repetition import Outlier
from rayreplay.diagnose.wording import MERELY_ENDS
from rayreplay.findings import name_ranks


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    stops, ended = facts.stops, facts.hang.ended
    if ranks := stops.after_fault:
        found = never_made(facts, ended[ranks[0]], ranks)
        yield replace(found, message=f"{found.message} {AFTER_FAULT}", severity="warning", suspects=ranks)
    if not (ranks := stops.stopped + stops.entangled):
        return
    operation = ended[ranks[0]]
    if len(ranks) == len(ended) and (outlier := _added_call(facts, operation, ranks)):
        yield call_too_many(facts, operation, outlier)
    elif not stops.show_a_hang:
        found = never_made(facts, operation, ranks)
        yield replace(found, message=f"{found.message} {MERELY_ENDS}", severity="warning")
    elif stops.stopped:
        calls = facts.order.call[facts.operations.first_row]
        for together in group_by(stops.stopped, lambda rank: calls[ended[rank]]).values():
            yield _stopped(facts, ended[together[0]], together)
    elif not stops.unseen:
        yield _entangled(facts, operation, ranks)


def _stopped(facts: JobFacts, operation: int, ranks: list[int]) -> Hypothesis:
    found = replace(never_made(facts, operation, ranks), cause="stalled", weight=Weight.ABSENCE)
    makers = facts.rows.ranks_of(facts.operations.rows(operation))
    if len(ranks) > len(makers) and not facts.rows.p2p[found.row] and not facts.stops.are_one_host(ranks):
        return replace(found, message=f"{found.message} {_too_many(makers)}", suspects=ranks + makers)
    if not facts.rows.has_states:
        found.message += " A log that was cut short would look the same."
    return replace(found, culprits=ranks)


def _entangled(facts: JobFacts, operation: int, ranks: list[int]) -> Hypothesis:
    found, suspects = never_made(facts, operation, ranks), set(ranks)
    found.message += " One stuck rank can hold up others in an earlier call, so nobody is singled out."
    makers = facts.rows.ranks_of(facts.operations.rows(operation))
    if facts.rows.has_states:
        entered = facts.operations.holding(facts.stops.unfinished_rows(ranks))
        suspects.update(facts.rows.ranks_of(entered[facts.operations.of_row] & facts.stops.unfinished))
        if facts.doubts.about("missing", [operation], tie=True):
            suspects.update(makers)
    elif len(ranks) > len(makers):
        found.message += f" {_too_many(makers)}"
        suspects.update(makers)
    if not facts.rows.has_states:  # a log does not show in which call a rank waits
        suspects.update(facts.rows.absent_ranks)
    return replace(found, cause="stalled", suspects=suspects)


def _too_many(makers: list[int]) -> str:
    return f"It may also be a call too many on {name_ranks(makers)}, as when ranks get unequal data."


def _added_call(facts: JobFacts, operation: int, ranks: list[int]) -> Outlier | None:
    """The outlier, if the call that these ranks lack is really one too many on its only maker.

    A call made once, such as a checkpoint's barrier, is an outlier too if the other logs end before it. So
    these ranks must get at least as far, and end in a collective or in that very group call.
    """
    rows, order, flow = facts.rows, facts.order, facts.operations.flows.of_row
    tasks = facts.operations.rows(operation)
    outlier = facts.repetition.outlier([operation], ranks) if len(tasks) == 1 else None
    if outlier is None or outlier.rank != rows.rank[tasks[0]]:
        return None
    if flow[tasks[0]] not in flow[order.group == order.group[outlier.row]]:
        return None
    ends = [end for end in rows.last_rows(ranks) if order.step_of(end) >= order.step_of(outlier.row)]
    in_that_call = (order.call[ends] == order.call[outlier.row]) & (outlier.row == tasks[0])
    return outlier if (~rows.p2p[ends] | in_that_call).any() else None
