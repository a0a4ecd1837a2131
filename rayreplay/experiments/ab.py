"""`rayreplay ab`: replays one plan with two settings in turn, on the same nodes and with fresh ranks."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rayreplay.errors import InputError, ReplayError
from rayreplay.experiments.settings import check_variables
from rayreplay.experiments.trials import Trial, TrialResult, TrialRunner
from rayreplay.model.options import Options
from rayreplay.model.plan import Plan
from rayreplay.rank.schedule import Schedule
from rayreplay.results import files
from rayreplay.results.comparison import Change, RunComparison, check_percentage, compare_runs
from rayreplay.results.differences import Difference, differences
from rayreplay.results.folder import Folder
from rayreplay.results.result import RunResult
from rayreplay.results.rounds import RoundTimes, looks, narrow_enough
from rayreplay.units import plural

_SIDES = ("A", "B")
_FAILURES = {"wrong_data": "delivered wrong data", "error": "ended in an error"}
_UNTIMED = Change(
    conclusion="inconclusive",
    **dict.fromkeys(("change_pct", "low_pct", "high_pct", "a_us", "b_us"), math.nan),
)
_NO_ROWS = pa.table({"share_pct": pa.array([], pa.float64()), "verdict": pa.array([], pa.string())})


@dataclass
class SideRuns:
    """How the runs of one side have gone."""

    runs: int = 0
    failures: int = 0
    shown: TrialResult | None = None
    """The first run that failed, or else the latest."""

    def add(self, run: TrialResult) -> None:
        self.shown = self.shown if self.failures else run
        self.runs += 1
        self.failures += run.status != "passed"


@dataclass
class Alternation:
    """The rounds of one comparison. They are kept here as they finish, so an interrupt loses none."""

    plan: Plan
    options: tuple[Options, Options]
    times: RoundTimes
    out: Folder | None = None
    sides: tuple[SideRuns, SideRuns] = field(default_factory=lambda: (SideRuns(), SideRuns()))
    _only_round: tuple[RunResult, RunResult] | None = None

    @property
    def failed(self) -> bool:
        return any(side.failures for side in self.sides)

    def run(self, runner: TrialRunner, enough: Callable[[RoundTimes], bool]) -> None:
        """Run A B, then B A, and so on, until the times are `enough` or the planned rounds are over.

        A failure gets one more round, which shows whether it repeats and whether the other side has it too.
        """
        times = self.times
        for number in range(1, times.planned + 1):
            last = self.failed
            runs = {side: self._run(runner, side, number) for side in ((0, 1) if number % 2 else (1, 0))}
            a, b = runs[0].result, runs[1].result
            if a.complete and b.complete:
                self._only_round = None if len(times) else (a, b)
                times.add(a.calls, b.calls)
                if a.info.step and b.info.step:
                    times.steps_us.append((a.info.step.replayed_us, b.info.step.replayed_us))
            runner.progress.say(f"Round {number} of at most {times.planned}: {self._news(runs)}")
            if last or (not self.failed and number in looks(times.planned) and enough(times)):
                return

    def comparison(self) -> RunComparison | None:
        """What the rounds so far show. None until each side has run."""
        run_a, run_b = (side.shown for side in self.sides)
        if run_a is None or run_b is None:
            return None
        a, b, times = run_a.result, run_b.result, self.times
        total, rows, drift_pct = _UNTIMED, _NO_ROWS, math.nan
        if len(times) > 1:
            total, rows, drift_pct = times.change(), times.rows(), times.drift_pct
        elif self._only_round:  # one round cannot measure drift, so it is assumed
            once = compare_runs(*self._only_round)
            total, rows, drift_pct = once.total, once.rows, once.drift_pct
        caveats = dict.fromkeys(result.info.caveat for result in (a, b) if result.info.caveat)
        return RunComparison(
            a=a,
            b=b,
            total=total,
            rows=rows,
            drift_pct=drift_pct,
            same_trace=True,
            differences=_differences(a, b, *self.options),
            warnings=[*self.failure_lines(), *_skipped(a), *caveats],
            rounds=len(times),
            step=times.step_change(),
        )

    def failure_lines(self) -> list[str]:
        return [
            f"{label} failed in {side.failures} of {plural(side.runs, 'run')}. "
            f"It {_failure(side.shown)}: {side.shown.message}"
            for label, side in zip(_SIDES, self.sides, strict=True)
            if side.failures and side.shown
        ]

    def _run(self, runner: TrialRunner, side: int, number: int) -> TrialResult:
        run = runner.run(Trial(self.plan, self.options[side]))
        if self.out:
            folder = Folder(self.out.describe(f"{_SIDES[side].lower()}-{number:02}"))
            folder.create()
            files.begin(folder, run.result)
            files.end(folder, run.result)
            run = dataclasses.replace(run, result=dataclasses.replace(run.result, folder=folder.location))
        self.sides[side].add(run)
        return run

    def _news(self, runs: dict[int, TrialResult]) -> str:
        failed = [f"{_SIDES[side]} {_failure(run)}" for side, run in runs.items() if run.status != "passed"]
        if failed:
            return " and ".join(sorted(failed))
        a_us, b_us = np.array([self.times.a_us[-1], self.times.b_us[-1]]) @ self.times.calls
        return f"B took {b_us / a_us - 1:+.1%} time against A"


def _failure(run: TrialResult) -> str:
    return _FAILURES.get(run.status, run.status)


def _skipped(result: RunResult) -> list[str]:
    count = plural(result.skipped, "group call")
    return [f"Left out, because they cannot be replayed: {count}."] if result.skipped else []


def _differences(a: RunResult, b: RunResult, for_a: Options, for_b: Options) -> list[Difference]:
    """What was asked for, and what the ranks reported. Ranks that made no call may have reported nothing."""
    values = {name: (for_a.env.get(name), for_b.env.get(name)) for name in for_a.env | for_b.env}
    values["option library"] = for_a.library, for_b.library
    asked = [Difference(name, *pair) for name, pair in values.items() if pair[0] != pair[1]]
    reported = differences(a, b) if len(a.calls) and len(b.calls) else []
    return reported + [one for one in asked if one.what not in {other.what for other in reported}]


def side_options(options: Options, env: object, library: object) -> Options:
    """The shared options with one side's own variables and library."""
    own = Options().updated({"env": env}).env
    chosen = options.library if library is None else library
    changed = options.updated({"env": {**options.env, **own}, "library": chosen})
    check_variables(changed.env)
    return changed


def check_replayable(plan: Plan, options: Options) -> None:
    if not len(Schedule(plan, include_faulty=options.include_faulty).calls):
        raise InputError("none of the chosen calls can be replayed: `rayreplay check` says why")


def run_ab(
    plan: Plan,
    a: Options,
    b: Options,
    *,
    rounds: int,
    precision_pct: float,
    fail_over_pct: float,
    out: str | os.PathLike[str] | None,
) -> tuple[RunComparison, BaseException | None]:
    """Compare B with A on a plan from `apply_options`. Also returns what ended it early, if anything did."""
    if not isinstance(rounds, int) or rounds < 2:
        raise InputError(f"rounds must be a whole number of 2 or more, not {rounds!r}")
    check_percentage("precision", precision_pct)
    check_percentage("fail_over", fail_over_pct)
    check_replayable(plan, a)
    folder = None if out is None else Folder(out)
    if folder and "a-01" in folder.names():
        raise InputError(f"{folder.location} already holds the runs of a comparison: name a new folder")

    alternation = Alternation(plan, (a, b), RoundTimes(rounds), folder)
    # With `--backend auto`, a library on either side asks for GPUs.
    with (
        folder.claimed() if folder else contextlib.nullcontext(),
        TrialRunner(b if b.library else a) as runner,
    ):
        runner.reserve(plan)
        alternation.run(runner, lambda times: narrow_enough(times.change(), precision_pct, fail_over_pct))
    comparison, failure = alternation.comparison(), runner.failure
    if comparison is None:
        raise failure or ReplayError("no round finished")
    if failure:
        cause = str(failure) or "interrupted"
        comparison.warnings.insert(0, f"Stopped after {plural(len(alternation.times), 'round')}: {cause}")
    return comparison, failure
