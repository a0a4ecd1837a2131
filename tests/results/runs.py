"""Results of replays that never ran, made from a synthetic plan and synthetic timings."""

from dataclasses import replace

from rayreplay.model.run_info import RankPlacement, RankSetup
from rayreplay.results.writer import ResultWriter, new_run_info
from tests.replays import make_rows


def make_info(plan, *, per_node=8, host="node", library="NCCL 2.28.9", **fields):
    """The `RunInfo` of a replay on GPUs."""
    placement = tuple(
        RankPlacement(
            rank=rank,
            node=str(rank // per_node),
            host=f"{host}{rank // per_node}",
            device=rank % per_node,
            gpu="Synthetic GPU",
            library=library,
        )
        for rank in range(len(plan.ranks))
    )
    setup = RankSetup(backend="gpu", shared_gpu=False, versions={"rayreplay": "0.1.0"}, placement=placement)
    usual = {
        "inputs": ("job.log",),
        "started": "2026-01-01T00:00:00+00:00",
        "setup_s": 2.5,
        "execution_s": 1.25,
    }
    return replace(new_run_info(plan, setup, "lockstep"), **usual | fields)


def make_result(plan, rows=None, *, out=None, findings=(), complete=True, **fields):
    writer = ResultWriter(plan, make_info(plan, **fields), out=out)
    writer.append(make_rows(plan) if rows is None else rows)
    return writer.finish(findings, complete=complete)
