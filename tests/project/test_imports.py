"""Imports point one way, and what is optional loads only when it is used."""

import ast
import functools
import importlib
import subprocess
import sys

import networkx
import pytest

from tests.support.data import ROOT

# A part may import those on earlier lines, and those on its own line.
LAYERS = [
    "placements",
    "errors version",
    "units files outputs extras lazy",
    "steps sections",
    "cost",
    "plan",
    "program",
    "backends",
    "search verify",
    "ops",
    "einsum graph",
    "interop spmd pipeline measure",
    "model",
    "checkpoint explain emit",
    "pictures weights",  # the second is planner.interop.torch.weights and planner.interop.vllm
    "cli __main__",
]
LEVEL = {part: level for level, line in enumerate(LAYERS) for part in line.split()}
EXCEPTIONS = {
    ("planner/plan/value.py", "pictures"),  # these two import inside the methods that return HTML
    ("planner/interop/jax/auditing.py", "pictures"),
    ("planner/interop/torch/__init__.py", "weights"),  # for type checkers; the names load on use
}
SOURCES = sorted([*ROOT.glob("placements/**/*.py"), *ROOT.glob("planner/**/*.py")])


def part_of(module):
    if module.startswith(("planner.interop.torch.weights.", "planner.interop.vllm.")):
        return "weights"
    first, _, rest = module.partition(".")
    return rest.partition(".")[0] if first == "planner" else first


@functools.cache
def imported(path, for_types=True):
    found, tree = [], ast.parse(path.read_text())
    for node in tree.body:
        if not for_types and isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            found += [f"{node.module}.{alias.name}" for alias in node.names]
    return found


def test_imports_point_one_way():
    wrong = []
    for path in SOURCES:
        name = path.relative_to(ROOT).as_posix()
        if name != "planner/__init__.py":
            own = LEVEL[part_of(name.removesuffix(".py").replace("/", "."))]
            for module in imported(path):
                part, ours = part_of(module), module.startswith(("planner.", "placements"))
                if ours and LEVEL.get(part, 99) > own and (name, part) not in EXCEPTIONS:
                    wrong.append(f"{name} imports {module}")
    assert not wrong


def test_no_module_imports_itself_through_others():
    """An import inside a function counts. One under TYPE_CHECKING never runs, and does not."""
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCES
    }
    graph = networkx.DiGraph()
    for module, path in modules.items():
        for name in imported(path, for_types=False):
            target = name if name in modules else name.rpartition(".")[0]
            if target in modules:
                graph.add_edge(module, target)
    assert graph.has_edge("planner.plan.value", "planner.pictures.plan")  # one inside a function
    assert next(networkx.simple_cycles(graph), None) is None


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import placements", "planner ml_dtypes"),
        ("from planner import Plan; import planner.backends", "planner.search mpi4py torch"),
        ("from planner.interop.torch import WeightSync", "torch"),
        ("import planner.interop.vllm.plugin", "numpy placements torch vllm"),
        ("from planner import plan_reshard", "networkx click planner.backends"),
    ],
)
def test_what_an_import_leaves_unloaded(code, absent):
    script = f"import sys; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not set(absent.split()) & set(loaded)


PUBLIC = ["placements", "planner", "planner.einsum", "planner.ops", "planner.graph"]
PUBLIC += [f"planner.{name}" for name in ("backends", "spmd", "model", "checkpoint", "pipeline")]
PUBLIC += [f"planner.interop.{name}" for name in ("torch", "jax", "paddle", "vllm")]


@pytest.mark.parametrize("package", PUBLIC)
def test_every_exported_name_exists_and_is_in_the_reference(package):
    module, reference = (
        importlib.import_module(package),
        (ROOT / "docs/reference/reference.md").read_text(),
    )
    for name in module.__all__:
        assert getattr(module, name).__doc__
        assert f"`{name}" in reference, name
