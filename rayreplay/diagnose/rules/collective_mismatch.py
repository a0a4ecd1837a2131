"""`collective-mismatch`: the members of a collective disagree on its function, count, type, operator or root.

    ranks 0, 2, 3:  AllReduce of 4,096
    rank 1:         AllReduce of 2,048

The library hangs or returns wrong data. The minority is blamed, here rank 1. With no majority, the
job's repetition has to decide.
"""

from collections.abc import Iterator

import numpy as np

from rayreplay.columns.arrays import by_key
from rayreplay.diagnose.common import conflict, tied_mismatch
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis
from rayreplay.diagnose.wording import verb
from rayreplay.findings import name_ranks


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, words = facts.rows, facts.words
    for operation, *_ in facts.diverging["collective"]:
        tasks = facts.operations.rows(operation)
        _, variant = np.unique(rows.signature[tasks], return_inverse=True)
        sides = sorted((side for _, side in by_key(variant, tasks)), key=lambda side: (-len(side), side[0]))
        fields, table = words.comparison(sides[:MOST_LINES])
        usual = int(sides[0][0])
        shown = [*(int(side[0]) for side in sides[1:MOST_LINES]), usual]
        if len(sides[0]) == len(sides[1]):
            subject = f"the {fields} of {words.place(usual)}"
            yield tied_mismatch(facts, operation, rows.ranks_of(tasks), subject, shown, table)
            continue
        culprits = rows.ranks_of(np.concatenate(sides[1:]))
        message = (
            f"{words.who(culprits)} {verb(culprits, 'differ')} in {fields} from "
            f"{name_ranks(rows.ranks_of(sides[0]))}, which call {words.call(usual)} as {words.place(usual)}."
        )
        yield conflict(facts, "mismatch", message, [operation], shown=shown, culprits=culprits, details=table)
