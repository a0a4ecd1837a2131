"""Whether an event is a process's own fault, or only a symptom of another's."""

from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind

LOCAL_KINDS = (
    Kind.EXCEPTION,
    Kind.OUT_OF_MEMORY,
    Kind.GPU_ERROR,
    Kind.CRASH,
    Kind.SETUP_ERROR,
    Kind.NIC_ERROR,
)
WAITING_KINDS = (Kind.TIMEOUT, Kind.PROGRESS, Kind.STORE_WAIT, Kind.COMM_ERROR, Kind.SIZE_MISMATCH)
"""A rank that prints one of these was inside a call."""
POINTER_KINDS = (Kind.PEER_CLOSED, Kind.PEER_UNREACHABLE)
_SIGNALS = {1: "SIGHUP", 2: "SIGINT", 6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV", 15: "SIGTERM"}


def signal_of(event: Event) -> str | None:
    """`SIGKILL`, whether the event names it or has the exit code -9 or 137."""
    code = event.number("exit_code") or 0
    by_code = f"signal {-code}" if code < 0 else None
    return event.fields.get("signal") or _SIGNALS.get(-code if code < 0 else code - 128, by_code)


def is_symptom(event: Event) -> bool:
    """Whether the event is what a process says when another one has failed it."""
    if event.kind == Kind.DUMP_SIGNAL:
        return event.fields.get("origin") == "self"
    if event.kind == Kind.STORE_LOST:
        return event.fields.get("fatal") != "no"
    about_another = "secondary" in event.fields or event.fields.get("problem") == "shared_memory_attach"
    return about_another or event.kind in (*WAITING_KINDS, *POINTER_KINDS, Kind.DESYNC)
