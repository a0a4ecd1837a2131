"""Numbers the collectives of traces whose profilers may have started and stopped at different calls."""

from collections.abc import Sequence
from itertools import chain

from rayreplay.readers.kineto.calls import ProfiledRank
from rayreplay.readers.pytorch.align import message_flows
from rayreplay.readers.pytorch.model import TorchCall, collectives_by_group


def number_calls(ranks: Sequence[ProfiledRank]) -> None:
    """Set each call's `sequence`, and each rank's `made` and `all_p2p`."""
    shifted = False
    for group, held in collectives_by_group(ranks).items():
        longest = max(held.values(), key=len)
        shifts = {rank: _shift(longest, calls) for rank, calls in held.items()}
        lowest = min(shifts.values())
        for rank, calls in held.items():
            for sequence, call in enumerate(calls, 1 + shifts[rank] - lowest):
                call.sequence = sequence
            # This rank's calls stop at 7 and another's go on to 8. If this profiler was still on when
            # 8 ended there, the rank never made it. Otherwise 8 is merely outside its trace.
            later = longest[max(shifts[rank] + len(calls), 0) :]
            start_us, end_us = rank.window_us
            if later and start_us < later[0].align_us < end_us:
                rank.made[group] = shifts[rank] - lowest + len(calls)
            else:
                shifted |= bool(later or shifts[rank])
        # A collective that some member never made cannot have finished: its kernel was aborted.
        if stops := [rank.made[group] for rank in held if group in rank.made]:
            joined = min(stops)
            for call in chain.from_iterable(held.values()):
                call.finished &= call.sequence <= joined
    if not shifted and all(len(sends) == len(recvs) for sends, recvs in message_flows(ranks).values()):
        for rank in ranks:
            rank.all_p2p.update(rank.groups)


def _shift(longest: Sequence[TorchCall], calls: Sequence[TorchCall]) -> int:
    """The index in `longest` of this rank's first call; negative if the rank's trace begins earlier.

    A collective ends at about the same time on all members, so the nearest end time finds it.
    """
    if not calls or (len(calls) == len(longest) and _fits(longest, calls, 0)):
        return 0
    if calls[0].align_us >= longest[0].align_us:
        shift = _nearest(longest, calls[0])
    else:
        shift = -_nearest(calls, longest[0])
    return shift if _fits(longest, calls, shift) else 0


def _nearest(calls: Sequence[TorchCall], to: TorchCall) -> int:
    return min(
        range(len(calls)),
        key=lambda index: (calls[index].signature != to.signature, abs(calls[index].align_us - to.align_us)),
    )


def _fits(longest: Sequence[TorchCall], calls: Sequence[TorchCall], shift: int) -> bool:
    pairs = zip(longest[max(shift, 0) :], calls[max(-shift, 0) :], strict=False)
    return all(one.signature == other.signature for one, other in pairs)
