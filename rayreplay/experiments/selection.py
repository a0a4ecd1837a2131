"""From a trace's plan to the plan that a replay with certain options runs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay import transform
from rayreplay.collectives import Func
from rayreplay.columns.tables import array, text_in
from rayreplay.errors import InputError
from rayreplay.findings import rank_ranges
from rayreplay.model.options import CallRange, Options
from rayreplay.model.plan import Plan
from rayreplay.results.schema import FAULTY
from rayreplay.units import plural


def apply_options(plan: Plan, options: Options) -> Plan:
    """Add the pace, fill in absent ranks, resize, keep the chosen calls, and cap their sizes."""
    if not len(plan.tasks):
        raise InputError(
            "the input has no NCCL or RCCL calls to replay: run the job with NCCL_DEBUG=INFO "
            "NCCL_DEBUG_SUBSYS=INIT,COLL (see docs/capture.md). `rayreplay check` reads it as it is"
        )
    if options.mode == "paced":
        plan = transform.with_pace(plan)
    plan = transform.fill_absent(plan)
    if options.ranks not in (None, len(plan.ranks)) and options.include_faulty:
        _refuse_faulty_calls(plan)
    if options.ranks is not None:
        plan = transform.resize(plan, options.ranks)
    chosen = _chosen(plan, options)
    if not chosen.all():
        plan = transform.select(plan, array(plan.group_calls, "call")[chosen])
    if options.max_bytes is not None:
        plan = transform.cap_sizes(plan, options.max_bytes)
    return transform.use_native_patterns(plan) if options.native_patterns else plan


def input_counts(read: Plan) -> dict[str, int]:
    """The size of a plan as it was read, under the JSON keys that `check` has too."""
    return {
        "ranks": int(array(read.ranks, "logged").sum()),
        "communicators": len(read.communicators),
        "tasks": len(read.tasks),
        "group_calls": len(read.group_calls),
    }


def _refuse_faulty_calls(plan: Plan) -> None:
    """A fault lies between particular ranks, so it has no counterpart on another number of them."""
    if faulty := array(plan.group_calls, "call")[text_in(plan.group_calls, "skipped", *FAULTY)].tolist():
        raise InputError(
            "--ranks would drop the faulty calls that --include-faulty asks for (group call "
            f"{rank_ranges(faulty)}): leave out one of the two. The trace has {len(plan.ranks):,} ranks"
        )


def _chosen(plan: Plan, options: Options) -> np.ndarray:
    """Which group calls pass every filter."""
    calls, sizes = array(plan.group_calls, "call"), array(plan.group_calls, "size_bytes")
    chosen = sizes >= (options.min_size or 0)
    if options.max_size is not None:
        chosen &= sizes <= options.max_size
    if options.calls is not None:
        chosen &= np.isin(calls, _numbered(options.calls, int(calls.max(initial=-1)) + 1))
    if options.collective is not None:
        chosen &= _named(plan, options.collective)
    if options.communicator is not None:
        known = array(plan.communicators, "comm").tolist()
        if unknown := set(options.communicator) - set(known):
            raise InputError(f"there is no communicator {min(unknown)}: the trace has {rank_ranges(known)}")
        chosen &= _having(plan, np.isin(array(plan.tasks, "comm"), options.communicator))
    if not chosen.any():
        names = ", ".join(sorted(pc.unique(plan.group_calls["name"].cast(pa.string())).to_pylist()))
        raise InputError(
            f"no group call is selected: the trace has {plural(len(calls), 'group call')}, "
            f"counted from 0 ({names})"
        )
    return chosen


def _numbered(wanted: CallRange | tuple[int, ...], count: int) -> list[int]:
    if isinstance(wanted, CallRange):
        return list(range(count)[wanted.start : wanted.stop : wanted.step])
    if outside := [call for call in wanted if not -count <= call < count]:
        raise InputError(f"there is no group call {outside[0]}: the trace has 0 to {count - 1:,}")
    return [call % count for call in wanted]


def _named(plan: Plan, wanted: tuple[str, ...]) -> np.ndarray:
    """Which group calls have one of the names, or hold a task that has."""
    known = {name.lower(): name for name in (*Func.__members__, "Send/Recv", "Group")}
    try:
        names = [known[name.lower().replace("_", "")] for name in wanted]
    except KeyError as unknown:
        raise InputError(
            f"there is no collective {unknown}: choose from {', '.join(known.values())}"
        ) from None
    by_name = pc.is_in(plan.group_calls["name"].cast(pa.string()), pa.array(names, pa.string())).to_numpy()
    funcs = [Func[name] for name in names if name in Func.__members__]
    return by_name | _having(plan, np.isin(array(plan.tasks, "func"), funcs))


def _having(plan: Plan, tasks: np.ndarray) -> np.ndarray:
    """Which group calls hold any of the marked tasks."""
    return np.isin(array(plan.group_calls, "call"), array(plan.tasks, "call")[tasks])
