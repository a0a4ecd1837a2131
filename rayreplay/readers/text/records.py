"""The tables that the stages of the text reader pass on.

A record is one thing that the library printed: a prefix such as `node1:41:60 [0]`, then `NCCL INFO` and a
text. It is either a call or a message. In a signed column, -1 stands for a value that the log does not give.
"""

from dataclasses import dataclass

import numpy as np

from rayreplay.columns.relations import Columns


@dataclass(frozen=True, kw_only=True)
class Places(Columns):
    """Where some records are, and who printed them."""

    position: np.ndarray
    """Orders the records of the whole input. One line can hold several."""
    line: np.ndarray
    """Counted from 0 through all files. `LogFiles` turns it into a file and a line in that file."""
    process: np.ndarray
    """0 if the record has no prefix. It indexes `Scan.printed_names` at first, then `Processes.names`."""


@dataclass(frozen=True, kw_only=True)
class Prefixes(Columns):
    """The values in `host:pid:tid [device]`."""

    process: np.ndarray
    tid: np.ndarray
    device: np.ndarray
    separated: np.ndarray
    """The host starts its line or follows a launcher's label such as `3: `, so nothing seems glued to it."""


@dataclass(frozen=True, kw_only=True)
class LogRecords(Places, Prefixes):
    """What calls and messages have in common."""


@dataclass(frozen=True, kw_only=True)
class CallArguments(Columns):
    """The values in the text of a call."""

    name: np.ndarray
    """The function as printed. It indexes `Scan.function_names`."""
    op_count: np.ndarray
    sendbuff: np.ndarray
    recvbuff: np.ndarray
    bias: np.ndarray
    """RCCL's `acc` buffer is not null."""
    count: np.ndarray
    datatype: np.ndarray
    op: np.ndarray
    root: np.ndarray
    pointer: np.ndarray
    """The address after `comm`."""
    nranks: np.ndarray
    stream: np.ndarray
    task: np.ndarray
    comm_rank: np.ndarray
    """RCCL's `globalrank`, which despite its name is the rank within the communicator."""


@dataclass(frozen=True, kw_only=True)
class CallRecords(LogRecords, CallArguments):
    """Calls as they were printed."""

    ending: np.ndarray
    """If its last value may be cut short or run into other text, an index into `Scan.texts`."""

    @property
    def from_call_line(self) -> np.ndarray:
        """It is a CALL line, `NCCL CALL ncclAllReduce(...)`. Unlike a COLL line, that has no `opCount`."""
        return self.op_count < 0


@dataclass(frozen=True, kw_only=True)
class ResolvedCalls(CallRecords):
    """Calls with what other records show about them."""

    func: np.ndarray
    """A `Func`, or -1 for a function that cannot be replayed."""
    handle: np.ndarray
    """A row of `HandleColumns`."""
    group: np.ndarray
    """The position of the group's first record, if CALL lines show the groups."""


@dataclass(frozen=True, kw_only=True)
class MessageRecords(LogRecords):
    """Records other than whole calls."""

    text: np.ndarray
    """An index into `Scan.texts`."""
    kind: np.ndarray
    """A `MessageKind`."""


@dataclass(frozen=True, kw_only=True)
class HandleColumns(Places):
    """A row for each `ncclComm_t` of each process. Its place is its first Init line, else its first call."""

    pointer: np.ndarray
    comm_rank: np.ndarray
    nranks: np.ndarray
    device: np.ndarray
