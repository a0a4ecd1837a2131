"""Finds the fastest of several candidates with few measurements, by dropping the losers after each round."""

import math
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Candidate = TypeVar("Candidate", bound=Hashable)

LEAST_GAIN = 0.02
"""Candidates whose times are closer than this are taken to be equal."""
# After each round, a candidate is dropped if it takes this many times as long as the best so far.
_DROPPED_AT = (1.2, 1.1, 1.05)


class Race(Generic[Key, Candidate]):
    """Several searches at once, one for each key, such as a kind of call.

    One measurement takes a candidate for each key, because starting ranks costs far more than timing a call.
    Each round also measures each key's `reference`, and a candidate's score is its time over that.
    """

    def __init__(
        self, reference: Mapping[Key, Candidate], candidates: Mapping[Key, Sequence[Candidate]]
    ) -> None:
        """Of equal candidates the first wins, so list the simplest first."""
        self.reference = reference
        self.finished_rounds = 0
        self._left = {key: list(listed) for key, listed in candidates.items()}
        self._ratios: dict[Key, dict[Candidate, list[float]]] = {key: {} for key in candidates}

    def run(
        self, measure: Callable[[dict[Key, Candidate]], Mapping[Key, float]], has_time: Callable[[], bool]
    ) -> None:
        """`measure` returns times, and leaves out a key whose candidate failed or was not really used."""
        for limit in _DROPPED_AT:
            # A single measurement may be luck, so even a lone survivor is measured twice.
            fewest = 1 if self.finished_rounds < 2 else 2
            running = {key: list(left) for key, left in self._left.items() if len(left) >= fewest}
            if running and not self._round(running, measure, has_time):
                return
            self.finished_rounds += 1
            for key in running:
                self._drop_losers(key, limit)

    def ratios(self, key: Key) -> dict[Candidate, float]:
        """The score of each candidate that was measured and never failed, also if it has been dropped."""
        return {one: statistics.geometric_mean(ratios) for one, ratios in self._ratios[key].items()}

    def winner(self, key: Key) -> Candidate:
        """The reference, unless a candidate is clearly faster."""
        scores = {self.reference[key]: 1.0} | self._scores(key)
        return next(one for one, score in scores.items() if score <= min(scores.values()) * (1 + LEAST_GAIN))

    def _round(
        self,
        running: dict[Key, list[Candidate]],
        measure: Callable[[dict[Key, Candidate]], Mapping[Key, float]],
        has_time: Callable[[], bool],
    ) -> bool:
        """False if the time ran out."""
        if not has_time():
            return False
        reference = measure({key: self.reference[key] for key in running})
        for turn in range(max(map(len, running.values()))):
            batch = {
                key: left[turn] for key, left in running.items() if turn < len(left) and key in reference
            }
            if not has_time():
                return False
            times = measure(batch) if batch else {}
            for key, candidate in batch.items():
                if key in times:
                    self._ratios[key].setdefault(candidate, []).append(times[key] / reference[key])
                else:
                    self._ratios[key].pop(candidate, None)
                    self._left[key].remove(candidate)
        return True

    def _scores(self, key: Key) -> dict[Candidate, float]:
        ratios = self.ratios(key)
        return {one: ratios[one] for one in self._left[key] if one in ratios}

    def _drop_losers(self, key: Key, limit: float) -> None:
        """Keep the better half and any that equal the best, but none that is far behind."""
        if scores := self._scores(key):
            ranked = sorted(scores.values())
            half = max(ranked[math.ceil(len(ranked) / 2) - 1], ranked[0] * (1 + LEAST_GAIN))
            most = min(half, limit * min(ranked[0], 1.0))
            self._left[key] = [one for one, score in scores.items() if score <= most]
