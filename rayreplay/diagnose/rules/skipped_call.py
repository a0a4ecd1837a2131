"""`skipped-call`: a rank leaves out a call, and its later calls on that communicator match again.

    ranks 0-2:  AllReduce  Broadcast  AllGather
    rank 3:     AllReduce             AllGather

The library pairs rank 3's AllGather with the others' Broadcast. If most ranks lack the call, it is an
`extra-call` instead, and if half of them do, all are suspects.
"""

from collections.abc import Iterator

import numpy as np

from rayreplay.diagnose.common import conflict
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis
from rayreplay.diagnose.wording import LATER_CALLS_MATCH, NO_MAJORITY, verb


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    words = facts.words
    for operation, *_ in facts.diverging["incomplete"]:
        tasks, lacking = facts.operations.rows(operation).tolist(), facts.operations.lacking(operation)
        if len(tasks) >= len(lacking) and not facts.odd_maker(operation):
            claim = f"{verb(lacking, 'skip')} {words.absent_call(operation)}"
            message = f"{words.who(lacking)} {claim}. {LATER_CALLS_MATCH}"
            following = [_next_call(facts, operation, rank) for rank in lacking[: MOST_LINES // 2]]
            shown = [row for row in following if row is not None] + tasks[:MOST_LINES]
            if len(tasks) == len(lacking) and (len(tasks) > 1 or _may_be_extra(facts, tasks[0])):
                suspects = lacking + facts.rows.ranks_of(tasks)
                message += f" {NO_MAJORITY}"
                yield conflict(facts, "missing", message, [operation], shown=shown, suspects=suspects)
            elif len(lacking) > 1 and facts.is_like_the_next(operation):
                message += " These ranks may only have run less far ahead, so nobody is blamed."
                yield conflict(facts, "missing", message, [operation], shown=shown)
            else:
                yield conflict(facts, "missing", message, [operation], shown=shown, culprits=lacking)


def _may_be_extra(facts: JobFacts, row: int) -> bool:
    """Whether no other call is like this one, and too little of the job is there to show what is usual."""
    return facts.lacks_history and np.count_nonzero(facts.rows.signature == facts.rows.signature[row]) == 1


def _next_call(facts: JobFacts, operation: int, rank: int) -> int | None:
    """The rank's first task in the same flow after the one that it skips, or else its last task."""
    rows, operations = facts.rows, facts.operations
    own = np.arange(rows.rank_starts[rank], rows.rank_ends[rank])
    same_flow = operations.flows.of_row[own] == operations.flow[operation]
    later = own[same_flow & (operations.of_row[own] > operation)]
    return int(later[0]) if len(later) else rows.last_row(rank)
