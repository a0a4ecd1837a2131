"""Dumps and profiler traces as PyTorch's `nccl2` backend writes them."""

import gzip
import pickle
from pathlib import Path

CAPTURED = Path(__file__).parent.parent / "data" / "torch_2.16"
"""Real dumps of PyTorch 2.16 on gloo, which records through the same hook as `nccl2`. Three ranks make three
steps of a ring exchange and of various collectives. Then ranks 0 and 1 call an AllReduce. Rank 2 does not."""


def nccl2_dumps(backend="nccl2"):
    found = [pickle.loads(gzip.decompress(file.read_bytes())) for file in sorted(CAPTURED.iterdir())]
    for entry in (entry for dump in found for entry in dump["entries"]):
        entry["profiling_name"] = entry["profiling_name"].replace("gloo", backend)
    return found


def as_nccl2(trace):
    """Rewrite a profiler trace of the older backend as `nccl2`'s source says that it records the same job."""
    events = sorted((one for one in trace["traceEvents"] if "args" in one), key=lambda one: one["ts"])
    kernels = [one for one in events if one.get("cat") == "kernel" and one["name"].startswith("nccl")]
    bare = iter(one for one in kernels if "Collective name" not in one["args"])
    waiting = []
    for event in (one for one in events if one.get("cat") in ("cpu_op", "user_annotation")):
        args = event["args"]
        if args.get("Collective name") in ("send", "recv"):
            waiting.append(event)
        elif event["name"] == "nccl:coalesced":
            batch = waiting[0]["args"] | {
                "Collective name": "batch_op_issue",
                "External id": args["External id"],
            }
            for name, key in (("send", "In msg nelems"), ("recv", "Out msg nelems")):
                batch[key] = sum(
                    one["args"][key] for one in waiting if one["args"]["Collective name"] == name
                )
            event |= {"cat": "cpu_op", "name": "record_param_comms", "args": batch}
            next(bare)["args"] = batch
            while waiting:
                waiting.pop()["name"] = "gone"
        elif event["name"].startswith("nccl:"):
            waiting.clear()
    kept = [one for one in events if not one["name"].startswith(("nccl:", "gone"))]
    return trace | {"traceEvents": kept, "host_name": "node-7"}
