"""A job as its program sees it: communicators, and the calls that each rank makes on them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rayreplay.collectives import FACTS, DataType, Func, Op


class Call(NamedTuple):
    """One library call. As in NCCL's log, it has a `root` and an `op` whether or not it uses them."""

    func: Func = Func.AllReduce
    count: int = 1024
    comm: int = 0
    """An index into the job's `comms`."""
    root: int = 0
    """The root or the peer, as a rank of the communicator."""
    datatype: DataType = DataType.float32
    op: Op = Op.sum
    in_place: bool = False
    stream: int = 0
    columns: dict | None = None
    """Further columns of the call's task, such as `send_counts`. Only tables hold them; logs do not."""
    loss: dict | None = None
    """Set by `lost`: the call was made, but its line cannot be read. Only `to_job` acts on it."""
    skipped: str | None = None
    """Why a plan skips the call, for `tests.replays`, which states its plans instead of matching calls."""

    @property
    def is_p2p(self):
        return FACTS[self.func].p2p


def call(func, count=8, comm=0, *, datatype="float32", op="sum", **more):
    """A `Call` from names: `call("Broadcast", 16, root=3)`. Unknown keywords become its `columns`."""
    fields = {name: more.pop(name) for name in ("root", "in_place", "stream") if name in more}
    return Call(Func[func], count, comm, datatype=DataType[datatype], op=Op[op], columns=more, **fields)


def all_reduce(count=8, comm=0, **more):
    return call("AllReduce", count, comm, **more)


def send(peer, count=8, comm=0, **more):
    return call("Send", count, comm, root=peer, **more)


def recv(peer, count=8, comm=0, **more):
    return call("Recv", count, comm, root=peer, **more)


def lost(made, **loss):
    """The call, with its line torn. `to_job` writes a row of losses in place of its task.

    Keywords set that row's columns: `comm=None` is a line torn before it named its communicator.
    """
    return made._replace(loss=loss)


class Comm(NamedTuple):
    ranks: tuple[int, ...]
    split: int = 0
    """Which ncclCommSplit of the world made it, from 1. With 0 it has a unique id of its own."""
    color: int = 0


class GroupCall(NamedTuple):
    """The groups that complete together. A group is a rank's calls from ncclGroupStart to ncclGroupEnd.

    `job_of` cannot know which groups complete together, so it makes one of these, unnamed, for each group.
    """

    name: str | None
    groups: dict[int, tuple[Call, ...]]
    """By global rank."""


class Fault(NamedTuple):
    kind: str
    culprit: int


@dataclass
class Job:
    size: int
    comms: list[Comm]
    group_calls: list[GroupCall] = field(default_factory=list)
    """Each rank makes its groups in this order."""
    absent: frozenset[int] = frozenset()
    """Ranks that left no log."""
    fault: Fault | None = None

    @property
    def tasks(self):
        """How many calls the ranks make in all."""
        return sum(len(group) for _, group in self.groups())

    @property
    def members(self):
        return [comm.ranks for comm in self.comms]

    def groups(self):
        """(rank, group) for every group."""
        for group_call in self.group_calls:
            yield from group_call.groups.items()

    def scripts(self):
        """A copy of what each rank calls, to edit and hand to `job_of`."""
        scripts = [None if rank in self.absent else [] for rank in range(self.size)]
        for rank, group in self.groups():
            scripts[rank].append(list(group))
        return scripts

    def add(self, name, groups, comm=0):
        """Append a group call. `groups` has each member's calls, by its rank in `comm`."""
        ranks = self.comms[comm].ranks
        self.group_calls.append(GroupCall(name, {ranks[at]: tuple(calls) for at, calls in groups.items()}))
        return self

    def collective(self, *calls):
        """Every member of the calls' communicator makes them, in one group."""
        first = calls[0]
        members = range(len(self.comms[first.comm].ranks))
        return self.add(first.func.name, dict.fromkeys(members, calls), first.comm)

    def ring(self, count, datatype="float32"):
        """Every rank sends to the next one and receives from the one before."""
        groups = {
            rank: [
                send((rank + 1) % self.size, count, datatype=datatype),
                recv((rank - 1) % self.size, count, datatype=datatype),
            ]
            for rank in range(self.size)
        }
        return self.add("Send/Recv", groups)


def world(size, *subsets):
    """A job with no calls yet. Communicator 0 has all ranks, and `subsets` are the members of the rest."""
    return Job(size, [Comm(tuple(ranks)) for ranks in (range(size), *subsets)])


def job_of(scripts, comms=None):
    """A job from one script for each rank. `comms` lists each communicator's ranks; by default, the world.

    A script is a list of calls, in which an inner list is a group. None is a rank with no log.

        job_of([[all_reduce(), [send(1), recv(1)]], [all_reduce(), [send(0), recv(0)]]])
    """
    return Job(
        size=len(scripts),
        comms=[Comm(tuple(ranks)) for ranks in comms or [range(len(scripts))]],
        group_calls=[
            GroupCall(None, {rank: tuple(item) if isinstance(item, list) else (item,)})
            for rank, script in enumerate(scripts)
            for item in script or ()
        ],
        absent=frozenset(rank for rank, script in enumerate(scripts) if script is None),
    )
