"""Lines a flow's queues up again after a call that one of them skipped, added or lost.

    by order              realigned
    rank 0:  A B C D      rank 0:  A B C D
    rank 1:  A C D        rank 1:  A . C D

Matching by order alone reports two mismatches and a missing D. So the queues are read side by side, and
where they disagree, the shift after which they agree for longest wins. Here that is one gap, at B.

Among identical calls a gap shows only at the end: `A A A B` against `A A B` puts it at the third A.
`relocate` may find that it belongs earlier.
"""

from collections.abc import Iterable

import numpy as np

from rayreplay.columns.arrays import marked
from rayreplay.match.flows import RankQueue
from rayreplay.match.gaps import Confidence, Gap, GappedQueue, queue_positions
from rayreplay.match.losses import Losses
from rayreplay.match.operations import Operations
from rayreplay.match.rows import TaskColumns

_LOOK_AHEAD = 64
"""Queues that agree for this many calls are in step."""
_LONGEST_SKIP = 4096
_MOST_REPAIRS = 2000
"""Besides those for losses. A log with more disagreements than this is matched by order from there on."""


def realign(rows: TaskColumns, losses: Losses, by_order: Operations) -> tuple[Operations, np.ndarray]:
    """The operations with gaps where matching by order leaves doubt, and each flow's `Confidence`."""
    gapped, confidence = _read_flows(rows, losses, by_order)
    # Several queues of a rank may have used the same loss, but one record explains only one call.
    settled = [losses.settle(queue) for queue in gapped if confidence[queue.flow] != Confidence.UNRELIABLE]
    if any(settled):
        gapped, confidence = _read_flows(rows, losses, by_order)
    return Operations(rows, by_order.flows, gapped) if gapped else by_order, confidence


def _read_flows(
    rows: TaskColumns, losses: Losses, by_order: Operations
) -> tuple[list[GappedQueue], np.ndarray]:
    """The queues that have gaps, and each flow's `Confidence`."""
    flows = by_order.flows
    suspect = marked(by_order.flow[by_order.differs], len(flows))
    if losses.size:
        suspect[by_order.flow[by_order.incomplete]] = True
        # Queues that each lost a record are as long as each other, and out of step in between.
        losers = marked(losses.rank[losses.rank >= 0], len(rows.job.ranks))
        suspect |= np.bincount(flows.of_row[losers[rows.rank] & (flows.position == 0)], None, len(flows)) > 1
    gapped: list[GappedQueue] = []
    confidence = np.full(len(flows), Confidence.EXACT, np.int8)
    repairs = _MOST_REPAIRS + 4 * losses.size
    for flow in np.flatnonzero(suspect).tolist():
        comm, queues = flows.comm[flow], flows.queues(flow)
        aligner = _Aligner(rows, losses, comm, queues)
        repairs -= aligner.line_up(max(repairs, 2))
        if aligner.unexplained_near_loss and losses.could_even_out(comm, queues):
            aligner.blame_losses()
        confidence[flow] = aligner.confidence
        own = zip(queues, aligner.gaps, strict=True)
        gapped.extend(GappedQueue(flow, queue, sorted(gaps)) for queue, gaps in own if gaps)
    return gapped, confidence


class _Aligner:
    """Reads one flow's queues side by side and records their gaps. A queue is named by its index.

    `_position` is how far the flow has been read. A queue's next call has index `_position - _shift`,
    where `_shift` is the total length of its gaps so far. Its latest gap ends at position `_resumes`.
    """

    def __init__(self, rows: TaskColumns, losses: Losses, comm: int, queues: list[RankQueue]) -> None:
        self.queues = queues
        self.gaps: list[list[Gap]] = [[] for _ in queues]
        self.confidence = Confidence.EXACT
        self.unexplained_near_loss = False
        """The queues disagree soon after a loss, in a way that no placement of the loss explains."""
        self._sites = [losses.sites(queue.rank, comm, queue.rows) for queue in queues]
        self._unreliable = losses.unreliable[[queue.rank for queue in queues]]
        subset = np.concatenate([queue.rows for queue in queues])
        self._signature, self._op_count = rows.signature[subset], rows.op_count[subset]
        self._lengths = np.array([len(queue.rows) for queue in queues])
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._after_loss = np.zeros(len(subset), bool)
        for start, length, sites in zip(self._starts, self._lengths, self._sites, strict=True):
            near = np.concatenate([sites.at, sites.at + 1])  # a call on the torn line itself may come first
            self._after_loss[start + near[near < length]] = True
        # In a damaged log a record can vanish whole. Only a jump in `opCount` then shows it.
        self._jumps = np.zeros(len(subset), bool)
        if losses.size:
            consecutive = rows.previous_on_comm[subset[1:]] == subset[:-1]
            self._jumps[1:] = consecutive & (np.diff(self._op_count) > 1)
        self._after_loss |= self._jumps
        # By queue: the last call in its rank's log, or None if that call is in this flow.
        last = rows.rank_ends[[queue.rank for queue in queues]] - 1
        self._endings = [
            None if row in queue.rows[-1:] else (rows.comm[row], rows.signature[row])
            for queue, row in zip(queues, last, strict=True)
        ]
        self._position = 0
        self._shift = np.zeros(len(queues), np.int64)
        self._resumes = np.zeros(len(queues), np.int64)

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
                    self._note_unexplained(active)
                self._position += 1
        self._close_tails()
        self._offset_equal_losses()
        if not any(self.gaps) and any(sites.records[sites.owned].any() for sites in self._sites):
            self.confidence = Confidence.APPROXIMATE  # a record was lost, and nothing shows where
        return met

    def blame_losses(self) -> None:
        """Count every gap, and every queue that ends early, as lost records and not as skipped calls."""
        self.confidence = Confidence.UNRELIABLE
        ends = self._lengths + [sum(gap.length for gap in gaps) for gaps in self.gaps]
        tails = (ends.max() - ends).tolist()
        for gaps, calls, tail in zip(self.gaps, self._lengths.tolist(), tails, strict=True):
            gaps[:] = [gap._replace(lost=True) for gap in gaps] + [Gap(calls, tail, lost=True)] * (tail > 0)

    def _note_unexplained(self, queues: Iterable[int]) -> None:
        """Record whether a disagreement that no loss explained lies soon after a loss in these queues."""
        for queue in queues:
            distance = min(self._cursor(queue), self._lengths[queue]) - self._sites[queue].at
            self.unexplained_near_loss |= bool(((distance >= 0) & (distance < _LOOK_AHEAD)).any())

    def _advance(self) -> bool:
        """Move to the next position at which the queues disagree, if there is one."""
        width = 32
        while self._position < (self._lengths + self._shift).max():
            position = self._position + np.arange(width)
            index = position - self._shift[:, None]
            valid = (index < self._lengths[:, None]) & (position >= self._resumes[:, None])
            flat = np.where(valid, self._starts[:, None] + index, 0)
            flat = np.where(valid, flat, flat.max(axis=0))  # a queue with no call here copies another
            signature, op_count = self._signature[flat], self._op_count[flat]
            differs = (signature != signature[0]).any(axis=0)
            differs |= (op_count != op_count[0]).any(axis=0) & (self._after_loss[flat] & valid).any(axis=0)
            if differs.any():
                self._position += int(differs.argmax())
                return True
            self._position += width
            width = min(4 * width, max(2**20 // len(self.queues), 32))
        return False

    def _cursor(self, queue: int) -> int:
        """How many of the queue's calls have been read."""
        return int(self._position - self._shift[queue])

    def _heads(self, queues: np.ndarray) -> np.ndarray:
        """The next call of each queue, as an index into `_signature` and `_op_count`."""
        return self._starts[queues] + self._position - self._shift[queues]

    def _same_launch(self, queues: np.ndarray, heads: np.ndarray) -> bool:
        """Whether `opCount` shows the queues to be at one call, whatever they lost before."""
        if self._after_loss[heads].any() or (heads == self._starts[queues]).any():
            return False
        return not np.ptp(self._op_count[heads]) and (self._op_count[heads - 1] < self._op_count[heads]).all()

    def _ahead(self, values: np.ndarray, queue: int) -> np.ndarray:
        """The values of the queue's calls that have not been read yet."""
        return values[self._starts[queue] :][self._cursor(queue) : self._lengths[queue]]

    def _behind(self, values: np.ndarray, queue: int) -> np.ndarray:
        """The values of the queue's calls that have been read."""
        return values[self._starts[queue] :][: min(self._cursor(queue), self._lengths[queue])]

    def _in_step(self, queue: int, other: int) -> bool:
        """Whether two queues' last few calls had equal `opCount`, so that theirs can be compared."""
        own, theirs = (self._behind(self._op_count, which)[::-1] for which in (queue, other))
        last = min(self._position - max(self._resumes[queue], self._resumes[other]), 4)
        return bool(np.array_equal(own[:last], theirs[:last]))

    def _follow_op_count(self, active: np.ndarray, left: np.ndarray) -> bool:
        """Open a gap in each queue whose `opCount` jumps at a loss. Returns whether there was one.

        If rank 0 logs `opCount` 4, 5, 6 and rank 1 logs 4, a torn line and 6, the torn line was call 5.
        The leader is the queue with the lowest number at this position, here rank 0.
        """
        heads = self._heads(active)
        leader = int(active[np.lexsort((-left[active], self._op_count[heads]))[0]])
        op_counts, signatures = self._ahead(self._op_count, leader), self._ahead(self._signature, leader)
        opened = False
        for queue, head in zip(active[self._after_loss[heads]], heads[self._after_loss[heads]], strict=True):
            sites, cursor = self._sites[queue], self._cursor(queue)
            near = np.flatnonzero((sites.at == cursor) | (sites.at == cursor - 1))
            length = int(np.searchsorted(op_counts, self._op_count[head]))
            room = max(sites.records[near].sum(), self._jumps[head] * (left[leader] - left[queue]))
            if (
                0 < length <= min(room, len(op_counts) - 1)
                and (op_counts[length], signatures[length]) == (self._op_count[head], self._signature[head])
                and self._in_step(queue, leader)
            ):
                spent = np.minimum(np.cumsum(sites.records[near]), length)
                sites.records[near] -= np.diff(spent, prepend=0)
                self.gaps[queue].append(Gap(cursor, length, lost=True))
                self._pause(queue, length)
                opened = True
        return opened

    def _follow_calls(self, active: np.ndarray, left: np.ndarray) -> bool:
        """Open gaps where later calls show a queue to be ahead of the majority, or behind it.

        The leader is one of the majority. If it has `B C D` left, a queue with `C D` gets a gap. One with
        `X B C D` has an extra call, so the majority gets the gap. Returns whether any gap was opened.
        """
        heads = self._signature[self._heads(active)]
        _, kind, votes = np.unique(heads, return_inverse=True, return_counts=True)
        best = np.lexsort((left[active], votes[kind]))[-1]
        leader, majority = int(active[best]), active[kind == kind[best]]
        opened = False
        for queue in active[kind != kind[best]].tolist():
            shift = self._best_shift(queue, leader)
            if shift > 0:
                self._open(queue, leader, shift)
                opened = True
            elif shift < 0:
                for other in majority.tolist():
                    self._open(other, queue, -shift)
                return True
        return opened

    def _best_shift(self, queue: int, leader: int) -> int:
        """How many of the leader's calls the queue lacks. Negative if it has more; 0 for a plain mismatch."""
        # A shift is scored by the agreement after it, then by whether losses or the queues' lengths back it.
        # Up to three calls in a row may differ, or have changed places, without either queue shifting.
        best, choice = max((self._agreement(queue, skip, leader, skip), 1, 0) for skip in (1, 2, 3)), 0
        if self._differs_once(queue, leader):
            return 0
        for sign, short, long in (1, queue, leader), (-1, leader, queue):
            own, theirs = self._ahead(self._signature, short), self._ahead(self._signature, long)
            surplus, sites = len(theirs) - len(own), self._sites[short]
            earlier = sites.at <= self._cursor(short)
            fitting = earlier & (sites.likely | (sites.at == self._cursor(short)))
            lengths = np.flatnonzero(theirs[:_LONGEST_SKIP] == own[0])[:16].tolist()
            for length in {*lengths, surplus} if surplus > 0 else lengths:
                agreement = self._agreement(short, 0, long, length)
                backing = 2 * (length == surplus)
                backing += sum(3 for lost in (earlier, fitting) if length <= sites.records[lost].sum())
                if agreement >= (1 if backing else 2) and (score := (agreement, backing, -length)) > best:
                    best, choice = score, sign * length
        return choice

    def _differs_once(self, queue: int, other: int) -> bool:
        """Whether two queues differ in this call alone, as `X A A` and `A A` do if the second log was cut.

        A gap would fit as well. It is preferred only if records were lost, or if both logs end in the same
        call on another flow, which shows that neither was cut.
        """
        own, theirs = (self._ahead(self._signature, which)[1:] for which in (queue, other))
        overlap = min(len(own), len(theirs))
        if not overlap or not np.array_equal(own[:overlap], theirs[:overlap]):
            return False
        lossy = any(self._sites[which].records.any() for which in (queue, other))
        return not lossy and (self._endings[queue] is None or self._endings[queue] != self._endings[other])

    def _agreement(self, queue: int, skip: int, other: int, other_skip: int) -> int:
        """For how many calls two queues agree, after skipping some.

        Agreeing until both end, or until either may have lost a record, counts as being in step.
        """
        own, theirs = self._ahead(self._signature, queue), self._ahead(self._signature, other)
        left = len(own) - skip, len(theirs) - other_skip
        overlap = min(*left, _LOOK_AHEAD)
        if overlap < 0:
            return 0
        differs = own[skip:][:overlap] != theirs[other_skip:][:overlap]
        agreed = int(differs.argmax()) if differs.any() else overlap
        for which, start in (queue, skip), (other, other_skip):
            if agreed and self._ahead(self._after_loss, which)[start + 1 : start + agreed + 1].any():
                return _LOOK_AHEAD
        return _LOOK_AHEAD if left == (agreed, agreed) else agreed

    def _pause(self, queue: int, length: int) -> None:
        """Shift the queue's remaining calls past a gap of this length."""
        self._shift[queue] += length
        self._resumes[queue] = self._position + length

    def _open(self, queue: int, leader: int, length: int) -> None:
        """Give the queue a gap for the leader's next `length` calls: lost where a loss fits, else skipped."""
        op_counts = self._ahead(self._op_count, leader)[:length]
        same_launch = op_counts[-1] in self._behind(self._op_count, queue)[-1:]
        counted = self._in_step(queue, leader) and not same_launch
        lacking = self._ahead(self._signature, leader)[:length]
        if unexplained := self._explain(queue, self._cursor(queue), lacking, counted=counted):
            self.gaps[queue].append(Gap(self._cursor(queue), unexplained, lost=False))
            self._note_unexplained([queue, leader])
        self._pause(queue, length)

    def _explain(self, queue: int, cursor: int, lacking: np.ndarray, *, counted: bool) -> int:
        """Count as much of a gap as possible as lost records, and return the length of the rest.

        `lacking` holds the signatures of the calls in the gap. A loss further back can explain it if the
        calls in between are identical: `A <torn> A B` against `A A A B` disagrees only at B. It cannot if the
        queue is `counted`: its `opCount` agreed with the others' after that loss.
        """
        sites, left = self._sites[queue], len(lacking)
        calls = np.concatenate([self._signature[self._starts[queue] :][:cursor], lacking])
        usable = (sites.records > 0) & (sites.at >= (cursor - 1 if counted else 0))
        # Ray reports the lines that it folded some time afterwards, and does not say whose they were.
        usable &= (sites.at <= cursor) | ~sites.owned
        # Prefer a loss that is known to be this rank's, then one in a likely place, then the nearest.
        preferred = np.lexsort((np.abs(sites.at - cursor), ~sites.likely, ~sites.owned))
        candidates = preferred[usable[preferred]]
        for site in candidates[: left + 16].tolist():
            at, length = min(int(sites.at[site]), cursor), min(int(sites.records[site]), left)
            if left and np.array_equal(calls[at:cursor], calls[at + length : cursor + length]):
                self.gaps[queue].append(Gap(at if sites.owned[site] else cursor, length, lost=True))
                if at < cursor or not sites.owned[site]:
                    self.confidence = Confidence.APPROXIMATE
                sites.records[site] -= length
                left -= length
        if left and self._unreliable[queue]:
            self.gaps[queue].append(Gap(cursor, left, lost=True))
            return 0
        return left

    def _offset_equal_losses(self) -> None:
        """Add the gaps that no disagreement shows, because every queue lost one of a run of identical calls.

        `A <torn> A A` and `A A A <torn>` both read `A A A`, yet their second calls are not one operation.
        """
        spare = [np.flatnonzero(sites.owned & sites.likely & (sites.records == 1)) for sites in self._sites]
        if (self._signature == self._signature[0]).all():
            for lost in zip(*spare, strict=False):
                for gaps, sites, site in zip(self.gaps, self._sites, lost, strict=True):
                    gaps.append(Gap(int(sites.at[site]), 1, lost=True))
                self.confidence = Confidence.APPROXIMATE

    def _close_tails(self) -> None:
        """A queue that ends early gets a gap only for what it lost. The rest is where its rank stopped."""
        ends = self._lengths + self._shift
        source = np.zeros(ends.max(), np.int64)  # by position: one call that is there
        for queue in np.argsort(ends).tolist():
            calls = self._lengths[queue]
            source[queue_positions(calls, self.gaps[queue])] = self._starts[queue] + np.arange(calls)
        for queue in np.flatnonzero(ends < len(source)).tolist():
            calls, end = int(self._lengths[queue]), ends[queue]
            own = self._op_count[self._starts[queue] :][:calls][-1:]
            counted = own.tolist() == self._op_count[source[end - 1 : end]].tolist()
            counted &= self._op_count[source[end]] not in own
            unexplained = self._explain(queue, calls, self._signature[source[end:]], counted=counted)
            if unexplained and self.gaps[queue]:
                self._note_unexplained([queue])
