"""One entry of the table of messages."""

import re
from functools import cached_property

from rayreplay.model.events import EventKind

PEER = r"(?P<peer>[\w.:%-]{1,255})<(?P<peer_port>\d+)>"
"""How NCCL prints the other end of a socket: `node2<44340>` or `192.0.2.13<44340>`."""
HOST = r"[\w.-]{1,255}"
SIGNAL_WORDS = (
    r"(?P<signal>Killed|Terminated|Aborted|Segmentation fault|Bus error|Illegal instruction|"
    r"Floating.point exception|Interrupt|Hangup)"
)


class Pattern:
    """A message: what it means, how to find it, and a sample, which a test reads with the whole table.

    Named groups become fields, as do the keyword arguments. The groups `host`, `pid`, `rank` and `time` fill
    the event's columns. An entry whose kind is None is a message that is known and says nothing new.
    """

    source = ""

    def __init__(self, kind: EventKind | None, regex: str, sample: str, **fields: str) -> None:
        self.kind, self.regex, self.sample, self.fields = kind, regex, sample, fields
        self.sign = _longest_literal(regex)
        """Text that every match contains. Only lines that have some entry's sign are looked at."""

    @cached_property
    def compiled(self) -> re.Pattern[str]:
        return re.compile(self.regex, re.ASCII)


class Continuation(Pattern):
    """A further line of a message, whose fields go to the event of this kind that came just before."""


def printed_by(source: str, *patterns: Pattern) -> list[Pattern]:
    for pattern in patterns:
        pattern.source = source
    return list(patterns)


def _longest_literal(regex: str) -> str:
    """` timed out after ` for `(\\w+) timed out after \\d+ms`. The regex must have no `|` outside groups."""
    # Escaped punctuation is put aside as private characters, so that `\(` is not taken for a group.
    plain = re.sub(r"\\(\W)", lambda found: chr(0xE000 + ord(found[1])), regex)
    plain, groups = re.sub(r"\[[^\]]*\]|\\\w", "\n", plain), 1
    while groups:
        plain, groups = re.subn(r"\([^()]*\)", "\n", plain)
    longest = max(re.split(r"(?s).(?:[?*]|\{[\d,]+\})|[\n.^$+?]", plain), key=len)
    return "".join(chr(ord(letter) % 0xE000) for letter in longest)
