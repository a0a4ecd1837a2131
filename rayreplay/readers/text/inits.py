"""From the lines about communicators to the handles that they create. One creation prints several lines."""

from dataclasses import dataclass

import numpy as np

from rayreplay import limits
from rayreplay.columns.arrays import changes, first_rows, marked, runs, sort_order
from rayreplay.columns.relations import latest, number, tuples
from rayreplay.readers.text.init_lines import NO_COLOUR, Creator, InitLines, InitValues, Phase
from rayreplay.readers.text.messages import MessageTable
from rayreplay.readers.text.records import HandleColumns, Places

NEVER = np.iinfo(np.int64).max
_ABSENT = {"comm_rank": -1, "device": -1, "bus_id": b"", "comm_id": 0, "parent_pointer": 0}
_ABSENT |= {"split_count": -1, "colour": NO_COLOUR}


@dataclass(frozen=True, kw_only=True)
class CommInits(HandleColumns, InitValues):
    """A row for each creation, in order. Its place is that of its first line."""

    started: np.ndarray
    completed: np.ndarray
    """These two say whether it has a START and a COMPLETE line."""
    parent: np.ndarray
    """The row of the handle that it was split from, or -1."""
    ended: np.ndarray
    """The position of its Destroy or Abort line, or `NEVER`."""


def read_inits(messages: MessageTable) -> tuple[CommInits, np.ndarray]:
    """The handles, and the positions of Init lines whose numbers cannot be true."""
    places, lines = messages.init_lines()
    valid = (lines.comm_rank >= -1) & (lines.comm_rank < lines.nranks)
    valid &= (lines.nranks > 0) & (lines.nranks <= limits.MAX_RANKS)
    invalid, places, lines = places.position[~valid], places.take(valid), lines.take(valid)

    first_line = _first_lines(places, lines)
    is_first = first_line == np.arange(len(lines))
    first, init = np.flatnonzero(is_first), runs(is_first)[first_line]
    ends = (lines.phase == Phase.END) & (first_line >= 0)
    ended = np.full(len(first), NEVER)
    np.minimum.at(ended, init[ends], places.position[ends])
    started, called, completed = (
        np.flatnonzero(lines.phase == phase) for phase in (Phase.START, Phase.CALL, Phase.COMPLETE)
    )

    def merged(name: str) -> np.ndarray:
        """Where lines disagree, START wins. The COMPLETE line of a grow has the form of its parent's."""
        column, values = getattr(lines, name), getattr(lines, name)[first]
        for rows in (called, completed, started):
            given = rows[column[rows] != _ABSENT[name]]
            values[init[given]] = column[given]
            if name == "comm_id" and rows is called:
                # The hash on a CALL line need not equal the commId. It is used only if there is no INFO
                # line, so that members agree even if some of them have lost their CALL line.
                values[init[completed]] = values[init[started]] = 0
        return values

    values = {name: merged(name) for name in _ABSENT}
    creator, is_started = lines.creator[first], marked(init[started], len(first))
    for rows in (completed[~is_started[init[completed]]], started):
        named = rows[lines.creator[rows] != Creator.UNNAMED]
        creator[init[named]] = lines.creator[named]
    own = places.take(first)
    creates = np.flatnonzero(lines.phase != Phase.END)
    entries = [places.process[creates], lines.pointer[creates]]
    found = latest([own.process, values["parent_pointer"]], first - 1, entries, creates)
    inits = CommInits(
        **vars(own),
        **values,
        creator=creator,
        pointer=lines.pointer[first],
        nranks=lines.nranks[first],
        started=is_started,
        completed=marked(init[completed], len(first)),
        parent=np.where(found >= 0, init[creates[found]], -1),
        ended=ended,
    )
    return inits, invalid


def _first_lines(places: Places, lines: InitLines) -> np.ndarray:
    """For each line, the first line of the creation that it belongs to. -1 if it ends an unknown handle."""
    address = number(places.process, lines.pointer)
    addresses = int(address.max(initial=-1)) + 1
    first = first_rows(address, addresses)[address]
    # Usually an address is used once: its lines agree, and they come in order. Only the others need a loop.
    order = sort_order(address)
    phase = lines.phase[order]
    unusual = marked(order[~changes(address[order]) & (phase <= np.roll(phase, 1))], len(lines))
    unusual |= (lines.comm_rank != lines.comm_rank[first]) | (lines.nranks != lines.nranks[first])
    unusual |= (lines.phase == Phase.COMPLETE) & (lines.comm_id != lines.comm_id[first])
    unusual |= lines.phase[first] == Phase.END
    rows = np.flatnonzero(marked(address[unusual], addresses)[address])
    first[rows] = _follow_lines(rows, address[rows], lines.take(rows))
    return first


@dataclass(slots=True)
class _Creation:
    """What the lines so far say about one handle."""

    first_line: int
    comm_rank: int
    nranks: int
    phases: set[int]
    start_id: int = 0
    """The commId on its START line, which its COMPLETE line repeats."""

    def continues_with(self, phase: int, comm_rank: int, nranks: int, comm_id: int) -> bool:
        """Whether a line belongs to the same creation, and not to a new handle at the same address."""
        if Phase.END in self.phases or phase in self.phases or self.nranks != nranks:
            return False
        if phase == Phase.START and Phase.COMPLETE in self.phases:
            return False
        if phase == Phase.COMPLETE and comm_id and self.start_id not in (0, comm_id):
            return False
        return -1 in (self.comm_rank, comm_rank) or self.comm_rank == comm_rank


def _follow_lines(rows: np.ndarray, addresses: np.ndarray, lines: InitLines) -> list[int]:
    """`_first_lines` for some rows, line by line."""
    # The newest handle by address, and also by rank: containers can have equal hosts and pids.
    newest: dict[tuple[int, ...], _Creation] = {}
    found = []
    columns = (lines.phase, lines.creator, lines.comm_rank, lines.nranks, lines.comm_id)
    for row, address, phase, creator, comm_rank, nranks, comm_id in tuples(rows, addresses, *columns):
        creation = newest.get((address, comm_rank), newest.get((address,)))
        if phase != Phase.END:
            if not (creation and creation.continues_with(phase, comm_rank, nranks, comm_id)):
                creation = _Creation(row, comm_rank, nranks, set())
            if phase == Phase.START and creator != Creator.GROW:
                creation.start_id = comm_id
            creation.comm_rank = max(creation.comm_rank, comm_rank)
            newest[address,] = newest[address, creation.comm_rank] = creation
        if creation:
            creation.phases.add(phase)
        found.append(creation.first_line if creation else -1)
    return found
