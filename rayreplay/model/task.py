"""One library call on one rank, with its buffers placed in the rank's pool."""

from typing import NamedTuple

from rayreplay.collectives import FACTS, ITEM_BYTES, DataType, Func, Op


class Uneven(NamedTuple):
    """AllToAllv's four arrays: in elements, indexed by comm_rank."""

    send_counts: tuple[int, ...]
    send_displs: tuple[int, ...]
    recv_counts: tuple[int, ...]
    recv_displs: tuple[int, ...]


class Task(NamedTuple):
    func: Func
    count: int  # type: ignore[assignment]  # the library's word, though tuples have a method of that name
    datatype: DataType
    op: Op
    """`Op.sum` where the function does not reduce."""
    root: int
    """The root or the peer, as a comm_rank; 0 where unused."""
    comm: int
    comm_rank: int
    nranks: int
    tag: int
    """The operation's number within its group call: equal on all its ranks. It varies the data."""
    send: int
    """Byte offset of the send buffer in the pool; -1 if the call has none on this rank."""
    recv: int
    """The same for the receive buffer. In place, the two overlap by the function's rule."""
    in_place: bool = False
    scalar_on_device: bool = False
    uneven: Uneven | None = None
    grouped: bool = False
    """The job made the call inside a group. RCCL may then choose another algorithm, even for one call."""


def as_transfers(task: Task) -> list[Task]:
    """An AllToAll, AllToAllv, Gather or Scatter as the Send and Recv group that the libraries make of it."""
    facts, item_bytes = FACTS[task.func], int(ITEM_BYTES[task.datatype])
    at_root = task.comm_rank == task.root
    transfers = []
    for peer in range(task.nranks):
        if task.uneven:
            send_count, send_at, recv_count, recv_at = (values[peer] for values in task.uneven)
        else:
            send_count = recv_count = task.count
            send_at, recv_at = peer * task.count * facts.wide_send, peer * task.count * facts.wide_recv
        transfer = task._replace(root=peer, send=-1, recv=-1, in_place=False, uneven=None)
        if (at_root or not facts.root_sends) and (peer == task.root or not facts.root_receives):
            offset = task.send + send_at * item_bytes
            transfers.append(transfer._replace(func=Func.Send, count=send_count, send=offset))
        if (at_root or not facts.root_receives) and (peer == task.root or not facts.root_sends):
            offset = task.recv + recv_at * item_bytes
            transfers.append(transfer._replace(func=Func.Recv, count=recv_count, recv=offset))
    return transfers
