"""The words of a verdict, which the terminal, the HTML page and notebooks each lay out in their own way.

Text from a log is returned as it is. Whoever shows it has to escape it.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rayreplay.findings import Finding, name_ranks, rank_ranges
from rayreplay.model.plan import Plan
from rayreplay.model.verdict import Cause, Evidence, Verdict
from rayreplay.report.findings import place
from rayreplay.report.text_table import TextTable, column, left_out
from rayreplay.units import first_few, plural

_CAUSES: dict[Cause | None, str] = {
    "out_of_memory": "out of memory",
    "gpu_error": "GPU error",
    "gpu_stuck": "GPU stuck",
    "node_lost": "node lost",
    "setup": "set-up",
    "unknown": "cause unknown",
}
_INCOMPLETE_INPUT = {"partial", "damaged", "unsupported"}
_FAULTS_IN_CALLS = {"missing", "mismatch", "deadlock"}
_MAX_HOSTS, _MAX_RUNS = 4, 20


@dataclass(frozen=True)
class Explanation:
    """What is shown under the verdict's title."""

    message: str
    evidence: tuple[Evidence, ...]
    details: list[str]
    """More lines of evidence, such as a table of the differing calls or a stack."""
    facts: list[tuple[str, str]]
    """Each is a label and a sentence, such as `("waiting", "ranks 0-3")`."""
    other_findings: list[Finding]


def level(plan: Plan) -> str:
    """`error`, `warning` or `good`, which decides the verdict's colour."""
    if plan.verdict.outcome == "failed":
        return "error"
    warned = any(finding.severity == "warning" for finding in plan.findings)
    return "warning" if warned or plan.verdict.outcome == "stopped" else "good"


def title(plan: Plan, *, complete: bool = False) -> str:
    """`Fault found: out of memory, rank 4 on node2`. If `complete`, no culprit or host is left out."""
    verdict = plan.verdict
    if verdict.outcome == "stopped":
        return "Stopped from outside, with no fault found before"
    if verdict.outcome == "no_fault":
        if any(each.kind in _FAULTS_IN_CALLS and each.suspects for each in plan.findings):
            return "No fault found for certain, but some calls do not match"
        incomplete = any(finding.kind in _INCOMPLETE_INPUT for finding in plan.findings)
        return "No fault found in what could be read" if incomplete else "No fault found"
    return f"Fault found: {_cause(verdict)}, {_blamed(plan, complete)}"


def explain(plan: Plan) -> Explanation:
    verdict = plan.verdict
    deciding = next((finding for finding in plan.findings if finding.rule == verdict.rule), None)
    facts = []
    if verdict.suspects:
        facts.append(("suspects", ranks_and_hosts(plan, verdict.suspects)))
    if verdict.waiting:
        cleared = ", and not at fault" if verdict.culprits or verdict.hosts or verdict.suspects else ""
        facts.append(("waiting", f"{name_ranks(verdict.waiting)}: held up{cleared}"))
    facts += [("assumed", sentence) for sentence in verdict.assumed]
    if verdict.examined and not (verdict.culprits or verdict.hosts):
        facts.append(("looked at", "; ".join(verdict.examined)))
    if verdict.advice:
        facts.append(("to decide" if verdict.suspects else "to do", verdict.advice))
    message, details = verdict.message, []
    if deciding:
        # The verdict has one sentence of the finding's message, and some of its lines as evidence.
        message = deciding.message if deciding.message.startswith(message) else message
        quoted = [evidence.text for evidence in verdict.evidence]
        details = [line for line in deciding.details if not any(text in line for text in quoted)]
        if not verdict.evidence:
            details[:0] = [f"at {place(location)}" for location in deciding.locations[:2]]
    return Explanation(
        message="" if message == f"{title(plan)}." or message == Verdict().message else message,
        evidence=verdict.evidence,
        details=details,
        facts=facts,
        other_findings=[finding for finding in plan.findings if finding is not deciding],
    )


def ranks_and_hosts(plan: Plan, ranks: Iterable[int], *, complete: bool = False) -> str:
    """`ranks 4-5 on node2, rank 9 on node4`, or `ranks 0-63 on 8 hosts` where that would be long."""
    ranks = sorted(ranks)
    by_host = _by_host(plan, ranks)
    if len(by_host) > _MAX_HOSTS and not complete:
        hosts = sum(host is not None for host in by_host)
        return f"{name_ranks(ranks)} on {plural(hosts, 'host')}"
    parts = []
    for host, own in by_host.items():
        named = f"rank{'s' * (len(own) > 1)} {rank_ranges(own, most=len(own))}"
        parts.append((named if complete else name_ranks(own)) + (f" on {host}" if host else ""))
    return ", ".join(parts)


def runs_table(plan: Plan, *, verbose: bool = False) -> TextTable:
    """A row for each run, if the input holds several. A long list keeps its last rows."""
    runs = plan.runs if len(plan.runs) > 1 else ()
    shown = runs if verbose else runs[-_MAX_RUNS:]
    rows = [
        {
            "run": f"{run.run}{'*' if run.run == plan.verdict.run else ' '}",
            "outcome": run.outcome.replace("_", " "),
            "cause": _cause(run) if run.cause else "",
            "culprits": name_ranks(run.culprits) if run.culprits else "",
            "hosts": first_few(run.hosts, _MAX_HOSTS),
            "suspects": name_ranks(run.suspects) if run.suspects else "",
        }
        for run in shown
    ]
    names = ("run", "outcome", "cause", "culprits", "hosts", "suspects")
    more = f"* is the run described here; --run K picks another. {left_out(len(shown), len(runs), 'last')}"
    return TextTable(rows, [column(name, name, left=name != "run") for name in names], more.strip())


def recurring_hosts(plan: Plan) -> list[str]:
    """A sentence for each host that is at fault in more than one run, the most frequent first."""
    runs_of: dict[str, list[Verdict]] = defaultdict(list)
    for run in plan.runs:
        for host in run.hosts:
            runs_of[host].append(run)
    sentences = []
    for host, runs in sorted(runs_of.items(), key=lambda item: -len(item[1]))[:_MAX_HOSTS]:
        if len(runs) > 1:
            others = sum(run.action != "fix_job" for run in runs)
            software = "All but one were software faults." if others else "Each was a software fault."
            advice = "Run the job without it." if others > 1 else software
            numbers = rank_ranges(run.run for run in runs)
            sentences.append(f"{host} keeps coming up: it is at fault in runs {numbers}. {advice}")
    return sentences


def _cause(verdict: Verdict) -> str:
    return _CAUSES.get(verdict.cause, verdict.cause or "")


def _blamed(plan: Plan, complete: bool) -> str:
    """The culprits with their hosts, then any other host at fault. Failing those, the suspects."""
    verdict = plan.verdict
    with_culprit = _by_host(plan, verdict.culprits)
    hosts = [host for host in verdict.hosts if host not in with_culprit]
    # Of several independent faults, the verdict's cause is that of the first.
    deciding = [finding for finding in plan.findings if finding.rule == verdict.rule]
    first = {rank for finding in deciding for rank in finding.culprits}
    others = set(verdict.culprits) - first if first or (deciding and hosts) else set()
    culprits = set(verdict.culprits) - others
    parts = [ranks_and_hosts(plan, culprits, complete=complete)] if culprits else []
    if hosts:
        listed = first_few(hosts, len(hosts) if complete else _MAX_HOSTS)
        parts.append(f"host{'s' * (len(hosts) > 1)} {listed}")
    if others:
        return f"{', '.join(parts)}; another fault, {ranks_and_hosts(plan, others, complete=complete)}"
    if parts:
        return ", ".join(parts)
    return f"no culprit; suspect {name_ranks(verdict.suspects)}" if verdict.suspects else "no culprit"


def _by_host(plan: Plan, ranks: Iterable[int]) -> dict[str | None, list[int]]:
    hosts = plan.ranks["host"].to_pylist()
    by_host: dict[str | None, list[int]] = defaultdict(list)
    for rank in ranks:
        by_host[hosts[rank] if rank < len(hosts) else None].append(rank)
    return by_host
