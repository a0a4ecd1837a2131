"""From the ranked findings to the verdict."""

from rayreplay.diagnose.advice import ADVICE
from rayreplay.findings import Finding
from rayreplay.model.job import Job
from rayreplay.model.verdict import Cause, Verdict

_CAUSES: dict[str, Cause] = {"missing": "stalled", "mismatch": "mismatch", "deadlock": "deadlock"}


def reach_verdict(job: Job, findings: list[Finding]) -> Verdict:
    errors = [finding for finding in findings if finding.severity == "error"]
    if not errors:
        return Verdict()
    cause = _CAUSES.get(errors[0].kind, "unknown")
    culprits = sorted({rank for error in errors for rank in error.culprits})
    hosts = job.ranks["host"].to_pylist()
    action, advice = ADVICE[cause]
    return Verdict(
        outcome="failed",
        cause=cause,
        culprits=tuple(culprits),
        hosts=tuple(dict.fromkeys(hosts[rank] for rank in culprits if hosts[rank])),
        action=action,
        advice=advice,
        message=errors[0].message,
        rule=errors[0].rule,
        waiting=errors[0].waiting,
    )
