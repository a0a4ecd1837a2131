"""A Ray cluster whose nodes are separate hosts: Linux namespaces on a private bridge, with no route out.

    with NamespaceCluster(["a", "b"]) as cluster:
        cluster.limit("a", "20mbit")
        replay = cluster.popen("head", *RAYREPLAY, "run", log, "--backend", "cpu")
        cluster.cut("a", "b")

Each host has its own address, host name, processes and /dev/shm, and shares this machine's other files. The
host `head` has the bridge and Ray's head, and takes no ranks. The test's own process is on none of the hosts,
so it runs a driver as a command on `head`. It needs root, `unshare`, `nsenter`, `ip` and `tc`.
"""

import contextlib
import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clusters import PATIENCE_S, STORE_BYTES, BaseCluster, eventually

_UNSHARE = ("unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
_PORT = 6379
_AGENT_PORTS = ("metrics-export", "dashboard-agent-grpc", "dashboard-agent-listen", "runtime-env-agent")
_NOBODYS_MAC = "02:00:00:00:00:00"
# `ray start` adds a node only if Ray may leave loopback. But then each of Ray's processes finds its address
# by asking for the route to a public one. So only the command itself is freed, and is told the address.
_RAY_START = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main
address = sys.argv.pop(1)
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: address
main()
"""


@functools.cache
def obstacle():
    """Why this machine cannot make the hosts, or None."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed (Debian: util-linux, iproute2)"
    script = "ip link add bridge0 type bridge && ip link add one type veth peer name other"
    tried = subprocess.run([*_UNSHARE, "sh", "-c", script], capture_output=True, text=True, timeout=60)
    return f"cannot make network namespaces: {tried.stderr.strip()}" if tried.returncode else None


class NamespaceCluster(BaseCluster):
    """Skips the test where it cannot be made. With `gpus`, all nodes share this machine's GPUs."""

    def __init__(self, nodes, *, cpus=1, gpus=0, env=None):
        if obstacle():
            pytest.skip(obstacle())
        super().__init__(env)
        self.addresses = {host: f"10.77.0.{number}" for number, host in enumerate(["head", *nodes], 1)}
        self.address = self.env["RAY_ADDRESS"] = f"{self.addresses['head']}:{_PORT}"
        self.env.setdefault("RAY_health_check_period_ms", "500")  # so that Ray notices a dead node sooner
        self._resources = (f"--num-cpus={cpus}", f"--num-gpus={gpus}")
        self._hosts = {}
        self._commands = []

    def popen(self, host, *command, **keywords):
        """Start a command on a host. It ends with the host at the latest."""
        pid = self._hosts[host].pid
        spaces = [f"--net=/proc/{pid}/ns/net", f"--uts=/proc/{pid}/ns/uts", f"--mount=/proc/{pid}/ns/mnt"]
        enter = [
            "nsenter",
            *spaces,
            f"--pid=/proc/{pid}/ns/pid_for_children",
            "/usr/bin/env",
            f"--chdir={Path.cwd()}",
        ]
        defaults = {"env": self.env, "stdin": subprocess.DEVNULL, "text": True}
        defaults |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._commands.append(subprocess.Popen([*enter, *map(str, command)], **defaults | keywords))
        return self._commands[-1]

    def run(self, host, *command):
        """Run a command on a host to its end."""
        process = self.popen(host, *command)
        stdout, stderr = process.communicate(timeout=PATIENCE_S)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def cut(self, one, other):
        """Lose all packets between two hosts without a word to either. Both still reach the other hosts."""
        for host, peer in ((one, other), (other, one)):
            self._shell(host, f"ip neigh replace {self.addresses[peer]} lladdr {_NOBODYS_MAC} dev eth0")

    def unplug(self, node):
        """Lose all of a node's packets, those to and from Ray's head too. Its processes go on."""
        self._shell("head", f"ip link set to-{node} nomaster")

    def limit(self, node, rate):
        """Slow a node's link in both directions, to a rate as `tc` spells it, such as `20mbit`."""
        for host, device in ((node, "eth0"), ("head", f"to-{node}")):
            self._shell(host, f"tc qdisc replace dev {device} root tbf rate {rate} burst 64kb latency 100ms")

    def limit_pair(self, one, other, rate):
        """Slow the traffic between two hosts. Both still reach the other hosts at full speed."""
        for host, peer in ((one, other), (other, one)):
            self._shell(
                host,
                f"""
                tc qdisc replace dev eth0 root handle 1: htb
                tc class add dev eth0 parent 1: classid 1:1 htb rate {rate} burst 64kb quantum 60000
                tc filter add dev eth0 protocol ip u32 match ip dst {self.addresses[peer]} flowid 1:1
                """,
            )

    def restore(self):
        """Undo every `cut`, `unplug`, `limit` and `limit_pair`."""
        for host in self._hosts:
            self._shell(host, "ip neigh flush dev eth0 nud all; tc qdisc del dev eth0 root || true")
            if host != "head":
                self._shell(
                    "head", f"ip link set to-{host} master eth0; tc qdisc del dev to-{host} root || true"
                )

    def kill(self, host):
        """End all of a host's processes at once. Its address stops answering when the last has gone."""
        process = self._hosts.pop(host)
        process.stdin.close()
        process.wait(PATIENCE_S)

    def received_bytes(self, host):
        """How much the host has received from the others so far."""
        lines = Path(f"/proc/{self._hosts[host].pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "eth0:")

    def attempts_to_leave(self):
        """How often any process has asked for a route to an address outside the cluster."""
        attempts = 0
        for process in self._hosts.values():
            names, values = Path(f"/proc/{process.pid}/net/snmp").read_text().splitlines()[:2]
            attempts += int(values.split()[names.split().index("OutNoRoutes")])
        return attempts

    def add_nodes(self, *nodes):
        """Start nodes that were named at the beginning. After `kill`, this brings one back."""
        for node in nodes:
            self._add_host(node)
        self._start_ray(nodes, f"--address={self.address}", *self._resources)

    def _start(self):
        names = "".join(f"{address} {host}\n" for host, address in self.addresses.items())
        (self.scratch / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        self._add_host("head")
        self._start_ray(
            ["head"], "--head", f"--port={_PORT}", "--include-dashboard=false", "--num-cpus=0", "--num-gpus=0"
        )
        self.add_nodes(*list(self.addresses)[1:])

    def _stop(self):
        for host in list(self._hosts):
            self.kill(host)
        for command in self._commands:
            with contextlib.suppress(ValueError):  # its pipes are closed if the test has read them
                command.communicate(timeout=PATIENCE_S)

    def _add_host(self, host):
        # The host's first process is a `cat`, and the kernel ends all others with it. It ends when its pipe
        # closes, so no host outlives a test run that is killed.
        process = self._hosts[host] = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", "echo && exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        with process.stdout:
            assert process.stdout.readline(), f"cannot make the namespaces of {host}"
        if host == "head":
            self._shell(host, "ip link add eth0 address 02:00:00:00:00:01 type bridge")
        else:
            # Made from outside, because the hosts cannot see each other's processes.
            inside_head = ["nsenter", f"--net=/proc/{self._hosts['head'].pid}/ns/net"]
            pair = f"ip link add to-{host} up master eth0 type veth peer name eth0 netns {process.pid}"
            subprocess.run([*inside_head, *pair.split()], check=True, timeout=PATIENCE_S)
        self._shell(
            host,
            f"""
            hostname {host}
            ip link set lo up
            ip address add {self.addresses[host]}/24 dev eth0
            ip link set eth0 up
            mount -t tmpfs shm /dev/shm
            mount --bind {self.scratch}/hosts /etc/hosts
            [ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
            mkdir -p {self.scratch}/ray
            mount --bind "$(mktemp -d {self.scratch}/{host}.XXX)" {self.scratch}/ray
            """,
        )

    def _start_ray(self, hosts, *flags):
        common = [
            *(
                "--block",
                "--disable-usage-stats",
                f"--object-store-memory={STORE_BYTES}",
                '--resources={"TPU":0}',
            ),
            *(f"--{name}-port={port}" for port, name in enumerate(_AGENT_PORTS, _PORT + 1)),
        ]
        started = {}
        for host in hosts:
            address, log = self.addresses[host], self.scratch / f"{host}.log"
            command = [
                sys.executable,
                "-u",
                "-c",
                _RAY_START,
                address,
                "start",
                f"--node-ip-address={address}",
            ]
            with log.open("w") as output:
                started[log] = self.popen(host, *command, *common, *flags, stdout=output, stderr=output)
        for log, process in started.items():
            _await_ray(log, process)

    def _shell(self, host, script):
        done = self.run(host, "sh", "-ec", script)
        assert done.returncode == 0, f"on {host}: {script}\n{done.stderr}"


def _await_ray(log, process):
    eventually(
        lambda: process.poll() is not None or "Ray runtime started" in log.read_text(), f"Ray in {log}"
    )
    assert process.poll() is None, log.read_text()
