"""Stand-ins for what an AMD machine has: C libraries that take notes, and the part of CuPy that we use."""

import ctypes
import itertools
import re
import shutil
import subprocess
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

NOT_READY, CAPTURED_EVENT = 600, 907


def build(source, path, *macros):
    command = ["cc", "-shared", "-fPIC", Path(__file__).parent / "rank" / source, "-o", path]
    subprocess.run([*command, *(f"-D{macro}" for macro in macros)], check=True, timeout=60)
    stand_in = ctypes.CDLL(str(path))
    stand_in.take_notes.restype = ctypes.c_char_p
    return stand_in


def notes(stand_in):
    return [line.strip() for line in stand_in.take_notes().decode().splitlines()]


class Kernel(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 24), ("arity", ctypes.c_int))

    @property
    def ptr(self):
        return ctypes.addressof(self)


class Runtime:
    """`cupy.cuda.runtime` on an MI300X with ROCm 7.0."""

    is_hip = True
    streamCaptureModeRelaxed = 2

    class CUDARuntimeError(RuntimeError):
        def __init__(self, status):
            super().__init__(f"hipError {status}")

    def __init__(self):
        self.calls = []
        self.event_flags = []
        self.status = 0
        """What every event answers, unless it was last recorded in a capture."""
        self.captured = set()
        self.capturing = False
        self.graphs = weakref.WeakSet()
        self.handle = itertools.count(0xA00000000, 1 << 32).__next__  # beyond what a C int holds
        self._pinned = []

    def setDevice(self, ordinal):
        if ordinal >= self.getDeviceCount():
            raise self.CUDARuntimeError(101)

    def getDeviceCount(self):
        return 8

    def getDeviceProperties(self, ordinal):
        names = {"name": b"MI300X", "gcnArchName": b"gfx942:sramecc+:xnack-"}
        return names | {"major": 9, "minor": 4, "multiProcessorCount": 304}

    def runtimeGetVersion(self):
        return 70051831

    driverGetVersion = runtimeGetVersion

    def memGetInfo(self):
        return 100 << 30, 192 << 30

    def malloc(self, size):
        self.calls.append(("malloc", size))
        return self.handle()

    def mallocManaged(self, size, flags):
        self.calls.append(("mallocManaged", size, flags))
        return self.handle()

    def hostAlloc(self, size, flags):
        self.calls.append(("hostAlloc", size, flags))
        self._pinned.append(ctypes.create_string_buffer(b"\xff" * size))
        return ctypes.addressof(self._pinned[-1])

    def free(self, address):
        self.calls.append(("free", address))

    def freeHost(self, address):
        self.calls.append(("freeHost", address))

    def eventCreateWithFlags(self, flags):
        self.event_flags.append(flags)
        return self.handle()

    def eventRecord(self, event, stream):
        (self.captured.add if self.capturing else self.captured.discard)(event)

    def eventQuery(self, event):
        return CAPTURED_EVENT if event in self.captured else self.status

    def streamWaitEvent(self, stream, event):
        self.calls.append(("streamWaitEvent", stream, event))

    def eventElapsedTime(self, start, end):
        return 0.25


def fake_cupy():
    runtime = Runtime()

    class Event:
        def __init__(self, *, disable_timing=False):
            self.ptr = runtime.handle()

        def record(self, stream):
            runtime.eventRecord(self.ptr, stream.ptr)

    class Graph:
        def launch(self, stream):
            runtime.calls.append(("graphLaunch", stream.ptr))

    class Stream:
        def __init__(self, *, non_blocking):
            self.ptr = runtime.handle()

        def use(self):
            pass

        def wait_event(self, event):
            pass

        def begin_capture(self, mode):
            runtime.capturing = True

        def end_capture(self):
            runtime.capturing = False
            runtime.graphs.add(graph := Graph())
            return graph

    def module(*, code):
        def get_function(name):
            parameters = re.search(rf"__global__ void {name}\(([^)]*)\)", code)[1]
            return SimpleNamespace(kernel=Kernel(name.encode(), parameters.count(",") + 1))

        return SimpleNamespace(get_function=get_function)

    compiler = SimpleNamespace(CompileException=SyntaxError)
    return SimpleNamespace(
        __version__="14.2.0",
        cuda=SimpleNamespace(runtime=runtime, Event=Event, Stream=Stream, compiler=compiler),
        RawModule=module,
        asarray=lambda values: SimpleNamespace(data=SimpleNamespace(ptr=runtime.handle())),
    )
