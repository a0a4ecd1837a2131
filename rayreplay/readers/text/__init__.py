"""NCCL and RCCL debug logs.

`parse` passes over the text once (`scan`) and keeps its records as columns (`records`). `combine` then takes
the records of all files through the other modules, since one process may have written to several files.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import replace
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers.events import shows_a_job
from rayreplay.readers.fragments import Format, Fragment
from rayreplay.readers.sources import HEAD_BYTES, Source
from rayreplay.readers.text import screening, tables
from rayreplay.readers.text.damage import damage_findings, lose_calls, loss_table
from rayreplay.readers.text.direct import restore_direct_collectives
from rayreplay.readers.text.endings import settle_endings
from rayreplay.readers.text.functions import function_codes
from rayreplay.readers.text.groups import find_groups
from rayreplay.readers.text.handles import (
    add_handles_without_init,
    handle_table,
    late_starts,
    match_to_inits,
)
from rayreplay.readers.text.inits import read_inits
from rayreplay.readers.text.lines import HOLE, LogFiles, encoding, mentions
from rayreplay.readers.text.loops import abridge
from rayreplay.readers.text.messages import MessageKind, MessageTable
from rayreplay.readers.text.naming import name_communicators
from rayreplay.readers.text.owners import first_values, process_edges, with_processes
from rayreplay.readers.text.parts import scan_files
from rayreplay.readers.text.processes import assign_processes, process_table
from rayreplay.readers.text.records import CallRecords, ResolvedCalls
from rayreplay.readers.text.repeats import without_repeated_setup
from rayreplay.readers.text.scan import Scan, join_scans
from rayreplay.readers.text.torn import find_damage, reassign_by_pointer
from rayreplay.readers.workers import Workers

_RECORD = re.compile(r"NCCL (?:INFO|WARN|CALL) |: opCount ")
_NOT_TEXT = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f\ufffd]|\x00+")


def recognises(head: bytes) -> bool:
    """Whether the start of a file shows a record of the library's."""
    return bool(_RECORD.search(head.decode(encoding(head), errors="replace")))


def holds_records(source: Source) -> bool:
    """Whether a file has a line of a distributed job anywhere, or a traceback, which may be one worker's."""
    if mentions(
        source, "NCCL INFO", "NCCL WARN", "NCCL CALL", "CCL version", "opCount", "\n[rank", ": [rank"
    ):
        return True
    try:
        events = parse(source).events
    except InputError:  # such as a line of many megabytes, in a file that is no log
        return False
    return shows_a_job(events) or pc.map_lookup(events["fields"], "frame", "first").null_count < len(events)


def holds_calls(source: Source) -> bool:
    """False for a job's output that has only the library's warnings, or its lines about setting up."""
    return mentions(source, "opCount", "NCCL CALL")


def is_binary(head: bytes) -> bool:
    """Whether the start of a file is anything but text. A run of NUL bytes counts once: logs have holes."""
    decoded = head.decode(encoding(head), errors="replace")
    return head != bytes(HEAD_BYTES) and len(_NOT_TEXT.findall(decoded)) * 20 > len(decoded.replace(HOLE, ""))


def parse(source: Source) -> Fragment[Scan]:
    with Workers() as workers:
        return parse_run([source], workers)


def parse_run(sources: Sequence[Source], workers: Workers) -> Fragment[Scan]:
    """Reads files end to end, so that a thousand small ones cost little more than one large one."""
    scan, events = scan_files(sources, workers)
    broken = {file.name: file.broken for file in scan.files if file.broken}
    pa.default_memory_pool().release_unused()  # the parts have left gaps that are too small for whole columns
    abridged = abridge(scan)
    calls = scan if abridged else scan.unpacked()
    return Fragment(format=FORMAT, calls=calls, abridged=abridged, events=events, broken=broken)


def combine(fragments: Sequence[Fragment[Scan]]) -> ParsedLogs:
    """Works out processes, communicators, groups and damage from the records of all files."""
    scan = join_scans(fragment.calls for fragment in fragments) if fragments[1:] else fragments[0].calls
    pa.default_memory_pool().release_unused()
    processes, records, messages = assign_processes(without_repeated_setup(scan.unpacked()))
    findings = screening.ReaderFindings(processes)

    inits, invalid_inits = read_inits(messages)
    identities, guessed = name_communicators(inits)
    message = (
        "Several communicators print the same identity, as splits with one colour do before version "
        "2.24. Who shares which of them was inferred, and may differ from the job."
    )
    findings.add("ambiguous-split", inits, guessed, message)
    screening.report_messages(messages, invalid_inits, findings)

    logs_groups = np.unique(records.process[records.from_call_line & (records.process > 0)])
    records = _without_repeated_call_lines(records)
    edges = process_edges([records, messages.rows], processes)
    damage = find_damage(records, messages, processes.names)
    records, unowned = reassign_by_pointer(records, scan.function_names, inits, damaged=bool(damage))
    records, damage = lose_calls(records, unowned, damage, torn=True)
    records, cut_short = settle_endings(records, scan.texts, inits, processes)
    records, damage = lose_calls(records, cut_short, damage, torn=True)

    group, simulated = find_groups(records, messages, logs_groups, damaged=bool(damage))
    records, handle = match_to_inits(records, inits)
    func = function_codes(scan.function_names)[records.name]
    calls = ResolvedCalls(**vars(records), func=func, handle=handle, group=group)
    del records, func, handle, group  # so that the memory is freed as soon as `calls` is replaced

    message = "Left out {calls} in groups that ncclGroupSimulateEnd closed: the job did not run them."
    findings.add("simulated-group", calls, simulated, message)
    calls = screening.keep_replayable(calls.take(~simulated), scan.function_names, findings)
    calls, damage = lose_calls(calls, screening.find_invalid(calls, findings), damage, torn=False)
    calls, handles = add_handles_without_init(calls, inits)
    late, damage = late_starts(calls, handles.position[len(inits) :], damage)
    message = (
        "The log begins in the middle of the job: opCount shows earlier calls. A call near its start that "
        "other ranks lack is put down to that, and so a fault there will not show."
    )
    findings.add("late-start", calls, late, message)
    calls = restore_direct_collectives(calls, messages, findings)
    message = "{calls} to ncclAllReduceWithBias will be replayed as plain AllReduce, without the bias."
    findings.add("bias-dropped", calls, calls.bias, message)

    files, torn = processes.files, damage_findings(damage, processes)
    process_rows, process_row = process_table(processes, handles.process, edges, messages)
    handle_rows, handle_row = handle_table(handles, inits, identities, process_row, files)
    events = pa.concat_tables(fragment.events for fragment in fragments)
    events = with_processes(events, edges, processes, process_row, scan.timestamps)
    rows = np.arange(len(process_rows))
    printed = {name: first_values(events, name, rows) for name in ("label", "rank")}
    call_rows = tables.call_table(calls, handle_row, messages, scan.timestamps, files)
    if scan.weights is not None:
        weights = scan.weights[np.searchsorted(scan.calls.position, calls.position)]
        call_rows = replace(call_rows, weight=weights)
    return ParsedLogs(
        processes=replace(process_rows, **printed),
        handles=handle_rows,
        losses=loss_table(damage, calls, handles, process_row, handle_row, files),
        events=events,
        calls=call_rows,
        findings=(*torn, *findings.found),
        why_no_calls="" if len(calls) else _why_no_calls(files, messages, [*findings.found, *torn]),
    )


def _without_repeated_call_lines(calls: CallRecords) -> CallRecords:
    """A CALL line repeats a COLL line, so it is used only if its process prints no COLL lines."""
    if not calls.from_call_line.any():
        return calls
    prints_coll = np.unique(calls.process[~calls.from_call_line])
    repeated = np.isin(calls.process, prints_coll) | ((calls.process == 0) & (len(prints_coll) > 0))
    return calls.take(~(calls.from_call_line & repeated))


def _why_no_calls(files: LogFiles, messages: MessageTable, findings: list[Finding]) -> str:
    if findings:
        place = findings[0].locations[0]
        cause = " ".join([findings[0].message, *findings[0].details])
        return f"no call can be used. {place.file}, line {place.line}: {cause}"
    others = f" and {len(files.each) - 1:,} more" if files.each[1:] else ""
    has_init = len(messages.of(MessageKind.LIFECYCLE)) > 0
    logged = "The library's log is there, but not its COLL lines. " if has_init else ""
    return (
        f"no NCCL or RCCL calls in {files.each[0].name}{others}. {logged}"
        "Run the job with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL NCCL_DEBUG_FILE=run.%h.%p.log"
    )


FORMAT: Format[Scan] = Format(
    name="debug log",
    recognises=recognises,
    parse=parse,
    parse_run=parse_run,
    combine=combine,
    holds_calls=holds_calls,
)
