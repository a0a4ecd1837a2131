"""`ras-behind`: a RAS report shows a process that has launched fewer calls than its peers, and leads nowhere.

    7 ranks have launched up to operation 6650
    Rank 3 has launched up to operation 6649 -- GPU 3 managed by process 728 on node 192.0.2.13

Counts differ in a healthy job too. So the rule is silent if two reports differ, and it takes a single report
for a hang only if that singles out one process.
"""

from collections.abc import Iterator

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.progress import launched, ras_snapshots
from rayreplay.diagnose.timeline import Event

_ONE_REPORT = "The job hung when RAS was asked. A second report with the same counts would confirm that."


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    furthest = [_furthest_counts(snapshot) for snapshot in ras_snapshots(facts.timeline)[-2:]]
    if not furthest or any(furthest[-1].get(comm, count) != count for comm, count in furthest[0].items()):
        return
    if not (behind := _behind(facts)):
        return
    confirmed = len(furthest) > 1 or bool(facts.failure.errors)
    ranks = {event.rank for event in behind if event.rank is not None}
    hosts = sorted({host for event in behind if (host := event.host or event.fields.get("address"))})
    message = f"{facts.who(ranks, hosts)} launched fewer calls than the ranks that wait, by RAS's counts."
    found = Hypothesis("missing", message, cause="stalled", events=[event.row for event in behind])
    found.holds_if_stopped = len(furthest) > 1 or len(behind) == 1
    found.assumed = [] if confirmed else [_ONE_REPORT]
    if len(behind) == 1:
        found.weight, found.culprits, found.hosts = Weight.ABSENCE, ranks, hosts
    else:
        found.suspects, found.severity = ranks, "error" if confirmed else "warning"
    yield found


def _furthest_counts(snapshot: list[Event]) -> dict[str | None, int]:
    by_comm = group_by(snapshot, lambda event: event.fields.get("comm_id"))
    return {comm: max(map(launched, events)) for comm, events in by_comm.items()}


def _behind(facts: EventFacts) -> list[Event]:
    """An event for each process that is behind on some communicator, and that waits for nobody on another."""
    rows = [row for row in facts.progress if row.source == "ras"]
    behind: dict[object, Event] = {}
    ahead = set()
    for members in group_by(rows, lambda row: row.communicator).values():
        counts = {row.enqueued or 0 for row in members}
        for row in members if len(counts) > 1 else ():
            if (event := row.event) is None:
                continue
            process = (event.fields.get("address"), event.pid) if event.pid else event.row
            if row.enqueued != min(counts):
                ahead.add(process)
            elif (event.number("members") or 1) > 1:
                return []  # most ranks are behind a few, which is how a running job looks
            elif row.rank not in facts.waiting:
                behind.setdefault(process, event)
    return [event for process, event in behind.items() if process not in ahead]
