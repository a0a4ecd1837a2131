"""Decides between ranks that contradict each other, by what the job does in other rounds and on other ranks.

One rank's extra call is its partner's missing one, and the rank that skips a call can end up in the majority
while its victims are few. But jobs repeat themselves, and the rank at fault is the one that does not.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from rayreplay.columns.arrays import changes, pair, runs, scramble
from rayreplay.diagnose.evidence import Evidence, Fault, verb
from rayreplay.findings import name_ranks
from rayreplay.match.losses import Losses

_CONTEXTS = (1, 2, 4, 8, 16, 32, 64)
"""How many calls before a call are compared. Each is twice the last."""
_FORM_BITS = 24
_STEPS_BEFORE, _STEPS_AFTER = 256, 16
"""How far from a fault its cause is looked for. Among identical calls it shows only where they end."""


class Stray(NamedTuple):
    """A call that breaks the pattern."""

    rank: int
    row: int
    usual: int
    """A row of what otherwise follows the same calls."""


class Habits:
    def __init__(self, evidence: Evidence, losses: Losses) -> None:
        self._evidence, self._losses = evidence, losses

    @cached_property
    def _form(self) -> np.ndarray:
        """By row: a hash that is equal for like calls, whichever rank and communicator they are on."""
        rows = self._evidence.rows
        distance = np.where(rows.p2p, (rows.root - rows.comm_rank) % rows.nranks, 0)
        return scramble(rows.signature + scramble(pair(pair(rows.nranks, distance), rows.receives)))

    @cached_property
    def _breaks(self) -> np.ndarray:
        """Columns of two rows: a call that is the only exception after the calls before it, and a rule."""
        rows, form = self._evidence.rows, self._form
        made = np.arange(rows.size) - self._evidence.rank_starts[rows.rank]
        found, recent = [], form
        for length in _CONTEXTS:
            context = np.where(made > 0, np.roll(recent, 1), 0)
            found.append(_exceptions(context << _FORM_BITS | form >> (64 - _FORM_BITS)))
            recent = scramble(recent) + np.where(made >= length, np.roll(recent, length), 0)
        breaks = np.concatenate(found[::-1], axis=1)
        return breaks[:, breaks[0].argsort(kind="stable")]

    def stray(self, fault: Fault) -> Stray | None:
        """The break that bears on the fault, if only one of its ranks has any."""
        if not fault.disputed:
            return None
        evidence = self._evidence
        rows, order = evidence.rows, evidence.order
        held = np.concatenate([evidence.operations.rows(operation) for operation in fault.disputed])
        odd, usual = self._breaks
        lag = order.step[order.call[fault.row]] - order.step[order.call[odd]]
        bears = (lag <= _STEPS_BEFORE) & (lag >= -_STEPS_AFTER)
        bears &= np.isin(rows.rank[odd], [*fault.culprits, *evidence.ranks_of(held)])
        bears &= np.isin(rows.comm[odd], rows.comm[held]) | np.isin(
            rows.signature[usual], rows.signature[held]
        )
        strays: dict[int, Stray] = {}
        for row, rule in self._breaks[:, bears].T.tolist():
            rank = int(rows.rank[row])
            if rank not in strays and not self._excused(Stray(rank, row, rule)):
                strays[rank] = Stray(rank, row, rule)
            if len(strays) > 1:
                return None
        return next(iter(strays.values()), None)

    def _excused(self, stray: Stray) -> bool:
        """A lost record breaks the pattern too, and so does a role of its own, such as a pipeline's end."""
        own = self._form[self._evidence.rank_starts[stray.rank] : self._evidence.rank_ends[stray.rank]]
        routine = np.count_nonzero(own == self._form[stray.row]) > 1 and self._form[stray.usual] not in own
        return routine or self._losses.within(stray.rank, stray.row - _CONTEXTS[-1], stray.row) > 0

    def review(self, fault: Fault) -> None:
        """Move the blame to the one rank that breaks the job's pattern, if it is not there already."""
        evidence, stray = self._evidence, self.stray(fault)
        if stray is None or list(fault.culprits) == [stray.rank]:
            return
        same_comm = evidence.rows.comm[stray.row] == evidence.rows.comm[stray.usual]
        usual = evidence.operation(stray.usual)
        if usual == evidence.operation(stray.row):
            usual = "the same with another peer" if same_comm else "the same on another communicator"
        instead = (
            f"it enters {evidence.call(stray.row)} on {evidence.communicator(stray.row)}, where the same "
            f"calls are otherwise followed by {usual}"
        )
        if fault.kind == "mismatch":  # both sides made the call, so it stays a tie
            fault.details.append(f"the likelier culprit is rank {stray.rank}: {instead}")
            return
        if fault.kind == "deadlock":
            fault.message = (
                f"{evidence.who([stray.rank])} departs from the job's pattern: {instead}. "
                "That leaves ranks waiting for each other in a cycle."
            )
        elif self._is_extra(fault, stray):
            fault.rule = "extra-call"
            fault.message = (
                f"{evidence.who([stray.rank])} makes a call that {name_ranks(fault.culprits)} "
                f"{verb(fault.culprits, 'leave')} out: {evidence.call(fault.row)}, "
                f"{evidence.place(fault.row)}."
            )
            fault.details = [f"rank {stray.rank} departs from the job's pattern: {instead}"]
        else:
            return
        fault.waiting.update(fault.culprits)
        fault.culprits, fault.shown = [stray.rank], [stray.row, *fault.shown]
        fault.tie = fault.cut_short = False

    def _is_extra(self, fault: Fault, stray: Stray) -> bool:
        """Whether a call that others lack is one too many. A rare call is not, if their logs end first."""
        evidence = self._evidence
        rows, operations, order = evidence.rows, evidence.operations, evidence.order
        makers = evidence.ranks_of(operations.rows(operations.of_row[fault.row]))
        if makers != [stray.rank] or rows.comm[stray.row] != rows.comm[fault.row]:
            return False
        ends = np.array([end for end in map(evidence.last_row, fault.culprits) if end is not None], np.int64)
        ends = ends[order.step[order.call[ends]] >= order.step[order.call[stray.row]]]
        if not fault.cut_short:
            return len(ends) > 0
        # A rank that died is likelier, unless it did its part in that group call or met others since.
        channel = operations.channels.of_row
        if channel[fault.row] not in channel[evidence.group == evidence.group[stray.row]]:
            return False
        return bool(
            (~rows.p2p[ends] | (order.call[ends] == order.call[stray.row]) & (stray.row == fault.row)).any()
        )


def _exceptions(keys: np.ndarray) -> np.ndarray:
    """Where all keys of a context repeat but one: columns of that one's row, and a row of each other."""
    ordered = np.sort(keys)
    starts = np.flatnonzero(changes(ordered))
    once = np.diff(starts, append=len(keys)) == 1
    context = runs(changes(ordered[starts] >> _FORM_BITS))
    rules = np.flatnonzero(~once & (np.bincount(context, once)[context] == 1))
    if not len(rules):
        return np.zeros((2, 0), np.int64)
    exceptions = np.flatnonzero(once)[np.searchsorted(context[once], context[rules])]
    return np.argsort(keys)[starts[np.stack([exceptions, rules])]]
