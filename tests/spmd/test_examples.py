"""The scripts in docs/examples compare themselves with numpy, under both launchers."""

import pytest

from planner.cli import run
from tests.support.data import ROOT
from tests.support.launch import start

EXAMPLES = ROOT / "docs/examples"


@pytest.mark.parametrize(
    ("name", "ranks", "mesh"), [("mlp", "2", "tp=2"), ("fft", "4", "row=2,column=2")]
)
def test_on_emulated_ranks(name, ranks, mesh, capfd):
    assert run(["launch", "-n", ranks, str(EXAMPLES / f"{name}.py")]) == 0
    assert capfd.readouterr().out == f"the {name.upper()} on mesh {mesh} equals numpy's\n"


@pytest.mark.parametrize(("name", "mesh"), [("mlp", "tp=2"), ("fft", "row=1,column=2")])
def test_under_mpiexec(name, mesh):
    done = start(2, EXAMPLES / f"{name}.py")
    assert done.stdout == f"the {name.upper()} on mesh {mesh} equals numpy's\n", done.stderr
    assert done.returncode == 0
