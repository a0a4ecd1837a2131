"""Backends with planted faults. Test clusters name `open_backend` in `RAYREPLAY_BACKEND_FACTORY`.

A test describes the fault in a variable that it passes to the ranks: see `tests.clusters.fault`.
"""

import contextlib
import itertools
import json
import os
import random
import resource
import signal
import socket
import threading
import time
from pathlib import Path

import psutil

from rayreplay.errors import ReplayError
from rayreplay.rank.cpu import CpuBackend
from rayreplay.rank.cpu_library import CpuLibrary
from rayreplay.rank.loading import built_in_backend
from tests.tunable_library import TunableBackend


def open_backend(rank, device, library, transport):
    fault = json.loads(os.environ.get("RCCL_TEST_FAULT", "{}"))
    if "follower" in fault and fault["follower"] == rank:
        threading.Thread(target=_die_after, args=(Path(fault["marker"]),), daemon=True).start()
    if "hosts" in fault:
        return _backend_of_host(fault["hosts"].get(socket.gethostname()), device, transport)
    if fault.get("kind") == "tunable":
        return TunableBackend(CpuLibrary(transport))
    if fault.get("kind") == "logical_gpu" and device is not None:
        return LogicalGpuBackend(CpuLibrary(transport), library, fault)
    if fault.get("rank") != rank:
        return built_in_backend(rank, device, library, transport)
    if fault["kind"] == "late":
        return LateBackend(CpuLibrary(transport), fault["seconds"])
    return CpuBackend(FaultyLibrary(transport, fault))


def _backend_of_host(fault, device, transport):
    """`fault("by_host", hosts={"beta": {"kind": "corrupt"}})` follows a host, whichever ranks it has.

    With `"device": 1` it is on that one of Ray's logical GPUs only.
    """
    planted = fault and fault.get("device", device) == device
    return CpuBackend(FaultyLibrary(transport, fault) if planted else CpuLibrary(transport))


def _die_after(marker):
    """Die without a word soon after the process that has written its pid to `marker`."""
    if marker.exists():
        return
    while not marker.exists():
        time.sleep(0.005)
    with contextlib.suppress(psutil.NoSuchProcess):
        culprit = psutil.Process(int(marker.read_text()))
        while culprit.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.005)
    time.sleep(0.1)
    os._exit(1)


class FaultyLibrary(CpuLibrary):
    """Plants one of `no_connection`, `delay`, `signal`, `error` and `corrupt`."""

    def __init__(self, transport, fault):
        super().__init__(transport)
        self.fault, self.groups = fault, itertools.count()
        self.random = random.Random(fault.get("seed"))

    def connect(self, membership):
        if self.fault["kind"] == "no_connection":
            time.sleep(3600)
        super().connect(membership)

    def run(self, group, posts, pool):
        kind = self.fault["kind"] if self._applies(group) and self._due() else None
        if kind == "delay":
            time.sleep(self.fault["seconds"])
        if kind == "signal":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.write(2, self.fault.get("stderr", "").encode())
            signal.raise_signal(signal.Signals[self.fault["name"]])
        if kind == "error":
            raise ReplayError(self.fault["text"])
        super().run(group, posts, pool)
        results = [task.recv for task in group if task.recv >= 0 and task.count]
        if kind == "corrupt" and results:
            pool[results[0]] ^= 1

    def _applies(self, group):
        """Only to calls with the given `count`, and to those only with the given `chance`."""
        has_count = self.fault.get("count", group[0].count) == group[0].count
        return has_count and self.random.random() < self.fault.get("chance", 1)

    def _due(self):
        """From the `after`-th group on; with a `marker`, only until some rank has written its pid there."""
        if next(self.groups) < self.fault.get("after", 0):
            return False
        if "marker" not in self.fault:
            return True
        marker = self.fault["marker"]
        if Path(marker).exists():
            return False
        Path(marker + ".new").write_text(str(os.getpid()))
        os.replace(marker + ".new", marker)
        return True


class LateBackend(CpuBackend):
    """Its host is slow to fill the buffers, so the rank comes late to each call."""

    def __init__(self, library, seconds):
        super().__init__(library)
        self.seconds = seconds

    def checker(self, regions):
        checker = super().checker(regions)
        fill = checker.fill
        checker.fill = lambda *arguments: (time.sleep(self.seconds), fill(*arguments))
        return checker


class LogicalGpuBackend(CpuBackend):
    """Stands in for the gpu backend on Ray's logical GPUs, and tells what it was given."""

    def __init__(self, library, path, fault):
        super().__init__(library)
        self.path, self.fault = path, fault

    def describe(self):
        seen = json.dumps({name: os.environ.get(name) for name in self.fault.get("report", ())})
        free_bytes = self.fault.get("free_bytes", 1 << 30)
        versions = {"nice": str(os.getpriority(os.PRIO_PROCESS, 0))}
        return {
            **super().describe(),
            "versions": versions,
            "gpu": seen,
            "library": self.path,
            "free_bytes": free_bytes,
        }

    def connect(self, membership):
        super().connect(membership)
        if path := os.environ.get("NCCL_DEBUG_FILE"):
            with open(path, "a") as log:
                print(f"NCCL INFO comm {membership.comm} rank {membership.comm_rank}", file=log)
                print(self.fault.get("log", ""), file=log)
        if "error" in self.fault:
            raise ReplayError(self.fault["error"])
