"""From the host and pid on each record to processes. A host and pid can come back as a new process."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.arrays import largest
from rayreplay.columns.relations import distinct_rows, encode, group_rows, latest, number_keys, tuples
from rayreplay.columns.tables import make_table
from rayreplay.findings import Location
from rayreplay.model.logs import PROCESSES
from rayreplay.readers.text.hosts import real_hosts
from rayreplay.readers.text.init_lines import Phase
from rayreplay.readers.text.lines import LogFiles
from rayreplay.readers.text.messages import MessageKind, MessageTable
from rayreplay.readers.text.records import CallRecords, Places
from rayreplay.readers.text.scan import Scan

MOST_LOCATIONS = 5
"""How many places a finding lists."""
_BANNER = re.compile(r"([NR]CCL) version ?:? (\d+\.\d+\.\d+)")


@dataclass(frozen=True)
class Processes:
    """The host and pid behind the records' `process` column. Process 0 has the records with no prefix."""

    names: list[tuple[str, int]]
    real_hosts: dict[tuple[str, int], str]
    """The real host behind each printed host and pid."""
    files: LogFiles

    def location(self, process: int, line: int) -> Location:
        """A line that a process printed."""
        host, pid = self.names[process]
        files, lines = self.files.locate(np.array([line]))
        file, line = files[0].as_py(), int(lines[0])
        return Location(host=host or None, pid=pid if pid >= 0 else None, file=file, line=line)


def assign_processes(scan: Scan) -> tuple[Processes, CallRecords, MessageTable]:
    """The processes, and the records with a `process` column that indexes them."""
    files = LogFiles(scan.files)
    hosts = real_hosts(scan.printed_names, scan.calls, MessageTable(scan.messages, scan.texts))
    real = {(name.host, name.pid): host for name, host in zip(scan.printed_names, hosts, strict=True)}
    numbers: dict[tuple[str, int], int] = {}
    keys = [(host, name.pid) for host, name in zip(hosts, scan.printed_names, strict=True)]
    process = number_keys(keys, numbers)
    names, calls, rows = list(numbers), scan.calls, scan.messages
    if len(names) < len(keys):
        calls = replace(calls, process=process[calls.process])
        rows = replace(rows, process=process[rows.process])
    for find_restarts in (_restarts_in_another_file, _restarts_by_banner):
        if restarts := find_restarts(calls, MessageTable(rows, scan.texts), files):
            calls = replace(calls, process=_after_restarts(calls, restarts, len(names)))
            rows = replace(rows, process=_after_restarts(rows, restarts, len(names)))
            names += [names[old] for old, _ in restarts]
    return Processes(names, real, files), calls, MessageTable(rows, scan.texts)


def _after_restarts(rows: Places, restarts: list[tuple[int, int]], first_new: int) -> np.ndarray:
    """The `process` column, if from each (process, line) on the same host and pid is a new process."""
    old, lines = np.array(restarts).T
    restart = latest([rows.process], rows.line, [old], lines)
    return np.where(restart < 0, rows.process, first_new + restart).astype(np.int32)


def _restarts_by_banner(calls: CallRecords, messages: MessageTable, _: LogFiles) -> list[tuple[int, int]]:
    """Where a process repeats a line that the library prints only once, such as `cudaDriverVersion 13000`.

    There must be a call or a finished Init between the two, since a launcher may print a line twice.
    """
    startup = messages.of(MessageKind.BANNER, MessageKind.STARTUP)
    startup = startup.take(startup.process > 0)
    start, _starts = encode(pc.utf8_slice_codeunits(messages.texts.strings.take(startup.text), 0, 20))
    if len(group_rows(startup.process, start)[1]) == len(startup):
        return []
    once = tuples(startup.process, start, startup.line)
    inits = messages.of(MessageKind.LIFECYCLE)
    inits = inits.take(messages.texts.init_lines.phase[inits.text] != Phase.START)
    worker = np.concatenate([calls.process, inits.process])
    work_line = np.concatenate([calls.line, inits.line])
    printers, _texts, lines = zip(*once, strict=True)
    last_work = np.append(work_line, -1)[latest([np.array(printers)], np.array(lines), [worker], work_line)]
    seen: dict[int, dict[int, int]] = defaultdict(dict)
    restarts = []
    for (process, text, line), worked in zip(once, last_work.tolist(), strict=True):
        if seen[process].get(text, line) < worked:
            restarts.append((process, line))
            seen[process].clear()
        seen[process].setdefault(text, line)
    return restarts


def _restarts_in_another_file(
    calls: CallRecords, messages: MessageTable, files: LogFiles
) -> list[tuple[int, int]]:
    """Where a host and pid turn up in a further file that does not carry on from the earlier ones.

    The next part of a rotated log carries on: `opCount 7` on `comm 0x55a0` follows `opCount 6`. The log of
    another container with the same host and pid does not: it has its own Init line for `0x55a0`, or counts
    from 0 again, or has another rank.
    """
    if len(files.each) == 1:
        return []
    calls = calls.take(calls.process > 0)
    file = files.index(calls.line)
    visits = distinct_rows(calls.process, file)
    if len({process for process, _ in visits}) == len(visits):
        return []
    places, lines = messages.init_lines()
    creates = lines.phase != Phase.END
    created = set(tuples(places.process[creates], files.index(places.line[creates]), lines.pointer[creates]))
    use, rows = group_rows(calls.process, file, calls.pointer)
    first, highest = calls.take(rows), largest(calls.op_count, use, len(rows))
    uses = tuples(first.process, file[rows], first.pointer, first.op_count, first.comm_rank, highest)
    earlier: dict[tuple[int, int], tuple[int, int]] = {}
    looks_new: dict[tuple[int, int], list[bool]] = defaultdict(list)  # by process and file, for each address
    for process, index, pointer, op_count, rank, top in uses:
        old_top, old_rank = earlier.get((process, pointer), (0, rank))
        if (process, index, pointer) in created or op_count == 0 < old_top or rank != old_rank:
            looks_new[process, index].append(True)
        elif (process, pointer) in earlier or op_count > 0:
            looks_new[process, index].append(False)
        earlier[process, pointer] = (top, rank)
    first_file = dict(reversed(visits))
    return [
        (process, int(files.starts[index]))
        for (process, index), answers in looks_new.items()
        if all(answers) and index != first_file[process]
    ]


def process_table(
    processes: Processes, owners: np.ndarray, edges: Places, messages: MessageTable
) -> tuple[pa.Table, np.ndarray]:
    """The `PROCESSES` table, and each process's row in it. Process 0 has a row only if it is in `owners`."""
    total, files = len(processes.names), processes.files
    first, last = np.full(total, np.iinfo(np.int64).max), np.full(total, -1)
    appears = first.copy()
    np.minimum.at(appears, edges.process, edges.position)
    np.minimum.at(first, edges.process, edges.line)
    np.maximum.at(last, edges.process, edges.line)
    kept = np.union1d(owners, edges.process[edges.process > 0])
    kept = kept[np.argsort(appears[kept])]
    row = np.full(total, -1, np.int32)
    row[kept] = np.arange(len(kept))
    file, first_line = files.locate(first[kept])
    # The table names one file. For a process that goes on in another, `last_line` is the end of the first.
    file_end = files.starts[files.index(first[kept]) + 1] - 1
    columns = {
        "host": [processes.names[process][0] or None for process in kept.tolist()],
        "pid": np.array([processes.names[process][1] for process in kept.tolist()], np.int64),
        "library": _libraries(messages, files, kept, first[kept]),
        "file": file,
        "first_line": first_line,
        "last_line": files.locate(np.minimum(last[kept], file_end))[1],
    }
    return make_table(PROCESSES, columns), row


def _libraries(
    messages: MessageTable, files: LogFiles, processes: np.ndarray, first_lines: np.ndarray
) -> list[str | None]:
    """The version that a process prints, else the only one in its file, else the only one in the input."""
    own: dict[int, str] = {}
    in_file: dict[int, set[str]] = defaultdict(set)
    banners = messages.of(MessageKind.BANNER)
    versions = {text: _BANNER.search(messages.texts[text]) for text in np.unique(banners.text).tolist()}
    for process, text, file in tuples(banners.process, banners.text, files.index(banners.line)):
        if found := versions[text]:
            in_file[file].add(library := f"{found[1]} {found[2]}")
            if process:
                own[process] = library
    anywhere = set().union(*in_file.values())
    nearby = [in_file.get(file, anywhere) for file in files.index(first_lines).tolist()]
    return [
        own.get(process, min(found) if len(found) == 1 else None)
        for process, found in zip(processes.tolist(), nearby, strict=True)
    ]
