"""Writes a job as a clean debug log: only version, Init and call lines, none of them damaged.

What no library line can say (findings, events, times, the places of lost records) goes in `#` notes, which
`log_reader` understands and other tools pass over.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from rayreplay.collectives import P2P, Func, in_place_shift
from rayreplay.columns.arrays import changes, spread
from rayreplay.columns.tables import array, replace
from rayreplay.model.job import Job
from rayreplay.model.logs import TIMES
from rayreplay.model.routine import is_routine
from rayreplay.readers.stored import job_tables
from rayreplay.readers.stored.converted import FORMAT_VERSION
from rayreplay.units import printable

HEADER = "# rayreplay log, format version "
GUESSED = "# ranks guessed"
# Made-up addresses: every receive buffer, and the distance to an out-of-place send buffer.
_BUFFER, _APART = 1 << 48, 1 << 44
_QUOTATION = re.compile(r"[NR](?=CCL (?:[A-Z]{4}|version))|o(?=pCount )|](?= stream )|\[(?=repeated )")
_NAMES = [func.name.replace("AllToAll", "AlltoAll") for func in Func]


def write(job: Job, file: BinaryIO) -> None:
    """The tasks must not include AllToAllv, which has no line."""
    file.writelines(f"{line}\n".encode() for line in _Log(job).lines())


def _pointer(comm: int) -> int:
    return 0x1000 * (comm + 1)


def _note(kind: str, content: dict[str, Any]) -> str:
    """A note may quote a log line. Writing `NCCL` as `\\u004eCCL` keeps it from being read as one."""
    escaped = _QUOTATION.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(content))
    return f"# {kind} {escaped}"


class _Log:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._ranks = [row for row in job.ranks.to_pylist() if row["logged"]]
        hosts = [re.sub(r"[^A-Za-z0-9_-]", "-", row["host"] or "unknown")[:63] for row in self._ranks]
        pids = [row["pid"] for row in self._ranks]
        if None in pids or len(set(zip(hosts, pids, strict=True))) < len(pids):
            pids = [row["rank"] + 1 for row in self._ranks]  # so that each rank reads back as one process
        self._who = {row["rank"]: who for row, *who in zip(self._ranks, hosts, pids, strict=True)}
        self._device = {row["rank"]: row["device"] or 0 for row in self._ranks}
        self._process = {rank: f"{host}:{pid}:{pid}" for rank, (host, pid) in self._who.items()}
        self._info = {rank: f"{who} [{self._device[rank]}] NCCL INFO" for rank, who in self._process.items()}

    def lines(self) -> Iterator[str]:
        yield f"{HEADER}{FORMAT_VERSION}"
        if self._job.guessed:
            yield GUESSED
        for finding in self._job.findings:
            yield _note("finding", finding.to_dict())
        if len(self._job.tasks):
            yield from self._init_lines()
            yield from self._calls_and_losses()
        yield _note("job", {"size_known": self._job.size_known})
        for name, rows in job_tables.to_rows(self._job).items():
            yield from (_note(name, row) for row in rows)

    def _calls_and_losses(self) -> Iterator[str]:
        tasks, losses = self._job.tasks, self._job.losses.to_pylist()
        order = _input_order(tasks, losses)
        printed = _printed_columns(self._job)
        # Whether a call came before or after an error shows only from their places in the input.
        keep_places = not all(is_routine(self._job.events).to_pylist())
        for name in ("file", "line") if keep_places else ():
            printed = printed.append_column(name, tasks[name])
        times = [name for name in TIMES if tasks[name].null_count < len(tasks)]
        for name in times:
            printed = printed.append_column(name, tasks[name])
        batches = printed.take(order[order < len(tasks)]).to_batches(16384)
        calls = (task for batch in batches for task in batch.to_pylist())
        for number in order:
            row = next(calls) if number < len(tasks) else losses[number - len(tasks)]
            if keep_places:
                yield _note("at", {"file": row["file"], "line": row["line"]})
            if times and number < len(tasks):
                yield f"# times {json.dumps({name: row[name] for name in times})}"
            yield self._call(row) if number < len(tasks) else self._loss(row)

    def _init_lines(self) -> Iterator[str]:
        for row in self._ranks:
            if found := re.fullmatch(r"([NR]CCL) (\d\S*)", row["library"] or ""):
                yield f"{self._info[row['rank']]} {found[1]} version {printable(found[2])}"
        # A world comes first, whether or not the job had one: it fixes the global ranks.
        everyone = list(range(len(self._job.ranks)))
        members = [*self._job.communicators["ranks"].to_pylist(), everyone]
        world = members.index(everyone)
        handles = [
            (rank, comm, comm_rank)
            for comm in dict.fromkeys([world, *range(len(members) - 1)])
            for comm_rank, rank in enumerate(members[comm])
            if rank in self._who
        ]
        for rank, comm, comm_rank in handles:
            yield (
                f"{self._info[rank]} ncclCommInitRank comm {_pointer(comm):#x} rank {comm_rank} "
                f"nranks {len(members[comm])} cudaDev {self._device[rank]} busId {rank + 1:x} "
                f"commId {comm + 1:#x} - Init COMPLETE"
            )

    def _loss(self, row: dict[str, Any]) -> str:
        host, pid = self._who.get(row["rank"], (None, None))
        pointer = None if row["comm"] is None else _pointer(row["comm"])
        return _note("lost", {"host": host, "pid": pid, "comm": pointer, "records": row["records"]})

    def _call(self, task: dict[str, Any]) -> str:
        """The lines of one task, as one string."""
        info, call = self._info[task["rank"]], f"{self._process[task['rank']]} NCCL CALL"
        name, send, pointer = _NAMES[task["func"]], task["sendbuff"], _pointer(task["comm"])
        count, datatype, op, root = task["count"], task["datatype"], task["op"], task["root"]
        stream = 0x10 * (task["stream"] + 1)
        tail = "" if task["task"] < 0 else f" task {task['task']} globalrank {task['comm_rank']}"
        lines = [
            f"{info} {name}: opCount {task['op_count']:x} sendbuff {hex(send) if send else '(nil)'} "
            f"recvbuff {_BUFFER:#x} count {count} datatype {datatype} op {op} root {root} "
            f"comm {pointer:#x} [nranks={task['nranks']}] stream {stream:#x}{tail}"
        ]
        if task["group"] >= 0:
            arguments = f"{send:x},{_BUFFER:x},{count},{datatype},{op},{root},{pointer:#x},{stream:#x}"
            lines.append(f"{call} nccl{name}({arguments})")
            if task["opens"] and task["grouped"]:
                lines.insert(0, f"{call} ncclGroupStart()")
            if task["closes"] and task["grouped"]:
                lines.append(f"{call} ncclGroupEnd()")
        return "\n".join(lines)


def _printed_columns(job: Job) -> pa.Table:
    tasks = job.tasks
    numbers = ("rank", "comm", "comm_rank", "nranks", "func", "count", "datatype", "op", "root", "stream")
    columns = {name: array(tasks, name, 0) for name in (*numbers, "op_count")}
    func, rank, group = columns["func"], columns["rank"], array(tasks, "group")
    shift = in_place_shift(func, columns["count"], columns["datatype"], columns["comm_rank"])
    send = _BUFFER + shift + np.where(array(tasks, "in_place", False), 0, _APART)
    edges = np.append(changes(rank, group), True)
    queued = np.full(len(tasks), -1) if job.queued is None else job.queued.fill_null(-1)
    columns |= {"sendbuff": np.where(P2P[func], 0, send), "group": group, "task": queued}
    opens, closes = edges[:-1], edges[1:]
    grouped = array(tasks, "grouped", False) | ~(opens & closes)
    return pa.table(columns | {"opens": opens, "closes": closes, "grouped": grouped})


def _input_order(tasks: pa.Table, notes: list[dict[str, Any]]) -> np.ndarray:
    """The order in which to print: indices into the tasks followed by the notes.

    It is the order of the input, because a lost record can only explain a missing call near it.
    """
    files = {name: code for code, name in enumerate(tasks["file"].combine_chunks().dictionary.to_pylist())}
    noted = [(files.get(note["file"], len(files)), note["line"] or 0) for note in notes]
    called = np.column_stack([array(tasks, "file", 0), array(tasks, "line", 0)])
    file, line = np.concatenate([called, np.array(noted, np.int64).reshape(-1, 2)]).T
    keys = file << 40 | line
    starts = np.flatnonzero(np.diff(array(tasks, "rank"))) + 1
    for own in np.split(keys[: len(tasks)], starts):
        np.maximum.accumulate(own, out=own)  # whatever its lines say, a rank's rows keep their order
    is_task = np.arange(len(keys)) < len(tasks)
    return np.lexsort((is_task, keys))  # a torn record comes before the whole one that shares its line


def as_send_recv(tasks: pa.Table) -> pa.Table:
    """Each AllToAllv as RCCL logs it: a Send and a Recv for every member. `group` must be stated."""
    uneven = array(tasks, "func") == Func.AllToAllv
    rows, position = spread(np.where(uneven, 2 * array(tasks, "nranks"), 1))
    made = uneven[rows]
    peer, receives = np.divmod(position[made], 2)
    func, count, root = (array(tasks, name)[rows] for name in ("func", "count", "root"))
    counts = [tasks[f"{side}_counts"].filter(uneven).combine_chunks().flatten() for side in ("send", "recv")]
    func[made], root[made] = np.where(receives, Func.Recv, Func.Send), peer
    count[made] = np.column_stack(counts).ravel()
    lists = dict.fromkeys(("send_counts", "send_displs", "recv_counts", "recv_displs"))
    return replace(replace(tasks, **lists).take(rows), func=func, count=count, root=root)
