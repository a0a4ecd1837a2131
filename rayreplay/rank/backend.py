"""The one interface behind which the gpu and cpu backends stand."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from rayreplay.model.options import Memory
from rayreplay.model.task import Task
from rayreplay.rank.contract import Membership
from rayreplay.rank.data import Fp8, Regions

MAIN = -1
"""The stream that fills, checks and holds the gate. The mirrors of logged streams are numbered from 0."""

COMPUTE = -2
"""The stream that spends the gaps in paced mode."""

TICKETS = 4096
"""How many check results can await collection."""

Issue = Callable[[int, int], None]
"""Enqueues one group: `(base, stream)`, where `base` is added to its tasks' offsets."""


class Checker(Protocol):
    """Fills and checks one group call's buffers, on `MAIN`."""

    def fill(self, base: int, salt: int) -> None: ...

    def fill_and_hold(self, base: int, salt: int) -> None:
        """`fill`, then `Backend.hold`. A GPU can do both in one launch."""

    def check(self, base: int, salt: int, ticket: int) -> None:
        """Write the check result to row `ticket % TICKETS` of `Backend.check_results`, the ticket last."""


class OwnClock(Protocol):
    """A clock on the device for the rank's own time, which leaves out the time that it is blocked."""

    def set_back(self, own_us: float, stream: int) -> None:
        """When the stream comes here, set the clock back to `own_us` if it has passed that. 0 starts it."""

    def spend(self, start_us: float, end_us: float) -> None:
        """Enqueue a gap on `COMPUTE`. It ends when the clock reads `end_us`, however late it has begun."""


class Backend(Protocol):
    """One rank's device. Work is enqueued on streams and runs later; only the `wait` methods block.

    Failures raise `ReplayError`. One thread drives a backend, but any may call `abort`.
    """

    fp8: Fp8
    check_results: np.ndarray
    """`TICKETS` rows of uint64: a ticket, then the words of its check result. Any thread may read them."""

    def describe(self) -> dict[str, Any]:
        """`gpu`, `library`, `versions` and `free_bytes` (the pool counts as free)."""

    def unique_id(self) -> bytes: ...

    def connect(self, membership: Membership) -> None:
        """Create a communicator. This can block until all its ranks have called."""

    def reserve(self, size_bytes: int, memory: Memory) -> None:
        """Make the pool at least this large."""

    def bind(self, group: Sequence[Task]) -> Issue: ...

    def checker(self, regions: Regions) -> Checker: ...

    def own_clock(self, *, load: bool) -> OwnClock:
        """With `load`, the device computes and moves memory during the gaps. Otherwise it is idle."""

    def hold(self) -> None:
        """Enqueue the gate on `MAIN`: what follows it starts only on `release`, or when its patience ends."""

    def wait_held(self, timeout_s: float) -> bool:
        """Whether `MAIN` has come to the gate within the time."""

    def release(self) -> None: ...

    def gave_up(self) -> bool:
        """Whether the last gate opened before it was released."""

    def line_up(self) -> None:
        """Enqueue on `MAIN` something that all ranks' devices finish at the same moment."""

    def follow(self, stream: int, leader: int) -> None:
        """Make `stream` wait for what `leader` holds now."""

    def follow_event(self, stream: int, event: int) -> None:
        """Make `stream` wait for an event that has been marked."""

    def mark(self, event: int, stream: int) -> None: ...

    def reached(self, event: int) -> bool:
        """Whether the event's stream has come to it by now."""

    def wait(self, event: int, timeout_s: float) -> bool:
        """Whether the event's stream has come to it within the time."""

    def elapsed_us(self, start: int, end: int) -> float: ...

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on `MAIN` and its followers; the result enqueues all of it again."""

    def abort(self) -> None:
        """End the calls in flight. The backend can only be closed afterwards."""

    def close(self) -> None: ...
