"""`early-exit`: a rank exits with status 0 while the others still need it.

    ranks 0, 2 and 3:   Connection closed by peer ...
    rank 1:             nothing. Its torchrun neither signals it nor lists it among the failures

A rank that runs out of data before the others does this, and so does one that calls `sys.exit(0)`.
"""

from collections.abc import Iterator

from rayreplay.diagnose.advice import KEEP_THE_HOST
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.model.events import EventKind as Kind

_ADVICE = f"Make all ranks run the same number of steps, even if their data is uneven. {KEEP_THE_HOST}"


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    failure = facts.failure
    first = failure.first_error
    if first is None or first is failure.timeout.first or failure.beginning_lost or not failure.victims:
        return
    ends = [
        event for event in facts.of(Kind.WORKER_EXIT, Kind.WORKER_SIGNALLED) if event.source == "torchrun"
    ]
    # A summary is whole if it has its root cause, which comes last. A report without a rank may be anyone's.
    summaries = {event.host: event for event in ends if event.fields.get("summary") == "root_cause"}
    unclear = {event.host for event in ends if event.rank is None}
    if None in unclear:
        return
    seen = {event.rank for event in [*ends, *failure.errors]}
    hosts = [host for host in summaries if host and host not in unclear]
    if not (ranks := [rank for rank in facts.ranks_on(*hosts) if rank not in seen]):
        return
    host_assumed = facts.job.ranks["host_assumed"].to_pylist()
    if len(ranks) > 1 and all(host_assumed[rank] and rank not in facts.spoke for rank in ranks):
        return  # likelier, they are on a host whose output is missing
    yield Hypothesis(
        "crashed",
        f"{facts.who(ranks)} exited with status 0 while other ranks still made calls.",
        culprits=ranks,
        cause="stalled",
        weight=Weight.POINTER,
        events=[first.row, *(summaries[host].row for host in facts.hosts_of(ranks))],
        details=["Its launcher neither signalled it nor lists it as failed."],
        action="fix_job",
        advice=_ADVICE,
    )
