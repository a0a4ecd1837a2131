"""The Ray that rayreplay starts for itself, seen from a caller who has set nothing up."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import TRACES
from tests.clusters import PATIENCE_S, eventually, living

pytestmark = pytest.mark.ray

_HELPER = re.compile(r"Agent|(_worker|agent|agent/main)\.py")

CALLER = """
import json, os, pathlib
import psutil
import ray
from rayreplay.api.session import Session, replay
from rayreplay.cluster.connection import Connection
from rayreplay.errors import InputError
from tests.clusters import all_reduces, eventually, living

seen, before = {}, dict(os.environ)
with Session(all_reduces()) as session:
    results = session.replay()
    family = psutil.Process().children(recursive=True)
    pids = {os.getpid(), *(process.pid for process in family)}
    sockets = [socket for socket in psutil.net_connections() if socket.pid in pids]
    ends = [end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end]
    seen["addresses"] = sorted({ip.removeprefix("::ffff:") for ip in ends})
    actor = ray.get(ray.remote(num_cpus=0)(lambda: dict(os.environ)).remote())
    seen["bootstrap"] = pathlib.Path(actor["HOME"], "ray_bootstrap_config.yaml").exists()
    seen["cache"], seen["debug_file"] = actor["CUPY_CACHE_DIR"], actor.get("NCCL_DEBUG_FILE")
    try:
        replay(all_reduces(), backend="gpu")
    except InputError as error:
        seen["refusal"] = str(error)
    seen["alone"] = Connection().alone  # as for a Ray from the caller's own `ray.init()`
    seen["ok"] = results.ok and session.replay().ok
    seen["backend"] = results._result.info.backend
    seen["same_environment"] = dict(os.environ) == before
seen["initialised"], seen["scratch"] = ray.is_initialized(), os.path.exists(actor["HOME"])
eventually(lambda: not living(family), "Ray's processes to end", 60)
seen["again"] = replay(all_reduces(ranks=1)).ok
print(json.dumps(seen))
"""


def test_it_stays_on_loopback_and_leaves_nothing_behind(tmp_path):
    home, temp = tmp_path / "home", tmp_path / ("long" * 30)
    home.mkdir()
    temp.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "CUPY_"))}
    env |= {"HOME": str(home), "TMPDIR": str(temp), "NCCL_DEBUG_FILE": "job.log"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", CALLER],
        env=env,
        cwd=TRACES.parent.parent,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    refusal = seen.pop("refusal")
    assert "needs 2 GPUs" in refusal and "--share-gpu" in refusal and "--backend cpu" in refusal
    assert seen == {
        "addresses": ["127.0.0.1"],
        "bootstrap": True,
        "cache": str(home / ".cupy" / "kernel_cache"),
        "debug_file": None,
        "alone": True,
        "ok": True,
        "backend": "cpu",
        "same_environment": True,
        "initialised": False,
        "scratch": False,
        "again": True,
    }
    assert "No GPU found" in done.stderr
    assert list(home.iterdir()) == list(temp.iterdir()) == []


def test_nothing_outlives_a_killed_driver():
    script = (
        "import time, ray; from rayreplay.api.session import Session\n"
        "from tests.clusters import all_reduces\n"
        "session = Session(all_reduces(), backend='cpu', gpus_per_node=1)\n"
        "print(ray._private.worker._global_node.get_session_dir_path(), flush=True); time.sleep(600)"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=TRACES.parent.parent, stdout=subprocess.PIPE, text=True) as driver:
        try:
            scratch = Path(driver.stdout.readline()).parents[1]
            family = psutil.Process(driver.pid).children(recursive=True)
            helpers = [one for one in living(family) if _HELPER.search(" ".join(one.cmdline()[:3]))]
            assert scratch.name.startswith("rr-") and scratch.exists()
        finally:
            driver.kill()
    for helper in helpers:  # Ray's agents and spare workers, which hold no GPU and take a minute to notice
        with contextlib.suppress(psutil.NoSuchProcess):
            helper.kill()
    # As a worker does that was still starting.
    subprocess.run(["sh", "-c", 'sleep 4; mkdir -p "$0/ray"', scratch], check=True, timeout=PATIENCE_S)
    eventually(lambda: not living(family), "Ray's processes to end")
    assert not scratch.exists()
