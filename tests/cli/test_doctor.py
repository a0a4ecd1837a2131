import json
import socket
import sys

import pytest

from rayreplay.cluster.doctor import differences
from rayreplay.rank import probe
from tests.clusters import rayreplay
from tests.gpu import needs_gpu


@pytest.fixture
def amd_node(tmp_path, monkeypatch):
    def make(*, rocm, amdsmi, hipcc, balancing):
        files = {
            "dev/kfd": "",
            "opt/rocm/.info/version": f"{rocm}-56\n",
            "proc/sys/kernel/numa_balancing": balancing,
        }
        for name, text in (files | ({"bin/hipcc": ""} if hipcc else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        for name in ("ROCM_HOME", "ROCM_PATH", "ROCR_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setitem(sys.modules, "cupy", None)
        monkeypatch.setattr(probe, "_installed", {"amdsmi": amdsmi}.get)
        return probe.probe(None, tmp_path)

    return make


def test_each_lack_comes_with_its_remedy(amd_node):
    problems = amd_node(rocm="6.4.4", amdsmi=None, hipcc=False, balancing="1").problems
    remedies = [
        "ROCm 7 container",
        "rocm/share/amd_smi",
        "rocm/bin",
        "numa_balancing=0",
        "extra `rocm`",
    ]
    assert len(problems) == len(remedies)
    assert all(remedy in problem for remedy, problem in zip(remedies, problems, strict=True))


@pytest.mark.parametrize(
    ("amdsmi", "mismatched"), [("7.0.1", False), ("6.4.4", True), ("26.0.0+37d1", False)]
)
def test_amdsmi_must_match_rocm(amd_node, amdsmi, mismatched):
    found = amd_node(rocm="7.0.2", amdsmi=amdsmi, hipcc=True, balancing="0")
    assert found.versions["rocm"] == "7.0.2"
    assert len(found.problems) == 1 + mismatched  # CuPy is missing in any case


def test_versions_are_compared_between_nodes():
    head = probe.Probe("head", versions={"ray": "2.61.0"})
    workers = [probe.Probe(f"gpu{i}", versions={"ray": "2.61.0", "rccl": f"2.2{i}.0"}) for i in (6, 7)]
    assert differences([head, workers[0]]) == []
    (problem,) = differences([head, *workers])
    assert "rccl differs between nodes (2.26.0 on gpu6, 2.27.0 on gpu7)" in problem


@pytest.mark.ray
def test_the_command_visits_each_node(cluster):
    (node,) = json.loads(rayreplay("doctor", "--json").stdout)["nodes"]
    assert node["host"] == socket.gethostname()
    assert {"python", "ray"} <= node["versions"].keys()


@needs_gpu
def test_a_working_gpu_has_no_problem():
    done = rayreplay("doctor")
    assert (done.returncode, "1 node, 0 problems" in done.stdout) == (0, True), done.stdout + done.stderr
    assert "ccl.so" in done.stdout
