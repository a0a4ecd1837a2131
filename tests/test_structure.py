"""The layering, the public names, and the manual's links and flags."""

import ast
import functools
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import click
import pytest

import rayreplay
from rayreplay.cli import main

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "rayreplay"
LAYERS = [
    *("columns", "model", "readers", "match", "identify", "profiling", "diagnose", "transform"),
    *("results", "rank", "cluster", "experiments", "report", "api", "cli"),
]
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in sorted(PACKAGE.rglob("*.py"))}


@functools.cache
def trees():
    return {module: ast.parse(path.read_text()) for module, path in MODULES.items()}


@functools.cache
def imports(tree):
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [(*node.module.split("."), alias.name) for alias in node.names]
    return found


def own_imports(tree):
    """The modules of rayreplay that a module imports from, as keys of `MODULES`."""
    for first, *name in imports(tree):
        if first == "rayreplay":
            places = [(*name, "__init__"), tuple(name), (*name[:-1], "__init__"), tuple(name[:-1])]
            yield next(place for place in places if place in MODULES)


def test_every_package_has_a_layer():
    assert {module[0] for module in MODULES if len(module) > 1} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    below = LAYERS[LAYERS.index(layer) + 1 :]
    for module, tree in trees().items():
        if module[0] == layer:
            assert [name for name in own_imports(tree) if name[0] in below] == [], module
            libraries = {name[0] for name in imports(tree)}
            assert "ray" not in libraries or layer == "cluster", module
            assert "cupy" not in libraries or module[-1] == "device", module


@pytest.mark.parametrize("package", sorted({module[:-1] for module in MODULES}), ids="/".join)
def test_the_modules_and_subpackages_of_a_package_form_no_cycle(package):
    depth, graph = len(package), TopologicalSorter()
    for module, tree in trees().items():
        for imported in own_imports(tree):
            if module[:depth] == imported[:depth] == package and module[depth] != imported[depth]:
                graph.add(module[depth], imported[depth])
    graph.prepare()  # raises CycleError, which names the cycle


def test_no_type_name_is_defined_twice():
    places = defaultdict(list)
    for module, tree in trees().items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append("/".join(module))
    assert {name: modules for name, modules in places.items() if len(modules) > 1} == {}


def test_every_finding_is_given_a_rule():
    calls = [
        (module, node)
        for module, tree in trees().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Finding"
    ]
    assert calls
    assert [
        (module, node.lineno) for module, node in calls if "rule" not in {k.arg for k in node.keywords}
    ] == []


def test_only_the_contracts_names_are_public():
    functions = {"load", "replay", "Session", "compare", "load_results"}
    functions |= {"ab", "bench", "locate", "profile", "shrink", "tune"}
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
