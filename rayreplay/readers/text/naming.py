"""Gives each communicator an identity: a string that is equal on all its members, and on nothing else.

The Init line usually has all that is needed:

    ... nranks 8 ... commId 0xabc                          0xabcx8#1
    ... nranks 4 ... parent 0x55a0 splitCount 2 color 1    <the parent's identity>/split2:1x4#1

The part before `#` is the label. Before 2.24 there is no `splitCount`, so two splits of one parent with one
colour get the same label. Before 2.21 there is no `parent` either, and they share a `commId`. The number
after `#` then tells them apart: see `_name_siblings`.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable

from rayreplay.columns.grouped import group_by
from rayreplay.readers.text.fields import address
from rayreplay.readers.text.inits import CommInit

_SMALL_COLOUR_DIGITS = 4
"""Small colours are group numbers, which recur. Large ones are hashes of the members, as in PyTorch."""


def name_communicators(inits: list[CommInit]) -> tuple[list[str | None], list[CommInit]]:
    """The identity for each of `inits`, or None if its lines give none, and those that are guesses."""
    identities: dict[CommInit, str] = {}
    guessed: list[CommInit] = []
    depths: dict[CommInit, int] = {}
    for init in inits:
        depths[init] = depths[inits[init.parent]] + 1 if init.parent >= 0 else 0

    def origin(init: CommInit) -> tuple[str | None, bool]:
        return identities.get(inits[init.parent]) if init.parent >= 0 else None, "Shrink" in init.api

    # Parents come first, because a child's identity contains its parent's.
    for level in group_by(inits, depths.get).values():
        for (parent, _), siblings in group_by(level, origin).items():
            size = inits[siblings[0].parent].nranks if parent else max(init.nranks for init in siblings)
            named, unsure = _name_siblings(siblings, parent, size)
            identities |= named
            guessed += unsure
    return [identities.get(init) for init in inits], guessed


def _label(init: CommInit, parent: str | None) -> str | None:
    comm_id = address(init.values.get("commId", ""))
    if parent and "Grow" not in init.api and (_split_count(init) or not comm_id):
        verb = "shrink" if "Shrink" in init.api else "split"
        return f"{parent}/{verb}{_split_count(init)}:{init.values.get('color', 0)}x{init.nranks}"
    return f"{comm_id:#x}x{init.nranks}" if comm_id else None


def _split_count(init: CommInit) -> str:
    return init.values.get("splitCount") or init.values.get("childCount") or ""


def _name_siblings(
    siblings: list[CommInit], parent: str | None, parent_size: int
) -> tuple[dict[CommInit, str], list[CommInit]]:
    """Names the children of one parent, or all that have no parent. Also returns those that are guesses.

    Handles with the same label can be sorted into communicators in two ways. Say four ranks split twice:

        rank            0  1  2  3
        first colour    0  0  1  1
        second colour   0  1  0  1

    By *ordinal*, handles belong together if they are the n-th split of their ranks. That gives {0, 1} and
    {0, 2} for colour 0, which is right, because every rank takes part in every split. But a rank that passes
    NCCL_SPLIT_NOCOLOR prints nothing, and its ordinals then fall behind. By *use*, handles belong together if
    they are the k-th time that their ranks print this label. That is right where a job creates the same
    groups again, but here it would put ranks 0, 1 and 2 into one communicator of size 2.
    """
    created: Counter[Hashable] = Counter()
    used: Counter[Hashable] = Counter()
    by_label: dict[str, list[tuple[CommInit, int, int]]] = defaultdict(list)
    for init in siblings:
        # A process can hold several ranks. Their parent handles tell them apart, or else their GPUs or ranks.
        creator = init.parent if parent else (init.process, init.values.get("busId"), init.device)
        created[creator] += 1
        if label := _label(init, parent):
            user = (label, init.parent if parent else (init.process, init.comm_rank))
            used[user] += 1
            by_label[label].append((init, created[creator], used[user]))

    # A label is certain to stand for several communicators if two of its handles have the same rank.
    labels_recur = any(len({init.comm_rank for init, _, _ in same}) < len(same) for same in by_label.values())
    all_split_equally_often = len(set(created.values())) == 1
    all_ranks_logged = len(created) >= parent_size
    identities: dict[CommInit, str] = {}
    guessed: list[CommInit] = []
    for label, same in by_label.items():
        members, ordinals, uses = zip(*same, strict=True)
        ordinal_clashes, ordinals_fill = _try_sorting(members, ordinals)
        use_clashes, uses_fill = _try_sorting(members, uses)
        first = members[0]
        label_is_unique = bool(_split_count(first) or (first.api and not parent))
        if min(ordinal_clashes, use_clashes) and not label_is_unique and first.nranks < parent_size:
            guessed += members  # Neither way fits, so the calls have to show who shares a communicator.
            continue
        if ordinal_clashes != use_clashes:
            by_ordinal = ordinal_clashes < use_clashes
        elif label_is_unique:
            by_ordinal = False
        elif all_ranks_logged and ordinals_fill != uses_fill:
            # With ranks absent this would prove nothing: halves of two communicators can fill one.
            by_ordinal = ordinals_fill
        else:
            small = bool(parent) and len(first.values.get("color", "")) <= _SMALL_COLOUR_DIGITS
            by_ordinal = all_ranks_logged and ordinals_fill
            by_ordinal |= all_split_equally_often and (labels_recur or small)
            ways_differ = len(set(zip(ordinals, uses, strict=True))) > min(len(set(ordinals)), len(set(uses)))
            if ways_differ and (parent or labels_recur):
                guessed += members
        keys = ordinals if by_ordinal else uses
        numbers = {key: number for number, key in enumerate(sorted(set(keys)), 1)}
        identities |= {init: f"{label}#{numbers[key]}" for init, key in zip(members, keys, strict=True)}
    return identities, guessed


def _try_sorting(members: tuple[CommInit, ...], keys: tuple[int, ...]) -> tuple[int, bool]:
    """With one communicator for each key: how many handles repeat a rank, and whether every rank is there."""
    ranks = {(key, init.comm_rank) for key, init in zip(keys, members, strict=True)}
    return len(members) - len(ranks), len(ranks) == len(set(keys)) * members[0].nranks
