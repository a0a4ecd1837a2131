"""What a log has lost to torn lines, overwritten files, cut ends and Ray's folding of repeated lines."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from rayreplay.columns.relations import distinct_rows, latest, tuples
from rayreplay.columns.tables import make_table
from rayreplay.findings import Finding
from rayreplay.model.logs import LOSSES
from rayreplay.readers.text.lines import LogFiles
from rayreplay.readers.text.processes import MOST_LOCATIONS, Processes
from rayreplay.readers.text.records import CallRecords, HandleColumns
from rayreplay.units import plural

TORN = "torn or incomplete record"
OVERWRITTEN = "overwritten stretch"
CUT_SHORT = "file that ends inside a record"
FOLDED = "line that Ray folded"
_ADVICE = {
    TORN: "Give each process a file of its own, with NCCL_DEBUG_FILE=run.%h.%p.log.",
    OVERWRITTEN: "Give each process a file of its own, with NCCL_DEBUG_FILE=run.%h.%p.log.",
    FOLDED: "Set RAY_DEDUP_LOGS=0, or NCCL_DEBUG_FILE=run.%h.%p.log.",
}
_Calls = TypeVar("_Calls", bound=CallRecords)


class LostRecords(NamedTuple):
    """A place where call records are missing. The defaults stand for values that are not known."""

    position: int
    line: int
    process: int = 0
    pointer: int = 0
    records: int = -1


class DamagedLine(NamedTuple):
    cause: str
    line: int
    process: int = 0


@dataclass(frozen=True)
class Damage:
    """The two lists differ: a torn `ncclGroupEnd()` loses no call, and an excerpt has no damaged line."""

    losses: list[LostRecords]
    lines: list[DamagedLine]

    def __bool__(self) -> bool:
        return bool(self.losses or self.lines)


def lose_calls(calls: _Calls, which: np.ndarray, damage: Damage, *, torn: bool) -> tuple[_Calls, Damage]:
    """Moves some calls to the losses. Those that are not `torn` are reported by the caller."""
    lost = calls.take(which)
    rows = tuples(lost.position, lost.line, lost.process, lost.pointer)
    losses = [LostRecords(position, line, process, pointer, 1) for position, line, process, pointer in rows]
    lines = [DamagedLine(TORN, loss.line, loss.process) for loss in losses if torn]
    return calls.take(~which), Damage(damage.losses + losses, damage.lines + lines)


def _is_cut_short(damaged: DamagedLine, files: LogFiles) -> bool:
    """Whether a torn record is on a last line that has no line break."""
    file = int(files.index(damaged.line))
    is_last = damaged.line == files.starts[file + 1] - 1
    return damaged.cause == TORN and is_last and files.each[file].unfinished


def loss_table(
    damage: Damage,
    calls: CallRecords,
    handles: HandleColumns,
    process_row: np.ndarray,
    handle_row: np.ndarray,
    files: LogFiles,
) -> pa.Table:
    """The `LOSSES` table."""
    losses = list(damage.losses)
    # A file that was cut short has lost whatever any of its processes printed next.
    cut = {int(files.index(damaged.line)) for damaged in damage.lines if _is_cut_short(damaged, files)}
    cut |= {index for index, file in enumerate(files.each) if file.broken}
    if cut:
        for process, file in distinct_rows(calls.process, files.index(calls.line)):
            if file in cut:
                end = files.starts[file + 1]
                last_call = np.searchsorted(calls.line, end) - 1
                losses.append(LostRecords(calls.position[last_call] + 1, end - 1, process))
    losses.sort(key=lambda loss: loss.position)
    position, line, process, pointer, records = np.array(losses, object).reshape(-1, 5).T
    position, line, process, records = np.array([position, line, process, records], np.int64)
    pointer = pointer.astype(np.uint64)
    handle = latest([process, pointer], position, [handles.process, handles.pointer], handles.position)
    file, line = files.locate(line)
    columns = {
        "before": np.searchsorted(calls.position, position),
        "process": np.where(process > 0, process_row[process], -1),
        "handle": np.where(process > 0, handle_row[handle], -1),
        "records": records,
        "file": file,
        "line": line,
    }
    return make_table(LOSSES, columns)


def damage_findings(damage: Damage, processes: Processes) -> list[Finding]:
    """One finding for all the damaged lines, if there are any."""
    if not damage.lines:
        return []
    files = processes.files
    causes = Counter(CUT_SHORT if _is_cut_short(each, files) else each.cause for each in damage.lines)
    counted = ", ".join(f"{cause} ({count:,})" for cause, count in causes.items())
    advice = dict.fromkeys(_ADVICE[cause] for cause in causes if cause in _ADVICE)
    places = sorted({(each.line, each.process) for each in damage.lines})[:MOST_LOCATIONS]
    message = (
        f"The log is damaged in {plural(len(damage.lines), 'place')}: {counted}. "
        "What was printed there is lost, which is no fault of the job."
    )
    finding = Finding(
        rule="torn-lines",
        kind="damaged",
        severity="warning",
        message=" ".join([message, *advice]),
        locations=tuple(processes.location(process, line) for line, process in places),
    )
    return [finding]
