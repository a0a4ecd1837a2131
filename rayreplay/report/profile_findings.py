"""What a profile found and what it assumed, in words."""

from datetime import datetime, timezone

import numpy as np

from rayreplay.errors import InputError
from rayreplay.findings import Finding, Location, name_ranks
from rayreplay.model.plan import Plan
from rayreplay.profiling.gaps import Recording
from rayreplay.profiling.job_profile import JobProfile
from rayreplay.profiling.slow_groups import SlowGroup
from rayreplay.profiling.stragglers import Straggler, Suspects, find_lateness
from rayreplay.profiling.timed_tasks import last_part
from rayreplay.report.text_table import format_time
from rayreplay.units import first_few, format_size, plural

_MAX_LISTED, _MAX_FRAMES = 8, 4
_YEARS_US = (1e15, 1e16)
_KEPT_KINDS = ("damaged", "partial", "unsupported")
_KEPT_RULES = ("several-runs", "source-of-calls", "inferred-communicators", "call-window")
_DOUBTS = {
    "few steps": "but the input holds so few steps that this may be chance. Record at least five",
    "clock": "but a clock that is ahead would look the same. Flight Recorder dumps or profiler traces "
    "would tell",
    "absent peer": "but that may be time spent waiting for a rank that has no times in the input",
    "slow group": "after the calls of their own communicator. Either its transfers are slow or all its "
    "members are. Durations would tell: set TORCH_NCCL_ENABLE_TIMING=1 for dumps, or give profiler traces",
    "no twins": "but no other rank does the same work, so it may be a heavier pipeline stage by design",
}


def profile_findings(profile: JobProfile) -> tuple[Finding, ...]:
    """Stragglers and slow groups first, then doubts and assumptions."""
    plan, found = profile.plan, profile.lateness
    findings = [_straggler(profile.recording, one) for one in found.stragglers[:_MAX_LISTED]]
    if rest := found.stragglers[_MAX_LISTED:]:
        ranks = tuple(sorted(one.rank for one in rest))
        message = f"Also late, by up to {format_time(rest[0].late_us)} a step: {name_ranks(ranks)}."
        findings.append(
            Finding(rule="straggler", kind="slow", severity="warning", message=message, culprits=ranks)
        )
    findings += _slow_hosts(plan, found.stragglers)
    findings += map(_slow_group, profile.slow_groups[:_MAX_LISTED])
    findings += map(_suspects, found.suspects)
    if plan.verdict.outcome == "failed":
        message = f"The job failed, and `rayreplay check` says more. {plan.verdict.message}"
        findings.append(Finding(rule="job-failed", kind="partial", severity="warning", message=message))
    findings += [
        Finding(rule=rule, kind="assumed", severity="note", message=message)
        for rule, message in _assumptions(profile).items()
    ]
    findings += [one for one in plan.findings if one.kind in _KEPT_KINDS or one.rule in _KEPT_RULES]
    return tuple(findings)


def straggler_note(plan: Plan) -> list[Finding]:
    """The note that `check` adds, if there is a straggler."""
    try:
        recording = Recording(last_part(plan))
    except InputError:
        return []
    if not (stragglers := find_lateness(recording).stragglers):
        return []
    ranks, first = tuple(sorted(one.rank for one in stragglers)), stragglers[0]
    hosts = first_few(sorted({one.host for one in stragglers if one.host}), 3)
    message = (
        f"The others wait for {name_ranks(ranks)}{f' on {hosts}' if hosts else ''}: "
        f"{'up to ' * (len(ranks) > 1)}{format_time(first.late_us)} in each step of "
        f"{format_time(recording.steps.time_us)}. `rayreplay profile` says more."
    )
    # It has no culprits, because those are the ranks that made a job fail.
    return [Finding(rule="straggler", kind="slow", severity="note", message=message)]


def since(straggler: Straggler) -> str:
    """`from the start`, or `from step 12 on (2026-01-05 10:00:03)`."""
    if not straggler.since_step:
        return "from the first step in the input"
    text = f"from step {straggler.since_step:,} on"
    if not _YEARS_US[0] < straggler.since_us < _YEARS_US[1]:  # as in an anonymised trace
        return text
    return f"{text} ({datetime.fromtimestamp(straggler.since_us / 1e6, timezone.utc):%Y-%m-%d %H:%M:%S})"


def _straggler(recording: Recording, one: Straggler) -> Finding:
    step_us = float(np.median(recording.steps.times_us[one.since_step :]))
    message = (
        f"The others wait for rank {one.rank}{f' on {one.host}' if one.host else ''}. It takes "
        f"{format_time(one.late_us)} longer than they do in each step, {since(one)}. That costs up to "
        f"{format_time(one.cost_us)} of a step of {format_time(step_us)} ({one.cost_us / step_us:.0%})."
    )
    details, locations = [], []
    if one.task is not None:
        task = recording.timed.plan.tasks.slice(one.task, 1).to_pylist()[0]
        details.append(
            f"it loses the most before: {task['func']} of {task['count']:,} {task['datatype']} "
            f"on communicator {task['comm']}"
        )
        details += [f"  {frame}" for frame in (task["stack"] or "").splitlines()[:_MAX_FRAMES]]
        locations.append(Location(**{name: task[name] for name in ("rank", "host", "pid", "file", "line")}))
    return Finding(
        rule="straggler",
        kind="slow",
        severity="warning",
        message=message,
        culprits=(one.rank,),
        details=tuple(details),
        locations=tuple(locations),
    )


def _slow_hosts(plan: Plan, stragglers: tuple[Straggler, ...]) -> list[Finding]:
    if len(stragglers) < 2:
        return []
    late = {one.rank for one in stragglers}
    hosts = plan.ranks["host"].to_pylist()
    healthy = {host for rank, host in enumerate(hosts) if rank not in late}
    if not (slow := sorted({one.host for one in stragglers if one.host} - healthy)):
        return []
    message = f"Every rank on {first_few(slow, _MAX_LISTED)} is late, so look at the host before its GPUs."
    return [Finding(rule="slow-host", kind="slow", severity="warning", message=message)]


def _slow_group(group: SlowGroup) -> Finding:
    hosts = f" on {first_few(group.hosts, 4)}" if group.hosts else ""
    message = (
        f"Transfers are slow in communicator {group.comm} ({name_ranks(group.ranks)}{hosts}). Its "
        f"{group.name} of {format_size(group.size_bytes)} takes {format_time(group.transfer_us)} after the "
        f"last rank has come, against {format_time(group.twins_transfer_us)} in communicators like it. That "
        f"adds up to {format_time(group.extra_us)} a step. Look at the links between those ranks."
    )
    return Finding(rule="slow-group", kind="slow", severity="warning", message=message, suspects=group.ranks)


def _suspects(found: Suspects) -> Finding:
    who, late, one = name_ranks(found.ranks).capitalize(), format_time(found.late_us), len(found.ranks) == 1
    if found.doubt == "occasional":
        message = (
            f"{who} took about {late} longer than the others in {plural(found.steps, 'step')}, as a rank "
            "does that logs or saves checkpoints. It is no straggler in the other steps."
        )
        return Finding(rule="occasionally-late", kind="slow", severity="note", message=message)
    return Finding(
        rule="slow-group" if found.doubt == "slow group" else "possible-straggler",
        kind="slow",
        severity="warning" if found.doubt == "slow group" else "note",
        message=f"{who} {'seems' if one else 'seem'} to lose {late} a step, {_DOUBTS[found.doubt]}.",
        suspects=found.ranks,
    )


def _assumptions(profile: JobProfile) -> dict[str, str]:
    """Messages by rule."""
    timed, steps, notes = profile.recording.timed, profile.steps, {}
    if not steps.repeats:
        notes["no-step"] = "The calls do not repeat, so the whole input counts as one step."
    if len(without := np.flatnonzero(~timed.has_times)):
        notes["missing-times"] = (
            f"The input has no times finer than a second for {name_ranks(without.tolist())}. A straggler "
            "among those cannot be seen, and waiting for it counts as "
            f"{'time between calls' if timed.basis == 'enqueue' else 'transfer'}."
        )
    if steps.clock_set_on:
        notes["clock-set"] = (
            f"Time {'runs backwards' if timed.set_back.any() else 'jumps forward'} on "
            f"{name_ranks(steps.clock_set_on)}, as when a clock is set. The figures come from "
            f"{plural(len(steps), 'step')} in which no clock jumped."
        )
    if timed.basis != "enqueue":
        return notes
    notes["no-durations"] = (
        "The input says when calls were enqueued, but not how long they ran. Transfers therefore count as "
        "time between calls, and a slow GPU shows only if it holds up its host. Profiler traces have "
        "durations, and so do dumps with TORCH_NCCL_ENABLE_TIMING=1."
    )
    clocks = profile.recording.clocks
    if np.isinf(clocks.error_us):
        notes["clocks"] = (
            "Nothing in the input aligns the clocks, so all hosts are assumed to have been on time in the "
            "first steps. A whole host that was late from the start cannot be named. Init lines with "
            "timestamps would align them: add INIT to NCCL_DEBUG_SUBSYS."
        )
    elif differ_us := np.ptp(clocks.offset_us[timed.has_times]):
        notes["clocks"] = (
            f"The clocks differ by up to {format_time(differ_us)}. They were aligned to within about "
            f"{format_time(clocks.error_us)}."
        )
    return notes
