"""Who waits for whom, as the verdict lists it."""

import numpy as np

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.progress import RankProgress
from rayreplay.model.events import EventKind as Kind
from rayreplay.model.verdict import Wait

_MOST_PLACES = 1000


def waits_in_calls(calls: JobFacts, waiting: set[int]) -> list[Wait]:
    """A call waits for the members that never make it, and for those that wait in an earlier one."""
    graph, of_row = calls.hang.waits, calls.operations.of_row
    pending = group_by(
        sorted(waiting.intersection(graph.pending)), lambda rank: int(of_row[graph.pending[rank]])
    )
    return [
        Wait(
            ranks=tuple(ranks),
            waits_for=tuple(np.unique(graph.waits_for.get(graph.ranks + operation, [])).tolist()),
            place=calls.words.call_at(graph.pending[ranks[0]]),
        )
        for operation, ranks in list(pending.items())[:_MOST_PLACES]
    ]


def waits_in_dumps(calls: JobFacts, waiting: set[int], at_fault: list[int]) -> list[Wait]:
    """A rank is in its first unfinished call, and waits for the members that have not got there.

    If all have, it waits for those of them that are culprits or suspects.
    """
    rows, operations, entered = calls.rows, calls.operations, calls.entered_calls
    tasks = np.flatnonzero(entered & np.isin(rows.rank, list(waiting)))
    waits = []
    for operation in np.unique(operations.of_row[tasks])[:_MOST_PLACES].tolist():
        own = operations.rows(operation)
        late = {*rows.ranks_of(own[~entered[own] & ~rows.completed[own]]), *operations.lacking(operation)}
        if operations.partial[operation]:
            members = rows.job.communicators["ranks"][int(rows.comm[own[0]])].as_py()
            late.update(set(rows.absent_ranks).intersection(members))
        waits.append(
            Wait(
                ranks=tuple(sorted(waiting.intersection(rows.ranks_of(own[entered[own]])))),
                waits_for=tuple(sorted(late or set(at_fault).intersection(rows.ranks_of(own)))),
                place=calls.words.call_at(int(own[0])),
            )
        )
    return waits


def waits_in_events(facts: EventFacts, culprits: list[int], waiting: set[int]) -> list[Wait]:
    """A timeout names no peer. Ranks wait for a culprit if it is in their group, or if all wait there."""
    rows = [row for row in facts.progress if row.unfinished and row.event and row.rank in waiting]
    places = group_by(rows, _place)
    waits = [
        Wait(
            ranks=tuple(sorted({row.rank for row in own})),
            waits_for=tuple(
                facts.members_among(own[0].communicator, culprits) if len(places) > 1 else culprits
            ),
            place=place,
        )
        for place, own in list(places.items())[:_MOST_PLACES]
    ]
    # A rank may time out in several groups. One where it is known for whom it waits says enough.
    explained = {rank for wait in waits if wait.waits_for for rank in wait.ranks}
    return [wait for wait in waits if wait.waits_for or not explained.issuperset(wait.ranks)]


def _place(row: RankProgress) -> str:
    if row.source == "setup":
        return f"the set-up of {row.communicator}"
    if row.event and row.event.kind == Kind.TIMEOUT and (seq := row.event.number("seq")) is not None:
        return f"{row.event.fields.get('op', 'call')} {seq:,} of {row.communicator}"
    return row.communicator
