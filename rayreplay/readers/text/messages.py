"""The messages other than calls that a log is read for, and what kind each is."""

import re
from enum import IntEnum, auto

import numpy as np

from rayreplay.columns.relations import Rows, take
from rayreplay.readers.text.lines import CUT, HOLE


class MessageKind(IntEnum):
    """What a message says."""

    OTHER = 0
    WARNING = auto()
    GROUP_START = auto()
    GROUP_END = auto()
    GROUP_SIMULATED = auto()
    TUNING = auto()
    LIFECYCLE = auto()
    CALLED_INIT = auto()
    PREMULSUM = auto()
    BANNER = auto()
    STARTUP = auto()
    DIRECT_REDUCE_SCATTER = auto()
    FAST_PATH = auto()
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
    MessageKind.DIRECT_REDUCE_SCATTER: r"^NCCL INFO RCCL DIRECT REDUCE-SCATTER",
    MessageKind.FAST_PATH: r"^NCCL INFO \w+: taking DDA",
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
_BROKEN = f"{FIRST_HALF}|{SECOND_HALF}|{TORN_CALL_LINE}|{HOLE}"
DAMAGE = f"{_BROKEN}|{FOLDED}"
OF_INTEREST = "|".join([*_PATTERNS.values(), _BROKEN, CUT, _CALL, r":\s+opCount\s"])
OVERTAKEN = r"^(?P<begun>NCCL INFO [\w-]+: opCount [^\[]*): opCount "
"""The start of a call record, then the whole of another that has lost its prefix."""

CLOSES_RECORD = r"""^(?:\s*$|\s+[^t\s\x04]|["'`\\,;)\]<])"""
"""Text after a call record that shows the record to be whole."""
AFTER_CALL = "(call) "
"""Stands for a whole call record, in front of the text that followed it."""


class Notes:
    """The messages of a log, by kind."""

    def __init__(self, rows: Rows, texts: list[str]) -> None:
        kinds = np.array([_classify(text) for text in texts], np.int8)
        self.rows = rows | {"kind": kinds[rows["text"]]}
        self.texts = texts

    def of(self, *kinds: MessageKind) -> Rows:
        """The messages of some kinds."""
        return take(self.rows, np.isin(self.rows["kind"], kinds))

    def each(self, kinds: list[MessageKind], *columns: str) -> list[tuple]:
        """The text and some columns of each message of some kinds."""
        rows = self.of(*kinds)
        texts = [self.texts[text] for text in rows["text"].tolist()]
        return list(zip(texts, *(rows[name].tolist() for name in columns), strict=True))


def _classify(text: str) -> MessageKind:
    return next((kind for kind, pattern in _COMPILED if pattern.search(text)), MessageKind.OTHER)
