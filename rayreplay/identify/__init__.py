"""Who is who: from a recording's processes and handles to one run's ranks and communicators."""

from dataclasses import replace

from rayreplay.diagnose.plan import build_plan
from rayreplay.identify.communicators import stated_communicators
from rayreplay.identify.inference import pairings
from rayreplay.identify.model import read_handles
from rayreplay.identify.numbering import number_ranks
from rayreplay.identify.runs import choose_run
from rayreplay.identify.sequences import Sequences
from rayreplay.identify.tables import make_job
from rayreplay.identify.workers import find_workers
from rayreplay.model.job import Job
from rayreplay.model.logs import ParsedLogs


def identify(recording: ParsedLogs, *, run: int | None = None) -> Job:
    """One run of the recording, by default the last, with its global ranks and communicators."""
    handles = read_handles(recording)
    sequences = Sequences(recording.calls, handles)
    chosen = choose_run(recording, find_workers(recording, handles, sequences), run)
    options = pairings(chosen.workers, stated_communicators(recording, chosen.workers), sequences)
    tried = []
    for option in options:
        numbering = number_ranks(chosen.workers, option.communicators)
        findings = (*chosen.findings, *option.findings, *numbering.findings)
        job = make_job(recording, chosen, option.communicators, numbering, findings)
        # A fault that another pairing avoids is not the job's.
        faults = _faults(job) if len(options) > 1 else 0
        tried.append((faults, replace(job, guessed=options[0].guessed)))
        if not faults:
            break
    return min(tried, key=lambda attempt: attempt[0])[1]


def _faults(job: Job) -> int:
    """How much has to be wrong with the job if it is paired this way."""
    findings = build_plan(job).findings
    faults = [f for f in findings if f.severity == "error" or (f.kind == "deadlock" and f.culprits)]
    return sum(1 + len(fault.culprits) for fault in faults)
