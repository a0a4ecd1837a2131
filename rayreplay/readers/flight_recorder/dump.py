"""Loads one dump, pickled or JSON, and checks its fields. Field names are PyTorch's."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from rayreplay import limits
from rayreplay.readers.flight_recorder.plain_pickle import load_plain
from rayreplay.readers.pytorch.fields import Malformed, Time, Whole, checked, integer, integers, library, text
from rayreplay.readers.pytorch.model import RankFile, compact
from rayreplay.readers.sources import Source

_RANK_AT_END = re.compile(r"([0-9]{1,9})(?:\.[A-Za-z][A-Za-z0-9]*)*$")
_RANK_BY_WORD = re.compile(r"(?<!local_)rank[_-]?([0-9]{1,9})[^/]*$")
_WITHOUT_END_MARKERS = ("nccl2:", "nccl-lazy:", "ncclx:", "rcclx:")
"""The prefixes of PyTorch's newer backends."""
_BACKENDS = ("nccl:", "rccl:", *_WITHOUT_END_MARKERS)
_ITEMS_PER_BYTE = 16
"""A small pickle can refer to one long list many times, and the reader would copy it each time."""

_Shape = Annotated[tuple[Whole, ...], Meta(max_length=64)]
_NumberOrNone = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # -1 means none


class StackFrame(Struct, frozen=True, gc=False):  # there are many, and they form no cycles
    name: str
    filename: str
    line: _NumberOrNone


class Entry(Struct, gc=False):
    """One PyTorch call, or the `nccl:coalesced` entry that ends a batch of them."""

    record_id: Whole  # counts all of the rank's entries, from 0
    pg_id: Whole  # the group's key in `pg_status`, which differs from rank to rank
    process_group: tuple[str, str]  # name and description
    profiling_name: str  # such as `nccl:all_reduce` or `nccl:send 0->1`
    collective_seq_id: Whole  # these two: how many of each the rank has made in this group so far
    p2p_seq_id: Whole
    input_sizes: tuple[_Shape, ...]
    input_dtypes: tuple[str, ...]
    output_sizes: tuple[_Shape, ...]
    output_dtypes: tuple[str, ...]
    is_p2p: bool = False
    op_id: Whole | None = None  # counts the group's collectives and messages together
    state: str = "scheduled"
    retired: bool = True  # PyTorch's watchdog has stopped watching it
    time_created_ns: Time = 0
    time_discovered_completed_ns: Time | None = None  # the watchdog looks every 100 ms
    duration_ms: Time | None = None
    frames: tuple[StackFrame, ...] = ()
    line: int = 0  # not PyTorch's: the entry's position in the file, from 1
    uses_library: bool = False  # nor this: whether its backend is NCCL or RCCL

    def __post_init__(self) -> None:
        self.process_group = text(self.process_group[0]), text(self.process_group[1])
        self.profiling_name = text(self.profiling_name)
        self.uses_library = self.profiling_name.startswith(_BACKENDS)
        if (len(self.input_sizes), len(self.output_sizes)) != (
            len(self.input_dtypes),
            len(self.output_dtypes),
        ):
            raise ValueError("its sizes and its dtypes differ in length")

    @property
    def marks_batches(self) -> bool:
        """Whether its backend ends a batch of messages with a `coalesced` entry."""
        return not self.profiling_name.startswith(_WITHOUT_END_MARKERS)


class _GroupConfig(Struct):
    ranks: str | list[Any]
    desc: str = ""


class GroupStatus(Struct):
    """Sequence numbers. Despite the names, they are `p2p_seq_id`s if the call was a Send or Recv."""

    enqueued: _NumberOrNone = field(name="last_enqueued_collective")
    completed: _NumberOrNone = field(name="last_completed_collective")


class _DumpFields(Struct):
    pg_config: dict[str, _GroupConfig] | None = None
    pg_status: dict[Whole, GroupStatus] = {}
    entries: list[Any] = []
    comm_lib_version: str | None = None
    nccl_version: str | None = None


class GroupEntries(Struct, frozen=True, gc=False):
    """A summary of one dump's entries for one process group."""

    line: int
    process_group: tuple[str, str]
    pg_id: int
    """These three are those of the first entry."""
    last_collective: int
    last_p2p: int
    all_p2p: bool
    """The dump holds every Send and Recv that the rank made in the group."""
    counts_batches: bool
    """A batch of messages raised `collective_seq_id`, as it does in older PyTorch.

    Ranks that sent different numbers of batches then give one collective different numbers.
    """


@dataclass(eq=False, kw_only=True)
class Dump(RankFile):
    """What is kept of one dump once its entries have become calls."""

    config: dict[str, tuple[str, Sequence[int]]]
    """Description and members by group name. The default group may list no members."""
    status: dict[int, GroupStatus]
    """By `pg_id`."""
    summaries: dict[str, GroupEntries]
    """By group name."""
    empty: bool
    gapless: bool
    """Its entries are consecutive, so it was not filtered down to the unfinished ones."""
    whole: bool
    """It is gapless and starts at entry 0, so it holds every call since the job began."""
    counts_from_zero: bool
    """Its entries show that `status` counts from 0, as it does with PyTorch's newer backends."""


def load_dump(source: Source) -> tuple[Dump, list[Entry]]:
    """The dump, still without calls or summaries, and its entries in the order in which they were made."""
    data = source.whole(limits.MAX_DUMP_BYTES)
    content = load_plain(data) if data.startswith(b"\x80") else _load_json(data)
    top = checked(content, _DumpFields, "its top level")
    if top.pg_config is None:
        raise Malformed("it has no pg_config, so it is something else or too old")
    room = _ITEMS_PER_BYTE * len(data) - sum(len(group.ranks) for group in top.pg_config.values())
    _check_room(room)
    config = {text(name): (text(group.desc), _members(group.ranks)) for name, group in top.pg_config.items()}
    entries: dict[int, Entry] = {}
    for line, raw in enumerate(top.entries, 1):
        entry = checked(raw, Entry, f"entry {line}")
        entry.line = line
        room -= len(entry.frames) + sum(
            map(len, shapes := entry.input_sizes + entry.output_sizes), len(shapes)
        )
        _check_room(room)
        if entries.setdefault(entry.record_id, entry) is not entry:
            raise Malformed(f"entry {line}: record_id is repeated")
    gapless = bool(entries) and max(entries) - min(entries) < len(entries)
    dump = Dump(
        file=source.name,
        rank=_rank(source.name, [members for _, members in config.values() if members]),
        library=library(top.comm_lib_version or top.nccl_version),
        config=config,
        status=top.pg_status,
        summaries={},
        empty=not entries,
        gapless=gapless,
        whole=gapless and 0 in entries,
        counts_from_zero=any(
            not entry.marks_batches and entry.op_id == entry.collective_seq_id + entry.p2p_seq_id - 1
            for entry in {entry.pg_id: entry for entry in entries.values()}.values()
        ),
    )
    return dump, [entries[record_id] for record_id in sorted(entries)]


def _check_room(items: int) -> None:
    if items < 0:
        raise Malformed("it refers to the same data far more often than a real dump does")


def _members(ranks: str | list[Any]) -> Sequence[int]:
    return _members_in_text(ranks) if isinstance(ranks, str) else _read_members(ranks)


def _read_members(ranks: str | list[Any]) -> Sequence[int]:
    return compact(integers(ranks, "ranks", limits.MAX_RANKS - 1) or ())


_members_in_text = lru_cache(maxsize=64)(_read_members)
"""Every dump lists all ranks of the job, and parsing that each time would grow with their square."""


def _load_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"the JSON is cut short or damaged ({error})") from None


def rank_in_name(file: str) -> str | None:
    """A dump does not state its rank. PyTorch ends the file's name with it, as in `nccl_trace_rank_3`."""
    found = _RANK_AT_END.search(file) or _RANK_BY_WORD.search(file)
    return found[1] if found else None


def _rank(file: str, groups: list[Sequence[int]]) -> int:
    """From the name. Failing that, a dump that lists groups [0, 1] and [1, 3] can only be rank 1's."""
    if digits := rank_in_name(file):
        return integer(digits, "the rank in its name", high=limits.MAX_RANKS - 1)
    common = set(groups[0]).intersection(*groups) if groups else set()
    if len(common) != 1:
        raise Malformed("its name does not end with its rank. Rename it to something like trace_3")
    return common.pop()
