"""Which spellings of a host and pid are one process, when other output is glued to the host's name.

`sumnode1:41` is `node1:41` after the word `sum`, but `gpunode1:41` may be another machine: containers
repeat pids, and even pointers. What the two spellings print decides.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from rayreplay.columns.relations import Rows, distinct
from rayreplay.readers.text.lifecycle import parse_init
from rayreplay.readers.text.messages import MessageKind, Notes
from rayreplay.readers.text.prefixes import NOBODY, Spelling

_LONGEST_HOST = 255


@dataclass
class _Evidence:
    records: int
    apart: int
    """Records in which nothing seems glued to the host."""
    ranks: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The communicator pointers used, each with the ranks claimed on it."""


def true_hosts(spellings: list[Spelling], calls: Rows, notes: Notes) -> list[str]:
    """The host's real name for each spelling."""
    hosts = [spelling.host for spelling in spellings]
    known = {spelling.host for spelling in spellings if spelling != NOBODY}
    endings = {host: [end for end in _endings(host) if end in known] for host in set(hosts)}
    if not any(endings.values()):
        return hosts
    evidence = _gather(len(spellings), calls, notes)
    by_name: dict[tuple[str, int], list[int]] = defaultdict(list)
    for index, spelling in enumerate(spellings):
        by_name[spelling.host, spelling.pid].append(index)
    seen_apart = {host for host, shown in zip(hosts, evidence, strict=True) if shown.apart and host}

    # Shorter names first, so that each spelling can join the family of one that it ends with.
    family = list(range(len(spellings)))
    for index in sorted(family, key=lambda index: len(hosts[index])):
        host, pid, _ = spellings[index]
        shorter = [other for end in endings[host] for other in by_name.get((end, pid), ())]
        for other in shorter:
            extra = host.removesuffix(hosts[other])
            # The libraries cut a name at its first dot, and a timestamp takes a name's leading digits.
            is_no_name = "." in extra or not hosts[other] or (spellings[other].stamped and extra.isdigit())
            if is_no_name or _same_process(evidence[other], evidence[index]):
                family[index] = family[other]
                break
        if not shorter and host not in seen_apart:
            hosts[index] = next((end for end in endings[host] if end in seen_apart), host)

    def trust(index: int) -> tuple[bool, bool, int]:
        # The shortest name is right, unless it is the rare remnant of a torn line.
        usual = evidence[index].apart * 2 >= most[family[index]]
        return not spellings[index].stamped and evidence[index].apart > 0, usual, -len(hosts[index])

    most: dict[int, int] = defaultdict(int)
    for index, root in enumerate(family):
        most[root] = max(most[root], evidence[index].apart)
    best = {family[index]: hosts[index] for index in sorted(range(len(family)), key=trust)}
    return [best[root] for root in family]


def _endings(host: str) -> list[str]:
    """What a name ends with, longest first."""
    return [host[start:] for start in range(max(1, len(host) - _LONGEST_HOST), len(host) + 1)]


def _gather(spellings: int, calls: Rows, notes: Notes) -> list[_Evidence]:
    spelling = np.concatenate([calls["spelling"], notes.rows["spelling"]])
    apart = np.concatenate([calls["apart"], notes.rows["apart"]])
    counts = (np.bincount(values, minlength=spellings).tolist() for values in (spelling, spelling[apart]))
    evidence = [_Evidence(*pair) for pair in zip(*counts, strict=True)]
    claims = distinct(calls["spelling"], calls["pointer"], calls["rank"])
    for text, index in notes.each([MessageKind.LIFECYCLE, MessageKind.CALLED_INIT], "spelling"):
        if init := parse_init(text):
            claims.append((index, init.pointer, init.rank))
    for index, pointer, rank in claims:
        evidence[index].ranks[pointer].update([rank] if rank >= 0 else [])
    return evidence


def _same_process(short: _Evidence, long: _Evidence) -> bool:
    shared = [
        (short.ranks[pointer], ranks) for pointer, ranks in long.ranks.items() if pointer in short.ranks
    ]
    if any(ours and theirs and not ours & theirs for ours, theirs in shared):
        return False
    if short.apart and not long.apart:
        return True
    if short.ranks and long.ranks and not shared:
        return False
    # A second process would have Init lines of its own. Without any, it would print about as much.
    claimed = any(ours or theirs for ours, theirs in shared)
    return claimed or not shared or 2 * min(short.records, long.records) <= max(short.records, long.records)
