"""Who is who: from the logs' processes and communicator handles to one run's ranks and communicators."""

import dataclasses

import numpy as np

from rayreplay.columns.arrays import changes
from rayreplay.findings import without_repeats
from rayreplay.identify.communicators import stated_communicators
from rayreplay.identify.handles import read_handles
from rayreplay.identify.inference import pairings
from rayreplay.identify.logged_ranks import find_logged_ranks
from rayreplay.identify.numbering import number_ranks
from rayreplay.identify.runs import choose_run, count_runs
from rayreplay.identify.sequences import Sequences
from rayreplay.identify.tables import make_job
from rayreplay.match import match
from rayreplay.match.matching import Matching
from rayreplay.match.ordering import downstream
from rayreplay.model.job import Job
from rayreplay.model.logs import ParsedLogs


class Runs:
    """The runs in an input, oldest first. There is at least one, and each becomes a `Job` when asked for."""

    def __init__(self, logs: ParsedLogs) -> None:
        self._logs = logs
        handles = read_handles(logs)
        self._sequences = Sequences(logs.calls, handles)
        self._logged_ranks = find_logged_ranks(logs, handles, self._sequences)

    def __len__(self) -> int:
        return count_runs(self._logs, self._logged_ranks)

    def job(self, run: int | None = None) -> Job:
        """Run number `run`, from 1, or the last one.

        Without Init lines, several pairings of handles into communicators may fit. The one that leaves the
        fewest ranks in trouble wins, because a fault that another pairing avoids is unlikely to be real.
        """
        logs, sequences = self._logs, self._sequences
        chosen = choose_run(logs, self._logged_ranks, run)
        # With Init lines there is exactly one option. Otherwise the likeliest comes first.
        options = pairings(chosen.logged_ranks, stated_communicators(logs, chosen.logged_ranks), sequences)
        guessed = logs.guessed or options[0].guessed
        tried = []
        for option in options:
            numbering = number_ranks(chosen.logged_ranks, option.communicators)
            findings = (*chosen.findings, *option.findings, *numbering.findings)
            job = make_job(logs, chosen, option.communicators, numbering, findings)
            # A converted file holds the findings of its first reading, and some have just been made again.
            job = dataclasses.replace(
                job, findings=without_repeats(job.findings), guessed=guessed, why_no_calls=logs.why_no_calls
            )
            score = _ranks_in_trouble(match(job)) if len(options) > 1 else 0
            if not score:
                return job
            tried.append((score, job))
        return min(tried, key=lambda attempt: attempt[0])[1]


def identify(logs: ParsedLogs, *, run: int | None = None) -> Job:
    """One run in the logs, by default the last, with its global ranks and communicators."""
    return Runs(logs).job(run)


def _ranks_in_trouble(matching: Matching) -> int:
    """How many ranks disagree or deadlock, plus how many stop early with nothing to hold them up."""
    rows, operations, order = matching.rows, matching.operations, matching.order
    faulty = matching.diverging | matching.cyclic
    held_up = downstream(rows, operations, order, faulty | operations.stalled)

    def has_reason_to_stop(rank: int) -> bool:
        if (last := rows.last_row(rank)) is None:
            return False
        return held_up[operations.of_row[last]] or matching.may_wait_unseen[order.call[last]]

    # The last stalled operation of a flow lacks every rank that stopped in that flow.
    stalled = np.flatnonzero(operations.stalled)[::-1]
    latest = stalled[changes(operations.flow[stalled])]
    absent = {rank for last in latest for rank in operations.lacking(last)}
    stopped = [rank for rank in absent if not (matching.losses.ends_log(rank) or has_reason_to_stop(rank))]
    return len(rows.ranks_of(faulty[operations.of_row])) + len(stopped)
