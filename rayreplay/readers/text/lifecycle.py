"""Init, split, shrink, grow and teardown lines: each process's communicators."""

import re
from dataclasses import dataclass
from typing import Literal

from rayreplay import limits
from rayreplay.readers.text.fields import address
from rayreplay.readers.text.messages import MessageKind, Notes

_INFO = re.compile(
    r"(?:(nccl\w+) )?comm (0x[0-9a-f]+) rank (\d{1,18}) n[rR]anks (\d{1,18}) (.*?)- "
    r"(Init START|Init COMPLETE|Destroy|Abort)"
)
_PAIR = re.compile(r"(cudaDev|busId|commId|parent|splitCount|childCount|color) (\S+)")
_CALLED = re.compile(r"ncclComm(InitRank|Split|Shrink|Grow)\((.*)\)")
_ARGUMENTS = {
    "InitRank": ("comm", "nranks", "commId", "rank", "cudaDev"),
    "Split": ("parent", "color", "key", "comm", "rank", "nranks"),
    "Shrink": ("parent", "color", "key", "comm", "rank", "nranks"),
    "Grow": ("parent", "nranks", "comm"),
}
_NUMBER = re.compile(r"-?\d{1,18}")


@dataclass(frozen=True)
class Init:
    """One line about a communicator. The rank is -1 where the line does not give it."""

    phase: Literal["start", "call", "complete", "end"]
    api: str
    pointer: int
    rank: int
    nranks: int
    pairs: dict[str, str]


@dataclass(kw_only=True)
class CommHandle:
    """One process's hold on one communicator, from its first Init line on."""

    process: int
    pointer: int
    rank: int
    nranks: int
    position: int
    line: int
    api: str
    pairs: dict[str, str]
    phases: set[str]
    parent: int = -1
    """An index into the list of holds."""
    identity: str | None = None
    ended: int | None = None
    """The position of its teardown line."""

    @property
    def device(self) -> int:
        return int(text) if re.fullmatch(r"\d{1,9}", text := self.pairs.get("cudaDev", "")) else -1


def parse_init(text: str) -> Init | None:
    """None for a line that is torn, or that names no communicator."""
    if found := _INFO.search(text):
        api, pointer, rank, nranks, middle, ending = found.groups("")
        phase: Literal["start", "complete", "end"] = (
            "start" if ending == "Init START" else "complete" if ending == "Init COMPLETE" else "end"
        )
        return Init(phase, api, address(pointer), int(rank), int(nranks), dict(_PAIR.findall(middle)))
    if not (found := _CALLED.search(text)):
        return None
    values = [value.strip() for value in found[2].split(",")]
    if len(values) != len(_ARGUMENTS[found[1]]):
        return None
    pairs = dict(zip(_ARGUMENTS[found[1]], values, strict=True))
    pointer, rank, nranks = pairs.pop("comm"), pairs.pop("rank", "-1"), pairs.pop("nranks")
    if not (address(pointer) and _NUMBER.fullmatch(rank) and _NUMBER.fullmatch(nranks)):
        return None
    return Init("call", found[1], address(pointer), int(rank), int(nranks), pairs)


def read_holds(notes: Notes) -> tuple[list[CommHandle], list[int]]:
    """The holds in order of creation, and the positions of Init lines whose numbers cannot be true."""
    holds: list[CommHandle] = []
    absurd = []
    # By process and pointer, and also by rank: containers with one name and pid can share a log.
    live: dict[tuple[int, ...], int] = {}
    lines = notes.each([MessageKind.LIFECYCLE, MessageKind.CALLED_INIT], "process", "position", "line")
    for text, process, position, line in lines:
        if not (init := parse_init(text)):
            continue
        if not -1 <= init.rank < init.nranks or not 0 < init.nranks <= limits.MAX_RANKS:
            absurd.append(position)
            continue
        key = (process, init.pointer)
        index = live.get((*key, init.rank), live.get(key, -1))
        if init.phase == "end":
            if index >= 0 and holds[index].ended is None:
                holds[index].ended = position
            continue
        if index < 0 or not _continues(holds[index], init):
            index = len(holds)
            holds.append(
                CommHandle(
                    process=process,
                    pointer=init.pointer,
                    rank=init.rank,
                    nranks=init.nranks,
                    position=position,
                    line=line,
                    api=init.api,
                    pairs={},
                    phases=set(),
                )
            )
        hold = holds[index]
        if "parent" in init.pairs and hold.parent < 0:
            parent = live.get((process, address(init.pairs["parent"])), -1)
            hold.parent = parent if parent < index else -1
        _absorb(hold, init)
        live[key] = live[(*key, hold.rank)] = index
    return holds, absurd


def _continues(hold: CommHandle, init: Init) -> bool:
    """Whether a line is another of the up to three that one creation prints, not a reuse of the pointer."""
    if hold.ended is not None or init.phase in hold.phases or hold.nranks != init.nranks:
        return False
    if init.phase == "start" and "complete" in hold.phases:
        return False
    if init.phase == "complete" and "start" in hold.phases and "Grow" not in hold.api:
        ours, theirs = hold.pairs.get("commId"), init.pairs.get("commId")
        if ours and theirs and ours != theirs:
            return False
    return -1 in (hold.rank, init.rank) or hold.rank == init.rank


def _absorb(hold: CommHandle, init: Init) -> None:
    """START outranks COMPLETE, which for a grow has the parent's form. Both outrank the CALL line."""
    outranks = init.phase == "start" or (init.phase == "complete" and "start" not in hold.phases)
    if init.phase == "call" and hold.phases:
        # Its hash need not be the commId, and members must agree even if some lost their CALL line.
        init.pairs.pop("commId", None)
    elif outranks:
        hold.pairs.pop("commId", None)
    hold.pairs = hold.pairs | init.pairs if outranks else init.pairs | hold.pairs
    hold.api = (init.api or hold.api) if outranks else hold.api
    hold.rank = max(hold.rank, init.rank)
    hold.phases.add(init.phase)
