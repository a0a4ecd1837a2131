"""Tables of plain text, which the terminal, the HTML page and notebooks each show in their own way."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from rayreplay.units import printable

Row = Mapping[str, Any]
_MAX_DECIMALS = 6
_GAP = "  "


@dataclass(frozen=True)
class Column:
    header: str
    cell: Callable[[Row], str]
    left: bool = False


class TextTable:
    """Rows as text, without the columns that would be empty.

    `more` is a note on the rows that were left out, such as `The 12 costliest, of 340.`
    `optional` has the headers of the columns to drop on a narrow terminal, in the order of dropping.
    """

    def __init__(
        self, rows: Iterable[Row], columns: Sequence[Column], more: str = "", optional: Sequence[str] = ()
    ) -> None:
        text = [[one_line(column.cell(row)) for column in columns] for row in rows]
        used = [number for number in range(len(columns)) if any(row[number] for row in text)]
        self.headers = [columns[number].header for number in used]
        self.left = [columns[number].left for number in used]
        self.rows = [[row[number] for number in used] for row in text]
        self.more = more
        self.optional = optional

    def print(self, console: Console) -> None:
        """Print the table and a blank line, if it has rows."""
        if not self.rows:
            return
        # Not a rich table: squeezed into a narrow terminal, that would break numbers in two.
        rows = [self.headers, *self.rows]
        widths = {at: max(len(row[at]) for row in rows) for at in range(len(self.headers))}
        dropped = []
        for header in self.optional if console.is_terminal else ():
            table_width = sum(widths.values()) + len(_GAP) * (len(widths) - 1)
            if header in self.headers and table_width > console.width:
                del widths[self.headers.index(header)]
                dropped.append(header)
        pad = [str.ljust if left else str.rjust for left in self.left]
        for row in rows:
            line = _GAP.join(pad[at](row[at], width) for at, width in widths.items())
            print_line(console, line.rstrip(), "bold" if row is self.headers else "", whole=True)
        if self.more:
            print_line(console, self.more, "dim")
        if dropped:
            print_line(console, f"A wider terminal would show {', '.join(dropped)}.", "dim")
        console.print()


def column(header: str, key: str, format: Callable[[Any], str] = str, *, left: bool = False) -> Column:
    """A column that shows one key of each row, and nothing for a null."""
    return Column(header, lambda row: "" if row[key] is None else format(row[key]), left)


def left_out(shown: int, total: int, what: str) -> str:
    return f"The {shown:,} {what}, of {total:,}." if shown < total else ""


def print_line(console: Console, line: str, style: str = "", *, whole: bool = False) -> None:
    """Print a line. It is wrapped between words only on a terminal, and never if it must stay `whole`."""
    console.print(Text(one_line(line), style), soft_wrap=whole or not console.is_terminal)


def one_line(text: str) -> str:
    """Escape control characters and line breaks, so that text from a log cannot fake a line of output."""
    return printable(text).replace("\n", "\\n")


def format_number(value: float) -> str:
    """Three significant digits where there is room, never with an exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value:.0f}"
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{min(max(2 - exponent, 0), _MAX_DECIMALS)}f}"


def time_unit(time_us: float) -> tuple[str, float]:
    """The unit that suits this time, and its length in microseconds."""
    return ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("us", 1)


def format_time(time_us: float) -> str:
    """`3.02 us`, `41.5 ms`, `2.10 s`."""
    unit, length = time_unit(time_us)
    return f"{format_number(time_us / length)} {unit}"
