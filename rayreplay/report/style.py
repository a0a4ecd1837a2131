"""The look that all plots share. No plot shows text from a log, which matplotlib might read as a formula."""

import base64
import io
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FixedLocator, FuncFormatter

from rayreplay.report.text_table import time_unit
from rayreplay.results.result import RunResult

INK, MUTED, GRID, ALARM, NEUTRAL = "#1c2330", "#5f6b7c", "#e6e9ef", "#d1393e", "#8fa3bf"
_COLOURS = {
    "AllReduce": "#3a6fd8",
    "AllGather": "#18a28b",
    "ReduceScatter": "#f0a030",
    "AllToAll": "#9461d6",
    "AllToAllv": "#d268b4",
    "Send/Recv": "#e5654b",
    "Broadcast": "#4db8e0",
    "Reduce": "#8aad35",
    "Gather": "#a9764f",
    "Scatter": "#24457a",
}


class Plot(Figure):
    """A figure that shows in a notebook without pyplot, which would keep every figure alive."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=96)
        return image.getvalue()

    def data_uri(self) -> str:
        """The figure as the `src` of an image in a page."""
        image = io.BytesIO()
        self.savefig(image, format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def colour(name: str) -> str:
    return _COLOURS.get(name, "#7d8794")


def new_plot(result: RunResult | None, height: float, width: float = 10.5, *, timed: bool = True) -> Plot:
    """An empty figure. It shows a replay's caveat, since a plot is often shared without its report."""
    layout = ConstrainedLayoutEngine(hspace=0.08, wspace=0.04)
    figure = Plot(figsize=(width, height), layout=layout, facecolor="white")
    if timed and result and result.info.caveat:
        source = "cpu backend" if result.info.backend == "cpu" else "shared GPU"
        figure.suptitle(f"{source}: not the speed of real GPUs", x=0.995, ha="right", size=8.5, color=ALARM)
    return figure


def empty_plot(result: RunResult | None, reason: str) -> Plot:
    """A figure that only says why there is nothing to plot."""
    figure = new_plot(result, 0.6, timed=False)
    figure.text(0.5, 0.5, reason, ha="center", va="center", color=MUTED)
    return figure


def style_axes(axes: Axes, *, x: str = "", y: str = "", title: str = "", grid: Any = None) -> None:
    """Light axes with these labels, and grid lines along `x`, `y` or `both`."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#c5ccd6")
    axes.tick_params(which="both", color="#c5ccd6", labelcolor=MUTED, labelsize=9)
    axes.set_xlabel(x, color=MUTED, size=9.5)
    axes.set_ylabel(y, color=MUTED, size=9.5)
    axes.set_title(title, loc="left", color=INK, size=10, weight="bold", parse_math=False)
    axes.set_axisbelow(True)
    if grid:
        axes.grid(axis=grid, color=GRID)


def ticks(format: Callable[[float], str]) -> FuncFormatter:
    return FuncFormatter(lambda value, _: format(value))


def rank_ticks(ranks: int, most: int = 8) -> FixedLocator:
    """Ticks at multiples of a power of two, such as 0, 8, 16, since nodes usually begin at those ranks."""
    return FixedLocator(range(0, ranks, 1 << ((int(ranks) - 1) // most).bit_length()))


def time_ticks(longest_us: float) -> FuncFormatter:
    """Microseconds, all in the one unit that suits the axis."""
    unit, length = time_unit(longest_us)
    return ticks(lambda time_us: f"{time_us / length:g} {unit}" if time_us else "0")
