"""The lines that create and destroy communicators: init, split, shrink, grow, destroy and abort.

One creation prints up to three lines:

    NCCL INFO ncclCommInitRank comm 0x55a0 rank 1 nranks 4 cudaDev 1 busId 1b000 commId 0xabc - Init START
    NCCL CALL ncclCommInitRank(0x55a0, 4, 0xabc, 1, 1)
    NCCL INFO ncclCommInitRank comm 0x55a0 rank 1 nranks 4 cudaDev 1 busId 1b000 commId 0xabc - Init COMPLETE
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from rayreplay import limits
from rayreplay.readers.text.fields import address
from rayreplay.readers.text.messages import LogMessage, MessageKind, MessageTable

_INFO = re.compile(
    r"(?:(nccl\w+) )?comm (0x[0-9a-f]+) rank (\d{1,18}) n[rR]anks (\d{1,18}) (.*?)- "
    r"(Init START|Init COMPLETE|Destroy|Abort)"
)
_VALUE = re.compile(r"(cudaDev|busId|commId|parent|splitCount|childCount|color) (\S+)")
_CALLED = re.compile(r"ncclComm(InitRank|Split|Shrink|Grow)\((.*)\)")
_ARGUMENTS = {
    "InitRank": ("comm", "nranks", "commId", "rank", "cudaDev"),
    "Split": ("parent", "color", "key", "comm", "rank", "nranks"),
    "Shrink": ("parent", "color", "key", "comm", "rank", "nranks"),
    "Grow": ("parent", "nranks", "comm"),
}
_NUMBER = re.compile(r"-?\d{1,18}")
_Phase = Literal["start", "call", "complete", "end"]
_PHASES: dict[str, _Phase] = {"Init START": "start", "Init COMPLETE": "complete"}


@dataclass(frozen=True)
class InitLine:
    """One line about a communicator. The rank is -1 where the line does not give it."""

    phase: _Phase
    api: str
    pointer: int
    comm_rank: int
    nranks: int
    values: dict[str, str]
    """The other values by name, such as `commId` and `color`."""


@dataclass(kw_only=True, eq=False)
class CommInit:
    """What the lines of one creation say about one handle. Its place is that of the first line."""

    process: int
    pointer: int
    comm_rank: int
    nranks: int
    position: int
    line: int
    api: str
    values: dict[str, str] = field(default_factory=dict)
    phases: set[str] = field(default_factory=set)
    parent: int = -1
    """The index of the handle that it was split from."""
    ended: int | None = None
    """The position of its Destroy or Abort line."""

    @property
    def device(self) -> int:
        return int(text) if re.fullmatch(r"\d{1,9}", text := self.values.get("cudaDev", "")) else -1


def init_lines(messages: MessageTable) -> Iterator[tuple[LogMessage, InitLine]]:
    """The messages that create or destroy a communicator, each with what it says."""
    for message in messages.each(MessageKind.LIFECYCLE, MessageKind.CALLED_INIT):
        if line := _parse(message.text):
            yield message, line


def _parse(text: str) -> InitLine | None:
    """None for a line that is torn, or that names no communicator."""
    if found := _INFO.search(text):
        api, pointer, rank, nranks, middle, ending = found.groups("")
        phase = _PHASES.get(ending, "end")
        return InitLine(phase, api, address(pointer), int(rank), int(nranks), dict(_VALUE.findall(middle)))
    if not (found := _CALLED.search(text)):
        return None
    arguments = [value.strip() for value in found[2].split(",")]
    if len(arguments) != len(_ARGUMENTS[found[1]]):
        return None
    values = dict(zip(_ARGUMENTS[found[1]], arguments, strict=True))
    pointer, rank, nranks = values.pop("comm"), values.pop("rank", "-1"), values.pop("nranks")
    if not (address(pointer) and _NUMBER.fullmatch(rank) and _NUMBER.fullmatch(nranks)):
        return None
    return InitLine("call", found[1], address(pointer), int(rank), int(nranks), values)


def read_inits(messages: MessageTable) -> tuple[list[CommInit], list[int]]:
    """The handles in order of creation, and the positions of Init lines whose numbers cannot be true."""
    inits: list[CommInit] = []
    invalid = []
    # The newest handle by process and address, and also by rank: containers can have equal hosts and pids.
    newest: dict[tuple[int, ...], int] = {}
    for message, line in init_lines(messages):
        if not -1 <= line.comm_rank < line.nranks or not 0 < line.nranks <= limits.MAX_RANKS:
            invalid.append(message.position)
            continue
        key = (message.process, line.pointer)
        index = newest.get((*key, line.comm_rank), newest.get(key, -1))
        if line.phase == "end":
            if index >= 0 and inits[index].ended is None:
                inits[index].ended = message.position
            continue
        if index < 0 or not _continues(inits[index], line):
            index = len(inits)
            created = CommInit(
                process=message.process,
                pointer=line.pointer,
                comm_rank=line.comm_rank,
                nranks=line.nranks,
                position=message.position,
                line=message.line,
                api=line.api,
            )
            inits.append(created)
        init = inits[index]
        if "parent" in line.values and init.parent < 0:
            parent = newest.get((message.process, address(line.values["parent"])), -1)
            init.parent = parent if parent < index else -1
        _add_line(init, line)
        newest[key] = newest[(*key, init.comm_rank)] = index
    return inits, invalid


def _continues(init: CommInit, line: InitLine) -> bool:
    """Whether a line belongs to the same creation, and not to a new handle at the same address."""
    if init.ended is not None or line.phase in init.phases or init.nranks != line.nranks:
        return False
    if line.phase == "start" and "complete" in init.phases:
        return False
    if line.phase == "complete" and "start" in init.phases and "Grow" not in init.api:
        ours, theirs = init.values.get("commId"), line.values.get("commId")
        if ours and theirs and ours != theirs:
            return False
    return -1 in (init.comm_rank, line.comm_rank) or init.comm_rank == line.comm_rank


def _add_line(init: CommInit, line: InitLine) -> None:
    """Where lines disagree, START wins, then COMPLETE, then CALL."""
    # START comes first because the COMPLETE line of a grow is printed in the form of its parent's.
    wins = line.phase == "start" or (line.phase == "complete" and "start" not in init.phases)
    # The hash on a CALL line need not equal the commId. It is used only if there is no INFO line, so that
    # members agree even if some of them have lost their CALL line.
    if line.phase == "call" and init.phases:
        line.values.pop("commId", None)
    elif wins:
        init.values.pop("commId", None)
    init.values = init.values | line.values if wins else line.values | init.values
    init.api = (line.api or init.api) if wins else init.api
    init.comm_rank = max(init.comm_rank, line.comm_rank)
    init.phases.add(line.phase)
