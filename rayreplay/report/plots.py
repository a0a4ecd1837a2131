"""Plots of a replay's costs, bandwidth and late ranks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator

from rayreplay.columns.grouped import GroupedValues
from rayreplay.columns.tables import array
from rayreplay.report import style
from rayreplay.report.maps import timeline, traffic
from rayreplay.report.overview import size_range
from rayreplay.report.style import Plot, colour, empty_plot, new_plot, style_axes
from rayreplay.report.text_table import format_time
from rayreplay.results.result import RunResult
from rayreplay.results.stragglers import find_stragglers, typical_delays
from rayreplay.results.tables import costliest, per_size, statistics
from rayreplay.units import format_size, plural

_MAX_BARS, _MAX_POINTS, _PANELS_ACROSS = 10, 60, 3
_MARKERS, _LINES = "osD^", ("-", "--", ":", "-.")


def costs(result: RunResult) -> Plot:
    """The share of the time that each collective and size takes."""
    return plot_costs(result.calls, result)


def plot_costs(calls: pa.Table, result: RunResult | None = None) -> Plot:
    """`calls` has the columns of a replay's calls, but may come from a recording."""
    sizes = array(calls, "size_bytes")
    # With many different sizes each bar would be tiny, so a bar then covers sizes within a factor of 8.
    band = np.ceil(np.log2(sizes + 1) / 3) if len(np.unique(sizes)) > 3 * _MAX_BARS else sizes
    table = statistics(calls.append_column("band", pa.array(band)), ["name", "nranks", "band"])
    if not (total := array(table, "total_us").sum()):
        return empty_plot(result, "No call was timed.")
    rows = costliest(table, _MAX_BARS).to_pylist()
    labels = [f"{row['name']}, {size_range(row)}, {plural(row['nranks'], 'rank')}" for row in rows]
    shares = [row["total_us"] / total for row in rows]
    notes = [f"{plural(row['calls'], 'call')} of {format_time(row['median_us'])}" for row in rows]
    colours = [colour(row["name"]) for row in rows]
    if rest := len(table) - len(rows):
        labels.append(plural(rest, "other"))
        shares.append(1 - sum(shares))
        notes.append("")
        colours.append("#c5ccd6")
    figure = new_plot(result, 0.7 + 0.3 * len(labels))
    axes = figure.subplots()
    bars = axes.barh(range(len(labels)), shares, color=colours, height=0.68)
    texts = [f"{share:.1%}   {note}" for share, note in zip(shares, notes, strict=True)]
    axes.bar_label(bars, texts, padding=6, size=9, color=style.MUTED)
    style_axes(axes)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.tick_params(axis="y", length=0, labelcolor=style.INK)
    axes.set(xticks=[], xlim=(0, max(shares) * 1.4), ylim=(len(labels) - 0.5, -0.5))
    axes.spines["bottom"].set_visible(False)
    return figure


def bandwidth(result: RunResult) -> Plot:
    """A panel for each collective, with a line for each number of ranks."""
    return plot_bandwidth(result.calls, result)


def plot_bandwidth(calls: pa.Table, result: RunResult | None = None) -> Plot:
    """`calls` is as for `plot_costs`."""
    table = per_size(calls)
    table = table.filter(array(table, "algbw_gbps") > 0)
    names = table["name"].cast(pa.string())
    if not len(table):
        return empty_plot(result, "No call moved any data.")
    panels = names.unique().to_pylist()
    across = min(len(panels), _PANELS_ACROSS) if len(panels) != 4 else 2
    down = -(-len(panels) // across)
    figure = new_plot(result, 0.3 + 2.6 * down)
    for place, name in enumerate(panels, 1):
        _bandwidth_panel(figure.add_subplot(down, across, place), name, table.filter(pc.equal(names, name)))
    return figure


def _bandwidth_panel(axes: Axes, name: str, table: pa.Table) -> None:
    nranks, sizes = array(table, "nranks"), array(table, "size_bytes")
    # With one rank most bus factors are 0, and so is busbw. Plot algbw instead.
    on_bus = bool(array(table, "busbw_gbps").any())
    rate = array(table, "busbw_gbps" if on_bus else "algbw_gbps")
    counts, labels = np.unique(nranks, return_inverse=True)
    heaviest = counts[np.argsort(-np.bincount(labels, array(table, "total_us")))[: len(_MARKERS)]]
    for count, marker, line in zip(sorted(heaviest, reverse=True), _MARKERS, _LINES, strict=False):
        axes.plot(
            *_thinned(sizes[nranks == count], rate[nranks == count]),
            color=colour(name),
            linestyle=line,
            linewidth=1.4,
            marker=marker,
            markersize=4.5,
            markerfacecolor=colour(name) if marker == _MARKERS[0] else "white",
            label=plural(int(count), "rank"),
        )
    low, high = np.floor(np.log2(sizes.min()) - 0.3), np.ceil(np.log2(sizes.max()) + 0.3)
    axes.set_xscale("log", base=2)
    axes.set(xlim=(2**low, 2**high), ylim=(0, rate.max() * 1.12))
    step = np.ceil((high - low) / 4)
    exponents = np.arange(np.ceil(max(low, 0) / step) * step, high + 1, step)
    axes.xaxis.set_major_locator(FixedLocator((2**exponents).tolist()))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(style.ticks(format_size))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    unit, scale = ("GB/s", 1) if rate.max() >= 1 else ("MB/s", 1e3) if rate.max() >= 1e-3 else ("kB/s", 1e6)
    axes.yaxis.set_major_formatter(style.ticks(lambda gbps: f"{gbps * scale:,.6g}"))
    style_axes(axes, y=f"{'busbw' if on_bus else 'algbw'}, {unit}", title=name, grid="both")
    # The legend has a frame, to set it apart from the data.
    axes.legend(fontsize=8.5, labelcolor=style.MUTED, edgecolor=style.GRID)


def _thinned(sizes: np.ndarray, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Medians over equal intervals of the logarithmic axis, where there are too many sizes to draw."""
    if len(sizes) <= _MAX_POINTS:
        return sizes, rates
    interval = np.digitize(sizes, np.geomspace(sizes.min(), sizes.max() + 1, _MAX_POINTS // 2))
    _, labels = np.unique(interval, return_inverse=True)
    return GroupedValues(labels, sizes).median(), GroupedValues(labels, rates).median()


def lateness(result: RunResult) -> Plot:
    """How much later than the middle rank each rank typically entered the collectives."""
    found = find_stragglers(result)
    if found.not_checked:
        return empty_plot(result, f"Slow ranks were not looked for: {found.not_checked}.")
    ranks, delay_us = typical_delays(result)
    slow = np.isin(ranks, [one.rank for one in found.ranks])
    return plot_delays(ranks, delay_us, slow, float(np.median(array(result.calls, "time_us"))), result)


def plot_delays(
    ranks: np.ndarray,
    delay_us: np.ndarray,
    slow: np.ndarray,
    scale_us: float,
    result: RunResult | None = None,
) -> Plot:
    """A dot for each rank. The axis reaches at least `scale_us`, so that noise does not stand out."""
    figure = new_plot(result, 2.3)
    axes = figure.subplots()
    dot = 36 if len(ranks) <= 64 else 7
    for chosen, shade in ((~slow, style.NEUTRAL), (slow, style.ALARM)):
        x, y = ranks[chosen], delay_us[chosen]
        axes.vlines(x, 0, y, color=shade, linewidth=1.2)
        axes.scatter(x, y, s=dot, color=shade, linewidths=0, zorder=3, clip_on=False)
    top = max(delay_us.max() * 1.15, scale_us, 1)
    axes.set(xlim=(-0.5, ranks.max() + 0.5), ylim=(min(delay_us.min() * 1.15, 0), top))
    axes.xaxis.set_major_locator(style.rank_ticks(ranks.max() + 1, 16))
    axes.yaxis.set_major_formatter(style.time_ticks(top))
    style_axes(axes, x="rank", y="the others wait", grid="y")
    return figure


PLOTS = {plot.__name__: plot for plot in (costs, bandwidth, timeline, traffic, lateness)}
