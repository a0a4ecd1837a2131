"""Runs small PyTorch jobs with planted faults side by side, and keeps their output.

    unshare --pid --fork --mount-proc python benchmarks/capture_failures/capture.py FOLDER SECONDS [JOB...]

It needs root, PyTorch, pyroute2 and about 16 cores. Each host is a network and host-name namespace on a
private bridge. Without a GPU the jobs use Gloo. A job that still runs after SECONDS gets SIGTERM.
"""

import ctypes
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from pyroute2 import IPRoute

NEW_MOUNTS, NEW_HOST_NAME, NEW_NETWORK = 0x20000, 0x4000000, 0x40000000
TRAIN = str(Path(__file__).with_name("train.py"))
WARN, INFO = {"NCCL_DEBUG": "WARN"}, {"NCCL_DEBUG": "INFO"}
COLL = INFO | {"NCCL_DEBUG_SUBSYS": "INIT,COLL"}
NEW_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
"""Without this, a restarted job reads the keys of its first attempt."""
SHARED = {
    "NCCL_IB_DISABLE": "1",
    "NCCL_MAX_NCHANNELS": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1500",
    "TIMEOUT": "70",
}


@dataclass
class Job:
    model: str
    faults: str
    """`1=sleep 2=raise`, with a `;` before each restart."""
    env: dict = field(default_factory=dict)
    hosts: int = 2
    launcher: str = "torchrun"
    """Or `spawn` for torch.multiprocessing, or `tasks` for a process for each rank, as `srun` starts them."""
    flags: str = ""
    output: str = "one file"
    """Or `labels` as from `srun -l`, or `by host`."""
    hangs: bool = False


JOBS = {
    "fsdp_fewer_batches": Job("fsdp", "3=fewer_batches", hangs=True),
    "fsdp_rank_0_stalls": Job("fsdp", "0=sleep", INFO, output="by host", hangs=True),
    "pipeline_exception": Job("pipeline", "2=raise", hosts=1, flags="--tee 3"),
    "pipeline_stall": Job("pipeline", "1=sleep", COLL, output="labels", hangs=True),
    "restart_fails_again": Job(
        "data_parallel", "1=sigkill;3=raise", INFO | NEW_STORE, 1, flags="--max-restarts 1"
    ),
    "restart_recovers": Job("data_parallel", "2=raise;", NEW_STORE, 1, flags="--max-restarts 1"),
    "two_crashes": Job("data_parallel", "1=out_of_memory 2=raise", WARN, output="labels"),
    "two_stalls": Job("ddp", "1=sleep 2=sleep", {"TORCH_NCCL_DESYNC_DEBUG": "1"}, hangs=True),
    "spawn_illegal_address": Job("data_parallel", "3=illegal_address", hosts=1, launcher="spawn"),
    "tasks_segfault": Job("data_parallel", "2=segfault", INFO, launcher="tasks", output="labels"),
    "early_exit": Job("data_parallel", "1=exit", WARN, hangs=True),
    "alltoall_sizes": Job("experts", "2=more_tokens", WARN, output="by host", hangs=True),
    "extra_broadcast": Job("data_parallel", "0=extra_call", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, hangs=True),
    "loader_killed": Job("data_parallel", "3=loader_killed"),
    "missing_module": Job("data_parallel", "2=missing_module 3=missing_module", {"TIMEOUT": "15"}),
    "wrong_interface": Job("data_parallel", "2=wrong_interface 3=wrong_interface", WARN | {"TIMEOUT": "20"}),
    "interrupted": Job("data_parallel", "0=interrupt", hosts=1),
}
HANG_IN_SETUP = {"missing_module", "wrong_interface"}
"""No timeout ends these, so they are stopped when the others have ended."""


def unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), "unshare")


def make_bridge(addresses, folder):
    unshare(NEW_NETWORK | NEW_MOUNTS)
    names = "".join(f"{address} {host}\n" for host, address in addresses.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    subprocess.run(["mount", "--bind", "/dev/null", "/etc/resolv.conf"], check=True)
    with IPRoute() as ip:
        ip.link("add", ifname="bridge0", kind="bridge", state="up")


def enter_host(host, address):
    """Make the calling thread a new host. The processes that it starts are on that host."""
    with IPRoute() as outside:
        unshare(NEW_NETWORK | NEW_HOST_NAME)
        peer = {"ifname": "eth0", "net_ns_pid": threading.get_native_id()}
        outside.link("add", ifname=host, kind="veth", peer=peer)
        (bridge,), (port,) = outside.link_lookup(ifname="bridge0"), outside.link_lookup(ifname=host)
        outside.link("set", index=port, master=bridge, state="up")
    socket.sethostname(host)
    with IPRoute() as inside:
        for name in ("lo", "eth0"):
            inside.link("set", index=inside.link_lookup(ifname=name)[0], state="up")
        inside.addr("add", index=inside.link_lookup(ifname="eth0")[0], address=address, prefixlen=24)


def tasks_on(job, number, first_host):
    """The label, arguments and environment of each task on a job's host with this number."""
    ranks = 4 // job.hosts
    if job.launcher == "tasks":
        own = range(number * ranks, (number + 1) * ranks)
        return [(rank, [TRAIN], {"RANK": str(rank), "WORLD_SIZE": "4"}) for rank in own]
    if job.launcher == "spawn":
        return [(0, [TRAIN], {})]
    meet = f"--nnodes 2 --node-rank {number} --master-addr {first_host}" if job.hosts > 1 else "--standalone"
    flags = f"-m torch.distributed.run --nproc-per-node {ranks} {meet} {job.flags}"
    return [(number, [*flags.split(), TRAIN], {})]


def copy_output(process, label, path):
    with path.open("ab", buffering=0) as file:
        for line in process.stdout:
            file.write(label.encode() + line)


def run_host(name, hosts, number, addresses, folder, processes):
    job, host = JOBS[name], hosts[number]
    enter_host(host, addresses[host])
    env = os.environ | SHARED | job.env | {"JOB": name, "MODEL": job.model, "FAULTS": job.faults}
    env |= {"MASTER_ADDR": hosts[0], "MASTER_PORT": "29500"}
    env["TORCH_FR_DUMP_TEMP_FILE"] = f"{folder}/{name}/flight_recorder/nccl_trace_rank_"
    if job.hangs:
        env["GATE"] = str(folder / "gate")
    path = folder / name / "logs" / (f"{host}.log" if job.output == "by host" else "job.out")
    for task, arguments, own in tasks_on(job, number, hosts[0]):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            [sys.executable, *arguments], env=env | own, **streams, start_new_session=True
        )
        processes.append(process)
        label = f"{task}: " if job.output == "labels" else ""
        threading.Thread(target=copy_output, args=(process, label, path), name=name, daemon=True).start()


def main(folder, seconds, names):
    start = time.monotonic()
    hosts = {
        name: [f"gpu-{10 + 2 * index + number}" for number in range(job.hosts)]
        for index, (name, job) in enumerate(JOBS.items())
    }
    addresses = {host: f"10.78.0.{host[4:]}" for own in hosts.values() for host in own}
    (folder / "gate").mkdir(parents=True)
    make_bridge(addresses, folder)
    processes = []
    for name in names:
        for part in ("logs", "flight_recorder"):
            (folder / name / part).mkdir(parents=True)
        for number in range(JOBS[name].hosts):
            arguments = name, hosts[name], number, addresses, folder, processes
            thread = threading.Thread(target=run_host, args=arguments)
            thread.start()
            thread.join()
    running, hanging = set(names), sum(JOBS[name].hangs for name in names)
    while running - HANG_IN_SETUP and (elapsed := time.monotonic() - start) < seconds:
        if len(list((folder / "gate").iterdir())) >= 4 * hanging or elapsed > seconds - 27:
            (folder / "gate" / "open").touch()
        for name in running - {thread.name for thread in threading.enumerate()}:
            print(f"{elapsed:4.0f} s  {name} has ended", flush=True)
            running.remove(name)
        time.sleep(0.2)
    print("Still running:", sorted(running), flush=True)
    for process in processes:
        process.terminate()
    time.sleep(4)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), float(sys.argv[2]), sys.argv[3:] or list(JOBS))
