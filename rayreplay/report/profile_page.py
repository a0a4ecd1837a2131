"""A profile's plots, and its page: one file, with no script and nothing to fetch."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from matplotlib.ticker import MaxNLocator

from rayreplay.columns.tables import array
from rayreplay.findings import Finding
from rayreplay.profiling.job_profile import JobProfile
from rayreplay.profiling.outliers import LEAST_SHARE
from rayreplay.report import profile as text
from rayreplay.report import style, templating
from rayreplay.report.findings import finding_lines
from rayreplay.report.plots import plot_bandwidth, plot_costs, plot_delays
from rayreplay.report.style import Plot, empty_plot, new_plot, style_axes
from rayreplay.report.text_table import format_time
from rayreplay.units import first_few

_MAX_FINDINGS, _MAX_SIZES, _MAX_INPUTS, _MAX_BARS = 40, 200, 3, 200
_COLOURS = {"between": "#c5ccd6", "transfers": "#3a6fd8", "waiting": "#f0a030"}


def render_profile(profile: JobProfile, findings: Sequence[Finding]) -> str:
    parts = profile.breakdown.usual()
    figures = {"step" if profile.steps.repeats else "whole input": profile.steps.time_us}
    figures |= {name: time_us for key, name in text.PART_NAMES.items() if (time_us := parts[key]) is not None}
    return (
        templating.environment(profile.inputs)
        .get_template("profile.html")
        .render(
            inputs=first_few(profile.inputs, _MAX_INPUTS) or "a table of tasks",
            status=text.status_line(profile),
            headline=text.headline(profile),
            figures=[(label, format_time(time_us)) for label, time_us in figures.items()],
            findings=[(finding, finding_lines(finding, False)) for finding in findings[:_MAX_FINDINGS]],
            has_durations=profile.basis != "enqueue",
            sizes=text.size_table(profile, _MAX_SIZES),
            communicators=text.communicator_table(profile, text.MAX_ROWS),
            plot=lambda name: PLOTS[name](profile).data_uri(),
        )
    )


def steps(profile: JobProfile) -> Plot:
    """Each step's time on the average rank, in its parts. A long job has a bar for every few steps."""
    count = len(profile.steps)
    starts = np.arange(0, count, width := -(-count // _MAX_BARS))
    figure = new_plot(None, 2.8)
    axes, top_us = figure.subplots(), np.zeros(len(starts))
    for name, shade in _COLOURS.items():
        if (times_us := profile.breakdown.by_name[name]) is not None:
            heights_us = np.add.reduceat(times_us, starts) / np.diff(starts, append=count)
            bar = width * (0.85 if len(starts) < 60 else 1)
            axes.bar(starts, heights_us, bar, bottom=top_us, color=shade, label=text.PART_NAMES[name])
            top_us = top_us + heights_us
    # A warm-up or a checkpoint is cut off, so that it does not flatten the other steps.
    limit_us = max(min(top_us.max() * 1.05, 2.5 * float(np.quantile(top_us, 0.75))), 1)
    axes.set(ylim=(0, limit_us), xlim=(-width, count))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, prune="both"))
    axes.yaxis.set_major_formatter(style.time_ticks(limit_us))
    style_axes(axes, x="step", grid="y")
    figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=9, labelcolor=style.MUTED)
    return figure


def lateness(profile: JobProfile) -> Plot:
    """How much longer than its twins each rank usually takes in a step."""
    found = profile.lateness
    if not len(found.ranks):
        return empty_plot(None, "No two ranks have times in the same step.")
    late_us = np.zeros(len(profile.plan.ranks))
    late_us[[one.rank for one in found.stragglers]] = [one.late_us for one in found.stragglers]
    slow = late_us[found.ranks] > 0
    delay_us = np.where(slow, late_us[found.ranks], np.median(found.excess_us, axis=1))
    return plot_delays(found.ranks, delay_us, slow, 5 * LEAST_SHARE * profile.steps.time_us)


def costs(profile: JobProfile) -> Plot:
    calls = profile.calls
    return plot_costs(_as_replayed(profile, array(calls, "transfer_us", 0.0) + array(calls, "wait_us")))


def bandwidth(profile: JobProfile) -> Plot:
    if profile.basis == "enqueue":
        return empty_plot(None, "The input has no durations.")
    return plot_bandwidth(_as_replayed(profile, array(profile.calls, "transfer_us")))


def _as_replayed(profile: JobProfile, times_us: np.ndarray) -> pa.Table:
    """The calls of the whole steps, with the columns that the plots of a replay read."""
    calls = profile.calls
    columns = {name: calls[name] for name in ("call", "name", "nranks", "size_bytes", "bus_factor")}
    columns |= {"time_us": times_us, "recorded_us": times_us, "wrong": np.zeros(len(calls), np.int64)}
    return pa.table(columns).filter(calls["step"].is_valid())


PLOTS = {plot.__name__: plot for plot in (steps, lateness, costs, bandwidth)}
