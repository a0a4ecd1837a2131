"""A `Job`: one run's tasks, with their ranks and communicators."""

from dataclasses import dataclass, field

import pyarrow as pa

from rayreplay.columns.tables import TEXT
from rayreplay.findings import Finding
from rayreplay.model.events import EVENTS
from rayreplay.model.logs import CALL_FIELDS, required

TASKS = pa.schema(
    [
        required("rank", pa.int32()),
        required("comm", pa.int32()),  # a row of the communicators
        required("comm_rank", pa.int32()),
        required("nranks", pa.int32()),
        *CALL_FIELDS,
        required("stream", pa.int32()),  # numbered on each rank, from 0, by first use
        pa.field("group", pa.int64()),  # its ncclGroupStart/End pair, numbered on each rank
        pa.field("operation", pa.int64()),  # shared by a collective's members, and by a Send and its Recv
        pa.field("call", pa.int64()),  # a row of the group calls
        pa.field("host", TEXT),
        pa.field("pid", pa.int64()),
    ]
)
"""One logged call on one rank. Rows are sorted by rank, then in the order of that rank's calls."""

COMMUNICATORS = pa.schema(
    [
        required("comm", pa.int32()),
        required("nranks", pa.int32()),
        required(
            "ranks", pa.list_(pa.int32())
        ),  # global, by comm_rank; null where the input does not show it
        pa.field("name", pa.string()),
    ]
)
"""Communicators with at least one call. Their numbers do not depend on how lines were interleaved."""

RANKS = pa.schema(
    [
        required("rank", pa.int32()),
        required("logged", pa.bool_()),  # False: the input has nothing from this rank
        pa.field("host", pa.string()),
        pa.field("pid", pa.int64()),
        pa.field("device", pa.int32()),
        pa.field("library", pa.string()),
    ]
)
"""Every rank of the job, from 0, absent ones included."""

RANK_LOSSES = pa.schema(
    [
        ("rank", pa.int32()),  # null: it could be any rank that writes to this file
        ("comm", pa.int32()),
        ("records", pa.int64()),
        ("file", pa.string()),
        ("line", pa.int64()),
    ]
)
"""Places where the input lost call records, such as a torn line."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run's tasks with their ranks and communicators, not yet matched across ranks."""

    tasks: pa.Table
    """`TASKS`. `operation` and `call` are null, and so is `group` where the input does not state it."""
    communicators: pa.Table
    ranks: pa.Table
    queued: pa.Array | None = None
    """RCCL's `task` for each row of `tasks`: how many calls of its group were queued before it."""
    losses: pa.Table = field(default_factory=RANK_LOSSES.empty_table)
    events: pa.Table = field(default_factory=EVENTS.empty_table)
    findings: tuple[Finding, ...] = ()
    guessed: bool = False
    """Some ranks have no log, and more than one numbering of the others fits. This one is a guess."""
