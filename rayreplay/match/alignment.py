"""Lines a flow's queues up, where one of them skipped, added or lost a call.

    by order              aligned
    rank 0:  A B C D      rank 0:  A B C D
    rank 1:  A C D        rank 1:  A . C D

Matching by order alone reports two mismatches and a missing D. So the queues are read side by side, once,
with a stop at each loss and at each disagreement. There the first of these that applies opens a gap:

1. `opCount` jumps over a loss.
2. The rank lost a record here, and its later calls agree at least as well with a gap as without.
3. The calls differ, and agree for longer after a gap than in place. Here that is one gap, at B.

A gap is never moved or taken back.
"""

from collections import defaultdict

import numpy as np

from rayreplay.columns.arrays import common_length, marked
from rayreplay.match.flows import Flows
from rayreplay.match.gaps import Confidence, Gap, GappedQueue, queue_positions
from rayreplay.match.losses import Losses, LossSites
from rayreplay.match.operations import Operations
from rayreplay.match.ordering import Order
from rayreplay.match.rows import TaskColumns
from rayreplay.match.shifts import (
    IN_STEP,
    Unread,
    agreement,
    agreement_in_place,
    partners_by_time,
)

_MOST_DISAGREEMENTS = 2000
"""This limits the time spent on a job that is wrong throughout. Each flow's first ones are always read."""


def align(
    rows: TaskColumns, losses: Losses, by_order: Operations, order: Order
) -> tuple[list[GappedQueue], np.ndarray]:
    """The queues that have gaps, and each flow's `Confidence`. `order` is that of the matching by order."""
    flows = by_order.flows
    in_cycle = (order.cycle >= 0) | (order.crossed >= 0)
    may_lack_calls = marked(flows.of_row[in_cycle], len(flows))
    if by_order.incomplete.any():
        may_lack_calls[flows.of_row[rows.op_count_jumps]] = True
    may_lack_calls |= rows.comms_with(losses.owners)[flows.comm] | (losses.rank < 0).any()
    suspect = may_lack_calls & marked(by_order.flow[by_order.incomplete], len(flows))
    suspect[by_order.flow[by_order.differs]] = True
    suspect[flows.of_row[losses.like_row[losses.like_row >= 0]]] = True

    aligners = {flow: _Aligner(rows, losses, flows, flow) for flow in np.flatnonzero(suspect).tolist()}
    budget = _MOST_DISAGREEMENTS
    for aligner in aligners.values():
        budget -= aligner.read(max(budget, 2))
    # A queue also ends early if its rank hangs. So the ends get only the losses that found no place.
    gapped: list[GappedQueue] = []
    confidence = np.full(len(flows), Confidence.EXACT, np.int8)
    for flow, aligner in aligners.items():
        confidence[flow] = aligner.finish(in_cycle)
        own = zip(aligner.queues, aligner.gaps, strict=True)
        gapped.extend(GappedQueue(flow, queue, sorted(gaps)) for queue, gaps in own if gaps)
    return gapped, confidence


class _Aligner:
    """Reads one flow's queues side by side and records their gaps. A queue is named by its index.

    `_position` is how far the flow has been read. A queue's next call has index `_position - _shift`,
    where `_shift` is the total length of its gaps so far. Its latest gap ends at position `_resumes`.
    """

    def __init__(self, rows: TaskColumns, losses: Losses, flows: Flows, flow: int) -> None:
        self._rows, self._losses, self._comm = rows, losses, flows.comm[flow]
        self.queues = flows.queues(flow)
        self.gaps: list[list[Gap]] = [[] for _ in self.queues]
        self._confidence = Confidence.EXACT
        self._disagree_after_loss = False
        subset = np.concatenate([queue.rows for queue in self.queues])
        self._signature, self._op_count = rows.signature[subset], rows.op_count[subset]
        self._ranks = np.array([queue.rank for queue in self.queues])
        self._lengths = np.array([len(queue.rows) for queue in self.queues])
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._position = 0
        self._shift, self._resumes = np.zeros((2, len(self.queues)), np.int64)

        self._sites: dict[int, LossSites] = {}
        self._jumps = rows.op_count_jumps[subset]  # a line can vanish whole, and only `opCount` shows that
        self._after_loss, self._after_own_loss = self._jumps.copy(), np.zeros(len(subset), bool)
        shared = (losses.rank < 0).any()
        for index, queue in enumerate(self.queues):
            if (shared or losses.owners[queue.rank]) and len((sites := losses.sites(self._comm, queue)).at):
                self._sites[index] = sites
                inner = sites.at < len(queue.rows)
                self._after_loss[self._starts[index] + sites.at[inner]] = True
                self._after_own_loss[self._starts[index] + sites.at[inner & sites.owned]] = True

    def read(self, most: int) -> int:
        """Open the gaps within the queues, until `most` disagreements were no loss. Returns how many were."""
        met = 0
        while met < most and self._advance():
            active = np.flatnonzero((self._left() > 0) & (self._resumes <= self._position))
            if self._follow_op_count(active) or self._follow_losses(active):
                continue
            if not np.ptp(self._signature[self._heads(active)]):
                self._position += 1
                continue
            met += not self._sites
            if not self._follow_calls(active):
                met += bool(self._sites)
                if not self._at_one_launch(active):
                    self._note_disagreement(active.tolist())
                self._position += 1
        return met

    def finish(self, in_cycle: np.ndarray) -> Confidence:
        """Open the gaps of the queues that end early. What is left is where their ranks stopped."""
        ends = self._lengths + self._shift
        longest = np.flatnonzero(ends == ends.max()).tolist()
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for queue in np.flatnonzero(ends < ends.max()).tolist():
            cyclic = in_cycle[self.queues[queue].rows]
            if queue in self._sites:
                alike[ends[queue], -1 - queue].append(queue)
            elif cyclic.any():
                alike[ends[queue], int(cyclic.argmax())].append(queue)
        for (end, _), short in alike.items():
            self._position = int(end)
            self._open(short, longest, int(ends.max() - end), at_end=True)
        if self._disagree_after_loss and self._losses.could_even_out(self._comm, self.queues):
            return self._count_all_as_lost()
        return self._confidence

    def _count_all_as_lost(self) -> Confidence:
        ends = self._lengths + [sum(gap.length for gap in gaps) for gaps in self.gaps]
        tails = (ends.max() - ends).tolist()
        for gaps, calls, tail in zip(self.gaps, self._lengths.tolist(), tails, strict=True):
            gaps[:] = [gap._replace(lost=True) for gap in gaps] + [Gap(calls, tail, lost=True)] * (tail > 0)
        return Confidence.UNRELIABLE

    def _at_one_launch(self, queues: np.ndarray) -> bool:
        """Whether `opCount` shows the queues to be at one call, whatever they lost before."""
        heads = self._heads(queues)
        if self._after_loss[heads].any() or (heads == self._starts[queues]).any():
            return False
        return not np.ptp(self._op_count[heads]) and (self._op_count[heads - 1] < self._op_count[heads]).all()

    def _note_disagreement(self, queues: list[int]) -> None:
        self._disagree_after_loss |= any(
            self._sites[queue].at[0] <= self._cursor(queue) for queue in queues if queue in self._sites
        )

    def _advance(self) -> bool:
        """Move to the next position that has a disagreement or follows a loss, if there is one."""
        width = 4
        while self._position < (self._lengths + self._shift).max():
            position = self._position + np.arange(width)
            index = position - self._shift[:, None]
            valid = (index < self._lengths[:, None]) & (position >= self._resumes[:, None])
            flat = np.where(valid, self._starts[:, None] + index, 0)
            flat = np.where(valid, flat, flat.max(axis=0))  # a queue with no call here copies another
            signature, op_count = self._signature[flat], self._op_count[flat]
            stops = (signature != signature[0]) | self._after_own_loss[flat]
            stops |= self._after_loss[flat] & (op_count != op_count[0]).any(axis=0)
            if (stop := (stops & valid.any(axis=0)).any(axis=0)).any():
                self._position += int(stop.argmax())
                return True
            self._position += width
            width = min(8 * width, max(2**20 // len(self.queues), 4))
        return False

    def _cursor(self, queue: int) -> int:
        """How many of the queue's calls have been read."""
        return int(min(self._position - self._shift[queue], self._lengths[queue]))

    def _left(self) -> np.ndarray:
        return self._lengths - (self._position - self._shift)

    def _heads(self, queues: np.ndarray | list[int]) -> np.ndarray:
        """The next call of each queue, as an index into `_signature` and `_op_count`."""
        return self._starts[queues] + self._position - self._shift[queues]

    def _of(self, values: np.ndarray, queue: int) -> np.ndarray:
        return values[self._starts[queue] :][: self._lengths[queue]]

    def _unread(self, queue: int) -> Unread:
        return Unread(
            *(self._of(each, queue)[self._cursor(queue) :] for each in (self._signature, self._after_loss))
        )

    def _in_step(self, queue: int, other: int) -> bool:
        """Whether two queues' last calls had equal `opCount`, so that theirs can be compared."""
        if self._position == max(self._resumes[queue], self._resumes[other]):
            return True
        return not np.ptp(self._op_count[self._heads([queue, other]) - 1])

    def _pause(self, queue: int, length: int) -> None:
        """Shift the queue's remaining calls past a gap of this length."""
        self._shift[queue] += length
        self._resumes[queue] = self._position + length

    def _lose(self, queue: int, length: int) -> None:
        """Open a gap for records that the queue lost right here."""
        cursor = self._cursor(queue)
        if sites := self._sites.get(queue):
            near = sites.between(cursor - 1, cursor)  # a call on the torn line itself may come first
            near = near[np.lexsort((~sites.likely[near], -sites.at[near], ~sites.owned[near]))]
            sites.use(near, length, certain=True)
        self.gaps[queue].append(Gap(cursor, length, lost=True))
        self._pause(queue, length)

    def _follow_op_count(self, active: np.ndarray) -> bool:
        """If rank 0 logs `opCount` 4, 5, 6 and rank 1 logs 4, a torn line and 6, the torn line was call 5.

        The leader is the queue with the lowest number at this position, here rank 0.
        """
        heads, left = self._heads(active), self._left()
        leader = int(active[np.lexsort((-left[active], self._op_count[heads]))[0]])
        op_counts = self._of(self._op_count, leader)[self._cursor(leader) :]
        signatures, opened = self._unread(leader).signature, False
        ahead = self._after_loss[heads] & (self._op_count[heads] > op_counts[0])
        for queue, head in zip(active[ahead].tolist(), heads[ahead], strict=True):
            length, room = int(np.searchsorted(op_counts, self._op_count[head])), 0
            if sites := self._sites.get(queue):
                room = sites.records(sites.between(self._cursor(queue) - 1, self._cursor(queue))).sum()
            if (
                length <= min(max(room, self._jumps[head] * (left[leader] - left[queue])), left[leader] - 1)
                and (op_counts[length], signatures[length]) == (self._op_count[head], self._signature[head])
                and self._in_step(queue, leader)
            ):
                self._lose(queue, length)
                opened = True
        return opened

    def _follow_losses(self, active: np.ndarray) -> bool:
        """Open a gap in a queue whose rank lost records here, if they were calls of this queue."""
        here: dict[int, tuple[int, int]] = {}  # by queue: the records that are likely its own, and all
        for queue in active[self._after_own_loss[self._heads(active)]].tolist():
            sites = self._sites[queue]
            near = sites.between(self._cursor(queue), self._cursor(queue))
            here[queue] = int(sites.likely[near].sum()), int(sites.records(near[sites.owned[near]]).sum())
        if len(here) == len(active) and all(likely for likely, _ in here.values()):
            for queue in here:  # they all lost the same call
                self._lose(queue, 1)
            return True
        left = self._left()
        leader = min(active.tolist(), key=lambda queue: (here.get(queue, (0, 0)), -left[queue]))
        theirs, opened = self._unread(leader), False
        for queue, (likely, records) in here.items():
            if queue == leader or not records or self._numbered_alike(queue, leader):
                continue
            own, length = self._unread(queue), max(likely, 1)
            # One queue may run on further than the other, so agreeing until either ends is enough.
            without, with_gap = (
                IN_STEP
                if 0 < (calls := agreement(own, 0, theirs, skip)) == min(len(own), len(theirs) - skip)
                else calls
                for skip in (0, length)
            )
            if with_gap >= without if likely else with_gap == IN_STEP > without:
                if with_gap == without:
                    self._confidence = Confidence.APPROXIMATE
                self._lose(queue, length)
                opened = True
        return opened

    def _numbered_alike(self, queue: int, leader: int) -> bool:
        """Whether `opCount` shows that the queue's next call is the leader's next, and not a later one."""
        own, theirs = self._heads([queue, leader])
        moves = self._left()[leader] > 1 and self._op_count[theirs] < self._op_count[theirs + 1]
        return bool(moves and self._op_count[own] == self._op_count[theirs] and self._in_step(queue, leader))

    def _follow_calls(self, active: np.ndarray) -> bool:
        """Open gaps where later calls show a queue to be ahead of the majority, or behind it.

        The leader is one of the majority. If it has `B C D` left, a queue with `C D` gets a gap. One with
        `X B C D` has an extra call, so the majority gets the gap. Returns whether any gap was opened.
        """
        _, kind, votes = np.unique(
            self._signature[self._heads(active)], return_inverse=True, return_counts=True
        )
        best = np.lexsort((self._left()[active], votes[kind]))[-1]
        leader, majority = int(active[best]), active[kind == kind[best]].tolist()
        opened = False
        for queue in active[kind != kind[best]].tolist():
            if shift := self._best_shift(queue, leader, outvoted=len(majority) > 1):
                short, long = ([queue], majority) if shift > 0 else (majority, [queue])
                self._open(short, long, abs(shift), at_end=False)
                for each in short:
                    self._pause(each, abs(shift))
                opened = True
                if shift < 0:
                    break
        return opened

    def _best_shift(self, queue: int, leader: int, *, outvoted: bool) -> int:
        """How many of the leader's calls the queue lacks. Negative if it has more; 0 for a plain mismatch."""
        mine, theirs = self._unread(queue), self._unread(leader)
        in_place = agreement_in_place(mine, theirs)
        # `X A A` against `A A` is a mismatch if the second log was cut, and else an extra call.
        if 0 < in_place == min(len(mine), len(theirs)) - 1 and not self._are_whole(queue, leader):
            return 0
        scores = {}
        for sign, short, own, other in (1, queue, mine, theirs), (-1, leader, theirs, mine):
            surplus, sites, lost = len(other) - len(own), self._sites.get(short), 0
            if sites:
                lost = sites.records(sites.between(0, self._cursor(short))).sum()
            for length in {other.find(own.signature[0]), surplus} - {len(other)}:
                agreed = agreement(own, 0, other, length) if length > 0 else 0
                backing = 2 * (length <= lost) + (length == surplus)
                # In a loop, a shift by whole iterations agrees for as long as no shift does.
                beats = agreed > in_place + length if in_place else agreed > (not backing)
                if beats or (agreed == IN_STEP and length <= lost):
                    scores[sign * length] = agreed, backing, -length
        best = [shift for shift, score in scores.items() if score == max(scores.values())]
        return max(best) if len(best) == 1 or (best and outvoted) else 0

    def _are_whole(self, queue: int, other: int) -> bool:
        """Whether losses may explain the queues' lengths, or both logs end in one call on another flow."""
        rows, queues = self._rows, [self.queues[queue], self.queues[other]]
        last = rows.rank_ends[[each.rank for each in queues]] - 1
        alike = not np.ptp(rows.comm[last]) and not np.ptp(rows.signature[last])
        return (alike and last[0] != queues[0].rows[-1]) or queue in self._sites or other in self._sites

    def _open(self, short: list[int], long: list[int], length: int, *, at_end: bool) -> None:
        """The `short` queues lack the next `length` calls of the `long` ones, or as many earlier ones.

        Among identical calls a gap shows only at their end: `A A B` and `A A A B` differ at the third call.
        The other calls of two ranks may show which A is missing.
        """
        queue = self._closest(long[0], short)
        partner = self._closest(queue, long)
        positions = queue_positions(self._lengths[partner], self.gaps[partner])
        cursor, index = self._cursor(queue), int(np.searchsorted(positions, self._position))
        since = max((gap.at for gap in self.gaps[partner] if gap.at <= index), default=0)
        back = min(self._position - self._resumes[short].max(), index - since)
        own = self.queues[queue].rows[cursor - back : cursor]
        theirs = self.queues[partner].rows[index - back : index + length]
        partners = partners_by_time(self._rows, own, theirs)
        missing = np.diff(partners, prepend=-1, append=back + length) - 1
        for each in short:
            for at in np.flatnonzero(missing).tolist():
                gap = Gap(int(self._cursor(each) - back + at), int(missing[at]), lost=False)
                self._add_gap(each, partner, index, gap, at_end=at_end and at == back)

    def _closest(self, queue: int, others: list[int]) -> int:
        """The one of `others` whose rank shares the most collectives with this queue's."""
        if len(others) == 1:
            return others[0]
        rows, rank = self._rows, self.queues[queue].rank
        own = slice(rows.rank_starts[rank], rows.rank_ends[rank])
        shared = np.zeros(len(rows.job.ranks) + 1, np.int64)
        for comm, calls in zip(*np.unique(rows.comm[own][~rows.p2p[own]], return_counts=True), strict=True):
            shared[rows.members(comm)] += calls * (comm != self._comm)
        return others[shared[self._ranks[others]].argmax()]

    def _add_gap(self, queue: int, partner: int, index: int, gap: Gap, *, at_end: bool) -> None:
        """Count as much of a gap as possible as lost records. The rest was skipped, unless it is `at_end`."""
        left = gap.length
        if sites := self._sites.get(queue):
            # An earlier loss can explain it if the calls in between are identical, as in `A <torn> A B`.
            # Ray reports the lines that it folded some time afterwards, and does not say whose they were.
            near = sites.between(gap.at - self._reach(queue, partner, index, gap), self._lengths[queue])
            near = near[~sites.owned[near] | (sites.at[near] <= gap.at)]
            near = near[
                np.lexsort((np.abs(sites.at[near] - gap.at), ~sites.likely[near], ~sites.owned[near]))
            ]
            taken = sites.use(near, left, certain=False)
            for site, length in zip(near[taken > 0], taken[taken > 0].tolist(), strict=True):
                self.gaps[queue].append(
                    Gap(int(sites.at[site]) if sites.owned[site] else gap.at, length, True)
                )
                if sites.at[site] < gap.at or not sites.owned[site]:
                    self._confidence = Confidence.APPROXIMATE
                left -= length
        if left and self._losses.unreliable[self.queues[queue].rank]:
            self.gaps[queue].append(Gap(gap.at, left, lost=True))
        elif left:
            self.gaps[queue] += [gap._replace(length=left)] * (not at_end)
            if self.gaps[queue]:
                self._note_disagreement([queue] if at_end else [queue, partner])

    def _reach(self, queue: int, partner: int, index: int, gap: Gap) -> int:
        """By how many calls the gap could move back, with every call still matched to a like one."""
        index -= self._cursor(queue) - gap.at
        own, theirs = (
            self._of(self._op_count, queue)[: gap.at][-1:],
            self._of(self._op_count, partner)[index:][:1],
        )
        before = self._of(self._op_count, partner)[:index][-1:]
        calls = self._of(self._signature, queue)[: gap.at][::-1]
        reach = max(
            common_length(calls, self._of(self._signature, partner)[: index + length][::-1])
            for length in (1, gap.length)
        )
        # If `opCount` agreed for the last call and moves on for the missing one, nothing was lost earlier.
        return min(reach, 1) if own.tolist() == before.tolist() != theirs.tolist() else reach
