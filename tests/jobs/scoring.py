"""Mark the answer of `rayreplay check` against the truth about a job."""

import json
from typing import NamedTuple

from click.testing import CliRunner

from rayreplay.cli import main


class Truth(NamedTuple):
    outcome: str
    causes: tuple[str, ...] = ()
    ranks: frozenset[int] = frozenset()
    hosts: frozenset[str] = frozenset()
    """`ranks` and `hosts` are all that may be blamed."""
    names: str = "nobody"
    """What the input suffices to name: a `rank`, a `host` or `nobody`."""
    shows_outcome: bool = True
    """False for a failed job whose input has lost every sign of the failure."""

    @property
    def suffices(self):
        return self.outcome != "failed" or self.names != "nobody"


class Answer(NamedTuple):
    outcome: str | None
    """None if the input was refused."""
    cause: str | None = None
    ranks: frozenset[int] = frozenset()
    hosts: frozenset[str] = frozenset()
    suspects: frozenset[int] = frozenset()
    message: str = ""


def check(*paths):
    """Run `rayreplay check` in this process. A rank counts as blamed if the verdict or any error names it."""
    result = CliRunner().invoke(main, ["check", "--json", *map(str, paths)])
    if result.exit_code not in (0, 1) or not result.stdout:
        return Answer(None, message=(result.stderr or result.stdout).strip() or repr(result.exception))
    found = json.loads(result.stdout)
    errors = [finding for finding in found["findings"] if finding["severity"] == "error"]
    verdict = found.get("verdict", {})
    return Answer(
        outcome="failed" if result.exit_code else verdict.get("outcome", "no_fault"),
        cause=verdict.get("cause"),
        ranks=frozenset(rank for source in (verdict, *errors) for rank in source.get("culprits", ())),
        hosts=frozenset(verdict.get("hosts", ())),
        suspects=frozenset(verdict.get("suspects", ())),
        message=verdict.get("message", ""),
    )


def mark(truth, answer):
    """`right`, `silent` or `wrong`, and the reason."""
    if answer.outcome is None:
        return "silent", "refuses the input"
    if answer.ranks - truth.ranks or answer.hosts - truth.hosts:
        return "wrong", "blames an innocent rank or host"
    if answer.outcome == "failed" and truth.outcome != "failed":
        return "wrong", "fails a sound job"
    if answer.outcome != "failed" and truth.outcome == "failed":
        return ("wrong", "clears a failed job") if truth.shows_outcome else ("right", "")
    if truth.ranks and answer.suspects and not truth.ranks & (answer.suspects | answer.ranks):
        return "wrong", "leaves the culprit out of the suspects"
    if answer.outcome != truth.outcome:
        return "silent", f"says {answer.outcome}"
    if (truth.names == "rank" and not answer.ranks) or (
        truth.names == "host" and not answer.ranks | answer.hosts
    ):
        return "silent", f"names no {truth.names}"
    return "right", ""
