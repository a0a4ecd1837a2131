"""Build communicators by following Sends and Recvs from one member to the next.

Start with one handle, say as comm_rank 0. It sends 100 floats to peer 1, so comm_rank 1 is a handle that
receives 100 floats from peer 0. That one sends to peer 2, and so on.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from rayreplay.columns.grouped import group_by
from rayreplay.identify.candidates import Candidates, Observations
from rayreplay.identify.handles import CommHandle, LoggedRank, Members
from rayreplay.identify.penalties import (
    DIVERGES,
    IMPOSSIBLE,
    UNANSWERED,
    communicators_needed,
    handle_penalty,
    likely_comm_rank,
    neighbour_votes,
    penalty,
    queue_penalty,
)
from rayreplay.identify.sequences import PeerQueues

_MOST_ROLES = 64
"""How many handles, each with another role, are scored for one comm_rank."""
_MOST_STARTS = 6
"""How many comm_ranks are tried for a communicator's first member."""


class PeerSearch:
    """Grows communicators one member at a time, each time with the handle that answers the others best."""

    def __init__(self, handles: Candidates, seen: Observations) -> None:
        self._seen = seen
        self._queues = seen.sequences.queues
        self._nranks = handles[0].nranks
        self._needed = communicators_needed(handles)
        self._votes = neighbour_votes(handles, seen)
        self._free = dict.fromkeys(handles)  # dicts serve as sets that keep their order
        self._position = {handle: position for position, handle in enumerate(handles)}
        self._by_role = {role: dict.fromkeys(same) for role, same in group_by(handles, self._role).items()}
        # The free handles that have a queue, by its peer, direction and digest, in a set for each role.
        self._with_queue: dict[tuple[int, bool, int], list[dict[CommHandle, None]]] = defaultdict(list)
        self._times_named: Counter[int] = Counter()
        for same in self._by_role.values():
            for (peer, sends), queue in self._queues(next(iter(same))).items():
                self._with_queue[peer, sends, queue.digest].append(same)
                self._times_named[peer] += len(same)
        # Where logs may be absent, a handle that fits badly more likely has its peers among those ranks.
        self._highest_penalty = IMPOSSIBLE - 1
        if self._nranks < seen.largest and (seen.partial or not self._adds_up(handles)):
            self._highest_penalty = DIVERGES - 1 if seen.partial else UNANSWERED - 1

    def _adds_up(self, handles: Candidates) -> bool:
        """Whether the handles make whole communicators without too many of any comm_rank."""
        likely = Counter(likely_comm_rank(handle, self._seen) for handle in handles)
        most = max((times for comm_rank, times in likely.items() if comm_rank is not None), default=0)
        return len(handles) % self._nranks == 0 and most <= self._needed

    def _role(self, handle: CommHandle) -> tuple[object, ...]:
        """Equal for handles that could swap places, such as the first stages of two like pipelines.

        Only the first free handle of each role has to be scored.
        """
        queues = tuple((key, queue.digest) for key, queue in self._queues(handle).items())
        return self._seen.comm_ranks.get(handle), queues, frozenset(self._seen.sequences.other_roots(handle))

    def communicators(self) -> Iterator[Members]:
        while self._free:
            first = next((handle for handle in self._free if self._queues(handle)), next(iter(self._free)))
            known = self._seen.comm_ranks.get(first)
            comm_ranks = range(self._nranks) if known is None else [known]
            tried = []
            for comm_rank in sorted(comm_ranks, key=lambda rank: self._doubt(first, rank))[:_MOST_STARTS]:
                members = self._grow(first, comm_rank)
                tried.append((penalty(members, self._seen), members))
                if not tried[-1][0]:
                    break
            members = min(tried, key=lambda attempt: attempt[0])[1]
            for handle in members.values():
                del self._free[handle], self._by_role[self._role(handle)][handle]
            yield members

    def _doubt(self, handle: CommHandle, comm_rank: int) -> tuple[int, int, int]:
        """A sort key for the handle's possible comm_ranks, lowest for the likeliest.

        If the handle is comm_rank 3, someone should answer each of its queues with peer 3, and peer 3
        should be named in about as many queues per communicator as the handle has.
        """
        queues = self._queues(handle)
        points, imbalance = handle_penalty(handle, comm_rank, self._seen), 0
        if not self._seen.partial:
            answers = ((comm_rank, not sends, queue.digest) for (_, sends), queue in queues.items())
            points += sum(answer not in self._with_queue for answer in answers)
            imbalance = round(abs(len(queues) - self._times_named[comm_rank] / self._needed))
        return points, imbalance, -self._votes[handle][comm_rank]

    def _grow(self, handle: CommHandle | None, comm_rank: int) -> Members:
        """A communicator with this first member. Comm_ranks that a member names as peer are filled next."""
        members: Members = {}
        owners: set[LoggedRank] = set()
        expected: dict[int, PeerQueues] = defaultdict(dict)
        untried = dict.fromkeys(range(self._nranks))
        named: dict[int, None] = {}
        while True:
            del untried[comm_rank]
            named.pop(comm_rank, None)
            if handle is not None:
                members[comm_rank] = handle
                owners.add(handle.owner)
                for (peer, sends), queue in self._queues(handle).items():
                    if peer in untried:
                        expected[peer][comm_rank, not sends] = queue
                        named[peer] = None
            if not untried or len(members) == len(self._free):
                return members
            comm_rank = next(iter(named or untried))
            handle = self._choose(comm_rank, expected[comm_rank], members, owners)

    def _choose(
        self, comm_rank: int, expected: PeerQueues, members: Members, owners: set[LoggedRank]
    ) -> CommHandle | None:
        """The free handle that best has the queues that the members so far expect of this comm_rank."""

        def score(handle: CommHandle) -> tuple[int, tuple[int, int, int], int]:
            own = self._queues(handle)
            keys = expected.keys() | {key for key in own if key[0] in members}
            points = handle_penalty(handle, comm_rank, self._seen)
            points += sum(queue_penalty(own.get(key), expected.get(key)) for key in keys)
            return points, self._doubt(handle, comm_rank), self._position[handle]

        # Look first among the handles that have the rarest expected queue, and only then among all.
        answering = [self._with_queue.get((*key, queue.digest), []) for key, queue in expected.items()]
        best = None
        for roles in (min(filter(None, answering), key=len, default=[]), self._by_role.values()):
            firsts = (next((handle for handle in same if handle.owner not in owners), None) for same in roles)
            fitting = (h for h in firsts if h and self._seen.comm_ranks.get(h, comm_rank) == comm_rank)
            scored = [(score(handle), handle) for handle in islice(fitting, _MOST_ROLES)]
            best = min(scored + ([best] if best else []), key=lambda item: item[0], default=None)
            if best and not best[0][0]:
                break
        return best[1] if best and best[0][0] <= self._highest_penalty else None
