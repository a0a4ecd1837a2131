"""Which communicator each call was made on. A pointer alone does not say: addresses are reused."""

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import changes, sort_order
from rayreplay.columns.relations import Rows, concatenate, distinct, firsts, latest, number, take
from rayreplay.columns.tables import make_table
from rayreplay.model.logs import HANDLES
from rayreplay.readers.text.lifecycle import CommHandle
from rayreplay.readers.text.lines import Lines

_COLUMNS = {
    "process": np.int32,
    "pointer": np.uint64,
    "rank": np.int32,
    "nranks": np.int32,
    "device": np.int32,
    "position": np.int64,
    "line": np.int64,
}
_P2P_OP_COUNT = 0x8000
"""Where ROCm 4.5 to 5.0 start counting Send and Recv."""


def _hold_columns(holds: list[CommHandle]) -> Rows:
    return {name: np.array([getattr(hold, name) for hold in holds], kind) for name, kind in _COLUMNS.items()}


def bind(calls: Rows, holds: list[CommHandle]) -> None:
    """Sets `handle` to the hold that each call was made on, or -1, and fills in `rank` and `nranks`."""
    known = _hold_columns(holds)
    calls["handle"] = np.full(len(calls["position"]), -1, np.int32)
    if not holds:
        return
    ended = np.array([np.iinfo(np.int64).max if hold.ended is None else hold.ended for hold in holds])
    rows = calls
    todo = np.arange(len(calls["position"]))
    # The second pass is for ranks that share one prefix and one pointer.
    for keys in (("process", "pointer"), ("process", "pointer", "rank")):
        hold = latest(
            [rows[key] for key in keys], rows["position"], [known[key] for key in keys], known["position"]
        )
        fits = (hold >= 0) & (rows["position"] < ended[hold])
        for name in ("rank", "nranks"):
            fits &= (rows[name] < 0) | (known[name][hold] < 0) | (rows[name] == known[name][hold])
        calls["handle"][todo[fits]] = hold[fits]
        todo, rows = todo[~fits], take(rows, ~fits)
    for name in ("rank", "nranks"):
        calls[name] = np.where(
            calls[name] < 0, np.append(known[name], np.int32(-1))[calls["handle"]], calls[name]
        )


def add_unannounced(calls: Rows, holds: list[CommHandle]) -> Rows:
    """Makes handles for the calls that no Init line explains. Returns all handles, the holds first."""
    known = _hold_columns(holds)
    loose = calls["handle"] < 0
    names = [*_COLUMNS, "op_count", "p2p"]
    rows = take({name: calls[name] for name in names}, loose)
    after = latest(
        [rows["process"], rows["pointer"]],
        rows["position"],
        [known["process"], known["pointer"]],
        known["position"],
    )
    pointer = number(rows["process"], rows["pointer"], rows["nranks"], after)
    rows["rank"] = _spread_rank(pointer, rows["rank"])
    member = number(pointer, rows["rank"])
    handle = number(member, _generation(member, rows))
    calls["handle"][loose] = len(holds) + handle
    return concatenate([known, take({name: rows[name] for name in _COLUMNS}, firsts(handle))])


def _spread_rank(pointer: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """One RCCL log mixes lines with and without `globalrank`. Those without get it from the others."""
    stated = rank >= 0
    if stated.all() or not stated.any():
        return rank
    lowest = np.full(pointer.max() + 1, np.iinfo(np.int32).max, np.int32)
    highest = np.full(pointer.max() + 1, -1, np.int32)
    np.minimum.at(lowest, pointer[stated], rank[stated])
    np.maximum.at(highest, pointer[stated], rank[stated])
    return np.where(stated | (lowest != highest)[pointer], rank, highest[pointer])


def _generation(member: np.ndarray, rows: Rows) -> np.ndarray:
    """Counts the times that `opCount` fell back to 0: a new communicator at an old address."""
    order = sort_order(member)
    op_count, p2p = rows["op_count"][order], rows["p2p"][order]
    # Some RCCL versions count Send and Recv apart from the collectives.
    reset = np.zeros(len(order), bool)
    reset[1:] = (op_count[1:] == 0) & (op_count[:-1] > 0) & ~changes(member[order])[1:]
    for kind in (p2p, ~p2p):
        alike = np.flatnonzero(kind)
        fell = np.zeros(len(alike), bool)
        fell[1:] = (op_count[alike[:-1]] > 0) & ~changes(member[order[alike]])[1:]
        reset[alike] &= fell
    generation = np.empty(len(order), np.int64)
    generation[order] = np.cumsum(reset)
    return generation


def late_starts(calls: Rows, handles: Rows, announced: int) -> np.ndarray:
    """Marks the first call of each process that an excerpt has cut off from its earlier ones.

    Its first call on some communicator, which no Init line made, has a higher `opCount` than all its calls
    so far can explain, even in a log that someone numbered from 1.
    """
    late = np.zeros(len(calls["position"]), bool)
    first = np.searchsorted(calls["position"], handles["position"][announced:])
    op_count = calls["op_count"][first] - _P2P_OP_COUNT * (calls["op_count"][first] == _P2P_OP_COUNT)
    if (op_count > 1).any() and not _start_together(calls):
        order = sort_order(calls["process"])
        place = np.empty(len(order), np.int64)
        place[order] = np.arange(len(order))
        start = np.searchsorted(calls["process"][order], calls["process"][first])
        late[order[start[op_count > 1 + place[first] - start]]] = True
    return late & (calls["process"] > 0)


def _start_together(calls: Rows) -> bool:
    """Whether every rank's first call is one collective, so that what came before it does not matter."""
    first = firsts(number(calls["process"], calls["device"]))
    kinds = distinct(*(calls[name][first] for name in ("op_count", "nranks", "task")))
    return len(first) == 1 or (len(kinds) == 1 and not calls["p2p"][first].any())


def handle_table(
    handles: Rows, holds: list[CommHandle], process_row: np.ndarray, lines: Lines
) -> tuple[pa.Table, np.ndarray]:
    """The table of handles in order of creation, and each handle's row in it."""
    order = np.argsort(handles["position"], kind="stable")
    row = np.append(np.argsort(order), -1).astype(np.int32)
    unannounced = len(order) - len(holds)
    file, line = lines.locate(handles["line"])
    columns = {
        "process": process_row[handles["process"]],
        "nranks": handles["nranks"],
        "identity": [hold.identity for hold in holds] + [None] * unannounced,
        "comm_rank": handles["rank"],
        "parent": row[[hold.parent for hold in holds] + [-1] * unannounced],
        "pointer": handles["pointer"],
        "device": handles["device"],
        "bus_id": [hold.pairs.get("busId") for hold in holds] + [None] * unannounced,
        "file": file,
        "line": line,
    }
    return make_table(HANDLES, columns).take(order), row
