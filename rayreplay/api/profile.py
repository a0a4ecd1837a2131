"""`profile`, and the `Profile` that it returns."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from rayreplay.api.findings import Findings
from rayreplay.api.reading import progress_bar
from rayreplay.api.trace import Path, Trace, input_paths, read_source
from rayreplay.diagnose.plan import build_plan
from rayreplay.findings import Finding
from rayreplay.identify import Runs
from rayreplay.profiling.job_profile import JobProfile
from rayreplay.profiling.slow_groups import SlowGroup
from rayreplay.profiling.stragglers import Straggler
from rayreplay.readers.workers import Workers
from rayreplay.report import profile as report
from rayreplay.report.profile_findings import profile_findings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Profile:
    """Where a recorded job's time went. `rayreplay.profile` makes one."""

    def __init__(self, job_profile: JobProfile) -> None:
        self._profile = job_profile

    @property
    def step_us(self) -> float | None:
        """The median time of a step, or None if the calls do not repeat."""
        return self._profile.steps.time_us if self._profile.steps.repeats else None

    @property
    def steps(self) -> pa.Table:
        """A row for each whole step: its time, and how that divides on the average rank."""
        times_us, parts = self._profile.steps.times_us, self._profile.breakdown
        transfer_us = (
            pa.nulls(len(times_us), pa.float64()) if parts.transfer_us is None else parts.transfer_us
        )
        columns = {"transfer_us": transfer_us, "wait_us": parts.wait_us, "between_us": parts.between_us}
        return pa.table({"step": range(len(times_us)), "time_us": times_us, **columns})

    @property
    def stragglers(self) -> tuple[Straggler, ...]:
        """The ranks that the others wait for, the latest first."""
        return self._profile.lateness.stragglers

    @property
    def slow_groups(self) -> tuple[SlowGroup, ...]:
        """Communicators whose transfers are slower than those of communicators like them."""
        return self._profile.slow_groups

    @property
    def costs(self) -> pa.Table:
        """A row for each collective, size and communicator, the costliest first."""
        return self._profile.costs

    @property
    def calls(self) -> pa.Table:
        """A row for each group call: its transfer, and the wait for its last rank."""
        return self._profile.calls.drop_columns(["ranks", "lowest_rank", "highest_rank", "bus_factor"])

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Stragglers and slow groups, then what was assumed."""
        return Findings(profile_findings(self._profile))

    def save_html(self, file: Path) -> None:
        """Write the page of `rayreplay profile --html`."""
        # Imported here because matplotlib and Jinja are slow to import.
        from rayreplay.report.profile_page import render_profile
        from rayreplay.report.templating import write_html

        write_html(file, render_profile(self._profile, self.findings))

    def plot_steps(self) -> "Figure":
        """Each step's time, in transfers, waiting and time between the calls."""
        return self._plot("steps")

    def plot_lateness(self) -> "Figure":
        """How much longer than its twins each rank takes in a step."""
        return self._plot("lateness")

    def plot_costs(self) -> "Figure":
        """The time in calls, by collective and size."""
        return self._plot("costs")

    def plot_bandwidth(self) -> "Figure":
        """Bus bandwidth against size, for each collective."""
        return self._plot("bandwidth")

    def _plot(self, name: str) -> "Figure":
        from rayreplay.report.profile_page import PLOTS

        return PLOTS[name](self._profile)

    def __repr__(self) -> str:
        return f"<Profile: {report.headline(self._profile)}. {report.status_line(self._profile)}>"

    def _repr_html_(self) -> str:
        return report.profile_html(self._profile, self.findings)


def profile(source: Trace | Path | Iterable[Path] | pa.Table, *more: Path, run: int | None = None) -> Profile:
    """Find a recorded job's step, what its calls cost, and which ranks the others wait for.

    It takes a `Trace`, or what `load` takes, and needs neither Ray nor a GPU. Of several formats in the input
    it uses the one with the best times. Raises `InputError` if there are no times finer than a second.
    """
    if isinstance(source, Trace) and not more and run is None:
        return Profile(JobProfile(source._plan, source._inputs))
    inputs = input_paths(source, more)
    with progress_bar() as show:
        job = Runs(read_source(source, inputs, Workers(show), for_times=True)).job(run, for_times=True)
        show("Matching and profiling", 0, None)
        return Profile(JobProfile(build_plan(job), inputs))
