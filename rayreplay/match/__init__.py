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
    losses = Losses(rows)
    operations, confidence = realign(rows, losses, Operations(rows, Flows(rows)))
    order = order_calls(rows, operations, logged_groups(rows))
    operations, order = relocate_gaps(rows, losses, operations, order)
    operations = check_lost_tails(rows, losses, operations, order, confidence)
    return Matching(rows, losses, operations, order, confidence)
