"""The binary form: raw structs with no header, a few of them followed by arrays."""

import numpy as np

from rayreplay import limits
from rayreplay.errors import InputError
from rayreplay.readers.rccl_recorder.records import RECORD, CallType, RecorderFile, launched

_SMALLEST_BLOCK = 64
_SHARED_BYTES = 40


def _layout(*, acc: bool) -> np.dtype:
    """`rcclApiCall` on x86-64. The newer one adds the `acc` pointer."""
    fields = {
        "pid tid device depth": "<i4",
        "time": "<f8",
        "graph": "<u8",
        "captured type": "<i4",
        f"op_count sendbuff recvbuff {'acc' * acc} send_base recv_base send_extent recv_extent count": "<u8",
        "datatype op root nranks": "<i4",
        "comm stream": "<u8",
        "task rank": "<i4",
        "comm_id": "<u8",
    }
    return np.dtype([(name, kind) for names, kind in fields.items() for name in names.split()])


_OLDER, _NEWER = _layout(acc=False), _layout(acc=True)


class _WrongLayout(Exception):
    """The data stops fitting a layout. The arguments are the record's number and the problem."""


def is_binary(head: bytes) -> bool:
    """The format has no magic number, so check that the first record's pid, time and type are plausible."""
    if b"\0" not in head[:_SHARED_BYTES]:  # the quick answer for text
        return False
    first = np.frombuffer(head[: _OLDER.itemsize].ljust(_OLDER.itemsize, b"\0"), _OLDER)
    return len(head) >= _SHARED_BYTES and bool(_plausible(first, first["pid"][0])[0])


def _plausible(rows: np.ndarray, pid: int) -> np.ndarray:
    return (
        (rows["pid"] == pid)
        & (rows["pid"] > 0)
        & (rows["tid"] > 0)
        & (rows["time"] >= 1)
        & (rows["time"] < 1e14)
        & (rows["captured"] >= -1)
        & (rows["captured"] <= 1)
        & (rows["type"] >= 0)
        & (rows["type"] <= CallType.OtherCall)
    )


def read_binary(file: str, data: bytes) -> RecorderFile:
    """Read whichever layout fits the whole file."""
    failures = []
    for layout in (_NEWER, _OLDER):
        try:
            return _read(file, data, layout)
        except _WrongLayout as failure:
            failures.append(failure.args)
    line, problem = max(failures, key=lambda failure: failure[0])  # of the layout that fitted for longest
    raise InputError(f"{file}: record {line} of this RCCL recording {problem}.")


def _read(file: str, data: bytes, layout: np.dtype) -> RecorderFile:
    pid = int.from_bytes(data[:4], "little")
    blocks: list[np.ndarray] = []
    splits = {}
    offset, line, length = 0, 0, _SMALLEST_BLOCK
    while offset < len(data):
        # Records have a fixed size, but an array follows an AllToAllv or a CommInitAll. So view a block
        # of records at once, and keep it up to the first one of those.
        raw = np.frombuffer(data, layout, min(length, (len(data) - offset) // layout.itemsize), offset)
        if not len(raw):
            raise _WrongLayout(line + 1, "is cut short")
        rows = np.zeros(len(raw), RECORD)
        for name in set(RECORD.names or ()) - {"line"}:
            rows[name] = raw[name]
        if layout is _OLDER:  # it has no AllReduceWithBias, so its later types are numbered one lower
            rows["type"] += rows["type"] >= CallType.AllReduceWithBias
        has_splits = (rows["type"] == CallType.AllToAllv) & ~launched(rows)
        has_array = has_splits | ((rows["type"] == CallType.CommInitAll) & (rows["sendbuff"] != 0))
        kept = int(has_array.argmax()) + 1 if has_array.any() else len(rows)
        plausible = _plausible(raw[:kept], pid)
        if not plausible.all():
            problem = "is damaged, or in a layout that is not known (152 and 160 bytes are)"
            raise _WrongLayout(line + 1 + int(plausible.argmin()), problem)
        blocks.append(rows[:kept].copy())
        offset, line, length = offset + kept * layout.itemsize, line + kept, max(2 * kept, _SMALLEST_BLOCK)
        if has_array.any():
            last = rows[kept - 1]
            items = int(last["nranks"] if has_splits[kept - 1] else last["root"])
            size = items * (32 if has_splits[kept - 1] else 4)
            if not 0 < items <= limits.MAX_RANKS or offset + size > len(data):
                raise _WrongLayout(line, "is cut short or damaged")
            if has_splits[kept - 1]:
                splits[line] = np.frombuffer(data, "<u8", 4 * items, offset).reshape(4, items).copy()
            offset += size
    rows = np.concatenate(blocks)
    rows["line"] = np.arange(1, len(rows) + 1)
    return RecorderFile(file=file, pid=pid, rows=rows, splits=splits)
