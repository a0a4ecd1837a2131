"""How long a step took in a paced replay, and in the job."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import changes
from rayreplay.columns.grouped import GroupedValues
from rayreplay.columns.tables import array
from rayreplay.model.plan import Plan
from rayreplay.model.run_info import Restart, StepTime
from rayreplay.profiling.steps import typical_us

_LEAST_MEASURED_US = 40_000
"""Much shorter steps are measured several at a time.

A rank that has fallen behind catches up. Its many quick steps would then outvote the one that was slow.
"""


def step_time(plan: Plan, rows: pa.Table, restarts: Iterable[Restart] = ()) -> StepTime | None:
    """From a plan with the columns of `PACE`, and its rows in order. None if there is nothing to measure.

    A step lasts from the start of the previous step's last call to the start of its own last call, on the
    rank with the most calls. Both figures are for the same steps. Without a whole step, they are for the
    stretch from that rank's first call to its last.
    """
    tasks = plan.tasks
    rank, call, reached_us = array(tasks, "rank"), array(tasks, "call"), array(tasks, "reached_us", np.nan)
    timed = np.isfinite(reached_us) & np.isin(call, array(rows, "call"))
    if not timed.any():
        return None
    chosen = np.bincount(rank[timed]).argmax()
    own = np.flatnonzero(timed & (rank == chosen))
    own = own[np.sort(np.unique(call[own], return_index=True)[1])]
    bounds = own[array(tasks, "ends_step", False)[own]]
    whole = len(bounds) > 1
    bounds = bounds if whole else own[[0, -1]]
    step_us = max(typical_us(np.diff(reached_us[bounds])), 1)
    together = int(max(min(_LEAST_MEASURED_US // step_us, (len(bounds) - 1) // 3), 1))
    bounds = bounds[::together]

    # A row for each repetition and a column for each bound, with NaN where the call did not finish.
    rows = rows.filter((array(rows, "rank") == chosen) & np.isin(array(rows, "call"), call[bounds]))
    repeat, by_call = array(rows, "repeat"), np.argsort(call[bounds])
    starts_us = np.full((repeat.max() + 1, len(bounds)), np.nan)
    column = by_call[np.searchsorted(call[bounds], array(rows, "call"), sorter=by_call)]
    starts_us[repeat, column] = array(rows, "start_us")
    lengths_us = np.diff(starts_us)
    for (
        restart
    ) in restarts:  # the step in which new ranks took over includes the time that they took to start
        broken = changes(call[bounds] >= restart.call)[1:]
        lengths_us[restart.repeat : restart.repeat + 1, broken] = np.nan
    measured = np.isfinite(lengths_us)
    if not measured.any():
        return None
    steps, step = np.unique(np.nonzero(measured)[1], return_inverse=True)
    recorded_us = typical_us(np.diff(reached_us[bounds])[steps])
    if recorded_us <= 0:
        return None
    return StepTime(
        recorded_us=recorded_us / together,
        replayed_us=typical_us(GroupedValues(step, lengths_us[measured]).median()) / together,
        steps=len(steps) * together if whole else 0,
    )
