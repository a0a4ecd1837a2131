"""Progress on stderr: a bar in a terminal or a notebook, and plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn
from rich.progress import Progress as RichProgress

from rayreplay.units import printable

Update = Callable[[int], None]
"""Takes the number of group calls that have finished."""

_LINE_EVERY_S = 5.0


class Progress:
    def __init__(self, shown: bool = True) -> None:
        self.shown = shown

    def say(self, text: str) -> None:
        if self.shown:
            self.relay(printable(text) + "\n")

    def relay(self, output: str) -> None:
        """Print the library's debug output, which the user asked for, even if progress is not shown."""
        print(output, end="", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def bar(self, total: int) -> Iterator[Update]:
        console = Console(stderr=True)
        if not self.shown:
            yield lambda done: None
        elif console.is_jupyter:
            yield _notebook_bar(total)
        elif sys.stderr.isatty():
            columns = ("Group calls", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
            with RichProgress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
                task = bar.add_task("", total=total)
                yield lambda done: bar.update(task, completed=done)
        else:
            yield self._lines(total)

    def _lines(self, total: int) -> Update:
        due, finished = time.monotonic() + _LINE_EVERY_S, False

        def update(done: int) -> None:
            nonlocal due, finished
            if not finished and (done == total or time.monotonic() >= due):
                due, finished = time.monotonic() + _LINE_EVERY_S, done == total
                self.say(f"Replayed {_count(done, total)}")

        return update


def _count(done: int, total: int) -> str:
    return f"{done:,} of {total:,} group calls ({100 * done // max(total, 1)}%)"


def _notebook_bar(total: int) -> Update:
    """Plain HTML, since rich's bar would need ipywidgets."""
    from IPython.display import display

    def mime_bundle(done: int) -> dict[str, str]:
        text = _count(done, total)
        bar = f'<progress value="{done}" max="{max(total, 1)}"></progress> {text}'
        return {"text/html": bar, "text/plain": text}

    handle = display(mime_bundle(0), raw=True, display_id=True)
    return lambda done: handle.update(mime_bundle(done), raw=True)
