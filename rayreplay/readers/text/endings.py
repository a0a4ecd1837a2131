"""Calls whose last number runs into other text or into the end of the file.

`globalrank 1` may be all that is left of `globalrank 12`, and `stream 0x5a0dgx1:…` is `0x5a0` followed by
the host `dgx1`. The values on the same process's clean records decide.
"""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from rayreplay.columns.relations import distinct_rows, group_rows, tuples
from rayreplay.readers.text.fields import address
from rayreplay.readers.text.inits import CommInits
from rayreplay.readers.text.lines import CUT, HOLE
from rayreplay.readers.text.messages import MessageTexts
from rayreplay.readers.text.processes import Processes
from rayreplay.readers.text.records import CallRecords

_NEXT_RECORD = re.compile(r"(?<![\w.-])([\w.-]+):(\d{1,10}):\d+ ")
_ENDING = re.compile(
    r"(?:\s+stream\s+(\(nil\)|0[xX][0-9a-fA-F]+|\w+)(?:\s+task\s+\d+\s+globalrank\s+(\d{1,18}))?)?(.*)"
)
# What is left of RCCL's ` task 0 globalrank 1` if the line is cut before the rank.
_PART_OF_TASK = re.compile(rf"\s+(t|ta|tas|task\b.*)([{CUT}{HOLE}]|$)")


def settle_endings(
    calls: CallRecords, texts: MessageTexts, inits: CommInits, processes: Processes
) -> tuple[CallRecords, np.ndarray]:
    """The calls with `stream` and `comm_rank` corrected, and which calls are cut too short to be used."""
    cut = np.zeros(len(calls), bool)
    rows = np.flatnonzero(calls.ending >= 0)
    if not len(rows):
        return calls, cut
    clean = (calls.ending < 0) & ~calls.from_call_line
    streams, ranks, prints_rank = defaultdict(set), defaultdict(set), set()
    columns = (calls.process, calls.pointer, calls.name, calls.stream, calls.comm_rank)
    for process, pointer, name, stream, rank in distinct_rows(*(column[clean] for column in columns)):
        streams[process].add(f"{stream:#x}")
        if rank >= 0:
            ranks[process, pointer].add(str(rank))
            prints_rank.add((process, name))
    for process, pointer, rank in tuples(inits.process, inits.pointer, inits.comm_rank):
        if rank >= 0:
            ranks[process, pointer].add(str(rank))

    case, first = group_rows(calls.ending[rows], calls.process[rows], calls.pointer[rows], calls.name[rows])
    settled = []  # for each distinct case: the stream, the rank, and whether the call is cut short
    cases = tuples(*(column[rows[first]] for column in (*columns, calls.nranks, calls.ending)))
    for process, pointer, name, stream, rank, nranks, ending in cases:
        text = _without_next_record(texts[ending], processes)
        stream_text, rank_text, rest = found.groups("") if (found := _ENDING.match(text)) else ("", "", "")
        if rank_text:
            rank = _settle_rank(rank_text, rest, ranks[process, pointer] if process else set(), nranks)
            settled.append((stream, rank or 0, rank is None))
        elif (process, name) in prints_rank or _PART_OF_TASK.match(rest):
            settled.append((stream, rank, True))
        else:
            word = _settle_stream(stream_text, rest, streams[process])
            settled.append((address(word or ""), rank, word is None))
    calls = replace(calls, stream=calls.stream.copy(), comm_rank=calls.comm_rank.copy())
    for column, values in zip((calls.stream, calls.comm_rank, cut), zip(*settled, strict=True), strict=True):
        column[rows] = np.array(values, column.dtype)[case]
    return calls, cut


def _without_next_record(text: str, processes: Processes) -> str:
    """` stream 0x5a0dgx1:41:41 [0] ` becomes ` stream 0x5a0`, if `dgx1:41` is known as a process."""
    if found := _NEXT_RECORD.search(text):
        host = processes.real_hosts.get((found[1], int(found[2])), found[1])
        if host != found[1] and found[1].endswith(host):
            return text[: found.end(1) - len(host)]
    return text


def _settle_rank(digits: str, rest: str, known: set[str], nranks: int) -> int | None:
    """The rank behind the digits after `globalrank`, or None if they may be only its start.

    If the process is known as rank 12, then `12100%` is 12 followed by a progress bar, and `1` is cut short.
    """
    if digits in known:
        return int(digits)
    if whole := [rank for rank in known if digits.startswith(rank) and not rest.startswith((CUT, HOLE))]:
        return int(max(whole, key=len))
    if any(rank.startswith(digits) for rank in known):
        return None
    could_go_on = digits != "0" and int(digits) * 10 < nranks
    if could_go_on and rest.startswith((CUT, HOLE)):
        return None
    # With nranks=4, `3100%` can only be rank 3. With nranks=64 it could be 3 or 31, and stays invalid.
    text_follows = rest[:1].strip(CUT + HOLE)
    if int(digits) >= nranks and text_follows and (int(digits[:2]) >= nranks or digits[0] == "0"):
        digits = digits[0]
    return min(int(digits), nranks)


def _settle_stream(word: str, rest: str, known: set[str]) -> str | None:
    """The address behind the word after `stream`, or None if it cannot be told.

    If the process is known to use `0x5a0`, then `0x5a0e` in `0x5a0epoch 3` is that stream, and so is a torn
    `0x5a`.
    """
    lower = word.lower()
    if lower in known or word == "(nil)":
        return word
    longer = [stream for stream in known if stream.startswith(lower)]
    if not word:
        return longer[0] if len(longer) == 1 and CUT not in rest and HOLE not in rest else None
    if rest.startswith((CUT, HOLE)):
        return None if longer or word in ("0", "0x") else word
    whole = [stream for stream in known if lower.startswith(stream) and stream != "0x0"]
    return max(whole, key=len) if whole else longer[0] if len(longer) == 1 else word
