"""Calls that cannot or must not be replayed. Each kind is taken out, and reported in one finding."""

import numpy as np

from rayreplay import limits
from rayreplay.collectives import ITEM_BYTES, P2P, ROOTED, WIDE_RECV, WIDE_SEND
from rayreplay.columns.relations import tuples
from rayreplay.findings import Finding, FindingKind, Severity
from rayreplay.readers.text.functions import UNREPLAYABLE
from rayreplay.readers.text.messages import MessageKind, MessageTable
from rayreplay.readers.text.processes import MOST_LOCATIONS, Processes
from rayreplay.readers.text.records import Places, ResolvedCalls
from rayreplay.readers.text.repeats import find_repeated_lines
from rayreplay.units import format_size, plural

_MOST_NAMES = 8
_RULES: dict[str, tuple[FindingKind, Severity]] = {
    "ambiguous-split": ("assumed", "note"),
    "bias-dropped": ("unsupported", "note"),
    "dda-fast-path": ("unsupported", "warning"),
    "direct-all-gather": ("assumed", "note"),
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


def report_messages(messages: MessageTable, invalid_inits: np.ndarray, findings: ReaderFindings) -> None:
    """Reports the messages that stand for calls or communicators, but cannot be used as such."""
    rows = messages.rows
    message = (
        "Left out {calls} that took RCCL's DDA fast path, which logs no arguments. "
        "Capture with RCCL_DDA_ENABLE=0."
    )
    taken = rows.kind == MessageKind.FAST_PATH
    # Some paths print both lines for one call.
    selected = (rows.kind == MessageKind.FAST_PATH_SELECTED) & ~np.append(taken[1:], False)[: len(rows)]
    findings.add("dda-fast-path", rows, taken | selected, message)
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
