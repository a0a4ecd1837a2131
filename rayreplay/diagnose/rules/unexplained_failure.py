"""`unexplained-failure`: the job failed. This rule says no more, and decides where no other rule can.

    every rank:  Watchdog caught collective operation timeout: WorkNCCL(SeqNum=77, OpType=ALLREDUCE, ...

A timeout only ever shows a victim, and being the first to time out proves nothing.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.local_errors import quote
from rayreplay.findings import name_ranks
from rayreplay.model.events import EventKind as Kind

_FIND_THE_START = "Check the whole output of every host, from before the first error."
_BELOW_THE_CALLS = (
    "Every rank was waiting, so test the network and the GPUs: run `rayreplay locate` on these hosts. "
    "Flight Recorder dumps made with TORCH_NCCL_ENABLE_TIMING=1 would show a GPU that never started the call."
)
_CHECK_THE_LAUNCH = (
    "Check that every host started its workers, and that all can reach MASTER_ADDR and its port."
)


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    failure = facts.failure
    if (first := failure.first_error or next(iter(failure.errors), None)) is None:
        return
    found = Hypothesis("stuck", "", weight=Weight.NONE, events=[first.row])
    found.suspects = range(facts.nranks) if facts.job.size_known else ()
    never_met = first.kind == Kind.RENDEZVOUS_ERROR or "joined" in first.fields
    if never_met or (first.kind == Kind.STORE_LOST and first.fields.get("during") == "connect"):
        found.kind, found.cause, found.action, found.advice = (
            "setup",
            "setup",
            "investigate",
            _CHECK_THE_LAUNCH,
        )
        found.message = f"The job's processes never all met: {quote(first)}."
    elif first is failure.timeout.first:
        timeouts = failure.of(Kind.TIMEOUT, Kind.STORE_WAIT)
        timed_out = {event.rank for event in timeouts if event.rank is not None}
        who = name_ranks(timed_out) if timed_out else "it"
        found.message = f"The job hung until {who} timed out, and the input does not show who held it up."
        if facts.waiting and facts.not_waiting:
            found.details = [f"Not seen waiting, so look there first: {name_ranks(facts.not_waiting)}."]
        elif facts.waiting:
            found.advice = _BELOW_THE_CALLS
    else:
        found.kind = "crashed"
        found.message = f"The job failed, and its first error does not show the cause: {quote(first)}."
        found.advice = f"{_FIND_THE_START} With NCCL_DEBUG=WARN the library says which peer it lost."
        if first.kind == Kind.STORE_LOST and first.peer:
            found.advice = f"Look first at the output of {first.peer}, whose store went away. {found.advice}"
    if failure.beginning_lost:
        found.details.append("The input seems to begin after the first error.")
        found.advice = _FIND_THE_START
    yield found
