"""`desync-report`: PyTorch's own report names the ranks that did not join a call.

    [1] finished collective #41, but didn't join collective #42

It is printed with TORCH_NCCL_DESYNC_DEBUG=1, and numbers ranks within the group. A rank that waits in another
group is named too, so one that is seen to wait is not blamed.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    reports = [event for event in facts.failure.of(Kind.DESYNC) if event.fields.get("state") == "absent"]
    members = {
        facts.member(event, group_rank)
        for event in reports
        for group_rank in event.listed_ranks("group_ranks", facts.nranks)
    }
    if not (ranks := [rank for rank in members if rank is not None and rank not in facts.waiting]):
        return
    message = (
        f"{facts.who(ranks)} never joined the call in which others timed out, by PyTorch's desync report."
    )
    found = Hypothesis("missing", message, cause="stalled", events=[event.row for event in reports])
    if facts.has_subgroups and not (len(ranks) == 1 and facts.output_goes_on(ranks[0])):
        found.suspects = facts.not_waiting
    else:
        found.weight, found.culprits = Weight.ABSENCE, ranks
    yield found
