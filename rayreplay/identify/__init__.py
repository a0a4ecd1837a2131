"""Who is who: from the logs' processes and communicator handles to one run's ranks and communicators."""

from rayreplay.diagnose.plan import build_plan
from rayreplay.identify.jobs import possible_jobs
from rayreplay.model.job import Job
from rayreplay.model.logs import ParsedLogs


def identify(logs: ParsedLogs, *, run: int | None = None) -> Job:
    """One run in the logs, by default the last, with its global ranks and communicators."""
    options, tried = possible_jobs(logs, run), []
    for build in options:
        job = build()
        faults = _faults(job) if len(options) > 1 else 0
        tried.append((faults, job))
        if not faults:
            break
    return min(tried, key=lambda attempt: attempt[0])[1]


def _faults(job: Job) -> int:
    """How much has to be wrong with the job if it is paired this way."""
    findings = build_plan(job).findings
    faults = [f for f in findings if f.severity == "error" or (f.kind == "deadlock" and f.culprits)]
    return sum(1 + len(fault.culprits) for fault in faults)
