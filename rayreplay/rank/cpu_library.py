"""The collective library of the cpu backend: NumPy buffers really travel, and are really reduced.

Like the real library it matches calls by their order and knows nothing of the plan. It shares no
arithmetic with the checker.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from rayreplay.collectives import FACTS, ITEM_BYTES, Func, Op
from rayreplay.model.task import Task
from rayreplay.rank.contract import Membership, Post, Transport
from rayreplay.rank.data import Fp8, numpy_dtype, premul_scalar

_COMBINE = {Op.prod: np.multiply, Op.max: np.maximum, Op.min: np.minimum}


class CpuLibrary:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.fp8: Fp8 = "ocp"
        self._ids: dict[int, bytes] = {}
        self._made: Counter[Hashable] = Counter()

    def connect(self, membership: Membership) -> None:
        self._ids[membership.comm] = membership.unique_id

    def enqueue(self, task: Task) -> Post:
        """Take the task's place in the order of its communicator's calls."""
        channel: Hashable = self._ids[task.comm]
        if FACTS[task.func].p2p:
            receives = task.func == Func.Recv
            pair = (task.root, task.comm_rank) if receives else (task.comm_rank, task.root)
            channel, parties, party = (channel, *pair), 2, int(receives)
            signature: Hashable = (task.count, int(task.datatype))
        else:
            parties, party = task.nranks, task.comm_rank
            signature = (int(task.func), task.count, int(task.datatype), int(task.op), task.root)
        self._made[channel, party] += 1
        return Post((channel, self._made[channel, party]), signature, parties, party, None)

    def run(self, group: Sequence[Task], posts: Sequence[Post], pool: np.ndarray) -> None:
        """Carry out one group, whose tasks have been enqueued."""
        loaded = [
            post._replace(payload=self._outgoing(task, pool)) for task, post in zip(group, posts, strict=True)
        ]
        for task, payloads in zip(group, self._transport.exchange(loaded), strict=True):
            if task.func != Func.Send and (not FACTS[task.func].root_receives or task.comm_rank == task.root):
                result = self._incoming(task, payloads)
                pool[task.recv : task.recv + len(result)] = result

    def _outgoing(self, task: Task, pool: np.ndarray) -> np.ndarray | None:
        facts = FACTS[task.func]
        if task.func == Func.Recv or (facts.root_sends and task.comm_rank != task.root):
            return None
        size_bytes = task.count * int(ITEM_BYTES[task.datatype]) * (task.nranks if facts.wide_send else 1)
        payload = pool[task.send : task.send + size_bytes].copy()
        values = payload.view(numpy_dtype(task.datatype, self.fp8))
        with np.errstate(all="ignore"):
            if task.op == Op.premulsum:
                values *= np.frombuffer(premul_scalar(task.datatype, task.comm_rank, self.fp8), values.dtype)
            elif task.op == Op.avg and values.dtype.kind not in "iu":
                values *= np.array(1 / task.nranks, values.dtype)
        return payload

    def _incoming(self, task: Task, payloads: list[np.ndarray]) -> np.ndarray:
        facts = FACTS[task.func]
        if facts.wide_send:
            block = task.count * int(ITEM_BYTES[task.datatype])
            payloads = [payload[task.comm_rank * block :][:block] for payload in payloads]
        if not facts.reduces:
            return np.concatenate(payloads)
        dtype = numpy_dtype(task.datatype, self.fp8)
        with np.errstate(all="ignore"):
            total = functools.reduce(_COMBINE.get(task.op, np.add), (part.view(dtype) for part in payloads))
        if task.op == Op.avg and dtype.kind in "iu":
            total = _divide_toward_zero(total, task.nranks)
        return total.view(np.uint8)


def _divide_toward_zero(values: np.ndarray, divisor: int) -> np.ndarray:
    wide = values.astype(np.int64 if values.dtype.kind == "i" else np.uint64)
    return ((wide - np.fmod(wide, divisor)) // divisor).astype(values.dtype)
