"""What the HTML pages share: their templates, the way they show text from a log, and writing the file."""

import os
import posixpath
import re
from collections.abc import Iterable
from functools import partial

import jinja2

from rayreplay.report.text_table import one_line
from rayreplay.results.folder import Folder, path_text

_LONGEST_TEXT = 2000


def environment(inputs: Iterable[str]) -> jinja2.Environment:
    """The templates of this package. Whatever comes from the inputs goes through the filter `text`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("rayreplay.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["text"] = partial(_text, folders=_private_folders(inputs))
    templates.filters["tooltip"] = one_line
    return templates


def write_html(file: str | os.PathLike[str], page: str) -> None:
    """Write a page to a file or URI."""
    parent, name = posixpath.split(path_text(file))
    Folder(parent or ".").write_in_place(name, page.encode())


def _private_folders(inputs: Iterable[str]) -> list[str]:
    """The folders above the inputs, longest first: `/home/ann/` for `/home/ann/job.log`.

    A page hides them, since they may name a user or a customer, or hold a URI's access key.
    """
    folders = set()
    for name in inputs:
        above, last = posixpath.split(name.rstrip("/"))
        if not ("." in last or "://" in name):  # a folder keeps its parent's name: `ddp/logs`
            above = posixpath.dirname(above)
        if above.strip("/") and (name.startswith("/") or "://" in name):
            folders.add(f"{above}/")
    return sorted(folders, key=len, reverse=True)


def _text(text: object, folders: list[str]) -> str:
    """Text as a page shows it: on one line, cut short, with `...` for each of `folders`."""
    line = str(text)
    for folder in folders:
        line = re.sub(rf"(?<![\w./]){re.escape(folder)}", ".../", line)
    line = one_line(line)
    return line if len(line) <= _LONGEST_TEXT else f"{line[:_LONGEST_TEXT]}..."
