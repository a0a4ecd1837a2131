"""What the rules work from: the matching, and the analyses of it that several rules share."""

from collections import defaultdict
from functools import cached_property
from typing import Literal

import numpy as np

from rayreplay.columns.arrays import changes, marked, pair, runs, sort_order
from rayreplay.diagnose.doubts import Doubts
from rayreplay.diagnose.hang import Hang
from rayreplay.diagnose.repetition import Outlier, Repetition
from rayreplay.diagnose.stops import Stops
from rayreplay.diagnose.wording import Wording
from rayreplay.match.matching import Matching

MOST_EXAMINED = 200
"""How many faulty calls of one sort are looked into, besides the first on each communicator."""

Divergence = Literal["collective", "message", "alltoallv", "incomplete"]


class JobFacts:
    """Rules read these and change nothing."""

    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        self.rows, self.operations, self.order = matching.rows, matching.operations, matching.order
        self.words = Wording(matching)
        self.repetition = Repetition(matching)
        self.hang = Hang(matching, self.repetition)
        self.stops = Stops(matching, self.hang)
        self.doubts = Doubts(matching, self.stops)
        self.diverging, self.unexamined = _diverging_calls(matching)
        """The first group calls in which ranks diverge, by how they do, and the number of further ones.
        Each is a list of its diverging operations on one communicator."""
        faulty = matching.diverging | matching.cyclic | self.operations.stalled
        self.has_faulty_calls = faulty.any() or any(
            each.severity == "error" for each in self.rows.job.findings
        )
        """Some call differs, is missing or deadlocks, if only among those that the reader left out."""

    @cached_property
    def lacks_history(self) -> bool:
        """Whether the input lacks calls that might have shown which rank breaks the job's repetition."""
        dumps_wrapped = any(finding.rule == "unshared-calls-dropped" for finding in self.rows.job.findings)
        return self.matching.starts_late or dumps_wrapped or self.matching.losses.size > 0

    @cached_property
    def entered_calls(self) -> np.ndarray:
        """By row: it is in the first group that its rank's dump shows to be in flight."""
        tasks = np.flatnonzero(self.rows.in_flight)
        opens_rank, group = changes(self.rows.rank[tasks]), self.order.group[tasks]
        return marked(tasks[group == group[opens_rank][runs(opens_rank)]], self.rows.size)

    def is_like_the_next(self, operation: int) -> bool:
        """Whether all later calls in its flow are the same call, so that ranks may just lack the last."""
        operations, signature = self.operations, self.rows.signature
        later = operations.first_row[operation:][operations.flow[operation:] == operations.flow[operation]]
        return bool((signature[later] == signature[later[0]]).all())

    def odd_maker(self, operation: int) -> Outlier | None:
        """The outlier, if it alone makes an operation that one other rank leaves out."""
        tasks, lacking = self.operations.rows(operation), self.operations.lacking(operation)
        outlier = self.repetition.outlier([operation], lacking) if len(tasks) == len(lacking) == 1 else None
        return outlier if outlier and outlier.rank not in lacking else None


def _diverging_calls(matching: Matching) -> tuple[dict[Divergence, list[list[int]]], int]:
    rows, operations = matching.rows, matching.operations
    found = np.flatnonzero(matching.diverging)
    comm, call = rows.comm[operations.first_row[found]], matching.order.call[operations.first_row[found]]
    order = sort_order(pair(call, comm))
    found, comm, call = found[order], comm[order], call[order]
    starts = np.append(np.flatnonzero(changes(call, comm)), len(found))
    _, earliest = np.unique(comm[starts[:-1]], return_index=True)
    examined = np.union1d(earliest, np.arange(min(len(starts) - 1, MOST_EXAMINED)))
    calls: dict[Divergence, list[list[int]]] = defaultdict(list)
    for index in examined.tolist():
        together = found[starts[index] : starts[index + 1]].tolist()
        calls[_divergence(matching, together[0])].append(together)
    return calls, len(starts) - 1 - len(examined)


def _divergence(matching: Matching, operation: int) -> Divergence:
    operations = matching.operations
    if operations.differs[operation]:
        return "message" if matching.rows.p2p[operations.first_row[operation]] else "collective"
    return "alltoallv" if operation in operations.of_row[matching.count_conflicts[0]] else "incomplete"
