"""What a rank keeps in files beside Ray's logs, so that it can still be read after the process has died."""

import mmap
import os
import struct
import sys
from typing import NamedTuple, get_args, get_type_hints

import psutil

from rayreplay.rank.backend import Backend
from rayreplay.rank.contract import Position
from rayreplay.rank.library_log import error_lines, read_bytes, read_end
from rayreplay.rank.replay import RankState
from rayreplay.rank.runner import Runner

_PHASES = get_args(get_type_hints(Position)["phase"])
_PHASE_NUMBERS = {phase: number for number, phase in enumerate(_PHASES)}
_POSITION = struct.Struct("qqq?")


class RankFiles(NamedTuple):
    """The paths of one rank's files on its node."""

    pid: int
    stderr: str
    library_log: str
    position: str

    @classmethod
    def create(cls, folder: str) -> "RankFiles":
        """For this process, whose stderr goes to its file from now on."""
        stem = os.path.join(folder, f"rayreplay-{os.getpid()}-{os.urandom(4).hex()}")
        files = cls(os.getpid(), f"{stem}.err", f"{stem}.log", f"{stem}.position")
        with open(files.position, "xb") as position:
            position.write(bytes(_POSITION.size))
        sys.stderr.flush()
        with open(files.stderr, "xb") as stderr:
            os.dup2(stderr.fileno(), 2)
        return files


class PostMortem(NamedTuple):
    """What the files of a dead rank say."""

    position: Position | None
    stderr: str
    library_errors: list[str]


def post_mortem(files: RankFiles) -> PostMortem | None:
    """Run this on the rank's node. None if the process is still running."""
    try:
        if psutil.Process(files.pid).status() != psutil.STATUS_ZOMBIE:
            return None
    except psutil.NoSuchProcess:
        pass
    position = None
    if stored := read_bytes(files.position, 0, _POSITION.size):
        phase, *rest = _POSITION.unpack(stored)
        position = Position(_PHASES[phase], *rest)
    return PostMortem(position, read_end(files.stderr), error_lines(read_end(files.library_log)))


class RecordingRunner(Runner):
    """Keeps its position in a file too. The driver's last poll may be thousands of calls behind."""

    def __init__(self, rank: int, backend: Backend, files: RankFiles) -> None:
        super().__init__(rank, backend)
        self._state = _RecordingState(files.position)


class _RecordingState(RankState):
    def __init__(self, path: str) -> None:
        with open(path, "r+b") as file:
            self._mapped = mmap.mmap(file.fileno(), 0)  # so that a change costs no system call
        super().__init__()

    @property
    def position(self) -> Position:
        return self._position

    @position.setter
    def position(self, position: Position) -> None:
        self._position = position
        phase, repeat, call, entered, _ = position
        _POSITION.pack_into(self._mapped, 0, _PHASE_NUMBERS[phase], repeat, call, entered)
