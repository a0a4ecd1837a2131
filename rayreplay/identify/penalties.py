"""How well a choice of comm_ranks agrees with the handles' Sends and Recvs. A penalty of 0 is a perfect fit.

If handle A sends 100 floats to peer 1 and handle B receives 100 floats from peer 0, then A as comm_rank 0
and B as comm_rank 1 has no penalty. The other way round, nobody receives what A sends.
"""

from collections import Counter

from rayreplay.identify.candidates import Candidates, Observations
from rayreplay.identify.handles import CommHandle, Members
from rayreplay.identify.sequences import PeerQueue

UNUSUAL = 1  # legal but rare, such as a lone message to oneself
DIVERGES = 3  # the Sends and the peer's Recvs start alike, then differ
UNANSWERED = 9  # Sends without the peer's Recvs, or the reverse
IMPOSSIBLE = 10**9

_FULL_VOTE = 10**9  # large, so that its fractions can be integers and ties are exact


def communicators_needed(handles: Candidates) -> int:
    """How many communicators these handles make at least: 7 with `nranks=2` make 4."""
    return -(-len(handles) // handles[0].nranks)


def likely_comm_rank(handle: CommHandle, seen: Observations) -> int | None:
    """The comm_rank that is known. Failing that, a member of a pair that names only peer 1 is 0."""
    if handle in seen.comm_ranks or handle.nranks != 2:
        return seen.comm_ranks.get(handle)
    peers = {peer for peer, _ in seen.sequences.queues(handle)}
    return 1 - peers.pop() if peers in ({0}, {1}) else None


def neighbour_votes(handles: Candidates, seen: Observations) -> dict[CommHandle, Counter[int]]:
    """Votes for each handle's comm_rank, on the grounds that pipelines and rings join neighbours.

    A handle with peers 2 and 4 gets two votes for 3, and one each for 1 and 5. A vote counts for less if the
    handle has the same messages with other peers (an all-to-all), or others have them with that peer (a
    gather). On a tie, a neighbour beats one that is reached by wrapping around.
    """
    queues = {handle: seen.sequences.queues(handle) for handle in handles}
    same_peer = Counter((key, queue.digest) for own in queues.values() for key, queue in own.items())
    votes: dict[CommHandle, Counter[int]] = {handle: Counter() for handle in handles}
    for handle, own in queues.items():
        same_messages = Counter((sends, queue.digest) for (_, sends), queue in own.items())
        weights: dict[int, int] = {}
        for (peer, sends), queue in own.items():
            repeats = same_messages[sends, queue.digest] * same_peer[(peer, sends), queue.digest]
            weights[peer] = max(_FULL_VOTE // repeats, weights.get(peer, 0))
        for peer, weight in weights.items():
            for neighbour in (peer - 1, peer + 1):
                votes[handle][neighbour % handle.nranks] += weight + (0 <= neighbour < handle.nranks)
    return votes


def queue_penalty(own: PeerQueue | None, other: PeerQueue | None) -> int:
    """The penalty for taking these as the Sends and the Recvs of the same messages."""
    if own is None or other is None:
        return 0 if own is other else UNANSWERED
    if own.digest == other.digest:
        return 0
    return DIVERGES if own.first_signature == other.first_signature else UNANSWERED


def handle_penalty(handle: CommHandle, comm_rank: int, seen: Observations) -> int:
    """The penalty for giving the handle this comm_rank, whoever the other members are."""
    if seen.comm_ranks.get(handle, comm_rank) != comm_rank:
        return IMPOSSIBLE
    queues = seen.sequences.queues(handle)
    # Calls that name this comm_rank would be messages to oneself, so they have to answer each other.
    send, recv = queues.get((comm_rank, True)), queues.get((comm_rank, False))
    if handle in seen.comm_ranks:
        return queue_penalty(send, recv)
    # Such messages are usual only where a rank names every peer: in an all-to-all, a scatter or a gather.
    lone_message_to_self = (send or recv) is not None and len(queues) <= handle.nranks
    root_without_buffer = comm_rank in seen.sequences.other_roots(handle)
    return queue_penalty(send, recv) + (lone_message_to_self + root_without_buffer) * UNUSUAL


def member_penalties(members: Members, seen: Observations) -> Counter[int]:
    """By comm_rank, for the members that have a penalty."""
    penalties: Counter[int] = Counter()
    queues = {comm_rank: seen.sequences.queues(handle) for comm_rank, handle in members.items()}
    for comm_rank, handle in members.items():
        own = handle_penalty(handle, comm_rank, seen)
        for (peer, sends), queue in queues[comm_rank].items():
            if peer in queues and peer != comm_rank:
                own += queue_penalty(queue, queues[peer].get((comm_rank, not sends)))
            elif peer != comm_rank and not seen.partial:
                own += 2 * UNANSWERED  # no handle has that comm_rank, although no log is absent
        penalties[comm_rank] = own
    return +penalties


def penalty(members: Members, seen: Observations) -> int:
    """The penalty of a whole communicator: 0 if every Send has its Recv."""
    if len({handle.owner for handle in members.values()}) < len(members):
        return IMPOSSIBLE
    return member_penalties(members, seen).total()
