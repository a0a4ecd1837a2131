"""PyTorch's calls and process groups, as the Flight Recorder and the profiler both describe them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
from msgspec import Struct

from rayreplay import limits
from rayreplay.collectives import FACTS, DataType, Func
from rayreplay.readers.pytorch.fields import Malformed
from rayreplay.readers.remarks import Remarks

_MESSAGES = frozenset(func for func in Func if FACTS[func].p2p)


@dataclass(eq=False)
class ProcessGroup:
    """Groups compare by identity. Once the files are combined, all ranks share one object for each group."""

    name: str
    description: str
    members: Sequence[int]
    """Global ranks, by `comm_rank`."""

    @cached_property
    def comm_ranks(self) -> dict[int, int]:
        """The `comm_rank` of each global rank."""
        return {rank: comm_rank for comm_rank, rank in enumerate(self.members)}

    @property
    def label(self) -> str:
        """What findings call it."""
        described = self.description not in ("", "undefined")
        return f"{self.description} ({self.name})" if described else f"process group {self.name}"


def compact(members: Sequence[int]) -> Sequence[int]:
    """Evenly spaced ranks as a range, and others as a tuple. Every rank's file lists the whole world."""
    if not members or isinstance(members, range):
        return members
    spaced = range(members[0], members[-1] + 1, max(members[1] - members[0], 1) if members[1:] else 1)
    return spaced if len(spaced) == len(members) and list(spaced) == list(members) else tuple(members)


class ProcessGroups:
    """Makes one object for each group, by name and members: the children of a split share a name."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, Sequence[int]], ProcessGroup] = {}
        self._named: dict[str, list[ProcessGroup]] = defaultdict(list)

    def get(self, name: str, description: str, members: Sequence[int]) -> ProcessGroup:
        members = compact(members)
        group = self._groups.get((name, members))
        if group is None:
            group = self._groups[name, members] = ProcessGroup(name, description, members)
            self._named[name].append(group)
            if len(set(members)) < len(members) or max(members) >= limits.MAX_RANKS:
                raise Malformed(f"{group.label} lists a rank twice, or one above {limits.MAX_RANKS - 1:,}")
        return group

    def holding(self, name: str, rank: int) -> ProcessGroup | None:
        """The group of this name that has the rank as a member."""
        return next((group for group in self._named[name] if rank in group.comm_ranks), None)


class TorchCall(Struct, eq=False, gc=False):  # far quicker to make and to pickle than a dataclass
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
    """All-to-all only: the elements received in all. Until `fill_unrecorded`, `count` is the total sent."""
    tensors: int = 0
    """How many tensors a dump lists. The root of a Gather or Scatter has one for each member."""
    send_counts: np.ndarray | None = None
    recv_counts: np.ndarray | None = None
    sequence: int = 0
    """A collective's number in its group, from 1, equal on all members."""
    finished: bool = False
    own_stream: bool = False
    """An unbatched Send or Recv, which PyTorch queues on a stream kept for that peer."""
    align_us: float = 0.0
    """The time by which the ranks' files are lined up: when it ended in a profile, or began in a dump."""
    time_us: float | None = None
    """This and the fields below become the columns of the same names."""
    state: str | None = None
    recorded_us: float | None = None
    start_us: float | None = None
    overlapped_us: float | None = None
    completed_us: float | None = None
    stack: str | None = None
    grouped: bool | None = None

    @property
    def p2p(self) -> bool:
        return self.func in _MESSAGES

    @property
    def signature(self) -> tuple[Func, DataType, int]:
        """What every member must agree on. All-to-all totals rightly differ."""
        return self.func, self.datatype, 0 if self.func is Func.AllToAll else self.count


@dataclass(eq=False, kw_only=True)
class RankFile:
    """One rank's dump or profile. Combining the ranks' files edits it in place."""

    rank: int
    file: str
    library: str | None
    host: str | None = None
    groups: list[ProcessGroup] = field(default_factory=list)
    """The groups that the file lists, with calls or none."""
    calls: list[TorchCall] = field(default_factory=list)
    remarks: Remarks = field(default_factory=Remarks)
    made: dict[ProcessGroup, int] = field(default_factory=dict)
    """The `sequence` of the last collective that the rank made in each group, where that is known."""
    all_p2p: set[ProcessGroup] = field(default_factory=set)
    """Groups in which the file holds every Send and Recv that it made."""


AnyRankFile = TypeVar("AnyRankFile", bound=RankFile)


def collectives_by_group(
    ranks: Sequence[AnyRankFile],
) -> dict[ProcessGroup, dict[AnyRankFile, list[TorchCall]]]:
    """The collectives of every member that has a file, for each group that has any."""
    held: dict[ProcessGroup, dict[AnyRankFile, list[TorchCall]]] = defaultdict(lambda: defaultdict(list))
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
