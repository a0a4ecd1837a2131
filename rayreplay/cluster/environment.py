"""Which environment variables reach the ranks."""

import os
from collections.abc import Mapping

PREFIXES = ("NCCL_", "RCCL_", "HSA_")

# The ranks do not inherit the next three groups, although --env can set them.
# A shell may still have these from capturing the log. They would flood the terminal or overwrite that log.
_OUTPUT = ("NCCL_DEBUG", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE", "RCCL_REPLAY_FILE", "RCCL_LOG_LEVEL")
# The first gives every communicator the same address. The second lets calls return before they are enqueued.
_HARMFUL = ("NCCL_COMM_ID", "NCCL_COMM_BLOCKING")
# This one describes the driver's machine. A rank keeps the value that its own node has.
_LOCAL = ("NCCL_HOSTID",)

_SHARED_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_GPU_DEFAULTS = {"HSA_NO_SCRATCH_RECLAIM": "1"}  # RCCL demands it on MI300 with older firmware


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


def device_ordinal(assigned: int | str, environment: Mapping[str, str]) -> int:
    """The runtime's number for the GPU that Ray assigned.

    Usually Ray gives that number. On a node started with CUDA_VISIBLE_DEVICES=4,6 it gives the text "4" or
    "6", and the runtime calls those GPUs 0 and 1.
    """
    if isinstance(assigned, str):
        for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
            entries = environment.get(name, "").split(",")
            if assigned in entries:
                return entries.index(assigned)
    return int(assigned)
