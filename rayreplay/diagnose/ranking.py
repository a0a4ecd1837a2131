"""Picks the causes among the hypotheses of all rules. The most direct evidence wins: see `Weight`.

Rank 4 runs out of memory, so its host closes its connections, and rank 4 lacks the next AllReduce. Three
rules see one of these each. The first has the most weight, and the others only back it up.
"""

from dataclasses import replace

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.findings import name_ranks
from rayreplay.model.events import EventKind as Kind

_CONSEQUENCE = "This may only be a consequence of the failure."
_RAGGED_END = "The logs of a job that was stopped end like this."


def rank_hypotheses(
    facts: EventFacts, on_calls: list[Hypothesis], on_events: list[Hypothesis]
) -> list[Hypothesis]:
    """The errors that stand, the deciding one first, and then the warnings and notes.

    `on_calls` is in the order of the job. Its errors win or lose together, because the rules on calls have
    already told the consequences of a faulty call from faults of their own.
    """
    on_calls = [_checked(facts, each) for each in on_calls]
    on_events = [_checked(facts, each) for each in on_events]
    remarks = [each for each in on_calls + on_events if each.severity != "error"]
    in_calls = [each for each in on_calls if each.severity == "error"]
    in_events = sorted((each for each in on_events if each.severity == "error"), key=_strength, reverse=True)
    if not in_events:
        return in_calls + remarks
    best = in_events[0]
    if in_calls and (max(map(_strength, in_calls)) >= _strength(best) or _narrows(in_calls[0], best)):
        blamed = {rank for each in in_calls for rank in each.culprits}
        agreeing = [each for each in in_events if each.culprits and blamed.issuperset(each.culprits)]
        events = [row for each in agreeing for row in each.events[:1]]
        return [replace(in_calls[0], events=events), *in_calls[1:], *remarks]
    causes = _independent_causes(facts, in_events)
    if causes[0].weight == Weight.LOCAL_ERROR and not (causes[0].culprits or causes[0].hosts):
        causes[0] = _placed_by_peers(causes[0], in_events)
    blamed = {rank for each in causes for rank in each.culprits}
    # A fault in the calls is still reported, since it says why some calls cannot be replayed.
    rest = [
        each if each.culprits and blamed.issuperset(each.culprits) else _as_warning(each, _CONSEQUENCE)
        for each in in_calls
    ]
    return causes + rest + remarks


def _strength(hypothesis: Hypothesis) -> tuple[Weight, bool, bool, bool]:
    """Of equal weights, the one wins that says more: who, where, and what to do."""
    who, where = bool(hypothesis.culprits), bool(hypothesis.culprits or hypothesis.hosts)
    return hypothesis.weight, who, where, hypothesis.action not in (None, "investigate")


def _narrows(weaker: Hypothesis, best: Hypothesis) -> bool:
    """Whether it picks a culprit among the suspects, as when a peer names a host and calls name a rank."""
    is_of_the_host = best.cause in ("network", "node_lost") or best.weight > Weight.POINTER
    return not is_of_the_host and bool(weaker.culprits) and set(best.suspects).issuperset(weaker.culprits)


def _placed_by_peers(error: Hypothesis, others: list[Hypothesis]) -> Hypothesis:
    """`failed (exitcode: -9) local_rank: 0` names no host, but peers say whose connections closed."""
    pointer = next(
        (each for each in others if each.kind == "crashed" and each.weight == Weight.POINTER), None
    )
    if pointer is None or not pointer.hosts or error.kind != "crashed":
        return error
    return replace(
        error,
        hosts=pointer.hosts,
        suspects=error.suspects or pointer.culprits or pointer.suspects,
        events=[*error.events, *pointer.events[:1]],
        assumed=[*error.assumed, "The error names no host. It is taken to be the one that left first."],
    )


def _independent_causes(facts: EventFacts, errors: list[Hypothesis]) -> list[Hypothesis]:
    """The best hypothesis. Local errors do not rest on other ranks, so several of those can all be true."""
    best = errors[0]
    if best.weight < Weight.LOCAL_ERROR:
        return [best]
    left = [each for each in errors if each.weight == Weight.LOCAL_ERROR]
    causes: list[Hypothesis] = []
    while left:
        named = [each for each in left if each.culprits or each.hosts] or left
        firsts = facts.timeline.at([each.events[0] for each in named])
        # One rank may print a GPU error and then the exception that it led to. The earlier is the cause.
        first = named[
            firsts.index(facts.timeline.earliest(sorted(firsts, key=lambda one: one.row)) or firsts[0])
        ]
        left.remove(first)
        ranks = {rank for each in causes for rank in each.culprits}
        hosts = {host for each in causes for host in [*each.hosts, *facts.hosts_of(each.culprits)]}
        if not causes or set(first.culprits) - ranks or (not first.culprits and set(first.hosts) - hosts):
            causes.append(first)
    # A host's hardware fault also explains the GPU errors of the ranks on it.
    return sorted(causes, key=lambda each: each.action != "drain" or each.cause != causes[0].cause)


def _checked(facts: EventFacts, found: Hypothesis) -> Hypothesis:
    """A rank's absence from a call means nothing if the rank is seen to wait, or was told to end."""
    if found.severity != "error" or found.weight > Weight.ABSENCE:
        return found
    failure = facts.failure
    if failure.stop is not None and not failure.errors and not found.holds_if_stopped:
        hint = f" If it was stopped because it hung, look at {name_ranks(found.culprits)} first."
        return _as_warning(found, _RAGGED_END + hint * bool(found.culprits))
    if found.weight < Weight.ABSENCE or not found.culprits:
        return found
    excused = {event.rank for event in failure.of(Kind.TIMEOUT)}
    excused.update(row.rank for row in facts.progress if row.source == "setup")
    if failure.first_error is not failure.timeout.first:
        excused.update(failure.victims, (event.rank for event in facts.of(Kind.WORKER_SIGNALLED)))
    if culprits := [rank for rank in found.culprits if rank not in excused]:
        if len(culprits) == len(found.culprits):
            return found
        return replace(found, culprits=(), suspects=found.culprits, weight=Weight.SYMPTOM)
    return _as_warning(found, "That rank was itself waiting, or was ended by its launcher.")


def _as_warning(found: Hypothesis, why: str) -> Hypothesis:
    message = f"{found.message} {why}"
    return replace(
        found, severity="warning", message=message, culprits=(), hosts=(), suspects=(), waiting=set()
    )
