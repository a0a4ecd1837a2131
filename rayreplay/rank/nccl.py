"""NCCL or RCCL, bound with ctypes. Both export the same names, so features are found by symbol."""

import ctypes
import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from rayreplay.collectives import FACTS, DataType, Func
from rayreplay.errors import ReplayError
from rayreplay.model.task import Task, as_transfers

LibraryCall = Callable[[int, int], None]
"""One bound call: `(address of the pool, stream)`."""

_UNHANDLED_GPU_ERROR, _IN_PROGRESS = 1, 7


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)  # not c_char, which would stop at the first NUL


class _DlInfo(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("symbol", c_char_p), ("address", c_void_p))


_MADE_OF_TRANSFERS = (Func.Gather, Func.Scatter, Func.AllToAll, Func.AllToAllv)
_OTHERS: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetUniqueId": (POINTER(_UniqueId),),
    "ncclCommInitRank": (POINTER(c_void_p), c_int, _UniqueId, c_int),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclGetErrorString": (c_int,),
    "ncclGetLastError": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclRedOpCreatePreMulSum": (POINTER(c_int), c_void_p, c_int, c_int, c_void_p),
}


def _symbols(func: Func) -> tuple[str, str]:
    """The names to look for, such as `ncclAlltoAll` and `ncclAllToAll`. For most functions both are the same.

    Newer RCCL keeps the spellings with a capital T, but logs a warning on each use: they come second.
    """
    return f"nccl{func.name.replace('AllToAll', 'AlltoAll')}", f"nccl{func.name}"


def _argument_types(func: Func) -> tuple[Any, ...]:
    """Buffers, count, data type, then operator and root or peer if it has them, communicator and stream."""
    if func == Func.AllToAllv:
        side = (c_void_p, POINTER(c_size_t), POINTER(c_size_t))  # a buffer, its counts and its displacements
        return (*side, *side, c_int, c_void_p, c_void_p)
    buffers = [c_void_p] if FACTS[func].p2p else [c_void_p, c_void_p]
    return (*buffers, c_size_t, c_int, *_op_and_root(func, c_int, c_int), c_void_p, c_void_p)


def _op_and_root(func: Func, op: Any, root: Any) -> list[Any]:
    """Those of the two that the function takes."""
    return [op] * FACTS[func].reduces + [root] * (FACTS[func].rooted or FACTS[func].p2p)


class Library:
    def __init__(self, path: str | None, *, rocm: bool) -> None:
        self.name = "RCCL" if rocm else "NCCL"
        self._dll = _load(path, rocm)
        signatures = _OTHERS | {name: _argument_types(func) for func in Func for name in _symbols(func)}
        self._functions = {name: self._dll[name] for name in signatures if hasattr(self._dll, name)}
        for name, function in self._functions.items():
            function.argtypes = signatures[name]
            function.restype = c_char_p if name in ("ncclGetErrorString", "ncclGetLastError") else c_int
        if "ncclCommInitRank" not in self._functions:
            raise ReplayError(f"{path} is not NCCL or RCCL: it has no ncclCommInitRank")
        self._old_warning = b""

    @property
    def path(self) -> str:
        """The file that the loader really chose."""
        info = _DlInfo()
        ctypes.CDLL(None).dladdr(ctypes.cast(self._functions["ncclCommInitRank"], c_void_p), byref(info))
        return os.path.realpath(os.fsdecode(info.file))

    @property
    def version(self) -> str:
        code = c_int()
        self._call("ncclGetVersion", byref(code))
        major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)
        return f"{major}.{rest // 100}.{rest % 100}"

    def unique_id(self) -> bytes:
        unique_id = _UniqueId()
        self._call("ncclGetUniqueId", byref(unique_id))
        return bytes(unique_id)

    def connect(self, nranks: int, unique_id: bytes, comm_rank: int) -> int:
        comm = c_void_p()
        self._call("ncclCommInitRank", byref(comm), nranks, _UniqueId.from_buffer_copy(unique_id), comm_rank)
        self._old_warning = self._last_warning()
        return comm.value or 0

    def premulsum(self, comm: int, scalar: int, datatype: DataType, *, on_device: bool) -> int:
        """A new operator, which lasts as long as the communicator. `scalar` is an address."""
        op = c_int()
        self._call("ncclRedOpCreatePreMulSum", byref(op), scalar, datatype, int(not on_device), comm)
        return op.value

    def bind(self, task: Task, comm: int, op: int) -> LibraryCall:
        """The task, with all that does not change from call to call worked out."""
        newer, older = _symbols(task.func)
        name = newer if newer in self._functions else older
        if name not in self._functions and task.func in _MADE_OF_TRANSFERS:
            return self.group([self.bind(transfer, comm, op) for transfer in as_transfers(task)])
        function, facts = self._function(name), FACTS[task.func]
        send, recv, datatype = task.send, task.recv, int(task.datatype)
        middle = (task.count, datatype, *_op_and_root(task.func, op, task.root), comm)
        sizes = [(c_size_t * task.nranks)(*values) for values in task.uneven or ()]

        def call(pool: int, stream: int) -> None:
            if facts.p2p:
                status = function(pool + max(send, recv), *middle, stream)
            elif sizes:
                status = function(pool + send, *sizes[:2], pool + recv, *sizes[2:], datatype, comm, stream)
            else:
                status = function(
                    pool + send if send >= 0 else None, pool + recv if recv >= 0 else None, *middle, stream
                )
            if status:
                raise self._error(f"{name} of {task.count:,} {task.datatype.name}", status)

        return call

    def group(self, calls: list[LibraryCall]) -> LibraryCall:
        def group(pool: int, stream: int) -> None:
            self._call("ncclGroupStart")
            for call in calls:
                call(pool, stream)
            self._call("ncclGroupEnd")

        return group

    def raise_async_error(self, comm: int) -> None:
        status = c_int()
        self._call("ncclCommGetAsyncError", comm, byref(status))
        if status.value not in (0, _IN_PROGRESS):
            raise self._error("a call in flight", status.value)

    def abort(self, comm: int) -> None:
        self._functions["ncclCommAbort"](comm)  # nothing is left to do if even this fails

    def destroy(self, comm: int) -> None:
        self._call("ncclCommDestroy", comm)

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            raise ReplayError(f"{self.path} has no {name}: choose a newer build with --library")
        return self._functions[name]

    def _call(self, name: str, *args: Any) -> None:
        if status := self._function(name)(*args):
            raise self._error(name, status)

    def _last_warning(self) -> bytes:
        """It stays the same until the next warning, however long ago it was given."""
        function = self._functions.get("ncclGetLastError")
        return (function and function(None)) or b""

    def _error(self, what: str, status: int) -> ReplayError:
        words = [self._functions["ncclGetErrorString"](status)]
        warning = self._last_warning()
        # From ROCm 7.2 on, RCCL writes a failure of HIP to its log only, and keeps the warning before it.
        unrelated = (
            self.name == "RCCL"
            and status == _UNHANDLED_GPU_ERROR
            and not re.search(rb"(HIP|Cuda) failure|Failed to CUDA", warning)
        )
        if warning != self._old_warning and not unrelated:
            words.append(warning)
        reason = ": ".join(word.decode(errors="replace").strip() for word in words if word)
        return ReplayError(f"{self.name} failed in {what}: {reason}")


def _load(path: str | None, rocm: bool) -> ctypes.CDLL:
    failures = []
    for candidate in [path] if path else _usual_places(rocm):
        try:
            return ctypes.CDLL(candidate, ctypes.RTLD_LOCAL)
        except OSError as error:
            failures.append(error)
    if path:
        raise ReplayError(f"cannot load --library {path} ({failures[0]}): it must exist on every node")
    remedy = "install RCCL or set ROCM_HOME" if rocm else "pip install nvidia-nccl-cu13 (or -cu12)"
    raise ReplayError(
        f"cannot load {'RCCL' if rocm else 'NCCL'} ({failures[0]}): {remedy}, or name a build with --library"
    )


def _usual_places(rocm: bool) -> Iterator[str]:
    if rocm:
        yield "librccl.so.1"
        homes = (os.environ.get("ROCM_HOME"), os.environ.get("ROCM_PATH"), "/opt/rocm")
        yield from (str(Path(home, "lib", "librccl.so.1")) for home in homes if home)
        return
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield from map(str, Path(folder).glob("nccl/lib/libnccl.so.2"))
    yield "libnccl.so.2"
