"""Matches a job's tasks across ranks: which form one operation, how they are grouped, and in what order.

`match` returns data and never findings. docs/matching.md explains each step with a small case.
"""

from rayreplay.match.alignment import align
from rayreplay.match.flows import Flows
from rayreplay.match.grouping import logged_groups
from rayreplay.match.losses import Losses
from rayreplay.match.matching import Matching
from rayreplay.match.operations import Operations
from rayreplay.match.ordering import order_calls
from rayreplay.match.rows import TaskColumns
from rayreplay.model.job import Job


def match(job: Job) -> Matching:
    """Match the calls by order. Where that shows a fault or meets a loss, align them and match again."""
    rows = TaskColumns(job)
    flows, groups = Flows(rows), logged_groups(rows)
    losses, operations = Losses(rows, flows), Operations(rows, flows)
    order = order_calls(rows, operations, groups)
    gapped, confidence = align(rows, losses, operations, order)
    if gapped:
        operations = Operations(rows, flows, gapped)
        order = order_calls(rows, operations, groups)
    return Matching(rows, losses, operations, order, confidence)
