"""Gives each communicator an identity: a string that is equal on all its members, and on nothing else.

The Init line usually has all that is needed:

    ... nranks 8 ... commId 0xabc                          0xabcx8#1
    ... nranks 4 ... parent 0x55a0 splitCount 2 color 1    <the parent's identity>/split2:1x4#1

The part before `#` is the label. Before 2.24 there is no `splitCount`, so two splits of one parent with one
colour get the same label. Before 2.21 there is no `parent` either, and they share a `commId`. The number
after `#` then tells them apart: see `_number_repeats`.
"""

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import first_rows, largest, occurrence, pair
from rayreplay.columns.relations import group_rows, number, number_keys, tuples
from rayreplay.readers.text.init_lines import NO_COLOUR, Creator
from rayreplay.readers.text.inits import CommInits

_LARGEST_SMALL_COLOUR = 9999
"""Small colours are group numbers, which recur. Large ones are hashes of the members, as in PyTorch."""


def name_communicators(inits: CommInits) -> tuple[pa.Array, np.ndarray]:
    """The identity for each of `inits`, or null if its lines give none, and which are guesses."""
    names: dict[str, int] = {}
    identity = np.full(len(inits) + 1, -1)  # the extra one is for the parent -1
    guessed, done = np.zeros(len(inits), bool), np.arange(len(inits) + 1) == len(inits)
    # Parents come first, because a child's identity contains its parent's.
    while len(rows := np.flatnonzero(~done[:-1] & done[inits.parent])):
        done[rows] = True
        level = inits.take(rows)
        parent = identity[level.parent]
        siblings = number(parent, (level.creator == Creator.SHRINK).astype(np.int8))
        label, texts = _labels(level, siblings, parent, list(names))
        widest = largest(level.nranks, siblings, len(rows))[siblings]
        parent_size = np.where(parent >= 0, inits.nranks[level.parent], widest)
        repeat, unsure, clashes = _number_repeats(level, siblings, label, parent >= 0, parent_size)
        labelled = np.array([bool(text) for text in texts])[label]
        guessed[rows], named = labelled & (unsure | clashes), labelled & ~clashes
        communicator, first = group_rows(label[named], repeat[named])
        found = (f"{texts[own]}#{nth}" for own, nth in tuples(label[named][first], repeat[named][first]))
        identity[rows[named]] = number_keys(found, names)[communicator]
    return pa.array(list(names), pa.string()).take(pa.array(identity[:-1], mask=identity[:-1] < 0)), guessed


def _labels(
    inits: CommInits, siblings: np.ndarray, parent: np.ndarray, names: list[str]
) -> tuple[np.ndarray, list[str]]:
    """A number for each handle's label, and the labels. A label is empty if the lines give none."""
    by_parent = (parent >= 0) & (inits.creator != Creator.GROW)
    by_parent &= (inits.split_count >= 0) | (inits.comm_id == 0)
    count = np.where(by_parent, inits.split_count, -1)
    colour = np.where(by_parent & (inits.colour != NO_COLOUR), inits.colour, 0)
    columns = (np.where(by_parent, parent, -1), count, colour, inits.comm_id * ~by_parent, inits.nranks)
    label, first = group_rows(siblings, *columns)

    def text(creator: int, parent: int, count: int, colour: int, comm_id: int, nranks: int) -> str:
        if parent < 0:
            return f"{comm_id:#x}x{nranks}" if comm_id else ""
        verb = "shrink" if creator == Creator.SHRINK else "split"
        return f"{names[parent]}/{verb}{count if count >= 0 else ''}:{colour}x{nranks}"

    return label, [text(*row) for row in tuples(*(column[first] for column in (inits.creator, *columns)))]


def _number_repeats(
    inits: CommInits, siblings: np.ndarray, label: np.ndarray, has_parent: np.ndarray, parent_size: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By handle: which communicator with its label it is in; whether that is a guess; and whether none fits.

    `siblings` is equal for the children of one parent, and for all that have no parent.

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
    # A process can hold several ranks. Their parent handles tell them apart, or else their GPUs or ranks.
    gpu = number(inits.process, *inits.bus_id.view(np.uint64).reshape(-1, 2).T, inits.device)
    creator, creators_first = group_rows(siblings, np.where(has_parent, inits.parent, gpu))
    ordinal = occurrence(creator)
    use = occurrence(
        number(label, np.where(has_parent, inits.parent, pair(inits.process, inits.comm_rank + 1)))
    )

    # From here on, arrays have a value for each label.
    first = first_rows(label, label.max() + 1)
    members, nranks, own_siblings = np.bincount(label), inits.nranks[first], siblings[first]
    has_parent, parent_size = has_parent[first], parent_size[first]

    def different(*columns: np.ndarray) -> np.ndarray:
        return np.bincount(label[group_rows(label, *columns)[1]])

    def among_siblings(rows: np.ndarray) -> np.ndarray:
        return np.bincount(siblings[rows], minlength=len(inits))[own_siblings]

    # With one communicator for each key: how many handles repeat a rank, and whether every rank is there.
    ordinals, uses = different(ordinal), different(use)
    ranks_by_ordinal, ranks_by_use = different(ordinal, inits.comm_rank), different(use, inits.comm_rank)
    ordinal_clashes, ordinals_fill = members - ranks_by_ordinal, ranks_by_ordinal == ordinals * nranks
    use_clashes, uses_fill = members - ranks_by_use, ranks_by_use == uses * nranks
    # A label is certain to stand for several communicators if two of its handles have the same rank.
    given = (inits.comm_id[first] != 0) | (has_parent & (inits.creator[first] != Creator.GROW))
    labels_recur = among_siblings(first[given & (different(inits.comm_rank) < members)]) > 0
    splits = group_rows(siblings[creators_first], np.bincount(creator))[1]
    all_split_equally_often = among_siblings(creators_first[splits]) == 1
    all_ranks_logged = among_siblings(creators_first) >= parent_size
    is_unique = (inits.split_count[first] >= 0) | ((inits.creator[first] != Creator.UNNAMED) & ~has_parent)
    colour = np.where(inits.colour[first] == NO_COLOUR, 0, inits.colour[first])
    small = has_parent & (colour <= _LARGEST_SMALL_COLOUR) & (colour >= -(_LARGEST_SMALL_COLOUR // 10))

    # The first test that applies chooses the way. With ranks absent, that one way fills its communicators
    # would prove nothing: halves of two communicators can fill one.
    tests = [ordinal_clashes != use_clashes, is_unique, all_ranks_logged & (ordinals_fill != uses_fill)]
    likelier = (all_ranks_logged & ordinals_fill) | (all_split_equally_often & (labels_recur | small))
    by_ordinal = np.select(tests, [ordinal_clashes < use_clashes, False, ordinals_fill], likelier)
    ways_differ = different(ordinal, use) > np.minimum(ordinals, uses)
    guessed = ~np.any(tests, axis=0) & ways_differ & (has_parent | labels_recur)
    # Where neither way fits, the calls have to show who shares a communicator.
    neither = (np.minimum(ordinal_clashes, use_clashes) > 0) & ~is_unique & (nranks < parent_size)

    keys, communicator = np.unique(
        pair(label, np.where(by_ordinal[label], ordinal, use)), return_inverse=True
    )
    repeat = occurrence(label[first_rows(communicator, len(keys))])[communicator] + 1
    return repeat, guessed[label], neither[label]
