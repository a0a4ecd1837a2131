"""Delays Ctrl-C and SIGTERM until a moment when no finished call can be lost or recorded twice."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Interrupt:
    pending: bool = False


@contextlib.contextmanager
def deferred() -> Iterator[Interrupt]:
    """A first Ctrl-C sets `pending`, and is raised when the block ends. A second is raised at once."""
    interrupt = Interrupt()

    def note(*_: Any) -> None:
        if interrupt.pending:
            raise KeyboardInterrupt
        interrupt.pending = True

    numbers = [
        number
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is signal.default_int_handler
    ]
    with _handled(numbers, note):
        yield interrupt
    if interrupt.pending:
        raise KeyboardInterrupt


def terminate_as_interrupt() -> contextlib.AbstractContextManager[None]:
    """Let SIGTERM, which `ray job stop` sends, raise `KeyboardInterrupt` too."""
    return _handled([signal.SIGTERM], signal.default_int_handler)


@contextlib.contextmanager
def _handled(numbers: list[signal.Signals], handler: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only that one receives signals
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield
