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
_HIP_SONAME = 7
_PYPI_AMDSMI = {"6.4.": 25, "7.0.": 26}  # the soname that each was made for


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
    # ROCm's release number says little about its libraries: ROCm 10 still has libamdhip64.so.7.
    hip, smi = _sonames(home, "libamdhip64"), _sonames(home, "libamd_smi")
    if hip and _HIP_SONAME not in hip:
        found.problems.append(
            f"ROCm has libamdhip64.so.{max(hip)}, but CuPy's wheel needs libamdhip64.so.{_HIP_SONAME}: "
            "run in a ROCm 7 container"
        )
    remedy = f"pip install {home / 'share/amd_smi'}, then restart Ray"
    if ray > _LAST_RAY_WITHOUT_AMDSMI and not amdsmi:
        found.problems.append(f"amdsmi is missing, so Ray sees no AMD GPU: {remedy}")
    elif ray > _LAST_RAY_WITHOUT_AMDSMI and amdsmi and smi and _amdsmi_soname(amdsmi) not in (None, *smi):
        found.problems.append(f"amdsmi {amdsmi} was not made for ROCm's libamd_smi.so.{max(smi)}: {remedy}")
    if not shutil.which("hipcc"):
        found.problems.append(f"hipcc is not on PATH, and CuPy needs it to compile: add {home / 'bin'}")
    rocr_alone = "ROCR_VISIBLE_DEVICES" in os.environ and "HIP_VISIBLE_DEVICES" not in os.environ
    if rocr_alone and ray > _LAST_RAY_WITH_ROCR:
        found.problems.append("Ray refuses ROCR_VISIBLE_DEVICES on its own: set HIP_VISIBLE_DEVICES instead")
    if _contents(root / "proc/sys/kernel/numa_balancing") == "1":
        found.problems.append("NUMA balancing makes RCCL's timings vary: sysctl kernel.numa_balancing=0")


def _sonames(home: Path, library: str) -> set[int]:
    """Such as {7}, if ROCm has `libamdhip64.so.7`."""
    endings = (path.name.removeprefix(f"{library}.so.") for path in home.glob(f"lib/{library}.so.*"))
    return {int(ending) for ending in endings if ending.isdecimal()}


def _amdsmi_soname(version: str) -> int | None:
    """ROCm's own copy has the library's version, such as `26.0.0+37d1`. PyPI's has ROCm's."""
    return int(version.split(".")[0]) if re.match(r"\d+\..*\+", version) else _PYPI_AMDSMI.get(version[:4])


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
