"""Who is who: from the logs' processes and communicator handles to one run's ranks and communicators."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from rayreplay.columns.arrays import changes
from rayreplay.columns.grouped import group_by
from rayreplay.errors import InputError
from rayreplay.findings import Finding, without_repeats
from rayreplay.identify.attempts import Attempt, attempt_of_dumps, find_attempts
from rayreplay.identify.call_sources import best_calls
from rayreplay.identify.communicators import stated_communicators
from rayreplay.identify.evidence import EventEvidence
from rayreplay.identify.handles import Communicator, LoggedRank, read_handles
from rayreplay.identify.inference import pairings
from rayreplay.identify.logged_ranks import find_logged_ranks
from rayreplay.identify.numbering import Numbering, StatedRanks, number_ranks
from rayreplay.identify.runs import describe_run, last_work, process_spans, separate_runs
from rayreplay.identify.sequences import Sequences
from rayreplay.identify.tables import make_job
from rayreplay.match import match
from rayreplay.match.matching import Matching
from rayreplay.match.ordering import downstream
from rayreplay.model.job import Job
from rayreplay.model.logs import ParsedLogs
from rayreplay.units import plural

_MOST_RUNS_LISTED = 50


class Runs:
    """The runs in an input, oldest first. There is at least one, and each becomes a `Job` when asked for."""

    def __init__(self, logs: ParsedLogs) -> None:
        self._logs = logs
        handles = read_handles(logs)
        self._sequences = Sequences(logs.calls, handles)
        self._everyone = find_logged_ranks(logs, handles, self._sequences)
        self._spans, worked_until = process_spans(logs), last_work(logs)
        # Dumps and profiles state their ranks but no processes, so they join an attempt as a whole.
        printed = [logged for logged in self._everyone if logged.rank is None]
        stated = [logged for logged in self._everyone if logged.rank is not None]
        runs = separate_runs(printed, self._spans, worked_until)
        self._attempts = find_attempts(logs, runs, worked_until)
        self._stated: dict[Attempt, list[LoggedRank]] = {}
        for index, ranks in enumerate(separate_runs(stated, self._spans, worked_until)):
            if index:
                self._attempts.append(Attempt())
            self._stated[self._attempts[-1] if index else attempt_of_dumps(self._attempts, logs.events)] = (
                ranks
            )

    def __len__(self) -> int:
        return len(self._attempts)

    def close(self) -> None:
        """Frees the ranks and their handles, which refer to each other."""
        for logged in self._everyone:
            logged.handles.clear()

    def job(self, run: int | None = None, *, for_times: bool = False) -> Job:
        """Run number `run`, from 1, or the last one."""
        if run is not None and not 1 <= run <= len(self):
            choice = f": choose from 1 to {len(self)}" if len(self) > 1 else ""
            raise InputError(f"there is no run {run}: the input holds {plural(len(self), 'run')}{choice}")
        logs, number = self._logs, run or len(self)
        attempt = self._attempts[number - 1]
        evidence = EventEvidence(logs, attempt.rows, attempt.logged_ranks)
        said = StatedRanks(evidence.stated_ranks, evidence.ranks_by_host(), evidence.least_size)
        job, numbering, communicators = self._with_calls(attempt.logged_ranks, said)
        if attempt in self._stated:
            dumped, *_ = self._with_calls(self._stated[attempt], StatedRanks({}, {}, 0))
            job = best_calls(job, dumped, for_times=for_times) if attempt.logged_ranks else dumped
        job = evidence.complete(job, numbering, communicators)
        listing = [self._list_runs(number, chosen=run is not None)] if len(self) > 1 else []
        # A converted file holds the findings of its first reading, and some have just been made again.
        findings = without_repeats([*listing, *job.findings])
        job = replace(
            job, findings=findings, why_no_calls="" if len(job.tasks) else self._why_no_calls(number)
        )
        if len(job.tasks) and len(job.ranks) > len(logs.stored.get("ranks", job.ranks)):
            raise InputError(
                f"{logs.processes['file'][0]} is damaged, or was edited: its calls are those of "
                f"{len(job.ranks):,} ranks, and it lists {len(logs.stored['ranks']):,}"
            )
        return replace(job, **logs.stored)

    def _with_calls(
        self, logged_ranks: list[LoggedRank], said: StatedRanks
    ) -> tuple[Job, Numbering, list[Communicator]]:
        """The job that these ranks' calls make.

        Without Init lines, several pairings of handles into communicators may fit. The one that leaves the
        fewest ranks in trouble wins, because a fault that another pairing avoids is unlikely to be real.
        """
        logs = self._logs
        run = describe_run(logged_ranks, self._everyone, self._spans)
        if len(said.rank_of) == len(logged_ranks):
            logged_ranks = sorted(logged_ranks, key=said.rank_of.__getitem__)
        # With Init lines there is exactly one option. Otherwise the likeliest comes first.
        options = pairings(logged_ranks, stated_communicators(logs, logged_ranks), self._sequences)
        tried = []
        for option in options:
            numbering = number_ranks(logged_ranks, option.communicators, said)
            job = make_job(
                logs, run, option.communicators, numbering, (*option.findings, *numbering.findings)
            )
            job = replace(job, guessed=logs.guessed or options[0].guessed)
            score = _ranks_in_trouble(match(job)) if len(options) > 1 else 0
            tried.append((score, (job, numbering, option.communicators)))
            if not score:
                break
        return min(tried, key=lambda scored: scored[0])[1]

    def _calls(self, attempt: Attempt) -> int:
        sources = (attempt.logged_ranks, self._stated.get(attempt, []))
        return max(sum(logged.calls for logged in ranks) for ranks in sources)

    def _why_no_calls(self, number: int) -> str:
        others = [index for index, attempt in enumerate(self._attempts, 1) if self._calls(attempt)]
        if others:
            return (
                f"run {number} of {len(self)} has no calls. The last run that has some is --run {others[-1]}"
            )
        return self._logs.why_no_calls or (
            "the input has no NCCL or RCCL calls. "
            "Run the job with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL NCCL_DEBUG_FILE=run.%h.%p.log"
        )

    @cached_property
    def _descriptions(self) -> list[str]:
        descriptions = []
        for attempt in self._attempts:
            ranks = attempt.logged_ranks or self._stated.get(attempt, [])
            lines = describe_run(ranks, [], self._spans).spans
            content = f"{plural(len(ranks), 'rank')}, {plural(self._calls(attempt), 'task')}"
            if not ranks:
                events = self._logs.events.select(["file", "line"]).take(attempt.rows).to_pylist()
                by_file = group_by(events, lambda event: event["file"])
                lines = {file: (own[0]["line"], own[-1]["line"]) for file, own in by_file.items()}
                content = "no calls"
            place = "".join(f", {file} lines {a}-{b}" for file, (a, b) in list(lines.items())[:1])
            more = f" and {plural(len(lines) - 1, 'more file')}" if len(lines) > 1 else ""
            descriptions.append(f"{content}{place}{more}")
        return descriptions

    def _list_runs(self, number: int, *, chosen: bool) -> Finding:
        which = f"run {number}" if chosen else f"run {number}, the last, which is the default"
        return Finding(
            rule="several-runs",
            kind="assumed",
            severity="note" if chosen else "warning",
            message=f"The input holds {len(self):,} runs. This is {which}; --run K picks another.",
            details=tuple(
                f"run {index}: {description}"
                for index, description in enumerate(self._descriptions, 1)
                if index <= _MOST_RUNS_LISTED or index == number
            ),
        )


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
