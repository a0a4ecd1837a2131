"""NCCL and RCCL debug logs.

`lines`, `segments`, `prefixes` and `fields` serve `scan`, which passes over the text once. The other
modules work on the columns that it keeps, in the order in which `read` calls them.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rayreplay.collectives import P2P, REDUCES, ROOTED, Func, Op
from rayreplay.columns.relations import Rows, latest, take
from rayreplay.columns.tables import make_table
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.model.events import LIBRARY_WARNING, PROCESS_EVENTS
from rayreplay.model.logs import CALLS, ParsedLogs
from rayreplay.readers.fragments import Format, Fragment
from rayreplay.readers.sources import HEAD_BYTES, Source
from rayreplay.readers.text.damage import Damage
from rayreplay.readers.text.endings import settle_endings
from rayreplay.readers.text.groups import assign_groups
from rayreplay.readers.text.handles import add_unannounced, bind, handle_table, late_starts
from rayreplay.readers.text.lifecycle import read_holds
from rayreplay.readers.text.lines import CUT, HOLE, Lines, encoding, mentions
from rayreplay.readers.text.messages import MessageKind, Notes
from rayreplay.readers.text.naming import name_holds
from rayreplay.readers.text.processes import assign_processes, process_table
from rayreplay.readers.text.scan import scan
from rayreplay.readers.text.screening import Screen
from rayreplay.readers.text.tuning import tuning_columns

_RECORD = re.compile(r"NCCL (?:INFO|WARN|CALL) |: opCount ")
_NOT_TEXT = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f\ufffd]|\x00+")
_PREMULSUM = re.compile(r"PreMulSum\((\d{1,10}), ?[^,]*, ?\d+, ?(\d), ?(0x[0-9a-f]{1,16})\)")


def recognises(head: bytes) -> bool:
    """Whether the start of a file shows a record of the library's."""
    return bool(_RECORD.search(head.decode(encoding(head), errors="replace")))


def holds_records(source: Source) -> bool:
    """Whether a file has a record anywhere. A log may start after pages of other output."""
    return mentions(source, "NCCL INFO", "NCCL WARN", "NCCL CALL", "CCL version", "opCount")


def holds_calls(source: Source) -> bool:
    """False for a job's output that has only the library's warnings, or its lines about setting up."""
    return mentions(source, "opCount", "NCCL CALL")


def is_binary(head: bytes) -> bool:
    """Whether the start of a file is anything but text. A run of NUL bytes counts once: logs have holes."""
    decoded = head.decode(encoding(head), errors="replace")
    return head != bytes(HEAD_BYTES) and len(_NOT_TEXT.findall(decoded)) * 20 > len(decoded.replace(HOLE, ""))


TextCalls = Sequence[Source]


def parse(source: Source) -> Fragment[TextCalls]:
    return Fragment(format=FORMAT, calls=[source])


def combine(fragments: Sequence[Fragment[TextCalls]]) -> ParsedLogs:
    return read([source for fragment in fragments for source in fragment.calls])


FORMAT: Format[TextCalls] = Format(
    name="debug log", recognises=recognises, parse=parse, combine=combine, holds_calls=holds_calls
)


def read(sources: Sequence[Source]) -> ParsedLogs:
    """Reads the files as one log."""
    lines = Lines(sources)
    scanned = scan(lines)
    calls, notes = scanned.calls, Notes(scanned.notes, scanned.texts)
    processes = assign_processes(scanned.spellings, calls, notes, lines)
    holds, absurd_inits = read_holds(notes)
    screen, damage = Screen(processes), Damage(processes)
    screen.report_guesses(name_holds(holds))
    screen.report_notes(notes, absurd_inits)

    # A CALL line is the twin of a COLL line, unless its process prints no COLL lines.
    traced = np.unique(calls["process"][calls["twin"] & (calls["process"] > 0)])
    if calls["twin"].any():
        logged = np.unique(calls["process"][~calls["twin"]])
        doubled = np.isin(calls["process"], logged) | ((calls["process"] == 0) & (len(logged) > 0))
        calls = take(calls, ~(calls["twin"] & doubled))
    del scanned.calls

    damage.read_fragments(calls, notes)
    calls = damage.mend_strays(calls, scanned.names, holds)
    calls = damage.lose_calls(calls, settle_endings(calls, notes.texts, holds, processes), torn=True)
    simulated = assign_groups(calls, notes, traced, damaged=bool(damage))
    message = "Left out {calls} in groups that ncclGroupSimulateEnd closed: the job did not run them."
    screen.report(calls, simulated, "simulated-group", "unsupported", "note", message)
    calls = take(calls, ~simulated)

    bind(calls, holds)
    calls = screen.keep_known(calls, scanned.names)
    calls = damage.lose_calls(calls, screen.find_absurd(calls), torn=False)
    if not len(calls["position"]):
        raise _no_calls(sources, notes, [*screen.findings, *damage.findings()])
    handles = add_unannounced(calls, holds)
    late = damage.lose_beginnings(calls, late_starts(calls, handles, len(holds)))
    message = (
        "The log begins in the middle of the job: opCount shows earlier calls. A call near its start that "
        "other ranks lack is put down to that, and so a fault there will not show."
    )
    screen.report(calls, late, "late-start", "assumed", "note", message)
    calls = screen.drop_doubles(calls, notes)
    message = "{calls} to ncclAllReduceWithBias will be replayed as plain AllReduce, without the bias."
    screen.report(calls, calls["bias"], "bias-dropped", "unsupported", "note", message)

    process_rows, process_row = process_table(processes, handles["process"], calls, notes)
    handle_rows, handle_row = handle_table(handles, holds, process_row, lines)
    return ParsedLogs(
        processes=process_rows,
        handles=handle_rows,
        losses=damage.table(calls, handles, process_row, handle_row),
        events=_warning_table(notes, process_row, lines),
        calls=_call_table(calls, handle_row, notes, lines),
        findings=(*damage.findings(), *screen.findings),
    )


def _no_calls(sources: Sequence[Source], notes: Notes, findings: list[Finding]) -> InputError:
    others = f" and {len(sources) - 1:,} more" if sources[1:] else ""
    if findings:
        place = findings[0].locations[0]
        cause = " ".join([findings[0].message, *findings[0].details])
        return InputError(f"no call can be used. {place.file}, line {place.line}: {cause}")
    logged = (
        "The library's log is there, but not its COLL lines. "
        if len(notes.of(MessageKind.LIFECYCLE)["line"])
        else ""
    )
    return InputError(
        f"no NCCL or RCCL calls in {sources[0].name}{others}. {logged}"
        "Run the job with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL NCCL_DEBUG_FILE=run.%h.%p.log"
    )


def _call_table(calls: Rows, handle_row: np.ndarray, notes: Notes, lines: Lines) -> pa.Table:
    func = calls["func"]
    file, line = lines.locate(calls["line"])
    # Since 2.12 a Send's buffer is printed as `recvbuff`.
    misplaced = (func == Func.Send) & (calls["sendbuff"] == 0)
    columns = {
        "handle": handle_row[calls["handle"]],
        **{
            name: calls[name]
            for name in ("func", "count", "datatype", "op_count", "stream", "group", "task", "tid")
        },
        "op": np.where(REDUCES[func], np.minimum(calls["op"], Op.premulsum), -1),
        "root": np.where((ROOTED | P2P)[func], calls["root"], -1),
        "scalar_on_device": _scalar_on_device(calls, notes),
        "sendbuff": np.where(misplaced, calls["recvbuff"], calls["sendbuff"]),
        "recvbuff": np.where(misplaced, 0, calls["recvbuff"]),
        "file": file,
        "line": line,
        **tuning_columns(calls, notes),
    }
    return make_table(CALLS, columns)


def _scalar_on_device(calls: Rows, notes: Notes) -> pa.Array | None:
    """Where each PreMulSum's scalar was held, from the CALL line that made its operator."""
    created = [
        (process, int(found[3], 16), int(found[1]), position, found[2] == "0")  # 0 is ncclScalarDevice
        for text, process, position in notes.each([MessageKind.PREMULSUM], "process", "position")
        if (found := _PREMULSUM.search(text))
    ]
    if not created:
        return None
    *keys, position, on_device = np.array(created, np.uint64).T
    maker = latest(
        [calls[name] for name in ("process", "pointer", "op")],
        calls["position"],
        keys,
        position.astype(np.int64),
    )
    return pa.array(on_device[maker] > 0, mask=(maker < 0) | ~REDUCES[calls["func"]])


def _warning_table(notes: Notes, process_row: np.ndarray, lines: Lines) -> pa.Table:
    rows = notes.of(MessageKind.WARNING)
    texts, text = np.unique(rows["text"], return_inverse=True)
    words = [notes.texts[index][len("NCCL WARN ") :].strip(f" \n{CUT}{HOLE}") for index in texts]
    file, line = lines.locate(rows["line"])
    columns = {
        "process": process_row[rows["process"]],
        "kind": [LIBRARY_WARNING] * len(text),
        "text": pa.array(words, pa.string()).take(text),
        "file": file,
        "line": line,
    }
    return make_table(PROCESS_EVENTS, columns)
