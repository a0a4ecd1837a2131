"""Stand in for ranks that have no log, as far as the logged ranks' calls determine theirs.

Every member of a communicator makes the same collective, every Send has a Recv, and in an even all-to-all
each rank does what the others do. Nothing tells what absent ranks send one another in an all-to-all-v.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.collectives import P2P, Func
from rayreplay.columns.arrays import (
    changes,
    distinct,
    first_rows,
    marked,
    pair,
    runs,
    runs_within,
    sort_order,
    spread,
)
from rayreplay.columns.tables import array, replace
from rayreplay.findings import Finding, name_ranks, rank_ranges
from rayreplay.identify.tables import number_on_rank
from rayreplay.match.describe import describe
from rayreplay.model.plan import Plan
from rayreplay.transform import editing
from rayreplay.units import plural


def fill_absent(plan: Plan) -> Plan:
    """Add the absent ranks' part to each call that waits only for them. Calls keep their numbers."""
    logged = array(plan.ranks, "logged")
    if logged.all() or not len(plan.tasks):
        return plan
    members, guessed = _name_members(plan, logged)
    communicators = replace(plan.communicators, ranks=[[r if r >= 0 else None for r in m] for m in members])
    call, comm, func = editing.call_rows(plan), array(plan.tasks, "comm"), array(plan.tasks, "func")
    waiting = editing.holds(plan.group_calls, "skipped", "partial")
    if not waiting.any() and not guessed:
        return plan
    short = np.array([not all(rank >= 0 and logged[rank] for rank in ranks) for ranks in members])
    uneven = (func == Func.AllToAllv) | editing.holds(plan.group_calls, "name", "AllToAllv")[call]
    unnamed = np.array([-1 in ranks for ranks in members])
    doubts = {
        "an all-to-all-v, in which nothing shows what absent ranks exchange": uneven & short[comm],
        "a communicator with more members than the job has absent ranks": unnamed[comm],
    }
    unsound = {why: waiting & marked(call[rows], len(waiting)) for why, rows in doubts.items()}
    filled = waiting & ~np.any(list(unsound.values()), axis=0)

    plan = dataclasses.replace(plan, communicators=communicators)
    if filled.any():
        added = _stand_ins(plan, np.flatnonzero(filled[call]), call, logged)
        tasks = pa.concat_tables([plan.tasks, added]).unify_dictionaries()
        tasks = tasks.take(sort_order(array(tasks, "rank")))
        like = replace(
            plan.group_calls,
            skipped=pc.if_else(filled, None, plan.group_calls["skipped"].cast(pa.string())),
            step=_steps(plan.group_calls, tasks),
        )
        plan = dataclasses.replace(plan, tasks=tasks, group_calls=describe(tasks, like))
        details = ["Calls that no logged rank takes part in are unknown, and are not replayed."]
        if guessed:
            details.append(f"The members of {plural(guessed, 'communicator')} are a guess.")
        plan = editing.noted(
            plan,
            "filled-in",
            f"The part of {name_ranks(distinct(array(added, 'rank')).tolist())} in "
            f"{plural(int(filled.sum()), 'group call')} was filled in by symmetry with the logged ranks.",
            *details,
        )
    numbers = array(plan.group_calls, "call")
    left = [_left_out(numbers[calls], why) for why, calls in unsound.items() if calls.any()]
    return dataclasses.replace(plan, findings=(*plan.findings, *left))


def _left_out(calls: np.ndarray, why: str) -> Finding:
    message = (
        f"{plural(len(calls), 'group call')} ({rank_ranges(calls.tolist())}) cannot be filled in: {why}."
    )
    return Finding(rule="cannot-fill-in", kind="partial", severity="warning", message=message)


def _name_members(plan: Plan, logged: np.ndarray) -> tuple[list[list[int]], int]:
    """Each communicator's ranks, -1 where too few are absent, and how many lists took a guess."""
    members = [[-1 if r is None else r for r in ranks] for ranks in plan.communicators["ranks"].to_pylist()]
    absent = np.flatnonzero(~logged).tolist()
    busy = np.bincount(array(plan.tasks, "comm"), minlength=len(members))
    partners: dict[int, set[int]] = defaultdict(set)
    guessed = 0
    # The busiest communicator is usually tensor-parallel, and so has adjacent ranks.
    for comm in sorted(range(len(members)), key=lambda comm: (-1 in members[comm], -busy[comm])):
        ranks = members[comm]
        anchor = max(ranks)
        if -1 in ranks:
            layouts = list(_layouts(ranks, logged))
            taken = set(ranks)
            spare = (rank for rank in absent if rank not in taken)
            fresh = [layout for layout in layouts if partners[anchor].isdisjoint(layout)]
            members[comm] = (fresh or layouts or [[r if r >= 0 else next(spare, -1) for r in ranks]])[0]
            guessed += members[comm] != ranks
        if len(ranks) < len(logged):
            for rank in ranks:
                partners[rank].update(other for other in members[comm] if other != rank)
    return members, guessed


def _layouts(ranks: list[int], logged: np.ndarray) -> Iterator[list[int]]:
    """Evenly spaced lists that have the known members in their seats and absent ranks in the others."""
    known, size = np.array(ranks), len(logged)
    seat = int(known.argmax())
    strides = np.arange(1, size // len(ranks) + 1)
    on_mesh = (size % (strides * len(ranks)) == 0) & (ranks[seat] // strides % len(ranks) == seat)
    for stride in strides[on_mesh]:
        layout = ranks[seat] + (np.arange(len(ranks)) - seat) * stride
        if np.where(known >= 0, layout == known, ~logged[layout]).all():
            yield layout.tolist()


def _stand_ins(plan: Plan, rows: np.ndarray, call: np.ndarray, logged: np.ndarray) -> pa.Table:
    """The absent ranks' tasks in the calls that these rows make up."""
    tasks = plan.tasks
    rank, comm, seat, func, root, operation = (
        array(tasks, name) for name in ("rank", "comm", "comm_rank", "func", "root", "operation")
    )
    seated = plan.communicators["ranks"].combine_chunks()
    member, first_seat = seated.flatten().fill_null(-1).to_numpy(), seated.offsets.to_numpy()
    vacant = np.flatnonzero(~logged[member])
    first_vacant = np.searchsorted(vacant, first_seat)

    # Collectives are copied from one member, and an all-to-all's messages from its lowest rank.
    exchange = P2P[func] & editing.holds(plan.group_calls, "name", "AllToAll")[call]
    lowest = rank == rank[first_rows(call, len(plan.group_calls))[call]]
    first = first_rows(operation, operation.max() + 1)[operation] == np.arange(len(tasks))
    models = rows[np.where(exchange, lowest, ~P2P[func] & first)[rows]]
    copies = np.diff(first_vacant)[comm[models]]
    editing.check_size(len(tasks) + int(copies.sum()), "filling in the absent ranks")
    model, position = spread(copies)
    copied = models[model]
    copied_seat = vacant[first_vacant[comm[copied]] + position] - first_seat[comm[copied]]
    with_self = marked(call[exchange & (root == seat)], len(plan.group_calls))[call[copied]]
    swap = exchange[copied] & ~with_self & (root[copied] == copied_seat)

    messages = rows[(P2P[func] & ~exchange)[rows]]
    mirrored = messages[~logged[member[first_seat[comm[messages]] + root[messages]]]]

    source = np.concatenate([copied, mirrored])
    new_seat = np.concatenate([copied_seat, root[mirrored]])
    new_rank = member[first_seat[comm[source]] + new_seat]
    added = replace(
        tasks.take(source),
        rank=new_rank,
        comm_rank=new_seat,
        func=np.concatenate([func[copied], Func.Send + Func.Recv - func[mirrored]]),
        root=np.concatenate([np.where(swap, seat[copied], root[copied]), seat[mirrored]]),
        **dict.fromkeys(("host", "pid", "file", "line", "stack", "op_count", "recorded_us")),
    ).take(np.lexsort((source, call[source], new_rank)))
    return _numbered(added, tasks, exchange_calls=distinct(array(tasks, "call")[exchange]))


def _numbered(added: pa.Table, tasks: pa.Table, *, exchange_calls: np.ndarray) -> pa.Table:
    """Give new tasks a group per call, and their own streams, and pair an all-to-all's messages up."""
    rank, call = array(added, "rank"), array(added, "call")
    group = runs_within(changes(rank, call), changes(rank))
    both = pa.concat_tables(
        t.select(["call", "comm_rank", "func", "root", "operation"]) for t in (tasks, added)
    )
    every_call, seat, func, peer, operation = (array(both, name) for name in both.column_names)
    rows = np.flatnonzero(np.isin(every_call, exchange_calls))
    sender, receiver = (np.where(func[rows] == way, seat[rows], peer[rows]) for way in (Func.Send, Func.Recv))
    _, first, lane = np.unique(pair(pair(every_call[rows], sender), receiver), True, True)
    operation = operation.copy()
    operation[rows] = np.where(rows[first] < len(tasks), operation[rows[first]], operation.max() + 1 + first)[
        lane
    ]
    stream = number_on_rank(added["stream"], rank)
    return replace(added, group=group, stream=stream, operation=operation[len(tasks) :])


def _steps(calls: pa.Table, tasks: pa.Table) -> np.ndarray:
    """The steps, cut wherever two of their calls now share a rank."""
    numbers, rank = array(calls, "call"), array(tasks, "rank")
    row = np.searchsorted(numbers, array(tasks, "call"))
    step = array(calls, "step")
    clashes = ~changes(rank, step[row]) & changes(row)
    cuts = changes(step)
    latest = np.full(len(numbers), -1)
    np.maximum.at(latest, row[clashes], np.roll(row, 1)[clashes])
    last_cut = 0
    for later in np.flatnonzero(latest >= 0).tolist():
        if latest[later] >= last_cut:
            cuts[later], last_cut = True, later
    return runs(cuts)
