"""RAS reports as JSON, from `ncclras -f json`. A file may hold several, one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from rayreplay import limits
from rayreplay.errors import InputError
from rayreplay.model.events import EventKind
from rayreplay.readers.events import event_table
from rayreplay.readers.events.prefixes import Message, ParsedEvent
from rayreplay.readers.fragments import Format, Fragment, events_only
from rayreplay.readers.sources import Source

_RESULTS = {
    1: "unhandled cuda error",
    2: "unhandled system error",
    3: "internal error",
    4: "invalid argument",
    5: "invalid usage",
    6: "remote process exited or there was a network error",
}
"""The values of `ncclResult_t` that are errors."""
_NOT_SPACE = re.compile(r"\S")


def recognises(head: bytes) -> bool:
    return head.lstrip().startswith(b"{") and b'"nccl_version"' in head and b'"communicators_count"' in head


def parse(source: Source) -> Fragment[None]:
    """An event's `line` is the line on which its report begins."""
    text = source.whole(limits.MAX_REPORT_BYTES).decode(errors="replace")
    events: list[ParsedEvent] = []
    start, end, line = 0, 0, 1
    while found := _NOT_SPACE.search(text, end):
        start, line = found.start(), line + text.count("\n", start, found.start())
        try:
            report, end = json.JSONDecoder().raw_decode(text, start)
            events += _events(report, line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{source.name}, line {error.lineno}: this RAS report is cut short or damaged ({error.msg})"
            ) from None
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{source.name}, line {line}: this is not a valid RAS report: {cause}") from None
    file = pa.array([source.name.encode(errors="replace").decode()] * len(events), pa.string())
    table = event_table(events, file, [event.line for event in events])
    return Fragment(format=FORMAT, calls=None, events=table)


def _events(report: dict[str, Any], line: int) -> Iterator[ParsedEvent]:
    def event(kind: EventKind, text: str, fields: dict[str, Any]) -> ParsedEvent:
        values = {name: str(value).encode(errors="replace").decode() for name, value in fields.items()}
        message = Message(text.encode(errors="replace").decode(), line, prefix=str(report.get("timestamp")))
        return message.event(kind, "ras", values)

    yield event(EventKind.RAS_REPORT, f"RAS report of NCCL {report['nccl_version']}", {})
    for communicator in report["communicators"]:
        shared = {"comm_id": hex(int(communicator["hash"], 16)), "nranks": int(communicator["size"])}
        shared["secondary_id"] = communicator.get("secondary_hash", "")
        for member in communicator["ranks"]:
            fields, status = shared | _identity(member), member["status"]
            counts = ",".join(f"{name}={int(count)}" for name, count in member["collective_counts"].items())
            text = f"Rank {member['rank']} has launched {counts}"
            yield event(EventKind.RAS_PROGRESS, text, fields | {"counts": counts, "state": _state(status)})
            if error := _RESULTS.get(status["init_state"]) or _RESULTS.get(status["async_error"]):
                text = f"Rank {member['rank']} reported {error}"
                yield event(EventKind.RAS_ERROR, text, fields | {"error": error})
        for member in communicator.get("missing_ranks", ()):
            fields, status = shared | _identity(member), member["status"]
            if status["considered_dead"] or status["unresponsive"]:
                fields["dead"] = "yes" if status["considered_dead"] else "no"
                yield event(EventKind.RAS_MISSING, f"Rank {member['rank']} did not answer", fields)
            else:  # its process answered, but no longer has this communicator
                text = f"Rank {member['rank']} has status NOCOMM"
                yield event(EventKind.RAS_PROGRESS, text, fields | {"state": "nocomm"})


def _identity(member: dict[str, Any]) -> dict[str, Any]:
    fields = {"comm_rank": int(member["rank"]), "address": member["host"], "device": member["cuda_dev"]}
    return fields | ({"pid": int(member["pid"])} if member["pid"] > 0 else {})


def _state(status: dict[str, Any]) -> str:
    if status["abort_flag"]:
        return "abort"
    if status["finalize_called"] or status["destroy_flag"]:
        return "finalize"
    return "init" if status["init_state"] else "running"


FORMAT: Format[None] = Format(name="RAS report", recognises=recognises, parse=parse, combine=events_only)
