"""From the ranked hypotheses to the verdict and its findings."""

import re
from dataclasses import replace

from rayreplay.diagnose.advice import ADVICE
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis, Weight
from rayreplay.diagnose.timeline import Event
from rayreplay.diagnose.who_waits import waits_in_calls, waits_in_dumps, waits_in_events
from rayreplay.diagnose.wording import Wording
from rayreplay.findings import Finding, Location, name_ranks
from rayreplay.model.events import EventKind as Kind
from rayreplay.model.job import Job
from rayreplay.model.verdict import Action, Cause, Evidence, Verdict
from rayreplay.units import first_few, plural

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
_STOPS: dict[str, tuple[str, Action]] = {
    "time_limit": ("reached its time limit", "none"),
    "preempted": ("was preempted", "retry"),
    "requeued": ("was requeued", "none"),
    "cancelled": ("was cancelled", "none"),
    "interrupt": ("was interrupted", "none"),
}
_IF_IT_HUNG = (
    "A job that hung without timing out looks the same. If it had stopped making progress, make PyTorch's "
    "timeout shorter than the time that the job is given, so that the ranks say where they wait."
)


def reach_verdict(facts: EventFacts, calls: JobFacts, ranked: list[Hypothesis]) -> Verdict:
    words = calls.words
    errors = [hypothesis for hypothesis in ranked if hypothesis.severity == "error"]
    examined = _examined(facts, words.rows.job)
    if not errors:
        stop = facts.failure.stop
        return replace(_stopped(stop) if stop else Verdict(), examined=examined)
    first = errors[0]
    culprits = sorted({int(rank) for error in errors for rank in error.culprits})
    hosts = dict.fromkeys([*facts.hosts_of(culprits), *(host for error in errors for host in error.hosts)])
    suspects = [] if culprits else sorted({int(rank) for error in errors for rank in error.suspects})
    waiting = facts.waiting.union(*(error.waiting for error in errors)).difference(culprits, suspects)
    action, advice = ADVICE[first.cause]
    if not (culprits or hosts) and (action == "drain" or first.cause == "stalled"):
        action, advice = ADVICE["unknown"]
    in_calls = waits_in_calls(calls, waiting) if first.row >= 0 else []
    if calls.rows.has_states and not in_calls:
        in_calls = waits_in_dumps(calls, waiting, culprits or suspects)
    first_error = facts.failure.first_error
    return Verdict(
        outcome="failed",
        cause=first.cause,
        culprits=tuple(culprits),
        hosts=tuple(hosts),
        suspects=tuple(suspects),
        action=first.action or action,
        advice=first.advice or advice,
        message=_SENTENCE_END.split(first.message, maxsplit=1)[0],
        rule=first.rule,
        evidence=_evidence(facts, words, first),
        waiting=tuple(sorted(map(int, waiting))),
        waits=tuple(first.waits or in_calls or waits_in_events(facts, culprits, waiting)),
        assumed=(*first.assumed, *_assumed_hosts(facts, culprits), *_assumed_ranks(facts, culprits)),
        examined=examined,
        first_error=_quoted(first_error) if first_error else None,
    )


def as_finding(facts: EventFacts, words: Wording, hypothesis: Hypothesis) -> Finding:
    if hypothesis.shown or hypothesis.row >= 0:
        return words.finding(hypothesis)
    events = facts.timeline.at(hypothesis.events[:MOST_LINES])
    places = [Location(rank=e.rank, host=e.host, pid=e.pid, file=e.file, line=e.line) for e in events]
    waiting = hypothesis.waiting | (facts.waiting if hypothesis.severity == "error" else set())
    return Finding(
        rule=hypothesis.rule,
        kind=hypothesis.kind,
        severity=hypothesis.severity,
        message=hypothesis.message,
        culprits=tuple(sorted(hypothesis.culprits)),
        waiting=tuple(sorted(waiting.difference(hypothesis.culprits, hypothesis.suspects))),
        suspects=tuple(sorted(hypothesis.suspects)),
        locations=(*places, *hypothesis.locations),
        details=tuple(hypothesis.details),
    )


def as_hypothesis(finding: Finding) -> Hypothesis:
    """An error that a reader found, among calls that it then left out."""
    causes: dict[str, Cause] = {"missing": "stalled", "mismatch": "mismatch", "deadlock": "deadlock"}
    return Hypothesis(
        finding.kind,
        finding.message,
        rule=finding.rule,
        culprits=finding.culprits,
        suspects=finding.suspects,
        waiting=set(finding.waiting),
        details=list(finding.details),
        locations=list(finding.locations),
        cause=causes.get(finding.kind, "unknown"),
        weight=Weight.CONFLICT,
    )


def _stopped(stop: Event) -> Verdict:
    by_signal = f"was sent {stop.fields.get('signal', 'a signal')}"
    what, action = _STOPS.get(stop.fields.get("reason", ""), (by_signal, "none"))
    message = f"The job {what}, and its output shows no fault before that."
    return Verdict(
        outcome="stopped", action=action, message=message, evidence=(_quoted(stop),), advice=_IF_IT_HUNG
    )


def _quoted(event: Event) -> Evidence:
    place = {name: getattr(event, name) for name in ("rank", "host", "pid", "file", "line")}
    return Evidence(**place, text=event.text, time_us=event.time_us)


def _evidence(facts: EventFacts, words: Wording, cause: Hypothesis) -> tuple[Evidence, ...]:
    lines = [_quoted(event) for event in facts.timeline.at(list(dict.fromkeys(cause.events))[:MOST_LINES])]
    places = words.rows.job.tasks.select(["rank", "host", "pid", "file", "line"])
    for row in list(dict.fromkeys(cause.shown))[: MOST_LINES - len(lines)]:
        lines.append(Evidence(**places.slice(row, 1).to_pylist()[0], text=words.call_at(row)))
    return tuple(lines)


def _assumed_hosts(facts: EventFacts, culprits: list[int]) -> list[str]:
    assumed = facts.job.ranks["host_assumed"].to_pylist()
    ranks = [rank for rank in culprits if rank < facts.nranks and assumed[rank] and facts.host_of[rank]]
    if not ranks:
        return []
    sentences = [f"No line gives the host of {name_ranks(ranks)}. It follows from where the other ranks are."]
    if facts.may_not_exist(last := ranks[-1]):
        sentences.append(
            f"No line shows that there is a rank {last}. All hosts are taken to have equally many."
        )
    return sentences


def _assumed_ranks(facts: EventFacts, culprits: list[int]) -> list[str]:
    rows = [row for rank in culprits for row in facts.job.ranks.slice(rank, 1).to_pylist()]
    guessed = [row for row in rows if row["rank_assumed"] and row["pid"] is not None]
    if not guessed:
        return []
    processes = first_few([f"rank {row['rank']} is pid {row['pid']}" for row in guessed], 3)
    return [f"The input gives no rank numbers, so the job's own may differ. Here {processes}."]


def _examined(facts: EventFacts, job: Job) -> tuple[str, ...]:
    parts = []
    if len(job.tasks):
        calls = len(job.tasks) if job.weights is None else job.weights.fill_null(1).sum().as_py()
        parts.append(f"{plural(calls, 'call')} of {plural(len(job.tasks['rank'].unique()), 'rank')}")
    if files := len(job.events["file"].unique()):
        ranks = f" from {plural(len(facts.spoke), 'rank')}" if facts.spoke else ""
        parts.append(f"errors, timeouts and exits in {plural(files, 'file')} with output{ranks}")
    elif not len(job.tasks):
        parts.append("this run's output, which has no error, timeout or exit")
    if reports := facts.of(Kind.RAS_REPORT):
        parts.append(plural(len(reports), "RAS report"))
    if not len(job.tasks):
        parts.append("no calls, since the input has none")
    return tuple(parts)
