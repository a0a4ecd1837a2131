"""Is run B slower than run A? The method and its assumptions are in docs/compare.md."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from rayreplay.columns.grouped import label_rows
from rayreplay.columns.tables import array
from rayreplay.errors import InputError
from rayreplay.results.differences import Difference, differences, warnings
from rayreplay.results.intervals import TrimmedMeans, sampling_error, student_t, trimmed_means
from rayreplay.results.result import RunResult
from rayreplay.results.tables import by_name_and_size

Conclusion = Literal["slower", "faster", "no detectable change", "inconclusive"]

GPU_DRIFT_PCT = 5.0
REHEARSAL_DRIFT_PCT = 50.0
TIMER_US = 0.5
"""The resolution of GPU events."""
ALPHA = 0.05
KIND_KEYS = ("name", "nranks", "size_bytes", "datatype", "comm")


@dataclass(frozen=True, kw_only=True)
class Change:
    """B's time against A's. A positive percentage means that B is slower."""

    conclusion: Conclusion
    change_pct: float
    low_pct: float
    high_pct: float
    a_us: float
    b_us: float


@dataclass(frozen=True, kw_only=True)
class RunComparison:
    """Run B against the reference run A: the change in total, and in `rows` for each kind of call."""

    a: RunResult
    b: RunResult
    total: Change
    rows: pa.Table
    drift_pct: float
    same_trace: bool
    differences: list[Difference]
    warnings: list[str]
    rounds: int | None = None
    """How many rounds `ab` timed. From two on, `drift_pct` is measured. With none, the figures are NaN."""
    step: Change | None = None
    """The change in the step's time, if both sides are paced replays of one trace."""

    @property
    def failed_sides(self) -> str:
        """`A`, `B`, `AB` or nothing: which did not finish, crashed or delivered wrong data."""
        runs = {"A": self.a, "B": self.b}
        return "".join(side for side, run in runs.items() if not run.complete or run.crashed or run.failed)

    @property
    def failure(self) -> str | None:
        """What went wrong in B and not in A, whatever their speed."""
        if self.b.failed and not self.a.failed:
            return "B delivered wrong data and A did not"
        if self.b.crashed and not self.a.crashed:
            return "a rank crashed in B and none in A"
        if self.b.stuck and not self.a.stuck:
            return "B hung and A did not"
        return "B ended in an error and A finished" if self.b.ended_in_error and self.a.complete else None

    def regressed(self, over_pct: float) -> bool:
        """B alone failed, or is detectably slower by over `over_pct`. `inconclusive` is no regression."""
        check_percentage("fail_over", over_pct)
        return bool(self.failure) or (self.total.conclusion == "slower" and self.total.change_pct > over_pct)


def compare_runs(a: RunResult, b: RunResult, drift_pct: float | None = None) -> RunComparison:
    """Compare B with the reference A, allowing for equal runs to differ by `drift_pct`."""
    if drift_pct is None:
        drift_pct = REHEARSAL_DRIFT_PCT if a.info.caveat or b.info.caveat else GPU_DRIFT_PCT
    check_percentage("drift", drift_pct)
    for label, result in (("A", a), ("B", b)):
        if not len(result.calls):
            why = (
                ", which hung"
                if result.stuck
                else ", which ended in an error"
                if result.ended_in_error
                else ""
            )
            raise InputError(
                f"nothing to compare: no call finished in {label} ({result.folder or 'unsaved'}){why}"
            )
    same_trace = a.info.trace.fingerprint == b.info.trace.fingerprint
    # Two traces number their communicators independently.
    kinds, labels_a, labels_b = shared_kinds(a.calls, b.calls, KIND_KEYS if same_trace else KIND_KEYS[:-1])
    if not len(kinds):
        raise InputError(
            "nothing to compare: the two results have no collective of the same size, type and number of "
            "ranks in common. Replay the same trace, with the same --calls and --max-bytes, in both runs"
        )
    in_a, in_b = trimmed_means(a.calls, labels_a), trimmed_means(b.calls, labels_b)
    _, distinct = np.unique(array(a.calls, "call"), return_index=True)
    calls = np.bincount(labels_a[distinct] + 1, minlength=len(kinds) + 1)[1:]
    drift = math.log1p(drift_pct / 100)
    return RunComparison(
        a=a,
        b=b,
        total=total_change(in_a, in_b, calls, drift),
        rows=changes_by_kind(kinds, in_a, in_b, calls, drift),
        drift_pct=drift_pct,
        same_trace=same_trace,
        differences=differences(a, b),
        warnings=warnings(a, b, same_trace, labels_a >= 0, labels_b >= 0),
        step=_step_change(a, b, drift) if same_trace else None,
    )


def _step_change(a: RunResult, b: RunResult, drift: float) -> Change | None:
    if not (a.info.step and b.info.step):
        return None
    found = conclude(*np.array([a.info.step.replayed_us, b.info.step.replayed_us, 0, drift]))
    return Change(**{name: value.item() for name, value in found.items()})


def check_percentage(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a percentage of 0 or more, not {value!r}")


def shared_kinds(a: pa.Table, b: pa.Table, keys: tuple[str, ...]) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    """The kinds of call that both runs made, and for each row of A and of B the index of its kind, or -1."""
    both = pa.concat_tables([a.select(KIND_KEYS), b.select(KIND_KEYS)]).unify_dictionaries()
    labels, first = label_rows(both, keys)
    shared = np.intersect1d(labels[: len(a)], labels[len(a) :])
    renumbered = np.full(len(first), -1)
    renumbered[shared] = np.arange(len(shared))
    kinds = both.take(first[shared])
    if "comm" not in keys:
        kinds = kinds.drop_columns("comm").append_column("comm", pa.nulls(len(kinds), pa.int32()))
    return kinds, renumbered[labels[: len(a)]], renumbered[labels[len(a) :]]


def conclude(
    a_us: np.ndarray, b_us: np.ndarray, noise: np.ndarray, allowance: np.ndarray
) -> dict[str, np.ndarray]:
    """The fields of `Change`. `noise` and `allowance` are half-widths of an interval for log(B / A).

    `noise` is the sampling error, which more repetitions reduce. `allowance` is the assumed drift between
    runs, which they do not. With no change found, noise of 20% beside drift of 5% is `inconclusive`.
    """
    change, margin = np.log(b_us / a_us), np.hypot(noise, allowance)
    unsure = noise > np.maximum(allowance, math.log1p(GPU_DRIFT_PCT / 100))
    conclusion = np.select(
        [change > margin, change < -margin, unsure],
        ["slower", "faster", "inconclusive"],
        "no detectable change",
    )
    ends = {"change_pct": change, "low_pct": change - margin, "high_pct": change + margin}
    percentages = {name: 100 * np.expm1(np.minimum(end, 20)) for name, end in ends.items()}
    return {"a_us": a_us, "b_us": b_us, **percentages, "conclusion": conclusion}


def _noise(a: tuple[np.ndarray, np.ndarray], b: tuple[np.ndarray, np.ndarray], alpha: float) -> np.ndarray:
    """Welch's half-width from two variances, each with its degrees of freedom."""
    variance = a[0] + b[0]
    dof = variance**2 / np.maximum(a[0] ** 2 / a[1] + b[0] ** 2 / b[1], 1e-300)
    return student_t(alpha, np.maximum(dof, 2)) * np.sqrt(variance)


def total_change(a: TrimmedMeans, b: TrimmedMeans, calls: np.ndarray, drift: float) -> Change:
    a_us, b_us = calls @ a.time_us, calls @ b.time_us
    noise = _noise(sampling_error(a, calls), sampling_error(b, calls), ALPHA)
    allowance = np.maximum(drift, np.log1p(TIMER_US * calls.sum() / min(a_us, b_us)))
    return Change(**{name: value.item() for name, value in conclude(a_us, b_us, noise, allowance).items()})


def changes_by_kind(
    kinds: pa.Table, a: TrimmedMeans, b: TrimmedMeans, calls: np.ndarray, drift: float
) -> pa.Table:
    """A row for each kind. Without Bonferroni's correction, one in twenty would show a change by chance."""
    alpha = ALPHA / len(kinds)
    noise = _noise((a.variance, a.dof), (b.variance, b.dof), alpha)
    widened = drift * student_t(alpha, 1e6) / student_t(ALPHA, 1e6)
    allowance = np.maximum(widened, np.log1p(TIMER_US / np.minimum(a.time_us, b.time_us)))
    return kind_rows(kinds, calls, conclude(a.time_us, b.time_us, noise, allowance))


def kind_rows(kinds: pa.Table, calls: np.ndarray, changes: dict[str, np.ndarray]) -> pa.Table:
    """The `rows` of a comparison, from what `conclude` gave for each kind."""
    table = pa.table(
        {
            **{name: kinds[name] for name in KIND_KEYS},
            "calls": calls,
            "share_pct": 100 * calls * changes["a_us"] / (calls @ changes["a_us"]),
            **changes,
        }
    )
    return table.rename_columns({"conclusion": "verdict"}).take(by_name_and_size(table))  # its public name
