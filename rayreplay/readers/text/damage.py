"""Where a log has lost records: torn lines, overwritten files, cut ends and Ray's folded repeats."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayreplay.columns.relations import Rows, distinct, firsts, latest, number, take
from rayreplay.columns.tables import make_table
from rayreplay.findings import Finding
from rayreplay.model.logs import LOSSES
from rayreplay.readers.text import messages
from rayreplay.readers.text.fields import address
from rayreplay.readers.text.functions import FUNCTIONS
from rayreplay.readers.text.lifecycle import CommHandle
from rayreplay.readers.text.lines import CUT, HOLE
from rayreplay.readers.text.messages import MessageKind, Notes
from rayreplay.readers.text.processes import Processes
from rayreplay.units import plural

_DAMAGE = re.compile(f"{messages.DAMAGE}|{CUT}")
_BEGUN = re.compile(r"^NCCL INFO [A-Za-z][\w-]*:\s+opCount\s")
_FIRST_HALF = re.compile(messages.FIRST_HALF)
_SECOND_HALF = re.compile(messages.SECOND_HALF)
_TORN_CALL_LINE = re.compile(messages.TORN_CALL_LINE)
_FOLDED = re.compile(messages.FOLDED)
_POINTER = re.compile(r"comm (0x[0-9a-f]+) \[")
_STREAM = re.compile(r"stream (0x[0-9a-f]+)")
_CUT_RECORD = re.compile(
    r"^(?:NCCL INFO ?[\w-]*(?:: ?[opCunt]*)?"
    rf"|[\w.-]*[A-Za-z][\w.-]*:\d+(?::\d*(?: \[?\d*\]?)?[NCLIFO A]*)?){CUT}"
)
_LOCATIONS = 5

TORN = "torn or incomplete record"
OVERWRITTEN = "overwritten stretch"
CUT_SHORT = "file that ends inside a record"
FOLDED = "line that Ray folded"
_ADVICE = {
    TORN: "Give each process a file of its own, with NCCL_DEBUG_FILE=run.%h.%p.log.",
    OVERWRITTEN: "Give each process a file of its own, with NCCL_DEBUG_FILE=run.%h.%p.log.",
    FOLDED: "Set RAY_DEDUP_LOGS=0, or NCCL_DEBUG_FILE=run.%h.%p.log.",
}


@dataclass(frozen=True)
class Loss:
    """One row of the losses. Process 0, pointer 0 and -1 records stand for `not known`."""

    position: int
    line: int
    process: int = 0
    pointer: int = 0
    records: int = -1


class Damage:
    """Collects what one log has lost."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self.losses: list[Loss] = []
        self._seen: list[tuple[str, int, int]] = []
        """What the finding tells of: the cause, line and process."""
        self._cut_files: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._seen or self.losses)

    def lose_calls(self, calls: Rows, which: np.ndarray, *, torn: bool) -> Rows:
        """The calls without some, which become losses. Those that are not `torn` have their own finding."""
        columns = (calls[name][which].tolist() for name in ("position", "line", "process", "pointer"))
        for position, line, process, pointer in zip(*columns, strict=True):
            self.losses.append(Loss(position, line, process, pointer, records=1))
            if torn:
                self._tear(line, process)
        return take(calls, ~which)

    def lose_beginnings(self, calls: Rows, which: np.ndarray) -> np.ndarray:
        """Notes that any number of records precede some calls. Returns those that no damage explains."""
        if bulk := [loss.position for loss in self.losses if not loss.process and loss.records != 1]:
            which = which & (calls["position"] < min(bulk))
        columns = (calls[name][which].tolist() for name in ("position", "line", "process"))
        self.losses += [Loss(*place) for place in zip(*columns, strict=True)]
        return which

    def _tear(self, line: int, process: int) -> None:
        lines = self._processes.lines
        file = int(lines.file(np.array(line)))
        if at_end := line == lines.starts[file + 1] - 1 and lines.unfinished[file]:
            self._cut_files.add(file)
        self._seen.append((CUT_SHORT if at_end else TORN, line, process))

    def read_fragments(self, calls: Rows, notes: Notes) -> None:
        """Finds the pieces of records, and counts a record once although its two halves lie apart."""
        suspects = [index for index, text in enumerate(notes.texts) if _DAMAGE.search(text)]
        rows = take(notes.rows, np.isin(notes.rows["text"], suspects))
        if not len(rows["text"]):
            return
        by_pointer, by_stream = _sole_users(calls, "pointer"), _sole_users(calls, "stream")
        only_traced = set(np.unique(calls["process"][calls["twin"]]).tolist())
        waiting: Counter[int] = Counter()
        columns = (rows[name].tolist() for name in ("text", "kind", "position", "line", "process"))
        for index, kind, position, line, process in zip(*columns, strict=True):
            text = notes.texts[index]
            self._read_marks(text, kind, position, line)
            if kind in (MessageKind.WARNING, MessageKind.OBSOLETE_CALL):
                continue
            first, second = _FIRST_HALF.search(text), _SECOND_HALF.search(text)
            pointer = address(found[1]) if (found := _POINTER.search(text)) else 0
            stream = address(found[1]) if (found := _STREAM.search(text)) else 0
            owner = by_pointer.get(pointer) or by_stream.get(stream, 0)
            if _TORN_CALL_LINE.match(text) and not second:
                self._tear(line, process)
                self.losses += [Loss(position, line, process)] * (process in only_traced)
            elif first or _CUT_RECORD.match(text):
                # The prefix is this record's only if the record starts the message.
                process = process if text.startswith("NCCL") and (not first or _BEGUN.match(text)) else owner
                whole = bool(second) and owner in (0, process)
                self.losses.append(Loss(position, line, process, pointer if owner in (0, process) else 0, 1))
                self._tear(line, process)
                if whole:
                    continue
                waiting[process] += 1
            if second:
                begun = owner if waiting[owner] else 0 if owner else next(iter(+waiting), 0)
                if waiting[begun]:
                    waiting[begun] -= 1
                else:
                    self.losses.append(Loss(position, line, owner, pointer, 1))
                    self._tear(line, owner)

    def _read_marks(self, text: str, kind: MessageKind, position: int, line: int) -> None:
        if HOLE in text:
            self.losses.append(Loss(position, line))
            self._seen.append((OVERWRITTEN, line, 0))
        is_call = text.startswith((messages.AFTER_CALL, "NCCL CALL"))
        if (found := _FOLDED.search(text)) and (is_call or kind == MessageKind.LIFECYCLE):
            self._seen.append((FOLDED, line, 0))
            if is_call:
                # The line that Ray prints is one of the repeats. The others came from any process.
                self.losses.append(Loss(position, line, records=max(int(found[1]) - 1, 1)))

    def mend_strays(self, calls: Rows, names: list[str], holds: list[CommHandle]) -> Rows:
        """Gives a whole record whose prefix was torn off, or is another's, to the owner of its pointer."""
        anonymous = calls["process"] == 0
        if anonymous.all() or not (self or anonymous.any()):
            return calls
        use = number(calls["process"], calls["pointer"])
        first, counts = firsts(use), np.bincount(use).tolist()
        announced = {(hold.process, hold.pointer) for hold in holds}
        uses = list(
            zip(calls["process"][first].tolist(), calls["pointer"][first].tolist(), counts, strict=True)
        )
        owners = defaultdict(list)
        for process, pointer, count in uses:
            if process and (count > 2 or (process, pointer) in announced or not self):
                owners[pointer].append((process, count))
        owner = np.array([process for process, _, _ in uses], np.int32)
        for index, (process, pointer, count) in enumerate(uses):
            rare = count <= 2 and (process, pointer) not in announced and bool(self)
            if len(found := owners[pointer]) == 1 and (not process or (rare and found[0][1] >= 10 * count)):
                owner[index] = found[0][0]
            elif not process and found:
                owner[index] = -1
        moved = np.flatnonzero(owner[use] != calls["process"])
        calls["process"] = np.maximum(owner[use], 0)
        keys, settled = [calls["process"], calls["pointer"]], np.ones(len(use), bool)
        settled[moved] = False
        before = latest(
            [key[moved] for key in keys],
            calls["position"][moved],
            [key[settled] for key in keys],
            calls["position"][settled],
        )
        for name in ("tid", "device"):
            calls[name][moved] = np.append(calls[name][settled], -1)[before]
        # The tear may have gone through the name: `Reduce` is also what is left of `AllReduce`.
        doubtful = np.array(
            [name not in FUNCTIONS or name in ("Reduce", "Gather", "Scatter") for name in names]
        )
        return self.lose_calls(calls, (owner[use] < 0) | (~settled & doubtful[calls["name"]]), torn=True)

    def table(self, calls: Rows, handles: Rows, process_row: np.ndarray, handle_row: np.ndarray) -> pa.Table:
        """The losses, against the final calls."""
        lines = self._processes.lines
        losses = list(self.losses)
        # A file that was cut has lost whatever any of its processes printed next.
        cut = self._cut_files | {index for index, source in enumerate(lines.sources) if source.broken}
        if cut:
            for process, file in distinct(calls["process"], lines.file(calls["line"])):
                if file in cut:
                    after = np.searchsorted(calls["line"], lines.starts[file + 1]) - 1
                    losses.append(Loss(calls["position"][after] + 1, lines.starts[file + 1] - 1, process))
        losses.sort(key=lambda loss: loss.position)
        position, line, process, records = (
            np.array([getattr(loss, name) for loss in losses], np.int64)
            for name in ("position", "line", "process", "records")
        )
        pointer = np.array([loss.pointer for loss in losses], np.uint64)
        handle = latest(
            [process, pointer], position, [handles["process"], handles["pointer"]], handles["position"]
        )
        file, line = lines.locate(line)
        columns = {
            "before": np.searchsorted(calls["position"], position),
            "process": np.where(process > 0, process_row[process], -1),
            "handle": np.where(process > 0, handle_row[handle], -1),
            "records": records,
            "file": file,
            "line": line,
        }
        return make_table(LOSSES, columns)

    def findings(self) -> list[Finding]:
        """One finding for all the damage, if there is any."""
        if not self._seen:
            return []
        causes = Counter(cause for cause, _, _ in self._seen)
        counted = ", ".join(f"{cause} ({count:,})" for cause, count in causes.items())
        advice = dict.fromkeys(_ADVICE[cause] for cause in causes if cause in _ADVICE)
        places = sorted({(line, process) for _, line, process in self._seen})
        message = (
            f"The log is damaged in {plural(len(self._seen), 'place')}: {counted}. "
            "What was printed there is lost, which is no fault of the job."
        )
        return [
            Finding(
                rule="torn-lines",
                kind="damaged",
                severity="warning",
                message=" ".join([message, *advice]),
                locations=tuple(
                    self._processes.location(process, line) for line, process in places[:_LOCATIONS]
                ),
            )
        ]


def _sole_users(calls: Rows, column: str) -> dict[int, int]:
    """For each address that only one process uses, that process."""
    users: dict[int, int] = {}
    for value, process in distinct(calls[column], calls["process"]):
        if value and process:
            users[value] = 0 if value in users else process
    return users
