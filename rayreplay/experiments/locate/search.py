"""Which groups of nodes to measure in each round. It needs no Ray:

search = NodeSearch(nodes=64, least_limit=0.1)
for round in search.rounds():
    search.measurements += [measure(group, round.number) for group in round.groups]
search.evidence().bad_nodes
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rayreplay.experiments.locate.evidence import Pair, SearchEvidence
from rayreplay.experiments.locate.measurements import Measurement, NodeGroup

Purpose = Literal["nodes", "alone", "links", "repeat", "gpus"]
_Rounds = Iterator[list[NodeGroup]]

# In a small cluster every pair of two rounds may happen to hold one slow node, so that all look alike.
_LEAST_NODES_FOR_TWO_ROUNDS = 16
_SLOW_LINK_TRIES, _FAILING_LINK_TRIES = 3, 2


class SearchRound(NamedTuple):
    """Groups that share no GPU, and so can be measured side by side."""

    number: int
    purpose: Purpose
    groups: list[NodeGroup]


@dataclass
class NodeSearch:
    nodes: int
    least_limit: float
    """A pair is never slow unless it takes longer than a healthy one by this share."""
    links: bool = False
    gpus: Mapping[int, int] = field(default_factory=dict)
    """How many GPUs each node has, for the nodes whose GPUs can be chosen one by one."""
    measurements: list[Measurement] = field(default_factory=list)

    def evidence(self) -> SearchEvidence:
        return SearchEvidence(self.nodes, self.measurements, self.least_limit)

    def rounds(self) -> Iterator[SearchRound]:
        """Add each round's results to `measurements` before asking for the next."""
        stages: dict[Purpose, _Rounds] = {"nodes": self._node_rounds(), "alone": self._alone_round()}
        if self.links:
            stages["links"] = self._link_rounds()
        stages |= {"repeat": self._repeat_rounds(), "gpus": self._gpu_rounds()}
        numbers = itertools.count(1)
        for purpose, stage in stages.items():
            for planned in stage:
                lost = {node for one in self.measurements for node in one.lost}
                if groups := [group for group in planned if lost.isdisjoint(group.nodes)]:
                    yield SearchRound(next(numbers), purpose, groups)

    def _node_rounds(self) -> _Rounds:
        for number in (1, 2, 3):
            evidence = self.evidence()
            in_doubt = evidence.links or evidence.with_verdict("slow", "unknown")
            if number < 3 or in_doubt or self.nodes < _LEAST_NODES_FOR_TWO_ROUNDS:
                yield [NodeGroup(pair) for pair in _regroup(evidence)]

    def _alone_round(self) -> _Rounds:
        """Where no good partner could settle a failure, each node runs by itself."""
        nodes = enumerate(self.evidence().nodes)
        yield [
            NodeGroup((node,))
            for node, found in nodes
            if found.verdict == "unknown" and any(one.failure for one in found.bad)
        ]

    def _link_rounds(self) -> _Rounds:
        evidence = self.evidence()
        for pairs in all_pairs(evidence.with_verdict("good", "unknown")):
            yield [NodeGroup(pair) for pair in pairs if pair not in evidence.pairs]

    def _repeat_rounds(self) -> _Rounds:
        """Measure each bad link again, so that one unlucky trial does not condemn it."""
        for _ in range(_SLOW_LINK_TRIES - 1):
            pairs = [
                pair
                for pair, link in self.evidence().links.items()
                if link.tries < (_SLOW_LINK_TRIES if link.fault == "slow" else _FAILING_LINK_TRIES)
            ]
            while pairs:
                chosen = _disjoint(pairs)
                yield [NodeGroup(pair) for pair in chosen]
                pairs = sorted(set(pairs) - set(chosen))

    def _gpu_rounds(self) -> _Rounds:
        """GPU k of a bad node runs with GPU k of a good one, which takes in its network adapter too.

        The second time the good node is another one, if there is another. With none, each GPU runs alone.
        """
        evidence = self.evidence()
        bad = [node for node in evidence.bad_nodes if self.gpus.get(node, 0) > 1]
        good = [node for node in evidence.with_verdict("good") if node in self.gpus]
        met = set(evidence.links)
        for _ in range(2):
            waiting = list(bad)
            while waiting:
                groups, free = [], set(good)
                while waiting and (free or not good):
                    node = waiting.pop(0)
                    other = _nearest(node, [one for one in free if _pair(node, one) not in met] or free)
                    nodes = (node,) if other is None else _pair(node, other)
                    free -= set(nodes)
                    met.add(nodes)
                    groups += [NodeGroup(nodes, gpu) for gpu in range(min(map(self.gpus.__getitem__, nodes)))]
                yield groups
            evidence = self.evidence()
            bad = [node for node in bad if any(map(any, evidence.gpu_faults(node).values()))]


def _regroup(evidence: SearchEvidence) -> list[Pair]:
    """The pairs of the next round. Each suspect gets a good partner that it has not had.

    Partners are near each other in name, since such nodes tend to share a switch. The other nodes run again
    too, as that takes no longer: 0+1 and 2+3, then 0+2 and 1+3, then 0+3 and 1+2.
    """
    pairs: list[Pair] = []
    free = set(evidence.with_verdict("good", "unknown", "slow"))
    good = set(evidence.with_verdict("good")).difference(*evidence.links)

    def give_partner(node: int, among: Iterable[int]) -> None:
        new = [other for other in among if other != node and _pair(node, other) not in evidence.pairs]
        if node in free and (other := _nearest(node, new)) is not None:
            free.difference_update((node, other))
            pairs.append(_pair(node, other))

    for node in sorted(free - good, key=lambda node: (evidence.nodes[node].verdict == "slow", node)):
        give_partner(node, free & good)
    for node in sorted(free):
        if node in free:
            give_partner(node, free)
    # Those who are left have met already. Another time for them makes the baseline surer.
    left = sorted(free & good) if evidence.baseline else []
    return sorted([*pairs, *zip(left[::2], left[1::2], strict=False)])


def all_pairs(nodes: Sequence[int]) -> Iterator[list[Pair]]:
    """Every pair once, in rounds of disjoint pairs, as in a round-robin tournament."""
    ring: list[int | None] = [*nodes, *[None] * (len(nodes) % 2)]
    for _ in range(len(ring) - 1):
        facing = zip(ring[: len(ring) // 2], reversed(ring), strict=False)
        yield [_pair(one, other) for one, other in facing if one is not None and other is not None]
        ring.insert(1, ring.pop())


def _disjoint(pairs: Iterable[Pair]) -> list[Pair]:
    chosen: list[Pair] = []
    taken: set[int] = set()
    for pair in pairs:
        if taken.isdisjoint(pair):
            chosen.append(pair)
            taken.update(pair)
    return chosen


def _nearest(node: int, others: Collection[int]) -> int | None:
    return min(others, key=lambda other: (abs(other - node), other), default=None)


def _pair(one: int, other: int) -> Pair:
    return (one, other) if one < other else (other, one)
