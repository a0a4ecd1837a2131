"""Calls that cannot or must not be replayed. Each kind is taken out and reported once."""

import numpy as np

from rayreplay import limits
from rayreplay.collectives import ITEM_BYTES, P2P, ROOTED, WIDE_RECV, WIDE_SEND, Func
from rayreplay.columns.arrays import sort_order
from rayreplay.columns.relations import Rows, latest, number, take
from rayreplay.findings import Finding, FindingKind, Severity
from rayreplay.readers.text import messages
from rayreplay.readers.text.functions import FUNCTIONS, UNREPLAYABLE
from rayreplay.readers.text.lifecycle import CommHandle
from rayreplay.readers.text.processes import Processes
from rayreplay.units import format_size, plural

_LOCATIONS = 5
_NAMES = 8


class Screen:
    """Collects the findings of one log."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self.findings: list[Finding] = []

    def report(
        self,
        rows: Rows,
        which: np.ndarray,
        rule: str,
        kind: FindingKind,
        severity: Severity,
        message: str,
        *details: str,
    ) -> None:
        """One finding about some records, if there are any. `{calls}` or `{lines}` is their number."""
        picked = np.flatnonzero(which)
        if not len(picked):
            return
        places = zip(*(rows[name][picked[:_LOCATIONS]].tolist() for name in ("process", "line")), strict=True)
        self.findings.append(
            Finding(
                rule=rule,
                kind=kind,
                severity=severity,
                message=message.format(calls=plural(len(picked), "call"), lines=plural(len(picked), "line")),
                locations=tuple(self._processes.location(*place) for place in places),
                details=details,
            )
        )

    def report_notes(self, notes: messages.Notes, absurd_inits: list[int]) -> None:
        """Messages that stand for calls or communicators, but cannot be used as such."""
        rows = notes.rows
        for kind, message in {
            messages.MessageKind.FAST_PATH: "Left out {calls} that took RCCL's DDA fast path, which logs no "
            "arguments. Capture with RCCL_DDA_ENABLE=0.",
            messages.MessageKind.OBSOLETE_CALL: "Left out {calls} in the format of NCCL 2.3.5 or of "
            "AllToAllv in ROCm 3.10 to 4.1: the log lacks the function or the counts.",
        }.items():
            rule = "dda-fast-path" if kind == messages.MessageKind.FAST_PATH else "obsolete-format"
            self.report(rows, rows["kind"] == kind, rule, "unsupported", "warning", message)
        message = (
            "Ignored {lines} creating a communicator whose rank is outside it, or whose nranks is not "
            f"between 1 and the limit of {limits.MAX_RANKS:,}."
        )
        self.report(
            rows, np.isin(rows["position"], absurd_inits), "invalid-init", "damaged", "warning", message
        )

    def report_guesses(self, holds: list[CommHandle]) -> None:
        """The holds whose Init lines fit more than one communicator."""
        rows = {name: np.array([getattr(hold, name) for hold in holds]) for name in ("process", "line")}
        message = (
            "Several communicators print the same identity, as splits with one colour do before version "
            "2.24. Who shares which of them was inferred, and may differ from the job."
        )
        self.report(rows, np.ones(len(holds), bool), "ambiguous-split", "assumed", "note", message)

    def keep_known(self, calls: Rows, names: list[str]) -> Rows:
        """The calls whose function can be replayed, with `func` and `p2p` in place of `name`."""
        func = np.array([FUNCTIONS.get(name, -1) for name in names], np.int8)[calls["name"]]
        unknown = []
        for code in np.unique(calls["name"][func < 0]).tolist():
            if reason := UNREPLAYABLE.get(names[code]):
                message = f"Left out {{calls}} to {names[code]}: {reason}."
                self.report(
                    calls, calls["name"] == code, "unreplayable-function", "unsupported", "warning", message
                )
            else:
                unknown.append(code)
        listed = ", ".join(names[code][:60] for code in unknown[:_NAMES]) + ", ..." * (len(unknown) > _NAMES)
        # Text from the log belongs in the details, which anonymizing drops.
        message = "Left out {calls} to functions that rayreplay does not know."
        self.report(
            calls,
            np.isin(calls["name"], unknown),
            "unknown-function",
            "unsupported",
            "warning",
            message,
            listed,
        )
        unsized = (func >= 0) & (calls["nranks"] < 0)
        message = (
            "Left out {calls} known only from CALL lines, on communicators whose creation is not in the "
            "log. Capture with NCCL_DEBUG_SUBSYS=INIT,COLL,CALL."
        )
        self.report(calls, unsized, "unknown-nranks", "unsupported", "warning", message)
        del calls["name"]
        return take(calls | {"func": func, "p2p": P2P[func]}, (func >= 0) & ~unsized)

    def find_absurd(self, calls: Rows) -> np.ndarray:
        """Which calls have values that no library would have accepted."""
        func, nranks, datatype = calls["func"], calls["nranks"], calls["datatype"]
        blocks = np.where((WIDE_SEND | WIDE_RECV)[func], np.maximum(nranks, 1), 1)
        faults = {
            f"nranks is not between 1 and the limit of {limits.MAX_RANKS:,}": (nranks < 1)
            | (nranks > limits.MAX_RANKS),
            "globalrank is outside the communicator (it is the rank within it)": calls["rank"] >= nranks,
            "root or peer is outside the communicator": (ROOTED | P2P)[func] & (calls["root"] >= nranks),
            f"size is negative or beyond the limit of {format_size(limits.MAX_CALL_BYTES)}": (
                calls["count"] > limits.MAX_CALL_BYTES // (ITEM_BYTES.take(datatype, mode="clip") * blocks)
            ),
        }
        absurd = np.zeros(len(func), bool)
        for fault, found in faults.items():
            self.report(
                calls,
                found & ~absurd,
                "invalid-argument",
                "damaged",
                "warning",
                f"Left out {{calls}} whose {fault}.",
            )
            absurd |= found
        untyped = (datatype >= len(ITEM_BYTES)) & ~absurd
        message = "Left out {calls} with a datatype that rayreplay does not know (it knows 0 to 11)."
        self.report(calls, untyped, "unknown-datatype", "unsupported", "warning", message)
        return absurd | untyped

    def drop_doubles(self, calls: Rows, notes: messages.Notes) -> Rows:
        """RCCL's direct ReduceScatter is logged as its Send/Recv group and then again as itself."""
        last = calls["func"] == Func.ReduceScatter
        if not (last.any() and calls["p2p"].any()):
            return calls
        marks = notes.of(messages.MessageKind.DIRECT_REDUCE_SCATTER)
        if not len(marks["position"]) and calls["task"].max() < 0:
            return calls
        order = sort_order(calls["handle"])
        ends = np.flatnonzero(last[order])
        # Count the Send and Recv calls that directly precede each ReduceScatter and have its arguments.
        alike = number(calls["handle"], calls["count"], calls["datatype"])[order]
        joins = calls["p2p"][order] & (alike == np.append(alike[1:], -1))
        others = np.append(-1, np.flatnonzero(~joins))
        starts = ends - 2 * calls["nranks"][order[ends]]
        whole = others[np.searchsorted(others, ends) - 1] < starts
        starts, ends = starts[whole], ends[whole]
        direct = _announced(calls, order, starts, marks) | _sends_its_last_block(
            calls, order[ends], order[ends - 2]
        )
        starts, ends = starts[direct], ends[direct]
        edges = np.zeros(len(order), np.int8)
        edges[starts], edges[ends] = 1, -1
        doubled = np.zeros(len(order), bool)
        doubled[order] = np.cumsum(edges) > 0
        calls["task"][order[ends]] = calls["task"][order[starts]]
        message = (
            "Left out {calls} to Send and Recv that carry out RCCL's direct ReduceScatter. The library logs "
            "the ReduceScatter as well, and that is replayed."
        )
        self.report(calls, doubled, "direct-reduce-scatter", "assumed", "note", message)
        return take(calls, ~doubled)


def _announced(calls: Rows, order: np.ndarray, starts: np.ndarray, marks: Rows) -> np.ndarray:
    """Whether RCCL's own announcement comes between each start and the handle's call before it."""
    first, before = order[starts], order[starts - 1]
    keys = ("process", "tid")
    mark = latest(
        [calls[key][first] for key in keys],
        calls["position"][first],
        [marks[key] for key in keys],
        marks["position"],
    )
    since = np.where(
        (starts > 0) & (calls["handle"][before] == calls["handle"][first]), calls["position"][before], -1
    )
    return np.append(marks["position"], -1)[mark] > since


def _sends_its_last_block(calls: Rows, end: np.ndarray, send: np.ndarray) -> np.ndarray:
    """Without INIT there is no announcement, but the last Send reads the end of the ReduceScatter's input."""
    offset = (calls["nranks"][end] - 1) * calls["count"][end] * ITEM_BYTES[calls["datatype"][end]]
    reads = calls["recvbuff"][send] == calls["sendbuff"][end] + offset.astype(np.uint64)
    return reads & (offset > 0) & (calls["func"][send] == Func.Send) & (calls["task"][end] >= 0)
