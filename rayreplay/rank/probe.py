"""What one machine has, and lacks, for the gpu backend."""

import importlib.metadata
import os
import platform
import shutil
import socket
from dataclasses import dataclass, field
from pathlib import Path

from rayreplay.errors import ReplayError
from rayreplay.rank.device import Device
from rayreplay.rank.gpu import GpuBackend


@dataclass
class Probe:
    host: str
    gpus: list[str] = field(default_factory=list)
    """Name and architecture of each."""
    library: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Each says what is wrong and what to do."""


def probe(library: str | None, root: Path = Path("/")) -> Probe:
    """Look the machine over, as far as compiling and launching the kernels. That claims a GPU."""
    found = Probe(socket.gethostname(), versions={"python": platform.python_version()})
    found.versions |= {
        name: version for name in ("rayreplay", "ray", "amdsmi") if (version := _installed(name))
    }
    amd = (root / "dev/kfd").exists()
    if amd:
        _probe_rocm(found, root)
    elif not (root / "dev/nvidiactl").exists() and not (root / "dev/dxg").exists():
        return found
    try:
        count = Device(0).runtime.getDeviceCount()
        found.gpus = [f"{device.name} ({device.architecture})" for device in map(Device, range(count))]
        described = GpuBackend(0, library).describe()
        found.library = described["library"]
        found.versions |= described["versions"]
    except (ReplayError, RuntimeError) as error:
        found.problems.append(str(error))
    return found


def _probe_rocm(found: Probe, root: Path) -> None:
    home = Path(os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or root / "opt/rocm")
    rocm = _contents(home / ".info/version").split("-")[0]
    amdsmi = found.versions.get("amdsmi")
    if rocm:
        found.versions["rocm"] = rocm
    if rocm and not rocm.startswith("7."):
        found.problems.append(f"ROCm is {rocm}, but CuPy's wheel needs 7: run in a ROCm 7 container")
    remedy = f"pip install {home / 'share/amd_smi'}"  # PyPI lacks the builds for most ROCm releases
    if not amdsmi:
        found.problems.append(f"amdsmi is missing, so Ray sees no AMD GPU: {remedy}, then restart Ray")
    elif rocm and amdsmi.split(".")[:2] != rocm.split(".")[:2] and "+" not in amdsmi:
        # The copy that ships inside ROCm has a version of its own, with a commit after a plus sign.
        found.problems.append(f"amdsmi {amdsmi} does not match ROCm {rocm}: {remedy}")
    if not shutil.which("hipcc"):
        found.problems.append(f"hipcc is not on PATH, and CuPy needs it to compile: add {home / 'bin'}")
    if "ROCR_VISIBLE_DEVICES" in os.environ and "HIP_VISIBLE_DEVICES" not in os.environ:
        found.problems.append("Ray refuses ROCR_VISIBLE_DEVICES on its own: set HIP_VISIBLE_DEVICES instead")
    if _contents(root / "proc/sys/kernel/numa_balancing") == "1":
        found.problems.append("NUMA balancing makes RCCL's timings vary: sysctl kernel.numa_balancing=0")


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _contents(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
