"""The types that pass between a rank and the code that runs it, which is Ray or a test's threads."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from rayreplay.model.options import Options

LINE_UP_COMM = -1
"""The number of an extra communicator over all ranks, which is not in the trace.

Ranks leave a barrier that goes through Ray at different times. A tiny collective on this communicator then
makes their GPUs start the timed call together.
"""


class Stopped(Exception):
    """Raised inside a rank's waits after it has been told to stop."""


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """How to run a schedule: the replay's options, and two that users cannot set. Equal on all ranks."""

    start: tuple[int, int] = (0, 0)
    """The (repeat, call) to begin at. Earlier ones are left out."""
    burst: int = 1
    """In lockstep without validation: issue each call this often back to back, and report the mean."""


class Membership(NamedTuple):
    """A rank's place in a communicator that is about to be created."""

    comm: int
    nranks: int
    comm_rank: int
    unique_id: bytes


class Position(NamedTuple):
    """Where a rank is. It changes whenever the rank gets anything done."""

    phase: Literal["idle", "connect", "prepare", "warmup", "replay", "done"]
    repeat: int = 0
    call: int = -1
    """The oldest group call that the rank has not finished; while connecting, the communicator."""
    entered: bool = False
    """True once the rank has issued that call. Until then it prepares it or waits at the barrier."""
    own_us: float = 0.0
    """In paced mode, the rank's own time so far. It grows during a long gap, which is therefore no hang."""


class Barrier(Protocol):
    """All ranks of the replay call `wait` equally often."""

    tight: bool
    """True if the ranks leave within microseconds of each other. They do unless they meet through Ray."""

    def wait(self) -> None:
        """Return when every rank has arrived; raise `Stopped` if the replay is stopped first."""


class Post(NamedTuple):
    """What one rank contributes to one operation of the cpu backend. The ranks in it are its parties."""

    key: Hashable
    """Equal for the parties of one operation, and never used again."""
    signature: Hashable
    """If the parties' signatures differ the operation never completes, as with the real library."""
    parties: int
    """How many ranks take part."""
    party: int
    """This rank's number among them."""
    payload: np.ndarray | None


class Transport(Protocol):
    """Carries the cpu backend's buffers between ranks. Several threads may use it at once."""

    def exchange(self, posts: Sequence[Post]) -> list[list[np.ndarray]]:
        """Post all at once, wait until each is complete, and return each one's payloads.

        They are in the order of the parties, and those that are None are left out.
        Raises `Stopped` if the replay is stopped first.
        """
