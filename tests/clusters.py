"""Real Ray clusters on loopback, made of child processes that are ended by their ids."""

import contextlib
import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pyarrow as pa
import ray
from ray._private import ray_constants
from ray._private.utils import detect_fate_sharing_support, set_kill_on_parent_death_linux
from ray.cluster_utils import Cluster

from rayreplay.cluster.connection import make_scratch, quiet_environment
from rayreplay.cluster.rendezvous import Rendezvous
from rayreplay.cluster.worker import RankActor

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
RAYREPLAY = [sys.executable, "-m", "rayreplay"]
PATIENCE_S = 180
STORE_BYTES = 1 << 30
NOTICES_LOST_NODES = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}
"""With these variables Ray takes a few seconds to declare a node dead, in place of fifteen or more."""

_ACTORS = (RankActor.__name__, Rendezvous.__name__)
_ACTOR_TITLES = tuple(f"ray::{name}" for name in _ACTORS)
_PORTS = iter(random.SystemRandom().sample(range(20000, 32000), 1000))
_ROOT = Path(__file__).parent.parent
_TOKEN = secrets.token_hex(32)  # one for all clusters, since a process keeps the first that it reads


def fault(kind, **details):
    """The `env` that makes tests/faulty_backend.py plant a fault."""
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


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _free_port():
    """A free port below the range that the kernel hands out, so that nothing takes it before Ray does."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", next(_PORTS)))
            return probe.getsockname()[1]


def _agent_ports():
    """Without these a node waits a fixed time for its agents to pick ports, and on a busy machine dies."""
    names = (
        "metrics_agent_port",
        "metrics_export_port",
        "dashboard_agent_listen_port",
        "runtime_env_agent_port",
    )
    return {name: _free_port() for name in names}


def _kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        eventually(lambda: not living(family), "killed processes to go")


class BaseCluster:
    """What tests do with a cluster, however it was started."""

    def __init__(self, env=None):
        self.scratch = make_scratch()
        self.env = {**os.environ, **quiet_environment(self.scratch), "RAY_AUTH_TOKEN": _TOKEN, **(env or {})}
        self.env["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(_ROOT / "tests" / "ray_site"), str(_ROOT), os.environ.get("PYTHONPATH")])
        )
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env.setdefault("RAYREPLAY_BACKEND_FACTORY", "tests.faulty_backend:open_backend")
        self.env["RAY_agent_register_timeout_ms"] = str(1000 * PATIENCE_S)
        # Ray Client's proxy forks a server for each client while its gRPC threads are busy. With gRPC's fork
        # support on, the child can abort before it reaches exec. See docs/notebook.md.
        self.env["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        self.env.pop("RAY_ADDRESS", None)

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            self._stop()
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)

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

    def leftovers(self):
        """Actors, reservations, processes and shared memory of replays. This process must be a driver."""
        actors = [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
        found = [actor["ActorClassName"] for actor in actors if actor["ActorClassName"] in _ACTORS]
        found += [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
        return found + self.actor_processes() + list(Path("/dev/shm").glob("rayreplay-*"))

    def actor_processes(self):
        """The titles of the actors' processes, whether or not Ray still knows of them."""
        found = []
        for process in living(psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [title for title in process.cmdline()[:1] if title.startswith(_ACTOR_TITLES)]
        return found

    def assert_clean(self):
        with contextlib.nullcontext() if ray.is_initialized() else self.joined():
            deadline = time.monotonic() + 60
            while (leftovers := self.leftovers()) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert leftovers == [], leftovers


class LocalCluster(BaseCluster):
    """A head from `ray start`. `arguments(cluster)` returns more flags for that command."""

    def __init__(self, *, cpus=2, dashboard=False, arguments=lambda cluster: (), env=None):
        super().__init__(env)
        port, dashboard_port, client_port = _free_port(), _free_port(), _free_port()
        self.address = f"127.0.0.1:{port}"
        self.dashboard = f"http://127.0.0.1:{dashboard_port}"
        self.client = f"ray://127.0.0.1:{client_port}"
        self._head = None
        agents = _agent_ports()
        agents["dashboard_agent_grpc_port"] = agents.pop("metrics_agent_port")  # its name as a flag
        self._needed = [agents["dashboard_agent_listen_port"], client_port] if dashboard else []
        self._command = [
            *(*RAY, "start", "--head", "--block", f"--port={port}", f"--num-cpus={cpus}", "--num-gpus=0"),
            *("--min-worker-port=0", "--max-worker-port=0"),
            *(f"--{name.replace('_', '-')}={number}" for name, number in agents.items()),
            *(f"--include-dashboard={dashboard}", f"--dashboard-port={dashboard_port}"),
            *([f"--ray-client-server-port={client_port}"] if dashboard else []),
            *("--disable-usage-stats", f"--object-store-memory={STORE_BYTES}", *arguments(self)),
        ]

    def _start(self):
        log = self.scratch / "head.log"
        with log.open("w") as output:
            head = self._head = subprocess.Popen(
                self._command,
                env={**self.env, "PYTHONUNBUFFERED": "1"},
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                # So that it does not outlive a test run that is killed.
                preexec_fn=set_kill_on_parent_death_linux if detect_fate_sharing_support() else None,
            )

        def started():
            return "Ray runtime started" in log.read_text() and all(map(_listens, self._needed))

        eventually(lambda: head.poll() is not None or started(), "a Ray head")
        assert head.poll() is None, log.read_text()

    def _stop(self):
        if self._head:
            _kill_tree(self._head.pid)
            self._head.wait()


class ManyNodes(BaseCluster):
    """A head without CPUs, and nodes that come and go. `ray start` adds no nodes on loopback."""

    def add_node(self, *, cpus=1, gpus=0, env=None, **more):
        with (
            mock.patch.dict(os.environ, self.env | (env or {}), clear=True),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            self._cluster.add_node(
                num_cpus=cpus, num_gpus=gpus, object_store_memory=STORE_BYTES, **_agent_ports(), **more
            )

    def kill_node_of(self, pid):
        """Without warning, as a power cut would."""
        ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
        (node,) = [node for node in self._cluster.worker_nodes if _raylet(node) in ancestors]
        _kill_tree(_raylet(node))

    def kill_parsing_node(self):
        """Kills a node that is parsing a part of an input at this moment. False if none is."""
        for node in self._cluster.worker_nodes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for worker in psutil.Process(_raylet(node)).children():
                    if "".join(worker.cmdline()).startswith("ray::_parse_part"):
                        _kill_tree(_raylet(node))
                        return True
        return False

    def _start(self):
        self._cluster = Cluster()
        self.add_node(cpus=0, include_dashboard=False)
        self.address = self._cluster.address

    def _stop(self):
        self._cluster.global_state.disconnect()
        for node in self._cluster.list_all_nodes():
            _kill_tree(_raylet(node))
            node.kill_all_processes(check_alive=False, wait=True)


def _raylet(node):
    return node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid
