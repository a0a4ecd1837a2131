"""The layering, the public names, and the manual's links and flags."""

import ast
import re
from pathlib import Path

import click
import pytest

import rayreplay
from rayreplay.cli import main

ROOT = Path(__file__).parent.parent
LAYERS = ["trace", "plan", "results", "rank", "cluster", "report", "api", "cli"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    below = LAYERS[LAYERS.index(layer) + 1 :]
    found = [(path, name) for path in (ROOT / "rayreplay" / layer).rglob("*.py") for name in imports(path)]
    assert found
    for path, name in found:
        assert name[0] != "rayreplay" or name[1] not in below, path
        assert name[0] != "ray" or layer == "cluster", path
        assert name[0] != "cupy" or path.name == "device.py", path


def test_only_the_contracts_names_are_public():
    functions = {"load", "replay", "Session", "compare", "load_results"}
    assert set(dir(rayreplay)) == functions | {"RayReplayError", "InputError", "ReplayError"}
    assert all(callable(getattr(rayreplay, name)) for name in rayreplay.__all__)


def test_the_manual_names_every_flag():
    sections = dict(
        re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", (ROOT / "docs/commands.md").read_text(), re.M | re.S)
    )
    for name in main.list_commands(None):
        text = sections[name] + sections["Ranks"]
        options = [param for param in main.get_command(None, name).params if isinstance(param, click.Option)]
        assert [option.opts for option in options if not any(flag in text for flag in option.opts)] == []


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", ROOT / "examples/README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
