"""The table of messages, in four parts. Within a part the first entry that matches counts."""

import re
import signal
from contextlib import suppress

from rayreplay.model.events import EventKind
from rayreplay.readers.events.patterns import launchers, nccl, pytorch, system
from rayreplay.readers.events.patterns.entry import Pattern

INFO = [*nccl.INFO, *nccl.BANNER]
"""For the text after `NCCL INFO`."""
WARN = nccl.WARN
"""For the text after `NCCL WARN`, `[FATAL ERROR]:` or `Last error:`. The last entry matches anything."""
OTHER = [
    *launchers.TORCHRUN,
    *launchers.SLURM,
    *launchers.OTHER_SCHEDULERS,
    *launchers.LIGHTNING,
    *launchers.MPI,
    *launchers.DEEPSPEED,
    *launchers.RAY,
    *launchers.KUBERNETES,
    *pytorch.MESSAGES,
    *system.RUNTIME,
    *system.KERNEL,
    *nccl.BANNER,
]
"""For any other line."""
EXCEPTION = [*OTHER, *pytorch.EXCEPTIONS]
"""For the text of an exception. The last entry matches anything."""

# `[PG ID 2 PG GUID 6(DATA_PARALLEL_GROUP) Rank 3]`, `[PG 2 (tp) Rank 3]` in 2.4, or just `[Rank 3]`.
_GROUP = re.compile(
    r"\[(?:PG (?:ID )?(?P<group_id>\d+) ?(?:PG GUID (?P<group>[^\s(]{1,200}))?"
    r"(?:\((?P<group_name>.{0,200}?)\))? ?)?Rank (?P<group_rank>\d+)\]"
)
_RAY_FOLDED = re.compile(r"\[repeated (\d{1,9})x across cluster\]")
_HARDWARE = re.compile(r"(?i)\bECC|nvlink|fallen off|uncorrectable|hardware error")
_SOFTWARE = re.compile(
    r"(?i)device-side assert|illegal (?:mem|addr|instr)|misaligned|invalid (?:arg|conf|dev)|no kernel image"
)
_ABOUT_ANOTHER_PROCESS = re.compile(
    r"BrokenPipeError|ConnectionResetError|ConnectionRefusedError|EOFError: *$|CalledProcessError"
    r"|ActorDiedError|RayActorError|EngineDeadError|[Cc]onnection (?:closed|reset) by|peer GPU memory"
)
_XID_FAULTS = dict.fromkeys(("48", "64", "74", "79", "94", "95", "119", "120", "140", "149"), "hardware")
_XID_FAULTS |= dict.fromkeys(("13", "31", "43"), "software")
_PORT_STATES = {"port error": "down", "Link down": "down", "port active": "up", "Link up": "up"}
_SIGNALS = {
    "Killed": "SIGKILL",
    "Terminated": "SIGTERM",
    "Aborted": "SIGABRT",
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Interrupt": "SIGINT",
    "Hangup": "SIGHUP",
    "7": "SIGBUS",  # as on Linux, wherever the log is read
}


def classify(text: str, table: list[Pattern]) -> tuple[Pattern, dict[str, str]] | None:
    """The first entry that matches a message, and the message's fields."""
    for pattern in table:
        if pattern.sign in text and (found := pattern.compiled.search(text)):
            fields = {name: value.strip() for name, value in found.groupdict().items() if value}
            fields = pattern.fields | fields
            if table is not INFO:
                _add_implied(pattern, text, fields)
            return pattern, fields
    return None


def _add_implied(pattern: Pattern, text: str, fields: dict[str, str]) -> None:
    """Adds the fields that follow from others, and gives each value one spelling."""
    if "Rank " in text and (group := _GROUP.search(text)):
        fields |= {name: value for name, value in group.groupdict().items() if value}
    if folded := _RAY_FOLDED.search(text):
        fields["folded"] = folded[1]
    if "thread terminated with exception" in text:
        fields["fatal"] = "yes"
        if pattern.kind in (EventKind.TIMEOUT, EventKind.COMM_ERROR):
            fields["repeat"] = "yes"
    if fields.get("exit_code", "").startswith("-"):
        fields["signal"] = fields["exit_code"][1:]
    if "signal" in fields:
        fields["signal"] = _signal_name(fields["signal"])
    for name in fields.keys() & {"ranks", "group_ranks", "comm_ranks"}:
        fields[name] = ",".join(re.findall(r"\d+", fields[name]))
    if "peer" in fields:
        fields["peer"] = fields["peer"].removeprefix("::ffff:")
    if state := _PORT_STATES.get(fields.get("event", "")):
        fields["state"] = state
    if pattern.kind in (EventKind.EXCEPTION, EventKind.GPU_ERROR) and _ABOUT_ANOTHER_PROCESS.search(text):
        fields["secondary"] = "yes"
    if pattern.kind == EventKind.GPU_ERROR and (fault := _gpu_fault(text, fields)):
        fields.setdefault("fault", fault)


def _gpu_fault(text: str, fields: dict[str, str]) -> str | None:
    if "xid" in fields:
        return _XID_FAULTS.get(fields["xid"])
    return "hardware" if _HARDWARE.search(text) else "software" if _SOFTWARE.search(text) else None


def _signal_name(printed: str) -> str:
    """`SIGKILL` for `9`, `Killed` or `Signals.SIGKILL`."""
    with suppress(ValueError):
        return _SIGNALS.get(printed) or signal.Signals(int(printed)).name
    return printed.removeprefix("Signals.")
