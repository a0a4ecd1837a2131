"""Reasons why calls can seem to conflict although the job did nothing wrong there."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from rayreplay.diagnose.stops import Stops
from rayreplay.diagnose.wording import MERELY_ENDS
from rayreplay.findings import FindingKind, name_ranks
from rayreplay.match.matching import Matching
from rayreplay.match.ordering import downstream

AFTER_FAULT = "This follows an earlier fault, and may only be its consequence."


class Doubt(NamedTuple):
    """Why a conflict blames nobody."""

    sentence: str
    hung: bool
    """Whether the job failed all the same. If not, the conflict is only a warning."""


class Doubts:
    def __init__(self, matching: Matching, stops: Stops) -> None:
        self._stops = stops
        rules = {finding.rule for finding in matching.rows.job.findings}
        self._messages_are_guessed = "guessed-message-pairing" in rules
        # If every rank has a log and a communicator still lacks members, the inference has gone wrong.
        self._ranks_are_guessed = matching.rows.job.guessed or (
            matching.inferred and "unknown-members" in rules
        )
        self._matching, self._rows, self._operations = matching, matching.rows, matching.operations

    def about(self, kind: FindingKind, operations: list[int], *, tie: bool) -> Doubt | None:
        """What else may explain a conflict in these operations."""
        rows, tasks = self._rows, self._operations.rows_of(operations)
        hung = self._stops.every_dump_waits
        # Swapping two ranks by mistake does not disturb a collective, but it can break messages and order.
        excerpt = self._matching.is_inferred_excerpt
        # A wrong guess at a pair's order turns its messages into messages to self.
        to_self = self._matching.inferred and (rows.peer[tasks] == rows.rank[tasks]).any()
        if (self._ranks_are_guessed or excerpt or to_self) and (kind == "deadlock" or rows.p2p[tasks[0]]):
            return Doubt("Who is who was guessed here, and the guess may be the cause.", hung)
        if rows.p2p[tasks].any() and self._messages_are_guessed:
            guess = "Which Send belongs to which Recv was guessed here, and the guess may be the cause."
            return Doubt(guess, hung)
        if kind != "mismatch" and (
            ranks := list(filter(self._matching.losses.may_shift, rows.ranks_of(tasks)))
        ):
            return Doubt(f"The log lost records of {name_ranks(ranks)}, which may be the cause.", hung)
        if (tie or kind != "mismatch") and self._after_fault[tasks].any():
            return Doubt(AFTER_FAULT, hung=False)  # the earlier fault has its own finding
        if excerpt and kind != "mismatch" and self._operations.position[operations[0]] == 0:
            return Doubt("The log lacks the job's beginning, which may be the cause.", hung)
        at_end = kind != "mismatch" and self._operations.stalled[operations].any()
        return Doubt(MERELY_ENDS, hung) if at_end and self._stops.look_cut else None

    def about_the_culprit(self, kind: FindingKind, operations: list[int]) -> Doubt | None:
        """Why the fault behind a conflict may lie with other ranks."""
        matching, rows, stalled = self._matching, self._rows, self._operations.stalled
        first = self._operations.first_row[operations]
        skipped = kind == "missing" and not stalled[operations].any()
        if matching.pairing_is_guessed and rows.p2p[first].any() and (kind == "deadlock" or skipped):
            return Doubt("Who is whose peer was guessed, so nobody is blamed.", hung=True)
        if kind != "missing" or len(self._operations.lacking(operations[0])) != 1:
            return None
        # A line that is torn near its start leaves no trace. No program sends to itself without receiving.
        to_self = (rows.p2p[first] & (rows.peer[first] == rows.rank[first])).any()
        if not (matching.losses.size or (to_self and self._stops.share_files)):
            return None
        others_block = np.delete(stalled, operations).any() or matching.cyclic.any()
        hung = bool(others_block or self._stops.hang_is_stated)
        # A rank whose log ends in the call is seen to wait there, so the call was really never made.
        last_calls = matching.order.call[rows.last_rows(rows.ranks_of(first))]
        if hung and not skipped and not to_self and matching.order.call[first[0]] in last_calls:
            return None
        return Doubt("Its line may only be lost, as lines of this log can be, so nobody is blamed.", hung)

    @cached_property
    def _after_fault(self) -> np.ndarray:
        """By row: an earlier group of its rank is a mismatch or a skipped call, or waits for one."""
        rows, order = self._rows, self._matching.order
        held_up = downstream(rows, self._operations, order, self._matching.diverging)[self._operations.of_row]
        start = np.searchsorted(order.group, order.group)
        return held_up[start - 1] & ~rows.opens_rank[start]
