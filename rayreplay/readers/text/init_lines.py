"""The lines that create and destroy communicators: init, split, shrink, grow, destroy and abort.

One creation prints up to three lines:

    NCCL INFO ncclCommInitRank comm 0x55a0 rank 1 nranks 4 cudaDev 1 busId 1b000 commId 0xabc - Init START
    NCCL CALL ncclCommInitRank(0x55a0, 4, 0xabc, 1, 1)
    NCCL INFO ncclCommInitRank comm 0x55a0 rank 1 nranks 4 cudaDev 1 busId 1b000 commId 0xabc - Init COMPLETE
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

from rayreplay.columns.relations import Columns
from rayreplay.readers.text.fields import address


class Phase(IntEnum):
    """Which line of a communicator it is, in the order in which they are printed."""

    NONE = 0  # another line, a torn one, or one that names no communicator
    START = 1
    CALL = 2
    COMPLETE = 3
    END = 4


class Creator(IntEnum):
    """The function that a line names."""

    UNNAMED = 0
    OTHER = 1
    SHRINK = 2
    GROW = 3


NO_COLOUR = np.iinfo(np.int64).min


@dataclass(frozen=True, kw_only=True)
class InitValues(Columns):
    """What lines say about a handle. A value that they do not give is -1, or 0 for an address or an id."""

    creator: np.ndarray
    pointer: np.ndarray
    comm_rank: np.ndarray
    nranks: np.ndarray
    device: np.ndarray
    bus_id: np.ndarray
    """Bytes, which are empty if it is not given."""
    comm_id: np.ndarray
    parent_pointer: np.ndarray
    split_count: np.ndarray
    colour: np.ndarray
    """`NO_COLOUR` if it is not given, since a colour may be negative."""


@dataclass(frozen=True, kw_only=True)
class InitLines(InitValues):
    """A row for each of some texts."""

    phase: np.ndarray


_ROW = np.dtype(
    [
        *(("phase", "i1"), ("creator", "i1"), ("pointer", "u8"), ("comm_rank", "i4"), ("nranks", "i4")),
        *(("device", "i4"), ("bus_id", "S16"), ("comm_id", "u8"), ("parent_pointer", "u8")),
        *(("split_count", "i8"), ("colour", "i8")),
    ]
)
_NO_LINE = (Phase.NONE, Creator.UNNAMED, 0, -1, -1, -1, b"", 0, 0, -1, NO_COLOUR)
_INFO = re.compile(
    r"(?:(nccl\w+) )?comm (0x[0-9a-f]+) rank (\d{1,18}) n[rR]anks (\d{1,18}) ([^-\n]*(?:-[^-\n]*)*?)- "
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
_PHASES = {"Init START": Phase.START, "Init COMPLETE": Phase.COMPLETE}
_LARGEST = 2**31 - 1


def read_init_lines(texts: Sequence[str | None]) -> InitLines:
    """What each text says. None stands for a text that is known to be about something else."""
    rows = np.array([_parse(text) if text else _NO_LINE for text in texts], _ROW)
    return InitLines(**{name: rows[name].copy() for name in _ROW.names or ()})


def _parse(text: str) -> tuple[Any, ...]:
    if found := _INFO.search(text):
        *handle, ending = found.groups("")
        return _PHASES.get(ending, Phase.END), *_printed_values(*handle)
    if (found := _CALLED.search(text)) and found[2].count(",") + 1 == len(_ARGUMENTS[found[1]]):
        values = dict(zip(_ARGUMENTS[found[1]], map(str.strip, found[2].split(",")), strict=True))
        pointer, rank, nranks = values["comm"], values.get("rank", "-1"), values["nranks"]
        if address(pointer) and _NUMBER.fullmatch(rank) and _NUMBER.fullmatch(nranks):
            return Phase.CALL, *_values(found[1], pointer, rank, nranks, values)
    return _NO_LINE


@lru_cache(maxsize=1024)  # a COMPLETE line repeats its START line
def _printed_values(function: str, pointer: str, rank: str, nranks: str, others: str) -> tuple[Any, ...]:
    return _values(function, pointer, rank, nranks, dict(_VALUE.findall(others)))


def _values(function: str, pointer: str, rank: str, nranks: str, values: dict[str, str]) -> tuple[Any, ...]:
    device = values.get("cudaDev", "")
    return (
        _creator(function),
        address(pointer),
        _fitted(rank),
        _fitted(nranks),
        int(device) if device.isdecimal() and len(device) < 10 else -1,
        values.get("busId", "").encode("ascii", "replace"),
        address(values.get("commId", "")),
        address(values.get("parent", "")),
        _whole(values.get("splitCount") or values.get("childCount"), -1),
        _whole(values.get("color"), NO_COLOUR),
    )


@lru_cache(maxsize=64)
def _creator(function: str) -> Creator:
    if "Shrink" in function:
        return Creator.SHRINK
    return Creator.GROW if "Grow" in function else Creator.OTHER if function else Creator.UNNAMED


def _fitted(number: str) -> int:
    """In 32 bits. A number that does not fit stays outside every limit."""
    return int(number) if len(number) < 10 else _LARGEST


@lru_cache(maxsize=4096)
def _whole(word: str | None, absent: int) -> int:
    """A word that is no number gets a number of its own."""
    return absent if not word else int(word) if _NUMBER.fullmatch(word) else address(word) >> 1
