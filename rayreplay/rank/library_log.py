"""The debug log of the NCCL or RCCL in this process, which tells its transport and why a call failed."""

import os
import re
import socket

from rayreplay.units import printable

_MOST_LINES = 6
_MOST_BYTES = 1 << 20
_FATAL = "[FATAL ERROR]"


class LibraryLog:
    """Make it before the library loads. Unless the user chose otherwise, the set-up is logged to `path`."""

    def __init__(self, path: str) -> None:
        self._relayed = "NCCL_DEBUG" in os.environ and "NCCL_DEBUG_FILE" not in os.environ
        if "NCCL_DEBUG" not in os.environ:
            os.environ["NCCL_DEBUG"] = "INFO"
            os.environ.setdefault("NCCL_DEBUG_SUBSYS", "INIT")
        pattern = os.environ.setdefault("NCCL_DEBUG_FILE", path.replace("%", "%%"))
        fields = {"%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid()), "%%": "%"}
        self.path = re.sub("%[hp%]", lambda field: fields[field[0]], pattern)
        self._relayed_bytes = 0
        self._read_bytes = 0
        self._old_bytes = 0

    def transport(self) -> str | None:
        """How the library reaches other nodes, such as `IB` or `Socket`. It chooses for a communicator."""
        found = re.search(rb"NCCL INFO Using network ([^\n]+)\n", read_bytes(self.path, 0, _MOST_BYTES))
        return printable(found[1].decode(errors="replace").strip()) if found else None

    def lines_to_relay(self) -> str:
        """The whole lines since the last call, if the user set NCCL_DEBUG and named no file.

        Ray's own forwarding would prefix the lines, merge similar ones and lose the last few.
        """
        lines = self._whole_lines(self._relayed_bytes) if self._relayed else b""
        self._relayed_bytes += len(lines)
        return lines.decode(errors="replace")

    def unread_lines(self) -> str:
        """The whole lines since the last call, whether or not they are relayed."""
        lines = self._whole_lines(self._read_bytes)
        self._read_bytes += len(lines)
        return lines.decode(errors="replace")

    def skip_old_errors(self) -> None:
        """Leave what has been logged so far out of `errors`."""
        self._old_bytes = _size(self.path)

    def errors(self) -> list[str]:
        return error_lines(read_end(self.path, self._old_bytes))

    def _whole_lines(self, start: int) -> bytes:
        text = read_bytes(self.path, start, -1)
        return text[: text.rfind(b"\n") + 1]


def error_lines(log: str) -> list[str]:
    """The lines of a log that explain a failure: its last warnings, or those from a fatal error on.

    RCCL reports a failure of HIP as `n1:7:7 [0] [FATAL ERROR]: HIP failure: 'out of memory'`. Any warning
    before such a line is about something else.
    """
    lines = [line.strip() for line in log.splitlines() if " NCCL WARN " in line or _FATAL in line]
    for index, line in enumerate(lines):
        if _FATAL in line:
            return lines[index : index + _MOST_LINES]
    return lines[-_MOST_LINES:]


def read_end(path: str, start: int = 0) -> str:
    """A file from byte `start` on, but no more than its last MiB."""
    return read_bytes(path, max(start, _size(path) - _MOST_BYTES), _MOST_BYTES).decode(errors="replace")


def read_bytes(path: str, start: int, count: int) -> bytes:
    """Nothing if the file was never written, or is a terminal or a pipe, which could block."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(count)


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0
