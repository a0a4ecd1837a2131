"""The steps of identification, in order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rayreplay.findings import without_repeats
from rayreplay.identify.communicators import stated_communicators
from rayreplay.identify.handles import read_handles
from rayreplay.identify.inference import Pairing, pairings
from rayreplay.identify.logged_ranks import find_logged_ranks
from rayreplay.identify.numbering import number_ranks
from rayreplay.identify.runs import choose_run
from rayreplay.identify.sequences import Sequences
from rayreplay.identify.tables import make_job
from rayreplay.model.job import Job
from rayreplay.model.logs import ParsedLogs


def possible_jobs(logs: ParsedLogs, run: int | None) -> list[Callable[[], Job]]:
    """The jobs that one run of the logs may describe, the likeliest first.

    With Init lines there is exactly one. Each is built only when it is called, since the first usually fits.
    """
    handles = read_handles(logs)
    sequences = Sequences(logs.calls, handles)
    chosen = choose_run(logs, find_logged_ranks(logs, handles, sequences), run)
    options = pairings(chosen.logged_ranks, stated_communicators(logs, chosen.logged_ranks), sequences)

    def build(option: Pairing) -> Job:
        numbering = number_ranks(chosen.logged_ranks, option.communicators)
        findings = (*chosen.findings, *option.findings, *numbering.findings)
        job = make_job(logs, chosen, option.communicators, numbering, findings)
        # A converted file holds the findings of its first reading, and some have just been made again.
        guessed = logs.guessed or options[0].guessed
        return replace(job, findings=without_repeats(job.findings), guessed=guessed)

    return [partial(build, option) for option in options]
