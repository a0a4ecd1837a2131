"""The fields of call records, a column at a time: COLL lines and their CALL twins."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.relations import Rows, encode, firsts, matches, take, to_arrow, to_numpy
from rayreplay.readers.text.segments import Segments

_POINTER = r"(?:0x[0-9a-f]{1,16}|\(nil\))"
_SMALL = r"\d{1,9}"
# A COLL line exactly as the libraries print it, whose words can be picked by their number.
_FRONT = (
    rf"^NCCL INFO [A-Za-z][\w-]*: opCount [0-9a-f]{{1,15}} sendbuff {_POINTER} recvbuff {_POINTER} "
    rf"(?:acc {_POINTER} )?count \d{{1,18}} d"
)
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
    r"(?: +task +(?P<task>\d+) +globalrank +(?P<rank>-?\d+))?)?(?P<rest>.*))"
).replace(" +", r"\s+")
"""A COLL line that was written by hand, quoted, or followed by other text."""

TWIN = r"^NCCL (?:CALL|TRACE) nccl(?P<name>[A-Za-z][\w-]*)\({}\)".format(
    ", ?".join(
        [
            *(rf"(?:0x)?(?P<{name}>[0-9a-f]{{1,16}})" for name in ("sendbuff", "recvbuff")),
            *(rf"(?P<{name}>-?\d+)" for name in ("count", "datatype", "op", "root")),
            *(rf"(?P<{name}>{_POINTER})" for name in ("pointer", "stream")),
        ]
    )
)
"""The CALL line of a call."""

_NARROW = ("datatype", "op", "root", "nranks", "task", "rank")
_ABSURD = np.iinfo(np.int32).max


def read_regular(segments: Segments, names: dict[str, int]) -> tuple[np.ndarray, Rows]:
    """The segments that are regular COLL lines, and their fields. New function names are added to `names`."""
    gaps = segments.gaps

    def word(gap: np.ndarray, skip: int = 0, drop: int = 0) -> pa.Array:
        """The words that end at some gaps."""
        return segments.slices(gaps[gap - 1] + 1 + skip, gaps[gap] - drop)

    which = np.flatnonzero(matches(segments.text, _FRONT))
    front = np.searchsorted(gaps, segments.starts[which])
    has_acc = segments.bytes[gaps[front + 8] + 1] == ord("a")
    count = front + 10 + 2 * has_acc
    # What follows the count repeats from line to line, so it is parsed once for each distinct text.
    back, backs = encode(segments.slices(gaps[count] + 1, segments.ends[which]))
    regular = matches(backs, _BACK)
    first = firsts(back)[regular]
    at = count[first]
    has_tail = gaps[at + 11] + 2 < segments.ends[which[first]]
    rows = {
        **{name: _integers(word(at + gap)) for name, gap in (("datatype", 2), ("op", 4), ("root", 6))},
        **{name: _pointers(word(at + gap)) for name, gap in (("pointer", 8), ("stream", 11))},
        "nranks": _integers(word(at + 9, skip=len("[nranks="), drop=1)),
    }
    for name, gap in (("task", 13), ("rank", 15)):
        rows[name] = np.full(len(at), -1)
        rows[name][has_tail] = _integers(word(at[has_tail] + gap))
    which, front, has_acc, count, back = (
        column[regular[back]] for column in (which, front, has_acc, count, back)
    )
    bias = has_acc.copy()
    bias[has_acc] = _pointers(word(front[has_acc] + 10)) != 0
    return which, take(_narrow(rows), (np.cumsum(regular) - 1)[back]) | {
        "name": _name_codes(word(front + 2, drop=1), names),
        "op_count": _hexadecimal(word(front + 4)).astype(np.int64),
        "sendbuff": _pointers(word(front + 6)),
        "recvbuff": _pointers(word(front + 8)),
        "count": _integers(word(count)),
        "bias": bias,
    }


def read_irregular(found: pa.StructArray, names: dict[str, int]) -> Rows:
    """The fields that `IRREGULAR` has extracted."""
    rows = {
        "name": _name_codes(found.field("name"), names),
        "op_count": _hexadecimal(found.field("op_count")).astype(np.int64),
        "bias": _labels(found.field("acc")) != 0,
        **{name: _labels(found.field(name)) for name in ("sendbuff", "recvbuff", "pointer", "stream")},
        **{name: decimal(found.field(name)) for name in ("count", *_NARROW)},
    }
    return _narrow(rows)


def read_twins(found: pa.StructArray, names: dict[str, int]) -> Rows:
    """The fields that `TWIN` has extracted."""
    rows = {
        "name": _name_codes(found.field("name"), names),
        "bias": np.zeros(len(found), bool),
        **{name: _hexadecimal(found.field(name)) for name in ("sendbuff", "recvbuff")},
        **{name: _pointers(found.field(name)) for name in ("pointer", "stream")},
        **{name: decimal(found.field(name)) for name in ("count", "datatype", "op", "root")},
        **{name: np.full(len(found), -1) for name in ("op_count", "nranks", "task", "rank")},
    }
    return _narrow(rows)


def _narrow(rows: Rows) -> Rows:
    return rows | {name: np.minimum(rows[name], _ABSURD).astype(np.int32) for name in _NARROW}


def _name_codes(text: pa.Array, names: dict[str, int]) -> np.ndarray:
    codes, distinct = encode(text)
    return np.array([names.setdefault(name, len(names)) for name in distinct.to_pylist()], np.int32)[codes]


def _integers(text: pa.Array) -> np.ndarray:
    return to_numpy(text.cast(pa.int64()))


def _hexadecimal(text: pa.Array) -> np.ndarray:
    return to_numpy(pc.binary_replace_slice(text, 0, 0, "0x").cast(pa.uint64()))


def _pointers(text: pa.Array) -> np.ndarray:
    given = to_numpy(pc.starts_with(text, "0x"))
    values = np.zeros(len(text), np.uint64)
    values[given] = to_numpy(
        (text if given.all() else text.take(to_arrow(np.flatnonzero(given)))).cast(pa.uint64())
    )
    return values


def decimal(text: pa.Array) -> np.ndarray:
    """Numbers of any length. Empty text gives -1; one that is negative or too long gives an absurd value."""
    usable = to_numpy(pc.ascii_is_decimal(text))
    lengths = to_numpy(pc.binary_length(text))
    usable = np.flatnonzero(usable & (lengths <= 18))
    values = np.where(lengths == 0, -1, np.iinfo(np.int64).max)
    values[usable] = _integers(text.take(to_arrow(usable)))
    return values


def _labels(text: pa.Array) -> np.ndarray:
    codes, distinct = encode(text)
    usual = matches(distinct, f"^{_POINTER}$")
    values = np.zeros(len(distinct), np.uint64)
    values[usual] = _pointers(distinct.take(to_arrow(np.flatnonzero(usual))))
    values[~usual] = [address(word) for word in distinct.take(to_arrow(np.flatnonzero(~usual))).to_pylist()]
    return values[codes]


def address(word: str) -> int:
    """A pointer's value. A label that someone wrote in its place, such as `commA`, gets one of its own."""
    if word in ("", "(nil)", "nil", "NULL", "nullptr"):
        return 0
    try:
        return int(word, 16) % (1 << 64)
    except ValueError:
        return (1 << 63) + (zlib.crc32(word.encode()) << 24)
