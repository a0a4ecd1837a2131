"""The objects that identification works on. There is one per handle, never one per call."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from rayreplay import limits
from rayreplay.columns.tables import array
from rayreplay.errors import InputError
from rayreplay.limits import MAX_SEATS
from rayreplay.model.logs import ParsedLogs
from rayreplay.units import printable


@dataclass(eq=False, slots=True)
class Handle:
    """A row of the recording's handles."""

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
    lists_members: bool
    worker: "Worker" = field(init=False, repr=False)


@dataclass(eq=False, slots=True)
class Worker:
    """What becomes a rank once it has a number: a process, or one of the GPUs that a process drives."""

    process: int
    host: str | None
    pid: int | None
    device: int | None
    handles: list[Handle]
    """In order of creation."""
    rank: int | None = None
    """Where the format states it."""


@dataclass(eq=False, slots=True)
class Communicator:
    """The handles that are one communicator. A seat is a comm_rank."""

    nranks: int
    seats: dict[int, Handle] = field(default_factory=dict)
    silent: dict[int, Worker] = field(default_factory=dict)
    """Members that were deduced: their log does not mention this communicator."""
    members: list[int | None] | None = None
    """Global ranks by seat, where the format states them."""

    @property
    def workers(self) -> dict[int, Worker]:
        return {seat: handle.worker for seat, handle in self.seats.items()} | self.silent

    @property
    def vacancies(self) -> int:
        return self.nranks - len(self.seats) - len(self.silent)

    @property
    def called(self) -> bool:
        return any(handle.calls for handle in self.seats.values())


def read_handles(recording: ParsedLogs) -> list[Handle]:
    """The recording's handles, checked against the limits."""
    table = recording.handles
    stored = ("process", "nranks", "identity", "comm_rank", "rank", "parent", "name", "device", "bus_id")
    columns = [table[name].to_pylist() for name in (*stored, "file", "line")]
    calls = np.bincount(array(recording.calls, "handle"), minlength=len(table)).tolist()
    lists_members = table["members"].is_valid().to_pylist()
    handles = [Handle(*row) for row in zip(range(len(table)), *columns, calls, lists_members, strict=True)]
    for handle in handles:
        _check(handle)
    _number_repeats(handles)
    return handles


def refuse(handle: Handle, cause: str) -> InputError:
    """An error at the place where the handle first appears."""
    place = ":".join(str(part) for part in (handle.file, handle.line) if part is not None)
    return InputError(f"{printable(place)}: {cause}" if place else cause)


def check_seats(seats: int) -> None:
    if seats > MAX_SEATS:
        raise InputError(
            f"the input's communicators have {seats:,} members in all: the limit is {MAX_SEATS:,}"
        )


def _check(handle: Handle) -> None:
    if not 1 <= handle.nranks <= limits.MAX_RANKS:
        raise refuse(
            handle, f"a communicator of {handle.nranks:,} ranks: the limits are 1 and {limits.MAX_RANKS:,}"
        )
    if handle.comm_rank is not None and not 0 <= handle.comm_rank < handle.nranks:
        raise refuse(handle, f"rank {handle.comm_rank:,} is outside its communicator of {handle.nranks:,}")
    if handle.rank is not None and not 0 <= handle.rank < limits.MAX_RANKS:
        raise refuse(handle, f"rank {handle.rank:,} is outside the limits, 0 and {limits.MAX_RANKS - 1:,}")


def _number_repeats(handles: list[Handle]) -> None:
    """Make identities unique. With NCCL_COMM_ID set, every run and communicator prints the same one."""
    seen: Counter[tuple[str, int, int | None, int | None]] = Counter()
    for handle in handles:
        if handle.identity is not None:
            seat = (handle.identity, handle.nranks, handle.comm_rank, handle.rank)
            known = handle.comm_rank is not None or handle.rank is not None
            handle.identity = f"{handle.identity}/{handle.nranks}/{seen[seat] if known else 0}"
            seen[seat] += 1
