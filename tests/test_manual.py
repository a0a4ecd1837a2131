"""The manual says what `check` really does."""

import re
import shlex
from pathlib import Path
from typing import get_args

import pytest
from click.testing import CliRunner

from rayreplay.cli import main
from rayreplay.diagnose.rules import RULES
from rayreplay.model.verdict import Cause, Verdict

ROOT = Path(__file__).parent.parent


def first_cells(page):
    """The names in the first column of the page's tables."""
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / page).read_text(), re.M)
    return set(re.findall(r"`(.*?)`", " ".join(cells)))


@pytest.mark.parametrize(
    "names", [RULES, get_args(Cause), Verdict().to_dict()], ids=["rules", "causes", "keys"]
)
def test_every_name_has_a_row(names):
    assert set(names) - first_cells("docs/diagnose.md") == set()


@pytest.mark.parametrize("page", ["README.md", "docs/diagnose.md"])
def test_the_example_gives_the_verdict_that_is_shown(page, monkeypatch):
    example = re.search(r"^\$ cd (\S+)\n\$ rayreplay (check .*)\n(.*)$", (ROOT / page).read_text(), re.M)
    folder, command, verdict = example.groups()
    monkeypatch.chdir(ROOT / folder)
    assert CliRunner().invoke(main, shlex.split(command)).stdout.splitlines()[0] == verdict


def test_the_help_groups_every_command_by_task():
    sections = CliRunner().invoke(main, ["--help"]).stdout.split("\n\n")[3:]
    listed = [re.findall(r"^  (\w+) ", section, re.M) for section in sections]
    assert listed[0] == ["check", "profile", "convert"]
    modules = (ROOT / "rayreplay/cli").glob("*.py")
    commands = [path.stem for path in modules if "@click.command(" in path.read_text()]
    assert sorted(name for names in listed for name in names) == sorted(commands)
