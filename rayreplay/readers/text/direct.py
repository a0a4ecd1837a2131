"""RCCL's direct AllGather and ReduceScatter, which log the library's steps and not the job's call.

    RCCL DIRECT ALLGATHER, Send, Recv, Send, Recv, ...                       is one AllGather
    RCCL DIRECT REDUCE-SCATTER, Send, Recv, Send, Recv, ..., ReduceScatter   is one ReduceScatter
    RCCL DIRECT REDUCE-SCATTER, ReduceScatter, ReduceScatter                 is one too, in newer builds

The first line of each is its announcement. A log may lack it, since it does not belong to the subsystem COLL.
"""

from dataclasses import replace

import numpy as np

from rayreplay.collectives import ITEM_BYTES, P2P, Func
from rayreplay.columns.arrays import changes, coverage, first_rows, marked, runs, sort_order
from rayreplay.columns.relations import latest, number
from rayreplay.readers.text.messages import MessageKind, MessageTable
from rayreplay.readers.text.records import MessageRecords, ResolvedCalls
from rayreplay.readers.text.screening import ReaderFindings

_FEWEST_RANKS = 8  # RCCL chooses the direct AllGather only on whole nodes


def restore_direct_collectives(
    calls: ResolvedCalls, messages: MessageTable, findings: ReaderFindings
) -> ResolvedCalls:
    """The calls as the job made them."""
    gathers = messages.of(MessageKind.DIRECT_ALL_GATHER)
    scatters = messages.of(MessageKind.DIRECT_REDUCE_SCATTER)
    if not (len(gathers) or len(scatters) or (calls.task >= 0).any()):  # only RCCL prints `task`
        return calls
    calls = _join_all_gather_messages(calls, gathers, findings)
    calls = _drop_reduce_scatter_messages(calls, scatters, findings)
    return _drop_staging_reduce_scatters(calls, scatters, findings)


def _announced(calls: ResolvedCalls, announcements: MessageRecords) -> np.ndarray:
    """Which calls are their thread's first after an announcement."""
    threads = [announcements.process, announcements.tid]
    last = latest([calls.process, calls.tid], calls.position, threads, announcements.position)
    rows = np.flatnonzero(last >= 0)
    return marked(rows[np.unique(last[rows], return_index=True)[1]], len(calls))


def _join_all_gather_messages(
    calls: ResolvedCalls, announcements: MessageRecords, findings: ReaderFindings
) -> ResolvedCalls:
    """Each rank sends one buffer to all, and receives the block of peer `p` at `recvbuff + p * block`."""
    if not P2P[calls.func].any():
        return calls
    order = sort_order(calls.handle)
    announced = _announced(calls, announcements)[order]
    task, p2p = calls.task[order], P2P[calls.func[order]]
    opens = changes(calls.handle[order], p2p, calls.count[order], calls.datatype[order])
    opens |= announced | ((task >= 0) & (task <= np.roll(task, 1)))  # `task` starts again in each group
    run, starts = runs(opens), np.flatnonzero(opens)
    lengths, nranks = np.diff(starts, append=len(order)), calls.nranks[order[starts]]
    # In place, a rank has no messages to itself.
    whole = (lengths == 2 * nranks) | (lengths == 2 * nranks - 2)
    likely = whole & (nranks >= _FEWEST_RANKS) & (task[starts] >= 0)
    rows = np.flatnonzero(p2p & (announced[starts] | likely)[run])
    if not len(rows):
        return calls

    parts, opens = calls.take(order[rows]), opens[rows]
    run, starts = runs(opens), np.flatnonzero(opens)
    sends = parts.func == Func.Send
    block_bytes = parts.count * ITEM_BYTES[parts.datatype]
    # A Send's buffer is printed as `recvbuff`.
    address = parts.recvbuff - np.where(sends, 0, parts.root * block_bytes).astype(np.uint64)
    buffers = np.zeros((2, len(starts)), np.uint64)
    buffers[sends.astype(int), run] = address
    fits = (address == buffers[sends.astype(int), run]) & (block_bytes > 0)
    direct = np.logical_and.reduceat(fits, starts)
    direct &= announced[rows[starts]] | (2 * np.add.reduceat(sends.astype(int), starts) == np.bincount(run))

    first = order[rows[starts[direct]]]
    columns = {name: getattr(calls, name).copy() for name in ("func", "sendbuff", "recvbuff")}
    columns["func"][first] = Func.AllGather
    columns["recvbuff"][first], columns["sendbuff"][first] = buffers[:, direct]
    message = "Read {calls} to AllGather from the Send and Recv calls by which RCCL carries them out."
    findings.add("direct-all-gather", calls, marked(first, len(calls)), message)
    dropped = marked(order[rows[direct[run] & ~opens]], len(calls))
    # With CALL lines, the messages stand in a group of the library's own.
    kept = np.flatnonzero(~dropped)
    groups, sizes = np.unique(calls.group[kept], return_counts=True)
    alone = first[(calls.group[first] >= 0) & np.isin(calls.group[first], groups[sizes == 1])]
    columns["group"] = np.where(marked(alone, len(calls)), calls.position, calls.group)
    return replace(calls, **columns).take(kept)


def _drop_reduce_scatter_messages(
    calls: ResolvedCalls, announcements: MessageRecords, findings: ReaderFindings
) -> ResolvedCalls:
    """On 2 ranks the log shows `Send Recv Send Recv ReduceScatter`, all with one count and datatype.

    A job could make those five calls itself, so the announcement or the buffers have to confirm it.
    """
    last, p2p = calls.func == Func.ReduceScatter, P2P[calls.func]
    if not (last.any() and p2p.any()):
        return calls
    order = sort_order(calls.handle)
    ends = np.flatnonzero(last[order])
    # Count the Send and Recv calls that directly precede each ReduceScatter and have its arguments.
    alike = number(calls.handle, calls.count, calls.datatype)[order]
    joins = p2p[order] & (alike == np.append(alike[1:], -1))
    others = np.append(-1, np.flatnonzero(~joins))
    starts = ends - 2 * calls.nranks[order[ends]]
    whole = others[np.searchsorted(others, ends) - 1] < starts
    starts, ends = starts[whole], ends[whole]
    direct = _announced(calls, announcements)[order[starts]]
    direct |= _sends_last_block(calls.take(order[ends - 2]), calls.take(order[ends]))
    starts, ends = starts[direct], ends[direct]
    dropped = np.zeros(len(order), bool)
    dropped[order] = coverage(starts, ends, len(order)) > 0
    task = calls.task.copy()
    task[order[ends]] = task[order[starts]]
    message = (
        "Left out {calls} to Send and Recv that carry out RCCL's direct ReduceScatter. The library logs "
        "the ReduceScatter as well, and that is replayed."
    )
    findings.add("direct-reduce-scatter", calls, dropped, message)
    return replace(calls, task=task).take(~dropped)


def _sends_last_block(send: ResolvedCalls, scatter: ResolvedCalls) -> np.ndarray:
    """Whether the last Send reads the end of the ReduceScatter's input."""
    offset = (scatter.nranks - 1) * scatter.count * ITEM_BYTES[scatter.datatype]
    reads = send.recvbuff == scatter.sendbuff + offset.astype(np.uint64)  # a Send's buffer is in `recvbuff`
    return reads & (offset > 0) & (send.func == Func.Send) & (scatter.task >= 0)


def _drop_staging_reduce_scatters(
    calls: ResolvedCalls, announcements: MessageRecords, findings: ReaderFindings
) -> ResolvedCalls:
    """Of two ReduceScatters with one input, the first only stages it in the communicator's own buffer.

    A job that reuses its input buffer logs the same, so some rank has to announce calls of that size. One is
    enough: under COLL only rank 0 does, with `ReduceScatter impl selected: algo Direct`.
    """
    if not len(announcements):
        return calls
    order = sort_order(calls.handle)
    first, second = order[:-1], order[1:]
    paired = (calls.func[first] == Func.ReduceScatter) & (calls.recvbuff[first] != calls.recvbuff[second])
    for column in (calls.handle, calls.func, calls.count, calls.datatype, calls.op, calls.sendbuff):
        paired &= column[first] == column[second]
    first, second = first[paired], second[paired]
    if not len(first):
        return calls
    size = number(calls.nranks[first], calls.count[first], calls.datatype[first])
    direct = np.isin(size, size[_announced(calls, announcements)[first]])
    first, second = first[direct], second[direct]
    # One call's second line and the next call's first also form a pair. Its first line has another output.
    handle = calls.handle[first]
    earliest = first[first_rows(handle, calls.handle.max() + 1)[handle]]
    staging = calls.recvbuff[first] == calls.recvbuff[earliest]
    first, second = first[staging], second[staging]
    task = calls.task.copy()
    task[second] = task[first]
    dropped = marked(first, len(calls))
    message = "Left out {calls} to ReduceScatter: RCCL logs its direct ReduceScatter twice."
    findings.add("direct-reduce-scatter", calls, dropped, message)
    return replace(calls, task=task).take(~dropped)
