"""`ParsedLogs`: the whole input as tables, whatever its format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import CODE, ENUMS, TEXT
from rayreplay.findings import Finding
from rayreplay.model.events import PROCESS_EVENTS

_COUNTS = pa.list_(pa.int64())


def required(name: str, type: pa.DataType) -> pa.Field:
    return pa.field(name, type, nullable=False)


# The columns that pass unchanged from `ParsedLogs.calls` to the table of tasks.
CALL_FIELDS = [
    required("func", CODE),
    required("count", pa.int64()),  # as passed to the library
    required("datatype", CODE),
    pa.field("op", CODE),  # null unless the function reduces
    pa.field("root", pa.int32()),  # a comm_rank: the root, or the peer of a Send or Recv; else null
    pa.field("in_place", pa.bool_()),  # may be null in `CALLS`: the pointers then show it
    pa.field("scalar_on_device", pa.bool_()),  # where PreMulSum's scalar was held
    pa.field("grouped", pa.bool_()),  # made between ncclGroupStart and ncclGroupEnd, even if alone there
    pa.field("send_counts", _COUNTS),  # these four: AllToAllv only, in elements, by comm_rank
    pa.field("send_displs", _COUNTS),
    pa.field("recv_counts", _COUNTS),
    pa.field("recv_displs", _COUNTS),
    pa.field("op_count", pa.int64()),
    pa.field("time_us", pa.float64()),  # when it was enqueued, since the Unix epoch, by its host's clock
    pa.field("state", TEXT),  # how far it had got: `enqueued`, `started` or `completed`
    pa.field("recorded_us", pa.float64()),  # how long the call took in the job
    pa.field("start_us", pa.float64()),  # when it began to run on the GPU, by the clock of `time_us`
    pa.field("overlapped_us", pa.float64()),  # the part of `recorded_us` in which the GPU also computed
    pa.field("completed_us", pa.float64()),  # when its host noticed that it had ended, by the same clock
    pa.field("algorithm", TEXT),
    pa.field("protocol", TEXT),
    pa.field("stack", TEXT),  # the caller's frames, innermost first, a line each
    pa.field("file", TEXT),
    pa.field("line", pa.int64()),  # from 1; the number of the record in a format without lines
]

TIMES = ("time_us", "recorded_us", "start_us", "overlapped_us", "completed_us")
"""The columns that say when a call ran in the job, and for how long."""


def detail_of_times(calls: pa.Table) -> int:
    """3 with starts on the GPU, 2 with durations, 1 with times finer than a second, and otherwise 0."""
    for detail, name in ((3, "start_us"), (2, "recorded_us")):
        if calls[name].null_count < len(calls):
            return detail
    if calls["time_us"].null_count == len(calls):
        return 0
    seconds = pc.divide(calls["time_us"], 1e6)
    return int(pc.any(pc.not_equal(seconds, pc.floor(seconds))).as_py())


CALLS = pa.schema(
    [
        required("handle", pa.int32()),  # a row of `handles`
        *CALL_FIELDS,
        pa.field("sendbuff", pa.uint64()),
        pa.field("recvbuff", pa.uint64()),
        pa.field("stream", pa.uint64()),  # any value that tells one process's streams apart
        pa.field("group", pa.int64()),  # where groups are known exactly: equal within one, else distinct
        pa.field("task", pa.int32()),  # RCCL's `task`
        pa.field("tid", pa.int64()),
        pa.field("weight", pa.int64()),  # within a loop of an abridged input: how many calls it stands for
    ]
)
"""Replayable calls. Each process's rows are in the order in which it made them."""

PROCESSES = pa.schema(
    [
        pa.field("host", pa.string()),
        pa.field("pid", pa.int64()),
        pa.field("library", pa.string()),  # such as `NCCL 2.28.9`
        pa.field("file", pa.string()),  # these three: where its first and last records are
        pa.field("first_line", pa.int64()),
        pa.field("last_line", pa.int64()),
        pa.field("label", pa.string()),  # these two: the launcher's label and the `[rankN]:` on its lines
        pa.field("rank", pa.int32()),
    ]
)
"""Processes whose records were read, in order of first appearance."""

HANDLES = pa.schema(
    [
        required("process", pa.int32()),  # a row of `processes`
        required("nranks", pa.int32()),
        pa.field("identity", pa.string()),  # equal on all members and on nothing else; null if unknown
        pa.field("comm_rank", pa.int32()),
        pa.field("rank", pa.int32()),  # global, where the format states it
        pa.field("members", pa.list_(pa.int32())),  # global ranks by comm_rank, where the format states them
        pa.field("parent", pa.int32()),  # the handle that it was split from
        pa.field("name", pa.string()),  # the framework's name for the communicator
        pa.field("pointer", pa.uint64()),
        pa.field("device", pa.int32()),  # from its Init line, else from the prefix of its first call
        pa.field("bus_id", pa.string()),
        pa.field("ready", pa.bool_()),  # False: Init START without COMPLETE. Null without either line
        pa.field("file", pa.string()),  # these two: its Init line, else its first call
        pa.field("line", pa.int64()),
    ]
)
"""A row for each `ncclComm_t` of each process, used or not. A process's rows are in order of creation."""

LOSSES = pa.schema(
    [
        required("before", pa.int64()),  # the row of `calls` that follows the loss in the input
        pa.field("process", pa.int32()),  # these two: where what is left of the record shows them
        pa.field("handle", pa.int32()),
        pa.field("records", pa.int64()),  # how many were lost, if known
        pa.field("file", pa.string()),
        pa.field("line", pa.int64()),
    ]
)
"""Places where the input lost call records: torn lines, overwritten files, folded repeats."""


@dataclass(frozen=True, kw_only=True)
class ParsedLogs:
    """An input as it was read, before processes are matched to ranks and communicators."""

    calls: pa.Table = field(default_factory=CALLS.empty_table)
    processes: pa.Table = field(default_factory=PROCESSES.empty_table)
    handles: pa.Table = field(default_factory=HANDLES.empty_table)
    losses: pa.Table = field(default_factory=LOSSES.empty_table)
    events: pa.Table = field(default_factory=PROCESS_EVENTS.empty_table)
    findings: tuple[Finding, ...] = ()
    """What reading showed: `damaged`, `unsupported`, `assumed`. Locations may lack their rank."""
    guessed: bool = False
    """The ranks that it states are an earlier reading's guess, which a converted file keeps."""
    why_no_calls: str = ""
    """If `calls` is empty, a message for the user: why that is, and how to capture some."""
    stored: Mapping[str, Any] = field(default_factory=dict)
    """From a converted file: fields of its `Job`, such as `events` and `hosts`, that need no identifying."""
    unabridged: "Callable[[], ParsedLogs] | None" = field(default=None, compare=False)
    """If `calls` is abridged, this gives the same input with all of them."""

    def __post_init__(self) -> None:
        # Later stages read only the indices, so `["AllReduce"]` as a dictionary would mean function 0.
        for name, enum in ENUMS.items():
            whole = [member.name for member in enum]
            for chunk in self.calls[name].chunks:
                used = chunk.null_count < len(chunk)
                if used and (chunk.type != CODE or chunk.dictionary.to_pylist() != whole):
                    raise TypeError(
                        f"the dictionary of the column `{name}` must be all of {enum.__name__}, in order: "
                        "build the table with make_table"
                    )
