"""Trains a transformer on one GPU under PyTorch's profiler, for benchmarks/paced.py.

    python benchmarks/paced_job.py FOLDER

It writes a trace of each job to FOLDER/JOB.json, and the jobs' own step times to FOLDER/steps.json.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

LAYERS, WIDTH, HEADS, BATCH, TOKENS, VOCABULARY = 8, 2048, 16, 8, 1024, 8192
WARM_UP_STEPS, STEPS = 4, 12


def transfer(tensor: torch.Tensor) -> torch.Tensor:
    """A Send to the rank itself, which is the only call for which a lone rank runs the library's kernel."""
    sent, received = tensor.contiguous(), torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, sent, 0), dist.P2POp(dist.irecv, received, 0)]
    ):
        work.wait()
    return received


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, activations: torch.Tensor) -> torch.Tensor:
        return transfer(activations)

    @staticmethod
    def backward(_: Any, gradients: torch.Tensor) -> torch.Tensor:
        return transfer(gradients)


class Model(nn.Module):
    """With `pipeline`, each layer is a stage that sends its output on, and the GPU waits for the message."""

    def __init__(self, pipeline: bool) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        values = self.embedding(tokens)
        for layer in self.layers:
            values = Transfer.apply(layer(values)) if self.pipeline else layer(values)
        return self.head(values)


def train(job: str, trace: Path, device: torch.device) -> float:
    """Returns the median time of the profiled steps, in microseconds."""
    with device:
        model: nn.Module = Model(pipeline=job == "pipeline")
    if job == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> float:
        tokens = torch.randint(VOCABULARY, (BATCH, TOKENS), device=device)
        with torch.autocast(device.type, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        total.item()
        return time.perf_counter() * 1e6

    for _ in range(WARM_UP_STEPS):
        step()
    with torch.profiler.profile(record_shapes=True) as profiler:
        ends_us = [step() for _ in range(STEPS + 1)]
    profiler.export_chrome_trace(str(trace))
    return statistics.median(ends_us[number + 1] - ends_us[number] for number in range(STEPS))


def main() -> None:
    folder, device = Path(sys.argv[1]), torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    steps_us = {}
    for job in ("ddp", "pipeline"):
        steps_us[job] = train(job, folder / f"{job}.json", device)
        (folder / "steps.json").write_text(json.dumps(steps_us))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
