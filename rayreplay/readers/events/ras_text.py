"""The text of an `ncclras` report.

    #0-0 (87587d8c80f64cbb) MISMATCH
      Communicator ranks have different AllReduce operation counts
      7 ranks have launched up to operation 6
      Rank 5 has launched up to operation 5 -- GPU 0 managed by process 728 on node 192.0.2.15

A line about ranks means what the headings above it say.
"""

import re

from rayreplay.model.events import EventKind
from rayreplay.readers.events.prefixes import Message, ParsedEvent

SIGNS = [
    " compiled with ",
    "  RUNNING  ",
    ") MISMATCH",
    ") INCOMPLETE",
    ") ERROR",
    "Communicator ranks have different ",
    " ranks have ",
    " managed by process ",
    "[process information not found]",
    " job process",
    " managing GPU",
    "The missing rank",
    " reported ",
]

_START = re.compile(r"[NR]CCL version \S+ compiled with ")
_GROUP = re.compile(r"^ *(\d+) +\d+ +\d+ +[\d-]+ +(\d+) +\d+ +[A-Z]")
_HEADING = re.compile(r"#(\d+)-\d+ \(([0-9a-f]{1,16})\) (MISMATCH|INCOMPLETE|ERROR)")
_DIFFERENT = re.compile(r"Communicator ranks have different (\w+)")
_STATE = (
    r"(?:launched up to operation (?P<launched>\d+)|(?P<none>not launched)|status (?P<state>\w+)|"
    r"reported (?P<error>.*?)(?= -- |$))"
)
_MANY = re.compile(rf"^ *(?P<members>\d+) ranks (?:have )?{_STATE}")
_ONE = re.compile(rf"^ *Rank (?P<comm_rank>\d+) (?:(?:has )?{_STATE}|-- )")
_WHERE = re.compile(r"GPU (?P<device>\d+).{0,40}? managed by process (?P<pid>\d+) on node (?P<address>\S+)")
_PROCESS = re.compile(r"Process (?P<pid>\d+) on node (?P<address>\S+) managing GPUs? (?P<device>\d+)")
_MISSING = re.compile(r"The missing ranks?: ([\d, ]+)")


class RasReader:
    """Follows the headings of a report."""

    def __init__(self, events: list[ParsedEvent]) -> None:
        self._events = events
        self._sizes: dict[str, str] = {}
        self._communicator: dict[str, str] = {}
        self._heading = self._function = ""
        self._dead = "no"
        self._group: ParsedEvent | None = None
        """The latest line such as `2 ranks have ...`, whose members may be listed below it."""

    def read(self, message: Message) -> bool:
        """Takes a message if it is part of a report."""
        text = message.text
        if _START.search(text):
            self._sizes, self._heading = {}, "start"
            self._add(message, EventKind.RAS_REPORT, {})
        elif found := _HEADING.search(text):
            size = {"nranks": self._sizes[found[1]]} if found[1] in self._sizes else {}
            self._communicator = {"comm_id": hex(int(found[2], 16))} | size
            self._heading, self._group = found[3], None
        elif " job process" in text and ("considered dead" in text or "Missing" in text):
            self._heading, self._dead = "processes", "yes" if "dead" in text else "no"
        else:
            return bool(self._heading) and self._read_detail(message)
        return True

    def _read_detail(self, message: Message) -> bool:
        text = message.text
        if found := _GROUP.search(text):
            self._sizes[found[1]] = found[2]
        elif found := _DIFFERENT.search(text):
            self._function, self._group = found[1], None
        elif found := _PROCESS.search(text):
            self._add(message, EventKind.RAS_MISSING, found.groupdict() | {"dead": self._dead})
        elif found := _MISSING.search(text):
            for rank in re.findall(r"\d+", found[1]):
                self._add(message, EventKind.RAS_MISSING, self._communicator | {"comm_rank": rank})
        elif found := _MANY.search(text):
            self._group = self._add_ranks(message, self._state(found) | {"members": found["members"]})
        elif found := _ONE.search(text):
            fields = self._state(found)
            if not fields and self._group:
                fields = {name: value for name, value in self._group.fields.items() if name != "members"}
                self._group.count = 0  # its members take its place
            where = _WHERE.search(text)
            fields |= (where.groupdict() if where else {}) | {"comm_rank": found["comm_rank"]}
            self._add_ranks(message, fields)
        else:
            return False
        return True

    def _state(self, found: re.Match[str]) -> dict[str, str]:
        if found["launched"] or found["none"]:
            return {"counts": f"{self._function}={found['launched'] or 0}"}
        if found["state"]:
            return {"state": found["state"].lower()}
        return {"error": found["error"]} if found["error"] else {}

    def _add_ranks(self, message: Message, fields: dict[str, str]) -> ParsedEvent:
        kinds = {"INCOMPLETE": EventKind.RAS_MISSING, "ERROR": EventKind.RAS_ERROR}
        kind = kinds.get(self._heading, EventKind.RAS_PROGRESS)
        return self._add(message, kind, self._communicator | fields)

    def _add(self, message: Message, kind: EventKind, fields: dict[str, str]) -> ParsedEvent:
        self._events.append(event := message.event(kind, "ras", fields))
        event.label = None  # the label is that of whoever asked for the report
        return event
