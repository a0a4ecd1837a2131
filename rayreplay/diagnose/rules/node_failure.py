"""`node-failure`: the scheduler says that it lost a host.

    srun: error: Node failure on n7

In `*** JOB 12 ON n1 CANCELLED AT ... DUE TO NODE FAILURE`, n1 only reports it.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.model.events import EventKind as Kind
from rayreplay.units import first_few


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    if not (events := facts.failure.of(Kind.NODE_FAILURE, Kind.STOP)):
        return
    named = [event.host or event.fields.get("address") for event in events if event.kind == Kind.NODE_FAILURE]
    found = Hypothesis("crashed", "", cause="node_lost", events=[event.row for event in events])
    if hosts := list(dict.fromkeys(filter(None, named))):
        found.message = f"The scheduler lost host{'s' * (len(hosts) > 1)} {first_few(hosts, 3)}."
        found.weight, found.hosts, found.suspects = Weight.LOCAL_ERROR, hosts, facts.ranks_on(*hosts)
    else:
        found.message = "The scheduler ended the job because a host failed, and does not say which."
        found.weight, found.action = Weight.POINTER, "retry"
        found.advice = "Run the job again. `sinfo -R` and the scheduler's own log name the host."
    yield found
