"""`replay` and `Session`."""

import os
import threading
import weakref
from typing import Any

from typing_extensions import Self

from rayreplay.api.results import Results
from rayreplay.api.trace import Trace, load
from rayreplay.cluster.engine import Engine, ReplayState
from rayreplay.cluster.progress import Progress
from rayreplay.errors import InputError, ReplayError
from rayreplay.experiments.resume import resumed_inputs, resumed_options
from rayreplay.experiments.run import RunInput, run_replay
from rayreplay.experiments.selection import apply_options
from rayreplay.model.options import OPTIONS, Options
from rayreplay.rank.contract import Settings
from rayreplay.results.files import read_info
from rayreplay.units import plural

_Out = str | os.PathLike[str] | None


def replay(trace: Any = None, *, out: _Out = None, resume: _Out = None, **options: Any) -> Results:
    """Run a trace's calls on Ray, timed and checked, and free the ranks again.

    `trace` is a `Trace`, or anything that `load` takes. Files are written only if `out` names a folder.
    `replay(resume=FOLDER)` completes the unfinished replay in that folder, with its input and options. If
    that input was a table, give it again as `trace`.

    The options are the flags of `rayreplay run`, with underscores:

    - which calls: `calls` (a slice or call numbers), `collective`, `communicator`, `min_size`,
      `max_size`, `include_faulty`
    - changed how: `max_bytes`, `ranks`, `native_patterns`
    - run how: `mode`, `gaps`, `repeat`, `warmup`, `validate`, `graph`, `memory`, `timeout`, `strict`,
      `progress`
    - on what: `backend`, `address`, `nodes`, `exclude`, `gpus_per_node`, `share_gpu`, `barrier`,
      `library`, `env` (a dict), `node_timeout`, `setup_timeout`, `max_restarts`

    Wrong data, crashes and hangs are results: `ok` is False and `findings` says why. Raises `InputError`
    for an unusable trace or option, and `ReplayError` if the ranks cannot start or the library fails.
    """
    if resume is None:
        if trace is None:
            raise InputError("give a trace to replay, or a folder to complete as `resume`")
        checked = Options().updated(options)
        return _replay(_loaded(trace), checked, out)
    if out is not None:
        raise InputError("`resume` writes to the folder that it completes: leave out `out`")
    Options().updated(options)  # refuses unknown names
    earlier = read_info(resume)
    checked = resumed_options(earlier, options)
    loaded = load(resumed_inputs(earlier), run=earlier.run) if trace is None else _loaded(trace)
    return _replay(loaded, checked, resume, resume=True)


class Session:
    """Ranks and communicators that stay up between replays. Close it, or use `with`, to free the GPUs.

    It takes the options of `replay`. Those listed there under "on what" are fixed for the session, and
    the others are defaults for `Session.replay`.
    """

    def __init__(self, trace: Any, **options: Any) -> None:
        self._options = checked = Options().updated(options)
        self._trace = _loaded(trace)
        plan = apply_options(self._trace._plan, checked)
        self._engine = Engine(checked, Progress(checked.progress))
        self._busy = threading.Lock()
        try:
            # Memory is checked at each replay, whose options may ask for less than these defaults do.
            self._engine.prepare(ReplayState(plan, Settings(**vars(checked))), check_memory=False)
        except BaseException:
            self._engine.close()
            raise
        # Running a notebook cell again drops the session that it made before. That must free the GPUs too.
        self._close = weakref.finalize(self, self._engine.close)

    def replay(self, trace: Any = None, *, out: _Out = None, **options: Any) -> Results:
        """Replay the session's trace, or another such as an edited table of its tasks. See `replay`.

        After an interrupt, a hang or an error the session stays usable: the next replay starts new ranks.
        """
        if not self._close.alive:
            raise ReplayError("this Session is closed: open a new one")
        if fixed := sorted(name for name in options if name in OPTIONS and OPTIONS[name].fixed):
            raise InputError(
                f"{fixed[0]} is fixed when the ranks start: pass it to Session(), not to replay()"
            )
        checked = self._options.updated(options)
        loaded = self._trace if trace is None else _loaded(trace)
        if not self._busy.acquire(blocking=False):
            raise ReplayError("this Session is replaying in another thread: it runs one replay at a time")
        try:
            self._engine.progress.shown = checked.progress
            return _replay(loaded, checked, out, self._engine)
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
        backend = self._engine.reservation.backend
        ranks = plural(self._options.ranks or len(self._trace._plan.ranks), f"{backend} rank")
        return f"<Session: {ranks}, {'open' if self._close.alive else 'closed'}>"


def _loaded(trace: Any) -> Trace:
    return trace if isinstance(trace, Trace) else load(trace)


def _replay(
    trace: Trace, options: Options, out: _Out, engine: Engine | None = None, *, resume: bool = False
) -> Results:
    read, plan = RunInput(trace._plan, trace._inputs, trace._run), apply_options(trace._plan, options)
    result, failure = run_replay(read, plan, options, out=out, resume=resume, engine=engine)
    if failure:
        raise failure
    return Results(result)
