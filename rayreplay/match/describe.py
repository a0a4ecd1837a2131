"""The table of group calls: each one's name, arguments and size."""

import numpy as np
import pyarrow as pa

from rayreplay.collectives import ITEM_BYTES, P2P, Func, bus_factor, size_bytes
from rayreplay.columns.arrays import changes, marked, pair, runs, sort_order
from rayreplay.columns.tables import array, make_table
from rayreplay.match.patterns import FEWEST_WITHOUT_SELF
from rayreplay.model.plan import GROUP_CALLS

_NAMES = [*(func.name for func in Func), "Send/Recv", "Group"]
_MESSAGES, _MIXTURE = len(Func), len(Func) + 1


def describe(tasks: pa.Table, like: pa.Table) -> pa.Table:
    """A row for each `call` among the tasks. `step` and `skipped` come from that call's row in `like`."""
    if not len(tasks):
        return GROUP_CALLS.empty_table()
    calls = _TasksByCall(tasks)
    listed = array(like, "call")
    order = sort_order(listed)
    like = like.select(["call", "step", "skipped"]).take(order[np.searchsorted(listed[order], calls.numbers)])

    func, count, datatype, nranks = (calls.column(name) for name in ("func", "count", "datatype", "nranks"))
    p2p = P2P[func]
    comm, common_count, common_type = (calls.common(calls.column(n)) for n in ("comm", "count", "datatype"))
    members = np.where(comm >= 0, nranks[calls.starts], calls.parts)
    name = calls.common(np.where(p2p, _MESSAGES, func))
    name[name < 0] = _MIXTURE
    root = calls.common(np.where(p2p, -1, calls.column("root")))
    size, factor = _traffic(calls, func, size_bytes(func, count, datatype, nranks), bus_factor(func, nranks))

    shaped = np.zeros(calls.size, bool)
    if (candidates := (name == _MESSAGES) & (comm >= 0) & (common_type >= 0)).any():
        pattern, pattern_root = _patterns(calls, func, members, even=common_count >= 0)
        shaped = candidates & (pattern >= 0)
        name[shaped], root[shaped] = pattern[shaped], pattern_root[shaped]
        factor[shaped] = bus_factor(name[shaped], members[shaped])
        even = shaped & (name != Func.AllToAllv)
        size[even] = common_count[even] * ITEM_BYTES[common_type[even]] * members[even]

    in_place = calls.common(np.where(tasks["in_place"].is_valid(), array(tasks, "in_place"), -1)[calls.order])
    columns = {
        "call": calls.numbers,
        "step": like["step"],
        "name": pa.DictionaryArray.from_arrays(pa.array(name.astype(np.int32)), _NAMES),
        "pattern": shaped & (calls.parts == members) & np.asarray(like["skipped"].is_null()),
        "comm": comm,
        "nranks": members,
        "tasks": np.diff(calls.starts, append=len(tasks)),
        "count": common_count,
        "datatype": common_type,
        "op": calls.common(calls.column("op")),
        "root": root,
        "in_place": pa.array(in_place > 0, mask=in_place < 0),
        "size_bytes": size,
        "bus_factor": factor,
        "skipped": like["skipped"],
        **{name: calls.first_known(name) for name in ("op_count", "algorithm", "protocol", "file", "line")},
    }
    if tasks["recorded_us"].null_count < len(tasks):
        longest = np.maximum.reduceat(calls.column("recorded_us"), calls.starts)
        columns["recorded_us"] = pa.array(longest, mask=longest < 0)
    return make_table(GROUP_CALLS, columns)


class _TasksByCall:
    """The tasks in order of call, then rank. A part is one rank's tasks in one call."""

    def __init__(self, tasks: pa.Table) -> None:
        self._tasks = tasks
        call, rank = array(tasks, "call"), array(tasks, "rank")
        self.order = sort_order(pair(call, rank))
        opens_call = changes(call[self.order])
        opens_part = opens_call | changes(rank[self.order])
        self.starts, self.part_starts = np.flatnonzero(opens_call), np.flatnonzero(opens_part)
        self.size = len(self.starts)
        self.numbers = call[self.order[self.starts]]
        self.of_task = runs(opens_call)
        self.of_part = self.of_task[self.part_starts]
        self.first_part = np.flatnonzero(opens_call[self.part_starts])
        self.parts = np.diff(self.first_part, append=len(self.part_starts))

    def column(self, name: str) -> np.ndarray:
        return array(self._tasks, name)[self.order]

    def common(self, values: np.ndarray) -> np.ndarray:
        """By call: the value that all its tasks have, or -1."""
        common = values[self.starts].astype(np.int64)
        differs = changes(values)
        differs[self.starts] = False
        common[self.of_task[differs]] = -1
        return common

    def first_known(self, name: str) -> pa.ChunkedArray:
        column, first = self._tasks[name], self.starts
        if 0 < column.null_count < len(column):
            known = np.flatnonzero(np.asarray(column.is_valid())[self.order])
            first = first.copy()
            leading = known[changes(self.of_task[known])]
            first[self.of_task[leading]] = leading
        return column.take(self.order[first])

    def part_sums(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.int64) if values.dtype == bool else values
        return values if len(self.part_starts) == len(values) else np.add.reduceat(values, self.part_starts)

    def count_parts(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_part[mask], minlength=self.size)


def _traffic(
    calls: _TasksByCall, func: np.ndarray, size: np.ndarray, factor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Size and bus factor of each call's busiest rank. What a rank sends and receives moves at once."""
    p2p = P2P[func]
    sent, received = (calls.part_sums(size * (func == way)) for way in (Func.Send, Func.Recv))
    messages = np.maximum(sent, received)
    total = calls.part_sums(size * ~p2p) + messages
    on_bus = calls.part_sums(size * factor * ~p2p) + messages
    largest = np.maximum.reduceat(total, calls.first_part)
    lowest, highest = (extreme.reduceat(factor, calls.starts) for extreme in (np.minimum, np.maximum))
    weighted = np.maximum.reduceat(on_bus, calls.first_part) / np.maximum(largest, 1)
    return largest, np.where(lowest == highest, highest, weighted)


def _patterns(
    calls: _TasksByCall, func: np.ndarray, nranks: np.ndarray, *, even: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By call: the collective that its messages would form, or -1, and its root.

    Among 4 ranks, 3 Sends and 3 Recvs on each are an all-to-all. 3 Sends on one and a Recv on each of the
    others are a scatter. `even` is by call: all its messages have one count.
    """
    comm_rank, peer = calls.column("comm_rank"), np.maximum(calls.column("root"), 0)
    receives, to_self = func == Func.Recv, peer == comm_rank
    sends, receipts = (calls.part_sums(way & ~to_self) for way in (~receives, receives))
    self_sends, self_receipts = (calls.part_sums(way & to_self) for way in (~receives, receives))
    selves, others = self_sends + self_receipts, nranks[calls.of_part] - 1
    whole = (self_sends == self_receipts) & (selves <= 2)
    whole &= others + 1 >= np.where(selves > 0, 2, FEWEST_WITHOUT_SELF)
    pattern, root = np.full((2, calls.size), -1)
    part = runs(marked(calls.part_starts, len(func)))
    at_once = ~marked(calls.of_task[changes(calls.column("group")) & ~changes(part)], calls.size)

    exchanges = calls.count_parts(whole & (sends == others) & (receipts == others)) == calls.parts
    exchanges &= calls.count_parts(selves > 0) % calls.parts == 0
    pattern[exchanges] = np.where(even, Func.AllToAll, Func.AllToAllv)[exchanges]
    # Some libraries leave out an all-to-all-v's empty transfers. A ring or a chain has fewer peers than this.
    transfers = np.bincount(calls.of_part, sends, calls.size)
    dense = (2 * transfers >= nranks * (nranks - 1)) & (calls.count_parts(whole) == nranks)
    dense &= (transfers > 2 * nranks) | (calls.count_parts(selves > 0) > 0)
    pattern[dense & ~exchanges & ~even & at_once] = Func.AllToAllv
    for rooted, outward, inward in (Func.Scatter, sends, receipts), (Func.Gather, receipts, sends):
        roots = whole & (outward == others) & (inward == 0)
        leaves = (outward == 0) & (inward == 1) & (selves == 0)
        found = even & (calls.count_parts(roots) == 1) & (calls.count_parts(leaves) == calls.parts - 1)
        roots &= found[calls.of_part]
        pattern[found], root[calls.of_part[roots]] = rooted, comm_rank[calls.part_starts[roots]]

    # The counts above could also be met by two messages to one peer and none to another.
    subset = np.flatnonzero(pattern[calls.of_task] >= 0)
    queues = pair(part[subset], 2 * peer[subset] + receives[subset])
    order = sort_order(queues)
    pattern[calls.of_task[subset[order[~changes(queues[order])]]]] = -1
    return pattern, root
