"""Plots with a row for each rank. They are images, so their size does not grow with the replay."""

import numpy as np
import pyarrow as pa
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import FixedLocator, NullLocator

from rayreplay.columns.tables import array
from rayreplay.report import style
from rayreplay.report.style import Plot, colour, empty_plot, new_plot, style_axes
from rayreplay.results.result import RunResult
from rayreplay.results.tables import describe_calls
from rayreplay.results.traffic import traffic_matrix
from rayreplay.units import format_size

_MAX_ROWS, _COLUMNS = 256, 1000
_CLOSE_UP_STEPS = 120
_GAPPED_RANKS = 32


def _block(result: RunResult) -> tuple[int, int]:
    """How many consecutive ranks share a row, and the number of rows."""
    world = result.info.trace.world
    block = -(-world // _MAX_ROWS)
    return block, -(-world // block)


def timeline(result: RunResult) -> Plot:
    """The first repetition. In lockstep its steps are laid end to end, without filling and checking."""
    repeat = array(result.ranks, "repeat")
    rows = result.ranks.slice(0, int((repeat == repeat.min(initial=2**31 - 1)).sum()))
    time_us = array(rows, "time_us")
    if not time_us.any():
        return empty_plot(result, "No call was timed.")
    calls = describe_calls(result.group_calls, array(rows, "call"), ["name", "step"])
    names = calls["name"].cast(pa.string()).combine_chunks().dictionary_encode()
    _, step = np.unique(array(calls, "step"), return_inverse=True)
    if result.info.mode != "lockstep":
        start_us, clock = array(rows, "start_us"), "time since the first call"
    else:
        lengths = np.zeros(step.max() + 1)
        np.maximum.at(lengths, step, time_us)
        start_us, clock = (np.cumsum(lengths) - lengths)[step], "time in calls"
    views = {"": step >= 0}
    if step.max() >= 3 * _CLOSE_UP_STEPS:
        views = {"The whole trace": views[""], "Its beginning": step < _CLOSE_UP_STEPS}
    height = min(3.0, 0.75 + 0.25 * result.info.trace.world)
    figure = new_plot(result, 0.6 + height * len(views))
    labels = names.dictionary.to_pylist()
    spans = pa.table({"rank": rows["rank"], "name": names, "start_us": start_us, "time_us": time_us})
    for place, (title, shown) in enumerate(views.items(), 1):
        axes = figure.add_subplot(len(views), 1, place)
        _draw_spans(axes, result, spans.filter(shown), labels)
        style_axes(axes, x=clock, y="rank", title=title)
    figure.legend(
        handles=[Patch(color=colour(name), label=name) for name in sorted(labels)],
        loc="outside lower center",
        ncols=6,
        frameon=False,
        fontsize=9,
        labelcolor=style.MUTED,
        handlelength=1,
    )
    return figure


def _draw_spans(axes: Axes, result: RunResult, spans: pa.Table, names: list[str]) -> None:
    """Each pixel has the colour of the collective that fills most of it, and is paler the idler it is."""
    block, height = _block(result)
    rank, kind, start_us = array(spans, "rank"), array(spans, "name"), array(spans, "start_us")
    end_us = start_us + array(spans, "time_us")
    total_us = max(end_us.max(), 1e-3)
    start, end = (np.maximum(edge, 0) * _COLUMNS / total_us for edge in (start_us, end_us))
    end = np.where(end - start > 4, end - 1, end)  # a hairline between calls that are wide enough
    # Add 1 where a call starts and -1 where it ends. The running sum is how much of each pixel it covers.
    changes = np.zeros((len(names), height, _COLUMNS + 2))
    for edge, sign in ((start, 1), (end, -1)):
        pixel = edge.astype(np.int64)
        np.add.at(changes, (kind, rank // block, pixel), sign * (pixel + 1 - edge))
        np.add.at(changes, (kind, rank // block, pixel + 1), sign * (edge - pixel))
    cover = changes.cumsum(axis=2)[:, :, :_COLUMNS] / block
    palette = np.array([to_rgb(colour(name)) for name in names])
    busy = np.clip(cover.sum(axis=0), 0, 1)
    # Scaled to the busiest pixel. Otherwise the plot would be blank when ranks are idle most of the time.
    busy = (busy / (busy.max() or 1)).round(1)[..., None]
    image = busy * palette[cover.argmax(axis=0)] + (1 - busy) * 0.965
    bottom = height * block - 0.5
    axes.imshow(image, aspect="auto", interpolation="none", extent=(0, total_us, bottom, -0.5))
    if height <= _GAPPED_RANKS:
        gap = 2 if height <= 12 else 0.8
        axes.hlines(np.arange(height - 1) + 0.5, 0, total_us, color="white", linewidth=gap)
    axes.xaxis.set_major_formatter(style.time_ticks(total_us))
    axes.yaxis.set_major_locator(style.rank_ticks(height * block))


def traffic(result: RunResult) -> Plot:
    """Bytes from each rank to each other rank in one repetition."""
    block, side = _block(result)
    matrix = traffic_matrix(result.traffic, result.communicators, result.info.trace.world, block)
    if not (matrix >= 1).any():
        return empty_plot(result, "No rank has data for another.")
    figure = new_plot(result, 4.6 if side <= 16 else 6, 6 if side <= 16 else 7.4, timed=False)
    axes = figure.subplots()
    # The scale spans at least a factor of four, so that nearly equal sizes get nearly equal colours.
    high = np.ceil(np.log2(matrix.max()))
    low = min(np.floor(np.log2(matrix[matrix >= 1].min())), high - 2)
    shades = LinearSegmentedColormap.from_list("traffic", colormaps["Blues"](np.linspace(0.2, 1, 16)))
    norm, edge = LogNorm(2**low, 2**high), side * block - 0.5
    extent = (-0.5, edge, edge, -0.5)
    image = axes.imshow(np.ma.masked_less(matrix, 1), shades, norm, interpolation="none", extent=extent)
    for (source, destination), size in np.ndenumerate(matrix if side <= 6 else np.zeros((0, 0))):
        if size >= 1:
            shade = "white" if norm(size) > 0.45 else "black"
            axes.text(destination, source, format_size(size), ha="center", va="center", size=8.5, color=shade)
    axes.xaxis.set_major_locator(style.rank_ticks(side * block))
    axes.yaxis.set_major_locator(style.rank_ticks(side * block))
    style_axes(axes, x="to rank", y="from rank")
    marks = FixedLocator((2 ** np.arange(high, max(low, 0) - 1, -np.ceil((high - low) / 6))).tolist())
    scale = figure.colorbar(image, ticks=marks, format=style.ticks(format_size), shrink=0.8)
    scale.ax.yaxis.set_minor_locator(NullLocator())
    scale.ax.spines["outline"].set_visible(False)
    style_axes(scale.ax, y=f"between blocks of {block} ranks" if block > 1 else "")
    return figure
