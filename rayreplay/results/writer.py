"""Collects a replay's rows as they arrive, in memory and in its result folder."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from rayreplay.collectives import Func
from rayreplay.columns.tables import array, make_table
from rayreplay.errors import InputError, ReplayError
from rayreplay.findings import Finding
from rayreplay.model.plan import Plan
from rayreplay.results import files
from rayreplay.results.folder import Folder
from rayreplay.results.legacy import with_first_tasks
from rayreplay.results.result import RunResult
from rayreplay.results.schema import KEPT_ROWS, RANK_ROWS
from rayreplay.results.tables import in_order, positions
from rayreplay.results.traffic import traffic
from rayreplay.results.validation import with_validation

_LOOSE_BATCHES = 64
_FINGERPRINTED = ("call", "rank", "comm", "comm_rank", "nranks", "func", "count", "datatype", "op", "root")


def default_folder() -> str:
    """A time-stamped name that nothing in the current directory has."""
    stem = f"rayreplay-{datetime.now():%Y%m%d-%H%M%S}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def fingerprint(plan: Plan) -> str:
    """Equal for plans that make the same calls, wherever their logs lay."""
    digest = hashlib.sha256()
    for name in (*_FINGERPRINTED, "in_place"):
        digest.update(array(plan.tasks, name).astype("<i8").data)
    for name in ("send_counts", "recv_counts"):
        digest.update(pc.list_flatten(plan.tasks[name]).to_numpy().astype("<i8").data)
    digest.update((array(plan.group_calls, "skipped") >= 0).tobytes())
    return digest.hexdigest()[:16]


class ResultWriter:
    """One replay's results so far. With `out`, whatever `append` has returned from is on disk."""

    def __init__(self, plan: Plan, run: dict[str, Any], *, out: str | os.PathLike[str] | None) -> None:
        self._plan = plan
        self._folder = None if out is None else Folder(out)
        trace = {
            "fingerprint": fingerprint(plan),
            "world": len(plan.ranks),
            "ranks": int(array(plan.ranks, "logged").sum()),
            "communicators": len(plan.communicators),
            "tasks": len(plan.tasks),
            "left_out": plan.left_out,
        }
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._run = {"status": "running", "started": started, **run, "trace": trace}
        self._empty = RunResult(
            group_calls=with_first_tasks(plan),
            rank_rows=KEPT_ROWS.empty_table(),
            communicators=plan.communicators,
            traffic=traffic(plan),
            findings=plan.findings,
            run=self._run,
        )
        self._compact = [self._empty.rank_rows]
        self._loose: list[pa.Table] = []
        self._rows = 0
        self._seen = np.zeros(0, bool)  # by repetition, then by row of the group calls
        self._takes_parts = False  # run.json says `running`, and the folder for the parts is there
        if self._folder:
            files.begin(self._folder, self._empty)

    @classmethod
    def resume(cls, plan: Plan, out: str | os.PathLike[str]) -> Self:
        """Continue the results in `out`, which must be those of this plan. This alone writes nothing."""
        stored = files.load(out)
        recorder = cls(plan, {}, out=None)
        if stored.run["trace"].get("fingerprint") != recorder._run["trace"]["fingerprint"]:
            raise InputError(
                f"cannot resume {stored.folder}: it holds a replay of other calls. Give the same input, "
                "--calls, --max-bytes and --ranks as that run had, or start a new one with --out"
            )
        recorder._run = {**stored.run, "status": "running", "error": None}
        recorder._keep(recorder._unseen(stored.rank_rows))
        recorder._folder = Folder(out)
        return recorder

    def append(self, rank_rows: pa.Table) -> None:
        """Add the rows of complete calls. A call that is already recorded keeps its first rows."""
        rows = self._unseen(rank_rows)
        if not len(rows):
            return
        rows, before = self._located(rows), self._rows
        self._keep(rows)
        if self._folder:
            if not self._takes_parts:
                self.note()
            with _storing():
                files.write_part(self._folder, before, rows)

    def note(self, **run_keys: Any) -> None:
        """Set keys of run.json."""
        self._run.update(run_keys)
        if self._folder:
            with _storing():
                self._folder.create(files.PARTS)
                files.write_run(self._folder, self._run, self._plan.findings)
            self._takes_parts = True

    def finished(self) -> pa.Table:
        """The `repeat` and `call` of every call that is recorded, in order."""
        repeat, row = np.divmod(np.flatnonzero(self._seen), max(len(self._plan.group_calls), 1))
        return pa.table(
            {"repeat": repeat.astype(np.int32), "call": array(self._plan.group_calls, "call")[row]}
        )

    def finish(self, findings: Iterable[Finding], *, complete: bool) -> RunResult:
        """Write the final files. `findings` are the replay's own: the plan's and the rows' are added."""
        self._compact = [in_order(pa.concat_tables(self._compact + self._loose).combine_chunks())]
        self._loose = []
        record = dataclasses.replace(
            self._empty,
            rank_rows=self._compact[0],
            run={**self._run, "status": "complete" if complete else "incomplete"},
            folder=self._folder.location if self._folder else None,
        )
        record = dataclasses.replace(
            record, findings=with_validation(record, (*self._plan.findings, *findings))
        )
        if self._folder:
            with _storing():
                files.end(self._folder, record)
                self._folder.remove(files.PARTS)
        return record

    def _slots(self, rows: pa.Table) -> np.ndarray:
        calls = self._plan.group_calls
        return array(rows, "repeat").astype(np.int64) * len(calls) + positions(calls, array(rows, "call"))

    def _unseen(self, rows: pa.Table) -> pa.Table:
        slots = self._slots(rows)
        if (needed := slots.max(initial=-1) + 1) > len(self._seen):
            self._seen = np.pad(self._seen, (0, 2 * needed - len(self._seen)))
        seen = self._seen[slots]
        return rows.filter(~seen) if seen.any() else rows

    def _keep(self, rows: pa.Table) -> None:
        self._seen[self._slots(rows)] = True
        self._rows += len(rows)
        self._loose.append(rows)
        if len(self._loose) >= _LOOSE_BATCHES:  # a tiny table costs far more memory than its rows
            self._compact.append(pa.concat_tables(self._loose).combine_chunks())
            self._loose = []

    def _located(self, rows: pa.Table) -> pa.Table:
        """The rows as `KEPT_ROWS`: with the file and line of each task that received wrong data."""
        columns = {name: rows[name].combine_chunks() for name in RANK_ROWS.names}
        wrong = array(rows, "wrong") > 0
        if wrong.any():
            tasks, world = self._plan.tasks, len(self._plan.ranks)
            receivers = np.flatnonzero(
                np.isin(array(tasks, "call"), array(rows, "call")[wrong])
                & (array(tasks, "func") != Func.Send)
            )
            keys = array(tasks, "operation")[receivers] * world + array(tasks, "rank")[receivers]
            wanted = pa.array(array(rows, "wrong_operation") * world + array(rows, "rank"), mask=~wrong)
            found = pa.array(receivers).take(pc.index_in(wanted, pa.array(keys)))
            columns |= {"wrong_file": tasks["file"].take(found), "wrong_line": tasks["line"].take(found)}
        return make_table(KEPT_ROWS, columns)


@contextmanager
def _storing() -> Iterator[None]:
    """A folder that stops taking files in mid-run is no fault of the input."""
    try:
        yield
    except InputError as error:
        raise ReplayError(str(error)) from error
