"""Ties events, whose host and pid are as printed, to the processes that the library's records show."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.arrays import largest, sort_order
from rayreplay.columns.relations import encode, group_rows, latest, number_keys, tuples
from rayreplay.columns.tables import array, make_table, replace, text_in
from rayreplay.model.events import PROCESS_EVENTS, WARN_SOURCE, EventKind
from rayreplay.readers.events.times import with_years
from rayreplay.readers.text.processes import Processes
from rayreplay.readers.text.records import Places
from rayreplay.readers.text.timestamps import Timestamps


def process_edges(records: list[Places], processes: Processes) -> Places:
    """Each process's first record in each file, and then its last ones in the same order."""
    names = ("position", "line", "process")
    rows = Places(**{name: np.concatenate([getattr(part, name) for part in records]) for name in names})
    visit, examples = group_rows(rows.process, processes.files.index(rows.line))

    def extreme(values: np.ndarray) -> np.ndarray:
        top = values.max(initial=0)
        return np.append(
            top - largest(top - values, visit, len(examples)), largest(values, visit, len(examples))
        )

    process = np.tile(rows.process[examples], 2)
    return Places(position=extreme(rows.position), line=extreme(rows.line), process=process)


def with_processes(
    events: pa.Table, edges: Places, processes: Processes, process_row: np.ndarray, timestamps: Timestamps
) -> pa.Table:
    """The `PROCESS_EVENTS` table: the events with their process and real host, and `edges` as `OUTPUT`."""
    line, edges = processes.files.lines_of(events), edges.take(edges.process > 0)
    host, process = _owners(events, line, edges, processes)
    events = replace(events, host=host).append_column(
        PROCESS_EVENTS.field("process"), pa.array(process_row[process], mask=process_row[process] < 0)
    )
    file, edge_line = processes.files.locate(edges.line)
    sides = pa.array([[("edge", "first")], [("edge", "last")]], PROCESS_EVENTS.field("fields").type)
    columns = {
        "kind": [EventKind.OUTPUT.value] * len(edges),
        "time_us": timestamps.at(edges.position),
        "host": [processes.names[own][0] or None for own in edges.process.tolist()],
        "pid": [processes.names[own][1] for own in edges.process.tolist()],
        "fields": sides.take(np.repeat([0, 1], len(edges) // 2)),
        "file": file,
        "line": edge_line,
        "label": first_values(events, "label", process_row[edges.process]),
        "count": np.ones(len(edges), np.int64),
        "process": process_row[edges.process],
    }
    both = pa.concat_tables([events, make_table(PROCESS_EVENTS, columns)])
    return with_years(both.take(sort_order(np.append(line, edges.line))))


def first_values(events: pa.Table, name: str, process: np.ndarray) -> pa.ChunkedArray:
    """For some rows of the processes, a column's first value among their events."""
    known = events.filter(pc.and_(events[name].is_valid(), events["process"].is_valid()))
    return known[name].take(pc.index_in(pa.array(process, pa.int32()), known["process"].combine_chunks()))


def _owners(
    events: pa.Table, line: np.ndarray, edges: Places, processes: Processes
) -> tuple[pa.Array, np.ndarray]:
    """Each event's real host, and its process. That is 0 for an event that the library did not print."""
    printed: dict[int, list[str]] = defaultdict(list)
    for host, pid in processes.real_hosts:
        printed[pid].append(host)

    def real(host: str, pid: int) -> tuple[str, int]:
        if (host, pid) not in processes.real_hosts:  # a timestamp or other output may touch the host
            host = max(
                (known for known in printed[pid] if known and host.endswith(known)), key=len, default=host
            )
        return processes.real_hosts.get((host, pid), host), pid

    host_code, hosts = encode(events["host"].combine_chunks().fill_null(""))
    from_library = text_in(events, "source", "nccl", WARN_SOURCE)
    pids = np.where(from_library, array(events, "pid"), -1)
    name, first = group_rows(host_code, pids)
    pairs = tuples(hosts.to_numpy(zero_copy_only=False)[host_code[first]], pids[first])
    names = [real(host, pid) if pid >= 0 else (host, pid) for host, pid in pairs]

    # A host and pid can come back as a new process. An event is that of the latest one to have begun.
    numbers: dict[tuple[str, int], int] = {}
    process_name, event_name = number_keys(processes.names, numbers), number_keys(names, numbers)[name]
    begun = latest([event_name], line, [process_name[edges.process]], edges.line)
    first_named = {name: index for index, name in reversed(list(enumerate(processes.names)))}
    earliest = np.array([first_named.get(name, 0) for name in names], np.int32)[name]
    process = np.where(begun >= 0, np.append(edges.process, 0)[begun], earliest)
    return pa.array([host or None for host, _ in names], pa.string()).take(name), process
