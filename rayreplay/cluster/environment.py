"""Which environment variables reach the ranks."""

import os
from collections.abc import Mapping

from rayreplay.errors import InputError

PREFIXES = ("NCCL_", "RCCL_", "HSA_")
NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
"""Unless a worker starts with this, Ray runs it at nice 15, and any other process delays its calls."""

# The ranks do not inherit the next three groups, although --env can set them.
# A shell may still have these from capturing the log. They would flood the terminal or overwrite that log.
_OUTPUT = ("NCCL_DEBUG", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE", "RCCL_REPLAY_FILE", "RCCL_LOG_LEVEL")
# The first gives every communicator the same address. The second lets calls return before they are enqueued.
_HARMFUL = ("NCCL_COMM_ID", "NCCL_COMM_BLOCKING")
# This one describes the driver's machine. A rank keeps the value that its own node has.
_LOCAL = ("NCCL_HOSTID",)

_SHARED_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_GPU_DEFAULTS = {"HSA_NO_SCRATCH_RECLAIM": "1"}  # RCCL demands it on MI300 with older firmware
_HIP_MASKS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # HIP obeys the first that is set


def library_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a run records. Others may hold secrets."""
    return {name: value for name, value in sorted(environment.items()) if name.startswith(PREFIXES)}


def forwarded(asked: Mapping[str, str], *, share_gpu: bool) -> dict[str, str]:
    """On the driver: its own library settings, then those that sharing a GPU needs, then `--env`."""
    inherited = {
        name: value
        for name, value in library_settings(os.environ).items()
        if not name.startswith(_OUTPUT + _HARMFUL + _LOCAL)
    }
    return inherited | (_SHARED_GPU if share_gpu else {}) | dict(asked)


def read_at_launch(variables: Mapping[str, str]) -> dict[str, str]:
    """Those that must be set before the rank's process starts, such as LD_LIBRARY_PATH or PYTHONPATH."""
    return {name: value for name, value in variables.items() if not name.startswith(PREFIXES)}


def apply(variables: Mapping[str, str], *, gpu: bool) -> None:
    """On a rank, before the library loads: set the variables, replacing the node's own values."""
    for name in [name for name in os.environ if name.startswith(_OUTPUT + _HARMFUL)]:
        del os.environ[name]
    for name, value in (_GPU_DEFAULTS if gpu else {}).items():
        os.environ.setdefault(name, value)
    os.environ.update(library_settings(variables))


def device_ordinal(
    assigned: int | str, environment: Mapping[str, str], ray_variable: str | None = None
) -> int:
    """The runtime's number for the GPU that Ray assigned. `ray_variable` is the mask that Ray reads.

    Usually Ray gives that number. On a node started with CUDA_VISIBLE_DEVICES=4,6 it gives the text "4" or
    "6", and the runtime calls those GPUs 0 and 1.
    """
    ordinal = None
    if isinstance(assigned, str):
        for name in [ray_variable] if ray_variable else (*_HIP_MASKS, "ROCR_VISIBLE_DEVICES"):
            entries = environment.get(name, "").split(",")
            if assigned in entries:
                ordinal = entries.index(assigned)
                break
    ordinal = int(assigned) if ordinal is None else ordinal
    if ignored := mask_that_ray_ignores(environment, ray_variable):
        mask = environment[ignored]
        entries = mask.split(",")
        if str(ordinal) not in entries:
            raise InputError(
                f"Ray assigned GPU {ordinal}, which {ignored}={mask} hides from HIP. Ray ignores "
                f"that variable on AMD GPUs: unset it, and start Ray with {ray_variable}={mask}"
            )
        return entries.index(str(ordinal))
    return ordinal


def mask_that_ray_ignores(environment: Mapping[str, str], ray_variable: str | None) -> str | None:
    """On AMD GPUs: the variable that hides GPUs from HIP, if it is not the one that Ray reads."""
    if ray_variable not in ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        return None
    obeyed = next((name for name in _HIP_MASKS if environment.get(name)), None)
    return None if obeyed == ray_variable else obeyed
