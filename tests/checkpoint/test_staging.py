"""Runs that share a folder never remove each other's work."""

import errno
import fcntl
import os
import stat
from contextlib import closing
from pathlib import Path

import pytest

from planner import PlanError
from planner.checkpoint import convert
from planner.checkpoint.storage import staging
from planner.checkpoint.storage.staging import Staging
from tests.checkpoint.stores import snapshot

LONG = "llama-3.1-70b-instruct-sft-lr1e-5-warmup100-seed42-step"


def kill(run):
    """Leave a run's files as a kill would, which frees its locks and removes nothing."""
    run._locks.close()


@pytest.mark.parametrize("name", [LONG, "数" * 80], ids=["ascii", "243 bytes"])
def test_names_that_start_alike_keep_their_own_hidden_folders(tmp_path, plain, monkeypatch, name):
    monkeypatch.setattr(staging, "_exchange", lambda first, second: False)
    first, second = tmp_path / f"{name}100", tmp_path / f"{name}200"
    convert(plain, first, merge=True)
    (first / "notes.txt").write_text("mine")
    old = snapshot(first)
    run = Staging(str(first), force=True)
    os.rename(first, run._aside)
    with pytest.raises(PlanError, match="another run is replacing"):
        convert(plain, first, merge=True)
    kill(run)
    for force in (False, True):
        convert(plain, second, merge=True, force=force)
    assert os.listdir(second) == ["model.safetensors"] and os.path.isdir(run.path)
    with pytest.raises(PlanError, match="--force"):
        convert(plain, first, merge=True)
    assert snapshot(first) == old and not list(tmp_path.glob(".*"))


def test_a_live_run_is_left_alone_where_folder_locks_are_local(tmp_path, plain, monkeypatch):
    def as_on_nfs(descriptor, how, flock=fcntl.flock):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return  # granted, as each host grants it
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "an exclusive lock needs a file that is open for writing")
        flock(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    out = str(tmp_path / "out")
    with closing(Staging(out, force=False)) as live:
        kill(dead := Staging(out, force=False))
        convert(plain, out, merge=True)
        assert os.path.isdir(live.path) and not os.path.exists(dead.path)
    assert not list(tmp_path.glob(".*"))


def test_a_checkpoint_that_may_be_another_outputs_is_never_removed(tmp_path, plain):
    convert(plain, tmp_path / "old", merge=True)
    old, aside = snapshot(tmp_path / "old"), tmp_path / f".{LONG[:50]}.reshard-previous"
    os.rename(tmp_path / "old", aside)
    for name in (LONG[:50], f"{LONG}1"):
        for force in (False, True):
            convert(plain, tmp_path / name, merge=True, force=force)
    assert snapshot(aside) == old


def test_the_rules_are_not_replaced_by_the_output(tmp_path, plain, fails):
    rules = Path(tmp_path, "out", "manifest.json")
    rules.parent.mkdir()
    rules.write_text('{"mesh": "x=2", "tensors": {"*": "R"}}')
    before = snapshot(tmp_path)
    fails(2, ["replace the input"], "convert", plain, rules.parent, "--to", rules, "--force")
    assert snapshot(tmp_path) == before
