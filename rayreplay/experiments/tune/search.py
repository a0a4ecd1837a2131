"""The search: algorithm and protocol for each kind, then its channels, then one set of variables for all."""

from collections.abc import Callable, Sequence

from rayreplay.collectives import Func
from rayreplay.columns.grouped import group_by
from rayreplay.experiments.tune.choices import (
    Choice,
    algorithm_candidates,
    channel_candidates,
    choice_variables,
)
from rayreplay.experiments.tune.kinds import TunableKind
from rayreplay.experiments.tune.measure import KindTimer
from rayreplay.experiments.tune.race import LEAST_GAIN, Race

_Variables = tuple[tuple[str, str], ...]


class CandidateSearch:
    """What has been measured stays here, so that it can be reported after an interrupt."""

    def __init__(self, timer: KindTimer, *, collnet: bool) -> None:
        self.timer = timer
        candidates: dict[TunableKind, Sequence[Choice | None]] = {
            kind: [
                choice
                for choice in algorithm_candidates(kind, default, collnet=collnet)
                # NCCL_PROTO=LL128 turns that protocol on even where the hardware would corrupt its data.
                # A tuner file only picks among what the library offers.
                if timer.tuner is not None or choice.protocol != "ll128"
            ]
            for kind, default in timer.defaults.items()
        }
        self.algorithms: Race[TunableKind, Choice | None] = Race(dict.fromkeys(candidates), candidates)
        self.channels: Race[TunableKind, Choice | None] | None = None

    def race_algorithms(self, has_time: Callable[[], bool]) -> None:
        self.algorithms.run(self.timer.measure, has_time)

    def race_channels(self, has_time: Callable[[], bool]) -> None:
        """Only a tuner file can set the channels for one kind of call."""
        timer = self.timer
        winners = {kind: self.best(kind) for kind in timer.defaults}
        logged = {kind: timer.logged.get((kind, one), timer.defaults[kind]) for kind, one in winners.items()}
        self.channels = Race(winners, {kind: channel_candidates(logged[kind]) for kind in winners})
        self.channels.run(timer.measure, has_time)

    def best(self, kind: TunableKind) -> Choice | None:
        """None for the defaults."""
        winner = (self.channels or self.algorithms).winner(kind)
        return None if winner and winner.any_channels in self.timer.faulty else winner

    def ratios(self, kind: TunableKind) -> dict[Choice, float]:
        """Each measured candidate's time over that of the defaults."""
        ratios = self.algorithms.ratios(kind)
        if self.channels:
            reference = ratios.get(self.channels.reference[kind], 1.0)
            ratios |= {choice: reference * ratio for choice, ratio in self.channels.ratios(kind).items()}
        return {choice: ratio for choice, ratio in ratios.items() if choice}

    def race_variables(self, kinds: Sequence[TunableKind], has_time: Callable[[], bool]) -> dict[str, str]:
        """The best variables for the whole trace, or none. `kinds` has those that were not searched too."""
        timer, choices = self.timer, self._choice_for_each_function(kinds)
        plain = tuple(choice_variables(choices, per_function=timer.per_function).items())
        # Unlike a tuner file, the variables can also give a communicator more channels.
        channels = max(default.comm_channels for default in timer.defaults.values())
        limits = {"NCCL_MAX_NCHANNELS": channels // 2, "NCCL_MIN_NCHANNELS": 2 * channels}
        candidates = [plain] if plain else []
        candidates += [(*plain, (name, str(count))) for name, count in limits.items() if count]

        def measure(batch: dict[None, _Variables]) -> dict[None, float]:
            variables, total = dict(batch[None]), 0.0
            limit = next((count for name, count in limits.items() if name in variables), None)
            counts = set()
            for kind, time_us, logged, _ in list(timer.run(variables, list(timer.defaults))):
                wanted = choices.get(kind.func) if variables else None
                if logged is None or (wanted and not logged.shows(wanted)):
                    return {}
                counts.add(logged.comm_channels)
                total += time_us * len(kind.calls)
            return {None: total} if limit in (None, max(counts)) else {}

        race: Race[None, _Variables] = Race({None: ()}, {None: candidates})
        race.run(measure, has_time)
        return dict(race.winner(None))

    def _choice_for_each_function(self, kinds: Sequence[TunableKind]) -> dict[Func, Choice]:
        """The algorithm and protocol that save the most over all sizes of a collective, where any do."""
        timer = self.timer
        best: dict[Func, tuple[float, Choice]] = {}
        for func, searched in group_by(timer.defaults, lambda kind: kind.func).items():
            shapes = {(kind.nranks, kind.nodes) for kind in searched}
            all_shapes = all((kind.nranks, kind.nodes) in shapes for kind in kinds if kind.func == func)
            ratios = {kind: self._algorithm_ratios(kind) for kind in searched}
            savings = [
                (sum(kind.time_us * (1 - ratios[kind][choice]) for kind in searched), choice)
                for choice in ratios[searched[0]]
                if all(choice in ratios[kind] for kind in searched) and choice not in timer.faulty
                # LL128 is safe to force only where the library has been seen to offer it.
                if choice.protocol != "ll128" or (all_shapes and timer.per_function)
            ]
            if savings and max(savings)[0] > LEAST_GAIN * sum(kind.time_us for kind in searched):
                best[func] = max(savings)
        funcs = list(best) if timer.per_function else sorted(best, key=best.__getitem__)[-1:]
        return {func: best[func][1] for func in funcs}

    def _algorithm_ratios(self, kind: TunableKind) -> dict[Choice, float]:
        """With the library's own choice, if it makes the same for all the kind's sizes."""
        own = self.timer.defaults[kind].choices
        measured = {choice: ratio for choice, ratio in self.algorithms.ratios(kind).items() if choice}
        return measured | (dict.fromkeys(own, 1.0) if len(own) == 1 else {})
