"""Compact HTML for notebooks. It sets no colours but a finding's, so it suits light and dark themes."""

from collections.abc import Sequence
from html import escape
from typing import Any

import pyarrow as pa

from rayreplay.findings import Finding
from rayreplay.report.findings import finding_lines
from rayreplay.report.text_table import TextTable, column, format_number, left_out, one_line
from rayreplay.units import plural

_MAX_ROWS, _MAX_FINDINGS, _MAX_ITEMS = 10, 10, 8
_COLOURS = {"error": "#d1393e", "warning": "#b7791f", "note": "#2b7bba", "good": "#2f8f5b"}
# Jupyter typesets whatever lies between two dollar signs, unless an element has these classes.
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'


def text_html(text: str) -> str:
    """Untrusted text as HTML. JupyterLab's MathJax cannot match dollar signs across elements."""
    safe = escape(one_line(text))
    return safe.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def paragraph_html(text: str, title: str = "", level: str = "note") -> str:
    lead = f'<b style="color:{_COLOURS[level]}">{text_html(title)}</b> ' if title else ""
    return f"<p {_NO_MATH}>{lead}{text_html(text)}</p>"


def text_table_html(table: TextTable) -> str:
    if not table.rows:
        return ""

    def row_html(tag: str, row: list[str]) -> str:
        return "".join(
            f'<{tag} style="text-align:{"left" if left else "right"}">{text_html(cell)}</{tag}>'
            for cell, left in zip(row, table.left, strict=True)
        )

    body = "".join(f"<tr>{row_html('td', row)}</tr>" for row in table.rows)
    more = f"<p><small>{text_html(table.more)}</small></p>" if table.more else ""
    return (
        f"<table {_NO_MATH}><thead><tr>{row_html('th', table.headers)}</tr></thead>"
        f"<tbody>{body}</tbody></table>{more}"
    )


def table_html(table: pa.Table) -> str:
    """The first rows of an Arrow table."""
    columns = [
        column(field.name, field.name, _value, left=not pa.types.is_primitive(field.type))
        for field in table.schema
    ]
    rows = table.slice(0, _MAX_ROWS).to_pylist()
    return text_table_html(TextTable(rows, columns, left_out(_MAX_ROWS, len(table), "first rows")))


def _value(value: Any) -> str:
    if isinstance(value, list) and len(value) > _MAX_ITEMS:
        return f"{str(value[:_MAX_ITEMS])[:-1]}, ...]"
    return format_number(value) if isinstance(value, float) else str(value)


def findings_html(findings: Sequence[Finding]) -> str:
    """Each finding's message over its evidence, which is folded away unless it is an error."""
    parts = []
    for finding in findings[:_MAX_FINDINGS]:
        colour = _COLOURS[finding.severity]
        head = f'<b style="color:{colour}">{text_html(f"{finding.severity} [{finding.kind}]")}</b> '
        head += text_html(finding.message)
        if lines := "\n".join(map(text_html, finding_lines(finding, False))):
            state = " open" if finding.severity == "error" else ""
            head = f"<details{state}><summary>{head}</summary><pre>{lines}</pre></details>"
        style = f"border-left:3px solid {colour};padding:2px 10px;margin:8px 0"
        parts.append(f'<div {_NO_MATH} style="{style}">{head}</div>')
    if len(findings) > _MAX_FINDINGS:
        parts.append(paragraph_html(f"And {plural(len(findings) - _MAX_FINDINGS, 'more finding')}."))
    return "".join(parts)
