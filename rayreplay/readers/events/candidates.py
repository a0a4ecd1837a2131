"""Picks from a chunk of text the few lines that Python has to look at. Arrow and NumPy do the rest."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay import limits
from rayreplay.columns.arrays import pair, previous_rows, sort_order
from rayreplay.columns.relations import encode, number, number_keys
from rayreplay.readers.events import exceptions, patterns, ras_text
from rayreplay.readers.events.prefixes import LABEL

LAST_ERROR = "Last error:"
ROOT_CAUSE = "Root Cause (first observed failure)"
SIGNS = sorted(
    {"NCCL WARN", "NCCL ATTN", "[FATAL ERROR]", "CCL version", LAST_ERROR, ROOT_CAUSE, exceptions.FRAME_SIGN}
    | {*exceptions.SIGNS, *ras_text.SIGNS}
    | {pattern.sign for pattern in (*patterns.INFO, *patterns.OTHER)}
)
"""A line that has none of these is no event, unless it continues one."""

_ANY_SIGN = "|".join(map(re.escape, SIGNS))
_CONTINUED = f"{exceptions.FRAME_SIGN}|{LAST_ERROR}"
_FOLLOWING_LINES = 4
"""An exception's type can be any word. It comes after a frame, its source line and a line of carets."""
_RANK = r"\[rank(?P<rank>\d{1,7})\]:"
_CUTS = 4

_FLOOD_LINES = 2000
_FIRST_KEPT = 4
_REPEATABLE = r"NCCL WARN|\] via |GPU Direct RDMA|\.cpp:\d+\] |Assertion `|NVRM: |amdgpu "
_SETUP = (
    r"^(?: *\d+: )?[A-Za-z][\w.-]*:\d+:\d+ \[\d+\] NCCL INFO \w* ?comm 0x\w+ rank \d+ n[rR]anks "
    r"[^[]*(?:Init START|Init COMPLETE| localRank [\w ]*)$"
)
"""Without a timestamp. `profile` lines up clocks by the lines that have one."""
_DISTINCTIONS = [
    r"[\] ](?P<process>[\w.-]+:\d+):\d+ \[|^(?P<at_start>[\w.-]+:\d+):\d+ \[",
    r"(?P<group>GUID \w+\(|\[Rank \d+\])",
    r"(?:peer|to|from) (?P<peer>[\w.:-]+)<|(?P<xid>PCI:\S+ \d+,)",
    r"> with \D+(?P<status>\d+)\D",
]
"""Numbers that make a warning a different one. Each pattern ends with a character after its number."""


class Line(NamedTuple):
    """A line that may be an event."""

    file: int
    number: int
    text: str
    repeats: int
    """How many lines it stands for."""


class Printer(NamedTuple):
    """A label and a rank as printed (either may be empty), and their first and last line in a file."""

    label: str
    rank: str
    first: Line
    last: Line


class Candidates(NamedTuple):
    """What is kept of a chunk."""

    lines: list[Line]
    printers: list[Printer]
    last_lines: dict[int, int]
    """The number of the last line of each file."""

    def moved(self, lines: int) -> "Candidates":
        """The same, with so many more lines before them."""

        def move(line: Line) -> Line:
            return Line(line.file, line.number + lines, line.text, line.repeats)

        printers = [
            Printer(label, rank, move(first), move(last)) for label, rank, first, last in self.printers
        ]
        last_lines = {file: line + lines for file, line in self.last_lines.items()}
        return Candidates(list(map(move, self.lines)), printers, last_lines)


def find_candidates(text: pa.Array, numbers: np.ndarray, file: np.ndarray) -> Candidates:
    """`text` holds whole lines, with their numbers and the indices of their files beside it."""
    if not len(text):
        return Candidates(lines=[], printers=[], last_lines={})
    label, labels = _extract(text, LABEL)
    rank, ranks = _extract(text, _RANK)

    marked = np.flatnonzero(_matches(text, _ANY_SIGN))
    continued = marked[_matches(text.take(marked), _CONTINUED)]
    # The chunk before may have ended with a frame, so the first lines count as following one.
    following = (np.append(continued, -1)[:, None] + np.arange(1, _FOLLOWING_LINES + 1)).ravel()
    rows = np.union1d(marked, following[following < len(text)])
    kept, counts = _thin(text.take(rows), number(file[rows], label[rows], rank[rows]))

    def listed(rows: np.ndarray, repeats: np.ndarray) -> list[Line]:
        texts = map(_shorten, text.take(rows).to_pylist())
        return list(map(Line, file[rows].tolist(), numbers[rows].tolist(), texts, repeats.tolist()))

    first, last = _edges(file, label, rank)
    names = [labels[code] for code in label[first]], [ranks[code] for code in rank[first]]
    edges = listed(first, np.ones_like(first)), listed(last, np.ones_like(last))
    ends = np.flatnonzero(np.diff(file, append=-1))
    last_lines = dict(zip(file[ends].tolist(), numbers[ends].tolist(), strict=True))
    return Candidates(listed(rows[kept], counts), list(map(Printer, *names, *edges)), last_lines)


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern)) if len(text) else np.empty(0, bool)


def _extract(text: pa.Array, pattern: str) -> tuple[np.ndarray, list[str]]:
    """What a pattern's groups match on each line, as codes and their texts. Code 0 is for no match.

    Extracting is several times slower than matching. But lines are mostly alike up to the end of the match,
    as `3: [rank7]:` is, so they are cut there and each distinct start is searched once.
    """
    codes, values = np.zeros(len(text), np.int64), {b"": 0}
    rows = np.flatnonzero(_matches(text, pattern))
    for tries_left in reversed(range(_CUTS + 1)):
        if not len(rows):
            break
        unread = (text if len(rows) == len(text) else text.take(rows)).view(pa.binary())
        example = re.search(pattern.encode(), unread[0].as_py()[: limits.MAX_RECORD_BYTES])
        start, starts = encode(
            pc.binary_slice(unread, 0, example.end()) if example and tries_left else unread
        )
        found = pc.extract_regex(starts, pattern)
        value, distinct = encode(pc.binary_join_element_wise(*found.drop_null().flatten(), b""))
        code = np.zeros(len(starts), np.int64)
        code[np.asarray(found.is_valid())] = number_keys(distinct.to_pylist(), values)[value]
        codes[rows] = code[start]
        rows = rows[codes[rows] == 0]
    return codes, [value.decode(errors="replace") for value in values]


def _edges(file: np.ndarray, label: np.ndarray, rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last row of each label and rank in each file."""
    rows = np.flatnonzero((label > 0) | (rank > 0))
    if not len(rows):
        return rows, rows
    key = number(file[rows], label[rows], rank[rows])
    rows, key = rows[sort_order(key)], np.sort(key)
    starts = np.flatnonzero(np.diff(key, prepend=-1))
    first, last = rows[starts], rows[np.append(starts[1:], len(rows)) - 1]
    # Numbered output, such as `step1: ` to `step90000: `, looks like many labels with one line each.
    single = (first == last) & (rank[first] == 0)
    return (first[~single], last[~single]) if single.sum() > _FLOOD_LINES else (first, last)


def _thin(text: pa.Array, printer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to keep, and how many each stands for.

    Where a process repeats a warning with only its numbers changed, the first few stay, and the last.
    """
    counts = np.ones(len(text), np.int64)
    if len(text) <= _FLOOD_LINES:
        return np.arange(len(text)), counts
    counts[_needless_setup(text, printer)] = 0
    rows = np.flatnonzero(_matches(text, _REPEATABLE))
    if len(rows) > _FLOOD_LINES:
        text = text.take(rows)
        columns = [_extract(text, pattern)[0] for pattern in _DISTINCTIONS]
        key = number(printer[rows], _without_numbers(text), *columns)
        rows, key = rows[sort_order(key)], np.sort(key)
        place = np.arange(len(key)) - np.searchsorted(key, key)
        is_last = np.diff(key, append=-1) != 0
        counts[rows] = np.where(place < _FIRST_KEPT, 1, np.where(is_last, place - _FIRST_KEPT + 1, 0))
    return np.flatnonzero(counts), counts[counts > 0]


def _needless_setup(text: pa.Array, printer: np.ndarray) -> np.ndarray:
    """The rows that only show a process setting up further communicators, which the text reader keeps anyway.

    What stays shows when each process last completed a set-up, and how far it got with the next. One line
    also stays for each size of communicator and each number of nodes.
    """
    rows = np.flatnonzero(_matches(text, _SETUP))
    text = text.take(rows)
    starts, completes = (np.asarray(pc.ends_with(text, phase)) for phase in ("START", "COMPLETE"))
    process = number(printer[rows], encode(pc.list_element(pc.split_pattern(text, " [", max_splits=1), 0))[0])

    def is_last(among: np.ndarray) -> np.ndarray:
        return among & (previous_rows(pair(process, among)[::-1])[::-1] < 0)

    needed = is_last(completes) | is_last(completes | starts) | is_last(np.ones(len(rows), bool))
    sizes = pc.list_element(pc.split_pattern(text.view(pa.binary()), "anks ", max_splits=1), 1)
    new_size = previous_rows(encode(pc.binary_slice(sizes, 0, len("131072 nNodes 16384 ")))[0]) < 0
    return rows[~(needed | new_size)]


def _without_numbers(text: pa.Array) -> np.ndarray:
    """A code for each line, equal where lines differ only in their decimal and hexadecimal digits."""
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(text)], text), "\n")[0].as_buffer().to_pybytes()
    shapes = pc.split_pattern(pa.array([joined.translate(None, b"0123456789abcdef")]), b"\n").flatten()
    return encode(shapes)[0]


def _shorten(line: str) -> str:
    """Of a very long line, such as a progress bar's, the label and the part around the first sign."""
    line = line.rstrip("\x00\x04")  # the marks for a hole and for a file's unfinished last line
    if len(line) <= limits.MAX_RECORD_BYTES:
        return line
    start = min((place for sign in SIGNS if (place := line.find(sign)) >= 0), default=0) - 400
    if start <= 200:
        return line[: limits.MAX_RECORD_BYTES]
    return f"{line[:200]} {line[start : start + limits.MAX_RECORD_BYTES - 201]}"
