"""A table of tasks, edited or built by hand, as a `ParsedLogs`."""

import numpy as np
import pyarrow as pa

from rayreplay.collectives import ALLOWS_IN_PLACE, P2P, REDUCES, ROOTED, Func, Op, size_bytes
from rayreplay.columns.arrays import changes, marked, runs, starts_within
from rayreplay.columns.tables import array, list_column, make_table, replace
from rayreplay.limits import MAX_CALL_BYTES, MAX_RANKS
from rayreplay.model.job import TASKS
from rayreplay.model.logs import CALLS, HANDLES, PROCESSES, ParsedLogs
from rayreplay.readers.stored.cells import UserTable
from rayreplay.units import format_size


def from_table(table: pa.Table, origin: str = "the table of tasks") -> ParsedLogs:
    """Check a user's tasks and fill in what they leave out. `operation` and `call` are not read."""
    tasks = checked_tasks(table, origin)
    return to_logs(replace(tasks, group=_number_groups(tasks)))


def checked_tasks(table: pa.Table, origin: str) -> pa.Table:
    """The table as `TASKS`, sorted by rank. Errors name `origin`, the row (from 0) and the column."""
    cells = UserTable(table, origin)
    identity = _identity(cells)
    columns = {name: cells.table[name] for name in TASKS.names}
    columns |= identity | _arguments(cells, identity["nranks"])
    columns["stream"] = array(cells.table, "stream", 0)
    return make_table(TASKS, columns).take(np.argsort(identity["rank"], kind="stable"))


def to_logs(tasks: pa.Table) -> ParsedLogs:
    """Checked tasks as one process for each rank, whose handles state their ranks."""
    rank, comm = array(tasks, "rank").astype(np.int64), array(tasks, "comm")
    ranks, first, counts = np.unique(rank, return_index=True, return_counts=True)
    _, first_use, handle = np.unique(rank << 32 | comm, return_index=True, return_inverse=True)
    starts, uses = tasks.take(first), tasks.take(first_use)
    processes = {name: starts[name] for name in ("host", "pid", "file")}
    processes |= {"first_line": starts["line"], "last_line": tasks["line"].take(first + counts - 1)}
    handles = {name: uses[name] for name in ("nranks", "comm_rank", "rank", "file", "line")}
    handles |= {"process": np.searchsorted(ranks, rank[first_use]), "identity": uses["comm"]}
    calls = {name: tasks[name] for name in CALLS.names if name in TASKS.names}
    return ParsedLogs(
        calls=make_table(CALLS, calls | {"handle": handle}),
        processes=make_table(PROCESSES, processes),
        handles=make_table(HANDLES, handles),
    )


def _number_groups(tasks: pa.Table) -> np.ndarray:
    """Renumbers `group`: 0, 0, 1, 0, 0 is three groups. A table can therefore be appended to itself."""
    group, rank = array(tasks, "group"), array(tasks, "rank")
    return group if (group < 0).all() else runs(changes(group, rank) | (group < 0))


def _identity(cells: UserTable) -> dict[str, np.ndarray]:
    """Who makes each call. Unless stated, a communicator is the ranks that call on it, in order."""
    for name in ("comm", "comm_rank", "nranks"):
        cells.require(name, bool(cells.given(name).any()), "other rows have a value, so this one needs one")
    rank, comm = array(cells.table, "rank").astype(np.int64), array(cells.table, "comm", 0).astype(np.int64)
    comm_rank, nranks = array(cells.table, "comm_rank"), array(cells.table, "nranks").astype(np.int64)
    limit = f"is beyond the limit of {MAX_RANKS:,} ranks"
    cells.refuse("rank", rank >= MAX_RANKS, lambda row: f"{rank[row]} {limit}")
    cells.refuse("nranks", nranks > MAX_RANKS, lambda row: f"{nranks[row]} {limit}")
    members, member = np.unique(comm << 32 | rank, return_inverse=True)
    start = np.searchsorted(members >> 32, comm)
    callers = np.searchsorted(members >> 32, comm, side="right") - start
    if nranks[0] < 0:
        nranks = callers
    _refuse_variation(cells, "nranks", nranks, comm, "communicator")
    if comm_rank[0] < 0:
        # If only ranks 0 and 3 of a communicator of 4 have rows, it can be the world, where `comm_rank`
        # is `rank`. If it is ranks 0 and 5, nothing shows which two of the four they are.
        whole_job = (nranks > rank.max()) & (callers < nranks)
        cells.refuse(
            "comm_rank",
            (callers < nranks) & ~whole_job,
            lambda row: f"it is needed, since only {callers[row]} of the {nranks[row]} members have rows",
        )
        comm_rank = np.where(whole_job, rank, member - start)
    _refuse_outside(cells, "comm_rank", comm_rank, nranks)
    _refuse_variation(cells, "comm_rank", comm_rank, member, "rank and communicator")
    _refuse_variation(cells, "rank", rank, comm << 32 | comm_rank, "communicator and comm_rank")
    return {"rank": rank, "comm": comm, "comm_rank": comm_rank, "nranks": nranks}


def _refuse_outside(cells: UserTable, name: str, values: np.ndarray, nranks: np.ndarray) -> None:
    outside = values >= nranks
    cells.refuse(name, outside, lambda row: f"{values[row]} is outside a communicator of {nranks[row]}")


def _refuse_variation(cells: UserTable, name: str, values: np.ndarray, key: np.ndarray, what: str) -> None:
    _, firsts, inverse = np.unique(key, return_index=True, return_inverse=True)
    first = firsts[inverse]
    cells.refuse(
        name,
        values != values[first],
        lambda row: f"{values[row]}, but row {first[row]} has {values[first[row]]} for the same {what}",
    )


def _arguments(cells: UserTable, nranks: np.ndarray) -> dict[str, np.ndarray | pa.Array]:
    """The calls' arguments. One that a function does not take is dropped, so `func` can be edited alone."""
    table = cells.table
    func = array(table, "func")
    takes_root, uneven = ROOTED[func] | P2P[func], func == Func.AllToAllv
    cells.require("root", takes_root, "this function needs its root or peer, as a comm_rank")
    root = np.where(takes_root, array(table, "root"), -1)
    _refuse_outside(cells, "root", root, nranks)
    in_place = array(table, "in_place", False)
    cells.refuse(
        "in_place", in_place & ~ALLOWS_IN_PLACE[func], lambda row: f"{Func(func[row]).name} is never in place"
    )
    cells.require("count", ~uneven)
    sent, send_counts, send_displs = _blocks(cells, "send", uneven, nranks)
    received, recv_counts, recv_displs = _blocks(cells, "recv", uneven, nranks)
    count = np.where(uneven, np.maximum(sent, received), array(table, "count"))
    cells.refuse(
        "count",
        size_bytes(func, count.astype(float), array(table, "datatype"), nranks) > MAX_CALL_BYTES,
        lambda row: f"{count[row]:,} elements are beyond the limit of {format_size(MAX_CALL_BYTES)} a call",
    )
    op = np.where(REDUCES[func], array(table, "op", Op.sum.value), -1)
    on_device = cells.given("scalar_on_device") & (op == Op.premulsum)
    return {
        "count": count,
        "op": op,
        "root": root,
        "in_place": in_place,
        "scalar_on_device": pa.array(array(table, "scalar_on_device", False), mask=~on_device),
        "send_counts": send_counts,
        "send_displs": send_displs,
        "recv_counts": recv_counts,
        "recv_displs": recv_displs,
    }


def _blocks(
    cells: UserTable, side: str, uneven: np.ndarray, nranks: np.ndarray
) -> tuple[np.ndarray, pa.Array, pa.Array]:
    """One side of every AllToAllv: totals, counts, and displacements, which are packed unless stated."""
    rows = np.flatnonzero(uneven)
    cells.require(f"{side}_counts", uneven, "AllToAllv needs a count for each member")
    lengths = np.where(uneven, nranks, 0)
    counts = _flat_lists(cells, f"{side}_counts", rows, nranks)
    owner = np.repeat(rows, lengths[rows])
    displs = starts_within(counts, lengths)
    stated = cells.given(f"{side}_displs") & uneven
    displs[stated[owner]] = _flat_lists(cells, f"{side}_displs", np.flatnonzero(stated), nranks)
    if side == "recv":
        used = np.flatnonzero(counts)
        order = used[np.lexsort((displs[used], owner[used]))]
        low, high = order[:-1], order[1:]
        overlap = (owner[low] == owner[high]) & (displs[low] + counts[low] > displs[high])
        cells.refuse("recv_displs", marked(owner[low][overlap], len(nranks)), "two received blocks overlap")
    totals = np.zeros(len(uneven), np.int64)
    np.add.at(totals, owner, counts)
    return totals, list_column(counts, lengths), list_column(displs, lengths)


def _flat_lists(cells: UserTable, name: str, rows: np.ndarray, nranks: np.ndarray) -> np.ndarray:
    """The lists of these rows, end to end, each checked to hold a number for every member."""
    lists = cells.table[name].take(rows).combine_chunks()
    short = marked(rows[lists.value_lengths().to_numpy() != nranks[rows]], len(nranks))
    cells.refuse(name, short, lambda row: f"the list needs {nranks[row]} numbers, one for each member")
    values = lists.flatten().fill_null(-1).to_numpy()
    absurd = np.repeat(rows, nranks[rows])[(values < 0) | (values > MAX_CALL_BYTES)]
    cells.refuse(name, marked(absurd, len(nranks)), "a number is null, negative or too large")
    return values
