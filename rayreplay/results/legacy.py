"""`replayer_data.csv`, in the columns and spellings of rccl_replayer."""

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.model.job import TASKS
from rayreplay.model.plan import Plan
from rayreplay.results.result import RunResult
from rayreplay.results.tables import describe_calls, per_call

_HEADER = (
    "callNumber, functionName, inPlace, count(numElements), datatype, op, root, "
    "time(msec), groupCallBusBandwidth(GB/s)"
)
_FIRST = ("func", "in_place", "count", "datatype", "op", "root")
FIRST_FIELDS = [pa.field(f"first_{name}", TASKS.field(name).type) for name in _FIRST]
_SPELLINGS = {
    "Send": "Send/Recv",
    "Recv": "Send/Recv",
    "fp8_e4m3": "Fp8E4M3",
    "fp8_e5m2": "Fp8E5M2",
    "prod": "Product",
    "avg": "Average",
    "premulsum": "PreMulSum",
}


def with_first_tasks(plan: Plan) -> pa.Table:
    """The group calls with the first task of their lowest rank, which is what the CSV describes."""
    calls, first = np.unique(array(plan.tasks, "call"), return_index=True)
    table = plan.group_calls
    rows = first[np.searchsorted(calls, array(table, "call"))]
    for name, field in zip(_FIRST, FIRST_FIELDS, strict=True):
        table = table.append_column(field, plan.tasks[name].take(rows))
    return table


def legacy_csv(result: RunResult) -> str:
    """A row per executed group call, with its median time. No field holds text from the input."""
    medians = per_call(result.calls)
    names = ("name", *(field.name for field in FIRST_FIELDS))
    calls = describe_calls(result.group_calls, array(medians, "call"), ["call", "op_count", *names])
    op_count = array(calls, "op_count")
    lines = [_HEADER]
    for number, name, func, in_place, count, datatype, op, root, time_us, busbw in zip(
        np.where(op_count < 0, array(calls, "call"), op_count).tolist(),
        *(_values(calls[name]) for name in names),
        array(medians, "median_us").tolist(),
        array(medians, "busbw_gbps", 0).tolist(),
        strict=True,
    ):
        lines.append(
            f"{number}, {_spell(func if name == 'Group' else name)}, {int(bool(in_place))}, {count}, "
            f"{_spell(datatype)}, {_spell(op or 'sum')}, {root or 0}, {time_us / 1e3:.6g}, {busbw:.6g}"
        )
    return "\n".join(lines) + "\n"


def _values(column: pa.ChunkedArray) -> list:
    return (column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column).to_pylist()


def _spell(name: str) -> str:
    return _SPELLINGS.get(name) or name[0].upper() + name[1:]
