"""The real host behind each printed name, when other output is glued to the front of it.

`sumnode1:41` is `node1:41` after the word `sum` in the output of nccl-tests. But `gpunode1:41` may be another
machine: containers repeat pids, and even addresses. What is printed under the two names decides.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from rayreplay.columns.arrays import largest
from rayreplay.columns.grouped import group_by
from rayreplay.columns.relations import distinct_rows
from rayreplay.readers.text.messages import MessageTable
from rayreplay.readers.text.prefixes import NOBODY, PrintedName
from rayreplay.readers.text.records import CallRecords

_LONGEST_HOST = 255


@dataclass
class _NameUsage:
    """What was printed under one name."""

    records: int
    separated: int
    """Records in which nothing seems glued to the host."""
    ranks: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The communicator addresses that it uses, each with the ranks that it has there."""


def real_hosts(names: list[PrintedName], calls: CallRecords, messages: MessageTable) -> list[str]:
    """The real host for each printed name."""
    hosts = [name.host for name in names]
    known = {name.host for name in names if name != NOBODY}
    suffixes = {host: [end for end in _suffixes(host) if end in known] for host in set(hosts)}
    if not any(suffixes.values()):
        return hosts
    usage = _usage(len(names), calls, messages)
    by_name = group_by(range(len(names)), lambda index: (names[index].host, names[index].pid))
    seen_separated = {host for host, used in zip(hosts, usage, strict=True) if used.separated and host}

    # Names of one process get one number. Shorter ones go first, so that `sumnode1` can take that of `node1`.
    process = list(range(len(names)))
    for index in sorted(process, key=lambda index: len(hosts[index])):
        host, pid, _ = names[index]
        shorter = [other for end in suffixes[host] for other in by_name.get((end, pid), ())]
        for other in shorter:
            extra = host.removesuffix(hosts[other])
            # No machine is called `Loading...node1`, since the libraries cut a host at its first dot. And
            # `f2a` after a timestamp is `3f2a`, whose first digit was taken for part of the timestamp.
            certain = "." in extra or not hosts[other] or (names[other].stamped and extra.isdigit())
            if certain or _same_process(usage[other], usage[index]):
                process[index] = process[other]
                break
        # A process that only ever appears as `sumnode1:42` is on `node1`, if other processes show that host.
        if not shorter and host not in seen_separated:
            hosts[index] = next((end for end in suffixes[host] if end in seen_separated), host)

    def preference(index: int) -> tuple[bool, bool, int]:
        # The shortest name is right, unless it is rare, as `de1` is when a line was torn inside `node1`.
        common = usage[index].separated * 2 >= most[process[index]]
        return not names[index].stamped and usage[index].separated > 0, common, -len(hosts[index])

    most = largest(np.array([used.separated for used in usage]), np.array(process), len(names))
    best = {process[index]: hosts[index] for index in sorted(range(len(names)), key=preference)}
    return [best[number] for number in process]


def _suffixes(host: str) -> list[str]:
    """What a name ends with, longest first."""
    return [host[start:] for start in range(max(1, len(host) - _LONGEST_HOST), len(host) + 1)]


def _usage(names: int, calls: CallRecords, messages: MessageTable) -> list[_NameUsage]:
    name = np.concatenate([calls.process, messages.rows.process])
    separated = np.concatenate([calls.separated, messages.rows.separated])
    counts = (np.bincount(values, minlength=names).tolist() for values in (name, name[separated]))
    usage = [_NameUsage(*pair) for pair in zip(*counts, strict=True)]
    ranks = distinct_rows(calls.process, calls.pointer, calls.comm_rank)
    places, lines = messages.init_lines()
    ranks += distinct_rows(places.process, lines.pointer, lines.comm_rank)
    for index, pointer, rank in ranks:
        usage[index].ranks[pointer].update([rank] if rank >= 0 else [])
    return usage


def _same_process(short: _NameUsage, long: _NameUsage) -> bool:
    """Whether two names with one pid, such as `node1` and `sumnode1`, are one process."""
    shared = [(short.ranks[pointer], long.ranks[pointer]) for pointer in short.ranks.keys() & long.ranks]
    if any(ours and theirs and not ours & theirs for ours, theirs in shared):
        return False  # they have different ranks at one address
    if short.separated and not long.separated:
        return True  # the long name only ever follows other output
    if short.ranks and long.ranks and not shared:
        return False  # they use different communicators
    # Two processes would each state a rank. If neither name does, two would print about equally much.
    rank_stated = any(ours or theirs for ours, theirs in shared)
    fewer, more = sorted([short.records, long.records])
    return rank_stated or not shared or 2 * fewer <= more
