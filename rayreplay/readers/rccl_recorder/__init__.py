"""RCCL's recorder (`RCCL_REPLAY_FILE`): a file per process, binary or text, with every API call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayreplay import limits
from rayreplay.collectives import ITEM_BYTES, P2P, REDUCES, ROOTED, DataType, Func, Op, size_bytes
from rayreplay.columns.tables import array, make_table, replace
from rayreplay.errors import InputError
from rayreplay.model.logs import CALLS, HANDLES, PROCESSES, ParsedLogs
from rayreplay.readers.fragments import Format, Fragment
from rayreplay.readers.rccl_recorder.binary import is_binary, read_binary
from rayreplay.readers.rccl_recorder.handles import CommPointer, find_handles, identify_children
from rayreplay.readers.rccl_recorder.order import order_calls
from rayreplay.readers.rccl_recorder.records import CallType, RecorderFile, communicates, launched
from rayreplay.readers.rccl_recorder.text import is_text, read_text
from rayreplay.readers.remarks import Remark, Remarks
from rayreplay.readers.sources import Source

_ALIASES = {"AllReduceWithBias": "AllReduce", "Bcast": "Broadcast"}
_FUNCS = np.array([Func[_ALIASES.get(kind.name, kind.name)] for kind in CallType if kind <= CallType.Bcast])
_HANDLE_FIELDS = ("process", "nranks", "identity", "comm_rank", "pointer", "device", "file", "line")
_BIAS = Remark("bias-ignored", "AllReduceWithBias is taken as AllReduce, without the bias, for {calls}.")


@dataclass(frozen=True)
class RecordedProcess:
    process: dict[str, str | int | None]
    """Its row of `PROCESSES`."""
    calls: pa.Table
    """`CALLS`, with handles and groups numbered within this file."""
    handles: list[CommPointer]
    remarks: Remarks


def recognises(head: bytes) -> bool:
    return is_text(head) or is_binary(head)


def parse(source: Source) -> Fragment[RecordedProcess]:
    records, remarks = _read_file(source), Remarks()
    handles, handle_of_row = find_handles(records)
    _check_handles(records, handles, handle_of_row)
    host, pid = _origin(records)
    process = {"host": host, "pid": pid, "library": "RCCL", "file": records.file}
    calls = _calls(records, handle_of_row, remarks)
    return Fragment(format=FORMAT, calls=RecordedProcess(process, calls, handles, remarks))


def combine(fragments: Sequence[Fragment[RecordedProcess]]) -> ParsedLogs:
    """Identify the communicators that were split off, and number handles and groups across the files."""
    files, remarks = [fragment.calls for fragment in fragments], Remarks()
    for process, file in enumerate(files):
        for handle in file.handles:
            handle.process = process
    identify_children([handle for file in files for handle in file.handles], remarks)
    handles = [handle for file in files for handle in file.handles if handle.nranks]
    numbers = {handle: number for number, handle in enumerate(handles)}
    tables, calls_before = [], 0
    for file in files:
        remarks.counted += file.remarks.counted
        renumbered = np.array([numbers.get(handle, 0) for handle in file.handles], np.int32)
        own, group = renumbered[array(file.calls, "handle")], array(file.calls, "group")
        tables.append(replace(file.calls, handle=own, group=np.where(group < 0, -1, calls_before + group)))
        calls_before += len(group)
    columns = {name: [getattr(handle, name) for handle in handles] for name in _HANDLE_FIELDS}
    columns["parent"] = [handle.parent and numbers.get(handle.parent) for handle in handles]
    return ParsedLogs(
        calls=pa.concat_tables(tables).unify_dictionaries().combine_chunks(),
        processes=pa.Table.from_pylist([file.process for file in files], PROCESSES),
        handles=make_table(HANDLES, columns),
        findings=remarks.findings(),
        why_no_calls=f"{files[0].process['file']}: this RCCL recording holds no call to replay.",
    )


def _read_file(source: Source) -> RecorderFile:
    """Read either form, and refuse values that RCCL cannot have written."""
    text = is_text(source.head())
    with source.open() as stream:
        records = read_text(source.name, stream) if text else read_binary(source.name, stream.read())
    rows = records.rows
    calls = communicates(rows)
    sized = calls | (rows["type"] == CallType.CommInitDev)
    func = _FUNCS[np.where(calls, rows["type"], CallType.AllReduce)]
    uneven = (rows["type"] == CallType.AllToAllv) & ~launched(rows)
    datatype = rows["datatype"].clip(0, len(DataType) - 1)
    bad_splits = np.zeros(len(rows), bool)
    for place in np.flatnonzero(uneven):
        splits = records.splits.get(rows["line"][place], np.zeros((4, 0)))
        extent = (splits[::2].astype(float) + splits[1::2]).max(initial=0) * ITEM_BYTES[datatype[place]]
        bad_splits[place] = splits.shape[1] != rows["nranks"][place] or extent > limits.MAX_CALL_BYTES

    count = rows["count"].astype(float)

    def outside(name: str, end: int | np.ndarray) -> np.ndarray:
        return (rows[name] < 0) | (rows[name] >= end)

    for problem, wrong in {
        "communicator size": sized & ((rows["nranks"] == 0) | outside("nranks", limits.MAX_RANKS + 1)),
        "rank": sized & outside("rank", rows["nranks"]),
        "root or peer": (ROOTED | P2P)[func] & outside("root", rows["nranks"]),
        "data type": calls & outside("datatype", len(DataType)),
        "operator": calls & REDUCES[func] & outside("op", 2**31),
        "count": calls & (size_bytes(func, count, datatype, rows["nranks"]) > limits.MAX_CALL_BYTES),
        "list of AllToAllv counts": bad_splits,
        "device": sized & (np.abs(np.where(calls, rows["device"], rows["root"])) >= 2**31),
    }.items():
        _refuse(records, rows["line"][wrong], f"has an impossible {problem}")
    return records


def _check_handles(records: RecorderFile, handles: list[CommPointer], handle_of_row: np.ndarray) -> None:
    calls = communicates(records.rows)
    rows = records.rows[["line", "nranks", "rank"]][calls]
    stated = np.array([(each.nranks or 0, each.comm_rank or 0) for each in handles]).reshape(-1, 2)
    nranks, comm_rank = stated[handle_of_row[calls]].T
    wrong = (rows["nranks"] != nranks) | (rows["rank"] != comm_rank)
    _refuse(records, rows["line"][wrong], "gives its communicator another size or rank than earlier ones")


def _refuse(records: RecorderFile, lines: np.ndarray, problem: str) -> None:
    if len(lines):
        raise InputError(f"{records.file}:{lines[0]}: this record of the RCCL recording {problem}.")


def _origin(records: RecorderFile) -> tuple[str | None, int | None]:
    """Host and pid, from a name of the form `stem.PID.HOST.ext`."""
    pid = records.pid or "[0-9]{1,9}"
    found = re.search(rf"\.({pid})\.([^/]+?)(?:\.(?:json|bin|log|dat|out|gz|zst|xz|bz2))*$", records.file)
    return (found[2], int(found[1])) if found else (None, records.pid)


def _calls(records: RecorderFile, handle_of_row: np.ndarray, remarks: Remarks) -> pa.Table:
    places, groups, ran_at = order_calls(records, remarks)
    rows = records.rows[places]
    func = _FUNCS[rows["type"]]
    count = rows["count"].astype(np.int64)
    biased = rows["line"][rows["type"] == CallType.AllReduceWithBias]
    if len(biased):
        remarks.count(_BIAS, records.file, int(biased[0]), calls=len(biased))
    uneven = func == Func.AllToAllv
    splits = [records.splits[line].astype(np.int64) for line in rows["line"][uneven]]
    count[uneven] = [max(own[0].sum(), own[2].sum()) for own in splits]
    spread = pa.array(np.cumsum(uneven) - 1, mask=~uneven)
    op = np.where(REDUCES[func], np.minimum(rows["op"], Op.premulsum), -1)
    residence = _residences(records.rows)[places]
    columns = {
        "handle": handle_of_row[places],
        "func": func,
        "count": count,
        "op": op,
        "root": np.where((ROOTED | P2P)[func], rows["root"], -1),
        "scalar_on_device": pa.array(residence == 0, mask=(op != Op.premulsum) | (residence < 0)),
        # A group is numbered by its first record, and anew at each launch of a graph.
        "grouped": pa.array(groups % len(records.rows) != places, mask=groups < 0),
        "op_count": rows["op_count"].astype(np.int64),
        "time_us": records.rows["time"][ran_at] * 1000,
        "file": pa.repeat(records.file, len(rows)).dictionary_encode(),
        "group": np.where(groups < 0, -1, np.unique(groups, return_inverse=True)[1]),
        "task": np.minimum(rows["task"], 2**31 - 1),
        **{name: rows[name].copy() for name in ("datatype", "line", "sendbuff", "recvbuff", "stream", "tid")},
    }
    for index, name in enumerate(("send_counts", "send_displs", "recv_counts", "recv_displs")):
        columns[name] = pa.array([own[index] for own in splits], CALLS.field(name).type).take(spread)
    return make_table(CALLS, columns)


def _residences(rows: np.ndarray) -> np.ndarray:
    """For each call with a PreMulSum, where its scalar was: 0 on the device, 1 on the host, else -1."""
    creates = rows["type"] == CallType.RedOpCreatePreMulSum
    residences = np.full(len(rows), -1)
    latest: dict[tuple[int, int], int] = {}
    for place in np.flatnonzero(creates | (communicates(rows) & (rows["op"] >= Op.premulsum))):
        operator = rows["comm"][place], rows["op"][place]
        if creates[place]:
            latest[operator] = rows["root"][place]
        residences[place] = latest.get(operator, -1)
    return residences


FORMAT: Format[RecordedProcess] = Format(
    name="RCCL recorder", recognises=recognises, parse=parse, combine=combine
)
