"""From measurements to verdicts on nodes, links and GPUs.

A bad pair shows only that one of its nodes, or the link between them, is bad. So a node is blamed when it was
bad with two partners that did well with others. With these results, `a` is slow and the rest are good:

    a+b slow     c+d passed
    a+c slow     b+d passed
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from rayreplay.experiments.locate.measurements import Fault, Measurement, fault_of, find_baseline

NodeState = Literal["good", "unknown", Fault]
Pair = tuple[int, ...]
Basis = Literal[
    "passed",  # good
    "with_partners",  # bad with several partners that did well with others
    "alone",  # it failed with no other node taking part
    "lost",  # Ray lost it
    "untested",  # the rest are unknown. This one has no result, or only with bad partners
    "nothing_to_compare",  # it passed, but only one pair has a time
    "not_separated",  # it was only in bad pairs, and the fault may be a partner's or a link's
    "failed_once",  # it passed too, and nothing explains the failure
    "half_slow",  # it is slower than others, but so are at least half of all nodes
]
_FAR_SLOWER = 3


class NodeEvidence(NamedTuple):
    verdict: NodeState
    basis: Basis
    bad: Sequence[Measurement] = ()
    """The measurements that count against it."""


class LinkEvidence(NamedTuple):
    """A pair that was bad although both of its nodes did well with others."""

    verdict: Literal["unknown", Fault]
    """`unknown` unless the pair was measured several times, and was bad each time."""
    fault: Fault
    bad: Sequence[Measurement]
    tries: int


class SearchEvidence:
    """The verdicts that some measurements support."""

    def __init__(self, nodes: int, measurements: Sequence[Measurement], least_limit: float) -> None:
        self.lost = {node: one for one in measurements for node in one.lost}
        self._on_gpus = [one for one in measurements if one.group.gpu is not None and not one.lost]
        whole = [one for one in measurements if one.group.gpu is None and not one.lost]
        self._least_limit = least_limit
        self.pairs: dict[Pair, list[Measurement]] = defaultdict(list)
        self.by_node: list[list[Measurement]] = [[] for _ in range(nodes)]
        """The measurements of the pairs that each node was in."""
        for one in whole:
            if len(one.group.nodes) == 2:
                self.pairs[one.group.nodes].append(one)
                for node in one.group.nodes:
                    self.by_node[node].append(one)
        self.baseline = find_baseline((one for tries in self.pairs.values() for one in tries), least_limit)
        self._passed = {
            node for node, own in enumerate(self.by_node) if any(self.fault(one) is None for one in own)
        }

        # A node whose fault comes and goes may have passed once, and is still no proof against a partner.
        blamed = self._blame(self._passed - set(self._blame(self._passed)))
        alone = [one for one in whole if len(one.group.nodes) == 1]
        if self._passed or any(not one.failure for one in alone):  # if nothing works, no node stands out
            for one in alone:
                if one.failure:
                    blamed.setdefault(one.group.nodes[0], NodeEvidence(one.failure, "alone", [one]))
        for node, one in self.lost.items():
            blamed.setdefault(node, NodeEvidence("crashes", "lost", [one]))
        self._blamed = blamed

        self.links = {pair: link for pair in sorted(self.pairs) if (link := self._link(pair))}
        self.nodes = [blamed.get(node) or self._not_blamed(node) for node in range(nodes)]
        if 2 * sum(any(not one.failure for one in found.bad) for found in self.nodes) >= nodes:
            for node in self.with_verdict("slow"):
                self.nodes[node] = self.nodes[node]._replace(verdict="unknown", basis="half_slow")

    def fault(self, measurement: Measurement) -> Fault | None:
        return fault_of(measurement, self.baseline)

    def with_verdict(self, *verdicts: NodeState) -> list[int]:
        return [node for node, found in enumerate(self.nodes) if found.verdict in verdicts]

    @property
    def bad_nodes(self) -> list[int]:
        return self.with_verdict(*get_args(Fault))

    @property
    def found_fault(self) -> bool:
        """Whether anything is wrong, even if it could not be placed."""
        bad_links = any(link.verdict != "unknown" for link in self.links.values())
        return bad_links or any(found.bad for found in self.nodes)

    def gpu_faults(self, node: int) -> dict[int, list[Fault | None]]:
        """For each GPU of a bad node, the result of each of its trials."""
        by_round: dict[int, list[Measurement]] = defaultdict(list)
        for one in self._on_gpus:
            if node in one.group.nodes:
                by_round[one.round].append(one)
        faults: dict[int, list[Fault | None]] = defaultdict(list)
        for together in by_round.values():
            baseline = find_baseline(together, self._least_limit)
            for one in together:
                faults[one.group.gpu or 0].append(fault_of(one, baseline))
        return dict(sorted(faults.items()))

    def bad_gpus(self, node: int) -> list[int]:
        """The GPUs that were bad twice. None are singled out if all were."""
        faults = self.gpu_faults(node)
        bad = [gpu for gpu, results in faults.items() if len(results) > 1 and all(results)]
        return bad if len(bad) < len(faults) else []

    def _blame(self, trusted: Collection[int]) -> dict[int, NodeEvidence]:
        """The nodes that were bad with at least two of the trusted nodes."""
        blamed = {}
        for node, own in enumerate(self.by_node):
            with_trusted = [one for one in own if partner(one, node) in trusted]
            bad = [one for one in with_trusted if self.fault(one)]
            failed = [one for one in bad if one.failure]
            failed_with = len({partner(one, node) for one in failed})
            # Failures may come and go. But with two among many partners, two bad links are as likely.
            if failed_with > 2 or (failed_with == 2 and 2 * len(failed) >= len(with_trusted)):
                blamed[node] = NodeEvidence(self._commonest(failed), "with_partners", failed)
            elif len({partner(one, node) for one in bad}) >= 2 and not self._may_be_good(node, bad):
                blamed[node] = NodeEvidence(self._commonest(bad), "with_partners", bad)
        return blamed

    def _may_be_good(self, node: int, bad: list[Measurement]) -> bool:
        """Whether it was fast with some partner, or passed and has what looks like one slow link.

        A slow node slows its pairs alike. If one of two is far slower, the other may only be noise.
        """
        if any(map(self._is_fast, self.by_node[node])):
            return True
        times = {partner(one, node): one.time_us for one in bad if one.time_us is not None}
        if self.baseline is None or len(times) != 2 or node not in self._passed:
            return False
        less, more = sorted(map(self.baseline.slowdown, times.values()))
        return more > _FAR_SLOWER * less

    def _is_fast(self, measurement: Measurement) -> bool:
        """Whether it is far enough below the limit to show that neither node is slow."""
        if self.baseline is None or measurement.time_us is None:
            return not measurement.failure
        return self.baseline.slowdown(measurement.time_us) < self.baseline.limit / 2

    def _commonest(self, bad: Iterable[Measurement]) -> Fault:
        counts = Counter(map(self.fault, bad))
        return max(get_args(Fault), key=counts.__getitem__)

    def _unexplained(self, measurements: Iterable[Measurement]) -> list[Measurement]:
        """The bad ones that no blamed node accounts for. Slowness does not account for wrong data."""

        def is_explained(one: Measurement) -> bool:
            verdicts = {self._blamed[node].verdict for node in one.group.nodes if node in self._blamed}
            return bool(verdicts - {"slow"} if one.failure in ("wrong_data", "crashes") else verdicts)

        return [one for one in measurements if self.fault(one) and not is_explained(one)]

    def _link(self, pair: Pair) -> LinkEvidence | None:
        tries = self.pairs[pair]
        bad = self._unexplained(tries)
        if not bad or not all(node in self._passed and node not in self._blamed for node in pair):
            return None
        failed = [one for one in bad if one.failure]
        if not failed and len(bad) < len(tries):
            return None  # it was not slow when it was measured again
        fault = self._commonest(failed or bad)
        return LinkEvidence(fault if len(bad) == len(tries) > 1 else "unknown", fault, bad, len(tries))

    def _not_blamed(self, node: int) -> NodeEvidence:
        bad = self._unexplained(self.by_node[node])
        if node not in self._passed:
            return NodeEvidence("unknown", "not_separated" if bad else "untested", bad)

        def may_be_its_own(one: Measurement) -> bool:
            link, other = self.links.get(one.group.nodes), partner(one, node)
            return link.verdict == "unknown" if link else other in self._passed

        if failed := [one for one in bad if one.failure and may_be_its_own(one)]:
            return NodeEvidence("unknown", "failed_once", failed)
        if len(self.pairs) == 1 and self.by_node[node][0].time_us is not None:
            return NodeEvidence("unknown", "nothing_to_compare")
        return NodeEvidence("good", "passed")


def partner(measurement: Measurement, node: int) -> int:
    one, other = measurement.group.nodes
    return other if node == one else one
