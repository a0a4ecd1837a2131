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


def waits_in_events(facts: EventFacts, culprits: list[int], waiting: set[int]) -> list[Wait]:
    """A timeout names no peer. Ranks wait for a culprit if it is in their group, or if all wait there."""
    rows = [row for row in facts.progress if row.unfinished and row.event and row.rank in waiting]
    places = group_by(rows, _place)
    return [
        Wait(
            ranks=tuple(sorted({row.rank for row in own})),
            waits_for=tuple(
                facts.members_among(own[0].communicator, culprits) if len(places) > 1 else culprits
            ),
            place=place,
        )
        for place, own in list(places.items())[:_MOST_PLACES]
    ]


def _place(row: RankProgress) -> str:
    if row.source == "setup":
        return f"the set-up of {row.communicator}"
    if row.event and row.event.kind == Kind.TIMEOUT and (seq := row.event.number("seq")) is not None:
        return f"{row.event.fields.get('op', 'call')} {seq:,} of {row.communicator}"
    return row.communicator
