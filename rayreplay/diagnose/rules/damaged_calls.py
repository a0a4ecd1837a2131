"""`damaged-calls`: the log lost records, so some calls can be neither checked nor replayed.

    rank 0:  AllReduce  Broadcast    AllGather
    rank 1:  AllReduce  <torn line>  AllGather

The torn line is taken for the Broadcast, and rank 1 is not blamed for skipping it.
"""

from collections.abc import Iterator

from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    if (tasks := facts.matching.damaged[facts.operations.of_row]).any():
        message = f"Records that the log lost leave {facts.words.group_calls(tasks)} that cannot be replayed."
        if facts.matching.explained_by_loss.any():
            message += " Some of these disagree or seem to deadlock, but the losses could explain that."
        yield Hypothesis("damaged", message, facts.words.examples(tasks), severity="warning")
