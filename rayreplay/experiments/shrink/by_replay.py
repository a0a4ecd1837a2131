"""Shrinks a trace while a replay still hangs, crashes or gives wrong data. Every candidate is a trial."""

import dataclasses
import re

from rayreplay.columns.tables import array, text_in
from rayreplay.diagnose.plan import build_plan
from rayreplay.errors import InputError, ReplayError
from rayreplay.experiments.selection import apply_options
from rayreplay.experiments.shrink.candidates import SearchSpace, size_of
from rayreplay.experiments.shrink.outcome import ReplayFault, Smallest
from rayreplay.experiments.shrink.search import Candidate
from rayreplay.experiments.trials import Trial, TrialResult, TrialRunner
from rayreplay.model.options import Options
from rayreplay.model.plan import Plan
from rayreplay.results.schema import FAULTY
from rayreplay.transform.pacing import with_pace
from rayreplay.transform.subset import subset
from rayreplay.units import plural

_REPEATS_PER_TRY = 3
"""The written command repeats more often than the search did, since a vendor may run it only once."""


def shrink_by_replay(read: Plan, options: Options, tries: int) -> Smallest:
    plan = apply_options(read, options)
    runs = array(plan.group_calls, "skipped") < 0
    if options.include_faulty:
        runs |= text_in(plan.group_calls, "skipped", *FAULTY)
    if not runs.any():
        raise InputError("no group call of the trace can be replayed: `rayreplay check` says why")
    # Without the calls that do not run, a trial of the whole plan numbers its calls as the candidates do.
    plan = build_plan(subset(plan, range(len(plan.ranks)), array(plan.group_calls, "call")[runs]))
    candidates = SearchSpace(plan, array(plan.group_calls, "call"))
    final = dataclasses.replace(options, repeat=_REPEATS_PER_TRY * tries)

    replays, reproduced = _Replays(TrialRunner(options), candidates, tries), None
    with replays.runner as runner:
        runner.progress.say(f"Replaying {size_of(plan)}, to see how it fails")
        runner.reserve(plan)
        if not replays.fails(candidates.whole):
            raise InputError(_nothing_to_shrink(read, options, tries))
        assert replays.latest is not None
        runner.progress.say(f"Keeping: {replays.latest.message}")
        candidates.search(candidates.whole, replays.fails, replays.likely_calls, runner.progress.say)
        runner.progress.say("Replaying the result once more, on new ranks")
        smallest = build_plan(candidates.job(candidates.best))
        # The written command will work out the pace anew, from the times of the calls that are left.
        again = runner.run(Trial(with_pace(smallest) if options.mode == "paced" else smallest, final))
        reproduced = again.status == replays.latest.status
    if replays.latest is None:
        assert runner.failure is not None
        raise runner.failure
    trial = replays.latest
    fault = ReplayFault(
        status=trial.status,
        message=trial.message,
        call=_call_in(trial),
        info=trial.result.info,
        options=final,
    )
    best = candidates.best
    return Smallest(
        job=candidates.job(best), ranks=best.ranks, fault=fault, reproduced=reproduced, failure=runner.failure
    )


class _Replays:
    """Decides whether a candidate fails in the way in which the whole trace did."""

    def __init__(self, runner: TrialRunner, candidates: SearchSpace, tries: int) -> None:
        self.runner, self._candidates, self._tries = runner, candidates, tries
        self.latest: TrialResult | None = None
        """The trial of the last candidate that failed."""
        self.likely_calls: tuple[int, ...] = ()
        """The group call in which the whole trace failed, if the failure names one."""

    def fails(self, candidate: Candidate) -> bool:
        plan, whole = self._candidates.plan(candidate), self._candidates.whole
        if plan is None:
            return False
        # A candidate is repeated on one set of new ranks, as the written command will be. A fault may also
        # depend on how the ranks started. So the two candidates that are expected to fail, the whole trace
        # and the call that failed in it, get a new start for each try. Their first try is the cheapest.
        repeats = [self._tries]
        if candidate in (whole, whole._replace(calls=self.likely_calls)):
            repeats = [1, self._tries, *[1] * self._tries][: self._tries]
        for repeat in repeats:
            trial = self.runner.run(Trial(plan, dataclasses.replace(self.runner.options, repeat=repeat)))
            if self.latest is None and trial.status == "error":
                raise ReplayError(trial.message)
            if self.latest is None and trial.status != "passed":
                self.likely_calls = () if (call := _call_in(trial)) is None else (call,)
            elif self.latest is None or trial.status != self.latest.status:
                continue
            self.latest = trial
            return True
        return False


def _call_in(trial: TrialResult) -> int | None:
    """The messages on wrong data, hangs and crashes all say `group call 12`, unless set-up failed."""
    named = re.search(r"[Gg]roup call (\d+)", trial.message)
    return int(named[1]) if named else None


def _nothing_to_shrink(plan: Plan, options: Options, tries: int) -> str:
    advice = "Raise --tries, set the job's variables with --env, or try --mode overlap"
    if not options.include_faulty and text_in(plan.group_calls, "skipped", *FAULTY).any():
        advice = "Its faulty calls were left out: add --include-faulty, or drop --replay"
    return f"there is nothing to shrink, since the replay passed {plural(tries, 'time')}. {advice}"
