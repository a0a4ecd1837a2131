"""`unstarted-call`: a rank has enqueued a call that its peers are running, and its GPU never starts it.

    ranks 0-2:  AllReduce (started)
    rank 3:     AllReduce (enqueued)

All of rank 3's earlier calls have finished, so something else occupies its GPU, such as a kernel that never
ends. Dumps show `started` only with TORCH_NCCL_ENABLE_TIMING=1.
"""

from collections.abc import Iterator

import numpy as np

from rayreplay.columns.arrays import marked
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis, Weight
from rayreplay.diagnose.wording import verb
from rayreplay.findings import name_ranks


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, operations, words = facts.rows, facts.operations, facts.words
    if not rows.started.any() or not facts.stops.every_dump_waits:
        return
    running = marked(rows.rank[rows.started], len(rows.job.ranks))
    awaited = operations.holding(rows.started) & ~facts.matching.diverging
    tasks = np.flatnonzero(facts.entered_calls & awaited[operations.of_row] & ~running[rows.rank])
    if not len(tasks):
        return
    ranks, row = rows.ranks_of(tasks), int(tasks[0])
    peers = np.flatnonzero(rows.started & (operations.of_row == operations.of_row[row]))
    message = (
        f"{words.who(ranks)} never {verb(ranks, 'start')} a call that is enqueued, with no earlier call in "
        f"the way: {words.call_at(row)}, which {name_ranks(rows.ranks_of(peers))} started. "
        "Dumps taken while a healthy job is running could look the same."
    )
    shown = [*tasks[: MOST_LINES // 2].tolist(), *peers[:MOST_LINES].tolist()]
    yield Hypothesis(
        "stuck",
        message,
        shown,
        row,
        ranks,
        set(rows.ranks_of(rows.in_flight)),
        cause="gpu_stuck",
        weight=Weight.POINTER,
    )
