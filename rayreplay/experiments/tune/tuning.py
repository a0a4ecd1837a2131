"""The course of `tune`: replay the trace, search, confirm with `ab`, and store what is shown to be faster."""

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Callable
from time import monotonic

import numpy as np

from rayreplay.cluster import environment
from rayreplay.cluster.node_folder import NodeFolder
from rayreplay.errors import InputError, ReplayError
from rayreplay.experiments.ab import Alternation
from rayreplay.experiments.settings import check_variables
from rayreplay.experiments.trials import Trial, TrialRunner
from rayreplay.experiments.tune.choices import Choice
from rayreplay.experiments.tune.kinds import TunableKind, find_kinds, tunable_calls, worth_tuning
from rayreplay.experiments.tune.measure import KindTimer
from rayreplay.experiments.tune.result import KindResult, TuneResult, check_no_tuning
from rayreplay.experiments.tune.search import CandidateSearch
from rayreplay.model.options import Options
from rayreplay.model.plan import Plan
from rayreplay.results.comparison import Change
from rayreplay.results.folder import Folder
from rayreplay.results.rounds import PRECISION_PCT, ROUNDS, RoundTimes, narrow_enough
from rayreplay.units import plural

# The share of the budget by which each stage must end. What one leaves unused goes to the next.
_ALGORITHMS_END, _CHANNELS_END, _VARIABLES_END, _TUNER_FILE_END = 0.45, 0.55, 0.6, 0.85
_FEWEST_STARTS = 4  # to see the tuner load, then for the defaults and two candidates
_FORCING = ("NCCL_ALGO", "NCCL_PROTO", "RCCL_OVERRIDE_ALGO", "RCCL_OVERRIDE_PROTO", "NCCL_TUNER_CONFIG_FILE")


def run_tune(
    plan: Plan, options: Options, *, budget_s: float, out: str | os.PathLike[str] | None
) -> tuple[TuneResult, BaseException | None]:
    """Tune for a plan from `apply_options`. Also returns what ended it early, if anything did."""
    _refuse_useless(plan, options, budget_s)
    folder = None if out is None else Folder(out)
    if folder:
        check_no_tuning(folder)
    with folder.claimed() if folder else contextlib.nullcontext():
        with TrialRunner(options) as runner:
            runner.reserve(plan)
            course = _TuneRun(runner, plan, budget_s)
            course.run()
        if runner.failure and not course.result.kinds:
            raise runner.failure
        result = course.finish(runner.failure)
        if folder:
            result.save(folder)
    return result, runner.failure


def _refuse_useless(plan: Plan, options: Options, budget_s: object) -> None:
    if not isinstance(budget_s, numbers.Real) or not 0 < float(budget_s) < math.inf:
        raise InputError(f"budget must be a number of seconds above 0, not {budget_s!r}")
    if not options.validate:
        raise InputError("tune checks the data of every candidate: leave out validate=False")
    check_variables(options.env)
    variables = environment.forwarded(options.env, share_gpu=options.share_gpu)
    if forced := [name for name in _FORCING if name in variables]:
        raise InputError(f"{forced[0]} is set, and tune starts from the library's own choices: unset it")
    if not tunable_calls(plan).any():
        raise InputError(
            "there is nothing to tune: only AllReduce, AllGather, ReduceScatter, Broadcast and Reduce on two "
            "or more ranks have algorithms to choose from, and no such call can be replayed"
        )


class _TuneRun:
    def __init__(self, runner: TrialRunner, plan: Plan, budget_s: float) -> None:
        self.result = TuneResult()
        self._runner, self._plan, self._budget_s = runner, plan, budget_s
        self._say, self._warn = runner.progress.say, self.result.warnings.append
        self._began = monotonic()
        self._start_s = self._execution_s = 0.0
        self._search: CandidateSearch | None = None
        self._rules: dict[TunableKind, Choice] = {}
        self._variables: dict[str, str] = {}
        self._with_rules: Alternation | None = None
        self._with_variables: Alternation | None = None

    def run(self) -> None:
        runner = self._runner
        self._say("Replaying the trace with the library's defaults")
        first = runner.run(Trial(self._plan, runner.options))
        if first.status != "passed":
            raise ReplayError(f"the trace fails with the library's defaults: {first.message}")
        info, kinds = first.result.info, find_kinds(self._plan, first.result)
        self._execution_s = info.execution_s
        self.result.kinds = [KindResult(kind=kind) for kind in worth_tuning(kinds) or kinds[:1]]
        if info.backend == "cpu":
            self._warn("The cpu backend is a rehearsal. It has no algorithms, so nothing was searched.")
            return
        if info.caveat:
            self._warn(info.caveat)
        if not self._budget_suffices():
            return
        with NodeFolder(runner.nodes, runner.options.setup_timeout) as folder:
            timer = KindTimer(runner, folder, self._plan, [one.kind for one in self.result.kinds])
            before = monotonic()
            timer.read_defaults()
            self._start_s = monotonic() - before  # the very first start may also have compiled kernels
            if not timer.defaults:
                self._warn(
                    "The library's log names no algorithm for these calls, so it cannot show that a "
                    "candidate is used. That takes NCCL 2.20 or ROCm 6.2, and calls that reach the tuner."
                )
            elif self._budget_suffices():
                timer.find_tuner(rccl="rccl" in info.versions)
                collnet = info.environment.get("NCCL_COLLNET_ENABLE", "0") != "0"
                self._search = CandidateSearch(timer, collnet=collnet)
                self._search_and_confirm(self._search, kinds)

    def finish(self, failure: BaseException | None) -> TuneResult:
        """Judge whatever has been measured, also if `failure` cut the run short."""
        result, search = self.result, self._search
        result.used_s = monotonic() - self._began
        if failure:
            result.warnings.insert(0, f"Stopped early: {str(failure) or 'interrupted'}")
        if search:
            self._describe(search)
            judged = [self._judge_rules(), self._judge_variables()]
            result.thorough = not failure and search.algorithms.finished_rounds > 0 and all(judged)
            if not (failure or search.algorithms.finished_rounds):
                self._warn("The budget ran out before every candidate had been tried: raise --budget.")
        return result

    def _search_and_confirm(self, search: CandidateSearch, kinds: list[TunableKind]) -> None:
        timer = search.timer
        share_pct = sum(kind.share_pct for kind in timer.defaults)
        self._say(
            f"Trying algorithms and protocols for {plural(len(timer.defaults), 'kind')} of call, "
            f"which take {share_pct:.0f}% of the time"
        )
        search.race_algorithms(self._until(_ALGORITHMS_END))
        if timer.tuner is not None:
            self._say("Trying numbers of channels")
            search.race_channels(self._until(_CHANNELS_END))
            self._rules = {kind: best for kind in timer.defaults if (best := search.best(kind))}
        self._say("Trying variables for all calls at once")
        self._variables = search.race_variables(kinds, self._until(_VARIABLES_END))
        if self._rules:
            # With little time left, it all goes to the tuner file.
            shared = self._variables and self._left_s(_TUNER_FILE_END) >= 3 * self._two_rounds_s
            end = _TUNER_FILE_END if shared else 1.0
            self._with_rules = self._against_defaults(timer.file_variables(self._rules), end)
            self._confirm(
                self._with_rules,
                f"the tuner file, with {plural(len(self._rules), 'rule')}",
                list(self._rules),
            )
        if self._variables:
            self._with_variables = self._against_defaults(self._variables, 1.0)
            self._confirm(self._with_variables, "the variables", [])

    @property
    def _two_rounds_s(self) -> float:
        """How long the shortest confirmation takes. It is four replays of the whole trace."""
        return 4 * (self._start_s + self._execution_s)

    def _budget_suffices(self) -> bool:
        """Whether there is time to try a few candidates and confirm one. Otherwise it warns."""
        needed_s = monotonic() - self._began + _FEWEST_STARTS * self._start_s + self._two_rounds_s
        if needed_s > self._budget_s:
            self._warn(
                f"Even the shortest search would take over {needed_s:.0f} s: raise --budget, or replay less "
                "with --calls or --repeat."
            )
        return needed_s <= self._budget_s

    def _until(self, end: float) -> Callable[[], bool]:
        """Whether another measurement fits in this share of the budget, and leaves time to confirm it."""
        return lambda: min(self._left_s(end), self._left_s(1.0) - self._two_rounds_s) >= self._start_s

    def _left_s(self, end: float) -> float:
        return self._began + end * self._budget_s - monotonic()

    def _against_defaults(self, variables: dict[str, str], end: float) -> Alternation:
        defaults = self._runner.options
        changed = dataclasses.replace(defaults, env={**defaults.env, **variables})
        rounds = 2 * max(int(self._left_s(end) / self._two_rounds_s), 0)
        return Alternation(self._plan, (defaults, changed), RoundTimes(min(rounds, ROUNDS)))

    def _confirm(self, alternation: Alternation, what: str, kinds: list[TunableKind]) -> None:
        def enough(times: RoundTimes) -> bool:
            changes = [times.change(), *_kind_changes(times, kinds)]
            return self._left_s(1.0) < self._two_rounds_s or all(map(_decided, changes))

        if alternation.times.planned:
            self._say(f"Comparing the defaults (A) with {what} (B), on the whole trace")
            alternation.run(self._runner, enough)

    def _describe(self, search: CandidateSearch) -> None:
        result, timer = self.result, search.timer
        result.plugin, result.needs_plugin = timer.plugin, bool(timer.tuner)
        for one in result.kinds:
            if one.kind in timer.defaults:
                one.default = str(timer.defaults[one.kind])
                one.ratios, one.best = search.ratios(one.kind), search.best(one.kind)
                one.rejected = {
                    choice: why for (kind, choice), why in timer.rejected.items() if kind is one.kind
                }
            else:
                self._warn(f"{one.kind} was not searched: the library's log names no algorithm for it.")
        for choice, fault in timer.faulty.items():
            self._warn(f"Never use {choice} here: it {fault}.")
        if timer.tuner is None:
            why = (
                "did not load the tuner plugin"
                if timer.plugin
                else "needs a tuner plugin, and there is no `cc`"
            )
            where = "" if timer.plugin else " on this machine or the first node to build it"
            self._warn(f"The library {why}{where}. Only variables were tried, and no tuner file is written.")

    def _judge_rules(self) -> bool:
        """Keep the rules whose gain is shown. False if there was a gain that could not be judged."""
        if not self._rules:
            return not any(one.best for one in self.result.kinds)
        if (times := self._confirmed(self._with_rules, "tuner file")) is None:
            return False
        changes = dict(zip(self._rules, _kind_changes(times, list(self._rules)), strict=True))
        kept = [kind for kind, change in changes.items() if change.conclusion == "faster"]
        # The calls of a rule that is dropped will run as they do by default.
        dropped = np.zeros(len(times.kinds), bool)
        for kind in changes.keys() - kept:
            dropped |= kind.among(times.kinds)
        b_us = [np.where(dropped, a, b) for a, b in zip(times.a_us, times.b_us, strict=True)]
        total = dataclasses.replace(times, b_us=b_us).change()
        if kept and total.change_pct >= 0:
            self._warn(
                f"Some calls gained, but the whole trace took {total.change_pct:+.1f}% time with the file."
            )
            kept = []
        for one in self.result.kinds:
            one.change, one.kept = changes.get(one.kind), one.kind in kept
        self.result.change = total if kept else None
        return all(change.conclusion != "inconclusive" for change in changes.values())

    def _judge_variables(self) -> bool:
        if not self._variables:
            return True
        if (times := self._confirmed(self._with_variables, "variables")) is None:
            return False
        if (change := times.change()).conclusion == "faster":
            self.result.variables, self.result.variables_change = self._variables, change
        return change.conclusion != "inconclusive"

    def _confirmed(self, alternation: Alternation | None, what: str) -> RoundTimes | None:
        """The times of a confirmation that has run without a fault. Otherwise it warns."""
        if alternation and alternation.failed:
            self._warn(f"The {what} (B) cannot be recommended. {' '.join(alternation.failure_lines())}")
        elif alternation is None or len(alternation.times) < 2:
            self._warn(f"No time was left to confirm the {what}, which looked faster in the search.")
        else:
            return alternation.times
        return None


def _kind_changes(times: RoundTimes, kinds: list[TunableKind]) -> list[Change]:
    return [times.change(kind.among(times.kinds), among=len(kinds)) for kind in kinds]


def _decided(change: Change) -> bool:
    """A gain must also be known to within half of itself, since it is reported."""
    shown = change.high_pct < change.change_pct / 2 < 0
    return shown or change.conclusion == "slower" or narrow_enough(change, PRECISION_PCT)
