"""`size-mismatch`: the library or PyTorch notices that ranks disagree about a call.

    NCCL WARN NET/Socket : peer 192.0.2.2<4711> message truncated : receiving 1048576 bytes instead of 65536
    RuntimeError: DDP expects same model across all ranks, but Rank 0 has 291 params, while rank 3 has ...

The rank that notices need not be the one that is wrong. With TORCH_DISTRIBUTED_DEBUG=DETAIL each rank prints
its own call, and then one that all the others outvote is blamed.
"""

from collections.abc import Iterator

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.local_errors import quote
from rayreplay.findings import name_ranks
from rayreplay.model.events import EventKind as Kind

_ADVICE = (
    "Run again with TORCH_DISTRIBUTED_DEBUG=DETAIL, or with COLL in NCCL_DEBUG_SUBSYS, to see which call "
    "differs. Settings such as NCCL_PROTO must be the same on all ranks too. Do not drain a host."
)


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    failure = facts.failure
    if not (
        errors := [each for each in failure.of(Kind.SIZE_MISMATCH) if not failure.timeout.precedes(each)]
    ):
        return
    found = Hypothesis("mismatch", f"Ranks disagree about a call: {quote(errors[0])}.", advice=_ADVICE)
    found.cause, found.weight, found.events = "mismatch", Weight.CONFLICT, [event.row for event in errors]
    own_calls = {event.rank: event for event in errors if event.rank is not None and "call" in event.fields}
    sides = sorted(group_by(own_calls, lambda rank: own_calls[rank].fields["call"]).values(), key=len)
    if len(sides) == 2 and len(sides[0]) == 1 and 2 * len(sides[1]) > facts.nranks:
        odd, usual = (own_calls[side[0]] for side in sides)
        found.culprits, found.events, found.advice = sides[0], [odd.row, usual.row], ""
        found.message = (
            f"{facts.who(sides[0])} called ({odd.fields['call']}) where {name_ranks(sides[1])} called "
            f"({usual.fields['call']})."
        )
    yield found
