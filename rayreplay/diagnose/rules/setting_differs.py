"""`setting-differs`: a library setting differs between hosts.

    node1:40:40 [0] NCCL INFO NCCL_IB_TC set by environment to 106.
    node2:41:41 [0] NCCL INFO NCCL_IB_TC set by environment to 0.

The library prints a setting when it first reads it, and only rank 0 reads some. So a missing line shows that
a setting is unset only for those that every process reads before it chooses its network.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.host_setup import by_host, difference, values_by_name
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.model.events import EventKind as Kind

_READ_BY_ALL = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_DISABLE", "NCCL_NET_PLUGIN")
_MEANT_TO_DIFFER = ("_HOSTID", "_FILE", "_ADDR", "_COMM_ID")


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    # These hosts' logs are whole from before the settings are read until after.
    once = facts.timeline.once_per_host
    started = by_host(once(Kind.VERSION))
    whole = {host: lines[0] for host, lines in by_host(once(Kind.TRANSPORT)).items() if host in started}
    for name, hosts_by_value in values_by_name(once(Kind.SETTING), "value").items():
        if name.endswith(_MEANT_TO_DIFFER):
            continue
        has_it = set().union(*hosts_by_value.values())
        if name in _READ_BY_ALL and (unset := {host: whole[host] for host in whole.keys() - has_it}):
            hosts_by_value["unset"] = unset
        yield from difference(name, hosts_by_value)
