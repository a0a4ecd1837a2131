"""`message-mismatch`: a Send and its Recv disagree on the count or type.

    rank 0:  Send of 8 to rank 1
    rank 1:  Recv of 16 from rank 0

A rank that is in all of a group call's several such messages is blamed. Otherwise the job's repetition has
to decide.
"""

from collections.abc import Iterator

import numpy as np

from rayreplay.diagnose.common import transfer_mismatch
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, operations, words = facts.rows, facts.operations, facts.words
    for together in facts.diverging["message"]:
        messages = [operations.rows(operation) for operation in together if operations.differs[operation]]
        ends = np.stack([tasks for tasks in messages if rows.p2p[tasks[0]]], axis=1)
        fields, table = words.comparison([ends[:1, 0], ends[1:, 0]])
        subject = words.place(ends[0, 0])
        if ends.shape[1] > 1:
            subject = f"several messages on {words.communicator(ends[0, 0])}"
        yield transfer_mismatch(facts, ends, f"the {fields} of {subject}", table)
