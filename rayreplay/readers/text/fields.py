"""The arguments of calls, parsed a column at a time.

A call can be logged as a COLL line, as a CALL line, or as both:

    NCCL INFO AllReduce: opCount 0 sendbuff 0xa0 recvbuff 0xb0 count 8 datatype 7 op 0 root 0 comm 0xc0 ...
    NCCL CALL ncclAllReduce(a0,b0,8,7,0,0,0xc0,0xd0)
"""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.arrays import first_rows
from rayreplay.columns.relations import encode, number_keys
from rayreplay.readers.text.records import CallArguments
from rayreplay.readers.text.segments import Segments, matches

_POINTER = r"(?:0x[0-9a-f]{1,16}|\(nil\))"
_SMALL = r"\d{1,9}"
# A regular COLL line is exactly as the libraries print it, so its values can be picked by counting words.
# That is much faster than extracting them with a pattern.
_NAME = r"^NCCL INFO (?P<name>[A-Za-z][\w-]*): opCount $"
_FEWEST_WORDS = 22
_BACK = (
    rf"^datatype {_SMALL} op \d{{1,10}} root {_SMALL} comm {_POINTER} \[nranks={_SMALL}\] stream {_POINTER}"
    rf"(?: task {_SMALL} globalrank {_SMALL})? ?\n"
)

# The old replayer took any word for a buffer or a communicator, and any white space between fields.
IRREGULAR = (
    r"(?P<name>[A-Za-z][\w-]*): +opCount +(?:0x)?(?P<op_count>[0-9a-fA-F]{1,15}) +sendbuff +(?P<sendbuff>\S+)"
    r" +recvbuff +(?P<recvbuff>\S+)(?: +acc +(?P<acc>\S+))? +count +(?P<count>-?\d+)"
    r" +datatype +(?P<datatype>-?\d+) +op +(?P<op>-?\d+) +root +(?P<root>-?\d+) +comm +(?P<pointer>\S+)"
    r" +\[nranks= *(?P<nranks>-?\d+)\](?P<ending>(?: +stream +(?P<stream>\(nil\)|0[xX][0-9a-fA-F]{1,16}|\w+)"
    r"(?: +task +(?P<task>\d+) +globalrank +(?P<comm_rank>-?\d+))?)?(?P<rest>.*))"
).replace(" +", r"\s+")
"""A COLL line that was written by hand, quoted, or followed by other text."""

CALL_LINE = (
    r"^NCCL (?:CALL|TRACE) nccl(?P<name>[A-Za-z][\w-]*)\((?P<sendbuff>(?:0x)?[0-9a-f]{1,16}),"
    r"(?P<recvbuff>(?:0x)?[0-9a-f]{1,16}),(?P<count>-?\d+),(?P<datatype>-?\d+),(?P<op>-?\d+),(?P<root>-?\d+),"
    rf"(?P<pointer>{_POINTER}),(?P<stream>{_POINTER})\)"
    r"(?P<op_count>)(?P<acc>)(?P<nranks>)(?P<task>)(?P<comm_rank>)"
).replace("),", "), ?")
"""A CALL line. The empty groups at the end are the values that only a COLL line has."""


def read_regular(segments: Segments, names: dict[str, int]) -> tuple[np.ndarray, CallArguments]:
    """The segments that are regular COLL lines, and their values. New function names go into `names`."""
    gaps = segments.gaps

    def word(gap: np.ndarray, skip: int = 0, drop: int = 0) -> pa.Array:
        """The words that end at some gaps, without their first `skip` and last `drop` characters."""
        return segments.slices(gaps[gap - 1] + 1 + skip, gaps[gap] - drop)

    which, has_acc = _with_keywords(segments)
    front = segments.first_gap[which]
    count = front + 10 + 2 * has_acc  # the gap after the value of `count`
    start, starts = encode(segments.slices(segments.starts[which], gaps[front + 3] + 1))
    named = pc.extract_regex(starts, _NAME)
    op_count, is_number = _numbers(pc.binary_replace_slice(word(front + 4), 0, 0, "0x"), 15)
    elements, is_count = _numbers(word(count), 18, decimal=True)
    sendbuff, is_sendbuff = _buffers(segments, front + 6)
    recvbuff, is_recvbuff = _buffers(segments, front + 8)
    kept = np.asarray(named.is_valid())[start] & is_number & is_count & is_sendbuff & is_recvbuff
    bias = has_acc.copy()
    acc, is_acc = _buffers(segments, front[has_acc] + 10)
    bias[has_acc], kept[has_acc] = acc != 0, kept[has_acc] & is_acc
    # What follows the count repeats from line to line, so it is parsed once for each distinct text.
    back, backs = encode(segments.slices(gaps[count] + 1, segments.ends[which]))
    regular = matches(backs, _BACK)
    first = first_rows(back, len(backs))[regular]
    at = count[first]
    has_task = gaps[at + 11] + 2 < segments.ends[which[first]]
    task, comm_rank = np.full((2, len(at)), -1, np.int32)
    task[has_task], comm_rank[has_task] = _small(word(at[has_task] + 13)), _small(word(at[has_task] + 15))

    kept &= regular[back]
    rows = slice(None) if kept.all() else np.flatnonzero(kept)
    parsed = (np.cumsum(regular) - 1)[back[rows]]  # each line's index in `at`
    name, used = encode(pa.array(start[rows]))
    return which[rows], CallArguments(
        name=number_keys(named.field("name").take(used).to_pylist(), names)[name],
        op_count=op_count[rows].view(np.int64),
        sendbuff=sendbuff[rows],
        recvbuff=recvbuff[rows],
        bias=bias[rows],
        count=elements[rows].view(np.int64),
        datatype=_small(word(at + 2))[parsed],
        op=_small(word(at + 4))[parsed],
        root=_small(word(at + 6))[parsed],
        pointer=_pointers(word(at + 8))[parsed],
        nranks=_small(word(at + 9, skip=len("[nranks="), drop=1))[parsed],
        stream=_pointers(word(at + 11))[parsed],
        task=task[parsed],
        comm_rank=comm_rank[parsed],
    )


def _with_keywords(segments: Segments) -> tuple[np.ndarray, np.ndarray]:
    """The records that have `sendbuff`, `recvbuff` and `count` where a COLL line does, and which have `acc`.

    Comparing a few bytes at known places is four times as fast as matching a pattern.
    """
    gaps, which = segments.gaps, np.flatnonzero(segments.starts_record)
    which = which[segments.first_gap[which] + _FEWEST_WORDS <= len(gaps)]
    which = which[gaps[segments.first_gap[which] + _FEWEST_WORDS - 1] < segments.ends[which]]
    front = segments.first_gap[which]
    has_acc = segments.have(gaps[front + 8] + 1, b"acc ")
    count = gaps[front + 8 + 2 * has_acc]
    fits = segments.have(count + 1, b"coun") & segments.have(count + 5, b"t ")
    for place, keyword in (4, b"sendbuff"), (6, b"recvbuff"):
        start = gaps[front + place] + 1
        fits &= segments.have(start, keyword) & (gaps[front + place + 1] == start + len(keyword))
    return which[fits], has_acc[fits]


def _numbers(text: pa.Array, digits: int, *, decimal: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Words as numbers, and which of them are numbers. Unless `decimal`, each word starts with `0x`."""
    lengths = np.asarray(pc.binary_length(text)) - 2 * (not decimal)
    valid = (lengths > 0) & (lengths <= digits)
    if decimal:
        valid &= np.asarray(pc.ascii_is_decimal(text))
    values = np.zeros(len(text), np.uint64)
    try:
        if valid.all():
            return np.asarray(text.cast(pa.uint64())), valid
        values[valid] = np.asarray(text.filter(valid).cast(pa.uint64()))
    except pa.ArrowInvalid:  # which does not say what word it was
        valid &= matches(text, "^0x[0-9a-fA-F]+$")
        values[valid] = np.asarray(text.filter(valid).cast(pa.uint64()))
    return values, valid


def _buffers(segments: Segments, gap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The addresses that end at some gaps, and which of those words are addresses or `(nil)`."""
    start, end = segments.gaps[gap - 1] + 1, segments.gaps[gap]
    given = segments.have(start, b"0x")
    values, valid = _numbers(segments.slices(start, np.where(given, end, start)), 16)
    nil = start[~given]
    valid[~given] = segments.have(nil, b"(nil") & segments.have(nil + 4, b") ")
    return values, valid


def read_extracted(found: pa.StructArray, names: dict[str, int]) -> CallArguments:
    """The values that `IRREGULAR` or `CALL_LINE` has extracted."""
    op_count = _hexadecimal(pc.utf8_lpad(found.field("op_count"), 1, "0")).astype(np.int64)
    small = ("datatype", "op", "root", "nranks", "task", "comm_rank")
    return CallArguments(
        name=_name_codes(found.field("name"), names),
        op_count=np.where(matches(found.field("op_count"), "."), op_count, -1),
        bias=_labels(found.field("acc")) != 0,
        count=decimal(found.field("count")),
        **{name: _labels(found.field(name)) for name in ("sendbuff", "recvbuff", "pointer", "stream")},
        **{name: _small(found.field(name)) for name in small},
    )


def _small(text: pa.Array) -> np.ndarray:
    """Like `decimal`, in 32 bits. A number that does not fit becomes the largest that does."""
    return np.minimum(decimal(text), np.iinfo(np.int32).max).astype(np.int32)


def _name_codes(text: pa.Array, names: dict[str, int]) -> np.ndarray:
    codes, distinct = encode(text)
    return number_keys(distinct.to_pylist(), names)[codes]


def _integers(text: pa.Array) -> np.ndarray:
    return np.asarray(text.cast(pa.int64()))


def _hexadecimal(text: pa.Array) -> np.ndarray:
    return np.asarray(pc.binary_replace_slice(text, 0, 0, "0x").cast(pa.uint64()))


def _pointers(text: pa.Array) -> np.ndarray:
    given = np.asarray(pc.starts_with(text, "0x"))
    values = np.zeros(len(text), np.uint64)
    values[given] = np.asarray((text if given.all() else text.filter(given)).cast(pa.uint64()))
    return values


def decimal(text: pa.Array) -> np.ndarray:
    """Numbers of any length. Empty text gives -1, and a negative or too long one the largest int64."""
    lengths = np.asarray(pc.binary_length(text))
    usable = np.asarray(pc.ascii_is_decimal(text)) & (lengths <= 18)
    values = np.where(lengths == 0, -1, np.iinfo(np.int64).max)
    values[usable] = _integers(text if usable.all() else text.filter(usable))
    return values


def _labels(text: pa.Array) -> np.ndarray:
    codes, distinct = encode(text)
    usual = matches(distinct, "^(?:0x)?[0-9a-f]{1,16}$")
    values = np.zeros(len(distinct), np.uint64)
    values[usual] = _hexadecimal(pc.replace_substring(distinct.filter(usual), "0x", ""))
    values[~usual] = [address(word) for word in distinct.filter(~usual).to_pylist()]
    return values[codes]


def address(word: str) -> int:
    """A pointer's value. A label that someone wrote in its place, such as `commA`, gets one of its own."""
    if word in ("", "(nil)", "nil", "NULL", "nullptr"):
        return 0
    try:
        return int(word, 16) % (1 << 64)
    except ValueError:
        return (1 << 63) + (zlib.crc32(word.encode()) << 24)
