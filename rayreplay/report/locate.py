"""What `locate` found, in words, for the terminal and for `--json`."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median
from typing import Any

from rich.console import Console

from rayreplay.cluster.nodes import without_domain
from rayreplay.collectives import Func
from rayreplay.experiments.locate.evidence import LinkEvidence, partner
from rayreplay.experiments.locate.measurements import Fault, Measurement
from rayreplay.experiments.locate.result import LocateResult
from rayreplay.model.hostlist import compress_hostlist
from rayreplay.model.run_info import socket_warning
from rayreplay.report.findings import STYLES
from rayreplay.report.overview import StatusLine
from rayreplay.report.text_table import TextTable, column, format_number, format_time, left_out, print_line
from rayreplay.units import first_few, format_size, plural

_MOST_GOOD_ROWS, _MOST_LINK_ROWS, _MOST_NAMED = 16, 32, 3
_SHORT_ID = 6
_PAST: dict[Fault, str] = {
    "slow": "was slow",
    "wrong_data": "gave wrong data",
    "hangs": "hung",
    "crashes": "crashed",
}
_PRESENT = {"slow": "is slow", "wrong_data": "gives wrong data", "hangs": "hangs", "crashes": "crashes"}


class LocateReport:
    def __init__(self, result: LocateResult) -> None:
        self.result = result
        self._evidence = result.evidence
        self._hosts = [without_domain(host) for host in result.hosts]
        nodes_of_host = Counter(self._hosts)
        self.names = [
            host if nodes_of_host[host] == 1 else f"{host}/{node_id[:_SHORT_ID]}"
            for host, node_id in zip(self._hosts, result.node_ids, strict=True)
        ]
        """Each host's short name, with the start of Ray's id where several nodes have that name."""
        self.nodes = [self._node(node) for node in range(len(result.hosts))]
        self.links = [self._link(pair, link) for pair, link in self._evidence.links.items()]

    def to_json(self) -> dict[str, Any]:
        result, baseline = self.result, self._evidence.baseline
        return {
            "nodes": self.nodes,
            "links": self.links,
            "exclude": self.exclude,
            "message": self.status.sentence,
            "notes": self.notes,
            "rounds": self.rounds,
            "typical_time_us": baseline and baseline.time_us,
            "slower_than_pct": baseline and 100 * baseline.limit,
            "trials": self.trials,
            "backend": result.backend,
            "complete": result.failure is None,
        }

    def print(self, console: Console) -> None:
        say = partial(print_line, console)
        say(self.headline, "bold")
        say(self.traffic)
        console.print()
        self.node_table(_MOST_GOOD_ROWS).print(console)
        self.link_table().print(console)
        for line in self.errors:
            say(line)
        for note in self.notes:
            say(note, "yellow")
        say(str(self.status), STYLES[self.status.level])
        for label, command in self.commands:
            say(f"  {label}: {command}", whole=True)

    @property
    def rounds(self) -> int:
        return max((one.round for one in self.result.measurements), default=0)

    @property
    def trials(self) -> list[dict[str, Any]]:
        return [
            {
                "round": one.round,
                **self._identity(one.group.nodes),
                "gpu": one.group.gpu,
                "result": self._result_of(one),
                "time_us": one.time_us,
                "message": one.message,
            }
            for one in sorted(self.result.measurements, key=lambda one: (one.round, one.group.nodes))
        ]

    @property
    def headline(self) -> str:
        result, baseline = self.result, self._evidence.baseline
        ranks = plural(min(result.room), f"{result.backend} rank")
        text = f"{plural(len(result.hosts), 'node')} with {ranks} each, in {plural(self.rounds, 'round')}."
        if baseline:
            text += (
                f" A typical pair takes {format_time(baseline.time_us)} per call "
                f"({format_number(self._busbw(baseline.time_us))} GB/s). A pair is slow above "
                f"{baseline.limit:+.0%}."
            )
        return text

    @property
    def traffic(self) -> str:
        source = "The trace's costliest calls" if self.result.from_trace else "A standard mix of calls"
        kinds = [
            f"{'Send/Recv' if kind.func == Func.Send else kind.func.name} {format_size(kind.size_bytes)}"
            for kind in self.result.kinds
        ]
        return f"{source}: {', '.join(dict.fromkeys(kinds))}."

    @property
    def status(self) -> StatusLine:
        evidence = self._evidence
        faults = [
            f"{self.names[node]} {_PRESENT[evidence.nodes[node].verdict]}{self._gpu_clause(node)}"
            for node in evidence.bad_nodes
        ]
        faults += [
            f"the link between {self._list(pair, ' and ')} {_PRESENT[link.verdict]}"
            for pair, link in evidence.links.items()
            if link.verdict != "unknown"
        ]
        good, unknown = evidence.with_verdict("good"), evidence.with_verdict("unknown")
        rest = f"Good: {len(good):,} of {plural(len(self.names), 'node')}."
        if unknown:
            rest += f" Not cleared: {self._list(unknown)}."
        if faults:
            return StatusLine("error", "Faults found", f"{first_few(faults, 2 * _MOST_NAMED)}. {rest}")
        if evidence.found_fault:
            return StatusLine("error", "Cannot tell", f"Something is wrong, but no node stands out. {rest}")
        if unknown or self.result.failure:
            return StatusLine("warning", "Cannot tell", f"No fault was seen. {rest}")
        return StatusLine("good", "Passed", f"All {len(good):,} nodes are good.")

    @property
    def exclude(self) -> str:
        """The bad nodes, as `--exclude` takes them."""
        bad = self._evidence.bad_nodes
        by_host = [self._hosts[node] for node in bad if self.names[node] == self._hosts[node]]
        by_id = [self.result.node_ids[node] for node in bad if self.names[node] != self._hosts[node]]
        return ",".join(filter(None, [compress_hostlist(by_host), *by_id]))

    @property
    def commands(self) -> list[tuple[str, str]]:
        """How to avoid the bad nodes."""
        hosts = compress_hostlist(self._hosts[node] for node in self._evidence.bad_nodes)
        commands = [
            ("rayreplay", f"--exclude {shlex.quote(self.exclude)}"),
            ("Slurm", f"sbatch --exclude={shlex.quote(hosts)}"),
        ]
        return commands if hosts else []

    def node_table(self, most_good: int) -> TextTable:
        """Every node that is not good, and then the slowest of the good ones."""
        rows: list[dict[str, Any]] = [
            row | {"name": name} for row, name in zip(self.nodes, self.names, strict=True)
        ]
        good = [row for row in rows if row["verdict"] == "good"]
        if len(good) > most_good:
            good.sort(key=lambda row: -(row["slowdown_pct"] or 0))
        columns = [
            column("Node", "name", left=True),
            column("Verdict", "verdict", left=True),
            column("Time", "slowdown_pct", format_change),
            column("Bus GB/s", "busbw_gbps", format_number),
            column("Evidence", "reason", left=True),
        ]
        shown = [row for row in rows if row["verdict"] != "good"] + good[:most_good]
        return TextTable(shown, columns, left_out(most_good, len(good), "slowest good nodes"), ["Bus GB/s"])

    def link_table(self) -> TextTable:
        rows = [
            row | {"name": self._list(pair, " + ")}
            for row, pair in zip(self.links, self._evidence.links, strict=True)
        ]
        rows.sort(key=lambda row: row["verdict"] == "unknown")
        columns = [
            column("Link", "name", left=True),
            column("Verdict", "verdict", left=True),
            column("Time", "slowdown_pct", format_change),
            column("Evidence", "reason", left=True),
        ]
        return TextTable(rows[:_MOST_LINK_ROWS], columns, left_out(_MOST_LINK_ROWS, len(rows), "first links"))

    @property
    def errors(self) -> list[str]:
        """What the first failing trial of each of a few nodes and links reported."""
        bad = [found.bad for found in self._evidence.nodes]
        bad += [link.bad for link in self._evidence.links.values()]
        firsts = [next((one for one in some if one.message), None) for some in bad]
        return [
            f"{self._list(one.group.nodes, ' + ')}: {' '.join(one.message.splitlines()[:2])}"
            for one in list(dict.fromkeys(filter(None, firsts)))[:_MOST_NAMED]
        ]

    @property
    def notes(self) -> list[str]:
        """What cannot be told, and what was assumed."""
        result, evidence, nodes = self.result, self._evidence, len(self.names)
        notes = []
        if result.failure:
            notes.append("The search ended early, so the verdicts rest on fewer trials than usual.")
        if nodes == 2:
            notes.append(
                "With two nodes there is no other pair to compare with. It cannot be told whether they are "
                "slow, or which is at fault unless one fails alone. Add a third node that you trust."
            )
        elif 2 * sum(bool(found.bad) for found in evidence.nodes) >= nodes:
            notes.append(
                "Half of the nodes or more are bad or suspect. It cannot be told whether each has a fault of "
                "its own or all share one, such as a switch or a setting, nor which speed is the normal one. "
                "Run again with more nodes that you trust."
            )
        if result.shared_gpu:
            notes.append("Ranks shared a GPU, so only correctness was tested, not speed.")
        elif evidence.baseline is None and nodes > 2:
            notes.append("Fewer than two pairs have a time, so it cannot be told whether any node is slow.")
        if result.backend == "cpu":
            notes.append("The cpu backend tests the hosts and the network that Ray uses, not GPUs or RDMA.")
        if result.socket_hosts:
            notes.append(socket_warning(list(result.socket_hosts)))
        if min(result.room) < max(result.room):
            least = min(result.room)
            notes.append(
                f"Only {least} of up to {max(result.room)} GPUs were tested on each node, because there are "
                f"no more on {self._list(node for node, room in enumerate(result.room) if room == least)}."
            )
        good = set(evidence.with_verdict("good"))
        measured, possible = sum(map(good.issuperset, evidence.pairs)), len(good) * (len(good) - 1) // 2
        if measured < possible and not result.all_links:
            notes.append(
                f"Of the {possible:,} pairs of good nodes, {measured:,} were measured. --links measures all."
            )
        if any(row["verdict"] != "unknown" for row in self.links):
            notes.append("To avoid a bad link, exclude either of its two nodes.")
        return notes

    def slowdown_pct(self, measurements: Iterable[Measurement]) -> float | None:
        """How much longer than a typical pair the median of these took."""
        baseline, time_us = self._evidence.baseline, _median_us(measurements)
        return None if baseline is None or time_us is None else 100 * baseline.slowdown(time_us)

    def _node(self, node: int) -> dict[str, Any]:
        evidence = self._evidence
        found, own = evidence.nodes[node], evidence.by_node[node]
        if found.verdict == "good":  # a slow partner's times are not its own
            own = [one for one in own if not evidence.fault(one)]
        time_us = _median_us(own)
        return {
            "node_id": self.result.node_ids[node],
            "host": self.result.hosts[node],
            "verdict": found.verdict,
            "gpus": evidence.bad_gpus(node) if found.verdict not in ("good", "unknown") else [],
            "slowdown_pct": self.slowdown_pct(own),
            "busbw_gbps": None if time_us is None else self._busbw(time_us),
            "reason": self._reason(node, own),
        }

    def _reason(self, node: int, own: Sequence[Measurement]) -> str:
        found = self._evidence.nodes[node]
        if found.basis == "lost":
            return "Ray lost the node during the search"
        if found.basis == "untested":
            return "had no good partner" if own else "was not measured"
        if found.basis == "alone":
            return f"{self._happened(found.bad)} with no other node taking part{self._gpu_evidence(node)}"
        partners = self._list(sorted({partner(one, node) for one in found.bad or own}))
        if found.basis == "passed":
            return f"passed with {partners}"
        if found.basis == "nothing_to_compare":
            return f"passed with {partners}, but its speed cannot be compared"
        ending = {
            "with_partners": f", which passed with others{self._gpu_evidence(node)}",
            "half_slow": ", but half of all nodes or more are slow",
            "not_separated": ", and the fault may be on either side",
            "failed_once": ", but both passed otherwise: a link, or a fault that comes and goes",
        }
        return f"{self._happened(found.bad)} with {partners}{ending[found.basis]}"

    def _gpu_evidence(self, node: int) -> str:
        if gpus := self._evidence.bad_gpus(node):
            return f"; tested one by one, only {_name_gpus(gpus)} did so"
        return "; no single GPU stands out" if self._evidence.gpu_faults(node) else ""

    def _gpu_clause(self, node: int) -> str:
        gpus = self.nodes[node]["gpus"]
        return f" ({_name_gpus(gpus)})" if gpus else ""

    def _link(self, pair: Sequence[int], link: LinkEvidence) -> dict[str, Any]:
        tries = f"{len(link.bad)} of {plural(link.tries, 'trial')}"
        return {
            **self._identity(pair),
            "verdict": link.verdict,
            "slowdown_pct": self.slowdown_pct(link.bad),
            "reason": f"{self._happened(link.bad)} in {tries}, and both nodes passed with others",
        }

    def _identity(self, nodes: Sequence[int]) -> dict[str, list[str]]:
        node_ids, hosts = self.result.node_ids, self.result.hosts
        return {"node_ids": [node_ids[node] for node in nodes], "hosts": [hosts[node] for node in nodes]}

    def _result_of(self, one: Measurement) -> str:
        is_pair = len(one.group.nodes) == 2 and one.group.gpu is None  # only those compare with the baseline
        return (
            "node_lost" if one.lost else (self._evidence.fault(one) if is_pair else one.failure) or "passed"
        )

    def _happened(self, bad: Iterable[Measurement]) -> str:
        return " or ".join(dict.fromkeys(_PAST[one.failure or "slow"] for one in bad))

    def _list(self, nodes: Iterable[int], between: str = "") -> str:
        names = [self.names[node] for node in nodes]
        return between.join(names) if between else first_few(names, _MOST_NAMED)

    def _busbw(self, time_us: float) -> float:
        return self.result.bus_bytes / time_us / 1e3


def format_change(percent: float) -> str:
    return f"{round(percent):+,}%" if round(percent) else "0%"


def _name_gpus(gpus: Iterable[int]) -> str:
    return " and ".join(f"GPU {gpu}" for gpu in gpus)


def _median_us(measurements: Iterable[Measurement]) -> float | None:
    times_us = [one.time_us for one in measurements if one.time_us is not None]
    return median(times_us) if times_us else None
