"""`replay` and `Session`."""

import os
import threading
import weakref
from typing import Any

from typing_extensions import Self

from rayreplay.api.results import Results
from rayreplay.api.trace import Trace, load
from rayreplay.cluster.engine import Engine, Replay
from rayreplay.cluster.progress import Progress
from rayreplay.errors import InputError, ReplayError
from rayreplay.experiments.options import SESSION_OPTIONS, Options
from rayreplay.experiments.run import describe_source, record_replay
from rayreplay.experiments.selection import reshaped
from rayreplay.rank.schedule import Schedule
from rayreplay.units import plural

_Out = str | os.PathLike[str] | None


def replay(trace: Any, *, out: _Out = None, **options: Any) -> Results:
    """Run a trace's calls on Ray, timed and checked, and free the ranks again.

    `trace` is a `Trace`, or anything that `load` takes. Files are written only if `out` names a folder.
    The options are the flags of `rayreplay run`, with underscores:

    - which calls: `calls` (a slice or call numbers), `collective`, `communicator`, `min_size`,
      `max_size`, `include_faulty`
    - changed how: `max_bytes`, `ranks`, `native_patterns`
    - run how: `mode`, `repeat`, `warmup`, `validate`, `graph`, `memory`, `timeout`, `strict`, `progress`
    - on what: `backend`, `address`, `gpus_per_node`, `share_gpu`, `barrier`, `library`, `env` (a dict),
      `node_timeout`, `setup_timeout`, `max_restarts`

    Wrong data and hangs are results: `ok` is False and `findings` says why. Raises `InputError` for
    an unusable trace or option, and `ReplayError` if the ranks cannot start or the library fails.
    """
    settled = Options().updated(options)
    loaded = _loaded(trace)
    with Engine(settled.request, Progress(settled.progress)) as engine:
        return _replay(engine, loaded, settled, out)


class Session:
    """Ranks and communicators that stay up between replays. Close it, or use `with`, to free the GPUs.

    It takes the options of `replay`. Those listed there under "on what" are fixed for the session, and
    the others are defaults for `Session.replay`.
    """

    def __init__(self, trace: Any, **options: Any) -> None:
        self._options = settled = Options().updated(options)
        self._trace = _loaded(trace)
        plan = reshaped(self._trace._plan, settled)
        self._engine = Engine(settled.request, Progress(settled.progress))
        self._busy = threading.Lock()
        try:
            schedule = Schedule(plan, include_faulty=settled.include_faulty)
            first = Replay(plan=plan, schedule=schedule, settings=settled.settings, timeout_s=settled.timeout)
            self._engine.prepare(first, allocating=False)
        except BaseException:
            self._engine.close()
            raise
        # A notebook cell that is run again drops the session that it made before.
        self._close = weakref.finalize(self, self._engine.close)

    def replay(self, trace: Any = None, *, out: _Out = None, **options: Any) -> Results:
        """Replay the session's trace, or another such as an edited table of its tasks. See `replay`.

        After an interrupt, a hang or an error the session stays usable: the next replay starts new ranks.
        """
        if not self._close.alive:
            raise ReplayError("this Session is closed: open a new one")
        if fixed := sorted(SESSION_OPTIONS & options.keys()):
            raise InputError(
                f"{fixed[0]} is fixed when the ranks start: pass it to Session(), not to replay()"
            )
        settled = self._options.updated(options)
        loaded = self._trace if trace is None else _loaded(trace)
        if not self._busy.acquire(blocking=False):
            raise ReplayError("this Session is replaying in another thread: it runs one replay at a time")
        try:
            self._engine.progress.shown = settled.progress
            return _replay(self._engine, loaded, settled, out)
        finally:
            self._busy.release()

    def close(self) -> None:
        """End the ranks and give back their nodes. A Ray that the session did not start keeps running."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        ranks = plural(self._options.ranks or len(self._trace._plan.ranks), f"{self._engine.backend} rank")
        return f"<Session: {ranks}, {'open' if self._close.alive else 'closed'}>"


def _loaded(trace: Any) -> Trace:
    return trace if isinstance(trace, Trace) else load(trace)


def _replay(engine: Engine, trace: Trace, options: Options, out: _Out) -> Results:
    plan = reshaped(trace._plan, options)
    outcome = record_replay(engine, plan, options, source=describe_source(trace), out=out)
    if outcome.failure:
        raise outcome.failure
    return Results(outcome.record)
