"""`setup-error`: the job cannot start as it was launched.

    NCCL WARN Duplicate GPU detected : rank 6 and rank 7 both on CUDA device 4c000
    NCCL WARN Error while creating shared memory segment /dev/shm/nccl-Qx5TzA (size 9637888)

Where ranks disagree, as about the library's version, the one that notices need not be the one at fault.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.advice import KEEP_THE_HOST
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.local_errors import blame, local_errors, quote
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind

_DISAGREEMENTS = ("version_mismatch", "duplicate_rank", "nranks_mismatch")
_FIND_THE_GPUS = (
    "Check CUDA_VISIBLE_DEVICES and what the job asks the scheduler for. Drain the host if `nvidia-smi` or "
    "`rocm-smi` fails there too."
)
_ADVICE = {
    "duplicate_gpu": "Give each rank its own GPU: check LOCAL_RANK, set_device and CUDA_VISIBLE_DEVICES.",
    "shared_memory": "Enlarge or empty /dev/shm on that host. In a container, raise --shm-size.",
    "version_mismatch": "Install one version of the library on all hosts.",
    "duplicate_rank": "Give each process a rank of its own.",
    "nranks_mismatch": "Give all processes the same world size.",
    "no_interface": "Set NCCL_SOCKET_IFNAME to an interface that this host has.",
    "no_gloo_interface": "Set GLOO_SOCKET_IFNAME to an interface that this host has.",
    "no_network": "Check NCCL_NET, NCCL_IB_HCA and the network plugin on that host.",
    "memory_registration": "Raise the limit on locked memory, with `ulimit -l unlimited`.",
    "port_in_use": "Choose another MASTER_PORT, or end the process that holds this one.",
    "invalid_device": "Start no more ranks on the host than it has visible GPUs.",
    "driver": "Install a driver that supports the CUDA version of the job.",
}


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    errors = local_errors(facts, Kind.SETUP_ERROR)
    for problem, alike in group_by(errors, lambda event: event.fields.get("problem", "")).items():
        if problem in _DISAGREEMENTS:
            found = _disagreement(facts, alike, problem)
        else:
            found = blame(facts, alike, "setup", lambda event: f"failed in set-up: {quote(event)}")
        advice = f"{_ADVICE[problem]} {KEEP_THE_HOST}" if problem in _ADVICE else ""
        if problem == "no_gpu":
            found.action, advice = "investigate", _FIND_THE_GPUS
        yield replace(found, kind="setup", advice=advice)


def _disagreement(facts: EventFacts, errors: list[Event], problem: str) -> Hypothesis:
    message = f"The ranks disagree in set-up: {quote(errors[0])}."
    hosts = _hosts_with_rare_version(facts) if problem == "version_mismatch" else []
    rows = [event.row for event in errors]
    return Hypothesis("setup", message, cause="setup", weight=Weight.LOCAL_ERROR, hosts=hosts, events=rows)


def _hosts_with_rare_version(facts: EventFacts) -> list[str]:
    libraries = [event for event in facts.of(Kind.VERSION) if event.fields.get("name") in ("NCCL", "RCCL")]
    versions = {event.host: event.fields.get("version") for event in libraries if event.host}
    for usual, hosts in Counter(versions.values()).most_common(1):
        if 2 * hosts > len(versions):
            return [host for host, version in versions.items() if version != usual]
    return []
