"""A simulated cluster for the search of `locate`. No Ray is involved, and the times are made up."""

import numpy as np

from rayreplay.experiments.locate.measurements import Measurement
from rayreplay.experiments.locate.search import NodeSearch

TYPICAL_US = 1000.0


def simulate(nodes, faults=None, *, noise=0.0, seed=0, chance=1.0, limit=0.1, **search_options):
    """Run the search to its end. Returns it, and its rounds.

    `faults` maps a node, a pair of nodes or `(node, "gpu", k)` to a failure, to `lost`, or to a factor on the
    time. A failure shows with the given `chance`. `noise` is the standard deviation of each trial's time.
    """
    faults, random = faults or {}, np.random.default_rng(seed)
    search = NodeSearch(nodes=nodes, least_limit=limit, **search_options)

    def measure(group, number):
        gpus = [
            (node, "gpu", gpu)
            for node in group.nodes
            for gpu in range(search.gpus.get(node, 0))
            if group.gpu in (None, gpu)
        ]
        present = [faults[place] for place in (*group.nodes, group.nodes, *gpus) if place in faults]
        if lost := tuple(node for node in group.nodes if faults.get(node) == "lost"):
            return Measurement(group, number, lost=lost)
        for failure in present:
            if isinstance(failure, str) and random.random() < chance:
                return Measurement(group, number, failure, message=f"planted: {failure}")
        factor = max((one for one in present if not isinstance(one, str)), default=1)
        return Measurement(group, number, time_us=TYPICAL_US * factor * random.normal(1, noise))

    rounds = []
    for round in search.rounds():
        used = [(node, group.gpu) for group in round.groups for node in group.nodes]
        assert len(used) == len(set(used)), "groups of one round must not share a node or a GPU"
        search.measurements += [measure(group, round.number) for group in round.groups]
        rounds.append(round)
    return search, rounds


def score_slow_nodes(seeds, *, nodes=1024, noise=0.03, factor=1.2, most_bad=0.05):
    """Counts over one simulated cluster for each seed, with between 0 and `most_bad` of its nodes slow."""
    totals = dict.fromkeys(("slow", "found", "good", "accused", "not_cleared", "most_rounds"), 0)
    for seed in seeds:
        random = np.random.default_rng([seed, 1])
        slow = set(random.choice(nodes, random.integers(int(most_bad * nodes) + 1), replace=False).tolist())
        search, rounds = simulate(nodes, dict.fromkeys(slow, factor), noise=noise, seed=seed)
        evidence = search.evidence()
        totals["slow"] += len(slow)
        totals["found"] += len(slow & set(evidence.with_verdict("slow")))
        totals["good"] += nodes - len(slow)
        totals["accused"] += len(set(evidence.bad_nodes) - slow)
        totals["not_cleared"] += len(set(evidence.with_verdict("unknown")) - slow)
        totals["most_rounds"] = max(totals["most_rounds"], sum(one.purpose == "nodes" for one in rounds))
    return totals
