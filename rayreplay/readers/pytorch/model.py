"""PyTorch's calls and process groups, as the Flight Recorder and the profiler both describe them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rayreplay.collectives import FACTS, DataType, Func


@dataclass(eq=False)
class ProcessGroup:
    """One object per group of the job, so groups compare by identity."""

    name: str
    description: str
    members: tuple[int, ...]

    @cached_property
    def comm_ranks(self) -> dict[int, int]:
        """By global rank."""
        return {rank: comm_rank for comm_rank, rank in enumerate(self.members)}

    @property
    def label(self) -> str:
        """What findings call it."""
        described = self.description not in ("", "undefined")
        return f"{self.description} ({self.name})" if described else f"process group {self.name}"


@dataclass(slots=True, eq=False, kw_only=True)
class TorchCall:
    """One library call on one rank."""

    group: ProcessGroup
    func: Func
    datatype: DataType
    count: int
    line: int
    launch: int | None = None
    """Equal on the calls that the rank issued together; None if the file does not show it."""
    root: int | None = None
    in_place: bool = False
    received: int = 0
    """All-to-all only, and `count` is what it sends: totals in elements, until its splits are settled."""
    send_counts: np.ndarray | None = None
    recv_counts: np.ndarray | None = None
    sequence: int = 0
    """A collective's number in its group, from 1, equal on all members."""
    finished: bool = False
    own_stream: bool = False
    """An unbatched Send or Recv, which PyTorch queues on a stream kept for that peer."""
    time_us: float = 0.0
    recorded_us: float | None = None
    stack: str | None = None

    @property
    def p2p(self) -> bool:
        return FACTS[self.func].p2p

    @property
    def signature(self) -> tuple[Func, DataType, int]:
        """What every member must agree on. All-to-all totals rightly differ."""
        return self.func, self.datatype, 0 if self.func is Func.AllToAll else self.count


@dataclass(eq=False, kw_only=True)
class RankFile:
    """One rank's file."""

    rank: int
    file: str
    library: str | None
    groups: list[ProcessGroup]
    """The groups that the file lists, with calls or none."""
    calls: list[TorchCall]
    made: dict[ProcessGroup, int] = field(default_factory=dict)
    """The last collective that it made in a group. With no item, it may have made any."""
    all_p2p: set[ProcessGroup] = field(default_factory=set)
    """Groups in which the file holds every Send and Recv that it made."""


def collectives_by_group(ranks: Sequence[RankFile]) -> dict[ProcessGroup, dict[RankFile, list[TorchCall]]]:
    """The collectives of every member that has a file, for each group that has any."""
    held: dict[ProcessGroup, dict[RankFile, list[TorchCall]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        for call in rank.calls:
            if not call.p2p:
                held[call.group][rank].append(call)
    logged = {rank.rank: rank for rank in ranks}
    return {
        group: {logged[member]: calls[logged[member]] for member in group.members if member in logged}
        for group, calls in held.items()
    }


def remove(ranks: Iterable[RankFile], calls: Iterable[TorchCall]) -> None:
    """Take the calls out of the ranks' lists."""
    if gone := set(calls):
        for rank in ranks:
            rank.calls = [call for call in rank.calls if call not in gone]
