"""One rank, as whoever supervises it sees it."""

from collections.abc import Iterable

import pyarrow as pa

from rayreplay.rank import lockstep, overlap, paced
from rayreplay.rank.backend import Backend
from rayreplay.rank.collector import RowCollector
from rayreplay.rank.contract import Barrier, Membership, Position, Settings
from rayreplay.rank.replay import RankReplay, RankState
from rayreplay.rank.schedule import RankSchedule

_MODES = {"lockstep": lockstep.run, "overlap": overlap.run, "paced": paced.run}


class Runner:
    """One thread calls `connect`, `run` and `close`. Any thread may use the rest meanwhile."""

    def __init__(self, rank: int, backend: Backend) -> None:
        self._backend = backend
        self._collector = RowCollector(rank, backend.check_results)
        self._state = RankState()
        self._connected: set[int] = set()

    @property
    def position(self) -> Position:
        return self._state.position

    def connect(self, memberships: Iterable[Membership]) -> None:
        """Create the communicators that the rank lacks, in an order that all ranks share."""
        for membership in sorted(memberships):
            if membership.comm not in self._connected:
                self._state.position = Position("connect", call=membership.comm, entered=True)
                self._backend.connect(membership)
                self._connected.add(membership.comm)
        self._state.position = Position("idle")

    def run(self, schedule: RankSchedule, settings: Settings, barrier: Barrier) -> None:
        """Run the whole schedule. After any exception the runner can only be drained and closed."""
        self._state.position = Position("prepare")
        self._backend.reserve(schedule.pool_bytes(settings), settings.memory)
        replay = RankReplay(schedule, settings, self._backend, barrier, self._collector, self._state)
        try:
            lockstep.warm_up(replay)
            _MODES[settings.mode](replay)
            replay.finish()
        finally:
            self._backend.release()
            replay.close()
        self._state.position = Position("done")

    def drain(self) -> pa.Table:
        """The rows finished since the last call, as `RANK_ROWS`."""
        return self._collector.drain()

    def stop(self) -> None:
        """Make the rank's waits raise `Stopped`."""
        self._state.stop.set()

    def abort(self) -> None:
        """Stop, and end the calls that are in flight."""
        self.stop()
        self._backend.abort()

    def close(self) -> None:
        if self.position.phase not in ("idle", "done"):
            self.abort()
        self._backend.close()
