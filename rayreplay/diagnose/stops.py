"""Whether a rank whose log ends early has stopped, or is itself waiting.

    rank 0:                          AllReduce with rank 1
    rank 1:  Recv from rank 2
    rank 2:  (no log)

Rank 1 never makes the AllReduce, but it may be waiting in the Recv. A call is logged when it is enqueued,
and a host runs ahead of its GPU, so the call that a rank waits in need not be its last one. A dump says
which calls have finished. In a log, any of a rank's last calls may be *unfinished*: as many as the waiting
ranks are seen to have run ahead.
"""

from functools import cached_property

import numpy as np

from rayreplay.columns.arrays import changes, marked
from rayreplay.columns.tables import array, text_in
from rayreplay.diagnose.hang import Hang
from rayreplay.match.gaps import Confidence
from rayreplay.match.matching import Matching
from rayreplay.match.ordering import downstream
from rayreplay.model.events import EventKind

_WAITED_IN_VAIN = [
    str(kind)
    for kind in (EventKind.TIMEOUT, EventKind.DUMP_SIGNAL, EventKind.WATCHDOG_STUCK, EventKind.DESYNC)
]
_USUAL_RUN_AHEAD = 8
"""A host may be this many groups ahead of its GPU, even where no waiting rank shows that."""


class Stops:
    """Each rank of `Hang.ended` is in exactly one of the four lists."""

    def __init__(self, matching: Matching, hang: Hang) -> None:
        self._matching, self._hang = matching, hang
        self._rows, self._operations = matching.rows, matching.operations
        self.after_fault: list[int] = []
        """Its last call comes after a mismatch or a skipped call, which may be what stopped it."""
        self.unseen: list[int] = []
        """It may be waiting for a rank that has no log, or in a call whose record was lost."""
        self.entangled: list[int] = []
        """It may be waiting in a call that all members made, for one of them that is stuck."""
        self.stopped: list[int] = []
        """Nothing holds it up."""
        if hang.ended:
            self._sort_ranks()

    @cached_property
    def unfinished(self) -> np.ndarray:
        """By row: the call had not finished, or the input leaves that open."""
        return self._among_last_groups(self._run_ahead)

    def _among_last_groups(self, ahead: int) -> np.ndarray:
        return ~self._rows.completed if self._rows.has_states else self._groups_to_end <= ahead

    @cached_property
    def _groups_to_end(self) -> np.ndarray:
        rows, group = self._rows, self._matching.order.group
        return group[rows.rank_ends[rows.rank] - 1] - group

    @cached_property
    def _run_ahead(self) -> int:
        """The most groups that a rank is seen to enqueue after the one that it waits in."""
        return int(self._groups_to_end[list(self._hang.waits.pending.values())].max(initial=0))

    def unfinished_rows(self, ranks: list[int]) -> np.ndarray:
        return np.flatnonzero(
            self.unfinished & marked(np.array(ranks, int), len(self._logged))[self._rows.rank]
        )

    @cached_property
    def _logged(self) -> np.ndarray:
        return array(self._rows.job.ranks, "logged", False)

    @cached_property
    def _may_wait_unseen(self) -> np.ndarray:
        """By rank."""
        matching, rows, operations = self._matching, self._rows, self._operations
        # Hosts that are seen to run ahead may have run further, from an earlier call with an absent rank.
        recent = self._among_last_groups(max(4 * self._run_ahead, _USUAL_RUN_AHEAD))
        blocked = downstream(
            rows, operations, matching.order, operations.partial & ~operations.holding(~recent)
        )
        waits = recent & blocked[operations.of_row]
        waits |= self.unfinished & operations.partial[operations.of_row]
        if matching.starts_late and not rows.has_states:
            # An excerpt may not show which Send belongs to which Recv until all ranks have met in a call.
            together = operations.first_row[operations.tasks == len(self._logged)]
            step = matching.order.step[matching.order.call]
            unsure = (matching.confidence < Confidence.EXACT)[operations.of_row]
            waits |= self.unfinished & rows.p2p & (unsure | (step <= step[together].min(initial=rows.size)))
        if matching.explained_by_loss.any():  # calls that seem to disagree may really do so
            disputed = downstream(rows, operations, matching.order, matching.explained_by_loss)
            waits |= disputed[operations.of_row]
        waits |= np.roll(rows.opens_rank, -1) & matching.may_wait_unseen[matching.order.call]
        return marked(rows.rank[waits], len(self._logged))

    def _sort_ranks(self) -> None:
        matching, rows, operations = self._matching, self._rows, self._operations
        after_fault = downstream(rows, operations, matching.order, matching.diverging)
        # Where peers were guessed, any rank may be the true partner in a call that differs.
        may_be_any_rank = matching.pairing_is_guessed and matching.differs.any()
        others = []
        for rank in self._hang.ended:
            last = rows.last_row(rank)
            if may_be_any_rank or (last is not None and after_fault[operations.of_row[last]]):
                self.after_fault.append(rank)
            elif self._may_wait_unseen[rank] or matching.losses.ends_log(rank):
                self.unseen.append(rank)
            else:
                others.append(rank)
        entangled = self._entangled(others)
        # A rank that stopped cannot be why another log ends before it, so what ends that log may hold it up.
        later = downstream(rows, operations, matching.order, operations.holding(rows.last_rows(self.unseen)))
        entangled[rows.rank[later[operations.of_row]]] = True
        if matching.pairing_is_guessed:  # it may be the one that is in a like call which others never make
            like = np.isin(rows.signature, rows.signature[operations.first_row[operations.stalled]])
            entangled[rows.rank[like & np.roll(rows.opens_rank, -1) & ~rows.p2p]] = True
        if self.unseen:
            entangled[others] |= operations.partial[[self._hang.ended[rank] for rank in others]]
        for rank in others:
            (self.entangled if entangled[rank] else self.stopped).append(rank)

    def _entangled(self, ranks: list[int]) -> np.ndarray:
        """By rank: it has an unfinished call that another rank whose log ends may be holding up.

        A rank that freezes after it has enqueued a call holds up its neighbours in the ring, while the other
        members finish and go on. So of several logs that end in one call, only one need be at fault. The
        exception is the ranks of one whole host, if ranks elsewhere got past that call.
        """
        rows, operations = self._rows, self._operations
        tasks = self.unfinished_rows(ranks)
        among = np.bincount(
            operations.of_row[self.unfinished_rows(ranks + self.unseen)], None, operations.size
        )
        shared = (among > 1) & (rows.peer != rows.rank)[operations.first_row]
        if rows.has_states:
            # A dump also shows a collective that every member entered and none finished.
            shared |= ~operations.holding(rows.completed | rows.p2p)
        elif (
            self.are_one_host(ranks)
            and (among < operations.tasks)[operations.of_row[rows.last_rows(ranks)]].all()
        ):
            shared[:] = False
        return marked(rows.rank[tasks[shared[operations.of_row[tasks]]]], len(self._logged))

    def are_one_host(self, ranks: list[int]) -> bool:
        hosts = self._rows.job.ranks["host"].to_pylist()
        host = hosts[ranks[0]] if ranks else None
        return host is not None and {rank for rank, own in enumerate(hosts) if own == host} == set(ranks)

    @cached_property
    def show_a_hang(self) -> bool:
        """Whether the job hung. If not, the input merely ends, as an excerpt or a running job's log does.

        A timeout or a dump settles it. Without those, the ends of the logs have to look like a hang: most
        of the job is there, few ranks stop, and the others have got as far as they could.
        """
        ranks = self.stopped + self.entangled
        if self.hang_is_stated:
            return True
        if not self._logged.all():
            if self._matching.starts_late or 2 * self._logged.sum() <= len(self._logged):
                return False
            if self.unseen:
                return True
        if not ranks:
            return False
        in_one_place = len(ranks) == 1 or self.are_one_host(ranks)
        if self.share_files or self._matching.starts_late:
            return in_one_place and not (self.look_cut or self._others_end_early() or self._still_logs(ranks))
        places = {self._hang.ended[rank] for rank in ranks}
        return in_one_place or len(places) == 1 or 4 * len(ranks) <= len(self._logged)

    @cached_property
    def look_cut(self) -> bool:
        """Whether the logs end in several unrelated places, as when a file that ranks share is cut.

        Such a cut can fall inside a group, so that ranks seem to leave out the rest of it.
        """
        places = len(self._hang.bypassed) + len(self._hang.deadlocks) + bool(self.stopped or self.entangled)
        return places > 1 and self.share_files and not self.hang_is_stated

    @cached_property
    def every_dump_waits(self) -> bool:
        """Whether the input is dumps, and each has a call in flight."""
        rows = self._rows
        return len(rows.ranks_of(rows.in_flight)) + len(rows.absent_ranks) == len(rows.job.ranks)

    @cached_property
    def hang_is_stated(self) -> bool:
        """Whether the input has a timeout or dumps."""
        return self._rows.has_states or bool(text_in(self._rows.job.events, "kind", *_WAITED_IN_VAIN).any())

    @cached_property
    def share_files(self) -> bool:
        """Whether some ranks logged their calls to the same file."""
        files = array(self._rows.job.tasks, "file")[self._rows.opens_rank]
        return len(np.unique(files)) < len(files)

    def _still_logs(self, ranks: list[int]) -> bool:
        """Whether one of these ranks made the last call in the only file, and may just be catching up."""
        rows, flow = self._rows, self._operations.flows.of_row
        last = int(array(rows.job.tasks, "line", 0).argmax())
        if np.ptp(array(rows.job.tasks, "file")) or (rank := int(rows.rank[last])) not in ranks:
            return False
        # It is past a message that it lacks if, the time before, that message came before its last one.
        own = flow[rows.rank == rank]
        lacking = np.flatnonzero(own == self._operations.flow[self._hang.ended[rank]])
        like_last = np.flatnonzero(own == flow[last])
        return not (rows.p2p[last] and len(lacking) and len(like_last) > 1 and lacking[-1] < like_last[-2])

    def _others_end_early(self) -> bool:
        """Whether some log ends before the first call that hangs, although nobody waits for that rank."""
        rows, order, hang = self._rows, self._matching.order, self._hang
        first = order.step_of(self._operations.first_row[list(hang.ended.values())]).min()
        last = np.flatnonzero(changes(rows.rank[::-1])[::-1])
        early = rows.rank[last[order.step_of(last) < first]]
        early = early[~self._may_wait_unseen[early]].tolist()
        return any(rank not in hang.ended and rank not in hang.waits.waits_for for rank in early)
