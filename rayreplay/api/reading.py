"""Reading inputs for any command: with the right workers, and with a progress bar if it takes long."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rayreplay.readers.workers import ShowProgress, Workers

QUIET_S = 2.0


def workers_at(address: str | None, show: ShowProgress) -> Workers:
    """Those of a Ray cluster if it is named, and otherwise this machine's cores."""
    if address is None:
        return Workers(show)
    from rayreplay.cluster.parsing import RayWorkers  # imports Ray

    return RayWorkers(address, show)


@contextmanager
def progress_bar() -> Iterator[ShowProgress]:
    """A bar that appears on a terminal's stderr after `QUIET_S`, and leaves nothing behind."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("Listing files", total=None)

    def show(stage: str, done: int, total: int | None) -> None:
        if bar.tasks[0].description != stage:
            bar.remove_task(bar.task_ids[0])
            bar.add_task(stage, total=total)
        bar.update(bar.task_ids[0], completed=done)

    timer = threading.Timer(QUIET_S, bar.start)
    timer.start()
    try:
        yield show
    finally:
        timer.cancel()
        timer.join()
        bar.stop()
