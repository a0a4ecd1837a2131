"""`out-of-memory`: a rank runs out of GPU or host memory.

[rank4]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 64.00 GiB.
srun: error: n2: task 5: Out Of Memory
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.local_errors import blame, local_errors
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    if errors := local_errors(facts, Kind.OUT_OF_MEMORY):
        yield blame(facts, errors, "out_of_memory", _ran_out)


def _ran_out(event: Event) -> str:
    memory = {"gpu": "GPU memory", "host": "host memory"}.get(event.fields.get("memory", ""), "memory")
    return f"ran out of {memory}"
