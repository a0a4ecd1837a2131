"""Compares two recordings of a job, or a recording and a replay, and says where in a step they differ."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import pair
from rayreplay.columns.tables import array, replace
from rayreplay.errors import InputError
from rayreplay.profiling.job_profile import JobProfile
from rayreplay.results.comparison import (
    GPU_DRIFT_PCT,
    KIND_KEYS,
    REHEARSAL_DRIFT_PCT,
    Change,
    changes_by_kind,
    check_percentage,
    shared_kinds,
    total_change,
)
from rayreplay.results.intervals import trimmed_means
from rayreplay.results.result import RunResult
from rayreplay.results.tables import call_starts

Recorded = JobProfile | RunResult
Parts = dict[str, float | None]


@dataclass(frozen=True, kw_only=True)
class RecordingComparison:
    """B against the reference A, of which at least one is a recording."""

    a: Recorded
    b: Recorded
    whole_steps: bool
    """`total` is a step's time. Otherwise it is a step's time in calls, since the replay had no gaps."""
    total: Change
    parts: dict[str, tuple[float | None, float | None]]
    """`transfers`, `waiting` and `between`: a step's time in each, in A and in B, where that is known."""
    rows: pa.Table
    """Transfer times by kind of call. Empty unless both sides have durations."""
    drift_pct: float
    warnings: list[str]

    @property
    def change_in(self) -> str | None:
        """The part that accounts for the most of the change, if there is a change."""
        sign = {"slower": 1, "faster": -1}.get(self.total.conclusion)
        changes = {name: b - a for name, (a, b) in self.parts.items() if a is not None and b is not None}
        return max(changes, key=lambda name: sign * changes[name]) if sign else None

    def regressed(self, over_pct: float) -> bool:
        check_percentage("fail_over", over_pct)
        return self.total.conclusion == "slower" and self.total.change_pct > over_pct


def compare_recordings(a: Recorded, b: Recorded, drift_pct: float | None = None) -> RecordingComparison:
    """At least one side must be a recording."""
    replay = next((side for side in (a, b) if isinstance(side, RunResult)), None)
    recording = next(side for side in (a, b) if isinstance(side, JobProfile))
    if drift_pct is None:
        drift_pct = REHEARSAL_DRIFT_PCT if replay and replay.info.caveat else GPU_DRIFT_PCT
    check_percentage("drift", drift_pct)
    if replay and not len(replay.calls):
        raise InputError(f"nothing to compare: no call finished in {replay.folder or 'the replay'}")
    sides = [side if isinstance(side, JobProfile) else _as_recording(side, recording) for side in (a, b)]
    calls_a, calls_b = map(_calls, sides)
    kinds, *labels = shared_kinds(calls_a, calls_b, KIND_KEYS[:-1])
    if not len(kinds):
        raise InputError(
            "nothing to compare: A and B have no collective of the same size, type and number of ranks in "
            "common. Give two recordings of one job, or a recording and a replay of it at its own size"
        )
    drift = math.log1p(drift_pct / 100)
    counts = np.bincount(labels[0] + 1, minlength=len(kinds) + 1)[1:]
    transfers = [
        trimmed_means(_timed(calls, array(calls, "transfer_us", 0.0)), own)
        for calls, own in zip((calls_a, calls_b), labels, strict=True)
    ]
    measured = not (calls_a["transfer_us"].null_count or calls_b["transfer_us"].null_count)
    rows = changes_by_kind(kinds, transfers[0], transfers[1], counts, drift)
    first, second = sides
    if isinstance(first, JobProfile) and isinstance(second, JobProfile):
        whole_steps, (total, parts) = True, _compare_steps(first, second, drift)
    else:
        whole_steps, (total, parts) = False, _compare_calls(recording, sides, labels, drift)
    return RecordingComparison(
        a=a,
        b=b,
        whole_steps=whole_steps,
        total=total,
        parts={name: (parts[0][name], parts[1][name]) for name in parts[0]},
        rows=rows if measured else rows.slice(0, 0),
        drift_pct=drift_pct,
        warnings=_warnings(sides, labels, measured)
        + ([replay.info.caveat] if replay and replay.info.caveat else []),
    )


def _as_recording(replay: RunResult, recording: JobProfile) -> Recorded:
    """A paced replay of the recording as the same job with other times. Any other replay stays as it is."""
    plan, replayed = recording.plan, replay.group_calls
    listed = array(replayed, "call")
    if replay.info.mode != "paced" or replay.info.trace.world != len(plan.ranks):
        return replay
    if listed.max() >= len(plan.group_calls) or not np.array_equal(
        array(plan.group_calls, "size_bytes")[listed], array(replayed, "size_bytes")
    ):
        return replay
    ranks = replay.ranks.filter(array(replay.ranks, "repeat") == (replay.repetitions - 1) // 2)
    keys = pair(*(np.append(array(ranks, name), array(plan.tasks, name)) for name in ("call", "rank")))
    stored, wanted = keys[: len(ranks)], keys[len(ranks) :]
    row = np.minimum(np.searchsorted(stored, wanted), len(ranks) - 1)
    missing = stored[row] != wanted
    start_us, time_us = (pa.array(array(ranks, name)[row], mask=missing) for name in ("start_us", "time_us"))
    tasks = replace(plan.tasks, time_us=None, start_us=start_us, recorded_us=time_us, completed_us=None)
    return JobProfile(dataclasses.replace(plan, tasks=tasks))


def _calls(side: Recorded) -> pa.Table:
    """A row for each call of the whole steps, or of each repetition, with its transfer and its mean wait."""
    if isinstance(side, JobProfile):
        calls = side.calls.filter(side.calls["step"].is_valid())
        return calls.append_column("repeat", calls["step"])
    starts, transfer_us = call_starts(side.ranks), array(side.calls, "min_time_us")
    mean_us = np.add.reduceat(array(side.ranks, "time_us"), starts) / np.diff(starts, append=len(side.ranks))
    columns = {name: side.calls[name] for name in (*KIND_KEYS, "repeat")}
    return pa.table(columns | {"transfer_us": transfer_us, "wait_us": mean_us - transfer_us})


def _timed(calls: pa.Table, times_us: np.ndarray) -> pa.Table:
    """The two columns that `trimmed_means` reads."""
    return pa.table({"time_us": times_us, "repeat": calls["repeat"]})


def _compare_steps(a: JobProfile, b: JobProfile, drift: float) -> tuple[Change, list[Parts]]:
    means, parts = [], [a.breakdown.usual(), b.breakdown.usual()]
    for side, own in zip((a, b), parts, strict=True):
        steps = pa.table({"time_us": side.steps.times_us, "repeat": np.arange(len(side.steps))})
        means.append(trimmed_means(steps, np.zeros(len(steps), np.int64)))
        if "enqueue" in (a.basis, b.basis):  # One side cannot tell transfers from the time between calls.
            own |= {"between": (own["between"] or 0) + (own["transfers"] or 0), "transfers": None}
    return total_change(means[0], means[1], np.ones(1), drift), parts


def _compare_calls(
    recording: JobProfile, sides: list[Recorded], labels: list[np.ndarray], drift: float
) -> tuple[Change, list[Parts]]:
    """Each kind of call counts as often as the recording's average rank makes it in a step."""
    tables, job = [_calls(side) for side in sides], sides.index(recording)
    counts = np.bincount(labels[job] + 1, array(tables[job], "ranks"))[1:]
    weights = counts / (recording.timed_ranks * len(recording.steps))
    replayed = tables[1 - job]
    replayed_us = trimmed_means(_timed(replayed, array(replayed, "transfer_us")), labels[1 - job]).time_us
    means, parts = [], []
    for calls, own in zip(tables, labels, strict=True):
        known = not calls["transfer_us"].null_count
        transfer_us = array(calls, "transfer_us") if known else replayed_us[own]
        means.append(trimmed_means(_timed(calls, transfer_us + array(calls, "wait_us")), own))
        all_us = float(weights @ means[-1].time_us)
        wire_us = min(float(weights @ trimmed_means(_timed(calls, transfer_us), own).time_us), all_us)
        found: Parts = {"transfers": wire_us if known else None, "waiting": all_us - wire_us, "between": None}
        parts.append(found)
    return total_change(means[0], means[1], weights, drift), parts


def _warnings(sides: list[Recorded], labels: list[np.ndarray], measured: bool) -> list[str]:
    lines = []
    profiles = [side for side in sides if isinstance(side, JobProfile)]
    for name, side, own in zip("AB", sides, labels, strict=True):
        if (own < 0).any():
            lines.append(
                f"{(own < 0).mean():.0%} of the calls in {name} are of a kind that the other never makes."
            )
        if isinstance(side, JobProfile) and not side.steps.repeats:
            lines.append(f"The calls in {name} do not repeat, so all of it counts as one step.")
    if len(profiles) == 1:
        lines.append("The replay left out the time between the calls. `run --mode paced` keeps it.")
    elif len(sizes := {len(side.plan.ranks) for side in profiles}) > 1:
        lines.append(f"The jobs have different numbers of ranks: {min(sizes):,} and {max(sizes):,}.")
    if not measured:
        effect = "count as time between the calls" if profiles[1:] else "are assumed to equal the replay's"
        lines.append(f"A recording without durations does not show its transfers, so they {effect}.")
    return lines
