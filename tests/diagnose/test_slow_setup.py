"""The rules that warn of a slow set-up, on the lines that the library prints as it starts."""

import pytest

import rayreplay
from tests.examples import FAILURES

VERSION = "NCCL version 2.28.9+cuda12.8"
NO_PLUGIN = "NET/Plugin: Could not find: libnccl-net.so"
PLUGIN = "NET/Plugin: Loaded net plugin Libfabric (v10)"
CHANNEL = "Channel 00/0 : 1[0] -> 0[0] [receive] via NET/"
GOOD = [VERSION, NO_PLUGIN, "Using network IB", f"{CHANNEL}IB/0/GDRDMA"]
SOCKETS = [VERSION, NO_PLUGIN, "NET/IB : No device found.", "Using network Socket", f"{CHANNEL}Socket/0"]
FABRIC = [VERSION, PLUGIN, "Using network Libfabric", f"{CHANNEL}Libfabric/0/GDRDMA"]
FAR_ADAPTER = "GPU Direct RDMA Disabled for GPU 0 / HCA 3 (distance 8 > 4)"


def setting(name, value):
    return f"{name} set by environment to {value}"


def warnings(tmp_path, *ranks, hosts=None):
    """The slow-set-up findings by rule, for a job whose ranks print these lines, each on its own host."""
    lines = []
    for rank, said in enumerate(ranks):
        comm = f"comm 0x{rank + 1}0 rank {rank} nranks {len(ranks)} cudaDev {rank} busId {rank}0 commId 0xa1"
        prefix = f"{hosts[rank] if hosts else f'node{rank}'}:{40 + rank}:{40 + rank} [{rank}] NCCL INFO"
        lines += [f"{prefix} {line}\n" for line in (*said, f"ncclCommInitRank {comm} - Init COMPLETE")]
    (tmp_path / "job.log").write_text("".join(lines))
    trace = rayreplay.load(tmp_path / "job.log")
    found = [finding for finding in trace.findings if finding.kind == "slow"]
    assert (trace.verdict.outcome, trace.verdict.hosts) == ("no_fault", ())
    assert all(each.severity == "warning" and each.locations and not each.culprits for each in found)
    return {finding.rule: finding.message for finding in found}


@pytest.mark.parametrize(
    "ranks",
    [
        [GOOD, GOOD],
        [FABRIC, FABRIC],
        [[*GOOD, FAR_ADAPTER, f"{CHANNEL}IB/3"], GOOD],
        [[setting("NCCL_HOSTID", "a"), *GOOD], [setting("NCCL_HOSTID", "b"), *GOOD]],
        [[*GOOD, setting("NCCL_ALGO", "Ring")], GOOD],  # only rank 0 prints this one
    ],
)
def test_a_sound_set_up_gets_no_warning(tmp_path, ranks):
    assert warnings(tmp_path, *ranks) == {}


def test_sockets_matter_only_between_hosts(tmp_path):
    assert warnings(tmp_path, SOCKETS, SOCKETS, hosts=["node0", "node0"]) == {}
    assert set(warnings(tmp_path, SOCKETS, SOCKETS)) == {"socket-fallback", "plugin-not-loaded"}
    assert "TCP sockets on host node2," in warnings(tmp_path, GOOD, GOOD, SOCKETS)["socket-fallback"]


def test_sockets_that_were_asked_for_name_the_setting_and_no_plugin(tmp_path):
    lines = [setting("NCCL_IB_DISABLE", "1."), *SOCKETS]
    [message] = warnings(tmp_path, lines, lines).values()
    assert "NCCL_IB_DISABLE=1 asks for that" in message


def test_a_missing_plugin_counts_if_it_was_named_or_others_have_it(tmp_path):
    named = [setting("NCCL_NET_PLUGIN", "ofi"), *GOOD]
    assert "NCCL_NET_PLUGIN names one" in warnings(tmp_path, named, named)["plugin-not-loaded"]
    assert "on host node1, although other hosts" in warnings(tmp_path, FABRIC, GOOD)["plugin-not-loaded"]


@pytest.mark.parametrize("line", [f"{CHANNEL}IB/0", "NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'"])
def test_a_host_without_gpudirect_is_named(tmp_path, line):
    [message] = warnings(tmp_path, GOOD, [*GOOD[:-1], line]).values()
    assert message.startswith("GPUDirect RDMA is off on host node1,")


def test_versions_and_settings_that_differ_list_the_odd_host_first(tmp_path):
    usual = ["cudaDriverVersion 12080", setting("NCCL_IB_TC", "106."), *GOOD]
    odd = ["cudaDriverVersion 12040", setting("NCCL_IB_TC", "0."), *GOOD]
    found = warnings(tmp_path, usual, odd, usual)
    assert (
        found["setting-differs"]
        == "NCCL_IB_TC differs between hosts: 0 on host node1; 106 on hosts node0, node2."
    )
    assert "on host node1; " in found["version-differs"]
    found = warnings(tmp_path, GOOD, [setting("NCCL_SOCKET_IFNAME", "eth1"), *GOOD], GOOD)
    assert "eth1 on host node1; unset on hosts node0, node2" in found["setting-differs"]


def test_the_bundled_fallback_is_a_warning():
    trace = rayreplay.load(FAILURES / "written" / "slow_socket_fallback")
    assert {finding.rule for finding in trace.findings} == {"socket-fallback", "plugin-not-loaded"}
