"""`never-enqueued`: a rank's own watchdog shows that it never made the call in which others timed out.

    [rank2]: ... Last enqueued NCCL work: 4812, last completed NCCL work: 4811.
    [rank5]: ... Last enqueued NCCL work: 4811, last completed NCCL work: 4811.

These counters are the default group's. A rank that waits in a subgroup has the same ones, but times out there
a little later. So in a job with subgroups, its host's output must go on without such a timeout.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.progress import DEFAULT_GROUP
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    first = facts.failure.first_error
    if first is None or first is not facts.failure.timeout.first:
        return
    rows = [row for row in facts.progress if row.communicator == DEFAULT_GROUP and row.event]
    furthest = max((row.enqueued or 0 for row in rows if row.unfinished), default=0)
    idle = {
        row.rank: row
        for row in rows
        if row.rank not in facts.waiting and row.enqueued is not None and row.enqueued < furthest
    }
    if not idle:
        return
    some = next(iter(idle.values()))
    found = Hypothesis("missing", "", cause="stalled", weight=Weight.ABSENCE)
    timeouts = facts.failure.of(Kind.TIMEOUT)[:1]
    found.events = [*(row.event.row for row in idle.values() if row.event), *(each.row for each in timeouts)]
    call = f"collective {max(some.enqueued or 0, 0) + 1:,} of the default process group"
    if _are_at_fault(facts, set(idle)):
        found.culprits = list(idle)
        found.message = f"{facts.who(idle)} never enqueued {call}, which other ranks waited in."
    else:
        found.suspects, found.weight = facts.not_waiting, Weight.SYMPTOM
        found.message = f"{facts.who(idle)} never enqueued {call}, but may have waited somewhere else."
    yield found


def _are_at_fault(facts: EventFacts, idle: set[int]) -> bool:
    if 2 * len(idle) > facts.nranks:
        return False  # likelier, a few ranks made a call too many
    silent = [rank for rank in facts.not_waiting if rank not in idle]
    if facts.has_subgroups:
        return len(idle) == 1 and not silent and facts.output_goes_on(min(idle))
    # A silent rank on a host that is heard from may be frozen, with the idle ones waiting for it.
    return not any(map(facts.output_goes_on, silent)) or facts.failure.beginning_lost
