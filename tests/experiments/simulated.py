"""A `TrialRunner` without Ray, whose trials take the times that a test gives them."""

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.experiments.resume import stored_options
from rayreplay.experiments.trials import TrialResult, TrialRunner
from rayreplay.results.schema import RANK_ROWS
from rayreplay.results.writer import ResultWriter
from tests.results.runs import make_info


class SimulatedRunner(TrialRunner):
    """`outcome(trial, number)` returns `time_us` (one, or one for each group call), and may add `status`,
    `findings` and `log`. Each start of ranks takes `START_S` on `clock` and has a speed of its own."""

    START_S = 4.0
    backend, nodes = "gpu", ()

    def __init__(self, outcome, *, noise, seed=0, per_node=8, versions=None):
        self.outcome, self.noise, self.rng = outcome, noise, np.random.default_rng(seed)
        self.per_node, self.versions = per_node, versions or {"nccl": "2.28.9"}
        self.trials, self.reserved, self.starts, self.now_s = [], False, 0, 0.0
        self._kept_env = None

    def with_options(self, options):
        super().__init__(options)
        return self

    def clock(self):
        return self.now_s

    def reserve(self, plan):
        self.reserved = True

    def run(self, trial, *, keep_ranks=False):
        plan, options = trial.plan, trial.options
        if self._kept_env != options.env:
            self.starts += 1
            self.now_s += self.START_S
            self._speed = np.exp(self.rng.normal(0, self.noise))
        self._kept_env = options.env if keep_ranks else None
        outcome = self.outcome(trial, len(self.trials))
        self.trials.append(trial)
        status = outcome.get("status", "passed")
        complete = status in ("passed", "wrong_data")
        info = make_info(
            plan,
            per_node=self.per_node,
            options=stored_options(options),
            versions=self.versions,
            execution_s=0.0,
            error="the library failed" if status == "error" else None,
        )
        writer = ResultWriter(plan, info, out=None)
        if complete:
            writer.append(self._rows(plan, options.repeat, outcome["time_us"], status == "wrong_data"))
        result = writer.finish(outcome.get("findings", ()), complete=complete)
        self._has_results = True
        message = "" if status == "passed" else "It went wrong."
        return TrialResult(status=status, message=message, result=result, library_log=outcome.get("log", ""))

    def _rows(self, plan, repeat, time_us, wrong):
        calls = array(plan.group_calls, "call")
        typical = np.broadcast_to(time_us, len(calls)) * self._speed
        samples = (typical * np.exp(self.rng.normal(0, 2 * self.noise, (repeat, len(calls))))).ravel()
        zeros = {field.name: np.zeros(len(samples), int) for field in RANK_ROWS}
        columns = {"call": np.tile(calls, repeat), "repeat": np.repeat(np.arange(repeat), len(calls))}
        columns |= {"time_us": samples, "wrong": np.full(len(samples), int(wrong))}
        return pa.table(zeros | columns).cast(RANK_ROWS)
