import subprocess
import sys
import tomllib

import pytest

from planner import PlanError
from planner.extras import EXTRAS, load
from tests.support.data import ROOT


def test_advice_installs_what_each_extra_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    del project["optional-dependencies"]["test"]
    assert project["optional-dependencies"] == EXTRAS


def test_no_framework_loads_until_it_is_used():
    code = (
        "import sys, planner.interop.jax, planner.interop.paddle, planner.interop.torch\n"
        "from planner.backends import TorchBackend\n"
        "print({'jax', 'paddle', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("extra", ["torch", "jax", "paddle"])
def test_a_missing_framework_names_its_extra(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(PlanError, match=f"for the {extra} extra, run: pip install '{extra}"):
        load.__wrapped__(extra)
