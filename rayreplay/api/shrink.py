"""`shrink`, and the `Shrunk` that it returns."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rayreplay.api.trace import Trace, load
from rayreplay.cluster.progress import Progress
from rayreplay.errors import InputError
from rayreplay.experiments.shrink.by_check import shrink_by_check
from rayreplay.experiments.shrink.reproducer import Reproducer, write_trace
from rayreplay.model.options import OPTIONS, Options
from rayreplay.report import shrink as report

TRIES = 10
_MOST_TRIES = 100_000
_SET_BY_SHRINK = ("repeat", "strict", "max_restarts")


class Shrunk:
    """A smaller trace with the same fault. `rayreplay.shrink` makes one."""

    def __init__(self, trace: Trace, found: Reproducer, folder: str | None, failure: BaseException | None):
        self.trace = trace
        """What `trace.parquet` holds."""
        self.before, self.after = found.before, found.after
        """Each has `ranks`, `calls` and `bytes`."""
        self.message = found.message
        """The fault, in the small trace's numbers."""
        self.original_ranks = found.original_ranks
        """For each rank of the small trace, its number in the input."""
        self.command = found.command
        """The command that reproduces the fault, to be run in the folder."""
        self.reproduced = found.reproduced
        """Whether a last check or replay of the result showed the fault. None if there was no time for it."""
        self.complete = found.complete
        """False if an interrupt or a lost node ended the search early."""
        self.folder = folder
        self._found, self._failure = found, failure

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self._found.to_dict() | {"folder": self.folder}

    def __repr__(self) -> str:
        return f"<Shrunk: from {self.before} to {self.after}{'' if self.complete else ', ended early'}>"


def shrink(
    trace: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    replay: bool = False,
    tries: int = TRIES,
    anonymize: bool = False,
    **options: Any,
) -> Shrunk:
    """Cut a trace's ranks, calls and sizes for as long as the same fault remains.

    `trace` is a `Trace`, or anything that `load` takes. The fault is the finding of `check`. With `replay` it
    is a hang, a crash or wrong data in a replay: each candidate is then tried `tries` times, and `options`
    are those of `rayreplay.replay`. If `out` names a new or empty folder, it gets all that a vendor needs.

    Raises `InputError` if there is no fault to keep. After an interrupt or a lost node it returns the
    smallest trace that had failed by then, with `complete` False.
    """
    checked = Options().updated(options)
    if isinstance(tries, bool) or not isinstance(tries, int) or not 1 <= tries <= _MOST_TRIES:
        raise InputError(f"tries must be a whole number from 1 to {_MOST_TRIES:,}, not {tries!r:.80}")
    if refused := [name for name in _SET_BY_SHRINK if options.get(name) is not None]:
        raise InputError(
            f"shrink has no option {refused[0]!r}: `tries` says how often a candidate is replayed"
        )
    progress = Progress(checked.progress)
    given = [
        OPTIONS[name].flag for name, value in options.items() if value is not None and name != "progress"
    ]
    if not replay and (unused := given + ["--tries"] * (tries != TRIES)):
        progress.say(f"Not used without --replay: {', '.join(unused)}")

    with _new_folder(out) as folder:
        whole = (trace if isinstance(trace, Trace) else load(trace))._plan
        if replay:
            # Imported here because it imports Ray.
            from rayreplay.experiments.shrink.by_replay import shrink_by_replay

            smallest = shrink_by_replay(whole, checked, tries)
        else:
            smallest = shrink_by_check(whole, progress.say)
        try:
            plan, found = write_trace(whole, smallest, folder, anonymize=anonymize)
            (folder / "shrink.json").write_text(json.dumps(found.to_dict(), indent=2) + "\n")
            (folder / "README.txt").write_text(report.readme(found), "utf-8")
            (folder / report.SCRIPT).write_text(report.script(found), "utf-8", "surrogateescape")
            (folder / report.SCRIPT).chmod(0o755)
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    return Shrunk(Trace(plan), found, None if out is None else os.fspath(out), smallest.failure)


@contextlib.contextmanager
def _new_folder(out: str | os.PathLike[str] | None) -> Iterator[Path]:
    """Made before the search, which can take long, and removed again if nothing was written to it."""
    if out is None:
        with tempfile.TemporaryDirectory(prefix="rayreplay-") as name:
            yield Path(name)
        return
    if "://" in os.fspath(out):
        raise InputError(f"cannot write to {out}: name a local folder")
    folder = Path(out)
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty: name a new folder")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield folder
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
