"""Write who is who into the tables of a `Job`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from rayreplay.collectives import ALLOWS_IN_PLACE, in_place_shift
from rayreplay.columns.arrays import changes, sort_order
from rayreplay.columns.tables import array, make_table, take_rows
from rayreplay.findings import Finding
from rayreplay.identify.model import Communicator, check_seats
from rayreplay.identify.numbering import Numbering
from rayreplay.identify.runs import Run
from rayreplay.identify.workers import group_by
from rayreplay.model.events import EVENTS
from rayreplay.model.job import COMMUNICATORS, RANK_LOSSES, RANKS, TASKS, Job
from rayreplay.model.logs import ParsedLogs
from rayreplay.units import plural


def make_job(
    recording: ParsedLogs,
    run: Run,
    communicators: list[Communicator],
    numbering: Numbering,
    findings: tuple[Finding, ...],
) -> Job:
    """The run's calls as tasks, with everything else that the recording says about its ranks."""
    rank_of, owner, seat_of = np.full((3, len(recording.handles)), -1, np.int32)
    for index, communicator in enumerate(communicators):
        for seat, handle in communicator.seats.items():
            rank_of[handle.row] = numbering.rank_of[handle.worker]
            owner[handle.row], seat_of[handle.row] = index, seat
    handle_of = array(recording.calls, "handle")
    rank = rank_of[handle_of]
    rows = sort_order(rank + 1)[np.count_nonzero(rank < 0) :]
    handle_of, rank = handle_of[rows], rank[rows]

    # Numbering by first use, rank after rank, gives the same numbers for any interleaving and dialect.
    used = pa.array(owner[handle_of]).dictionary_encode()
    called = used.dictionary.to_numpy()
    number = np.full(len(communicators) + 1, -1)
    number[called] = np.arange(len(called))
    listed = _communicators([communicators[index] for index in called], numbering)
    ranks = _ranks(recording, numbering)
    calls = take_rows(recording.calls.drop_columns(["handle", "tid"]), rows)
    comm = used.indices.to_numpy()
    return Job(
        tasks=_tasks(calls, ranks, rank, comm, seat_of[handle_of], array(listed, "nranks")[comm]),
        communicators=listed,
        ranks=ranks,
        queued=calls["task"].combine_chunks() if calls["task"].null_count < len(calls) else None,
        losses=_by_rank(recording.losses, RANK_LOSSES, run, numbering, rank_of, number[owner]),
        events=_by_rank(recording.events, EVENTS, run, numbering, rank_of, number[owner]),
        findings=(*_located(recording, run, numbering), *findings, *_unnamed(listed, numbering)),
    )


def _tasks(
    calls: pa.Table, ranks: pa.Table, rank: np.ndarray, comm: np.ndarray, seat: np.ndarray, nranks: np.ndarray
) -> pa.Table:
    columns = {name: calls[name] for name in TASKS.names if name in calls.column_names}
    group = np.where(calls["group"].is_valid(), number_on_rank(calls["group"], rank), -1)
    columns |= {
        "rank": rank,
        "comm": comm,
        "comm_rank": seat,
        "nranks": nranks,
        "in_place": _in_place(calls, seat),
        "stream": number_on_rank(calls["stream"].fill_null(0), rank),
        "group": group,
        "host": ranks["host"].combine_chunks().dictionary_encode().take(rank),
        "pid": ranks["pid"].take(rank),
    }
    return make_table(TASKS, columns)


def _in_place(calls: pa.Table, seat: np.ndarray) -> np.ndarray:
    func = array(calls, "func")
    send, recv = array(calls, "sendbuff", 0), array(calls, "recvbuff", 0)
    shift = in_place_shift(func, array(calls, "count"), array(calls, "datatype"), seat)
    derived = ALLOWS_IN_PLACE[func] & (send != 0) & (recv != 0) & ((send - recv).view(np.int64) == shift)
    return np.where(calls["in_place"].is_valid(), array(calls, "in_place"), derived)


def number_on_rank(column: pa.ChunkedArray, rank: np.ndarray) -> np.ndarray:
    """Each rank's distinct values numbered from 0, by first use. `rank` is sorted; nulls get -1."""
    numbers = np.full(len(rank), -1)
    if column.null_count < len(column):
        valid = np.asarray(column.is_valid())
        codes = column.drop_null().combine_chunks().dictionary_encode().indices.to_numpy()
        owner = rank[valid].astype(np.int64)
        overall = pa.array(owner * len(codes) + codes).dictionary_encode().indices.to_numpy()
        starts = np.flatnonzero(changes(owner))
        numbers[valid] = overall - np.repeat(overall[starts], np.diff(starts, append=len(owner)))
    return numbers


def _communicators(called: list[Communicator], numbering: Numbering) -> pa.Table:
    sizes = [communicator.nranks for communicator in called]
    check_seats(sum(sizes))
    members = [pa.array([numbering.members(found)], COMMUNICATORS.field("ranks").type) for found in called]
    names = [next((h.name for _, h in sorted(found.seats.items()) if h.name), None) for found in called]
    ranks = pa.concat_arrays(members) if members else []
    return make_table(
        COMMUNICATORS, {"comm": np.arange(len(called)), "nranks": sizes, "ranks": ranks, "name": names}
    )


def _ranks(recording: ParsedLogs, numbering: Numbering) -> pa.Table:
    process, device = np.full((2, numbering.size), -1)
    for worker, rank in numbering.rank_of.items():
        process[rank], device[rank] = worker.process, -1 if worker.device is None else worker.device
    held = recording.processes.take(pa.array(process, mask=process < 0))
    columns = {name: held[name] for name in ("host", "pid", "library")}
    return make_table(
        RANKS, {"rank": np.arange(numbering.size), "logged": process >= 0, "device": device, **columns}
    )


def _ranks_by_process(numbering: Numbering) -> dict[int, list[int]]:
    held = group_by(numbering.rank_of, lambda worker: worker.process)
    return {process: sorted(numbering.rank_of[w] for w in workers) for process, workers in held.items()}


def _by_rank(
    table: pa.Table,
    schema: pa.Schema,
    run: Run,
    numbering: Numbering,
    rank_of: np.ndarray,
    comm_of: np.ndarray,
) -> pa.Table:
    """The run's losses or events, with ranks in place of processes and handles."""
    ranks = _ranks_by_process(numbering)
    rows: list[dict[str, Any]] = []
    for row in table.to_pylist():
        handle = row.get("handle")
        if handle is not None:
            if rank_of[handle] >= 0:
                comm = int(comm_of[handle])
                rows.append({**row, "rank": int(rank_of[handle]), "comm": comm if comm >= 0 else None})
        elif not run.excludes(row["process"], row["file"], row["line"]):
            held = ranks.get(row["process"], [])
            rows.append({**row, "rank": held[0] if len(held) == 1 else None})
    return pa.Table.from_pylist(rows, schema)


def _located(recording: ParsedLogs, run: Run, numbering: Numbering) -> list[Finding]:
    """The reader's findings about this run, with the ranks of their locations."""
    ranks = _ranks_by_process(numbering)
    columns = (recording.processes[name].to_pylist() for name in ("host", "pid", "file"))
    named = group_by(enumerate(zip(*columns, strict=True)), lambda item: item[1][:2])
    findings = []
    for finding in recording.findings:
        locations = []
        for place in finding.locations:
            same = named.get((place.host, place.pid), []) if place.pid is not None else []
            same = [item for item in same if item[1][2] == place.file] or same
            process = same[0][0] if len(same) == 1 else None
            if not run.excludes(process, place.file, place.line):
                held = [rank for candidate, _ in same for rank in ranks.get(candidate, [])]
                known = place.rank is None and len(held) == 1
                locations.append(replace(place, rank=held[0]) if known else place)
        if locations or not finding.locations:
            findings.append(replace(finding, locations=tuple(locations)))
    return findings


def _unnamed(communicators: pa.Table, numbering: Numbering) -> list[Finding]:
    """Members can be missing although every rank has a log, when its Init lines or calls are not in it."""
    members = communicators["ranks"].combine_chunks()
    if len(numbering.rank_of) < numbering.size or not members.flatten().null_count:
        return []
    short = np.unique(members.value_parent_indices().filter(members.flatten().is_null()))
    message = (
        f"Every rank has a log, but {plural(len(short), 'communicator')} (the first is {short[0]}) "
        "had members that no log shows. A log may be cut short, or a rank never used the communicator."
    )
    return [Finding(rule="unknown-members", kind="partial", severity="warning", message=message)]
