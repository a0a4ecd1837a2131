"""Single lines of a debug log, for tests of reading."""

import pyarrow.compute as pc

from rayreplay.model.events import WARN_SOURCE
from rayreplay.readers.read import read


def call(name="AllReduce", who="n1:41:41 [0]", *, tail="", **fields):
    values = {
        "op_count": 0, "send": "0x7f00a000", "recv": "0x7f00b000", "count": 1024, "datatype": 7, "op": 0,
        "root": 0, "comm": "0x55aa10", "nranks": 4, "stream": "0x55bb20",
    }  # fmt: skip
    return (
        "{who} NCCL INFO {name}: opCount {op_count:x} sendbuff {send} recvbuff {recv} count {count} "
        "datatype {datatype} op {op} root {root} comm {comm} [nranks={nranks}] stream {stream}{tail}\n"
    ).format(who=who, name=name, tail=tail, **values | fields)


def init(who="n1:41:60 [0]", *, comm="0x55aa10", rank=0, nranks=4, api="", fields=None, end="COMPLETE"):
    member = f"{api} comm {comm} rank {rank} nranks {nranks}".strip()
    return info(f"{member} cudaDev 0 busId 1b000 {fields or 'commId 0xabc'} - Init {end}", who)


def info(message, who="n1:41:41 [0]"):
    return f"{who} NCCL INFO {message}\n"


def traced(message, who="n1:41:41"):
    return f"{who} NCCL CALL {message}\n"


def read_log(folder, *lines):
    """The `ParsedLogs` of a file that holds the lines."""
    path = folder / "job.log"
    path.write_bytes("".join(lines).encode())
    return read([path])


def column(table, name):
    return table[name].to_pylist()


def warnings(logs):
    """The events that are `NCCL WARN` lines."""
    return logs.events.filter(pc.equal(logs.events["source"], WARN_SOURCE))


def content(logs):
    """What a log says, without where and when it was printed."""
    tables = (logs.calls, logs.handles, logs.processes, logs.losses)
    places = {"file", "line", "first_line", "last_line", "group", "time_us", "label", "rank"}
    groups = {}
    return (
        [
            table.select([name for name in table.column_names if name not in places]).to_pylist()
            for table in tables
        ],
        [groups.setdefault(group, len(groups)) for group in column(logs.calls, "group")],
        logs.findings,
    )
