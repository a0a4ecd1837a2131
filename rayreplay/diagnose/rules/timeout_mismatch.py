"""`timeout-mismatch`: ranks time out at one sequence number of one group, but in different calls.

    [rank0]: ... WorkNCCL(SeqNum=2250, OpType=ALLREDUCE, NumelIn=4096, ...
    [rank3]: ... WorkNCCL(SeqNum=2250, OpType=BROADCAST, NumelIn=64, ...

The odd ones are blamed if more than half of the group is seen to agree, or if one rank is outvoted.
"""

from collections.abc import Collection, Iterator

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis, Weight
from rayreplay.diagnose.progress import DEFAULT_GROUP, UNNAMED_GROUP
from rayreplay.diagnose.timeline import Event
from rayreplay.findings import name_ranks
from rayreplay.model.events import EventKind as Kind

_NOT_COMPARABLE = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED", "UNKNOWN", None)
"""Messages are numbered apart from collectives."""
_SIZES_MAY_DIFFER = ("ALLTOALL", "ALLTOALL_BASE", "GATHER", "SCATTER")


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    calls: dict[tuple[str, int | None], list[Event]] = {}
    for row in facts.progress:
        if row.event and row.event.kind == Kind.TIMEOUT and row.event.fields.get("op") not in _NOT_COMPARABLE:
            calls.setdefault((row.communicator, row.event.number("seq")), []).append(row.event)
    for (group, seq), printed in calls.items():
        # A line that lacks its timeout is cut short, so its operation or size may be too.
        timeouts = [event for event in printed if "timeout_ms" in event.fields] or printed
        sides = sorted(group_by(timeouts, _call).values(), key=len, reverse=True)
        # Without a name, timeouts at one number may be in two groups, behind a rank that is not seen.
        comparable = group != UNNAMED_GROUP or not (facts.has_subgroups or facts.not_waiting)
        if len(sides) > 1 and seq is not None and comparable:
            found = _mismatch(facts, f"collective {seq:,} of {group}", sides, _size(facts, group, timeouts))
            if group == UNNAMED_GROUP and found.culprits and _may_be_a_subgroup(found.culprits):
                found.culprits, found.suspects = (), range(facts.nranks)
                found.message = "Ranks timed out in different calls, and the lines do not name their groups."
            yield found


def _may_be_a_subgroup(odd: Collection[int]) -> bool:
    """Ranks 1 and 2 have the same numbers in a group of ranks 0 to 2, where rank 0 may have left them."""
    return max(odd) + 1 - len(odd) <= 1


def _call(timeout: Event) -> str:
    op, size = timeout.fields["op"], timeout.number("numel_in")
    return op if op in _SIZES_MAY_DIFFER or size is None else f"{op} of {size:,} elements"


def _size(facts: EventFacts, group: str, timeouts: list[Event]) -> int:
    """How many members the group has, at least."""
    if group in (DEFAULT_GROUP, UNNAMED_GROUP):
        return facts.nranks
    return max(len(timeouts), *((event.number("group_rank") or 0) + 1 for event in timeouts))


def _mismatch(facts: EventFacts, place: str, sides: list[list[Event]], size: int) -> Hypothesis:
    ranks = [[event.rank for event in side if event.rank is not None] for side in sides]
    usual, odd = ranks[0], [rank for side in ranks[1:] for rank in side]
    found = Hypothesis("mismatch", "", cause="mismatch", weight=Weight.CONFLICT)
    found.events = [side[0].row for side in reversed(sides)]
    found.details = [f"{name_ranks(own)}: {_call(side[0])}" for own, side in zip(ranks, sides, strict=True)]
    del found.details[MOST_LINES:]
    if 2 * len(usual) > size or len(usual) > len(odd) == 1:
        found.culprits = odd
        found.message = (
            f"{facts.who(odd)} called {_call(sides[1][0])} where {name_ranks(usual)} called "
            f"{_call(sides[0][0])}, as {place}."
        )
    else:
        found.suspects = usual + odd
        found.message = f"Ranks made different calls as {place}, and no majority shows which is right."
    return found
