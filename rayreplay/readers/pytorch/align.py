"""Lines up files that hold different stretches of each rank's calls, so that calls can be matched by order.

Say that rank 0's file holds collectives 3 to 9 of a group, and rank 1's holds 5 to 8. Rank 1 made 3 and 4
before its file begins, so they are dropped from rank 0. If rank 1 never made 9, that one stays, and the
diagnosis later reports it as missing.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from rayreplay.collectives import FACTS, Func
from rayreplay.findings import Finding, Location, name_ranks
from rayreplay.model.logs import TIMES
from rayreplay.readers.pytorch.model import ProcessGroup, RankFile, TorchCall, collectives_by_group, remove
from rayreplay.readers.remarks import Remark, Remarks

_DROPPED = Remark(
    "unshared-calls-dropped",
    "The files hold different stretches of each rank's calls. They were lined up, leaving out {calls} "
    "that another member made but does not hold. Findings count from the first call that was kept.",
)
_RESTORED = Remark(
    "calls-restored", "Copied {calls} from other members to ranks that made them but no longer hold them."
)
_GUESSED_PAIRING = Remark(
    "guessed-message-pairing",
    "The files do not number the messages between two ranks, and hold no collective to count from. "
    "{calls} to Send and Recv were paired by counting from the first unfinished one on each side.",
    severity="warning",
)

_Flow = tuple[ProcessGroup, RankFile, RankFile]
"""The messages of one group from one sender to one receiver."""
_ByRank = dict[RankFile, list[TorchCall]]
_Dropped = list[tuple[RankFile, TorchCall]]


def align(ranks: Sequence[RankFile], remarks: Remarks) -> None:
    """Trim the ranks' calls in place."""
    groups = collectives_by_group(ranks)
    early = {rank for group, members in groups.items() for rank in _written_early(group, members)}
    if early:
        message = (
            f"The records of {name_ranks(rank.rank for rank in early)} end before calls that "
            "other ranks finished, so they were written earlier. Later calls were not checked."
        )
        files = tuple(Location(rank=rank.rank, file=rank.file) for rank in ranks if rank in early)
        finding = Finding(
            rule="early-dump", kind="partial", severity="warning", message=message, locations=files
        )
        remarks.others.append(finding)
    gone = _align_messages(ranks, early, remarks)
    restored: _ByRank = defaultdict(list)
    for group, members in groups.items():
        gone += _align_collectives(group, members, early, restored, remarks)
    for rank, call in gone:
        remarks.count(_DROPPED, rank.file, call.line)
    remove(ranks, (call for _, call in gone))
    for rank, calls in restored.items():
        rank.calls[:0] = sorted(calls, key=lambda call: call.align_us)


def last_joined(by_member: Iterable[list[TorchCall]]) -> int:
    """The last of a group's collectives that every member must have made, because it finished somewhere.

    Those with a root prove nothing: the root of a Broadcast can finish before the others have called it.
    """
    calls = (call for own in by_member for call in own)
    return max((call.sequence for call in calls if call.finished and not FACTS[call.func].rooted), default=0)


def _written_early(group: ProcessGroup, members: _ByRank) -> list[RankFile]:
    """Members whose files stop before a collective that finished, and so were written before it ran."""
    joined = last_joined(members.values())
    return [rank for rank in members if rank.made.get(group, joined) < joined]


def _align_collectives(
    group: ProcessGroup, members: _ByRank, early: set[RankFile], restored: _ByRank, remarks: Remarks
) -> _Dropped:
    """Returns the calls to drop, and adds to `restored` those to copy."""
    held: dict[int, _ByRank] = defaultdict(lambda: defaultdict(list))  # by sequence number
    for rank, calls in members.items():
        for call in calls:
            held[call.sequence][rank].append(call)
    gone: _Dropped = []
    diverged = False
    for sequence, holders in sorted(held.items()):
        forms = {rank: tuple(call.signature for call in calls) for rank, calls in holders.items()}
        agree = len(set(forms.values())) == 1
        lacking = [rank for rank in members if rank not in holders]
        made = [rank for rank in lacking if rank in early or rank.made.get(group, sequence) >= sequence]
        if made and len(made) < len(lacking) and agree:
            # Rank 0 holds the call, rank 1 made it but no longer holds it, and rank 2 never made it.
            # Rank 1 gets a copy, so that only rank 2 is reported.
            donor, calls = next(iter(holders.items()))
            remarks.count(_RESTORED, donor.file, calls[0].line, calls=len(made) * len(calls))
            for rank in made:
                restored[rank] += [_copy_for_peer(call) for call in calls]
        elif made:
            gone += [(rank, call) for rank, calls in holders.items() for call in calls]
            if not agree and not diverged:
                firsts = {rank: calls[0] for rank, calls in holders.items()}
                problem = "differs between the ranks that still hold it"
                remarks.others.append(disagreement(group, firsts, forms, "mismatch-in-dropped-call", problem))
        diverged |= not agree
    return gone


def _copy_for_peer(call: TorchCall) -> TorchCall:
    """The call without what is true only of the rank that holds it."""
    unknown: dict[str, Any] = dict.fromkeys(("root", "stack", "state", *TIMES))
    return replace(call, launch=-call.line, line=0, **unknown)


def disagreement(
    group: ProcessGroup,
    calls: Mapping[RankFile, TorchCall],
    forms: Mapping[RankFile, object],
    rule: str,
    problem: str,
) -> Finding:
    """A mismatch in a call that is dropped, so no later stage can report it. Only a minority is blamed."""
    usual, votes = Counter(forms.values()).most_common(1)[0]
    odd = [rank for rank, form in forms.items() if form != usual]
    shown = [*odd[:7], next(rank for rank, form in forms.items() if form == usual)]
    first = calls[shown[-1]]
    return Finding(
        rule=rule,
        kind="mismatch",
        severity="error",
        message=f"Collective {first.sequence} of {group.label} {problem}. It was left out.",
        culprits=tuple(rank.rank for rank in odd) if votes > len(odd) else (),
        locations=tuple(Location(rank=rank.rank, file=rank.file, line=calls[rank].line) for rank in shown),
        details=tuple(f"rank {rank.rank}: {_describe(calls[rank])}" for rank in shown),
    )


def _describe(call: TorchCall) -> str:
    received = f", receiving {call.received:,}" if call.func is Func.AllToAll else ""
    return f"{call.func.name} of {call.count:,} {call.datatype.name}{received}"


def message_flows(ranks: Sequence[RankFile]) -> dict[_Flow, tuple[list[int], list[int]]]:
    """For each flow: the indices of the Sends in the sender's calls, and of the Recvs.

    Messages to or from a rank that has no file are left out.
    """
    logged = {rank.rank: rank for rank in ranks}
    flows: dict[_Flow, tuple[list[int], list[int]]] = {}
    for rank in ranks:
        for place, call in enumerate(rank.calls):
            if call.p2p and call.root is not None and (peer := logged.get(call.group.members[call.root])):
                receives = call.func is Func.Recv
                ends = (peer, rank) if receives else (rank, peer)
                flows.setdefault((call.group, *ends), ([], []))[receives].append(place)
    return flows


def _align_messages(ranks: Sequence[RankFile], early: set[RankFile], remarks: Remarks) -> _Dropped:
    """Returns the Sends and Recvs to drop because their other halves are outside the peer's file.

    A Send and its Recv share no sequence number, so each flow (one sender to one receiver) is lined up
    by itself. A shift of 2 means that the sender's file begins two messages before the receiver's.
    """
    collectives = {
        rank: {(call.group, call.sequence): place for place, call in enumerate(rank.calls) if not call.p2p}
        for rank in ranks
    }
    gone: _Dropped = []
    for (group, sender, receiver), (send_places, recv_places) in message_flows(ranks).items():
        sends = [sender.calls[place] for place in send_places]
        recvs = [receiver.calls[place] for place in recv_places]
        whole = group in sender.all_p2p and group in receiver.all_p2p
        shift = 0
        if not whole:
            # Ranks at the same collective have mostly exchanged the same messages. If 5 Sends and
            # 3 Recvs come before it in the two files, that is a vote for a shift of 2.
            votes = Counter(
                bisect_left(send_places, place) - bisect_left(recv_places, collectives[receiver][number])
                for number, place in collectives[sender].items()
                if number in collectives[receiver]
            )
            shifts = [shift for shift, _ in votes.most_common(3)]
            shifts.append(_count_finished(sends) - _count_finished(recvs))
            shift = min(shifts, key=lambda shift: _contradicts(sends, recvs, shift))
            if not votes:
                line = sends[0].line if sends else None
                remarks.count(_GUESSED_PAIRING, sender.file, line, calls=len(sends) + len(recvs))
        for rank, peer, own, other, skip in (
            (sender, receiver, sends, recvs, shift),
            (receiver, sender, recvs, sends, -shift),
        ):
            unpaired = own[max(len(other) + skip, skip, 0) :]
            gone += [(rank, call) for call in own[: max(skip, 0)]]
            gone += [(rank, call) for call in unpaired if peer in early or (call.finished and not whole)]
    return gone


def _count_finished(calls: Sequence[TorchCall]) -> int:
    """A flow's calls finish in order, so all up to the last finished one count, whatever their own state."""
    return max((number for number, call in enumerate(calls, 1) if call.finished), default=0)


def _contradicts(sends: Sequence[TorchCall], recvs: Sequence[TorchCall], shift: int) -> bool:
    """Whether this shift pairs a finished Send with a finished Recv of another type or count."""
    pairs = zip(sends[max(shift, 0) :], recvs[max(-shift, 0) :], strict=False)
    return any(
        send.finished and recv.finished and send.signature[1:] != recv.signature[1:] for send, recv in pairs
    )
