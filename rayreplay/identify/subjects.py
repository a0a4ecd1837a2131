"""The processes that events are about, as far as each line names them.

A million events have only a few subjects for each rank, so the work of `directory` is done once for each.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.relations import group_rows
from rayreplay.columns.tables import text_in, to_list
from rayreplay.limits import MAX_RANKS
from rayreplay.model.events import EventKind

LAUNCHERS = ("torchrun", "deepspeed", "lightning")
"""Sources that run on a worker's host and start several workers there."""
_ONLOOKERS = ("slurm", "scheduler", "mpi", "ray", "kubernetes", "kernel", "ras")


@dataclass(eq=False, slots=True)
class Subject:
    """The names that some events give to one process. `host` and `rank` are filled in as they are found."""

    file: str | None
    source: str | None
    label: str | None
    process: int | None
    host: str | None
    pid: int | None
    rank: int | None
    local_rank: int | None
    launcher_pid: str | None
    address: str | None
    tasks: list[int]
    bus_id: str | None
    """From the kernel's log only."""
    ras_member: tuple[str, int, int] | None
    """In a RAS report: the communicator's hash, its size, and this process's rank in it."""
    oom_kill: bool
    """Slurm's `Detected 1 oom_kill event`, which it prints under the label of a task on that host."""

    @property
    def on_its_host(self) -> bool:
        """The lines were printed on the subject's host, so their label and file are that host's."""
        return self.source not in _ONLOOKERS

    @property
    def speaks(self) -> bool:
        """The subject printed the lines itself."""
        return self.on_its_host and self.source not in LAUNCHERS


def field_column(events: pa.Table, name: str) -> pa.ChunkedArray:
    """One of the events' `fields`, with null where an event lacks it."""
    return pc.map_lookup(events["fields"], pa.scalar(name), "first")


def distinct(columns: list[pa.ChunkedArray]) -> tuple[np.ndarray, list[tuple[Any, ...]]]:
    """A number for each row that is equal where the values are, and the values for each number."""
    codes = (column.combine_chunks().dictionary_encode().indices.fill_null(-1) for column in columns)
    numbers, first = group_rows(*(code.to_numpy() + 1 for code in codes))
    return numbers, list(zip(*(to_list(column.take(first)) for column in columns), strict=True))


def as_rank(text: str | None) -> int | None:
    """A field as a rank, or as a number of ranks. None if it is absent or absurd."""
    return int(text) if text and text.isdecimal() and len(text) < 10 and int(text) <= MAX_RANKS else None


def as_ranks(text: str | None) -> list[int]:
    """`0-2,7` gives [0, 1, 2, 7]."""
    ranks: list[int] = []
    for part in (text or "").split(","):
        first, last = as_rank(part.strip().partition("-")[0]), as_rank(part.strip().rpartition("-")[2])
        if first is not None and last is not None and len(ranks) < MAX_RANKS:
            ranks += range(first, last + 1)
    return ranks


def read_subjects(events: pa.Table) -> tuple[np.ndarray, list[Subject]]:
    """The number of each event's subject, and the subjects."""

    def only(name: str, where: np.ndarray) -> pa.ChunkedArray:
        return pc.if_else(where, field_column(events, name), None)

    ras, kernel = text_in(events, "source", "ras"), text_in(events, "source", "kernel")
    # In the default group, the rank within the group is the global rank.
    default_group = pc.equal(field_column(events, "group_name"), "default_pg").fill_null(False).to_numpy()
    names = ("file", "source", "label", "process", "host", "pid", "rank")
    columns = {name: events[name] for name in names}
    columns |= {name: field_column(events, name) for name in ("launcher_pid", "address", "tasks")}
    columns |= {name: only(name, ras) for name in ("comm_id", "nranks", "comm_rank")}
    columns |= {
        "group_rank": only("group_rank", default_group),
        "local_rank": only("local_rank", ~text_in(events, "kind", EventKind.COMM_LAYOUT.value)),
        "bus_id": only("bus_id", kernel),
        "step": only("step", text_in(events, "kind", EventKind.OUT_OF_MEMORY.value)),
    }
    numbers, rows = distinct(list(columns.values()))
    subjects = [_subject(dict(zip(columns, row, strict=True))) for row in rows]
    return numbers, subjects


def _subject(row: dict[str, Any]) -> Subject:
    rank = as_rank(row["group_rank"]) if row["rank"] is None else row["rank"]
    comm, size, member = row["comm_id"], as_rank(row["nranks"]), as_rank(row["comm_rank"])
    copied = ("file", "source", "label", "process", "host", "pid", "launcher_pid", "address", "bus_id")
    return Subject(
        **{name: row[name] for name in copied},
        rank=rank if rank is not None and 0 <= rank < MAX_RANKS else None,
        local_rank=as_rank(row["local_rank"]),
        tasks=as_ranks(row["tasks"]),
        ras_member=(comm, size, member) if comm and size and member is not None and member < size else None,
        oom_kill=row["step"] is not None,
    )
