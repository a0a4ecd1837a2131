"""`plugin-not-loaded`: a network plugin that the job seems to need did not load.

    NCCL INFO NET/Plugin: Could not find: libnccl-net.so

Most jobs print that line and then use InfiniBand, which needs no plugin. So it counts only if the job named a
plugin, if other hosts have one, or if the library then fell back to sockets.
"""

from collections.abc import Iterator

from rayreplay.diagnose import host_setup
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    tried = host_setup.by_host(facts.of(Kind.PLUGIN))
    without = {
        host: events[0]
        for host, events in tried.items()
        if all(event.fields.get("loaded") == "no" for event in events)
    }
    if not without or not host_setup.uses_network(facts):
        return
    if any(event.fields.get("value") != "none" for event in host_setup.settings(facts, "NCCL_NET_PLUGIN")):
        why = "although NCCL_NET_PLUGIN names one"
    elif len(without) < len(tried):
        why = "although other hosts have one"
    else:
        on_sockets = {} if host_setup.socket_setting(facts) else host_setup.hosts_on_sockets(facts)
        without = {host: event for host, event in without.items() if host in on_sockets}
        why = "and the library fell back to sockets. EFA and Slingshot networks need one"
    if without:
        message = f"No network plugin loaded on {host_setup.name_hosts(without)}, {why}."
        yield host_setup.warning(message, without.values())
