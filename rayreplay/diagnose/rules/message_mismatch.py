"""`message-mismatch`: a Send and its Recv disagree on the count or type.

    rank 0:  Send of 8 to rank 1
    rank 1:  Recv of 16 from rank 0

One such message blames both ends. If a group call has several, the rank that is in most of them is blamed.
"""

from collections.abc import Iterator

import numpy as np

from rayreplay.diagnose.common import common_end, transfer_mismatch
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.wording import NO_MAJORITY


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, operations, words = facts.rows, facts.operations, facts.words
    for together in facts.diverging["message"]:
        messages = [operations.rows(operation) for operation in together if operations.differs[operation]]
        ends = np.stack([tasks for tasks in messages if rows.p2p[tasks[0]]], axis=1)
        culprits = common_end(facts, ends)
        first = next(end for end in ends.T if np.isin(rows.rank[end], culprits).any())
        fields, table = words.comparison([first[:1], first[1:]])
        if len(culprits) > 1:
            claim = f"disagree on the {fields} of {words.place(first[0])}. {NO_MAJORITY}"
        else:
            where = words.communicator(first[0])
            claim = f"disagrees with its peers on the {fields} of several messages on {where}."
        yield transfer_mismatch(facts, ends, f"{words.who(culprits)} {claim}", table)
