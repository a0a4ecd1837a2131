"""Which records are calls that really ran, in what order, and in which groups."""

import numpy as np

from rayreplay.collectives import ITEM_BYTES
from rayreplay.columns.arrays import by_key, largest, marked
from rayreplay.errors import InputError
from rayreplay.readers.rccl_recorder.records import CallType, RecorderFile, communicates, launched
from rayreplay.readers.remarks import Remark, Remarks

_SIMULATED = Remark("simulated-group", "Left out {calls} of simulated groups, which never ran.")
_UNLAUNCHED = Remark("unlaunched-graph", "Left out {calls} captured in graphs that were never launched.")
_LAUNCHED = Remark(
    "assumed-graph-order",
    "RCCL records a graph's calls as it runs, in no fixed order. For {calls}, each launch is taken to "
    "repeat the captured calls and groups, at the place of its first record.",
)
_DIRECT = Remark(
    "direct-algorithm-messages",
    "Left out {calls} to Send and Recv that RCCL's direct AllGather or ReduceScatter made for itself.",
)
_UNCAPTURED = "is from the launch of a graph whose capture is not in the file"


def order_calls(records: RecorderFile, remarks: Remarks) -> tuple[np.ndarray, ...]:
    """For each call that ran, in order: its row, its group, and the row at which it ran.

    The two rows differ for a call in a graph. A group is negative where the file does not show it.
    """
    rows = records.rows
    groups, simulated = _groups(rows)
    keep = communicates(rows)
    for remark, unwanted in ((_SIMULATED, keep & simulated), (_DIRECT, _direct_messages(rows, groups))):
        if unwanted.any():
            remarks.count(remark, records.file, int(rows["line"][unwanted][0]), calls=int(unwanted.sum()))
        keep &= ~unwanted
    return _expand_graphs(records, keep & ~_bcast_repeats(rows), groups, remarks)


def _groups(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each record's outermost group, numbered by its first row, and whether that was only simulated."""
    groups = np.arange(len(rows))
    step = (rows["type"] == CallType.GroupStart).astype(np.int64)
    step -= np.isin(rows["type"], (CallType.GroupEnd, CallType.GroupSimulatedEnd))
    # The text form's braces do not say which thread wrote them, so all threads are read as one. If that
    # puts two threads' calls in one group, no group of the file can be trusted.
    anonymous = (rows["tid"][step != 0] == 0).any()
    threads = np.where(launched(rows), -1, 0 if anonymous else rows["tid"])
    for _, own in by_key(threads.astype(np.uint64), np.arange(len(rows))):
        depth = np.cumsum(step[own])
        depth -= np.minimum(np.minimum.accumulate(depth), 0)  # An end without a start does nothing.
        opens = np.concatenate([[True], depth[:-1] == 0])
        groups[own] = np.maximum.accumulate(np.where(opens, own, 0))
    last = largest(np.arange(len(rows)), groups, len(rows))
    simulated = rows["type"][last[groups]] == CallType.GroupSimulatedEnd
    if anonymous:
        calls = np.flatnonzero(communicates(rows) & ~launched(rows))
        mixed = (np.diff(groups[calls]) == 0) & (np.diff(rows["tid"][calls]) != 0)
        if mixed.any():
            groups[:] = -1
    return groups, simulated


def _calls_by_thread(rows: np.ndarray) -> np.ndarray:
    calls = np.flatnonzero(communicates(rows) & ~launched(rows))
    return calls[np.argsort(rows["tid"][calls], kind="stable")]


def _bcast_repeats(rows: np.ndarray) -> np.ndarray:
    """Marks the Broadcast after a Bcast: `ncclBcast` calls `ncclBroadcast`, and both write a record."""
    calls = _calls_by_thread(rows)
    same = (rows["type"][calls[:-1]] == CallType.Bcast) & (rows["type"][calls[1:]] == CallType.Broadcast)
    for name in ("tid", "comm", "recvbuff", "count", "root"):
        same &= rows[name][calls[:-1]] == rows[name][calls[1:]]
    return marked(calls[1:][same], len(rows))


def _direct_messages(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Marks the messages that RCCL's direct algorithm makes for itself.

    On two ranks they look like `AllGather, Send, Recv, Send, Recv`, all with the collective's count, and
    with its send buffer in the first Send. In place, the pair for the rank itself is left out.
    """
    calls = _calls_by_thread(rows)
    types = rows["type"][calls]
    direct = np.zeros(len(rows), bool)
    may_be_direct = np.isin(types[:-1], (CallType.AllGather, CallType.ReduceScatter))
    for place in np.flatnonzero(may_be_direct & (types[1:] == CallType.Send)):
        call = rows[calls[place]]
        nranks, count = int(call["nranks"]), int(call["count"])
        shift = int(call["sendbuff"]) - int(call["recvbuff"])
        own_block = int(call["rank"]) * count * int(ITEM_BYTES[call["datatype"]])
        in_place = call["type"] == CallType.AllGather and shift == own_block
        following = calls[place + 1 : place + 1 + 2 * (nranks - in_place)]
        messages = rows[following]
        if (
            len(following) == 2 * (nranks - in_place) > 0
            and messages["recvbuff"][0] == call["sendbuff"]  # A Send's buffer is recorded as `recvbuff`.
            and (messages["type"].reshape(-1, 2) == (CallType.Send, CallType.Recv)).all()
            and (messages["count"] == count).all()
            and (messages["comm"] == call["comm"]).all()
            and np.ptp(groups[following]) == 0
        ):
            direct[following] = True
    return direct


def _expand_graphs(
    records: RecorderFile, keep: np.ndarray, groups: np.ndarray, remarks: Remarks
) -> tuple[np.ndarray, ...]:
    """A call that is captured in a graph does not run at capture. It runs at each launch of the graph."""
    rows = records.rows
    launches = launched(rows)
    in_graph = communicates(rows) & (launches | (rows["captured"] == 1))
    eager = np.flatnonzero(keep & ~in_graph)
    places, calls, numbers = [eager], [eager], [groups[eager]]
    members = np.flatnonzero(in_graph)
    for _, graph in by_key(rows["graph"][members], members):
        captured, repeats = graph[~launches[graph]], graph[launches[graph]]
        if not len(captured):
            raise InputError(f"{records.file}:{rows['line'][graph[0]]}: this record {_UNCAPTURED}.")
        # The text form omits some Broadcasts after a Bcast, so count a launch's records without them.
        counted = rows["type"][captured] != CallType.Broadcast
        if counted.any():
            repeats = repeats[rows["type"][repeats] != CallType.Broadcast]
        starts = repeats[:: counted.sum() or len(captured)]
        body = captured[keep[captured]]
        if len(body):
            remark = _LAUNCHED if len(starts) else _UNLAUNCHED
            made = len(body) * max(len(starts), 1)
            remarks.count(remark, records.file, int(rows["line"][body[0]]), calls=made)
        places.append(np.repeat(starts, len(body)))
        calls.append(np.tile(body, len(starts)))
        numbers.append(np.where(groups[calls[-1]] < 0, -1, groups[calls[-1]] + (1 + places[-1]) * len(rows)))
    order = np.argsort(np.concatenate(places), kind="stable")
    return tuple(np.concatenate(parts)[order] for parts in (calls, numbers, places))
