"""`gpu-error`: CUDA, HIP or the driver reports an error on a rank's GPU.

    [rank6]: RuntimeError: CUDA error: uncorrectable ECC error encountered
    NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus.

A hardware fault breaks the kernels of the GPUs that are linked to it, so other GPU errors on its host are
consequences.
"""

from collections.abc import Iterator
from dataclasses import replace

from rayreplay.diagnose.advice import KEEP_THE_HOST
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.local_errors import blame, local_errors, quote
from rayreplay.diagnose.symptoms import is_symptom
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind

_DRAIN = "This is a hardware fault. Drain the host, have its GPU tested, and run the job again without it."
_DEBUG = f"Find the kernel with CUDA_LAUNCH_BLOCKING=1, or AMD_SERIALIZE_KERNEL=3 on ROCm. {KEEP_THE_HOST}"


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    errors = [event for event in local_errors(facts, Kind.GPU_ERROR) if _is_of_this_job(facts, event)]
    hardware = [event for event in errors if event.fields.get("fault") == "hardware"]
    if hardware:
        found = blame(facts, hardware, "gpu_error", _had_error)
        yield replace(found, action="drain", advice=_DRAIN)
    if not errors and (linked := [each for each in facts.failure.of(Kind.GPU_ERROR) if is_symptom(each)]):
        message = f"A GPU or its link failed, and only its peers report it: {quote(linked[0])}."
        yield Hypothesis("crashed", message, cause="gpu_error", events=[event.row for event in linked])
    broken = {event.host for event in hardware}
    rest = [event for event in errors if event.host not in broken and not (hardware and event.host is None)]
    if rest and None not in broken:
        found = blame(facts, rest, "gpu_error", _had_error)
        in_software = any(event.fields.get("fault") == "software" for event in rest)
        yield replace(found, action="fix_job", advice=_DEBUG) if in_software else found


def _is_of_this_job(facts: EventFacts, event: Event) -> bool:
    if event.source != "kernel" or event.host is None or not facts.nranks or None in facts.host_of:
        return True
    return bool(facts.ranks_on(event.host))


def _had_error(event: Event) -> str:
    return f"had a GPU error: {quote(event)}"
