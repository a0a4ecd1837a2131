"""The text form. RCCL calls it JSON, but it is not: a call per line, and braces around groups."""

import re
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.errors import InputError
from rayreplay.readers.rccl_recorder.records import RECORD, CallType, RecorderFile

_BLOCK_BYTES = 1 << 24
_HEADER = re.compile(rb"\s*\{\s*(?:hostname : \S+, )?version : [0-9]+,")

_POINTER = r"0x[0-9a-f]{1,16}|\(nil\)"
_INT = r"-?[0-9]{1,10}"
_SIZE = r"[0-9]{1,20}"
_TIME = r"[0-9]{1,14}(?:\.[0-9]+)?"
_CONTEXT = (
    rf"context : \[time : (?P<time>{_TIME}), thread : (?P<tid>{_INT}), device : (?P<device>{_INT}), "
    rf"captured : (?P<captured>{_INT}), graphID : (?P<graph>{_SIZE}) ?\]\]"
)
# The oldest files give a buffer's bare address.
_BUFFER = rf"(?:\[addr : )?(?P<%s>{_POINTER})(?:, base : [^\]]*\])?"
_CALL = (
    rf"opCount : (?P<op_count>[0-9a-f]{{1,16}}), sendbuff : {_BUFFER % 'sendbuff'}, "
    rf"recvbuff : {_BUFFER % 'recvbuff'}, (?:acc : [^,]*, )?count : (?P<count>{_SIZE}), "
    rf"datatype : (?P<datatype>{_INT}), op : (?P<op>{_INT}), root : (?P<root>{_INT}), "
    rf"comm : (?P<comm>{_POINTER}), nranks : (?P<nranks>{_INT}), stream : (?P<stream>{_POINTER}), "
    rf"task : (?P<task>{_INT}), globalrank : (?P<rank>{_INT}), "
)
_END = rf"comm : (?P<comm>{_POINTER}), "
_FIELDS = {
    tuple(CallType)[: CallType.Bcast + 1]: _CALL,
    (CallType.CommDestroy, CallType.CommAbort): _END,
    (CallType.CommInitDev,): (
        rf"{_END}size : (?P<nranks>{_INT}), uniqueID : (?P<comm_id>{_SIZE}), rank : (?P<rank>{_INT}), "
        rf"dev : (?P<root>{_INT}), "
    ),
    # RCCL passes one argument too many here: `key` shows the colour, and `newcomm` the key.
    (CallType.CommSplit,): (
        rf"comm : (?P<comm_id>{_POINTER}), color : {_INT}, key : (?P<nranks>{_INT}), "
        rf"newcomm : (?P<rank>{_POINTER}), "
    ),
    (CallType.RedOpCreatePreMulSum,): (
        rf"scalar : [^,]*, datatype : {_INT}, op : (?P<op>{_INT}), residence : (?P<root>{_INT}), {_END}"
    ),
}
_SPLITS = re.compile(
    ", ".join(rf"{key} : \[([0-9, ]+)\]" for key in ("sendcounts", "sdispls", "recvcounts", "rdispls"))
)
_IGNORED = r"^\s*(?:(?:hostname : \S+, )?version : [0-9]+,*|(?:[\w ]+ : \[.*\],?))?\s*$"
_BRACES = {
    CallType.GroupStart: r"^\s+\{\s*$",
    CallType.GroupEnd: r"^\s+\},?\s*$",
    CallType.GroupSimulatedEnd: r"^\s+\}\[size : .*\],?\s*$",
}
_NAMES = pa.array([member.name.encode() for member in CallType], pa.binary())


def is_text(head: bytes) -> bool:
    return bool(_HEADER.match(head))


def read_text(file: str, stream: BinaryIO) -> RecorderFile:
    """A file may end without its last brace: RCCL writes that only on a clean exit."""
    blocks = []
    splits: dict[int, np.ndarray] = {}
    first_line = 1
    while block := stream.read(_BLOCK_BYTES):
        block += stream.readline(_BLOCK_BYTES)
        lines = pc.split_pattern(pa.array([block.removesuffix(b"\n")], pa.binary()), "\n").flatten()
        try:
            blocks.append(_parse(file, lines, first_line, splits))
        except (ValueError, OverflowError):
            raise InputError(f"{file}: a number after line {first_line} is damaged or too large.") from None
        first_line += len(lines)
    return RecorderFile(file=file, pid=None, rows=np.concatenate(blocks), splits=splits)


def _parse(file: str, lines: pa.Array, first_line: int, splits: dict[int, np.ndarray]) -> np.ndarray:
    def matches(pattern: str) -> np.ndarray:
        return pc.match_substring_regex(lines, pattern).to_numpy(zero_copy_only=False)

    names = pc.struct_field(pc.extract_regex(lines, r"^\s*(?P<name>\w+) : \["), "name")
    types = pc.index_in(names, _NAMES).fill_null(-1).to_numpy().copy()
    understood = matches(_IGNORED) | matches(r"^[{}]\s*$")
    for brace, pattern in _BRACES.items():
        types[matches(pattern)] = brace
    wanted = np.isin(types, list(_BRACES))
    understood |= wanted
    wanted |= np.isin(types, [kind for kinds in _FIELDS for kind in kinds])
    places = np.flatnonzero(wanted)
    rows = np.zeros(len(places), RECORD)
    rows["line"], rows["type"] = first_line + places, types[places]
    for kinds, pattern in _FIELDS.items():
        chosen = np.flatnonzero(np.isin(rows["type"], kinds))
        found = pc.extract_regex(lines.take(places[chosen]), rf"^\s*\w+ : \[{pattern}{_CONTEXT}")
        understood[places[chosen]] = found.is_valid().to_numpy(zero_copy_only=False)
        if not found.null_count:
            for field in found.type:
                rows[field.name][chosen] = _numbers(field.name, found.field(field.name), kinds)
    for place in np.flatnonzero(types == CallType.AllToAllv):
        if found := _SPLITS.search(lines[place].as_py().decode("latin-1")):
            splits[first_line + int(place)] = np.array(
                [text.split(",") for text in found.groups()], np.uint64
            )
    if not understood.all():
        line = first_line + int(understood.argmin())
        raise InputError(f"{file}:{line}: this line of the RCCL recording is cut short or damaged.")
    return rows


def _numbers(name: str, texts: pa.Array, kinds: tuple[CallType, ...]) -> np.ndarray:
    texts = pc.replace_substring(texts, "(nil)", "0").cast(pa.string())
    if name == "op_count":
        texts = pc.binary_join_element_wise("0x", texts, "")
    if name == "rank" and kinds == (CallType.CommSplit,):
        return texts.cast(pa.uint64()).to_numpy().astype(np.int32)
    return texts.cast(pa.from_numpy_dtype(RECORD[name])).to_numpy()
