"""Checks that an abridged job stands for the whole one. See `readers.text.loops` for what was left out."""

import numpy as np

from rayreplay.columns.arrays import first_rows, largest, marked
from rayreplay.match.matching import Matching


class NeedsAllCalls(Exception):
    """The iterations that were left out could change the answer."""


def call_weights(weights: np.ndarray, call: np.ndarray) -> np.ndarray:
    """How many group calls each stands for, given its tasks' weights: as many as its first task does."""
    return weights[first_rows(call, int(call.max(initial=-1)) + 1)]


def check_loops(matching: Matching) -> None:
    """Raises `NeedsAllCalls` unless the iterations that were left out match as the weighted one does."""
    rows, operations, order = matching.rows, matching.operations, matching.order
    if rows.job.weights is None:
        return
    flows, weights = operations.flows, rows.weights
    weighted = np.flatnonzero(weights > 1)
    flow, queue = flows.of_row[weighted], flows.queue_of_row[weighted]
    # All queues of a flow lost equally many calls, so the calls after the cut meet their true partners.
    in_flow = np.bincount(flow, minlength=len(flows))
    evenly = np.array_equal(in_flow, flows.logged * largest(np.bincount(queue)[queue], flow, len(flows)))
    # The weighted tasks have their partners within the other ranks' loops, and in group calls that repeat.
    partners = marked(order.call[weighted], len(order.step))[order.call]
    in_loops = not rows.job.weights.filter(partners).null_count
    adds_up = call_weights(weights, order.call)[order.call].sum() == weights.sum()
    # A fault before the cut may repeat, or may belong in an iteration that was left out.
    faulty = matching.diverging | matching.cyclic | matching.damaged | operations.stalled
    faults = np.flatnonzero(faulty[operations.of_row] | (order.crossed >= 0))
    after_cut = faults > largest(weighted, rows.rank[weighted], len(rows.rank_ends))[rows.rank[faults]]
    if not (evenly and in_loops and adds_up and after_cut.all()):
        raise NeedsAllCalls
