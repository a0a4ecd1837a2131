"""What a replay would need, worked out without Ray."""

from typing import Any

from rayreplay.cluster.layout import wanted_layout
from rayreplay.model.options import Options
from rayreplay.model.plan import Plan
from rayreplay.rank.contract import Settings
from rayreplay.rank.schedule import Schedule


def needs(plan: Plan, options: Options) -> dict[str, Any]:
    """GPUs, nodes and buffer memory for a plan from `apply_options`, under the JSON keys of `--dry-run`."""
    schedule = Schedule(plan, include_faulty=options.include_faulty)
    by_rank = schedule.memory_bytes(Settings(**vars(options)))
    nodes = []
    for ranks in wanted_layout(plan.ranks, per_node=options.gpus_per_node, share_gpu=options.share_gpu):
        gpus = min(options.gpus_per_node or 1, len(ranks)) if options.share_gpu else len(ranks)
        sizes, sharing = by_rank[list(ranks)].tolist(), -(-len(ranks) // gpus)
        per_gpu = max(sum(sizes[first : first + sharing]) for first in range(0, len(sizes), sharing))
        on_gpus = options.backend != "cpu"
        nodes.append(
            {
                "ranks": list(ranks),
                "gpus": gpus if on_gpus else 0,
                "memory_bytes": sum(sizes),
                "gpu_memory_bytes": per_gpu if on_gpus and options.memory != "host" else 0,
            }
        )
    return {
        "gpus": sum(node["gpus"] for node in nodes),
        "nodes": len(nodes),
        "gpu_memory_bytes": max(node["gpu_memory_bytes"] for node in nodes),
        "node_memory_bytes": max(node["memory_bytes"] for node in nodes),
        "to_execute": len(schedule.calls),
        "layout": nodes,
    }
