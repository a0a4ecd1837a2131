"""Opens the backend that a rank runs on."""

import os
import pkgutil

from rayreplay.rank.backend import Backend
from rayreplay.rank.contract import Transport

FACTORY_VARIABLE = "RAYREPLAY_BACKEND_FACTORY"
"""Names a function, as `module:function`, to call in place of `built_in_backend`. Tests plant faults so."""


def open_backend(rank: int, device: int | None, library: str | None, transport: Transport) -> Backend:
    name = os.environ.get(FACTORY_VARIABLE)
    return (pkgutil.resolve_name(name) if name else built_in_backend)(rank, device, library, transport)


def built_in_backend(rank: int, device: int | None, library: str | None, transport: Transport) -> Backend:
    """The gpu backend for a rank that has a device, else the cpu backend. Only that one is imported."""
    if device is None:
        from rayreplay.rank.cpu import CpuBackend
        from rayreplay.rank.cpu_library import CpuLibrary

        return CpuBackend(CpuLibrary(transport))
    from rayreplay.rank.gpu import GpuBackend

    return GpuBackend(device, library)
