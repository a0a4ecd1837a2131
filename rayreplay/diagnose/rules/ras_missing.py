"""`ras-missing`: a RAS report says that a process does not answer.

    DEAD
      1 job process is considered dead (unreachable via the RAS network)
      Process 274506 on node 192.0.2.13 managing GPU 3

If ranks of many hosts are missing, the job was probably already ending, and nobody is blamed.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    last_report = max((event.row for event in facts.of(Kind.RAS_REPORT)), default=-1)
    missing = [
        event
        for event in facts.of(Kind.RAS_MISSING)
        if event.row > last_report and event.rank not in facts.failure.victims
    ]
    if not missing:
        return
    ranks = {event.rank for event in missing if event.rank is not None}
    hosts = sorted({host for event in missing if (host := event.host or event.fields.get("address"))})
    dead = any(event.fields.get("dead") == "yes" for event in missing)
    message = f"{facts.who(ranks, hosts)} stopped answering RAS{', and is taken for dead' * dead}."
    found = Hypothesis("crashed", message, events=[event.row for event in missing])
    if len(hosts) > 1:
        found.suspects = ranks
    else:
        whole_host = len(ranks) > 1 and ranks.issuperset(facts.ranks_on(*hosts))
        found.cause = "node_lost" if whole_host else "killed" if dead else "stalled"
        found.weight, found.culprits, found.hosts = Weight.POINTER, ranks, hosts
    yield found
