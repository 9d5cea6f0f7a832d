import importlib.util
import subprocess
import sys

import pytest

from tests.support.data import ROOT


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_torchtitans_live_tensors_are_read_and_filled():
    command = [sys.executable, "-m", "tests.interop.on_torchtitan"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
