"""Everything that one rank fills before a group call and checks after it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rayreplay.model.task import Task
from rayreplay.rank.data import numpy_kernels
from rayreplay.rank.data.contents import layout
from rayreplay.rank.data.elements import Fp8, numpy_dtype, show
from rayreplay.rank.data.table import pack, unpack


def salt(repeat: int, call: int) -> int:
    """64 bits that make the data of this run of this call its own. Warm-up has a negative `repeat`."""
    return numpy_kernels.mix(int(repeat) % (1 << 32) << 32 | int(call) % (1 << 32))


def salts(repeat: int, calls: np.ndarray) -> list[int]:
    """`salt` for many calls at once."""
    return numpy_kernels.mix(np.uint64(repeat % (1 << 32) << 32) | calls.astype(np.uint64)).tolist()


class Wrong(NamedTuple):
    """The first wrong element of a rank's group call."""

    task: int
    """An index into the tasks."""
    index: int  # type: ignore[assignment]
    """In elements, from the start of that task's receive buffer."""
    expected: str
    actual: str
    elements: int
    """How many are wrong, in all the tasks."""


class Regions:
    """Built once for a rank's tasks in a group call, and used with any number of salts.

    On a GPU, launch `fill_regions` and `check_regions` with a table, its grid and `BLOCK` threads.
    A grid is None when there is nothing to launch. `fill` and `check` do the same in NumPy.
    """

    def __init__(self, tasks: Sequence[Task], fp8: Fp8) -> None:
        layouts = [layout(task, fp8) for task in tasks]
        self._tasks = tasks
        self._fp8 = fp8
        self._before, self.fill_grid = pack([region for each in layouts for region in each.before])
        self._after, self.check_grid = pack([region for each in layouts for region in each.after])
        self._rows_through_task = np.cumsum([len(each.after) for each in layouts])
        self.fill_table = self._before.view(np.uint8)
        self.check_table = self._after.view(np.uint8)
        self.checked = int((self._after["size"] // self._after["item_bytes"]).sum())
        """How many elements a check compares."""
        self.weak = any(each.weak for each in layouts)
        """The result of some task could be right although a rank's contribution was lost."""

    def fill(self, pool: np.ndarray, salt: int) -> None:
        """Write the inputs into a pool of bytes, and poison the outputs."""
        numpy_kernels.fill(pool, self._before, salt)

    def check(self, pool: np.ndarray, salt: int) -> np.ndarray:
        """The check result on a pool of bytes: all zero when every element is right."""
        return numpy_kernels.check(pool, self._after, salt)

    def explain(self, check_result: np.ndarray, salt: int) -> Wrong:
        """What a check result that is not zero means. The pool may have been reused since."""
        position, actual = numpy_kernels.first_wrong(check_result)
        row = int(np.searchsorted(self._after["position"], position, "right")) - 1
        ((first, region),) = unpack(self._after[row : row + 1])
        at = (position - first) * region.item_bytes
        expected = int.from_bytes(
            numpy_kernels.contents(region, salt, at, region.item_bytes).tobytes(), "little"
        )
        number = int(np.searchsorted(self._rows_through_task, row, "right"))
        task = self._tasks[number]
        dtype = numpy_dtype(task.datatype, self._fp8)
        index = (region.offset + at - task.recv) // region.item_bytes
        return Wrong(number, index, show(expected, dtype), show(actual, dtype), int(check_result[0]))
