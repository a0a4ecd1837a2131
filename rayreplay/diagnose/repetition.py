"""Finds the rank that breaks the job's repetition, to decide between ranks that contradict each other.

Rank 0 has one more Send than rank 1 has Recvs. Did rank 0 add a call, or did rank 1 skip one? A majority
cannot tell. But jobs repeat themselves across iterations and ranks. If `A B` is followed by `C` everywhere
else, and once on rank 1 by `D`, then rank 1 is the *outlier*. The calls `A B` are the *context* of `D`.
"""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rayreplay.collectives import Func
from rayreplay.columns.arrays import changes, marked, pair, runs, scramble, spread
from rayreplay.columns.tables import list_values
from rayreplay.match.matching import Matching

_CALL_BITS = 24
"""A key holds a hash of the call in this many low bits, and a hash of its context in the rest."""


class Outlier(NamedTuple):
    """A call that breaks the repetition."""

    rank: int
    row: int
    usual: int
    """A row of the call that otherwise follows the same context."""


class Repetition:
    def __init__(self, matching: Matching) -> None:
        self._matching, self._rows = matching, matching.rows

    def outlier(self, operations: list[int], ranks: Collection[int] = ()) -> Outlier | None:
        """The call that explains a fault in these operations, if just one of their ranks or `ranks` has any.

        It has to be on one of their communicators, or to take the place of a call like those on them.
        """
        rows, step_of = self._rows, self._matching.order.step_of
        tasks = self._matching.operations.rows_of(operations)
        parties = np.union1d(rows.rank[tasks], np.array(list(ranks), int))
        exceptions = self._exceptions
        if (
            self._matching.diverging[operations].any()
            and (rows.p2p | (rows.func == Func.AllToAllv))[tasks].any()
        ):
            exceptions = np.hstack([exceptions, self._exceptions_in_size])
        odd, usual, _ = exceptions
        related = np.isin(rows.rank[odd], parties)
        if not related.any():
            return None
        party, place = spread((rows.rank_ends - rows.rank_starts)[parties])
        own = rows.rank_starts[parties][party] + place
        on_comm = own[np.isin(rows.comm[own], rows.comm[tasks])]
        replaces = np.isin(rows.signature[usual], rows.signature[on_comm])
        replaces |= np.isin(self._fingerprint[usual], self._fingerprint[on_comm])  # messages of other sizes
        related &= np.isin(odd, on_comm) | replaces
        before, after = self._in_step_around(tasks, own, len(parties))
        related &= (before < step_of(odd)) & (step_of(odd) <= after)
        outliers: dict[int, Outlier] = {}
        for odd_row, usual_row, length in exceptions[:, related].T.tolist():
            outlier = Outlier(int(rows.rank[odd_row]), odd_row, usual_row)
            if outlier.rank not in outliers and not self._is_harmless(outlier, length):
                outliers[outlier.rank] = outlier
            if len(outliers) > 1:
                return None
        return next(iter(outliers.values()), None)

    def _in_step_around(self, tasks: np.ndarray, own: np.ndarray, parties: int) -> tuple[int, int]:
        """The nearest steps, before and after a fault, at which all its parties made one call together.

        `own` is all the parties' rows. The cause lies between those steps. A call like the faulty ones does
        not count: among identical calls, one that was skipped shows only at their end.
        """
        rows, operations, order = self._rows, self._matching.operations, self._matching.order
        made, makers = np.unique(operations.of_row[own], return_counts=True)
        shared = operations.first_row[made[(makers == parties) & ~self._matching.diverging[made]]]
        alike = np.isin(rows.comm[shared], rows.comm[tasks])
        alike &= np.isin(rows.signature[shared], rows.signature[tasks])
        steps, fault = order.step_of(shared[~alike & ~rows.p2p[shared]]), order.step_of(tasks)
        return steps[steps < fault.min()].max(initial=-1), steps[steps > fault.max()].min(initial=rows.size)

    @cached_property
    def _fingerprint(self) -> np.ndarray:
        """By row: a hash that is equal for like calls on any rank, such as all `Send to the next rank`.

        The sizes of messages and of an AllToAllv often depend on the data, so it leaves them out.
        """
        rows = self._rows
        distance = np.where(rows.p2p, (rows.root - rows.comm_rank) % rows.nranks, 0)
        route = scramble(pair(pair(rows.nranks, distance), rows.receives))
        return scramble(np.where(rows.p2p, 0, rows.signature) + route)

    @cached_property
    def _exceptions(self) -> np.ndarray:
        """Columns, by row: a call that is the only exception after its context, the usual call there, and
        the length of the context."""
        return self._exceptions_among(self._fingerprint, self._fingerprint)

    @cached_property
    def _exceptions_in_size(self) -> np.ndarray:
        """The same with sizes, which may be alike on all ranks or only within each. A size that the rank
        uses again is no exception."""
        rows = self._rows
        counts, lengths = list_values(rows.job.tasks, "send_counts")
        sent = np.bincount(spread(lengths)[0], counts, rows.size)
        sized, rank = scramble(self._fingerprint + rows.signature + scramble(sent)), scramble(rows.rank)
        contexts = self._fingerprint, self._fingerprint + rank
        found = np.hstack([self._exceptions_among(sized, context) for context in contexts])
        _, kind, uses = np.unique(sized + rank, return_inverse=True, return_counts=True)
        return found[:, uses[kind[found[0]]] == 1]

    def _exceptions_among(self, calls: np.ndarray, recent: np.ndarray) -> np.ndarray:
        """The context starts as one value of `recent`, and doubles while different calls follow it."""
        rows = self._rows
        made = np.arange(rows.size) - rows.rank_starts[rows.rank]
        found = [np.zeros((3, 0), np.int64)]
        length, undecided = 1, np.arange(rows.size)
        while len(undecided) and length <= 2 * made.max():
            context = np.where(made[undecided] > 0, recent[undecided - 1], 0)
            exceptions, varies = _only_exceptions(
                context << _CALL_BITS | calls[undecided] >> (64 - _CALL_BITS)
            )
            found.append(np.vstack([undecided[exceptions], np.full(exceptions.shape[1], length)]))
            recent = scramble(recent) + np.where(made >= length, np.roll(recent, length), 0)
            undecided, length = undecided[varies], 2 * length
        columns = np.hstack(found[::-1])
        return columns[:, columns[0].argsort(kind="stable")]

    def _is_harmless(self, outlier: Outlier, context: int) -> bool:
        """A lost record breaks the repetition too. So does a special role, such as a pipeline's end.

        A rank with a role never makes the usual call. It repeats its own, or differs only in a size that
        all members of the call share, such as that of one stage's weights.
        """
        rank, row, usual = outlier
        rows, operations = self._rows, self._matching.operations
        start, end = rows.rank_starts[rank], rows.rank_ends[rank]
        own = self._fingerprint[start:end]
        made = operations.of_row[row]
        shared = (
            operations.tasks[made] == rows.nranks[row] == rows.nranks[usual] and not operations.differs[made]
        )
        is_own_call = np.count_nonzero(own == self._fingerprint[row]) > 1
        is_own_call |= shared and rows.func[row] == rows.func[usual] and not rows.p2p[row]
        has_role = is_own_call and self._fingerprint[usual] not in own
        if context > row - start:
            # Only this rank begins with these calls. If it makes them all again, that is its role too.
            sized = own + rows.signature[start:end].astype(own.dtype)
            has_role |= sized[: row - start + 1].tobytes() in sized[1:].tobytes()
        return has_role or self._matching.losses.within(rank, row - context, row) > 0


def _only_exceptions(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where all keys of a context repeat but one: columns of that one's index, and one of each other key.

    Also a mask of the keys whose context is followed by more than one call.
    """
    order = np.argsort(keys)
    opens_key = changes(keys[order])
    starts = np.flatnonzero(opens_key)
    once = np.diff(starts, append=len(keys)) == 1
    context = runs(changes(keys[order[starts]] >> _CALL_BITS))
    usual = np.flatnonzero(~once & (np.bincount(context, once)[context] == 1))
    exceptions = np.flatnonzero(once)[np.searchsorted(context[once], context[usual])]
    varies = (np.bincount(context)[context] > 1)[runs(opens_key)]
    return order[starts[np.stack([exceptions, usual])]], marked(order[varies], len(keys))
