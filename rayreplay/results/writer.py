"""Collects a replay's rows as they arrive, in memory and in its result folder."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from rayreplay.collectives import Func
from rayreplay.columns.tables import array, make_table
from rayreplay.errors import InputError, ReplayError
from rayreplay.findings import Finding
from rayreplay.model.plan import Plan
from rayreplay.model.run_info import PlanSummary, RankSetup, RunInfo
from rayreplay.results import files
from rayreplay.results.folder import Folder
from rayreplay.results.legacy import with_first_tasks
from rayreplay.results.result import RunResult
from rayreplay.results.schema import RANK_ROWS, STORED_ROWS
from rayreplay.results.step_time import step_time
from rayreplay.results.tables import in_order, positions
from rayreplay.results.traffic import traffic
from rayreplay.results.validation import with_validation

_MAX_SMALL_BATCHES = 64
_FINGERPRINTED = ("call", "rank", "comm", "comm_rank", "nranks", "func", "count", "datatype", "op", "root")


def default_folder() -> str:
    """A time-stamped name that nothing in the current directory has."""
    stem = f"rayreplay-{datetime.now():%Y%m%d-%H%M%S}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def fingerprint(plan: Plan) -> str:
    """A hash that is equal for plans that make the same calls, even if their logs have other paths."""
    digest = hashlib.sha256()
    for name in (*_FINGERPRINTED, "in_place"):
        digest.update(array(plan.tasks, name).astype("<i8").data)
    for name in ("send_counts", "recv_counts"):
        digest.update(pc.list_flatten(plan.tasks[name]).to_numpy().astype("<i8").data)
    digest.update((array(plan.group_calls, "skipped") >= 0).tobytes())
    return digest.hexdigest()[:16]


def new_run_info(plan: Plan, setup: RankSetup, mode: str) -> RunInfo:
    """The `RunInfo` of a replay that starts now."""
    trace = PlanSummary(
        fingerprint=fingerprint(plan),
        world=len(plan.ranks),
        ranks=int(array(plan.ranks, "logged").sum()),
        communicators=len(plan.communicators),
        tasks=len(plan.tasks),
        left_out=plan.left_out,
    )
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return RunInfo(**vars(setup), status="running", started=started, mode=mode, trace=trace)


class ResultWriter:
    """One replay's results so far. If `out` names a folder, rows are stored before `append` returns."""

    def __init__(self, plan: Plan, info: RunInfo, *, out: str | os.PathLike[str] | None) -> None:
        self.info = info
        self.crashes: tuple[Finding, ...] = ()
        """Those of this attempt. `update` and `finish` store them."""
        self._earlier_crashes: tuple[Finding, ...] = ()
        self._plan = plan
        self._folder = None if out is None else Folder(out)
        self._empty = RunResult(
            group_calls=with_first_tasks(plan),
            rank_rows=STORED_ROWS.empty_table(),
            communicators=plan.communicators,
            traffic=traffic(plan),
            findings=plan.findings,
            info=info,
        )
        self._merged = [self._empty.rank_rows]
        self._small_batches: list[pa.Table] = []
        self._rows = 0
        self._seen = np.zeros(0, bool)  # for each of `_slots`, whether its rows have arrived
        self._ready_for_parts = False  # run.json says `running`, and the folder for the parts is there
        if self._folder:
            files.begin(self._folder, self._empty)

    @classmethod
    def resume(cls, plan: Plan, out: str | os.PathLike[str]) -> Self:
        """Continue the results in `out`, which must be those of this plan. Nothing is written yet."""
        stored = files.load(out)
        if stored.info.trace.fingerprint != fingerprint(plan):
            raise InputError(
                f"cannot resume {stored.folder}: it holds a replay of other calls. Give the same input, "
                "--calls, --max-bytes and --ranks as that run had, or start a new one with --out"
            )
        writer = cls(plan, dataclasses.replace(stored.info, status="running", error=None), out=None)
        writer._keep(writer._unseen(stored.rank_rows))
        writer._earlier_crashes = tuple(one for one in stored.findings if one.kind == "crashed")
        writer._folder = Folder(out)
        return writer

    def append(self, rank_rows: pa.Table) -> None:
        """Add the rows of complete calls. A call that is already stored keeps its first rows."""
        rows = self._unseen(rank_rows)
        if not len(rows):
            return
        rows, before = self._with_locations(rows), self._rows
        self._keep(rows)
        if self._folder:
            if not self._ready_for_parts:
                self.update(self.info)
            with _storing():
                files.write_part(self._folder, before, rows)

    def update(self, info: RunInfo) -> None:
        """Replace `self.info`, and write run.json again."""
        self.info = info
        if self._folder:
            with _storing():
                self._folder.create(files.PARTS)
                files.write_run(self._folder, info, self._findings())
            self._ready_for_parts = True

    def finished(self) -> pa.Table:
        """The `repeat` and `call` of every call that has rows, in order."""
        calls = array(self._plan.group_calls, "call")
        repeat, row = np.divmod(np.flatnonzero(self._seen), max(len(calls), 1))
        return pa.table({"repeat": repeat.astype(np.int32), "call": calls[row]})

    def finish(self, findings: Iterable[Finding], *, complete: bool) -> RunResult:
        """Write the final files. Give the engine's findings: those of the plan and the rows are added."""
        self._merged = [in_order(pa.concat_tables(self._merged + self._small_batches).combine_chunks())]
        self._small_batches = []
        info = dataclasses.replace(self.info, status="complete" if complete else "incomplete")
        if info.mode == "paced":
            info = dataclasses.replace(info, step=step_time(self._plan, self._merged[0], info.restarts))
        result = dataclasses.replace(
            self._empty,
            rank_rows=self._merged[0],
            findings=(*self._findings(), *findings),
            info=info,
            folder=self._folder.location if self._folder else None,
        )
        result = with_validation(result)
        if self._folder:
            with _storing():
                files.end(self._folder, result)
                self._folder.remove(files.PARTS)
        return result

    def _findings(self) -> tuple[Finding, ...]:
        return (*self._earlier_crashes, *self.crashes, *self._plan.findings)

    def _slots(self, rows: pa.Table) -> np.ndarray:
        """A number for each row's repetition and call. With 10 calls, call 3 of repetition 2 has 23."""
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
        self._small_batches.append(rows)
        if len(self._small_batches) >= _MAX_SMALL_BATCHES:  # a tiny table costs far more memory than its rows
            self._merged.append(pa.concat_tables(self._small_batches).combine_chunks())
            self._small_batches = []

    def _with_locations(self, rows: pa.Table) -> pa.Table:
        """The rows as `STORED_ROWS`: with the file and line of each task that received wrong data."""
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
        return make_table(STORED_ROWS, columns)


@contextmanager
def _storing() -> Iterator[None]:
    """A write that fails during the replay, as on a full disk, is a `ReplayError` (exit status 3)."""
    try:
        yield
    except InputError as error:
        raise ReplayError(str(error)) from error
