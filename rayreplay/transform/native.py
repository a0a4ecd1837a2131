"""`--native-patterns`: the library's own call in place of the Send/Recv group that does the same."""

import numpy as np
import pyarrow.compute as pc

from rayreplay.collectives import Func
from rayreplay.columns.arrays import changes, distinct, pair, runs, sort_order
from rayreplay.columns.tables import array, replace, text_in
from rayreplay.model.plan import Plan
from rayreplay.transform import editing
from rayreplay.units import plural

_PATTERNS = (Func.Gather, Func.Scatter, Func.AllToAll, Func.AllToAllv)


def use_native_patterns(plan: Plan) -> Plan:
    """One Gather, Scatter, AllToAll or AllToAllv per rank for each recognised pattern."""
    calls = plan.group_calls
    is_pattern = array(calls, "pattern")
    if not is_pattern.any():
        return plan
    named = np.select([text_in(calls, "name", func.name) for func in _PATTERNS], _PATTERNS, -1)
    call = editing.call_rows(plan)
    func, count, root, operation = (array(plan.tasks, n) for n in ("func", "count", "root", "operation"))

    # A part is one rank's messages in one pattern. Its first row becomes the native call.
    rows = np.flatnonzero(is_pattern[call])
    keys = pair(array(plan.tasks, "rank")[rows], call[rows])
    order = sort_order(keys)
    rows, opens = rows[order], changes(keys[order])
    part, firsts = runs(opens), rows[opens]
    kept = ~is_pattern[call]
    kept[firsts] = True

    # An AllToAllv has a list of counts by peer for each direction. `blocks` holds those lists end to end.
    lengths = np.zeros(len(call), np.int64)
    lengths[firsts] = np.where(named[call[firsts]] == Func.AllToAllv, array(plan.tasks, "nranks")[firsts], 0)
    blocks = np.zeros((2, lengths.sum()), np.int64)
    listed = lengths[firsts][part] > 0
    place = (np.cumsum(lengths) - lengths)[firsts][part] + root[rows]
    blocks[(func[rows] == Func.Recv)[listed].astype(int), place[listed]] = count[rows][listed]
    # All ranks' native calls are one operation. It takes the number of any one of the messages.
    shared = np.zeros(len(calls), np.int64)
    shared[call[rows]] = operation[rows]

    native = is_pattern[call]
    columns = {
        "func": np.where(native, named[call], func),
        "count": np.where(lengths > 0, editing.all_to_all_v_count(blocks[0], blocks[1], lengths), count),
        "root": np.where(native, array(calls, "root")[call], root),
        "operation": np.where(native, shared[call], operation),
    }
    for name, built in editing.packed_lists(blocks[0], blocks[1], lengths).items():
        columns[name] = pc.if_else(lengths > 0, built, plan.tasks[name])
    tasks = replace(plan.tasks, **columns).filter(kept)
    names = ", ".join(Func(code).name for code in distinct(named[is_pattern]))
    groups = plural(int(is_pattern.sum()), "group")
    message = f"{groups} of Send and Recv calls became the library's own {names}."
    return editing.with_finding(editing.with_tasks(plan, tasks), "native-patterns", message)
