"""Calls that cannot or must not be replayed. Each kind is taken out, and reported in one finding."""

from dataclasses import replace

import numpy as np

from rayreplay import limits
from rayreplay.collectives import ITEM_BYTES, P2P, ROOTED, WIDE_RECV, WIDE_SEND, Func
from rayreplay.columns.arrays import coverage, sort_order
from rayreplay.columns.relations import latest, number, tuples
from rayreplay.findings import Finding, FindingKind, Severity
from rayreplay.readers.text.functions import UNREPLAYABLE
from rayreplay.readers.text.messages import MessageKind, MessageTable
from rayreplay.readers.text.processes import MOST_LOCATIONS, Processes
from rayreplay.readers.text.records import MessageRecords, Places, ResolvedCalls
from rayreplay.readers.text.repeats import find_repeated_lines
from rayreplay.units import format_size, plural

_MOST_NAMES = 8
_RULES: dict[str, tuple[FindingKind, Severity]] = {
    "ambiguous-split": ("assumed", "note"),
    "bias-dropped": ("unsupported", "note"),
    "dda-fast-path": ("unsupported", "warning"),
    "direct-reduce-scatter": ("assumed", "note"),
    "invalid-argument": ("damaged", "warning"),
    "invalid-init": ("damaged", "warning"),
    "late-start": ("assumed", "note"),
    "obsolete-format": ("unsupported", "warning"),
    "repeated-lines": ("assumed", "note"),
    "simulated-group": ("unsupported", "note"),
    "unknown-datatype": ("unsupported", "warning"),
    "unknown-function": ("unsupported", "warning"),
    "unknown-nranks": ("unsupported", "warning"),
    "unreplayable-function": ("unsupported", "warning"),
}


class ReaderFindings:
    """Collects the findings about one log's records. Damage has a finding of its own, in `damage`."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self.found: list[Finding] = []

    def add(self, rule: str, rows: Places, which: np.ndarray, message: str, *details: str) -> None:
        """One finding about the rows that a mask picks, if any. `{calls}` or `{lines}` is their number."""
        picked = np.flatnonzero(which)
        if not len(picked):
            return
        shown = rows.take(picked[:MOST_LOCATIONS])
        kind, severity = _RULES[rule]
        finding = Finding(
            rule=rule,
            kind=kind,
            severity=severity,
            message=message.format(calls=plural(len(picked), "call"), lines=plural(len(picked), "line")),
            locations=tuple(self._processes.location(*place) for place in tuples(shown.process, shown.line)),
            details=details,
        )
        self.found.append(finding)


def report_messages(messages: MessageTable, invalid_inits: list[int], findings: ReaderFindings) -> None:
    """Reports the messages that stand for calls or communicators, but cannot be used as such."""
    rows = messages.rows
    message = (
        "Left out {calls} that took RCCL's DDA fast path, which logs no arguments. "
        "Capture with RCCL_DDA_ENABLE=0."
    )
    findings.add("dda-fast-path", rows, rows.kind == MessageKind.FAST_PATH, message)
    message = (
        "Left out {calls} in the format of NCCL 2.3.5 or of AllToAllv in ROCm 3.10 to 4.1: the log lacks "
        "the function or the counts."
    )
    findings.add("obsolete-format", rows, rows.kind == MessageKind.OBSOLETE_CALL, message)
    message = (
        "Ignored {lines} creating a communicator whose rank is outside it, or whose nranks is not "
        f"between 1 and the limit of {limits.MAX_RANKS:,}."
    )
    findings.add("invalid-init", rows, np.isin(rows.position, invalid_inits), message)


def keep_replayable(calls: ResolvedCalls, names: list[str], findings: ReaderFindings) -> ResolvedCalls:
    """The calls whose function can be replayed, and whose communicator has a known size, each once."""
    copies = find_repeated_lines(calls)
    message = "Left out {lines} that the log has twice, as when a log shipper sends some lines again."
    findings.add("repeated-lines", calls, copies, message)
    calls = calls.take(~copies)
    unknown = []
    for code in np.unique(calls.name[calls.func < 0]).tolist():
        if reason := UNREPLAYABLE.get(names[code]):
            message = f"Left out {{calls}} to {names[code]}: {reason}."
            findings.add("unreplayable-function", calls, calls.name == code, message)
        else:
            unknown.append(code)
    listed = [names[code][:60] for code in unknown[:_MOST_NAMES]] + ["..."] * (len(unknown) > _MOST_NAMES)
    # Text from the log belongs in the details, which anonymizing drops.
    message = "Left out {calls} to functions that rayreplay does not know."
    findings.add("unknown-function", calls, np.isin(calls.name, unknown), message, ", ".join(listed))
    unsized = (calls.func >= 0) & (calls.nranks < 0)
    message = (
        "Left out {calls} known only from CALL lines, on communicators whose creation is not in the "
        "log. Capture with NCCL_DEBUG_SUBSYS=INIT,COLL,CALL."
    )
    findings.add("unknown-nranks", calls, unsized, message)
    return calls.take((calls.func >= 0) & ~unsized)


def find_invalid(calls: ResolvedCalls, findings: ReaderFindings) -> np.ndarray:
    """Which calls have values that no library would have accepted, such as `root 9` with `nranks=4`."""
    func, nranks, datatype = calls.func, calls.nranks, calls.datatype
    blocks = np.where((WIDE_SEND | WIDE_RECV)[func], np.maximum(nranks, 1), 1)
    faults = {
        f"nranks is not between 1 and the limit of {limits.MAX_RANKS:,}": (nranks < 1)
        | (nranks > limits.MAX_RANKS),
        "globalrank is outside the communicator (it is the rank within it)": calls.comm_rank >= nranks,
        "root or peer is outside the communicator": (ROOTED | P2P)[func] & (calls.root >= nranks),
        f"size is negative or beyond the limit of {format_size(limits.MAX_CALL_BYTES)}": (
            calls.count > limits.MAX_CALL_BYTES // (ITEM_BYTES.take(datatype, mode="clip") * blocks)
        ),
    }
    invalid = np.zeros(len(calls), bool)
    for fault, found in faults.items():
        findings.add("invalid-argument", calls, found & ~invalid, f"Left out {{calls}} whose {fault}.")
        invalid |= found
    untyped = (datatype >= len(ITEM_BYTES)) & ~invalid
    message = "Left out {calls} with a datatype that rayreplay does not know (it knows 0 to 11)."
    findings.add("unknown-datatype", calls, untyped, message)
    return invalid | untyped


def drop_direct_reduce_scatter_parts(
    calls: ResolvedCalls, messages: MessageTable, findings: ReaderFindings
) -> ResolvedCalls:
    """RCCL logs a direct ReduceScatter twice. Drops the first copy, which is made of Send and Recv calls.

    On 2 ranks the log shows `Send Recv Send Recv ReduceScatter`, all with one count and datatype. A job
    could make those five calls itself, so RCCL's announcement or the buffers have to confirm it.
    """
    last, p2p = calls.func == Func.ReduceScatter, P2P[calls.func]
    if not (last.any() and p2p.any()):
        return calls
    announcements = messages.of(MessageKind.DIRECT_REDUCE_SCATTER)
    if not len(announcements) and calls.task.max() < 0:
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
    direct = _is_announced(calls, order, starts, announcements)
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


def _is_announced(
    calls: ResolvedCalls, order: np.ndarray, starts: np.ndarray, announcements: MessageRecords
) -> np.ndarray:
    """Whether `RCCL DIRECT REDUCE-SCATTER` stands between each first Send and its handle's previous call."""
    first, before = calls.take(order[starts]), calls.take(order[starts - 1])
    threads = [announcements.process, announcements.tid]
    announcement = latest([first.process, first.tid], first.position, threads, announcements.position)
    since = np.where((starts > 0) & (before.handle == first.handle), before.position, -1)
    return np.append(announcements.position, -1)[announcement] > since


def _sends_last_block(send: ResolvedCalls, scatter: ResolvedCalls) -> np.ndarray:
    """Without INIT there is no announcement, but the last Send reads the end of the ReduceScatter's input."""
    offset = (scatter.nranks - 1) * scatter.count * ITEM_BYTES[scatter.datatype]
    reads = send.recvbuff == scatter.sendbuff + offset.astype(np.uint64)  # a Send's buffer is in `recvbuff`
    return reads & (offset > 0) & (send.func == Func.Send) & (scatter.task >= 0)
