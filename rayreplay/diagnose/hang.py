"""Where the ranks are when their logs end, and which of them the others wait for."""

from collections import defaultdict

import numpy as np

from rayreplay.diagnose.hypothesis import MOST_LINES
from rayreplay.diagnose.repetition import Repetition
from rayreplay.diagnose.waits import WaitCycle, WaitGraph
from rayreplay.match.matching import Matching

_CALLS_COMPARED = 3


class Hang:
    """Everything here is empty if all the logged calls can finish."""

    def __init__(self, matching: Matching, repetition: Repetition) -> None:
        self._matching, self._repetition = matching, repetition
        sequence, blocking = matching.order.sequence, matching.operations.stalled | matching.cyclic
        self.waits = WaitGraph(matching, sequence[matching.blocked[matching.operations.of_row[sequence]]])
        self.absences: list[tuple[int, list[int]]] = []
        """Each is an operation, and the ranks that never make it or another part of its group call."""
        self.unseen: dict[int, int] = {}
        """Ranks that never make an operation but may be waiting for something that the input lacks, each
        with that operation."""
        self.deadlocks: list[WaitCycle] = []
        """The cycles that include a call which a rank has yet to enqueue."""
        if blocking.any():
            self._find_stopped_ranks(matching.diverging | blocking)
            for nodes in self.waits.cycles():
                if not matching.cyclic[self.waits.operations_among(nodes)].any():
                    self._classify_cycle(nodes)

    def _call_of(self, operation: int) -> int:
        return int(self._matching.order.call[self._matching.operations.first_row[operation]])

    def _find_stopped_ranks(self, faulty: np.ndarray) -> None:
        """Sort out the ranks that others wait for and that are not pending themselves.

        If such a rank's log ends in a group call with a `faulty` operation, it is waiting there, and the
        graph gains that edge. If it may be waiting for a rank with no log, it is `unseen`. Else it stopped.
        """
        matching, waits = self._matching, self.waits
        first_faulty: dict[int, int] = {}
        for operation in np.flatnonzero(faulty).tolist():
            first_faulty.setdefault(self._call_of(operation), operation)
        unmade: dict[int, list[int]] = defaultdict(list)
        for operation in sorted(waits.lacking, key=self._call_of):
            for rank in waits.lacking[operation]:
                if rank not in waits.pending:
                    unmade[rank].append(operation)

        by_call: dict[int, tuple[int, list[int]]] = {}
        for rank, operations in unmade.items():
            calls, row = [self._call_of(operation) for operation in operations], matching.rows.last_row(rank)
            last = None if row is None or matching.order.call[row] in calls else int(matching.order.call[row])
            if last is not None and last in first_faulty:
                waits.add([(rank, waits.ranks + first_faulty[last])])
            elif (last is not None and matching.may_wait_unseen[last]) or matching.losses.ends_log(rank):
                self.unseen[rank] = operations[0]
            else:
                by_call.setdefault(calls[0], (operations[0], []))[1].append(rank)
        self.absences += by_call.values()

    def _classify_cycle(self, nodes: set[int]) -> None:
        """A cycle is a deadlock, unless the log shows that a rank went past a call without making it.

        If rank 3 leaves out an AllReduce and enters the next Broadcast, it waits there for the others, and
        they wait for it in the AllReduce. That is a cycle, but the fault is the absent call.
        """
        waits = self.waits
        absent = {
            operation: ranks
            for operation in waits.operations_among(nodes)
            if (ranks := [rank for rank in waits.lacking.get(operation, ()) if rank in nodes])
        }
        # The case is plain if the same ranks are absent from every operation, since the others have then
        # made all their calls. It is also plain if a rank of the cycle is not pending: its log just ends.
        all_pending = all(node >= waits.ranks or node in waits.pending for node in nodes)
        plain = not all_pending or len({tuple(ranks) for ranks in absent.values()}) == 1
        for operation in sorted(absent, key=self._call_of)[:MOST_LINES]:
            if plain or self._went_past(operation, absent[operation][0]):
                if all_pending and self._outlier_is_another(WaitCycle(waits, nodes), absent[operation]):
                    break
                self.absences.append((operation, absent[operation]))
                return
        self.deadlocks.append(WaitCycle(waits, nodes))

    def _outlier_is_another(self, cycle: WaitCycle, ranks: list[int]) -> bool:
        """Whether the job's repetition points at a rank of the cycle other than these."""
        row = self._matching.operations.first_row[cycle.loop[0][1]]
        outlier = self._repetition.outlier(cycle.operations, row, cycle.culprits)
        return outlier is not None and ranks != [outlier.rank]

    def _went_past(self, operation: int, rank: int) -> bool:
        """Whether a rank is already beyond the place where it should have made this operation.

        It is if it made other parts of the same group call. It also is if most ranks that wait with it got
        there by the same calls plus one like the absent one: they made `A B C X Y`, and it made `A B C Y`.
        """
        rows, order, waits = self._matching.rows, self._matching.order, self.waits
        call, starts = order.call, rows.rank_starts
        row, pending = self._matching.operations.first_row[operation], waits.pending[rank]
        if call[row] != call[pending] and call[row] in call[starts[rank] : pending]:
            return True
        others = set(waits.side[rank]).difference(waits.lacking[operation])
        peers = np.array([waits.pending[peer] for peer in others], int)
        group = np.arange(np.searchsorted(order.group, order.group[row], side="right") - row)

        def alike(own: np.ndarray, theirs: np.ndarray) -> np.ndarray:
            own, theirs = np.maximum(own, 0), np.maximum(theirs, 0)
            same = (rows.signature[own] == rows.signature[theirs]) & (rows.nranks[own] == rows.nranks[theirs])
            return same.all(axis=1)

        back, skipped = np.arange(-_CALLS_COMPARED, 0), peers[:, None] - len(group)
        follows = alike(pending + back, skipped + back) & ~alike(pending + back, peers[:, None] + back)
        follows |= skipped[:, 0] - starts[rows.rank[peers]] == pending - starts[rank]
        return 2 * int((follows & alike(row + group, skipped + group)).sum()) > len(peers)
