"""Finds communicators whose transfers take longer than the same transfers on their twins."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayreplay.columns.grouped import GroupedValues
from rayreplay.columns.relations import group_rows, number
from rayreplay.columns.tables import array
from rayreplay.profiling.gaps import Recording

_FEWEST_CALLS = 4
_LEAST_RATIO = 1.3
_LEAST_SHARE = 0.02


@dataclass(frozen=True, kw_only=True)
class SlowGroup:
    """The figures are those of the kind of call that loses the most time."""

    comm: int
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    name: str
    size_bytes: int
    transfer_us: float
    twins_transfer_us: float
    extra_us: float
    """What all its slow calls take beyond their twins', in each step."""


def find_slow_groups(recording: Recording, calls: pa.Table) -> tuple[SlowGroup, ...]:
    """The slowest first. `calls` is the table of `call_costs`."""
    steps, timed = recording.steps, recording.timed
    # With members missing, the shortest duration may still include a wait for one of them.
    complete = (array(calls, "ranks") == array(calls, "nranks")) | bool(timed.has_times.all())
    calls = calls.filter(complete & (array(calls, "step") >= 0) & (array(calls, "comm") >= 0))
    if not len(calls) or calls["transfer_us"].null_count:
        return ()
    # Ranks 0-1 and ranks 0 and 8 are no twins, although they make the same calls: their links differ.
    lowest, comm = array(calls, "lowest_rank"), array(calls, "comm")
    alike = [array(calls, name) for name in ("name", "nranks", "datatype", "size_bytes")]
    kind = number(*alike, array(calls, "highest_rank") - lowest, recording.twins[lowest])
    entry, first = group_rows(kind, comm, lowest)
    own = GroupedValues(entry, array(calls, "transfer_us"))
    kind, usual_us = kind[first], own.median()
    twins_us, twins_high_us = (
        (grouped := GroupedValues(kind, values)).nth((grouped.sizes - 1) // 2)[kind]
        for values in (usual_us, own.percentile(90))
    )
    # Even its fast calls must be slower than its twins' slow ones.
    slow = (own.sizes >= _FEWEST_CALLS) & (usual_us > _LEAST_RATIO * twins_us)
    slow &= own.percentile(20) > twins_high_us
    extra_us = slow * (usual_us - twins_us) * own.sizes / len(steps)
    total_us = np.bincount(comm[first], extra_us)
    found: dict[int, SlowGroup] = {}
    for index in np.argsort(-extra_us)[: np.count_nonzero(slow)].tolist():
        row = int(first[index])
        if (own_comm := int(comm[row])) in found or total_us[own_comm] < _LEAST_SHARE * steps.time_us:
            continue
        call = calls.slice(row, 1).to_pylist()[0]
        members = timed.plan.communicators["ranks"][own_comm].as_py()
        ranks = [rank for rank in members if rank is not None]
        if call["ranks"] == 2:  # one link of a pipeline
            ranks = [call["lowest_rank"], call["highest_rank"]]
        found[own_comm] = SlowGroup(
            comm=own_comm,
            ranks=tuple(ranks),
            hosts=tuple(timed.plan.ranks["host"].take(ranks).drop_null().unique().to_pylist()),
            name=call["name"],
            size_bytes=call["size_bytes"],
            transfer_us=float(usual_us[index]),
            twins_transfer_us=float(twins_us[index]),
            extra_us=float(total_us[own_comm]),
        )
    return tuple(sorted(found.values(), key=lambda group: -group.extra_us))
