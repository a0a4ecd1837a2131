"""Lines a channel's lanes up again after a call that one of them skipped, added or lost.

Matching strictly by order would turn one such call into a mismatch in every later one. The lanes are read
side by side, and where they disagree the reading that keeps them in step for longest wins. Among identical
calls a gap shows only at the end of the run; `relocate` may find that it belongs earlier.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rayreplay.columns.arrays import marked
from rayreplay.match.channels import RankQueue
from rayreplay.match.gaps import Gap, Gapped, lane_positions
from rayreplay.match.losses import Losses
from rayreplay.match.matching import Operations
from rayreplay.match.rows import TaskColumns

_LOOK_AHEAD = 64
"""Lanes that agree for this many calls are in step."""
_LONGEST_SKIP = 4096
_MOST_REPAIRS = 2000
"""Besides those for losses. A log with more disagreements than this is beyond lining up."""


class Alignment(NamedTuple):
    gapped: list[Gapped]
    doubtful: np.ndarray
    """By channel: the log lost records whose place in it is a guess."""
    muddled: np.ndarray
    """By channel: its lanes disagree, and losses that could not be placed may be why."""


def realign(rows: TaskColumns, losses: Losses, by_order: Operations) -> Alignment:
    """The gaps in every channel that matching by order alone leaves in doubt."""
    found = _read_channels(rows, losses, by_order)
    # Each lane has helped itself to the same losses, but one record excuses only one call.
    settled = [losses.settle(gapped) for gapped in found.gapped if not found.muddled[gapped.channel]]
    return _read_channels(rows, losses, by_order) if any(settled) else found


def _read_channels(rows: TaskColumns, losses: Losses, by_order: Operations) -> Alignment:
    channels = by_order.channels
    suspect = marked(by_order.channel[by_order.differs], len(channels))
    if losses.size:
        suspect[by_order.channel[by_order.incomplete]] = True
        # Lanes that each lost a record are as long as each other, and out of step in between.
        losers = marked(losses.rank[losses.rank >= 0], len(rows.job.ranks))
        suspect |= (
            np.bincount(channels.of_row[losers[rows.rank] & (channels.position == 0)], None, len(channels))
            > 1
        )
    found = Alignment([], *np.zeros((2, len(channels)), bool))
    repairs = _MOST_REPAIRS + 4 * losses.size
    for channel in np.flatnonzero(suspect).tolist():
        comm, lanes = channels.comm[channel], channels.lanes(channel)
        reading = _Reading(rows, losses, comm, lanes)
        repairs -= reading.line_up(max(repairs, 2))
        found.doubtful[channel] = reading.doubtful
        found.muddled[channel] = reading.troubled_near_hole and losses.could_even_out(comm, lanes)
        if found.muddled[channel]:
            reading.blame_losses()
        for lane, gaps in zip(lanes, reading.gaps, strict=True):
            if gaps:
                found.gapped.append(Gapped(channel, lane, sorted(gaps)))
    return found


class _Reading:
    """One channel's lanes, read side by side up to `position`. Lanes go by their number."""

    def __init__(self, rows: TaskColumns, losses: Losses, comm: int, lanes: list[RankQueue]) -> None:
        self.lanes = lanes
        self.gaps: list[list[Gap]] = [[] for _ in lanes]
        self.doubtful = False
        self.troubled_near_hole = False
        """Something was left unexplained soon after a loss."""
        self._holes = [losses.holes(lane.rank, comm, lane.rows) for lane in lanes]
        self._unreliable = losses.unreliable[[lane.rank for lane in lanes]]
        held = np.concatenate([lane.rows for lane in lanes])
        self._signature, self._op_count = rows.signature[held], rows.op_count[held]
        self._lengths = np.array([len(lane.rows) for lane in lanes])
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._after_hole = np.zeros(len(held), bool)
        for start, length, holes in zip(self._starts, self._lengths, self._holes, strict=True):
            near = np.concatenate([holes.at, holes.at + 1])  # a call on the torn line itself may come first
            self._after_hole[start + near[near < length]] = True
        # In a damaged log a record can vanish without trace, but for the number that it took.
        self._jumps = np.zeros(len(held), bool)
        if losses.size:
            self._jumps[1:] = (np.diff(self._op_count) > 1) & (rows.previous_on_comm[held[1:]] == held[:-1])
        self._after_hole |= self._jumps
        # Ranks whose logs end in the same call elsewhere were not cut at different places in this channel.
        last = (
            np.searchsorted(rows.rank, np.array([lane.rank for lane in lanes], rows.rank.dtype), side="right")
            - 1
        )
        self._endings = [
            None if row in lane.rows[-1:] else (rows.comm[row], rows.signature[row])
            for lane, row in zip(lanes, last, strict=True)
        ]
        self._position = 0
        self._shift = np.zeros(len(lanes), np.int64)
        self._resumes = np.zeros(len(lanes), np.int64)

    def line_up(self, most: int) -> int:
        """Find the gaps, giving up after `most` disagreements. Returns how many it met."""
        met = 0
        while met < most and self._advance():
            met += 1
            left = self._lengths - (self._position - self._shift)
            active = np.flatnonzero((left > 0) & (self._resumes <= self._position))
            if not (self._follow_op_count(active, left) or self._follow_calls(active, left)):
                heads = self._heads(active)
                if np.ptp(self._signature[heads]) and not self._same_launch(active, heads):
                    self._note_trouble(active)
                self._position += 1
        self._close_tails()
        self._offset_equal_losses()
        self.doubtful |= any(holes.records[holes.owned].any() for holes in self._holes) and not any(self.gaps)
        return met

    def blame_losses(self) -> None:
        """Put every gap, and every early end, down to the log."""
        ends = self._lengths + [sum(gap.length for gap in gaps) for gaps in self.gaps]
        for gaps, calls, tail in zip(
            self.gaps, self._lengths.tolist(), (ends.max() - ends).tolist(), strict=True
        ):
            gaps[:] = [gap._replace(lost=True) for gap in gaps] + [Gap(calls, tail, lost=True)] * (tail > 0)

    def _note_trouble(self, lanes: Iterable[int]) -> None:
        for lane in lanes:
            distance = min(self._cursor(lane), self._lengths[lane]) - self._holes[lane].at
            self.troubled_near_hole |= bool(((distance >= 0) & (distance < _LOOK_AHEAD)).any())

    def _advance(self) -> bool:
        """Move to the next position at which the lanes disagree, if there is one."""
        width = 32
        while self._position < (self._lengths + self._shift).max():
            position = self._position + np.arange(width)
            index = position - self._shift[:, None]
            valid = (index < self._lengths[:, None]) & (position >= self._resumes[:, None])
            flat = np.where(valid, self._starts[:, None] + index, 0)
            flat = np.where(valid, flat, flat.max(axis=0))  # a lane with no call here copies another
            signature, op_count = self._signature[flat], self._op_count[flat]
            differs = (signature != signature[0]).any(axis=0)
            differs |= (op_count != op_count[0]).any(axis=0) & (self._after_hole[flat] & valid).any(axis=0)
            if differs.any():
                self._position += int(differs.argmax())
                return True
            self._position += width
            width = min(4 * width, max(2**20 // len(self.lanes), 32))
        return False

    def _cursor(self, lane: int) -> int:
        return int(self._position - self._shift[lane])

    def _heads(self, lanes: np.ndarray) -> np.ndarray:
        return self._starts[lanes] + self._position - self._shift[lanes]

    def _same_launch(self, lanes: np.ndarray, heads: np.ndarray) -> bool:
        """Whether `opCount` shows the lanes to be at one call, whatever they lost before."""
        if self._after_hole[heads].any() or (heads == self._starts[lanes]).any():
            return False
        return not np.ptp(self._op_count[heads]) and (self._op_count[heads - 1] < self._op_count[heads]).all()

    def _ahead(self, values: np.ndarray, lane: int) -> np.ndarray:
        return values[self._starts[lane] :][self._cursor(lane) : self._lengths[lane]]

    def _behind(self, values: np.ndarray, lane: int) -> np.ndarray:
        return values[self._starts[lane] :][: min(self._cursor(lane), self._lengths[lane])]

    def _in_step(self, lane: int, other: int) -> bool:
        """Their last few calls had the same `opCount`, so it can be compared between them."""
        own, theirs = (self._behind(self._op_count, which)[::-1] for which in (lane, other))
        last = min(self._position - max(self._resumes[lane], self._resumes[other]), 4)
        return bool(np.array_equal(own[:last], theirs[:last]))

    def _follow_op_count(self, active: np.ndarray, left: np.ndarray) -> bool:
        """Open a gap in each lane whose `opCount` jumps at a loss."""
        heads = self._heads(active)
        guide = int(active[np.lexsort((-left[active], self._op_count[heads]))[0]])
        op_counts, signatures = self._ahead(self._op_count, guide), self._ahead(self._signature, guide)
        opened = False
        for lane, head in zip(active[self._after_hole[heads]], heads[self._after_hole[heads]], strict=True):
            holes, cursor = self._holes[lane], self._cursor(lane)
            near = np.flatnonzero((holes.at == cursor) | (holes.at == cursor - 1))
            length = int(np.searchsorted(op_counts, self._op_count[head]))
            room = max(holes.records[near].sum(), self._jumps[head] * (left[guide] - left[lane]))
            if (
                0 < length <= min(room, len(op_counts) - 1)
                and (op_counts[length], signatures[length]) == (self._op_count[head], self._signature[head])
                and self._in_step(lane, guide)
            ):
                spent = np.minimum(np.cumsum(holes.records[near]), length)
                holes.records[near] -= np.diff(spent, prepend=0)
                self.gaps[lane].append(Gap(cursor, length, lost=True))
                self._pause(lane, length)
                opened = True
        return opened

    def _follow_calls(self, active: np.ndarray, left: np.ndarray) -> bool:
        """Open gaps where the calls that follow show that a lane is ahead of the majority, or behind."""
        heads = self._signature[self._heads(active)]
        _, kind, votes = np.unique(heads, return_inverse=True, return_counts=True)
        best = np.lexsort((left[active], votes[kind]))[-1]
        guide, majority = int(active[best]), active[kind == kind[best]]
        opened = False
        for lane in active[kind != kind[best]].tolist():
            shift = self._best_shift(lane, guide)
            if shift > 0:
                self._open(lane, guide, shift)
                opened = True
            elif shift < 0:
                for other in majority.tolist():
                    self._open(other, lane, -shift)
                return True
        return opened

    def _best_shift(self, lane: int, guide: int) -> int:
        """How many of the guide's calls the lane lacks. Negative if it has more; 0 for a plain mismatch."""
        # A shift is scored by the agreement after it, then by whether losses or the lanes' lengths back it.
        # Up to three calls in a row may differ, or have changed places, without either lane shifting.
        best, choice = max((self._agreement(lane, skip, guide, skip), 1, 0) for skip in (1, 2, 3)), 0
        if self._differs_once(lane, guide):
            return 0
        for sign, short, long in (1, lane, guide), (-1, guide, lane):
            own, theirs = self._ahead(self._signature, short), self._ahead(self._signature, long)
            surplus, holes = len(theirs) - len(own), self._holes[short]
            earlier = holes.at <= self._cursor(short)
            fitting = earlier & (holes.likely | (holes.at == self._cursor(short)))
            lengths = np.flatnonzero(theirs[:_LONGEST_SKIP] == own[0])[:16].tolist()
            for length in {*lengths, surplus} if surplus > 0 else lengths:
                agreement = self._agreement(short, 0, long, length)
                backing = 2 * (length == surplus)
                backing += sum(3 for lost in (earlier, fitting) if length <= holes.records[lost].sum())
                if agreement >= (1 if backing else 2) and (score := (agreement, backing, -length)) > best:
                    best, choice = score, sign * length
        return choice

    def _differs_once(self, lane: int, other: int) -> bool:
        """Whether they agree after one call for as far as both go, and their lengths prove nothing."""
        own, theirs = (self._ahead(self._signature, which)[1:] for which in (lane, other))
        overlap = min(len(own), len(theirs))
        if not overlap or not np.array_equal(own[:overlap], theirs[:overlap]):
            return False
        lossy = any(self._holes[which].records.any() for which in (lane, other))
        return not lossy and (self._endings[lane] is None or self._endings[lane] != self._endings[other])

    def _agreement(self, lane: int, skip: int, other: int, other_skip: int) -> int:
        """For how many calls two lanes agree, after skipping some.

        Agreeing until both end, or until either may have lost a record, counts as being in step.
        """
        own, theirs = self._ahead(self._signature, lane), self._ahead(self._signature, other)
        left = len(own) - skip, len(theirs) - other_skip
        overlap = min(*left, _LOOK_AHEAD)
        if overlap < 0:
            return 0
        differs = own[skip:][:overlap] != theirs[other_skip:][:overlap]
        agreed = int(differs.argmax()) if differs.any() else overlap
        for which, start in (lane, skip), (other, other_skip):
            if agreed and self._ahead(self._after_hole, which)[start + 1 : start + agreed + 1].any():
                return _LOOK_AHEAD
        return _LOOK_AHEAD if left == (agreed, agreed) else agreed

    def _pause(self, lane: int, length: int) -> None:
        self._shift[lane] += length
        self._resumes[lane] = self._position + length

    def _open(self, lane: int, guide: int, length: int) -> None:
        op_counts = self._ahead(self._op_count, guide)[:length]
        counted = self._in_step(lane, guide) and op_counts[-1] not in self._behind(self._op_count, lane)[-1:]
        lacking = self._ahead(self._signature, guide)[:length]
        if unexplained := self._explain(lane, self._cursor(lane), lacking, counted=counted):
            self.gaps[lane].append(Gap(self._cursor(lane), unexplained, lost=False))
            self._note_trouble([lane, guide])
        self._pause(lane, length)

    def _explain(self, lane: int, cursor: int, lacking: np.ndarray, *, counted: bool) -> int:
        """Put as much of a gap as possible down to losses, and return the length of the rest.

        A loss further back explains it if the calls since then read the same when shifted, unless the
        lane is `counted`: its `opCount` kept step through them.
        """
        holes, left = self._holes[lane], len(lacking)
        calls = np.concatenate([self._signature[self._starts[lane] :][:cursor], lacking])
        usable = (holes.records > 0) & (holes.at >= (cursor - 1 if counted else 0))
        # Ray reports the lines that it folded some time afterwards, and does not say whose they were.
        usable &= (holes.at <= cursor) | ~holes.owned
        candidates = np.flatnonzero(usable)
        distance = np.abs(holes.at - cursor)
        candidates = candidates[
            np.lexsort([key[candidates] for key in (distance, ~holes.likely, ~holes.owned)])
        ]
        for hole in candidates[: left + 16].tolist():
            at, length = min(int(holes.at[hole]), cursor), min(int(holes.records[hole]), left)
            if left and np.array_equal(calls[at:cursor], calls[at + length : cursor + length]):
                self.gaps[lane].append(Gap(at if holes.owned[hole] else cursor, length, lost=True))
                self.doubtful |= at < cursor or not holes.owned[hole]
                holes.records[hole] -= length
                left -= length
        if left and self._unreliable[lane]:
            self.gaps[lane].append(Gap(cursor, left, lost=True))
            return 0
        return left

    def _offset_equal_losses(self) -> None:
        """Lanes of identical calls that each lost a record show no disagreement, but are out of step."""
        spare = [np.flatnonzero(holes.owned & holes.likely & (holes.records == 1)) for holes in self._holes]
        if (self._signature == self._signature[0]).all():
            for lost in zip(*spare, strict=False):
                for gaps, holes, hole in zip(self.gaps, self._holes, lost, strict=True):
                    gaps.append(Gap(int(holes.at[hole]), 1, lost=True))
                self.doubtful = True

    def _close_tails(self) -> None:
        """A lane that ends early gets a gap only for what it lost. The rest is where its rank stopped."""
        ends = self._lengths + self._shift
        source = np.zeros(ends.max(), np.int64)  # by position: one call that is there
        for lane in np.argsort(ends).tolist():
            calls = self._lengths[lane]
            source[lane_positions(calls, self.gaps[lane])] = self._starts[lane] + np.arange(calls)
        for lane in np.flatnonzero(ends < len(source)).tolist():
            calls, end = int(self._lengths[lane]), ends[lane]
            own = self._op_count[self._starts[lane] :][:calls][-1:]
            counted = own.tolist() == self._op_count[source[end - 1 : end]].tolist()
            counted &= self._op_count[source[end]] not in own
            if self._explain(lane, calls, self._signature[source[end:]], counted=counted) and self.gaps[lane]:
                self._note_trouble([lane])
