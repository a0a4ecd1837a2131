"""`stopped-rank`: a rank's log ends before a call that other ranks wait in, and nothing holds it up.

    ranks 0-2:  AllReduce  Broadcast
    rank 3:     AllReduce

Rank 3 crashed, ran out of data or is stuck outside the library. Or its log was cut short.
"""

from collections.abc import Iterator

from rayreplay.diagnose.common import never_made
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.findings import name_ranks


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    for operation, culprits in facts.hang.absences:
        if not any(rank in facts.hang.waits.pending for rank in culprits):
            found, tasks = never_made(facts, operation, culprits), facts.operations.rows(operation)
            found.message += " A log that was cut short would look the same."
            lacking = set(culprits).intersection(facts.hang.waits.lacking[operation])
            if len(lacking) > len(tasks) and not facts.rows.p2p[found.row]:
                makers = name_ranks(facts.rows.ranks_of(tasks))
                found.message += (
                    f" So would a call too many on {makers}, as when ranks get unequal amounts of data."
                )
            if facts.operations.partial.any():
                found.message += " Nor can a wait for a rank that has no log be ruled out."
            yield found
