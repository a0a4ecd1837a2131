"""Everything that `profile` works out, as data."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from rayreplay.model.plan import Plan
from rayreplay.profiling.costs import call_costs, cost_table
from rayreplay.profiling.gaps import Recording
from rayreplay.profiling.slow_groups import SlowGroup, find_slow_groups
from rayreplay.profiling.stragglers import Lateness, find_lateness


class JobProfile:
    """Raises `InputError`, which names the setting, if the plan has no usable times."""

    def __init__(self, plan: Plan, inputs: tuple[str, ...] = ()) -> None:
        self.plan, self.inputs = plan, inputs
        self.recording = Recording(plan)
        self.steps, self.basis = self.recording.steps, self.recording.timed.basis
        self.timed_ranks = int(np.count_nonzero(self.recording.timed.has_times))
        self.calls, self.breakdown = call_costs(self.recording)

    @cached_property
    def costs(self) -> pa.Table:
        """By collective, size and communicator."""
        return cost_table(self.calls, len(self.steps), self.timed_ranks)

    def costs_by(self, *keys: str) -> pa.Table:
        return cost_table(self.calls, len(self.steps), self.timed_ranks, keys)

    @cached_property
    def lateness(self) -> Lateness:
        return find_lateness(self.recording)

    @cached_property
    def slow_groups(self) -> tuple[SlowGroup, ...]:
        return find_slow_groups(self.recording, self.calls)
