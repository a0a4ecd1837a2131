"""A temporary folder with the same path and files on every held node. They need share no file system."""

import contextlib
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rayreplay.cluster.ray_import  # noqa: F401

# isort: split
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayreplay.cluster.losses import ray_reason
from rayreplay.cluster.reservation import HeldNode
from rayreplay.errors import ReplayError

_COMPILE_TIMEOUT_S = 60.0
_REMOVE_TIMEOUT_S = 5.0


class NodeFolder(contextlib.AbstractContextManager["NodeFolder"]):
    def __init__(self, nodes: Sequence[HeldNode], timeout_s: float) -> None:
        self._path = f"/tmp/rayreplay-{uuid.uuid4().hex}"
        self._timeout_s = timeout_s
        kind = ray.remote(_FolderActor)
        strategies = [NodeAffinitySchedulingStrategy(node.node_id, soft=False) for node in nodes]
        self._actors: list[Any] = [
            kind.options(num_cpus=0, scheduling_strategy=strategy).remote() for strategy in strategies
        ]

    def __exit__(self, *_: object) -> None:
        removed = [actor.remove.remote(self._path) for actor in self._actors]
        ray.wait(removed, num_returns=len(removed), timeout=_REMOVE_TIMEOUT_S)
        for actor in self._actors:
            ray.kill(actor)

    def write(self, name: str, data: bytes) -> str:
        """Put a file on every node, and return its path there."""
        path = f"{self._path}/{name}"
        self._get([actor.write.remote(path, data) for actor in self._actors])
        return path

    def compile(self, source: str) -> bytes | None:
        """C source as a shared library, built on the first node or else here. None if neither can."""
        return self._get([self._actors[0].compile.remote(source)])[0] or compile_library(source)

    def _get(self, calls: list[Any]) -> list[Any]:
        try:
            return ray.get(calls, timeout=self._timeout_s)
        except ray.exceptions.RayError as error:
            raise ReplayError(f"cannot put files in {self._path} on the nodes: {ray_reason(error)}") from None


class _FolderActor:
    def write(self, path: str, data: bytes) -> None:
        Path(path).parent.mkdir(mode=0o700, exist_ok=True)
        Path(path).write_bytes(data)

    def compile(self, source: str) -> bytes | None:
        return compile_library(source)

    def remove(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)


def compile_library(source: str) -> bytes | None:
    """None where there is no `cc` that works."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError, subprocess.SubprocessError):
        Path(folder, "plugin.c").write_text(source)
        command = ["cc", "-O2", "-shared", "-fPIC", "-o", "plugin.so", "plugin.c"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=_COMPILE_TIMEOUT_S)
        return Path(folder, "plugin.so").read_bytes()
    return None
