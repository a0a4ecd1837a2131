"""Diagnose NCCL and RCCL logs, and replay their collective calls on a Ray cluster.

The names in `__all__` are the whole public API. The subpackages are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rayreplay.errors import InputError, RayReplayError, ReplayError

if TYPE_CHECKING:
    from rayreplay.api.ab import ab
    from rayreplay.api.bench import bench
    from rayreplay.api.locate import locate
    from rayreplay.api.profile import profile
    from rayreplay.api.results import compare, load_results
    from rayreplay.api.session import Session, replay
    from rayreplay.api.shrink import shrink
    from rayreplay.api.trace import load
    from rayreplay.api.tune import tune

__all__ = [
    "InputError",
    "RayReplayError",
    "ReplayError",
    "Session",
    "ab",
    "bench",
    "compare",
    "load",
    "load_results",
    "locate",
    "profile",
    "replay",
    "shrink",
    "tune",
]

# Imported on first use, so that reading a log never waits for Ray.
_MODULES = {
    "load": "trace",
    "profile": "profile",
    "replay": "session",
    "Session": "session",
    "ab": "ab",
    "locate": "locate",
    "tune": "tune",
    "bench": "bench",
    "shrink": "shrink",
    "compare": "results",
    "load_results": "results",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rayreplay' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rayreplay.api.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
