"""What `shrink` prints, and the text files of its folder."""

import textwrap
from collections.abc import Iterator, Mapping

from rayreplay.experiments.shrink.reproducer import TRACE, Reproducer
from rayreplay.report.text_table import one_line
from rayreplay.units import first_few, plural

SCRIPT = "reproduce.sh"
_WIDTH = 100
_MOST_RANKS = 16


def summary(found: Reproducer, folder: str) -> str:
    lines = [f"Before: {found.before}", f"After:  {found.after}", "", _wrapped(found.message)]
    lines += [_wrapped(text) for text in (_numbering(found), *_doubts(found))]
    lines += ["", f"Wrote {one_line(folder)}. In that folder, {SCRIPT} runs:", f"  {one_line(found.command)}"]
    return "\n".join(lines)


def script(found: Reproducer) -> str:
    return f'#!/bin/sh\ncd "$(dirname "$0")" && exec {found.command} "$@"\n'


def readme(found: Reproducer) -> str:
    return "\n\n".join(_paragraphs(found)) + "\n"


def _paragraphs(found: Reproducer) -> Iterator[str]:
    yield _wrapped(found.message)
    yield _wrapped(f"{TRACE} holds the calls that show this: {found.after}. {found.origin}")
    yield _wrapped(_numbering(found))
    yield from map(_wrapped, _doubts(found))
    yield f"To reproduce it, install rayreplay {found.rayreplay} and run ./{SCRIPT}, which is:"
    yield _indented(found.command)
    if replay := found.replay:
        gpus = f" with {', '.join(replay['gpus'])}" if replay["gpus"] else ""
        nodes = plural(replay["nodes"], "node")
        yield f"The fault was seen on the {replay['backend']} backend, on {nodes}{gpus}."
        yield _listed("The replay's versions", {name: [text] for name, text in replay["versions"].items()})
        if left_out := replay["variables_left_out"]:
            yield _wrapped(
                f"The replay also had these variables, whose values are private: {', '.join(left_out)}."
            )
    else:
        yield "That needs no GPU. To issue the faulty calls to the library, under a watchdog:"
        yield _indented(f"rayreplay run {TRACE} --include-faulty --timeout 30")
    yield _wrapped(
        "The nearest command of nccl-tests or rccl-tests follows. It makes one call, the same on every rank, "
        "with data of its own, so it may well pass."
    )
    yield _indented(found.nccl_tests)
    yield _listed("The job's versions", found.versions)
    yield _listed("The job's library settings", found.settings)


def _numbering(found: Reproducer) -> str:
    moved = [f"rank {new} was rank {old}" for new, old in enumerate(found.original_ranks) if new != old]
    return f"Before the search, {first_few(moved, _MOST_RANKS)}." if moved else "Ranks keep their numbers."


def _doubts(found: Reproducer) -> Iterator[str]:
    if not found.complete:
        yield "The search was ended early, so a smaller trace may show the fault too."
    if found.reproduced is False and found.replay:
        yield "The fault showed in the search, but not in one more replay of the result. Raise --repeat."
    elif found.reproduced is False:
        yield "The written trace does not give the finding that the search kept."


def _listed(title: str, values: Mapping[str, list[str]]) -> str:
    lines = [_indented(f"{name}: {' or '.join(listed)}") for name, listed in values.items()]
    return "\n".join([f"{title}:", *lines]) if lines else f"{title}: none were logged."


def _wrapped(text: str) -> str:
    return textwrap.fill(one_line(text), _WIDTH, break_long_words=False, break_on_hyphens=False)


def _indented(text: str) -> str:
    return f"    {one_line(text)}"
