"""What `check` says about a plan: its size, hosts, communicators and traffic."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from rich.console import Console
from rich.text import Text

from rayreplay.collectives import FACTS, Func
from rayreplay.columns.grouped import group_by
from rayreplay.columns.tables import array
from rayreplay.findings import name_ranks, rank_ranges
from rayreplay.model.plan import Plan, Weights
from rayreplay.report.findings import file_and_line, print_paragraph
from rayreplay.report.text_table import TextTable, column, one_line
from rayreplay.units import first_few, format_size, plural

_MAX_COMMUNICATORS = 12
_MAX_HOSTS = 4


def summary_json(plan: Plan) -> dict[str, Any]:
    """The keys that `check --json` and `run --json` share."""
    return {**_counts(plan), "findings": [finding.to_dict() for finding in plan.findings]}


def _weights(plan: Plan) -> Weights:
    return plan.weights or Weights(
        *(np.broadcast_to(1, len(rows)) for rows in (plan.tasks, plan.group_calls))
    )


def _counts(plan: Plan) -> dict[str, int]:
    tasks, calls = _weights(plan)
    return {
        "ranks": int(array(plan.ranks, "logged").sum()),
        "communicators": len(plan.communicators),
        "tasks": int(tasks.sum()),
        "group_calls": int(calls.sum()),
        "skipped": int(calls[np.asarray(plan.group_calls["skipped"].is_valid())].sum()),
    }


def headline(plan: Plan) -> str:
    """`4 ranks, 3 communicators, 51 tasks, 21 group calls (1 cannot be replayed)`."""
    counts = _counts(plan)
    ranks = plural(len(plan.ranks), "rank")
    if counts["ranks"] < len(plan.ranks):
        ranks = f"{counts['ranks']:,} of {ranks}"
    if not counts["tasks"]:
        return f"{ranks}, {plural(len(plan.events), 'event')}, no calls"
    text = (
        f"{ranks}, {plural(counts['communicators'], 'communicator')}, {plural(counts['tasks'], 'task')}, "
        f"{plural(counts['group_calls'], 'group call')}"
    )
    return f"{text} ({counts['skipped']:,} cannot be replayed)" if counts["skipped"] else text


def print_overview(console: Console, plan: Plan, *, verbose: bool = False) -> None:
    """The job's size, hosts and libraries, then tables of its communicators and traffic."""
    console.print(Text(headline(plan), "bold"))
    if hosts := _ranks_by(plan, "host"):
        each = [f"{host} ({rank_ranges(ranks, most=3)})" for host, ranks in hosts.items()]
        listed = first_few(each, len(each) if verbose else _MAX_HOSTS)
        print_paragraph(console, Text(f"{plural(len(hosts), 'host')}: "), listed, indent=4)
    if libraries := _ranks_by(plan, "library"):
        named = [f"{name} ({name_ranks(ranks)})" for name, ranks in libraries.items()]
        print_paragraph(console, Text(), ", ".join(named if len(libraries) > 1 else libraries), indent=4)
    console.print()
    for table in traffic_tables(plan, verbose=verbose):
        table.print(console)


def traffic_tables(plan: Plan, *, verbose: bool = False) -> list[TextTable]:
    """The communicators, and the group calls by name. There are none if the input has no calls."""
    return [_communicators(plan, verbose), _traffic(plan)] if len(plan.tasks) else []


def print_tasks(console: Console, plan: Plan) -> None:
    """Every group call, with its tasks by rank."""
    call = array(plan.tasks, "call")
    order = np.argsort(call, kind="stable")
    names = ["rank", "comm", "func", "count", "datatype", "op", "root", "in_place", "call", "file", "line"]
    heads = {row["call"]: row for row in plan.group_calls.select(["call", "name", "skipped"]).to_pylist()}
    previous = None
    for batch in plan.tasks.select(names).take(order).to_batches(4096):
        lines = []
        for task in batch.to_pylist():
            if task["call"] != previous:
                previous, head = task["call"], heads[task["call"]]
                skipped = f" (skipped: {head['skipped']})" if head["skipped"] else ""
                lines.append(f"call {previous}: {head['name']}{skipped}")
            lines.append(_task_line(task))
        # Straight to the stream: rich would take minutes over a million lines.
        console.file.write("\n".join(lines) + "\n")
    console.print()


def _task_line(task: dict[str, Any]) -> str:
    words = [f"{task['count']} x {task['datatype']}", task["op"]]
    if task["root"] is not None:
        words.append(f"{'peer' if FACTS[Func[task['func']]].p2p else 'root'} {task['root']}")
    if task["in_place"]:
        words.append("in place")
    call = f"comm {task['comm']:<3} {task['func']:<13} {', '.join(filter(None, words)):<42}"
    return f"  rank {task['rank']:<4} {call} {one_line(file_and_line(task['file'], task['line']))}".rstrip()


def _ranks_by(plan: Plan, name: str) -> dict[str, list[int]]:
    """The ranks under each value of a column, such as `{"node1": [0, 1], "node2": [2, 3]}` for `host`."""
    values = plan.ranks[name].to_pylist()
    known = [rank for rank, value in enumerate(values) if value is not None]
    return group_by(known, lambda rank: values[rank])


def _table(headers: Sequence[str], left: Sequence[str], rows: Iterable[Sequence[str]]) -> TextTable:
    columns = [column(name, name, left=name in left) for name in headers]
    return TextTable((dict(zip(headers, row, strict=True)) for row in rows), columns)


def _communicators(plan: Plan, verbose: bool) -> TextTable:
    """A row for each communicator or, where there are many, for each size."""
    comms = array(plan.communicators, "comm")
    sizes = array(plan.communicators, "nranks")
    comm = np.searchsorted(comms, array(plan.tasks, "comm"))
    tasks = np.bincount(comm, _weights(plan).tasks, minlength=len(comms)).astype(np.int64)
    if verbose or len(comms) <= _MAX_COMMUNICATORS:
        rows = [
            [str(row["comm"]), f"{row['nranks']:,}", f"{number:,}", _members(row["ranks"]), row["name"] or ""]
            for row, number in zip(plan.communicators.to_pylist(), tasks, strict=True)
        ]
        return _table(["comm", "nranks", "tasks", "ranks", "name"], ["ranks", "name"], rows)
    rows = []
    for size in np.unique(sizes)[::-1]:
        alike = np.flatnonzero(sizes == size)
        listed = plan.communicators["ranks"].take(alike[:_MAX_COMMUNICATORS]).to_pylist()
        examples = list(dict.fromkeys(map(_members, listed)))
        shown = " | ".join(examples[:2] + ["..."] * (len(examples) > 2 or len(listed) < len(alike)))
        rows.append([f"{len(alike):,}", f"{size:,}", f"{tasks[alike].sum():,}", shown])
    return _table(["communicators", "nranks", "tasks", "ranks"], ["ranks"], rows)


def _members(ranks: list[int | None]) -> str:
    """`0-7`, or `0, 8, ... 56` for evenly spaced ranks, or `0-5 (2 unknown)`."""
    known = sorted(rank for rank in ranks if rank is not None)
    steps = set(np.diff(known).tolist())
    if len(known) > 4 and len(steps) == 1 and steps != {1}:
        text = f"{known[0]}, {known[1]}, ... {known[-1]}"
    else:
        text = rank_ranges(known, most=4)
    return text if len(known) == len(ranks) else f"{text} ({len(ranks) - len(known):,} unknown)"


def _traffic(plan: Plan) -> TextTable:
    """A row for each kind of group call, with sizes as nccl-tests counts them."""
    names, sizes = plan.group_calls["name"], array(plan.group_calls, "size_bytes")
    by_name = {name: pc.equal(names, name).to_numpy() for name in names.unique().to_pylist()}
    weights = _weights(plan).group_calls
    totals = {name: sizes[own].astype(float) @ weights[own] for name, own in by_name.items()}
    rows = []
    for name in sorted(by_name, key=lambda name: (totals[name], name), reverse=True):
        own, calls = sizes[by_name[name]], weights[by_name[name]].sum()
        rows.append([name, f"{calls:,}", *map(format_size, (own.min(), own.max(), totals[name]))])
    return _table(["traffic", "group calls", "smallest", "largest", "total"], ["traffic"], rows)
