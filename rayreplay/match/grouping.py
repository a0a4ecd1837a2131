"""Each rank's groups (its ncclGroupStart/End brackets), as far as its log shows them."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from rayreplay.columns.arrays import changes, coverage, marked, pair, runs, sort_order
from rayreplay.columns.tables import array
from rayreplay.match.rows import TaskColumns

_COUNTS_LAUNCHES = range(12, 31)
"""The versions 2.x whose `opCount`, if it moves at all, moves once per launch."""
_NEVER_STALLS = range(12, 27)
"""Those of them in which it also moves for a launch that does no network work."""
_LONGEST_LAST_GROUP = 8
"""A longer run of collectives that ends a rank's log at one `opCount` is a counter that stopped."""


class GroupLinks(NamedTuple):
    """By row: how a task relates to the one before it on its rank."""

    joined: np.ndarray
    """They are in one group."""
    unknown_p2p: np.ndarray
    """The part of `unknown` where a group is likely, mostly because both are Sends or Recvs."""
    unknown: np.ndarray
    """The log does not show whether they are in one group."""


def logged_groups(rows: TaskColumns) -> GroupLinks:
    """Groups from the best evidence that each task has: `group`, then RCCL's `task`, then `opCount`."""
    group = array(rows.job.tasks, "group")
    stated = group >= 0
    joined = stated & ~changes(group)
    if stated.all():
        return GroupLinks(joined & ~rows.opens_rank, *np.zeros((2, rows.size), bool))

    queued = np.full(rows.size, -1) if rows.job.queued is None else np.asarray(rows.job.queued.fill_null(-1))
    counted = ~stated & (queued >= 0)
    # Both counters belong to one communicator, so they say nothing about neighbours on different ones.
    follows = rows.previous_on_comm == np.arange(rows.size) - 1
    known = counted & follows
    joined |= _queued_together(rows, queued, counted)
    likely = rows.p2p & np.roll(rows.p2p, 1)
    if (rest := ~stated & ~counted & (rows.op_count >= 0)).any():
        together, apart, unsure = _launches(rows, rest)
        joined |= together & follows
        known |= apart & follows
        likely |= unsure & follows
    inner = ~rows.opens_rank
    unknown = inner & ~(joined | known | stated | np.roll(stated, 1))
    return GroupLinks(joined & inner, likely & unknown, unknown)


def _queued_together(rows: TaskColumns, queued: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Links from RCCL's `task`, which counts the calls already queued in the open group.

    Lines with `task 0`, `task 1`, `task 2`, `task 0` on one communicator are a group of three and the start
    of another.
    """
    last = np.flatnonzero(counted & (queued > 0) & (rows.previous_on_comm >= 0))
    first = rows.previous_on_comm[last]
    # A Send or Recv always adds to the queue. If the number did not grow, the group's start was lost.
    grew = queued[last] >= queued[first] + rows.p2p[first]
    return coverage(first[grew] + 1, last[grew] + 1, rows.size) > 0


def _launches(rows: TaskColumns, usable: np.ndarray) -> np.ndarray:
    """Links from `opCount`, which most versions raise once per launch, and so once per group.

    Calls with `opCount` 4, 5, 5, 6 are three launches. Calls with 0, 0, 0, 0 show nothing, because the
    counter may be stuck. Returns three masks by row: the task is in the same launch as the one before it
    on its communicator; it is in another; the number repeats, but the counter may only have paused.
    """
    order = np.flatnonzero(usable)
    order = order[sort_order(pair(rows.rank[order], rows.comm[order]))]
    comm, p2p = rows.comm[order], rows.p2p[order]
    opens_handle = changes(rows.rank[order], comm)
    opens_run = opens_handle | changes(rows.op_count[order])
    starts, run = np.flatnonzero(opens_run), runs(opens_run)
    ended = ~np.append(opens_handle[starts[1:]], True)  # by run: the counter moved on afterwards
    advancing = marked(comm[starts[ended]], len(rows.comm_sizes))[comm]

    # A collective of no elements or of one rank launches nothing, so the next call repeats its number.
    works = p2p | ((rows.count[order] > 0) & (rows.nranks[order] > 1))
    worked = np.cumsum(works) - works
    repeats = advancing & (worked > worked[starts][run])
    lengths = np.add.reduceat(works, starts, dtype=np.int64)
    messages = np.add.reduceat(p2p, starts, dtype=np.int64)
    longest = max(lengths[ended].max(initial=0), _LONGEST_LAST_GROUP)
    stopped = (~ended & (lengths - messages > longest))[run]
    # A handle whose counter never moves may have made a single group, or may do no network work at all.
    stuck = ~marked(runs(opens_handle)[starts[ended]], len(order))[runs(opens_handle)]

    # Some versions do not move the counter for messages within a host. If a communicator is seen to do
    # other work too, a number that repeats after such a message may belong to a new launch.
    hosts = _hosts(rows)
    local = p2p & (hosts[rows.rank] == hosts[rows.peer])[order]
    only_local = np.add.reduceat(local, starts, dtype=np.int64) == lengths
    mixed = (messages > 0) & (messages < lengths)
    networked = np.concatenate([comm[p2p & ~local], comm[starts[mixed]], _spanning_hosts(rows, hosts)])
    stalls = marked(networked, len(rows.comm_sizes))
    stalls &= not ((ended & only_local & (messages > 0)).any() or _version_in(rows, _NEVER_STALLS))
    to_other = local & (rows.peer != rows.rank)[order]
    unsure = repeats & (stopped | stuck | (stalls[comm] & np.roll(to_other, 1)))
    together = repeats & ~unsure

    apart = opens_run & ~opens_handle
    if not (repeats & works).any():  # every call has its own number, and the counter may be counting calls
        apart &= _version_in(rows, _COUNTS_LAUNCHES) & _trailing_messages(rows)[order]
    found = np.zeros((3, rows.size), bool)
    found[:, order] = together, apart, unsure & ~stuck & (p2p | np.roll(p2p, 1))
    return found


def _hosts(rows: TaskColumns) -> np.ndarray:
    """A number for each rank's host, and -1 at the end for a peer that has no log."""
    codes = pc.dictionary_encode(rows.job.ranks["host"].combine_chunks(), null_encoding="encode")
    return np.append(codes.indices.to_numpy(), -1)


def _spanning_hosts(rows: TaskColumns, hosts: np.ndarray) -> np.ndarray:
    """The communicators that have calls on several hosts."""
    host = hosts[rows.rank]
    one_host = np.zeros(len(rows.comm_sizes), np.int64)
    one_host[rows.comm] = host
    return rows.comm[host != one_host[rows.comm]]


def _version_in(rows: TaskColumns, minors: range) -> bool:
    libraries = rows.job.ranks["library"].drop_null().unique().to_pylist()
    versions = [re.search(r"\b2\.(\d{1,3})\b", library) for library in libraries]
    return bool(versions) and all(found and int(found[1]) in minors for found in versions)


def _trailing_messages(rows: TaskColumns) -> np.ndarray:
    """The tasks after a rank's last collective. The log does not show that these finished."""
    last = np.full(len(rows.job.ranks), -1)
    np.maximum.at(last, rows.rank[~rows.p2p], np.flatnonzero(~rows.p2p))
    return np.arange(rows.size) > last[rows.rank]
