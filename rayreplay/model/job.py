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
        required("logged", pa.bool_()),  # False: the input does not show which calls this rank made
        pa.field("host", pa.string()),
        pa.field("pid", pa.int64()),
        pa.field("device", pa.int32()),
        pa.field("library", pa.string()),
        pa.field("host_assumed", pa.bool_()),  # True: `host` follows from where the other ranks are
        pa.field("rank_assumed", pa.bool_()),  # True: the job may have had another number for this process
    ]
)
"""Every rank of the job, from 0, absent ones included.

In a job without calls, `logged` says whether the rank printed anything.
"""

_OUTPUT_END = [
    pa.field("file", pa.string()),  # these two: its last line that was recognised
    pa.field("last_line", pa.int64()),
    pa.field("last_time_us", pa.float64()),  # its latest event that has a time, by its own clock
]

RANK_OUTPUTS = pa.schema([required("rank", pa.int32()), *_OUTPUT_END])
"""How far each rank's own output goes. One that printed nothing has no row, even if a launcher names it."""

HOSTS = pa.schema(
    [
        required("host", pa.string()),  # its name, or an address if the input shows no name
        pa.field("aliases", pa.list_(pa.string())),  # its addresses, and its other names in the input
        *_OUTPUT_END,  # of any process on it, launchers included; null if the input has no output from it
    ]
)
"""The job's hosts, and how far the output of each goes."""

PROCESS_GROUPS = pa.schema(
    [
        required("name", pa.string()),  # as in an event's fields: PyTorch's name, or RAS's hash
        required("ranks", pa.list_(pa.int32())),  # global, by rank within the group; null where unknown
        required("complete", pa.bool_()),  # False: the group may be larger than this list
    ]
)
"""The groups that events name. `[rank4]: [PG GUID 5 Rank 2]` shows that `ranks[2]` of group 5 is 4."""

SETUPS = pa.schema(
    [
        required("nranks", pa.int32()),
        required("ranks", pa.list_(pa.int32())),  # global, by comm_rank; null where unknown
        required("started", pa.list_(pa.int32())),  # global ranks that printed `Init START` and no more
        required("completed", pa.list_(pa.int32())),  # global ranks that printed `Init COMPLETE`
        pa.field("file", pa.string()),  # these two: the first `Init START`
        pa.field("line", pa.int64()),
    ]
)
"""Communicators that some member began to set up and did not finish."""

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
    """One run's tasks and events with their ranks, not yet matched across ranks. It may have no tasks."""

    tasks: pa.Table
    """`TASKS`. `operation` and `call` are null, and so is `group` where the input does not state it."""
    communicators: pa.Table
    ranks: pa.Table
    queued: pa.Array | None = None
    """RCCL's `task` for each row of `tasks`: how many calls of its group were queued before it."""
    weights: pa.Array | None = None
    """If `tasks` is abridged, how many calls each row stands for. Outside the loop it is null, for one."""
    losses: pa.Table = field(default_factory=RANK_LOSSES.empty_table)
    events: pa.Table = field(default_factory=EVENTS.empty_table)
    findings: tuple[Finding, ...] = ()
    guessed: bool = False
    """Some ranks have no log, and more than one numbering of the others fits. This one is a guess."""
    size_known: bool = True
    """False if the job may have more ranks than `ranks` lists, because nothing states its size."""
    hosts: pa.Table = field(default_factory=HOSTS.empty_table)
    outputs: pa.Table = field(default_factory=RANK_OUTPUTS.empty_table)
    process_groups: pa.Table = field(default_factory=PROCESS_GROUPS.empty_table)
    setups: pa.Table = field(default_factory=SETUPS.empty_table)
    why_no_calls: str = ""
    """If `tasks` is empty, a message for the user: why that is, and how to get some."""
