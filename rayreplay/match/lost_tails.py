"""Checks whether a lost record can really be the call that is missing from the end of a rank's queue.

    rank 0:  AllReduce on A   Broadcast on B   AllReduce on A
    rank 1:  AllReduce on A   <torn line>      Broadcast on B

Rank 1 has one call too few on A, and `realign` takes the torn line for it. But rank 0 makes that AllReduce
after the Broadcast, and rank 1's torn line comes before the Broadcast. So the torn line was something
else, and rank 1 never made the second AllReduce.
"""

import numpy as np

from rayreplay.match.gaps import Confidence, GappedQueue
from rayreplay.match.losses import Losses
from rayreplay.match.operations import Operations
from rayreplay.match.ordering import Order, downstream
from rayreplay.match.rows import TaskColumns

_MOST_CHECKED = 8
"""Each check walks the rest of the job. Further gaps stay as they are."""


def check_lost_tails(
    rows: TaskColumns, losses: Losses, operations: Operations, order: Order, flow_confidence: np.ndarray
) -> Operations:
    """The operations, without the final gaps that the order of other calls rules out."""
    if not operations.gapped or (order.cycle >= 0).any():
        return operations
    kept: list[GappedQueue] = []
    checked = 0
    for gapped in operations.gapped:
        flow, queue, gaps = gapped
        ends_in_loss = gaps[-1].lost and gaps[-1].at == len(queue.rows)
        checkable = ends_in_loss and flow_confidence[flow] != Confidence.UNRELIABLE
        if checkable and checked < _MOST_CHECKED and (row := losses.after_last(queue.rank)) is not None:
            checked += 1
            later = downstream(rows, operations, order, operations.holding([row]))
            if (later & (operations.flow == flow) & (operations.position == gapped.starts()[-1])).any():
                gaps = gaps[:-1]
        if gaps:
            kept.append(GappedQueue(flow, queue, gaps))
    return Operations(rows, operations.flows, kept) if checked else operations
