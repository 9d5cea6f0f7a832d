"""docs/reference/reference.md spells every signature and attribute as the code does."""

import ast
import inspect
import re
import tomllib

import pytest

import placements
import planner
from placements import ProcessMesh
from planner.cli import run
from tests.support.data import ROOT

PAGE = (ROOT / "docs/reference/reference.md").read_text(encoding="utf-8")
MESH = ProcessMesh([0, 1])
PLAN = planner.plan_reshard(
    *(placements.parse_layout(t, mesh=MESH, shape=[4]) for t in ("S0", "R"))
)
# Attributes that are set in __init__ show only on an instance.
SAMPLES = [
    MESH,
    PLAN,
    PLAN.src,
    PLAN.steps[0],
    placements.Shard(0),
    placements.StridedShard(0),
    planner.Topology.preset("h100"),
]


def rows():
    for package in (placements, planner):
        section = PAGE.partition(f"## `{package.__name__}`\n")[2].partition("\n## ")[0]
        for names, interface in re.findall(r"^\| (`.*?) \|(.*)\|$", section, re.MULTILINE):
            yield pytest.param(package, names, interface, id=re.search(r"\w+", names)[0])


def check_signature(function, written):
    """The page must list the public arguments in order, and any default that it shows is true."""
    name, _, arguments = written.partition("(")
    page = {}
    exec(ast.unparse(ast.parse(f"def {name}({arguments}: pass")), page)
    shown = list(inspect.signature(page[name]).parameters.values())
    real = inspect.signature(function).parameters.values()
    real = [p for p in real if p.name != "self" and not p.name.startswith("_")]
    assert [(p.name, p.kind) for p in shown] == [(p.name, p.kind) for p in real], written
    assert all(a.default in (a.empty, b.default) for a, b in zip(shown, real)), written


@pytest.mark.parametrize(("package", "names", "interface"), list(rows()))
def test_each_row(package, names, interface):
    for written in re.findall(r"`(.*?)`", names):
        owner = getattr(package, written.partition("(")[0])
        if "(" in written:
            check_signature(owner, written)
        if not isinstance(owner, type) or issubclass(owner, Exception):
            continue
        sample = next((s for s in SAMPLES if type(s) is owner), owner)
        # Members are in lower case. Other names in the cell are those of types.
        for member, arguments in re.findall(r"`([a-z_]+)(\(.*?\))?`", interface):
            assert hasattr(sample, member), f"{written} has no {member}"
            if arguments:
                check_signature(getattr(sample, member), member + arguments)


def test_every_name_of_the_other_packages_is_exported():
    table = re.findall(r"^\| `(planner\.[\w.]+)` \|(.*?)\|", PAGE, re.MULTILINE)
    assert len(table) >= 9
    for package, names in table:
        module = __import__(package, fromlist=["__all__"])
        assert set(re.findall(r"`(\w+)[(`]", names)) <= set(module.__all__), package
        for name, arguments in re.findall(r"`(\w+)(\(.*?\))`", names):
            check_signature(getattr(module, name), name + arguments)


def test_there_is_one_version(capsys):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert "version" not in settings["project"]
    assert settings["tool"]["hatch"]["version"]["path"] == "placements/__init__.py"
    assert re.fullmatch(r"\d+\.\d+\.\d+", planner.__version__)
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"reshard, version {placements.__version__}\n"
