"""Plants faults in the ranks of a test cluster, which has this folder on its PYTHONPATH.

A test describes the fault in a variable that it passes to the ranks: see `tests.clusters.fault`.
"""

import importlib.machinery
import itertools
import json
import os
import signal
import sys
import time
import types
from pathlib import Path


class _AfterWorkerImport:
    def find_spec(self, name, path, target=None):
        if name != "rayreplay.cluster.worker":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _hook(module.Worker))
        return spec


def _hook(worker):
    set_variables = worker._set_variables

    def set_and_plant(self, role):
        set_variables(self, role)
        if fault := json.loads(os.environ.get("RCCL_TEST_FAULT", "null")):
            if fault["kind"] == "logical_gpu":
                _stand_in_for_gpus(fault)
            elif fault["rank"] == role.rank:
                _plant(fault)

    worker._set_variables = set_and_plant


def _plant(fault):
    from rayreplay.errors import ReplayError
    from rayreplay.rank.cpu import _Checker
    from rayreplay.rank.cpu_library import CpuLibrary

    kind, run, counter = fault["kind"], CpuLibrary.run, itertools.count()

    def due():
        """From the `after`-th group on; with a `marker`, only until some rank has written its pid there."""
        if next(counter) < fault.get("after", 0):
            return False
        if "marker" not in fault:
            return True
        if Path(fault["marker"]).exists():
            return False
        Path(fault["marker"] + ".new").write_text(str(os.getpid()))
        os.replace(fault["marker"] + ".new", fault["marker"])
        return True

    def faulty_run(self, group, posts, pool):
        strikes = due()
        if strikes and kind == "delay":
            time.sleep(fault["seconds"])
        if strikes and kind == "signal":
            os.kill(os.getpid(), signal.Signals[fault["name"]])
        if strikes and kind == "error":
            raise ReplayError(fault["text"])
        run(self, group, posts, pool)
        if strikes and kind == "corrupt" and group[0].recv >= 0 and group[0].count:
            pool[group[0].recv] ^= 1

    if kind == "no_connection":
        CpuLibrary.connect = lambda self, membership: time.sleep(3600)
    elif kind == "late":
        fill = _Checker.fill
        _Checker.fill = lambda *arguments: (time.sleep(fault["seconds"]), fill(*arguments))
    else:
        CpuLibrary.run = faulty_run


def _stand_in_for_gpus(fault):
    """A gpu backend for Ray's logical GPUs. It runs one-rank calls, and tells what it was given."""
    from rayreplay.cluster.rendezvous import RayTransport
    from rayreplay.rank.cpu import CpuBackend

    class GpuBackend(CpuBackend):
        def __init__(self, device, library):
            super().__init__(RayTransport(None, None))
            self.library = library

        def describe(self):
            seen = json.dumps({name: os.environ.get(name) for name in fault.get("report", ())})
            free_bytes = fault.get("free_bytes", 1 << 30)
            return {**super().describe(), "gpu": seen, "library": self.library, "free_bytes": free_bytes}

        def connect(self, membership):
            super().connect(membership)
            if path := os.environ.get("NCCL_DEBUG_FILE"):
                with open(path, "a") as log:
                    print(f"NCCL INFO comm {membership.comm} rank {membership.comm_rank}", file=log)

    sys.modules["rayreplay.rank.gpu"] = module = types.ModuleType("rayreplay.rank.gpu")
    module.GpuBackend = GpuBackend


def _announce_agent_port():
    """A node dies unless Ray's agent names this port within a fixed 15 s. On a busy machine its imports
    take longer, so name it before them. The other ports are in `tests.clusters._agent_ports`."""
    if any(argument.endswith("dashboard/agent.py") for argument in sys.orig_argv[:3]):
        flags = dict(argument.split("=", 1) for argument in sys.orig_argv if "=" in argument)
        file = Path(flags["--session-dir"], f"dashboard_agent_listen_port_{flags['--node-id']}")
        file.with_suffix(".new").write_text(flags["--listen-port"])
        file.with_suffix(".new").replace(file)


_announce_agent_port()
sys.meta_path.insert(0, _AfterWorkerImport())
