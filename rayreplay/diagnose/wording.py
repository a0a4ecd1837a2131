"""How findings name ranks, calls and places, and the last step from a hypothesis to a `Finding`."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import distinct
from rayreplay.columns.tables import array, text_in
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis
from rayreplay.diagnose.repetition import Outlier
from rayreplay.findings import Finding, Location, name_ranks, rank_ranges
from rayreplay.match.loops import call_weights
from rayreplay.match.matching import Matching
from rayreplay.model.events import LIBRARY_WARNING, WARN_SOURCE
from rayreplay.units import first_few, plural

SHOWS_GROUPS = "NCCL_DEBUG=TRACE with CALL in NCCL_DEBUG_SUBSYS logs the true groups."
NO_MAJORITY = "There is no majority, so the log does not show which is right."
MERELY_ENDS = "Nothing shows that the job hung: an excerpt, or the log of a running job, ends like this."
LATER_CALLS_MATCH = "The calls after it were enqueued, and match if this one is left out."


class Wording:
    """Phrases about one job. Each docstring shows an example."""

    def __init__(self, matching: Matching) -> None:
        self.rows, self.operations, self.order = matching.rows, matching.operations, matching.order

    def who(self, ranks: Collection[int]) -> str:
        """`Ranks 8-15 (host n2)`, to start a sentence."""
        by_rank = self.rows.job.ranks["host"].take(np.array(sorted(ranks), np.int64)).to_pylist()
        hosts = list(dict.fromkeys(filter(None, by_rank)))
        where = f" (host{'s' * (len(hosts) > 1)} {first_few(hosts, 3)})" if hosts else ""
        return name_ranks(ranks).capitalize() + where

    def communicator(self, row: int) -> str:
        """`communicator 2 "tp" (ranks 4-7)`."""
        comm = int(self.rows.comm[row])
        listed = _row_of(self.rows.job.communicators, comm)
        name = f' "{listed["name"]}"' if listed["name"] else ""
        ranks = listed["ranks"]
        members = plural(len(ranks), "rank")
        if None not in ranks:
            members = f"rank{'s' * (len(ranks) > 1)} {rank_ranges(ranks, most=4)}"
        return f"communicator {comm}{name} ({members})"

    def arguments(self, row: int) -> dict[str, str]:
        """What the tasks of an operation have to agree on, as far as this one's function uses it."""
        task = _row_of(self.rows.job.tasks.select(["func", "count", "datatype", "op"]), row)
        found = {"function": task["func"], "count": f"{task['count']:,}", "type": task["datatype"]}
        if task["op"]:
            found["operator"] = task["op"]
        if self.rows.root[row] >= 0 and not self.rows.p2p[row]:
            found["root"] = str(self.rows.root[row])
        return found

    def operation(self, row: int) -> str:
        """`AllReduce of 4,096 float32`."""
        return "{function} of {count} {type}".format_map(self.arguments(row))

    def call(self, row: int) -> str:
        """`Send of 8 int8 to rank 3`, or as `operation` for a collective."""
        rows, text = self.rows, self.operation(row)
        if not rows.p2p[row]:
            return text
        peer = f"rank {rows.peer[row]}" if rows.peer[row] >= 0 else f"member {rows.root[row]}"
        return f"{text} {'from' if rows.receives[row] else 'to'} {peer}"

    def place(self, row: int) -> str:
        """`collective 9 on communicator 0 (ranks 0-3)`, counting from 1."""
        earlier = slice(self.rows.rank_starts[self.rows.rank[row]], row)
        queue = self.operations.flows.queue_of_row
        left_out = (self.rows.weights[earlier][queue[earlier] == queue[row]] - 1).sum()
        number = self.operations.position[self.operations.of_row[row]] + left_out + 1
        return f"{'message' if self.rows.p2p[row] else 'collective'} {number:,} on {self.communicator(row)}"

    def call_at(self, row: int) -> str:
        """`AllReduce of 8 int8, collective 9 on communicator 0 (ranks 0-3)`."""
        return f"{self.call(row)}, {self.place(row)}"

    def call_on(self, row: int) -> str:
        """`AllReduce of 8 int8 on communicator 0 (ranks 0-3)`."""
        return f"{self.call(row)} on {self.communicator(row)}"

    def absent_call(self, operation: int) -> str:
        """`the Recv for rank 0's Send of 8 int8 to rank 1, message 3 on ...`: a call that some rank lacks."""
        tasks = self.operations.rows(operation)
        row, makers = int(tasks[0]), name_ranks(self.rows.ranks_of(tasks))
        if self.rows.p2p[row]:
            return f"the {'Send' if self.rows.receives[row] else 'Recv'} for {makers}'s {self.call_at(row)}"
        return f"the {self.call(row)} that {makers} enqueued as {self.place(row)}"

    def instead(self, outlier: Outlier) -> str:
        """`it enters AllReduce of 8 int8 on ..., where the same calls are otherwise followed by ...`."""
        _, row, usual_row = outlier
        usual = self.operation(usual_row)
        if usual == self.operation(row):
            same_comm = self.rows.comm[row] == self.rows.comm[usual_row]
            usual = "the same with another peer" if same_comm else "the same on another communicator"
        return f"it enters {self.call_on(row)}, where the same calls are otherwise followed by {usual}"

    def departure(self, outlier: Outlier) -> str:
        """`rank 3 departs from the job's pattern: it enters ...`."""
        return f"rank {outlier.rank} departs from the job's pattern: {self.instead(outlier)}"

    def group_calls(self, tasks: np.ndarray) -> str:
        """`3 group calls`, given a mask of their tasks."""
        weights = call_weights(self.rows.weights, self.order.call)
        return plural(int(weights[distinct(self.order.call[tasks])].sum()), "group call")

    def examples(self, tasks: np.ndarray) -> list[int]:
        """A row from each of the first few group calls that have a task in this mask."""
        rows = np.flatnonzero(tasks)
        _, firsts = np.unique(self.order.call[rows], return_index=True)
        return rows[firsts[: MOST_LINES // 2]].tolist()

    def comparison(self, sides: list[np.ndarray]) -> tuple[str, list[str]]:
        """`count and type`: what these sets of tasks differ in. Also a table with a line for each set."""
        arguments = [self.arguments(side[0]) for side in sides]
        names = list(dict.fromkeys(name for side in arguments for name in side))
        differing = [name for name in names if len({side[name] for side in arguments if name in side}) > 1]
        if self.rows.p2p[sides[0][0]]:
            differing.remove("function")
        table = [["", *(f"{name}*" if name in differing else name for name in names)]]
        for side, values in zip(sides, arguments, strict=True):
            table.append([name_ranks(self.rows.ranks_of(side)), *(values.get(name, "-") for name in names)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        named = ["function"] if "function" in differing else differing
        return " and ".join(filter(None, [", ".join(named[:-1]), named[-1]])), lines

    def finding(self, hypothesis: Hypothesis) -> Finding:
        """The hypothesis with its log lines, its ranks' WARN lines and its culprit's stack."""
        culprits = sorted(int(rank) for rank in hypothesis.culprits)
        waiting = sorted(hypothesis.waiting.difference(culprits, hypothesis.suspects))
        shown = list(dict.fromkeys(hypothesis.shown))[:MOST_LINES]
        names = ["rank", "host", "pid", "file", "line"]
        places = self.rows.job.tasks.select(names)
        locations = [Location(**_row_of(places, row)) for row in shown]
        # A culprit with no call to point at still has a host and a process.
        silent = [rank for rank in culprits if self.rows.last_row(rank) is None][: MOST_LINES // 2]
        processes = self.rows.job.ranks.select(names[:3])
        locations[:0] = [Location(**_row_of(processes, rank)) for rank in silent]
        return Finding(
            rule=hypothesis.rule,
            kind=hypothesis.kind,
            severity=hypothesis.severity,
            message=hypothesis.message,
            culprits=tuple(culprits),
            waiting=tuple(waiting),
            suspects=tuple(sorted(map(int, hypothesis.suspects))),
            locations=tuple(locations[:MOST_LINES]),
            details=(*hypothesis.details, *self._warnings(culprits, waiting), *self._stack(shown)),
        )

    def _warnings(self, culprits: list[int], waiting: list[int]) -> list[str]:
        """The library's WARN lines, each text once, the culprits' first."""
        table = self.rows.job.events
        warnings = text_in(table, "source", WARN_SOURCE) | text_in(table, "kind", LIBRARY_WARNING)
        if text_in(table, "kind", "timeout").any():  # then ranks abort, and all lose their connections
            warnings = warnings & ~text_in(table, "kind", "peer_closed", "comm_error")
        table = table.filter(warnings)
        ranks = array(table, "rank")
        said: dict[str, list[int]] = {}
        for involved in culprits, waiting:
            own = np.isin(ranks, involved)
            for rank, text in zip(ranks[own].tolist(), table["text"].filter(own).to_pylist(), strict=True):
                said.setdefault(text, []).append(rank)
        lines = [f"WARN from {name_ranks(ranks)}: {text}" for text, ranks in list(said.items())[:MOST_LINES]]
        return lines + [f"and {plural(len(said) - len(lines), 'other WARN line')}"] * (len(said) > len(lines))

    def _stack(self, shown: list[int]) -> list[str]:
        for row in shown:
            if stack := self.rows.job.tasks["stack"][int(row)].as_py():
                frames = [f"  {frame}" for frame in stack.splitlines()[:MOST_LINES]]
                return [f"rank {self.rows.rank[row]} called {self.call(row)} from:", *frames]
        return []


def _row_of(table: pa.Table, row: int) -> dict:
    return table.slice(row, 1).to_pylist()[0]


def verb(ranks: Collection[int], plain: str) -> str:
    """`makes` for one rank, `make` for several."""
    return plain if len(ranks) > 1 else f"{plain}{'es' if plain.endswith(('s', 'sh')) else 's'}"
