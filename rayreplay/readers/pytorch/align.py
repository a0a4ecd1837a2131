"""Makes files that each hold a window of a rank's calls comparable by order.

A call that some rank made outside its window is taken out on all ranks. One that a rank never made
stays, so that the planner finds it missing.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rayreplay.collectives import FACTS, Func
from rayreplay.findings import Finding, Location, name_ranks
from rayreplay.readers.pytorch.model import ProcessGroup, RankFile, TorchCall, collectives_by_group, remove
from rayreplay.readers.remarks import Remark, Remarks

_DROPPED = Remark(
    "unshared-calls-dropped",
    "assumed",
    "note",
    "The files hold different stretches of each rank's calls. They were lined up, leaving out {calls} "
    "that another member made but does not hold. Findings count from the first call that was kept.",
)
_RESTORED = Remark(
    "calls-restored",
    "assumed",
    "note",
    "Copied {calls} from other members to ranks that made them but no longer hold them.",
)
_UNANCHORED = Remark(
    "guessed-message-pairing",
    "assumed",
    "warning",
    "The files do not number the messages between two ranks, and hold no collective to count from. "
    "{calls} to Send and Recv were paired by counting from the first unfinished one on each side.",
)

_Held = dict[int, dict[RankFile, list[TorchCall]]]
"""One group's collectives, by sequence number and rank."""


def align(ranks: Sequence[RankFile], remarks: Remarks) -> None:
    """Trim the ranks' calls in place."""
    groups = {
        group: (list(calls), _by_sequence(calls)) for group, calls in collectives_by_group(ranks).items()
    }
    early = {rank for group, (members, held) in groups.items() for rank in _left_behind(group, members, held)}
    if early:
        remarks.report(
            Finding(
                rule="early-dump",
                kind="partial",
                severity="warning",
                message=f"The records of {name_ranks(rank.rank for rank in early)} end before calls that "
                "other ranks finished, so they were written earlier. Later calls were not checked.",
                locations=tuple(Location(rank=rank.rank, file=rank.file) for rank in ranks if rank in early),
            )
        )
    gone = _align_messages(ranks, early, remarks)
    restored: dict[RankFile, list[TorchCall]] = defaultdict(list)
    for group, (members, held) in groups.items():
        gone += _align_collectives(group, members, held, early, restored, remarks)
    for rank, call in gone:
        remarks.count(_DROPPED, rank.file, call.line)
    remove(ranks, (call for _, call in gone))
    for rank, calls in restored.items():
        rank.calls[:0] = sorted(calls, key=lambda call: call.time_us)


def _by_sequence(calls: Mapping[RankFile, list[TorchCall]]) -> _Held:
    held: _Held = defaultdict(lambda: defaultdict(list))
    for rank, own in calls.items():
        for call in own:
            held[call.sequence][rank].append(call)
    return held


def last_joined(calls: Sequence[TorchCall]) -> int:
    """The last of these collectives that every member must have made. A root can finish alone."""
    return max((call.sequence for call in calls if call.finished and not FACTS[call.func].rooted), default=0)


def _left_behind(group: ProcessGroup, members: list[RankFile], held: _Held) -> list[RankFile]:
    joined = last_joined([calls[0] for holders in held.values() for calls in holders.values()])
    return [rank for rank in members if rank.made.get(group, joined) < joined]


def _align_collectives(
    group: ProcessGroup,
    members: list[RankFile],
    held: _Held,
    early: set[RankFile],
    restored: dict[RankFile, list[TorchCall]],
    remarks: Remarks,
) -> list[tuple[RankFile, TorchCall]]:
    gone: list[tuple[RankFile, TorchCall]] = []
    diverged = False
    for sequence, holders in sorted(held.items()):
        forms = {rank: tuple(call.signature for call in calls) for rank, calls in holders.items()}
        agree = len(set(forms.values())) == 1
        lacking = [rank for rank in members if rank not in holders]
        made = [rank for rank in lacking if rank in early or rank.made.get(group, sequence) >= sequence]
        if made and len(made) < len(lacking) and agree:
            # Someone never made it. To show who, the others need to have it.
            donor, calls = next(iter(holders.items()))
            remarks.count(_RESTORED, donor.file, calls[0].line, calls=len(made) * len(calls))
            for rank in made:
                restored[rank] += [_stand_in(call) for call in calls]
        elif made:
            gone += [(rank, call) for rank, calls in holders.items() for call in calls]
            if not agree and not diverged:
                problem = "differs between the ranks that still hold it"
                remarks.report(
                    disagreement(
                        group,
                        {r: c[0] for r, c in holders.items()},
                        forms,
                        "mismatch-in-dropped-call",
                        problem,
                    )
                )
        diverged |= not agree
    return gone


def _stand_in(call: TorchCall) -> TorchCall:
    return replace(call, launch=-call.line, line=0, root=None, stack=None, recorded_us=None)


def disagreement(
    group: ProcessGroup,
    calls: Mapping[RankFile, TorchCall],
    forms: Mapping[RankFile, object],
    rule: str,
    problem: str,
) -> Finding:
    """A mismatch in a call that the planner will not see. Only a minority is blamed."""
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


def _align_messages(
    ranks: Sequence[RankFile], early: set[RankFile], remarks: Remarks
) -> list[tuple[RankFile, TorchCall]]:
    """Sequence numbers of Send and Recv count per rank, so each direction of each pair is lined up alone."""
    logged = {rank.rank: rank for rank in ranks}
    # The places, in each end's calls, of its Sends or Recvs, by group, sender and receiver.
    channels: dict[tuple[ProcessGroup, RankFile, RankFile], tuple[list[int], list[int]]] = defaultdict(
        lambda: ([], [])
    )
    anchors: dict[RankFile, dict[tuple[ProcessGroup, int], int]] = {rank: {} for rank in ranks}
    for rank in ranks:
        for place, call in enumerate(rank.calls):
            if not call.p2p:
                anchors[rank][call.group, call.sequence] = place
            elif call.root is not None and (peer := logged.get(call.group.members[call.root])):
                receives = call.func is Func.Recv
                ends = (peer, rank) if receives else (rank, peer)
                channels[(call.group, *ends)][receives].append(place)

    gone: list[tuple[RankFile, TorchCall]] = []
    for (group, sender, receiver), (send_places, recv_places) in channels.items():
        sends = [sender.calls[place] for place in send_places]
        recvs = [receiver.calls[place] for place in recv_places]
        whole = group in sender.all_p2p and group in receiver.all_p2p
        shift = 0
        if not whole:
            # Where both ranks are at the same collective, they have mostly seen the same messages.
            votes = Counter(
                bisect_left(send_places, place) - bisect_left(recv_places, anchors[receiver][anchor])
                for anchor, place in anchors[sender].items()
                if anchor in anchors[receiver]
            )
            shifts = [shift for shift, _ in votes.most_common(3)] + [_done(sends) - _done(recvs)]
            shift = min(shifts, key=lambda shift: _unlike(sends, recvs, shift))
            if not votes:
                line = sends[0].line if sends else None
                remarks.count(_UNANCHORED, sender.file, line, calls=len(sends) + len(recvs))
        for rank, peer, own, other, skip in (
            (sender, receiver, sends, recvs, shift),
            (receiver, sender, recvs, sends, -shift),
        ):
            unpaired = own[max(len(other) + skip, skip, 0) :]
            gone += [(rank, call) for call in own[: max(skip, 0)]]
            gone += [(rank, call) for call in unpaired if peer in early or (call.finished and not whole)]
    return gone


def _done(calls: Sequence[TorchCall]) -> int:
    """How many calls are over. They finish in order, whatever the state of the earlier ones says."""
    return max((number for number, call in enumerate(calls, 1) if call.finished), default=0)


def _unlike(sends: Sequence[TorchCall], recvs: Sequence[TorchCall], shift: int) -> bool:
    """Whether pairing with this shift joins unlike calls that both finished, which cannot be right."""
    pairs = zip(sends[max(shift, 0) :], recvs[max(-shift, 0) :], strict=False)
    return any(
        send.finished and recv.finished and send.signature[1:] != recv.signature[1:] for send, recv in pairs
    )
