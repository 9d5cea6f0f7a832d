import importlib.util
import os
import re
import subprocess
import sys
from unittest import mock

import pytest

from planner.backends.torch import groups
from tests.interop.devices import DEVICE
from tests.support.data import ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def test_live_tensors_that_are_not_what_they_seem():
    command = [sys.executable, "-m", "tests.interop.on_hazards"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    outcomes = set(re.findall(r"^(ok|failed) ", done.stdout, re.MULTILINE))  # gloo may print too
    assert (done.returncode, outcomes) == (0, {"ok"}), done.stdout + done.stderr


# On gloo nothing is queued and closing waits for nobody, so only the first can go wrong there.
ENDINGS = {"dead peer": "DistBackendError|RuntimeError"}
if DEVICE != "cpu":
    ENDINGS |= {"exception": "KeyError", "exit": "", "close": "", "dead peer and close": ""}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_ends_soon_and_with_the_real_cause(ending, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.interop.on_failures", str(tmp_path)]
    options = {"cwd": ROOT, "env": environment, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, str(rank), ending], **options) for rank in range(3)]
    try:
        errors = ranks[0].communicate(timeout=90)[1]
    finally:
        (tmp_path / "ended").touch()
        for process in ranks:
            process.kill()
            process.communicate()
    assert (tmp_path / "ran-0").exists(), errors
    assert "not initialized" not in errors and "ValueError" not in errors, errors
    if cause := ENDINGS[ending]:
        assert ranks[0].returncode and any(it in errors for it in cause.split("|")), errors
    if ending != "dead peer":  # torch's watchdog would have ended it with a signal
        assert ranks[0].returncode == (1 if cause else 0), errors


@pytest.mark.parametrize("how", ["closed", "exception", "failed run", "destroyed"])
def test_groups_on_an_accelerator_are_aborted_unless_all_is_well(how):
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from planner.backends import TorchBackend

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    backend, nccl = TorchBackend(device="cpu"), mock.Mock()
    made = backend.transport.wire.groups
    made._made["ours"] = nccl, torch.device("cuda")
    with mock.patch.object(groups, "_let_finish"):
        if how == "exception":
            with pytest.raises(KeyError), backend:
                raise KeyError
        elif how != "destroyed":
            made.has_failed = how == "failed run"
            backend.close()
        dist.destroy_process_group()
    assert (nccl.shutdown.called, nccl.abort.called) == (how == "closed", how != "closed")
