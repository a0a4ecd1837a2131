"""Where the ranks are when their logs end, and which of them the others wait for."""

from collections import defaultdict

import numpy as np

from rayreplay.diagnose.repetition import Repetition
from rayreplay.diagnose.waits import WaitCycle, WaitGraph
from rayreplay.match.matching import Matching


class Hang:
    """Everything here is empty if all the logged calls can finish."""

    def __init__(self, matching: Matching, repetition: Repetition) -> None:
        self._matching, self._repetition = matching, repetition
        sequence, blocking = matching.order.sequence, matching.operations.stalled | matching.cyclic
        self.waits = WaitGraph(matching, sequence[matching.blocked[matching.operations.of_row[sequence]]])
        self.ended: dict[int, int] = {}
        """Ranks whose logs end before a call that others wait in, each with the first such operation."""
        self.bypassed: list[tuple[int, list[int]]] = []
        """Each is an operation, and the ranks that went past it without making it."""
        self.deadlocks: list[WaitCycle] = []
        """The cycles that include a call which a rank has yet to enqueue."""
        if blocking.any():
            self._find_ended_ranks(matching.diverging | blocking)
            for nodes in self.waits.cycles():
                if not matching.cyclic[self.waits.operations_among(nodes)].any():
                    self._classify_cycle(nodes)

    def _call_of(self, operation: int) -> int:
        return int(self._matching.order.call[self._matching.operations.first_row[operation]])

    def _find_ended_ranks(self, faulty: np.ndarray) -> None:
        """Sort out the ranks that others wait for and that are not pending themselves.

        If such a rank's log ends in a group call with a `faulty` operation, it is waiting there, and the
        graph gains that edge.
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
        for rank, operations in unmade.items():
            row = matching.rows.last_row(rank)
            last = -1 if row is None else int(matching.order.call[row])
            if last in first_faulty and last not in map(self._call_of, operations):
                waits.add([(rank, waits.ranks + first_faulty[last])])
            else:
                self.ended[rank] = operations[0]

    def _classify_cycle(self, nodes: set[int]) -> None:
        """A cycle is a deadlock, unless the log shows that a rank went past a call without making it.

        If rank 3 leaves out an AllReduce and enters the next Broadcast, it waits there for the others, and
        they wait for it in the AllReduce. That is a cycle, but the fault is the absent call.
        """
        waits = self.waits
        absent = {
            operation: ranks
            for operation in sorted(waits.operations_among(nodes), key=self._call_of)
            if (ranks := [rank for rank in waits.lacking.get(operation, ()) if rank in nodes])
        }
        if any(node < waits.ranks and node not in waits.pending for node in nodes):
            self.bypassed += list(absent.items())[:1]
            return
        cycle = WaitCycle(waits, nodes)
        outlier = self._repetition.outlier(cycle.operations)
        # If the same ranks are absent from every operation, the others have made all their calls.
        same_ranks = len({tuple(ranks) for ranks in absent.values()}) == 1
        for operation, ranks in absent.items():
            plain = same_ranks or self._made_part_of(operation, ranks[0])
            if outlier is None and plain:
                self.bypassed.append((operation, ranks))
                return
            if outlier and ranks == [outlier.rank] and (plain or waits.is_ahead(outlier.rank, operation)):
                self.bypassed.append((operation, ranks))
                return
        self.deadlocks.append(cycle)

    def _made_part_of(self, operation: int, rank: int) -> bool:
        """Whether a rank made other parts of the operation's group call, and went on to a later one."""
        calls, pending = self._matching.order.call, self.waits.pending[rank]
        call = self._call_of(operation)
        return call != calls[pending] and call in calls[self._matching.rows.rank_starts[rank] : pending]
