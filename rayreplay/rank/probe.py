"""What one machine has, and lacks, for the gpu backend."""

import importlib.metadata
import os
import platform
import re
import shutil
import socket
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from rayreplay.errors import ReplayError
from rayreplay.rank.contract import Membership
from rayreplay.rank.device import Device
from rayreplay.rank.gpu import GpuBackend
from rayreplay.rank.library_log import LibraryLog

_LAST_RAY_WITH_ROCR = (2, 44)  # it hides GPUs with ROCR_VISIBLE_DEVICES, which later ones refuse
_LAST_RAY_WITHOUT_AMDSMI = (2, 55)  # it finds GPUs through ROCm's librocm_smi64


@dataclass
class Probe:
    host: str
    gpus: list[str] = field(default_factory=list)
    """Name and architecture of each."""
    library: str | None = None
    transport: str | None = None
    """How the library would reach other nodes, such as `IB` or `Socket`."""
    versions: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Each says what is wrong and what to do."""


def probe(library: str | None, root: Path = Path("/")) -> Probe:
    """Look the machine over, as far as launching the kernels and making a communicator. That claims a GPU."""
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
        _probe_library(found, library)
    except (ReplayError, RuntimeError) as error:
        found.problems.append(str(error))
    return found


def _probe_library(found: Probe, library: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = LibraryLog(os.path.join(folder, "library.log"))
        backend = GpuBackend(0, library)
        described = backend.describe()
        found.library = described["library"]
        found.versions |= described["versions"]
        try:
            backend.connect(Membership(comm=0, nranks=1, comm_rank=0, unique_id=backend.unique_id()))
        except ReplayError as error:
            raise ReplayError("; ".join([str(error), *log.errors()])) from None
        found.transport = log.transport()
        backend.close()


def _probe_rocm(found: Probe, root: Path) -> None:
    home = Path(os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or root / "opt/rocm")
    rocm = _contents(home / ".info/version").split("-")[0]
    amdsmi = found.versions.get("amdsmi")
    ray = tuple(map(int, re.findall(r"\d+", found.versions.get("ray", "999"))[:2]))
    if rocm:
        found.versions["rocm"] = rocm
    if rocm and not rocm.startswith("7."):
        found.problems.append(f"ROCm is {rocm}, but CuPy's wheel needs 7: run in a ROCm 7 container")
    remedy = f"pip install {home / 'share/amd_smi'}"  # PyPI lacks the builds for most ROCm releases
    uses_amdsmi = ray > _LAST_RAY_WITHOUT_AMDSMI
    if uses_amdsmi and not amdsmi:
        found.problems.append(f"amdsmi is missing, so Ray sees no AMD GPU: {remedy}, then restart Ray")
    elif (
        uses_amdsmi and amdsmi and rocm and amdsmi.split(".")[:2] != rocm.split(".")[:2] and "+" not in amdsmi
    ):
        # The copy that ships inside ROCm has a version of its own, with a commit after a plus sign.
        found.problems.append(f"amdsmi {amdsmi} does not match ROCm {rocm}: {remedy}")
    if not shutil.which("hipcc"):
        found.problems.append(f"hipcc is not on PATH, and CuPy needs it to compile: add {home / 'bin'}")
    rocr_alone = "ROCR_VISIBLE_DEVICES" in os.environ and "HIP_VISIBLE_DEVICES" not in os.environ
    if rocr_alone and ray > _LAST_RAY_WITH_ROCR:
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
