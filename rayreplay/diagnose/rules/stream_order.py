"""`stream-order`: ranks enqueue calls in different orders on separate streams, and the job goes on.

    rank 0:  AllReduce on A (stream 1)  Broadcast on B (stream 2)  ...
    rank 1:  Broadcast on B (stream 2)  AllReduce on A (stream 1)  ...

This works only while each GPU has room to run both kernels at once, so it is a warning.
"""

from collections.abc import Iterator

import numpy as np

from rayreplay.columns.arrays import by_key, changes
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis
from rayreplay.findings import name_ranks


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, order, words = facts.rows, facts.order, facts.words
    if not len(tasks := np.flatnonzero(order.crossed >= 0)):
        return
    earliest = tasks[order.crossed[tasks] == order.crossed[tasks[order.call[tasks].argmin()]]]
    firsts = earliest[changes(rows.rank[earliest])]
    # Each side is the ranks that start the earliest cycle with one operation. The smallest comes first.
    sides = [side for _, side in by_key(facts.operations.of_row[firsts], firsts)]
    sides = sorted(sides, key=lambda side: (len(side), side[0]))[:MOST_LINES]
    message = (
        f"{words.who(rows.ranks_of(tasks))} enqueue {words.group_calls(tasks)} in different "
        "orders. The calls are on different streams and the ranks carried on, so the job got past them, "
        "but it can deadlock whenever a GPU has no room to run them at once. A replay uses one order."
    )
    details = [f"first on {name_ranks(rows.ranks_of(side))}: {words.call_at(side[0])}" for side in sides]
    yield Hypothesis("deadlock", message, [side[0] for side in sides], severity="warning", details=details)
