"""A small PyTorch job with planted faults. capture.py starts it, and says what it does in the environment."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

WIDTH, FAULTY_STEP, STEPS = 64, 2, 4
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


class Batches(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        if self.fault == "loader_killed" and step == FAULTY_STEP:
            time.sleep(3)
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(8, WIDTH)


def make_model():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).to(DEVICE)


def data_parallel(rank, size):
    model = make_model()

    def step(batch):
        model(batch).sum().backward()
        dist.all_reduce(torch.cat([weight.grad.flatten() for weight in model.parameters()]))

    return step


def ddp(rank, size):
    model = nn.parallel.DistributedDataParallel(make_model())
    return lambda batch: model(batch).sum().backward()


def fsdp(rank, size):
    from torch.distributed.fsdp import fully_shard

    model = make_model()
    for module in [*model, model]:
        fully_shard(module)
    return lambda batch: model(batch).sum().backward()


def pipeline(rank, size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    example = torch.ones(2, WIDTH, device=DEVICE, requires_grad=True)
    stage = PipelineStage(make_model(), rank, size, DEVICE, input_args=example, output_args=example)
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    return lambda batch: schedule.step(*[batch] * (rank == 0), target=batch if rank == size - 1 else None)


def experts(rank, size):
    def step(batch):
        sent = [len(batch) // size] * size
        received = torch.empty(2 * size, WIDTH, device=DEVICE)
        dist.all_to_all_single(received, batch, [2] * size, sent)

    return step


def plant(fault, batch):
    if fault == "sleep":
        time.sleep(600)
    elif fault == "raise":
        raise ValueError("loss is nan at this step")
    elif fault == "out_of_memory":
        torch.empty(1 << 40, dtype=torch.uint8, device=DEVICE)
    elif fault == "segfault":
        ctypes.string_at(8)
    elif fault == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "exit":
        sys.exit(0)
    elif fault == "illegal_address":
        storage = torch._C._construct_storage_from_data_pointer(1 << 12, DEVICE, 1024)
        torch.empty(0, device=DEVICE).set_(storage).fill_(1).sum().item()
    elif fault == "extra_call":
        dist.broadcast(torch.ones(1, device=DEVICE), src=1)
    elif fault == "more_tokens":
        return torch.cat([batch, batch])
    elif fault == "interrupt":
        os.killpg(os.getpgid(os.getppid()), signal.SIGINT)
    return batch


def wait_for_the_other_jobs(rank):
    """A hung kernel takes its share of the GPU, so no job hangs before all have made their healthy steps."""
    gate = Path(os.environ["GATE"])
    (gate / f"{os.environ['JOB']}.{rank}").touch()
    while not (gate / "open").exists():
        time.sleep(0.05)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=10))


def main(rank, size):
    os.environ["NCCL_HOSTID"] = f"{os.environ['JOB']}-{rank}"  # NCCL refuses two ranks of a host on one GPU
    faults = dict(each.split("=") for each in os.environ["FAULTS"].split(";")[ATTEMPT].split())
    fault = faults.get(str(rank))
    if fault == "missing_module":
        import flash_attn_3  # noqa: F401
    if fault == "wrong_interface":
        os.environ["NCCL_SOCKET_IFNAME" if ON_GPU else "GLOO_SOCKET_IFNAME"] = "ib0"
    timeout = timedelta(seconds=int(os.environ["TIMEOUT"]))
    dist.init_process_group("nccl" if ON_GPU else "gloo", rank=rank, world_size=size, timeout=timeout)
    step = globals()[os.environ["MODEL"]](rank, size)
    batches = torch.utils.data.DataLoader(Batches(fault), None, num_workers=int(fault == "loader_killed"))
    for number, batch in enumerate(batches):
        batch = batch.to(DEVICE)
        if number == FAULTY_STEP:
            if "GATE" in os.environ:
                wait_for_the_other_jobs(rank)
            if fault == "fewer_batches":
                break
            batch = plant(fault, batch)
        step(batch)
        if ON_GPU:
            torch.cuda.synchronize()
        if rank == 0:
            print(f"step {number} done", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        torch.multiprocessing.spawn(main, args=(4,), nprocs=4)
