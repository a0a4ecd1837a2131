"""Sorts a trace's calls into the kinds that a tuner can tell apart."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayreplay import transform
from rayreplay.collectives import Func
from rayreplay.columns.grouped import label_rows
from rayreplay.columns.tables import array, text_in
from rayreplay.experiments.settings import TUNABLE
from rayreplay.model.plan import Plan
from rayreplay.results.intervals import trimmed_means
from rayreplay.results.result import RunResult
from rayreplay.transform.editing import call_rows
from rayreplay.units import format_size, plural

_MOST_KINDS = 16
_LEAST_SHARE_PCT = 1.0
_SUMMED_WITHIN = 4


@dataclass(kw_only=True, eq=False)
class TunableKind:
    """The calls of one collective on communicators of one shape, with sizes in one power of two."""

    func: Func
    nranks: int
    nodes: int
    min_bytes: int
    max_bytes: int
    """The smallest and the largest in the trace, as in nccl-tests: an AllGather's is that of its result."""
    calls: np.ndarray
    """The numbers of its group calls, by size."""
    comms: np.ndarray
    time_us: float
    """Of all its calls together, with the defaults."""
    share_pct: float
    """Of the time of the whole trace."""

    def __str__(self) -> str:
        return f"{self.func.name} of {self.sizes} on {plural(self.nranks, 'rank')}"

    @property
    def sizes(self) -> str:
        return " to ".join(dict.fromkeys(map(format_size, (self.min_bytes, self.max_bytes))))

    def among(self, table: pa.Table) -> np.ndarray:
        """Which rows of a table with `name`, `comm` and `size_bytes` are of this kind."""
        sizes = array(table, "size_bytes")
        in_range = (self.min_bytes <= sizes) & (sizes <= self.max_bytes)
        return in_range & text_in(table, "name", self.func.name) & np.isin(array(table, "comm"), self.comms)

    def sample(self, plan: Plan) -> Plan:
        """Its smallest, middle and largest call, and those of its calls that run beside them.

        Calls in one step compete for the network, as the AllReduces of eight data-parallel groups do.
        """
        rows = np.searchsorted(array(plan.group_calls, "call"), self.calls)
        steps, sizes = (array(plan.group_calls, name)[rows] for name in ("step", "size_bytes"))
        chosen = np.searchsorted(sizes, sizes[[0, len(sizes) // 2, -1]])
        return transform.select(plan, self.calls[np.isin(steps, steps[chosen])])


def tunable_calls(plan: Plan) -> np.ndarray:
    """Which group calls one rule decides.

    The library sums the sizes of a group's calls, if they are alike and within a factor of 4, and asks the
    tuner once. The sum is the group call's `size_bytes`. Any other group is left to the defaults.
    """
    calls = plan.group_calls
    smallest, largest = np.full(len(calls), np.iinfo(np.int64).max), np.zeros(len(calls), np.int64)
    np.minimum.at(smallest, call_rows(plan), array(plan.tasks, "count"))
    np.maximum.at(largest, call_rows(plan), array(plan.tasks, "count"))
    alike = (array(calls, "comm") >= 0) & (array(calls, "datatype") >= 0)
    runs = (array(calls, "skipped") < 0) & (array(calls, "nranks") > 1) & (smallest > 0)
    named = text_in(calls, "name", *(func.name for func in TUNABLE))
    return named & alike & runs & (largest // _SUMMED_WITHIN < smallest)


def find_kinds(plan: Plan, run: RunResult) -> list[TunableKind]:
    """All the kinds, costliest first. `run` is a complete replay of the plan."""
    timed, labels = np.unique(array(run.calls, "call"), return_inverse=True)
    timed_us = trimmed_means(run.calls, labels).time_us
    calls = plan.group_calls.filter(tunable_calls(plan))
    numbers, comms, sizes = (array(calls, name) for name in ("call", "comm", "size_bytes"))
    time_us = timed_us[np.searchsorted(timed, numbers)]

    # To the library, ranks that share a GPU are each on a node of their own.
    node_of = {place.rank: place.rank if run.info.shared_gpu else place.node for place in run.info.placement}
    nodes_of = {
        row["comm"]: len(set(map(node_of.get, row["ranks"]))) for row in plan.communicators.to_pylist()
    }
    shapes = calls.select(["name", "nranks"]).append_column(
        "nodes", [list(map(nodes_of.get, comms.tolist()))]
    )
    shapes = shapes.append_column("power", [np.ceil(np.log2(sizes))])
    labels, first = label_rows(shapes, shapes.column_names)
    kinds = []
    for label, shape in enumerate(shapes.take(first).to_pylist()):
        rows = np.flatnonzero(labels == label)
        rows = rows[np.argsort(sizes[rows], kind="stable")]
        kind = TunableKind(
            func=Func[shape["name"]],
            nranks=shape["nranks"],
            nodes=shape["nodes"],
            min_bytes=int(sizes[rows[0]]),
            max_bytes=int(sizes[rows[-1]]),
            calls=numbers[rows],
            comms=np.unique(comms[rows]),
            time_us=float(time_us[rows].sum()),
            share_pct=float(100 * time_us[rows].sum() / timed_us.sum()),
        )
        kinds.append(kind)
    return sorted(kinds, key=lambda kind: -kind.time_us)


def worth_tuning(kinds: list[TunableKind]) -> list[TunableKind]:
    return [kind for kind in kinds[:_MOST_KINDS] if kind.share_pct >= _LEAST_SHARE_PCT]
