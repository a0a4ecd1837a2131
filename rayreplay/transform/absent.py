"""Fill in the calls of ranks that have no log, as far as the logged ranks' calls determine theirs.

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
from rayreplay.columns.grouped import number_within
from rayreplay.columns.tables import array, replace, text_in
from rayreplay.findings import Finding, name_ranks, rank_ranges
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
    waiting = text_in(plan.group_calls, "skipped", "partial")
    if not waiting.any() and not guessed:
        return plan
    has_absent = np.array([not all(rank >= 0 and logged[rank] for rank in ranks) for ranks in members])
    uneven = (func == Func.AllToAllv) | text_in(plan.group_calls, "name", "AllToAllv")[call]
    unnamed = np.array([-1 in ranks for ranks in members])
    obstacles = {
        "an all-to-all-v, in which nothing shows what absent ranks exchange": uneven & has_absent[comm],
        "a communicator with more members than the job has absent ranks": unnamed[comm],
    }
    unfillable = {why: waiting & marked(call[rows], len(waiting)) for why, rows in obstacles.items()}
    filled = waiting & ~np.any(list(unfillable.values()), axis=0)

    plan = dataclasses.replace(plan, communicators=communicators)
    if filled.any():
        added = _absent_tasks(plan, np.flatnonzero(filled[call]), call, logged)
        tasks = pa.concat_tables([plan.tasks, added]).unify_dictionaries()
        tasks = tasks.take(sort_order(array(tasks, "rank")))
        outline = replace(
            plan.group_calls,
            skipped=pc.if_else(filled, None, plan.group_calls["skipped"].cast(pa.string())),
            step=_steps(plan.group_calls, tasks),
        )
        plan = editing.with_tasks(dataclasses.replace(plan, group_calls=outline), tasks)
        details = ["Calls that no logged rank takes part in are unknown, and are not replayed."]
        if guessed:
            details.append(f"The members of {plural(guessed, 'communicator')} are a guess.")
        ranks = name_ranks(distinct(array(added, "rank")).tolist())
        group_calls = plural(int(filled.sum()), "group call")
        message = f"The part of {ranks} in {group_calls} was filled in by symmetry with the logged ranks."
        plan = editing.with_finding(plan, "filled-in", message, *details)
    numbers = array(plan.group_calls, "call")
    left = [_left_out(numbers[calls], why) for why, calls in unfillable.items() if calls.any()]
    return dataclasses.replace(plan, findings=(*plan.findings, *left))


def _left_out(calls: np.ndarray, why: str) -> Finding:
    which = f"{plural(len(calls), 'group call')} ({rank_ranges(calls.tolist())})"
    message = f"{which} cannot be filled in: {why}."
    return Finding(rule="cannot-fill-in", kind="partial", severity="warning", message=message)


def _name_members(plan: Plan, logged: np.ndarray) -> tuple[list[list[int]], int]:
    """Each communicator's ranks, -1 where too few are absent, and how many lists took a guess.

    Unknown members are absent ranks that are evenly spaced with the known ones. Where several spacings fit,
    one is preferred whose ranks share no other communicator: that makes it a new axis of the mesh.
    """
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
            options = list(_evenly_spaced(ranks, logged))
            taken = set(ranks)
            spare = (rank for rank in absent if rank not in taken)
            fresh = [option for option in options if partners[anchor].isdisjoint(option)]
            members[comm] = (fresh or options or [[r if r >= 0 else next(spare, -1) for r in ranks]])[0]
            guessed += members[comm] != ranks
        if len(ranks) < len(logged):
            for rank in ranks:
                partners[rank].update(other for other in members[comm] if other != rank)
    return members, guessed


def _evenly_spaced(ranks: list[int], logged: np.ndarray) -> Iterator[list[int]]:
    """The ways to replace each -1 with an absent rank so that the members lie along an axis of a mesh.

    In a job of 8 ranks of which only rank 0 has a log, [0, -1] can be [0, 1], [0, 2] or [0, 4].
    """
    known, size = np.array(ranks), len(logged)
    comm_rank = int(known.argmax())
    strides = np.arange(1, size // len(ranks) + 1)
    on_mesh = (size % (strides * len(ranks)) == 0) & (ranks[comm_rank] // strides % len(ranks) == comm_rank)
    for stride in strides[on_mesh]:
        option = ranks[comm_rank] + (np.arange(len(ranks)) - comm_rank) * stride
        if np.where(known >= 0, option == known, ~logged[option]).all():
            yield option.tolist()


def _absent_tasks(plan: Plan, rows: np.ndarray, call: np.ndarray, logged: np.ndarray) -> pa.Table:
    """The absent ranks' tasks in the calls that these rows make up."""
    tasks = plan.tasks
    rank, comm, comm_rank, func, root, operation = (
        array(tasks, name) for name in ("rank", "comm", "comm_rank", "func", "root", "operation")
    )
    # `member` lists all communicators' ranks end to end, and `absent` the places in it that have no log.
    lists = plan.communicators["ranks"].combine_chunks()
    member, first_member = lists.flatten().fill_null(-1).to_numpy(), lists.offsets.to_numpy()
    absent = np.flatnonzero(~logged[member])
    first_absent = np.searchsorted(absent, first_member)

    # Each absent member gets a copy of one member's collectives, and of the lowest rank's messages in an
    # all-to-all.
    all_to_all = P2P[func] & text_in(plan.group_calls, "name", "AllToAll")[call]
    lowest = rank == rank[first_rows(call, len(plan.group_calls))[call]]
    first = first_rows(operation, operation.max() + 1)[operation] == np.arange(len(tasks))
    originals = rows[np.where(all_to_all, lowest, ~P2P[func] & first)[rows]]
    copies = np.diff(first_absent)[comm[originals]]
    editing.check_size(len(tasks) + int(copies.sum()), "filling in the absent ranks")
    original, position = spread(copies)
    copied = originals[original]
    copied_comm_rank = absent[first_absent[comm[copied]] + position] - first_member[comm[copied]]
    # Copied to comm_rank 2, comm_rank 0's "send to 2" would be a message to itself. Unless the all-to-all has
    # such messages, it becomes "send to 0".
    with_self = marked(call[all_to_all & (root == comm_rank)], len(plan.group_calls))[call[copied]]
    swap = all_to_all[copied] & ~with_self & (root[copied] == copied_comm_rank)

    # Any other Send to an absent rank gives that rank the Recv, and the reverse.
    messages = rows[(P2P[func] & ~all_to_all)[rows]]
    mirrored = messages[~logged[member[first_member[comm[messages]] + root[messages]]]]

    source = np.concatenate([copied, mirrored])
    new_comm_rank = np.concatenate([copied_comm_rank, root[mirrored]])
    new_rank = member[first_member[comm[source]] + new_comm_rank]
    added = replace(
        editing.without_pace(tasks.take(source)),
        rank=new_rank,
        comm_rank=new_comm_rank,
        func=np.concatenate([func[copied], Func.Send + Func.Recv - func[mirrored]]),
        root=np.concatenate([np.where(swap, comm_rank[copied], root[copied]), comm_rank[mirrored]]),
        **dict.fromkeys(("host", "pid", "file", "line", "stack", "op_count", *editing.OBSERVED)),
    ).take(np.lexsort((source, call[source], new_rank)))
    return _numbered(added, tasks, all_to_all_calls=distinct(array(tasks, "call")[all_to_all]))


def _numbered(added: pa.Table, tasks: pa.Table, *, all_to_all_calls: np.ndarray) -> pa.Table:
    """The new tasks with their `group`, `stream` and `operation`. Each call is one group on each new rank."""
    rank, call = array(added, "rank"), array(added, "call")
    group = runs_within(changes(rank, call), changes(rank))
    names = ["call", "comm_rank", "func", "root", "operation"]
    both = pa.concat_tables([tasks.select(names), added.select(names)])
    every_call, comm_rank, func, peer, operation = (array(both, name) for name in names)
    rows = np.flatnonzero(np.isin(every_call, all_to_all_calls))
    sender = np.where(func[rows] == Func.Send, comm_rank[rows], peer[rows])
    receiver = np.where(func[rows] == Func.Recv, comm_rank[rows], peer[rows])
    # In an all-to-all, a Send and a Recv with the same two ends are one operation. It keeps its number if a
    # logged rank has one end, and gets a new one if both are absent.
    _, first, message = np.unique(pair(pair(every_call[rows], sender), receiver), True, True)
    numbers = np.where(rows[first] < len(tasks), operation[rows[first]], operation.max() + 1 + first)
    operation = operation.copy()
    operation[rows] = numbers[message]
    stream = number_within(added["stream"], rank)
    return replace(added, group=group, stream=stream, operation=operation[len(tasks) :])


def _steps(calls: pa.Table, tasks: pa.Table) -> np.ndarray:
    """Each call's step. Calls of one step have no rank in common, so a step is cut where two now share one.

    Logged ranks 0 and 1 may each send to absent rank 2 in one step. With rank 2's Recvs, that takes two.
    """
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
