"""Times a few calls of each kind under a candidate, checks their data, and reads what the library chose."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rayreplay.cluster.node_folder import NodeFolder
from rayreplay.collectives import Func
from rayreplay.columns.tables import array
from rayreplay.errors import ReplayError
from rayreplay.experiments.trials import Trial, TrialResult, TrialRunner
from rayreplay.experiments.tune import PLUGIN, PLUGIN_SOURCE
from rayreplay.experiments.tune.choices import (
    Choice,
    LoggedChoices,
    choice_variables,
    read_choices,
    tuner_csv,
)
from rayreplay.experiments.tune.kinds import TunableKind
from rayreplay.model.plan import Plan
from rayreplay.results.intervals import trimmed_means

_TIMED_US = 50_000
_REPEAT = (5, 50)  # the fewest and the most repetitions that make up that time
_LEAST_TIMEOUT_S = 30.0  # a first call also opens the algorithm's connections
_FAULTS = {"wrong_data": "delivered wrong data", "hung": "hung", "crashed": "crashed"}


class KindTimer:
    """Every measurement starts fresh ranks, since RCCL and the tuner read their settings only once."""

    def __init__(
        self, runner: TrialRunner, folder: NodeFolder, plan: Plan, kinds: Sequence[TunableKind]
    ) -> None:
        self.defaults: dict[TunableKind, LoggedChoices] = {}
        self.logged: dict[tuple[TunableKind, Choice | None], LoggedChoices] = {}
        """What the library did under each candidate."""
        self.rejected: dict[tuple[TunableKind, Choice], str] = {}
        """Why a candidate has no time."""
        self.faulty: dict[Choice, str] = {}
        """An algorithm and protocol that went wrong for one kind is not trusted with any other."""
        self.tuner: dict[str, str] | None = None
        """The variables that make the library read a tuner file. None if it reads none."""
        self.plugin: bytes | None = None
        self._runner, self._folder = runner, folder
        self._samples = {kind: kind.sample(plan) for kind in kinds}
        self._files = 0

    @property
    def per_function(self) -> bool:
        """Whether NCCL_ALGO can name a collective. That came in 2.24, as did the channels in the log."""
        return all(logged.channels is not None for logged in self.defaults.values())

    def read_defaults(self) -> None:
        """Learn what the library chooses by itself. A kind for which its log does not say is left out."""
        for kind, _, logged, run in self.run({}, list(self._samples)):
            if logged is None:
                raise ReplayError(f"{kind} fails with the library's defaults: {run.message}")
            if logged.choices:
                self.defaults[kind] = logged
                # The library counts the hosts of one NVLink domain as one node, and rules must agree with it.
                nodes = {nodes for nranks, nodes in logged.shapes if nranks == kind.nranks}
                if len(nodes) == 1:
                    kind.nodes = nodes.pop()

    def find_tuner(self, *, rccl: bool) -> None:
        """See whether the library reads a tuner file: by itself, as a recent RCCL does, or by our plugin."""
        self.plugin = self._folder.compile(PLUGIN_SOURCE)
        ways: list[dict[str, str]] = [{}] if rccl else []
        if self.plugin:
            ways.append({"NCCL_TUNER_PLUGIN": self._folder.write(PLUGIN, self.plugin)})
        kind = next(iter(self.defaults))
        for self.tuner in ways:
            ((_, _, logged, _),) = self.run(self.file_variables({kind: Choice("ring", "simple")}), [kind])
            if logged and logged.tuner_loaded:
                return
        self.tuner = None

    def file_variables(self, rules: Mapping[TunableKind, Choice]) -> dict[str, str]:
        """Put a tuner file on the nodes, and return the variables that make the ranks use it."""
        self._files += 1
        path = self._folder.write(f"tuner-{self._files}.csv", tuner_csv(rules).encode())
        return {**(self.tuner or {}), "NCCL_TUNER_CONFIG_FILE": path}

    def measure(self, candidates: dict[TunableKind, Choice | None]) -> dict[TunableKind, float]:
        """The time of each kind whose candidate was really used and worked. None stands for the defaults."""
        times = {}
        for variables, batch in self._batches(candidates):
            for kind, time_us, logged, run in self.run(variables, list(batch)):
                choice = batch[kind]
                if logged and (choice is None or logged.shows(choice)):
                    times[kind], self.logged[kind, choice] = time_us, logged
                elif choice:
                    self.rejected[kind, choice] = run.message or f"not used: the log shows {logged}"
                    if run.status in _FAULTS:
                        self.faulty.setdefault(choice.any_channels, f"{_FAULTS[run.status]} in {kind}")
        return times

    def run(
        self, variables: Mapping[str, str], kinds: Sequence[TunableKind]
    ) -> Iterator[tuple[TunableKind, float, LoggedChoices | None, TrialResult]]:
        """For each kind: a call's time, the library's choices (None after a failure), and the trial.

        TUNING lines name no communicator. So each kind is a trial of its own, and the lines since the last
        trial are its own. Only the first rank of a communicator logs them.
        """
        options = self._runner.options
        quiet = {name: value for name, value in options.env.items() if not name.startswith("NCCL_DEBUG")}
        env = {**quiet, **variables, "NCCL_DEBUG_SUBSYS": "INIT,TUNING"}
        logs: dict[int, str] = {}
        for kind in kinds:
            sample, call_us = self._samples[kind], kind.time_us / len(kind.calls)
            changed = dataclasses.replace(
                options,
                env=env,
                mode="lockstep",
                warmup=max(options.warmup, 1),
                repeat=int(np.clip(_TIMED_US / call_us, *_REPEAT)),
                timeout=min(options.timeout, max(_LEAST_TIMEOUT_S, 100 * call_us / 1e6)),
            )
            rank = int(array(sample.tasks, "rank")[array(sample.tasks, "comm_rank") == 0][0])
            run = self._runner.run(Trial(sample, changed, log_rank=rank), keep_ranks=kind is not kinds[-1])
            if run.status != "passed":
                yield kind, 0.0, None, run
                continue
            logs[rank] = logs.get(rank, "") + run.library_log
            _, calls = np.unique(array(run.result.calls, "call"), return_inverse=True)
            time_us = float(trimmed_means(run.result.calls, calls).time_us.mean())
            yield kind, time_us, read_choices(run.library_log, logs[rank]), run

    def _batches(
        self, candidates: dict[TunableKind, Choice | None]
    ) -> Iterator[tuple[dict[str, str], Mapping[TunableKind, Choice | None]]]:
        """The variables for each start of ranks, and the candidates that they bring about."""
        trusted = {}
        for kind, choice in candidates.items():
            if choice and choice.any_channels in self.faulty:
                self.rejected.setdefault((kind, choice), self.faulty[choice.any_channels])
            else:
                trusted[kind] = choice
        rules = {kind: choice for kind, choice in trusted.items() if choice}
        if not rules or self.tuner is not None:
            yield self.file_variables(rules) if rules else {}, trusted
            return
        # Variables hold for all sizes, so kinds that want different values need ranks of their own.
        while rules:
            by_func: dict[Func, Choice] = {}
            for kind, choice in rules.items():
                if self.per_function or set(by_func.values()) <= {choice}:
                    by_func.setdefault(kind.func, choice)
            batch = {kind: choice for kind, choice in rules.items() if by_func.get(kind.func) == choice}
            rules = {kind: choice for kind, choice in rules.items() if kind not in batch}
            yield choice_variables(by_func, per_function=self.per_function), batch
