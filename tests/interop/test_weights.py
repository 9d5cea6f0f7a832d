import importlib.util
import subprocess
import sys

import pytest

from tests.support.data import ROOT


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_live_weights_are_synced_loaded_and_saved():
    command = [sys.executable, "-m", "tests.interop.on_weights"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    outcomes = {line.split()[0] for line in done.stdout.splitlines()}
    assert (done.returncode, outcomes) == (0, {"ok"}), done.stdout + done.stderr
