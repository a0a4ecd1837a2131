"""Take private names out of events, and keep what a verdict is reached from.

No pattern finds every name in free text. So a value is kept only if it is known to be a number or one of a
library's own words, and any other gets an alias. An event's text is then written anew from its fields:

    socketProgress: Connection closed by remote peer gpu-7.example.com<40123>
    peer_closed (message1): peer=host3, peer_port=40123
"""

import builtins
import errno
import os
import re
from collections.abc import Callable, Hashable
from typing import Any

from rayreplay.model.events import EventKind

_HOST_FIELDS = {"peer", "peer_host", "address", "master_addr", "reporter", "pod"}
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}
_NUMBERS = re.compile(r"yes|no|-?\d{1,20}(?:[,-]\d{1,20})*")
_WORDS = r"[A-Za-z_ ]{1,40}"

# What a field may look like, besides numbers. The event reader writes these values, or takes them from
# a place in the line where only the library's own words can stand.
_PUBLIC_FIELDS = {
    **dict.fromkeys(("edge", "how", "phase", "fault", "problem", "state", "during", "origin"), _WORDS),
    **dict.fromkeys(("memory", "summary", "clock", "step", "event"), _WORDS),
    **dict.fromkeys(("signal", "op", "status"), r"[A-Z0-9_()]{1,40}"),
    "counts": r"[A-Za-z]+=\d+(,[A-Za-z]+=\d+)*",
    "uptime": r"\d+\.\d+",
    **dict.fromkeys(("version", "other_version"), r"\d+(\.\d+){1,2}(\+(cuda|cu|hip)[\d.]+)?"),
    "backend": "gloo",
    "via": r"(NET/(IB|Socket|OFI|AWS Libfabric|Libfabric|IBext\w*|UCX)|P2P|SHM)(/\w{1,12})*",
    "nic": r"(mlx|bnxt_re|ionic_|hfi|irdma|cxi)[\d_]+",
    "interface": r"lo|(eth|ib|hsn|bond|en[a-z])\d[a-z0-9]*",
    "group_name": r"default_pg|undefined",
    "name": r"([NR]CCL|HSA|FI|OFI)_[A-Z0-9_]+|[NR]CCL|CUDA driver|ROCr|aws-ofi-nccl"
    r"|IB|IBext\w*|Socket|UCX|OFI|(AWS )?Libfabric|lib[nr]ccl-net\.so",
    "value": r"(?i:[\^,;: ]*((ring|tree|nvls|nvlstree|pat|collnet\w*|ll|ll128|simple|loc|nvl|pix|pxb|phb|sys"
    r"|ib|socket|none|info|warn|trace|version)[,;: ]*)+)",
}
_PUBLIC_PHRASES = {
    *map(os.strerror, errno.errorcode),
    *(name for name in dir(builtins) if name.endswith(("Error", "Exception", "Exit", "Interrupt"))),
    *("torch.OutOfMemoryError", "torch.cuda.OutOfMemoryError", "torch.AcceleratorError"),
    *(f"torch.distributed.Dist{part}Error" for part in ("", "Backend", "Network", "Store")),
    *("cancelled", "time_limit", "preempted", "requeued", "node_failure", "task_failure", "signal"),
    *("interrupt", "OOMKilled", "Evicted", "Error"),
    *("unhandled cuda error", "unhandled system error", "internal error", "invalid argument"),
    *("c10::DistBackendError", "device-side assert triggered", "uncorrectable ECC error encountered"),
    *("an illegal memory access was encountered", "unspecified launch failure", "Connection reset"),
    *("retries exceeded", "not found", "libibverbs is missing", "a device cannot be opened"),
    *("invalid usage", "remote process exited or there was a network error"),
}
_PUBLIC_LABEL = re.compile(r"(task|mpi):\d+|ray:")


def is_public(field: str, value: str) -> bool:
    """Whether the value of this field can only be a number or the library's own words."""
    has_known_form = _NUMBERS.fullmatch(value) or re.fullmatch(_PUBLIC_FIELDS.get(field, ""), value)
    return bool(has_known_form) or value in _PUBLIC_PHRASES


class Aliases:
    """Numbers each private value by its first use. Equal values get equal aliases, so joins still work."""

    def __init__(self, stem: str) -> None:
        self._stem = stem
        self.numbers: dict[Hashable, int] = {}

    def number(self, value: Hashable) -> int | None:
        return None if value is None else self.numbers.setdefault(value, len(self.numbers) + 1)

    def __call__(self, value: str | None) -> str | None:
        return f"{self._stem}{self.number(value)}" if value else value


class EventAnonymizer:
    def __init__(self, host: Callable[[str | None], str | None], pids: Aliases) -> None:
        self._host, self._pids = host, pids
        self._texts, self._messages = Aliases("text"), Aliases("message")

    def event(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row with new `fields`, `label` and `text`. Its other columns are left to the caller."""
        fields = {name: self.field(name, value) for name, value in row["fields"] or ()}
        text = None
        if row["text"] is not None:
            values = ", ".join(f"{name}={value}" for name, value in fields.items())
            is_routine = row["kind"] in (EventKind.INIT_START, EventKind.INIT_COMPLETE)
            message = "" if is_routine else f" ({self._messages(row['text'])})"
            text = f"{row['kind']}{message}: {values}".removesuffix(": ")
        return row | {"fields": list(fields.items()), "label": self._label(row["label"]), "text": text}

    def field(self, name: str, value: str | None) -> str | None:
        if not value or value in _LOOPBACK:
            return value
        if name in _HOST_FIELDS:
            return self._host(value)
        if name.endswith("pid"):
            return str(self._pids.number(int(value) if value.isdecimal() else value))
        if name in ("comm", "parent", "comm_id", "bus_id"):  # hexadecimal, but it may have only digits
            return self._texts(value)
        return value if is_public(name, value) else self._texts(value)

    def _label(self, label: str | None) -> str | None:
        if label is None or _PUBLIC_LABEL.fullmatch(label):
            return label
        launcher, _, host = label.partition(":")
        return f"{launcher}:{self._host(host)}"
