"""Which handle (`ncclComm_t`) each call was made on. Its address does not say: addresses are reused."""

from dataclasses import fields, replace

import numpy as np
import pyarrow as pa

from rayreplay.collectives import P2P
from rayreplay.columns.arrays import changes, pair, previous_rows, sort_order
from rayreplay.columns.relations import distinct_rows, group_rows, latest, number, tuples
from rayreplay.columns.tables import make_table
from rayreplay.model.logs import HANDLES
from rayreplay.readers.text.damage import Damage, LostRecords
from rayreplay.readers.text.inits import CommInits
from rayreplay.readers.text.lines import LogFiles
from rayreplay.readers.text.records import CallRecords, HandleColumns, Places, ResolvedCalls

_P2P_OP_COUNT = 0x8000
"""Where ROCm 4.5 to 5.0 start counting Send and Recv."""


def _as_handles(rows: Places) -> HandleColumns:
    return HandleColumns(**{field.name: getattr(rows, field.name) for field in fields(HandleColumns)})


def match_to_inits(calls: CallRecords, handles: CommInits) -> tuple[CallRecords, np.ndarray]:
    """The calls with `comm_rank` and `nranks` filled in from Init lines, and each call's handle or -1.

    A call is on the handle that its process last created at that address, unless that handle has been
    destroyed or has another rank or size.
    """
    handle = np.full(len(calls), -1, np.int32)
    if not len(handles):
        return calls, handle
    rows, unmatched = calls, np.arange(len(calls))
    # The second pass adds the rank to the key, for containers that have equal hosts, pids and addresses.
    for width in (2, 3):
        keys = [rows.process, rows.pointer, rows.comm_rank][:width]
        init_keys = [handles.process, handles.pointer, handles.comm_rank][:width]
        found = latest(keys, rows.position, init_keys, handles.position)
        fits = (found >= 0) & (rows.position < handles.ended[found])
        fits &= _agree(rows.comm_rank, handles.comm_rank[found]) & _agree(rows.nranks, handles.nranks[found])
        handle[unmatched[fits]] = found[fits]
        rows, unmatched = rows.take(~fits), unmatched[~fits]

    def filled(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        absent = (ours < 0) & (handle >= 0)
        return np.where(absent, theirs[handle], ours) if absent.any() else ours

    comm_rank, nranks = filled(calls.comm_rank, handles.comm_rank), filled(calls.nranks, handles.nranks)
    return replace(calls, comm_rank=comm_rank, nranks=nranks), handle


def _agree(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Where two values are equal, or one of them is not given."""
    return (ours < 0) | (theirs < 0) | np.equal(ours, theirs)


def add_handles_without_init(calls: ResolvedCalls, known: CommInits) -> tuple[ResolvedCalls, HandleColumns]:
    """Makes handles for the calls that no Init line explains, and puts them after the known ones."""
    unmatched = calls.handle < 0
    rows = calls.take(unmatched)
    # Calls before and after an Init line for the same address cannot share a handle.
    keys, init_keys = [rows.process, rows.pointer], [known.process, known.pointer]
    last_init = latest(keys, rows.position, init_keys, known.position)
    address = number(rows.process, rows.pointer, rows.nranks, last_init)
    rows = replace(rows, comm_rank=_spread_rank(address, rows.comm_rank))
    member = number(address, rows.comm_rank)
    new, first = group_rows(member, _reuses(member, rows))
    handle = calls.handle.copy()
    handle[unmatched] = len(known) + new
    added = _as_handles(rows).take(first)
    return replace(calls, handle=handle), HandleColumns.concatenate([_as_handles(known), added])


def _spread_rank(address: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """One RCCL log mixes lines with and without `globalrank`. Those without get it from the others."""
    stated = rank >= 0
    if stated.all() or not stated.any():
        return rank
    lowest = np.full(address.max() + 1, np.iinfo(np.int32).max, np.int32)
    highest = np.full(address.max() + 1, -1, np.int32)
    np.minimum.at(lowest, address[stated], rank[stated])
    np.maximum.at(highest, address[stated], rank[stated])
    return np.where(stated | (lowest != highest)[address], rank, highest[address])


def _reuses(member: np.ndarray, calls: ResolvedCalls) -> np.ndarray:
    """A number that rises each time `opCount` falls back to 0: `0 1 2 0 1` is two handles at one address."""
    order = sort_order(member)
    member, op_count = member[order], calls.op_count[order]
    reset = (op_count == 0) & (np.roll(op_count, 1) > 0) & ~changes(member)
    # Some RCCL versions count Send and Recv apart from the collectives, so a first Send with opCount 0
    # after AllReduce 5 is no reset. The previous call of the same kind has to be above 0 too.
    previous = previous_rows(pair(member, P2P[calls.func[order]]))
    reset &= (previous >= 0) & (op_count[previous] > 0)
    reuses = np.empty(len(order), np.int64)
    reuses[order] = np.cumsum(reset)
    return reuses


def late_starts(calls: ResolvedCalls, first_uses: np.ndarray, damage: Damage) -> tuple[np.ndarray, Damage]:
    """Marks the first call of each process whose earlier calls are not in the log, as after `tail`.

    `first_uses` has the position of the first call on each handle without an Init line. If that call has
    `opCount 28`, and its process has logged no number near that, calls are missing. (Handles can share a
    counter, so a first call need not have 0.) One such process shows that the log was cut, so every process
    with such a handle may have lost calls too. So do several processes that have Init lines, but not for the
    handle that they use first.
    """
    late = np.zeros(len(calls), bool)
    # An overwritten stretch, or lines that Ray folded, already explain a process that starts after them.
    if bulk := [loss.position for loss in damage.losses if not loss.process and loss.records != 1]:
        first_uses = first_uses[first_uses < min(bulk)]
    first = np.searchsorted(calls.position, first_uses)
    op_count = calls.op_count[first] - _P2P_OP_COUNT * (calls.op_count[first] == _P2P_OP_COUNT)
    base = int((op_count != 0).all())  # someone may have numbered the log from 1
    if len(first) and not _start_together(calls):
        order = sort_order(calls.process)
        place = np.argsort(order)[first]
        start = np.searchsorted(calls.process[order], calls.process[first])
        counts = calls.op_count[order]
        highest = [counts[a:b].max(initial=base - 1) for a, b in tuples(start, place)]
        with_init = calls.process[calls.handle < calls.handle[first].min()]
        cut_in_setup = (start == place) & np.isin(calls.process[first], with_init)
        late[order[start]] = (op_count - 1 > highest).any() or cut_in_setup.sum() > 1
    late &= calls.process > 0
    places = tuples(calls.position[late], calls.line[late], calls.process[late])
    return late, replace(damage, losses=damage.losses + [LostRecords(*place) for place in places])


def _start_together(calls: ResolvedCalls) -> bool:
    """Whether every rank's first call is the same collective, so that what came before does not matter."""
    first = calls.take(group_rows(calls.process, calls.device)[1])
    kinds = distinct_rows(first.op_count, first.nranks, first.task)
    numbered = first.op_count[0] > 0 and len(first) <= first.nranks[0]  # a stuck counter is 0 on every call
    return len(first) == 1 or (len(kinds) == 1 and numbered and not P2P[first.func].any())


def handle_table(
    handles: HandleColumns,
    inits: CommInits,
    identities: pa.Array,
    process_row: np.ndarray,
    files: LogFiles,
) -> tuple[pa.Table, np.ndarray]:
    """The `HANDLES` table, in order of creation, and each handle's row in it."""
    order = np.argsort(handles.position, kind="stable")
    row = np.append(np.argsort(order), -1).astype(np.int32)
    init = pa.array(np.arange(len(handles)), mask=np.arange(len(handles)) >= len(inits))
    buses, bus = np.unique(inits.bus_id, return_inverse=True)
    file, line = files.locate(handles.line)
    columns = {
        "process": process_row[handles.process],
        "nranks": handles.nranks,
        "identity": identities.take(init),
        "comm_rank": handles.comm_rank,
        "parent": pa.array(row[inits.parent], mask=inits.parent < 0).take(init),
        "pointer": handles.pointer,
        "device": handles.device,
        "bus_id": pa.array([own.decode() or None for own in buses], pa.string()).take(bus).take(init),
        "ready": pa.array(inits.completed, mask=~(inits.started | inits.completed)).take(init),
        "file": file,
        "line": line,
    }
    return make_table(HANDLES, columns).take(order), row
