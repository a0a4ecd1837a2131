"""How well handles fit the seats of a communicator, judging by their Send and Recv calls."""

from collections import Counter

from rayreplay.identify.model import Handle
from rayreplay.identify.pools import Evidence
from rayreplay.identify.sequences import Channel

Seats = dict[int, Handle]

# What speaks against a seating, in points.
UNUSUAL = 1  # such as a lone message to oneself
DRIFTS = 3  # a channel starts alike at both ends, then differs
UNANSWERED = 9
IMPOSSIBLE = 10**9

_VOTE = 10**9


def rounds(pool: list[Handle]) -> int:
    """How many communicators the pool needs at least."""
    return -(-len(pool) // pool[0].nranks)


def likely_seat(handle: Handle, evidence: Evidence) -> int | None:
    """The seat that is known, or that is left over in a pair where the handle names only one peer."""
    if handle in evidence.seats or handle.nranks != 2:
        return evidence.seats.get(handle)
    peers = {peer for peer, _ in evidence.sequences.channels(handle)}
    return 1 - peers.pop() if peers in ({0}, {1}) else None


def nearness(pool: list[Handle], evidence: Evidence) -> dict[Handle, Counter[int]]:
    """Votes for each handle's seat, since chains and rings join neighbours.

    A channel says little if the handle has its like with every peer, or if everyone has it with that peer.
    """
    channels = {handle: evidence.sequences.channels(handle) for handle in pool}
    common = Counter((end, channel.digest) for own in channels.values() for end, channel in own.items())
    near = {}
    for handle, own in channels.items():
        alike = Counter((sends, channel.digest) for (_, sends), channel in own.items())
        weights: dict[int, int] = {}
        for (peer, sends), channel in own.items():
            weight = _VOTE // (alike[sends, channel.digest] * common[(peer, sends), channel.digest])
            weights[peer] = max(weight, weights.get(peer, 0))
        votes: Counter[int] = Counter()
        for peer, weight in weights.items():
            for seat in (peer - 1, peer + 1):
                votes[seat % handle.nranks] += weight + (0 <= seat < handle.nranks)
        near[handle] = votes
    return near


def gap(own: Channel | None, other: Channel | None) -> int:
    """What speaks against these being the two ends of one channel."""
    if own is None or other is None:
        return 0 if own is other else UNANSWERED
    return 0 if own.digest == other.digest else DRIFTS if own.first == other.first else UNANSWERED


def unfit(handle: Handle, seat: int, evidence: Evidence) -> int:
    """What speaks against the handle in this seat, whoever the other members are."""
    if evidence.seats.get(handle, seat) != seat:
        return IMPOSSIBLE
    channels = evidence.sequences.channels(handle)
    send, recv = channels.get((seat, True)), channels.get((seat, False))
    if handle in evidence.seats:
        return gap(send, recv)
    # In an all-to-all, a scatter or a gather, a rank names every peer, itself included.
    lonely = (send or recv) is not None and len(channels) <= handle.nranks
    foreign = seat in evidence.sequences.foreign_roots(handle)
    return gap(send, recv) + (lonely + foreign) * UNUSUAL


def blame(group: Seats, evidence: Evidence) -> Counter[int]:
    """What speaks against each seat of a communicator."""
    points: Counter[int] = Counter()
    channels = {seat: evidence.sequences.channels(handle) for seat, handle in group.items()}
    for seat, handle in group.items():
        own = unfit(handle, seat, evidence)
        for (peer, sends), channel in channels[seat].items():
            if peer in channels and peer != seat:
                own += gap(channel, channels[peer].get((seat, not sends)))
            elif peer != seat and not evidence.partial:
                own += 2 * UNANSWERED
        points[seat] = own
    return +points


def misfit(group: Seats, evidence: Evidence) -> int:
    """What speaks against a communicator: 0 if every message meets its other end."""
    if len({handle.worker for handle in group.values()}) < len(group):
        return IMPOSSIBLE
    return blame(group, evidence).total()
