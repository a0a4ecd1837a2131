"""One library call on one rank, with its buffers placed in the rank's pool."""

from typing import NamedTuple

from rayreplay.collectives import DataType, Func, Op


class Uneven(NamedTuple):
    """AllToAllv's four arrays: in elements, indexed by comm_rank."""

    send_counts: tuple[int, ...]
    send_displs: tuple[int, ...]
    recv_counts: tuple[int, ...]
    recv_displs: tuple[int, ...]


class Task(NamedTuple):
    func: Func
    count: int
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
