"""One dump, checked and reduced to what the reader needs."""

import json
import re
from dataclasses import dataclass
from typing import Any

from rayreplay import limits
from rayreplay.errors import InputError
from rayreplay.readers.flight_recorder.plain_pickle import load_plain
from rayreplay.readers.pytorch.fields import Malformed, integer, integers, library, number, text, typed
from rayreplay.readers.sources import Source
from rayreplay.units import format_size

_MOST_FRAMES = 16
_MOST_DIMENSIONS = 64
_RANK_AT_END = re.compile(r"([0-9]{1,9})(?:\.[A-Za-z][A-Za-z0-9]*)*$")
_RANK_BY_WORD = re.compile(r"(?<!local_)rank[_-]?([0-9]{1,9})[^/]*$")


@dataclass(slots=True, kw_only=True)
class Entry:
    """One PyTorch call, or the mark that closes a batch of them."""

    line: int
    record: int
    group_id: int
    group_name: str
    description: str
    backend: str
    name: str
    p2p: bool
    collective_sequence: int
    p2p_sequence: int
    inputs: list[tuple[str, int]]
    """The type and the number of elements of each tensor."""
    outputs: list[tuple[str, int]]
    finished: bool
    time_us: float
    recorded_us: float | None
    stack: str | None


@dataclass(kw_only=True)
class Dump:
    file: str
    rank: int
    library: str | None
    config: dict[str, tuple[str, tuple[int, ...]]]
    """Description and members by group name. The default group may list no members."""
    status: dict[int, tuple[int, int]]
    """The last call enqueued and the last completed, by an id that only this rank uses."""
    entries: list[Entry]

    @property
    def gapless(self) -> bool:
        """It was not filtered down to the unfinished entries."""
        return bool(self.entries) and self.entries[-1].record - self.entries[0].record < len(self.entries)

    @property
    def whole(self) -> bool:
        """It holds every call since the job began."""
        return self.gapless and self.entries[0].record == 0


def load_dump(source: Source) -> Dump:
    """Read either form."""
    with source.open() as stream:
        data = stream.read(limits.MAX_DUMP_BYTES + 1)
    try:
        if len(data) > limits.MAX_DUMP_BYTES:
            raise Malformed(f"it is larger than the limit of {format_size(limits.MAX_DUMP_BYTES)}")
        top = load_plain(data) if data.startswith(b"\x80") else _load_json(data)
        return _Parser(len(data)).dump(source.name, typed(top, dict, "the top level"))
    except Malformed as error:
        raise InputError(f"{source.name}: cannot be read as a Flight Recorder dump: {error}.") from None


def _load_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"the JSON is cut short or damaged ({error})") from None


class _Parser:
    def __init__(self, size_bytes: int) -> None:
        # A pickle can refer to one long list many times, so the work is bounded by the file's size.
        self._steps_left = 16 * size_bytes
        self._stacks: dict[str, str] = {}
        self._frames: dict[int, str] = {}

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise Malformed("it refers to the same data far more often than a real dump does")

    def dump(self, file: str, top: dict[str, Any]) -> Dump:
        if "pg_config" not in top:
            raise Malformed("it has no pg_config, so it is something else or too old")
        config = {}
        for name, group in typed(top["pg_config"], dict, "pg_config").items():
            ranks = typed(group, dict, "a group of pg_config").get("ranks")
            self._spend(len(ranks) if isinstance(ranks, str | list) else 0)
            members = integers(ranks, "a group's ranks", limits.MAX_RANKS - 1) or ()
            config[text(name, "a group's name")] = text(group.get("desc", ""), "desc"), tuple(members)
        status = {
            integer(key, "a key of pg_status"): (
                integer(typed(group, dict, "pg_status").get("last_enqueued_collective"), "pg_status", -1),
                integer(group.get("last_completed_collective"), "pg_status", -1),
            )
            for key, group in typed(top.get("pg_status", {}), dict, "pg_status").items()
        }
        entries = {}
        for line, raw in enumerate(typed(top.get("entries", []), list, "entries"), 1):
            try:
                entry = self._entry(line, typed(raw, dict, "it"))
                if entry.record in entries:
                    raise Malformed("record_id is repeated")
            except Malformed as error:
                raise Malformed(f"entry {line}: {error}") from None
            entries[entry.record] = entry
        return Dump(
            file=file,
            rank=_rank(file, [members for _, members in config.values() if members]),
            library=library(top.get("comm_lib_version") or top.get("nccl_version")),
            config=config,
            status=status,
            entries=[entries[record] for record in sorted(entries)],
        )

    def _entry(self, line: int, raw: dict[str, Any]) -> Entry:
        group = typed(raw.get("process_group"), list, "process_group")
        if len(group) != 2:
            raise Malformed("process_group is not a name and a description")
        backend, _, name = text(raw.get("profiling_name"), "profiling_name").partition(":")
        duration_ms = raw.get("duration_ms")
        return Entry(
            line=line,
            record=integer(raw.get("record_id"), "record_id"),
            group_id=integer(raw.get("pg_id"), "pg_id"),
            group_name=text(group[0], "process_group"),
            description=text(group[1], "process_group"),
            backend=backend,
            name=name,
            p2p=bool(raw.get("is_p2p")),
            collective_sequence=integer(raw.get("collective_seq_id"), "collective_seq_id"),
            p2p_sequence=integer(raw.get("p2p_seq_id"), "p2p_seq_id"),
            inputs=self._tensors(raw, "input"),
            outputs=self._tensors(raw, "output"),
            # The state alone says `completed` of a batch that has not even been launched.
            finished=raw.get("state") == "completed" and bool(raw.get("retired", True)),
            time_us=number(raw.get("time_created_ns", 0), "time_created_ns") / 1000,
            recorded_us=None if duration_ms is None else number(duration_ms, "duration_ms") * 1000,
            stack=self._stack(typed(raw.get("frames", []), list, "frames")),
        )

    def _tensors(self, raw: dict[str, Any], side: str) -> list[tuple[str, int]]:
        shapes = typed(raw.get(f"{side}_sizes"), list, f"{side}_sizes")
        dtypes = typed(raw.get(f"{side}_dtypes"), list, f"{side}_dtypes")
        if len(shapes) != len(dtypes):
            raise Malformed(f"{side}_sizes and {side}_dtypes differ in length")
        tensors = []
        for dtype, shape in zip(dtypes, shapes, strict=True):
            self._spend(1 + len(typed(shape, list, "a shape")))
            elements = 1
            for size in shape[:_MOST_DIMENSIONS]:
                elements *= integer(size, "a dimension")
            tensors.append((text(dtype, "a dtype"), integer(elements, "a size", high=limits.MAX_CALL_BYTES)))
        return tensors

    def _stack(self, frames: list[Any]) -> str | None:
        stack = "\n".join(map(self._frame, frames[:_MOST_FRAMES]))
        return self._stacks.setdefault(stack, stack) or None

    def _frame(self, frame: Any) -> str:
        # A pickle stores each frame once, however many entries pass through it.
        if id(frame) not in self._frames:
            name = text(typed(frame, dict, "a frame").get("name"), "a frame's name")
            place = f"{text(frame.get('filename'), 'filename')}:{integer(frame.get('line'), 'line', -1)}"
            self._frames[id(frame)] = f"{name} at {place}".replace("\n", " ")
        return self._frames[id(frame)]


def rank_in_name(file: str) -> str | None:
    """A dump does not state its rank. PyTorch ends the file's name with it."""
    found = _RANK_AT_END.search(file) or _RANK_BY_WORD.search(file)
    return found[1] if found else None


def _rank(file: str, groups: list[tuple[int, ...]]) -> int:
    if digits := rank_in_name(file):
        return integer(digits, "the rank in its name", high=limits.MAX_RANKS - 1)
    common = set(groups[0]).intersection(*groups) if groups else set()
    if len(common) != 1:
        raise Malformed("its name does not end with its rank. Rename it to something like trace_3")
    return common.pop()
