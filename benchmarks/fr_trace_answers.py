"""What PyTorch's fr_trace says of folders of dumps. accuracy.py runs this in a Python that has PyTorch.

Reads one folder from each line of standard input, and prints one line of JSON for it: the ranks that each
of fr_trace's reports names as missing or as culprits, and the exception that it ended with, if any.
"""

import gc
import json
import logging
import re
import signal
import sys

from torch.distributed.flight_recorder import fr_trace
from torch.distributed.flight_recorder.components.fr_logger import FlightRecorderLogger

DEADLINE_S = 60


class Reports(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.ranks: list[list[int]] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # Each of these is in one kind of report. Only the first kind goes on to name ranks.
        if message.startswith(("internal record id", "MISMATCH", "We cannot decide")):
            self.ranks.append([])
        elif message.startswith("missing ranks"):
            self.ranks[-1] += map(int, re.findall(r"\d+", message))
        elif message.startswith("error msg"):
            self.ranks[-1] += map(int, re.findall(r"Culprit rank (\d+)", message))


def give_up(*_: object) -> None:
    raise TimeoutError(f"no answer in {DEADLINE_S} s")


def main() -> None:
    signal.signal(signal.SIGALRM, give_up)
    logger = FlightRecorderLogger().logger
    logger.propagate = False
    for line in sys.stdin:
        reports, error = Reports(), None
        logger.handlers = [reports]
        signal.alarm(DEADLINE_S)
        try:
            fr_trace.main([line.rstrip("\n"), "--allow-incomplete-ranks"])
        except Exception as raised:
            error = repr(raised)
        signal.alarm(0)
        gc.collect()  # fr_trace turns the collector off
        print(json.dumps({"reports": reports.ranks, "error": error}), flush=True)


if __name__ == "__main__":
    main()
