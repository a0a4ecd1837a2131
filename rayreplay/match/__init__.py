"""Matches a job's tasks across ranks: which form one operation, how they are grouped, and in what order.

`match` returns data and never findings. docs/matching.md explains each step with a small case.
"""

from rayreplay.match.flows import Flows
from rayreplay.match.grouping import logged_groups
from rayreplay.match.losses import Losses
from rayreplay.match.lost_tails import check_lost_tails
from rayreplay.match.matching import Matching
from rayreplay.match.operations import Operations
from rayreplay.match.ordering import order_calls
from rayreplay.match.realign import realign
from rayreplay.match.relocate import relocate_gaps
from rayreplay.match.rows import TaskColumns
from rayreplay.model.job import Job


def match(job: Job) -> Matching:
    """Match the calls by order, correct that for skipped and lost calls, and order the operations."""
    rows = TaskColumns(job)
    losses, logged, flows = Losses(rows), logged_groups(rows), Flows(rows)
    operations = Operations(rows, flows)
    alignment = realign(rows, losses, operations)
    if alignment.gapped:
        operations = Operations(rows, flows, alignment.gapped)
    operations, order = relocate_gaps(rows, losses, logged, operations, order_calls(rows, operations, logged))
    operations = check_lost_tails(rows, losses, operations, order, alignment.confidence)
    return Matching(rows, losses, logged, operations, order, alignment.confidence)
