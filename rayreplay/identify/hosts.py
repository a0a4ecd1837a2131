"""One name for each host, and the hosts of ranks that no line places."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

_ADDRESS = re.compile(r"\d+\.\d+\.\d+\.\d+|[0-9a-f]*:[0-9a-f:.]+(?:%\S+)?")
_ADDRESS_IN_NAME = re.compile(r"(?:ip-)?(\d+)-(\d+)-(\d+)-(\d+)(?:\.|$)")
_INTERFACE = re.compile(r"[-_](?:ib|eth|hsn|roce|bond|mgmt|opa)\d*$")
_MOST_RANKS_ON_A_HOST = 256


def is_address(name: str) -> bool:
    return bool(_ADDRESS.fullmatch(name))


class HostNames:
    """`node1.cluster.local`, `node1-ib0`, `192.0.2.1` and `ip-192-0-2-1` may all mean `node1`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.known = set(map(_short, set(names)))
        self._meanings: dict[str, set[str]] = defaultdict(set)

    def add_alias(self, alias: str, host: str) -> None:
        if alias != host:
            self._meanings[_short(alias)].add(host)

    def resolve(self, name: str) -> str:
        """The host's name. An address stays as it is if it is unknown, or if several hosts have it."""
        if name in self.known and not self._meanings:  # the usual case
            return name
        short = _short(name)
        spelled = _ADDRESS_IN_NAME.match(name)
        for alias in (short, ".".join(spelled.groups()) if spelled else None):
            if len(hosts := self._meanings.get(alias or "", ())) == 1:
                return next(iter(hosts))
            if alias in self.known:
                return alias
        bare = _INTERFACE.sub("", short)
        return bare if bare in self.known else short

    def aliases(self) -> dict[str, list[str]]:
        """By host, the addresses and other names that only it has."""
        found = defaultdict(list)
        for alias, hosts in sorted(self._meanings.items()):
            if len(hosts) == 1:
                found[next(iter(hosts))].append(alias)
        return found


def _short(name: str) -> str:
    """The libraries cut a host's name at its first dot, and launchers do not."""
    return name if is_address(name) else name.partition(".")[0] or name


def block_sizes(host_of: Mapping[int, str], local_ranks: Mapping[int, int], size: int | None) -> list[int]:
    """The numbers of ranks per host that fit, if each host has that many consecutive ranks.

    Ranks 0 and 1 on A and rank 2 on B leave only 2. The list is empty unless the input shows consecutive
    ranks on a host, since launchers can also deal ranks out in turn.
    """
    consecutive = any(host_of.get(rank + 1) == host for rank, host in host_of.items())
    if not host_of or not (consecutive or local_ranks):
        return []
    by_host = defaultdict(list)
    for rank, host in host_of.items():
        by_host[host].append(rank)
    lowest, highest = np.array(sorted((min(ranks), max(ranks)) for ranks in by_host.values())).T
    ranks, locals_ = np.array(list(local_ranks.items()), np.int64).reshape(-1, 2).T
    return [
        per_host
        for per_host in range(1, min(size or _MOST_RANKS_ON_A_HOST, _MOST_RANKS_ON_A_HOST) + 1)
        if not (size and size % per_host)
        and np.array_equal(lowest // per_host, highest // per_host)
        and np.diff(lowest // per_host).all()
        and np.array_equal(ranks % per_host, locals_)
    ]


def hosts_by_layout(host_of: Mapping[int, str], sizes: list[int], size: int) -> dict[int, str]:
    """The hosts of further ranks, where every one of the possible block sizes gives the same."""
    if not sizes:
        return {}
    found: dict[int, str] = {}
    for host, rank in {host: rank for rank, host in host_of.items()}.items():
        first = max(rank - rank % per_host for per_host in sizes)
        end = min(rank - rank % per_host + per_host for per_host in sizes)
        found |= {other: host for other in range(first, min(end, size)) if other not in host_of}
    return found
