"""`version-differs`: hosts have different versions of the library, a plugin or the driver.

node1:40:40 [0] NCCL INFO cudaDriverVersion 12080
node2:41:41 [0] NCCL INFO cudaDriverVersion 12040
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.host_setup import difference, values_by_name
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    versions = facts.timeline.once_per_host(Kind.VERSION)
    for name, hosts_by_version in values_by_name(versions, "version").items():
        yield from difference(f"The version of {name}", hosts_by_version)
