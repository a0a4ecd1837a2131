"""How often `locate` is right: in a simulation of 1,024 nodes, and on four real hosts with planted faults.

    python -m benchmarks.locate [--runs N] [PART...]        (from the repository's root)

The hosts are network namespaces on this machine, which takes root. They use the cpu backend.
"""

import argparse
import json
import time
from typing import Any

from tests.clusters import RAYREPLAY, env_flags, fault
from tests.namespaces import NamespaceCluster
from tests.simulated_nodes import score_slow_nodes

HOSTS = ["node1", "node2", "node3", "node4"]
RATE = "100mbit"
SIMULATIONS = 100
EXPECTED = {
    "healthy": {},
    "slow": {"node2": "slow"},
    "corrupt": {"node3": "wrong_data"},
    "hang": {"node1": "hangs"},
    "crash": {"node4": "crashes"},
    "slow_link": {"node2+node4": "slow"},
    "cut_link": {"node1+node3": "crashes"},  # Ray fails the transfer, and an error counts as a crash
}
ON_A_HOST = {
    "corrupt": {"node3": {"kind": "corrupt"}},
    "hang": {"node1": {"kind": "delay", "seconds": 3600}},
    "crash": {"node4": {"kind": "signal", "name": "SIGSEGV"}},
}


def simulation() -> bool:
    totals = score_slow_nodes(range(SIMULATIONS))
    print(
        f"simulation: found {totals['found']:,} of {totals['slow']:,} slow nodes, in at most "
        f"{totals['most_rounds']} rounds. Of {totals['good']:,} good ones, {totals['accused']:,} were "
        f"accused and {totals['not_cleared']:,} left unknown"
    )
    return totals["found"] >= 0.99 * totals["slow"] and totals["accused"] < 0.001 * totals["good"]


def on_hosts(cluster: NamespaceCluster, part: str) -> bool:
    cluster.restore()
    flags = ["--links"] if part.endswith("_link") else []
    if part in ON_A_HOST:
        flags += env_flags(fault("by_host", hosts=ON_A_HOST[part]))
    if part == "slow":
        cluster.limit("node2", RATE)
    if part == "slow_link":
        cluster.limit_pair("node2", "node4", RATE)
    if part == "cut_link":
        cluster.cut("node1", "node3")
    if part in ("hang", "cut_link"):
        flags += ["--timeout=10", "--setup-timeout=25"]
    began = time.monotonic()
    done = cluster.run("head", *RAYREPLAY, "locate", "--backend=cpu", "--json", *flags)
    report: dict[str, Any] = json.loads(done.stdout)
    if "error" in report:
        raise SystemExit(report["error"])
    found = {node["host"]: node["verdict"] for node in report["nodes"] if node["verdict"] != "good"}
    found |= {"+".join(link["hosts"]): link["verdict"] for link in report["links"]}
    right = found == EXPECTED[part] and done.returncode == (1 if found else 0)
    times_ms = [round(trial["time_us"] / 1e3, 1) for trial in report["trials"] if trial["time_us"]]
    print(
        f"{part}: {'right' if right else 'WRONG'}, {found}, in {report['rounds']} rounds and "
        f"{time.monotonic() - began:.0f} s. Pairs took {times_ms} ms per call",
        flush=True,
    )
    return right


def main() -> None:
    everything = ["simulation", *EXPECTED]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(everything))
    parser.add_argument("--runs", type=int, default=10, help="how often to run on healthy hosts")
    arguments = parser.parse_args()
    parts = arguments.parts or everything
    if unknown := set(parts) - set(everything):
        parser.error(f"there is no part {min(unknown)}")
    results = [simulation()] if "simulation" in parts else []
    if real := [part for part in parts if part != "simulation"]:
        with NamespaceCluster(HOSTS) as cluster:
            for part in real:
                results += [
                    on_hosts(cluster, part) for _ in range(arguments.runs if part == "healthy" else 1)
                ]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
