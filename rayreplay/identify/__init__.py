"""Who is who: from the logs' processes and communicator handles to one run's ranks and communicators."""

import numpy as np

from rayreplay.columns.arrays import changes
from rayreplay.identify.jobs import possible_jobs
from rayreplay.match import match
from rayreplay.match.matching import Matching
from rayreplay.match.ordering import downstream
from rayreplay.model.job import Job
from rayreplay.model.logs import ParsedLogs


def identify(logs: ParsedLogs, *, run: int | None = None) -> Job:
    """One run in the logs, by default the last, with its global ranks and communicators.

    Without Init lines, several pairings of handles into communicators may fit. The one that leaves the
    fewest ranks in trouble wins, because a fault that another pairing avoids is unlikely to be real.
    """
    options, tried = possible_jobs(logs, run), []
    for build in options:
        job = build()
        score = _ranks_in_trouble(match(job)) if len(options) > 1 else 0
        if not score:
            return job
        tried.append((score, job))
    return min(tried, key=lambda attempt: attempt[0])[1]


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
