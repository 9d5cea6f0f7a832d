import os
import sys

import pytest

from planner.checkpoint import convert
from tests.checkpoint import stores


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Hundreds of tiny checkpoints would spend their time in fsync. Subprocesses still do it."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def no_drivers(monkeypatch):
    """Hide the clients of real stores, so that a test's URL reaches none on any machine."""
    for package in ("s3fs", "gcsfs", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, package, None)


@pytest.fixture
def plain(tmp_path):
    return stores.write(tmp_path / "in" / "model.safetensors", stores.small_model())


@pytest.fixture
def sharded(tmp_path, plain):
    convert(plain, tmp_path / "tp2", to=stores.small_rules(tmp_path, 2))
    return tmp_path / "tp2"


@pytest.fixture
def fails(capsys):
    """Run a command, and check its status and that its one line of error has some words."""

    def check(status, words, *arguments):
        capsys.readouterr()
        assert stores.reshard(*arguments) == status
        error = capsys.readouterr().err
        assert error.startswith("error: ") and error.count("\n") == 1
        assert all(word in error for word in words), error

    return check
