"""Which data belongs where in one task's buffers, before the call and after it."""

from itertools import pairwise
from typing import NamedTuple

from rayreplay.collectives import FACTS, ITEM_BYTES, Func
from rayreplay.model.task import Task, Uneven
from rayreplay.rank.data.elements import ALL_BITS, Fp8
from rayreplay.rank.data.numpy_kernels import mix
from rayreplay.rank.data.patterns import reduction
from rayreplay.rank.data.table import DataPattern, Region

_NOISE = DataPattern()
# Stand-ins for a stream's source or target, beyond any comm_rank.
_EVERYONE = (1 << 32) - 1
_NOBODY = (1 << 32) - 2


class BufferContents(NamedTuple):
    before: list[Region]
    after: list[Region]
    weak: bool


class _Streams:
    """Places parts of a task's streams of data. Each rank derives a stream's key from its two ends alone."""

    def __init__(self, task: Task) -> None:
        self._item_bytes = int(ITEM_BYTES[task.datatype])
        # Inverted, or it would cancel against the salt of the same two numbers.
        self._key = mix(ALL_BITS ^ (int(task.comm) % (1 << 32) << 32 | int(task.tag)))

    def region(
        self, buffer: int, count: int, source: int, target: int = _EVERYONE, *, at: int = 0, start: int = 0
    ) -> Region:
        """`count` elements of the stream, from its element `start`, put `at` elements into a buffer."""
        item = self._item_bytes
        key = self._key ^ (source << 32 | target)
        return Region(buffer + at * item, count * item, start * item, key, item, 0, _NOISE)


class _Parts(NamedTuple):
    sent: list[Region]
    received: list[Region]
    untouched: list[Region]
    weak: bool = False


def layout(task: Task, fp8: Fp8) -> BufferContents:
    """The regions to fill and those to check. Neither list has an empty region, or two that overlap."""
    streams = _Streams(task)
    if task.uneven is not None:
        parts = _uneven(task, task.uneven, streams)
    elif FACTS[task.func].reduces:
        parts = _reduced(task, streams, fp8)
    else:
        parts = _copied(task, streams)
    outputs = [region._replace(poison=1) for region in parts.received] + parts.untouched
    if task.in_place and parts.sent:
        # By every in-place rule, an output block lies wholly inside the input or wholly outside.
        (sent,) = parts.sent
        outputs = [region for region in outputs if not 0 <= region.offset - sent.offset < sent.size]
    before = [region for region in parts.sent + outputs if region.size]
    after = sorted(region for region in parts.received + parts.untouched if region.size)
    return BufferContents(before, after, parts.weak)


def _reduced(task: Task, streams: _Streams, fp8: Fp8) -> _Parts:
    facts, count, rank = FACTS[task.func], task.count, task.comm_rank
    own, result, enough = reduction(task.datatype, task.op, rank, task.nranks, fp8)
    blocks, start = (task.nranks, rank * count) if facts.wide_send else (1, 0)
    sent = streams.region(task.send, blocks * count, _EVERYONE)._replace(pattern=own)
    weak = 0 < count < enough
    if facts.root_receives and rank != task.root:
        bystander = sent if task.in_place else streams.region(task.recv, count, _NOBODY, rank)
        return _Parts([sent], [], [bystander], weak)
    received = streams.region(task.recv, count, _EVERYONE, start=start)._replace(pattern=result)
    return _Parts([sent], [received], [], weak)


def _copied(task: Task, streams: _Streams) -> _Parts:
    facts, count, rank = FACTS[task.func], task.count, task.comm_rank
    if task.func == Func.Send:
        return _Parts([streams.region(task.send, count, rank, task.root)], [], [])
    if task.func == Func.Recv:
        return _Parts([], [streams.region(task.recv, count, task.root, rank)], [])

    blocks, start = (task.nranks, rank * count) if facts.wide_send else (1, 0)
    parts = _Parts([], [], [])
    if rank == task.root or not facts.root_sends:
        parts.sent.append(streams.region(task.send, blocks * count, rank))
    if rank == task.root or not facts.root_receives:
        for block, source in enumerate(range(task.nranks) if facts.wide_recv else [task.root]):
            parts.received.append(streams.region(task.recv, count, source, at=block * count, start=start))
    return parts


def _uneven(task: Task, uneven: Uneven, streams: _Streams) -> _Parts:
    rank = task.comm_rank
    parts = _Parts([], [], [])
    for at, count, peer in _blocks(uneven.send_displs, uneven.send_counts):
        parts.sent.append(streams.region(task.send, count, rank, peer, at=at))
    end = 0
    for at, count, peer in _blocks(uneven.recv_displs, uneven.recv_counts):
        parts.untouched.append(streams.region(task.recv, at - end, _NOBODY, rank, at=end, start=end))
        parts.received.append(streams.region(task.recv, count, peer, rank, at=at))
        end = at + count
    return parts


def _blocks(displs: tuple[int, ...], counts: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """The displacement, count and peer of each block that is not empty, in the buffer's order."""
    blocks = sorted((displs[peer], count, peer) for peer, count in enumerate(counts) if count)
    for (at, count, peer), (next_at, _, next_peer) in pairwise(blocks):
        if at + count > next_at:
            # A receiver does not know its sender's displacements, so each pair has data of its own.
            raise ValueError(f"AllToAllv's blocks for ranks {peer} and {next_peer} overlap")
    return blocks
