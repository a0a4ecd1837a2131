"""Real Ray clusters on loopback, made of child processes that are ended by their ids."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow as pa
import ray
from ray._private import ray_constants
from ray._private.utils import detect_fate_sharing_support, set_kill_on_parent_death_linux

from rayreplay.cluster.connection import make_scratch, quiet_environment

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
RAYREPLAY = [sys.executable, "-m", "rayreplay"]
PATIENCE_S = 180

_ROOT = Path(__file__).parent.parent
_TOKEN = secrets.token_hex(32)  # one for all clusters, since a process keeps the first that it reads


def fault(kind, **details):
    """The `env` that makes tests/sabotage plant a fault."""
    return {"RCCL_TEST_FAULT": json.dumps({"kind": kind, **details}, default=str)}


def all_reduces(*, ranks=2, calls=3, count=256, per_host=None, alone=False):
    """A table of tasks: so many AllReduce calls of all ranks together, or of each rank `alone`."""
    rows = [
        {"rank": rank, "comm": rank if alone else 0, "host": f"host{rank // (per_host or ranks)}"}
        | {"func": "AllReduce", "count": count, "datatype": "float32", "op": "sum"}
        for rank in range(ranks)
        for _ in range(calls)
    ]
    return pa.Table.from_pylist(rows)


def assert_each_once(results, *, calls, ranks, repeat=1):
    every = [(turn, call, rank) for turn in range(repeat) for call in range(calls) for rank in range(ranks)]
    columns = (results.ranks[name].to_pylist() for name in ("repeat", "call", "rank"))
    assert list(zip(*columns, strict=True)) == every
    assert len(results.calls) == calls * repeat


def env_flags(variables):
    return [part for name, value in variables.items() for part in ("--env", f"{name}={value}")]


def rayreplay(*arguments, **keywords):
    command = [*RAYREPLAY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **keywords)


def eventually(condition, what, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {patience_s} s for {what}"
        time.sleep(0.1)
    return value


def living(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        eventually(lambda: not living(family), "killed processes to go")


class LocalCluster:
    """A head, and the nodes that are added to it. `with` ends them all."""

    def __init__(self, *, cpus=2, dashboard=False, arguments=(), env=None):
        self.scratch = make_scratch()
        self.port, dashboard_port, client_port = _free_port(), _free_port(), _free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.dashboard = f"http://127.0.0.1:{dashboard_port}"
        self.client = f"ray://127.0.0.1:{client_port}"
        self.env = {**os.environ, **quiet_environment(self.scratch), "RAY_AUTH_TOKEN": _TOKEN, **(env or {})}
        self.env["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(_ROOT / "tests" / "sabotage"), str(_ROOT), os.environ.get("PYTHONPATH")])
        )
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        del self.env["RAY_ADDRESS"]
        self._nodes = []
        self._head = [
            *("--head", f"--port={self.port}", f"--num-cpus={cpus}", "--num-gpus=0"),
            *(f"--include-dashboard={dashboard}", f"--dashboard-port={dashboard_port}"),
            *([f"--ray-client-server-port={client_port}"] if dashboard else []),
            "--disable-usage-stats",
        ]
        self._arguments = arguments

    def __enter__(self):
        try:
            more = self._arguments(self) if callable(self._arguments) else self._arguments
            self._start([*self._head, *more], {})
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in reversed(self._nodes):
            self.remove_node(node)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def add_node(self, *, cpus=1, gpus=0, env=None):
        return self._start(
            [f"--address={self.address}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"], env or {}
        )

    def remove_node(self, node):
        """End it without warning, as a power cut would."""
        if node.poll() is None:
            _kill_tree(psutil.Process(node.pid))
            node.wait()

    def node_of(self, pid):
        ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
        return next(node for node in self._nodes if node.pid in ancestors)

    def point_at(self, monkeypatch):
        monkeypatch.setenv("RAY_ADDRESS", self.address)
        for name in ("RAY_AUTH_TOKEN", "RAY_TMPDIR", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            monkeypatch.setenv(name, self.env[name])
        monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)  # this driver is on loopback too

    @contextlib.contextmanager
    def joined(self):
        """Make this process a driver, as a notebook's `ray.init` does."""
        ray.init(self.address, log_to_driver=False, logging_level="ERROR")
        try:
            yield
        finally:
            ray.shutdown()

    def processes(self):
        running = [psutil.Process(node.pid) for node in self._nodes if node.poll() is None]
        return [child for node in running for child in node.children(recursive=True)]

    def leftovers(self):
        """Actors, reservations, processes and shared memory of replays. This process must be a driver."""
        actors = [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
        found = [actor["ActorClassName"] for actor in actors if actor["ActorClassName"] in ("Worker", "Hub")]
        found += [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
        for process in living(self.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [
                    title for title in process.cmdline()[:1] if title.startswith(("ray::Worker", "ray::Hub"))
                ]
        return found + list(Path("/dev/shm").glob("rayreplay-*"))

    def assert_clean(self):
        with contextlib.nullcontext() if ray.is_initialized() else self.joined():
            with contextlib.suppress(AssertionError):
                eventually(lambda: not self.leftovers(), "", patience_s=60)
            assert self.leftovers() == []

    def _start(self, arguments, env):
        log = self.scratch / f"node{len(self._nodes)}.log"
        common = ["--block", "--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        with log.open("w") as output:
            node = subprocess.Popen(
                [*RAY, "start", *arguments, *common, "--object-store-memory=1000000000"],
                env={**self.env, **env, "PYTHONUNBUFFERED": "1"},
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                # So that no node outlives a test run that is killed.
                preexec_fn=set_kill_on_parent_death_linux if detect_fate_sharing_support() else None,
            )
        self._nodes.append(node)
        eventually(lambda: node.poll() is not None or "Ray runtime started" in log.read_text(), "a Ray node")
        assert node.poll() is None, log.read_text()
        return node
