"""The Arrow table of calls."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rayreplay.collectives import P2P, REDUCES, ROOTED, Func, Op
from rayreplay.columns.relations import latest
from rayreplay.columns.tables import make_table
from rayreplay.model.logs import CALLS
from rayreplay.readers.text.lines import LogFiles
from rayreplay.readers.text.messages import MessageKind, MessageTable
from rayreplay.readers.text.records import ResolvedCalls
from rayreplay.readers.text.timestamps import Timestamps
from rayreplay.readers.text.tuning import tuning_columns

_COPIED = ("func", "count", "datatype", "op_count", "sendbuff", "recvbuff", "stream", "group", "task", "tid")
# The operator, the scalar's address, the datatype, where the scalar is held, and the communicator.
_PREMULSUM = re.compile(r"PreMulSum\((\d{1,10}), ?[^,]*, ?\d+, ?(\d), ?(0x[0-9a-f]{1,16})\)")


def call_table(
    calls: ResolvedCalls,
    handle_row: np.ndarray,
    messages: MessageTable,
    timestamps: Timestamps,
    files: LogFiles,
) -> pa.Table:
    """The `CALLS` table."""
    file, line = files.locate(calls.line)
    # Since 2.12 a Send's buffer is printed as `recvbuff`.
    if (misplaced := (calls.func == Func.Send) & (calls.sendbuff == 0)).any():
        sendbuff = np.where(misplaced, calls.recvbuff, calls.sendbuff)
        calls = replace(calls, sendbuff=sendbuff, recvbuff=np.where(misplaced, 0, calls.recvbuff))
    columns = {
        "handle": handle_row[calls.handle],
        # A column that is left out takes no memory, and most logs give no group or task.
        **{name: column for name in _COPIED if ((column := getattr(calls, name)) >= 0).any()},
        "op": np.where(REDUCES[calls.func], np.minimum(calls.op, Op.premulsum), -1),
        "root": np.where((ROOTED | P2P)[calls.func], calls.root, -1),
        "scalar_on_device": _scalar_on_device(calls, messages),
        "grouped": pa.array(calls.group != calls.position, mask=calls.group < 0),
        "time_us": timestamps.at(calls.position),
        "file": file,
        "line": line,
        **tuning_columns(calls, messages),
    }
    return make_table(CALLS, columns)


def _scalar_on_device(calls: ResolvedCalls, messages: MessageTable) -> pa.Array | None:
    """Where each PreMulSum's scalar was held, from the CALL line that made its operator."""
    created = [
        # 0 is ncclScalarDevice.
        (message.process, int(found[3], 16), int(found[1]), message.position, found[2] == "0")
        for message in messages.each(MessageKind.PREMULSUM)
        if (found := _PREMULSUM.search(message.text))
    ]
    if not created:
        return None
    *keys, position, on_device = np.array(created, np.uint64).T
    maker = latest([calls.process, calls.pointer, calls.op], calls.position, keys, position.astype(np.int64))
    return pa.array(on_device[maker] > 0, mask=(maker < 0) | ~REDUCES[calls.func])
