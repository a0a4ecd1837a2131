"""A `Plan`: a job's tasks in group calls, with what is wrong."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import CODE, TEXT
from rayreplay.findings import Finding
from rayreplay.model.events import EVENTS
from rayreplay.model.verdict import Verdict

GROUP_CALLS = pa.schema(
    [
        pa.field("call", pa.int64(), nullable=False),  # numbered by step, then by lowest rank
        pa.field("step", pa.int64(), nullable=False),  # calls of one step have no rank in common
        pa.field("name", TEXT, nullable=False),  # a function's name, `Send/Recv`, or `Group` for a mixture
        pa.field("pattern", pa.bool_(), nullable=False),  # Send/Recv tasks that form the named collective
        pa.field("comm", pa.int32()),  # null if it spans communicators
        pa.field("nranks", pa.int32(), nullable=False),  # the communicator's size, else the ranks taking part
        pa.field("tasks", pa.int64(), nullable=False),
        pa.field("count", pa.int64()),  # these five: null where unused, or where its tasks differ
        pa.field("datatype", CODE),
        pa.field("op", CODE),
        pa.field("root", pa.int32()),
        pa.field("in_place", pa.bool_()),
        pa.field("size_bytes", pa.int64(), nullable=False),  # as in nccl-tests, summed over a group
        pa.field("bus_factor", pa.float64(), nullable=False),
        pa.field("skipped", TEXT),  # why it cannot be replayed: a finding's kind
        pa.field("op_count", pa.int64()),  # from here on: of the first task of its lowest rank that has one
        pa.field("algorithm", TEXT),
        pa.field("protocol", TEXT),
        pa.field("file", TEXT),
        pa.field("line", pa.int64()),
        pa.field("recorded_us", pa.float64()),  # the longest among its ranks
    ]
)

PACE = pa.schema(
    [
        ("own_us", pa.float64()),  # when it began, by a clock that stops while its rank is blocked in a call
        ("gap_us", pa.float64()),  # the time on that clock since the rank's previous task began
        ("awaited_us", pa.float64()),  # when, on that clock, the rank waited for its end; null if it did not
        ("reached_us", pa.float64()),  # when it began, by a clock of its rank that never stops
        ("ends_step", pa.bool_()),  # it is its rank's last task in a step of the job
    ]
)
"""The columns that the tasks gain for paced mode. They are null for a task without a time."""

GAPS_INCLUDE_TRANSFERS = "gaps-include-transfers"
"""The rule of the finding that a paced plan has if its input gives no durations."""


class Weights(NamedTuple):
    """For each row of two tables, how many it stands for."""

    tasks: np.ndarray
    group_calls: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A job's tasks in group calls, in an order that cannot deadlock.

    Every task has its `group`, `operation` and `call`. Within a group call a rank issues its groups in
    the order of its rows. Any selection of the calls that are not skipped runs, in order of `call`.
    """

    tasks: pa.Table
    communicators: pa.Table
    ranks: pa.Table
    group_calls: pa.Table
    findings: tuple[Finding, ...] = ()
    """Root causes first."""
    events: pa.Table = field(default_factory=EVENTS.empty_table)
    verdict: Verdict = field(default_factory=Verdict)
    runs: tuple[Verdict, ...] = ()
    """The verdict on each run in the input, this one included."""
    left_out: int = 0
    """Group calls that cannot be replayed and have no row here, because the plan was resized."""
    weights: Weights | None = None
    """Only in an abridged plan, which is for reports and is never replayed."""
