"""Messages: the records other than calls that a log is read for, and their kinds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay.collectives import Func
from rayreplay.columns.relations import tuples
from rayreplay.readers.text.init_lines import InitLines, Phase, read_init_lines
from rayreplay.readers.text.lines import CUT, HOLE
from rayreplay.readers.text.records import MessageRecords, Places
from rayreplay.readers.text.segments import matches


class MessageKind(IntEnum):
    """What a message says."""

    OTHER = 0
    WARNING = auto()
    GROUP_START = auto()
    GROUP_END = auto()
    GROUP_SIMULATED = auto()
    TUNING = auto()
    LIFECYCLE = auto()  # an INFO line about creating or destroying a communicator
    CALLED_INIT = auto()  # a CALL line about creating one
    PREMULSUM = auto()
    BANNER = auto()
    STARTUP = auto()  # another line that each process prints once
    DIRECT_ALL_GATHER = auto()
    DIRECT_REDUCE_SCATTER = auto()
    FAST_PATH = auto()
    FAST_PATH_SELECTED = auto()  # only rank 0 of a communicator prints this
    OBSOLETE_CALL = auto()


# These patterns go to both Python's `re` and Arrow's RE2, so they use only what the two share.
_CALL = r"^NCCL (?:CALL|TRACE) nccl"
WARNING = r"^NCCL (?:WARN|ATTN) "
_PATTERNS = {
    MessageKind.WARNING: WARNING,
    MessageKind.GROUP_START: _CALL + r"GroupStart\(\)",
    MessageKind.GROUP_END: _CALL + r"GroupEnd\(\)",
    MessageKind.GROUP_SIMULATED: _CALL + r"GroupSimulateEnd\(\)",
    MessageKind.TUNING: r"^NCCL INFO (?:\w+(?: \[[\w ]+\])?: )?\d{1,18} Bytes -> ",
    MessageKind.LIFECYCLE: r"comm 0x[0-9a-f]+ rank \d+ n[rR]anks \d+ .*- (?:Init|(?:Destroy|Abort) COMPLETE)",
    MessageKind.CALLED_INIT: _CALL + r"Comm(?:InitRank|Split|Shrink|Grow)\(.*\)",
    MessageKind.PREMULSUM: _CALL + r"RedOpCreatePreMulSum\(",
    MessageKind.BANNER: r"[NR]CCL version ?:? \d+\.\d+\.\d+",
    MessageKind.STARTUP: r"^NCCL INFO (?:cudaDriverVersion|Bootstrap ?: Using|ROCr version|Kernel version)",
    MessageKind.DIRECT_ALL_GATHER: r"^NCCL INFO RCCL DIRECT ALLGATHER count = [1-9]",
    MessageKind.DIRECT_REDUCE_SCATTER: (
        r"^NCCL INFO (?:RCCL DIRECT REDUCE-SCATTER|ReduceScatter impl selected: algo Direct)"
    ),
    MessageKind.FAST_PATH: r"^NCCL INFO \w+: taking DDA",
    MessageKind.FAST_PATH_SELECTED: r"^NCCL INFO \w+ impl selected: algo DDA",
    MessageKind.OBSOLETE_CALL: (
        r"^NCCL INFO (?:opCount .* size \d|AllToAllv: opCount .* sendcounts).* stream "
    ),
}
_COMPILED = [(kind, re.compile(pattern)) for kind, pattern in _PATTERNS.items()]

FIRST_HALF = r"[A-Za-z]:\s+opCount\s+[0-9a-f]+\s+sendbuff|^NCCL INFO [A-Za-z][\w-]*:\s+opCount\s"
"""The start of a call record."""
SECOND_HALF = r"(?:\[nranks=\d+|^[a-z=]*\d*)\] stream "
"""The end of a call record."""
FOLDED = r"\[repeated (\d{1,9})x across cluster\]"
TORN_CALL_LINE = r"^NCCL CALL [^)]*$"
_CUT_NAMES = "|".join(sorted({func.name[:end] for func in Func for end in range(1, len(func.name) + 1)}))
CUT_IN_NAME = rf"^NCCL INFO ?(?:(?:{_CUT_NAMES})(?:: ?[opCunt]*)?)?\n"
"""A line that ends too early for `FIRST_HALF` to match, as `NCCL INFO AllRe` does."""
CUT_IN_PREFIX = r"^(?:\d+: )?(?P<host>[\w.-]+):(?P<pid>\d+)(?::\d*(?: \[?\d*\]?)?[NCLIFO ]*)?\n"
"""A line that may end within its prefix, as `n1:41:4` does. It does if the log has such a process."""
_BROKEN = f"{CUT_IN_NAME}|{CUT_IN_PREFIX}|{FIRST_HALF}|{SECOND_HALF}|{TORN_CALL_LINE}|{HOLE}"
DAMAGE = f"{_BROKEN}|{FOLDED}"
OF_INTEREST = "|".join([*_PATTERNS.values(), _BROKEN, CUT, _CALL, r":\s+opCount\s"])
INTERRUPTED = r"^(?P<begun>NCCL INFO [\w-]+: opCount [^\[]*): opCount "
"""The start of one call, then the whole of another: `NCCL INFO Send: opCount 3 Recv: opCount 5 ...`."""

CLOSES_RECORD = r"""^(?:\s*$|\s+[^t\s\x04]|["'`\\,;)\]<])"""
"""What can follow a call whose last value is whole: white space or a quote, but not the start of `task`."""
AFTER_CALL = "(call) "
"""Put in front of a message that followed a whole call on its line."""


class LogMessage(NamedTuple):
    """One row of `MessageRecords`, with its text."""

    text: str
    kind: int
    position: int
    line: int
    process: int


@dataclass(frozen=True)
class MessageTexts:
    """Each chunk's distinct texts. A large job has a million Init lines: too many for Python strings."""

    strings: pa.Array
    init_lines: InitLines
    """A row for each text."""

    @staticmethod
    def read(texts: Mapping[str, MessageKind]) -> "MessageTexts":
        about_handles = (MessageKind.LIFECYCLE, MessageKind.CALLED_INIT)
        lines = read_init_lines([text if kind in about_handles else None for text, kind in texts.items()])
        return MessageTexts(pa.array(list(texts), pa.large_string()), lines)

    def __getitem__(self, index: int) -> str:
        return self.strings[int(index)].as_py()


@dataclass(frozen=True)
class MessageTable:
    """The messages of a log, and their texts."""

    rows: MessageRecords
    texts: MessageTexts

    def of(self, *kinds: MessageKind) -> MessageRecords:
        """The messages of some kinds, as columns."""
        return self.rows.take(np.isin(self.rows.kind, kinds))

    def each(self, *kinds: MessageKind) -> list[LogMessage]:
        """The messages of some kinds, one by one."""
        return self._listed(self.of(*kinds))

    def matching(self, pattern: str) -> list[LogMessage]:
        """The messages in whose text a pattern is found, one by one."""
        return self._listed(self.rows.take(matches(self.texts.strings, pattern)[self.rows.text]))

    def init_lines(self) -> tuple[Places, InitLines]:
        """The messages that create or destroy a communicator, and what each says."""
        rows, lines = self.rows, self.texts.init_lines
        which = np.flatnonzero(lines.phase[rows.text] != Phase.NONE)
        places = Places(position=rows.position[which], line=rows.line[which], process=rows.process[which])
        return places, lines.take(rows.text[which])

    def _listed(self, rows: MessageRecords) -> list[LogMessage]:
        used, text = np.unique(rows.text, return_inverse=True)
        texts = self.texts.strings.take(used).to_pylist()
        listed = tuples(text, rows.kind, rows.position, rows.line, rows.process)
        return [LogMessage(texts[text], *rest) for text, *rest in listed]


def classify(text: str) -> MessageKind:
    for kind, pattern in _COMPILED:
        if pattern.search(text):
            return kind
    return MessageKind.OTHER
