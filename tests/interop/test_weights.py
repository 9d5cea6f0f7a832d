import importlib.util
import re
import subprocess
import sys

import pytest

from tests.support.data import ROOT


@pytest.mark.parametrize(
    ("module", "needed"),
    [("on_weights", "transformers"), ("on_adapters", "peft"), ("on_two_worlds", "torch")],
)
def test_live_weights_are_synced_loaded_and_saved(module, needed):
    if not importlib.util.find_spec(needed):
        pytest.skip(f"needs {needed}")
    command = [sys.executable, "-m", f"tests.interop.{module}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    outcomes = set(re.findall(r"^(ok|failed) ", done.stdout, re.MULTILINE))  # gloo may print too
    assert (done.returncode, outcomes) == (0, {"ok"}), done.stdout + done.stderr
