"""`bench`."""

import os
from typing import Any

from rayreplay.experiments.bench import measure
from rayreplay.experiments.bench.request import Request


def bench(
    collective: str, *, out: str | os.PathLike[str] | None = None, **options: Any
) -> measure.SweepResult:
    """Time a collective over a range of sizes, as nccl-tests does.

        result = rayreplay.bench("allreduce", ranks=16, minbytes="1M", maxbytes="1G", stepfactor=2)

    The options are the long flags of `rayreplay bench`, with underscores:

    - what: `ranks`, `minbytes`, `maxbytes`, `stepbytes`, `stepfactor`, `datatype`, `op`, `root`
    - how: `iters`, `warmup_iters`, `agg_iters`, `check`, `blocking`, `average`, `cudagraph`, `min_busbw`
    - on what: those of `replay`, and `memory`, `timeout` and `progress`

    The result has `ok`, `avg_busbw_gbps`, and the table `rows`. Files are written only if `out` names a
    folder. Raises `InputError` for an unusable option, and `ReplayError` if the sweep cannot finish.
    """
    return measure.bench(Request.of(collective, options), out, lambda text: None)
