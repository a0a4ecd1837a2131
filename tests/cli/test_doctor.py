import json
import socket
import sys

import pytest

from rayreplay.cluster.doctor import differences, transport_warnings
from rayreplay.rank import probe
from tests.clusters import rayreplay
from tests.gpu import needs_gpu


@pytest.fixture
def amd_node(tmp_path, monkeypatch):
    def make(*, rocm, amdsmi, hipcc, balancing, ray="2.61.0", rocr=None, hip=7, smi=26):
        files = {
            "dev/kfd": "",
            f"opt/rocm/lib/libamdhip64.so.{hip}": "",
            f"opt/rocm/lib/libamd_smi.so.{smi}": "",
            f"opt/rocm/lib/libamd_smi.so.{smi}.1": "",
            "opt/rocm/.info/version": f"{rocm}-56\n",
            "proc/sys/kernel/numa_balancing": balancing,
        }
        for name, text in (files | ({"bin/hipcc": ""} if hipcc else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        for name in ("ROCM_HOME", "ROCM_PATH", "ROCR_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
        if rocr:
            monkeypatch.setenv("ROCR_VISIBLE_DEVICES", rocr)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setitem(sys.modules, "cupy", None)
        monkeypatch.setattr(probe, "_installed", {"amdsmi": amdsmi, "ray": ray}.get)
        return probe.probe(None, tmp_path)

    return make


def test_each_lack_comes_with_its_remedy(amd_node):
    problems = amd_node(rocm="6.4.4", amdsmi=None, hipcc=False, balancing="1", hip=6).problems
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
    ("rocm", "smi", "amdsmi", "mismatched"),
    [
        ("7.2.0", 26, "7.0.2", False),
        ("7.0.2", 26, "6.4.4", True),
        ("10.0.0", 27, "27.0.0+37d1", False),
        ("10.0.0", 27, "26.0.0+37d1", True),
        ("10.0.0", 27, "7.0.2", True),
    ],
)
def test_libraries_are_judged_by_soname_and_not_by_release(amd_node, rocm, smi, amdsmi, mismatched):
    found = amd_node(rocm=rocm, amdsmi=amdsmi, hipcc=True, balancing="0", smi=smi)
    assert found.versions["rocm"] == rocm
    assert len(found.problems) == 1 + mismatched  # CuPy is missing in any case


@pytest.mark.parametrize(
    ("ray", "expected"),
    [("2.44.1", []), ("2.55.1", ["Ray refuses"]), ("2.61.0", ["amdsmi is", "Ray refuses"])],
)
def test_an_old_ray_needs_no_amdsmi_and_may_use_rocr_visible_devices(amd_node, ray, expected):
    *problems, _cupy = amd_node(
        rocm="7.0.2", amdsmi=None, hipcc=True, balancing="0", ray=ray, rocr="0"
    ).problems
    assert [" ".join(problem.split()[:2]) for problem in problems] == expected


def test_tcp_is_warned_of_only_where_several_nodes_have_gpus():
    fast, slow = (probe.Probe(f"on{name}", gpus=["MI300X"], transport=name) for name in ("IB", "Socket"))
    assert transport_warnings([slow, probe.Probe("head")]) == transport_warnings([fast, fast]) == []
    (warning,) = transport_warnings([fast, slow])
    assert "TCP sockets on onSocket, so" in warning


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
    assert "ccl.so" in done.stdout and "  transport " in done.stdout
