"""Call records whose last number runs into other text or into the end of the file.

`globalrank 1` may be all that is left of `globalrank 12`, and `stream 0x5a0dgx1:…` is `0x5a0` followed by
the host `dgx1`. The values on the process's undoubted records decide.
"""

import re
from collections import defaultdict

import numpy as np

from rayreplay.columns.relations import Rows, distinct, firsts, number, take
from rayreplay.readers.text.fields import address
from rayreplay.readers.text.lifecycle import CommHandle
from rayreplay.readers.text.lines import CUT, HOLE
from rayreplay.readers.text.processes import Processes

_NEXT_RECORD = re.compile(r"(?<![\w.-])([\w.-]+):(\d{1,10}):\d+ ")
_ENDING = re.compile(
    r"(?:\s+stream\s+(\(nil\)|0[xX][0-9a-fA-F]+|\w+)(?:\s+task\s+\d+\s+globalrank\s+(\d{1,18}))?)?(.*)"
)
_PART_OF_TAIL = re.compile(rf"\s+(t|ta|tas|task\b.*)([{CUT}{HOLE}]|$)")


def settle_endings(
    calls: Rows, texts: list[str], holds: list[CommHandle], processes: Processes
) -> np.ndarray:
    """Corrects `stream` and `rank` where they are in doubt, and returns which calls were cut short."""
    ending = calls.pop("ending")
    cut = np.zeros(len(ending), bool)
    doubted = np.flatnonzero(ending >= 0)
    if not len(doubted):
        return cut
    columns = {name: calls[name] for name in ("process", "pointer", "name", "stream", "rank")}
    sure = take(columns, (ending < 0) & ~calls["twin"])
    streams, ranks = defaultdict(set), defaultdict(set)
    for process, stream in distinct(sure["process"], sure["stream"]):
        streams[process].add(f"{stream:#x}")
    claims = distinct(sure["process"], sure["pointer"], sure["rank"])
    for process, pointer, rank in [*claims, *((hold.process, hold.pointer, hold.rank) for hold in holds)]:
        ranks[process, pointer].update([str(rank)] if rank >= 0 else [])
    tailed = {
        (process, name)
        for process, name, rank in distinct(sure["process"], sure["name"], sure["rank"])
        if rank >= 0
    }

    case = number(ending[doubted], *(columns[name][doubted] for name in ("process", "pointer", "name")))
    verdicts = []
    for row in doubted[firsts(case)].tolist():
        process, pointer, name, stream, rank = (int(column[row]) for column in columns.values())
        text = _without_next_record(texts[ending[row]], processes)
        stream_text, rank_text, rest = found.groups("") if (found := _ENDING.match(text)) else ("", "", "")
        if rank_text:
            known = ranks[process, pointer] if process else set()
            settled = _settle_rank(rank_text, rest, known, int(calls["nranks"][row]))
            verdicts.append((stream, settled or 0, settled is None))
        elif (process, name) in tailed or _PART_OF_TAIL.match(rest):
            verdicts.append((stream, rank, True))
        else:
            word = _settle_stream(stream_text, rest, streams[process])
            verdicts.append((address(word or ""), rank, word is None))
    for column, values in zip(
        (calls["stream"], calls["rank"], cut), zip(*verdicts, strict=True), strict=True
    ):
        column[doubted] = np.array(values, column.dtype)[case]
    return cut


def _without_next_record(text: str, processes: Processes) -> str:
    if found := _NEXT_RECORD.search(text):
        host = processes.hosts.get((found[1], int(found[2])), found[1])
        if host != found[1] and found[1].endswith(host):
            return text[: found.end(1) - len(host)]
    return text


def _settle_rank(digits: str, rest: str, known: set[str], nranks: int) -> int | None:
    if digits in known:
        return int(digits)
    if whole := [rank for rank in known if digits.startswith(rank) and not rest.startswith((CUT, HOLE))]:
        return int(max(whole, key=len))
    if any(rank.startswith(digits) for rank in known):
        return None
    could_go_on = digits != "0" and int(digits) * 10 < nranks
    if could_go_on and rest.startswith((CUT, HOLE)):
        return None
    # Too large a rank has other digits glued on. Only a single digit is then certain to be its own.
    if (
        int(digits) >= nranks
        and rest[:1].strip(CUT + HOLE)
        and (int(digits[:2]) >= nranks or digits[0] == "0")
    ):
        digits = digits[0]
    return min(int(digits), nranks)


def _settle_stream(word: str, rest: str, known: set[str]) -> str | None:
    lower = word.lower()
    if lower in known or word == "(nil)":
        return word
    longer = [stream for stream in known if stream.startswith(lower)]
    if not word:
        return longer[0] if len(longer) == 1 and CUT not in rest and HOLE not in rest else None
    if rest.startswith((CUT, HOLE)):
        return None if longer or word in ("0", "0x") else word
    # With its start the stream is known, and so is the whole call, even if the line was torn there.
    whole = [stream for stream in known if lower.startswith(stream) and stream != "0x0"]
    return max(whole, key=len) if whole else longer[0] if len(longer) == 1 else word
