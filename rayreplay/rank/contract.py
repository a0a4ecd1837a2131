"""What a rank needs from whoever runs it, and what it shows them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

Mode = Literal["lockstep", "overlap"]
Memory = Literal["coarse", "fine", "host", "managed"]

LINE_UP_COMM = -1
"""The replay's own communicator over all ranks. GPU ranks need it when their barrier is not tight."""


class Stopped(Exception):
    """Raised inside a rank's waits after it has been told to stop."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to run a schedule. Equal on all ranks."""

    mode: Mode = "lockstep"
    repeat: int = 1
    warmup: int = 1
    """Untimed runs of each distinct group call, before the first repetition."""
    validate: bool = True
    graph: bool = False
    memory: Memory = "coarse"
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
    """It has issued that call. Otherwise it is preparing it or waiting at the barrier."""


class Barrier(Protocol):
    """All ranks of the replay call `wait` equally often."""

    tight: bool
    """Ranks leave within microseconds of each other."""

    def wait(self) -> None:
        """Return when every rank has arrived; raise `Stopped` if the replay is stopped first."""


class Post(NamedTuple):
    """One party's share in one operation of the cpu backend."""

    key: Hashable
    """Equal for the parties of one operation, and never used again."""
    signature: Hashable
    """If the parties' signatures differ the operation never completes, as with the real library."""
    parties: int
    party: int
    payload: np.ndarray | None


class Transport(Protocol):
    """Carries the cpu backend's buffers between ranks. Several threads may use it at once."""

    def exchange(self, posts: Sequence[Post]) -> list[list[np.ndarray | None]]:
        """Post all at once, wait until each is complete, and return each one's payloads by party.

        Raises `Stopped` if the replay is stopped first.
        """
