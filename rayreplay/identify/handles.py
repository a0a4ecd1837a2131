"""The objects that identification works on. There is one per handle, never one per call.

A handle is one rank's `ncclComm_t`. The log shows each rank's pointer; which handles are one communicator,
and which belong to one rank, is what this package works out.
"""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay import limits
from rayreplay.columns.arrays import occurrence
from rayreplay.columns.relations import encode, number
from rayreplay.columns.tables import array, replace, to_list
from rayreplay.errors import InputError
from rayreplay.model.logs import ParsedLogs
from rayreplay.units import printable


@dataclass(eq=False, slots=True)
class CommHandle:
    """A row of `ParsedLogs.handles`, whose schema explains the fields."""

    row: int
    process: int
    nranks: int
    identity: str | None
    comm_rank: int | None
    rank: int | None
    parent: int | None
    name: str | None
    device: int | None
    bus_id: str | None
    file: str | None
    line: int | None
    calls: int
    """How many calls were made on it."""
    lists_members: bool
    owner: "LoggedRank" = field(init=False, repr=False)


@dataclass(eq=False, slots=True)
class LoggedRank:
    """A rank that has a log but maybe no number yet: a process, or one of the GPUs that a process drives."""

    process: int
    host: str | None
    pid: int | None
    device: int | None
    handles: list[CommHandle]
    """In order of creation."""
    rank: int | None = None
    """Its global rank, where the format states it."""

    @property
    def calls(self) -> int:
        return sum(handle.calls for handle in self.handles)


Members = dict[int, CommHandle]
"""The handles of one communicator, by comm_rank."""


@dataclass(eq=False, slots=True)
class Communicator:
    """The handles that are one communicator."""

    nranks: int
    handles: Members = field(default_factory=dict)
    deduced: dict[int, LoggedRank] = field(default_factory=dict)
    """By comm_rank: members whose log never mentions this communicator, found by elimination."""
    stated_ranks: list[int | None] | None = None
    """Global ranks by comm_rank, where the format states them."""

    @property
    def logged_ranks(self) -> dict[int, LoggedRank]:
        """The members that are known, by comm_rank."""
        return {comm_rank: handle.owner for comm_rank, handle in self.handles.items()} | self.deduced

    @property
    def unknown_members(self) -> int:
        return self.nranks - len(self.handles) - len(self.deduced)

    @property
    def has_calls(self) -> bool:
        return any(handle.calls for handle in self.handles.values())


def read_handles(logs: ParsedLogs) -> list[CommHandle]:
    """The input's handles, checked against the limits."""
    table = logs.handles
    table = replace(table, identity=_unique_identities(table))
    stored = ("process", "nranks", "identity", "comm_rank", "rank", "parent", "name", "device", "bus_id")
    columns = [to_list(table[name]) for name in (*stored, "file", "line")]
    calls = np.bincount(array(logs.calls, "handle"), minlength=len(table)).tolist()
    has_list = table["members"].is_valid().to_pylist()
    handles = [CommHandle(*row) for row in zip(range(len(table)), *columns, calls, has_list, strict=True)]
    for handle in handles:
        _check(handle)
    return handles


def error_at(handle: CommHandle, cause: str) -> InputError:
    """An error at the place where the handle first appears."""
    place = ":".join(str(part) for part in (handle.file, handle.line) if part is not None)
    return InputError(f"{printable(place)}: {cause}" if place else cause)


def check_total_members(members: int) -> None:
    if members > limits.MAX_MEMBERS:
        raise InputError(
            f"the input's communicators have {members:,} members in all: the limit is {limits.MAX_MEMBERS:,}"
        )


def _check(handle: CommHandle) -> None:
    most = limits.MAX_RANKS
    if not 1 <= handle.nranks <= most:
        raise error_at(handle, f"a communicator of {handle.nranks:,} ranks: the limits are 1 and {most:,}")
    if handle.comm_rank is not None and not 0 <= handle.comm_rank < handle.nranks:
        raise error_at(handle, f"rank {handle.comm_rank:,} is outside its communicator of {handle.nranks:,}")
    if handle.rank is not None and not 0 <= handle.rank < most:
        raise error_at(handle, f"rank {handle.rank:,} is outside the limits, 0 and {most - 1:,}")


def _unique_identities(handles: pa.Table) -> pa.ChunkedArray:
    """With NCCL_COMM_ID set, every communicator of every run prints the same commId.

    So count repeats: the second `rank 0 nranks 8` with an id goes with the second `rank 1 nranks 8`.
    """
    identity, nranks = handles["identity"], handles["nranks"]
    comm_rank, rank = array(handles, "comm_rank"), array(handles, "rank")
    code, _ = encode(identity.fill_null("").combine_chunks())
    repeat = occurrence(number(code, array(handles, "nranks"), comm_rank, rank))
    repeat[(comm_rank < 0) & (rank < 0)] = 0
    return pc.binary_join_element_wise(identity, nranks.cast("string"), pa.array(repeat).cast("string"), "/")
