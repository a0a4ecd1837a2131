"""`--native-patterns`: the library's own call in place of the Send/Recv group that spells it out."""

import dataclasses

import numpy as np
import pyarrow.compute as pc

from rayreplay.collectives import Func
from rayreplay.columns.arrays import changes, distinct, pair, runs, sort_order
from rayreplay.columns.tables import array, replace
from rayreplay.match.describe import describe
from rayreplay.model.plan import Plan
from rayreplay.transform import editing
from rayreplay.units import plural

_PATTERNS = (Func.Gather, Func.Scatter, Func.AllToAll, Func.AllToAllv)


def use_native_patterns(plan: Plan) -> Plan:
    """One Gather, Scatter, AllToAll or AllToAllv per rank for each recognised pattern."""
    calls = plan.group_calls
    shaped = array(calls, "pattern")
    if not shaped.any():
        return plan
    named = np.select([editing.holds(calls, "name", func.name) for func in _PATTERNS], _PATTERNS, -1)
    call = editing.call_rows(plan)
    func, count, root, operation = (array(plan.tasks, n) for n in ("func", "count", "root", "operation"))

    # A part is one rank's messages in one pattern. Its first row becomes the native call.
    rows = np.flatnonzero(shaped[call])
    keys = pair(array(plan.tasks, "rank")[rows], call[rows])
    order = sort_order(keys)
    rows, opens = rows[order], changes(keys[order])
    part, leads = runs(opens), rows[opens]
    kept = ~shaped[call]
    kept[leads] = True

    lengths = np.zeros(len(call), np.int64)
    lengths[leads] = np.where(named[call[leads]] == Func.AllToAllv, array(plan.tasks, "nranks")[leads], 0)
    blocks = np.zeros((2, lengths.sum()), np.int64)
    listed = lengths[leads][part] > 0
    place = (np.cumsum(lengths) - lengths)[leads][part] + root[rows]
    blocks[(func[rows] == Func.Recv)[listed].astype(int), place[listed]] = count[rows][listed]
    shared = np.zeros(len(calls), np.int64)
    shared[call[rows]] = operation[rows]

    native = shaped[call]
    columns = {
        "func": np.where(native, named[call], func),
        "count": np.where(lengths > 0, editing.uneven_count(blocks[0], blocks[1], lengths), count),
        "root": np.where(native, array(calls, "root")[call], root),
        "operation": np.where(native, shared[call], operation),
    }
    for name, built in editing.packed(blocks[0], blocks[1], lengths).items():
        columns[name] = pc.if_else(lengths > 0, built, plan.tasks[name])
    tasks = replace(plan.tasks, **columns).filter(kept)
    names = ", ".join(Func(code).name for code in distinct(named[shaped]))
    return editing.noted(
        dataclasses.replace(plan, tasks=tasks, group_calls=describe(tasks, calls)),
        "native-patterns",
        f"{plural(int(shaped.sum()), 'group')} of Send and Recv calls became the library's own {names}.",
    )
