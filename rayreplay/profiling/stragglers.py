"""Finds the ranks that the others wait for.

A rank's *own time* in a step is the step less the time in which it was blocked in calls. A straggler's is
longer than its twins'. A rank that waits for the straggler, and is late to its next call for that reason, has
the usual own time, so it is not named.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from rayreplay.collectives import P2P
from rayreplay.columns.arrays import first_rows, marked
from rayreplay.columns.grouped import GroupedValues
from rayreplay.columns.relations import group_rows, number
from rayreplay.profiling import outliers
from rayreplay.profiling.gaps import Recording
from rayreplay.profiling.outliers import excess, late_by, low_median

Doubt = Literal["few steps", "clock", "absent peer", "slow group", "no twins", "occasional"]

_STAGE_SHARE = 0.15
"""How much of a step a rank without twins must take beyond every other rank, to be mentioned."""
_WARM_UP_STEPS = 2
_MOST_LOCATED = 16
_MANY_TWINS = 7


@dataclass(frozen=True, kw_only=True)
class Straggler:
    """A rank that the others wait for."""

    rank: int
    host: str | None
    late_us: float
    """How much longer than its twins it takes in each step, from `since_step` on."""
    cost_us: float
    """How much of that is beyond the slowest of the other ranks: the most that a step would gain."""
    since_step: int
    """From 0, among the whole steps of the input."""
    since_us: float
    """When that step began, since the Unix epoch, by the rank's own clock."""
    task: int | None = None
    """The row of the tasks before which it lost the most time in that step."""


@dataclass(frozen=True, kw_only=True)
class Suspects:
    """Ranks that look late, and why they are not named."""

    doubt: Doubt
    ranks: tuple[int, ...]
    late_us: float
    steps: int = 0
    """`occasional` only: in how many steps one of them was late."""


@dataclass(frozen=True, kw_only=True)
class Lateness:
    stragglers: tuple[Straggler, ...] = ()
    """The latest first."""
    suspects: tuple[Suspects, ...] = ()
    ranks: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The ranks that were compared."""
    steps: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The steps in which they were compared."""
    excess_us: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """A row for each of `ranks` and a column for each of `steps`: its own time beyond its twins'."""


def find_lateness(recording: Recording) -> Lateness:
    """No rank is compared unless at least two have times in a common step."""
    if np.count_nonzero(recording.timed.has_times) < 2:
        return Lateness()
    search = _Search(recording)
    return search.run() if len(search.ranks) > 1 and len(search.steps) else Lateness()


class _Search:
    """Arrays have a row for each of `ranks`, and a column for each of `steps`."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._timed = recording, recording.timed
        self._inside = recording.step >= 0
        self._cell = (self._timed.rank.astype(np.int64) * len(recording.steps) + recording.step)[self._inside]
        present = self._sums(None) > 0
        self.ranks = np.flatnonzero(2 * present.sum(axis=1) > len(recording.steps))
        self.steps = np.flatnonzero(present[self.ranks].all(axis=0))
        self._step_us = recording.steps.time_us
        self._suspects: list[Suspects] = []

    def run(self) -> Lateness:
        recording, inferred = self._recording, self._timed.basis == "enqueue"
        twins = number(recording.twins[self.ranks])
        own_us = self._by_step(recording.gap_us)
        excess_us = excess(own_us, twins)
        late_us = late_by(excess_us, twins, self._step_us)
        if inferred:
            late_us = self._without_clock_errors(own_us, excess_us, late_us, twins)
        if (alone := np.bincount(twins)[twins] == 1).any():
            self._add_ranks_without_twins(own_us, excess_us, late_us, alone)
        if inferred and late_us.any():
            self._drop_unproven(excess_us, late_us, twins)
        if len(self.steps) < outliers.FEWEST_LATE_STEPS and not (late_us.any() or self._suspects):
            level_us = low_median(excess_us)
            error_us = np.nan_to_num(recording.clocks.error_us, posinf=0) if inferred else 0
            self._doubt("few steps", level_us > outliers.LARGE_SHARE * self._step_us + error_us, level_us)
        self._note_occasional(excess_us, late_us == 0)
        return Lateness(
            stragglers=self._describe(excess_us, late_us, twins),
            suspects=tuple(self._suspects),
            ranks=self.ranks,
            steps=self.steps,
            excess_us=excess_us,
        )

    def _sums(self, values: np.ndarray | None) -> np.ndarray:
        shape = self._timed.size, len(self._recording.steps)
        weights = None if values is None else values[self._inside]
        return np.bincount(self._cell, weights, shape[0] * shape[1]).reshape(shape)

    def _by_step(self, values: np.ndarray) -> np.ndarray:
        """Totals of a value that each timed task has."""
        return self._sums(values)[np.ix_(self.ranks, self.steps)]

    def _doubt(self, doubt: Doubt, which: np.ndarray, late_us: np.ndarray, steps: int = 0) -> None:
        if which.any():
            ranks, usual_us = tuple(self.ranks[which].tolist()), float(np.median(late_us[which]))
            self._suspects.append(Suspects(doubt=doubt, ranks=ranks, late_us=usual_us, steps=steps))

    def _without_clock_errors(
        self, own_us: np.ndarray, excess_us: np.ndarray, late_us: np.ndarray, twins: np.ndarray
    ) -> np.ndarray:
        """A clock that is ahead makes its whole host look late. Ranks of one host can be compared exactly."""
        clocks = self._recording.clocks
        if not clocks.error_us:
            return late_us
        neighbours = number(twins, clocks.clock[self.ranks])
        local_us = excess(own_us, neighbours)
        since = outliers.onset(excess_us, late_us)
        error_us = clocks.error_us * self._recording.blocking.places
        # Where each of many ranks was aligned by itself, the spread among twins already holds their errors.
        compared = len(twins) - twins.max() - 1
        if neighbours.max() + 1 == len(twins) and compared >= _MANY_TWINS and clocks.offset_us.any():
            error_us /= 3
        beyond_error = late_us > error_us
        proven = (2 * _median_since(local_us, since, late_us > 0) > late_us) | (beyond_error & (since == 0))
        if clocks.drift_us is not None:
            proven |= beyond_error & (
                2 * clocks.drift_us[self.ranks] * self._recording.blocking.places < late_us
            )
        # A clock that drifts or jumps does not make the steps longer. A straggler that starts midway does.
        times_us = self._recording.steps.times_us[self.steps]
        for first in np.unique(since[(late_us > 0) & (since > 0)]).tolist():
            growth_us = np.quantile(times_us[first:], 0.25) - np.quantile(times_us[:first], 0.25)
            proven |= (since == first) & (growth_us > 0.25 * late_us)
        on_host_us = late_by(local_us, neighbours, self._step_us, fewest_others=6)
        only_on_host = (on_host_us > 0) & ~((late_us > 0) & proven)
        excess_us[only_on_host] = local_us[only_on_host]
        self._doubt("clock", (late_us > 0) & ~proven & ~only_on_host, late_us)
        if np.isinf(clocks.error_us):
            # The alignment took a host that is always late for one whose clock is ahead.
            ahead_us = clocks.offset_us[self.ranks]
            least_us = max(outliers.LEAST_SHARE * self._step_us, 5 * np.quantile(np.abs(ahead_us), 0.5))
            self._doubt("clock", (ahead_us > least_us) & (ahead_us < self._step_us), ahead_us)
        return np.where(only_on_host, on_host_us, late_us * proven)

    def _add_ranks_without_twins(
        self, own_us: np.ndarray, excess_us: np.ndarray, late_us: np.ndarray, alone: np.ndarray
    ) -> None:
        """Such a rank may be slower by design. It is named if it slows midway, or loses much in one place.

        A heavier stage takes longer for every microbatch, so its extra time is spread over the step.
        """
        everyone = np.zeros(len(own_us), np.int64)
        early_us = low_median(own_us[:, : max(len(self.steps) // 4, 3)])
        growth_us = excess(own_us - early_us[:, None], everyone)
        excess_us[alone] = growth_us[alone]
        late_us[alone] = late_by(growth_us, everyone, self._step_us)[alone]

        slowest = int(low_median(own_us).argmax())
        others = ~marked(np.array([slowest]), len(own_us))
        beyond_us = own_us[slowest] - own_us[others].max(axis=0)
        level_us = float(low_median(beyond_us))
        if not alone[slowest] or late_us[slowest] or level_us < _STAGE_SHARE * self._step_us:
            return
        longest_us = np.zeros(self._timed.size * len(self._recording.steps))
        np.maximum.at(longest_us, self._cell, self._recording.gap_us[self._inside])
        longest_us = low_median(longest_us.reshape(self._timed.size, -1)[np.ix_(self.ranks, self.steps)])
        in_one_place = longest_us[slowest] - longest_us[others].max() > 0.6 * level_us
        if in_one_place and len(self.steps) >= outliers.FEWEST_LATE_STEPS:
            excess_us[slowest] = own_us[slowest] - np.median(own_us[others], axis=0)
            late_us[slowest] = level_us
        else:
            self._doubt("no twins", ~others, np.full(len(own_us), level_us))

    def _drop_unproven(self, excess_us: np.ndarray, late_us: np.ndarray, twins: np.ndarray) -> None:
        """Without durations, some waits look like own time. Drop ranks whose excess may be such a wait."""
        recording, timed = self._recording, self._timed
        # Count a lag only where the hosts surely waited: a host that runs ahead keeps one lag for many calls.
        if not np.array_equal(recording.blocking.surely_us, recording.blocking.blocked_us):
            sure_us = self._by_step(timed.elapsed_us - recording.blocking.surely_us)
            neighbours = number(twins, recording.clocks.clock[self.ranks])
            sure_us = np.maximum(excess(sure_us, twins), excess(sure_us, neighbours))
            compared = (np.bincount(twins)[twins] > 1) & (late_us > 0)
            level_us = _median_since(sure_us, outliers.onset(excess_us, late_us), compared)
            lower = compared & (level_us < 0.8 * late_us)
            excess_us[lower] = sure_us[lower]
            late_us[lower] = (level_us * (level_us > outliers.LEAST_SHARE * self._step_us))[lower]

        comm = timed.column("comm")
        _, first = group_rows(comm, timed.rank)
        comm, rank, nranks = comm[first], timed.rank[first], timed.column("nranks")[first]
        late = marked(self.ranks[late_us > 0], timed.size)
        members = np.bincount(comm)[comm]
        all_late = np.bincount(comm, late[rank])[comm] == members
        unanswered = P2P[timed.func] & (np.bincount(timed.operation)[timed.operation] == 1)
        absent = np.append(rank[all_late & (members < nranks)], timed.rank[unanswered & self._inside])
        doubted = marked(absent, timed.size)[self.ranks] & (late_us > 0)
        self._doubt("absent peer", doubted, late_us)
        late_us[doubted] = 0

        clock = recording.clocks.clock[rank]
        spans_hosts = np.bincount(comm, clock != clock[first_rows(comm, comm.max() + 1)[comm]])[comm] > 0
        for size in np.unique(nranks[all_late & spans_hosts]).tolist():
            after_us = self._by_step(recording.gap_us * np.roll(timed.column("nranks") == size, 1))
            since = outliers.onset(excess_us, late_us)
            share_us = _median_since(excess(after_us, twins), since, late_us > 0)
            doubted = marked(rank[all_late & spans_hosts & (nranks == size)], timed.size)[self.ranks]
            doubted &= (late_us > 0) & (share_us > 0.7 * late_us)
            self._doubt("slow group", doubted, late_us)
            late_us[doubted] = 0

    def _note_occasional(self, excess_us: np.ndarray, unnamed: np.ndarray) -> None:
        """Mention the rank that lost the most in single steps, as rank 0 does when it writes checkpoints."""
        later_us = excess_us[:, _WARM_UP_STEPS:]
        late = (later_us > outliers.LARGE_SHARE * self._step_us) & unnamed[:, None]
        lost_us = (later_us * late).sum(axis=1)
        worst = int(lost_us.argmax())
        doubted = any(self.ranks[worst] in one.ranks for one in self._suspects)
        if len(self.steps) > 2 * _WARM_UP_STEPS and 2 * lost_us[worst] > lost_us.sum() and not doubted:
            steps = int(late[worst].sum())
            self._doubt("occasional", np.arange(len(late)) == worst, lost_us / steps, steps)

    def _describe(
        self, excess_us: np.ndarray, late_us: np.ndarray, twins: np.ndarray
    ) -> tuple[Straggler, ...]:
        named = late_us > 0
        if not named.any():
            return ()
        timed, since = self._timed, outliers.onset(excess_us, late_us)
        late_us = _median_since(excess_us, since, named)
        cost_us = _median_since(excess_us - np.maximum(excess_us[~named].max(axis=0), 0), since, named)
        starts = first_rows(self._cell, timed.size * len(self._recording.steps))
        starts = np.append(np.flatnonzero(self._inside), len(timed))[starts].reshape(timed.size, -1)
        hosts = timed.plan.ranks["host"].take(self.ranks).to_pylist()
        found = []
        for place, index in enumerate(np.flatnonzero(named)[np.argsort(-late_us[named])].tolist()):
            rank, step = int(self.ranks[index]), int(self.steps[since[index]])
            peers = self.ranks[(twins == twins[index]) & ~named] if place < _MOST_LOCATED else None
            found.append(
                Straggler(
                    rank=rank,
                    host=hosts[index],
                    late_us=float(late_us[index]),
                    cost_us=max(float(cost_us[index]), 0.0),
                    since_step=step,
                    since_us=float(timed.arrival_us[starts[rank, step]]),
                    task=None if peers is None else self._worst_task(rank, peers, step),
                )
            )
        return tuple(found)

    def _worst_task(self, rank: int, peers: np.ndarray, since: int) -> int:
        """The call of the step whose gap exceeds a twin's the most, as it first appears from `since` on."""
        timed, step = self._timed, self._recording.step
        levels_us, firsts = [], []
        for one in (rank, *peers[:1].tolist()):
            rows = np.arange(*np.searchsorted(timed.rank, [one, one + 1]))
            rows = rows[step[rows] >= since]
            index = np.arange(len(rows)) - first_rows(step[rows], len(self._recording.steps))[step[rows]]
            index = number(index)
            # A place that few steps have, such as an extra call for logging, has no usual gap.
            common = 2 * np.bincount(index) >= np.bincount(index).max()
            levels_us.append(GroupedValues(index, self._recording.gap_us[rows]).median() * common)
            firsts.append(rows[first_rows(index, len(common))])
        if len(levels_us[-1]) == len(levels_us[0]) and len(levels_us) > 1:
            levels_us[0] = levels_us[0] - levels_us[1]
        return int(timed.rows[firsts[0][levels_us[0].argmax()]])


def _median_since(values: np.ndarray, since: np.ndarray, which: np.ndarray) -> np.ndarray:
    """By row: the median of its values from its own first column on, or 0 for a row that is not chosen."""
    medians = np.zeros(len(values))
    for first in np.unique(since[which]).tolist():
        rows = which & (since == first)
        medians[rows] = np.median(values[rows, first:], axis=1)
    return medians
