"""From the host and pid on each record to processes."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayreplay.columns.relations import Rows, distinct, firsts, latest, number, take
from rayreplay.columns.tables import make_table
from rayreplay.findings import Location
from rayreplay.model.logs import PROCESSES
from rayreplay.readers.text.hosts import true_hosts
from rayreplay.readers.text.lifecycle import parse_init
from rayreplay.readers.text.lines import Lines
from rayreplay.readers.text.messages import MessageKind, Notes
from rayreplay.readers.text.prefixes import Spelling

_BANNER = re.compile(r"([NR]CCL) version ?:? (\d+\.\d+\.\d+)")


@dataclass
class Processes:
    """The host and pid behind the records' `process` column. Process 0 has the records with no prefix."""

    names: list[tuple[str, int]]
    hosts: dict[tuple[str, int], str]
    """The real host behind each printed host and pid."""
    lines: Lines

    def location(self, process: int, line: int) -> Location:
        """A line that a process printed."""
        host, pid = self.names[process]
        return self.lines.location(line, host or None, pid if pid >= 0 else None)


def assign_processes(spellings: list[Spelling], calls: Rows, notes: Notes, lines: Lines) -> Processes:
    """Gives calls and notes their `process` column."""
    hosts = true_hosts(spellings, calls, notes)
    numbers: dict[tuple[str, int], int] = {}
    names = [(host, spelling.pid) for host, spelling in zip(hosts, spellings, strict=True)]
    process = np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int32)
    for rows in (calls, notes.rows):
        rows["process"] = process[rows.pop("spelling")]
        del rows["apart"]
    real = {(spelling.host, spelling.pid): host for spelling, host in zip(spellings, hosts, strict=True)}
    processes = Processes(list(numbers), real, lines)
    _restart(processes, calls, notes, _new_in_another_file(calls, notes, lines))
    _restart(processes, calls, notes, _started_again(calls, notes))
    return processes


def _restart(processes: Processes, calls: Rows, notes: Notes, restarts: list[tuple[int, int]]) -> None:
    """From each (process, line) on, the same host and pid is a new process."""
    if not restarts:
        return
    owners, starts = np.array(restarts).T
    for rows in (calls, notes.rows):
        found = latest([rows["process"]], rows["line"], [owners], starts)
        rows["process"] = np.where(found < 0, rows["process"], len(processes.names) + found).astype(np.int32)
    processes.names += [processes.names[owner] for owner in owners]


def _started_again(calls: Rows, notes: Notes) -> list[tuple[int, int]]:
    """Where a process repeats a line that the library prints once, having done some work since."""
    once = notes.each([MessageKind.BANNER, MessageKind.STARTUP], "process", "line")
    once = [(process, text[:20], line) for text, process, line in once if process]
    if len({entry[:2] for entry in once}) == len(once):
        return []
    inits = notes.of(MessageKind.LIFECYCLE)
    inits = take(inits, np.array(["START" not in notes.texts[text] for text in inits["text"]], bool))
    work = [np.concatenate([calls[name], inits[name]]) for name in ("process", "line")]
    owners, _, places = zip(*once, strict=True)
    last_work = np.append(work[1], -1)[latest([np.array(owners)], np.array(places), work[:1], work[1])]
    seen: dict[int, dict[str, int]] = defaultdict(dict)
    restarts = []
    for (process, message, line), worked in zip(once, last_work.tolist(), strict=True):
        if seen[process].get(message, line) < worked:
            restarts.append((process, line))
            seen[process].clear()
        seen[process].setdefault(message, line)
    return restarts


def _new_in_another_file(calls: Rows, notes: Notes, lines: Lines) -> list[tuple[int, int]]:
    """Where a host and pid turn up in a further file that does not carry on from the earlier ones.

    A rotated log carries on: it calls communicators that an earlier file made, counting on from there.
    """
    if len(lines.sources) == 1:
        return []
    calls = take(calls, calls["process"] > 0)
    file = lines.file(calls["line"])
    visits = distinct(calls["process"], file)
    if len({process for process, _ in visits}) == len(visits):
        return []
    inits = notes.each([MessageKind.LIFECYCLE, MessageKind.CALLED_INIT], "process", "line")
    made = {
        (process, int(lines.file(line)), init.pointer)
        for text, process, line in inits
        if (init := parse_init(text)) and init.phase != "end"
    }
    uses = number(calls["process"], file, calls["pointer"])
    first = firsts(uses)
    highest = np.zeros(len(first), np.int64)
    np.maximum.at(highest, uses, calls["op_count"])
    columns = (calls["process"], file, calls["pointer"], calls["op_count"], calls["rank"])
    earlier: dict[tuple[int, int], tuple[int, int]] = {}
    fresh: dict[tuple[int, int], list[bool]] = defaultdict(list)
    for *use, top in zip(*(column[first].tolist() for column in columns), highest.tolist(), strict=True):
        process, index, pointer, op_count, rank = use
        old_top, old_rank = earlier.get((process, pointer), (0, rank))
        if (process, index, pointer) in made or op_count == 0 < old_top or rank != old_rank:
            fresh[process, index].append(True)
        elif (process, pointer) in earlier or op_count > 0:
            fresh[process, index].append(False)
        earlier[process, pointer] = (top, rank)
    first_file = dict(reversed(visits))
    return [
        (process, int(lines.starts[index]))
        for (process, index), verdicts in fresh.items()
        if all(verdicts) and index != first_file[process]
    ]


def process_table(
    processes: Processes, owners: np.ndarray, calls: Rows, notes: Notes
) -> tuple[pa.Table, np.ndarray]:
    """The table of the processes in `owners`, and each process's row in it (-1 for the others)."""
    total = len(processes.names)
    first, last = np.full(total, np.iinfo(np.int64).max), np.full(total, -1)
    appears = first.copy()
    for rows in (calls, notes.rows):
        np.minimum.at(appears, rows["process"], rows["position"])
        np.minimum.at(first, rows["process"], rows["line"])
        np.maximum.at(last, rows["process"], rows["line"])
    kept = np.unique(owners)
    kept = kept[np.argsort(appears[kept])]
    row = np.full(total, -1, np.int32)
    row[kept] = np.arange(len(kept))
    file, first_line = processes.lines.locate(first[kept])
    # A process that goes on in another file is in this one to its end.
    file_end = processes.lines.starts[processes.lines.file(first[kept]) + 1] - 1
    libraries = _libraries(notes, processes.lines, kept, first[kept])
    columns = {
        "host": [processes.names[process][0] or None for process in kept],
        "pid": np.array([processes.names[process][1] for process in kept], np.int64),
        "library": libraries,
        "file": file,
        "first_line": first_line,
        "last_line": processes.lines.locate(np.minimum(last[kept], file_end))[1],
    }
    return make_table(PROCESSES, columns), row


def _libraries(
    notes: Notes, lines: Lines, processes: np.ndarray, first_lines: np.ndarray
) -> list[str | None]:
    """A process's own banner, else the only one in its file, else the only one in the input."""
    own: dict[int, str] = {}
    in_file: dict[int, set[str]] = defaultdict(set)
    for text, process, line in notes.each([MessageKind.BANNER], "process", "line"):
        if found := _BANNER.search(text):
            in_file[int(lines.file(line))].add(library := f"{found[1]} {found[2]}")
            if process:
                own[process] = library
    anywhere = set().union(*in_file.values())
    nearby = [in_file.get(file, anywhere) for file in lines.file(first_lines).tolist()]
    return [
        own.get(process, min(found) if len(found) == 1 else None)
        for process, found in zip(processes.tolist(), nearby, strict=True)
    ]
