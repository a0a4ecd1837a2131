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


@dataclass(frozen=True)
class TextTable:
    headers: list[str]
    left: list[bool]
    rows: list[list[str]]
    more: str = ""
    """A note on the rows that were left out, such as `The 12 costliest, of 340.`"""
    optional: Sequence[str] = ()
    """The headers of the columns to drop on a narrow terminal, in the order in which they are dropped."""


def tabulate(
    rows: Iterable[Row], columns: Sequence[Column], more: str = "", optional: Sequence[str] = ()
) -> TextTable:
    """The rows as text, without the columns that would be empty."""
    text = [[one_line(column.cell(row)) for column in columns] for row in rows]
    used = [number for number in range(len(columns)) if any(row[number] for row in text)]
    return TextTable(
        [columns[number].header for number in used],
        [columns[number].left for number in used],
        [[row[number] for number in used] for row in text],
        more,
        optional,
    )


def column(header: str, key: str, format: Callable[[Any], str] = str, *, left: bool = False) -> Column:
    """A column that shows one key of each row, and nothing for a null."""
    return Column(header, lambda row: "" if row[key] is None else format(row[key]), left)


def left_out(shown: int, total: int, what: str) -> str:
    return f"The {shown:,} {what}, of {total:,}." if shown < total else ""


def print_line(console: Console, line: str, style: str = "", *, whole: bool = False) -> None:
    """Print a line. It is wrapped between words only on a terminal, and never if it must stay `whole`."""
    console.print(Text(one_line(line), style), soft_wrap=whole or not console.is_terminal)


def print_table(console: Console, table: TextTable) -> None:
    """The table and a blank line, if it has rows."""
    if not table.rows:
        return
    # Not a rich table: squeezed into a narrow terminal, that would break numbers in two.
    rows = [table.headers, *table.rows]
    widths = {at: max(len(row[at]) for row in rows) for at in range(len(table.headers))}
    dropped = []
    for header in table.optional if console.is_terminal else ():
        if header in table.headers and sum(widths.values()) + len(_GAP) * (len(widths) - 1) > console.width:
            del widths[table.headers.index(header)]
            dropped.append(header)
    for row in rows:
        line = _GAP.join(
            row[at].ljust(width) if table.left[at] else row[at].rjust(width) for at, width in widths.items()
        )
        print_line(console, line.rstrip(), "bold" if row is table.headers else "", whole=True)
    if table.more:
        print_line(console, table.more, "dim")
    if dropped:
        print_line(console, f"A wider terminal would show {', '.join(dropped)}.", "dim")
    console.print()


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
