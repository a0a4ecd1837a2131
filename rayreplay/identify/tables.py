"""Write who is who into the tables of a `Job`."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from rayreplay.collectives import ALLOWS_IN_PLACE, in_place_shift
from rayreplay.columns.arrays import sort_order
from rayreplay.columns.grouped import group_by, number_within
from rayreplay.columns.tables import array, make_table, replace, take_rows
from rayreplay.findings import Finding
from rayreplay.identify.handles import Communicator, check_total_members
from rayreplay.identify.numbering import Numbering
from rayreplay.identify.runs import Run
from rayreplay.model.job import COMMUNICATORS, RANK_LOSSES, RANKS, TASKS, Job
from rayreplay.model.logs import ParsedLogs
from rayreplay.units import plural


def make_job(
    logs: ParsedLogs,
    run: Run,
    communicators: list[Communicator],
    numbering: Numbering,
    findings: tuple[Finding, ...],
) -> Job:
    """The run's calls as tasks, with its ranks and communicators."""
    # These three are by handle, with -1 for the handles of other runs.
    rank_of, communicator_of, comm_rank_of = np.full((3, len(logs.handles)), -1, np.int32)
    for index, communicator in enumerate(communicators):
        for comm_rank, handle in communicator.handles.items():
            rank_of[handle.row] = numbering.rank_of[handle.owner]
            communicator_of[handle.row], comm_rank_of[handle.row] = index, comm_rank
    handle_of = array(logs.calls, "handle")
    rank = rank_of[handle_of]
    # Only this is needed of the buffers, which are the widest columns.
    calls = replace(logs.calls, in_place=_in_place(logs.calls, comm_rank_of[handle_of]))
    rows = sort_order(rank + 1)[np.count_nonzero(rank < 0) :]  # by rank, without other runs' calls
    handle_of, rank = handle_of[rows], rank[rows]

    # Numbering by first use, rank after rank, gives the same numbers for any interleaving and dialect.
    used = pa.array(communicator_of[handle_of]).dictionary_encode()
    called = used.dictionary.to_numpy()
    number = np.full(len(communicators) + 1, -1)  # the extra one is for the index -1
    number[called] = np.arange(len(called))
    listed = _communicators([communicators[index] for index in called], numbering)
    ranks = _ranks(logs, numbering)
    calls = take_rows(calls.drop_columns(["handle", "tid", "sendbuff", "recvbuff"]), rows)
    comm, comm_of = used.indices.to_numpy(), number[communicator_of]
    callers = {"rank": rank, "comm": comm, "comm_rank": comm_rank_of[handle_of]}
    losses = _with_ranks(logs.losses, run, numbering, rank_of, comm_of)
    return Job(
        tasks=_tasks(calls, callers, ranks, listed),
        communicators=listed,
        ranks=ranks,
        queued=calls["task"].combine_chunks() if calls["task"].null_count < len(calls) else None,
        weights=calls["weight"].combine_chunks() if calls["weight"].null_count < len(calls) else None,
        losses=pa.Table.from_pylist(losses, RANK_LOSSES),
        size_known=numbering.size_known,
        findings=(*_reader_findings(logs, run, numbering), *findings, *_unknown_members(listed, numbering)),
    )


def _tasks(
    calls: pa.Table, callers: dict[str, np.ndarray], ranks: pa.Table, communicators: pa.Table
) -> pa.Table:
    """`callers` has the columns `rank`, `comm` and `comm_rank`."""
    rank = callers["rank"]
    columns = {name: calls[name] for name in TASKS.names if name in calls.column_names} | callers
    columns |= {
        "nranks": array(communicators, "nranks")[callers["comm"]],
        "stream": number_within(calls["stream"].fill_null(0), rank),
        "group": number_within(calls["group"], rank),
        "host": ranks["host"].combine_chunks().dictionary_encode().take(rank),
        "pid": ranks["pid"].take(rank),
    }
    return make_table(TASKS, columns)


def _in_place(calls: pa.Table, comm_rank: np.ndarray) -> np.ndarray:
    """As the input states it, else by NCCL's rule for the two buffers' addresses."""
    func = array(calls, "func")
    send, recv = array(calls, "sendbuff", 0), array(calls, "recvbuff", 0)
    shift = in_place_shift(func, array(calls, "count"), array(calls, "datatype"), comm_rank)
    derived = ALLOWS_IN_PLACE[func] & (send != 0) & (recv != 0) & ((send - recv).view(np.int64) == shift)
    return np.where(calls["in_place"].is_valid(), array(calls, "in_place"), derived)


def _communicators(called: list[Communicator], numbering: Numbering) -> pa.Table:
    sizes = [communicator.nranks for communicator in called]
    check_total_members(sum(sizes))
    names = [next((h.name for _, h in sorted(found.handles.items()) if h.name), None) for found in called]
    ranks = pa.array(map(numbering.members, called), COMMUNICATORS.field("ranks").type, size=len(called))
    columns = {"comm": np.arange(len(called)), "nranks": sizes, "ranks": ranks, "name": names}
    return make_table(COMMUNICATORS, columns)


def _ranks(logs: ParsedLogs, numbering: Numbering) -> pa.Table:
    process, device = np.full((2, numbering.size), -1)
    for logged, rank in numbering.rank_of.items():
        process[rank], device[rank] = logged.process, -1 if logged.device is None else logged.device
    processes = logs.processes.take(pa.array(process, mask=process < 0))
    columns = {name: processes[name] for name in ("host", "pid", "library")}
    columns |= {"rank": np.arange(numbering.size), "logged": process >= 0, "device": device}
    return make_table(RANKS, columns)


def _with_ranks(
    table: pa.Table, run: Run, numbering: Numbering, rank_of: np.ndarray, comm_of: np.ndarray
) -> list[dict[str, Any]]:
    """The run's losses, with ranks in place of processes and handles.

    A process with several ranks gives no rank.
    """
    rows: list[dict[str, Any]] = []
    for row in table.to_pylist():
        handle = row.get("handle")
        if handle is not None:
            if rank_of[handle] >= 0:
                comm = int(comm_of[handle])
                rows.append({**row, "rank": int(rank_of[handle]), "comm": comm if comm >= 0 else None})
        elif not run.excludes(row["process"], row["file"], row["line"]):
            own = numbering.ranks_by_process.get(row["process"], [])
            rows.append({**row, "rank": own[0] if len(own) == 1 else None})
    return rows


def _reader_findings(logs: ParsedLogs, run: Run, numbering: Numbering) -> list[Finding]:
    """The reader's findings about this run, with the ranks of their locations."""
    columns = (logs.processes[name].to_pylist() for name in ("host", "pid", "file"))
    named = group_by(enumerate(zip(*columns, strict=True)), lambda item: item[1][:2])
    findings = []
    for finding in logs.findings:
        locations = []
        for place in finding.locations:
            # A restarted container can reuse a host and pid. The file then tells the processes apart.
            same = named.get((place.host, place.pid), []) if place.pid is not None else []
            same = [item for item in same if item[1][2] == place.file] or same
            process = same[0][0] if len(same) == 1 else None
            if not run.excludes(process, place.file, place.line):
                own = [
                    rank for candidate, _ in same for rank in numbering.ranks_by_process.get(candidate, [])
                ]
                known = place.rank is None and len(own) == 1
                locations.append(dataclasses.replace(place, rank=own[0]) if known else place)
        if locations or not finding.locations:
            findings.append(dataclasses.replace(finding, locations=tuple(locations)))
    return findings


def _unknown_members(communicators: pa.Table, numbering: Numbering) -> list[Finding]:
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
