"""`--max-bytes`: make large operations smaller, alike on all their ranks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.collectives import ITEM_BYTES, P2P, Func, size_bytes
from rayreplay.columns.arrays import changes, distinct, largest, marked, runs_within, starts_within
from rayreplay.columns.tables import array, list_column, list_values, replace, text_in
from rayreplay.errors import InputError
from rayreplay.model.plan import Plan
from rayreplay.transform import editing
from rayreplay.units import format_size, plural


def cap_sizes(plan: Plan, max_bytes: int) -> Plan:
    """Shrink every operation to at most this size, as nccl-tests measures it, but not below a count of 1."""
    if max_bytes < 1:
        raise InputError(f"--max-bytes must be at least 1, not {max_bytes}")
    tasks = plan.tasks
    if not len(tasks) or max_bytes >= int(array(plan.group_calls, "size_bytes").max()):
        return plan
    func, count, datatype, nranks = (array(tasks, name) for name in ("func", "count", "datatype", "nranks"))
    operation, call = array(tasks, "operation"), editing.call_rows(plan)
    even = P2P[func] & text_in(plan.group_calls, "name", "AllToAll", "Gather", "Scatter")[call]
    uneven = P2P[func] & text_in(plan.group_calls, "name", "AllToAllv")[call]

    # The limit is for the collective that a group of Sends and Recvs stands for: an all-to-all on 8 ranks
    # gets an eighth of it for each message. `element` is the bytes that each unit of `count` adds.
    element = np.where(even, ITEM_BYTES[datatype] * nranks, size_bytes(func, 1, datatype, nranks))
    largest = _largest(count, operation)
    limit = np.maximum(max_bytes // _largest(element, operation), 1)
    whole = np.where(uneven, array(plan.group_calls, "size_bytes")[call], largest * element)
    scale = np.minimum(max_bytes / np.maximum(whole, 1), 1)
    target = np.where(uneven, _shrink(largest, scale), np.minimum(largest, limit))
    target = _keep_uneven(largest, target, call, uneven)
    capped = np.where(target < largest, _keep_apart(count, target, operation), count)

    columns: dict[str, object] = {}
    if (native := func == Func.AllToAllv).any():
        totals, columns = _shrink_lists(tasks, scale)
        capped = np.where(native, totals, capped)
    changed = capped != count
    if not changed.any():
        return plan
    # When a capped call was made and how far it got are still the job's. How long it took is not.
    recorded_us = pc.if_else(changed, None, tasks["recorded_us"])
    tasks = replace(tasks, count=capped, recorded_us=recorded_us, **columns)
    calls = plural(len(distinct(call[changed])), "group call")
    return editing.with_finding(
        editing.with_tasks(plan, tasks),
        "capped-sizes",
        f"Sizes were capped at {format_size(max_bytes)} in {calls}"
        f" (the largest had {format_size(whole[changed].max())}), so their times are not the job's.",
    )


def _largest(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each row, the largest value under its key."""
    return largest(values, keys, keys.max(initial=0) + 1)[keys]


def _shrink(counts: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The counts scaled down. One that was above 0 stays at least 1."""
    return np.where(scale < 1, np.maximum((counts * scale).astype(np.int64), counts > 0), counts)


def _keep_uneven(before: np.ndarray, after: np.ndarray, call: np.ndarray, uneven: np.ndarray) -> np.ndarray:
    """Where rounding would make an all-to-all-v even, its largest messages stay one element ahead.

    Counts of 100 and 101 that both shrink to 10 become 9 and 10, so the call is still an all-to-all-v.
    """
    varied = marked(call[after != _largest(after, call)], call.max() + 1)[call]
    flattened = uneven & ~varied
    leads = before == _largest(before, call)
    return np.where(flattened, np.where(after > 1, after - ~leads, after + leads), after)


def _keep_apart(count: np.ndarray, target: np.ndarray, operation: np.ndarray) -> np.ndarray:
    """The target for each task, except that counts that differ within an operation go on differing.

    Ranks that disagree, with counts of 1000 and 2000 and a target of 10, get 9 and 10: the fault stays.
    """
    differs = marked(operation[count != _largest(count, operation)], operation.max() + 1)
    rows = np.flatnonzero(differs[operation])
    rows = rows[np.lexsort((count[rows], operation[rows]))]
    level = runs_within(changes(operation[rows], count[rows]), changes(operation[rows]))
    lowest = np.maximum(target[rows] - _largest(level, operation[rows]), 1)
    capped = target.copy()
    capped[rows] = np.minimum(count[rows], lowest + level)
    return capped


def _shrink_lists(tasks: pa.Table, scale: np.ndarray) -> tuple[np.ndarray, dict[str, object]]:
    """Each AllToAllv's new `count` and lists. Blocks keep their order, and gaps shrink with them."""
    columns: dict[str, object] = {}
    shrunk = []
    for direction in editing.DIRECTIONS:
        counts, lengths = list_values(tasks, f"{direction}_counts")
        displs, _ = list_values(tasks, f"{direction}_displs")
        row = np.repeat(np.arange(len(tasks)), lengths)
        order = np.lexsort((counts, displs, row))
        previous_end = np.where(changes(row), 0, np.roll((displs + counts)[order], 1))
        gaps = _shrink(np.maximum(displs[order] - previous_end, 0), scale[row])
        shrunk.append(_shrink(counts, scale[row]))
        moved = np.empty_like(displs)
        moved[order] = starts_within(gaps + shrunk[-1][order], lengths) + gaps
        columns[f"{direction}_counts"] = list_column(shrunk[-1], lengths)
        columns[f"{direction}_displs"] = list_column(np.where(scale[row] < 1, moved, displs), lengths)
    return editing.all_to_all_v_count(shrunk[0], shrunk[1], lengths), columns
