"""A string for each communicator that is equal on all its members, and on nothing else.

A `commId`, or a parent with a split count and a colour, usually does it. But before 2.24 two splits of one
parent with one colour print the same, and before 2.21 they also look like new communicators.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable

from rayreplay.readers.text.fields import address
from rayreplay.readers.text.lifecycle import CommHandle

_SMALL_COLOUR_DIGITS = 4
"""Small colours are group numbers, which recur. Large ones are hashes of the members, as in PyTorch."""


def name_holds(holds: list[CommHandle]) -> list[CommHandle]:
    """Sets each hold's `identity`, where its lines allow. Returns those for which it is a guess."""
    guessed = []
    depths: list[int] = []
    generations: dict[int, list[CommHandle]] = defaultdict(list)
    for hold in holds:
        depths.append(depths[hold.parent] + 1 if hold.parent >= 0 else 0)
        generations[depths[-1]].append(hold)
    for generation in generations.values():
        families: dict[tuple[str | None, bool], list[CommHandle]] = defaultdict(list)
        for hold in generation:
            parent = holds[hold.parent].identity if hold.parent >= 0 else None
            families[parent, "Shrink" in hold.api].append(hold)
        for (parent, _), family in families.items():
            makers = holds[family[0].parent].nranks if parent else max(hold.nranks for hold in family)
            guessed += _name_family(family, parent, makers)
    return guessed


def _name(hold: CommHandle, parent: str | None) -> str | None:
    unique = address(hold.pairs.get("commId", ""))
    if parent and "Grow" not in hold.api and (_count(hold) or not unique):
        verb = "shrink" if "Shrink" in hold.api else "split"
        return f"{parent}/{verb}{_count(hold)}:{hold.pairs.get('color', 0)}x{hold.nranks}"
    return f"{unique:#x}x{hold.nranks}" if unique else None


def _count(hold: CommHandle) -> str:
    return hold.pairs.get("splitCount") or hold.pairs.get("childCount") or ""


def _name_family(family: list[CommHandle], parent: str | None, makers: int) -> list[CommHandle]:
    """Names the children of one parent, which `makers` ranks share, or all that have no parent.

    Namesakes can be told apart in two ways. A split is collective, so it is the n-th on every rank: its
    ordinal. If ranks sit out some creations, it may still be each member's k-th use of the name.
    """
    made: Counter[Hashable] = Counter()
    used: Counter[Hashable] = Counter()
    namesakes: dict[str, list[tuple[CommHandle, int, int]]] = defaultdict(list)
    for hold in family:
        # A process can hold several members: their parents tell them apart, or else their GPUs or ranks.
        maker = hold.parent if parent else (hold.process, hold.pairs.get("busId"), hold.device)
        made[maker] += 1
        if name := _name(hold, parent):
            member = (name, hold.parent if parent else (hold.process, hold.rank))
            used[member] += 1
            namesakes[name].append((hold, made[maker], used[member]))

    # In a log that lacks some ranks, full seats prove nothing: halves of two communicators can fill one.
    names_recur = any(len({hold.rank for hold, _, _ in same}) < len(same) for same in namesakes.values())
    in_step = len(set(made.values())) == 1
    guessed: list[CommHandle] = []
    for name, same in namesakes.items():
        members, ordinals, uses = zip(*same, strict=True)
        ordinal_clashes, ordinals_fill = _seat(members, ordinals)
        use_clashes, uses_fill = _seat(members, uses)
        first = members[0]
        is_unique = bool(_count(first) or (first.api and not parent))
        if min(ordinal_clashes, use_clashes) and not is_unique and first.nranks < makers:
            guessed += members  # Neither way fits, so the calls have to show who shares a communicator.
            continue
        if ordinal_clashes != use_clashes:
            by_ordinal = ordinal_clashes < use_clashes
        elif is_unique:
            by_ordinal = False
        elif len(made) >= makers and ordinals_fill != uses_fill:
            by_ordinal = ordinals_fill
        else:
            small = bool(parent) and len(first.pairs.get("color", "")) <= _SMALL_COLOUR_DIGITS
            by_ordinal = (len(made) >= makers and ordinals_fill) or (in_step and (names_recur or small))
            if len(set(zip(ordinals, uses, strict=True))) > min(len(set(ordinals)), len(set(uses))):
                guessed += members if parent or names_recur else ()
        turns = ordinals if by_ordinal else uses
        numbers = {turn: number for number, turn in enumerate(sorted(set(turns)), 1)}
        for hold, turn in zip(members, turns, strict=True):
            hold.identity = f"{name}#{numbers[turn]}"
    return guessed


def _seat(members: tuple[CommHandle, ...], turns: tuple[int, ...]) -> tuple[int, bool]:
    """With a communicator for each turn: how many find their rank taken, and whether all are full."""
    seats = {(turn, hold.rank) for turn, hold in zip(turns, members, strict=True)}
    return len(members) - len(seats), len(seats) == len(set(turns)) * members[0].nranks
