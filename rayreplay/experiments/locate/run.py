"""Runs the search for bad nodes on a Ray cluster."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rayreplay.errors import InputError
from rayreplay.experiments.locate.measurements import Failure, Measurement, NodeGroup
from rayreplay.experiments.locate.result import LocateResult
from rayreplay.experiments.locate.search import NodeSearch, Purpose, SearchRound
from rayreplay.experiments.locate.traffic import CallKind, Traffic, costliest_kinds, standard_mix
from rayreplay.experiments.selection import apply_options
from rayreplay.experiments.trials import Trial, TrialResult, TrialRunner, TrialStatus
from rayreplay.model.options import Options
from rayreplay.model.plan import Plan
from rayreplay.model.run_info import SOCKET
from rayreplay.units import plural


class _BackendDefaults(NamedTuple):
    max_bytes: int
    slower_than_pct: float
    quantile: float
    """Which of a call's times counts. On a CPU other processes lengthen many of them, and shorten none."""


_BACKENDS = {"gpu": _BackendDefaults(1 << 30, 10, 0.5), "cpu": _BackendDefaults(2 << 20, 100, 0)}
_FAILURES: dict[TrialStatus, Failure] = {
    "wrong_data": "wrong_data",
    "hung": "hangs",
    "crashed": "crashes",
    "error": "crashes",
}
_ANNOUNCEMENTS: dict[Purpose, tuple[str, str]] = {
    "nodes": ("pair", "of nodes"),
    "alone": ("node", "alone"),
    "links": ("pair", "not yet measured"),
    "repeat": ("bad pair", "again"),
    "gpus": ("GPU", "of the bad nodes"),
}


def locate_faults(
    trace: Plan | None, options: Options, *, links: bool, slower_than_pct: float | None
) -> LocateResult:
    """Search all nodes that the options allow. Without a trace that has calls, a standard mix is replayed."""
    if options.include_faulty:
        raise InputError("locate replays only calls that healthy nodes finish: leave out --include-faulty")
    if not options.validate or options.mode != "lockstep":
        raise InputError(
            "locate times each call in lockstep and checks its data: leave out mode and validate"
        )
    from_trace = trace is not None and len(trace.tasks) > 0
    kinds = costliest_kinds(apply_options(trace if trace and from_trace else standard_mix(), options))

    with TrialRunner(options) as runner:
        runner.reserve_all(least_nodes=2)
        defaults = _BACKENDS[runner.backend]
        if options.max_bytes is None:
            kinds = [kind._replace(size_bytes=min(kind.size_bytes, defaults.max_bytes)) for kind in kinds]
        trials = _GroupTrials(runner, kinds)
        search = NodeSearch(
            nodes=len(trials.nodes),
            least_limit=(defaults.slower_than_pct if slower_than_pct is None else slower_than_pct) / 100,
            links=links,
            gpus=dict.fromkeys(trials.with_choice_of_gpu, trials.ranks_per_node),
        )
        for round in search.rounds():
            trials.measure(round, search.measurements)
    if len(trials.errors) == len(search.measurements) > 0 and not runner.failure:
        raise trials.errors[0]  # no node can run anything, for example because the library is missing

    return LocateResult(
        node_ids=[node.node_id for node in trials.nodes],
        hosts=[node.host for node in trials.nodes],
        room=[node.ranks for node in trials.nodes],
        evidence=search.evidence(),
        measurements=search.measurements,
        kinds=kinds,
        from_trace=from_trace,
        bus_bytes=trials.traffic(2 * trials.ranks_per_node).bus_bytes,
        backend=runner.backend,
        shared_gpu=options.share_gpu,
        socket_hosts=sorted(trials.socket_hosts),
        all_links=links,
        failure=runner.failure,
    )


class _GroupTrials:
    """Turns groups of nodes into trials, and their results into measurements."""

    def __init__(self, runner: TrialRunner, kinds: Sequence[CallKind]) -> None:
        self.nodes = list(runner.nodes)
        self.ranks_per_node = min(node.ranks for node in self.nodes)  # so that all pairs do the same work
        own_gpus = runner.backend == "gpu" and not runner.options.share_gpu
        self.with_choice_of_gpu = {
            index for index, node in enumerate(self.nodes) if own_gpus and node.all_gpus
        }
        self.traffic = functools.cache(functools.partial(Traffic, kinds))
        """Takes a number of ranks."""
        self.errors: list[Exception] = []
        self.socket_hosts: set[str] = set()
        self._runner = runner

    def measure(self, round: SearchRound, measurements: list[Measurement]) -> None:
        """Each measurement is added as soon as its trial ends, so that an interrupt loses none."""
        say, (noun, rest) = self._runner.progress.say, _ANNOUNCEMENTS[round.purpose]
        say(f"Round {round.number}: {plural(len(round.groups), noun)} {rest}")
        trials = [self._trial(group) for group in round.groups]
        statuses: Counter[str] = Counter()

        def on_result(position: int, ended: TrialResult) -> None:
            group = round.groups[position]
            measurements.append(self._measurement(group, round.number, ended))
            statuses[ended.status] += 1
            if ended.status != "passed":
                hosts = " + ".join(self.nodes[node].host for node in group.nodes)
                gpu = "" if group.gpu is None else f", GPU {group.gpu}"
                say(f"  {hosts}{gpu}: {ended.message.partition(chr(10))[0]}")

        self._runner.run_side_by_side(trials, on_result)
        say(f"  {statuses['passed']:,} of {len(trials):,} finished with the right data")

    def _trial(self, group: NodeGroup) -> Trial:
        per_node = self._ranks_per_node(group)
        gpus: tuple[int, ...] = ()
        if self.with_choice_of_gpu.issuperset(group.nodes):
            gpus = tuple(range(per_node)) if group.gpu is None else (group.gpu,)
        options = dataclasses.replace(self._runner.options, gpus_per_node=per_node)
        return Trial(self.traffic(per_node * len(group.nodes)).plan, options, group.nodes, gpus)

    def _ranks_per_node(self, group: NodeGroup) -> int:
        return self.ranks_per_node if group.gpu is None else 1

    def _measurement(self, group: NodeGroup, round: int, ended: TrialResult) -> Measurement:
        info, time_us = ended.result.info, None
        if ended.status == "passed" and not info.shared_gpu:
            traffic = self.traffic(self._ranks_per_node(group) * len(group.nodes))
            time_us = traffic.time_us(ended.result.calls, _BACKENDS[info.backend].quantile)
        if ended.status == "error" and ended.error:
            self.errors.append(ended.error)
        if info.socket_warning and not info.shared_gpu:
            self.socket_hosts.update(place.host for place in info.placement if place.transport == SOCKET)
        lost = tuple(node for node in group.nodes if self.nodes[node].node_id in ended.lost_nodes)
        return Measurement(group, round, _FAILURES.get(ended.status), time_us, ended.message, lost)
