"""Finds the rank that breaks the job's repetition, to decide between ranks that contradict each other.

Rank 0 has one more Send than rank 1 has Recvs. Did rank 0 add a call, or did rank 1 skip one? A majority
cannot tell. But jobs repeat themselves across iterations and ranks. If `A B` is followed by `C` everywhere
else, and once on rank 1 by `D`, then rank 1 is the *outlier*.
"""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rayreplay.columns.arrays import changes, pair, runs, scramble
from rayreplay.match.matching import Matching

_CONTEXTS = (1, 2, 4, 8, 16, 32, 64)
"""A call's context is this many calls before it on its rank. Each length is twice the last."""
_CALL_BITS = 24
"""A key holds a hash of the call in this many low bits, and a hash of its context in the rest."""
_STEPS_BEFORE, _STEPS_AFTER = 256, 16
"""How far from a fault its cause is looked for. Among identical calls, a fault shows only where they end."""


class Outlier(NamedTuple):
    """A call that breaks the repetition."""

    rank: int
    row: int
    usual: int
    """A row of the call that otherwise follows the same context."""


class Repetition:
    def __init__(self, matching: Matching) -> None:
        self._matching, self._rows = matching, matching.rows

    @cached_property
    def _fingerprint(self) -> np.ndarray:
        """By row: a hash that is equal for like calls on any rank, such as all `Send to the next rank`."""
        rows = self._rows
        distance = np.where(rows.p2p, (rows.root - rows.comm_rank) % rows.nranks, 0)
        return scramble(rows.signature + scramble(pair(pair(rows.nranks, distance), rows.receives)))

    @cached_property
    def _exceptions(self) -> np.ndarray:
        """Columns of two rows: a call that is the only exception after its context, and the usual call."""
        rows, fingerprint = self._rows, self._fingerprint
        made = np.arange(rows.size) - rows.rank_starts[rows.rank]
        found, recent = [], fingerprint
        for length in _CONTEXTS:
            context = np.where(made > 0, np.roll(recent, 1), 0)
            found.append(_only_exceptions(context << _CALL_BITS | fingerprint >> (64 - _CALL_BITS)))
            recent = scramble(recent) + np.where(made >= length, np.roll(recent, length), 0)
        exceptions = np.concatenate(found[::-1], axis=1)
        return exceptions[:, exceptions[0].argsort(kind="stable")]

    def outlier(self, operations: list[int], row: int, culprits: Collection[int]) -> Outlier | None:
        """The outlier near a fault in these operations, which shows at `row`, if just one rank has any."""
        rows, order = self._rows, self._matching.order
        tasks = self._matching.operations.rows_of(operations)
        odd, usual = self._exceptions
        lag = order.step_of(row) - order.step_of(odd)
        near = (lag <= _STEPS_BEFORE) & (lag >= -_STEPS_AFTER)
        near &= np.isin(rows.rank[odd], [*culprits, *rows.ranks_of(tasks)])
        same_comm = np.isin(rows.comm[odd], rows.comm[tasks])
        near &= same_comm | np.isin(rows.signature[usual], rows.signature[tasks])
        outliers: dict[int, Outlier] = {}
        for odd_row, usual_row in self._exceptions[:, near].T.tolist():
            outlier = Outlier(int(rows.rank[odd_row]), odd_row, usual_row)
            if outlier.rank not in outliers and not self._is_harmless(outlier):
                outliers[outlier.rank] = outlier
            if len(outliers) > 1:
                return None
        return next(iter(outliers.values()), None)

    def _is_harmless(self, outlier: Outlier) -> bool:
        """A lost record breaks the repetition too. So does a special role, such as a pipeline's end."""
        rank, row, usual = outlier
        own = self._fingerprint[self._rows.rank_starts[rank] : self._rows.rank_ends[rank]]
        has_role = np.count_nonzero(own == self._fingerprint[row]) > 1 and self._fingerprint[usual] not in own
        return has_role or self._matching.losses.within(rank, row - _CONTEXTS[-1], row) > 0


def _only_exceptions(keys: np.ndarray) -> np.ndarray:
    """Where all keys of a context repeat but one: columns of that one's row, and a row of each other key."""
    ordered = np.sort(keys)
    starts = np.flatnonzero(changes(ordered))
    once = np.diff(starts, append=len(keys)) == 1
    context = runs(changes(ordered[starts] >> _CALL_BITS))
    usual = np.flatnonzero(~once & (np.bincount(context, once)[context] == 1))
    if not len(usual):
        return np.zeros((2, 0), np.int64)
    exceptions = np.flatnonzero(once)[np.searchsorted(context[once], context[usual])]
    return np.argsort(keys)[starts[np.stack([exceptions, usual])]]
